"""From sources that store types to cells: data frames, Parquet, workbooks, Stata, SPSS and SAS."""

import io
import re
import zipfile
import zlib
from contextlib import suppress
from datetime import time, timedelta
from functools import partial
from typing import Any
from xml.etree import ElementTree

import numpy as np
import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.layout import Grid, require_size
from fedmerit.data.settings import Dialect

_FILLED_CELL = re.compile(rb'[<:]c r="([A-Z]{1,3})(\d{1,7})"[^>/]*>')
_BROKEN_ARCHIVE = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, EOFError)
_PACKAGES = {
    "dta": rb"<stata_dta>|[f-s][\x01\x02]\x01",
    "sav": rb"\$FL[23]",
    "xport": rb"HEADER RECORD\*{7}LIB",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
}


def is_frame(source: object) -> bool:
    is_pandas = hasattr(source, "iloc") and hasattr(source, "columns")
    return is_pandas or isinstance(source, pl.DataFrame | pl.LazyFrame)


def read_frame(frame: Any, where: str, format_name: str = "data frame") -> Grid:
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    names = tuple(map(_sound, frame.columns))
    require_size(len(frame), len(names), where)
    columns = [_column(frame, place) for place in range(len(names))]
    cells = pl.DataFrame({str(i): _as_text(own, names[i], where) for i, own in enumerate(columns)})
    typed = (i for i, c in enumerate(columns) if c.dtype.is_numeric() or c.dtype == pl.Duration)
    grid = Grid(cells, np.arange(len(frame)) + 1, names, frozenset(typed), {"format": format_name})
    levels = {str(n) for n in getattr(getattr(frame, "index", None), "names", ()) if n is not None}
    if unused := listed(sorted(levels - set(names))):
        return grid.noting(f"Its index {unused} is left out. To use it, give frame.reset_index().")
    return grid


def frame_column(frame: Any, key: str) -> pl.Series:
    """The column whose name has that key, in its own type."""
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    return _column(frame, [name_key(str(name)) for name in frame.columns].index(key))


def read_typed(content: bytes, dialect: Dialect, where: str) -> Grid | None:
    """None if the content is in none of these formats."""
    if content.startswith(b"PAR1\x15") or (content[:4] == content[-4:] == b"PAR1"):
        return _read_parquet(content, where)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _read_workbook(content, dialect.sheet, where)
    package = next((name for name, start in _PACKAGES.items() if re.match(start, content)), None)
    return _read_statistical(content, package, where) if package else None


def _read_parquet(content: bytes, where: str) -> Grid:
    try:
        lazy = pl.scan_parquet(content)
        require_size(lazy.select(pl.len()).collect().item(), len(lazy.collect_schema()), where)
        frame = lazy.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise InputError(f"{where}: the Parquet file is damaged. Export it again.") from None
    return read_frame(frame.select(pl.exclude("^__index_level_.*$")), where, "Parquet")


def _read_statistical(content: bytes, package: str, where: str) -> Grid:
    """Declared missing codes are missing values. A column takes its labels if every value has one."""
    import pyreadstat

    read = partial(getattr(pyreadstat, f"read_{package}"), output_format="polars")
    try:
        _, about = read(io.BytesIO(content), metadataonly=True)
        require_size(about.number_rows or 0, about.number_columns, where)
        frame, about = read(io.BytesIO(content))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError):
        raise InputError(f"{where}: the {package} file is damaged. Export it again.") from None
    for name, labels in about.variable_value_labels.items():
        if (values := frame[name].drop_nulls().unique().to_list()) and set(values) <= labels.keys():
            words = frame[name].replace_strict({v: labels[v] for v in values}, default=None)
            frame = frame.with_columns(words)
    return read_frame(frame, where, package)


def _column(frame: Any, place: int) -> pl.Series:
    if isinstance(frame, pl.DataFrame):
        return frame.to_series(place)
    column = frame.iloc[:, place]
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iufb":
        return pl.Series(column.to_numpy())
    if column.dtype.kind == "m":
        return pl.Series(column.dt.total_seconds().to_numpy(float, na_value=np.nan))
    if column.dtype.kind == "f":
        return pl.Series(column.to_numpy(f"f{column.dtype.itemsize}", na_value=np.nan))
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    return pl.Series([None if empty else _sound(own) for own, empty in pairs], dtype=pl.String)


def _sound(value: object) -> str:
    """Half of a surrogate pair becomes a NUL, and so a damaged cell."""
    text = str(value)
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "?\0?", text)


