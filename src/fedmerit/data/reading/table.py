"""One site's table, read from any supported source."""

import hashlib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.core.errors import ContentError, InputError, quoted, suggestion
from fedmerit.data.reading import by_cell, typed
from fedmerit.data.reading.columns import Column, interpret
from fedmerit.data.reading.delimited import decompress, read_delimited
from fedmerit.data.reading.examples import LABEL, Examples, is_dataset, read_examples
from fedmerit.data.reading.layout import Grid, find_table
from fedmerit.data.reading.typed import read_workbook
from fedmerit.data.reading.values import read_implied
from fedmerit.data.settings import Dialect
from fedmerit.data.spelling import name_key

_PACKAGES = {
    "dta": rb"<stata_dta>|[f-s][\x01\x02]\x01",
    "sav": rb"\$FL[23]",
    "xport": rb"HEADER RECORD\*{7}LIB",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
}


@dataclass(frozen=True)
class Table:
    """
    Attributes:
        where: The site and file, as error messages name them.
        columns: By the key of their name.
        persons: A 64-bit hash of each row's `--person`, whose column is then not among the others.
        written: If it was read with `every_row`, each column's cells untouched, under its key.
    """

    where: str
    file: str
    sha256: str
    columns: dict[str, Column]
    lines: np.ndarray
    reading: dict[str, str]
    doubts: tuple[str, ...]
    examples: Examples | None = None
    persons: np.ndarray | None = None
    written: dict[str, pl.Series] | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray | slice) -> "Table":
        columns = {key: column.take(rows) for key, column in self.columns.items()}
        examples = self.examples and self.examples.take(rows)
        persons = None if self.persons is None else self.persons[rows]
        return replace(
            self,
            columns=columns,
            lines=self.lines[rows],
            examples=examples,
            persons=persons,
            written=None,
        )

    def require(self, name: str, option: str) -> Column:
        if name_key(name) not in self.columns:
            raise ContentError(
                f"{self.where}: there is no column {quoted(name)} for {option}. ",
                suggestion(name, (column.name for column in self.columns.values())),
                " If the file has no header, give --columns."
                + " If sites hold different columns about the same people, give --vertical."
                * (option == "--label"),
            )
        return self.columns[name_key(name)]

    def values(
        self, column: Column, as_dates: bool = False, remedy: str = "", implied: bool = False
    ) -> np.ndarray:
        """A number for each row, NaN for a gap. Any other cell is refused, never guessed.

        With `implied`, as for an input, >89 counts as 89 and 1:00:00 as 3600.
        """
        return self.cell_values(column, as_dates, remedy, implied).take(column.codes)

    def cell_values(
        self, column: Column, as_dates: bool = False, remedy: str = "", implied: bool = False
    ) -> np.ndarray:
        """As `values`, for each distinct cell."""
        self.require_sound(column)
        values = column.days if as_dates else column.numbers
        if implied and not as_dates and (np.isnan(values) & ~column.blank).any():
            values = np.where(np.isnan(values) & ~column.blank, read_implied(column.cells), values)
        doubt = column.date_doubt if as_dates else column.number_doubt
        if doubt is not None:
            self.refuse(column, column.codes == doubt.cell, doubt.problem, doubt.cell)
        if (unreadable := column.rows_with(np.isnan(values) & ~column.blank)).any():
            self.refuse(
                column,
                unreadable,
                f"is not a {'date' if as_dates else 'number'}, as this column's values must be "
                f"({unreadable.sum():,} such cells). Correct it, or name it with --missing{remedy}.",
            )
        if (huge := column.rows_with(np.abs(values) > limits.MAGNITUDE)).any():
            self.refuse(column, huge, "is too large. Correct it, or name it with --missing.")
        return values

    def require_sound(self, column: Column) -> None:
        if column.damaged and (rows := np.isin(column.codes, column.damaged)).any():
            self.refuse(column, rows, "holds a NUL or a broken character. Correct the cell.")

    def refuse(
        self, column: Column, rows: np.ndarray, problem: str, cell: int | None = None
    ) -> NoReturn:
        row = int(np.argmax(rows))
        line = f", line {self.lines[row]}" if rows.any() else ""
        raise ContentError(
            f"{self.where}{line}, column {quoted(column.name)}: ",
            quoted(column.cells[int(column.codes[row]) if cell is None else cell]),
            f" {problem}",
        )


