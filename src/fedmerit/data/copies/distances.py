"""The distances from some rows to all others. A check of small files does without the compiler."""

import numpy as np

from fedmerit.core.runtime import has_compiler

# Distances are in nats. No difference between two numbers adds more than this, so that one column
# which was measured anew does not hide a copy.
FAR, STEPS_A_NAT = np.float32(5), np.float32(32)
# NumPy compares about so many cells in the time that the compiled loop takes to load.
_WORTH_LOADING = 10**8
_compared = 0


def keys(
    values: np.ndarray, jumps: np.ndarray, slopes: np.ndarray, start: int, end: int, size: int
) -> np.ndarray:
    """A distance in the upper 16 bits and the row in the lower, so that ties sort alike everywhere."""
    global _compared
    _compared += len(values) * (end - start) * size
    if _compared < _WORTH_LOADING and not has_compiler():
        return keys_by_arrays(values, jumps, slopes, start, end, size)
    from fedmerit.data.copies.distance_loop import keys_by_loop

    return np.asarray(keys_by_loop(values, jumps, slopes, start, end, size, FAR, STEPS_A_NAT))


def keys_by_arrays(
    values: np.ndarray, jumps: np.ndarray, slopes: np.ndarray, start: int, end: int, size: int
) -> np.ndarray:
    total = np.zeros((end - start, size), np.float32)
    for column, jump, slope in zip(values, jumps, slopes, strict=True):
        apart = np.abs(column[:size] - column[start:end, None])
        total += np.minimum(apart * slope, FAR) + jump[start:end, None] * (apart > 0)
    found = (total * STEPS_A_NAT).astype(np.uint32) << 16 | np.arange(size, dtype=np.uint32)
    own = np.arange(start, min(end, size))
    found[own - start, own] = 2**32 - 1
    return np.asarray(found)
