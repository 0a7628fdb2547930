"""The `Tails` of a small table's columns together, since NumPy's calls cost more than their work.

The figures are those of `Tails.of` to the last bit, on which the sites' secrets depend.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fedmerit.federation.disclosure import Rule, Spread, Tails, joined

MOST_ROWS = 1_000


def tails_of_each(columns: Sequence[np.ndarray], rule: Rule) -> list[tuple[Tails, Spread]]:
    """With the moments of all the values. Each row is a person, and missing values are left out."""
    known, by_count = [own[np.isfinite(own)] for own in columns], defaultdict(list)
    for place, own in enumerate(known):
        by_count[len(own)].append(place)
    found: dict[int, tuple[Tails, Spread]] = {}
    for count, places in by_count.items():
        if count >= 3 * rule.least:
            found |= dict(zip(places, _of_lines([known[at] for at in places], rule), strict=True))
            continue
        for place in places:
            tails = Tails.of(known[place], None, rule)
            found[place] = tails, tails.within(0, np.inf)
    return [found[place] for place in range(len(columns))]


def _of_lines(lines: list[np.ndarray], rule: Rule) -> Iterator[tuple[Tails, Spread]]:
    values, least, count = np.array(lines), rule.least, len(lines[0])
    start, each = (count - least) // 2, np.arange(len(lines))[:, None]
    middles = _means(np.sort(values)[:, start : start + least])
    far = np.square(values - middles[:, None]).argpartition(-least)[:, -least:]
    is_core, whose = np.ones(values.shape, bool), np.arange(least)
    is_core[each, far] = False
    cores, ends = values[is_core].reshape(len(lines), -1), values[each, far]
    spans = zip(cores.min(axis=1).tolist(), cores.max(axis=1).tolist(), strict=True)
    parts = zip(middles.tolist(), ends, _moments(cores), _moments(ends), spans, strict=True)
    for middle, end, core, of_end, span in parts:
        yield Tails(rule, count, middle, end, whose, core, span), joined(core, of_end)


def _means(lines: np.ndarray) -> np.ndarray:
    are_equal = (lines == lines[:, :1]).all(axis=1)
    return np.where(are_equal, lines[:, 0], lines.sum(axis=1) / lines.shape[1])


def _moments(lines: np.ndarray) -> list[Spread]:
    means, count = _means(lines), lines.shape[1]
    squares = np.square(lines - means[:, None]).sum(axis=1) / count * count
    return [(count, *own) for own in zip(means.tolist(), squares.tolist(), strict=True)]
