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
    `[models, columns]` gains. Returns `[nodes, 2]`: which children can be split in turn.

    `fills` holds what stands for a missing value in each numeric column, or NaN if those are kept.
    `costs` holds what one yes-or-no split gains by chance in each model.
    """
    fields = (trees.shape[2] - (2 << depth)) // ((1 << depth) - 1)
    growing = np.zeros((len(nodes), 2), np.bool_)
    for place in range(len(nodes)):
        model, output, node = nodes[place, 0], nodes[place, 1], nodes[place, 2]
        tree, cells, fullest = trees[model, output], histograms[place], np.zeros(3)
        column, best, cut, missing_left = -1, _LEAST_GAIN, 0, False
        for other in range(len(starts) - 1):
            own = cells[starts[other] : starts[other + 1]]
            total = _sum(own)
            fullest = total if total[ROWS] > fullest[ROWS] else fullest
            if total[ROWS] < 2 * least:
                continue
            if other >= len(fills):
                own = _ordered(own, least, penalty)[0]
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
        total, order = _sum(own), np.zeros(0, np.int64)
        if column >= len(fills):
            own, order = _ordered(own, least, penalty)
        left = _sum(own[:cut])
        for kind in range(3 * missing_left):
            left[kind] += own[-1, kind]
        if column >= len(fills):
            missing_left = _set_categories(split, order, cut, missing_left)
        else:
            split[RULE] = lowest[starts[column] + cut] if cut < len(own) - 1 else NO_LIMIT
            if not np.isnan(fills[column]):
                missing_left = np.float32(fills[column]) < split[RULE]
        split[COLUMN], split[MISSING_LEFT] = column, missing_left
        gains[model, column] += best
        for kind in range(3):
            total[kind] -= left[kind]
        _set_leaf(tree, depth, 2 * node + 1, left, penalty, rate)
        _set_leaf(tree, depth, 2 * node + 2, total, penalty, rate)
        growing[place, 0], growing[place, 1] = left[ROWS] >= 2 * least, total[ROWS] >= 2 * least
    return growing


@compiled
def _sum(cells: np.ndarray) -> np.ndarray:
    total = np.zeros(3)
    for place in range(len(cells)):
        for kind in range(3):
            total[kind] += cells[place, kind]
    return total


@compiled
def _best_cut(
    cells: np.ndarray, total: np.ndarray, least: float, penalty: float
) -> tuple[float, int, bool]:
    """The best score, how many bins then go left, and whether the last, the missing, goes too.

    Under `least` missing values are too few to learn from, and go with the larger side.
    """
    best, cut, with_missing, missing = 0.0, 0, False, cells[-1]
    is_learnt = missing[ROWS] >= least
    for side in range(1 + is_learnt):
        sum_g = sum_h = sum_rows = 0.0
        for place in range(len(cells) - 1):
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
                best, cut, with_missing = score, place + 1, joined
    return best, cut, with_missing


@compiled
def _ordered(cells: np.ndarray, least: float, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """The categories' sums in order, and each code's place in it.

    Those with under `least` rows here share the last place, like a number's missing values.
    """
    values, codes, count = np.empty(len(cells)), np.empty(len(cells), np.int64), 0
    for code in range(len(cells)):
        if cells[code, ROWS] >= least:
            value, place = cells[code, G] / (cells[code, H] + penalty + 1e-300), count
            while place and values[place - 1] > value:
                values[place], codes[place] = values[place - 1], codes[place - 1]
                place -= 1
            values[place], codes[place], count = value, code, count + 1
    places, ordered = np.full(len(cells), -1), np.zeros((count + 1, 3))
    for place in range(count):
        places[codes[place]] = place
    for code in range(len(cells)):
        for kind in range(3):
            ordered[places[code], kind] += cells[code, kind]
    return ordered, places


@compiled
def _set_categories(split: np.ndarray, places: np.ndarray, cut: int, rare_left: bool) -> bool:
    """Returns whether missing values, whose code is the last but one, go left."""
    for code in range(len(places)):
        if rare_left if places[code] < 0 else places[code] < cut:
            split[RULE + code // WORD] += 1 << code % WORD
    return bool(rare_left if places[-2] < 0 else places[-2] < cut)


@compiled
def _set_leaf(
    tree: np.ndarray, depth: int, node: int, sums: np.ndarray, penalty: float, rate: float
) -> None:
    """Until the node is split, its rows end in the leftmost leaf below it."""
    leaves = 1 << depth
    while node < leaves - 1:
        node = 2 * node + 1
    place = len(tree) - 3 * leaves + 1 + node
    tree[place] = -rate * sums[G] / max(sums[H] + penalty, _LEAST_CURVATURE)
    tree[place + leaves] = sums[ROWS]
