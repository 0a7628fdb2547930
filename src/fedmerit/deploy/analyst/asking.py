"""Asking the real sites to approve a study, and waiting for them.

Their answers are kept in the analyst's kit, for any process to read.
"""

import hashlib
import os
import secrets
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, Notice, RunError, listed, quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import require_extra
from fedmerit.deploy.analyst.planning import plan_of
from fedmerit.deploy.engine import RemoteEngine
from fedmerit.deploy.plan import (
    Approval,
    Decision,
    Propose,
    SiteAnswer,
    StudyPlan,
    approval_in,
    saying,
)
from fedmerit.deploy.site.studies import STUDIES, now, read_stored, store
from fedmerit.federation.engines import Status
from fedmerit.runs.connect import Scope, require_known_sites
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.ledger.manifest import MANIFEST, read_manifest
from fedmerit.runs.study.settings import Study

_ASK_AGAIN_SECONDS = 2.0


class Invitation(Frozen):
    """
    Attributes:
        out: The absolute path of the study's folder, if it has one.
        asked: When the `sites`' answers last changed. They are news only while the study waits.
        is_finished: Whether its run was sealed. The same command then starts another study.
    """

    plan: StudyPlan
    out: str | None
    asked: str
    sites: dict[str, SiteAnswer]
    is_finished: bool = False

    @property
    def id(self) -> str:
        return self.plan.id


