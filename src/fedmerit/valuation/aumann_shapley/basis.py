"""The fixed inputs on which rows are valued. They depend on the schema alone, never on a label.

The Aumann-Shapley path, as sites are told of it.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt
from scipy import sparse

from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import stream
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.models.census.queries import Folds

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs


def linear_width(schema: Schema) -> int:
    return DesignMatrix(schema).width - 1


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
        found, linear = (
            np.empty((len(inputs), shape.width - first)),
            inputs[:, self._kept[1 + first :]],
        )
        start, end = shape.linear - first, found.shape[1] - shape.has_constant
        found[:, :start], found[:, end:] = (
            linear if self._hashing is None else linear @ self._hashing,
            1,
        )
        if shape.features:
            np.maximum(
                np.matmul(inputs, self._weights, out=found[:, start:end]),
                0,
                out=found[:, start:end],
            )
        return found

    def as_sparse(self, rows: Rows) -> "SparseInputs":
        """The same after a constant."""
        indicators, ones, _ = plain = self.design.as_sparse(rows)
        if self._hashing is not None:
            indicators, ones = 1, ones[:, :1].copy()
        elif self.shape.withheld:
            indicators, ones = int(self._kept.searchsorted(indicators)), self._places.take(ones)
            ones.sort(axis=1)
        return plain._replace(
            indicators=indicators, ones=ones, numbers=self.of(rows, indicators - 1)
        )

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


SKETCH_BUCKETS = 256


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
