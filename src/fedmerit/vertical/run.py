"""A vertical run from start to finish, and the plan that it fixes before training."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.core.files import json_bytes
from fedmerit.data import stops
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.fairness.analysis import require_enough_rows
from fedmerit.federation.messages import COORDINATOR, Prepared
from fedmerit.models.stored import VerticalSchema
from fedmerit.models.training.records import Alone, Plan, SiteRows, Vertical
from fedmerit.models.training.settings import VERTICAL_STEPS
from fedmerit.models.training.trainer import TrainingContext
from fedmerit.payouts.run_claims import require_measurable, require_planned
from fedmerit.runs import migrations
from fedmerit.runs.base import Run
from fedmerit.runs.documents import Results
from fedmerit.runs.ledger.journal import Journal, sha256
from fedmerit.runs.loop import RoundLoop
from fedmerit.runs.planning import choose_utility
from fedmerit.runs.study.vertical import ENCRYPTED, SPLIT_FAMILIES
from fedmerit.valuation.designs import Designer
from fedmerit.valuation.planning import choose_budget
from fedmerit.vertical import protocols, setup
from fedmerit.vertical.fairness import VerticalFairnessServer, with_fairness
from fedmerit.vertical.mail import Router
from fedmerit.vertical.rounds import VerticalRounds

_ROUNDS = {"paillier": protocols.PaillierRounds, "secureml": protocols.SecureMlRounds}
# A coalition costs far more here than a horizontal one, so no more are trained than usual.
_NEVER_QUICK = 1e12


class VerticalRun(Run):
    def start(self, open_journal: Callable[[], Journal]) -> Results:
        parties, fairness = self._match(), self._study.fairness
        stored = parties.agree_schema()
        stops.require_none(parties.notices)
        ready, schema_file = parties.join(stored), json_bytes(stored.model_dump())
        plan = self._plan(parties, stored, ready, sha256(schema_file))
        if fairness.fair:
            trainer = _trainer(parties.router, stored, self._context(plan))
            require_enough_rows(VerticalFairnessServer.of(trainer, fairness))
        return self._finish(self._begin(plan, schema_file, open_journal()), parties.router, stored)

    def _read_profiles(self) -> dict[str, Profile]:
        return setup.describe(self.federation, self._study)

    def _continue(self, loop: RoundLoop, schema_file: bytes) -> Results:
        """No id is ever stored, so the people are matched again."""
        stored = VerticalSchema.model_validate(migrations.schema(schema_file))
        parties = self._match()
        parties.join(stored)
        return self._finish(loop, parties.router, stored)

    def _match(self) -> setup.Parties:
        self._progress.status("Matching ids by private set intersection.")
        return setup.Parties(self.federation, self._study, self.profiles)

    def _finish(self, loop: RoundLoop, router: Router, stored: VerticalSchema) -> Results:
        journal, fairness = loop.journal, self._study.fairness
        trainer = self._train(loop, partial(_trainer, router, stored))
        state = with_fairness(loop, trainer, fairness) if fairness.sensitive else journal.state
        if not any(isinstance(record, Alone) for record in journal.records):
            journal.commit(trainer.beside(journal.state, state))
        return self._seal(journal, trainer.tensors(state))

    def _plan(
        self, matched: setup.Parties, stored: VerticalSchema, ready: Prepared, schema_sha256: str
    ) -> Plan:
        study, parties, target = self._study, list(stored.parties), stored.target
        training, asked = study.training, study.contribution
        family = SPLIT_FAMILIES[study.model.name]
        batches, count = math.ceil(ready.rows_train / training.batch_size), len(parties)
        _require_large_batches(stored, ready.rows_train // batches)
        utility, notices = choose_utility(asked.utility, target.task, {COORDINATOR: ready})
        measures = asked.measure or ("shapley", "loo")
        budget = choose_budget(
            measures, asked.evaluations, count, count, _NEVER_QUICK, estimator=asked.estimator
        )
        if study.rewards.pays:
            require_measurable(study.money_terms, bool(study.fairness.sensitive))
            require_planned(study.money_terms, budget.measures, has_own_counts=False)
        width = (*stored.model.hidden, target.outputs)[0]
        models = budget.coalitions.get("retraining", 1) + count
        if 8 * models * count * width * ready.rows_validation > limits.COALITION_BYTES:
            raise InputError(
                f"The embeddings of {models:,} coalitions would exceed {limits.COALITION_BYTES >> 30} GiB. "
                "Lower --evaluations, --hidden or --holdout, or use --measure verfedsv."
            )
        if budget.measures and (idle := [party for party in parties if not stored.inputs[party]]):
            detail = (
                "Contributions value columns, and take the labels and groups as given. So "
                f"{quoted(idle[0])}, which gives no other column, gets nothing. Agree its part separately."
            )
            notices.append(Notice(kind="labels-only", site=idle[0], detail=detail))
        epochs = training.epochs or math.ceil(VERTICAL_STEPS / batches)
        gradients = training.rounds * epochs * batches * models
        notices += _exposures(stored, study.vertical.label_epsilon, gradients, ready.rows_train)
        rows = SiteRows(rows_train=ready.rows_train, rows_validation=ready.rows_validation)
        names = {party: tuple(f.name for f in stored.parties[party].features) for party in parties}
        prior = family.prior_precision if training.learning_rate is None else 0
        designer = Designer(budget.measures, budget.estimator, training.seed)
        return Plan(
            settings=study.settings,
            schema_sha256=schema_sha256,
            model=study.model.name,
            label=target.name,
            task=target.task,
            classes=tuple(group.name for group in target.classes),
            columns=tuple(f"{party}={name}" for party, own in names.items() for name in own),
            parameters=width * sum(stored.inputs.values()),
            epochs=None if family.is_boosted else epochs,
            decay=min(0.1, prior / ready.rows_train),
            sites=dict.fromkeys(parties, rows),
            validation_rows={COORDINATOR: ready.rows_validation},
            chance={COORDINATOR: ready.chance},
            utility=utility,
            scorers={COORDINATOR: 1.0},
            measures=budget.measures,
            evaluations=budget.coalitions,
            estimator=budget.estimator,
            designs={g: designer.design(g, parties, n, 1) for g, n in budget.coalitions.items()},
            groups={COORDINATOR: ready.groups},
            notices=(*matched.notices, *notices),
            vertical=Vertical(
                protocol=stored.roles.protocol,
                label_holder=stored.roles.label_holder,
                people=ready.rows_train + ready.rows_validation,
                rows={party: profile.rows for party, profile in self.profiles.items()},
                shared=matched.shared,
                columns=names,
            ),
        )


def _trainer(router: Router, stored: VerticalSchema, context: TrainingContext) -> VerticalRounds:
    if SPLIT_FAMILIES[stored.model.name].is_boosted:
        return protocols.BoostingRounds(router, context, stored)
    return _ROUNDS.get(stored.roles.protocol, protocols.SplitRounds)(router, context, stored)


def _exposures(
    stored: VerticalSchema, epsilon: float | None, gradients: int, rows: int
) -> Iterator[Notice]:
    protocol = stored.roles.protocol
    party = max(stored.roles.passive, key=stored.inputs.__getitem__)
    if epsilon:
        detail = (
            f"Each training label was flipped with a chance of {1 / (1 + math.exp(epsilon)):.1%}, so what "
            f"other parties get in training has label privacy at epsilon {epsilon:g}. Not covered: what "
            "their own columns predict, and what the analyst learns and this report shows (class counts, "
            "and scores on the true held-out labels). The intervals leave this noise out."
        )
        yield Notice(kind="label-privacy", detail=detail)
    elif protocol in ENCRYPTED and gradients * stored.inputs[party] > rows:
        detail = (
            f"Encryption does not hide a party's own gradients. Over this run {quoted(party)} gets more "
            f"such numbers than there are people ({rows:,}), so it could work out the labels. Fewer rounds "
            "and larger batches expose less, and for two classes --label-epsilon bounds it."
        )
        yield Notice(kind="labels-exposed", site=party, detail=detail)
    if protocol == "secureboost":
        detail = (
            "Encryption does not hide the trees' shape. Every party learns which people share a leaf, and "
            "the first trees' leaves hold mostly one class. The label holder learns which people lie on "
            "each side of the others' splits."
        )
        yield Notice(kind="leaves-exposed", detail=detail)
    if protocol == "vfb2" and not stored.roles.masked:
        detail = f"With one other party nothing is masked: the label holder sees {quoted(party)}'s scores."
        yield Notice(kind="not-masked", site=party, detail=detail)


def _require_large_batches(stored: VerticalSchema, rows: int) -> None:
    party, inputs = max(stored.inputs.items(), key=lambda own: own[1])
    if stored.roles.protocol in ENCRYPTED and rows < 2 * inputs:
        raise InputError(
            f"With batches of {rows:,} rows, {quoted(party)} could solve the gradient of its {inputs:,} "
            "inputs for each person's error. A batch needs twice as many rows as that: raise "
            "--batch-size, or --drop columns."
        )
