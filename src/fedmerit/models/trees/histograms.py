"""The compiled loops that sum a block's histograms, for all of a request's models in one call.

Rows are kept in the order of their nodes, and each level parts them further. Only the smaller of two
children is summed: the larger is its parent less that.

A node's exact sums are one row of float64: two for each bin, two more for each if the rows have
weights, and its tallies. A bin's first is its gradients. Its second holds both Hessians and count.
"""

import numpy as np

from fedmerit.core.runtime import compiled
from fedmerit.models.trees.instructions import add_pair, prefetch
from fedmerit.models.trees.kernels import differentiate, is_in_set, tallied
from fedmerit.models.trees.layout import (
    BEHIND,
    BELOW,
    BLOCK_ROWS,
    COLUMN,
    FITTED_ROWS,
    FOURTH_POWERS,
    GROUP,
    HEAD,
    MISSING_LEFT,
    RULE,
    SQUARED_GRADIENTS,
    SQUARES,
    STOPPING_LOSS,
    STOPPING_ROWS,
    WORD,
    Kept,
    Table,
)

# So many rows stay in the cache while each group of columns passes over them.
_ROWS_AT_ONCE, _ROWS_AHEAD = 1024, 24
_index = np.uint64
_ONE = _index(1)


@compiled
def add_level(
    reply: np.ndarray,
    table: Table,
    kept: Kept,
    slots: np.ndarray,
    models: np.ndarray,
    trees: np.ndarray,
    is_whole: bool,
    growing: np.ndarray,
    level: int,
    wanted: np.ndarray,
) -> None:
    """Add to the sums that a `Level` asks for, and after them to each wanted node's tallies.

    `slots` has each model's place in `kept`.
    """
    bins, fitted, width = len(table.lowest), len(table.by_row), kept.sums.shape[3]
    cells = reply[HEAD * len(models) :]
    tallies, pair, place = cells[3 * bins * len(wanted) :], np.empty((2, width)), 0
    for model in range(len(models)):
        slot, head = slots[model], reply[HEAD * model :]
        is_ready = _catch_up(table, kept, slot, models[model], trees[model], is_whole)
        head[BEHIND] += not is_ready
        if is_ready:
            head[STOPPING_ROWS] += len(table.targets) - fitted
            head[STOPPING_LOSS] += kept.totals[slot, 0]
            head[FITTED_ROWS] += fitted
            head[SQUARED_GRADIENTS] += kept.totals[slot, 1]
        # The output whose rows are in order, and the parent whose children are both in `pair`.
        ordered = held = -1
        while place < len(wanted) and wanted[place, 0] == model:
            output, node, place = wanted[place, 1], wanted[place, 2], place + 1
            if not is_ready:
                continue
            if output != ordered:
                _sort(table, kept, slot, output, growing[model, output], level)
                ordered, held = output, -1
            stored, is_summed = kept.sums[slot, output], kept.is_summed[slot, output]
            parent, side, spans = (node - 1) // 2, (node + 1) % 2, kept.spans[slot, output]
            if held < 0 or parent != held:
                held, summed = -1, node
                if 0 <= parent < len(stored) and is_summed[parent]:
                    left, right = spans[2 * parent + 1, 0], spans[2 * parent + 2, 0]
                    held = parent
                    summed = 2 * parent + 1 + (right[1] - right[0] < left[1] - left[0])
                start, end = spans[summed, 0, 0], spans[summed, 0, 1]
                rows = kept.order[slot, output, level % 2, start:end]
                part, rest = pair[(summed + 1) % 2], pair[summed % 2]
                _sum_rows(part, table, rows, kept.slopes[slot, output])
                if held >= 0:
                    whole = stored[parent]
                    for cell in range(width):
                        rest[cell] = whole[cell] - part[cell]
            sums = pair[side]
            if node < len(stored):
                is_summed[node], copy = True, stored[node]
                for cell in range(width):
                    copy[cell] = sums[cell]
            _unpack(cells[3 * bins * (place - 1) : 3 * bins * place], sums, len(table.weights) > 0)
            for kind in range(3):
                tallies[3 * (place - 1) + kind] += sums[width - 4 + kind]


