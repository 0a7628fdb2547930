"""A horizontal run from start to finish: agree, plan, train, analyse, seal."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Event

from fedmerit.analysis import Session
from fedmerit.core import limits
from fedmerit.core.errors import ContentError, InputError, RunError, quoted
from fedmerit.core.files import json_bytes
from fedmerit.data import stops
from fedmerit.data.agreeing.outcome import OutcomeError
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.mitigator import MITIGATED
from fedmerit.federation.model import Model
from fedmerit.models.family import Setup, UnsuitedError
from fedmerit.models.registry import build_model
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Alone, Plan, first_of
from fedmerit.models.training.scoring import ModelStack, Scoring
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.runs import migrations
from fedmerit.runs.agreement import private, schema
from fedmerit.runs.agreement.notices import leak_notices, score_notices
from fedmerit.runs.base import Run
from fedmerit.runs.documents import Results
from fedmerit.runs.head_start import gains_from_head_start, with_head_start
from fedmerit.runs.ledger.journal import Journal, sha256
from fedmerit.runs.loop import RoundLoop
from fedmerit.runs.planning import make_plan
from fedmerit.runs.registry import analyses
from fedmerit.runs.study.choices import choices

TrainerOf = Callable[[TrainingContext], Trainer]


class HorizontalRun(Run, Session):
    def start(self, open_journal: Callable[[], Journal]) -> Results:
        setup, plan, schema_file = self.planned()
        loop = self._begin(plan, schema_file, open_journal())
        return self._finish(loop, setup.stored, setup.model)

    def planned(self) -> tuple[Setup, Plan, bytes]:
        """All that can refuse a study before it trains. Nothing is written."""
        agreed = schema.agree(self.federation, self._study, self.profiles)
        stops.require_none(agreed.notices)
        try:
            return self._planned(agreed)
        except (UnsuitedError, ContentError, stops.StoppedError, OutcomeError):
            raise
        except InputError as error:
            raise UnsuitedError(str(error)) from None

    def _planned(self, agreed: schema.Agreement) -> tuple[Setup, Plan, bytes]:
        federation, study, setup = self.federation, self._study, self._setup(agreed)
        study.family.prepare(setup)
        if federation.budget:
            setup.prepared, of_counts = private.counted(
                federation, federation.budget, setup.prepared, study.data.person
            )
            setup.notices += stops.accepted(of_counts, study.data.accept)
            stops.require_none(setup.notices)
        if federation.totals:
            setup.notices += score_notices(setup.prepared)
        schema_file = json_bytes(setup.stored.model_dump())
        return setup, make_plan(setup, study, agreed, sha256(schema_file)), schema_file

    def make_trainer(self, stored: StoredSchema, context: TrainingContext) -> Trainer:
        spec = stored.model.model_copy(update={"seed": context.training.seed_of(context.repeat)})
        if self.federation.budget:
            self.federation.budget.start_repeat()
        return self.family.trainer(context, build_model(spec, stored.table, self._inputs.factory))

    def use_every_row(self, stored: StoredSchema) -> None:
        # Sites keep only their encoded rows, so they read their files again.
        for site, found in self._read_profiles().items():
            if found.sha256 != self.profiles[site].sha256:
                raise RunError(
                    f"File {quoted(found.file)} of site {quoted(site)} changed during the run. "
                    "Restore it, then --resume."
                )
        schema.prepare(self.federation, self._study, stored, every_row=True)

    @property
    def _is_trial(self) -> bool:
        return self._inputs.trial is not None or not self._inputs.with_baselines

    def _read_profiles(self) -> dict[str, Profile]:
        return schema.describe(self.federation, self._study)

    def _setup(self, agreed: schema.Agreement) -> Setup:
        federation, study, inputs = self.federation, self._study, self._inputs
        stored = schema.stored_schema(federation, study, agreed.schema)
        model = build_model(stored.model, stored.table, inputs.factory)
        if model.size > limits.PARAMETERS:
            raise InputError(
                f"The model has {model.size:,} parameters, and the limit is {limits.PARAMETERS:,}. "
                "Use a smaller model."
            )
        prepare = partial(schema.prepare, federation, study, trial=inputs.trial)
        prepared = prepare(stored)
        return Setup(
            federation,
            study,
            choices(study),
            self.profiles,
            stored,
            model,
            prepared,
            notices=[*federation.absences, *leak_notices(agreed.schema, prepared), *agreed.notices],
            is_trial=self._is_trial,
            prepare=prepare,
            context=self._context,
        )

    def _continue(self, loop: RoundLoop, schema_file: bytes) -> Results:
        stored = StoredSchema.model_validate(migrations.schema(schema_file))
        model = build_model(stored.model, stored.table, self._inputs.factory)
        if model.size != loop.plan.parameters:
            raise InputError(
                "Cannot resume: the model's code has changed. Restore it, or use a new --out."
            )
        loop.attempt(partial(schema.prepare, self.federation, self._study, stored))
        return self._finish(loop, stored, model)

    def _finish(self, loop: RoundLoop, stored: StoredSchema, model: Model) -> Results:
        self.options, self.family = self._study, self._study.family
        self.loop, self.plan, self.stored, self.model = loop, loop.plan, stored, model
        self.other_models, self.choices, self.is_trial = {}, choices(self._study), self._is_trial
        trainer_of = self._before_training(loop, partial(self.make_trainer, stored))
        # Masks and the privacy account follow the order of the requests.
        is_protected = self.federation.budget or self.federation.totals
        at_once = 1 if is_protected else self.federation.engine.at_once
        self.trainer = self._train(loop, trainer_of, at_once)
        self.tensors = loop.attempt(partial(self.trainer.tensors, loop.state))
        for analysis in analyses():
            analysis.after_training(self)
        if not first_of(loop.records, Alone):
            # Further models would spend the sites' privacy, or show one site's own updates.
            wanted = self._inputs.with_baselines and not is_protected
            alone = self._baselines() if wanted else Alone(utilities={})
            loop.commit(alone.model_copy(update={"lost": tuple(sorted(self.federation.lost))}))
        for analysis in analyses() if self._inputs.trial is None else ():
            analysis.after_baselines(self)
        return self._seal(loop.journal, self.tensors, self.other_models)

    def _context(self, plan: Plan, repeat: int = 0) -> TrainingContext:
        with_alone = self._inputs.with_baselines and not repeat
        return replace(super()._context(plan, repeat), with_alone=with_alone)

    def _before_training(self, loop: RoundLoop, trainer_of: TrainerOf) -> TrainerOf:
        """A trainer that has begun meanwhile goes on."""

        def analyse() -> None:
            for analysis in analyses():
                analysis.before_training(self)

        if self._study.training.repeats > 1 or not gains_from_head_start(loop):
            analyse()
            return trainer_of
        trainer = trainer_of(self._context(self.plan))
        return (lambda _: trainer) if with_head_start(loop, analyse, trainer) else trainer_of

    def _alone(self) -> Alone:
        """A site's gain is that from the model which is delivered."""
        found = self.trainer.alone(state := self.loop.state)
        if MITIGATED not in state:
            return found
        scoring = Scoring(self.federation, self.plan)
        return scoring.beside(found, state[MITIGATED], Treatment.from_tensors(state))

    def _baselines(self) -> Alone:
        """Each site alone and, in simulation, all rows pooled. That trains meanwhile, on one core."""
        if self._study.training.skip_pooled or not self.federation.can_pool:
            return self.loop.attempt(self._alone)
        abandoned = Event()
        with ThreadPoolExecutor(1) as thread:
            started = thread.submit(self.trainer.pooled, self.loop.state, abandoned)
            try:
                found, models = self.loop.attempt(self._alone), started.result()
            finally:
                abandoned.set()
        if models is None:
            return found
        scoring = Scoring(self.federation, self.plan)
        (row,) = scoring.utilities(ModelStack(models), "pooled training").tolist()
        return found.model_copy(update={"pooled": dict(zip(self.plan.scorers, row, strict=True))})
