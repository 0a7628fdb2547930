"""Files of Stata, SPSS and SAS."""

import io
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError, listed
from fedmerit.data.harmonising import tidy
from fedmerit.data.reading.layout import Grid, require_size
from fedmerit.data.reading.stored import Stored, as_grid, as_text, codec, unusable
from fedmerit.data.reading.time_formats import converted, count_of_format
from fedmerit.data.reading.value_labels import Variable, labelled
from fedmerit.data.settings import Dialect

_ICONV = {"mac-roman": "macintosh", "utf-8-sig": "utf-8", "shift_jis": "sjis"}
_BEFORE_UNICODE = re.compile(rb"[f-s]|<stata_dta><header><release>117")
_BUSINESS_DAYS = (
    "counts the days of a business calendar, which the file does not hold. "
    "Convert it with Stata's dofb(), or leave it out with --drop."
)


def read_statistical(content: bytes, package: str, dialect: Dialect, where: str) -> Grid:
    """Declared missing codes are missing values."""
    frame, about = _read(content, package, dialect, where)
    columns: list[Stored] = []
    doubted: dict[str, list[str]] = {}
    times = set()
    for values in frame:
        name, display = values.name, about.original_variable_types[values.name] or ""
        count = None if values.dtype == pl.String else count_of_format(package, display)
        values = _as_entered(values, about, package)
        is_nominal = about.variable_measure[name] in ("nominal", "ordinal")
        variable = Variable(name, values, _labels(values, about), is_nominal, bool(count))
        column, doubts = labelled(variable, dialect)
        if count:
            times.add(len(columns))
            column = replace(column, values=converted(column.values, count))
        elif package == "dta" and re.match("%-?tb", display):
            column = unusable(name, len(values), _BUSINESS_DAYS)
        columns.append(column.declaring(about.column_names_to_labels[name]))
        for doubt in doubts:
            doubted.setdefault(doubt, []).append(name)
    grid = as_grid(columns, package, dialect, where)
    noted = tuple(own.format(listed(names)) for own, names in doubted.items())
    return replace(grid, typed=grid.typed | times, doubts=noted)


def _read(content: bytes, package: str, dialect: Dialect, where: str) -> tuple[pl.DataFrame, Any]:
    import pyreadstat

    read = partial(
        getattr(pyreadstat, f"read_{package}"),
        output_format="polars",
        disable_datetime_conversion=True,
        encoding=dialect.encoding and _iconv_name(dialect.encoding, where),
    )
    # Only this way does the library tell SPSS's missing codes.
    asked = {"user_missing": True} if package == "sav" else {}
    try:
        _, about = read(io.BytesIO(content), metadataonly=True, **asked)
        require_size(about.number_rows or 0, about.number_columns, where)
        # Latin-1 passes any byte, so that no row can cause an error.
        frame, _ = read(
            io.BytesIO(content), **({"encoding": "iso-8859-1"} if dialect.by_cell else {})
        )
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise InputError(f"{where}: {_cause(error, package, dialect.encoding)}") from None
    require_size(frame.height, frame.width, where)
    frame.columns = about.column_names
    if dialect.by_cell:
        usual = "cp1252" if _BEFORE_UNICODE.match(content) else about.file_encoding
        encoding = codec(dialect.encoding or usual, where)
        frame = frame.with_columns(
            _recoded(own, encoding) for own in frame if own.dtype == pl.String
        )
    return frame, about


def _iconv_name(encoding: str, where: str) -> str:
    name = codec(encoding, where)
    name = _ICONV.get(name, name)
    if name.startswith(("utf-16", "utf-32")):
        raise InputError(f"{where}: such a file is never {name} text. Give another --encoding.")
    return re.sub("^iso(?=[0-9])", "iso-", name).replace("_", "-")


def _cause(error: Exception, package: str, encoding: str | None) -> str:
    if "unsupported character set" in str(error):
        return "its encoding is not one that can be read. Give another --encoding, or save it as UTF-8."
    if isinstance(error, UnicodeError) or "Unable to convert string" in str(error):
        assumed = encoding or "the encoding that its format implies"
        return f"its text is not in {assumed}. Name its --encoding, such as cp1252 or latin-1."
    return f"the {package} file is damaged. Export it again."


def _recoded(cells: pl.Series, encoding: str) -> pl.Series:
    written = cells.filter(cells.str.contains(r"[^\x00-\x7f]")).unique()
    meant = [cell.encode("latin-1").decode(encoding, "replace") for cell in written]
    return cells.replace(written, meant) if meant else cells


def _as_entered(values: pl.Series, about: Any, package: str) -> pl.Series:
    """The library widens short numbers to doubles, in which 99.9 is no longer 99.9."""
    kind = about.readstat_variable_types[values.name]
    if values.dtype == pl.Null:
        values = values.cast(pl.String if kind == "string" else pl.Float64)
    if kind == "float":
        return values.cast(pl.Float32)
    width = about.variable_storage_width[values.name]
    if kind == "double" and package in ("xport", "sas7bdat") and 2 < width < 8:
        return pl.Series(values.name, _uncut(values.to_numpy(), width), nan_to_null=True)
    return values


def _uncut(numbers: np.ndarray, width: int) -> np.ndarray:
    """The shortest decimals that give these numbers when SAS cuts them to so many bytes.

    >>> _uncut(np.array([99.89996337890625, -0.09999996423721313, 7.0]), 4).tolist()
    [99.9, -0.1, 7.0]
    """
    size = np.abs(numbers)
    beyond = size + np.ldexp(1.0, np.frexp(size)[1] - (8 * width - 11))
    open_ = np.flatnonzero(np.isfinite(size) & (size != np.floor(size)))
    for digits in range(1, 16):
        tried = np.ceil(size[open_] * 10.0**digits) / 10.0**digits
        fits = tried < beyond[open_]
        size[open_[fits]], open_ = tried[fits], open_[~fits]
    return np.copysign(size, numbers)


def _labels(values: pl.Series, about: Any) -> dict[str, str]:
    """Among numbers, a label of a letter is that of a kind of missing value, such as Stata's .a."""
    is_text, missing = values.dtype == pl.String, about.missing_ranges.get(values.name, ())
    labels = {
        code: tidy(label)
        for code, label in about.variable_value_labels.get(values.name, {}).items()
        if isinstance(code, str) == is_text
        and not any(own["lo"] <= code <= own["hi"] for own in missing)
    }
    codes = as_text(pl.Series(list(labels), dtype=pl.String if is_text else pl.Float64))
    return {code: own for code, own in zip(codes, labels.values(), strict=True) if code and own}