@compiled
def _catch_up(
    table: Table, kept: Kept, slot: int, model: np.ndarray, trees: np.ndarray, is_whole: bool
) -> bool:
    """Bring the model's margins and slopes up to date, if these trees are enough for that."""
    marks, margins, depth = kept.marks[slot], kept.margins[slot], table.depth
    if marks[0] and marks[1] == model[2]:
        return True
    is_next = marks[0] != 0 and marks[1] == model[1]
    if not (is_next or is_whole):
        return False
    sides = np.empty(len(table.lowest), np.uint8)
    for output in range(len(margins)):
        own, spans = margins[output], kept.spans[slot, output]
        for row in range(0 if is_next else len(own)):
            own[row] = table.base[output]
        for number in range(max(0, len(trees) - 1) * is_next, len(trees)):
            tree, order = trees[number, output], kept.order[slot, output, (depth - 1) % 2]
            _sort(table, kept, slot, output, tree, depth - 1)
            for node in range((1 << depth - 1) - 1, (1 << depth) - 1):
                codes = table.by_column[_find_sides(sides, table, tree, node)]
                values = tree[len(tree) - (3 << depth) + 2 * node + 2 :]
                for kind in range(2):
                    for place in range(_index(spans[node, kind, 0]), _index(spans[node, kind, 1])):
                        row = order[place]
                        own[row] += values[_ONE - sides[codes[row]]]
        kept.level[slot, output] = -1
    totals = differentiate(kept.slopes[slot], margins, table.targets, table.has_classes)
    kept.totals[slot, 0], kept.totals[slot, 1] = totals
    marks[0], marks[1] = 1, model[2]
    return True


@compiled
def _sort(table: Table, kept: Kept, slot: int, output: int, tree: np.ndarray, level: int) -> None:
    """Put the rows in the order of their nodes in that level, going on from the last if possible."""
    known, orders, spans = (
        kept.tree[slot, output],
        kept.order[slot, output],
        kept.spans[slot, output],
    )
    fields, reached = (
        (len(tree) - (2 << table.depth)) // ((1 << table.depth) - 1),
        kept.level[slot, output],
    )
    is_stale = not 0 <= reached <= level
    for place in range(0 if is_stale else ((1 << reached) - 1) * fields):
        is_stale |= known[place] != tree[place]
    if is_stale:
        reached, order = 0, orders[0]
        for row in range(len(order)):
            order[row] = row
        for node in range(kept.is_summed.shape[2]):
            kept.is_summed[slot, output, node] = False
        spans[0, 0, 1] = spans[0, 1, 0] = len(table.by_row)
        spans[0, 1, 1] = len(order)
    for place in range(((1 << reached) - 1) * fields, ((1 << level) - 1) * fields):
        known[place] = tree[place]
    sides = np.empty(len(table.lowest), np.uint8)
    for above in range(reached, level):
        order, into = orders[above % 2], orders[1 - above % 2]
        for node in range((1 << above) - 1, (2 << above) - 1):
            codes = table.by_column[_find_sides(sides, table, tree, node)]
            for kind in range(2):
                start, end = spans[node, kind, 0], spans[node, kind, 1]
                left, right = _index(start), _index(end)
                # A row is written at both ends and only one end moves, so nothing branches.
                for place in range(_index(start), _index(end)):
                    row = order[place]
                    goes = _index(sides[codes[row]])
                    into[left] = into[right - _ONE] = row
                    left, right = left + goes, right + goes - _ONE
                spans[2 * node + 1, kind, 0], spans[2 * node + 1, kind, 1] = start, left
                spans[2 * node + 2, kind, 0], spans[2 * node + 2, kind, 1] = left, end
    kept.level[slot, output] = level


