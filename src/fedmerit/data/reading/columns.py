"""Interpreting a table's columns, with the whole file as evidence for its conventions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import TypeVar

import numpy as np
import polars as pl

from fedmerit.core.errors import listed
from fedmerit.core.runtime import available_cores
from fedmerit.data.codes import Coding, code_key, coding_of
from fedmerit.data.reading.values import (
    Dates,
    Evidence,
    Numbers,
    missing_codes,
    read_dates,
    read_numbers,
)
from fedmerit.data.settings import DateOrder, Decimal, Dialect
from fedmerit.data.spelling import FLAGS, MAYBE_MISSING, MISSING, category_key, loose_places, tidy

Convention = TypeVar("Convention")
_MANY_CELLS = 1000
_DAMAGED = "\N{SYMBOL FOR NULL}"


@dataclass(frozen=True)
class Doubt:
    """Why one distinct cell has no single reading. It matters only if its column is used."""

    cell: int
    problem: str


@dataclass(frozen=True)
class Column:
    """A column as its distinct cells. `codes` has an entry a row; the rest, one a distinct cell.

    Attributes:
        missing: The cell is a gap however the column is read.
        missing_word: The cell is a word such as "None" that the same file writes among numbers.
        blank: The cell is a gap if the column is read as numbers or dates.
        numbers: Its value as a number, with yes and no as 1 and 0; NaN if it is none.
        days: Its value as a date, in days since 1970; NaN if it is none.
        damaged: The distinct cells with a NUL inside.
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

    @cached_property
    def keys(self) -> list[str]:
        return list(
            map(code_key if self.coding in ("codes", "clash") else category_key, self.cells)
        )

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.cells))

    def rows_with(self, cells: np.ndarray) -> np.ndarray:
        """A mask of the distinct cells as one of the rows."""
        return cells.take(self.codes) if cells.any() else np.zeros(len(self.codes), bool)

    def take(self, rows: np.ndarray | slice) -> "Column":
        codes = self.codes[rows]
        if (
            len(self.cells) < max(_MANY_CELLS, 4 * len(codes))
            or self.number_doubt
            or self.date_doubt
            or self.damaged
        ):
            return replace(self, codes=codes)
        # Each of many small sites would otherwise work through the cells of all.
        used, codes = np.unique(codes, return_inverse=True)
        arrays = {
            n: getattr(self, n)[used]
            for n in ("missing", "missing_word", "blank", "numbers", "days")
        }
        return replace(self, codes=codes, cells=self.cells.gather(used), **arrays)


@dataclass(frozen=True)
class _Candidates:
    codes: np.ndarray
    counts: np.ndarray
    cells: pl.Series
    lower: pl.Series
    missing: np.ndarray
    blank: np.ndarray
    numbers: Numbers
    dates: Dates

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.lower, self.numbers, self.counts * ~self.blank)

    @property
    def is_numeric(self) -> bool:
        readable = np.isfinite(self.numbers.point) | np.isfinite(self.numbers.comma)
        return bool(readable.any() and (readable | self.blank).all())


