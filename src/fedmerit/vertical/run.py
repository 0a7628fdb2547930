"""Fixing a vertical study's schedule, coalitions and utility before training.

A vertical run from start to finish.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.core.files import json_bytes
from fedmerit.data.summaries import Profile
from fedmerit.fairness.audit import require_enough_rows
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.stored import VerticalSchema
from fedmerit.models.training.records import Alone, Plan, SiteRows, Vertical
from fedmerit.models.training.settings import VERTICAL_STEPS
from fedmerit.models.training.trainer import TrainingContext
from fedmerit.payouts.run_claims import require_measurable, require_planned
from fedmerit.runs import migrations
from fedmerit.runs.base import Run
from fedmerit.runs.documents import Results
from fedmerit.runs.ledger.journal import Journal
from fedmerit.runs.ledger.records import sha256
from fedmerit.runs.loop import RoundLoop
from fedmerit.runs.planning import choose_utility
from fedmerit.runs.study.settings import Study
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.valuation.coalitions.budget import choose_budget
from fedmerit.valuation.coalitions.designs import Designer
from fedmerit.vertical import columns, setup
from fedmerit.vertical.columns import Profiles
from fedmerit.vertical.fairness import VerticalFairnessServer, with_fairness
from fedmerit.vertical.protocols import ProtocolDriver
from fedmerit.vertical.rounds import VerticalBoosting, VerticalRounds
from fedmerit.vertical.setup import Aligned

_PRIOR_PRECISION = {"linear": 1, "mlp": 20, "trees": 0}
# A coalition costs far more here than a horizontal one, so no more are trained than usual.
_NEVER_QUICK = 1e12


def make_plan(
    study: Study,
    stored_schema: VerticalSchema,
    profiles: Profiles,
    aligned: Aligned,
    notices: list[Notice],
    schema_sha256: str,
) -> Plan:
    ready, parties, target = aligned.ready, list(stored_schema.parties), stored_schema.target
    is_trees = study.model.name == "trees"
    batches = math.ceil(ready.rows_train / study.training.batch_size)
    _require_large_batches(study, stored_schema, ready.rows_train // batches)
    utility, fallback = choose_utility(
        study.contribution.utility, target.task, {COORDINATOR: ready}
    )
    asked = study.contribution.measure or ("shapley", "loo")
    budget = choose_budget(
        asked,
        study.contribution.evaluations,
        len(parties),
        len(parties),
        _NEVER_QUICK,
        estimator=study.contribution.estimator,
    )
    if study.rewards.pays:
        require_measurable(study.money_terms, bool(study.fairness.sensitive))
        require_planned(study.money_terms, budget.measures, has_own_counts=False)
    designer = Designer(budget.measures, budget.estimator, study.training.seed)
    width = (*stored_schema.model.hidden, target.outputs)[0]
    models = budget.coalitions.get("retraining", 1) + len(parties)
    if 8 * models * len(parties) * width * ready.rows_validation > limits.COALITION_BYTES:
        raise InputError(
            f"The embeddings of {models:,} coalitions would exceed {limits.COALITION_BYTES >> 30} GiB. "
            "Lower --evaluations, --hidden or --holdout, or use --measure verfedsv."
        )
    if budget.measures and (
        idle := [party for party, count in stored_schema.inputs.items() if not count]
    ):
        detail = (
            f"Contributions value columns, and take the labels and groups as given. So {quoted(idle[0])}, "
            "which gives no other column, gets nothing. Agree its part separately."
        )
        fallback.append(Notice(kind="labels-only", site=idle[0], detail=detail))
    epochs = study.training.epochs or math.ceil(VERTICAL_STEPS / batches)
    fallback += _exposures(
        study, stored_schema, study.training.rounds * epochs * batches * models, ready.rows_train
    )
    rows = SiteRows(rows_train=ready.rows_train, rows_validation=ready.rows_validation)
    names = {
        party: tuple(f.name for f in schema.features)
        for party, schema in stored_schema.parties.items()
    }
    return Plan(
        settings=study.settings,
        schema_sha256=schema_sha256,
        model=study.model.name,
        label=target.name,
        task=target.task,
        classes=tuple(group.name for group in target.classes),
        columns=tuple(f"{party}={name}" for party, own in names.items() for name in own),
        parameters=width * sum(stored_schema.inputs.values()),
        epochs=None if is_trees else epochs,
        decay=min(0.1, _PRIOR_PRECISION[study.model.name] / ready.rows_train)
        * (study.training.learning_rate is None),
        sites=dict.fromkeys(parties, rows),
        validation_rows={COORDINATOR: ready.rows_validation},
        chance={COORDINATOR: ready.chance},
        utility=utility,
        scorers={COORDINATOR: 1.0},
        measures=budget.measures,
        evaluations=budget.coalitions,
        estimator=budget.estimator,
        designs={
            game: designer.design(game, parties, count, 1)
            for game, count in budget.coalitions.items()
        },
        groups={COORDINATOR: ready.groups},
        notices=(*aligned.notices, *notices, *fallback),
        vertical=Vertical(
            protocol=study.vertical.protocol,
            label_holder=stored_schema.roles.label_holder,
            people=ready.rows_train + ready.rows_validation,
            rows={party: profile.rows for party, profile in profiles.items()},
            shared=aligned.shared,
            columns=names,
        ),
    )


def _exposures(
    study: Study, stored_schema: VerticalSchema, gradients: int, rows: int
) -> Iterator[Notice]:
    party = max(stored_schema.roles.passive, key=stored_schema.inputs.__getitem__)
    if epsilon := study.vertical.label_epsilon:
        detail = (
            f"Each training label was flipped with a chance of {1 / (1 + math.exp(epsilon)):.1%}, so what "
            f"other parties get in training has label privacy at epsilon {epsilon:g}. Not covered: what "
            "their own columns predict, and what the analyst learns and this report shows (class counts, "
            "and scores on the true held-out labels). The intervals leave this noise out."
        )
        yield Notice(kind="label-privacy", detail=detail)
    elif study.vertical.protocol in ENCRYPTED and gradients * stored_schema.inputs[party] > rows:
        detail = (
            f"Encryption does not hide a party's own gradients. Over this run {quoted(party)} gets more "
            f"such numbers than there are people ({rows:,}), so it could work out the labels. Fewer rounds "
            "and larger batches expose less, and for two classes --label-epsilon bounds it."
        )
        yield Notice(kind="labels-exposed", site=party, detail=detail)
    if study.vertical.protocol == "secureboost":
        detail = (
            "Encryption does not hide the trees' shape. Every party learns which people share a leaf, and "
            "the first trees' leaves hold mostly one class. The label holder learns which people lie on "
            "each side of the others' splits."
        )
        yield Notice(kind="leaves-exposed", detail=detail)
    if study.vertical.protocol == "vfb2" and not stored_schema.roles.masked:
        detail = f"With one other party nothing is masked: the label holder sees {quoted(party)}'s scores."
        yield Notice(kind="not-masked", site=party, detail=detail)


def _require_large_batches(study: Study, stored_schema: VerticalSchema, rows: int) -> None:
    party = max(stored_schema.roles.parties, key=stored_schema.inputs.__getitem__)
    if study.vertical.protocol in ENCRYPTED and rows < 2 * stored_schema.inputs[party]:
        raise InputError(
            f"With batches of {rows:,} rows, {quoted(party)} could solve the gradient of its "
            f"{stored_schema.inputs[party]:,} inputs for each person's error. A batch needs twice as "
            "many rows as "
            "that: raise --batch-size, or --drop columns."
        )


class VerticalRun(Run):
    def start(self, open_journal: Callable[[], Journal]) -> Results:
        study, matched = self._study, self._match()
        stored, notices = setup.agree_schema(matched, study, self.profiles)
        aligned = setup.align(matched, study, stored, self.profiles)
        schema_file = json_bytes(stored.model_dump())
        plan = make_plan(study, stored, self.profiles, aligned, notices, sha256(schema_file))
        if study.fairness.fair:
            trainer = self._trainer(stored, aligned, self._context(plan))
            require_enough_rows(VerticalFairnessServer.of(trainer, study.fairness))
        return self._finish(self._begin(plan, schema_file, open_journal()), stored, aligned)

    def _read_profiles(self) -> dict[str, Profile]:
        return columns.describe(self.federation, self._study)

    def _continue(self, loop: RoundLoop, schema_file: bytes) -> Results:
        """No id is ever stored, so the people are matched again."""
        stored = VerticalSchema.model_validate(migrations.schema(schema_file))
        aligned = setup.align(self._match(), self._study, stored, self.profiles)
        return self._finish(loop, stored, aligned)

    def _match(self) -> setup.Matched:
        self._progress.status("Matching ids by private set intersection.")
        return setup.match_ids(self.federation, self._study, self.profiles)

    def _trainer(
        self, stored: VerticalSchema, aligned: setup.Aligned, context: TrainingContext
    ) -> VerticalRounds:
        rows, staleness = aligned.ready.rows_train, self._study.vertical.staleness
        is_binary = context.plan.task == "binary"
        protocol = ProtocolDriver(aligned.router, stored.inputs, rows, is_binary, staleness)
        rounds = VerticalBoosting if stored.model.name == "trees" else VerticalRounds
        return rounds(aligned.router, protocol, context, stored)

    def _finish(self, loop: RoundLoop, stored: VerticalSchema, aligned: setup.Aligned) -> Results:
        journal, fairness = loop.journal, self._study.fairness
        trainer = self._train(loop, partial(self._trainer, stored, aligned))
        state = with_fairness(loop, trainer, fairness) if fairness.sensitive else journal.state
        if not any(isinstance(record, Alone) for record in journal.records):
            journal.commit(trainer.alone(journal.state))
        return self._seal(journal, trainer.tensors(state))
