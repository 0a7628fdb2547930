"""The families of a generalised linear model, each with its canonical link.

A linear predictor is `[..., rows, equations]`. Only a multinomial model has several equations: one
for each class but the first.

The sums over rows from which Newton's method takes a step. They add up over sites.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit

from fedmerit.data.schema import Target
from fedmerit.data.scoring.tasks import log_probabilities

# A Poisson mean this far above the overall one, in logarithms, comes only from a step that overshot.
FURTHEST = 20


@dataclass(frozen=True)
class Distribution(ABC):
    target: Target

    name = ""
    # What the exponential of a coefficient is.
    ratio = ""

    @property
    def equations(self) -> int:
        return 1

    @abstractmethod
    def null_predictor(self) -> np.ndarray:
        """The intercepts of the model without inputs."""

    @abstractmethod
    def derivatives(
        self, predictor: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By row: minus the log-likelihood, its gradient `[rows, E]` and its Hessian `[rows, E, E]`."""

    def slopes(self, predictors: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The first derivatives alone, for `[K, rows, equations]` predictors."""
        flat = predictors.reshape(-1, self.equations)
        return self.derivatives(flat, np.tile(targets, len(predictors)))[1].reshape(
            predictors.shape
        )

    def outputs(self, predictor: np.ndarray) -> np.ndarray:
        """As the task expects them."""
        return predictor


class Binomial(Distribution):
    name, ratio = "binomial", "odds ratio"

    def null_predictor(self) -> np.ndarray:
        return np.diff(np.log([group.rows for group in self.target.classes]))

    def derivatives(
        self, predictor: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # From the chance of the wrong class, which stays exact where the right one rounds to 1.
        signs = 1 - 2 * targets[:, None]
        wrong = expit(signs * predictor)
        losses = np.logaddexp(0, signs * predictor)[:, 0]
        return losses, signs * wrong, (wrong * (1 - wrong))[..., None]

    def slopes(self, predictors: np.ndarray, targets: np.ndarray) -> np.ndarray:
        # NumPy vectorises tanh, which makes this several times faster than expit.
        return np.tanh(predictors / 2) / 2 + (0.5 - targets[:, None])


class Multinomial(Distribution):
    name, ratio = "multinomial", "relative risk ratio"

    @property
    def equations(self) -> int:
        return len(self.target.classes) - 1

    def null_predictor(self) -> np.ndarray:
        logs = np.log([group.rows for group in self.target.classes])
        return logs[1:] - logs[0]

    def derivatives(
        self, predictor: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        logs, each = log_probabilities(self.outputs(predictor)), np.arange(self.equations)
        chances = np.exp(logs[:, 1:])
        curvature = -chances[:, :, None] * chances[:, None, :]
        curvature[:, each, each] += chances
        losses = -logs[np.arange(len(targets)), targets.astype(int)]
        return losses, chances - (targets[:, None] == 1 + each), curvature

    def outputs(self, predictor: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros_like(predictor[..., :1]), predictor], axis=-1)


class Gaussian(Distribution):
    """On the standardised label."""

    name = "gaussian"

    def null_predictor(self) -> np.ndarray:
        return np.zeros(1)

    def derivatives(
        self, predictor: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        errors = predictor - targets[:, None]
        return np.square(errors[:, 0]) / 2, errors, np.ones((len(targets), 1, 1))


class Poisson(Distribution):
    name, ratio = "poisson", "rate ratio"

    def counts(self, targets: np.ndarray) -> np.ndarray:
        """The label in its own units. Undoing the standardisation must leave a zero exactly zero."""
        counts = targets * self.target.scale + self.target.mean
        return counts * (np.abs(counts) > 1e-12 * abs(self.target.mean))

    def null_predictor(self) -> np.ndarray:
        return np.log([self.target.mean])

    def derivatives(
        self, predictor: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        counts, logs = self.counts(targets)[:, None], self._bounded(predictor)
        means = np.exp(logs)
        return (means - counts * logs)[:, 0], means - counts, means[..., None]

    def outputs(self, predictor: np.ndarray) -> np.ndarray:
        return (np.exp(self._bounded(predictor)) - self.target.mean) / self.target.scale

    def _bounded(self, predictor: np.ndarray) -> np.ndarray:
        return np.minimum(predictor, self.null_predictor() + FURTHEST)


class ProportionalHazards(Distribution):
    """Its likelihood is no sum over rows, so `Cox` differentiates it by risk set."""

    name, ratio = "cox", "hazard ratio"

    def null_predictor(self) -> np.ndarray:
        return np.zeros(1)

    def derivatives(
        self, predictor: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        raise TypeError("A partial likelihood has no derivatives by row.")


def distribution_of(target: Target, asked: str | None = None) -> Distribution:
    of_task: dict[str, type[Distribution]] = {
        "binary": Binomial,
        "multiclass": Multinomial,
        "regression": Gaussian,
        "survival": ProportionalHazards,
    }
    return Poisson(target) if asked == "poisson" else of_task[target.task](target)


if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs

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
    family: Distribution,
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
