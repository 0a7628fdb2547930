"""A penalised regression on rows that lie in one place."""

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.models.glm import NO_FOLD, Glm
from fedmerit.models.likelihood import SETTLED, Likelihood, solve

_MOST_STEPS, _ROWS_A_PARAMETER = 100, 100


def fitted_alone(
    model: Glm,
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
