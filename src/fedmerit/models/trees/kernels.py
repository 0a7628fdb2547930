"""The compiled loops that send rows down a tree, put them in bins and differentiate their loss.

Gradients are rounded to multiples of 2**-20. Their sums are then exact in float64, so they do not
depend on the order of the rows or on how these are divided among sites and threads.
"""

import math
from functools import partial

import numpy as np

from fedmerit.core.runtime import compiled, vectorised
from fedmerit.federation import disclosure
from fedmerit.models.trees.layout import COLUMN, MISSING_LEFT, RULE, WORD

GRAIN = 2.0**20
_ROWS_AT_ONCE = 2**12
# The logarithm of two, in a part whose small multiples are exact and the rest.
_LOG_2, _REST_OF_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds a number, and leaves it in the last bits of the sum.
_ROUNDER = 1.5 * 2.0**52
_TAYLOR = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
# Indices are unsigned, which spares a test for negative ones in the inner loops.
_index = np.uint64

run_ends = compiled(disclosure.run_ends)


@compiled
def rounded(value: float) -> float:
    return float(np.rint(value * GRAIN) / GRAIN)


@compiled
def is_in_set(word: float, code: int) -> bool:
    return int(word) >> code % WORD & 1 == 1


@compiled
def add_trees(
    sums: np.ndarray, inputs: np.ndarray, trees: np.ndarray, depth: int, numbers: int
) -> None:
    """Add `[count, outputs, width]` trees to `[outputs, rows]` sums, for `[columns, rows]` inputs.

    Each split parts its node's rows, as in `histograms`, so that no branch depends on a row.
    """
    leaves, (columns, rows) = 1 << depth, inputs.shape
    values = trees.shape[2] - 2 * leaves
    fields, spans = values // (leaves - 1), np.zeros((2 * leaves, 3), np.int64)
    orders, sides = np.empty((3, _ROWS_AT_ONCE), np.uint32), np.empty(WORD * fields, np.uint8)
    for first in range(0, rows, _ROWS_AT_ONCE):
        spans[0, 1] = min(_ROWS_AT_ONCE, rows - first)
        for place in range(spans[0, 1]):
            orders[0, place] = first + place
        for unit in range(len(trees) * len(sums)):
            tree, own = trees[unit // len(sums), unit % len(sums)], sums[unit % len(sums)]
            for node in range(2 * leaves - 1):
                start, end, side = spans[node, 0], spans[node, 1], spans[node, 2]
                order, into = orders[side, start:end], orders[1 + side % 2]
                if node >= leaves - 1:
                    value = tree[values + node - leaves + 1]
                    for place in range(_index(len(order))):
                        own[order[place]] += value
                    continue
                column, rule = int(tree[node * fields + COLUMN]), node * fields + RULE
                left, right = _index(start), _index(end)
                if not 0 <= column < columns or start == end:
                    left = right
                else:
                    given, side = inputs[column], 1 + side % 2
                    threshold, missing_left = tree[rule], tree[node * fields + MISSING_LEFT] > 0
                    for code in range((fields - RULE) * WORD * (column >= numbers)):
                        sides[code] = is_in_set(tree[rule + code // WORD], code)
                    for place in range(_index(len(order))):
                        row = order[place]
                        if column >= numbers:
                            goes = _index(sides[_index(np.int64(given[row]))])
                        else:
                            goes = _index(
                                (given[row] < threshold) | missing_left & np.isnan(given[row])
                            )
                        into[left] = into[right - _index(1)] = row
                        left, right = left + goes, right + goes - _index(1)
                for child in range(2):
                    own_span = spans[2 * node + 1 + child]
                    own_span[child], own_span[1 - child] = end if child else start, left
                    own_span[2] = side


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


@partial(compiled, fastmath={"contract"}, forceinline=True)
def exponential(value: float) -> float:
    """Within a unit in the last place up to ±700. Unlike `math.exp`, a loop over it vectorises."""
    value = min(max(value, -700.0), 700.0)
    shifted = value * (1 / math.log(2)) + _ROUNDER
    twos = shifted - _ROUNDER
    rest, total = value - twos * _LOG_2 - twos * _REST_OF_LOG_2, 0.0
    for factor in _TAYLOR:
        total = total * rest + factor
    bits = np.float64(shifted).view(np.int64) + 1023 << 52
    return float(total * np.int64(bits).view(np.float64))


@compiled
def differentiate(
    slopes: np.ndarray, margins: np.ndarray, targets: np.ndarray, has_classes: bool
) -> tuple[float, float]:
    """Fill `[outputs, 2 * rows]` with the first rows' gradients and Hessians, as XGBoost defines
    them. Returns the summed loss of the other rows, and the sum of the gradients' squares.
    """
    (outputs, rows), fitted, total = margins.shape, slopes.shape[1] // 2, 0.0
    own, first, chances = slopes[0], margins[0], np.empty(outputs)
    if outputs > 1:
        for row in range(rows):
            top, whole = first[row], 0.0
            for output in range(outputs):
                top = max(top, margins[output, row])
            for output in range(outputs):
                chances[output] = math.exp(margins[output, row] - top)
                whole += chances[output]
            if row >= fitted:
                total += rounded(math.log(whole) + top - margins[int(targets[row]), row])
            for output in range(outputs * (row < fitted)):
                chance = chances[output] / whole
                slopes[output, 2 * row] = rounded(chance - (output == targets[row]))
                slopes[output, 2 * row + 1] = rounded(2 * chance * (1 - chance))
    elif has_classes:
        for place in range(_index(fitted)):
            chance = 1 / (1 + exponential(-first[place]))
            own[_index(2) * place] = rounded(chance - targets[place])
            own[_index(2) * place + _index(1)] = rounded(chance * (1 - chance))
        for row in range(fitted, rows):
            wrongness = first[row] * (1 - 2 * targets[row])
            total += rounded(max(wrongness, 0) + math.log1p(math.exp(-abs(wrongness))))
    else:
        for row in range(fitted):
            own[2 * row], own[2 * row + 1] = rounded(first[row] - targets[row]), 1
        for row in range(fitted, rows):
            total += rounded((first[row] - targets[row]) ** 2)
    return total, _squared(slopes.reshape(-1))


@vectorised
def _squared(slopes: np.ndarray) -> float:
    total = 0.0
    for place in range(_index(len(slopes) // 2)):
        total += np.rint(np.float64(slopes[_index(2) * place]) ** 2 * GRAIN)
    return total / GRAIN


@vectorised
def tallied(pairs: np.ndarray) -> tuple[float, float, float]:
    """Of the first of each pair: the sums of its square and fourth power, and how many are negative."""
    squares = fourth_powers = below = 0.0
    for place in range(_index(len(pairs) // 2)):
        gradient = pairs[_index(2) * place]
        square = gradient * gradient * GRAIN
        squares, fourth_powers = (
            squares + np.rint(square),
            fourth_powers + np.rint(square * square / GRAIN),
        )
        below += 1.0 if gradient < 0 else 0.0
    return squares / GRAIN, fourth_powers / GRAIN, below
