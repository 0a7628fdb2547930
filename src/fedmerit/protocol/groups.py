"""Counting by sensitive group."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.models.treatment import Treatment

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
