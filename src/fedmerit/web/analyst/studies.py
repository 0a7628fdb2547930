"""The app's folder. Each study has one of its own, with the user's choices so far and their TOML form."""

import json
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import IO, Any, Literal

import tomli_w
from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.payouts.analysis import PAYOUTS
from fedmerit.runs.ledger.journal import CHECKPOINT
from fedmerit.runs.ledger.manifest import MANIFEST
from fedmerit.runs.ledger.sealed import RESULTS
from fedmerit.web.analyst import jobs
from fedmerit.web.analyst.drafts import FILES, KEY, Draft, Upload, one_line

DRAFT, _BOOKS = "draft.json", "accounts.json"
State = Literal["draft", "running", "stopped", "failed", "finished"]
# Only so that a person can open a stored file: the reader goes by content.
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet", ".gz")
_EDITING = threading.RLock()


class StartedError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "This study has started, so it cannot change. Go on, to put the changes in a copy."
        )


@dataclass(frozen=True)
class NamedPath:
    """A stored file, which messages and the report call by the name that it came with."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def key(self) -> str:
        return self.path.name

    @property
    def run(self) -> Path:
        return self.path / jobs.RUN

    @property
    def path_as_earlier(self) -> str:
        """That of its run, from another study's folder."""
        return f"../{self.key}/{jobs.RUN}"

    def draft(self) -> Draft:
        try:
            return Draft.model_validate_json((self.path / DRAFT).read_bytes())
        except (OSError, ValidationError):
            raise RunError(
                f"{quoted(str(self.path / DRAFT), 300)} is damaged. Restore it from a copy."
            ) from None

    def toml(self) -> str:
        return (self.path / jobs.STUDY).read_text(encoding="utf-8")

    def state(self) -> State:
        if jobs.is_running(self.path):
            return "running"
        if (self.run / RESULTS).exists() and not (self.run / CHECKPOINT).exists():
            return "finished"
        if (progress := jobs.progress(self.path)) is None or progress.job != "run":
            return "stopped" if self.is_fixed() else "draft"
        return "failed" if progress.error else "stopped"

    def is_fixed(self) -> bool:
        """A run resumes only as it began, so its files and choices can no longer change."""
        return jobs.is_running(self.path) or (self.run / MANIFEST).exists()

    def source(self, upload: Upload) -> NamedPath:
        return NamedPath(self.path / FILES / upload.stored, upload.name)

    def sources(self, draft: Draft) -> dict[str, NamedPath]:
        return {upload.site: self.source(upload) for upload in draft.uploads}

    @contextmanager
    def editing(self) -> Iterator[Draft]:
        with _EDITING:
            if self.is_fixed():
                raise StartedError
            with self.noting() as draft:
                yield draft
                self.write_study(draft)
            jobs.forget(self.path)

    @contextmanager
    def noting(self) -> Iterator[Draft]:
        """For what is typed beside a run, and does not change it."""
        with _EDITING:
            draft = self.draft()
            try:
                yield draft
                self.write_draft(draft)
            finally:
                draft = self.draft()
                kept = {own.stored for own in (*draft.uploads, draft.scored) if own}
                for path in (self.path / FILES).iterdir():
                    if path.name not in kept:
                        path.unlink()

    def write_study(self, draft: Draft) -> None:
        write_atomically(self.path / jobs.STUDY, tomli_w.dumps(draft.document()).encode())

    def write_draft(self, draft: Draft) -> None:
        write_atomically(self.path / DRAFT, draft.model_dump_json(indent=1).encode())

    def store(self, content: IO[bytes], name: str, site: str) -> Upload:
        suffix = next((known for known in _SUFFIXES if name.lower().endswith(known)), "")
        stored = f"upload-{secrets.token_hex(4)}{suffix}"
        try:
            with (self.path / FILES / stored).open("xb") as file:
                shutil.copyfileobj(content, file)
        except OSError as error:
            raise RunError(
                f"Cannot keep {quoted(name)}: {error.strerror}. Free some space, and add it again."
            ) from None
        return Upload(stored=stored, name=one_line(name), site=site)

    def add(self, draft: Draft, content: IO[bytes], name: str) -> None:
        """The site is named after the file, as the command names it."""
        stem = re.sub(r"(?i)(\.\w+)?(\.gz)?$", "", re.split(r"[/\\]", name)[-1], count=1)
        stem = one_line(stem) or "Site"
        names = (stem if number == 1 else f"{stem} {number}" for number in count(1))
        site = next(site for site in names if site not in draft.sites)
        draft.uploads.append(self.store(content, name, site))

    def replace(self, draft: Draft, place: int, content: IO[bytes], name: str) -> None:
        """The site keeps its name and its settings."""
        old = draft.uploads[place]
        draft.uploads[place] = self.store(content, name, old.site)
        draft.uploads[place].reading = old.reading

    def start(self, job: jobs.Job = "run") -> None:
        with _EDITING:
            state = self.state()
            if state != "running" and (state == "finished") == (job == "deliver"):
                if not self.is_fixed():
                    self.write_study(self.draft())
                jobs.start(self.path, job)

    def delete(self) -> None:
        with _EDITING:
            if jobs.is_running(self.path):
                raise InputError("This study is running. Stop it first.")
            shutil.rmtree(self.path)


