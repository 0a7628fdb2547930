"""How well scores rank rows: the ROC curve, and Harrell's concordance (Harrell et al. 1982) in O(n log n).

For concordance, a pair counts if one row had the event while the other was known to be free of it:
followed longer, or censored at that very time. The first should score higher; a tie counts half.
"""

import numpy as np

from fedmerit.core.runtime import has_compiler

# The false-positive rates at which a ROC curve is read. The whole curve would list every row.
ROC_GRID = np.linspace(0, 1, 21)
_FEW_SCORES = 3


def auroc(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """The area under the ROC curve for each row of `[K, rows]` scores; a tie counts half.

    >>> auroc(np.array([[0.1, 0.4, 0.4, 0.8]]), np.array([False, False, True, True]))
    array([0.875])
    """
    ones, zeros = sides = _sides(scores, positive)
    for side in sides:
        side.sort()
    # A check asks for a few, which are not worth loading the compiler for.
    if len(scores) <= _FEW_SCORES and not (has_compiler() or np.isnan(scores).any()):
        won = _pairs_won(ones, zeros)
    else:
        from fedmerit.data.scoring import rank_loops

        won = rank_loops.pairs_won(ones, zeros)
    return won / (ones.shape[1] * zeros.shape[1])


def _pairs_won(ones: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    pairs = zip(ones, zeros, strict=True)
    return np.array([(b.searchsorted(a) + b.searchsorted(a, "right")).sum() / 2 for a, b in pairs])


def roc_curve(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """True-positive rates along `ROC_GRID`."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    hits, false_alarms = (
        np.append(0, np.bincount(ranks, rows).cumsum()) for rows in (positive, ~positive)
    )
    return np.interp(ROC_GRID * false_alarms[-1], false_alarms, hits / hits[-1])


def auroc_influences(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """DeLong et al. 1988: the share of the other class that each row ranks correctly against."""
    from fedmerit.data.scoring import rank_loops

    influences, (ones, zeros) = np.empty(scores.shape), _sides(scores, positive)
    orders, places = (ones.argsort(), zeros.argsort()), map(np.flatnonzero, (positive, ~positive))
    rank_loops.write_influences(influences, ones, zeros, *orders, *places)
    return influences


def _sides(scores: np.ndarray, positive: np.ndarray) -> list[np.ndarray]:
    return [np.ascontiguousarray(scores.compress(s, axis=1), float) for s in (positive, ~positive)]


def has_pairs(times: np.ndarray, events: np.ndarray) -> bool:
    return bool(_Pairs(times, events).later.any())


def concordance(scores: np.ndarray, times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """For each row of `[K, rows]` scores.

    >>> concordance(np.array([[3, 1, 2, 2]]), np.array([1, 2, 3, 4]), np.array([1, 1, 1, 0]) > 0)
    array([0.58333333])
    """
    pairs = _Pairs(times, events)
    return pairs.won_as_first(pairs.ranks(scores)).sum(axis=1) / pairs.later.sum()


def concordance_influences(scores: np.ndarray, times: np.ndarray, events: np.ndarray) -> np.ndarray:
    """`[K, rows]`: the derivative by each row's weight, which is the infinitesimal jackknife."""
    pairs = _Pairs(times, events)
    ranks, count = pairs.ranks(scores), pairs.later.sum()
    first = pairs.won_as_first(ranks)
    overall = first.sum(axis=1, keepdims=True) / count
    lost = _count_below(ranks[:, pairs.events], 0 * pairs.earlier, pairs.earlier, ranks)
    parts = (1 - overall) * pairs.earlier - lost
    parts[:, pairs.events] += first - overall * pairs.later
    return parts[:, np.argsort(pairs.order)] / count


class _Pairs:
    """With the rows in order of time: for each event the `later` rows, for each row the `earlier` events."""

    def __init__(self, times: np.ndarray, events: np.ndarray) -> None:
        keys = 2 * np.unique(times, return_inverse=True)[1] + ~events
        self.order = np.argsort(keys, stable=True)
        keys, self.events = keys[self.order], np.flatnonzero(events[self.order])
        self.later = len(keys) - keys.searchsorted(keys[self.events], "right")
        self.earlier = keys[self.events].searchsorted(keys)

    def ranks(self, scores: np.ndarray) -> np.ndarray:
        return np.array(
            [np.unique(row, return_inverse=True)[1] for row in np.nan_to_num(scores[:, self.order])]
        )

    def won_as_first(self, ranks: np.ndarray) -> np.ndarray:
        ends = np.full(len(self.later), len(self.order))
        return _count_below(ranks, ends - self.later, ends, ranks[:, self.events])


def _count_below(
    values: np.ndarray, starts: np.ndarray, stops: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """How many of `values[k, start:stop]` lie below each of `limits[k]`, an equal one counting half.

    From the highest bit down, the values are stably split by that bit, and each range follows those
    that still agree with its limit: a wavelet matrix, built and read in one pass.
    """
    offsets = values.shape[1] * np.arange(len(values))[:, None]
    starts, stops, values = starts + offsets, stops + offsets, values.ravel()
    below, zeros = np.zeros(limits.shape, np.intp), np.zeros(len(values) + 1, np.intp)
    for bit in reversed(range(int(max(values.max(), limits.max())).bit_length())):
        is_zero, is_above = values & 1 << bit == 0, limits & 1 << bit > 0
        np.cumsum(is_zero, out=zeros[1:])
        before, within = zeros[starts], zeros[stops]
        below += is_above * (within - before)
        starts = np.where(is_above, zeros[-1] + starts - before, before)
        stops = np.where(is_above, zeros[-1] + stops - within, within)
        values = np.concatenate([values.compress(is_zero), values.compress(~is_zero)])
    return below + (stops - starts) / 2
