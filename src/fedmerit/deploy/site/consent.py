"""A real site's side of approval: it files each plan, and admits only what an approved one covers.

A real site's own account of the privacy that it has spent, over all studies.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from fedmerit.core.errors import FedmeritError, InputError, quoted
from fedmerit.core.files import append, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.data.reading.table import Table
from fedmerit.data.settings import Dialect
from fedmerit.deploy.plan import Attestation, Decision, StudyPlan
from fedmerit.deploy.site.plan_limits import PlanLimits
from fedmerit.deploy.site.plan_store import PlanStore, Proposal, now, state_of
from fedmerit.deploy.site.plan_wording import REPEAT_ALLOWANCE
from fedmerit.deploy.site.receipts import attest, receipts_of
from fedmerit.federation.accounting import Event, epsilon_of_studies
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.queries.summaries import NoisedSummary
from fedmerit.federation.query import Query


class DeclinedError(InputError):
    """Its text is the officer's reason."""


class Consent:
    """One plan at one site. The decision is read anew for each request, so a withdrawal acts at once."""

    def __init__(self, plan: StudyPlan, site: str, kit: Path, asks: bool) -> None:
        if site not in plan.sites or (plan.amends and plan.requests):
            raise InputError(
                f"Site {quoted(site)} got a plan that does not fit it. Check the kits."
            )
        self.plan, self.digest, self._site, self._kit = plan, plan.digest, site, kit
        self._asks, self._store, self._limits = asks, PlanStore(kit), PlanLimits(plan, site)
        self._proposal = Proposal(plan=plan, site=site, arrived=now())

    def file(self, path: Path, read: Callable[[Dialect], Table]) -> None:
        """Put the plan before the officer, with the columns that it would reach today."""
        stored, found = self._store.proposal(self.digest), {}
        if self._asks and self.plan.requests:
            found = _look_at(path, read, self.plan.reading.get(self._site, Dialect()))
        arrived = (stored or self._proposal).arrived
        self._proposal = self._proposal.model_copy(update={"arrived": arrived, **found})
        if self._proposal != stored:
            self._store.add(self._proposal)
        if not self._asks and self._store.verdict(self.digest) is None:
            self._store.decide(self.digest, True, automatic=True)

    def decision(self) -> Decision:
        verdict = self._store.verdict(self.digest)
        state = state_of(self._proposal, verdict, self._asks)
        if state == "approved" and self.plan.is_recorded:
            signature = attest(self._kit, Attestation(site=self._site, plan=self.digest))
            return Decision(state=state, signature=signature)
        return Decision(
            state=state, reason=verdict.reason if verdict and state == "declined" else ""
        )

    def admit(self, request: Query) -> None:
        verdict = self._store.verdict(self.digest)
        state, site = state_of(self._proposal, verdict, self._asks), f"Site {quoted(self._site)}"
        if verdict and state == "declined":
            raise DeclinedError(verdict.reason)
        if state == "waiting" and verdict and not verdict.is_automatic:
            raise self._changed_file()
        if state == "waiting":
            raise InputError(
                f"{site} has not approved study {self.plan.id}. Ask it to, and try again."
            )
        # Resuming a finished run only compares the files.
        if receipts_of(self._store, self.digest) and not isinstance(request, Describe):
            raise InputError(
                f"{site} has signed the end of study {self.plan.id}. Start another, with a new --out."
            )
        if excess := self._limits.excess(request):
            raise InputError(
                f"{site} refuses {excess}: that is beyond the plan {self.plan.id}, which it approved. "
                "Keep to that plan, or start a new study with a new --out."
            )

    def afford(self, request: Query) -> Query:
        """Keep the study's own account, beside that of the policy. It is what the officer agreed to."""
        if not (self._asks and (privacy := self.plan.privacy)):
            return request
        folder, limit = self._store.folder(self.digest), privacy.epsilon * REPEAT_ALLOWANCE
        try:
            return spend(self._site, folder, self.plan.id, request, limit, privacy.delta)
        except OverspentError:
            raise InputError(
                f"Site {quoted(self._site)} has spent the epsilon that it approved for study "
                f"{self.plan.id}. Start a new study, with a new --out."
            ) from None

    def note(self, answered: Query) -> None:
        self._limits.note(answered)

    def require_same_file(self, table: Table) -> None:
        if self._asks and table.sha256 != self._proposal.file_sha256:
            raise self._changed_file()

    def _changed_file(self) -> InputError:
        return InputError(
            f"Site {quoted(self._site)} has a changed file, or shows more of it, since it approved study "
            f"{self.plan.id}. Ask it to restore that and --resume, or start again with a new --out."
        )


def _look_at(path: Path, read: Callable[[Dialect], Table], dialect: Dialect) -> dict[str, object]:
    """Nothing of this leaves the site, not even that the file cannot be read."""
    found: dict[str, object] = {"file": path.name.encode(errors="replace").decode()}
    try:
        table = read(dialect)
    except FedmeritError as error:
        content = path.read_bytes() if path.is_file() else b""
        problem = str(error).encode(errors="replace").decode()
        return found | {"file_sha256": hashlib.sha256(content).hexdigest(), "problem": problem}
    names = tuple(column.name for column in table.columns.values())
    return found | {"file_sha256": table.sha256, "columns": names}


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
