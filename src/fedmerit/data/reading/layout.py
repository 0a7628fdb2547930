"""A grid of text cells, and finding the table in it: its header, and which lines are data."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import repeat
from statistics import mode
from typing import cast

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.core.errors import InputError, quoted
from fedmerit.data.harmonising import name_key, tidy
from fedmerit.data.reading.cells import Distinct, distinct_among, distinct_cells
from fedmerit.data.reading.declared import Declared
from fedmerit.data.reading.values import read_numbers
from fedmerit.data.settings import Dialect
from fedmerit.data.words import MAYBE_MISSING, MISSING, TOTALS, any_of

HEADER_SEARCH_ROWS = 60
_TOTAL = re.compile(rf"{any_of(TOTALS)}\s*($|[:(])")
_IS_EMPTY = pl.first().fill_null("").str.strip_chars() == ""
_IS_RULED = pl.first().str.contains(r"^\s*[-=]{2,}\s*$").fill_null(True)


@dataclass(frozen=True)
class Grid:
    """Cells before any of them is interpreted.

    Attributes:
        cells: Text columns; null where a line ended early.
        lines: The line or row of the source that each row came from.
        names: The column names, where the format stores them apart from the cells.
        typed: Positions of columns stored as numbers, which need no guess at a decimal mark.
        reading: How the source was read, in a few words for each choice.
        doubts: Guesses that the user should confirm.
        declared: By a column's position.
        texts: For a large file, each column's different cells. `cells` then holds places among them.
    """

    cells: pl.DataFrame
    lines: np.ndarray
    names: tuple[str, ...] = ()
    typed: frozenset[int] = frozenset()
    reading: dict[str, str] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()
    declared: dict[int, Declared] = field(default_factory=dict)
    texts: tuple[pl.Series, ...] = ()

    def column(self, place: int, rows: np.ndarray | None = None) -> pl.Series:
        """As text, and at these `rows` only."""
        own = self.cells.to_series(place)
        own = own if rows is None else own.gather(rows)
        return self.texts[place].gather(own).alias(own.name) if self.texts else own

    def written(self, rows: slice = slice(None)) -> pl.DataFrame:
        """As text."""
        part = replace(self, cells=self.cells[rows])
        if not self.texts:
            return part.cells
        return pl.DataFrame([part.column(place) for place in range(self.cells.width)])

    def row(self, index: int) -> tuple[str | None, ...]:
        cells = self.cells.row(index)
        pairs = zip(self.texts, cells, strict=False)
        return tuple(None if at is None else own[at] for own, at in pairs) or cells

    def distinct(self, place: int) -> Distinct:
        own = self.cells.to_series(place)
        return (
            distinct_among(own.to_numpy(), self.texts[place]) if self.texts else distinct_cells(own)
        )

    def head(self, count: int) -> "Grid":
        return replace(self, cells=self.written(slice(count)), lines=self.lines[:count], texts=())

    @property
    def is_empty(self) -> np.ndarray:
        return _in_every_column(self, repeat(_IS_EMPTY))

    @property
    def filled(self) -> np.ndarray:
        return _count(self.written(), pl.all().str.strip_chars() != "")

    @property
    def lengths(self) -> np.ndarray:
        if not any(column.has_nulls() for column in self.cells):
            return np.full(self.cells.height, self.cells.width)
        return _count(self.cells, pl.all().is_not_null())

    def keep(self, rows: np.ndarray) -> "Grid":
        start, count = int(rows.argmax()) if len(rows) else 0, int(np.count_nonzero(rows))
        is_run = rows[start : start + count].all()
        cells = self.cells.slice(start, count) if is_run else self.cells.filter(rows)
        return replace(self, cells=cells, lines=self.lines[rows])

    def noting(self, doubt: str) -> "Grid":
        return replace(self, doubts=(*self.doubts, doubt))

    def renamed(self, given: tuple[str, ...]) -> "Grid":
        """With the names of --columns in place of stored ones, if as many and all different."""
        fits = len(given) == len(self.names) and not _overlap(self.names, given)
        return replace(self, names=given) if fits else self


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
    _require_short_cells(grid, where)
    if grid.names:
        return grid.renamed(given)
    if (is_empty := grid.is_empty).all():
        raise InputError(f"{where}: it is empty. Export it again.")
    written = grid.keep(~is_empty)
    head = written.head(HEADER_SEARCH_ROWS)
    names, start = _given_header(head, given, where) if given else _find_header(head, expected)
    has_header = not given or (start > 0 and _overlap(head.cells.row(start - 1), given) > 0)
    if titles := start - has_header:
        grid = replace(grid, reading=grid.reading | {"lines above the table": f"{titles} skipped"})
    rows = ~is_empty | (grid.lengths >= len(names)) if dialect.keep_empty_rows else ~is_empty
    rows &= grid.lines > (head.lines[start - 1] if start else 0)
    grid = grid.keep(rows if every_row else rows & (grid.lines <= written.lines[-1]))
    grid = _data_rows(_below_subheaders(grid, names, dialect), names, every_row)
    uneven = grid.lengths < len(names)
    if grid.cells.width > len(names):
        uneven |= ~_in_every_column(grid, repeat(_IS_EMPTY), len(names))
    for row in np.flatnonzero(uneven):
        raise uneven_row(grid.lines[row], grid.lengths[row], len(names), where)
    return replace(grid, cells=grid.cells[:, : len(names)], names=names)


def named_cells(header: Iterable[str | None]) -> tuple[str, ...]:
    """A header's tidy cells, up to the last that has a name."""
    names = [tidy(cell or "") for cell in header]
    while len(names) > 1 and not names[-1]:
        names.pop()
    return tuple(names)


