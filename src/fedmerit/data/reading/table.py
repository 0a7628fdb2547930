"""One site's table, read from any supported source."""

import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.core.errors import ContentError, InputError, quoted, suggestion
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading import by_cell, frames, typed
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.delimited import read_delimited
from fedmerit.data.reading.examples import LABEL, Examples, is_dataset, read_examples
from fedmerit.data.reading.interpreting import interpret
from fedmerit.data.reading.layout import Grid, find_table
from fedmerit.data.reading.values import read_implied
from fedmerit.data.settings import Dialect
from fedmerit.data.words import FLAGS

_REPEATED = (
    "two columns have the same name. Rename one in the file, or leave both out with --drop. If the file "
    "has no header, give --columns."
)


@dataclass(frozen=True)
class Table:
    """
    Attributes:
        where: The site and file, as error messages name them.
        columns: By the key of their name.
        persons: A 64-bit hash of each row's `--person`, whose column is then not among the others.
        written: If it was read with `every_row`, each column's cells untouched, under its key.
        later: Which rows `--holdout-after` holds out.
        constants: What `--site-column` says of all these rows. Only a filter can read it.
        elsewhere: The sites of the same file that take no part, and their rows.
        searches: Costly findings, under a hash of what was searched. Tables made from this share them.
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
    later: np.ndarray | None = None
    constants: dict[str, str] = field(default_factory=dict)
    elsewhere: tuple[int, int] = (0, 0)
    searches: dict[bytes, Any] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: np.ndarray | slice) -> "Table":
        return replace(
            self,
            columns={key: column.take(rows) for key, column in self.columns.items()},
            lines=self.lines[rows],
            examples=self.examples and self.examples.take(rows),
            persons=None if self.persons is None else self.persons[rows],
            written=None,
            later=None if self.later is None else self.later[rows],
        )

    def split(self, rows: np.ndarray, sizes: np.ndarray) -> list["Table"]:
        """As `take` of each run of the `rows`, which have these `sizes`."""
        bare, ends = replace(self, columns={}), sizes.cumsum().tolist()
        each = (column.split(rows, sizes) for column in self.columns.values())
        runs = zip([0, *ends], ends, *each, strict=False)
        return [
            replace(bare.take(rows[start:end]), columns=dict(zip(self.columns, own, strict=True)))
            for start, end, *own in runs
        ]

    def with_column(self, column: Column) -> "Table":
        return replace(self, columns=self.columns | {name_key(column.name): column})

    def without(self, name: str) -> "Table":
        others = {key: column for key, column in self.columns.items() if key != name_key(name)}
        return replace(self, columns=others)

    def noting(self, doubt: str) -> "Table":
        return replace(self, doubts=(*self.doubts, doubt))

    def require(self, name: str, option: str) -> Column:
        if column := self.columns.get(name_key(name)):
            return self.usable(column)
        remedy = " If it has another name here, give --rename. If the file has no header, give --columns."
        if option == "--label":
            remedy += " If sites hold different columns about the same people, give --vertical."
        problem = f"{self.where}: there is no column {quoted(name)} for {option}. "
        hint = suggestion(name, (column.name for column in self.columns.values()))
        raise ContentError(problem, hint, remedy)

    def usable(self, column: Column) -> Column:
        if column.declared.problem:
            raise InputError(
                f"{self.where}, column {quoted(column.name)}: {column.declared.problem}"
            )
        return column

    def values(
        self, column: Column, as_dates: bool = False, remedy: str = "", implied: bool = False
    ) -> np.ndarray:
        """A number for each row, NaN where it is missing. Any other cell is refused, never guessed.

        With `implied`, as for an input, >89 counts as 89 and 1:00:00 as 3600.
        """
        return self.cell_values(column, as_dates, remedy, implied).take(column.codes)

    def cell_values(
        self, column: Column, as_dates: bool = False, remedy: str = "", implied: bool = False
    ) -> np.ndarray:
        """As `values`, for each distinct cell."""
        if not as_dates and column.is_regular:
            return column.numbers
        self.require_sound(column)
        values = column.days if as_dates else column.stored_numbers
        if implied and not as_dates and (np.isnan(values) & ~column.blank).any():
            values = np.where(np.isnan(values) & ~column.blank, read_implied(column.cells), values)
        doubt = column.date_doubt if as_dates else column.number_doubt
        if doubt is not None:
            self.refuse(column, column.codes == doubt.cell, doubt.problem, doubt.cell)
        if (unreadable := column.rows_with(np.isnan(values) & ~column.blank)).any():
            problem = (
                f"is not a {'date' if as_dates else 'number'}, as this column's values must be "
                f"({unreadable.sum():,} such cells). Correct it, or name it with --missing{remedy}."
            )
            self.refuse(column, unreadable, problem)
        if (huge := column.rows_with(np.abs(values) > limits.MAGNITUDE)).any():
            self.refuse(column, huge, "is too large. Correct it, or name it with --missing.")
        return values

    def require_sound(self, column: Column) -> None:
        if self.usable(column).damaged and (rows := np.isin(column.codes, column.damaged)).any():
            self.refuse(column, rows, "holds a NUL or a broken character. Correct the cell.")

    def refuse(
        self, column: Column, rows: np.ndarray, problem: str, cell: int | None = None
    ) -> NoReturn:
        row = int(np.argmax(rows))
        line = f", line {self.lines[row]}" if rows.any() else ""
        text = quoted(column.cells[int(column.codes[row]) if cell is None else cell])
        place = f"{self.where}{line}, column {quoted(column.name)}: "
        raise ContentError(place, text, f" {problem}")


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
    is_frame = frames.is_frame(source)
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
        grid = frames.read_frame(source, where, dialect)
        content = repr(grid.names).encode() + grid.written().write_csv().encode()
    else:
        content = _read_bytes(Path(source), where)
        plain = _unpacked(content, where)
        read_text = by_cell.read_lines if dialect.by_cell else read_delimited
        grid = typed.read_typed(plain, dialect, where) or read_text(plain, dialect, where)
    if dialect.by_cell:
        columns, grid = by_cell.interpret(by_cell.below_header(grid, dialect, where), dialect)
    elif (grid := find_table(grid, dialect, expected, where, every_row)).cells.height:
        columns, grid = interpret(grid, dialect)
    else:
        raise InputError(
            f"{where}: it has a header but no rows. Export it again, or leave this file out."
        )
    digest, keyed = hashlib.sha256(content).hexdigest(), _by_key(columns, where, dialect)
    table = Table(where, file, digest, keyed, grid.lines, grid.reading, grid.doubts)
    if every_row:
        written = dict(zip(map(name_key, grid.names), grid.written(), strict=True))
        table = replace(table, written=written)
    if dialect.by_cell or grid.lines[0] == 1 or not _ends_with_sums(columns):
        return table
    last = grid.lines[-1]
    if every_row:
        return table.noting(f"Line {last} holds the sums of the rows above, and is kept as a row.")
    doubt = f"Line {last} was skipped: it holds the sums of the rows above."
    return table.take(np.arange(len(table) - 1)).noting(doubt)


def each_cell_alone(table: Table, dialect: Dialect) -> Table:
    """For a table that may have been read already, such as one that was cut into sites."""
    if by_cell.READING.items() <= table.reading.items():
        return table
    reading = {name: own for name, own in table.reading.items() if name in ("format", "separator")}
    cells = pl.DataFrame({key: own.cells.gather(own.codes) for key, own in table.columns.items()})
    names = tuple(column.name for column in table.columns.values())
    stored = frozenset(() if reading.get("format") == "text" else range(len(names)))
    declared = dict(enumerate(column.declared for column in table.columns.values()))
    columns, grid = by_cell.interpret(
        Grid(cells, table.lines, names, stored, reading, (), declared), dialect
    )
    keyed = dict(zip(table.columns, columns, strict=True))
    return replace(table, columns=keyed, reading=grid.reading, doubts=())


def _ends_with_sums(columns: list[Column]) -> bool:
    sums = others = 0
    for column in columns:
        if np.isfinite(last := column.numbers[column.codes[-1]]):
            if np.count_nonzero(np.abs(column.numbers) >= abs(last) / 2) > 1:
                others += 1
                continue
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


def _unpacked(content: bytes, where: str) -> bytes:
    """The content itself, or what it unpacks to if it is gzip."""
    if not content.startswith(b"\x1f\x8b"):
        return content
    most = min(limits.TEXT_BYTES, max(2**26, 500 * len(content)))
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)
    except (OSError, EOFError, zlib.error):
        raise InputError(f"{where}: the gzip file is damaged. Copy or export it again.") from None
    if len(unpacked) > most:
        raise InputError(
            f"{where}: it unpacks to more than the limit of {most:,} bytes. Save it as Parquet."
        )
    return unpacked


def _by_key(columns: list[Column], where: str, dialect: Dialect) -> dict[str, Column]:
    """A name that two different columns have is refused once it is used."""
    keyed: dict[str, Column] = {}
    for column in (column for column in columns if name_key(column.name)):
        if (first := keyed.setdefault(key := name_key(column.name), column)) is column:
            continue
        if key in FLAGS or not any(map(str.isalpha, key)):
            raise ContentError(
                f"{where}: two columns have the same name, ",
                f"{quoted(first.name)} and {quoted(column.name)}",
                ". Rename one. If the file has no header, give --columns.",
            )
        is_copy = first.cells.equals(column.cells) and np.array_equal(first.codes, column.codes)
        if dialect.by_cell or not is_copy:
            keyed[key] = replace(first, declared=replace(first.declared, problem=_REPEATED))
    return keyed