def approvals(
    kit: str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> list[Invitation]:
    """The studies proposed with this analyst's kit, the latest first; or only those for one folder."""
    stored = (read_stored(path, Invitation) for path in (Path(kit) / STUDIES).glob("*.json"))
    place = None if out is None else str(Path(out).resolve())
    found = [one for one in stored if one and place in (None, one.out)]
    return sorted(found, key=lambda one: (one.asked, not one.is_finished), reverse=True)


class Board:
    """One study's entry in the analyst's kit."""

    def __init__(self, inputs: Inputs) -> None:
        self._kit = inputs.study.engine.kit
        self._out = None if inputs.out is None else str(inputs.out.resolve())

    def with_nonce(self, plan: StudyPlan) -> StudyPlan:
        for earlier in self._unfinished():
            same = plan.model_copy(update={"nonce": earlier.plan.nonce})
            if earlier.out == self._out and same.digest == earlier.plan.digest:
                return same
        return plan.model_copy(update={"nonce": secrets.token_hex(16)})

    def show(self, plan: StudyPlan, found: Mapping[str, SiteAnswer]) -> None:
        self._record(Invitation(plan=plan, out=self._out, asked=now(), sites=dict(found)))

    def finish(self, plan: StudyPlan) -> None:
        for own in self._unfinished():
            if own.plan.digest == plan.digest:
                self._record(own.model_copy(update={"is_finished": True}))

    def _unfinished(self) -> list[Invitation]:
        return [one for one in approvals(self._kit) if not one.is_finished] if self._kit else []

    def _record(self, invitation: Invitation) -> None:
        if self._kit is not None:
            store(Path(self._kit, STUDIES, f"{invitation.plan.digest}.json"), invitation)


def seek_approval(engine: RemoteEngine, inputs: Inputs, scope: Scope, status: Status) -> Approval:
    """Wait for the sites, or stop. The same command later takes up the same plan."""
    study, plan = inputs.study, Board(inputs).with_nonce(plan_of(inputs, scope, engine.sites))
    found: dict[str, Decision] = {}
    for found in decisions(engine, plan, plan.sites, inputs, status):
        _require_enough(study, scope, plan, _in_state(found, "declined"))
    if (waiting := _in_state(found, "waiting")) and study.engine.absent != "continue":
        raise RunError(
            f"Site {listed(waiting)} has not yet approved study {plan.id}. Nothing is lost: repeat "
            "the command when it has, or wait longer with --approval-timeout. With --absent continue "
            "the study goes on without it."
        )
    out = {site: own for site, own in found.items() if own.state != "approved"}
    _require_enough(study, scope, plan, out)
    signatures = {site: own.signature for site, own in found.items() if own.signature}
    approval = Approval(plan=plan, signatures=signatures, out=out)
    for notice in absence_notices(approval):
        status(notice.detail)
    return approval


def decisions(
    engine: RemoteEngine, plan: StudyPlan, sites: Collection[str], inputs: Inputs, status: Status
) -> Iterator[dict[str, Decision]]:
    """The sites' answers each time that they change, until none waits or the time is up."""
    settings, found = inputs.study.engine, dict[str, Decision]()
    patience, deadline = settings.approval_timeout or settings.timeout, None
    while True:
        # All are asked again, since an officer may change a decision while another is waited for.
        replies = engine.exchange(dict.fromkeys(sites, Propose(plan=plan)), lambda: None)
        deadline = deadline or time.monotonic() + patience
        if replies != found:
            found = {site: _checked(site, plan, reply) for site, reply in replies.items()}
            Board(inputs).show(plan, found)
            yield found
            if waiting := _in_state(found, "waiting"):
                status(
                    f"Waiting up to {patience:g} s for site {listed(waiting)} to approve study "
                    f"{plan.id}. There, `fedmerit plans KIT` shows it."
                )
        if not _in_state(found, "waiting") or time.monotonic() > deadline:
            return
        time.sleep(_ASK_AGAIN_SECONDS)


def absence_notices(approval: Approval) -> list[Notice]:
    outcome = "The study went on without it."
    if approval.plan.payment and approval.plan.payment.pool:
        outcome += " The others share the whole pool."
    return [
        Notice(kind="declined", site=site, detail=f"{_absence(site, own)} {outcome}")
        for site, own in approval.out.items()
    ]


def _absence(site: str, decision: Decision) -> str:
    if decision.state == "waiting":
        return f"Site {quoted(site)} did not decide in time."
    return f"Site {quoted(site)} declined{saying(decision.reason)}."


def _in_state(found: Mapping[str, Decision], state: str) -> dict[str, Decision]:
    return {site: own for site, own in found.items() if own.state == state}


def _require_enough(
    study: Study, scope: Scope, plan: StudyPlan, out: Mapping[str, Decision]
) -> None:
    if not out:
        return
    fewest = 3 if plan.secure_aggregation else 2 if scope.trains else 1
    if plan.vertical:
        why = "Without its columns this would be another model. Invite the rest with --sites"
    elif study.training.neighbours:
        why = "The graph names it. Give one without it, and invite the rest with --sites"
    elif len(plan.sites) - len(out) < fewest:
        why = f"That leaves too few: the study needs {fewest}. Change the study"
    else:
        return
    who = " ".join(_absence(site, own) for site, own in out.items())
    raise InputError(f"{who} {why}, or repeat the command once it has approved study {plan.id}.")


def _checked(site: str, plan: StudyPlan, reply: object) -> Decision:
    assert isinstance(reply, Decision)
    own, is_due = reply.signature, plan.is_recorded and reply.state == "approved"
    if not (own and own.approves(site, plan) if is_due else own is None):
        raise RunError(
            f"Site {quoted(site)} answered the plan without a valid signature. Ask it to check that "
            "its kit's key and certificate belong together."
        )
    return reply


@contextmanager
def real_sites(inputs: Inputs, status: Status) -> Iterator[RemoteEngine]:
    require_extra("flare", "--engine flare")
    from fedmerit.deploy.flare.link import FlareLink, current_contacts
    from fedmerit.deploy.kits.kit import Kit

    settings = inputs.study.engine
    if inputs.files:
        raise InputError("With --engine flare each site names its own file. Give no files here.")
    if settings.kit is None:
        raise InputError(
            "--engine flare needs the analyst's kit from `fedmerit provision`. Give --kit."
        )
    kit = Kit(settings.kit, "analyst")
    contacts = current_contacts(kit, settings.sites, status)
    for site in set(settings.sites) - contacts.sites.keys():
        remedy = suggestion(site, contacts.sites)
        raise InputError(f"--sites: the kit has no site {quoted(site)}. {remedy}")
    sites = set(settings.sites or contacts.sites)
    if settings.resume and not settings.sites and inputs.out and (inputs.out / MANIFEST).exists():
        # Not a site that has joined the consortium since the run began.
        sites &= read_manifest(inputs.out).inputs.keys()
    run = hashlib.sha256(str(inputs.out.resolve() if inputs.out else uuid.uuid4()).encode())
    with closing(FlareLink(kit, contacts, run.hexdigest()[:12])) as link:
        status(f"Starting the study through {contacts.address}.")
        yield RemoteEngine(link, sites, settings.timeout, status)


@contextmanager
def approved_sites(
    inputs: Inputs, status: Status, scope: Scope | None
) -> Iterator[tuple[RemoteEngine, dict[str, Any] | None, list[Notice]]]:
    """The engine, the approval as a run stores it, and who takes no part. Only a `scope` asks them."""
    with real_sites(inputs, status) as engine:
        # A mistyped name should stop the study before any officer reads its plan.
        require_known_sites(inputs.study, engine.sites, inputs.validation is not None)
        approval = approval_in(inputs.approval)
        if approval is None and scope is not None:
            approval = seek_approval(engine, inputs, scope, status)
        if approval is None:
            yield engine, None, []
            return
        engine.leave_out(approval.out)
        engine.work_under(approval.plan)
        yield engine, approval.model_dump(exclude_defaults=True), absence_notices(approval)
