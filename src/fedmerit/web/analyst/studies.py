"""The app's folder. Each study has one of its own, with the user's choices so far and their TOML form."""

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
from pydantic import BaseModel, Field, ValidationError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import write_atomically
from fedmerit.data.harmonising import name_key
from fedmerit.runs.ledger.journal import CHECKPOINT
from fedmerit.runs.ledger.manifest import MANIFEST
from fedmerit.runs.ledger.sealed import RESULTS
from fedmerit.web.analyst import jobs

FILES, DRAFT = "files", "draft.json"
COLUMN_USES = ("numeric", "categorical", "drop")
BY_SITE = ("cost", "floor", "cap")
State = Literal["draft", "running", "stopped", "failed", "finished"]
_KEY = re.compile(r"\d{8}-[0-9a-f]{6}")
ELSEWHERE = "elsewhere"
# Another study's run, from a study's own folder, or one that the command named.
EARLIER = re.compile(rf"\.\./{_KEY.pattern}/{jobs.RUN}|{ELSEWHERE}")
# Only so that a person can open a stored file: the reader goes by content.
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet", ".gz")
_LONGEST_NAME = 120
_EDITING = threading.RLock()


@dataclass(frozen=True)
class NamedPath:
    """A stored file, which messages and the report call by the name that it came with."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return str(self.path)


class Upload(BaseModel):
    """
    Attributes:
        stored: The file's name on disk, which is ours.
        name: The name that it came with. It is only ever shown.
        reading: Its own reading options.
    """

    stored: str
    name: str
    site: str
    reading: dict[str, str] = Field(default_factory=dict)


class Draft(BaseModel):
    """`options` are those of a TOML study. They are kept even while invalid, to be corrected."""

    title: str = ""
    created: datetime
    uploads: list[Upload] = Field(default_factory=list)
    options: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        label = self.options.get("label")
        return self.title or (f"Predicting {label}" if label else "New study")

    @property
    def kit(self) -> Path | None:
        """The analyst's, if the study is on real sites. It then has no uploads."""
        return Path(self.options["kit"]) if "kit" in self.options else None

    @property
    def sites(self) -> list[str]:
        return self.options.get("sites") or [upload.site for upload in self.uploads]

    def sources(self, folder: Path) -> dict[str, NamedPath]:
        return {own.site: NamedPath(folder / FILES / own.stored, own.name) for own in self.uploads}

    def choose(self, chosen: dict[str, Any]) -> None:
        """An empty value returns an option to its default."""
        merged = self.options | chosen
        self.options = {
            name: value
            for name, value in merged.items()
            if value not in (None, "", [], {}) and value is not False
        }

    def rename_site(self, old: str, new: str | None) -> None:
        """Amounts follow their site, and leave with it."""
        for name in BY_SITE:
            amounts = dict(self.options.get(name, {}))
            if (amount := amounts.pop(old, None)) and new:
                amounts[new] = amount
            self.choose({name: amounts})

    def document(self, only: tuple[str, ...] | None = None) -> dict[str, Any]:
        """The study, or `only` some of its options, with paths from the study's folder."""
        options = {name: v for name, v in self.options.items() if only is None or name in only}
        if len(self.uploads) > 1:
            options.pop("site_column", None)
        # Columns are settled before the label is chosen, and a column with a role is no input.
        roles = {
            name_key(options.get(role, ""))
            for role in ("label", "time", "person", "start", "entry")
        }
        for use in COLUMN_USES:
            options[use] = [name for name in options.get(use, ()) if name_key(name) not in roles]
        for upload in self.uploads:
            for name, value in upload.reading.items():
                entry = value if "site_column" in options else f"{upload.site}={value}"
                options[name] = [*options.get(name, ()), entry]
        options["files"] = {upload.site: f"{FILES}/{upload.stored}" for upload in self.uploads}
        return {
            name.replace("_", "-"): value
            for name, value in options.items()
            if value not in ([], {})
        }


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def key(self) -> str:
        return self.path.name

    @property
    def run(self) -> Path:
        return self.path / jobs.RUN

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

    @contextmanager
    def editing(self) -> Iterator[Draft]:
        with _EDITING:
            if self.is_fixed():
                raise InputError("This study has started, so it cannot change. Make a copy of it.")
            draft = self.draft()
            try:
                yield draft
                self.save(draft)
                jobs.forget(self.path)
            finally:
                kept = {upload.stored for upload in self.draft().uploads}
                for path in (self.path / FILES).iterdir():
                    if path.name not in kept:
                        path.unlink()

    def save(self, draft: Draft) -> None:
        write_atomically(self.path / jobs.STUDY, tomli_w.dumps(draft.document()).encode())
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

    def start(self, job: jobs.Job = "run") -> None:
        with _EDITING:
            state = self.state()
            if state != "running" and (state == "finished") == (job == "deliver"):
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
        if like is None:
            (study.path / FILES).mkdir()
            study.save(Draft(created=now))
        else:
            shutil.copytree(like.path / FILES, study.path / FILES)
            study.save(like.draft().model_copy(update={"created": now}))
        return study

    def find(self, key: str) -> StudyFolder | None:
        exists = _KEY.fullmatch(key) and (self.path / key / DRAFT).is_file()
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
            f"../{study.key}/{jobs.RUN}": f"{draft.name}, {draft.created:%Y-%m-%d %H:%M} UTC"
            for study, draft in self.studies()
            if draft and study != but and study.state() == "finished"
        }


def one_line(text: str) -> str:
    """
    >>> one_line(" St\\nMary\\u202e ")
    'St Mary'
    """
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return " ".join(printable.split())[:_LONGEST_NAME].strip()
