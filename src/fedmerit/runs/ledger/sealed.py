"""Opening a finished run, and checking it against its ledger.

Adding a payment to a sealed run, so that a crash leaves it either wholly paid or not at all.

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
from fedmerit.models.training.records import Plan, Record
from fedmerit.payouts.payments import Payment
from fedmerit.runs.ledger import records
from fedmerit.runs.ledger import records as hash_chain
from fedmerit.runs.ledger.journal import CHECKPOINT, LEDGER
from fedmerit.runs.ledger.manifest import MANIFEST, Manifest, read_manifest
from fedmerit.runs.ledger.records import Seal, line_for, read_chain, sha256

REPORT = "report.html"


@dataclass(frozen=True)
class SealedRun:
    folder: Path
    manifest: Manifest
    records: list[Record]
    seal: Seal
    digest: str
    hashes: list[str]

    @property
    def plan(self) -> Plan:
        return next(record for record in self.records if isinstance(record, Plan))

    @property
    def payment(self) -> Payment | None:
        return next((r for r in reversed(self.records) if isinstance(r, Payment)), None)

    @property
    def digests(self) -> list[str]:
        """Of every seal, the current one last."""
        return [
            found for found, r in zip(self.hashes, self.records, strict=True) if isinstance(r, Seal)
        ]

    @property
    def payment_digests(self) -> list[str]:
        """Of every payment's entry, as its statements show it."""
        entries = zip(self.hashes, self.records, strict=True)
        return [found for found, record in entries if isinstance(record, Payment)]

    def read(self, name: str) -> bytes:
        """A file's content, provided that it is still what the run wrote."""
        # Only a payment stages files, and only one that was cut short leaves them.
        for path in (self.folder / name, *[self.folder / staged(name)] * (len(self.digests) > 1)):
            if path.is_file() and sha256(content := path.read_bytes()) == self.seal.files.get(name):
                return content
        state = "was changed after the run" if (self.folder / name).is_file() else "is missing"
        remedy = "Rebuild it with `fedmerit report`" if name == REPORT else "Restore it from a copy"
        raise RunError(f"{name} in {quoted(str(self.folder), 300)} {state}. {remedy}.")

    def results(self) -> dict[str, Any]:
        return json.loads(self.read(RESULTS))


def open_sealed(folder: Path) -> SealedRun:
    manifest = read_manifest(folder)
    where = f"The run in {quoted(str(folder), 300)}"
    content = (folder / LEDGER).read_bytes() if (folder / LEDGER).is_file() else b""
    last_line = content[content.rfind(b"\n", 0, -1) + 1 :]
    unfinished = (folder / CHECKPOINT).exists() or not (folder / RESULTS).exists()
    if unfinished and not (b'"entry":{"kind":"seal"' in last_line and content.endswith(b"\n")):
        raise InputError(f"{where} is unfinished. Continue it with `fedmerit run --resume --out`.")
    records, digest = read_chain(content, sha256((folder / MANIFEST).read_bytes()))
    if not records or not isinstance(records[-1], Seal):
        raise RunError(f"{where} has lost the end of {LEDGER}. Restore it from a copy.")
    return SealedRun(folder, manifest, records, records[-1], digest, hash_chain.hashes(content))


RESULTS = "results.json"


def reseal(run: SealedRun, payment: Payment, files: Mapping[str, bytes]) -> str:
    """The new digest."""
    write_files(run.folder, {staged(name): content for name, content in files.items()})
    seal = Seal(
        files=run.seal.files | {name: records.sha256(content) for name, content in files.items()}
    )
    paid, head = line_for(run.digest, payment)
    sealed, digest = line_for(head, seal)
    write_atomically(run.folder / LEDGER, (run.folder / LEDGER).read_bytes() + paid + sealed)
    finish_staged(open_sealed(run.folder))
    return digest


def finish_staged(run: SealedRun) -> None:
    for name, digest in run.seal.files.items():
        if (path := run.folder / staged(name)).exists():
            if records.sha256(content := path.read_bytes()) == digest:
                write_atomically(run.folder / name, content)
            path.unlink()
