"""What a Parquet file says of its columns and Polars does not pass on.

The order of categories is only in a column's dictionary page, which the footer locates (Thrift's
compact protocol). Descriptions are in the Arrow schema (a FlatBuffer).
"""

import io
import struct
from dataclasses import dataclass
from typing import Any

import polars as pl

_TRUE, _FALSE, _BYTE, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = (
    1,
    2,
    3,
    5,
    6,
    7,
    8,
    9,
    10,
    12,
)
_BYTE_ARRAY, _DICTIONARY_PAGE, _RLE, _UUID = 6, 2, 3, 14


@dataclass(frozen=True)
class ArrowField:
    is_dictionary: bool
    metadata: dict[str, str]


def arrow_fields(message: bytes) -> dict[str, ArrowField]:
    """By name. The numbers are those of the fields in Arrow's Message.fbs and Schema.fbs."""
    data = message[8:] if message.startswith(b"\xff" * 4) else message[4:]

    def number(form: str, at: int) -> int:
        return struct.unpack_from(form, data, at)[0]

    def child(table: int, index: int) -> int:
        """Zero if it is absent."""
        slots = table - number("<i", table)
        at = number("<H", slots + 4 + 2 * index) if 4 + 2 * index < number("<H", slots) else 0
        return at and table + at + number("<I", table + at)

    def tables(vector: int) -> list[int]:
        places = range(vector + 4, vector + 4 + 4 * number("<I", vector), 4) if vector else ()
        return [at + number("<I", at) for at in places]

    def text(at: int) -> str:
        return data[at + 4 : at + 4 + number("<I", at)].decode(errors="replace") if at else ""

    return {
        text(child(own, 0)): ArrowField(
            bool(child(own, 4)),
            {text(child(pair, 0)): text(child(pair, 1)) for pair in tables(child(own, 6))},
        )
        for own in tables(child(child(number("<I", 0), 2), 1))
    }


def dictionaries(content: bytes, names: set[str]) -> dict[str, pl.Series]:
    """The categories of these columns of text, in order. The numbers are those of parquet.thrift."""
    file, footer, found = io.BytesIO(content), _footer(content), {}
    # Polars lists a Categorical's values as it meets them.
    if not footer[4] or footer.get(6, b"").startswith(b"Polars"):
        return {}
    for chunk in (own[3] for own in footer[4][0][1]):
        if (name := b".".join(chunk[3]).decode()) in names and chunk[1] == _BYTE_ARRAY:
            file.seek(chunk.get(11) or chunk[9])
            if (header := _read(file, _STRUCT))[1] == _DICTIONARY_PAGE and header[7][1]:
                found[name] = _values(file.read(header[3]), header[2], header[7][1], chunk[4])
    return found


def uuid_columns(content: bytes) -> set[str]:
    return {own[4].decode() for own in _footer(content)[2] if _UUID in own.get(10, ())}


def _footer(content: bytes) -> dict[int, Any]:
    return _read(io.BytesIO(content[-8 - int.from_bytes(content[-8:-4], "little") :]), _STRUCT)


def _values(page: bytes, unpacked: int, count: int, compression: int) -> pl.Series:
    """A dictionary page is laid out as a plain page of data, so Polars can read it as a file's only one."""
    header = _written({1: 0, 2: unpacked, 3: len(page), 5: {1: count, 2: 0, 3: _RLE, 4: _RLE}})
    rows, size = _Long(count), _Long(len(header) + len(page))
    chunk = {
        1: _BYTE_ARRAY,
        2: [0],
        3: [b"x"],
        4: compression,
        5: rows,
        6: size,
        7: size,
        9: _Long(4),
    }
    schema = [{4: b"root", 5: 1}, {1: _BYTE_ARRAY, 3: 0, 4: b"x", 6: 0}]
    group = {1: [{2: _Long(4), 3: chunk}], 2: size, 3: rows}
    footer = _written({1: 1, 2: schema, 3: rows, 4: [group]})
    content = b"PAR1" + header + page + footer + struct.pack("<I", len(footer)) + b"PAR1"
    return pl.read_parquet(content).to_series()


class _Long(int):
    """Thrift's i64."""


_KINDS = {int: _I32, _Long: _I64, bytes: _BINARY, list: _LIST, dict: _STRUCT}


def _read(file: io.BytesIO, kind: int) -> Any:
    """A struct is a dictionary by the numbers of its fields."""
    if kind == _STRUCT:
        fields, number = {}, 0
        while head := file.read(1)[0]:
            number = number + (head >> 4) if head >> 4 else _read(file, _I32)
            own = head & 15
            fields[number] = own == _TRUE if own in (_TRUE, _FALSE) else _read(file, own)
        return fields
    if kind in (_LIST, _SET):
        count, own = divmod(file.read(1)[0], 16)
        return [_read(file, own) for _ in range(_read_size(file) if count == 15 else count)]
    if kind in (_TRUE, _FALSE, _BYTE):
        return file.read(1)[0]
    if kind == _DOUBLE:
        return struct.unpack("<d", file.read(8))[0]
    size = _read_size(file)
    return file.read(size) if kind == _BINARY else (size >> 1) ^ -(size & 1)


def _read_size(file: io.BytesIO) -> int:
    size = 0
    for shift in range(0, 70, 7):
        size |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128:
            break
    return size


def _written(value: Any) -> bytes:
    """Only for short lists and texts, and numbers that are not negative."""
    if isinstance(value, dict):
        steps = (number - before for before, number in zip((0, *value), value, strict=False))
        fields = zip(steps, value.values(), strict=True)
        parts = (bytes([step << 4 | _KINDS[type(own)]]) + _written(own) for step, own in fields)
        return b"".join(parts) + b"\0"
    if isinstance(value, list):
        return bytes([len(value) << 4 | _KINDS[type(value[0])]]) + b"".join(map(_written, value))
    if isinstance(value, bytes):
        return bytes([len(value)]) + value
    groups = [2 * value >> shift & 127 for shift in range(0, value.bit_length() + 1, 7)]
    return bytes([*(own | 128 for own in groups[:-1]), groups[-1]])
