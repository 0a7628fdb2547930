"""What the ledger holds of the Aumann-Shapley value.

A loss's derivatives by fold, from which Aumann-Shapley values follow. They add up over sites.

Errors come from `GROUPS` replicates. Replicate k weighs the rows of fold k, modulo the number of folds,
at random. A label of several classes has one equation for each, against the rest.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from fedmerit.core.frozen import Frozen
from fedmerit.models.likelihood import triangle_places
from fedmerit.models.training.records import BasisSize, RoundRecord

# The share of their size by which the sites' own values may miss their total.
MOST_UNEXPLAINED = 1e-3


class ValuedInputs(BasisSize):
    """Those that were used. Too few people in some fold stood behind the `merged` columns and classes."""

    merged: tuple[str, ...] = ()
    rare_classes: tuple[str, ...] = ()


class Overlap(Frozen):
    """Two sites that hold about this many of the same rows."""

    sites: tuple[str, str]
    rows: float


class ValuedSite(Frozen):
    """
    Attributes:
        units: Its rows or people, without its own copies.
        copies: The rows dropped as copies.
        weight: That of each unit; below 1 if another site holds some of them too.
        errors: By replicate. Their squares add up to the value's variance.
        slope: The calibration slope of its rows under the model fitted without them, and its error.
        by_judge: Its value as each site's rows see it.
    """

    units: int
    copies: int
    weight: float
    value: float
    errors: tuple[float, ...]
    slope: tuple[float, float] | None = None
    by_judge: dict[str, float] = Field(default_factory=dict)


class RowValues(RoundRecord):
    """
    Attributes:
        penalty: The ridge penalty at which the held-out loss is least, and the path ends.
        unexplained: How far the sites' own values miss their total, as a share of their size.
        corrected: The sites that misreported, and whose values come from their masked sums instead.
    """

    kind: Literal["row-values"] = "row-values"
    sites: dict[str, ValuedSite]
    overlaps: tuple[Overlap, ...]
    folds: int
    penalty: float
    unexplained: float | None = None
    corrected: tuple[str, ...] = ()
    inputs: ValuedInputs | None = None


GROUPS = 20


@dataclass(frozen=True)
class FoldSums:
    """
    Attributes:
        units: The rows, or people.
        gradients: `[folds, equations, width]`.
        deviations: `[GROUPS, equations, width]`, random sums of gradients about the site's mean.
        hessians: `[folds, equations, width, width]`.
    """

    units: float
    gradients: np.ndarray
    deviations: np.ndarray
    hessians: np.ndarray

    @staticmethod
    def length(folds: int, equations: int, width: int) -> int:
        return 1 + equations * width * (folds + GROUPS) + folds * equations * _half(width)

    @staticmethod
    def packed(
        units: float, gradients: np.ndarray, deviations: np.ndarray, triangles: np.ndarray
    ) -> np.ndarray:
        """With only the upper triangle of each Hessian."""
        return np.concatenate(
            [np.ravel(part) for part in (units, gradients, deviations, triangles)]
        )

    @classmethod
    def unpacked(cls, sums: np.ndarray, folds: int, equations: int, width: int) -> "FoldSums":
        middle, end = (1 + equations * width * count for count in (folds, folds + GROUPS))
        return cls(
            sums[0],
            sums[1:middle].reshape(folds, equations, width),
            sums[middle:end].reshape(GROUPS, equations, width),
            sums[end:].reshape(folds, equations, -1).take(triangle_places(width), axis=2),
        )

    def by_fold(self, shifts: np.ndarray) -> np.ndarray:
        """Each fold's gradient at that fold's model.

        Both are `[folds, equations, width, 1 + GROUPS]`: on all rows, and then in each replicate.
        `shifts` lead from the shared point to the models.
        """
        return self._replicates() + self.hessians @ shifts

    def outside_fold(self, shifts: np.ndarray | None = None) -> np.ndarray:
        """The same over the rows that train each fold's model. Without shifts, at the shared point."""
        gradients = complement(self._replicates())
        return gradients if shifts is None else gradients + complement(self.hessians) @ shifts

    def _replicates(self) -> np.ndarray:
        found, groups = np.repeat(self.gradients[..., None], 1 + GROUPS, axis=3), np.arange(GROUPS)
        found[groups % len(found), :, :, 1 + groups] -= self.deviations
        return found


def complement(by_fold: np.ndarray) -> np.ndarray:
    """The sum over the other folds. A single fold trains on itself: other rows judge its model."""
    return by_fold.sum(axis=0) - by_fold if len(by_fold) > 1 else by_fold


def marginal_value(sums: FoldSums, shifts: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """How fast the judges' loss falls as these rows gain weight, `[1 + GROUPS]`."""
    return np.einsum("fewr,fewr->r", sums.outside_fold(shifts), directions)


def value_weights(shifts: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The value on all rows is the packed sums times these, for `[folds, equations, width]` arrays."""
    (_, equations, width), (row, column) = shifts.shape, np.triu_indices(shifts.shape[2])
    by_hessian = directions[:, :, row] * shifts[:, :, column]
    by_hessian += directions[:, :, column] * shifts[:, :, row] * (row != column)
    unused = np.zeros((GROUPS, equations, width))
    return FoldSums.packed(0, complement(directions), unused, complement(by_hessian))


def _half(width: int) -> int:
    return width * (width + 1) // 2
