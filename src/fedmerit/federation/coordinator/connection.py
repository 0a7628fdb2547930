"""Every exchange with the sites: asking them, checking their replies, and storing those for an audit."""

import io
import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedmerit.core.errors import InputError, Notice, RunError, quoted
from fedmerit.core.files import csv_bytes, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.federation.coordinator.lock_step import (
    DistantEngine,
    exchanged,
    is_in_lock_step,
    replies_of,
)
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.federation.engines import Engine
from fedmerit.federation.messages import ALL_SITES, COORDINATOR, POOLED
from fedmerit.federation.queries.masking import Sum
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.query import Query, Statistic

INDEX, ASKED = "index.csv", "asked"
COLUMNS = ("file", "site", "query", "form", "arrays", "holds", "behind", "fields", "asked", "begun")
_MOST_SHOWN = 4000
Reply = TypeVar("Reply", bound=Frozen)


class KeptReplies:
    """`--keep-replies`: every reply as the analyst receives it, with an index that says what each is.

    Each file has the reply's arrays by name, and its other fields as JSON under `fields`.
    A folder that already has an index is continued, as when a run resumes.
    """

    def __init__(self, folder: Path) -> None:
        self.index = index = folder / INDEX
        self._begun = datetime.now(UTC).isoformat(timespec="seconds")
        is_used = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if is_used and not index.exists():
            raise InputError(
                f"--keep-replies {quoted(str(folder), 300)} already holds something else. Name a new folder."
            )
        self._folder, self._lock = folder, threading.Lock()
        self._count = max((int(p.name[:7]) for p in folder.glob("[0-9]" * 7 + "-*.npz")), default=0)

    def keep(self, requests: Mapping[str, Query], replies: Mapping[str, Frozen]) -> None:
        with self._lock:
            asked: dict[int, str] = {}
            for site, reply in replies.items():
                if id(query := requests[site]) not in asked:
                    asked[id(query)] = self._save_query(query)
                is_masked = getattr(query, "ring", None) is not None or isinstance(query, Sum)
                form = "masked" if is_masked else "own"
                self._add(site, query, form, reply.model_dump(), asked[id(query)])

    def keep_total(self, query: Statistic, total: np.ndarray) -> None:
        """What the analyst reads by adding the masked replies before it."""
        with self._lock:
            self._add(ALL_SITES, query, "total", query.readable(total), self._save_query(query))

    def _save_query(self, query: Query) -> str:
        self._save(name := f"{ASKED}/{self._count + 1:07}-{query.name}.npz", query.model_dump())
        return name

    def _add(self, site: str, query: Query, form: str, fields: dict[str, Any], asked: str) -> None:
        self._count += 1
        arrays, text = self._save(name := f"{self._count:07}-{query.name}.npz", fields)
        shapes = "; ".join(f"{key} {_shape(own)}" for key, own in arrays.items())
        if len(text) > _MOST_SHOWN:
            text = f"{text[:_MOST_SHOWN]}... (the rest is in the file)"
        holds = shapes, query.leaves, query.behind, text
        line = name, site, query.name, form, *holds, asked, self._begun
        header, _, row = csv_bytes(COLUMNS, [line]).partition(b"\n")
        with self.index.open("ab") as index:
            index.write(row if index.tell() else header + b"\n" + row)

    def _save(self, name: str, fields: dict[str, Any]) -> tuple[dict[str, np.ndarray], str]:
        arrays, content = dict(_arrays(fields, "")), io.BytesIO()
        text = json.dumps(fields, default=lambda own: f"array {_shape(own)}", ensure_ascii=False)
        saved: dict[str, Any] = arrays | {"fields": np.array(text)}
        np.savez_compressed(content, **saved)
        if not (self._folder / ASKED).exists():
            try:
                (self._folder / ASKED).mkdir(parents=True)
                self.index.touch()
            except OSError as error:
                raise InputError(
                    f"--keep-replies {quoted(str(self._folder), 300)} cannot be made ({error.strerror}). "
                    "Name another folder."
                ) from None
        write_atomically(self._folder / name, content.getvalue())
        return arrays, text


