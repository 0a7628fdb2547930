"""The ledger: one JSON line an entry, each hashed with the hash before it, saved as the run goes.

Each step first replaces the checkpoint, which holds the models and the step's ledger line, and
then appends that line. Whatever a crash leaves unwritten of the line is completed on resume, so
the ledger is only ever appended to.

A line is `{"hash":H,"entry":E}`. H is the SHA-256 of the previous line's H, in hexadecimal, followed by
the bytes of E. The first line follows the SHA-256 of `study.json`. The kinds of entry are:

- `plan`: the sites, measures, coalitions and warnings.
- `row-values`: each site's Aumann-Shapley value, with its errors, counts and sketch of hashes.
- `round`: attendance, the model's metrics, and each game's coalitions and scores.
- `further-round`, `mitigation-round`, `reward-step`: a step of later training.
- `spend`, `release`: private releases about to be made, and each site's epsilon with them.
- `alone`, `calibration`, `external`, `left-out`, `fairness`: the figures behind those results.
- `payment`: the terms and the payouts. Its H is the reference on the statements, which covers
  `results.json` but not the model. A later payment is appended with a new seal.
- `seal`: the SHA-256 of every other file. The last one's H is the run's digest.

`checkpoint.safetensors` is removed at the end, since it holds each site's own model.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import PARTIAL, append, write_atomically, write_files
from fedmerit.models.stored import SCHEMA
from fedmerit.models.training.records import Alone, Plan, Record, Round, State
from fedmerit.runs import migrations
from fedmerit.runs.ledger.manifest import HASHES, MANIFEST
from fedmerit.runs.registry import analyses

_LINE = re.compile(rb'\{"hash":"([0-9a-f]{64})","entry":(.*)\}\n')
LEDGER, CHECKPOINT, LOCK = "ledger.jsonl", "checkpoint.safetensors", ".lock"
_STATE = "state."


class Seal(Record):
    """Closes a run, with the SHA-256 of each of its files."""

    kind: Literal["seal"] = "seal"
    files: dict[str, str]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def line_for(previous: str, record: Record) -> tuple[bytes, str]:
    """The entry's line, and the hash that the next entry follows."""
    entry = json.dumps(record.model_dump(), separators=(",", ":"), allow_nan=False).encode()
    digest = sha256(previous.encode() + entry)
    return b'{"hash":"%s","entry":%s}\n' % (digest.encode(), entry), digest


def _kinds() -> dict[str, type[Record]]:
    known: list[type[Record]] = [Plan, Round, Alone, Seal]
    known += (kind for analysis in analyses() for kind in analysis.records)
    return {kind.model_fields["kind"].default: kind for kind in known}


def read_chain(content: bytes, origin: str) -> tuple[list[Record], list[str]]:
    """The entries and their hashes. `origin` is the hash that the first entry follows."""
    kinds, records, hashes = _kinds(), [], [origin]
    for number, line in enumerate(content.splitlines(keepends=True), start=1):
        found = _LINE.fullmatch(line)
        if found is None or sha256(hashes[-1].encode() + found[2]) != found[1].decode():
            also = " or study.json" if number == 1 else ""
            raise RunError(
                f"Line {number} of ledger.jsonl does not match its hash: the ledger{also} was "
                "changed or damaged. Restore the folder from a copy."
            )
        try:
            entry = migrations.entry(json.loads(found[2]))
            # That of another package's analysis needs only its hash, so the run opens without it.
            kind = kinds.get(entry["kind"])
            records.append(kind.model_validate(entry) if kind else Record(kind=entry["kind"]))
        except (ValueError, KeyError, TypeError):
            raise RunError(
                f"Line {number} of ledger.jsonl is not an entry that this version of fedmerit "
                "knows. Upgrade fedmerit, or restore the folder from a copy."
            ) from None
        hashes.append(found[1].decode())
    return records, hashes[1:]


