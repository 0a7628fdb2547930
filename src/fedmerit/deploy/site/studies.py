"""A site's record of each study, as files in its kit: the plan, its decision, and what it signed for.

The site's process writes what arrived, and the officer's process the decision. Each file is replaced
whole, so neither needs a lock.
"""

import hashlib
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import safetensors.numpy
from pydantic import ValidationError
from pydantic_core import to_json
from safetensors import SafetensorError

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import append, write_files
from fedmerit.core.frozen import Frozen
from fedmerit.deploy.plan import (
    STATEMENT,
    WORKINGS,
    Attestation,
    Deliver,
    Digest,
    Signature,
    State,
    StudyPlan,
    model_fingerprint,
)
from fedmerit.deploy.site.policy import Policy
from fedmerit.models.stored import MODEL
from fedmerit.payouts.own_payout import PayoutError, checked_amount
from fedmerit.payouts.terms import MONEY

STUDIES, RECEIPT = "studies", "receipt.json"
_PROPOSAL, _DECISION, _RECEIVED = "plan.json", "decision.json", "received"
_DECISIONS, _KEY, _CERTIFICATE = "decisions.jsonl", "startup/client.key", "startup/client.crt"
_BYTES_BESIDE_THE_MODEL = 1 << 26
Stored = TypeVar("Stored", bound=Frozen)


class Verdict(Frozen):
    """`was_approved` stays true after a withdrawal, since the site may still be owed its share."""

    approves: bool
    time: str
    by: str = ""
    reason: str = ""
    is_automatic: bool = False
    file_sha256: str = ""
    columns: tuple[str, ...] = ()
    was_approved: bool = False


class Proposal(Frozen):
    """A plan as it reached this site.

    Attributes:
        file_sha256: Of the site's file at that time. An approval holds for that file alone.
        columns: Those of the file that the policy lets a study see; None if it was not read.
        problem: Why the file could not be read as the plan says.
    """

    plan: StudyPlan
    site: str
    arrived: str
    file: str = ""
    file_sha256: str = ""
    columns: tuple[str, ...] | None = None
    problem: str = ""

    def state(self, verdict: Verdict | None, asks: bool) -> State:
        """A policy that `asks` heeds only what a person approved, for the file and columns of that day."""
        if verdict is None:
            return "waiting"
        if not verdict.approves:
            return "declined"
        is_stale = verdict.is_automatic or verdict.file_sha256 != self.file_sha256
        is_stale |= not set(self.columns or ()) <= set(verdict.columns)
        return "waiting" if asks and is_stale else "approved"


class Receipt(Frozen):
    """
    Attributes:
        study: The digest of the plan under which the model was trained.
        plan: The same, or that of a later plan which paid anew.
        amount: What this site is owed, as it checked. None if the run paid nothing.
        files: The SHA-256 of each file that came with it.
    """

    site: str
    name: str
    study: Digest
    plan: Digest
    digest: Digest
    time: str
    amount: str | None = None
    currency: str | None = None
    files: dict[str, str]


class Received(Receipt):
    """A receipt and the `folder` that holds it and its files. It `is_replaced` by a later payment."""

    folder: Path
    is_replaced: bool = False

    @property
    def statement(self) -> Path | None:
        """The analyst wrote this page. Offer it as a download, or in a sandbox."""
        return self.folder / STATEMENT if STATEMENT in self.files else None


class StudyFolder:
    """That of the plan with this digest."""

    def __init__(self, kit: Path, digest: str) -> None:
        self.kit, self.digest, self.path = kit, digest, kit / STUDIES / digest

    def proposal(self) -> Proposal | None:
        found = read_stored(self.path / _PROPOSAL, Proposal)
        if found is not None and found.plan.digest != self.digest:
            raise _damaged(self.path / _PROPOSAL)
        return found

    def verdict(self) -> Verdict | None:
        return read_stored(self.path / _DECISION, Verdict)

    def receipts(self) -> list[Received]:
        """The earliest first. A receipt is written after its files, so a delivery cut short has none."""
        paths = sorted((self.path / _RECEIVED).glob(f"*/{RECEIPT}"))
        return [
            Received(**dict(receipt), folder=path.parent, is_replaced=path != paths[-1])
            for path in paths
            if (receipt := read_stored(path, Receipt))
        ]

    def add(self, proposal: Proposal) -> None:
        store(self.path / _PROPOSAL, proposal)

    def decide(
        self, approves: bool, by: str = "", reason: str = "", automatic: bool = False
    ) -> None:
        proposal, earlier = self.proposal(), self.verdict()
        assert proposal is not None
        verdict = Verdict(
            approves=approves,
            time=now(),
            by=by,
            reason=reason,
            is_automatic=automatic,
            file_sha256=proposal.file_sha256,
            columns=proposal.columns or (),
            was_approved=approves or bool(earlier and earlier.was_approved),
        )
        line = to_json(verdict.model_dump() | {"study": proposal.plan.id})
        append(self.kit / _DECISIONS, line + b"\n")
        store(self.path / _DECISION, verdict)


