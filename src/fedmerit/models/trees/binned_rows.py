"""A site's rows in bins, and the histograms that it sums from them.

It keeps its binned rows and each model's margins, but can rebuild both from a request.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np

from fedmerit.core.randomness import mixed, stream
from fedmerit.data.encoding import Rows, lot
from fedmerit.federation.disclosure import blended, in_runs
from fedmerit.federation.site.learner import Learner
from fedmerit.models.trees.layout import (
    BLOCK_ROWS,
    GROUP,
    HEAD,
    NO_LIMIT,
    Bins,
    InnerSplit,
    Kept,
    Level,
    Table,
    plain,
    standardised,
)
from fedmerit.models.trees.model import Trees

# Less is not worth handing to another thread.
_BRIEF_CELLS = 2**18
# Each block has histograms of its own, which should be little beside its rows.
_CELLS_A_BLOCK, _LEAST_BLOCK = 2**22, 2**13
_WEIGHT_GRAIN, _COPIES_TOGETHER = 2**20, 5
_MOST_BINS = 2**16


def is_brief(request: Level, learner: Learner) -> bool:
    """Whether it takes about as long as handing it to another thread."""
    cells = len(learner.rows("training")) * len(learner.schema.features)
    return cells * len(request.wanted) < _BRIEF_CELLS << request.level + (request.level > 0)


def _fits(request: Level, model: Trees, bins: int) -> bool:
    """The kernels check no index, so this must."""
    count, wanted, tree = len(request.models), request.wanted, (model.outputs, model.width)
    if not (
        request.level < model.depth
        and request.models.shape == (count, 3)
        and request.growing.shape == (count, *tree)
        and request.trees.shape[:1] + request.trees.shape[2:] == (count, *tree)
        and request.growing.dtype == request.trees.dtype == np.float64
        and wanted.shape[1:] == (3,)
        and wanted.dtype == request.models.dtype == np.int64
        and request.shape == (HEAD * count + 3 * len(wanted) * bins,)
    ):
        return False
    first, before = (1 << request.level) - 1, 0
    for place, output, node in wanted.tolist():
        if not (before <= place < count and 0 <= output < tree[0] and first <= node <= 2 * first):
            return False
        before = place
    return True


def _shared_out(workers: Executor, tasks: Sequence[Callable[[], np.ndarray]]) -> list[np.ndarray]:
    """The caller is itself one of the workers, so it takes back what no other has started."""
    handed = [(task, workers.submit(task)) for task in tasks[1:]]
    own = [tasks[0](), *(task() for task, future in reversed(handed) if future.cancel())]
    return own + [future.result() for _, future in handed if not future.cancelled()]


class _Block:
    """Some binned rows, and what is kept of each model for them."""

    def __init__(self, model: Trees, table: Table) -> None:
        self._model, self._table, self._slots = model, table, dict[int, int]()
        self._kept = self._blank(0)

    def sums(self, request: Level) -> np.ndarray:
        """The exact sums, followed by each wanted node's tallies."""
        from fedmerit.models.trees.histograms import add_level

        models, slots = plain(request.models), self._slots
        own = np.array([slots.setdefault(name, len(slots)) for name in models[:, 0].tolist()], int)
        if more := len(slots) - len(self._kept.marks):
            self._kept = Kept(*map(np.concatenate, zip(self._kept, self._blank(more), strict=True)))
        sums = np.zeros(request.shape[0] + 3 * len(request.wanted))
        grown = models, plain(request.trees), request.is_whole, plain(request.growing)
        add_level(sums, self._table, self._kept, own, *grown, request.level, plain(request.wanted))
        return sums

    def _blank(self, count: int) -> Kept:
        model, table = self._model, self._table
        each, rows, bins = (count, model.outputs), len(table.targets), len(table.lowest) + GROUP
        # A small site's histograms would outweigh its rows.
        affordable = table.by_column.size // (3 * bins * model.outputs)
        levels = min(model.depth - 1, affordable.bit_length())
        stored, width = (1 << levels) - 1, 2 * bins * (1 + (len(table.weights) > 0)) + 4
        return Kept(
            margins=np.zeros((*each, rows)),
            slopes=np.zeros((*each, 2 * len(table.by_row)), np.float32),
            tree=np.zeros((*each, model.width)),
            level=np.full(each, -1),
            order=np.zeros((*each, 2, rows), np.uint32),
            spans=np.zeros((*each, 2 * model.leaves, 2, 2), np.int32),
            sums=np.zeros((*each, stored, width)),
            is_summed=np.zeros((*each, stored), bool),
            marks=np.zeros((count, 2), np.int64),
            totals=np.zeros((count, 2)),
        )


