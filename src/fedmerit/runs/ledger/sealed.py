"""A finished run: opening it or its model's two files alone, and adding a payment.

A payment's files are staged first. Replacing the ledger by a longer one then commits them, and from that
moment readers take a staged file for the one that it is about to replace. So a crash pays all or nothing.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import Field
from safetensors import SafetensorError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import staged, write_atomically, write_files
from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Target
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.stored import MODEL, SCHEMA, StoredSchema, VerticalSchema
from fedmerit.models.training.records import Plan, Record, first_of, of_kind
from fedmerit.payouts.analysis import Payment
from fedmerit.runs import migrations
from fedmerit.runs.ledger.journal import (
    CHECKPOINT,
    LEDGER,
    Seal,
    fingerprint,
    line_for,
    read_chain,
    sha256,
)
from fedmerit.runs.ledger.manifest import MANIFEST, Manifest, read_manifest

REPORT, RESULTS = "report.html", "results.json"
_HEADER_KEY = "fedmerit"
_CONVENTIONS = ("dates", "decimal mark", "separator", "encoding")
_PEER = re.compile(r"peer\.\d+\.")


@dataclass(frozen=True)
class SealedRun:
    folder: Path
    manifest: Manifest
    records: list[Record]
    hashes: list[str]
    seal: Seal

    @property
    def digest(self) -> str:
        return self.hashes[-1]

    @property
    def plan(self) -> Plan:
        return of_kind(self.records, Plan)[0]

    @property
    def payment(self) -> Payment | None:
        return first_of(reversed(self.records), Payment)

    @property
    def digests(self) -> list[str]:
        """Of every seal, the current one last."""
        return self.hashes_of(Seal)

    def hashes_of(self, kind: type[Record]) -> list[str]:
        entries = zip(self.hashes, self.records, strict=True)
        return [found for found, record in entries if isinstance(record, kind)]

    def read(self, name: str) -> bytes:
        """A file's content, provided that it is still what the run wrote."""
        # Only a later payment stages files, and only one that was cut short leaves them.
        for own in (name, staged(name)) if len(self.digests) > 1 else (name,):
            path = self.folder / own
            if path.is_file() and sha256(content := path.read_bytes()) == self.seal.files.get(name):
                return content
        state = "was changed after the run" if (self.folder / name).is_file() else "is missing"
        remedy = "Rebuild it with `fedmerit report`" if name == REPORT else "Restore it from a copy"
        raise RunError(f"{name} in {quoted(str(self.folder), 300)} {state}. {remedy}.")

    def results(self) -> dict[str, Any]:
        return migrations.results(self.stored_results())

    def stored_results(self) -> dict[str, Any]:
        """As every seal covers them, and so as a further payment has to write them again."""
        return json.loads(self.read(RESULTS))


def open_sealed(folder: Path) -> SealedRun:
    manifest = read_manifest(folder)
    where = f"The run in {quoted(str(folder), 300)}"
    content = (folder / LEDGER).read_bytes() if (folder / LEDGER).is_file() else b""
    last_line = content[content.rfind(b"\n", 0, -1) + 1 :]
    unfinished = (folder / CHECKPOINT).exists() or not (folder / RESULTS).exists()
    if unfinished and not (b'"entry":{"kind":"seal"' in last_line and content.endswith(b"\n")):
        raise InputError(
            f"{where} is unfinished. Give that folder to `fedmerit run --resume --out DIR`."
        )
    records, hashes = read_chain(content, sha256((folder / MANIFEST).read_bytes()))
    if not records or not isinstance(records[-1], Seal):
        raise RunError(f"{where} has lost the end of {LEDGER}. Restore it from a copy.")
    return SealedRun(folder, manifest, records, hashes, records[-1])


def reseal(run: SealedRun, payment: Payment, files: Mapping[str, bytes]) -> str:
    """The new digest."""
    write_files(run.folder, {staged(name): content for name, content in files.items()})
    seal = Seal(files=run.seal.files | {name: sha256(content) for name, content in files.items()})
    paid, head = line_for(run.digest, payment)
    sealed, digest = line_for(head, seal)
    write_atomically(run.folder / LEDGER, (run.folder / LEDGER).read_bytes() + paid + sealed)
    finish_staged(open_sealed(run.folder))
    return digest


def finish_staged(run: SealedRun) -> None:
    for name, digest in run.seal.files.items():
        if (path := run.folder / staged(name)).exists():
            if sha256(content := path.read_bytes()) == digest:
                write_atomically(run.folder / name, content)
            path.unlink()


