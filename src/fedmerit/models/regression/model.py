"""Generalised linear models (Nelder and Wedderburn 1972), in float64.

A penalised regression on rows that lie in one place.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import InputError, quoted
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.likelihood import (
    SETTLED,
    Likelihood,
    PersonScores,
    Poisson,
    add_likelihood,
    distribution_of,
    solve,
)

_CELLS_AT_ONCE, _CELLS_IN_CACHE, _PRODUCTS_A_STEP = 2**18, 2**16, 400_000
_CELLS_KEPT = 2**13
# The fold that the fit on every row leaves out.
NO_FOLD = -1


class Regression(Model):
    """Its vector holds the fit on all training rows and then, for each fold, the fit without it."""

    dtype = np.float64
    has_intercept = True

    def __init__(self, spec: ModelSpec, schema: Schema) -> None:
        self.family, self.design = (
            distribution_of(schema.target, spec.family),
            DesignMatrix(schema, spec.sites),
        )
        self.fits, self.shape = 1 + spec.folds, (self.family.equations, self.design.width)
        self.parameters = self.shape[0] * self.shape[1]
        self.size = self.fits * self.parameters
        if self.parameters > limits.NEWTON_PARAMETERS:
            widest = max(self.design.blocks, key=lambda block: len(block.levels))
            raise InputError(
                f"This {spec.name} has {self.parameters:,} parameters, and the limit is "
                f"{limits.NEWTON_PARAMETERS:,}. Column {quoted(widest.name)} has the most levels, "
                f"{len(widest.levels):,}. Use fewer columns with --keep or --drop, or fewer classes."
            )

    @property
    def free_parameters(self) -> int:
        return self.family.equations * self.design.free_columns

    def initial(self) -> np.ndarray:
        fits = np.zeros((self.fits, *self.shape))
        fits[..., 0] = self.family.null_predictor()
        return fits.ravel()

    def step_cost(self, rows: int) -> float:
        return self.fits * (5 + rows * self.parameters**2 / _PRODUCTS_A_STEP)

    def label_problem(self, targets: np.ndarray) -> tuple[np.ndarray, str] | None:
        if isinstance(self.family, Poisson) and (negative := self.family.counts(targets) < 0).any():
            return (
                negative,
                "is no count. Correct it, name it with --missing, or remove family=poisson.",
            )
        return None

    def likelihood(self, rows: Rows, fits: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """Packed, for each of `[K, parameters]` fits on the rows outside its `left_out` fold."""
        total = np.zeros((len(fits), Likelihood.length(self.parameters)))
        for part in self.parts(rows, 1 + rows.numbers.shape[1] + rows.codes.shape[1]):
            folds = np.zeros(len(part)) if part.folds is None else part.folds
            inputs, stack = self.design.as_sparse(part), fits.reshape(-1, *self.shape)
            for sums, fit, fold in zip(total, stack, left_out, strict=True):
                add_likelihood(sums, self.family, inputs, part.targets, fit, 1.0 * (folds != fold))
        return total

    def gradient_sums(self, rows: Rows, fits: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """The rows and then the gradient, for many fits in a few large products."""
        total, (equations, width) = np.zeros((len(fits), 1 + self.parameters)), self.shape
        for part in self.parts(rows):
            inputs, step = self.design.of(part), max(1, _CELLS_IN_CACHE // (len(part) * equations))
            for own in (slice(start, start + step) for start in range(0, len(fits), step)):
                predictors = (fits[own].reshape(-1, width) @ inputs.T).reshape(
                    -1, equations, len(part)
                )
                slopes = self.family.slopes(predictors.mT, part.targets).mT
                if part.folds is None:
                    total[own, 0] += len(part)
                else:
                    inside = part.folds != left_out[own, None]
                    slopes, total[own, 0] = (
                        slopes * inside[:, None],
                        total[own, 0] + inside.sum(axis=1),
                    )
                total[own, 1:] += (slopes.reshape(-1, len(part)) @ inputs).reshape(len(slopes), -1)
        return total

    def person_scores(self, rows: Rows, fit: np.ndarray) -> PersonScores:
        assert rows.persons is not None
        order = np.argsort(rows.persons, stable=True)
        starts = np.append(np.unique(rows.persons[order], return_index=True)[1], len(rows))
        sides, products = np.zeros((2, self.design.width)), np.zeros((self.parameters,) * 2)
        step = max(1, _CELLS_AT_ONCE // self.parameters * (len(starts) - 1) // len(rows))
        for first in range(0, len(starts) - 1, step):
            bounds = starts[first : first + step + 1]
            part, own = rows.take(order[bounds[0] : bounds[-1]]), bounds[:-1] - bounds[0]
            inputs = self.design.of(part)
            _, slopes, _ = self.family.derivatives(inputs @ fit.reshape(self.shape).T, part.targets)
            scores = np.add.reduceat(
                (slopes[..., None] * inputs[:, None]).reshape(len(part), -1), own
            )
            products += scores.T @ scores
            sides += [
                np.logical_or.reduceat(side, own).sum(axis=0) for side in (inputs > 0, inputs <= 0)
            ]
        return PersonScores(len(rows), len(starts) - 1, sides, products)

    def predictor(self, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        """A row that has a fold is predicted by the fit that left it out."""
        # A tiny site would spend most of each request on building it.
        kept = self.design.of(rows) if len(rows) * self.design.width <= _CELLS_KEPT else None

        def of_part(part: Rows, stack: np.ndarray) -> np.ndarray:
            inputs, each = self.design.of(part) if kept is None else kept, np.arange(len(part))
            if part.folds is None:
                return inputs @ stack[:, 0].mT
            return np.stack([(inputs @ fits.mT)[1 + part.folds, each] for fits in stack])

        def predict(models: np.ndarray) -> np.ndarray:
            stack = models.reshape(len(models), self.fits, *self.shape)
            parts = [of_part(part, stack) for part in self.parts(rows)]
            return self.family.outputs(np.concatenate(parts, axis=1))

        return predict

    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        first, *others = vector.reshape(self.fits, *self.shape)
        return {"coefficients": first} | {
            f"fold.{i}.coefficients": fit for i, fit in enumerate(others)
        }

    def vector(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([tensors[name].ravel() for name in self.tensors(np.zeros(self.size))])

    def parts(self, rows: Rows, width: int | None = None) -> Iterator[Rows]:
        """Only a part of the design matrix exists at a time."""
        step = max(256, _CELLS_AT_ONCE // (width or self.design.width))
        if len(rows) <= step:
            yield rows
            return
        for start in range(0, len(rows), step):
            yield rows.take(slice(start, start + step))


_MOST_STEPS, _ROWS_A_PARAMETER = 100, 100


def fitted_alone(
    model: Regression,
    rows: Rows,
    penalties: np.ndarray,
    kept: np.ndarray | None = None,
    near: np.ndarray | None = None,
) -> np.ndarray:
    """The model's vector, with only the `kept` parameters fitted. `near` is a start for many rows."""
    centre = model.initial()[: model.parameters]
    free = np.ones(len(centre), bool) if kept is None else kept.copy()
    free[0] = model.has_intercept
    is_near = near is not None and len(rows) >= _ROWS_A_PARAMETER * model.parameters
    fits = (
        (near if near is not None and is_near else model.initial()).reshape(model.fits, -1).copy()
    )
    # Under cross-validation only the folds' fits are ever scored.
    for place in range(model.fits > 1, model.fits):
        fit, accepted, least = fits[place], fits[place].copy(), np.inf
        for _ in range(_MOST_STEPS):
            sums = model.likelihood(rows, fit[None], np.array([place + NO_FOLD]))
            found, offset = Likelihood.unpacked(sums, len(fit)), fit - centre
            loss = found.loss[0] + penalties @ np.square(offset) / 2
            if loss > least + 1e-10 * (1 + abs(least)):
                fit[:] = (fit + accepted) / 2
                continue
            gradient, accepted, least = (
                (found.gradient[0] + penalties * offset)[free],
                fit.copy(),
                loss,
            )
            step = solve((found.hessian[0] + np.diag(penalties))[np.ix_(free, free)], gradient)
            fit[free] -= step
            if gradient @ step < SETTLED:
                break
    return fits.ravel()
