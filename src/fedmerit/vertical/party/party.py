"""A party's rows of the matched people, encoded and split once for the whole study."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt
from scipy.special import expit, logit

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.randomness import keyed_uniform, stream
from fedmerit.data.encoding import Rows, encode
from fedmerit.data.reading.identities import read_ids
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Schema, Target
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.messages import Prepared, Step
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.site.leaks import predictive_power, telling_missing
from fedmerit.federation.site.sampling import count_groups, own_key, secret_of
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.network.backprop import design_matrix
from fedmerit.models.stored import Roles
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.vertical.mail import WithMail
from fedmerit.vertical.party.alignment import rows_of, unpack_ids
from fedmerit.vertical.split_network import Optimizer, baseline_output, precision_of
from fedmerit.vertical.split_trees import Candidates

# At the least epsilon, 0.1, a label is toggled 1.5 times on average, and never this often.
_MOST_TOGGLES = 32


class OwnColumns(WithMail):
    """Which columns a party gives to which model."""

    roles: Roles
    id: str
    as_numbers: bool
    agreed: Schema
    model: ModelSpec

    def table_of(self, site: SiteData, people: list[str]) -> Table:
        return rows_of(site.table(), read_ids(site.table(), self.id, self.as_numbers), people)


class Joining(OwnColumns):
    """Encode your columns for the people whom the label holder has listed."""

    all_inputs: PositiveInt
    optimizer: Optimizer
    label_epsilon: float | None = Field(default=None, ge=0.1, le=20)


class Party:
    """Its weights travel in an envelope to itself, so that it keeps nothing that a restart could lose.

    Only the label holder's rows have labels and groups.

    Attributes:
        pending_step: A secret-sharing step under way.
        paillier_key: SecureBoost's, made on first use.
    """

    pending_step: Any = None
    paillier_key: Any = None

    def __init__(self, site: SiteData, request: Joining) -> None:
        self.name, self.rule, self.setup = site.name, site.rule, request
        self.roles, self.schema, box = request.roles, request.agreed, request.mailbox(site)
        self.is_label_holder = is_holder = self.name == self.roles.label_holder
        samples, target = box.read("samples", self.roles.label_holder), self.schema.target
        ids, held = unpack_ids(samples), samples["held"]
        without_groups = self.schema.model_copy(update={"groupings": ()})
        rows = encode(request.table_of(site, ids), without_groups, labelled=False)
        if is_holder:
            labels = box.read("labels")
            rows = replace(rows, targets=labels["labels"], groups=labels["cells"])
        rows, self.precision = self._as_used(rows), precision_of(request.model)
        self.rows = {"training": rows.take(~held), "validation": rows.take(held)}
        self.inputs = {part: self._inputs_of(own) for part, own in self.rows.items()}
        self.training_labels, judged = (own.targets for own in self.rows.values())
        self.metrics = TASKS[target.task].defined_metrics(judged) if is_holder else ()
        self.groups = count_groups(target.task, judged, self.rule.least) if is_holder else 0
        self.first_output = baseline_output(target, self.training_labels)
        self.baseline_outputs = np.tile(self.first_output, (1, len(judged), 1))
        if request.label_epsilon and is_holder:
            self._randomise_labels(list(compress(ids, ~held)), request.label_epsilon, site.folder)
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
        return design_matrix(rows, self.schema, self.precision)

    def _randomise_labels(self, ids: list[str], epsilon: float, folder: Path | None) -> None:
        target, seed = self.schema.target, self.setup.model.seed
        if target.task != "binary" or self.roles.protocol not in ENCRYPTED:
            raise InputError(
                f"Site {quoted(self.name)} randomises only two classes, under an encrypted protocol. "
                "Change --protocol or --label."
            )
        # Only a real site has a folder. In a simulation one person has every file, and results repeat.
        key = own_key(folder) if folder else stream(seed, "label privacy").bytes(32)
        self.training_labels = private_labels(self.training_labels, ids, target, epsilon, key)
        # The first bias shows in every gradient.
        self.first_output = logit(self.training_labels.mean(keepdims=True).clip(0.01, 0.99))

    def ready(self) -> Prepared:
        (training, held), task = self.rows.values(), TASKS[self.schema.target.task]
        chance = {m: task.score(m, self.baseline_outputs, held.targets)[0] for m in self.metrics}
        power, telling = {}, tuple[str, ...]()
        if self.is_label_holder:
            power = predictive_power(training, self.schema, self.rule, stream(0, "leaks"))
            telling = telling_missing(training, self.schema, self.rule)
        return Prepared(
            rows_train=len(training),
            rows_validation=len(held),
            chance={metric: float(score) for metric, score in chance.items()},
            predictive_power=power,
            telling_missing=telling,
            groups=self.groups,
        )

    def candidates(self, bins: int) -> Candidates:
        if bins not in self._candidates:
            self._candidates = {bins: Candidates.of(self.rows["training"], self.schema, bins)}
        return self._candidates[bins]

    def batches(self, step: Step) -> list[np.ndarray]:
        """The same at every party. They are even, since a tiny last one would expose its rows."""
        if step not in self._batches:
            random = stream(self.setup.model.seed, "batches", step.round, step.repeat)
            rows = len(self.rows["training"])
            orders = (random.permutation(rows) for _ in range(step.epochs))
            epochs = (np.array_split(order, -(-rows // step.batch_size)) for order in orders)
            self._batches = {step: [batch for epoch in epochs for batch in epoch]}
        return self._batches[step]


def private_labels(
    labels: np.ndarray, ids: Sequence[str], target: Target, epsilon: float, key: bytes
) -> np.ndarray:
    """Each label, flipped with the chance 1 / (1 + e^epsilon), and stretched so that its mean is true.

    This is randomised response (Warner 1965), once and for all: whatever other parties get in training
    follows from these labels, however long it runs.

    The encrypted protocols' gradients are linear in the labels, so they stay unbiased. A label is
    toggled at the times of a person's own Poisson process, and a lower epsilon reads it later. So any
    number of runs tell no more than the one with the largest epsilon.
    """
    # The class is in the purpose, so that a label which changes between runs is drawn afresh.
    purposes = [f"label {target.key!r} {sorted(found.keys)}" for found in target.classes]
    names = (f"{purposes[int(label)]} {own}" for label, own in zip(labels, ids, strict=True))
    draws = np.array([keyed_uniform(key, name, _MOST_TOGGLES) for name in names])
    chance = expit(-epsilon)
    toggles = (np.cumsum(-np.log1p(-draws), axis=1) < -np.log1p(-2 * chance) / 2).sum(axis=1)
    return (np.where(toggles % 2, 1 - labels, labels) - chance) / (1 - 2 * chance)