class Usage(Frozen):
    """What applying a model needs of its study. The model file's header carries it.

    `conventions` says how the files were read: under "" where all that showed one agree, and else by site.
    """

    sites: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    century: tuple[str, ...] = ()
    decimal: tuple[str, ...] = ()
    rename: tuple[str, ...] = ()
    recode: tuple[str, ...] = ()
    scale: tuple[str, ...] = ()
    where: str | None = None
    site_column: str | None = None
    person: str | None = None
    complete_cases: bool = False
    id_match: str | None = None
    conventions: dict[str, dict[str, str]] = Field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, sites: Iterable[str]) -> "Usage":
        settings = manifest.settings
        own = {name: settings[name] for name in cls.model_fields if settings.get(name)}
        names = tuple(site for site in sites if site != COORDINATOR)
        conventions: dict[str, dict[str, str]] = {}
        for what in _CONVENTIONS:
            readings = (
                (site, manifest.inputs[site].reading) for site in names if site in manifest.inputs
            )
            shown = {site: reading[what] for site, reading in readings if what in reading}
            for site, how in (
                {"": min(shown.values())} if len({*shown.values()}) == 1 else shown
            ).items():
                conventions.setdefault(site, {})[what] = how
        return cls(**own | {"sites": names, "conventions": conventions})


@dataclass(frozen=True)
class ModelFiles:
    """`doubts` are warnings about the files themselves."""

    schema_file: bytes
    tensors: dict[str, np.ndarray]
    usage: Usage
    doubts: tuple[str, ...] = ()

    @cached_property
    def stored(self) -> StoredSchema | VerticalSchema:
        try:
            kind = VerticalSchema if "parties" in json.loads(self.schema_file) else StoredSchema
            return kind.model_validate(migrations.schema(self.schema_file))
        except (ValueError, TypeError):
            raise RunError(
                f"{SCHEMA} is damaged, or from a later release. Restore it, or upgrade fedmerit."
            ) from None

    @property
    def target(self) -> Target:
        stored = self.stored
        return stored.table.target if isinstance(stored, StoredSchema) else stored.target

    @property
    def has_own_models(self) -> bool:
        return any(map(_PEER.match, self.tensors))

    @property
    def has_shared_model(self) -> bool:
        return not all(map(_PEER.match, self.tensors))

    def model_file(self) -> bytes:
        header = {"usage": self.usage.model_dump(exclude_defaults=True), "sha256": self.checksum()}
        return safetensors.numpy.save(self.tensors, {_HEADER_KEY: json.dumps(header)})

    def checksum(self) -> str:
        """Shows damage, and files of different runs. Only the ledger's digest shows a forgery."""
        usage = self.usage.model_dump_json(exclude_defaults=True).encode()
        return fingerprint(self.tensors, self.schema_file + usage).hex()


def open_model(folder: Path) -> ModelFiles:
    """Checked against the ledger if that is there, and otherwise against the header's checksum."""
    files = _of_run(folder) if (folder / LEDGER).exists() else _of_pair(folder)
    return replace(files, tensors=migrations.tensors(files.tensors))


def _of_run(folder: Path) -> ModelFiles:
    run = open_sealed(folder)
    if SCHEMA not in run.seal.files:
        raise InputError("Another framework trained this run's model. Predict with that framework.")
    usage = Usage.of(run.manifest, run.plan.sites)
    return ModelFiles(run.read(SCHEMA), safetensors.numpy.load(run.read(MODEL)), usage)


def _of_pair(folder: Path) -> ModelFiles:
    where = f"Folder {quoted(str(folder), 300)}"
    schema_file, content = (_read(folder / name, where) for name in (SCHEMA, MODEL))
    try:
        tensors = safetensors.numpy.load(content)
        length = int.from_bytes(content[:8], "little")
        metadata = json.loads(content[8 : 8 + length]).get("__metadata__") or {}
        if _HEADER_KEY not in metadata:
            if not (folder / MANIFEST).exists():
                return ModelFiles(schema_file, tensors, Usage(), (migrations.NO_USAGE,))
            beside = read_manifest(folder)
            return ModelFiles(schema_file, tensors, Usage.of(beside, sorted(beside.inputs)))
        header = json.loads(metadata[_HEADER_KEY])
        files = ModelFiles(schema_file, tensors, Usage.model_validate(header["usage"]))
        if files.checksum() == header["sha256"]:
            return files
    except (SafetensorError, ValueError, KeyError, TypeError):
        raise RunError(
            f"{where}: {MODEL} is damaged, or from a later release. Copy it again, or upgrade fedmerit."
        ) from None
    raise RunError(
        f"{where}: {SCHEMA} and {MODEL} are not of one run, or one was changed. Copy both again."
    )


def _read(path: Path, where: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        raise InputError(
            f"{where} has no readable {path.name}. Name the --out folder of a run, or one with its "
            f"{SCHEMA} and {MODEL}."
        ) from None
