"""Reading for differential privacy, where no row may change how another is read, or cause an error.

The header and the user's options fix every convention. Each line and each cell is then read alone.
"""

import codecs
import csv
import re
from dataclasses import replace

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.core.errors import InputError
from fedmerit.data.reading.columns import (
    Column,
    century_of,
    distinct_cells,
    real_values,
    stated_missing,
)
from fedmerit.data.reading.layout import Grid, require_size
from fedmerit.data.reading.values import missing_codes, read_dates, read_each_number
from fedmerit.data.settings import SEPARATORS, Dialect, separator_name
from fedmerit.data.spelling import FLAGS, MAYBE_MISSING, MISSING, name_key, tidy

READING = {"cells": "each read alone"}
_MARKED = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")


def read_lines(content: bytes, dialect: Dialect, where: str) -> Grid:
    """Delimited text, with one row on each line. A line that does not fit the header has no values."""
    marked = (name for name in _MARKED if content.startswith("\ufeff".encode(name)))
    lines = _decoded_lines(content, dialect.encoding or next(marked, None), where)
    separator = SEPARATORS.get(dialect.separator or "", dialect.separator)
    if announced := re.fullmatch(r'"?sep=(.)"?', lines[0]):
        separator, lines[0] = separator or announced[1], ""
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    marks = [separator] if separator else [m for m in SEPARATORS.values() if m != " "]
    for place, (_, line) in enumerate(numbered[:1] if dialect.columns else numbered):
        mark = max(marks, key=lambda mark: len(_cells(line, mark)))
        if names := _header(_cells(line, mark), dialect):
            separator, numbered = mark, numbered[place + 1 :]
            break
    else:
        names, separator = _given_names(dialect, where), separator or ","
    require_size(len(numbered), len(names), where)
    rows = [_fitted(_cells(line, separator), len(names)) for _, line in numbered]
    return Grid(
        pl.DataFrame(rows, {str(i): pl.String for i in range(len(names))}, orient="row"),
        np.array([number for number, _ in numbered], int),
        names=names,
        reading={"format": "text", "separator": separator_name(separator)},
    )


def below_header(grid: Grid, dialect: Dialect, where: str) -> Grid:
    """The grid's rows under their column names. It always has a row, if only an empty one."""
    if grid.names is None:
        rows = grid.cells.head(1) if dialect.columns else grid.cells
        headers = ((place, _header(list(row), dialect)) for place, row in enumerate(rows.rows()))
        place, names = next((found for found in headers if found[1]), (-1, ()))
        names = names or _given_names(dialect, where)
        cells = [_fitted(list(row), len(names)) for row in grid.cells[place + 1 :].rows()]
        grid = replace(
            grid,
            cells=pl.DataFrame(cells, {str(i): pl.String for i in range(len(names))}, orient="row"),
            lines=grid.lines[place + 1 :],
            names=names,
            # A workbook stores its numbers with a point, whatever else is in the column.
            typed=frozenset(range(len(names))),
        )
    elif len(dialect.columns) == len(grid.names) and not _keys(grid.names) & _keys(dialect.columns):
        grid = replace(grid, names=dialect.columns)
    if grid.cells.height:
        return grid
    return replace(grid, cells=grid.cells.clear(1).fill_null(""), lines=np.zeros(1, int))


def read_columns(grid: Grid, dialect: Dialect) -> list[Column]:
    """A cell that could mean two things, and that no option settles, is neither a number nor a date."""
    point_is_usual = dialect.decimal is None and grid.reading.get("separator") != "semicolon"
    return [
        _column(name, written, dialect, point_is_usual or index in grid.typed)
        for index, (name, written) in enumerate(zip(grid.names or (), grid.cells, strict=True))
    ]


def _column(name: str, written: pl.Series, dialect: Dialect, point_is_usual: bool) -> Column:
    codes, cells = distinct_cells(written)
    lower, stated = cells.str.to_lowercase(), stated_missing(name, dialect)
    found, dates = read_each_number(lower)[0], read_dates(lower, century_of(name, dialect))
    numbers = np.where(np.isnan(found.point), found.comma, found.point)
    settled = found.read_as(dialect.decimal) if dialect.decimal else np.nan
    is_plain = point_is_usual & ~lower.str.contains(",", literal=True).to_numpy()
    numbers = np.where(found.two_faced & ~is_plain, settled, numbers)
    flags = lower.str.strip_suffix(".").replace_strict(FLAGS, default=None, return_dtype=pl.String)
    numbers = np.where(np.isnan(numbers), flags.cast(pl.Float64).to_numpy(), numbers)
    days = np.where(np.isnan(dates.day_first), dates.month_first, dates.day_first)
    days = np.where(
        dates.two_faced, dates.read_as(dialect.dates) if dialect.dates else np.nan, days
    )
    real = real_values(name, dialect)
    missing = lower.is_in(sorted((MISSING | stated) - real)).to_numpy() | np.isin(
        numbers, missing_codes(stated)
    )
    blank = missing | lower.is_in(sorted(MAYBE_MISSING - real)).to_numpy()
    return Column(
        name=name,
        codes=codes,
        cells=cells,
        missing=missing,
        missing_word=np.zeros(len(cells), bool),
        blank=blank,
        numbers=np.where(blank | (np.abs(numbers) > limits.MAGNITUDE), np.nan, numbers),
        days=np.where(blank | dates.short_years, np.nan, days),
    )


def _decoded_lines(content: bytes, encoding: str | None, where: str) -> list[str]:
    if encoding is None:
        lines = list(map(_decoded, content.splitlines())) or [""]
    else:
        try:
            lines = re.split(r"\r\n|\r|\n", codecs.decode(content, encoding, "replace"))
        except LookupError:
            raise InputError(
                f"{where}: unknown --encoding {encoding!r}. Try utf-8 or cp1252."
            ) from None
    return [line.removeprefix("\ufeff").replace("\x00", "").rstrip("\x1a") for line in lines]


def _decoded(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip()
    if line.count('"') % 2 and re.search(rf'(^|{re.escape(separator)}) *"', line):
        return []
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _header(cells: list[str], dialect: Dialect) -> tuple[str, ...]:
    """Its names, if this line is the header and not a title."""
    names = list(map(tidy, cells))
    while names and not names[-1]:
        names.pop()
    if dialect.columns:
        return tuple(names) if _keys(tuple(names)) == _keys(dialect.columns) else ()
    return tuple(names) if sum(map(bool, names)) > 1 else ()


def _given_names(dialect: Dialect, where: str) -> tuple[str, ...]:
    if not dialect.columns:
        raise InputError(f"{where}: it has no header. Give --separator or --columns.")
    return dialect.columns


def _keys(names: tuple[str, ...]) -> set[str]:
    return set(map(name_key, names))


def _fitted(cells: list[str], width: int) -> list[str]:
    fits = len(cells) >= width and not any(cell.strip() for cell in cells[width:])
    return cells[:width] if fits else [""] * width
