"""The statistics that boosted trees are grown from."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from fedmerit.holdings import binned_rows
from fedmerit.holdings.site_data import SiteData
from fedmerit.protocol import Sums
from fedmerit.protocol.trees import (
    FITTED_ROWS,
    HEAD,
    HISTOGRAM,
    SQUARED_GRADIENTS,
    STOPPING_LOSS,
    STOPPING_ROWS,
    InnerSplit,
    Level,
)
from fedmerit.queries.base import Statistic, registered

# Gradients and people's weights are multiples of 2**-20.
_BITS = 20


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
        if self.cuts.shape != self.shape:
            raise site.learner.mismatch()
        return binned_rows.counts_below(self.split, self.first, self.cuts, site.learner)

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
        return binned_rows.histograms(self, site.learner)

    def compute(self, site: SiteData) -> Sums:
        found = super().compute(site).sums
        sums, tallies = found[: self.shape[0]], found[self.shape[0] :]
        return (
            Sums(sums=sums) if site.learner.guard.is_off else _Tallied(sums=sums, tallies=tallies)
        )

    def suppress(self, reply: Sums, site: SiteData) -> Sums:
        if not isinstance(reply, _Tallied):
            return reply
        # Imported on use, since most of a site's processes never need the compiler.
        from fedmerit.disclosure.histogram_loops import protect

        learner, (head, cells) = site.learner, self._parts(reply.sums)
        head[head[:, STOPPING_ROWS] < site.rule.least, STOPPING_ROWS : STOPPING_LOSS + 1] = 0
        head[head[:, FITTED_ROWS] < site.rule.least, SQUARED_GRADIENTS] = 0
        if len(self.wanted):
            protect(
                cells.reshape(len(self.wanted), -1, 3),
                reply.tallies.reshape(-1, 3),
                binned_rows.bins_of(self.split, learner).starts,
                len(learner.schema.numbers),
                bool(learner.schema.target.classes),
                float(site.rule.least),
                np.frombuffer(learner.secret, np.uint64)[0],
            )
        return Sums(sums=reply.sums)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return self._parts(reply.sums)[1][2::3].copy()

    def is_plausible(self, sums: np.ndarray) -> bool:
        negative = sums < 0
        negative[HEAD * len(self.models) :: 3] = False  # Only a gradient can be.
        return not negative.any()

    def is_brief(self, site: SiteData) -> bool:
        return site.prepared is not None and binned_rows.is_brief(self, site.prepared)

    def _parts(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = HEAD * len(self.models)
        return sums[:size].reshape(-1, HEAD), sums[size:]
