"""Which columns a study uses, and what a user may tell the reader where a file is ambiguous."""

import re
from typing import Any, Literal

from pydantic import field_validator

from fedmerit.core.errors import quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, Need, Several, by_site, option
from fedmerit.data.harmonising import name_key
from fedmerit.data.schema import TaskName

Decimal = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
SITE_BY_SITE = ("decimal", "dates", "encoding", "separator", "sheet")
READING_OPTIONS = ("columns", "missing", "not_missing", "century", *SITE_BY_SITE)


class Dialect(Frozen):
    """How one site's file is read.

    Attributes:
        point_is_usual: Take 1.234 as a decimal where nothing in the file suggests otherwise.
        keep_empty_rows: Keep rows of empty cells inside the table.
        by_cell: Take no convention from the rows, and refuse none of them: see `reading.by_cell`.
    """

    columns: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    century: tuple[str, ...] = ()
    decimal: Decimal | None = None
    dates: DateOrder | None = None
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    point_is_usual: bool = True
    keep_empty_rows: bool = False
    by_cell: bool = False

    def of_column(self, option: str, column: str) -> list[str]:
        """An option's entries for every column, and then those written COLUMN=TEXT for this one."""
        entries = getattr(self, option)
        key = name_key(column)
        own = (text for name, text in by_site(entries) if name and name_key(name) == key)
        return [*entries, *own]


def separator_name(mark: str) -> str:
    return next((name for name, own in SEPARATORS.items() if own == mark), repr(mark))


class DataSettings(Frozen):
    # fmt: off
    label: str | None = option(None, "Data", "COLUMN", "The column to predict.")
    time: str | None = option(
        None, "Data", "COLUMN",
        "The time to the event or to the last contact, for --model cox. The label is then the event.")
    site_column: str | None = option(
        None, "Data", "COLUMN", "Split one file into sites by this column.", needs=(Need.HORIZONTAL,))
    person: str | None = option(
        None, "Data", "COLUMN",
        "The id of the person whom a row is about, where one has several. Their rows stay together "
        "and count as one.", needs=(Need.HORIZONTAL,))
    positive: Names = option(
        (), "Data", "A,B", "Label values that count as positive; all others are negative.")
    task: TaskName | None = option(
        None, "Data", "NAME", "binary, multiclass or regression. Default: judged from the label.")
    drop: Names = option((), "Data", "A,B", "Columns to leave out.")
    keep: Names = option((), "Data", "A,B", "Use only these columns as inputs.", needs=(Need.HORIZONTAL,))
    categorical: Names = option((), "Data", "A,B", "Columns to read as categories.")
    numeric: Names = option((), "Data", "A,B", "Columns to read as numbers.")
    holdout: float = option(
        0.3, "Data", "SHARE",
        "The share of each site's rows held out for validation. 0 fits glm or cox on every row, and "
        "cross-validates its scores.", ge=0, lt=1)
    complete_cases: bool = option(
        False, "Data", "", "Leave out rows with a missing input, in place of filling it in.",
        needs=(Need.HORIZONTAL, Need.EXACT_STATISTICS))
    min_count: int = option(
        5, "Data", "N", "The fewest people behind any number that leaves a site. 1 turns the rule off.", ge=1)
    # fmt: on


class ReadingSettings(Frozen):
    # fmt: off
    columns: Names = option((), "Reading", "A,B,C", "Column names for files without a header.")
    missing: Several = option(
        (), "Reading", "[COLUMN=]TEXT", "A further spelling of a missing value, such as -999.")
    not_missing: Several = option(
        (), "Reading", "[COLUMN=]TEXT",
        "A usual spelling of a missing value that is a real one here, such as NA.")
    century: Several = option(
        (), "Reading", "[COLUMN=]YEAR",
        "The first of the hundred years in which two-digit years lie, such as 1930.")
    decimal: Several = option(
        (), "Reading", "[SITE=]MARK", "point or comma, where a file is ambiguous.")
    dates: Several = option(
        (), "Reading", "[SITE=]ORDER", "day-first or month-first, where a file is ambiguous.")
    encoding: Several = option((), "Reading", "[SITE=]NAME", "The text encoding, such as cp1250.")
    separator: Several = option(
        (), "Reading", "[SITE=]MARK", "comma, semicolon, tab, pipe, space or one character.")
    sheet: Several = option((), "Reading", "[SITE=]NAME", "The sheet of a workbook to read.")
    # fmt: on

    @field_validator("decimal", "dates", "separator")
    @classmethod
    def _known_conventions(cls, entries: tuple[str, ...], field: Any) -> tuple[str, ...]:
        allowed = {"decimal": ["point", "comma"], "dates": ["day-first", "month-first"]}
        choices = allowed.get(field.field_name, list(SEPARATORS))
        for _, value in by_site(entries):
            is_mark = field.field_name == "separator" and len(value) == 1 and value not in '"\r\n'
            if value not in choices and not is_mark:
                raise ValueError(f"{quoted(value)} is not known. {suggestion(value, choices)}")
        return entries

    @field_validator("century")
    @classmethod
    def _known_years(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for _, year in by_site(entries):
            if not re.fullmatch("[12][0-9]{3}", year):
                raise ValueError(f"{quoted(year)} is not a year. Write one such as 1900.")
        return entries

    def dialect(self, site: str | None) -> Dialect:
        chosen: dict[str, Any] = {}
        for name in SITE_BY_SITE:
            values = dict(by_site(getattr(self, name)))
            chosen[name] = values.get(site, values.get(None))
        return Dialect(**dict(self) | chosen)
