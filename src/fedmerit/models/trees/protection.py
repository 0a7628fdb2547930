"""What a site hides in its histograms before they leave."""

import math

import numpy as np

from fedmerit.core.runtime import compiled
from fedmerit.models.trees.kernels import GRAIN, rounded
from fedmerit.models.trees.layout import (
    BELOW,
    FITTED_ROWS,
    FOURTH_POWERS,
    HEAD,
    ROWS,
    SQUARED_GRADIENTS,
    SQUARES,
    STOPPING_LOSS,
    STOPPING_ROWS,
    G,
    H,
)

# With fewer people than this sharing a node's squared gradients in effect, one dominates it.
_SHARERS = 1.5
_index = _bits = np.uint64


@compiled
def protect(
    sums: np.ndarray,
    tallies: np.ndarray,
    models: int,
    starts: np.ndarray,
    numbers: int,
    has_classes: bool,
    least: float,
    secret: np.uint64,
) -> None:
    """Leave a `Level`'s sums with no cell of a few people, and no exact difference of two.

    Merging alone would not do. A node less its child, or two nodes of different trees, can differ by one
    person. So each cell also gets noise as large as the sum of `least` people's gradients. The noise
    follows from the cell's own content and the site's secret, so asking again does not average it out.
    """
    for model in range(models):
        head = sums[HEAD * model :]
        if head[STOPPING_ROWS] < least:
            head[STOPPING_ROWS] = head[STOPPING_LOSS] = 0
        if head[FITTED_ROWS] < least:
            head[SQUARED_GRADIENTS] = 0
    histograms = sums[HEAD * models :].reshape(len(tallies) // 3, starts[-1], 3)
    places, runs = np.empty(histograms.shape[1], np.uint32), np.empty((histograms.shape[1], 3))
    for node in range(len(histograms)):
        cells, tally = histograms[node], tallies[3 * node :]
        total_g = total_h = rows = 0.0
        for place in range(_index(starts[0]), _index(starts[1])):
            total_g, total_h = total_g + cells[place, G], total_h + cells[place, H]
            rows += cells[place, ROWS]
        fewer = min(tally[BELOW], rows - tally[BELOW])
        # Their gradients would mark their bin in every column.
        is_marked = has_classes and 0 < fewer < least
        is_marked |= tally[SQUARES] ** 2 < _SHARERS * tally[FOURTH_POWERS]
        kept = _enough(places, runs, cells, starts, numbers, least) if rows >= least else 0
        flat = cells.reshape(-1)
        for place in range(len(flat)):
            flat[place] = 0
        spread, root = math.sqrt(least * tally[SQUARES] / rows), math.sqrt(least)
        of_node = _mixed(secret, spread, 0.0) if kept else secret
        for run in range(_index(kept)):
            place, g, h, count = places[run], runs[run, G], runs[run, H], runs[run, ROWS]
            if is_marked:
                g, h = total_g * count / rows, total_h * count / rows
            by_count = _mixed(secret, count, float(place))
            by_sums = _mixed(by_count + of_node, g, h)
            people = root * _noise(by_sums >> _bits(32))
            cells[place, G] = rounded(g + spread * _noise(by_sums))
            cells[place, H] = rounded(h * max(0.25, 1 + people / count))
            cells[place, ROWS] = max(least, np.rint(count + root * _noise(by_count)))


@compiled
def _enough(
    places: np.ndarray,
    runs: np.ndarray,
    cells: np.ndarray,
    starts: np.ndarray,
    numbers: int,
    least: float,
) -> int:
    """List the place and sums of each cell with enough rows, and return how many there are.

    A number's neighbouring bins first join into runs, each at the bin of its middle row.
    """
    count, one = _index(0), _index(1)
    for column in range(len(starts) - 1):
        start, last = _index(starts[column]), _index(starts[column + 1])
        # The missing values, like categories, have no neighbours.
        alone = last - one if column < numbers else start
        left = g = h = rows = 0.0
        for place in range(start, alone):
            left += cells[place, ROWS]
        for end in range(start, alone):
            g, h, rows = g + cells[end, G], h + cells[end, H], rows + cells[end, ROWS]
            if rows < least or 0 < left - rows < least:
                continue
            passed = cells[start, ROWS]
            while 2 * passed < rows and start < end:
                start += one
                passed += cells[start, ROWS]
            places[count], runs[count, G], runs[count, H], runs[count, ROWS] = start, g, h, rows
            count, left, start, g, h, rows = count + one, left - rows, end + one, 0.0, 0.0, 0.0
        for place in range(alone, last):
            g, h, rows = cells[place, G], cells[place, H], cells[place, ROWS]
            places[count], runs[count, G], runs[count, H], runs[count, ROWS] = place, g, h, rows
            count += _index(rows >= least)
    return int(np.int64(count))


@compiled
def _mixed(state: np.uint64, one: float, other: float) -> np.uint64:
    """SplitMix64, as in `randomness.mixed`."""
    state += _bits(np.int64(one * GRAIN))
    state += _bits(np.int64(other * GRAIN)) * _bits(0x9E3779B97F4A7C15)
    state = (state ^ state >> _bits(30)) * _bits(0xBF58476D1CE4E5B9)
    state = (state ^ state >> _bits(27)) * _bits(0x94D049BB133111EB)
    return state ^ state >> _bits(31)


@compiled
def _noise(state: np.uint64) -> float:
    """From the lower 32 bits: triangular, with a variance of one."""
    first, second = np.int64(state & _bits(0xFFFF)), np.int64(state >> _bits(16) & _bits(0xFFFF))
    return float(first - second) * (math.sqrt(6) / 2**16)