def _data_rows(grid: Grid, names: tuple[str, ...], every_row: bool) -> Grid:
    """Without rulers, repeated headers, totals and footers."""
    extra = _in_every_column(grid, map(pl.first().str.strip_chars().eq_missing, names))
    extra |= _in_every_column(grid, repeat(_IS_RULED))
    footers = _footers(grid, len(names))
    kept = footers & ~extra & (grid.lengths >= len(names)) & every_row
    if kept.any() and (lines := ", ".join(map(str, grid.lines[kept & ~grid.is_empty][:10]))):
        grid = grid.noting(f"Line {lines} looks like a total or a footer, and is kept as a row.")
    extra |= footers & ~kept
    if lines := ", ".join(map(str, grid.lines[extra][:10])):
        doubt = f"Line {lines} was skipped as a total, a footer or a repeated header."
        grid = grid.keep(~extra).noting(doubt)
    last = grid.row(-1) if grid.cells.height and not kept.any() else ()
    if _TOTAL.match(next((tidy(cell).casefold() for cell in last if cell and cell.strip()), "")):
        doubt = "begins like a total, but holds no sums, so it is kept as a row."
        return grid.noting(f"Line {grid.lines[-1]} {doubt}")
    return grid


def _count(cells: pl.DataFrame, condition: pl.Expr) -> np.ndarray:
    return cells.select(pl.sum_horizontal(condition.cast(pl.Int32))).to_series().to_numpy()


def _in_every_column(grid: Grid, conditions: Iterable[pl.Expr], first: int = 0) -> np.ndarray:
    """A condition on `pl.first()` for each column. Only rows that met the earlier ones are tested."""
    rows = np.arange(height := grid.cells.height)
    for place, condition in zip(range(first, grid.cells.width), conditions, strict=False):
        if not len(rows):
            break
        own = grid.column(place, None if len(rows) == height else rows)
        rows = rows[own.to_frame().select(condition).to_series().to_numpy()]
    return np.bincount(rows, minlength=height) > 0


def _overlap(row: Collection[str | None], names: Collection[str]) -> int:
    keys = set(map(name_key, names))
    return len({name_key(cell) for cell in row if cell} & keys) if keys else 0


def _find_header(head: Grid, expected: Collection[str]) -> tuple[tuple[str, ...], int]:
    filled, rows = head.filled, head.cells.rows()
    usual = int(np.median(filled))
    # A header names every column, except perhaps a row index.
    full = np.flatnonzero(filled >= max(usual - 1, min(usual, 2)))
    wide = np.flatnonzero(filled > usual / 2)
    best = max(wide, key=lambda row: _overlap(rows[row], expected))
    header = int(best if _overlap(rows[best], expected) else full[0])
    names = named_cells(rows[header])
    # R leaves out the header cell above its row names.
    if filled[header + 1 :].min(initial=10**6) > 1 and len(rows) > header + 2:
        below = head.lengths[header + 1 :]
        row_names = head.cells[header + 1 :, 0]
        is_index = row_names.str.contains(r"^\d+$").all() and row_names.is_unique().all()
        if is_index and (below == len(names) + 1).all() and filled.max() > len(names):
            names = ("", *names)
    return names, header + 1


