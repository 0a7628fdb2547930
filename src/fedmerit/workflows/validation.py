"""The last steps of a horizontal run: calibration, --leave-site-out and --refit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.data.summaries import Profile
from fedmerit.ledger.records import Plan
from fedmerit.ledger.saved_model import StoredSchema, model_vector, peer_prefix
from fedmerit.ledger.validation_records import Calibration, External, FurtherRound
from fedmerit.models.interface import Model
from fedmerit.queries import SiteValidation
from fedmerit.study.settings import Study
from fedmerit.training.context import TrainingContext
from fedmerit.training.loop import RoundLoop
from fedmerit.training.trainer import Trainer
from fedmerit.validation import calibration, further_training
from fedmerit.validation.further_training import FurtherRounds, Stage
from fedmerit.workflows import schema_agreement

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Validation:
    """`trainer` trained the run's model, and `make_trainer` gives another of its kind."""

    loop: RoundLoop
    study: Study
    stored: StoredSchema
    profiles: Mapping[str, Profile]
    trainer: Trainer
    make_trainer: Callable[[StoredSchema, TrainingContext], Trainer]

    def calibrate(self, model: Model, tensors: Tensors) -> None:
        """A run that began without this step ends without it."""
        if self.loop.plan.model and not self._has(Calibration):
            self.loop.journal.commit(self.loop.attempt(partial(self._calibration, model, tensors)))

    def leave_sites_out(self) -> None:
        if not self.study.evidence.leave_site_out or self._has(External):
            return
        loop, stored, models = self.loop, self.stored, {}
        if stored.model.folds:
            # Cross-validation fits each coalition only fold by fold.
            stored = stored.model_copy(
                update={"model": stored.model.model_copy(update={"folds": 0})}
            )
            loop.attempt(partial(self._prepare_every_row, stored))
        elif (stack := self.trainer.coalition_models(loop.journal.state)) is not None:
            places = further_training.left_out(loop.plan)
            models = {site: stack.shared[place] for site, place in places.items()}
        if rest := [site for site in loop.plan.sites if site not in models]:
            plan = further_training.without_each(loop.plan, rest)
            rounds = self._train("leave-site-out", "Without each site", stored, plan)
            stack = rounds.trainer.coalition_models(rounds.own_state(loop.journal.state))
            assert stack is not None
            models |= dict(zip(rest, stack.shared[1:], strict=True))
        loop.progress.status("Scoring each site under the model trained without it.")
        state = {n: a for n, a in loop.journal.state.items() if not n.startswith("leave-site-out.")}
        loop.journal.commit(loop.attempt(partial(self._external, models)), state)

    def delivered(self, tensors: Tensors) -> Tensors:
        """These, or under --refit those of the fit on every row."""
        if not self.study.evidence.refit:
            return tensors
        loop, plan = self.loop, further_training.on_every_row(self.loop.plan)
        records = (r for r in loop.journal.records if isinstance(r, FurtherRound))
        if not any(record.stage == "refit" and record.is_last for record in records):
            loop.attempt(partial(self._prepare_every_row, self.stored))
        rounds = self._train("refit", "Refit on every row", self.stored, plan)
        return rounds.trainer.tensors(rounds.own_state(loop.journal.state))

    def _has(self, kind: type) -> bool:
        return any(isinstance(record, kind) for record in self.loop.journal.records)

    def _calibration(self, model: Model, tensors: Tensors) -> Calibration:
        federation, plan, target = self.loop.federation, self.loop.plan, self.stored.table.target
        holders = calibration.holders(federation, plan)
        refusing = [
            h for h in holders if h in self.profiles and "score" in self.profiles[h].refuses
        ]
        if reason := calibration.obstacle(federation, refusing):
            return Calibration(absent=reason)
        if plan.graph is not None or self.study.training.algorithm_entry.personal:
            stored = {name.split(".")[1] for name in tensors if name.startswith("peer.")}
            prefixes = {site: peer_prefix(plan, site) for site in holders}
            if any(prefix.split(".")[1] not in stored for prefix in prefixes.values()):
                return Calibration(absent="a site's own model is not stored")
            models = {site: model_vector(model, tensors, own) for site, own in prefixes.items()}
        else:
            models = dict.fromkeys(holders, model_vector(model, tensors))
        return calibration.calibrate(federation, target, models, tensors)

    def _external(self, models: Mapping[str, np.ndarray]) -> External:
        plan, target = self.loop.plan, self.stored.table.target
        requests = {
            site: SiteValidation(model=models[site], every_row=True, metric=plan.utility)
            for site in plan.sites
        }
        replies = self.loop.federation.sums(requests)
        return External(
            sites={s: calibration.own_figures(own, target) for s, own in replies.items()}
        )

    def _train(self, stage: Stage, title: str, stored: StoredSchema, plan: Plan) -> FurtherRounds:
        training, context = self.study.training, replace(self.trainer.context, plan=plan)
        if stage == "refit":
            kept = self.trainer.refit_settings(self.loop.journal.state)
            context = replace(context, settings={**context.settings, **kept})
        rounds = FurtherRounds(stage, self.make_trainer(stored, context))
        self.loop.run(rounds, title, training.participation, training.seed)
        return rounds

    def _prepare_every_row(self, stored: StoredSchema) -> None:
        """Sites keep only their encoded rows, so they read their files again."""
        federation = self.loop.federation
        for site, found in schema_agreement.describe(federation, self.study).items():
            if found.sha256 != self.profiles[site].sha256:
                raise RunError(
                    f"File {quoted(found.file)} of site {quoted(site)} changed during the run. "
                    "Restore it, then --resume."
                )
        schema_agreement.prepare(federation, self.study, stored, every_row=True)
