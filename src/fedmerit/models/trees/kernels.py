"""The compiled loops of a site: routing its rows, summing their histograms, and protecting those.

Gradients are rounded to multiples of 2**-20. Their sums are then exact in float64, so they do not
depend on the order of the rows or on how these are divided among sites and threads.
"""

import math

import numpy as np

from fedmerit.core.runtime import compiled
from fedmerit.models.trees.layout import COLUMN, MISSING_LEFT, ROWS, RULE, WORD, G, H, Nodes, Table

GRAIN = 2.0**20
# A node's tallies: its gradients' squares and fourth powers, and the weight of those below zero.
SQUARES, FOURTH_POWERS, BELOW = range(3)
# With fewer people than this sharing a node's squared gradients in effect, one dominates it.
_SHARERS = 1.5
# Indices are unsigned, which spares a test for negative ones in the inner loops.
_index = _bits = np.uint64


@compiled
def _goes_left(tree: np.ndarray, start: int, value: float, is_category: bool) -> bool:
    """By the split whose fields begin at `start`."""
    if is_category:
        code = int(value)
        return int(tree[start + RULE + code // WORD]) >> code % WORD & 1 == 1
    if math.isnan(value):
        return bool(tree[start + MISSING_LEFT] > 0)
    return bool(value < tree[start + RULE])


@compiled
def add_trees(
    sums: np.ndarray, inputs: np.ndarray, trees: np.ndarray, depth: int, numbers: int
) -> None:
    """Add `[count, outputs, width]` trees to `[outputs, rows]` sums."""
    leaves, (rows, columns) = 1 << depth, inputs.shape
    values = trees.shape[2] - 2 * leaves
    fields, nodes = values // (leaves - 1), np.empty(256, np.int64)
    for first in range(0, rows, len(nodes)):
        count = min(len(nodes), rows - first)
        for number in range(len(trees)):
            for output in range(len(sums)):
                tree = trees[number, output]
                nodes[:] = 0
                for _ in range(depth):
                    for row in range(count):
                        start, left = nodes[row] * fields, True
                        column = int(tree[start + COLUMN])
                        if 0 <= column < columns:
                            value = inputs[first + row, column]
                            left = _goes_left(tree, start, value, column >= numbers)
                        nodes[row] = 2 * nodes[row] + 2 - left
                for row in range(count):
                    sums[output, first + row] += tree[values + nodes[row] - leaves + 1]


@compiled
def find_bins(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How many of the rising bounds each value reaches; if it is missing, one more than there are."""
    found = np.zeros(len(values), np.uint16)
    # A binary search for all values in step has no branch to mispredict.
    span = len(bounds) + 1
    while span > 1:
        half = span // 2
        for row in range(_index(len(values))):
            found[row] += half * (values[row] >= bounds[_index(found[row] + half - 1)])
        span -= half
    for row in range(_index(len(values))):
        if math.isnan(values[row]):
            found[row] = len(bounds) + 1
    return found


@compiled
def _route(table: Table, tree: np.ndarray, depth: int, levels: int) -> np.ndarray:
    """Each row's node after that many levels."""
    bins, starts, lowest, numbers = table
    fields = (len(tree) - (2 << depth)) // ((1 << depth) - 1)
    inner, widest = (1 << levels) - 1, 1
    for column in range(len(starts) - 1):
        widest = max(widest, starts[column + 1] - starts[column])
    columns, children = np.zeros(inner, np.uint32), np.empty((inner, widest), np.uint16)
    for node in range(inner):
        column = int(tree[node * fields + COLUMN])
        children[node] = 2 * node + 1
        if 0 <= column < len(starts) - 1:
            columns[node], first = column, starts[column]
            for place in range(starts[column + 1] - first):
                if not _goes_left(tree, node * fields, lowest[first + place], column >= numbers):
                    children[node, place] += 1
    nodes = np.zeros(len(bins), np.uint16)
    for _ in range(levels):
        for row in range(_index(len(bins))):
            nodes[row] = children[nodes[row], bins[row, columns[nodes[row]]]]
    return nodes


@compiled
def advance(margins: np.ndarray, table: Table, trees: np.ndarray, depth: int) -> None:
    """`add_trees` for binned rows and `[rows, outputs]` margins."""
    for number in range(len(trees)):
        for output in range(margins.shape[1]):
            tree = trees[number, output]
            nodes = _route(table, tree, depth, depth)
            values = tree[len(tree) - (3 << depth) + 1 :]
            for row in range(_index(len(margins))):
                margins[row, output] += values[nodes[row]]


@compiled
def differentiate(
    slopes: np.ndarray, margins: np.ndarray, targets: np.ndarray, has_classes: bool
) -> tuple[float, float]:
    """Fill `[outputs, rows, 2]` with the first rows' gradients and Hessians, as XGBoost defines
    them. Returns the summed loss of the other rows, and the sum of the gradients' squares.
    """
    (outputs, fitted, _), total = slopes.shape, 0.0
    chances = np.empty(outputs)
    for row in range(_index(len(margins))):
        target, is_fitted, loss = targets[row], row < fitted, 0.0
        if outputs > 1:
            top, whole = margins[row].max(), 0.0
            for output in range(outputs):
                chances[output] = math.exp(margins[row, output] - top)
                whole += chances[output]
            if not is_fitted:
                loss = math.log(whole) + top - margins[row, int(target)]
            for output in range(outputs * is_fitted):
                chance = chances[output] / whole
                slopes[output, row, 0] = _rounded(chance - (output == target))
                slopes[output, row, 1] = _rounded(2 * chance * (1 - chance))
        elif has_classes and is_fitted:
            chance = 1 / (1 + math.exp(-margins[row, 0]))
            slopes[0, row, 0] = _rounded(chance - target)
            slopes[0, row, 1] = _rounded(chance * (1 - chance))
        elif has_classes:
            wrongness = margins[row, 0] * (1 - 2 * target)
            loss = max(wrongness, 0) + math.log1p(math.exp(-abs(wrongness)))
        elif is_fitted:
            slopes[0, row, 0], slopes[0, row, 1] = _rounded(margins[row, 0] - target), 1
        else:
            loss = (margins[row, 0] - target) ** 2
        total += _rounded(loss)
    squares = 0.0
    for output in range(outputs):
        for row in range(_index(fitted)):
            squares += _rounded(np.float64(slopes[output, row, 0]) ** 2)
    return total, squares


@compiled
def _rounded(value: float) -> float:
    return float(np.rint(value * GRAIN) / GRAIN)


@compiled
def accumulate(
    into: Nodes,
    earlier: Nodes,
    slopes: np.ndarray,
    weights: np.ndarray,
    table: Table,
    growing: np.ndarray,
    depth: int,
    level: int,
) -> None:
    """Add each row's gradient, Hessian and weight to `[wanted, bins, 3]`, and to its node's tallies.

    `wanted` holds a model, an output and a node of `level` for each histogram, all of one model.
    `earlier` is the level before, if known. The larger of two children is then its parent less the
    smaller.
    """
    (histograms, tallies, wanted), (every, starts, lowest, numbers) = into, table
    bins, width = every[: len(weights)], _index(3 * histograms.shape[1])
    cells, offsets = histograms.reshape(-1), (3 * starts).astype(np.uint64)
    chosen = np.empty(len(bins) + 1, np.uint32)
    for output in range(len(growing)):
        places, is_wanted = np.zeros(2 << level, np.uint64), np.zeros(2 << level, np.uint64)
        for place in range(len(wanted)):
            if wanted[place, 1] == output:
                places[wanted[place, 2]], is_wanted[wanted[place, 2]] = place, 1
        if not is_wanted.any():
            continue
        nodes = _route((bins, starts, lowest, numbers), growing[output], depth, level)
        parents = _parents_of_larger(nodes, is_wanted, earlier[2], output)
        is_wanted[parents >= 0] = 0
        # Listing the rows first avoids a branch that cannot be predicted.
        count = _index(0)
        for row in range(_index(len(bins))):
            chosen[count] = row
            count += is_wanted[nodes[row]]
        for row in chosen[:count]:
            first, weight = places[nodes[row]] * width, weights[row]
            gradient, hessian = slopes[output, row, 0], slopes[output, row, 1]
            place, square = places[nodes[row]], np.float64(gradient) ** 2
            tallies[place, SQUARES] += _rounded(square)
            tallies[place, FOURTH_POWERS] += _rounded(square**2)
            tallies[place, BELOW] += weight * (gradient < 0)
            for column in range(_index(bins.shape[1])):
                cell = first + offsets[column] + _index(3) * bins[row, column]
                cells[cell] += gradient
                cells[cell + _index(1)] += hessian
                cells[cell + _index(2)] += weight
        for node in np.flatnonzero(parents >= 0):
            place, other, parent = places[node], places[((node + 1) ^ 1) - 1], parents[node]
            whole, part = earlier[0][parent].reshape(-1), histograms[other].reshape(-1)
            _subtract(histograms[place].reshape(-1), whole, part)
            _subtract(tallies[place], earlier[1][parent], tallies[other])


@compiled
def _parents_of_larger(
    nodes: np.ndarray, is_wanted: np.ndarray, parents: np.ndarray, output: int
) -> np.ndarray:
    """By node: if it is the larger of two wanted children, its parent's place, and else -1."""
    found, rows = np.full(len(is_wanted), -1), np.zeros(len(is_wanted), np.int64)
    # Every eighth row tells which is larger well enough.
    for node in nodes[::8]:
        rows[node] += 1
    for place in range(len(parents)):
        left = 2 * parents[place, 2] + 1
        if parents[place, 1] == output and is_wanted[left] and is_wanted[left + 1]:
            found[left + (rows[left + 1] > rows[left])] = place
    return found


@compiled
def _subtract(into: np.ndarray, whole: np.ndarray, part: np.ndarray) -> None:
    for place in range(len(into)):
        into[place] = whole[place] - part[place]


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
            cells[place, G] = _rounded(g + spread * _noise(by_sums))
            cells[place, H] = _rounded(h * max(0.25, 1 + people / count))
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