class BinnedRows:
    """The training rows. With `--person`, a person's rows weigh one together, so that a count of
    rows never exceeds the people behind it.
    """

    def __init__(self, split: InnerSplit, learner: Learner) -> None:
        if not isinstance(model := learner.model, Trees):
            raise learner.mismatch()
        rows = blended(learner.rows("training"), learner.schema, learner.guard)
        rows = rows if learner.uses_rows else rows.take(slice(0))
        self.split, self._model, self._rows, self._rule = split, model, rows, learner.guard
        self._weights, self._lock = np.ones(len(rows), np.float32), Lock()
        self._stopping = _places(rows, split.seed) < split.share
        if rows.persons is not None:
            _, whose, counts = np.unique(rows.persons, return_inverse=True, return_counts=True)
            self._weights[:] = _WEIGHT_GRAIN // counts[whose] / _WEIGHT_GRAIN
        self._ranks: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._cuts: tuple[tuple[int, ...], bytes] | None = None

    def count_below(self, first: int, cuts: np.ndarray) -> np.ndarray:
        """For the columns from `first` on. A row of `cuts` ends at its first `NO_LIMIT`."""
        mean, scale = self._model.scales[first : first + len(cuts)].T[..., None]
        bounds, found = standardised(cuts, mean, scale), np.empty(cuts.shape)
        for place, own in enumerate(bounds):
            values, below = self._ranked(first + place)
            found[place] = below[values.searchsorted(own)]
        return found

    def histograms(self, request: Level, learner: Learner) -> np.ndarray:
        with self._lock:
            if self._cuts != ((cuts := request.cuts).shape, cuts.tobytes()):
                is_table = (cuts.shape[:-1], cuts.dtype) == ((len(self._model.scales),), np.float64)
                if not is_table or cuts.shape[1] + 2 > _MOST_BINS:
                    raise learner.mismatch()
                self._bin(cuts)
            if not _fits(request, self._model, len(self.bins)):
                raise learner.mismatch()
            if len(self._blocks) == 1:
                return self._blocks[0].sums(request)
            tasks = [partial(block.sums, request) for block in self._blocks]
            first, *rest = _shared_out(learner.workers, tasks)
        for sums in rest:
            first += sums
        return first

    @cached_property
    def _numbers(self) -> np.ndarray:
        return self._model.numbers(self._rows)

    def _ranked(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The fitted rows' known values in order, and the weight before each."""
        from fedmerit.models.trees.kernels import run_ends

        if column not in self._ranks:
            values = self._numbers[column][~self._stopping]
            known = len(values) - np.count_nonzero(np.isnan(values))
            if self._rows.persons is None:
                below = np.arange(known + 1.0)
            else:
                weights = self._weights[~self._stopping][values.argsort()[:known]]
                below = np.append(0, weights.cumsum(dtype=float))
            values.sort()
            self._ranks[column] = in_runs(values[:known].astype(float), below, self._rule, run_ends)
        return self._ranks[column]

    def _bin(self, cuts: np.ndarray) -> None:
        from fedmerit.models.trees.kernels import find_bins

        model, rows, schema = self._model, self._rows, self._model.schema
        self.bins, self._ranks, self._blocks = Bins.of(cuts, schema), {}, []
        columns, starts = len(schema.features), self.bins.starts
        codes = np.empty((columns, len(rows)), np.uint16)
        codes[len(cuts) :] = rows.codes.T
        for column, values in enumerate(self._numbers):
            bounds = standardised(cuts[column, cuts[column] < NO_LIMIT], *model.scales[column])
            codes[column] = find_bins(values.astype(float), bounds)
        del self._numbers
        size = min(BLOCK_ROWS - 1, max(_LEAST_BLOCK, _CELLS_A_BLOCK // columns))
        is_wide = np.diff(starts) > 2**8
        narrow, wide = np.flatnonzero(~is_wide), np.flatnonzero(is_wide)
        firsts = 2 * np.append(starts[narrow], starts[-1] + np.arange(-len(narrow) % GROUP))
        common = starts, self.bins.lowest, model.base, len(cuts), model.depth
        for part in np.array_split(np.arange(len(rows)), max(1, -(-len(rows) // size))):
            fitted = part[~self._stopping[part]]
            order = np.append(fitted, part[self._stopping[part]])
            by_column = codes.take(order, axis=1)
            by_row = np.zeros((len(fitted), len(firsts)), np.uint8)
            by_row[:, : len(narrow)] = by_column[narrow, : len(fitted)].T
            words = by_row.view("<u8").astype(np.uint64, copy=False)
            weights = self._weights[fitted[:0] if rows.persons is None else fitted]
            own = by_column, words, firsts, wide, rows.targets[order].astype(float), weights
            self._blocks.append(_Block(model, Table(*own, *common, bool(schema.target.classes))))
        self._cuts = cuts.shape, cuts.tobytes()


_KEPT: WeakKeyDictionary[Learner, BinnedRows] = WeakKeyDictionary()


def binned(split: InnerSplit, learner: Learner) -> BinnedRows:
    own = _KEPT.get(learner)
    if own is None or (own.split.share, own.split.seed) != (split.share, split.seed):
        own = _KEPT[learner] = BinnedRows(split, learner)
    return own


def _places(rows: Rows, seed: int) -> np.ndarray:
    """From 0 to 1, by the row's inputs or its person, and so the same at whichever site it lies.

    A row's copies share its place. Past a few they step on, or a table of few distinct rows would
    lose whole cells.
    """
    salt = int(stream(seed, "inner split").integers(2**31))
    if rows.persons is not None:
        return (mixed(rows.persons, salt) >> np.uint64(11)) / 2.0**53
    salted = replace(rows, codes=np.column_stack([rows.codes, np.full(len(rows), salt)]))
    return lot(salted, _COPIES_TOGETHER)
