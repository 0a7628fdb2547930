"""The compiled loops that sum a block's histograms, for all of a request's models in one call.

Rows are kept in the order of their nodes, and each level parts them further. Only the smaller of two
children is summed: the larger is its parent less that.

A node's exact sums are one row of float64: two for each bin, two more for each if the rows have
weights, and its tallies. A bin's first is its gradients. Its second holds both Hessians and count.
"""

import numpy as np

from fedmerit.core.runtime import compiled
from fedmerit.models.trees.instructions import add_pair, prefetch
from fedmerit.models.trees.kernels import differentiate, is_in_set, rounded
from fedmerit.models.trees.layout import (
    BELOW,
    BLOCK_ROWS,
    COLUMN,
    FOURTH_POWERS,
    GROUP,
    HEAD,
    MISSING_LEFT,
    RULE,
    SQUARES,
    WORD,
    Head,
    Kept,
    Table,
)

# So many rows stay in the cache while each group of columns passes over them.
_ROWS_AT_ONCE, _ROWS_AHEAD = 1024, 24
_BEHIND, _AFTER_BEHIND = Head.BEHIND, Head.STOPPING_ROWS
_index = np.uint64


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
        head[_BEHIND] += not is_ready
        if is_ready:
            found = len(table.targets) - fitted, kept.totals[slot, 0], fitted, kept.totals[slot, 1]
            head[_AFTER_BEHIND] += found[0]
            head[_AFTER_BEHIND + 1] += found[1]
            head[_AFTER_BEHIND + 2] += found[2]
            head[_AFTER_BEHIND + 3] += found[3]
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
                rows = kept.order[
                    slot, output, level % 2, spans[summed, 0, 0] : spans[summed, 0, 1]
                ]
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
            into = cells[3 * bins * (place - 1) :]
            for cell in range(bins):
                count = np.floor(sums[2 * cell + 1] / BLOCK_ROWS)
                into[3 * cell] += sums[2 * cell]
                into[3 * cell + 1] += sums[2 * cell + 1] - count * BLOCK_ROWS
                into[3 * cell + 2] += (
                    sums[width // 2 - 2 + 2 * cell] if len(table.weights) else count
                )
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
    for output in range(len(margins)):
        own, spans = margins[output], kept.spans[slot, output]
        for row in range(0 if is_next else len(own)):
            own[row] = table.base[output]
        for number in range(max(0, len(trees) - 1) * is_next, len(trees)):
            tree, order = trees[number, output], kept.order[slot, output, depth % 2]
            _sort(table, kept, slot, output, tree, depth)
            for leaf in range((1 << depth) - 1, (2 << depth) - 1):
                value = tree[len(tree) - (3 << depth) + 1 + leaf]
                for kind in range(2):
                    for place in range(_index(spans[leaf, kind, 0]), _index(spans[leaf, kind, 1])):
                        own[order[place]] += value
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
            column, rule = int(tree[node * fields + COLUMN]), node * fields + RULE
            is_split = 0 <= column < len(table.by_column)
            column *= is_split
            codes = table.by_column[column]
            lowest = table.lowest[table.starts[column] : table.starts[column + 1]]
            for code in range(len(lowest)):
                sides[code] = (lowest[code] < tree[rule]) | (not is_split)
            sides[len(lowest) - 1] |= tree[node * fields + MISSING_LEFT] > 0
            for code in range(len(lowest) * (is_split and column >= table.numbers)):
                sides[code] = is_in_set(tree[rule + code // WORD], code)
            for kind in range(2):
                start, end = spans[node, kind, 0], spans[node, kind, 1]
                left, right = _index(start), _index(end)
                # A row is written at both ends and only one end moves, so nothing branches.
                for place in range(_index(start), _index(end)):
                    row = order[place]
                    goes = _index(sides[codes[row]])
                    into[left] = into[right - _index(1)] = row
                    left, right = left + goes, right + goes - _index(1)
                spans[2 * node + 1, kind, 0], spans[2 * node + 1, kind, 1] = start, left
                spans[2 * node + 2, kind, 0], spans[2 * node + 2, kind, 1] = left, end
    kept.level[slot, output] = level


@compiled
def _sum_rows(sums: np.ndarray, table: Table, rows: np.ndarray, slopes: np.ndarray) -> None:
    """Fill in the exact sums of these rows."""
    codes, stride, weights = table.by_row.reshape(-1), _index(table.by_row.shape[1]), table.weights
    starts, columns = table.starts, len(table.by_column)
    pairs, places = (
        np.empty((2, 2 * _ROWS_AT_ONCE)),
        np.zeros(_ROWS_AT_ONCE + _ROWS_AHEAD, np.uint64),
    )
    offsets, half = np.empty(stride, np.uint64), (len(sums) - 4) // 2
    for column in range(len(offsets)):
        # The columns that only fill up a group have a bin each, after the real ones.
        offsets[column] = 2 * (starts[min(column, columns)] + max(0, column - columns))
    for cell in range(len(sums)):
        sums[cell] = 0
    squares = fourth_powers = below = 0.0
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        own = rows[first : first + _ROWS_AT_ONCE]
        for place in range(len(own)):
            row = _index(own[place])
            gradient = np.float64(slopes[_index(2) * row])
            weight = weights[row] if len(weights) else 1.0
            pairs[0, 2 * place] = gradient
            pairs[0, 2 * place + 1] = np.float64(slopes[_index(2) * row + _index(1)]) + BLOCK_ROWS
            if len(weights):
                pairs[1, 2 * place], pairs[1, 2 * place + 1] = weight, 0
            places[place], square = row * stride, gradient * gradient
            squares, fourth_powers = squares + rounded(square), fourth_powers + rounded(square**2)
            below += weight * (gradient < 0)
        for kind in range(1 + (len(weights) > 0)):
            cells, added = sums[kind * half :], pairs[kind]
            for group in range(0, len(offsets), GROUP):
                at, part = offsets[group:], codes[group:]
                bases = at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]
                for place in range(len(own)):
                    prefetch(part, places[place + _ROWS_AHEAD])
                    row, one, other = places[place], added[2 * place], added[2 * place + 1]
                    for column in range(GROUP):
                        code = _index(part[row + _index(column)])
                        add_pair(cells, bases[column] + _index(2) * code, one, other)
    tallies = sums[len(sums) - 4 :]
    tallies[SQUARES], tallies[FOURTH_POWERS], tallies[BELOW] = squares, fourth_powers, below
