"""Reading numbers under either decimal mark.

Which decimal mark settles cells such as 1.234. One stray cell must not multiply the others.

Reading dates, as days since 1970, with either the day or the month first.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import polars as pl

from fedmerit.data.settings import DateOrder, Decimal

_CURRENCY = r"^[-+(]?([$€£¥₹] ?|(?:eur|usd|gbp|chf|jpy|cny|inr|cad|aud) )[-(\d.,]"
_UNIT = r"^[-+(]?[\d.,' ]*\d\)?( ?[%$€£¥₹]| ?°[a-z]?| [\p{L}/]{1,8}\d?|[a-z/]{2,6})$"


@dataclass(frozen=True)
class Numbers:
    """A column's distinct cells under both conventions; NaN where one does not fit."""

    point: np.ndarray
    comma: np.ndarray
    unit: str

    @property
    def evident(self) -> Decimal | None:
        """The convention that reads more of the cells, if one does."""
        lead = int(np.isnan(self.comma).sum()) - int(np.isnan(self.point).sum())
        return "point" if lead > 0 else "comma" if lead < 0 else None

    @property
    def one_sided(self) -> np.ndarray:
        """Cells such as 2,5, which only one convention reads."""
        return np.isnan(self.point) != np.isnan(self.comma)

    @property
    def two_faced(self) -> np.ndarray:
        """Cells such as 1,234, which both conventions read, and differently."""
        return np.abs(self.point - self.comma) > 0

    def read_as(self, decimal: Decimal) -> np.ndarray:
        return self.point if decimal == "point" else self.comma


def read_numbers(cells: pl.Series) -> Numbers:
    """Read tidy, lower-case cells.

    >>> read_numbers(pl.Series(["1.234,5", "(2)", "1 000"])).comma.tolist()
    [1234.5, -2.0, 1000.0]
    """
    if cells.str.contains(r"^-?[0-9.,]*$").all():
        return Numbers(_parse(cells, ".", ","), _parse(cells, ",", "."), "")
    return _read_bare(*_without_unit(_plain_marks(cells)))


def read_each_number(cells: pl.Series) -> tuple[Numbers, list[str]]:
    """As `read_numbers`, but each cell has a unit of its own.

    >>> numbers, units = read_each_number(pl.Series(["2 kg", "$3", "4"]))
    >>> numbers.point.tolist(), units
    ([2.0, 3.0, 4.0], ['kg', '$', ''])
    """
    cells = _plain_marks(cells)
    found = cells.str.extract(_CURRENCY).fill_null(cells.str.extract(_UNIT))
    units = found.fill_null("").str.strip_chars().to_list()
    bare = [cell.replace(unit, "", 1).strip() for cell, unit in zip(cells, units, strict=True)]
    return _read_bare(pl.Series(bare, dtype=pl.String).str.replace(r"^([-+(]) ", "$1"), ""), units


def _plain_marks(cells: pl.Series) -> pl.Series:
    return cells.str.replace_many(["\u2212", "\u2019"], ["-", "'"])


def _read_bare(cells: pl.Series, unit: str) -> Numbers:
    cells = cells.str.replace(r"^\((.+)\)$", "-$1").str.replace(r"^([\d.,' ]*\d)-$", "-$1")
    return Numbers(_parse(cells, ".", ","), _parse(cells, ",", "."), unit)


@lru_cache(maxsize=64)
def missing_codes(words: frozenset[str]) -> list[float]:
    """The numbers that these words for a gap stand for; NaN for a word that is none."""
    codes = read_numbers(pl.Series(sorted(words), dtype=pl.String))
    return [*codes.point.tolist(), *codes.comma[np.isnan(codes.point)].tolist()]


def _without_unit(cells: pl.Series) -> tuple[pl.Series, str]:
    """Remove a unit or currency, provided that every number carries the same one."""
    for pattern in (_CURRENCY, _UNIT):
        found = cells.str.extract(pattern)
        units = found.drop_nulls().str.strip_chars()
        # Beside "12 k", a bare 2400 may be on another scale.
        if (
            units.n_unique() == 1
            and not cells.filter(found.is_null()).str.contains("^[^#]*[1-9]").any()
        ):
            bare = cells.str.replace(units[0], "", literal=True).str.strip_chars()
            return bare.str.replace(r"^([-+(]) ", "$1"), units[0]
    return cells, ""


def _parse(cells: pl.Series, decimal: str, thousands: str) -> np.ndarray:
    group = f"[{thousands} ']"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})"
    pattern = rf"^[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?$"
    plain = cells.str.replace_many([thousands, " ", "'", decimal], ["", "", "", "."])
    values = plain.cast(pl.Float64, strict=False).to_numpy()
    return np.where(cells.str.contains(pattern).to_numpy() & np.isfinite(values), values, np.nan)


def read_implied(cells: pl.Series) -> np.ndarray:
    """A bound as its number, and a duration as seconds.

    >>> read_implied(pl.Series([">89", "90+", "< 0,5", "1:02:03", "<1,000"])).tolist()
    [89.0, 90.0, 0.5, 3723.0, nan]
    """
    bound = read_numbers(
        cells.str.extract(r"^[<>≤≥]=? ?(.+)$")
        .fill_null(cells.str.extract(r"^(.+)\+$"))
        .fill_null("")
    )
    is_unclear = bound.two_faced & cells.str.contains(",").to_numpy()
    numbers = np.where(
        np.isnan(bound.point), bound.comma, np.where(is_unclear, np.nan, bound.point)
    )
    clock = (
        cells.str.extract_groups(r"^([0-9]+):([0-5][0-9]):([0-5][0-9])$")
        .struct.unnest()
        .cast(pl.Float64)
    )
    return np.where(np.isnan(numbers), clock.to_numpy() @ [3600, 60, 1], numbers)


