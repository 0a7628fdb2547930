"""Interpreting a table's columns, with the whole file as evidence for its conventions."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import listed
from fedmerit.core.runtime import available_cores
from fedmerit.data.harmonising import (
    name_key,
    name_words,
    tidy,
)
from fedmerit.data.reading.cells import among, matches, only
from fedmerit.data.reading.columns import MANY_CELLS, Coding, Column, Doubt
from fedmerit.data.reading.declared import NOTHING
from fedmerit.data.reading.layout import Grid
from fedmerit.data.reading.values import (
    PLAIN_NUMBER,
    Convention,
    Readings,
    missing_codes,
    read_dates,
    read_each_number,
    read_numbers,
    read_plain_numbers,
)
from fedmerit.data.settings import DateOrder, Decimal, Dialect
from fedmerit.data.words import CODES, FLAGS, MAYBE_MISSING, MISSING, QUANTITIES

_DAMAGED = "\N{SYMBOL FOR NULL}"
_DIGITS, _LETTERED = r"^[0-9]+(\.[0-9]+)?$", r"^[a-z]{1,2}[0-9]+(\.[0-9]+)?[a-z]?$"


class Candidates:
    """A column's distinct cells under every convention. `rows` counts those that hold each as a value."""

    def __init__(self, grid: Grid, place: int, dialect: Dialect) -> None:
        (self.codes, written, self.counts), name = grid.distinct(place), grid.names[place]
        self.name, self.declared = name, grid.declared.get(place, NOTHING)
        self.stated = {
            own: self.declared.spelt(own).lower() for own in stated_missing(name, dialect)
        }
        # Most cells of most files are plain numbers, which need none of the tests on the others.
        self.others = ~matches(written, PLAIN_NUMBER)
        self._written, (self.cells, self.damaged) = written, _tidied(written, self.others)
        self._lower_others = only(self.cells, self.others)
        if len(self._lower_others):
            self._lower_others = self._lower_others.str.to_lowercase()
        real = {tidy(word).lower() for word in dialect.of_column("not_missing", name)} - {""}
        self.missing = self.are_words(MISSING - real)
        if self.stated:
            self.missing |= among(self.lower, {*self.stated.values()} - real)
        self.blank = self.missing | self.are_words(MAYBE_MISSING - real)
        self.rows = self.counts * ~self.blank
        self.is_plain = not (self.others & ~self.blank).any()
        self.numbers, self.unit = self._numbers(dialect.by_cell)
        years = [int(year) for year in dialect.of_column("century", name) if year.isdecimal()]
        self.dates, self.short_years = read_dates(
            self._lower_others, years[-1] if years else None, self.others
        )

    @cached_property
    def lower(self) -> pl.Series:
        return self._lower_others if self.others.all() else self.cells.str.to_lowercase()

    def _numbers(self, each_alone: bool) -> tuple[Readings[Decimal], str]:
        if self.is_plain:
            return read_plain_numbers(self.cells, ~self.blank), ""
        values = self.lower
        if self.blank.any():
            values = values.clone().scatter(np.flatnonzero(self.blank), "")
        return (read_each_number(values)[0], "") if each_alone else read_numbers(values)

    def are_words(self, words: Collection[str]) -> np.ndarray:
        """Which cells are among these words, of which none is a number."""
        found = self.others.copy()
        found[self.others] = among(self._lower_others, words)
        return found

    @cached_property
    def is_numeric(self) -> bool:
        readable = np.isfinite(self.numbers.either)
        return bool(readable.any() and (readable | self.blank).all())

    @property
    def may_be_codes(self) -> bool:
        return not self.is_plain or _names_codes(self.name)

    @property
    def flags(self) -> np.ndarray:
        """Yes and no as 1 and 0, and NaN for any other cell."""
        words = self.lower.str.strip_suffix(".")
        flags = words.replace_strict(FLAGS, default=None, return_dtype=pl.String)
        return flags.cast(pl.Float64).to_numpy()

    @cached_property
    def telling(self) -> np.ndarray:
        """Cells such as 2,5, which only one decimal mark reads."""
        return (np.isnan(self.numbers["point"]) != np.isnan(self.numbers["comma"])) & ~self.blank

    @cached_property
    def are_ticks(self) -> bool:
        """Whether every comma could part the boxes that someone ticked, as in 1,3 and 2,5."""
        if self.numbers.evident != "comma":
            return False
        lists = self.lower.filter(~self.blank)
        if not lists.str.contains(r"^[1-9][0-9]?(,[1-9][0-9]?)?$").all():
            return False
        pairs = [list(map(int, cell.split(","))) for cell in lists if "," in cell]
        return len(pairs) > 1 and all(first < second for first, second in pairs)

    def mark_for_the_file(self, usual: Decimal) -> Decimal | None:
        """The decimal mark for which this column speaks to the others."""
        mark = self.numbers.evident
        is_broad = 2 * self.rows[self.telling].sum() >= self.rows.sum()
        is_expected = mark == usual and (mark == "point" or self.telling.sum() >= 3)
        return mark if (is_broad or is_expected) and not self.are_ticks else None

    def own_mark(self, elsewhere: Decimal | None) -> Decimal | None:
        """None if its few telling cells would give the others another size, or go against the file."""
        mark, open_ = self.numbers.evident, self.numbers.two_faced
        telling, undecided = self.rows[self.telling].sum(), self.rows[open_].sum()
        if mark is None or telling > undecided:
            return mark
        if 4 * telling < undecided and elsewhere not in (None, mark):
            return None
        own, other = self.numbers[mark], self.numbers["comma" if mark == "point" else "point"]
        size, if_so, if_not = map(_size, (own[self.telling], own[open_], other[open_]))
        return mark if abs(if_so - size) <= abs(if_not - size) else None

    def settled_numbers(
        self, mark: Decimal | None, elsewhere: Decimal | None, point_is_usual: bool
    ) -> tuple[np.ndarray, Doubt | None]:
        """By the `mark` if there is one, and else by what its cells and the rest of the file allow."""
        cells = self.cells if self.is_plain else self.lower
        if _are_flags(cells[int(cell)].removesuffix(".") for cell in np.flatnonzero(~self.blank)):
            return self.flags, None
        if mark or np.array_equal(self.numbers["point"], self.numbers["comma"], equal_nan=True):
            return self.numbers[mark or "point"], None
        if self.numbers.evident:
            problem = (
                "has another decimal mark than the cells around it seem to. Correct it; or, if their "
                "mark separates thousands, set the site's --decimal."
            )
            return np.fmin(*self.numbers.values()), self._doubt(self.telling, problem)
        # As decimals, cells such as 1.234 would be an odd mix with 950.
        values = only(cells, ~self.blank)
        may_group = all(matches(values, own).any() for own in (r"^-?[1-9]\d\d$", r"\.\d{3}$"))
        if elsewhere == "comma" or (elsewhere and not may_group):
            return self.numbers[elsewhere], None
        doubtful = self.numbers.two_faced
        if point_is_usual and not may_group:
            doubtful &= matches(self.lower, ",")
        problem = (
            "is ambiguous: its mark may separate decimals or thousands. "
            "Set --decimal to point or comma, for all sites or this one (SITE=comma)."
        )
        return self.numbers["point"], self._doubt(doubtful, problem)

    @property
    def dash_doubt(self) -> Doubt | None:
        """An accounting format without a currency writes (63.12), and a bare dash for zero."""
        if not (self.blank & ~self.missing).any():
            return None
        dashes = self.are_words({"-", "\u2013", "nil"}) & self.blank & ~self.missing
        if not (dashes.any() and matches(self.lower, r"^\(.*\d\)$").any()):
            return None
        dash = self.cells[self._least(dashes)]
        problem = (
            f"may be an accountant's zero, or a missing value. Give --recode COLUMN:{dash}=0, or --missing "
            f"COLUMN={dash}."
        )
        return None if (self.numbers.either == 0).any() else self._doubt(dashes, problem)

    def settled_dates(self, elsewhere: DateOrder | None) -> tuple[np.ndarray, Doubt | None]:
        order = self.dates.evident or elsewhere
        short = self._doubt(
            self.short_years,
            "has an ambiguous two-digit year. Give the first of its hundred years, such as --century "
            "1900 or --century COLUMN=1930; or export four-digit years.",
        )
        unordered = self._doubt(
            self.dates.two_faced & (order is None),
            "is ambiguous: the day or the month may come first. "
            "Set --dates to day-first or month-first, for all sites or this one (SITE=day-first).",
        )
        return self.dates[order or "day-first"], short or unordered

    def _doubt(self, cells: np.ndarray, problem: str) -> Doubt | None:
        return Doubt(self._least(cells), problem) if cells.any() else None

    def _least(self, cells: np.ndarray) -> int:
        """The first of these in the order of their text as written, whatever that of the rows."""
        return int(np.flatnonzero(cells)[only(self._written, cells).arg_min() or 0])

    def column(
        self, numbers: np.ndarray, days: np.ndarray, order: DateOrder | None, **more: Any
    ) -> Column:
        """Without the values that the user named as missing, however the file writes them."""
        coded, matched = np.zeros(len(numbers), bool), set()
        for given, text in self.stated.items():
            own = np.isin(numbers, missing_codes(frozenset([text])))
            own |= np.isin(days, _no_days(text, order))
            coded |= own
            if own.any() or text in self.lower:
                matched.add(given)
        missing, blank, no_word = self.missing | coded, self.blank | coded, np.zeros_like(coded)
        numbers, days = np.where(blank, np.nan, numbers), np.where(blank, np.nan, days)
        found = Column(self.name, self.codes, self.cells, missing, no_word, blank, numbers, days)
        found = replace(found, declared=self.declared, matched=frozenset(matched), **more)
        vars(found)["counts"] = self.counts  # Its cached property need not count again.
        return found


