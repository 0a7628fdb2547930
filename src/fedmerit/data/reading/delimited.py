"""From the bytes of delimited text to its cells.

Polars parses them. It tells neither a row's line nor a short row from empty cells, and misreads a
quotation mark out of place, so the text is first made regular (RFC 4180) and measured.
"""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError
from fedmerit.data.reading.layout import Grid, require_size, uneven_row
from fedmerit.data.reading.stored import codec
from fedmerit.data.settings import SEPARATORS, Dialect, separator_name

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = ("cp1252", "iso8859-1")
_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp932", "euc-jp", "gb18030", "cp949")
# A table's few words cannot tell these from cp1252, so they are only ever suggested.
_LOOK_ALIKES = ("cp1250", "cp1254", "cp1257", "mac-roman", "cp850", "koi8-r", "cp874", "big5")
ENCODINGS = (*_WESTERN, *_LOOK_ALIKES, *_SCRIPTS)
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _FIRST_ROWS = 40, 50_000, 2_000
_QUOTED = '"[^"]*(?:""[^"]*)*"'
_DECIMAL = re.compile(r"(?<![^\s;])[-\d.]+,\d+(?![^\s;])")
_QUOTE, _NEWLINE = b'"\n'
# Below this size, loading the compiled loops would take longer than they save.
_SCANNED_BYTES = range(2**22, 2**31)
_PIECE = 2**18
_CONTROL = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")


def read_delimited(content: bytes, dialect: Dialect, where: str) -> Grid:
    """A row's cells are null where its line ended early."""
    encoding = dialect.encoding or _detected(content, where)
    if (
        not dialect.encoding
        and encoding not in _UNICODE
        and dialect.learnt.get("encoding") in ENCODINGS
    ):
        encoding = dialect.learnt["encoding"]
    rows, separator = _records(content, encoding, dialect, where)
    reading = {"format": "text", "separator": separator_name(separator), "encoding": encoding}
    grid = replace(rows.grid(rows.width(len(dialect.columns))), reading=reading)
    if dialect.encoding or encoding in _UNICODE:
        return grid
    doubt = f"Its encoding was guessed as {encoding}. If letters look wrong, give --encoding."
    return grid.noting(doubt)


def _records(content: bytes, encoding: str, dialect: Dialect, where: str) -> tuple["Records", str]:
    """With their separator. Text that is regular already is never decoded, which would copy it twice."""
    is_bare = not (b'"' in content or b"\r" in content or content.startswith((b" ", b"sep=")))
    if encoding == "utf-8" and is_bare and content.endswith(b"\n") and content.isascii():
        start, mark = stated_separator(content[:_SAMPLE_CHARACTERS].decode(), dialect)
        mark = mark or _likeliest_separator(start)
        is_padded = b" " in content and (b"\n " in content or f"{mark} ".encode() in content)
        if mark.isascii() and mark != " " and not is_padded:
            return Records(content, mark, where), mark
    text = decode(content, encoding, "strict", where).rstrip("\0\x1a")
    text, separator = stated_separator(text, dialect)
    separator = separator or _likeliest_separator(text)
    return Records(text, separator, where), separator


def _detected(content: bytes, where: str) -> str:
    is_text = not (b"\0" in content or _CONTROL.search(content, 0, _SAMPLE_CHARACTERS))
    if content and is_text and not content.startswith(BOM_UTF8):
        with suppress(UnicodeError):
            if content.isascii() or content.decode():
                return "utf-8"
    # Imported on use, since it is slow to load.
    import chardet

    known = (*_UNICODE, *_WESTERN, *_SCRIPTS)
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=known, compat_names=False
    )["encoding"]
    if found is None:
        raise InputError(f"{where}: it is not a table. Save it as CSV, Excel or Parquet.")
    return "utf-8" if found == "ascii" else found


