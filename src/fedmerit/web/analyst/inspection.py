"""How each file is read, and `fedmerit check` on them all. A problem is a finding, not a failure."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from fedmerit.core.errors import FedmeritError, Notice, typed_entries
from fedmerit.core.options import validated
from fedmerit.data.agreeing.outcome import OutcomeError
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import read_table
from fedmerit.data.recoding import harmonised
from fedmerit.data.settings import ReadingSettings
from fedmerit.data.stops import StoppedError, entry_for
from fedmerit.runs.commands.check import check_outcome, check_study
from fedmerit.runs.inputs import Inputs, gather
from fedmerit.web.analyst import jobs, real_sites
from fedmerit.web.analyst.drafts import Draft, Upload
from fedmerit.web.analyst.fields import BEFORE_THE_QUESTION, COLUMN_USES, THE_QUESTION
from fedmerit.web.analyst.studies import NamedPath, StudyFolder

_FEW_CODES = 12
Found = TypeVar("Found")


@dataclass(frozen=True)
class Reading:
    """`unchanged` are the columns that keep their names, and `codes` the values of those with few."""

    rows: int = 0
    columns: tuple[str, ...] = ()
    how: dict[str, str] = field(default_factory=dict)
    unchanged: tuple[str, ...] = ()
    codes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    problem: str | None = None


Readings = list[tuple[Upload, Reading]]


@dataclass(frozen=True)
class Check:
    """A `problem` may be that of some `stopping` cautions, or that the outcome is one of these `classes`."""

    found: dict[str, Any] | None = None
    problem: str | None = None
    stopping: tuple[Notice, ...] = ()
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, work: Callable[[], dict[str, Any] | None]) -> "Check":
        def attempt() -> Check:
            try:
                return cls(work())
            except StoppedError as error:
                return cls(problem=str(error), stopping=error.notices)
            except OutcomeError as error:
                return cls(problem=str(error), classes=error.classes)

        return or_problem(attempt, lambda problem: cls(problem=problem))

    def warnings(self, caution: bool, but: str = "") -> list[str]:
        shown = (own for own in self._notices if not own.stops and own.kind != but)
        return [own.detail for own in shown if own.caution == caution]

    @property
    def stops(self) -> list[tuple[str, list[str], str]]:
        """Each one's words, the entries for --missing that it offers, and the entry that accepts it."""
        found = (own for own in (*self.stopping, *self._notices) if own.stops)
        return [
            (own.detail, typed_entries("--missing", own.detail), entry_for(own.kind, own.column))
            for own in found
        ]

    @property
    def _notices(self) -> list[Notice]:
        return [Notice(**own) for own in (self.found or {}).get("warnings", ())]


@dataclass(frozen=True)
class Column:
    """`found` is what the check says of it, if it is used, and `label` what its file calls it."""

    name: str
    use: str
    found: dict[str, Any] | None
    label: str


@dataclass(frozen=True)
class Inspection:
    readings: Readings
    check: Check
    columns: list[Column]
    sites: list[str]

    @property
    def unreadable(self) -> int:
        return sum(reading.problem is not None for _, reading in self.readings)


def inspect(study: StudyFolder, draft: Draft) -> Inspection:
    """The files as they are before any label is chosen."""
    readings, check = _of_real_sites(study, draft) if draft.kit else _of_uploads(study, draft)
    # A column that was chosen stays listed when its file has gone, so that it can be unchosen.
    uses = {name: use for use in COLUMN_USES for name in draft.options.get(use, ())}
    described = (check.found or {}).get("columns", {})
    names: dict[str, str] = {}
    for name in (*(name for _, reading in readings for name in reading.columns), *described, *uses):
        names.setdefault(name_key(name), name)
    use_of = {name_key(name): use for name, use in uses.items()}
    used = {name_key(name): own for name, own in described.items()}
    labels = {name_key(name): own for name, own in (check.found or {}).get("labels", {}).items()}
    columns = [
        Column(name, use_of.get(key, ""), used.get(key), labels.get(key, ""))
        for key, name in names.items()
    ]
    sites = list(check.found["sites"]) if check.found and not draft.kit else draft.sites
    return Inspection(readings, check, columns, sites)


def outcome(study: StudyFolder, draft: Draft) -> Check:
    """What the label that was chosen would predict. Real sites are asked only under a plan."""
    if draft.kit or "label" not in draft.options:
        return Check()
    asked = draft.keywords(
        (*BEFORE_THE_QUESTION, *THE_QUESTION, "task", "start", "entry", "competing")
    )
    return _check(check_outcome, tuple(study.sources(draft).items()), json.dumps(asked))


def _of_real_sites(study: StudyFolder, draft: Draft) -> tuple[Readings, Check]:
    found, progress = real_sites.checked(study.path, draft), jobs.progress(study.path)
    problem = progress.error if progress and progress.job == "check" else None
    return [], Check(found if found and "columns" in found else None, problem)


def _of_uploads(study: StudyFolder, draft: Draft) -> tuple[Readings, Check]:
    sources, options = study.sources(draft), json.dumps(draft.reading_options())
    readings = [
        (own, _read(sources[own.site], options, own.site, tuple(sources))) for own in draft.uploads
    ]
    check = Check()
    if readings and not any(reading.problem for _, reading in readings):
        check = _check(
            check_study, tuple(sources.items()), json.dumps(draft.keywords(BEFORE_THE_QUESTION))
        )
    return readings, check


# A stored file never changes, so its path and options say all.
@lru_cache(maxsize=1024)
def _read(path: NamedPath, options: str, site: str, sites: tuple[str, ...]) -> Reading:
    def read() -> Reading:
        dialect = validated(ReadingSettings, json.loads(options)).dialect(site, sites)
        table = harmonised(read_table(path, dialect), dialect)[0]
        columns = table.columns
        codes = {
            key: tuple(own.cells.filter(~own.missing & (own.counts > 0)))
            for key, own in columns.items()
            if len(own.cells) <= _FEW_CODES
        }
        names = tuple(own.name for own in columns.values())
        unchanged = tuple(own.name for key, own in columns.items() if key not in dialect.sources)
        return Reading(len(table), names, table.reading, unchanged, codes)

    return or_problem(read, lambda problem: Reading(problem=problem))


@lru_cache(maxsize=32)
def _check(
    work: Callable[[Inputs], dict[str, Any]], files: tuple[tuple[str, NamedPath], ...], options: str
) -> Check:
    return Check.of(lambda: work(gather(dict(files), json.loads(options), trains=False)))


def or_problem(work: Callable[[], Found], failed: Callable[[str], Found]) -> Found:
    try:
        return work()
    except FedmeritError as error:
        return failed(str(error))
    except Exception as error:
        # The page on which a file is replaced must open whatever the file does to the reader.
        logging.getLogger(__name__).exception("Reading failed.")
        return failed(f"Reading failed unexpectedly ({type(error).__name__}). Export it again.")