def interpret(grid: Grid, dialect: Dialect) -> tuple[list[Column], Grid]:
    """Every column, and the grid with the conventions that it was found to follow and any doubts."""
    with ThreadPoolExecutor(available_cores() if len(grid.lines) > MANY_CELLS else 1) as threads:
        found = list(
            threads.map(partial(Candidates, grid, dialect=dialect), range(len(grid.names)))
        )
    usual: Decimal = "comma" if grid.reading.get("separator") == "semicolon" else "point"
    point_is_usual = usual == "point" and dialect.point_is_usual
    written = (own for index, own in enumerate(found) if own.is_numeric and index not in grid.typed)
    # Another separator is another program's export, whose decimal mark may differ too.
    is_alike = dialect.learnt.get("separator") == grid.reading.get("separator")
    marks = (own.mark_for_the_file(usual) for own in written)
    decimal = dialect.decimal or _unanimous(
        marks, dialect.learnt.get("decimal mark") if is_alike else None
    )
    order = dialect.dates or _unanimous(
        (own.dates.evident for own in found), dialect.learnt.get("dates")
    )
    missing_words, columns, doubted = _words_for_missing(found), [], []
    for index, own in enumerate(found):
        mark = "point" if index in grid.typed else own.own_mark(decimal) or dialect.decimal
        numbers, number_doubt = own.settled_numbers(mark, decimal, point_is_usual)
        days, date_doubt = own.settled_dates(order)
        column = own.column(
            numbers,
            days,
            order,
            missing_word=own.are_words(missing_words) & own.blank & ~own.missing,
            unit=own.unit,
            number_doubt=number_doubt or own.dash_doubt,
            date_doubt=date_doubt,
            damaged=own.damaged,
            coding=_coding(own.name, own.lower, own.rows) if own.may_be_codes else None,
            may_be_ticks=decimal != "comma" and own.are_ticks,
        )
        columns.append(column)
        if column.missing_word.any() and np.isnan([column.numbers, column.days]).all():
            doubted.append(own.name)
        if not name_key(own.name) and not column.missing.all():
            grid = grid.noting(f"Column {index + 1} has no name, so it is left out.")
    if doubted:
        grid = grid.noting(
            f"It writes a missing number as {listed(missing_words)}, so that means missing in "
            f"{listed(doubted)} too. If it is a category there, give --not-missing COLUMN=TEXT."
        )
    conventions = {name: own for name, own in (("decimal mark", decimal), ("dates", order)) if own}
    return columns, replace(grid, reading=grid.reading | conventions)