def _given_header(head: Grid, given: tuple[str, ...], where: str) -> tuple[tuple[str, ...], int]:
    for index, row in enumerate(head.cells.rows()):
        if _overlap(row, given) > len(given) / 2:
            return _find_header(head, given)[0], index + 1
    usual, filled = mode(head.lengths.tolist()), head.filled
    if usual < len(given) or np.median(filled) > len(given):
        raise WrongWidthError(
            f"{where}: --columns gives {len(given)} names, but its rows have {usual} cells. "
            "Name every column, in the file's order."
        )
    return given, int(np.argmax(filled > min(1, len(given) - 1)))


def _below_subheaders(grid: Grid, names: tuple[str, ...], dialect: Dialect) -> Grid:
    """Survey tools put the questions and their ids under the header, and others units or further names."""
    head = grid.head(HEADER_SEARCH_ROWS).cells.select(pl.all().str.strip_chars().str.to_lowercase())
    ids = np.flatnonzero(_count(head[:2], pl.all().str.starts_with('{"importid"')))
    count = ids[-1] + 1 if len(ids) else 0
    no_word = {*MISSING, *MAYBE_MISSING}
    for rows in (1, 2) if not count and head.height > 10 else ():
        if _count(head[:rows], pl.all().str.contains(r"^\W*\d")).any():
            break
        above_numbers = []
        for name, own in zip(names, head, strict=False):
            missing = sorted(no_word.union(map(str.lower, dialect.of_column("missing", name))))
            below = own[rows:].filter(~own[rows:].is_in(missing))
            if below.str.contains(r"^[-+\d.,]*$").all() and below.str.contains(r"\d").any():
                above_numbers.append(own[rows - 1] not in (None, *missing))
        count = rows if sum(above_numbers) > max(1, len(above_numbers) / 2) else count
    if not count:
        return grid
    doubt = f"Line {' and '.join(map(str, grid.lines[:count]))} was skipped as a further header."
    return grid.keep(np.arange(len(grid.lines)) >= count).noting(doubt)


def _sums_up(cells: pl.DataFrame) -> bool:
    """Whether the last row, which begins with a word such as Sum, could be a total and not a name."""
    sums, means = [], []
    for column in cells:
        found, _ = read_numbers(column.fill_null("").str.strip_chars().str.to_lowercase())
        values = found[found.evident or "point"]
        if np.isfinite(last := values[-1]) and len(above := values[:-1][np.isfinite(values[:-1])]):
            is_sum = np.isclose(last, above.sum(), rtol=0.01) or abs(last) > 2 * np.abs(above).max()
            sums.append(is_sum and (np.count_nonzero(above) > 1 or len(above) < 5))
            means.append(np.isclose(last, above.mean(), rtol=0.01))
    return any(sums) or all(means)


def _footers(grid: Grid, width: int) -> np.ndarray:
    footer = np.zeros(grid.cells.height, bool)
    lengths = grid.lengths
    for row in reversed(range(grid.cells.height)):
        written = [(i, c) for i, c in enumerate(grid.row(row)) if c and c.strip()]
        column, first = written[0] if written else (0, "")
        is_total = (
            _TOTAL.match(tidy(first).casefold())
            and grid.column(column).str.starts_with(first.split(" ")[0]).sum() == 1
        )
        if is_total and len(written) > width / 2 and not _sums_up(grid.written(slice(row + 1))):
            break
        is_remark = (len(written) == 1 or lengths[row] < width) and len(first.split()) > 2
        is_lone_word = first and lengths[row] == 1 < width and not first[0].isdigit()
        if first and not (is_total or is_remark or is_lone_word):
            break
        footer[row] = True
    return footer


def _require_short_cells(grid: Grid, where: str) -> None:
    for index, cells in enumerate(grid.texts or grid.cells):
        if cells.estimated_size() <= limits.CELL_CHARACTERS:
            continue
        if cast(int, cells.str.len_bytes().max() or 0) <= limits.CELL_CHARACTERS:
            continue
        for row in (grid.column(index).str.len_chars() > limits.CELL_CHARACTERS).arg_true():
            name = quoted(grid.names[index]) if grid.names else index + 1
            raise InputError(
                f"{where}, line {grid.lines[row]}, column {name}: a cell is longer than "
                f"the limit of {limits.CELL_CHARACTERS:,} characters. Shorten or remove it."
            )
