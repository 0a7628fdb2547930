"""Reading for differential privacy, where no row may change how another is read, or cause an error.

The header and the user's options fix every convention. Each line and each cell is then read alone.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.core.errors import InputError
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.delimited import Records, decode, stated_separator
from fedmerit.data.reading.interpreting import Candidates
from fedmerit.data.reading.layout import HEADER_SEARCH_ROWS, Grid, named_cells
from fedmerit.data.settings import SEPARATORS, Dialect, separator_name

READING = {"cells": "each read alone"}
_MARKED = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")


def read_lines(content: bytes, dialect: Dialect, where: str) -> Grid:
    """Delimited text, with one row on each line. A line that does not fit the header has no values."""
    marked = (name for name in _MARKED if content.startswith("\ufeff".encode(name)))
    if encoding := dialect.encoding or next(marked, None):
        lines = decode(content, encoding, "replace", where).split("\n")
    else:
        lines = list(map(_decoded, content.splitlines()))
    lines = [line.removeprefix("\ufeff").replace("\x00", "").rstrip("\x1a") for line in lines]
    text, separator = stated_separator("\n".join(lines), dialect)
    lines = [line if line.strip() else "" for line in text.split("\n")]
    marks = [separator] if separator else [m for m in SEPARATORS.values() if m != " "]
    written = [place for place, line in enumerate(lines) if line]
    # With --columns the first line may be a row, and no row may be refused for its width.
    widest = len(dialect.columns) + 1 if dialect.columns else None
    searched = 1 if dialect.columns else HEADER_SEARCH_ROWS
    for place in written[:searched]:
        tried = {mark: Records.one_a_line([lines[place]], mark, where) for mark in marks}
        mark = max(tried, key=lambda mark: tried[mark].lengths[0])
        if names := _header(tried[mark].cells(widest or tried[mark].used[0]).row(0), dialect):
            separator, lines = mark, [""] * (place + 1) + lines[place + 1 :]
            break
    else:
        names, separator = _given_names(dialect, where), separator or ","
    rows = Records.one_a_line(lines, separator, where)
    fits = pl.Series((rows.used <= len(names)) & (rows.lengths >= len(names)))
    cells = rows.cells(len(names)).select(pl.when(fits).then(pl.all()).otherwise(pl.lit("")))
    reading = {"format": "text", "separator": separator_name(separator)}
    return Grid(cells, rows.lines, names, reading=reading)


def below_header(grid: Grid, dialect: Dialect, where: str) -> Grid:
    """The grid's rows under their column names. It always has a row, if only an empty one."""
    if not grid.names:
        rows = grid.cells.rows()
        searched = rows[:1] if dialect.columns else rows
        headers = enumerate(_header(row, dialect) for row in searched)
        place, names = next((found for found in headers if found[1]), (-1, ()))
        names = names or _given_names(dialect, where)
        places = range(len(names))
        fitted = [_fitted(row, len(names)) for row in rows[place + 1 :]]
        cells = pl.DataFrame(fitted, dict.fromkeys(map(str, places), pl.String), orient="row")
        # A workbook stores its numbers with a point, whatever else is in the column.
        lines = grid.lines[place + 1 :]
        grid = replace(grid, cells=cells, lines=lines, names=names, typed=frozenset(places))
    grid = grid.renamed(dialect.columns)
    if grid.cells.height:
        return grid
    return replace(grid, cells=grid.cells.clear(1).fill_null(""), lines=np.zeros(1, int))


def interpret(grid: Grid, dialect: Dialect) -> tuple[list[Column], Grid]:
    """A cell that could mean two things, and that no option settles, is neither a number nor a date."""
    point_is_usual = dialect.decimal is None and grid.reading.get("separator") != "semicolon"
    columns = []
    for index in range(len(grid.names)):
        own = Candidates(grid, index, dialect)
        has_comma = own.lower.str.contains(",", literal=True).to_numpy()
        is_plain = ~has_comma & (point_is_usual or index in grid.typed)
        stated = own.numbers[dialect.decimal] if dialect.decimal else np.nan
        numbers = np.where(own.numbers.two_faced & ~is_plain, stated, own.numbers.either)
        numbers = np.where(np.isnan(numbers), own.flags, numbers)
        stated = own.dates[dialect.dates] if dialect.dates else np.nan
        days = np.where(own.dates.two_faced, stated, own.dates.either)
        days[own.short_years] = np.nan
        column = own.column(numbers, days, dialect.dates)
        column.numbers[np.abs(column.numbers) > limits.MAGNITUDE] = np.nan
        columns.append(column)
    given = {"decimal mark": dialect.decimal, "dates": dialect.dates}
    reading = grid.reading | READING | {name: own for name, own in given.items() if own}
    return columns, replace(grid, reading=reading, doubts=())


def _decoded(line: bytes) -> str:
    """A detector would let one line decide how the others are read."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")


def _header(cells: tuple[str, ...], dialect: Dialect) -> tuple[str, ...]:
    """Its names, if this line is the header and not a title."""
    names = named_cells(cells)
    if dialect.columns:
        return names if set(map(name_key, names)) == set(map(name_key, dialect.columns)) else ()
    return names if sum(map(bool, names)) > 1 else ()


def _given_names(dialect: Dialect, where: str) -> tuple[str, ...]:
    if not dialect.columns:
        raise InputError(f"{where}: it has no header. Give --separator or --columns.")
    return dialect.columns


def _fitted(cells: tuple[str, ...], width: int) -> tuple[str, ...]:
    fits = len(cells) >= width and not any(cell.strip() for cell in cells[width:])
    return cells[:width] if fits else ("",) * width
