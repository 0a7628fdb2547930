"""The best split of each node, from its histogram (Chen and Guestrin 2016).

With G and H the sums of gradients and Hessians, a leaf's value is -G / (H + penalty), and a split
gains the rise in G^2 / (H + penalty). Missing values are tried on both sides. Categories are put in the
order of their values, in which the best set is a prefix (Fisher 1958). The best of so many sets gains
much by chance, so that is deducted for each category after the second. Sites leave small cells out,
so each column has totals of its own.
"""

import numpy as np

from fedmerit.core.runtime import compiled
from fedmerit.models.trees.layout import COLUMN, MISSING_LEFT, NO_LIMIT, ROWS, RULE, WORD, G, H

_LEAST_GAIN, _LEAST_CURVATURE = 1e-6, 1e-3
# Parting normal values by their sign explains this share of their variance.
_BY_CHANCE = 2 / np.pi
_index = np.uint64
# Of gradients, Hessians and rows.
_Sums = tuple[float, float, float]


@compiled
def split_level(
    trees: np.ndarray,
    gains: np.ndarray,
    histograms: np.ndarray,
    nodes: np.ndarray,
    starts: np.ndarray,
    lowest: np.ndarray,
    fills: np.ndarray,
    costs: np.ndarray,
    depth: int,
    least: float,
    penalty: float,
    rate: float,
) -> np.ndarray:
    """Write the splits and leaves of `nodes` into `[models, outputs, width]` trees, and add to the
    `[models, columns]` gains. Returns the children that can be split in turn.

    `fills` holds what stands for a missing value in each numeric column, or NaN if those are kept.
    `costs` holds what one yes-or-no split gains by chance in each model.
    """
    fields = (trees.shape[2] - (2 << depth)) // ((1 << depth) - 1)
    children, growing = np.empty((2 * len(nodes), 3), np.int64), 0
    ordered, values = np.empty((len(lowest) + 1, 3)), np.empty(len(lowest))
    codes = np.empty(len(lowest), np.int64)
    for place in range(len(nodes)):
        model, output, node = nodes[place, 0], nodes[place, 1], nodes[place, 2]
        tree, cells, fullest = trees[model, output], histograms[place], (0.0, 0.0, 0.0)
        column, best, cut, missing_left = -1, _LEAST_GAIN, 0, False
        for other in range(len(starts) - 1):
            own = cells[starts[other] : starts[other + 1]]
            total = _sum(own)
            fullest = total if total[ROWS] > fullest[ROWS] else fullest
            if total[ROWS] < 2 * least:
                continue
            if other >= len(fills):
                own = ordered[: _order(ordered, codes, values, own, least, penalty)]
            score, at, with_missing = _best_cut(own, total, least, penalty)
            score -= total[G] ** 2 / (total[H] + penalty + 1e-300)
            if other >= len(fills):
                score -= costs[model] * _BY_CHANCE * max(0, len(own) - 3)
            if score > best:
                column, best, cut, missing_left = other, score, at, with_missing
        if node == 0 and fullest[ROWS] >= least:
            _set_leaf(tree, depth, node, fullest, penalty, rate)
        if column < 0:
            continue
        own, split = cells[starts[column] : starts[column + 1]], tree[node * fields :]
        total = _sum(own)
        if column >= len(fills):
            own = ordered[: _order(ordered, codes, values, own, least, penalty)]
        left = _sum(own[:cut])
        if missing_left:
            left = left[G] + own[-1, G], left[H] + own[-1, H], left[ROWS] + own[-1, ROWS]
        if column >= len(fills):
            count = starts[column + 1] - starts[column]
            missing_left = _set_categories(split, count, codes[: len(own) - 1], cut, missing_left)
        else:
            split[RULE] = lowest[starts[column] + cut] if cut < len(own) - 1 else NO_LIMIT
            if not np.isnan(fills[column]):
                missing_left = np.float32(fills[column]) < split[RULE]
        split[COLUMN], split[MISSING_LEFT] = column, missing_left
        gains[model, column] += best
        right = total[G] - left[G], total[H] - left[H], total[ROWS] - left[ROWS]
        _set_leaf(tree, depth, 2 * node + 1, left, penalty, rate)
        _set_leaf(tree, depth, 2 * node + 2, right, penalty, rate)
        for side, rows in enumerate((left[ROWS], right[ROWS])):
            child = children[growing]
            child[0], child[1], child[2] = model, output, 2 * node + 1 + side
            growing += rows >= 2 * least
    return children[:growing]


