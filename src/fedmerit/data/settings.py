"""Which columns a study uses, and what a user may tell the reader where a file is ambiguous."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from fedmerit.core.errors import quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, Need, Several, by_site, option
from fedmerit.data import stops
from fedmerit.data.changes import CHANGES, Change, Entries, changes_in, parse_change
from fedmerit.data.expressions.grammar import condition, later_than
from fedmerit.data.harmonising import name_key
from fedmerit.data.schema import TaskName

Decimal = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
SITE_BY_SITE = ("decimal", "dates", "encoding", "separator", "sheet")
BY_COLUMN = ("missing", "not_missing", "century")
READING_OPTIONS = ("columns", *BY_COLUMN, *SITE_BY_SITE)


class Dialect(Frozen):
    """How one site's file is read.

    Attributes:
        changes: Made once it is read: see `recoding`. Those for all sites come first.
        learnt: How the training files were read, as in `Grid.reading`. It holds where this one shows nothing.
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
    changes: tuple[Change, ...] = ()
    learnt: dict[str, str] = Field(default_factory=dict)
    point_is_usual: bool = True
    keep_empty_rows: bool = False
    by_cell: bool = False

    @property
    def sources(self) -> dict[str, str]:
        """By the key of a new name, the column that would get it."""
        return {name_key(own.name): own.column for own in self.changes if own.option == "rename"}

    def source_of(self, name: str) -> str:
        """What the file would call a column, or the several of a --time."""
        parts = (self.sources.get(name_key(own), own) for own in time_columns(name))
        return self.sources.get(name_key(name), ",".join(parts))

    def of_column(self, option: str, column: str) -> list[str]:
        """An option's entries for every column, and then those written COLUMN=TEXT for this one."""
        entries = getattr(self, option)
        keys = {key := name_key(column), *(name_key(c.name) for c in self.changes if c.key == key)}
        own = (text for name, text in by_site(entries) if name and name_key(name) in keys)
        return [*entries, *own]


def time_columns(time: str | None) -> list[str]:
    """Those that --time names, unless a file has one column of that whole name."""
    return [name.strip() for name in time.split(",")] if time else []


def separator_name(mark: str) -> str:
    return next((name for name, own in SEPARATORS.items() if own == mark), repr(mark))


