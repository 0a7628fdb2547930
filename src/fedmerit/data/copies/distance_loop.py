"""The compiled form of `distances.keys`."""

import numpy as np

from fedmerit.core.runtime import compiled


@compiled
def keys_by_loop(
    values: np.ndarray,
    jumps: np.ndarray,
    slopes: np.ndarray,
    start: int,
    end: int,
    size: int,
    far: np.float32,
    steps: np.float32,
) -> np.ndarray:
    """Its sums keep their order, so that it gives the bits that NumPy does."""
    keys, total = np.empty((end - start, size), np.uint32), np.empty(size, np.float32)
    for row in range(start, end):
        for other in range(size):
            total[other] = 0
        for column in range(len(values)):
            own, jump, slope = values[column, row], jumps[column, row], slopes[column]
            for other in range(size):
                apart = abs(values[column, other] - own)
                total[other] += min(apart * slope, far) + (jump if apart > 0 else np.float32(0))
        for other in range(size):
            keys[row - start, other] = np.int32(total[other] * steps) << 16 | other
        if row < size:
            keys[row - start, row] = 2**32 - 1
    return keys
