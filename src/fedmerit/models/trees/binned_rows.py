"""A site's rows in bins, and the histograms that it sums from them.

It keeps its binned rows and each model's margins, but can rebuild both from a request.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np

from fedmerit.core.randomness import mixed, stream
from fedmerit.data.encoding import Rows, lot
from fedmerit.federation.disclosure import blended, in_runs
from fedmerit.federation.site.learner import Learner
from fedmerit.models.trees.layout import (
    HEAD,
    NO_LIMIT,
    Bins,
    Head,
    InnerSplit,
    Level,
    Nodes,
    Table,
    standardised,
)
from fedmerit.models.trees.model import Trees

# A thread's share: enough to outweigh handing it over, and little enough to stay in the cache.
_CELLS_A_TASK, _LEAST_BLOCK = 2**19, 2**13
_WEIGHT_GRAIN, _COPIES_TOGETHER = 2**20, 5
_MOST_BINS = 2**16


def is_brief(request: Level, learner: Learner) -> bool:
    """Whether it takes about as long as handing it to another thread."""
    cells = len(learner.rows("training")) * len(learner.schema.features)
    return cells * len(request.wanted) < _CELLS_A_TASK << request.level + (request.level > 0)


def _fits(request: Level, model: Trees, bins: int) -> bool:
    """The kernels check no index, so this must."""
    count, wanted, tree = len(request.models), request.wanted, (model.outputs, model.width)
    return (
        request.level < model.depth
        and request.models.shape == (count, 3)
        and request.growing.shape == (count, *tree)
        and request.trees.shape[:1] + request.trees.shape[2:] == (count, *tree)
        and request.growing.dtype == request.trees.dtype == np.float64
        and (wanted.shape[1:], wanted.dtype) == ((3,), np.int64)
        and request.shape == (HEAD * count + 3 * len(wanted) * bins,)
        and all(0 <= node < (2 << request.level) - 1 for node in wanted[:, 2].tolist())
    )


def _shared_out(workers: Executor, tasks: Sequence[Callable[[], np.ndarray]]) -> list[np.ndarray]:
    """The caller is itself one of the workers, so it takes back what no other has started."""
    handed = [(task, workers.submit(task)) for task in tasks[1:]]
    own = [tasks[0](), *(task() for task, future in reversed(handed) if future.cancel())]
    return own + [future.result() for _, future in handed if not future.cancelled()]


@dataclass
class _Margins:
    digest: int
    margins: np.ndarray
    slopes: np.ndarray
    loss: float = 0
    squares: float = 0
    # The last level's exact sums, with the splits above it.
    parents: tuple[bytes, Nodes] | None = None


@dataclass
class _Block:
    """Some binned rows. Those that have `weights` come first, and the others decide when to stop."""

    model: Trees
    bins: Bins
    codes: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    kept: dict[int, _Margins] = field(default_factory=dict)

    @cached_property
    def _table(self) -> Table:
        return self.codes, self.bins.starts, self.bins.lowest, len(self.model.schema.numbers)

    def sums(self, request: Level) -> np.ndarray:
        """The exact sums, followed by each wanted node's tallies."""
        owners = request.wanted[:, 0].tolist()
        sums = np.zeros(request.shape[0] + 3 * len(owners))
        heads = sums[: HEAD * len(request.models)].reshape(-1, HEAD)
        cells = sums[heads.size : request.shape[0]].reshape(-1, len(self.bins), 3)
        tallies = sums[request.shape[0] :].reshape(-1, 3)
        for place, head in enumerate(heads):
            if (own := self._margins(request, place)) is None:
                head[Head.BEHIND] = 1
                continue
            stopping = len(self.codes) - len(self.weights)
            head[Head.STOPPING_ROWS :] = stopping, own.loss, len(self.weights), own.squares
            part = slice(bisect_left(owners, place), bisect_left(owners, place + 1))
            nodes = cells[part], tallies[part], request.wanted[part]
            self._add(own, nodes, request.growing[place], request.level)
        return sums

    def _add(self, own: _Margins, nodes: Nodes, growing: np.ndarray, level: int) -> None:
        from fedmerit.models.trees.kernels import accumulate

        (cells, tallies, wanted), depth = nodes, self.model.depth
        earlier = cells[:0], tallies[:0], wanted[:0].copy()
        if own.parents and level and own.parents[0] == self._path(growing, level - 1):
            earlier = own.parents[1]
        accumulate(nodes, earlier, own.slopes, self.weights, self._table, growing, depth, level)
        # A small site's histograms would outweigh its rows.
        is_kept = level + 1 < depth and cells.size < self.codes.size
        sums = (cells.copy(), tallies.copy(), wanted.copy()) if is_kept else None
        own.parents = sums and (self._path(growing, level), sums)

    def _path(self, growing: np.ndarray, level: int) -> bytes:
        return growing[:, : ((1 << level) - 1) * self.model.fields].tobytes()

    def _margins(self, request: Level, place: int) -> _Margins | None:
        from fedmerit.models.trees.kernels import advance, differentiate

        name, earlier, digest = request.models[place].tolist()
        own, trees, model = self.kept.get(name), request.trees[place], self.model
        if own and own.digest == digest:
            return own
        if own and own.digest == earlier:
            trees = trees[-1:]
        elif request.is_whole:
            slopes = np.zeros((model.outputs, len(self.weights), 2), np.float32)
            own = _Margins(digest, np.tile(model.base, (len(self.codes), 1)), slopes)
        else:
            return None
        advance(own.margins, self._table, trees, model.depth)
        has_classes = bool(model.schema.target.classes)
        own.loss, own.squares = differentiate(own.slopes, own.margins, self.targets, has_classes)
        own.digest, own.parents, self.kept[name] = digest, None, own
        return own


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
        self._numbers, self._weights = model.numbers(rows), np.ones(len(rows), np.float32)
        self._stopping = _places(rows, split.seed) < split.share
        if rows.persons is not None:
            _, whose, counts = np.unique(rows.persons, return_inverse=True, return_counts=True)
            self._weights[:] = _WEIGHT_GRAIN // counts[whose] / _WEIGHT_GRAIN
        self._ranks: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._cuts: tuple[tuple[int, ...], bytes] | None = None

    def count_below(self, column: int, cuts: np.ndarray) -> np.ndarray:
        (values, below), number = self._ranked(column), self._model.schema.numbers[column]
        asked = cuts[: cuts.searchsorted(NO_LIMIT) + 1]
        found = below[values.searchsorted(standardised(asked, number.mean, number.scale))]
        return np.append(found, np.full(len(cuts) - len(found), found[-1]))

    def histograms(self, request: Level, learner: Learner) -> np.ndarray:
        if self._cuts != ((cuts := request.cuts).shape, cuts.tobytes()):
            is_table = (cuts.shape[:-1], cuts.dtype) == (self._numbers.shape[1:], np.float64)
            if not is_table or cuts.shape[1] + 2 > _MOST_BINS:
                raise learner.mismatch()
            self._bin(cuts)
        if not _fits(request, self._model, len(self.bins)):
            raise learner.mismatch()
        tasks = [partial(block.sums, request) for block in self._blocks]
        first, *rest = _shared_out(learner.workers, tasks)
        for sums in rest:
            first += sums
        return first

    def _ranked(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The fitted rows' known values in order, and the weight before each."""
        if column not in self._ranks:
            values, weights = self._numbers[~self._stopping, column], self._weights[~self._stopping]
            if self._rows.persons is not None:
                weights = weights[values.argsort()]
            values = np.sort(values)[: np.count_nonzero(~np.isnan(values))]
            below = np.append(0, weights[: len(values)].cumsum(dtype=float))
            self._ranks[column] = in_runs(values, below, self._rule)
        return self._ranks[column]

    def _bin(self, cuts: np.ndarray) -> None:
        from fedmerit.models.trees.kernels import find_bins

        schema = self._model.schema
        self.bins, self._ranks, self._blocks = Bins.of(cuts, schema), {}, []
        codes = np.empty((len(self._rows), len(schema.features)), np.uint16)
        codes[:, len(cuts) :] = self._rows.codes
        for column, number in enumerate(schema.numbers):
            bounds = standardised(cuts[column, cuts[column] < NO_LIMIT], number.mean, number.scale)
            codes[:, column] = find_bins(np.ascontiguousarray(self._numbers[:, column]), bounds)
        size = max(_LEAST_BLOCK, _CELLS_A_TASK // codes.shape[1])
        for part in np.array_split(np.arange(len(codes)), max(1, -(-len(codes) // size))):
            fitted = part[~self._stopping[part]]
            order = np.append(fitted, part[self._stopping[part]])
            own = codes[order], self._rows.targets[order], self._weights[fitted]
            self._blocks.append(_Block(self._model, self.bins, *own))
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
