"""The statistics that boosted trees are grown from, and agreeing quantile bins from the first of them.

The float32 numbers are searched in order: first by sign and power of two, and then by cutting each
crowded interval in sixteen. So no scale is assumed, an outlier costs nothing, and an interval with few
rows is never looked into.
"""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import Statistic, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.trees.binned_rows import binned, is_brief
from fedmerit.models.trees.layout import (
    HEAD,
    HISTOGRAM,
    NO_LIMIT,
    InnerSplit,
    Level,
    plain,
)

# Gradients and people's weights are multiples of 2**-20.
_BITS = 20
_OCTAVE, _PARTS = 2**23, 16
# A float32's place in order is its bits, with the sign as a sign. This is that of `NO_LIMIT`.
_LAST = 255 * _OCTAVE - 1
_INTERVALS_A_BIN, _COLUMNS_AT_ONCE = 4, 256


@registered
class CountsBelow(Statistic):
    """For each numeric column from `first` on, how many fitted rows lie below each of its `cuts`."""

    name = "counts-below"
    permission = HISTOGRAM
    is_total = True
    bits = _BITS
    leaves = "To agree the bins of trees, the rows below each of some values."
    behind = "Neighbouring values are first merged into runs of enough people."
    split: InnerSplit
    first: NonNegativeInt
    cuts: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        learner = site.learner
        if self.cuts.shape != self.shape or self.first + len(self.cuts) > len(
            learner.schema.numbers
        ):
            raise learner.mismatch()
        return binned(self.split, learner).count_below(self.first, self.cuts)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return np.diff(reply.sums, prepend=0)

    def is_plausible(self, sums: np.ndarray) -> bool:
        return bool((np.diff(sums, prepend=0) >= 0).all())


class _Tallied(Sums):
    tallies: np.ndarray


@registered
class Histograms(Level, Statistic):
    name = "histograms"
    permission = HISTOGRAM
    bits = _BITS
    leaves = (
        "For each node of each tree, the gradients, Hessians and rows in each bin of each input."
    )
    behind = (
        "A bin with too few people is merged with its neighbours or left out, and each carries noise as "
        "large as that many people's gradients. A node with a few people of one class gives only their total."
    )

    def sums(self, site: SiteData) -> np.ndarray:
        return binned(self.split, site.learner).histograms(self, site.learner)

    def compute(self, site: SiteData) -> Sums:
        found, size = self.sums(site), self.shape[0]
        if site.learner.guard.is_off:
            return Sums(sums=found[:size])
        return _Tallied(sums=found[:size], tallies=found[size:])

    def suppress(self, reply: Sums, site: SiteData) -> Sums:
        if not isinstance(reply, _Tallied):
            return reply
        # Kernels are imported on use, since most of a site's processes never need the compiler.
        from fedmerit.models.trees.protection import protect

        learner = site.learner
        protect(
            reply.sums,
            reply.tallies,
            len(self.models),
            binned(self.split, learner).bins.starts,
            len(learner.schema.numbers),
            bool(learner.schema.target.classes),
            float(site.rule.least),
            np.frombuffer(learner.secret, np.uint64)[0],
        )
        return Sums(sums=reply.sums)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        from fedmerit.models.trees.replies import fewest_rows

        return float(fewest_rows(plain(reply.sums[HEAD * len(self.models) :])))

    def accepts(self, reply: Sums) -> bool:
        if self.ring is not None:
            return super().accepts(reply)
        sums = reply.sums
        return (sums.shape, sums.dtype) == (self.shape, np.float64) and self.is_plausible(sums)

    def is_plausible(self, sums: np.ndarray) -> bool:
        from fedmerit.models.trees.replies import are_possible

        return bool(are_possible(plain(sums), len(self.models)))

    def is_brief(self, site: SiteData) -> bool:
        return site.prepared is not None and is_brief(self, site.prepared)


def agree_cuts(
    federation: Federation, columns: int, bins: int, least: int, split: InnerSplit
) -> np.ndarray:
    """Up to `bins` - 1 cuts for each column, with at least `least` rows in every bin."""
    cuts: list[np.ndarray] = []
    while len(cuts) < columns:
        lost, count = len(federation.lost), min(_COLUMNS_AT_ONCE, columns - len(cuts))
        found = _survey(federation, len(cuts), count, bins, least, split)
        # Counts over different sites cannot be subtracted.
        if len(federation.lost) == lost:
            cuts += [_cuts(*column, bins, least) for column in found]
    return _padded(cuts)


def _survey(
    federation: Federation, first: int, columns: int, bins: int, least: int, split: InnerSplit
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each column, rising places and the rows below each."""
    found = [(np.array([-_LAST]), np.zeros(1))] * columns
    asked = [np.append(np.arange(-254, 255) * _OCTAVE, _LAST)] * columns
    while any(map(len, asked)):
        cuts = _padded([_numbers(places) for places in asked])
        query = CountsBelow(split=split, first=first, cuts=cuts, shape=cuts.shape)
        counts = federation.total(query)
        for column, (places, below) in enumerate(found):
            places = np.append(places, asked[column])
            below, order = np.append(below, counts[column, : len(asked[column])]), places.argsort()
            found[column] = places[order], below[order]
        asked = [_finer(*column, bins, least) for column in found]
    return found


def _finer(places: np.ndarray, below: np.ndarray, bins: int, least: int) -> np.ndarray:
    widths, rows = np.diff(places), np.diff(below)
    enough = max(2 * least, _bin_size(rows[rows > 0], bins * _INTERVALS_A_BIN))
    crowded = (rows >= enough) & (widths > 1)
    steps = widths[crowded, None] * np.arange(1, _PARTS) // _PARTS
    return np.unique((places[:-1][crowded, None] + steps)[steps > 0])


def _bin_size(rows: np.ndarray, bins: int) -> float:
    """The rows to a bin, when an interval with more than that fills only one."""
    if len(rows) <= bins:
        return 0
    rest = np.sort(rows).cumsum()[::-1][:bins]
    return float((rest / (bins - np.arange(bins))).min())


def _cuts(places: np.ndarray, below: np.ndarray, bins: int, least: int) -> np.ndarray:
    (occupied,) = np.nonzero(np.diff(below))
    rows = np.diff(below)[occupied]
    ends = np.arange(len(rows) - 1)
    if size := _bin_size(rows, bins):
        shares = np.minimum(rows / size, 1)
        (ends,) = np.nonzero(np.diff((shares.cumsum() - shares / 2).astype(int)))
    kept, before = [], 0.0
    for end, count in zip(ends.tolist(), below[occupied[ends] + 1].tolist(), strict=True):
        if count - before >= least and below[-1] - count >= least:
            kept.append(end)
            before = count
    # A cut lies halfway across the empty stretch between two bins.
    after, start = places[occupied[kept] + 1], places[occupied[1:][kept]]
    middle = ((_numbers(after - 1) + _numbers(start)) / 2).astype(np.float32)
    return np.maximum(middle, _numbers(after))


def _numbers(places: np.ndarray) -> np.ndarray:
    sizes = np.abs(places).astype(np.uint32).view(np.float32).astype(float)
    return np.minimum(np.sign(places) * sizes, NO_LIMIT)


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Cuts of different lengths as one array."""
    cuts = np.full((len(rows), max([1, *map(len, rows)])), NO_LIMIT)
    for row, own in zip(cuts, rows, strict=True):
        row[: len(own)] = own
    return cuts
