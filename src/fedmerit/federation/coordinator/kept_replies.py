"""`--keep-replies`: every reply as the analyst receives it, with an index that says what each is."""

import io
import json
import threading
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.files import csv_bytes, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.federation.messages import ALL_SITES, Request
from fedmerit.federation.queries.masking import Sum
from fedmerit.federation.queries.numbers import PooledMoments
from fedmerit.federation.query import Poll, Query

INDEX, ASKED = "index.csv", "asked"
COLUMNS = ("file", "site", "query", "form", "arrays", "holds", "behind", "fields", "asked", "begun")
_MOST_SHOWN = 4000


class KeptReplies:
    """Each file has the reply's arrays by name, and its other fields as JSON under `fields`.

    A folder that already has an index is continued, as when a run resumes.
    """

    def __init__(self, folder: Path) -> None:
        self.index = index = folder / INDEX
        self._begun = datetime.now(UTC).isoformat(timespec="seconds")
        if (
            folder.exists()
            and not index.exists()
            and (not folder.is_dir() or any(folder.iterdir()))
        ):
            raise InputError(
                f"--keep-replies {quoted(str(folder), 300)} already holds something else. Name a new folder."
            )
        self._folder, self._lock = folder, threading.Lock()
        self._count = max((int(p.name[:7]) for p in folder.glob("[0-9]" * 7 + "-*.npz")), default=0)

    def keep(self, requests: Mapping[str, Request], replies: Mapping[str, Frozen]) -> None:
        with self._lock:
            asked: dict[int, str] = {}
            for site, reply in replies.items():
                if not isinstance(query := requests[site], Query):
                    continue
                if id(query) not in asked:
                    asked[id(query)] = f"{ASKED}/{self._count + 1:07}-{query.name}.npz"
                    self._save(asked[id(query)], query.model_dump())
                is_masked = getattr(query, "ring", None) is not None or isinstance(query, Sum)
                self._add(
                    site,
                    query,
                    "masked" if is_masked else "own",
                    reply.model_dump(),
                    asked[id(query)],
                )

    def keep_total(self, query: Query, total: np.ndarray) -> None:
        """What the analyst reads by adding the masked replies before it."""
        with self._lock:
            asked = f"{ASKED}/{self._count + 1:07}-{query.name}.npz"
            self._save(asked, query.model_dump())
            fields: dict[str, Any] = (
                {"anyone": total[0], "enough": total[1]}
                if isinstance(query, Poll)
                else {"sums": total}
            )
            if isinstance(query, PooledMoments):
                fields["moments"] = {
                    key: own.model_dump() for key, own in query.moments(total).items()
                }
            self._add(ALL_SITES, query, "total", fields, asked)

    def _add(self, site: str, query: Query, form: str, fields: dict[str, Any], asked: str) -> None:
        self._count += 1
        arrays, text = self._save(name := f"{self._count:07}-{query.name}.npz", fields)
        shapes = "; ".join(f"{key} {'x'.join(map(str, own.shape))}" for key, own in arrays.items())
        shown = (
            text
            if len(text) <= _MOST_SHOWN
            else f"{text[:_MOST_SHOWN]}... (the rest is in the file)"
        )
        line = (
            name,
            site,
            query.name,
            form,
            shapes,
            query.leaves,
            query.behind,
            shown,
            asked,
            self._begun,
        )
        header, _, row = csv_bytes(COLUMNS, [line]).partition(b"\n")
        with self.index.open("ab") as index:
            index.write(row if index.tell() else header + b"\n" + row)

    def _save(self, name: str, fields: dict[str, Any]) -> tuple[dict[str, np.ndarray], str]:
        arrays, content = dict(_arrays(fields, "")), io.BytesIO()
        text = json.dumps(
            fields, default=lambda own: f"array {'x'.join(map(str, own.shape))}", ensure_ascii=False
        )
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


def _arrays(fields: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for key, value in fields.items():
        # A site's or a column's name becomes part of an entry's, which must not read as a path.
        name = prefix + "".join(c if c.isalnum() or c in "_-" else f"%{ord(c):x}" for c in str(key))
        if isinstance(value, np.ndarray):
            yield name, value
        elif isinstance(value, dict):
            yield from _arrays(value, f"{name}.")
