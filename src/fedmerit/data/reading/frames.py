"""Data frames of pandas and Polars."""

import re
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import listed
from fedmerit.data.harmonising import name_key, tidy
from fedmerit.data.reading.declared import Declared
from fedmerit.data.reading.layout import Grid, require_size
from fedmerit.data.reading.stored import Stored, as_grid, as_text, codec
from fedmerit.data.settings import Dialect


def is_frame(source: object) -> bool:
    is_pandas = hasattr(source, "iloc") and hasattr(source, "columns")
    return is_pandas or isinstance(source, pl.DataFrame | pl.LazyFrame)


def read_frame(frame: Any, where: str, dialect: Dialect) -> Grid:
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    names = tuple(_sound(str(name)) for name in frame.columns)
    require_size(len(frame), len(names), where)
    if isinstance(frame, pl.DataFrame):
        columns = [polars_column(own, dialect) for own in frame]
    else:
        encoding = codec(dialect.encoding, where)
        columns = [
            _pandas_column(name, frame.iloc[:, place], encoding, dialect)
            for place, name in enumerate(names)
        ]
    grid = as_grid(columns, "data frame", dialect, where)
    levels = {str(n) for n in getattr(getattr(frame, "index", None), "names", ()) if n is not None}
    if unused := listed(sorted(levels - set(names))):
        return grid.noting(f"Its index {unused} is left out. To use it, give frame.reset_index().")
    return grid


def frame_column(frame: Any, key: str) -> pl.Series:
    """The column whose name has that key, in its own type."""
    frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
    place = [name_key(str(name)) for name in frame.columns].index(key)
    if isinstance(frame, pl.DataFrame):
        return frame.to_series(place)
    return _series(frame.iloc[:, place], "utf-8")


def polars_column(values: pl.Series, dialect: Dialect) -> Stored:
    if isinstance(values.dtype, pl.Enum):
        return categorical(values.name, values, values.dtype.categories, dialect)
    if values.dtype == pl.Categorical:
        return categorical(values.name, values, None, dialect)
    return Stored(values.name, values)


def categorical(name: str, values: pl.Series, order: pl.Series | None, dialect: Dialect) -> Stored:
    """A column stored as categories. Fractions, dates and plain 0 and 1 stay what they are."""
    is_text = values.dtype in (pl.String, pl.Categorical, pl.Enum)
    if not (is_text or values.dtype.is_numeric()):
        return Stored(name, values)
    if dialect.by_cell:
        is_category = is_text or values.dtype.is_integer()
    else:
        if order is None and not is_text:
            order = values.unique().sort()
        known = as_text(values.unique() if order is None else order).drop_nulls()
        is_whole = is_text or known.str.contains(r"^-?\d+$").all()
        is_category = is_whole and not known.is_in(["0", "1"]).all()
    if not is_category:
        return Stored(name, values)
    levels = () if order is None else dict.fromkeys(map(tidy, as_text(order).drop_nulls()))
    return Stored(name, values, Declared(is_category=True, levels=tuple(filter(None, levels))))


def _pandas_column(name: str, column: Any, encoding: str, dialect: Dialect) -> Stored:
    # Python cannot hold Arrow's farthest dates, and pandas does not call its dictionaries categories.
    if column.dtype.name.startswith(("date32[", "date64[", "timestamp[", "dictionary<")):
        has_zone = getattr(column.dtype.pyarrow_dtype, "tz", None)
        values = pl.Series(column.dt.tz_convert("UTC") if has_zone else column)
        return polars_column(values.alias(name), dialect)
    values = _series(column, encoding)
    if column.dtype.name != "category":
        return Stored(name, values)
    categories = column.cat.categories
    if categories.inferred_type.startswith(("date", "time", "period", "boolean")):
        return Stored(name, values)
    # pandas takes unordered categories from the rows, unless it is told them.
    is_stated = column.cat.ordered or not dialect.by_cell
    order = _series(categories.to_series(), encoding) if is_stated else None
    return categorical(name, values, order, dialect)


def _series(column: Any, encoding: str) -> pl.Series:
    if column.dtype.name == "category":
        codes = pl.Series(column.cat.codes.to_numpy()).cast(pl.Int64).replace(-1, None)
        return _series(column.cat.categories.to_series(), encoding).gather(codes)
    if column.dtype.name.startswith("Sparse"):
        column = column.sparse.to_dense()
    if column.dtype.name.startswith("period"):
        starts = column.dt.start_time
        column = starts.dt.date if re.match(r"period\[\d*[A-Z]", column.dtype.name) else starts
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iufb":
        return pl.Series(column.to_numpy().astype(column.dtype.newbyteorder("="), copy=False))
    if column.dtype.kind == "m":
        return pl.Series(column.dt.total_seconds().to_numpy(float, na_value=np.nan))
    if column.dtype.kind == "f":
        return pl.Series(column.to_numpy(f"f{column.dtype.itemsize}", na_value=np.nan))
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    cells = [None if empty else _sound(_text(own, encoding)) for own, empty in pairs]
    return pl.Series(cells, dtype=pl.String)


def _text(value: object, encoding: str) -> str:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes):
        return value.decode(encoding, "replace").replace("\ufffd", "?\0?")
    value = value.total_seconds() if isinstance(value, timedelta) else value
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def _sound(text: str) -> str:
    """Half of a surrogate pair becomes a NUL, and so a damaged cell."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "?\0?", text)
