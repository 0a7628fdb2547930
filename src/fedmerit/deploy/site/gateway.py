"""A real site's door: bytes come in, and what goes out is allowed, approved and logged first."""

import hashlib
import json
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import ContentError, FedmeritError, InputError, quoted
from fedmerit.core.files import append, write_atomically, write_files
from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import available_cores
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.schema import Schema
from fedmerit.data.settings import Dialect
from fedmerit.deploy import messages
from fedmerit.deploy.messages import MalformedError, every_query
from fedmerit.deploy.plan import ID_LENGTH, Deliver, Propose
from fedmerit.deploy.site.approval import SENT
from fedmerit.deploy.site.consent import Consent, DeclinedError, spend
from fedmerit.deploy.site.policy import POLICY, read_policy, refusal
from fedmerit.deploy.site.studies import now, receive
from fedmerit.federation.crypto import Channel
from fedmerit.federation.messages import Failure, Prepared, Request
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.federation.queries.masking import Sum
from fedmerit.federation.query import Query
from fedmerit.federation.release import Release
from fedmerit.federation.site.sampling import own_key
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.registry import build_model, load_factory

_ERRORS, _VERSIONS = "errors.log", "file-versions.txt"
_MOST_LOGGED_NUMBERS = 4096


class OwnSettings(Frozen):
    """What the site's owner gave when starting it."""

    name: str
    file: str
    working_folder: str
    dialect: Dialect


