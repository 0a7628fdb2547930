"""Finding rows that are one record entered again with small changes, from a site's own rows alone.

Close rows abound in any table. But given their inputs, two people's labels differ by chance, and a
copy's does not. So pairs are ranked by closeness, and the closest are copies if their labels differ
far less than the next ones' let one expect, and if they are more than the table's density explains.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmerit.core.special import pdtr
from fedmerit.data.copies.neighbours import Block, Metric

_FEWEST_ROWS, _FEWEST_PAIRS = 64, 12
_BLOCK, _PROBED_BLOCKS, _PROBES, _REFINEMENTS, _PASSES = 2**14, 4, 1500, 2, 4
# Thinning a table leaves a row as many chance neighbours at any closeness, but fewer copies.
_THINNING = 4
# Hundreds of copies fill a row's whole neighbourhood, and show only among a part of the table.
_PARTS, _ROWS_A_PART = (8, 64), 200
# The chance that one cut of a table without copies passes: at first, and once some have been found.
_FIRST_LEVEL, _FURTHER_LEVEL = 1e-6, 1e-3
# A label that follows from the inputs is alike in any close rows. So the noise in the next pairs' labels,
# as a share of their variance, must be this much for copies to show at all, and this much for the labels
# alone to show them.
_LEAST_NOISE, _NOISY = 0.08, 0.3
# Otherwise two shares must add up to little: how much the closest pairs' labels differ, and how many
# such pairs are left after thinning.
# The second limit is for weaker evidence.
_MOST_DOUBT, _LITTLE_DOUBT = 0.65, 0.45
# Some pairs, or nearly all, are copies where the labels differ this little.
_SOME, _NEARLY_ALL = 0.75, 0.25
# Blurred copies are counted among this many close pairs a row, at most.
_MOST_BLURRED = 5


class Finding(NamedTuple):
    """
    Attributes:
        design_effect: That of all the copies, whether or not they can be picked out.
        least, likely: The closeness from which nearly every pair is a copy, and that of the clearest.
    """

    design_effect: float = 1.0
    least: float = np.inf
    likely: float = np.inf


@dataclass(frozen=True)
class NearCopies:
    """Among distinct rows in a random order.

    Attributes:
        order: Where those rows lie in the `columns`, of which a large table uses only a part.
        labels: `[rows, K]`, with any time to the event.
        classes: If given, only rows of one class are copies of each other.
    """

    columns: list[np.ndarray]
    order: np.ndarray
    is_number: np.ndarray
    labels: np.ndarray
    classes: np.ndarray | None

    def find(self) -> tuple[np.ndarray, float]:
        """Each row's first copy, and the design effect of the copies too blurred to be picked out."""
        left = firsts = np.arange(len(self.labels))
        for turn in range(_PASSES):
            if not (
                blocks := [own for own in self._blocks(left, turn) if len(own) >= _FEWEST_ROWS]
            ):
                break
            found, metric = self._probed(blocks[:: -(-len(blocks) // _PROBED_BLOCKS)], turn > 0)
            if found.least == np.inf or turn == _PASSES - 1:
                return firsts, found.design_effect
            links = np.hstack([self._links(rows, metric, found.least) for rows in blocks])
            left = np.unique(firsts := first_linked(links, len(firsts))[firsts])
        return firsts, 1.0

    def _blocks(self, rows: np.ndarray, turn: int) -> Iterator[np.ndarray]:
        """Small enough to compare all pairs. They are cut on the columns that noise seldom changes."""
        if len(rows) <= _BLOCK:
            yield rows
            return
        samples = self._values(rows[:1000])
        distinct = np.count_nonzero(np.diff(np.sort(samples)), axis=1).clip(max=99)
        # Among columns of many values each takes its turn, so that another pass cuts elsewhere.
        for place in np.lexsort([np.roll(np.arange(len(samples)), turn), distinct]).tolist():
            middle = np.quantile(samples[place], 0.4 + 0.1 * (turn % 3), method="lower")
            for side in (np.less, np.less_equal):
                if 0.1 < side(samples[place], middle).mean() < 0.9:
                    is_low = side(self.columns[place][self.order[rows]], middle)
                    yield from self._blocks(rows[is_low], turn + 1)
                    yield from self._blocks(rows[~is_low], turn + 1)
                    return
        for half in np.array_split(rows, 2):
            yield from self._blocks(half, turn)

    def _block(self, rows: np.ndarray) -> Block:
        return Block(self._values(rows), self.is_number)

    def _values(self, rows: np.ndarray) -> list[np.ndarray]:
        places = self.order[rows]
        return [own.take(places) for own in self.columns]

    def _probed(self, places: list[np.ndarray], has_some: bool) -> tuple[Finding, Metric]:
        """Noise may have spared some numbers, or none. Once some copies are found, they show which."""
        blocks, probes = list(map(self._block, places)), _PROBES // len(places)
        residuals = [own.residuals(self.labels[at]) for own, at in zip(blocks, places, strict=True)]
        smallest = min(map(len, places))

        def nearest(metric: Metric, thinning: int = 1) -> list[tuple[np.ndarray, np.ndarray]]:
            rank, among = _rank(smallest, metric), metric._replace(part=metric.part * thinning)
            return [own.nearest(min(own.size, probes), among, rank) for own in blocks]

        def tried(metric: Metric) -> tuple[Finding, Metric, Metric]:
            near = nearest(metric)
            apart = [
                np.square(own[:, : len(others), None] - own[:, others]).mean(axis=3)
                for own, (others, _) in zip(residuals, near, strict=True)
            ]
            found = _judged(
                np.vstack([closeness for _, closeness in near]),
                np.concatenate(apart, axis=1),
                lambda: np.vstack([closeness for _, closeness in nearest(metric, _THINNING)]),
                metric._replace(ties=metric.ties & self.is_number),
                has_some,
                self.classes is None,
            )
            likely = [
                own.differences(*self._pairs(rows, *pairs, found.likely))
                for own, rows, pairs in zip(blocks, places, near, strict=True)
            ]
            return found, metric, metric.learnt(self.is_number, np.hstack(likely))

        trials = [tried(Metric.first(self.is_number, by_ties)) for by_ties in (False, True)]
        for part in (part for part in _PARTS if smallest >= part * _ROWS_A_PART and not has_some):
            if not any(found.least < np.inf for found, *_ in trials):
                trials.append(tried(trials[0][1]._replace(part=part)))
        latest = max(trials, key=lambda own: own[0].design_effect)
        for _ in range(_REFINEMENTS):
            if latest[0].likely < np.inf:
                trials.append(latest := tried(latest[2]))
        return max(trials, key=lambda own: (own[0].least < np.inf, own[0].design_effect))[:2]

    def _links(self, rows: np.ndarray, metric: Metric, least: float) -> np.ndarray:
        near = self._block(rows).nearest(len(rows), metric, _rank(len(rows), metric))
        return rows[self._pairs(rows, *near, least)]

    def _pairs(
        self, rows: np.ndarray, others: np.ndarray, closeness: np.ndarray, least: float
    ) -> np.ndarray:
        """`[2, pairs]`, as places among the `rows`."""
        ends = np.array([np.nonzero(closeness >= least)[0], others[closeness >= least]])
        return ends if self.classes is None else ends[:, np.equal(*self.classes[rows[ends]])]


def _rank(rows: int, metric: Metric) -> int:
    """How many neighbours of a row are looked at."""
    return max(1, min(96, rows // (2 * _THINNING * metric.part)))


def first_linked(links: np.ndarray, count: int) -> np.ndarray:
    """For each of so many things, the first to which a chain of `[2, links]` leads.

    >>> first_linked(np.array([[3, 1], [2, 3]]), 5).tolist()
    [0, 1, 1, 1, 4]
    """
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    graph = sparse.coo_array((np.ones(links.shape[1]), links), (count, count))
    _, starts, which = np.unique(connected_components(graph, False)[1], True, True)
    return starts[which]


def _judged(
    closeness: np.ndarray,
    both: np.ndarray,
    thinned: Callable[[], np.ndarray],
    metric: Metric,
    has_some: bool,
    is_number: bool,
) -> Finding:
    """Arrays are `[probes, rank]`. The mean squared difference of a pair's labels lies in `both`: as they
    are, and as an additive model leaves them.
    """
    apart, (probes, rank) = both[1], closeness.shape
    middle, far = slice(rank // 8, rank // 2), slice(rank // 2, None)
    usual, spread = apart[:, far].mean(axis=1), apart[:, far].var(axis=1)
    if usual.sum() < 1e-6:
        return Finding()
    # What the additive model missed makes close rows alike too, about in proportion to closeness.
    start, span = closeness[:, far].mean(), closeness[:, middle].mean() - closeness[:, far].mean()
    slope = max(0, 1 - apart[:, middle].mean() / usual.mean()) / max(span, 1e-9)
    order = np.argsort(-closeness, axis=None, stable=True)
    ranked, rows = closeness.ravel()[order], order // rank
    seen, base = apart.ravel()[order].cumsum(), usual[rows].cumsum()
    line = (usual[rows] * (1 - slope * (ranked - start)).clip(0, 1)).cumsum()
    cuts = np.geomspace(_FEWEST_PAIRS, len(order) / 3, 50).astype(int) - 1

    def share_from(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return (seen[last] - seen[first]) / (base[last] - base[first]).clip(1e-9)

    def reaching(own: np.ndarray) -> np.ndarray:
        return np.sort(-own, axis=None).searchsorted(-ranked[cuts], "right")

    following, sizes = share_from(cuts, 3 * cuts).clip(0, 1), base[cuts].clip(1e-9)
    expected = np.maximum(line[cuts], following * sizes).clip(1e-9)
    # Pairs that share a row are not independent.
    sharing = 1 + (cuts + 1) / reaching(closeness[:, 0])
    units = (sharing * spread[rows].cumsum()[cuts] / sizes).clip(1e-9)
    chances, differing = pdtr(seen[cuts] / units, expected / units), seen[cuts] / expected
    if not (is_clear := chances < (_FURTHER_LEVEL if has_some else _FIRST_LEVEL)).any():
        return Finding()
    noises = both.reshape(2, -1)[:, order].cumsum(axis=1)
    noise = ((noises[:, 3 * cuts] - noises[:, cuts]) / (4 * cuts)).min(axis=0)
    is_shown = is_clear & (differing < _SOME)
    # A label may follow from one number alone, so equal numbers are no evidence by themselves.
    by_ties, is_noisy = metric.ties.any(), noise >= _NOISY
    if not (has_some or (not by_ties and (is_shown & is_noisy & (differing < noise + 0.2)).any())):
        are_equal = is_number & ((both[0].ravel()[order] > 0).cumsum()[cuts] < 0.05 * cuts)
        most = np.where(noise >= _LEAST_NOISE, _MOST_DOUBT, _LITTLE_DOUBT * are_equal)
        most = _LITTLE_DOUBT * is_noisy if by_ties else most
        left = reaching(thinned()) + 1 if is_shown.any() else np.inf
        if not (differing + (left + np.sqrt(left)) / reaching(ranked) < most)[is_shown].any():
            return Finding()
    is_pure = is_clear & (share_from(3 * cuts // 4, cuts) < _NEARLY_ALL * following)
    least = float(ranked[cuts][is_pure].min()) if is_pure.any() else np.inf
    likely = min(least, ranked[cuts][is_clear][chances[is_clear].argmin()])
    # Each pair counts by the share of copies among pairs about as close, up to the last clear cut.
    last = np.flatnonzero(is_clear)[-1]
    ends = cuts[: last + 1][
        (cuts[: last + 1] < _MOST_BLURRED * probes) | (np.arange(last + 1) == 0)
    ]
    shares = 1 - np.diff(seen[ends], prepend=0) / np.diff(expected[: len(ends)], prepend=0).clip(
        1e-9
    )
    shares = np.repeat(shares.clip(-0.25, 1), np.diff(ends, prepend=-1))
    copies = metric.part * np.bincount(rows[: len(shares)], shares, probes).clip(0)
    return Finding(float(1 / np.mean(1 / (1 + copies))), least, likely)
