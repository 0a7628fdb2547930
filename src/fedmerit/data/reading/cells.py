"""A column's distinct cells, and tests on them that are quick for a few cells as well as for many."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

# Up to so many cells, Python is done before Polars has planned its query.
FEW_CELLS = 300
_SAMPLE, _ALWAYS_SORTED = 4_000, 20_000
_FIRST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)


class Distinct(NamedTuple):
    """Each row's place among the `cells`, and how many rows have each.

    They are sorted, unless there are many and they hardly repeat.
    """

    codes: np.ndarray
    cells: pl.Series
    counts: np.ndarray


def distinct_cells(column: pl.Series) -> Distinct:
    if len(column) <= FEW_CELLS:
        texts = column.to_list()
        places = {text: place for place, text in enumerate(sorted(set(texts)))}
        codes = np.array([places[text] for text in texts], np.int32)
        cells = pl.Series(column.name, list(places), pl.String)
    elif len(column) > _SAMPLE and column[:_SAMPLE].n_unique() > 0.95 * _SAMPLE:
        # A dictionary of so many costs several times as much as sorting.
        codes = column.rank("dense").to_numpy().astype(np.int32) - 1
        rows = np.empty(codes.max() + 1, int)
        rows[codes] = np.arange(len(codes))
        cells = column.gather(rows)
    else:
        cells = column.unique().sort()
        codes = column.cast(pl.Enum(cells)).to_physical().to_numpy().astype(np.int32)
    return Distinct(codes, cells, np.bincount(codes, minlength=len(cells)))


def distinct_among(places: np.ndarray, texts: pl.Series) -> Distinct:
    """For a column that is given as `places` among different `texts`."""
    places = places.astype(np.intp)
    used = np.flatnonzero(counts := np.bincount(places, minlength=len(texts)))
    if len(used) <= max(_ALWAYS_SORTED, 0.8 * len(places)):
        used = used[_order(texts.gather(used))]
    codes: np.ndarray = np.zeros(len(texts), np.int16 if len(texts) < 2**15 else np.int32)
    codes[used] = np.arange(len(used))
    return Distinct(codes.take(places), texts.gather(used), counts[used])


def _order(texts: pl.Series) -> np.ndarray:
    """Their first eight bytes, as one number, usually settle it in a quarter of the time."""
    if len(texts) > FEW_CELLS:
        joined = (texts.str.join("\r")[0] + "\r" + "\0" * 8).encode()
        ends = np.flatnonzero(np.frombuffer(joined, np.uint8) == ord("\r"))
        starts = np.append(0, ends[:-1] + 1)
        words: np.ndarray = np.ndarray(len(joined) - 7, ">u8", joined, strides=(1,))
        heads = words[starts] & _FIRST_BYTES[np.minimum(ends - starts, 8)]
        if np.diff(heads[order := heads.argsort()]).all() and len(ends) == len(texts):
            return order
    return texts.arg_sort().to_numpy()


def matches(cells: pl.Series, pattern: str) -> np.ndarray:
    r"""The pattern must mean the same to Python and to Polars. A `$` may only end it.

    >>> matches(pl.Series(["1", "1\n", "a"]), r"^\d$").tolist()
    [True, False, False]
    """
    if len(cells) > FEW_CELLS:
        return cells.str.contains(pattern).to_numpy()
    search = re.compile(pattern[:-1] + r"\Z" if pattern.endswith("$") else pattern).search
    return np.array([search(cell) is not None for cell in cells.to_list()], bool)


def among(cells: pl.Series, texts: Collection[str]) -> np.ndarray:
    if not texts:
        return np.zeros(len(cells), bool)
    if len(cells) > FEW_CELLS:
        return cells.is_in(sorted(texts)).to_numpy()
    return np.array([cell in texts for cell in cells.to_list()], bool)


def only(cells: pl.Series, chosen: np.ndarray) -> pl.Series:
    if chosen.all() or not chosen.any():
        return cells if chosen.any() else cells.clear()
    return cells.filter(chosen)