class _RefusalError(Exception):
    """Its text says why the site does not sign."""


def study_folders(kit: Path) -> list[StudyFolder]:
    return [StudyFolder(kit, path.parent.name) for path in (kit / STUDIES).glob(f"*/{_PROPOSAL}")]


def attest(kit: Path, says: Attestation) -> Signature:
    try:
        return Signature.of(says, (kit / _KEY).read_bytes(), (kit / _CERTIFICATE).read_text())
    except OSError:
        raise RunError(
            f"Site {quoted(says.site)} cannot read its {_KEY} and {_CERTIFICATE}, and so cannot sign. "
            "Ask it to restore its kit."
        ) from None


def receive(kit: Path, site: str, policy: Policy, request: Deliver) -> Signature:
    """Check and keep what the site is given at the end, and sign the digest."""
    try:
        return _receive(kit, site, policy, request)
    except (_RefusalError, PayoutError) as why:
        raise RunError(f"Site {quoted(site)} does not sign: {why}.") from None


def _receive(kit: Path, site: str, policy: Policy, request: Deliver) -> Signature:
    plan, digest = _approved_plan(StudyFolder(kit, request.plan), policy), request.digests[-1]
    study = StudyFolder(kit, plan.amends or request.plan)
    files: dict[str, bytes] = {name: own.tobytes() for name, own in request.files.items()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    if sum(map(len, files.values())) > 8 * policy.max_parameters + _BYTES_BESIDE_THE_MODEL:
        raise _RefusalError("it was sent more than its largest model takes")
    earlier, repeated = study.receipts(), None
    if earlier and (earlier[-1].plan, earlier[-1].digest) == (request.plan, digest):
        repeated = earlier.pop()
    # One plan gets one digest, so no rewritten run can be signed in the place of the first.
    for old in earlier:
        if request.plan in (old.plan, study.digest) or old.digest not in request.digests[:-1]:
            raise _RefusalError(f"it has already signed the digest {old.digest} for this study")
    amount = _checked_payout(site, plan, files)
    # The workings count for the amount that they give, whatever their form.
    if repeated and repeated.files | {WORKINGS: repeated.amount} != hashes | {WORKINGS: amount}:
        raise _RefusalError("it has already been given other files with this digest")
    try:
        model = model_fingerprint(safetensors.numpy.load(files[MODEL])) if MODEL in files else None
    except (SafetensorError, KeyError, ValueError):
        raise _RefusalError("the model that it got is damaged") from None
    says = Attestation(
        site=site,
        plan=request.plan,
        digest=digest,
        earlier=tuple(old.digest for old in earlier),
        amount=amount,
        statement=hashes.get(STATEMENT),
        model=model,
    )
    signature = attest(kit, says)
    if not repeated:
        receipt = Receipt(
            **says.model_dump(include={"site", "plan", "digest", "amount"}),
            name=plan.name,
            study=study.digest,
            time=now(),
            currency=plan.payment.currency if plan.payment and amount else None,
            files=hashes,
        )
        folder = study.path / _RECEIVED / f"{len(earlier) + 1:03}"
        write_files(folder, files)
        store(folder / RECEIPT, receipt)
    return signature


def _approved_plan(study: StudyFolder, policy: Policy) -> StudyPlan:
    proposal, verdict = study.proposal(), study.verdict()
    if not (proposal and verdict and verdict.was_approved and proposal.plan.is_recorded):
        raise _RefusalError("it has approved no such plan")
    if proposal.plan.amends:
        if proposal.state(verdict, policy.asks) != "approved":
            raise _RefusalError("it has not approved this payment")
        if _approved_plan(StudyFolder(study.kit, proposal.plan.amends), policy).amends:
            raise _RefusalError("this payment names another payment as its study")
    return proposal.plan


def _checked_payout(site: str, plan: StudyPlan, files: dict[str, bytes]) -> str | None:
    if WORKINGS not in files:
        if STATEMENT in files or plan.amends:
            raise _RefusalError("it got no figures with which to check its payout")
        return None
    if plan.payment is None:
        raise _RefusalError("the plan that it approved has no payment")
    if (rule := plan.payment.reward) not in MONEY:
        raise _RefusalError(f"it must first install the package that adds the rule {quoted(rule)}")
    return checked_amount(files[WORKINGS], site, plan.payment, plan.sites)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def store(path: Path, document: Frozen) -> None:
    write_files(path.parent, {path.name: document.model_dump_json(indent=1).encode()})


def read_stored(path: Path, kind: type[Stored]) -> Stored | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        raise _damaged(path) from None


def _damaged(path: Path) -> RunError:
    place = "/".join(path.parts[path.parts.index(STUDIES) if STUDIES in path.parts else -1 :])
    return RunError(f"The site's file {place} is damaged. Restore it from a copy.")
