"""A finished run: opening it, and adding a payment so that a crash leaves it wholly paid or not at all.

The new files are staged first. Replacing the ledger by a longer one then commits them, and from
that moment readers take a staged file for the one that it is about to replace.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import staged, write_atomically, write_files
from fedmerit.models.training.records import Plan, Record, first_of, of_kind
from fedmerit.payouts.payments import Payment
from fedmerit.runs import migrations
from fedmerit.runs.ledger.journal import CHECKPOINT, LEDGER, Seal, line_for, read_chain, sha256
from fedmerit.runs.ledger.manifest import MANIFEST, Manifest, read_manifest

REPORT, RESULTS = "report.html", "results.json"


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
        raise InputError(f"{where} is unfinished. Continue it with `fedmerit run --resume --out`.")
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