def stated_missing(name: str, dialect: Dialect) -> frozenset[str]:
    return frozenset(tidy(word).lower() for word in dialect.of_column("missing", name))


def _words_for_missing(columns: Sequence[Candidates]) -> list[str]:
    """Such as None, in a file that has no other way to write one. A cell or two show nothing."""
    counts: Counter[str] = Counter()
    for column in (column for column in columns if column.is_numeric):
        for cell in np.flatnonzero(column.blank).tolist():
            counts["" if column.missing[cell] else column.cells[cell].lower()] += column.counts[
                cell
            ]
    return [] if "" in counts else sorted(word for word, count in counts.items() if count >= 3)


@lru_cache(maxsize=64)
def _no_days(text: str, order: DateOrder | None) -> np.ndarray:
    """A placeholder date is missing however a file writes it."""
    return read_dates(pl.Series([text]), None)[0][order or "day-first"]


def _tidied(cells: pl.Series, others: np.ndarray) -> tuple[pl.Series, tuple[int, ...]]:
    """With the places of those that are damaged. Only the `others` can need it."""
    untidy = np.flatnonzero(others)[matches(only(cells, others), "[^!-~ ]|  |^ | $")]
    if not len(untidy):
        return cells, ()
    # NULs around a cell are padding. One inside it would join two values into a third.
    tidied = [tidy(cell.strip("\0 ").replace("\0", _DAMAGED)) for cell in cells.gather(untidy)]
    damaged = untidy[[_DAMAGED in cell for cell in tidied]]
    return cells.clone().scatter(untidy, tidied), tuple(damaged.tolist())


