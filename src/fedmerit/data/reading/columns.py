"""A column that has been read: its distinct cells, and what each of them means."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.data.harmonising import (
    category_key,
    code_key,
    loose_places,
)
from fedmerit.data.reading.declared import NOTHING, Declared

MANY_CELLS = 1000
_BY_CELL = "missing", "missing_word", "blank", "numbers", "days"
# Codes are categories. In a clash, a few cells differ only by leading zeros. The last is a suspicion.
Coding = Literal["codes", "clash", "suspected"] | None


@dataclass(frozen=True)
class Doubt:
    """Why one distinct cell has no single reading. It matters only if its column is used."""

    cell: int
    problem: str


@dataclass(frozen=True)
class Column:
    """A column as its distinct cells. `codes` has an entry a row; the rest, one a distinct cell.

    Attributes:
        missing: The cell has no value however the column is read.
        missing_word: The cell is a word such as "None" that the same file writes among numbers.
        blank: The cell has no value if the column is read as numbers or dates.
        numbers: Its value as a number, with yes and no as 1 and 0; NaN if it is none.
        days: Its value as a date, in days since 1970; NaN if it is none.
        damaged: The distinct cells with a NUL inside.
        matched: The texts of `--missing` that some cell has.
    """

    name: str
    codes: np.ndarray
    cells: pl.Series
    missing: np.ndarray
    missing_word: np.ndarray
    blank: np.ndarray
    numbers: np.ndarray
    days: np.ndarray
    unit: str = ""
    number_doubt: Doubt | None = None
    date_doubt: Doubt | None = None
    damaged: tuple[int, ...] = ()
    coding: Coding = None
    may_be_ticks: bool = False
    declared: Declared = NOTHING
    matched: frozenset[str] = frozenset()

    @cached_property
    def keys(self) -> list[str]:
        key = code_key if self.coding in ("codes", "clash") else category_key
        return list(map(key, self.cells.to_list()))

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.missing))

    def rows_with(self, cells: np.ndarray) -> np.ndarray:
        """A mask of the distinct cells as one of the rows."""
        return cells.take(self.codes) if cells.any() else np.zeros(len(self.codes), bool)

    @cached_property
    def is_regular(self) -> bool:
        """Whether each cell is blank or a number of a usable size, and nothing is in doubt."""
        if self.number_doubt or self.damaged or self.declared.problem or self.declared.codes:
            return False
        is_usable = np.abs(self.numbers) <= limits.MAGNITUDE
        return bool(is_usable.all() or (is_usable | (self.blank & np.isnan(self.numbers))).all())

    @property
    def is_numeric(self) -> bool:
        readable = np.isfinite(self.numbers)
        return bool(readable.any() and (readable | self.blank).all())

    @property
    def stored_numbers(self) -> np.ndarray:
        """As `numbers`, with the code behind each value label."""
        if not self.declared.codes:
            return self.numbers
        codes = self.cells.replace_strict(self.declared.codes, default=None, return_dtype=pl.String)
        unread = np.isnan(self.numbers) & ~self.blank
        return np.where(unread, codes.cast(pl.Float64, strict=False).to_numpy(), self.numbers)

    def take(self, rows: np.ndarray | slice) -> "Column":
        if isinstance(rows, slice) and rows == slice(None):
            return self
        codes = self.codes[rows]
        if self._keeps_cells(len(codes)):
            return replace(self, codes=codes)
        used, codes = np.unique(codes, return_inverse=True)
        arrays = {name: getattr(self, name)[used] for name in _BY_CELL}
        return replace(self, codes=codes, cells=self.cells.gather(used), **arrays)

    def split(self, rows: np.ndarray, sizes: np.ndarray) -> list["Column"]:
        """As `take` of each run of the `rows`, which have these `sizes`."""
        codes, count, found = self.codes[rows], len(self.cells), []
        keeps = [self._keeps_cells(size) for size in sizes.tolist()]
        pruned = np.repeat(np.logical_not(keeps), sizes)
        runs = np.repeat(np.arange(len(sizes)), sizes)[pruned]
        used, places = np.unique(runs * count + codes[pruned], return_inverse=True)
        firsts = used.searchsorted(np.arange(len(sizes) + 1) * count)
        codes[pruned] = places - firsts[runs]
        cells, shared = (
            self.cells.gather(used % count),
            {f.name: getattr(self, f.name) for f in fields(self)},
        )
        arrays = {name: shared[name][used % count] for name in _BY_CELL}
        bounds = zip(
            pairwise([0, *sizes.cumsum().tolist()]), pairwise(firsts.tolist()), strict=True
        )
        for (run, (first, last)), keeps_cells in zip(bounds, keeps, strict=True):
            own: dict[str, Any] = {"codes": codes[slice(*run)]}
            if not keeps_cells:
                own |= {name: array[first:last] for name, array in arrays.items()}
                own["cells"] = cells.slice(first, last - first)
            found.append(Column(**shared | own))
        return found

    def _keeps_cells(self, rows: int) -> bool:
        """Otherwise each of many small sites would work through the cells of all."""
        names_cells = self.number_doubt or self.date_doubt or self.damaged
        return bool(names_cells) or len(self.missing) < max(MANY_CELLS, 4 * rows)

    def places_among(self, known: Sequence[str]) -> np.ndarray:
        """Each distinct cell's place among these keys, or -1. A code is first looked up as written."""
        exact = {key: place for place, key in enumerate(known)}
        if all(key == category_key(key) for key in known if key[:1].isdigit()):
            keys = self.keys if self.coding is None else map(category_key, self.cells)
            return np.array([exact.get(key, -1) for key in keys], int)
        loose = loose_places(known)
        places = [exact.get(code_key(c), loose.get(category_key(c), -1)) for c in self.cells]
        return np.array(places, int)


def distinct_values(values: np.ndarray) -> np.ndarray:
    """As `np.unique` without NaN, and quicker on few values."""
    values = np.sort(values)
    is_new = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_new[1:])
    return values[is_new]
