"""A large site keeps its training rows' sums at the fit without inputs and at the latest one.

Its own fit and the final one start from those. A sum is the same whether or not it was kept, so a
resumed run keeps its bits.
"""

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.federation.site.learner import Learner
from fedmerit.models.regression.model import NO_FOLD, Regression

_MANY_ROWS, _ROWS_A_PARAMETER = 10_000, 100


def likelihood(
    learner: Learner,
    model: Regression,
    rows: Rows,
    fits: np.ndarray,
    left_out: np.ndarray,
    keeps: bool = False,
) -> np.ndarray:
    """As `model.likelihood`."""
    training = learner.rows("training")
    is_large = len(training) >= max(_MANY_ROWS, _ROWS_A_PARAMETER * model.parameters)
    if not is_large or left_out.tolist() != [NO_FOLD]:
        return model.likelihood(rows, fits, left_out)
    if rows is not training:
        if not (model.adds_over_rows and learner.are_both_sides(rows)):
            return model.likelihood(rows, fits, left_out)
        held_out = model.likelihood(learner.rows("validation"), fits, left_out)
        return likelihood(learner, model, training, fits, left_out) + held_out
    kept = learner.remembered("likelihoods", dict[bool, tuple[bytes, np.ndarray]])
    key, sums = kept.get(is_null := np.array_equal(fits[0], model.null), (b"", np.zeros(0)))
    if key != fits.tobytes():
        sums = model.likelihood(rows, fits, left_out)
        if keeps:
            kept[is_null] = fits.tobytes(), sums
    return sums.copy()