def interpret(
    cells: pl.DataFrame,
    names: Sequence[str],
    typed: frozenset[int],
    dialect: Dialect,
    point_is_usual: bool,
) -> tuple[list[Column], dict[str, str], tuple[str, ...]]:
    """Every column interpreted, the conventions that the file was found to follow, and doubts."""
    with ThreadPoolExecutor(available_cores() if cells.height > _MANY_CELLS else 1) as threads:
        found = list(threads.map(partial(_candidates, dialect=dialect), cells, names))
    usual: Decimal = "point" if point_is_usual else "comma"
    written = (own for index, own in enumerate(found) if own.is_numeric and index not in typed)
    decimal = dialect.decimal or _unanimous(own.evidence.for_the_file(usual) for own in written)
    order = dialect.dates or _unanimous(column.dates.evident for column in found)
    missing_words, columns, doubts = _words_for_missing(found), [], []
    for index, (name, column) in enumerate(zip(names, found, strict=True)):
        mark = "point" if index in typed else column.evidence.for_itself(decimal) or dialect.decimal
        is_open = mark is None and column.numbers.evident is None
        if is_open and (decimal == "comma" or not _may_group_thousands(column)):
            mark = decimal
        numbers, number_doubt = _settle_numbers(
            column, mark, point_is_usual and dialect.point_is_usual
        )
        days, date_doubt = _settle_dates(column.dates, column.dates.evident or order)
        stated = stated_missing(name, dialect)
        coded = np.isin(numbers, missing_codes(stated)) | np.isin(days, _gap_days(stated, order))
        numbers, days = (
            np.where(column.blank | coded, np.nan, values) for values in (numbers, days)
        )
        missing_word = column.lower.is_in(missing_words).to_numpy() & column.blank & ~column.missing
        if missing_word.any() and np.isnan(numbers).all() and np.isnan(days).all():
            doubts.append(name)
        columns.append(
            Column(
                name=name,
                codes=column.codes,
                cells=column.cells,
                missing=column.missing | coded,
                missing_word=missing_word,
                blank=column.blank | coded,
                numbers=numbers,
                days=days,
                unit=column.numbers.unit,
                number_doubt=number_doubt,
                date_doubt=date_doubt,
                damaged=tuple(column.cells.str.contains(_DAMAGED, literal=True).arg_true()),
                coding=coding_of(name, column.lower, column.counts * ~column.blank),
                may_be_ticks=decimal != "comma" and column.evidence.are_ticks,
            )
        )
    conventions = {"decimal mark": decimal, "dates": order}
    doubt = (
        f"It writes a missing number as {listed(missing_words)}, so that means missing in {listed(doubts)} "
        "too. If it is a category there, give --not-missing COLUMN=TEXT."
    )
    return columns, {name: v for name, v in conventions.items() if v}, (doubt,) * bool(doubts)


def _words_for_missing(columns: Sequence[_Candidates]) -> list[str]:
    """Such as None, in a file that has no other way to write one. A cell or two show nothing."""
    counts: Counter[str] = Counter()
    for column in (column for column in columns if column.is_numeric):
        for cell in np.flatnonzero(column.blank).tolist():
            counts["" if column.missing[cell] else column.lower[cell]] += column.counts[cell]
    return [] if "" in counts else sorted(word for word, count in counts.items() if count >= 3)


def places_among(column: Column, known: Sequence[str]) -> np.ndarray:
    """Each distinct cell's place among these keys, or -1. A code is first looked up as it is written."""
    exact = {key: place for place, key in enumerate(known)}
    if all(key == category_key(key) for key in known if key[:1].isdigit()):
        keys = column.keys if column.coding is None else map(category_key, column.cells)
        return np.array([exact.get(key, -1) for key in keys], int)
    loose = loose_places(known)
    return np.array(
        [exact.get(code_key(c), loose.get(category_key(c), -1)) for c in column.cells], int
    )


def stated_missing(name: str, dialect: Dialect) -> frozenset[str]:
    return frozenset(tidy(word).lower() for word in dialect.of_column("missing", name))


def real_values(name: str, dialect: Dialect) -> frozenset[str]:
    return frozenset(tidy(word).lower() for word in dialect.of_column("not_missing", name)) - {""}


def century_of(name: str, dialect: Dialect) -> int | None:
    years = [int(year) for year in dialect.of_column("century", name) if year.isdecimal()]
    return years[-1] if years else None


@lru_cache(maxsize=64)
def _gap_days(words: frozenset[str], order: DateOrder | None) -> np.ndarray:
    """A placeholder date is a gap however a file writes it."""
    return read_dates(pl.Series(sorted(words), dtype=pl.String)).read_as(order or "day-first")


