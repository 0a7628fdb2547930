"""Cutting a large text into cells and finding each column's distinct ones, in two compiled passes.

Most cells repeat, so no string is made until it is known to be new.
"""

from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.runtime import compiled

_QUOTE, _NEWLINE, _RETURN = b'"\n\r'
# A cell's key is its length and then its bytes. That of a longer cell is negative, and gives its place.
_SHORT, _LONG, _PLACE = 7, -(2**63), 2**32 - 1
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scanned(
    content: bytes, mark: str, rows: int, width: int
) -> tuple[pl.DataFrame, tuple[pl.Series, ...]]:
    """Each cell's place among its column's texts, and those. A short row gets empty cells.

    For regular text of under 2 GB, without carriage returns.
    """
    text, keys = np.frombuffer(content, np.uint8), np.zeros((width, rows), np.int64)
    _cut(text, ord(mark), keys)
    places, texts = {}, []
    for column, own in enumerate(keys):
        places[str(column)], joined = _numbered(text, own)
        written = str(joined[:-1].data, "utf-8")
        cells = pl.Series([written]).str.split("\r")[0]
        texts.append(cells.str.replace_all('""', '"', literal=True) if '"' in written else cells)
    return pl.DataFrame(places), tuple(texts)


@compiled
def _cut(text: np.ndarray, mark: int, keys: np.ndarray) -> None:
    """Into `[columns, rows]`, without blank lines and without the marks around a quoted cell."""
    key: Any
    at, row, column = 0, 0, 0
    while at < len(text) and row < keys.shape[1]:
        start, key, byte = at, 0, np.int64(text[np.uint64(at)])
        is_quoted = is_inside = byte == _QUOTE
        if is_quoted:
            at, start, byte = at + 1, at + 1, np.int64(text[at + 1])
        while is_inside or (byte != mark and byte != _NEWLINE):
            is_inside ^= byte == _QUOTE
            key, at = key << 8 | byte, at + 1
            byte = np.int64(text[np.uint64(at)])
        length, key = at - start - is_quoted, key >> 8 * is_quoted
        if byte != _NEWLINE or column or at > start:
            if column < len(keys):
                short = length << 56 | key & (2**56 - 1)
                keys[column, row] = short if length <= _SHORT else _LONG | length << 32 | start
            row, column = (row + 1, 0) if byte == _NEWLINE else (row, column + 1)
        at += 1


@compiled
def _numbered(text: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, and the cells that they stand for, each ended by a carriage return."""
    codes = np.empty(len(keys), np.int32)
    firsts, hashes = np.empty(len(keys), np.int64), np.empty(len(keys), np.uint64)
    table, shift, count, size = np.full(2**12, -1, np.int32), 52, 0, 0
    for row in range(len(keys)):
        key, hashed = keys[row], np.uint64(keys[row])
        if key < 0:
            hashed = np.uint64(0)
            for at in range(key & _PLACE, (key & _PLACE) + ((key ^ _LONG) >> 32)):
                hashed = hashed * np.uint64(257) + text[np.uint64(at)]
        hashed *= _GOLDEN
        hashed = (hashed ^ hashed >> np.uint64(32)) * _GOLDEN
        slot = np.int64(hashed >> np.uint64(shift))
        code = table[slot]
        while code >= 0 and firsts[code] != key:
            if key < 0 and hashes[code] == hashed and firsts[code] >> 32 == key >> 32:
                own, other, differ = key & _PLACE, firsts[code] & _PLACE, 0
                for at in range((key ^ _LONG) >> 32):
                    differ |= text[np.uint64(own + at)] ^ text[np.uint64(other + at)]
                if not differ:
                    break
            slot = (slot + 1) & (len(table) - 1)
            code = table[slot]
        if code >= 0:
            codes[row] = code
            continue
        table[slot] = codes[row] = count
        firsts[count], hashes[count] = key, hashed
        count, size = count + 1, size + 1 + (key >> 56 if key >= 0 else (key ^ _LONG) >> 32)
        if 4 * count > len(table):
            table, shift = np.full(4 * len(table), -1, np.int32), shift - 2
            for known in range(count):
                slot = np.int64(hashes[known] >> np.uint64(shift))
                while table[slot] >= 0:
                    slot = (slot + 1) & (len(table) - 1)
                table[slot] = known
    joined, end = np.empty(size, np.uint8), 0
    for key in firsts[:count]:
        length = key >> 56 if key >= 0 else (key ^ _LONG) >> 32
        for at in range(length):
            if key >= 0:
                joined[end + at] = key >> 8 * (length - 1 - at)
            else:
                joined[end + at] = text[(key & _PLACE) + at]
        joined[end + length], end = _RETURN, end + length + 1
    return codes, joined