def decode(content: bytes, encoding: str, errors: str, where: str) -> str:
    """With every line ended by a line feed alone."""
    try:
        text = content.decode(codec(encoding, where), errors).removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(
            f"{where}: it is not {encoding} text. Save it as UTF-8, or name its --encoding."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def stated_separator(text: str, dialect: Dialect) -> tuple[str, str | None]:
    """The text with any `sep=` line emptied, and the separator that the user or that line gives."""
    separator = SEPARATORS.get(dialect.separator or "", dialect.separator)
    if announced := re.match(r'"?sep=([^"\n])"?(?=\n)', text):
        return text[announced.end() :], separator or announced[1]
    return text, separator


def _likeliest_separator(text: str) -> str:
    r"""The mark that most of the first lines hold, and equally often.

    >>> [_likeliest_separator(t) for t in ("kg, net;y\n1,5;2", "x y\n1,5 2", "x,y\nA 1,5", "x\n1")]
    [';', ' ', ',', ',']
    """
    sample = re.sub(rf"(?<![^\s,;|]){_QUOTED}", "x", text[:_SAMPLE_CHARACTERS].replace("\0", ""))
    seen: dict[str, list[int]] = {mark: [] for mark in SEPARATORS.values()}
    for line in re.findall(r"[^ \n][^\n]*", re.sub(" +", " ", sample))[:_SAMPLE_LINES]:
        # A space or a decimal comma counts only on a line that has no other mark.
        marks = set(_DECIMAL.sub("", line)) & seen.keys() - {" "}
        for mark in marks or set(line.strip()) & seen.keys():
            seen[mark].append(line.strip(" ").count(mark))
    support = {m: len(own) + max(Counter(own).values()) for m, own in seen.items() if own}
    return max(support, key=support.__getitem__, default=",")


class Records:
    """Delimited text without its blank lines. Bytes must be regular already.

    Attributes:
        lines: The line on which each row starts.
        lengths: How many cells each has.
    """

    def __init__(self, text: str | bytes, separator: str, where: str) -> None:
        if isinstance(text, str):
            text = text if text.endswith("\n") else text + "\n"
            text, separator = _without_padding(
                _with_regular_quotes(text, separator, where), separator
            )
            text = text.encode()
        self._content, self._mark, self._where = text, separator, where
        require_size(
            sum(int(np.count_nonzero(own == _NEWLINE)) for _, own in _pieces(text)), 0, where
        )
        lines, lengths, sizes = self._shape(text)
        self._kept = sizes > 1
        self.lines, self.lengths = lines[self._kept], lengths[self._kept]

    @classmethod
    def one_a_line(cls, lines: list[str], separator: str, where: str) -> "Records":
        """No line can affect another: one that leaves a quotation mark open is one empty cell."""
        mark, padding, own = re.escape(separator), " *", pl.Series(lines, dtype=pl.String)
        if separator == " ":
            padding, own = "", own.str.replace_all("\t", " ")
        cell = f'(?:{padding}(?:{_QUOTED}{padding}|[^ "{mark}][^{mark}]*)?)'
        is_closed = own.str.contains(f"^{cell}(?:{mark}{cell})*$")
        return cls(own.set(~is_closed, '""').str.join("\n")[0], separator, where)

    @cached_property
    def used(self) -> np.ndarray:
        """The lengths without the empty cells at a row's end."""
        empty_end = rf'(?:{re.escape(self._mark)}(?:"[ \t]*"|[ \t]*))+\n'
        trimmed = pl.Series([self._content.decode()]).str.replace_all(empty_end, "\n")
        return self._shape(trimmed.cast(pl.Binary)[0])[1][self._kept]

    def width(self, least: int) -> int:
        """That of the first rows, so that a stray line of separators costs nothing."""
        first = self._content[: self._content.index(b"\n")].decode()
        if first.rpartition(self._mark)[2].strip('" \t') and self.lengths.max() == self.lengths[0]:
            return max(least, self.lengths[0])
        width = self.used[:_FIRST_ROWS].max(initial=max(1, least))
        for row in np.flatnonzero(self.used > width):
            raise uneven_row(self.lines[row], self.lengths[row], width, self._where)
        return width

    def grid(self, width: int) -> Grid:
        if len(self._content) not in _SCANNED_BYTES:
            return Grid(self.cells(width), self.lines)
        from fedmerit.data.reading.scanning import scanned

        require_size(len(self._kept), width, self._where)
        places, texts = scanned(self._content, self._mark, len(self.lines), width)
        return Grid(self._ended(places), self.lines, texts=texts)

    def cells(self, width: int) -> pl.DataFrame:
        """The first so many of each row; null where it ended early."""
        require_size(len(self._kept), width, self._where)
        # A first row of our own sets the width, and keeps x^2 from being taken for compressed data.
        cells = pl.read_csv(
            self._mark.join(['""'] * width).encode() + b"\n" + self._content,
            has_header=False,
            separator=self._mark,
            schema=dict.fromkeys(map(str, range(width)), pl.String),
            empty_string_is_null=False,
            truncate_ragged_lines=True,
        )
        return self._ended(cells[1:] if self._kept.all() else cells[1:].filter(self._kept))

    def _ended(self, cells: pl.DataFrame) -> pl.DataFrame:
        short = range(self.lengths.min(initial=cells.width), cells.width)
        ended = [pl.when(pl.Series(self.lengths > place)).then(str(place)) for place in short]
        return cells.with_columns(ended) if ended else cells

    def _shape(self, content: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first line of each row, its number of cells, and its bytes."""
        found, lines, cells, is_inside = [], 0, 0, False
        for start, piece in _pieces(content):
            ends, is_mark = np.flatnonzero(piece == _NEWLINE), piece == ord(self._mark)
            last_lines, lines = lines + 1 + np.arange(len(ends)), lines + len(ends)
            if len(quotes := np.flatnonzero(piece == _QUOTE)) or is_inside:
                runs = np.diff(quotes, prepend=0, append=len(piece))
                outside = np.repeat(np.arange(len(runs)) & 1 == is_inside, runs)
                ends, last_lines = ends[outside[ends]], last_lines[outside[ends]]
                is_mark, is_inside = is_mark & outside, not outside[-1]
            marks = np.add.reduceat(is_mark.view(np.uint8), np.append(0, ends), dtype=np.uint32)
            marks = cells + marks.cumsum(dtype=int)
            found.append([last_lines, marks[:-1], start + 1 + ends])
            cells = marks[-1]
        last_lines, lengths, sizes = np.hstack(found)
        return (
            np.append(0, last_lines[:-1]) + 1,
            np.diff(lengths, prepend=0) + 1,
            np.diff(sizes, prepend=0),
        )


def _pieces(content: bytes) -> Iterator[tuple[int, np.ndarray]]:
    """Small enough for the processor's cache, with where each starts."""
    whole = np.frombuffer(content, np.uint8)
    return ((start, whole[start : start + _PIECE]) for start in range(0, len(whole), _PIECE))


def _with_regular_quotes(text: str, separator: str, where: str) -> str:
    """No spaces around a quoted cell, and a cell such as 5'10" quoted."""
    end, padding = re.escape(separator) + "\n", " *"
    if separator == " ":
        text, padding = text.replace("\t", " "), ""
    regular = rf'\A(?:(?:{_QUOTED}|[^"{end}]*)[{end}])*\z'
    if '"' not in text or pl.Series([text]).str.contains(regular)[0]:
        return text

    def repaired(found: re.Match[str]) -> str:
        if found[1] or not (cell := found[2].lstrip(" ")).startswith('"'):
            return found[1] or '"' + cell.replace('"', '""') + '"'
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(
            f"{where}, line {line}: a quotation mark is not closed where its cell ends. "
            "Correct the line, or export the file again."
        )

    whole, stray = f"{padding}({_QUOTED}){padding}(?=[{end}])", f'([^"{end}]*"[^{end}]*)'
    return re.sub(f"(?<![^{end}])(?:{whole}|{stray})", repaired, text)


def _without_padding(text: str, separator: str) -> tuple[str, str]:
    """No spaces before a cell, and a separator of one byte, which is also given."""
    mark, escaped = separator if separator.isascii() else "\x1f", re.escape(separator)
    is_padded = " " in text and pl.Series([text]).str.contains(f"(^|[\n{escaped}]) ")[0]
    if mark == separator != " " and not is_padded:
        return text, mark
    pieces = text.split('"')
    outside = re.sub("\n +", "\n", '"'.join(pieces[::2]).lstrip(" "))
    outside = re.sub(f"{escaped} +", separator.replace("\\", r"\\"), outside)
    if separator == " ":
        outside = outside.replace(" \n", "\n")
    pieces[::2] = outside.replace(separator, mark).split('"')
    return '"'.join(pieces), mark
