"""The analyst's record of who has approved each study. It is in the kit, for any process to read.

Putting a plan before the real sites, and waiting until each has decided.
"""

import hashlib
import os
import secrets
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from fedmerit.core.errors import InputError, Notice, RunError, listed, quoted, suggestion
from fedmerit.core.files import write_files
from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import require_extra
from fedmerit.deploy.analyst.study_plan import plan_of
from fedmerit.deploy.engine import RemoteEngine
from fedmerit.deploy.plan import Approval, Attestation, Decision, Propose, State, StudyPlan
from fedmerit.deploy.site.plan_store import STUDIES, now, read_stored, stored_bytes
from fedmerit.runs.connect import Scope, Status
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.ledger.manifest import MANIFEST, read_manifest
from fedmerit.runs.study.settings import Study


class SiteAnswer(Frozen):
    """`reason` is the site's own text."""

    state: State
    reason: str = ""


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


def record(kit: Path, invitation: Invitation) -> None:
    write_files(kit / STUDIES, {f"{invitation.plan.digest}.json": stored_bytes(invitation)})


_ASK_AGAIN_SECONDS = 2.0


def seek_approval(engine: RemoteEngine, inputs: Inputs, scope: Scope, status: Status) -> Approval:
    """Wait for the sites, or stop. The same command later takes up the same plan."""
    study, board = inputs.study, Board(inputs)
    plan = board.with_nonce(plan_of(inputs, scope, engine.sites))
    found: dict[str, Decision] = {}
    for found in decisions(engine, plan, plan.sites, board, status):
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
    engine: RemoteEngine, plan: StudyPlan, sites: Collection[str], board: "Board", status: Status
) -> Iterator[dict[str, Decision]]:
    """The sites' answers each time that they change, until none waits or the time is up."""
    settings, found = board.study.engine, dict[str, Decision]()
    patience, deadline = settings.approval_timeout or settings.timeout, None
    while True:
        # All are asked again, since an officer may change a decision while another is waited for.
        replies = engine.exchange(dict.fromkeys(sites, Propose(plan=plan)), lambda: None)
        deadline = deadline or time.monotonic() + patience
        if replies != found:
            found = {site: _checked(site, plan, reply) for site, reply in replies.items()}
            board.show(plan, found)
            yield found
            if waiting := _in_state(found, "waiting"):
                status(
                    f"Waiting up to {patience:g} s for site {listed(waiting)} to approve study "
                    f"{plan.id}. There, `fedmerit plans KIT` shows it."
                )
        if not _in_state(found, "waiting") or time.monotonic() > deadline:
            return
        time.sleep(_ASK_AGAIN_SECONDS)


class Board:
    """One study's entry in the analyst's kit."""

    def __init__(self, inputs: Inputs) -> None:
        self.study, kit = inputs.study, inputs.study.engine.kit
        self._kit = None if kit is None else Path(kit)
        self._out = None if inputs.out is None else str(inputs.out.resolve())

    def with_nonce(self, plan: StudyPlan) -> StudyPlan:
        for earlier in self._open():
            if (
                same := plan.model_copy(update={"nonce": earlier.plan.nonce})
            ).digest == earlier.plan.digest:
                return same
        return plan.model_copy(update={"nonce": secrets.token_hex(16)})

    def show(self, plan: StudyPlan, found: Mapping[str, Decision]) -> None:
        sites = {
            site: SiteAnswer(state=own.state, reason=own.reason) for site, own in found.items()
        }
        if self._kit is not None:
            record(self._kit, Invitation(plan=plan, out=self._out, asked=now(), sites=sites))

    def finish(self, plan: StudyPlan) -> None:
        for own in approvals(self._kit) if self._kit else ():
            if self._kit and own.plan.digest == plan.digest and not own.is_finished:
                record(self._kit, own.model_copy(update={"is_finished": True}))

    def _open(self) -> list[Invitation]:
        found = approvals(self._kit) if self._kit else []
        return [one for one in found if one.out == self._out and not one.is_finished]


def absence_notices(approval: Approval | None) -> list[Notice]:
    if approval is None:
        return []
    pool = " The others share the whole pool." * bool(
        approval.plan.payment and approval.plan.payment.pool
    )
    return [
        Notice(
            kind="declined",
            site=site,
            detail=f"{_absence(site, own)} The study went on without it.{pool}",
        )
        for site, own in approval.out.items()
    ]


def _absence(site: str, decision: Decision) -> str:
    if decision.state == "waiting":
        return f"Site {quoted(site)} did not decide in time."
    saying = f", saying {quoted(decision.reason, 300)}" if decision.reason else ""
    return f"Site {quoted(site)} declined{saying}."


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
    holds = own is not None and own.says == Attestation(site=site, plan=plan.digest) and own.signer
    if not (holds if is_due else own is None):
        raise RunError(
            f"Site {quoted(site)} answered the plan without a valid signature. Ask it to check that "
            "its kit's key and certificate belong together."
        )
    return reply


@contextmanager
def real_sites(inputs: Inputs, status: Status) -> Iterator[RemoteEngine]:
    require_extra("flare", "--engine flare")
    from fedmerit.deploy.flare.link import FlareLink, current_kit

    study = inputs.study
    if inputs.files:
        raise InputError("With --engine flare each site names its own file. Give no files here.")
    if study.engine.kit is None:
        raise InputError(
            "--engine flare needs the analyst's kit from `fedmerit provision`. Give --kit."
        )
    kit = current_kit(Path(study.engine.kit), study.engine.sites, status)
    for site in set(study.engine.sites) - kit.sites.keys():
        raise InputError(
            f"--sites: the kit has no site {quoted(site)}. {suggestion(site, kit.sites)}"
        )
    sites = set(study.engine.sites or kit.sites)
    resumed = inputs.out if study.engine.resume and not study.engine.sites else None
    if resumed and (resumed / MANIFEST).exists():
        # Not a site that has joined the consortium since the run began.
        sites &= read_manifest(resumed).inputs.keys()
    run = str(inputs.out.resolve() if inputs.out else uuid.uuid4())
    with closing(
        FlareLink(Path(study.engine.kit), kit, hashlib.sha256(run.encode()).hexdigest()[:12])
    ) as link:
        status(f"Starting the study through {kit.address}.")
        yield RemoteEngine(link, sites, study.engine.timeout, status)