class DataSettings(Frozen):
    # fmt: off
    label: str | None = option(None, "Data", "COLUMN", "The column to predict.", title="Column to predict",
        hint="The outcome, such as a diagnosis or a default.")
    time: str | None = option(
        None, "Data", "COLUMN",
        "The time to the event or to the last contact, for --model cox. The label is then the event. Of "
        "several columns, as in A,B, the first that is filled.",
        title="Follow-up time",
        hint="For survival: the time to the event or the last contact. The label is then the event.")
    start: str | None = option(
        None, "Data", "COLUMN",
        "The date on which follow-up began. --time is then the date on which it ended, and times are days.",
        only_with="time", title="Start of follow-up")
    entry: str | None = option(
        None, "Data", "COLUMN",
        "The time from which a row was observed, on the scale of --time, if that is after its start.",
        only_with="time", title="Late entry")
    competing: Names = option(
        (), "Data", "A,B", "Label values for events that rule out the one studied, such as another death.",
        only_with="time", title="Competing events")
    where: str | None = option(
        None, "Data", "FILTER", "Use only the rows that meet this, such as \"AGE >= 70 and SEX == 'F'\".",
        needs=(Need.HORIZONTAL,), title="Only these rows")
    site_column: str | None = option(
        None, "Data", "COLUMN", "Split one file into sites by this column.", needs=(Need.HORIZONTAL,))
    person: str | None = option(
        None, "Data", "COLUMN",
        "The id of the person whom a row is about, where one has several. Their rows stay together "
        "and count as one.", needs=(Need.HORIZONTAL,), title="Person column")
    positive: Names = option(
        (), "Data", "A,B",
        "The label's values that are the outcome; all others are not. Needed unless its words show that.",
        title="Values that count as yes")
    task: TaskName | None = option(
        None, "Data", "NAME", "binary, multiclass or regression. Default: judged from the label.",
        title="Kind of outcome", hint="",
        labels={"binary": "Yes or no", "multiclass": "One of several classes",
                "regression": "A number", "survival": "A time to an event"})
    drop: Names = option((), "Data", "A,B", "Columns to leave out.", title="Leave out")
    keep: Names = option((), "Data", "A,B", "Use only these columns as inputs.", needs=(Need.HORIZONTAL,),
        title="Only these columns")
    categorical: Names = option((), "Data", "A,B", "Columns to read as categories.", title="Category")
    numeric: Names = option((), "Data", "A,B", "Columns to read as numbers.", title="Number")
    holdout: float = option(
        0.3, "Data", "SHARE",
        "The share of each site's rows held out to score the model. 0 cross-validates a glm or cox. Either "
        "way, their coefficients come from every row.", ge=0, lt=1, title="Share held out")
    holdout_after: str | None = option(
        None, "Data", "COLUMN=VALUE", "Hold out the rows after this date or number, to validate in time.",
        needs=(Need.HORIZONTAL, Need.EXACT_STATISTICS, Need.HELD_OUT_ROWS, Need.SITE_SCORES),
        title="Test on later rows")
    complete_cases: bool = option(
        False, "Data", "", "Leave out rows with a missing input.",
        needs=(Need.HORIZONTAL, Need.EXACT_STATISTICS), title="Complete rows only")
    min_count: int = option(
        5, "Data", "N", "The fewest people behind any number that leaves a site. 1 turns the rule off.", ge=1,
        title="Smallest group")
    accept: Several = option(
        (), "Data", "KIND[:COLUMN]",
        "Train despite a caution that stops the run, once you know that the data are right. The stop names "
        "its entry, and all accepts every one.", title="Go on despite",
        hint="Cautions that would stop the run, such as units:weight.")
    # fmt: on

    @field_validator("time", mode="before")
    @classmethod
    def _joined_times(cls, given: Any) -> Any:
        return ",".join(map(str, given)) if isinstance(given, list | tuple) else given

    @field_validator("accept")
    @classmethod
    def _known_stops(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for kind in (entry.partition(":")[0] for entry in entries):
            if kind not in (known := (stops.ALL, *stops.KINDS)):
                raise ValueError(f"{quoted(kind)} is no kind of stop. {suggestion(kind, known)}")
        return entries

    @field_validator("where")
    @classmethod
    def _sound_filter(cls, text: str | None) -> str | None:
        return None if text is None else condition("--where", text)[0].text

    @field_validator("holdout_after", mode="before")
    @classmethod
    def _sound_split(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            given = ",".join(f"{column}={value}" for column, value in given.items())
        if isinstance(given, str):
            later_than(given)
        return given


class ReadingSettings(Frozen):
    # fmt: off
    columns: Names = option((), "Reading", "[SITE:]A,B,C", "Column names for files without a header.",
        title="Column names")
    missing: Several = option(
        (), "Reading", "[SITE:][COLUMN=]TEXT", "A further spelling of a missing value, such as -999.",
        title="Missing values",
        hint="Further ways of writing “unknown”: -999 for every column, or age=-999 for one.")
    not_missing: Several = option(
        (), "Reading", "[SITE:][COLUMN=]TEXT",
        "A usual spelling of a missing value that is a real one here, such as NA.", title="Real values")
    century: Several = option(
        (), "Reading", "[SITE:][COLUMN=]YEAR",
        "The first of the hundred years in which two-digit years lie, such as 1930.",
        title="Two-digit years")
    decimal: Several = option(
        (), "Reading", "[SITE=]MARK", "point or comma, where a file is ambiguous.", title="Decimal mark",
        hint="", labels={"point": "Point: 1.5", "comma": "Comma: 1,5"})
    dates: Several = option(
        (), "Reading", "[SITE=]ORDER", "day-first or month-first, where a file is ambiguous.",
        title="Order of dates", hint="", labels={"day-first": "Day first", "month-first": "Month first"})
    encoding: Several = option((), "Reading", "[SITE=]NAME", "The text encoding, such as cp1250.")
    separator: Several = option(
        (), "Reading", "[SITE=]MARK", "comma, semicolon, tab, pipe, space or one character.", hint="",
        labels={name: name.capitalize() for name in SEPARATORS})
    sheet: Several = option((), "Reading", "[SITE=]NAME", "The sheet of a workbook to read.")
    rename: Entries = option((), "Harmonising", "[SITE:]OLD=NEW", "Call a column by another name.",
        title="Rename columns", hint="Such as gender=sex, or north:gender=sex for one site.")
    recode: Entries = option(
        (), "Harmonising", "[SITE:]COLUMN:OLD=NEW,...",
        "Replace a column's values, such as sex:1=M,2=F. An empty one is missing.", title="Recode values")
    scale: Entries = option(
        (), "Harmonising", "[SITE:]COLUMN=FACTOR", "Multiply a column's numbers, to change its unit.",
        title="Change units", hint="Multiply a column's numbers, such as glucose=18.016.")
    # fmt: on

    @field_validator(*SITE_BY_SITE)
    @classmethod
    def _either_mark(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        """SITE:VALUE, as the other options write it, is SITE=VALUE."""
        return tuple(
            own if "=" in own else re.sub(r"^(.+):(.+)$", r"\1=\2", own) for own in entries
        )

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
            if not re.fullmatch("(.+:)?[12][0-9]{3}", year):
                raise ValueError(f"{quoted(year)} is not a year. Write one such as 1900.")
        return entries

    @field_validator(*CHANGES)
    @classmethod
    def _sound_changes(cls, entries: tuple[str, ...], field: Any) -> tuple[str, ...]:
        return tuple(parse_change(field.field_name, entry).entry for entry in entries)

    @property
    def changes(self) -> list[Change]:
        """Those for all sites first, and each site's in the order in which they are made."""
        found = changes_in(dict(self))
        return sorted(found, key=lambda change: (CHANGES.index(change.option), bool(change.site)))

    def dialect(self, site: str | None, sites: Collection[str] = ()) -> Dialect:
        """A value may hold a colon, so SITE: counts only for the `site` or one of the `sites`."""
        chosen: dict[str, Any] = {"changes": [c for c in self.changes if c.site in ("", site)]}
        for name in SITE_BY_SITE:
            values = dict(by_site(getattr(self, name)))
            chosen[name] = values.get(site, values.get(None))

        def owned(entry: str) -> tuple[str, str]:
            owner, mark, rest = entry.partition(":")
            return (owner, rest) if mark and (owner == site or owner in sites) else ("", entry)

        for name in BY_COLUMN:
            chosen[name] = [
                own for owner, own in map(owned, getattr(self, name)) if owner in ("", site)
            ]
        # The names that follow SITE:NAME are that site's too.
        names, whose = defaultdict[str, list[str]](list), ""
        for owner, name in map(owned, self.columns):
            names[whose := owner or whose].append(name)
        return Dialect(**chosen, columns=tuple(names[site or ""] or names[""]))
