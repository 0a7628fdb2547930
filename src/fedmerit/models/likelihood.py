"""The sums over rows from which Newton's method takes a step. They add up over sites."""

from dataclasses import dataclass
from functools import cache

import numpy as np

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
        row, column = upper_triangle(len(kept))
        return np.concatenate([np.ones(3, bool), kept, kept[row] & kept[column]])

    def packed(self) -> np.ndarray:
        """`[K, length]`, with half of the symmetric Hessian."""
        row, column = upper_triangle(self.gradient.shape[1])
        upper = self.hessian[:, row, column]
        return np.column_stack([self.rows, self.loss, self.pearson, self.gradient, upper])

    @classmethod
    def unpacked(cls, sums: np.ndarray, parameters: int) -> "Likelihood":
        hessian = sums[:, 3 + parameters :].take(triangle_places(parameters), axis=1)
        return cls(sums[:, 0], sums[:, 1], sums[:, 2], sums[:, 3 : 3 + parameters], hessian)

    def penalised(
        self, row: int, penalties: np.ndarray, offset: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """One fit's loss, gradient and Hessian, with a ridge penalty on its offset from the null."""
        loss = self.loss[row] + penalties @ np.square(offset) / 2
        return loss, self.gradient[row] + penalties * offset, self.hessian[row] + np.diag(penalties)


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

    @staticmethod
    def sides_of(above: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """From which inputs are above zero, in rows where each person's begin at one of `starts`."""
        sides = above, ~above
        return np.array([np.logical_or.reduceat(side, starts).sum(axis=0) for side in sides])

    def packed(self) -> np.ndarray:
        upper = self.products[upper_triangle(len(self.products))]
        return np.concatenate([[self.rows, self.people], self.sides.ravel(), upper])

    @classmethod
    def unpacked(cls, sums: np.ndarray, equations: int, width: int) -> "PersonScores":
        products = sums[2 + 2 * width :].take(triangle_places(equations * width))
        return cls(round(sums[0]), round(sums[1]), sums[2 : 2 + 2 * width].reshape(2, -1), products)


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For a positive definite matrix, which separation can bring within rounding of singular."""
    scales = np.sqrt(matrix.diagonal().clip(1e-300))
    balanced = matrix / scales / scales[:, None]
    balanced.flat[:: len(matrix) + 1] += 1e-15
    return (np.linalg.solve(balanced, (right.T / scales).T).T / scales).T


@cache
def triangle_places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its upper triangle."""
    places, (row, column) = np.empty((size, size), np.intp), upper_triangle(size)
    places[row, column] = places[column, row] = np.arange(len(row))
    return places


@cache
def upper_triangle(size: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(size)
