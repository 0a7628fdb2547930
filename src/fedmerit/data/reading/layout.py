"""Cells as text, before any of them is interpreted.

Finding the table in a grid: its header, and which lines are data.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import cast

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.core.errors import InputError, quoted
from fedmerit.data.reading.values import read_numbers
from fedmerit.data.settings import Dialect
from fedmerit.data.spelling import MAYBE_MISSING, MISSING, name_key, tidy


@dataclass(frozen=True)
class Grid:
    """
    Attributes:
        cells: Text columns; null where a line ended early.
        lines: The line or row of the source that each row came from.
        names: The column names, where the format stores them apart from the cells.
        typed: Positions of columns stored as numbers, which need no guess at a decimal mark.
        reading: How the source was read, in a few words for each choice.
        doubts: Guesses that the user should confirm.
    """

    cells: pl.DataFrame
    lines: np.ndarray
    names: tuple[str, ...] | None = None
    typed: frozenset[int] = frozenset()
    reading: dict[str, str] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()


def require_size(rows: int, columns: int, where: str) -> None:
    limits.require_within("ROWS", rows, where, "Export fewer.")
    if columns > limits.COLUMNS:
        raise InputError(
            f"{where}: it has {columns:,} columns, and the limit is {limits.COLUMNS:,}. "
            "Export only the columns that the study needs."
        )
    limits.require_within("CELLS", rows * columns, where, "Export fewer rows or columns.")


def uneven_row(line: int, cells: int, columns: int, where: str) -> InputError:
    return InputError(
        f"{where}, line {line}: it has {cells} cells, but the table has {columns} columns. Look for a "
        "cut-off line or a separator in an unquoted cell; if the separator was misread, give --separator."
    )


_HEADER_SEARCH_ROWS = 60
_TOTAL = re.compile(r"(totals?|grand total|sum|summe|gesamt)\s*($|[:(])")


class WrongWidthError(InputError):
    """The names given for a file without a header do not fit its rows."""


def find_table(
    grid: Grid, dialect: Dialect, expected: Collection[str], where: str, every_row: bool = False
) -> Grid:
    """The grid's data rows under their column names; an unnamed column's name is empty.

    Args:
        expected: Names that the header probably holds, which tell it from title rows.
        every_row: Keep last lines that are empty or look like totals, if they have every cell.
    """
    given = dialect.columns
    if not grid.cells.width:
        raise InputError(f"{where}: it is empty. Export it again.")
    _require_short_cells(grid, where)
    if grid.names is not None:
        if given and len(given) == len(grid.names) and not _overlap(grid.names, given):
            return replace(grid, names=given)
        return grid
    whole, grid = grid, _keep(grid, ~_is_empty(grid))
    if not grid.cells.height:
        raise InputError(f"{where}: it is empty. Export it again.")
    names, start = _given_header(grid, given, where) if given else _find_header(grid, expected)
    titles = start - (not given or (start > 0 and _overlap(grid.cells.row(start - 1), given) > 0))
    reading = dict(grid.reading)
    if titles:
        reading["lines above the table"] = f"{titles} skipped"
    above, last = grid.lines[start - 1] if start else 0, grid.lines[-1]
    if dialect.keep_empty_rows:
        grid = _keep(whole, ~_is_empty(whole) | (_lengths(whole) >= len(names)))
    grid = _keep(grid, (grid.lines > above) & ((grid.lines <= last) | every_row))
    grid = _below_subheaders(grid, names, dialect)
    footers, extra = _footers(grid, len(names)), _repeated_headers(grid, names) | _rulers(grid)
    kept = footers & ~extra & (_lengths(grid) >= len(names)) & every_row
    if len(odd := grid.lines[kept & ~_is_empty(grid)]):
        doubt = f"Line {', '.join(map(str, odd[:10]))} looks like a total or a footer, and is kept as a row."
        grid = replace(grid, doubts=(*grid.doubts, doubt))
    extra = extra | (footers & ~kept)
    if extra.any():
        lines = ", ".join(map(str, grid.lines[extra][:10]))
        doubt = f"Line {lines} was skipped as a total, a footer or a repeated header."
        grid = replace(_keep(grid, ~extra), doubts=(*grid.doubts, doubt))
    _require_even_rows(grid, len(names), where)
    last = grid.cells.row(-1) if grid.cells.height and not kept.any() else ()
    if _TOTAL.match(next((tidy(cell).casefold() for cell in last if cell and cell.strip()), "")):
        doubt = (
            f"Line {grid.lines[-1]} begins like a total, but holds no sums, so it is kept as a row."
        )
        grid = replace(grid, doubts=(*grid.doubts, doubt))
    return replace(grid, cells=grid.cells[:, : len(names)], names=names, reading=reading)


def _keep(grid: Grid, rows: np.ndarray) -> Grid:
    return replace(grid, cells=grid.cells.filter(rows), lines=grid.lines[rows])


def _count(cells: pl.DataFrame, condition: pl.Expr) -> np.ndarray:
    return cells.select(pl.sum_horizontal(condition.cast(pl.Int32))).to_series().to_numpy()


def _in_every_column(cells: pl.DataFrame, conditions: Iterable[pl.Expr]) -> np.ndarray:
    """A condition on `pl.first()` for each column. Only rows that met the earlier ones are tested."""
    rows = np.arange(cells.height)
    for column, condition in zip(cells, conditions, strict=False):
        if not len(rows):
            break
        own = column if len(rows) == cells.height else column.gather(rows)
        rows = rows[own.to_frame().select(condition).to_series().to_numpy()]
    return np.bincount(rows, minlength=cells.height) > 0


def _is_empty(grid: Grid) -> np.ndarray:
    return _in_every_column(grid.cells, repeat(pl.first().fill_null("").str.strip_chars() == ""))


def _filled(grid: Grid) -> np.ndarray:
    return _count(grid.cells, pl.all().str.strip_chars() != "")


def _lengths(grid: Grid) -> np.ndarray:
    if not any(column.has_nulls() for column in grid.cells):
        return np.full(grid.cells.height, grid.cells.width)
    return _count(grid.cells, pl.all().is_not_null())


def _overlap(row: Collection[str | None], names: Collection[str]) -> int:
    return len({name_key(cell) for cell in row if cell} & set(map(name_key, names)))


def _find_header(grid: Grid, expected: Collection[str]) -> tuple[tuple[str, ...], int]:
    head = _keep(grid, np.arange(grid.cells.height) < _HEADER_SEARCH_ROWS)
    filled, rows = _filled(head), head.cells.rows()
    usual = int(np.median(filled))
    # A header names every column, except perhaps a row index.
    full = np.flatnonzero(filled >= max(usual - 1, min(usual, 2)))
    wide = np.flatnonzero(filled > usual / 2)
    best = max(wide, key=lambda row: _overlap(rows[row], expected))
    header = int(best if _overlap(rows[best], expected) else full[0])
    names = [tidy(cell) for cell in rows[header] if cell is not None]
    while len(names) > 1 and not names[-1]:
        names.pop()
    # R leaves out the header cell above its row names.
    if filled[header + 1 :].min(initial=10**6) > 1 and len(rows) > header + 2:
        below = _lengths(head)[header + 1 :]
        row_names = head.cells[header + 1 :, 0]
        is_index = row_names.str.contains(r"^\d+$").all() and row_names.is_unique().all()
        if is_index and (below == len(names) + 1).all() and filled.max() > len(names):
            names.insert(0, "")
    return tuple(names), header + 1


def _given_header(grid: Grid, given: tuple[str, ...], where: str) -> tuple[tuple[str, ...], int]:
    rows = grid.cells.head(_HEADER_SEARCH_ROWS).rows()
    for index, row in enumerate(rows):
        if _overlap(row, given) > len(given) / 2:
            return _find_header(grid, given)[0], index + 1
    lengths = _lengths(grid)[:_HEADER_SEARCH_ROWS]
    usual = Counter(lengths.tolist()).most_common(1)[0][0]
    filled = _filled(grid)[:_HEADER_SEARCH_ROWS]
    if usual < len(given) or np.median(filled) > len(given):
        raise WrongWidthError(
            f"{where}: --columns gives {len(given)} names, but its rows have {usual} cells. "
            "Name every column, in the file's order."
        )
    return given, int(np.argmax(filled > min(1, len(given) - 1)))


def _below_subheaders(grid: Grid, names: tuple[str, ...], dialect: Dialect) -> Grid:
    """Survey tools put the questions and their ids under the header, and others the units."""
    head = grid.cells.head(_HEADER_SEARCH_ROWS).select(
        pl.all().str.strip_chars().str.to_lowercase()
    )
    ids = np.flatnonzero(_count(head[:2], pl.all().str.starts_with('{"importid"')))
    count = ids[-1] + 1 if len(ids) else 0
    if not count and head.height > 10 and _count(head[:1], pl.all().str.contains(r"^\W*\d")) == 0:
        above_numbers = [
            own[0]
            not in {
                None,
                *MISSING,
                *MAYBE_MISSING,
                *map(str.lower, dialect.of_column("missing", name)),
            }
            for name, own in zip(names, head, strict=False)
            if own[1:].str.contains(r"^[-+\d.,]*$").all() and own[1:].str.contains(r"\d").any()
        ]
        count = int(sum(above_numbers) > max(1, len(above_numbers) / 2))
    if not count:
        return grid
    doubt = f"Line {' and '.join(map(str, grid.lines[:count]))} was skipped as a further header."
    return replace(_keep(grid, np.arange(len(grid.lines)) >= count), doubts=(*grid.doubts, doubt))


def _sums_up(cells: pl.DataFrame) -> bool:
    """Whether the last row, which begins with a word such as Sum, could be a total and not a name."""
    sums, means = [], []
    for column in cells:
        found = read_numbers(column.fill_null("").str.strip_chars().str.to_lowercase())
        values = found.read_as(found.evident or "point")
        if np.isfinite(last := values[-1]) and len(above := values[:-1][np.isfinite(values[:-1])]):
            sums.append(
                np.isclose(last, above.sum(), rtol=0.01) or abs(last) > 2 * np.abs(above).max()
            )
            sums[-1] &= np.count_nonzero(above) > 1 or len(above) < 5
            means.append(np.isclose(last, above.mean(), rtol=0.01))
    return any(sums) or all(means)


def _repeated_headers(grid: Grid, names: tuple[str, ...]) -> np.ndarray:
    return _in_every_column(grid.cells, map(pl.first().str.strip_chars().eq_missing, names))


def _rulers(grid: Grid) -> np.ndarray:
    is_ruled = pl.first().str.contains(r"^\s*[-=]{2,}\s*$").fill_null(True)
    return _in_every_column(grid.cells, repeat(is_ruled))


def _footers(grid: Grid, width: int) -> np.ndarray:
    footer = np.zeros(grid.cells.height, bool)
    lengths = _lengths(grid)
    for row in reversed(range(grid.cells.height)):
        written = [(i, c) for i, c in enumerate(grid.cells.row(row)) if c and c.strip()]
        column, first = written[0] if written else (0, "")
        alike = grid.cells[:, column].str.starts_with(first.split(" ")[0]).sum()
        is_total = _TOTAL.match(tidy(first).casefold()) and alike == 1
        if is_total and len(written) > width / 2 and not _sums_up(grid.cells[: row + 1]):
            break
        is_remark = (len(written) == 1 or lengths[row] < width) and len(first.split()) > 2
        if not (
            is_total
            or is_remark
            or not first
            or (lengths[row] == 1 < width and not first[0].isdigit())
        ):
            break
        footer[row] = True
    return footer


def _require_even_rows(grid: Grid, width: int, where: str) -> None:
    lengths = _lengths(grid)
    uneven = lengths < width
    if grid.cells.width > width:
        uneven |= ~_is_empty(replace(grid, cells=grid.cells[:, width:]))
    if uneven.any():
        row = int(np.argmax(uneven))
        raise uneven_row(grid.lines[row], lengths[row], width, where)


def _require_short_cells(grid: Grid, where: str) -> None:
    for index, column in enumerate(grid.cells):
        if cast(int, column.str.len_bytes().max() or 0) <= limits.CELL_CHARACTERS:
            continue
        too_long = (column.str.len_chars() > limits.CELL_CHARACTERS).arg_true()
        if len(too_long):
            name = quoted(grid.names[index]) if grid.names else index + 1
            raise InputError(
                f"{where}, line {grid.lines[too_long[0]]}, column {name}: a cell is longer than "
                f"the limit of {limits.CELL_CHARACTERS:,} characters. Shorten or remove it."
            )
