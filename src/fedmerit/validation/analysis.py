"""Validation as an analysis: calibration, and training again without each site or on every row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from fedmerit.analysis import Analysis, Session, Tensors
from fedmerit.core import limits
from fedmerit.core.errors import InputError
from fedmerit.models.family import Setup
from fedmerit.models.stored import StoredSchema, model_vector, peer_prefix
from fedmerit.models.training.records import (
    Design,
    Plan,
    Record,
    Round,
    SiteRows,
    State,
    as_text,
    first_of,
)
from fedmerit.models.training.trainer import Algorithm, Trainer
from fedmerit.validation import calibration
from fedmerit.validation.queries import SiteValidation
from fedmerit.validation.records import Calibration, External, FurtherRound, ValidationSettings
from fedmerit.validation.results import add_validation

Stage = Literal["leave-site-out", "refit"]
# The trainer's own records, as lines of JSON in the state. They would be noise in the ledger.
_PAST = "past"


@dataclass(frozen=True)
class FurtherRounds(Algorithm[FurtherRound]):
    """The trainer's state lies in the run's, under the stage's name."""

    stage: Stage
    trainer: Trainer

    @property
    def rounds(self) -> int:
        return self.trainer.rounds

    def owns(self, record: Record) -> bool:
        return isinstance(record, FurtherRound) and record.stage == self.stage

    def is_done(self, state: State, past: Sequence[FurtherRound]) -> bool:
        return bool(past) and past[-1].is_last

    def step(
        self, state: State, past: Sequence[FurtherRound], sites: Sequence[str]
    ) -> tuple[State, FurtherRound]:
        own, prefix = self.own_state(state), f"{self.stage}."
        lines = own.pop(_PAST, np.zeros(0, np.uint8)).tobytes().splitlines()
        earlier = [Round.model_validate_json(line) for line in lines]
        own, record = self.trainer.step(own, earlier, sites)
        is_last = self.trainer.is_done(own, [*earlier, record])
        # No later round reads these, and they grow with the number of sites.
        line = record.model_dump_json(exclude={"signals", "models_trained", "attended"}).encode()
        own = own | {_PAST: np.frombuffer(b"\n".join([*lines, line]), np.uint8)}
        rest = {name: array for name, array in state.items() if not name.startswith(prefix)}
        return (
            # The checkpoint's memory layout, so that sums round alike with and without a resume.
            rest | {prefix + name: np.ascontiguousarray(array) for name, array in own.items()},
            FurtherRound(
                number=record.number,
                stage=self.stage,
                is_last=is_last,
                summary=record.summary,
            ),
        )

    def own_state(self, state: State) -> State:
        prefix = f"{self.stage}."
        return {n.removeprefix(prefix): array for n, array in state.items() if n.startswith(prefix)}


def unmeasured(plan: Plan) -> Plan:
    """The plan of the shared model alone."""
    nothing: dict[str, object] = {
        "measures": (),
        "evaluations": {},
        "designs": {},
        "owners": {},
        "basis": None,
    }
    return plan.model_copy(update=nothing)


def on_every_row(plan: Plan) -> Plan:
    sites = {
        site: SiteRows(
            rows_train=rows.rows_train + rows.rows_validation, rows_validation=rows.rows_validation
        )
        for site, rows in plan.sites.items()
    }
    return unmeasured(plan).model_copy(update={"sites": sites})


def without_each(plan: Plan, sites: Sequence[str]) -> Plan:
    """After everyone's, a coalition without each of these sites."""
    names = np.array(list(plan.sites), object)
    masks = [np.zeros(len(names), bool), np.ones(len(names), bool), *(names != s for s in sites)]
    design = Design(
        players=tuple(plan.sites), coalitions=as_text(np.array(masks)), estimators={}, draws={}
    )
    return unmeasured(plan).model_copy(update={"designs": {"retraining": design}})


def left_out(plan: Plan) -> dict[str, int]:
    """For each site that alone is missing from a trained coalition, that coalition's place."""
    sites, masks = list(plan.sites), plan.trained_masks
    places = np.flatnonzero(masks.sum(axis=1) == len(sites) - 1).tolist()
    return {sites[masks[place].argmin()]: place for place in places}


_MOST_LEFT_OUT = 200


