"""The end of a study at a real site: it checks and keeps what it is given, and signs the digest."""

import hashlib
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import write_files
from fedmerit.core.frozen import Frozen
from fedmerit.deploy.plan import (
    STATEMENT,
    WORKINGS,
    Attestation,
    Deliver,
    Digest,
    Signature,
    StudyPlan,
    model_fingerprint,
)
from fedmerit.deploy.site.plan_store import PlanStore, now, read_stored, state_of, stored_bytes
from fedmerit.deploy.site.policy import Policy
from fedmerit.payouts.own_payout import PayoutError, checked_amount

RECEIVED, RECEIPT = "received", "receipt.json"
KEY, CERTIFICATE = "startup/client.key", "startup/client.crt"
_MODEL = "model.safetensors"
_BYTES_BESIDE_THE_MODEL = 1 << 26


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


def receipts_of(store: PlanStore, study: str) -> list[Received]:
    """The earliest first. A receipt is written after its files, so a delivery cut short has none."""
    paths = sorted((store.folder(study) / RECEIVED).glob(f"*/{RECEIPT}"))
    return [
        Received(**dict(receipt), folder=path.parent, is_replaced=path != paths[-1])
        for path in paths
        if (receipt := read_stored(path, Receipt))
    ]


def attest(kit: Path, says: Attestation) -> Signature:
    from fedmerit.deploy.plan import sign

    try:
        key, certificate = (kit / KEY).read_bytes(), (kit / CERTIFICATE).read_text()
    except OSError:
        raise RunError(
            f"Site {quoted(says.site)} cannot read its {KEY} and {CERTIFICATE}, and so cannot sign. "
            "Ask it to restore its kit."
        ) from None
    return Signature(says=says, certificate=certificate, value=sign(key, says.content))


def receive(kit: Path, site: str, policy: Policy, request: Deliver) -> Signature:
    """One plan gets one digest, so no rewritten run can be signed in the place of the first."""
    store, digest = PlanStore(kit), request.digests[-1]
    plan = _approved_plan(store, site, request.plan, policy)
    study = plan.amends or request.plan
    files: dict[str, bytes] = {name: own.tobytes() for name, own in request.files.items()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    if sum(map(len, files.values())) > 8 * policy.max_parameters + _BYTES_BESIDE_THE_MODEL:
        raise _refusal(site, "it was sent more than its largest model takes")
    receipts = receipts_of(store, study)
    is_repeat = bool(receipts) and (receipts[-1].plan, receipts[-1].digest) == (
        request.plan,
        digest,
    )
    earlier = receipts[: len(receipts) - is_repeat]
    for receipt in earlier:
        if request.plan in (receipt.plan, study) or receipt.digest not in request.digests[:-1]:
            raise _refusal(
                site, f"it has already signed the digest {receipt.digest} for this study"
            )
    if is_repeat and receipts[-1].files != hashes:
        raise _refusal(site, "it has already been given other files with this digest")
    amount = _checked_payout(site, plan, files)
    says = Attestation(
        site=site,
        plan=request.plan,
        digest=digest,
        earlier=tuple(receipt.digest for receipt in earlier),
        amount=amount,
        statement=hashes.get(STATEMENT),
        model=_fingerprint(site, files[_MODEL]) if _MODEL in files else None,
    )
    signature = attest(kit, says)
    if not is_repeat:
        new = Receipt(
            site=site,
            name=plan.name,
            study=study,
            plan=request.plan,
            digest=digest,
            time=now(),
            amount=amount,
            currency=plan.payment.currency if plan.payment and amount else None,
            files=hashes,
        )
        folder = store.folder(study) / RECEIVED / f"{len(receipts) + 1:03}"
        write_files(folder, files | {RECEIPT: stored_bytes(new)})
    return signature


def _approved_plan(store: PlanStore, site: str, digest: str, policy: Policy) -> StudyPlan:
    proposal, verdict = store.proposal(digest), store.verdict(digest)
    if not (proposal and verdict and verdict.was_approved and proposal.plan.is_recorded):
        raise _refusal(site, "it has approved no such plan")
    if proposal.plan.amends:
        if state_of(proposal, verdict, policy.approval == "ask") != "approved":
            raise _refusal(site, "it has not approved this payment")
        if _approved_plan(store, site, proposal.plan.amends, policy).amends:
            raise _refusal(site, "this payment names another payment as its study")
    return proposal.plan


def _checked_payout(site: str, plan: StudyPlan, files: dict[str, bytes]) -> str | None:
    if WORKINGS not in files:
        if STATEMENT in files or plan.amends:
            raise _refusal(site, "it got no figures with which to check its payout")
        return None
    if plan.payment is None:
        raise _refusal(site, "the plan that it approved has no payment")
    try:
        return checked_amount(files[WORKINGS], site, plan.payment, plan.sites)
    except PayoutError as error:
        raise _refusal(site, str(error)) from None


def _fingerprint(site: str, model: bytes) -> str:
    try:
        return model_fingerprint(safetensors.numpy.load(model))
    except (SafetensorError, KeyError, ValueError):
        raise _refusal(site, "the model that it got is damaged") from None


def _refusal(site: str, why: str) -> RunError:
    return RunError(f"Site {quoted(site)} does not sign: {why}.")