def distinct_cells(column: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Each row's place among the distinct cells, and those cells, tidied."""
    distinct = column.unique().sort()
    codes = column.cast(pl.Enum(distinct)).to_physical().to_numpy().astype(np.int32)
    untidy = distinct.str.contains(r"[^!-~ ]|  |^ | $").arg_true()
    # NULs around a cell are padding. One inside it would join two values into a third.
    tidied = [tidy(distinct[i].strip("\0 ").replace("\0", _DAMAGED)) for i in untidy]
    return codes, distinct.scatter(untidy, tidied) if tidied else distinct


def _candidates(column: pl.Series, name: str, dialect: Dialect) -> _Candidates:
    (codes, cells), real = distinct_cells(column), real_values(name, dialect)
    lower = cells.str.to_lowercase()
    missing = lower.is_in(sorted((MISSING | stated_missing(name, dialect)) - real)).to_numpy()
    blank = missing | lower.is_in(sorted(MAYBE_MISSING - real)).to_numpy()
    return _Candidates(
        codes,
        np.bincount(codes, minlength=len(cells)),
        cells,
        lower,
        missing,
        blank,
        read_numbers(lower.clone().scatter(np.flatnonzero(blank), "")),
        read_dates(lower, century_of(name, dialect)),
    )


def _unanimous(evidence: Iterable[Convention | None]) -> Convention | None:
    seen = {convention for convention in evidence if convention is not None}
    return seen.pop() if len(seen) == 1 else None


def _may_group_thousands(column: _Candidates) -> bool:
    """Whether cells such as 950 stand beside 1.234, which as decimals would be an odd mix."""
    cells = column.lower.filter(~column.blank)
    return bool(
        cells.str.contains(r"^-?[1-9]\d\d$").any()
        and cells.str.contains(r"\.\d{3}$").any()
        and column.numbers.evident is None
    )


def _are_flags(words: pl.Series) -> bool:
    if not words.is_in(list(FLAGS)).all():
        return False
    # F beside N, or T beside Y, are codes for different things.
    return not ({"f", "n"} <= set(words) or {"t", "y"} <= set(words))


def _settle_numbers(
    column: _Candidates, decimal: Decimal | None, point_is_usual: bool
) -> tuple[np.ndarray, Doubt | None]:
    words = column.lower.str.strip_suffix(".")
    if _are_flags(words.filter(~column.blank)):
        flags = words.replace_strict(FLAGS, default=None, return_dtype=pl.String)
        return flags.cast(pl.Float64).to_numpy(), None
    doubtful = column.numbers.two_faced & ~column.blank
    if decimal is None and column.numbers.evident:
        problem = (
            "has another decimal mark than the cells around it seem to. Correct it; or, if their mark "
            "separates thousands, give --decimal (SITE=comma for one site)."
        )
        numbers = np.fmin(column.numbers.point, column.numbers.comma)
        return numbers, Doubt(int(np.argmax(column.evidence.telling)), problem)
    if point_is_usual and not _may_group_thousands(column):
        doubtful &= column.lower.str.contains(",", literal=True).to_numpy()
    if decimal is None and doubtful.any():
        problem = (
            "is ambiguous: its mark may separate decimals or thousands. "
            "Give --decimal point or --decimal comma (SITE=comma for one site)."
        )
        return column.numbers.point, Doubt(int(np.argmax(doubtful)), problem)
    return column.numbers.read_as(decimal or "point"), None


def _settle_dates(dates: Dates, order: DateOrder | None) -> tuple[np.ndarray, Doubt | None]:
    days = dates.read_as(order or "day-first")
    if dates.short_years.any():
        problem = (
            "has an ambiguous two-digit year. Give the first of its hundred years, such as --century "
            "1900 or --century COLUMN=1930; or export four-digit years."
        )
        return days, Doubt(int(np.argmax(dates.short_years)), problem)
    if order is None and dates.two_faced.any():
        problem = (
            "is ambiguous: the day or the month may come first. "
            "Give --dates day-first or --dates month-first (SITE=day-first for one site)."
        )
        return days, Doubt(int(np.argmax(dates.two_faced)), problem)
    return days, None
