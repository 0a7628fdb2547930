"""How each file is read, and `fedmerit check` on them all. A problem is a finding, not a failure."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from fedmerit.core.errors import FedmeritError
from fedmerit.core.options import validated
from fedmerit.data.changes import CHANGES
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import read_table
from fedmerit.data.recoding import harmonised
from fedmerit.data.settings import ReadingSettings
from fedmerit.runs.commands.check import check_study
from fedmerit.runs.inputs import gather
from fedmerit.web.analyst import jobs, real_sites
from fedmerit.web.analyst.studies import COLUMN_USES, Draft, NamedPath, StudyFolder, Upload

_OF_ALL_FILES = ("columns", "missing", *CHANGES)
_BEFORE_THE_QUESTION = (*_OF_ALL_FILES, *COLUMN_USES, "site_column")
Found = TypeVar("Found")


@dataclass(frozen=True)
class Reading:
    rows: int = 0
    columns: tuple[str, ...] = ()
    how: dict[str, str] = field(default_factory=dict)
    problem: str | None = None


Readings = list[tuple[Upload, Reading]]


@dataclass(frozen=True)
class Check:
    found: dict[str, Any] | None = None
    problem: str | None = None

    def warnings(self, caution: bool) -> list[str]:
        found = self.found["warnings"] if self.found else []
        return [warning["detail"] for warning in found if warning["caution"] == caution]


@dataclass(frozen=True)
class Column:
    """`found` is what the check says of it, if it is used."""

    name: str
    use: str
    found: dict[str, Any] | None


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
    columns = [Column(name, use_of.get(key, ""), used.get(key)) for key, name in names.items()]
    sites = list(check.found["sites"]) if check.found and not draft.kit else draft.sites
    return Inspection(readings, check, columns, sites)


def _of_real_sites(study: StudyFolder, draft: Draft) -> tuple[Readings, Check]:
    found, progress = real_sites.checked(study.path, draft), jobs.progress(study.path)
    problem = progress.error if progress and progress.job == "check" else None
    return [], Check(found if found and "columns" in found else None, problem)


def _of_uploads(study: StudyFolder, draft: Draft) -> tuple[Readings, Check]:
    shared = {name: draft.options[name] for name in _OF_ALL_FILES if name in draft.options}
    sources = draft.sources(study.path)
    readings = [
        (own, _read(sources[own.site], json.dumps(shared | own.reading), own.site, tuple(sources)))
        for own in draft.uploads
    ]
    check = Check()
    if readings and not any(reading.problem for _, reading in readings):
        check = _check(
            tuple(sources.items()), json.dumps(draft.document(_BEFORE_THE_QUESTION)), False
        )
    return readings, check


def review(study: StudyFolder, draft: Draft) -> Check:
    """The whole study, as the run will see it."""
    if "label" not in draft.options:
        return Check(problem="Choose the column to predict.")
    if draft.kit:
        return _or_problem(lambda: _before_asking(draft), lambda problem: Check(problem=problem))
    if not draft.uploads:
        return Check(problem="There are no files yet. Add one for each site.")
    check = _check(tuple(draft.sources(study.path).items()), json.dumps(draft.document()), True)
    if check.found and len(check.found["sites"]) < 2:
        return Check(problem="A study needs two sites or more. Add a file, or give --site-column.")
    return check


def _before_asking(draft: Draft) -> Check:
    """Real sites' files are seen only under a plan, so this judges the options alone."""
    real_sites.inputs_of(draft)
    return Check(problem=None if len(draft.sites) > 1 else "Invite two sites or more.")


# A stored file never changes, so its path and options say all.
@lru_cache(maxsize=1024)
def _read(path: NamedPath, options: str, site: str, sites: tuple[str, ...]) -> Reading:
    def read() -> Reading:
        dialect = validated(ReadingSettings, json.loads(options)).dialect(site, sites)
        table = harmonised(read_table(path, dialect), dialect)[0]
        return Reading(len(table), tuple(c.name for c in table.columns.values()), table.reading)

    return _or_problem(read, lambda problem: Reading(problem=problem))


@lru_cache(maxsize=32)
def _check(files: tuple[tuple[str, NamedPath], ...], document: str, trains: bool) -> Check:
    def check() -> Check:
        options = {name.replace("-", "_"): value for name, value in json.loads(document).items()}
        del options["files"]
        return Check(check_study(gather(dict(files), options, trains)))

    return _or_problem(check, lambda problem: Check(problem=problem))


def _or_problem(work: Callable[[], Found], failed: Callable[[str], Found]) -> Found:
    try:
        return work()
    except FedmeritError as error:
        return failed(str(error))
    except Exception as error:
        # The page on which a file is replaced must open whatever the file does to the reader.
        logging.getLogger(__name__).exception("Reading failed.")
        return failed(f"Reading failed unexpectedly ({type(error).__name__}). Export it again.")