def _require_few_sites(sites: int, parameters: int) -> None:
    most = min(_MOST_LEFT_OUT, limits.COALITION_BYTES // (4 * parameters))
    if sites > most:
        raise InputError(
            f"--leave-site-out trains a model for each site, and takes up to {most:,} sites, not "
            f"{sites:,}. Group the sites by region with --site-column, or leave it out."
        )


class ValidationAnalysis(Analysis):
    records = (Calibration, External, FurtherRound)
    queries = ("fedmerit.validation.queries",)
    sections: ClassVar = {30: "fedmerit/validation/validation.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        if setup.options.topic(ValidationSettings).leave_site_out:
            _require_few_sites(len(plan.sites), plan.parameters)
        return plan

    def after_baselines(self, run: Session) -> None:
        asked, loop = run.options.topic(ValidationSettings), run.loop
        if not first_of(loop.records, Calibration):
            loop.commit(loop.attempt(partial(_calibration, run)))
        if asked.leave_site_out and not first_of(loop.records, External):
            _leave_sites_out(run)
        if asked.refit:
            run.tensors = _refitted(run)

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        add_validation(results, plan, records)


VALIDATION = ValidationAnalysis()


def _leave_sites_out(run: Session) -> None:
    loop, stored, models = run.loop, run.stored, {}
    if stored.model.folds:
        # Cross-validation fits each coalition only fold by fold.
        stored = stored.model_copy(update={"model": stored.model.model_copy(update={"folds": 0})})
        loop.attempt(partial(run.use_every_row, stored))
    elif (stack := run.trainer.coalition_models(loop.state)) is not None:
        places = left_out(run.plan)
        models = {site: stack.shared[place] for site, place in places.items()}
    if rest := [site for site in run.plan.sites if site not in models]:
        plan = without_each(run.plan, rest)
        rounds = _train(run, "leave-site-out", "Without each site", stored, plan)
        stack = rounds.trainer.coalition_models(rounds.own_state(loop.state))
        assert stack is not None
        models |= dict(zip(rest, stack.shared[1:], strict=True))
    loop.status("Scoring each site under the model trained without it.")
    state = {n: a for n, a in loop.state.items() if not n.startswith("leave-site-out.")}
    loop.commit(loop.attempt(partial(_external, run, models)), state)


def _refitted(run: Session) -> Tensors:
    loop, plan = run.loop, on_every_row(run.plan)
    records = (r for r in loop.records if isinstance(r, FurtherRound))
    if not any(record.stage == "refit" and record.is_last for record in records):
        loop.attempt(partial(run.use_every_row, run.stored))
    rounds = _train(run, "refit", "Refit on every row", run.stored, plan)
    return rounds.trainer.tensors(rounds.own_state(loop.state))


def _calibration(run: Session) -> Calibration:
    model, tensors = run.model, run.tensors
    federation, plan, target = run.federation, run.plan, run.stored.table.target
    holders = calibration.holders(federation, plan)
    refusing = [h for h in holders if h in run.profiles and "score" in run.profiles[h].refuses]
    if reason := calibration.obstacle(federation, refusing):
        return Calibration(absent=reason)
    if plan.graph is not None or run.trainer.context.training.algorithm_entry.personal:
        stored = {name.split(".")[1] for name in tensors if name.startswith("peer.")}
        prefixes = {site: peer_prefix(plan, site) for site in holders}
        if any(prefix.split(".")[1] not in stored for prefix in prefixes.values()):
            return Calibration(absent="a site's own model is not stored")
        models = {site: model_vector(model, tensors, own) for site, own in prefixes.items()}
    else:
        models = dict.fromkeys(holders, model_vector(model, tensors))
    return calibration.calibrate(federation, target, models, tensors)


def _external(run: Session, models: Mapping[str, np.ndarray]) -> External:
    plan, target = run.plan, run.stored.table.target
    requests = {
        site: SiteValidation(model=models[site], every_row=True, metric=plan.utility)
        for site in plan.sites
    }
    replies = run.federation.sums(requests)
    return External(sites={s: calibration.own_figures(own, target) for s, own in replies.items()})


def _train(
    run: Session, stage: Stage, title: str, stored: StoredSchema, plan: Plan
) -> FurtherRounds:
    training, context = run.trainer.context.training, replace(run.trainer.context, plan=plan)
    if stage == "refit":
        kept = run.trainer.refit_settings(run.loop.state)
        context = replace(context, settings={**context.settings, **kept})
    rounds = FurtherRounds(stage, run.make_trainer(stored, context))
    run.loop.run(rounds, title, training.participation, training.seed)
    return rounds
