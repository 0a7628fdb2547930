"""The counts from which every statement about fairness follows.

Counting by sensitive group.
"""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Grouping
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import Record, RoundRecord

# Rows by cell, label and decision, flattened. An audit has a third label, for rows without one.
Outcomes = list[int]


class MitigationRound(RoundRecord):
    """A round of the training called `stage`, after the shared model's own. Round 0 counts rows.

    Attributes:
        stage: A mitigation's name, or "without" and the name of a preprocessing stage.
        tried: The gap and accuracy on the training rows, of each model evaluated in this round.
        aim, unsteered, figures: As in `Mitigated`; a mitigation's last round gives them.
    """

    kind: Literal["mitigation-round"] = "mitigation-round"
    stage: str
    attended: tuple[str, ...] = ()
    tried: list[tuple[float, float]] = Field(default_factory=list)
    is_last: bool = False
    aim: float | None = None
    unsteered: tuple[str, ...] = ()
    figures: dict[str, float] = Field(default_factory=dict)


class Mitigated(Frozen):
    """
    Attributes:
        aim: The gap that it steered for on the training rows.
        unsteered: Groups with too few training rows to steer by.
        tried: The gap and accuracy of each model tried, on the training rows.
        before: By holder of validation rows, for the model without mitigation.
        model: By holder, the metrics with it.
        aims: Whether the method steers by the tolerance. None in the first release.
    """

    method: str
    criterion: str
    aim: float
    unsteered: tuple[str, ...]
    tried: list[tuple[float, float]]
    figures: dict[str, float]
    needs_groups: bool
    before: dict[str, Outcomes]
    model: dict[str, dict[Metric, float]]
    aims: bool | None = None


class Fairness(Record):
    """A ledger entry. All counts are of validation rows.

    Attributes:
        inputs: The sensitive columns that the model reads; None for decisions made elsewhere.
        coalitions: Summed over the holders, for each retrained coalition's model.
        stages: Summed likewise, for the model trained without each preprocessing stage.
        rounded: The holders that hid small cells, each with the largest step of its rounding.
        blurred: The cells in which the coordinator's total is not exact, if it is one of masked tables.
        small: Those that it leaves out, if any of them has someone. Each has too few people, or nobody.
        comparisons_withheld: Whether rounding left `coalitions` and `stages` empty.
        each_outcome: With several classes or a number, the counts for each outcome that was compared.
        errors: For a number, by cell, the sums of `ERROR_SUMS` over all holders, in the label's units.
        shared: Where each site has a model of its own, its counts under the shared one.
        sizes: Each site's training rows by cell, where the server may know them.
    """

    kind: Literal["fairness"] = "fairness"
    groupings: tuple[Grouping, ...]
    classes: tuple[str, str]
    favourable: int
    tolerance: float
    labelled: bool = True
    inputs: tuple[str, ...] | None = None
    outcomes: dict[str, Outcomes]
    consistency: dict[str, float]
    lost: tuple[str, ...] = ()
    coalitions: list[Outcomes] = Field(default_factory=list)
    stages: dict[str, Outcomes | None] = Field(default_factory=dict)
    mitigated: Mitigated | None = None
    rounded: dict[str, int] = Field(default_factory=dict)
    blurred: tuple[int, ...] = ()
    small: tuple[int, ...] = ()
    comparisons_withheld: bool = False
    each_outcome: dict[str, dict[str, Outcomes]] = Field(default_factory=dict)
    errors: list[list[float]] = Field(default_factory=list)
    shared: dict[str, Outcomes] = Field(default_factory=dict)
    sizes: dict[str, list[int]] = Field(default_factory=dict)

    @property
    def total_rounded(self) -> dict[str, int]:
        """The part of `rounded` that bears on the figures of all sites together."""
        return {
            holder: step for holder, step in self.rounded.items() if holder in of_all(self.outcomes)
        }


def flat(counts: np.ndarray) -> Outcomes:
    return counts.astype(int).ravel().tolist()


def of_all(by_holder: dict[str, Outcomes]) -> dict[str, Outcomes]:
    """The tables that add up to all rows. Beside sites' rounded ones, the total is the coordinator's."""
    return {COORDINATOR: by_holder[COORDINATOR]} if COORDINATOR in by_holder else by_holder


def summed(by_holder: dict[str, Outcomes]) -> np.ndarray:
    return np.sum(list(of_all(by_holder).values()), axis=0)


CountKind = Literal[
    "outcomes",
    "consistency",
    "scores",
    "histogram",
    "values",
    "complete",
    "agreement",
    "kernels",
    "waves",
    "wave-sums",
    "errors",
]
# Of a number: rows, and the prediction, the error and the absolute error with their squares.
ERROR_SUMS = (
    "rows",
    "prediction",
    "prediction squared",
    "error",
    "error squared",
    "absolute error",
)


class Counting(Frozen):
    """Which sums by sensitive group.

    Attributes:
        outcome: What counts as positive: one of several classes, or a standardised number's exceeding this.
        half: In an encrypted vertical study, which half of the held-out rows to count.
    """

    shape: tuple[PositiveInt, ...]
    kind: CountKind
    models: np.ndarray
    rows: Literal["training", "validation"]
    treatment: Treatment | None = None
    outcome: float | None = None
    half: Literal[0, 1] | None = None


class Audited(Frozen):
    """`seen` says, for each value of `predicted`, whether any row has it.

    `rounded_to` is the step of `count_bounds`, or 0 if the outcomes are exact.
    """

    outcomes: np.ndarray
    consistency: np.ndarray
    seen: tuple[bool, ...]
    rounded_to: NonNegativeInt = 0
