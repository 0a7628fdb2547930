"""What sites and coordinator compute alike: the inputs, a point of the path, and the sums there.

The inputs depend on the schema alone, never on a label. The sums are a loss's derivatives by fold,
and add up over sites. A label of several classes has one equation for each, against the rest.

The inputs are the linear model's, with long tails drawn in by 2 asinh(x/2). Unless the study's model is
linear, random ReLU features join them: one for every 40 rows, and at most 128. Very many inputs are
hashed together (Weinberger et al. 2009). A numeric label enters by its normal score, since on its own
scale a few large values would decide. With a validation file the sites share one intercept, as the
trained model does, so that a site can teach a subgroup's higher or lower risk.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, PositiveInt
from scipy import sparse

from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import stream
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.models.census.queries import Folds
from fedmerit.models.likelihood import triangle_places

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs

# Errors come from this many replicates. Replicate k weighs the rows of fold k, modulo the number of
# folds, at random.
GROUPS = 20
SKETCH_BUCKETS = 256


class BasisShape(Frozen):
    """
    Attributes:
        linear: How many inputs are the table's own.
        withheld, idle: The design's columns, and the features, that too few people stand behind.
        has_constant: Whether the last input is a constant, for an intercept that sites share.
    """

    linear: NonNegativeInt
    features: NonNegativeInt = 0
    withheld: tuple[PositiveInt, ...] = ()
    idle: tuple[NonNegativeInt, ...] = ()
    has_constant: bool = False

    @property
    def width(self) -> int:
        return self.linear + self.features - len(self.idle) + self.has_constant


def drawn_in(numbers: np.ndarray) -> np.ndarray:
    """Without long tails, so that a few wild cells cannot decide a payout."""
    return 2 * np.arcsinh(numbers / 2)


@dataclass(frozen=True)
class Basis:
    """The linear model's inputs, then random ReLU features of two or three columns, then any constant.

    Where `linear` is below their number, the inputs are hashed together (Weinberger et al. 2009).
    """

    design: DesignMatrix
    shape: BasisShape

    def of(self, rows: Rows, first: int = 0) -> np.ndarray:
        """`[rows, width]`, from the `first` of the linear inputs on."""
        inputs, shape = self.design.of(rows), self.shape
        numbers = inputs[:, inputs.shape[1] - rows.numbers.shape[1] :]
        numbers[:] = drawn_in(numbers)
        found = np.empty((len(inputs), shape.width - first))
        linear = inputs[:, self._kept[1 + first :]]
        start, end = shape.linear - first, found.shape[1] - shape.has_constant
        found[:, :start] = linear if self._hashing is None else linear @ self._hashing
        found[:, end:] = 1
        if shape.features:
            features = np.matmul(inputs, self._weights, out=found[:, start:end])
            np.maximum(features, 0, out=features)
        return found

    def as_sparse(self, rows: Rows) -> "SparseInputs":
        """The same after a constant."""
        indicators, ones, _ = plain = self.design.as_sparse(rows)
        if self._hashing is not None:
            indicators, ones = 1, ones[:, :1].copy()
        elif self.shape.withheld:
            indicators, ones = int(self._kept.searchsorted(indicators)), self._places.take(ones)
            ones.sort(axis=1)
        numbers = self.of(rows, indicators - 1)
        return plain._replace(indicators=indicators, ones=ones, numbers=numbers)

    @cached_property
    def _kept(self) -> np.ndarray:
        return np.delete(np.arange(self.design.width), self.shape.withheld)

    @cached_property
    def _places(self) -> np.ndarray:
        """Of each of the design's columns among the kept ones, or past the end."""
        places = np.full(self.design.width + 1, self.design.width, np.uint32)
        places[self._kept] = np.arange(len(self._kept))
        return places

    @cached_property
    def _hashing(self) -> sparse.csr_array | None:
        count, linear, random = len(self._kept) - 1, self.shape.linear, stream(0, "hashing")
        if linear == count:
            return None
        places = np.arange(count), random.permutation(count) % linear
        return sparse.csr_array((random.choice([-1.0, 1.0], count), places), (count, linear))

    @cached_property
    def _weights(self) -> np.ndarray:
        blocks = [block for block in self.design.blocks if block.kind in ("number", "category")]
        features, random = self.shape.features, stream(0, "basis")
        weights = np.zeros((self.design.width, features))
        for index, feature in enumerate(weights.T):
            chosen = random.permutation(len(blocks))[: 2 + index % 2]
            for block in (blocks[place] for place in chosen):
                feature[block.columns] = random.normal(size=len(block.levels)) / len(chosen) ** 0.5
            feature[0] = random.normal(scale=0.5)
        for block, commonest in self.design.commonest_levels:
            # A withheld level is the commonest one in every feature.
            shared = weights[commonest].copy() * (commonest in self.shape.withheld)
            weights[0] += shared
            weights[block.columns] -= shared
        weights[list(self.shape.withheld)] = 0
        # Together they weigh about as much as the columns themselves.
        scale = min(1, 2 * (len(blocks) / features) ** 0.5)
        return np.delete(weights, self.shape.idle, axis=1) * scale


@lru_cache(4)
def basis_of(schema: Schema, shape: BasisShape) -> Basis:
    return Basis(DesignMatrix(schema), shape)


class PathPoint(Frozen):
    """An `[equations, width]` model on the valuation's basis.

    Attributes:
        own_intercept: Whether the site fits one of its own, which then takes the constant's place.
        weight: That of each of the site's rows.
        cuts, scores: A numeric label is replaced by the score of its bin.
        rare_classes: Those that too few people have in some fold. They count as the commonest.
    """

    model: np.ndarray
    basis: BasisShape
    own_intercept: bool = True
    folds: Folds
    weight: float = Field(default=1, gt=0, le=1)
    cuts: np.ndarray
    scores: np.ndarray
    rare_classes: tuple[NonNegativeInt, ...] = ()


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
        return 1 + equations * (width * (folds + GROUPS) + folds * width * (width + 1) // 2)

    @staticmethod
    def packed(*parts: ArrayLike) -> np.ndarray:
        """The fields in their order, with only the upper triangle of each Hessian."""
        return np.concatenate([np.ravel(part) for part in parts])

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
