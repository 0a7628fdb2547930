"""What a real site has consented to, held against each request: a plan, and a budget of privacy."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedmerit.core.errors import FedmeritError, InputError, quoted
from fedmerit.core.files import append, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.data.reading.table import Table
from fedmerit.data.recoding import harmonised
from fedmerit.data.settings import Dialect
from fedmerit.deploy.plan import Attestation, Decision, StudyPlan
from fedmerit.deploy.site.plan_limits import PlanLimits
from fedmerit.deploy.site.plan_wording import REPEAT_ALLOWANCE
from fedmerit.deploy.site.studies import Proposal, StudyFolder, attest, now
from fedmerit.federation.accounting import Event, epsilon_of_studies
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.queries.summaries import NoisedSummary
from fedmerit.federation.query import Query

SPENT = "spent.jsonl"


class DeclinedError(InputError):
    """Its text is the officer's reason."""


class _OverspentError(InputError):
    """A release would exceed the limit."""


class Entry(Frozen):
    """A line of a privacy account."""

    study: str
    event: Event


class Consent:
    """One plan at one site. The decision is read anew for each request, so a withdrawal acts at once."""

    def __init__(self, plan: StudyPlan, site: str, kit: Path, asks: bool) -> None:
        self.plan, self.id, self.limits = plan, plan.id, PlanLimits(plan, site)
        self._study = StudyFolder(kit, plan.digest)
        self._site, self._who, self._asks = site, f"Site {quoted(site)}", asks
        if site not in plan.sites or (plan.amends and plan.requests):
            raise InputError(f"{self._who} got a plan that does not fit it. Check the kits.")

    def file(self, path: Path, read: Callable[[Dialect], Table]) -> None:
        """Put the plan before the officer, with the columns that it would reach today."""
        stored, found = self._study.proposal(), {}
        if self._asks and self.plan.requests:
            found = _look_at(path, read, self.plan.reading.get(self._site, Dialect()))
        arrived = stored.arrived if stored else now()
        self._proposal = Proposal(plan=self.plan, site=self._site, arrived=arrived, **found)
        if self._proposal != stored:
            self._study.add(self._proposal)
        if not self._asks and self._study.verdict() is None:
            self._study.decide(True, automatic=True)

    def decision(self) -> Decision:
        verdict = self._study.verdict()
        state = self._proposal.state(verdict, self._asks)
        if state == "approved" and self.plan.is_recorded:
            says = Attestation(site=self._site, plan=self._study.digest)
            return Decision(state=state, signature=attest(self._study.kit, says))
        reason = verdict.reason if verdict and state == "declined" else ""
        return Decision(state=state, reason=reason)

    def admit(self, request: Query) -> Query:
        """The request as the site can afford it, if the plan covers it."""
        verdict = self._study.verdict()
        state = self._proposal.state(verdict, self._asks)
        if verdict and state == "declined":
            raise DeclinedError(verdict.reason)
        if state == "waiting" and verdict and not verdict.is_automatic:
            raise self._changed_file()
        if state == "waiting":
            raise InputError(
                f"{self._who} has not approved study {self.id}. Ask it to, and try again."
            )
        # Resuming a finished run only compares the files.
        if self._study.receipts() and not isinstance(request, Describe):
            raise InputError(
                f"{self._who} has signed the end of study {self.id}. Start another, with a new --out."
            )
        if excess := next(self.limits.excess(request), None):
            raise InputError(
                f"{self._who} refuses {excess}: that is beyond the plan {self.id}, which it "
                "approved. Keep to that plan, or start a new study with a new --out."
            )
        if not (self._asks and (privacy := self.plan.privacy)):
            return request
        # The study has its own account, beside that of the policy. It is what the officer agreed to.
        limit = privacy.epsilon * REPEAT_ALLOWANCE
        try:
            return spend(self._site, self._study.path, self.id, request, limit, privacy.delta)
        except _OverspentError:
            raise InputError(
                f"{self._who} has spent the epsilon that it approved for study {self.id}. "
                "Start a new study, with a new --out."
            ) from None

    def require_same_file(self, table: Table) -> None:
        if self._asks and table.sha256 != self._proposal.file_sha256:
            raise self._changed_file()

    def _changed_file(self) -> InputError:
        return InputError(
            f"{self._who} has a changed file, or shows more of it, since it approved study "
            f"{self.id}. Ask it to restore that and --resume, or start again with a new --out."
        )


def _look_at(path: Path, read: Callable[[Dialect], Table], dialect: Dialect) -> dict[str, Any]:
    """Nothing of this leaves the site, not even that the file cannot be read."""
    name = encodable(path.name)
    try:
        table = harmonised(read(dialect), dialect)[0]
    except FedmeritError as error:
        sha256 = hashlib.sha256(path.read_bytes() if path.is_file() else b"").hexdigest()
        return {"file": name, "file_sha256": sha256, "problem": encodable(str(error))}
    columns = tuple(column.name for column in table.columns.values())
    return {"file": name, "file_sha256": table.sha256, "columns": columns}


def encodable(text: str) -> str:
    """A file's name or a command's argument may hold bytes that are no text."""
    return text.encode(errors="replace").decode()


def spend(site: str, folder: Path, study: str, request: Query, limit: float, delta: float) -> Query:
    """The request as the site can afford it. Its release is written down first, or refused."""
    if request.event is None:
        return request
    entries = _entries(site, folder / SPENT)
    if isinstance(request, NoisedSummary) and request.noise:
        # These shares never use more than half of delta. A smaller one only raises the threshold.
        deltas = [entry.event.delta for entry in entries if entry.event.delta]
        share = max(delta - sum(deltas), 0) / (len(deltas) + 2) ** 2
        if 0 < share < request.noise.delta:
            noise = request.noise.model_copy(update={"delta": share})
            request = request.model_copy(update={"noise": noise})
    entry = Entry.model_validate({"study": study, "event": request.event})
    if (total := epsilon_spent([*entries, entry], delta)) > limit:
        raise _OverspentError(
            f"Site {quoted(site)} would reach an epsilon of {total:.3g} over all its studies, and allows "
            f"{limit:g}. Lower --epsilon, or ask the site to change `epsilon` in its policy."
        )
    append(folder / SPENT, (entry.model_dump_json() + "\n").encode())
    return request


def epsilon_spent(entries: Sequence[Entry], delta: float) -> float:
    """Infinite if they have used up `delta`."""
    studies = defaultdict(list)
    for entry in entries:
        studies[entry.study].append(entry.event)
    left = delta - sum(entry.event.delta for entry in entries)
    return epsilon_of_studies(studies.values(), left) if left > 0 else math.inf


def _entries(site: str, path: Path) -> list[Entry]:
    *lines, last = (path.read_bytes() if path.exists() else b"").split(b"\n")
    if last:
        # A write that was cut short came before its release, which was therefore never made.
        if last.strip().endswith(b"}}"):
            lines.append(last)
        write_atomically(path, b"".join(line + b"\n" for line in lines))
    entries = []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                entries.append(Entry.model_validate_json(line))
        except ValidationError:
            raise InputError(
                f"Site {quoted(site)} cannot tell what it has spent: line {number} of its {SPENT} is "
                "damaged. Ask the site to restore the file."
            ) from None
    return entries