@compiled
def _find_sides(sides: np.ndarray, table: Table, tree: np.ndarray, node: int) -> int:
    """The node's column. Fills in whether each of that column's bins goes left."""
    split = tree[node * ((len(tree) - (2 << table.depth)) // ((1 << table.depth) - 1)) :]
    is_split = 0 <= split[COLUMN] < len(table.by_column)
    column, threshold = int(split[COLUMN]) if is_split else 0, split[RULE]
    lowest = table.lowest[table.starts[column] : table.starts[column + 1]]
    if is_split and column >= table.numbers:
        for code in range(len(lowest)):
            sides[code] = is_in_set(split[RULE + code // WORD], code)
    else:
        for code in range(len(lowest)):
            sides[code] = (lowest[code] < threshold) | (not is_split)
        sides[len(lowest) - 1] |= split[MISSING_LEFT] > 0
    return column


@compiled
def _sum_rows(sums: np.ndarray, table: Table, rows: np.ndarray, slopes: np.ndarray) -> None:
    """Fill in the exact sums of these rows."""
    words, groups, weights = table.by_row.reshape(-1), table.by_row.shape[1], table.weights
    pairs, tallies = np.empty(2 * _ROWS_AT_ONCE), sums[len(sums) - 4 :]
    places, two = np.zeros(_ROWS_AT_ONCE + _ROWS_AHEAD, np.uint64), _index(2)
    for cell in range(len(sums)):
        sums[cell] = 0
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        own = rows[first : first + _ROWS_AT_ONCE]
        count, cells = _index(len(own)), sums
        for place in range(count):
            row = _index(own[place])
            gradient, hessian = slopes[two * row], slopes[two * row + _ONE]
            pairs[two * place], pairs[two * place + _ONE] = (
                gradient,
                np.float64(hessian) + BLOCK_ROWS,
            )
            places[place] = row * _index(groups)
        squares, fourth_powers, below = tallied(pairs[: 2 * len(own)])
        tallies[SQUARES] += squares
        tallies[FOURTH_POWERS] += fourth_powers
        for kind in range(1 + (len(weights) > 0)):
            if kind:
                below, cells = 0.0, sums[(len(sums) - 4) // 2 :]
                for place in range(count):
                    below += weights[own[place]] * (pairs[two * place] < 0)
                    pairs[two * place] = weights[own[place]]
            for group in range(groups):
                at, part = table.firsts[GROUP * group :], words[group:]
                firsts = at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]
                for place in range(count):
                    prefetch(part, places[place + _index(_ROWS_AHEAD)])
                    word, one, other = (
                        part[places[place]],
                        pairs[two * place],
                        pairs[two * place + _ONE],
                    )
                    for byte in range(GROUP):
                        code = word >> _index(8 * byte) & _index(255)
                        add_pair(cells, _index(firsts[byte]) + two * code, one, other)
            for column in table.wide:
                codes, start = table.by_column[column], _index(table.starts[column])
                for place in range(count):
                    one, other = pairs[two * place], pairs[two * place + _ONE]
                    add_pair(cells, two * (start + codes[own[place]]), one, other)
        tallies[BELOW] += below


@compiled
def _unpack(cells: np.ndarray, sums: np.ndarray, has_weights: bool) -> None:
    """Add a node's exact sums to its gradients, Hessians and rows by bin."""
    weights = sums[(len(sums) - 4) // 2 :]
    for place in range(_index(len(cells) // 3)):
        at, cell = _index(2) * place, _index(3) * place
        gradients, both = sums[at], sums[at + _ONE]
        count = np.floor(both / BLOCK_ROWS)
        cells[cell] += gradients
        cells[cell + _ONE] += both - count * BLOCK_ROWS
        cells[cell + _index(2)] += weights[at] if has_weights else count