def _shape(array: np.ndarray) -> str:
    return "x".join(map(str, array.shape))


def _arrays(fields: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for key, value in fields.items():
        if isinstance(value, np.ndarray | dict):
            # A site's or a column's name becomes part of an entry's, which must not read as a path.
            name = prefix + re.sub(r"[^\w-]", lambda found: f"%{ord(found[0]):x}", str(key))
            yield from _arrays(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


class Connection:
    def __init__(
        self, engine: Engine, validator: Engine | None = None, kept: KeptReplies | None = None
    ) -> None:
        self.engine, self._validator, self._kept = engine, validator, kept
        self.sites, self.can_pool = engine.sites, engine.can_pool
        self.has_validator = validator is not None
        self.lost: set[str] = set()
        # Of real sites: their approval as a run stores it, and who of those invited takes no part.
        self.approval: dict[str, Any] | None = None
        self.absences: list[Notice] = []
        self.budget: PrivacyBudget | None = None
        self.distant = engine if isinstance(engine, DistantEngine) else None
        # What polls have said of the rows as the sites now hold them.
        self._polled: dict[object, np.ndarray] = {}

    def go_on_without(self, sites: Collection[str]) -> None:
        """From now on, requests to these sites are dropped and get no reply."""
        self.lost |= set(sites)
        self.engine.drop(sites)

    def ask(self, requests: Mapping[str, Query], expected: type[Reply]) -> dict[str, Reply]:
        requests = {site: request for site, request in requests.items() if site not in self.lost}
        for_sites = {site: request for site, request in requests.items() if site != COORDINATOR}
        if self.budget is not None:
            for_sites = self.budget.protect(for_sites)
            requests |= for_sites
        first = next(iter(requests.values()), None)
        if first and (first.prepares or isinstance(first, Describe)):
            self._polled.clear()
        announce = partial(self.budget.count, for_sites) if self.budget else lambda: None
        replies = self._exchange(for_sites, announce) if for_sites else {}
        if self._kept:
            self._kept.keep(for_sites, {s: own for s, own in replies.items() if s != POOLED})
        if self._validator is not None and COORDINATOR in requests:
            replies |= self._validator.exchange({COORDINATOR: requests[COORDINATOR]}, lambda: None)
        for site, request in requests.items():
            if not isinstance(replies[site], expected) or not request.accepts(replies[site]):
                raise RunError(
                    f"Site {quoted(site)} sent a malformed reply to a {type(request).__name__} "
                    "request. Check that it runs the same version of fedmerit, then --resume."
                )
        return {site: replies[site] for site in requests}

    def summed(self, queries: Mapping[str, Statistic]) -> np.ndarray | None:
        """The engine's own `total`, unless each reply is to be kept or accounted for."""
        if self._kept or self.budget or COORDINATOR in queries:
            return None
        return self.engine.total(queries)

    def _exchange(
        self, requests: Mapping[str, Query], announce: Callable[[], None]
    ) -> dict[str, Any]:
        if not (self.distant and is_in_lock_step()):
            return self.engine.exchange(requests, announce)
        return replies_of(*exchanged(self.distant, [requests]))

    def keep_total(self, query: Statistic, total: np.ndarray) -> None:
        if self._kept:
            self._kept.keep_total(query, total)


def require_finite(scorer: str, when: str, scores: Iterable[np.ndarray | None]) -> None:
    if not all(values is None or np.isfinite(values).all() for values in scores):
        where = f"at site {quoted(scorer)}" if scorer else "on the validation file"
        raise RunError(
            f"The model diverged in {when}: its outputs {where} are not finite. "
            "Lower --learning-rate or leave it out, and use a new --out."
        )
