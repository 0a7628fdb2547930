"""What the XML of an .xlsx sheet says and the library that reads its values does not."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

from fedmerit.core import limits

_FILLED_CELL = re.compile(rb'[<:]c r="([A-Z]{1,3})(\d{1,7})"[^>/]*>')
_PLACE = rb'<c (?=[^>]*\br="([A-Z]{1,3})(\d{1,7})")'
_FORMULA = re.compile(_PLACE + rb"([^>/]*)>\s*<f\b([^<]*)(?:</f>)?\s*(?:<v\b[^>]*>([^<]*)|(<is>))?")
_CLOCK_FORMATS = ("18", "19", "20", "21", "45", "47")  # Built in: h:mm and its like.
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|am/pm|a/p')


@dataclass(frozen=True, slots=True)
class Formula:
    """
    Attributes:
        row, column: From zero.
        cell: Such as D7.
        stored: None if it has no value.
        is_total: Whether it sums up cells of its own column.
    """

    row: int
    column: int
    cell: str
    stored: bytes | None
    is_total: bool


class SheetXml:
    """
    Attributes:
        asks_for_calculation: Whether its writer asks for formulas to be calculated on opening.
    """

    def __init__(self, archive: zipfile.ZipFile, sheet: str) -> None:
        book = ElementTree.parse(archive.open("xl/workbook.xml"))
        links = ElementTree.parse(archive.open("xl/_rels/workbook.xml.rels")).getroot()
        entries = (own for own in book.findall(".//{*}sheet") if own.get("name") == sheet)
        ids = {value for own in entries for name, value in own.items() if name.endswith("}id")}
        (target,) = (link.attrib["Target"] for link in links if link.get("Id") in ids)
        self._archive, self._path = (
            archive,
            target[1:] if target.startswith("/") else f"xl/{target}",
        )
        asked = (own.get("fullCalcOnLoad") for own in book.findall("{*}calcPr"))
        self.asks_for_calculation = not {"1", "true"}.isdisjoint(asked)

    @classmethod
    def of(cls, content: bytes, sheet: str) -> "SheetXml | None":
        """None for a workbook in another format."""
        archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
        return cls(archive, sheet) if archive and "xl/workbook.xml" in archive.namelist() else None

    def require_bounded(self, where: str) -> None:
        """The library fills the rectangle up to the farthest cell, and aborts if that is too large."""
        cells = 0
        # Counting is quick, and bounds the search for the farthest cell.
        with self._archive.open(self._path) as part:
            while block := part.read(2**24):
                cells += block.count(b"</c>")
                limits.require_within("SHEET_CELLS", cells, where, "Save it as CSV or Parquet.")
        with self._archive.open(self._path) as part:
            columns, last, tail = {b"A"}, 0, b""
            while block := part.read(2**22):
                for letters, row in _FILLED_CELL.findall(tail + block):
                    columns.add(letters)
                    last = max(last, int(row))
                tail = block[-200:]
        widest = max(columns, key=_column)
        remedy = (
            f"Its cells reach column {widest.decode()} and row {last}: delete any stray one there."
        )
        limits.require_within("SHEET_CELLS", (_column(widest) + 1) * last, where, remedy)

    def formulas(self) -> Iterator[Formula]:
        for block in self._blocks():
            found = _FORMULA.findall(block) if b"<f>" in block or b"<f " in block else ()
            for letters, row, attributes, text, value, inline in found:
                # Only the result of a formula of text can be empty.
                has_value = value or inline or b't="str"' in attributes
                summed = re.search(
                    rb"SUBTOTAL\(|\(\$?%b\$?\d+:\$?%b\$?\d+\)" % (letters, letters), text
                )
                cell, stored = (letters + row).decode(), value if has_value else None
                yield Formula(int(row) - 1, _column(letters), cell, stored, bool(summed))

    def clock_cells(self) -> Iterator[tuple[int, int, float]]:
        """The row, column and days of each number whose format shows a time and no date."""
        if not (styles := "|".join(map(str, self._clock_styles())).encode()):
            return
        styled = rb'(?=[^>]*\bs="(?:%b)")(?![^>]*\bt="[^n])[^>/]*>' % styles
        number = rb"\s*(?:<f\b[^<]*(?:</f>)?\s*)?<v>([-+.\deE]+)<"
        for block in self._blocks():
            for letters, row, value in re.findall(_PLACE + styled + number, block):
                yield int(row) - 1, _column(letters), float(value)

    def _clock_styles(self) -> list[int]:
        if "xl/styles.xml" not in self._archive.namelist():
            return []
        styles = ElementTree.parse(self._archive.open("xl/styles.xml"))
        is_clock: dict[str | None, bool] = dict.fromkeys(_CLOCK_FORMATS, True)
        for own in styles.findall("{*}numFmts/{*}numFmt"):
            shown = _LITERAL.sub("", own.get("formatCode", "").lower()).partition(";")[0]
            is_clock[own.get("numFmtId")] = bool(re.fullmatch("[^dy]*[hs][^dy]*", shown))
        used = styles.findall("{*}cellXfs/{*}xf")
        return [place for place, own in enumerate(used) if is_clock.get(own.get("numFmtId"))]

    def _blocks(self) -> Iterator[bytes]:
        """Whole rows, without any prefix of a namespace."""
        with self._archive.open(self._path) as part:
            rest = b""
            while more := part.read(2**22):
                block, end, rest = (rest + more).rpartition(b"row>")
                rest = rest[-(2**24) :]
                yield re.sub(rb"(</?)\w+:", rb"\1", block) if b":c " in block else block + end


def _column(letters: bytes) -> int:
    """
    >>> _column(b"A"), _column(b"AB")
    (0, 27)
    """
    return sum((letter - 64) * 26**place for place, letter in enumerate(letters[::-1])) - 1
