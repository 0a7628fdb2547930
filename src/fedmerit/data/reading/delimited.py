"""From a file's bytes to its text.

From delimited text to cells.
"""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import islice, zip_longest

import chardet
import numpy as np
import polars as pl
from clevercsv import Detector

from fedmerit.core import limits
from fedmerit.core.errors import InputError
from fedmerit.data.reading.layout import Grid, require_size, uneven_row
from fedmerit.data.settings import SEPARATORS, Dialect, separator_name

_EVIDENT = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# One Latin code page: a table's few words cannot tell them apart.
_LATIN = ("cp1252", "iso8859-1")
_OTHER_SCRIPTS: tuple[str, ...] = ("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874")
_OTHER_SCRIPTS += ("cp932", "euc-jp", "gb18030", "big5", "cp949")
ENCODINGS = (*_LATIN, "cp1250", "cp1254", "cp1257", "mac-roman", "cp850", *_OTHER_SCRIPTS)
# Accents stand among plain letters; other scripts fill whole words.
_FOREIGN_WORD = re.compile(rb"[\x80-\xff](?:[\x80-\xff]{2}|(?<![A-Za-z].)[\x80-\xff](?![A-Za-z]))")


def decompress(content: bytes, where: str) -> bytes:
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


def decode(content: bytes, encoding: str | None, where: str) -> tuple[str, str, bool]:
    """The text, its encoding, and whether that encoding is a guess."""
    # Digits would drown the few words that tell encodings apart. Wide encodings have zero bytes.
    words = () if content.isascii() else re.findall(rb"[\x80-\xff][^\0-\x3f]*", content)
    sample = content if b"\0" in content[:100] or not words else b" ".join(dict.fromkeys(words))
    known = _EVIDENT + _LATIN + _OTHER_SCRIPTS * bool(words and _FOREIGN_WORD.search(content))
    found = (
        encoding or chardet.detect(sample, include_encodings=known, compat_names=False)["encoding"]
    )
    if found is None:
        raise InputError(f"{where}: it is not a table. Save it as CSV, Excel or Parquet.")
    try:
        text = content.decode(found := "utf-8" if found == "ascii" else found)
    except LookupError:
        raise InputError(f"{where}: unknown --encoding {found!r}. Try utf-8 or cp1252.") from None
    except UnicodeError:
        raise InputError(
            f"{where}: it is not {found} text. Save it as UTF-8, or name its --encoding."
        ) from None
    return (
        text.removeprefix("\ufeff").rstrip("\0\x1a"),
        found,
        not encoding and found not in _EVIDENT,
    )


_SAMPLE_LINES, _SAMPLE_CHARACTERS, _CHUNK_ROWS = 40, 50_000, 2_000


def read_delimited(content: bytes, dialect: Dialect, where: str) -> Grid:
    """A row's cells are null where its line ended early."""
    text, encoding, guessed = decode(content, dialect.encoding, where)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    separator = SEPARATORS.get(dialect.separator or "", dialect.separator)
    if announced := re.match(r'"?sep=([^"\n])"?\n', text):
        separator, text = separator or announced[1], text[announced.end() - 1 :]
    separator = separator or _detect_separator(text)
    cells, lines = _full_rows(text, separator, where) or _any_rows(
        text, separator, len(dialect.columns), where
    )
    doubt = f"Its encoding was guessed as {encoding}. If letters look wrong, give --encoding."
    reading = {"format": "text", "separator": separator_name(separator), "encoding": encoding}
    return Grid(cells, lines, reading=reading, doubts=(doubt,) * guessed)


def _full_rows(text: str, separator: str, where: str) -> tuple[pl.DataFrame, np.ndarray] | None:
    """Polars is ten times as fast, but tells neither a row's line nor a short row from empty cells.

    So it reads only text whose every line is a whole row, under a header that names the last column.
    """
    header = text[: text.find("\n") + 1].split(separator)
    if (
        separator not in (",", ";", "|", "\t")
        or text.startswith("\ufeff")
        or len(header) < 2
        or not header[-1].strip().strip('"').strip()
    ):
        return None
    # A first line to skip keeps Polars from taking a header such as x^2 for compressed data.
    content = b"\n" + text.encode() + b"\n" * (not text.endswith("\n"))
    marks = content.translate(None, bytes(set(range(256)) - {ord(separator), ord("\n")}))[1:]
    rows = len(marks) // len(header)
    if marks != f"{separator * (len(header) - 1)}\n".encode() * rows:
        return None
    if '"' in text or " " in text:
        cell = f'(?:"[^"\n{separator}]*"|[^ "\n{separator}][^"\n{separator}]*|)'
        if not pl.Series([text]).str.contains(rf"\A(?:{cell}[\n{separator}])*{cell}\z")[0]:
            return None
    require_size(rows, len(header), where)
    cells = pl.read_csv(
        content,
        has_header=False,
        skip_lines=1,
        separator=separator,
        schema=dict.fromkeys(map(str, range(len(header))), pl.String),
        empty_string_is_null=False,
    )
    return cells, np.arange(1, rows + 1)


def _any_rows(text: str, separator: str, width: int, where: str) -> tuple[pl.DataFrame, np.ndarray]:
    records = _records(text, separator, where)
    chunks, lines = [pl.DataFrame()], list[int]()
    while chunk := list(islice(records, _CHUNK_ROWS)):
        # The first rows set the width, so that a stray line of separators costs nothing.
        for line, row in ((line, row) for line, row in chunk if any(map(str.strip, row[width:]))):
            if lines:
                raise uneven_row(line, len(row), width, where)
            width = max(place for place, cell in enumerate(row, start=1) if cell.strip())
        lines += [line for line, _ in chunk]
        require_size(len(lines), width, where)
        columns = islice(zip_longest(*(row for _, row in chunk)), max(1, width))
        chunks.append(
            pl.DataFrame([pl.Series(str(i), own, pl.String) for i, own in enumerate(columns)])
        )
    return pl.concat(chunks, how="diagonal", rechunk=True), np.array(lines)


def _detect_separator(text: str) -> str:
    lines = re.findall(r"\S[^\n]*", text[:_SAMPLE_CHARACTERS].replace("\0", ""))
    sample = re.sub(" +", " ", "\n".join(lines[:_SAMPLE_LINES]))
    found = Detector().detect(sample, SEPARATORS.values()) if sample else None
    return found.delimiter if found and found.delimiter else ","


def _records(text: str, separator: str, where: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the line on which it starts."""
    mark = re.escape(separator)
    if separator == " ":
        text = re.sub(r"(?m)^ +|(?<! ) +$", "", text.replace("\t", " "))
    elif '" ' in text:
        # The strict reader finds unclosed quotes, but would also refuse spaces after a closed one.
        text = re.sub(rf'(?<=[^"\n{mark}])" +(?={mark}|\n)', '"', text)
    # StringIO would copy the text at four bytes a character.
    source = (found[0] for found in re.finditer(r"[^\n]+\n?|\n", text))
    reader, line = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if row:
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        problem = "a quotation mark is not closed where its cell ends"
        if "field limit" in str(error):
            problem = f"a cell is longer than the limit of {limits.CELL_CHARACTERS:,} characters"
        raise InputError(
            f"{where}, line {line}: {problem}. Correct the line, or export the file again."
        ) from None