def read_table(
    source: Any,
    dialect: Dialect,
    site: str | None = None,
    expected: Collection[str] = (),
    every_row: bool = False,
) -> Table:
    """Read a path, data frame or dataset. `expected` names help to tell the header from title rows.

    With `every_row`, no last row is dropped for being empty or looking like a total.
    """
    if isinstance(source, Table):
        return source
    if is_dataset(source):
        return _read_dataset(source, dialect, site)
    is_frame = typed.is_frame(source)
    if not is_frame and not isinstance(source, str | os.PathLike):
        owner = f"Site {quoted(site)}" if site else "The table"
        raise InputError(
            f"{owner}: give a path, a data frame or a dataset, not a {type(source).__name__}."
        )
    # A path may be known by another name than it is stored under, as an upload is.
    file = "data frame" if is_frame else getattr(source, "name", None) or Path(source).name
    where = "data frame" if is_frame else f"file {quoted(file, 200)}"
    where = f"Site {quoted(site)}, {where}" if site else where[0].upper() + where[1:]
    if is_frame:
        grid = typed.read_frame(source, where)
        content = repr(grid.names).encode() + grid.cells.write_csv().encode()
    else:
        content = _read_bytes(Path(source), where)
        grid = _read_grid(decompress(content, where), dialect, where)
    if dialect.by_cell:
        grid = by_cell.below_header(grid, dialect, where)
        return Table(
            where=where,
            file=file,
            sha256=hashlib.sha256(content).hexdigest(),
            columns=_by_key(by_cell.read_columns(grid, dialect), where),
            lines=grid.lines,
            reading=grid.reading | by_cell.READING,
            doubts=(),
        )
    grid = find_table(grid, dialect, expected, where, every_row)
    if not grid.cells.height:
        raise InputError(
            f"{where}: it has a header but no rows. Export it again, or leave this file out."
        )
    point_is_usual = grid.reading.get("separator") != "semicolon"
    columns, conventions, notes = interpret(
        grid.cells, grid.names or (), grid.typed, dialect, point_is_usual
    )
    unnamed = tuple(
        f"Column {position} has no name, so it is left out."
        for position, column in enumerate(columns, start=1)
        if not name_key(column.name) and not column.missing.all()
    )
    table = Table(
        where=where,
        file=file,
        sha256=hashlib.sha256(content).hexdigest(),
        columns=_by_key(columns, where),
        lines=grid.lines,
        reading=grid.reading | conventions,
        doubts=grid.doubts + unnamed + notes,
    )
    if every_row:
        written = dict(zip(map(name_key, grid.names or ()), grid.cells, strict=True))
        table = replace(table, written=written)
    if grid.lines[0] > 1 and _ends_with_sums(columns):
        if every_row:
            doubt = f"Line {grid.lines[-1]} holds the sums of the rows above, and is kept as a row."
            return replace(table, doubts=(*table.doubts, doubt))
        doubt = f"Line {grid.lines[-1]} was skipped: it holds the sums of the rows above."
        return replace(table.take(np.arange(len(table) - 1)), doubts=(*table.doubts, doubt))
    return table


def each_cell_alone(table: Table, dialect: Dialect) -> Table:
    """For a table that may have been read already, such as one that was cut into sites."""
    if by_cell.READING.items() <= table.reading.items():
        return table
    reading: dict[str, str] = {
        name: table.reading[name] for name in ("format", "separator") if name in table.reading
    }
    grid = Grid(
        pl.DataFrame({key: own.cells.gather(own.codes) for key, own in table.columns.items()}),
        table.lines,
        names=tuple(column.name for column in table.columns.values()),
        typed=frozenset(range(len(table.columns) * (reading.get("format") != "text"))),
        reading=reading,
    )
    columns = _by_key(by_cell.read_columns(grid, dialect), table.where)
    return replace(table, columns=columns, reading=reading | by_cell.READING, doubts=())


def _ends_with_sums(columns: list[Column]) -> bool:
    sums = others = 0
    for column in columns:
        if np.isfinite(last := column.numbers[column.codes[-1]]):
            rows = column.counts - (np.arange(len(column.cells)) == column.codes[-1])
            above, rows = np.nan_to_num(column.numbers)[rows > 0], rows[rows > 0]
            is_sum = rows[above != 0].sum() >= 5 and abs(last) > 2 * np.abs(above).max()
            is_sum = is_sum and bool(np.isclose(rows @ above, last, rtol=1e-3))
            sums, others = sums + int(is_sum), others + int(not is_sum)
    return sums > others or sums >= 2


def _read_dataset(source: Any, dialect: Dialect, site: str | None) -> Table:
    """A dataset is a table of its labels alone, with the examples beside it."""
    where = f"Site {quoted(site)}, dataset" if site else "The dataset"
    examples, labels, digest = read_examples(source, where)
    table = read_table(pl.DataFrame({LABEL: labels}, strict=False), dialect, site)
    reading = {"format": "dataset"} | (by_cell.READING if dialect.by_cell else {})
    return replace(
        table, where=where, file="dataset", sha256=digest, reading=reading, examples=examples
    )


def _read_bytes(path: Path, where: str) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        problem = "does not exist. Check the path"
    except IsADirectoryError:
        problem = "is a folder. Name the files in it"
    except OSError as error:
        problem = f"cannot be read ({error.strerror}). Check the path and its permissions"
    raise ContentError(f"{where}: ", quoted(str(path), 300), f" {problem}.")


def _read_grid(content: bytes, dialect: Dialect, where: str) -> Grid:
    if content.startswith(b"PAR1\x15") or (content[:4] == content[-4:] == b"PAR1"):
        return typed.read_parquet(content, where)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return read_workbook(content, dialect.sheet, where)
    for package, start in _PACKAGES.items():
        if re.match(start, content):
            return typed.read_statistical(content, package, where)
    return (by_cell.read_lines if dialect.by_cell else read_delimited)(content, dialect, where)


def _by_key(columns: list[Column], where: str) -> dict[str, Column]:
    keyed: dict[str, Column] = {}
    for column in columns:
        key = name_key(column.name)
        if key in keyed:
            raise ContentError(
                f"{where}: two columns have the same name, ",
                f"{quoted(keyed[key].name)} and {quoted(column.name)}",
                ". Rename one. If the file has no header, give --columns.",
            )
        if key:
            keyed[key] = column
    return keyed
