"""Numbers under either decimal mark, and dates with either the day or the month first."""

from functools import lru_cache
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fedmerit.data.reading.cells import matches, only
from fedmerit.data.settings import DateOrder, Decimal
from fedmerit.data.words import CURRENCIES, CURRENCY_SIGNS, any_of

_MONEY = rf"(?:[{CURRENCY_SIGNS}]|{any_of(CURRENCIES)})"
# As programs write numbers. No such cell is untidy, a date, a word for missing or a padded code.
PLAIN_NUMBER = r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?$"
_WHOLE_OR_GROUPED = r"^-?(?:[0-9]+|[1-9][0-9]{0,2}\.[0-9]{3})(?:[eE].*)?$"
_CURRENCY = rf"^[-+(]?([{CURRENCY_SIGNS}] ?|{any_of(CURRENCIES)} )[-(\d.,]"
_UNIT = (
    rf"^[-+(]?[\d.,' ]*\d\)?( ?[%{CURRENCY_SIGNS}]| ?°[a-z]?| [\p{{L}}/]{{1,8}}\d?|[a-z/]{{2,6}})$"
)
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
Convention = TypeVar("Convention")
_PLAIN_MARKS = {"\u2212": "-", "\u2013": "-", "\u2014": "-", "\u2019": "'"}
_CLOCKS = ("%H:%M:%S%.f", "%I:%M:%S%.f%p")


class Readings(dict[Convention, np.ndarray]):
    """A column's distinct cells under each of two conventions; NaN where one does not fit."""

    @property
    def evident(self) -> Convention | None:
        """The convention that reads more of the cells, if one does."""
        unread = {name: np.isnan(values).sum() for name, values in self.items()}
        return min(unread, key=unread.__getitem__) if len(set(unread.values())) > 1 else None

    @property
    def two_faced(self) -> np.ndarray:
        """Cells such as 1,234, which both conventions read, and differently."""
        return np.abs(np.subtract(*self.values())) > 0

    @property
    def either(self) -> np.ndarray:
        """By the first convention that fits."""
        first, second = self.values()
        return np.where(np.isnan(first), second, first)


def read_numbers(cells: pl.Series) -> tuple[Readings[Decimal], str]:
    """Read tidy, lower-case cells, and the unit or currency if every number carries the same one.

    A percentage is a fraction, as in a spreadsheet.

    >>> read_numbers(pl.Series(["49%"]))[0].either, read_numbers(pl.Series(["$ -"]))[0].either
    (array([0.49]), array([0.]))
    >>> read_numbers(pl.Series(["1.234,5", "(2)", "1 000"]))[0]["comma"].tolist()
    [1234.5, -2.0, 1000.0]
    """
    if not matches(cells, rf"\d|{_MONEY}").any():
        return Readings(zip(("point", "comma"), np.full((2, len(cells)), np.nan), strict=True)), ""
    if matches(cells, r"^-?[0-9.,]*$").all():
        return _under_both(cells), ""
    cells = _plain(cells)
    for pattern in (_CURRENCY, _UNIT):
        found = cells.str.extract(pattern)
        units = found.drop_nulls().str.strip_chars().unique()
        # Beside "12 k", a bare 2400 may be on another scale.
        if len(units) == 1 and not cells.filter(found.is_null()).str.contains("^[^#]*[1-9]").any():
            bare = _closed_up(cells.str.replace(units[0], "", literal=True))
            return _under_both(_signed(bare), units[0] == "%"), units[0]
    return _under_both(_signed(cells)), ""


def read_plain_numbers(cells: pl.Series, filled: np.ndarray) -> Readings[Decimal]:
    """As `read_numbers`, where each `filled` cell is a `PLAIN_NUMBER`.

    >>> read_plain_numbers(pl.Series(["1.234", "0.5", "7"]), np.ones(3, bool))["comma"].tolist()
    [1234.0, nan, 7.0]
    """
    values, both = np.full((2, len(cells)), np.nan), filled & matches(cells, _WHOLE_OR_GROUPED)
    values[0, filled] = only(cells, filled).cast(pl.Float64).to_numpy()
    if both.any():
        bare = only(cells, both).str.replace(".", "", literal=True)
        values[1, both] = bare.cast(pl.Float64).to_numpy()
    values[np.isinf(values)] = np.nan
    return Readings({"point": values[0], "comma": values[1]})


def read_each_number(cells: pl.Series) -> tuple[Readings[Decimal], list[str]]:
    """As `read_numbers`, but each cell has a unit of its own.

    >>> numbers, units = read_each_number(pl.Series(["2 kg", "$3", "4"]))
    >>> numbers["point"].tolist(), units
    ([2.0, 3.0, 4.0], ['kg', '$', ''])
    """
    cells = _plain(cells)
    found = cells.str.extract(_CURRENCY).fill_null(cells.str.extract(_UNIT))
    units = found.fill_null("").str.strip_chars().to_list()
    bare = [cell.replace(unit, "", 1) for cell, unit in zip(cells, units, strict=True)]
    signed = _signed(_closed_up(pl.Series(bare, dtype=pl.String)))
    return _under_both(signed, np.array(units, str) == "%"), units