class Gateway:
    def __init__(self, own: OwnSettings, folder: Path, post: Channel) -> None:
        self._own, self._folder, self._post = own, folder, post
        self._policy = read_policy(folder / POLICY)
        self._site = self._new_site()
        self._study, self._sha256 = uuid.uuid4().hex, ""
        self._consent: Consent | None = None
        self._last_decision: tuple[str | None, bytes] | None = None
        self._filed_under: tuple[object, ...] = ()

    def answer(self, content: bytes) -> bytes:
        """Requests that came in one bundle are each admitted, answered and logged as if alone."""
        return messages.bundled([self._answer(own) for own in messages.unbundled(content)])

    def _answer(self, content: bytes) -> bytes:
        request = None
        try:
            request = messages.decode(content, *every_query().values(), Propose, Deliver)
            reply = self._reply_to(request)
        except Exception as error:
            reply = self._failure(error)
        encoded = messages.encode(reply)
        # A waiting study asks every few seconds, and the log takes the same answer once.
        decision = (self._study_of(request), encoded) if isinstance(request, Propose) else None
        if decision is None or decision != self._last_decision:
            self._log(request, reply, encoded)
        self._last_decision = decision
        return encoded

    def _new_site(self) -> Release:
        workers, secret = ThreadPoolExecutor(available_cores()), own_key(self._folder)
        data = SiteData(
            self._own.name, self._read, workers, self._build, secret, self._post, self._folder
        )
        data.filters = self._folder / "filters"
        return Release(data, self._policy, [self._within_consent])

    def _reply_to(self, request: Request) -> Frozen:
        if isinstance(request, Propose):
            return self._consider(request)
        if isinstance(request, Deliver):
            return receive(self._folder, self._own.name, self._policy, request)
        if self._consent is None and self._policy.asks:
            raise InputError(
                f"Site {quoted(self._own.name)} answers only within a plan that it has approved, and "
                "this study has none. Start it again with a new --out, and the site's version of fedmerit."
            )
        assert isinstance(request, Query)
        reply = self._site.answer(request)
        if self._consent:
            self._consent.limits.note(request)
        if isinstance(reply, Prepared):
            self._study = uuid.uuid4().hex
        if isinstance(reply, Profile) and not reply.sha256:
            return reply.model_copy(update={"sha256": self._version()})
        return reply

    def _version(self) -> str:
        """Stands in for the file's hash, which would confirm a guess at its rows. It shows only a change."""
        path = self._folder / _VERSIONS
        seen = path.read_text().split() if path.exists() else []
        if self._sha256 not in seen:
            seen.append(self._sha256)
            write_atomically(path, "\n".join(seen).encode())
        return f"version {seen.index(self._sha256) + 1}"

    def _within_consent(self, query: Query) -> Query:
        if self._consent:
            query = self._consent.admit(query)
        if (epsilon := self._policy.epsilon) is None:
            return query
        return spend(self._own.name, self._folder, self._study, query, epsilon, self._policy.delta)

    def _consider(self, request: Propose) -> Frozen:
        # An officer may mend the policy or the file while the plan waits.
        self._policy, path = read_policy(self._folder / POLICY), Path(self._own.file)
        under = request.plan.digest, self._policy, path.is_file() and path.stat().st_mtime_ns
        if self._consent is None or under != self._filed_under:
            # Nothing that was read or prepared under another plan may serve this one.
            self._consent, self._site = None, self._new_site()
            consent = Consent(request.plan, self._own.name, self._folder, self._policy.asks)
            consent.file(path, self._table)
            self._consent, self._filed_under = consent, under
        return self._consent.decision()

    def _read(self, dialect: Dialect, label: str | None) -> Table:
        table = self._table(dialect)
        if self._consent:
            self._consent.require_same_file(table)
        return table

    def _table(self, asked: Dialect) -> Table:
        dialect = asked.model_copy(update=self._own.dialect.model_dump(exclude_defaults=True))
        if self._policy.hide or self._policy.columns:
            # Names given by a study would let it call a hidden column something else.
            dialect = dialect.model_copy(update={"columns": self._own.dialect.columns})
        if self._policy.epsilon is not None:
            # With these, a study could make a row of data pass for the header.
            own = self._own.dialect.model_dump(include={"columns", "separator", "encoding"})
            dialect = dialect.model_copy(update=own)
        # The study's label is no hint here: it could steer the header onto a row of data.
        table = read_table(Path(self._own.file), dialect, self._own.name, self._policy.labels)
        self._sha256 = table.sha256
        if sum(key.isdigit() for key in table.columns) > len(table.columns) / 3:
            raise InputError(f"{table.where}: its first line looks like data. Give --columns.")
        hidden = set(map(name_key, self._policy.hide))
        allowed = set(map(name_key, self._policy.columns)) or table.columns.keys()
        for keys, verb, setting in ((hidden, "hides", "hide"), (allowed, "allows", "columns")):
            if keys - table.columns.keys():
                raise InputError(
                    f"{table.where}: the policy {verb} a column that it lacks. Correct `{setting}`."
                )
        seen = {k: own for k, own in table.columns.items() if k in allowed and k not in hidden}
        reading = table.reading | {"smallest count": str(self._policy.min_count)}
        return replace(table, columns=seen, reading=reading)

    def _build(self, spec: ModelSpec, schema: Schema) -> Model:
        allowed = next(name for name in self._policy.models if name == spec.name)
        model = build_model(spec, schema, load_factory(allowed, Path(self._own.working_folder)))
        if model.size > self._policy.max_parameters:
            raise refusal(self._own.name, f"a model of {model.size:,} parameters", "max_parameters")
        return model

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, DeclinedError):
            return Failure(message=str(error), bad_input=True, withdrawn=True)
        trace = f"{now()} {traceback.format_exc()}\n"
        append(self._folder / _ERRORS, trace.encode(errors="replace"))
        who = f"Site {quoted(self._own.name)}"
        if isinstance(error, ContentError):
            message = error.redacted
        elif isinstance(error, MalformedError):
            message = f"{who} got a malformed request. Check that both sides run the same fedmerit."
        elif isinstance(error, FedmeritError) and error.__cause__ is None:
            message = str(error)
        else:
            # Any other error's text might quote a cell.
            kind = type(error.__cause__ or error).__name__
            message = f"{who} failed with a {kind}; see its {_ERRORS}."
        return Failure(message=message, bad_input=isinstance(error, InputError))

    def _study_of(self, request: Request | None) -> str | None:
        if isinstance(request, Propose):
            return request.plan.id
        if isinstance(request, Deliver):
            return request.plan[:ID_LENGTH]
        return self._consent.id if self._consent else None

    def _log(self, request: Request | None, reply: Frozen, encoded: bytes) -> None:
        digest = hashlib.sha256(encoded).hexdigest()
        entry = {
            "time": now(),
            "study": self._study_of(request),
            "request": None if request is None else request.permission,
            **({"statistic": name} if (name := _query_name(request)) else {}),
            "round": getattr(getattr(request, "step", request), "round", None),
            "bytes": len(encoded),
            "sha256": digest,
            "reply": reply.model_dump(),
        }
        if self._policy.keep_replies:
            write_files(self._folder / "replies", {f"{digest}.safetensors": encoded})
        append(self._folder / SENT, (json.dumps(entry, default=_loggable) + "\n").encode())


def _query_name(request: Request | None) -> str | None:
    asked = request.addend.statistic if isinstance(request, Sum) and request.addend else request
    return asked.name if isinstance(asked, Query) and asked.name != asked.permission else None


def _loggable(array: np.ndarray) -> Any:
    if array.dtype == np.float64 and array.size <= _MOST_LOGGED_NUMBERS:
        return array.tolist()
    return {"shape": array.shape, "sha256": hashlib.sha256(array.tobytes()).hexdigest()}
