"""Parquet files, with the types that pandas and Arrow note beside the columns."""

import base64
import json
import re
import struct
from contextlib import suppress

import polars as pl

from fedmerit.core.errors import InputError
from fedmerit.data.reading.frames import categorical, polars_column
from fedmerit.data.reading.layout import Grid, require_size
from fedmerit.data.reading.parquet_metadata import (
    ArrowField,
    arrow_fields,
    dictionaries,
    uuid_columns,
)
from fedmerit.data.reading.stored import Stored, as_grid, unusable
from fedmerit.data.reading.time_formats import converted, count_of_period
from fedmerit.data.settings import Dialect

_UNREADABLE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
# Notes that make no sense cost only what they would have added.
_BAD_NOTES = (*_UNREADABLE, ValueError, LookupError, TypeError, struct.error, RecursionError)
_DESCRIPTIONS = ("label", "description", "comment")
_REMEDY = "Export it as plain numbers, dates or text, or leave it out with --drop."
_BRACKETS = {"right": "(]", "left": "[)", "both": "[]", "neither": "()"}


def read_parquet(content: bytes, dialect: Dialect, where: str) -> Grid:
    try:
        notes = pl.read_parquet_metadata(content)
        lazy = pl.scan_parquet(_in_whole_hours(content, notes.get("ARROW:schema", "")))
        names = [own for own in lazy.collect_schema() if not own.startswith("__index_level_")]
        require_size(rows := lazy.select(pl.len()).collect().item(), len(names), where)
        read = _readable_columns(lazy, names)
    except _UNREADABLE:
        raise InputError(f"{where}: the Parquet file is damaged. Export it again.") from None
    fields: dict[str, ArrowField] = {}
    ordered: dict[str, bool] = {}
    orders: dict[str, pl.Series] = {}
    with suppress(*_BAD_NOTES):
        fields = arrow_fields(base64.b64decode(notes["ARROW:schema"]))
        ordered = {name: False for name, own in fields.items() if own.is_dictionary}
    with suppress(*_BAD_NOTES):
        for own in json.loads(notes["pandas"])["columns"]:
            if own["pandas_type"] == "categorical":
                ordered[own["field_name"]] = own["metadata"]["ordered"]
    with suppress(*_BAD_NOTES):
        # The categories of an unordered column may have been taken from its rows.
        if stated := {name for name, own in ordered.items() if own or not dialect.by_cell}:
            orders = dictionaries(content, stated)
    with suppress(*_BAD_NOTES):
        if binary := {name for name, own in read.items() if own.dtype == pl.Binary}:
            read |= {name: read[name].bin.encode("hex") for name in binary & uuid_columns(content)}
    columns = []
    for name in names:
        if (values := read.get(name)) is None:
            column = unusable(
                name, rows, f"is damaged, or of a type that cannot be read. {_REMEDY}"
            )
        elif isinstance(values.dtype, pl.BaseExtension):
            column = _extension(values, values.dtype)
        elif name in ordered and values.dtype != pl.Enum:
            column = categorical(name, values, _order(values, orders.get(name), dialect), dialect)
        else:
            column = polars_column(values, dialect)
        about = fields[name].metadata if name in fields else {}
        columns.append(column.declaring(next(filter(None, map(about.get, _DESCRIPTIONS)), None)))
    return as_grid(columns, "Parquet", dialect, where)


def _in_whole_hours(content: bytes, schema: str) -> bytes:
    """Polars panics at a zone such as +05:30. Times are stored in UTC, so any zone gives the same."""
    with suppress(ValueError):
        zone = rb"(?<=\x06\0\0\0)[-+]\d\d:(?!00)\d\d"
        changed, count = re.subn(zone, b"+00:00", base64.b64decode(schema))
        if count:
            return content.replace(schema.encode(), base64.b64encode(changed))
    return content


def _readable_columns(lazy: pl.LazyFrame, names: list[str]) -> dict[str, pl.Series]:
    with suppress(*_UNREADABLE):
        return lazy.collect().to_dict()
    read = {}
    for name in names:
        with suppress(*_UNREADABLE):
            read[name] = lazy.select(pl.selectors.by_name(name)).collect().to_series()
    return read or lazy.collect().to_dict()


def _order(values: pl.Series, first: pl.Series | None, dialect: Dialect) -> pl.Series | None:
    """The first group of rows has every category, unless each group was given its own."""
    if first is None or dialect.by_cell or values.dtype == pl.Binary:
        return first
    return first if values.unique().cast(pl.String).is_in(first.implode()).all() else None


def _extension(values: pl.Series, kind: pl.BaseExtension) -> Stored:
    name, stored = values.name, values.ext.storage()
    with suppress(*_BAD_NOTES):
        if kind.ext_name() in ("arrow.json", "arrow.bool8"):
            return Stored(name, stored)
        about = json.loads(kind.ext_metadata() or "")
        if kind.ext_name() == "pandas.period" and (count := count_of_period(about["freq"])):
            return Stored(name, converted(stored, count))
        if kind.ext_name() == "pandas.interval":
            left, right = (own.cast(pl.String) for own in stored.struct.unnest())
            ends = _BRACKETS[about["closed"]]
            return Stored(name, ends[0] + left + ", " + right + ends[1])
    # What its stored values stand for is not known.
    return unusable(name, len(values), f"is of a type that cannot be read. {_REMEDY}")
