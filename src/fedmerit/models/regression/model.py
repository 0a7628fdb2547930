"""A linear predictor in float64, and its penalised fit on rows that lie in one place."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import InputError, quoted
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.federation.model import ModelSpec
from fedmerit.models.census.columns import DesignedModel
from fedmerit.models.likelihood import SETTLED, Likelihood, PersonScores, solve

_CELLS_AT_ONCE, _CELLS_KEPT, _PRODUCTS_A_STEP = 2**18, 2**13, 400_000
# With fewer, building the dense design costs more than its product saves.
_MANY_FITS = 16
_MOST_STEPS, _ROWS_A_PARAMETER = 100, 100
# The fold that the fit on every row leaves out.
NO_FOLD = -1


class Regression(DesignedModel):
    """Its vector holds the fit on all training rows and then, for each fold, the fit without it.

    A fit is `[equations, width]`. Several classes have an equation each, except the first.

    Attributes:
        ratio: What the exponential of a coefficient is, if anything.
        is_linear: Whether it fits the standardised label, whose variance it must estimate.
        shows_dispersion: Whether Pearson's statistic checks the variance that it assumes.
        adds_over_rows: Whether the likelihood's sums over two sets of rows add up to those over both.
        corrects_clusters: Whether its robust errors take a factor for small samples.
    """

    name: str
    ratio = ""
    dtype = np.float64
    has_intercept = corrects_clusters = True
    is_linear = shows_dispersion = adds_over_rows = False

    def __init__(self, spec: ModelSpec, schema: Schema) -> None:
        self.design, self.target = DesignMatrix(schema, spec.sites, terms_only=True), schema.target
        self.equations, self.fits = max(1, self.target.outputs - 1), 1 + spec.folds
        self.shape = self.equations, self.design.width
        self.parameters = self.equations * self.design.width
        self.size = self.fits * self.parameters
        roles = np.array([number.role for number in schema.numbers], str)
        self.offset_places = np.flatnonzero(roles == "offset")
        self._weight_places = np.flatnonzero(roles == "weight")
        if self.parameters > limits.NEWTON_PARAMETERS:
            widest = max(self.design.blocks, key=lambda block: len(block.levels))
            raise InputError(
                f"This {spec.name} has {self.parameters:,} parameters, and the limit is "
                f"{limits.NEWTON_PARAMETERS:,}. Column {quoted(widest.name)} has the most levels, "
                f"{len(widest.levels):,}. Use fewer columns with --keep or --drop, or fewer classes."
            )

    @abstractmethod
    def likelihood(self, rows: Rows, fits: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """Packed, for each of `[K, parameters]` fits on the rows outside its `left_out` fold."""

    def gradient_sums(self, rows: Rows, fits: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """Of `likelihood`, only the rows and the gradient."""
        found = Likelihood.unpacked(self.likelihood(rows, fits, left_out), self.parameters)
        return np.column_stack([found.rows, found.gradient])

    @abstractmethod
    def information_slopes(self, rows: Rows, fit: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        """The gradient of tr(`inverse` · Hessian) by the fit, for a fixed symmetric `inverse`."""

    def are_too_steep(self, fits: np.ndarray, null: Likelihood) -> np.ndarray:
        """For each fit, whether the saved model could not hold it. `null` is at the fit without inputs."""
        return np.zeros(len(fits), bool)

    @abstractmethod
    def person_scores(self, rows: Rows, fit: np.ndarray) -> PersonScores: ...

    @abstractmethod
    def row_losses(self, predictor: np.ndarray, rows: Rows) -> np.ndarray:
        """Minus each row's log-likelihood, once its `row_shifts` are in the predictor."""

    @abstractmethod
    def row_shifts(self, rows: Rows, fits: np.ndarray, spread: float) -> np.ndarray:
        """`[rows, equations]`: what the site's own intercept or baseline adds to each row's predictor."""

    @property
    def is_within_site(self) -> bool:
        """Whether each site has an intercept or a baseline of its own."""
        return bool(self.design.sites) or not self.has_intercept

    @property
    def offset_mean(self) -> float:
        """`offsets` are taken about it, so it lies within the intercept."""
        return sum(self.design.schema.numbers[place].mean for place in self.offset_places)

    @cached_property
    def offset_slopes(self) -> np.ndarray:
        """The fixed coefficients of the standardised offsets."""
        scales = np.array(
            [self.design.schema.numbers[own].scale for own in self.offset_places], float
        )
        return scales / (self.target.scale if self.is_linear else 1)

    def offsets(self, rows: Rows) -> np.ndarray:
        """`[rows, 1]`."""
        return rows.numbers[:, self.offset_places] @ self.offset_slopes[:, None]

    def weights(self, rows: Rows) -> np.ndarray:
        """Their mean over all sites is one."""
        for place in self._weight_places:
            own = self.design.schema.numbers[place]
            return (1 + rows.numbers[:, place] * own.scale / own.mean).clip(1e-300)
        return np.ones(len(rows))

    def null_predictor(self) -> np.ndarray:
        """The intercepts of the model without inputs."""
        return np.zeros(1)

    def outputs(self, predictor: np.ndarray) -> np.ndarray:
        """As the task expects them."""
        return predictor

    @property
    def cases(self) -> str:
        """Those of whom a fit needs enough, in words."""
        return "people of each class" if self.target.classes else "people"

    @property
    def free_parameters(self) -> int:
        return self.equations * self.design.free_columns - (not self.has_intercept)

    @cached_property
    def null(self) -> np.ndarray:
        """The fit without inputs, flat. A penalty draws toward it."""
        fit = np.zeros(self.shape)
        fit[:, 0] = self.null_predictor()
        return fit.ravel()

    def penalties(self, penalty: float, least: float = 0) -> np.ndarray:
        """By parameter. An intercept gets only the least."""
        each = np.full(self.shape, max(penalty, least), float)
        each[:, 0] = least
        return each.ravel()

    def initial(self) -> np.ndarray:
        return np.tile(self.null, self.fits)

    def step_cost(self, rows: int) -> float:
        return self.fits * (5 + rows * self.parameters**2 / _PRODUCTS_A_STEP)

    def predictor(self, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        """A row that has a fold is predicted by the fit that left it out."""
        # A tiny site would spend most of each request on building it.
        kept = self.design.of(rows) if len(rows) * self.design.width <= _CELLS_KEPT else None
        is_large = len(rows) > rows_at_once(self.design.width)

        def of_part(part: Rows, stack: np.ndarray) -> np.ndarray:
            if part.folds is None and is_large and len(stack) * self.equations < _MANY_FITS:
                flat = self.design.as_sparse(part).times(stack[:, 0].reshape(-1, self.design.width))
                found = flat.reshape(len(part), len(stack), -1).swapaxes(0, 1).copy()
            elif part.folds is None:
                found = (self.design.of(part) if kept is None else kept) @ stack[:, 0].mT
            else:
                inputs, each = self.design.of(part) if kept is None else kept, np.arange(len(part))
                found = np.stack([(inputs @ fits.mT)[1 + part.folds, each] for fits in stack])
            return found + self.offsets(part) if len(self.offset_places) else found

        def predict(models: np.ndarray) -> np.ndarray:
            stack = models.reshape(len(models), self.fits, *self.shape)
            parts = [of_part(part, stack) for part in in_parts(rows, self.design.width)]
            return self.outputs(np.concatenate(parts, axis=1))

        return predict

    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        names = ["coefficients", *(f"fold.{fold}.coefficients" for fold in range(self.fits - 1))]
        return dict(zip(names, vector.reshape(self.fits, *self.shape), strict=True))

    def vector(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([tensors[name].ravel() for name in self.tensors(np.zeros(self.size))])

    def fitted_alone(
        self,
        rows: Rows,
        penalties: np.ndarray,
        kept: np.ndarray,
        near: np.ndarray | None = None,
        likelihood: Callable[[Rows, np.ndarray, np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """The vector, with only the `kept` columns fitted. `near` is a start for many rows.

        `likelihood` stands in for the model's own.
        """
        free = np.tile(kept, self.equations)
        free[0] = self.has_intercept
        if near is None or len(rows) < _ROWS_A_PARAMETER * self.parameters:
            near = self.initial()
        fits = near.reshape(self.fits, -1).copy()
        # Under cross-validation only the folds' fits are ever scored.
        for place in range(self.fits > 1, self.fits):
            fit, accepted, least = fits[place], fits[place].copy(), np.inf
            for _ in range(_MOST_STEPS):
                sums = (likelihood or self.likelihood)(rows, fit[None], np.array([place + NO_FOLD]))
                found = Likelihood.unpacked(sums, len(fit))
                loss, gradient, hessian = found.penalised(0, penalties, fit - self.null)
                if has_risen(loss, least):
                    fit[:] = (fit + accepted) / 2
                    continue
                accepted, least = fit.copy(), loss
                step = solve(hessian[np.ix_(free, free)], gradient[free])
                fit[free] -= step
                if gradient[free] @ step < SETTLED:
                    break
        return fits.ravel()


def has_risen(loss: float, last: float) -> bool:
    """By more than rounding: the step overshot, and must be halved."""
    return loss > last + 1e-10 * (1 + abs(last))


def rows_at_once(width: int) -> int:
    return _CELLS_AT_ONCE // width


def in_parts(rows: Rows, width: int) -> Iterator[Rows]:
    """Only a part of a design matrix of that width exists at a time."""
    if len(rows) <= (step := max(256, rows_at_once(width))):
        yield rows
    else:
        yield from (rows.take(slice(start, start + step)) for start in range(0, len(rows), step))
