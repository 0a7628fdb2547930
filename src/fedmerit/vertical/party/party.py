"""Randomised response (Warner 1965) on the training labels, once and for all.

Whatever other parties get in training then follows from the randomised labels, however long it runs.

A party's aligned rows, and the context of one operation on them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedmerit.core.errors import DivergedError, InputError, quoted
from fedmerit.core.randomness import keyed_uniform, stream
from fedmerit.data.encoding import Rows, encode
from fedmerit.data.persons import read_ids
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Target
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.crypto import fixed_point
from fedmerit.federation.disclosure.rule import Rule
from fedmerit.federation.messages import Prepared, Step
from fedmerit.federation.site.leaks import predictive_power, telling_missing
from fedmerit.federation.site.sampling import count_groups, own_key, secret_of
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.vertical import split_network
from fedmerit.vertical.messages import Joining, Operation
from fedmerit.vertical.party.alignment import Mailbox, rows_of, unpack_ids
from fedmerit.vertical.split_trees import Candidates

# At the least epsilon, 0.1, a label is toggled 1.5 times on average, and never this often.
_MOST_TOGGLES = 32


def private_labels(
    labels: np.ndarray, ids: Sequence[str], target: Target, epsilon: float, key: bytes
) -> np.ndarray:
    """Each label, flipped with the chance 1 / (1 + e^epsilon), and stretched so that its mean is true.

    The encrypted protocols' gradients are linear in the labels, so they stay unbiased. A label is
    toggled at the times of a person's own Poisson process, and a lower epsilon reads it later. So any
    number of runs tell no more than the one with the largest epsilon.
    """
    # The class is in the purpose, so that a label which changes between runs is drawn afresh.
    purposes = [f"label {target.key!r} {sorted(found.keys)}" for found in target.classes]
    draws = np.array(
        [
            keyed_uniform(key, f"{purposes[int(label)]} {own}", _MOST_TOGGLES)
            for label, own in zip(labels, ids, strict=True)
        ]
    )
    chance = expit(-epsilon)
    toggles = (np.cumsum(-np.log1p(-draws), axis=1) < -np.log1p(-2 * chance) / 2).sum(axis=1)
    return (np.where(toggles % 2, 1 - labels, labels) - chance) / (1 - 2 * chance)


class Party:
    """Its weights travel in an envelope to itself, so that it keeps nothing that a restart could lose.

    Only the label holder's rows have labels and groups. `pending_step` is a secret-sharing step under way.
    A real site has a `folder` for its secrets.
    """

    def __init__(
        self,
        name: str,
        table: Table,
        request: Joining,
        mailbox: Mailbox,
        rule: Rule,
        folder: Path | None,
    ) -> None:
        self.rule = rule
        self.name, self.setup, self.roles, self.schema = (
            name,
            request,
            request.roles,
            request.agreed,
        )
        self.is_label_holder, samples = (
            name == request.roles.label_holder,
            mailbox.read("samples", request.roles.label_holder),
        )
        table = rows_of(table, read_ids(table, request.id, request.as_numbers), unpack_ids(samples))
        rows = encode(table, self.schema.model_copy(update={"groupings": ()}), labelled=False)
        if self.is_label_holder:
            labels = mailbox.read("labels")
            rows = replace(rows, targets=labels["labels"], groups=labels["cells"])
        rows = self._as_used(rows)
        self.rows = {
            "training": rows.take(~samples["held"]),
            "validation": rows.take(samples["held"]),
        }
        self.precision = split_network.precision_of(request.model)
        self.inputs = {part: self._inputs_of(own) for part, own in self.rows.items()}
        targets, task = self.rows["validation"].targets, self.schema.target.task
        self.metrics = TASKS[task].defined_metrics(targets) if self.is_label_holder else ()
        self.groups = count_groups(task, targets, rule.least) if self.is_label_holder else 0
        baseline = split_network.baseline_output(self.schema.target, self.rows["training"].targets)
        self.baseline_outputs = np.tile(baseline, (1, len(targets), 1))
        self.training_labels, self.first_output = self.rows["training"].targets, baseline
        if request.label_epsilon and self.is_label_holder:
            ids = list(compress(unpack_ids(samples), ~samples["held"]))
            self._randomise_labels(ids, request.label_epsilon, folder)
        self.pending_step: Any = None
        self._batches: dict[Step, list[np.ndarray]] = {}
        self._candidates: dict[int, Candidates] = {}

    @cached_property
    def secret(self) -> bytes:
        return secret_of(self.rows["training"])

    @property
    def smallest_side(self) -> float:
        """Of a tree's split on its columns."""
        return self.rule.least

    def _as_used(self, rows: Rows) -> Rows:
        return rows

    def _inputs_of(self, rows: Rows) -> np.ndarray:
        return split_network.design_matrix(rows, self.schema, self.precision)

    def _randomise_labels(self, ids: list[str], epsilon: float, folder: Path | None) -> None:
        target = self.schema.target
        if target.task != "binary" or self.roles.protocol not in ENCRYPTED:
            raise InputError(
                f"Site {quoted(self.name)} randomises only two classes, under an encrypted protocol. "
                "Change --protocol or --label."
            )
        # In a simulation one person has every file, and results repeat.
        key = (
            own_key(folder) if folder else stream(self.setup.model.seed, "label privacy").bytes(32)
        )
        self.training_labels = private_labels(self.training_labels, ids, target, epsilon, key)
        # The first bias shows in every gradient.
        self.first_output = logit(self.training_labels.mean(keepdims=True).clip(0.01, 0.99))

    def ready(self) -> Prepared:
        training, targets, task = (
            self.rows["training"],
            self.rows["validation"].targets,
            self.schema.target.task,
        )
        return Prepared(
            rows_train=len(training),
            rows_validation=len(targets),
            chance={
                m: float(TASKS[task].score(m, self.baseline_outputs, targets)[0])
                for m in self.metrics
            },
            predictive_power=predictive_power(training, self.schema, self.rule, stream(0, "leaks"))
            if self.is_label_holder
            else {},
            telling_missing=telling_missing(training, self.schema, self.rule)
            if self.is_label_holder
            else (),
            groups=self.groups,
        )

    @property
    def people(self) -> int:
        return sum(map(len, self.rows.values()))

    @cached_property
    def paillier_key(self) -> Any:
        from fedmerit.vertical.crypto.paillier import KeyHolder

        return KeyHolder()

    def candidates(self, bins: int) -> Candidates:
        if bins not in self._candidates:
            self._candidates = {bins: Candidates.of(self.rows["training"], self.schema, bins)}
        return self._candidates[bins]

    def fitted_rows(self, stop_share: float) -> np.ndarray:
        """The training rows that trees are fitted to. The others tell when to stop."""
        draws = stream(self.setup.model.seed, "stopping").random(len(self.rows["training"]))
        return np.flatnonzero(draws >= stop_share)

    def input_column(self, place: int) -> np.ndarray:
        """Of the training rows, and then the held-out ones."""
        parts = (own[:, [place]] for own in self.inputs.values())
        return np.concatenate([p if isinstance(p, np.ndarray) else p.toarray() for p in parts])[
            :, 0
        ]

    def batches(self, step: Step) -> list[np.ndarray]:
        """The same at every party. They are even, since a tiny last one would expose its rows."""
        if step not in self._batches:
            rows, random = (
                len(self.rows["training"]),
                stream(self.setup.model.seed, "batches", step.round, step.repeat),
            )
            orders = (random.permutation(rows) for _ in range(step.epochs))
            parts = -(-rows // step.batch_size)
            self._batches = {
                step: [batch for order in orders for batch in np.array_split(order, parts)]
            }
        return self._batches[step]


@dataclass
class PartyContext:
    """What an operation works on: the party, the request, and the weights in its mail."""

    party: Party
    request: Operation
    mailbox: Mailbox

    @cached_property
    def state(self) -> split_network.Weights:
        """A request may ask for the first coalitions only."""
        own, count = len(self.coalitions_of()), len(self.request.coalitions)
        return {
            name: array[: own if name.endswith("first") else count]
            for name, array in self.mailbox.read("state").items()
        }

    def coalitions_of(self, party: str | None = None) -> np.ndarray:
        """The coalitions that a party, by default this one, belongs to."""
        column = self.party.roles.parties.index(party or self.party.name)
        return np.flatnonzero(self.request.coalitions[:, column])

    def lanes_of(self, party: str, with_label_holder: bool = False) -> np.ndarray:
        """For each coalition and output, whether the party is in it. The label holder can stand by."""
        roles = self.party.roles
        members = self.request.coalitions[:, roles.parties.index(party)]
        members = members | (with_label_holder and party == roles.label_holder)
        return np.repeat(members, self.party.schema.target.outputs)

    def batches(self, span: tuple[int, int] | None) -> Iterator[np.ndarray]:
        if span is not None and self.request.step is not None:
            yield from self.party.batches(self.request.step)[slice(*span)]

    def embed(self, rows: Any, part: str = "training") -> np.ndarray:
        return self.require_finite(
            split_network.embed(self.party.inputs[part][rows], self.state["first"])
        )

    def pad_coalitions(self, values: np.ndarray, party: str | None = None) -> np.ndarray:
        """With zeros for the coalitions that the party is not in."""
        spread = np.zeros((len(self.request.coalitions), *values.shape[1:]), values.dtype)
        spread[self.coalitions_of(party)] = values
        return spread

    def apply_gradients(self, gradients: split_network.Weights) -> None:
        if step := self.request.step:
            split_network.apply_gradients(
                self.state, gradients, self.party.setup.optimizer, step.learning_rate, step.decay
            )

    def save(self) -> None:
        self.mailbox.write(
            "state", [self.party.name], {n: self.require_finite(a) for n, a in self.state.items()}
        )

    def require_finite(self, values: np.ndarray, longest: float = 1e9) -> np.ndarray:
        if not np.abs(values).max(initial=0) < longest:
            raise DivergedError(
                f"The model diverged at site {quoted(self.party.name)}. Lower --learning-rate or leave it "
                "out, check that site's file for extreme values, and use a new --out."
            )
        return values

    def linear_scores(self, rows: np.ndarray) -> np.ndarray:
        """`[rows, coalitions]`, the label holder's with the bias; small enough for fixed-point arithmetic."""
        scores = self.pad_coalitions(self.embed(rows))[..., 0].T
        scores = scores + self.state["bias.0"].T if self.party.is_label_holder else scores
        self.require_finite(
            np.linalg.norm(scores, axis=0),
            fixed_point.LONGEST_SCORES / len(self.party.roles.parties),
        )
        return scores

    def linear_inputs(self, rows: np.ndarray) -> np.ndarray:
        """Dense, and the label holder's with a column of ones for the bias."""
        inputs = self.party.inputs["training"][rows]
        inputs = inputs if isinstance(inputs, np.ndarray) else inputs.toarray()
        inputs = np.hstack([inputs, np.ones((len(rows), int(self.party.is_label_holder)))])
        if np.linalg.norm(inputs, axis=0).max(initial=0) >= fixed_point.LONGEST_INPUTS:
            raise InputError(
                f"Site {quoted(self.party.name)} has numbers too extreme for encrypted training. "
                "Correct them, or lower --batch-size."
            )
        return inputs

    def linear_labels(self, rows: np.ndarray) -> np.ndarray:
        """`[rows, 1]`. Encryption leaves no way to weight a row, so a mitigation moves its label.

        The moved label gives the mitigation's own gradient where the decision changes.
        """
        labels, treatment = self.party.training_labels[rows, None], self.request.treatment
        if treatment is None or treatment.terms is None:
            return labels
        moved = (0.5 + treatment.terms @ [-0.5, 1, -0.25])[self.party.rows["training"].cells[rows]]
        return moved[:, :1] + np.diff(moved) * labels

    def apply_linear_gradient(self, gradient: np.ndarray) -> None:
        """From `[linear inputs, coalitions]`."""
        own = self.party.inputs["training"].shape[1]
        bias = {"bias.0": gradient[own:].T} if self.party.is_label_holder else {}
        self.apply_gradients({"first": gradient[:own].T[self.coalitions_of(), :, None], **bias})
        self.save()
