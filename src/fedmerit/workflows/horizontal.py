"""A horizontal run from start to finish: agree, plan, train, reward, audit, compare, seal."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np

from fedmerit.contribution.aumann_shapley import value_rows
from fedmerit.contribution.flags import free_riders
from fedmerit.core import limits
from fedmerit.core.errors import InputError
from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.data.summaries import Profile
from fedmerit.fairness.audit import require_enough_rows
from fedmerit.fairness.horizontal import make_server, with_fairness
from fedmerit.ledger.hash_chain import sha256
from fedmerit.ledger.journal import HASHES, FolderJournal, Journal
from fedmerit.ledger.manifest import Manifest
from fedmerit.ledger.records import Alone, Round
from fedmerit.ledger.saved_model import StoredSchema
from fedmerit.ledger.valuation_records import BasisSize, RowValues
from fedmerit.models import build_model
from fedmerit.models.cox import Cox
from fedmerit.models.design import DesignMatrix
from fedmerit.models.glm import Glm
from fedmerit.models.interface import Model, SgdModel
from fedmerit.models.trees import Trees
from fedmerit.results.documents import Results
from fedmerit.rewards.registry import MODELS
from fedmerit.training import privacy
from fedmerit.training.baselines import pooled_training
from fedmerit.training.boosting.binning import precision_notices
from fedmerit.training.context import TrainingContext
from fedmerit.training.loop import RoundLoop
from fedmerit.training.newton.identification import asked_references
from fedmerit.training.newton.noised_rounds import NoisedNewtonRounds
from fedmerit.training.newton.rounds import NewtonRounds
from fedmerit.training.newton.survival import CoxRounds, require_horizon
from fedmerit.training.newton.withholding import census_of
from fedmerit.training.peer_to_peer import PeerRounds
from fedmerit.training.star import StarRounds
from fedmerit.training.trainer import Trainer
from fedmerit.workflows import lone_totals, private_agreement, schema_agreement
from fedmerit.workflows.agreement_notices import leak_notices
from fedmerit.workflows.asking import absence_notices
from fedmerit.workflows.base_run import Run
from fedmerit.workflows.manifest import own_hashes, require_same_files
from fedmerit.workflows.narrowing import narrowed
from fedmerit.workflows.planning import make_plan
from fedmerit.workflows.validation import Validation


class HorizontalRun(Run):
    def start(self, open_journal: Callable[[], Journal]) -> Results:
        federation, study = self._federation, self._study
        agreed = schema_agreement.agree(federation, study, self._profiles)
        stored = schema_agreement.stored_schema(federation, study, agreed.schema)
        model = stored.build(self._inputs.factory)
        if model.size > limits.PARAMETERS:
            raise InputError(
                f"The model has {model.size:,} parameters, and the limit is {limits.PARAMETERS:,}. "
                "Use a smaller model."
            )
        if isinstance(model, Glm):
            asked_references(model.design, study.model.references, study.data.site_column)
        prepared = schema_agreement.prepare(federation, study, stored, self._inputs.trial)
        notices = [*leak_notices(agreed.schema, prepared), *agreed.notices]
        if isinstance(model, Glm):
            stored, prepared, of_merges = narrowed(federation, self._inputs, stored, prepared)
            model, notices = stored.build(self._inputs.factory), notices + of_merges
            agreed = agreed.with_schema(stored.table)
            asked_references(
                DesignMatrix(stored.table, stored.model.sites),
                study.model.references,
                study.data.site_column,
            )
        schema_file = json_bytes(stored.model_dump())
        if federation.budget:
            prepared, of_counts = private_agreement.counted(
                federation, federation.budget, prepared, study.data.person
            )
            notices += of_counts
        notices[:0] = absence_notices(federation.approval)
        if federation.totals:
            notices += lone_totals.score_notices(prepared)
        if isinstance(model, Trees):
            notices += precision_notices(agreed.schema)
        plan = make_plan(
            federation, study, agreed, model, self._profiles, prepared, notices, sha256(schema_file)
        )
        if federation.budget:
            noises = privacy.calibrate(federation.budget, plan, study.training)
            plan = plan.model_copy(update={"noises": noises})
        if federation.totals:
            plan = plan.model_copy(update={"threshold": federation.totals.summing.threshold})
        if isinstance(model, Cox):
            require_horizon(federation, model)
        if study.fairness.fair:
            require_enough_rows(
                make_server(self._context(plan), study.fairness, stored.table, model)
            )
        loop = self._begin(plan, schema_file, open_journal())
        if federation.budget and isinstance(loop.journal, FolderJournal) and self._inputs.files:
            hashes = own_hashes(study, self._inputs.files)
            write_atomically(loop.journal.folder / HASHES, json_bytes(hashes))
        return self._finish(loop, stored, model)

    def resume(self, journal: FolderJournal, stored: Manifest) -> Results:
        if budget := self._federation.budget:
            budget.readings = private_agreement.earlier_readings(stored, not self._inputs.files)
        if (path := journal.folder / HASHES).exists():
            current = own_hashes(self._study, self._inputs.files)
            require_same_files(json.loads(path.read_bytes()), current)
        return super().resume(journal, stored)

    def _read_profiles(self) -> dict[str, Profile]:
        return schema_agreement.describe(self._federation, self._study)

    def _continue(self, loop: RoundLoop, schema_file: bytes) -> Results:
        stored = StoredSchema.model_validate_json(schema_file)
        model = stored.build(self._inputs.factory)
        if model.size != loop.plan.parameters:
            raise InputError(
                "Cannot resume: the model's code has changed. Restore it, or use a new --out."
            )
        prepare = partial(schema_agreement.prepare, own_guess=bool(loop.plan.model))
        loop.attempt(partial(prepare, self._federation, self._study, stored))
        return self._finish(loop, stored, model)

    def _finish(self, loop: RoundLoop, stored: StoredSchema, model: Model) -> Results:
        study, journal = self._study, loop.journal
        if self._federation.budget:
            privacy.keep_account(self._federation.budget, loop.plan, journal)
        if loop.plan.basis and not any(isinstance(record, RowValues) for record in journal.records):
            self._progress.status("Valuing the sites' rows.")
            journal.commit(loop.attempt(partial(self._value_rows, stored, model, loop.plan.basis)))
        # Masks and the privacy account follow the order of the requests.
        in_turn = self._federation.budget or self._federation.totals
        at_once = 1 if in_turn else self._federation.engine.at_once
        trainer = self._train(loop, partial(self._trainer, stored), at_once)
        if study.rewards.reward in MODELS:
            self._reward(loop, trainer.context, stored, model)
        tensors = loop.attempt(partial(trainer.tensors, journal.state))
        if study.fairness.sensitive:
            server = make_server(trainer.context, study.fairness, stored.table, model)
            tensors = with_fairness(loop, server, model, trainer, tensors)
        validation = Validation(loop, study, stored, self._profiles, trainer, self._trainer)
        if self._inputs.trial is None:
            validation.calibrate(model, tensors)
        if not any(isinstance(record, Alone) for record in journal.records):
            journal.commit(self._baselines(loop, trainer, model))
        if self._inputs.trial is not None:
            return self._seal(journal, tensors)
        validation.leave_sites_out()
        return self._seal(journal, validation.delivered(tensors))

    def _value_rows(self, stored: StoredSchema, model: Model, size: BasisSize) -> RowValues:
        federation, also = self._federation, None
        if isinstance(model, Glm) and not federation.rule.is_off:
            # Its totals over all rows, less the fit's over the training rows, are the held-out people's.
            also = census_of(federation, model, "both").few(model.design.number_columns)[0]
            also = np.delete(also, range(1, 1 + len(model.design.sites)))
        return value_rows(federation, stored.table, size, also)

    def _trainer(self, stored: StoredSchema, context: TrainingContext) -> Trainer:
        spec = stored.model.model_copy(update={"seed": context.training.seed_of(context.repeat)})
        model = build_model(spec, stored.table, self._inputs.factory)
        if self._federation.budget:
            self._federation.budget.start_repeat()
        if isinstance(model, Glm):
            asked, site_column = self._study.model.references, self._study.data.site_column
            rounds = NoisedNewtonRounds if self._federation.budget else NewtonRounds
            rounds = CoxRounds if isinstance(model, Cox) else rounds
            return rounds(context, model, asked_references(model.design, asked, site_column))
        if isinstance(model, Trees):
            from fedmerit.training.boosting.rounds import BoostingRounds

            return BoostingRounds(context, model, self._federation.rule.least)
        assert isinstance(model, SgdModel)
        if self._federation.totals:
            from fedmerit.training.secure import SecureRounds

            return SecureRounds(context, self._federation.totals, model)
        return (StarRounds if context.plan.graph is None else PeerRounds)(context, model)

    def _reward(
        self, loop: RoundLoop, context: TrainingContext, stored: StoredSchema, model: Model
    ) -> None:
        from fedmerit.rewards.models.rounds import SCHEMES, RewardRounds

        name, journal = str(self._study.rewards.reward), loop.journal
        rounds = [r for r in journal.records if isinstance(r, Round) and r.number and not r.repeat]
        flagged = {site for site, _, _ in free_riders(loop.plan, rounds)}
        shared = journal.state["models"][0]
        scheme = SCHEMES[name](name, context, model, stored.table, shared, flagged)
        loop.run(RewardRounds(scheme), f"Each site's own model, by {name}")

    def _baselines(self, loop: RoundLoop, trainer: Trainer, model: Model) -> Alone:
        alone, pooled, federation = Alone(utilities={}), {}, self._federation
        # Further models would spend the sites' privacy, or show one site's own updates.
        if self._inputs.with_baselines and not (federation.budget or federation.totals):
            with pooled_training(trainer, model, loop.journal.state) as scores:
                alone = loop.attempt(partial(trainer.alone, loop.journal.state))
                pooled = scores()
        return alone.model_copy(update={"lost": tuple(sorted(federation.lost)), "pooled": pooled})
