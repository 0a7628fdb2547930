"""Which of a site's columns a plan covers. The plan's words and its enforcement both ask here.

The plans that a site was sent, and what it decided, as files in its kit.

The site's process writes what arrived, and the officer's process the decision. Each file is replaced
whole, so neither needs a lock.
"""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import append, write_files
from fedmerit.core.frozen import Frozen
from fedmerit.data.settings import READING_OPTIONS
from fedmerit.data.spelling import name_key
from fedmerit.deploy.plan import Columns, State, StudyPlan

# The fields of a dialect that a study chooses.
READING = READING_OPTIONS


def is_input(columns: Columns, site: str, key: str) -> bool:
    special = (columns.label, columns.time, columns.person, columns.ids.get(site))
    if key in (name_key(name) for name in (*special, *columns.drop) if name):
        return False
    return not columns.keep or key in map(name_key, columns.keep)


def sensitive_cuts(columns: Columns, key: str) -> tuple[float, ...] | None:
    """None if the column is not sensitive. A column's own name may hold a colon."""
    for entry in columns.sensitive:
        name, *cuts = entry.split(":")
        if name_key(entry) == key:
            return ()
        if name_key(name) == key:
            try:
                return tuple(map(float, cuts))
            except ValueError:
                continue
    return None


def may_summarise(columns: Columns, site: str, key: str) -> bool:
    outcomes = (name_key(name) for name in (columns.label, columns.time) if name)
    return key in outcomes or is_input(columns, site, key) or sensitive_cuts(columns, key) == ()


STUDIES, DECISIONS = "studies", "decisions.jsonl"
_PROPOSAL, _DECISION = "plan.json", "decision.json"
_SHORTEST_ID = 6
Stored = TypeVar("Stored", bound=Frozen)


class Proposal(Frozen):
    """A plan as it reached this site.

    Attributes:
        file_sha256: Of the site's file at that time. An approval holds for that file alone.
        columns: Those of the file that the policy lets a study see; None if it was not read.
        problem: Why the file could not be read as the plan says.
    """

    plan: StudyPlan
    site: str
    arrived: str
    file: str = ""
    file_sha256: str = ""
    columns: tuple[str, ...] | None = None
    problem: str = ""


class Verdict(Frozen):
    """`was_approved` stays true after a withdrawal, since the site may still be owed its share."""

    approves: bool
    time: str
    by: str = ""
    reason: str = ""
    is_automatic: bool = False
    file_sha256: str = ""
    columns: tuple[str, ...] = ()
    was_approved: bool = False


class PlanStore:
    def __init__(self, kit: Path) -> None:
        self._kit = kit

    def folder(self, digest: str) -> Path:
        return self._kit / STUDIES / digest

    def digests(self) -> list[str]:
        return [path.parent.name for path in (self._kit / STUDIES).glob(f"*/{_PROPOSAL}")]

    def find(self, study: str) -> str:
        """The digest of the one plan that starts so."""
        start = study.strip().lower()
        is_id = re.fullmatch(f"[0-9a-f]{{{_SHORTEST_ID},}}", start)
        found = [digest for digest in self.digests() if is_id and digest.startswith(start)]
        if len(found) != 1:
            problem = "more than one plan" if found else "no plan"
            raise InputError(
                f"This site has {problem} with the id {quoted(study)}. Copy the whole id from "
                "`fedmerit plans`."
            )
        return found[0]

    def proposal(self, digest: str) -> Proposal | None:
        found = read_stored(self.folder(digest) / _PROPOSAL, Proposal)
        if found is not None and found.plan.digest != digest:
            raise _damaged(self.folder(digest) / _PROPOSAL)
        return found

    def verdict(self, digest: str) -> Verdict | None:
        return read_stored(self.folder(digest) / _DECISION, Verdict)

    def add(self, proposal: Proposal) -> None:
        write_files(self.folder(proposal.plan.digest), {_PROPOSAL: stored_bytes(proposal)})

    def decide(
        self, digest: str, approves: bool, by: str = "", reason: str = "", automatic: bool = False
    ) -> None:
        proposal, earlier = self.proposal(digest), self.verdict(digest)
        assert proposal is not None
        verdict = Verdict(
            approves=approves,
            time=now(),
            by=by,
            reason=reason,
            is_automatic=automatic,
            file_sha256=proposal.file_sha256,
            columns=proposal.columns or (),
            was_approved=approves or bool(earlier and earlier.was_approved),
        )
        line = _Logged(study=proposal.plan.id, **dict(verdict)).model_dump_json()
        append(self._kit / DECISIONS, f"{line}\n".encode())
        write_files(self.folder(digest), {_DECISION: stored_bytes(verdict)})


class _Logged(Verdict):
    study: str


def state_of(proposal: Proposal, verdict: Verdict | None, asks: bool) -> State:
    """A policy that `asks` heeds only what a person approved, for the file and columns of that day."""
    if verdict is None:
        return "waiting"
    if not verdict.approves:
        return "declined"
    is_stale = verdict.is_automatic or verdict.file_sha256 != proposal.file_sha256
    is_stale |= not set(proposal.columns or ()) <= set(verdict.columns)
    return "waiting" if asks and is_stale else "approved"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def stored_bytes(document: Frozen) -> bytes:
    return document.model_dump_json(indent=1).encode()


def read_stored(path: Path, kind: type[Stored]) -> Stored | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        raise _damaged(path) from None


def _damaged(path: Path) -> RunError:
    place = "/".join(path.parts[path.parts.index(STUDIES) if STUDIES in path.parts else -1 :])
    return RunError(f"The site's file {place} is damaged. Restore it from a copy.")