class Journal:
    """A run's records and latest state, kept in memory alone."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.state: State = {}

    def begin(self, files: Mapping[str, bytes]) -> None:
        """Store the files that precede the first record."""

    def commit(self, record: Record, state: State | None = None) -> None:
        self.commit_all([record], self.state if state is None else state)

    def commit_all(self, records: Sequence[Record], state: State) -> None:
        """As one step, since `state` belongs with the last record alone."""
        for kind in {type(record) for record in records} - set(_kinds().values()):
            raise RunError(
                f"The record {kind.__name__} is in no analysis's `records`. Add it there."
            )
        self.records.extend(records)
        self.state = state


class FolderJournal(Journal):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.head, self._length = folder, "", 0

    def begin(self, files: Mapping[str, bytes]) -> None:
        migrations.set_aside(self.folder)
        write_files(self.folder, files)
        self.head = sha256(files[MANIFEST])

    def commit_all(self, records: Sequence[Record], state: State) -> None:
        super().commit_all(records, state)
        line, head = b"", self.head
        for record in records:
            own, head = line_for(head, record)
            line += own
        tensors: dict[str, np.ndarray] = {
            **{_STATE + name: np.ascontiguousarray(array) for name, array in state.items()},
            "sha256": np.frombuffer(fingerprint(state), np.uint8),
            "line": np.frombuffer(line, np.uint8),
            "offset": np.array([self._length]),
        }
        write_atomically(self.folder / CHECKPOINT, safetensors.numpy.save(tensors))
        append(self.folder / LEDGER, line)
        self.head, self._length = head, self._length + len(line)

    def finish(self, files: Mapping[str, bytes]) -> None:
        write_files(self.folder, files)
        earlier = [name for name in (MANIFEST, SCHEMA) if (self.folder / name).exists()]
        contents = {name: (self.folder / name).read_bytes() for name in earlier} | dict(files)
        self.commit(Seal(files={name: sha256(content) for name, content in contents.items()}))
        self.tidy()

    def tidy(self) -> None:
        """Remove the checkpoint of a sealed run: it holds each site's own model."""
        places = self.folder, self.folder / migrations.SET_ASIDE
        private = (place / name for place in places for name in (CHECKPOINT, HASHES))
        for path in (*private, *self.folder.rglob(f".*{PARTIAL}")):
            path.unlink(missing_ok=True)

    def restore(self) -> None:
        """Take up what is stored. The journal stays empty for a run that has to start again."""
        if migrations.is_half_set_aside(self.folder):
            return
        path, has_checkpoint = self.folder / LEDGER, (self.folder / CHECKPOINT).exists()
        content = path.read_bytes() if path.exists() else b""
        state, unwritten = self._read_checkpoint(content) if has_checkpoint else ({}, b"")
        origin = sha256((self.folder / MANIFEST).read_bytes())
        records, hashes = read_chain(content + unwritten, origin)
        if unwritten:
            append(path, unwritten)
        if not records or migrations.starts_again(self.folder, records):
            return
        self.records, self.state = records, state
        self.head, self._length = hashes[-1], len(content + unwritten)
        if not (has_checkpoint or self.is_sealed):
            raise RunError(
                f"Cannot resume: {CHECKPOINT} is missing. Restore it, or use a new --out."
            )

    @property
    def is_sealed(self) -> bool:
        return any(isinstance(record, Seal) for record in self.records)

    def _read_checkpoint(self, content: bytes) -> tuple[State, bytes]:
        """The state, and what the ledger still lacks of the checkpoint's line."""
        try:
            tensors = safetensors.numpy.load((self.folder / CHECKPOINT).read_bytes())
            state = {n.removeprefix(_STATE): t for n, t in tensors.items() if n.startswith(_STATE)}
            offset = int(tensors["offset"][0])
            line, written = tensors["line"].tobytes(), content[offset:]
            intact = fingerprint(state) == tensors["sha256"].tobytes()
            if intact and len(content) >= offset and line.startswith(written):
                return state, line[len(written) :]
        except (SafetensorError, KeyError):
            pass
        raise RunError(
            f"Cannot resume: {CHECKPOINT} is damaged, or does not belong with {LEDGER}. "
            "Restore the folder from a copy, or start again with a new --out."
        )


def fingerprint(tensors: Mapping[str, np.ndarray], preamble: bytes = b"") -> bytes:
    digest = hashlib.sha256(preamble)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    return digest.digest()


def require_usable(folder: Path, resume: bool) -> None:
    """Refuse a folder that holds anything but the run to be resumed."""
    where = f"--out {quoted(str(folder), 300)}"
    try:
        is_file = folder.exists() and not folder.is_dir()
    except OSError as error:
        raise InputError(
            f"{where} cannot be used: {error.strerror}. Name another folder."
        ) from None
    if is_file:
        raise InputError(f"{where} is a file. Name a new folder.")
    if (folder / MANIFEST).exists():
        if not resume:
            raise InputError(
                f"{where} already holds a run, which is never overwritten. "
                "Name a new folder, or add --resume to continue that run."
            )
    elif any(p.name != LOCK and p.suffix != PARTIAL for p in folder.glob("*")):
        raise InputError(f"{where} already exists and is not empty. Name a new folder.")


@contextmanager
def open_folder(folder: Path, resume: bool) -> Iterator[FolderJournal]:
    with locked(folder):
        require_usable(folder, resume)
        yield FolderJournal(folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system frees the lock if this one dies."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another process is using {quoted(str(folder), 300)}. Wait for it, or name a new --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot create --out {quoted(str(folder), 300)}: {error.strerror}. Name another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()
