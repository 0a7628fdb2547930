"""Dates and durations that Stata, SPSS, SAS and pandas store as counts of some unit."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from fedmerit.data.reading.stored import FIRST_DAY, LAST_DAY

_DAY = 86_400
_STATA_AND_SAS, _SPSS = -3653, -141_428  # 1960-01-01 and 1582-10-14, in days since 1970.
_LONGEST_CLOCK = 1000 * _DAY
# fmt: off
_LEAP_SECONDS = np.sort(np.array([  # The months that followed one.
    *(f"{year}-07" for year in (1972, 1981, 1982, 1983, 1985, 1992, 1993, 1994, 1997, 2012, 2015)),
    *(f"{year}-01" for year in (*range(1973, 1981), 1988, 1990, 1991, 1996, 1999, 2006, 2009, 2017)),
], "M8[s]").astype(np.int64))
# fmt: on


@dataclass(frozen=True)
class Count:
    """
    Attributes:
        kind: A `clock` shows only the time of day, of a duration or of a whole timestamp. A `leaping`
            timestamp counts leap seconds, and Stata's `weeks` start again each year, which has 52.
        unit: In seconds; in months for `months`.
        origin: In days since 1970; in months for `months`.
    """

    kind: Literal["date", "timestamp", "leaping", "duration", "clock", "months", "weeks", "year"]
    unit: float = 1
    origin: int = _STATA_AND_SAS


# The first pattern that fits the whole format counts. Stata's are followed by how they are shown.
_STATA = {
    r"t[cC](HH|Hh|hH|hh|MM|mm|SS|ss|\.s+|[aA]\.?[mM]\.?|[-:._ ]|!.)+": Count("clock", 1e-3),
    "tc.*": Count("timestamp", 1e-3),
    "tC.*": Count("leaping", 1e-3),
    "t?d.*": Count("date", _DAY),
    "tw.*": Count("weeks"),
    "tm.*": Count("months", 1, -120),
    "tq.*": Count("months", 3, -120),
    "th.*": Count("months", 6, -120),
    "ty.*": Count("year"),
}
_SPSS_FORMATS = {
    "[AEJS]?DATE|MOYR|QYR|WKYR": Count("date", 1, _SPSS),
    "DATETIME|YMDHMS": Count("timestamp", 1, _SPSS),
    "[DM]?TIME": Count("duration"),
}
_ISO = "(B|E|IS|ND)8601"
_LANGUAGE = "(AFR|CAT|CRO|CSY|DAN|DES|DEU|ENG|ESP|EUR|FIN|FRA|FRS|HUN|ITA|MAC|NLD|NOR|POL|PTG|RUS|SLO|SVE)DF"
_SAS = {
    f"TIME|HHMM|HOUR|MMSS|{_ISO}(T[MXZ]|LZ)": Count("duration"),
    "TOD|TIMEAMPM|NLTIME|NLTIMAP": Count("clock"),
    f"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|{_ISO}(D[NTXZ]|LX)|NLDATM[A-Z]*"
    f"|{_LANGUAGE}DT|(JDATEY|JNENGO)TW?|TWMDY": Count("timestamp"),
    "DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|WEEKDAY|YEAR|YYMON|PDJUL[GI]"
    "|(WEEK|WORD)DAT[EX]|(YY)?WEEK[UVW]|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYQZ"
    f"|{_ISO}DA|NLDATE[A-Z]*|{_LANGUAGE}(D[DEN]|DWN|M[NY]|W[DK]X)"
    "|MINGUO|J?NENGOW?|JDATE[A-Z]+|H(EB)?DATE": Count("date", _DAY),
}
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_PERIODS = {
    "[YA]": Count("months", 12, 0),
    "Q": Count("months", 3, 0),
    "M": Count("months", 1, 0),
    "W": Count("date", 7 * _DAY, -10),
    "D": Count("date", _DAY, 0),
    "[hH]": Count("timestamp", 3600, 0),
    "min|T": Count("timestamp", 60, 0),
    "[sS]": Count("timestamp", 1, 0),
    "ms|L": Count("timestamp", 1e-3, 0),
}


def count_of_format(package: str, display: str) -> Count | None:
    """
    >>> [count_of_format(*own).kind for own in [("dta", "%-tdDD/NN/CCYY"), ("xport", "dtdate9.")]]
    ['date', 'timestamp']
    """
    if package == "dta":
        return _look_up(_STATA, display.lstrip("%-"))
    return _look_up(
        _SPSS_FORMATS if package == "sav" else _SAS, display.upper().rstrip("0123456789.")
    )


def count_of_period(frequency: str) -> Count | None:
    """For pandas, whose frequency may name the month or day on which a period ends, as in Q-MAR."""
    unit, _, end = frequency.lstrip("0123456789").partition("-")
    shift = _MONTHS.index(end) - 11 if end in _MONTHS else _WEEKDAYS.index(end or "SUN")
    count = _look_up(_PERIODS, unit)
    return count and replace(count, origin=count.origin + shift)


def converted(values: pl.Series, count: Count) -> pl.Series:
    """A duration as seconds, and a period as its first day. A year is already its own number."""
    if count.kind == "year":
        return values
    numbers = values.cast(pl.Float64).to_numpy()
    amount = numbers * count.unit if count.unit >= 1 else numbers / round(1 / count.unit)
    if count.kind == "duration":
        return pl.Series(amount, nan_to_null=True)
    if count.kind == "months":
        return _dates(_first_days(np.floor(numbers) * count.unit + count.origin))
    if count.kind == "weeks":
        with np.errstate(invalid="ignore"):
            years, weeks = np.divmod(np.floor(numbers), 52)
        return _dates(_first_days(12 * (years - 10)) + 7 * weeks)
    seconds = amount + count.origin * _DAY
    if count.kind == "date":
        return _dates(np.floor(seconds / _DAY))
    if count.kind == "leaping":
        seconds -= np.searchsorted(_LEAP_SECONDS + np.arange(len(_LEAP_SECONDS)), seconds, "right")
    # A double of SPSS's seconds holds no microseconds, and would show its error in them.
    milliseconds = np.round(_bounded(seconds, _DAY) * 1000)
    stamps = pl.Series(milliseconds, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("ms"))
    if count.kind != "clock":
        return stamps
    lengths, is_stamp = pl.Series(amount, nan_to_null=True), np.abs(amount) > _LONGEST_CLOCK
    if not is_stamp.any():
        return lengths
    shown = lengths.cast(pl.String).str.strip_suffix(".0")
    return stamps.cast(pl.String).zip_with(pl.Series(is_stamp), shown)


def _look_up(counts: dict[str, Count], name: str) -> Count | None:
    return next((own for pattern, own in counts.items() if re.fullmatch(pattern, name)), None)


def _bounded(amount: np.ndarray, in_a_day: int) -> np.ndarray:
    """What is out of range stays so, but cannot overflow."""
    return amount.clip((FIRST_DAY - 1) * in_a_day, (LAST_DAY + 1) * in_a_day)


def _first_days(months: np.ndarray) -> np.ndarray:
    known = np.nan_to_num(months).clip(-(10**6), 10**6).astype(np.int64)
    return np.where(
        np.isnan(months), np.nan, known.astype("M8[M]").astype("M8[D]").astype(np.int64)
    )


def _dates(days: np.ndarray) -> pl.Series:
    return pl.Series(_bounded(days, 1), nan_to_null=True).cast(pl.Int32).cast(pl.Date)