def _plain(cells: pl.Series) -> pl.Series:
    """In a spreadsheet's accounting format, a dash beside the currency is zero."""
    cells = cells.str.replace_many(_PLAIN_MARKS)
    return cells.str.replace(f"^({_MONEY}) ?-$|^- ?({_MONEY})$", "${1} 0 ${2}").str.strip_chars()


def _closed_up(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.replace(r"^([-+(]) ", "$1")


def _signed(cells: pl.Series) -> pl.Series:
    return cells.str.replace(r"^\((.+)\)$", "-$1").str.replace(r"^([\d.,' ]*\d)-$", "-$1")


def _under_both(cells: pl.Series, are_percents: ArrayLike = False) -> Readings[Decimal]:
    whole = np.where(are_percents, 100, 1)
    return Readings(
        {"point": _parse(cells, ".", ",") / whole, "comma": _parse(cells, ",", ".") / whole}
    )


def _parse(cells: pl.Series, decimal: str, thousands: str) -> np.ndarray:
    group = f"[{thousands} ']"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})"
    pattern = rf"^[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?$"
    plain = cells.str.replace_many([thousands, " ", "'", decimal], ["", "", "", "."])
    values = plain.cast(pl.Float64, strict=False).to_numpy()
    return np.where(cells.str.contains(pattern).to_numpy() & np.isfinite(values), values, np.nan)


@lru_cache(maxsize=64)
def missing_codes(words: frozenset[str]) -> list[float]:
    """The numbers that these words for a missing value stand for; NaN for a word that is none."""
    codes, _ = read_numbers(pl.Series(sorted(words), dtype=pl.String))
    return codes.either.tolist()


def read_implied(cells: pl.Series) -> np.ndarray:
    """A bound as its number, and a duration as seconds.

    >>> read_implied(pl.Series([">89", "90+", "< 0,5", "1:02:03", "<1,000"])).tolist()
    [89.0, 90.0, 0.5, 3723.0, nan]
    """
    written = cells.str.extract(r"^[<>≤≥]=? ?(.+)$").fill_null(cells.str.extract(r"^(.+)\+$"))
    bound, _ = read_numbers(written.fill_null(""))
    numbers = np.where(bound.two_faced & cells.str.contains(",").to_numpy(), np.nan, bound.either)
    clock = cells.str.extract_groups(r"^([0-9]+):([0-5][0-9]):([0-5][0-9])$").struct.unnest()
    return np.where(np.isnan(numbers), clock.cast(pl.Float64).to_numpy() @ [3600, 60, 1], numbers)


def read_dates(
    cells: pl.Series, century: int | None, among: np.ndarray | None = None
) -> tuple[Readings[DateOrder], np.ndarray]:
    """Tidy, lower-case cells as days since 1970, and those whose two-digit year lacks a `century`.

    With a mask, they lie `among` other cells, which are no dates.

    >>> read_dates(pl.Series(["1970-01-02t12:00", "3 jan 1970", "01/02/70"]), 1900)[0].either.tolist()
    [1.5, 2.0, 31.0]
    """
    dated = np.ones(len(cells), bool) if among is None else among.copy()
    days, short = np.full((2, len(dated)), np.nan), np.zeros(len(dated), bool)
    dated[dated.copy()] = are_dates = matches(cells, _PATTERN)
    if dated.any():
        parts = cells.filter(are_dates).str.extract_groups(_PATTERN)
        day, clock, seconds, half, zone = parts.struct.unnest()
        day = day.str.replace("([a-z]{3})[a-z]*", " $1 ").str.extract_all(r"\w+").list.join(" ")
        is_short, first = ~day.str.contains(r"\d{4}"), century or 2000
        year = (day.str.tail(2).cast(pl.Int32, strict=False) - first) % 100 + first
        day = (day.str.head(-2) + year.cast(pl.String)).zip_with(is_short, day)
        time = (clock.fill_null("0:00") + seconds.fill_null(":00")).replace("24:00:00", "23:59:60")
        text = day + " " + time + half.fill_null("") + " " + zone.fill_null("+00")
        for row, order in zip(days, ("%d %m %Y", "%m %d %Y"), strict=True):
            forms = (f"{d} {t} %#z" for d in (order, *_FORMATS) for t in _CLOCKS)
            tries = (pl.first().str.to_datetime(f, time_unit="us", strict=False) for f in forms)
            found = text.to_frame().select(pl.coalesce(tries).dt.epoch("us")).to_series()
            row[dated] = found.to_numpy() / 86_400e6
        short[dated] = is_short.to_numpy() & (century is None)
    return Readings({"day-first": days[0], "month-first": days[1]}), short