@dataclass(frozen=True)
class Workspace:
    """With the analyst's `kit`, studies can run on the consortium's real sites."""

    path: Path
    kit: Path | None = None

    def create(self, like: StudyFolder | None = None) -> StudyFolder:
        now = datetime.now(UTC)
        study = StudyFolder(self.path / f"{now:%Y%m%d}-{secrets.token_hex(3)}")
        study.path.mkdir(mode=0o700)  # It will hold rows about people.
        (study.path / FILES).mkdir()
        draft = Draft(created=now)
        if like is not None:
            kept = like.draft().model_dump(include={"title", "uploads", "options", "reading"})
            draft = Draft(created=now, **kept)
            for upload in draft.uploads:
                shutil.copyfile(like.source(upload), study.source(upload))
        study.write_study(draft)
        study.write_draft(draft)
        return study

    def find(self, key: str) -> StudyFolder | None:
        exists = KEY.fullmatch(key) and (self.path / key / DRAFT).is_file()
        return StudyFolder(self.path / key) if exists else None

    def studies(self) -> list[tuple[StudyFolder, Draft | None]]:
        """The newest first. One that is damaged has no draft, and does not hide the others."""
        found: dict[StudyFolder, Draft | None] = {}
        for study in filter(None, (self.find(path.name) for path in self.path.iterdir())):
            found[study] = None
            with suppress(RunError):
                found[study] = study.draft()
        return sorted(found.items(), key=lambda own: -own[1].created.timestamp() if own[1] else 0)

    def finished(self, but: StudyFolder) -> dict[str, str]:
        """The title of each other run, by its path from that study."""
        return {
            study.path_as_earlier: f"{draft.name}, {draft.created:%Y-%m-%d %H:%M} UTC"
            for study, draft in self.studies()
            if draft and study != but and study.state() == "finished"
        }

    def paid(self) -> list[list[tuple[StudyFolder, Draft]]]:
        """By period, the paid studies that revise one another. The oldest come first."""
        periods, first = dict[str, list[tuple[StudyFolder, Draft]]](), dict[str, str]()
        for study, draft in reversed(self.studies()):
            if draft is not None:
                revised = Path(draft.options.get("revises", study.path_as_earlier)).parent.name
                first[study.key] = first.get(revised, revised)
                if study.state() == "finished" and (study.run / PAYOUTS).exists():
                    periods.setdefault(first[study.key], []).append((study, draft))
        return list(periods.values())

    def standing(self, study: StudyFolder) -> StudyFolder | None:
        """The study whose payment counts for this one's period, if this one was paid."""
        return next((own[-1][0] for own in self.paid() if study in dict(own)), None)

    def earlier(self, path: str) -> StudyFolder | None:
        return self.find(Path(path).parent.name)

    def books(self) -> dict[str, Any]:
        """What was typed on the page of accounts."""
        path = self.path / _BOOKS
        return json.loads(path.read_bytes()) if path.exists() else {}

    @contextmanager
    def bookkeeping(self) -> Iterator[dict[str, Any]]:
        with _EDITING:
            yield (kept := self.books())
            write_atomically(self.path / _BOOKS, json_bytes(kept))
