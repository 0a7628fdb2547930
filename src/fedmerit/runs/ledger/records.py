"""The ledger's bytes: one JSON line an entry, each hashed together with the hash before it."""

import hashlib
import json
import re
from typing import Literal

from fedmerit.core.errors import RunError
from fedmerit.models.training.records import Alone, Plan, Record, Round
from fedmerit.runs import migrations
from fedmerit.runs.registry import analyses

FORMAT = 2
_LINE = re.compile(rb'\{"hash":"([0-9a-f]{64})","entry":(.*)\}\n')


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


def read_chain(content: bytes, origin: str) -> tuple[list[Record], list[str]]:
    """The entries and their hashes. `origin` is the hash that the first entry follows."""
    known: list[type[Record]] = [Plan, Round, Alone, Seal]
    known += (kind for analysis in analyses() for kind in analysis.records)
    kinds = {kind.model_fields["kind"].default: kind for kind in known}
    records, hashes = [], [origin]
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
            records.append(kinds[entry["kind"]].model_validate(entry))
        except (ValueError, KeyError, TypeError):
            raise RunError(
                f"Line {number} of ledger.jsonl is not an entry that this version of fedmerit "
                "knows. Upgrade fedmerit, or restore the folder from a copy."
            ) from None
        hashes.append(found[1].decode())
    return records, hashes[1:]