@dataclass(frozen=True)
class Evidence:
    """A column's distinct `cells`, their `numbers`, and the `rows` that hold each as a number."""

    cells: pl.Series
    numbers: Numbers
    rows: np.ndarray

    @cached_property
    def telling(self) -> np.ndarray:
        return self.numbers.one_sided & (self.rows > 0)

    @cached_property
    def are_ticks(self) -> bool:
        """Whether every comma could part the boxes that someone ticked, as in 1,3 and 2,5."""
        if self.numbers.evident != "comma":
            return False
        lists = self.cells.filter(self.rows > 0)
        if not lists.str.contains(r"^[1-9][0-9]?(,[1-9][0-9]?)?$").all():
            return False
        pairs = [list(map(int, cell.split(","))) for cell in lists if "," in cell]
        return len(pairs) > 1 and all(first < second for first, second in pairs)

    def for_the_file(self, usual: Decimal) -> Decimal | None:
        """The mark for which this column speaks to the others."""
        mark = self.numbers.evident
        is_broad = 2 * self.rows[self.telling].sum() >= self.rows.sum()
        is_expected = mark == usual and (mark == "point" or self.telling.sum() >= 3)
        return mark if (is_broad or is_expected) and not self.are_ticks else None

    def for_itself(self, elsewhere: Decimal | None) -> Decimal | None:
        """None if its few telling cells would give the others another size, or go against the file."""
        mark, open_ = self.numbers.evident, self.numbers.two_faced & (self.rows > 0)
        telling, undecided = self.rows[self.telling].sum(), self.rows[open_].sum()
        if mark is None or telling > undecided:
            return mark
        if 4 * telling < undecided and elsewhere not in (None, mark):
            return None
        own = self.numbers.read_as(mark)
        other = self.numbers.read_as("comma" if mark == "point" else "point")
        size, if_so, if_not = map(_size, (own[self.telling], own[open_], other[open_]))
        return mark if abs(if_so - size) <= abs(if_not - size) else None


def _size(values: np.ndarray) -> float:
    return float(np.median(np.log1p(np.abs(values[np.isfinite(values)]))))


# English, and the months of other languages that begin as the English ones do.
_MONTH = (
    "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uar[yi]?|vier|eiro|rero|braio|ch|s|zo|ile?"
    "|[eoyt]|io?|ho|ust(?:i|us)?|t?i?emb(?:er|r[eo])|[ou]b(?:er|re))?"
)
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    rf"|\d\d?[-/. ]*{_MONTH}[-/., ]*(?:\d{{4}}|\d\d)|{_MONTH}\.? \d\d?,? \d{{4}}"
)
_TIME = r"(?:,?[ t:](\d\d?:\d\d)(:\d\d(?:\.\d+)?)? ?([ap]m)? ?(?:z|utc|([-+]\d\d(?::?\d\d)?))?)?"
_PATTERN = f"^({_DAY}){_TIME}$"
_FORMATS = ("%Y %m %d", "%d %b %Y", "%b %d %Y")


@dataclass(frozen=True)
class Dates:
    """A column's distinct cells under both orders; NaN where one does not fit."""

    day_first: np.ndarray
    month_first: np.ndarray
    short_years: np.ndarray

    @property
    def evident(self) -> DateOrder | None:
        lead = int(np.isnan(self.month_first).sum()) - int(np.isnan(self.day_first).sum())
        return "day-first" if lead > 0 else "month-first" if lead < 0 else None

    @property
    def two_faced(self) -> np.ndarray:
        return np.abs(self.day_first - self.month_first) > 0

    def read_as(self, order: DateOrder) -> np.ndarray:
        return self.day_first if order == "day-first" else self.month_first


def read_dates(cells: pl.Series, century: int | None = None) -> Dates:
    """Read tidy, lower-case cells. Two-digit years lie in the hundred from `century`, if it is known.

    >>> read_dates(pl.Series(["1970-01-02t12:00", "3 jan 1970", "01/02/70"]), 1900).day_first.tolist()
    [1.5, 2.0, 31.0]
    """
    days, short = np.full((2, len(cells)), np.nan), np.zeros(len(cells), bool)
    if (dated := cells.str.contains(_PATTERN).to_numpy()).any():
        day, clock, seconds, half, zone = (
            cells.filter(dated).str.extract_groups(_PATTERN).struct.unnest()
        )
        day = day.str.replace("([a-z]{3})[a-z]*", " $1 ").str.extract_all(r"\w+").list.join(" ")
        is_short, first = ~day.str.contains(r"\d{4}"), century or 2000
        year = (day.str.tail(2).cast(pl.Int32, strict=False) - first) % 100 + first
        day = (day.str.head(-2) + year.cast(pl.String)).zip_with(is_short, day)
        time = (clock.fill_null("0:00") + seconds.fill_null(":00")).replace("24:00:00", "23:59:60")
        text = day + " " + time + half.fill_null("") + " " + zone.fill_null("+00")
        for row, order in zip(days, ("%d %m %Y", "%m %d %Y"), strict=True):
            forms = [
                f"{d} {t} %#z" for d in (order, *_FORMATS) for t in ("%H:%M:%S%.f", "%I:%M:%S%.f%p")
            ]
            tries = (
                pl.first().str.to_datetime(form, time_unit="us", strict=False) for form in forms
            )
            found = text.to_frame().select(pl.coalesce(tries).dt.epoch("us")).to_series()
            row[dated] = found.to_numpy() / 86_400e6
        short[dated] = is_short.to_numpy() & (century is None)
    return Dates(days[0], days[1], short)
