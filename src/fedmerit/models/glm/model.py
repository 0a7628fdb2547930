"""Generalised linear models (Nelder and Wedderburn 1972), each with its canonical link.

A linear predictor is `[..., rows, equations]`.
"""

from abc import abstractmethod
from itertools import combinations_with_replacement

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.data.scoring.tasks import log_probabilities
from fedmerit.models.likelihood import Likelihood, PersonScores
from fedmerit.models.regression.model import Regression, in_parts, rows_at_once

# By row: minus the log-likelihood, its gradient `[rows, E]` and its Hessian `[rows, E, E]`.
Derivatives = tuple[np.ndarray, np.ndarray, np.ndarray]
_CELLS_IN_CACHE = 2**16
# A Poisson mean this far above the overall one, in logarithms, comes only from a step that overshot.
_FURTHEST = 20
_MOST_STEPS = 100


class Glm(Regression):
    """`baseline` is what the exponential of its intercept is."""

    title: str
    baseline = ""
    adds_over_rows = True

    @abstractmethod
    def derivatives(self, predictor: np.ndarray, targets: np.ndarray) -> Derivatives: ...

    def slopes(self, predictors: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The first derivatives alone, for `[K, rows, equations]` predictors."""
        flat, repeated = predictors.reshape(-1, self.equations), np.tile(targets, len(predictors))
        return self.derivatives(flat, repeated)[1].reshape(predictors.shape)

    def likelihood(self, rows: Rows, fits: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        total, width = np.zeros((len(fits), Likelihood.length(self.parameters))), self.design.width
        for part in in_parts(rows, 1 + rows.numbers.shape[1] + rows.codes.shape[1]):
            folds = np.zeros(len(part)) if part.folds is None else part.folds
            inputs, together = self.design.as_sparse(part), np.zeros(len(part), int)
            offsets, given = self.offsets(part), self.weights(part)
            for sums, fit, fold in zip(total, fits.reshape(-1, *self.shape), left_out, strict=True):
                weights = given * (inside := folds != fold)
                losses, slopes, curvature = self.derivatives(
                    inputs.times(fit) + offsets, part.targets
                )
                pearson = np.square(slopes[:, 0]) / np.maximum(curvature[:, 0, 0], 1e-12)
                sums[:3] += inside.sum(), weights @ losses, weights @ np.minimum(pearson, 1e12)
                gradient, hessian = sums[3 : 3 + fit.size], sums[None, 3 + fit.size :]
                inputs.add_sums(gradient.reshape(1, -1, width), slopes * weights[:, None], together)
                for one, other in combinations_with_replacement(range(self.equations), 2):
                    own = weights * curvature[:, one, other]
                    own = np.maximum(own, 0) if one == other else own
                    corner = one * width, other * width
                    inputs.add_products(hessian, own, together, fit.size, corner)
        return total

    def gradient_sums(self, rows: Rows, fits: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """For many fits in a few large products."""
        total, (equations, width) = np.zeros((len(fits), 1 + self.parameters)), self.shape
        for part in in_parts(rows, width):
            inputs, step = self.design.of(part), max(1, _CELLS_IN_CACHE // (len(part) * equations))
            weighted = inputs * self.weights(part)[:, None]
            for own in (slice(start, start + step) for start in range(0, len(fits), step)):
                flat = fits[own].reshape(-1, width) @ inputs.T
                if len(self.offset_places):
                    flat += self.offsets(part).T
                slopes = self.slopes(flat.reshape(-1, equations, len(part)).mT, part.targets).mT
                if part.folds is None:
                    total[own, 0] += len(part)
                else:
                    inside = part.folds != left_out[own, None]
                    slopes = slopes * inside[:, None]
                    total[own, 0] += inside.sum(axis=1)
                total[own, 1:] += (slopes.reshape(-1, len(part)) @ weighted).reshape(
                    len(slopes), -1
                )
        return total

    def information_slopes(self, rows: Rows, fit: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        total, (equations, width) = np.zeros(self.shape), self.shape
        blocks = inverse.reshape(*self.shape, *self.shape).swapaxes(0, 1).reshape(width, -1)
        for part in in_parts(rows, equations * self.parameters):
            inputs = self.design.of(part)
            predictor = inputs @ fit.reshape(self.shape).T + self.offsets(part)
            halves = (inputs @ blocks).reshape(len(part), equations, equations, width)
            slopes = self.trace_slopes(
                predictor,
                self.derivatives(predictor, part.targets)[2],
                np.einsum("rabw,rw->rab", halves, inputs),
            )
            total += (slopes * self.weights(part)[:, None]).T @ inputs
        return total.ravel()

    def trace_slopes(
        self, predictor: np.ndarray, curvature: np.ndarray, forms: np.ndarray
    ) -> np.ndarray:
        """By row, the gradient of tr(`forms` · `curvature`) by the predictor. Both are `[rows, E, E]`."""
        return self.curvature_slopes(predictor, curvature[:, 0])[0] * forms[:, 0]

    def person_scores(self, rows: Rows, fit: np.ndarray) -> PersonScores:
        assert rows.persons is not None
        order = np.argsort(rows.persons, stable=True)
        starts = np.append(np.unique(rows.persons[order], return_index=True)[1], len(rows))
        sides, products = np.zeros((2, self.design.width)), np.zeros((self.parameters,) * 2)
        step = max(1, rows_at_once(self.parameters) * (len(starts) - 1) // len(rows))
        for first in range(0, len(starts) - 1, step):
            bounds = starts[first : first + step + 1]
            part, own = rows.take(order[bounds[0] : bounds[-1]]), bounds[:-1] - bounds[0]
            inputs = self.design.of(part)
            predictor = inputs @ fit.reshape(self.shape).T + self.offsets(part)
            slopes = self.derivatives(predictor, part.targets)[1] * self.weights(part)[:, None]
            by_row = (slopes[..., None] * inputs[:, None]).reshape(len(part), -1)
            scores = np.add.reduceat(by_row, own)
            products += scores.T @ scores
            sides += PersonScores.sides_of(inputs > 0, own)
        return PersonScores(len(rows), len(starts) - 1, sides, products)

    def row_losses(self, predictor: np.ndarray, rows: Rows) -> np.ndarray:
        return self.derivatives(predictor, rows.targets)[0]

    def row_shifts(self, rows: Rows, fits: np.ndarray, spread: float) -> np.ndarray:
        if not spread:
            return np.zeros((len(rows), self.equations))
        predictor = self.design.as_sparse(rows).times(fits) + self.offsets(rows)
        return np.full((len(rows), 1), spread * self.mode(predictor, rows.targets, spread))

    def mode(self, predictor: np.ndarray, targets: np.ndarray, spread: float) -> float:
        """The site's likeliest own intercept, in units of the deviation `spread` between sites."""
        mode = 0.0
        for _ in range(_MOST_STEPS):
            _, slopes, curvature = self.derivatives(predictor + spread * mode, targets)
            step = (spread * slopes.sum() + mode) / (1 + spread**2 * curvature.sum())
            # A long step could overshoot for ever, unless the loss is quadratic.
            mode -= step if self.is_linear else step / max(1, abs(spread * step))
            if abs(step) < 1e-11:
                break
        return float(mode)

    def curvature_slopes(
        self, predictor: np.ndarray, curvature: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The loss's third and fourth derivatives, of one equation."""
        return np.zeros_like(curvature), np.zeros_like(curvature)


class Multinomial(Glm):
    name, title = "multinomial", "Multinomial logistic"
    ratio, baseline = "relative risk ratio", "relative risk"

    def null_predictor(self) -> np.ndarray:
        logs = np.log([group.rows for group in self.target.classes])
        return logs[1:] - logs[0]

    def derivatives(self, predictor: np.ndarray, targets: np.ndarray) -> Derivatives:
        logs, each = log_probabilities(self.outputs(predictor)), np.arange(self.equations)
        chances = np.exp(logs[:, 1:])
        curvature = -chances[:, :, None] * chances[:, None, :]
        curvature[:, each, each] += chances
        losses = -logs[np.arange(len(targets)), targets.astype(int)]
        return losses, chances - (targets[:, None] == 1 + each), curvature

    def trace_slopes(
        self, predictor: np.ndarray, curvature: np.ndarray, forms: np.ndarray
    ) -> np.ndarray:
        chances = np.exp(log_probabilities(self.outputs(predictor))[:, 1:])
        by_chance = np.einsum("raa->ra", forms) - 2 * np.einsum("rab,rb->ra", forms, chances)
        return np.asarray(np.einsum("rab,rb->ra", curvature, by_chance))

    def outputs(self, predictor: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros_like(predictor[..., :1]), predictor], axis=-1)


class Binomial(Glm):
    name, title, ratio, baseline = "binomial", "Logistic", "odds ratio", "odds"

    def null_predictor(self) -> np.ndarray:
        return np.diff(np.log([group.rows for group in self.target.classes]))

    def derivatives(self, predictor: np.ndarray, targets: np.ndarray) -> Derivatives:
        # From the chance of the wrong class, which stays exact where the right one rounds to 1.
        signs = 1 - 2 * targets[:, None]
        logits = signs * predictor
        # One vectorised exponential serves both, at a third of the cost of expit and logaddexp.
        odds = np.exp(-np.abs(logits))
        wrong = np.maximum(odds, logits > 0) / (1 + odds)
        losses = (np.maximum(logits, 0) + np.log1p(odds))[:, 0]
        return losses, signs * wrong, (wrong * (1 - wrong))[..., None]

    def row_losses(self, predictor: np.ndarray, rows: Rows) -> np.ndarray:
        logits = (1 - 2 * rows.targets) * predictor[:, 0]
        return np.asarray(np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))))

    def slopes(self, predictors: np.ndarray, targets: np.ndarray) -> np.ndarray:
        # NumPy vectorises tanh, which makes this several times faster than expit.
        return np.tanh(predictors / 2) / 2 + (0.5 - targets[:, None])

    def curvature_slopes(
        self, predictor: np.ndarray, curvature: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return -curvature * np.tanh(predictor / 2), curvature * (1 - 6 * curvature)


class Gaussian(Glm):
    name, title = "gaussian", "Linear"
    is_linear = True

    def derivatives(self, predictor: np.ndarray, targets: np.ndarray) -> Derivatives:
        errors = predictor - targets[:, None]
        return np.square(errors[:, 0]) / 2, errors, np.ones((len(targets), 1, 1))


class Poisson(Glm):
    name, title, ratio, baseline = "poisson", "Poisson", "rate ratio", "mean count"
    shows_dispersion = True

    @property
    def largest_predictor(self) -> float:
        return float(self.null[0] + _FURTHEST)

    def label_problem(self, targets: np.ndarray) -> tuple[np.ndarray, str] | None:
        problem = "is no count. Correct it, name it with --missing, or remove family=poisson."
        return (negative, problem) if (negative := self._counts(targets) < 0).any() else None

    def null_predictor(self) -> np.ndarray:
        return np.log([self.target.mean])

    def derivatives(self, predictor: np.ndarray, targets: np.ndarray) -> Derivatives:
        counts, logs = self._counts(targets)[:, None], np.minimum(predictor, self.largest_predictor)
        means = np.exp(logs)
        return (means - counts * logs)[:, 0], means - counts, means[..., None]

    def curvature_slopes(
        self, predictor: np.ndarray, curvature: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return curvature, curvature

    def outputs(self, predictor: np.ndarray) -> np.ndarray:
        means = np.exp(np.minimum(predictor, self.largest_predictor))
        return (means - self.target.mean) / self.target.scale

    def _counts(self, targets: np.ndarray) -> np.ndarray:
        """The label in its own units. Undoing the standardisation must leave a zero exactly zero."""
        counts = targets * self.target.scale + self.target.mean
        return counts * (np.abs(counts) > 1e-12 * abs(self.target.mean))
