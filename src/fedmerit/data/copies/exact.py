"""Which of a table's identical rows are copies, and which are honest repeats."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.core.randomness import mixed
from fedmerit.data.encoding import Rows, bits_of

# Columns go together, so rows repeat more often than their values' frequencies suggest.
_DEPENDENCE, _NEIGHBOURS = 30, 10
# Among many rows with hardly a repeat, all are taken as distinctive.
_MANY, _NEGLIGIBLE = 1000, 0.005
# Fewer copies than this share of a table are not worth a word.
NOTABLE_COPIES = 0.05
_FEWEST_DISTINCT, _NEARLY_ALL, _MOST_ENTRIES = 12, 0.9, 1000
_ROWS_IN_CACHE = 10_000


@dataclass(frozen=True)
class Originals:
    """The rows that count: not copies, but honest repeats, such as any table of few categories has.

    Attributes:
        places: Where they lie in the table.
        hashes: Of each one's content and of how many like it came before, so the order is immaterial.
        distinctive: Whether chance would hardly give that row twice.
        distinct: The place of one row of each content, in the order of their hashes.
        sources: For every row of the table, the place of the one that counts for it.
    """

    places: np.ndarray
    hashes: np.ndarray
    distinctive: np.ndarray
    distinct: np.ndarray
    sources: np.ndarray


def _columns(rows: Rows) -> list[np.ndarray]:
    columns = [*bits_of(rows.numbers).T, *rows.codes.T, bits_of(rows.targets)]
    return columns if rows.times is None else [*columns, bits_of(rows.times)]


def content_hashes(rows: Rows) -> np.ndarray:
    hashes = np.zeros(len(rows), np.uint64)
    for start in range(0, len(rows), _ROWS_IN_CACHE):
        part = slice(start, start + _ROWS_IN_CACHE)
        hashes[part] = reduce(mixed, _columns(rows.take(part)), hashes[part])
    return hashes


def find_originals(rows: Rows, rates_all: bool = True) -> Originals:
    """Unless it `rates_all`, the rows of a table without a repeat are all taken as distinctive."""
    hashes = content_hashes(rows)
    # A stable sort is far slower, and differs only where rows repeat.
    order = np.argsort(hashes)
    starts = np.flatnonzero(np.append(len(rows) > 0, np.diff(hashes[order]) != 0))
    order = order if len(starts) == len(rows) else np.argsort(hashes, stable=True)
    counts = np.diff(starts, append=len(rows))
    entered = -(-counts // _times_entered(counts))
    expected = np.zeros(len(counts))
    is_asked = rates_all or len(counts) < len(rows)
    if is_asked and (len(counts) < _MANY or entered.mean() > 1 + _NEGLIGIBLE):
        expected = _expected_repeats(_columns(rows.take(order[starts])), entered)
    plausible = np.floor(1 + expected + 3 * np.sqrt(expected))
    firsts = np.repeat(starts, counts)
    before = np.arange(len(rows)) - firsts
    counting = np.repeat(np.minimum(entered, plausible).astype(int), counts)
    kept, sources = before < counting, np.empty(len(rows), int)
    sources[order] = order[firsts + before % counting]
    distinctive = np.repeat(plausible == 1, counts)[kept]
    hashes = mixed(hashes[order], before)[kept]
    return Originals(order[kept], hashes, distinctive, order[starts], sources)


def _expected_repeats(columns: list[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """A generous guess at how often chance repeats each distinct row, which ignores its own count.

    It is the larger of two: from its values' frequencies, and from the rows that differ from it in
    one column only, which abound wherever honest repeats do.
    """
    size, each = len(counts), np.arange(len(columns))[:, None]
    hashes = mixed(mixed(np.zeros(1, np.uint64), each), np.array(columns, np.uint64))
    whole, independent, nearby = hashes.sum(axis=0), float(counts.sum()), np.zeros(size)
    for part in chunks(len(hashes), 64 * size):
        frequencies = (_others_with(hashes[part]) + 1 / size) / size
        independent = independent * frequencies.prod(axis=0)
        neighbours = _others_with(mixed(whole - hashes[part], each[part]))
        nearby = np.maximum(nearby, (frequencies * neighbours).max(axis=0))
    return np.maximum(_DEPENDENCE * independent, _NEIGHBOURS * nearby)


def _others_with(hashes: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return counts[which] - 1


def _times_entered(counts: np.ndarray) -> int:
    """The largest number that divides nearly every count: the whole table was entered that often."""
    if len(counts) < _FEWEST_DISTINCT or counts.max() == 1:
        return 1
    most = min(int(np.quantile(counts, 1 - _NEARLY_ALL, method="higher")), _MOST_ENTRIES)
    return next(k for k in range(most, 0, -1) if (counts % k == 0).mean() >= _NEARLY_ALL)
