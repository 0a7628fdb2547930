"""A real site's own account of the privacy that it has spent, over all studies."""

import math
from collections import defaultdict
from pathlib import Path

from pydantic import ValidationError

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.files import append, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.protocol.privacy_accounting import Event, epsilon_of_studies
from fedmerit.queries import NoisedSummary, Query

SPENT, VERSIONS = "spent.jsonl", "file-versions.txt"


class OverspentError(InputError):
    """A release would exceed the limit."""


class Entry(Frozen):
    study: str
    event: Event


def spend(site: str, folder: Path, study: str, request: Query, limit: float, delta: float) -> Query:
    """The request as the site can afford it. Its release is written down first, or refused."""
    if request.event is None:
        return request
    entries = _entries(site, folder / SPENT)
    deltas = [entry.event.delta for entry in entries if entry.event.delta]
    if isinstance(request, NoisedSummary) and request.noise:
        # These shares never use more than half of delta. A smaller one only raises the threshold.
        share = max(delta - sum(deltas), 0) / (len(deltas) + 2) ** 2
        if 0 < share < request.noise.delta:
            noise = request.noise.model_copy(update={"delta": share})
            request = request.model_copy(update={"noise": noise})
    entry, studies = (
        Entry.model_validate({"study": study, "event": request.event}),
        defaultdict(list),
    )
    for one in (*entries, entry):
        studies[one.study].append(one.event)
    left = delta - sum(deltas) - entry.event.delta
    if (total := epsilon_of_studies(studies.values(), left) if left > 0 else math.inf) > limit:
        raise OverspentError(
            f"Site {quoted(site)} would reach an epsilon of {total:.3g} over all its studies, and allows "
            f"{limit:g}. Lower --epsilon, or ask the site to change `epsilon` in its policy."
        )
    append(folder / SPENT, (entry.model_dump_json() + "\n").encode())
    return request


def _entries(site: str, path: Path) -> list[Entry]:
    *lines, last = (path.read_bytes() if path.exists() else b"").split(b"\n")
    if last:
        # A write that was cut short came before its release, which was therefore never made.
        lines += [last] * last.strip().endswith(b"}}")
        write_atomically(path, b"".join(line + b"\n" for line in lines))
    entries = []
    for number, line in enumerate(lines, start=1):
        try:
            entries += [Entry.model_validate_json(line)] if line.strip() else []
        except ValidationError:
            raise InputError(
                f"Site {quoted(site)} cannot tell what it has spent: line {number} of its {SPENT} is "
                "damaged. Ask the site to restore the file."
            ) from None
    return entries


def version_of(folder: Path, sha256: str) -> str:
    """Stands in for the file's hash, which would confirm a guess at its rows. It shows only a change."""
    path = folder / VERSIONS
    seen = path.read_text().split() if path.exists() else []
    if sha256 not in seen:
        seen.append(sha256)
        write_atomically(path, "\n".join(seen).encode())
    return f"version {seen.index(sha256) + 1}"
