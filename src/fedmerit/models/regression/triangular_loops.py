"""Solving with a stack of Cholesky factors. SciPy's solver would loop over the stack in Python."""

import numpy as np

from fedmerit.core.compiling import vectorised


@vectorised
def solved(factors: np.ndarray, chosen: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each row of `right`, with the lower factor that `chosen` names for it."""
    found = right.copy()
    for index in range(len(chosen)):
        factor, own = factors[chosen[index]], found[index]
        for row in range(len(own)):
            total = own[row]
            for column in range(row):
                total -= factor[row, column] * own[column]
            own[row] = total / factor[row, row]
        for row in range(len(own) - 1, -1, -1):
            value = own[row] = own[row] / factor[row, row]
            for column in range(row):
                own[column] -= factor[row, column] * value
    return found
