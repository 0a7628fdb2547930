"""What a party's operations share under every protocol: their request, their admission, and scoring."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import stream
from fedmerit.data.scoring.tasks import TASKS, Metric
from fedmerit.data.treatment import Treatment
from fedmerit.fairness import queries
from fedmerit.fairness.queries import Counting
from fedmerit.federation.messages import Step
from fedmerit.federation.site.sampling import group_errors
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.vertical.mail import Arrays, Mailbox, WithMail
from fedmerit.vertical.party.party import Party

Span = tuple[NonNegativeInt, PositiveInt] | None


class Growth(Frozen):
    """How to grow a tree."""

    shrinkage: float = Field(gt=0, le=1)
    penalty: float = Field(ge=0)
    min_leaf: PositiveInt
    bins: int = Field(ge=2, le=4096)
    stop_share: float = Field(ge=0, le=0.5)
    patience: PositiveInt


class Operation(WithMail):
    """Run one operation of the protocol, for `[K, parties]` coalitions, everyone first.

    Attributes:
        backward, forward: The spans of the round's steps to apply gradients for, and to embed.
        variance_reduction: A snapshot only renews SVRG's stored gradients; SAGA renews them as it goes.
        level: Of the tree, which is being split.
        arrays: From the coordinator itself: a key, triples, or coalitions to score.
    """

    operation: str = ""
    coalitions: np.ndarray
    seed: int = 0
    step: Step | None = None
    backward: Span = None
    forward: Span = None
    utility: Metric = "loss"
    rows: Literal["training", "validation"] = "validation"
    count: Counting | None = None
    treatment: Treatment | None = None
    variance_reduction: Literal["snapshot", "svrg", "saga"] | None = None
    growth: Growth | None = None
    level: NonNegativeInt = 0
    arrays: dict[str, np.ndarray] = Field(default_factory=dict)


class Operations(ABC):
    """A protocol at one party, with a method for each operation. It lasts for one request.

    A party answers only the operations listed for every party and for its own role. So one that joined
    an encrypted study cannot be asked for a plain gradient.
    """

    common: ClassVar[tuple[str, ...]] = ("initialize", "export weights")
    active: ClassVar[tuple[str, ...]] = ("score", "count")
    passive: ClassVar[tuple[str, ...]] = ()

    def __init__(self, party: Party, request: Operation, box: Mailbox) -> None:
        self.party, self.request, self.box = party, request, box
        self.roles, self.holder = party.roles, party.roles.label_holder
        self.spec, self.target = party.setup.model, party.schema.target
        self.coalitions = request.coalitions

    def run(self) -> Arrays | None:
        request, masks = self.request, self.coalitions
        own = self.active if self.party.is_label_holder else self.passive
        if not (
            request.operation in self.common + own
            and masks.dtype == bool
            and masks.shape[1:] == (len(self.roles.parties),)
            and masks[:1].all()
            # Embeddings of training rows are just what the encrypted protocols keep from the label holder.
            and (request.rows == "validation" or self.roles.protocol not in ENCRYPTED)
            and (request.treatment is None or request.treatment.fits(self.party.schema))
        ):
            raise unknown_operation(self.party)
        with np.errstate(over="ignore", invalid="ignore"):
            return getattr(self, request.operation.replace(" ", "_"))()

    @cached_property
    def state(self) -> Arrays:
        return self.box.read("state")

    def members(self, party: str | None = None) -> np.ndarray:
        """For each coalition, whether it has that party, by default this one."""
        return self.coalitions[:, self.roles.parties.index(party or self.party.name)]

    def shown_to(self, party: str) -> np.ndarray:
        """The label holder stands by for the coalitions that lack its columns too."""
        return self.members(party) | (party == self.holder)

    @abstractmethod
    def outputs(self, part: str) -> np.ndarray:
        """`[coalitions, rows, outputs]`, of the training or the validation rows."""

    @abstractmethod
    def idle(self) -> np.ndarray:
        """For each party, 1 if it tells no one apart."""

    def score(self) -> Arrays:
        party, outputs, task = self.party, self.outputs("validation"), TASKS[self.target.task]
        targets = party.rows["validation"].targets
        return {
            **{f"metric {m}": task.score(m, outputs[:1], targets) for m in party.metrics},
            "retraining": self.utilities(np.concatenate([party.baseline_outputs, outputs])),
            "idle": self.idle(),
            "correlations": _correlations(outputs, self.coalitions),
        }

    def count(self) -> Arrays:
        if (request := self.request.count) is None:
            raise self.box.malformed()
        rows, outputs = self.party.rows[request.rows], self.outputs(request.rows)
        if request.half is not None:
            half = np.arange(request.half, len(rows), 2)
            rows, outputs = rows.take(half), outputs[:, half]
        # The request's "models" are places among the coalitions.
        return {"sums": queries.count(request, rows, self.party.schema, outputs.__getitem__)}

    def utilities(self, outputs: np.ndarray) -> np.ndarray:
        """For each model, its score and then each group's part in that score's error."""
        task, utility = self.target.task, self.request.utility
        targets = self.party.rows["validation"].targets
        columns = [TASKS[task].score(utility, outputs, targets)]
        if self.party.groups:
            groups = stream(self.spec.seed, "groups").permutation(len(targets)) % self.party.groups
            columns.append(group_errors(utility, task, outputs, targets, groups))
        return np.column_stack(columns).astype(float)


def unknown_operation(party: Party) -> RunError:
    return RunError(
        f"Site {quoted(party.name)} was asked for an operation that {party.roles.protocol} "
        "does not have. Check that both sides run the same fedmerit."
    )


def _correlations(outputs: np.ndarray, coalitions: np.ndarray) -> np.ndarray:
    """The correlation of each two parties' models alone; zero if either is constant or was not trained."""
    alone = np.zeros((coalitions.shape[1], outputs[0].size))
    for own, mask in zip(outputs, coalitions, strict=True):
        if mask.sum() == 1 and np.ptp(own, axis=0).any():
            centred = (own - own.mean(axis=0, dtype=float)).ravel()
            alone[mask.argmax()] = centred / np.linalg.norm(centred)
    return alone @ alone.T
