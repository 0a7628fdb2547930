"""From columns in their stored types to a grid of text cells."""

import codecs
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError
from fedmerit.data.harmonising import tidy
from fedmerit.data.reading.cells import distinct_cells
from fedmerit.data.reading.declared import Declared
from fedmerit.data.reading.layout import Grid
from fedmerit.data.settings import Dialect

FIRST_DAY, LAST_DAY = -719_162, 2_932_896  # Of the years 1 and 9999, since 1970.
_IN_A_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_MANY_ROWS = 10_000
_NESTED = "holds lists or objects. Spread it over plain columns, or leave it out with --drop."
_NO_DATE = (
    'holds a date outside the years 1 to 9999, such as "infinity". Empty those cells, correct the '
    "column's format, or leave it out with --drop."
)


@dataclass(frozen=True)
class Stored:
    name: str
    values: pl.Series
    declared: Declared = field(default_factory=Declared)

    def declaring(self, label: str | None) -> "Stored":
        label = tidy(label or "")
        own = replace(self.declared, label="" if label == tidy(self.name) else label)
        return replace(self, declared=own)


def unusable(name: str, rows: int, problem: str) -> Stored:
    return Stored(name, pl.Series(dtype=pl.String).clear(rows), Declared(problem=problem))


def as_grid(columns: Sequence[Stored], format_name: str, dialect: Dialect, where: str) -> Grid:
    cells: dict[str, pl.Series] = {}
    texts, typed, declared = [], set(), {}
    for place, column in enumerate(columns):
        values, problem = _plain(column.values.alias(""), dialect, where)
        if len(values) < _MANY_ROWS:
            cells[str(place)] = as_text(values).fill_null("")
        else:
            codes, distinct = _distinct_texts(values)
            cells[str(place)] = pl.Series(codes)
            texts.append(distinct)
        if values.dtype.is_numeric():
            typed.add(place)
        own = replace(column.declared, problem=column.declared.problem or problem)
        if own != Declared():
            declared[place] = own
    frame, names = pl.DataFrame(cells), tuple(column.name for column in columns)
    lines, reading = np.arange(len(frame)) + 1, {"format": format_name}
    return Grid(
        frame, lines, names, frozenset(typed), reading, declared=declared, texts=tuple(texts)
    )


def _distinct_texts(values: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Each row's place among them, and those. A number is written out once, however often it occurs."""
    is_whole = values.dtype in (pl.Int8, pl.Int16, pl.Int32, pl.Int64) and not values.has_nulls()
    if not (is_whole or values.dtype in (pl.Float32, pl.Float64)):
        return distinct_cells(as_text(values).fill_null(""))[:2]
    numbers, places = np.unique(values.to_numpy(), return_inverse=True)
    found = distinct_cells(as_text(pl.Series(numbers)).fill_null(""))
    return found.codes.take(places), found.cells


def as_text(values: pl.Series) -> pl.Series:
    """
    >>> as_text(pl.Series([1.0, -0.0, 99.9, 123456792], dtype=pl.Float32)).to_list()
    ['1', '0', '99.9', '123456792']
    """
    if values.dtype.is_decimal():
        return values.cast(pl.String).str.replace(r"\.0+$", "")
    if not values.dtype.is_float():
        return values.cast(pl.String)
    if values.dtype != pl.Float64:
        exact = values.cast(pl.Float64)
        # Polars shows a Float16 with the digits of a Float32.
        is_half = values.dtype == pl.Float16
        shortest = pl.Series(values.to_numpy().astype(str)) if is_half else values.cast(pl.String)
        # The shortest text of a narrow float would round a long id.
        is_whole = (exact == exact.floor()) & (exact.abs() < 2**31)
        values = exact.zip_with(is_whole, shortest.cast(pl.Float64))
    signless = values.fill_nan(None).scatter((values == 0).arg_true(), 0.0)
    return signless.cast(pl.String).str.strip_suffix(".0")


def codec(encoding: str | None, where: str) -> str:
    """Python's own name for the user's encoding, or UTF-8."""
    try:
        "".encode(name := codecs.lookup(encoding or "utf-8").name)
    except LookupError:
        raise InputError(
            f"{where}: unknown --encoding {encoding!r}. Try utf-8 or cp1252."
        ) from None
    return name


def _plain(values: pl.Series, dialect: Dialect, where: str) -> tuple[pl.Series, str]:
    """In a type that has a text, and why the column cannot be used, if so."""
    empty = pl.Series(dtype=pl.String).clear
    if isinstance(values.dtype, pl.BaseExtension):
        values = values.ext.storage()
    if values.dtype.is_nested() or values.dtype == pl.Object:
        return empty(len(values)), _NESTED
    if values.dtype == pl.Duration:
        return values.dt.total_seconds(fractional=True), ""
    if values.dtype == pl.Binary:
        name = codec(dialect.encoding, where)
        try:
            return _decoded(values, name, "replace" if dialect.by_cell else "strict"), ""
        except UnicodeError:
            remedy = "Name their --encoding, export them as text, or leave it out with --drop."
            return empty(len(values)), f"holds bytes that are not {name} text. {remedy}"
    if values.dtype in (pl.Date, pl.Datetime):
        ticks = values.to_physical().cast(pl.Int64)
        days = ticks // _IN_A_DAY.get(getattr(values.dtype, "time_unit", ""), 1)
        # In nanoseconds, the numbers that stand for infinity fall in 1677 and 2262.
        is_date = days.is_between(FIRST_DAY, LAST_DAY) & ticks.is_between(2 - 2**63, 2**63 - 2)
        if not is_date.all():
            dates = values.to_frame().select(pl.when(is_date).then(pl.first())).to_series()
            return dates, "" if dialect.by_cell else _NO_DATE
    return values, ""


def _decoded(values: pl.Series, encoding: str, errors: str) -> pl.Series:
    if encoding == "utf-8":
        with suppress(pl.exceptions.PolarsError):
            return values.cast(pl.String)
    cells = [None if own is None else own.decode(encoding, errors) for own in values.to_list()]
    return pl.Series(cells, dtype=pl.String)