@compiled
def _sum(cells: np.ndarray) -> _Sums:
    g = h = rows = 0.0
    for place in range(_index(len(cells))):
        g, h, rows = g + cells[place, G], h + cells[place, H], rows + cells[place, ROWS]
    return g, h, rows


@compiled
def _best_cut(
    cells: np.ndarray, total: _Sums, least: float, penalty: float
) -> tuple[float, int, bool]:
    """The best score, how many bins then go left, and whether the last, the missing, goes too.

    Under `least` missing values are too few to learn from, and go with the larger side.
    """
    best, cut, with_missing, missing = 0.0, 0, False, (cells[-1, G], cells[-1, H], cells[-1, ROWS])
    is_learnt = missing[ROWS] >= least
    for side in range(1 + is_learnt):
        sum_g = sum_h = sum_rows = 0.0
        for place in range(_index(len(cells) - 1)):
            sum_g, sum_h = sum_g + cells[place, G], sum_h + cells[place, H]
            sum_rows += cells[place, ROWS]
            g, h, rows = sum_g, sum_h, sum_rows
            joined = side == 1 if is_learnt else 2 * rows >= total[ROWS] - missing[ROWS]
            if joined:
                g, h, rows = g + missing[G], h + missing[H], rows + missing[ROWS]
            if min(rows, total[ROWS] - rows) < least or min(h, total[H] - h) < _LEAST_CURVATURE:
                continue
            score = g * g / (h + penalty) + (total[G] - g) ** 2 / (total[H] - h + penalty)
            if score > best:
                best, cut, with_missing = score, int(np.int64(place)) + 1, joined
    return best, cut, with_missing


@compiled
def _order(
    ordered: np.ndarray,
    codes: np.ndarray,
    values: np.ndarray,
    cells: np.ndarray,
    least: float,
    penalty: float,
) -> int:
    """Fill in the categories' sums, codes and values in order, and return the number of sums.

    Those with under `least` rows here share the last sum, like a number's missing values.
    """
    count, g, h, rows = 0, 0.0, 0.0, 0.0
    for code in range(len(cells)):
        if cells[code, ROWS] < least:
            g, h, rows = g + cells[code, G], h + cells[code, H], rows + cells[code, ROWS]
            continue
        value, place = cells[code, G] / (cells[code, H] + penalty + 1e-300), count
        while place > 0 and values[place - 1] > value:
            values[place], codes[place] = values[place - 1], codes[place - 1]
            place -= 1
        values[place], codes[place], count = value, code, count + 1
    for place in range(count):
        for kind in range(3):
            ordered[place, kind] = cells[_index(codes[place]), kind]
    ordered[count, G], ordered[count, H], ordered[count, ROWS] = g, h, rows
    return count + 1


@compiled
def _set_categories(
    split: np.ndarray, count: int, common: np.ndarray, cut: int, rare_left: bool
) -> bool:
    """Returns whether missing values, whose code is the last but one of `count`, go left."""
    missing_left = rare_left
    for code in range(count * rare_left):
        split[RULE + code // WORD] += 1 << code % WORD
    for place, code in enumerate(common):
        split[RULE + code // WORD] += (int(place < cut) - int(rare_left)) * (1 << code % WORD)
        missing_left = place < cut if code == count - 2 else missing_left
    return missing_left


@compiled
def _set_leaf(
    tree: np.ndarray, depth: int, node: int, sums: _Sums, penalty: float, rate: float
) -> None:
    """Until the node is split, its rows end in the leftmost leaf below it."""
    leaves = 1 << depth
    while node < leaves - 1:
        node = 2 * node + 1
    place = len(tree) - 3 * leaves + 1 + node
    tree[place] = -rate * sums[G] / max(sums[H] + penalty, _LEAST_CURVATURE)
    tree[place + leaves] = sums[ROWS]
