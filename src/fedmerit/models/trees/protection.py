"""What a site hides in its histograms before they leave."""

import math

import numpy as np

from fedmerit.core.runtime import compiled
from fedmerit.models.trees.kernels import GRAIN, rounded
from fedmerit.models.trees.layout import BELOW, FOURTH_POWERS, ROWS, SQUARES, G, H

# With fewer people than this sharing a node's squared gradients in effect, one dominates it.
_SHARERS = 1.5
_index = _bits = np.uint64


@compiled
def protect(
    histograms: np.ndarray,
    tallies: np.ndarray,
    starts: np.ndarray,
    numbers: int,
    has_classes: bool,
    least: float,
    secret: np.uint64,
) -> None:
    """Leave `[nodes, bins, 3]` sums with no cell of a few people, and no exact difference of two.

    Merging alone would not do. A node less its child, or two nodes of different trees, can differ by one
    person. So each cell also gets noise as large as the sum of `least` people's gradients. The noise
    follows from the cell's own content and the site's secret, so asking again does not average it out.
    """
    for node in range(len(histograms)):
        cells, squares = histograms[node], tallies[node, SQUARES]
        total_g = total_h = rows = 0.0
        for place in range(starts[0], starts[1]):
            total_g, total_h = total_g + cells[place, G], total_h + cells[place, H]
            rows += cells[place, ROWS]
        if rows < least:
            cells[:] = 0
            continue
        fewer = min(tallies[node, BELOW], rows - tallies[node, BELOW])
        # Their gradients would mark their bin in every column.
        is_marked = has_classes and 0 < fewer < least
        is_marked |= squares**2 < _SHARERS * tallies[node, FOURTH_POWERS]
        for column in range(numbers):
            _merge_neighbours(cells[starts[column] : starts[column + 1] - 1], least)
        spread, root = math.sqrt(least * squares / rows), math.sqrt(least)
        of_node = _mixed(secret, spread, 0)
        for place in range(len(cells)):
            g, h, count = cells[place, G], cells[place, H], cells[place, ROWS]
            if count < least:
                cells[place, G] = cells[place, H] = cells[place, ROWS] = 0
                continue
            if is_marked:
                g, h = total_g * count / rows, total_h * count / rows
            by_count = _mixed(secret, count, place)
            by_sums = _mixed(by_count + of_node, g, h)
            people = root * _noise(by_sums >> _bits(32))
            cells[place, G] = rounded(g + spread * _noise(by_sums))
            cells[place, H] = rounded(h * max(0.25, 1 + people / count))
            cells[place, ROWS] = max(least, np.rint(count + root * _noise(by_count)))


@compiled
def _merge_neighbours(cells: np.ndarray, least: float) -> None:
    """Each run of bins with enough rows moves to the bin of its middle row."""
    left = 0.0
    for place in range(len(cells)):
        left += cells[place, ROWS]
    start, g, h, rows = 0, 0.0, 0.0, 0.0
    for end in range(len(cells)):
        g, h, rows = g + cells[end, G], h + cells[end, H], rows + cells[end, ROWS]
        if not rows:
            start = end + 1
        if rows < least or 0 < left - rows < least:
            continue
        middle, passed = start, 0.0
        for place in range(start, end + 1):
            if 2 * passed < rows:
                middle = place
            passed += cells[place, ROWS]
            cells[place, G] = cells[place, H] = cells[place, ROWS] = 0
        cells[middle, G], cells[middle, H], cells[middle, ROWS] = g, h, rows
        left, start, g, h, rows = left - rows, end + 1, 0.0, 0.0, 0.0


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
    first, second = float(state & _bits(0xFFFF)), float(state >> _bits(16) & _bits(0xFFFF))
    return (first - second) * (math.sqrt(6) / 2**16)