def _as_text(column: pl.Series, name: str, where: str) -> pl.Series:
    if column.dtype.is_nested() or column.dtype == pl.Object:
        raise InputError(
            f"{where}: column {quoted(name)} holds lists or objects. "
            "Remove it, or spread it over plain columns."
        )
    if column.dtype == pl.Duration:
        column = column.dt.total_milliseconds() / 1000
    if column.dtype == pl.Binary:
        column = column.bin.encode("hex")
    return column.cast(pl.String).fill_null("")


def _read_workbook(content: bytes, name: str | None, where: str) -> Grid:
    try:
        sheet = _chosen_sheet(content, name, where)
        rows, merged = sheet.to_python(skip_empty_area=False), []
        with suppress(MergedCellsNotSupported):
            merged = sheet.merged_cell_ranges
    except (*_BROKEN_ARCHIVE, LookupError, RuntimeError, ValueError, OSError):
        raise InputError(
            f"{where}: it is not a readable workbook; it may be damaged, protected by a "
            "password, or another kind of archive. Save it as .xlsx or CSV."
        ) from None
    # A block's value holds for each of its rows. Across columns it is a title, and stays one cell.
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1] if rows and left < len(rows[0]) else ():
            row[left] = rows[top][left]
    require_size(len(rows), sheet.width, where)
    cells, typed = [], set()
    for place, column in enumerate(list(zip(*rows, strict=True))[(sheet.start or (0, 0))[1] :]):
        cells.append(pl.Series(str(place), map(_text, column), pl.String))
        words = pl.Series([cell for cell in column if isinstance(cell, str)], dtype=pl.String)
        if not words.str.contains(r"^[^\p{L}]*\d[.,]\d").any():
            typed.add(place)
    reading = {"format": "workbook", "sheet": sheet.name}
    return Grid(pl.DataFrame(cells), np.arange(1, len(rows) + 1), (), frozenset(typed), reading)


def _text(cell: Any) -> str:
    if isinstance(cell, time):
        cell = timedelta(0, cell.second, cell.microsecond, 0, cell.minute, cell.hour)
    cell = cell.total_seconds() if isinstance(cell, timedelta) else cell
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def _chosen_sheet(content: bytes, name: str | None, where: str) -> CalamineSheet:
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    if name is not None and name not in book.sheet_names:
        raise InputError(
            f"{where}: it has no sheet {quoted(name)}. {suggestion(name, book.sheet_names)}"
        )
    sheets = []
    for own in book.sheet_names if name is None else [name]:
        _require_bounded(content, own, f"{where}, sheet {quoted(own)}")
        try:
            sheets.append(book.get_sheet_by_name(own, load_merged_cells=True))
        except MergedCellsNotSupported:  # OpenDocument
            sheets.append(book.get_sheet_by_name(own, load_merged_cells=False))
    if len(tables := [sheet for sheet in sheets if sheet.width > 1 and sheet.height > 1]) > 1:
        names = listed(sheet.name for sheet in tables)
        raise InputError(f"{where}: several sheets hold a table ({names}). Name one with --sheet.")
    return (tables or sheets)[0]


def _require_bounded(content: bytes, sheet: str, where: str) -> None:
    """The library fills the rectangle up to the farthest cell, and aborts if that is too large."""
    archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
    if archive is None or "xl/workbook.xml" not in archive.namelist():
        return
    book = ElementTree.parse(archive.open("xl/workbook.xml"))
    links = ElementTree.parse(archive.open("xl/_rels/workbook.xml.rels")).getroot()
    entries = (own for own in book.findall(".//{*}sheet") if own.get("name") == sheet)
    ids = {value for own in entries for name, value in own.items() if name.endswith("}id")}
    (target,) = (link.attrib["Target"] for link in links if link.get("Id") in ids)
    path, cells = target[1:] if target.startswith("/") else f"xl/{target}", 0
    # Counting is quick, and bounds the search for the farthest cell.
    with archive.open(path) as part:
        while block := part.read(2**24):
            cells += block.count(b"</c>")
            limits.require_within("SHEET_CELLS", cells, where, "Save it as CSV or Parquet.")
    with archive.open(path) as part:
        columns, last, tail = {b"A"}, 0, b""
        while block := part.read(2**22):
            for letters, row in _FILLED_CELL.findall(tail + block):
                columns.add(letters)
                last = max(last, int(row))
            tail = block[-200:]
    widest = max(columns, key=lambda letters: (len(letters), letters))
    width = sum((letter - 64) * 26**place for place, letter in enumerate(widest[::-1]))
    remedy = f"Its cells reach column {widest.decode()} and row {last}: delete any stray one there."
    limits.require_within("SHEET_CELLS", width * last, where, remedy)
