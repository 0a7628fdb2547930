"""A real site's side of approval: it files each plan, and admits only what an approved one covers."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from fedmerit.core.errors import FedmeritError, InputError, quoted
from fedmerit.data.dialect import Dialect
from fedmerit.data.table import Table
from fedmerit.protocol.consent import Attestation, Decision
from fedmerit.protocol.study_plan import StudyPlan
from fedmerit.queries import Describe, Query
from fedmerit.site.plan_limits import PlanLimits
from fedmerit.site.plan_store import PlanStore, Proposal, now, state_of
from fedmerit.site.plan_wording import REPEAT_ALLOWANCE
from fedmerit.site.receipts import attest, receipts_of
from fedmerit.site.spending import OverspentError, spend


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
