"""Workbooks of Excel and OpenDocument."""

import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Any
from xml.etree import ElementTree

import numpy as np
import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported

from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.data.reading.declared import Declared
from fedmerit.data.reading.layout import Grid, require_size
from fedmerit.data.reading.sheet_xml import Formula, SheetXml
from fedmerit.data.settings import Dialect

_BROKEN_ARCHIVE = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, EOFError)
_LONGEST_DAYS = 10_000  # More is a whole timestamp, of which the format shows only the time.
_ISO_DURATION = re.compile(r"(-?)PT(\d+)H(\d+)M(\d+(?:\.\d+)?)S")
_UNCALCULATED = (
    "has a formula that was never calculated, first in cell {}. "
    "Open the workbook in Excel and save it, or export values in place of formulas."
)
_WRAPPED = (
    "holds times of over 24 hours, which this kind of workbook gives as dates. "
    "Save it as .xlsx, or give its cells the format [h]:mm:ss."
)


def read_workbook(content: bytes, dialect: Dialect, where: str) -> Grid:
    try:
        sheet = _chosen_sheet(content, dialect.sheet, where)
        rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
        merged = []
        with suppress(MergedCellsNotSupported):
            merged = sheet.merged_cell_ranges
        if xml := SheetXml.of(content, sheet.name):
            # The library wraps a negative time, and takes one of over 24 hours for a date.
            for row, place, days in xml.clock_cells():
                if abs(days) < _LONGEST_DAYS:
                    rows[row][place] = round(days * 86_400, 3)
        problems = _empty_uncalculated(rows, xml, dialect.by_cell) if xml else {}
    except (*_BROKEN_ARCHIVE, LookupError, RuntimeError, ValueError, OSError):
        raise InputError(
            f"{where}: it is not a readable workbook; it may be damaged, protected by a "
            "password, or another kind of archive. Save it as .xlsx or CSV."
        ) from None
    if problems and not rows:
        raise InputError(f"{where}: it {next(iter(problems.values()))}")
    # A block's value holds for each of its rows. Across columns it is a title, and stays one cell.
    for (top, left), (bottom, _) in merged:
        for own in rows[top + 1 : bottom + 1] if rows and left < len(rows[0]) else ():
            own[left] = rows[top][left]
    require_size(len(rows), sheet.width, where)
    cells, typed, declared, first = [], set(), {}, (sheet.start or (0, 0))[1]
    for place, column in enumerate(list(zip(*rows, strict=True))[first:]):
        cells.append(pl.Series(str(place), map(_text, column), pl.String))
        words = pl.Series([cell for cell in column if isinstance(cell, str)], dtype=pl.String)
        if not words.str.contains(r"^[^\p{L}]*\d[.,]\d").any():
            typed.add(place)
        is_wrapped = not xml and not dialect.by_cell and _has_long_times(column)
        if problem := _WRAPPED if is_wrapped else problems.get(first + place):
            declared[place] = Declared(problem=problem)
    lines, reading = np.arange(1, len(rows) + 1), {"format": "workbook", "sheet": sheet.name}
    return Grid(pl.DataFrame(cells), lines, (), frozenset(typed), reading, declared=declared)


def _empty_uncalculated(rows: list[list[Any]], xml: SheetXml, by_cell: bool) -> dict[int, str]:
    """Empty the formulas that have no true value, and give the problem of each column with one.

    XlsxWriter stores 0 for them, and asks for a calculation. Excel withdraws that when it saves.
    """
    suspects: dict[int, list[Formula]] = {}
    problems: dict[int, str] = {}
    calculated = set()
    for own in xml.formulas():
        if own.stored is None or (own.stored == b"0" and xml.asks_for_calculation):
            suspects.setdefault(own.column, []).append(own)
        elif not by_cell:
            calculated.add(own.column)
    for place, formulas in suspects.items():
        for own in (own for own in formulas if own.stored is None or place not in calculated):
            if own.row < len(rows) and place < len(rows[0]):
                rows[own.row][place] = ""
            # A total under the table is no row's value.
            if not by_cell and not (own.is_total and own.row >= len(rows) - 1):
                problems.setdefault(place, _UNCALCULATED.format(own.cell))
    return problems


def _has_long_times(column: Sequence[Any]) -> bool:
    """Without the formats, the sign is that its only dates are in a calendar's first year, with times."""
    years = {cell.year for cell in column if isinstance(cell, date)}
    return years in ({1900}, {1904}) and any(isinstance(cell, time | datetime) for cell in column)


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        # How the library gives an OpenDocument time that is no time of day.
        if not (found := _ISO_DURATION.fullmatch(cell)):
            return cell
        sign, hours, minutes, seconds = found.groups()
        return sign + _text(3600 * float(hours) + 60 * float(minutes) + float(seconds))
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
        if xml := SheetXml.of(content, own):
            xml.require_bounded(f"{where}, sheet {quoted(own)}")
        try:
            sheets.append(book.get_sheet_by_name(own, load_merged_cells=True))
        except MergedCellsNotSupported:  # OpenDocument
            sheets.append(book.get_sheet_by_name(own, load_merged_cells=False))
    if len(tables := [sheet for sheet in sheets if sheet.width > 1 and sheet.height > 1]) > 1:
        names = listed(sheet.name for sheet in tables)
        raise InputError(f"{where}: several sheets hold a table ({names}). Name one with --sheet.")
    return (tables or sheets)[0]
