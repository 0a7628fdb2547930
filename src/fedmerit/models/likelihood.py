"""The sums over rows from which Newton's method takes a step. They add up over sites."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import numpy as np

from fedmerit.models.families import Family

if TYPE_CHECKING:
    from fedmerit.models.sparse_inputs import SparseInputs

# Twice the log-likelihood that a step expects to gain. One more step then ends at full precision.
SETTLED = 1e-8


@dataclass(frozen=True)
class Likelihood:
    """For each of K fits: minus the log-likelihood and its derivatives, and Pearson's statistic."""

    rows: np.ndarray
    loss: np.ndarray
    pearson: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray

    @staticmethod
    def length(parameters: int) -> int:
        return 3 + parameters + parameters * (parameters + 1) // 2

    @staticmethod
    def mask(kept: np.ndarray) -> np.ndarray:
        """Which of the packed sums are of the `kept` parameters alone."""
        row, column = _upper(len(kept))
        return np.concatenate([np.ones(3, bool), kept, kept[row] & kept[column]])

    def packed(self) -> np.ndarray:
        """`[K, length]`, with half of the symmetric Hessian."""
        row, column = _upper(self.gradient.shape[1])
        upper = self.hessian[:, row, column]
        return np.column_stack([self.rows, self.loss, self.pearson, self.gradient, upper])

    @classmethod
    def unpacked(cls, sums: np.ndarray, parameters: int) -> "Likelihood":
        hessian = sums[:, 3 + parameters :].take(triangle_places(parameters), axis=1)
        return cls(sums[:, 0], sums[:, 1], sums[:, 2], sums[:, 3 : 3 + parameters], hessian)


@dataclass(frozen=True)
class PersonScores:
    """What cluster-robust standard errors need (Liang and Zeger 1986).

    Attributes:
        sides: `[2, width]`. For each input, the people with a row above zero, and with one that is not.
        products: The sum over people of the outer product of each one's gradient.
    """

    rows: int
    people: int
    sides: np.ndarray
    products: np.ndarray

    @staticmethod
    def length(equations: int, width: int) -> int:
        return 2 + 2 * width + equations * width * (equations * width + 1) // 2

    def packed(self) -> np.ndarray:
        upper = self.products[_upper(len(self.products))]
        return np.concatenate([[self.rows, self.people], self.sides.ravel(), upper])

    @classmethod
    def unpacked(cls, sums: np.ndarray, equations: int, width: int) -> "PersonScores":
        products = sums[2 + 2 * width :].take(triangle_places(equations * width))
        return cls(round(sums[0]), round(sums[1]), sums[2 : 2 + 2 * width].reshape(2, -1), products)


def add_likelihood(
    sums: np.ndarray,
    family: Family,
    inputs: "SparseInputs",
    targets: np.ndarray,
    fit: np.ndarray,
    weights: np.ndarray,
) -> None:
    """To one packed `Likelihood`, for an `[equations, width]` fit."""
    (equations, width), together = fit.shape, np.zeros(len(targets), int)
    losses, slopes, curvature = family.derivatives(inputs.times(fit), targets)
    pearson = np.minimum(np.square(slopes[:, 0]) / np.maximum(curvature[:, 0, 0], 1e-12), 1e12)
    sums[:3] += weights.sum(), weights @ losses, weights @ pearson
    gradient, hessian = sums[3 : 3 + fit.size].reshape(1, *fit.shape), sums[None, 3 + fit.size :]
    inputs.add_sums(gradient, slopes * weights[:, None], together)
    for one, other in combinations_with_replacement(range(equations), 2):
        own = weights * curvature[:, one, other]
        own = np.maximum(own, 0) if one == other else own
        inputs.add_products(hessian, own, together, fit.size, (one * width, other * width))


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For a positive definite matrix, which separation can bring within rounding of singular."""
    scales = np.sqrt(matrix.diagonal().clip(1e-300))
    balanced = matrix / scales / scales[:, None]
    balanced.flat[:: len(matrix) + 1] += 1e-15
    return (np.linalg.solve(balanced, (right.T / scales).T).T / scales).T


@cache
def triangle_places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its upper triangle."""
    places, (row, column) = np.empty((size, size), np.intp), _upper(size)
    places[row, column] = places[column, row] = np.arange(len(row))
    return places


@cache
def _upper(size: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(size)