def _coding(name: str, cells: pl.Series, rows: np.ndarray) -> Coding:
    """Whether cells that look like numbers are codes, such as diagnoses, among which 042 is not 42.

    >>> [_coding("x", pl.Series(own), np.ones(2)) for own in (["042", "42"], ["01", "12"], ["0.5", "1"])]
    ['codes', None, None]
    """
    is_named = _names_codes(name)
    cells, rows = only(cells, rows > 0), rows[rows > 0]
    if not is_named and not matches(cells, "^(0|[a-z]{1,2})[0-9]").any():
        return None
    digits, lettered = (cells.str.contains(pattern).to_numpy() for pattern in (_DIGITS, _LETTERED))
    padded = digits & cells.str.contains("^0[0-9]").to_numpy()
    widths = cells.str.extract("^([0-9]*)").str.len_chars().to_numpy()
    bare = cells.filter(digits).str.replace("^0+([0-9])", "$1")
    clashes, longest = bare.n_unique() < len(bare), widths[padded].max(initial=0)
    if digits.any() and lettered.any() and (digits | lettered).all():
        are_codes = is_named or (lettered.sum() > 1 and rows[lettered].sum() >= 5)
    else:
        is_uneven = longest > 2 and widths[digits].min() < longest
        are_codes = (clashes or is_uneven) and (is_named or 10 * rows[padded].sum() >= rows.sum())
    if are_codes or (is_named and longest > 2):
        return "codes"
    if clashes:
        return "clash"
    return "suspected" if longest > 3 or (is_named and digits.sum() > 10) else None


def _names_codes(name: str) -> bool:
    words = set(name_words(name))
    return bool(words & CODES) and not words & QUANTITIES


def _unanimous(evidence: Iterable[Convention | None], otherwise: Any) -> Convention | None:
    """`otherwise` holds only where there is no evidence at all."""
    seen = {convention for convention in evidence if convention is not None} or {otherwise}
    return seen.pop() if len(seen) == 1 else None


def _are_flags(words: Iterable[str]) -> bool:
    seen = set()
    for word in words:
        if word not in FLAGS:
            return False
        seen.add(word)
    # F beside N, or T beside Y, are codes for different things.
    return not ({"f", "n"} <= seen or {"t", "y"} <= seen)


def _size(values: np.ndarray) -> float:
    return float(np.median(np.log1p(np.abs(values[np.isfinite(values)]))))
