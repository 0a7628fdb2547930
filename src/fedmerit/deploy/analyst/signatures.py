"""signatures.json: the sites' signatures on a run's digests. No seal can cover what signs it.

What each real site is due from a sealed run. It holds nothing that is another site's own.

Checking a run against what its sites signed.

Whoever rewrites a folder can also replace every certificate in it. So only the consortium's root
certificate or a site's own receipt, which come from outside the folder, make this a proof.
"""

import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, listed, quoted
from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.data.treatment import PREFIX
from fedmerit.deploy.plan import (
    STATEMENT,
    WORKINGS,
    Approval,
    Attestation,
    Signature,
    StudyPlan,
    approval_in,
    model_fingerprint,
)
from fedmerit.deploy.site.receipts import Receipt
from fedmerit.models.stored import MODEL, SCHEMA, VerticalSchema, peer_prefix
from fedmerit.models.survival import SITE_BASELINES
from fedmerit.models.training.records import RoundRecord
from fedmerit.payouts.own_payout import workings
from fedmerit.payouts.payments import STATEMENTS, Payment, claims_of
from fedmerit.payouts.statements import statement_name
from fedmerit.payouts.terms import PaymentTerms, Terms
from fedmerit.runs.ledger.model_files import ModelFiles, Usage
from fedmerit.runs.ledger.records import Seal
from fedmerit.runs.ledger.sealed import SealedRun

SIGNATURES = "signatures.json"


class Signatures(Frozen):
    """`payments` holds the plan of each later payment that a site has signed."""

    signatures: tuple[Signature, ...] = ()
    payments: tuple[StudyPlan, ...] = ()

    def signers(self, *digests: str) -> set[str]:
        return {own.says.site for own in self.signatures if own.says.digest in digests}


def read_signatures(folder: Path) -> Signatures:
    try:
        return Signatures.model_validate_json((folder / SIGNATURES).read_bytes())
    except FileNotFoundError:
        return Signatures()
    except (OSError, ValidationError):
        raise RunError(
            f"{SIGNATURES} is damaged. Restore it from a copy, or remove it and run `fedmerit deliver`."
        ) from None


def add_signature(folder: Path, signature: Signature, plan: StudyPlan) -> None:
    found = read_signatures(folder)
    is_new = plan.amends is not None and plan.digest not in (own.digest for own in found.payments)
    found = Signatures(
        signatures=(*found.signatures, signature), payments=(*found.payments, *[plan] * is_new)
    )
    write_atomically(folder / SIGNATURES, json_bytes(found.model_dump(exclude_defaults=True)))


COLUMNS = "columns.json"


class Dues:
    def __init__(self, run: SealedRun) -> None:
        self._run, usage = run, Usage.of(run.manifest.settings, run.plan.sites)
        self._model = ModelFiles(run.read(SCHEMA), safetensors.numpy.load(run.read(MODEL)), usage)

    def files(self, site: str) -> dict[str, bytes]:
        return self._model_files(site) | self._payment_files(site)

    def tensors(self, site: str) -> dict[str, np.ndarray]:
        """The shared model, or else only its own model or its own part. Empty if it has none."""
        tensors, stored = self._model.tensors, self._model.stored
        if isinstance(stored, VerticalSchema):
            own = f"party.{list(stored.parties).index(site)}"
            is_lead = site == stored.roles.label_holder
            return {
                name: tensor
                for name, tensor in tensors.items()
                if name == own or (is_lead and not name.startswith("party."))
            }
        if self._model.has_own_models or self._run.plan.own_models:
            prefix = peer_prefix(self._run.plan, site)
            if not any(name.startswith(prefix) for name in tensors):
                return {}
            return {n: tensor for n, tensor in tensors.items() if n.startswith((prefix, PREFIX))}
        if follow_up := stored.table.target.time:
            is_own = np.array([name == site for name in follow_up.strata])[:, None]
            return tensors | {SITE_BASELINES: np.where(is_own, tensors[SITE_BASELINES], np.nan)}
        return tensors

    def _model_files(self, site: str) -> dict[str, bytes]:
        tensors, stored = self.tensors(site), self._model.stored
        if isinstance(stored, VerticalSchema):
            columns = json_bytes(stored.parties[site].model_dump())
            return {MODEL: safetensors.numpy.save(tensors), COLUMNS: columns}
        own = replace(self._model, tensors=tensors)
        return {MODEL: own.model_file(), SCHEMA: own.schema_file} if tensors else {}

    def _payment_files(self, site: str) -> dict[str, bytes]:
        run, payment = self._run, self._run.payment
        if payment is None:
            return {}
        claims = claims_of(run.results(), run.records, Terms(**dict(payment.terms)))
        return {
            STATEMENT: run.read(statement_of(payment, site)),
            WORKINGS: workings(site, payment.settled["payouts"][site], claims, payment.terms),
        }


def statement_of(payment: Payment, site: str) -> str:
    number = 1 + list(payment.settled["payment"]["sites"]).index(site)
    return f"{STATEMENTS}/{statement_name(number, site)}"


_DISTRUST = "Do not rely on this folder."


def check_signatures(run: SealedRun, root: Path | None = None) -> None:
    """With a `root`, every site that stayed to the end must have signed the current digest."""
    approval, found = approval_in(run.manifest.approval), read_signatures(run.folder)
    if approval is None:
        if root is not None or found.signatures:
            raise RunError(
                "No site approved this run's plan: it was simulated, is from before sites signed, or "
                f"was rewritten without the signatures. If real sites signed it: {_DISTRUST}"
            )
        return
    _check_approvals(run, approval)
    plans, dues = {plan.digest: plan for plan in (approval.plan, *found.payments)}, Dues(run)
    for own in found.signatures:
        plan = plans.get(own.says.plan)
        if problem := signature_problem(run, dues, own, plan) if plan else "is for another plan":
            raise RunError(f"The signature of site {quoted(own.says.site)} {problem}. {_DISTRUST}")
    _check_certificates((*approval.signatures.values(), *found.signatures), root)
    _check_complete(run, found, strict=root is not None)


def check_receipt(run: SealedRun, path: Path) -> None:
    """A receipt is a site's own note of the digest that it signed."""
    try:
        receipt = Receipt.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise InputError(
            f"--receipt {quoted(str(path), 300)} is no receipt. Name a receipt.json from the folder "
            "that `fedmerit received` shows."
        ) from None
    given = f"Site {quoted(receipt.site)} was given the digest {receipt.digest}"
    if receipt.digest not in run.digests:
        raise RunError(f"{given}, which this folder lacks. It is another run, or was rewritten.")
    if receipt.digest != run.digest:
        raise RunError(
            f"{given}. That covers the contributions, but `fedmerit pay` has replaced the payouts "
            "since. Use the site's later receipt; if it has none, it has not agreed to them."
        )
    if receipt.amount != (run.payment and run.payment.settled["payouts"].get(receipt.site)):
        raise RunError(f"{given}, but with another payout than this folder's. {_DISTRUST}")


def signature_problem(run: SealedRun, dues: Dues, own: Signature, plan: StudyPlan) -> str | None:
    """Where a site's signature on a digest, under this plan, does not fit the run."""
    says, approval = own.says, approval_in(run.manifest.approval)
    assert approval is not None
    if not own.signer or says.site not in run.plan.sites:
        return "is not valid"
    if says.plan != plan.digest or (plan.amends or plan.digest) != approval.plan.digest:
        return "is for another plan"
    if says.digest not in run.digests or not set(says.earlier) <= set(run.digests):
        return "is for another digest: the run was rewritten"
    records = run.records[: run.hashes.index(str(says.digest)) + 1]
    seal, payment = records[-1], next((r for r in records[::-1] if isinstance(r, Payment)), None)
    assert isinstance(seal, Seal)
    paid: tuple[str | None, str | None] = (None, None)
    if payment is not None:
        if not _follows(run, payment.terms, plan, approval.out):
            return "is for another payment rule"
        paid = payment.settled["payouts"][says.site], seal.files[statement_of(payment, says.site)]
    if (says.amount, says.statement) != paid:
        return "is for another payout or statement"
    tensors = dues.tensors(says.site)
    return (
        None
        if says.model == (model_fingerprint(tensors) if tensors else None)
        else "is for another model"
    )


def _follows(run: SealedRun, terms: PaymentTerms, plan: StudyPlan, out: Collection[str]) -> bool:
    if plan.payment is None:
        return False
    agreed = plan.payment.without(out)
    left_open = {
        "payment_date": agreed.payment_date or terms.payment_date,
        "measure": agreed.measure or run.results().get("measure"),
        "revision": terms.revision,
    }
    return dict(terms) == dict(agreed) | left_open


def _check_approvals(run: SealedRun, approval: Approval) -> None:
    for site in run.plan.sites:
        own = approval.signatures.get(site)
        if not (
            own and own.says == Attestation(site=site, plan=approval.plan.digest) and own.signer
        ):
            raise RunError(f"Site {quoted(site)} did not sign this run's plan. {_DISTRUST}")


def _check_certificates(signatures: Collection[Signature], root: Path | None) -> None:
    from fedmerit.deploy.plan import is_issued_by

    holders: dict[str | None, str] = {}
    for own in signatures:
        site = own.says.site
        if (other := holders.setdefault(own.signer, site)) != site:
            raise RunError(f"One certificate signs for {listed((other, site))}. {_DISTRUST}")
        try:
            is_trusted = root is None or is_issued_by(own.certificate, root.read_bytes())
        except (OSError, ValueError):
            raise InputError(
                f"--root {quoted(str(root), 300)} is no certificate. Name startup/rootCA.pem in your kit."
            ) from None
        if not is_trusted:
            raise RunError(
                f"The certificate that signs for site {quoted(site)} is not from this consortium. If "
                f"--root is its certificate, the signatures were replaced. {_DISTRUST}"
            )


def _check_complete(run: SealedRun, found: Signatures, strict: bool) -> None:
    if not found.signatures:
        raise RunError(
            f"The sites approved this run, but none has signed its digest: {SIGNATURES} was removed, "
            "or the run never reached them. Do not rely on it until `fedmerit deliver` has succeeded."
        )
    lost = {site for r in run.records if isinstance(r, RoundRecord) for site in r.lost}
    current, ever = found.signers(run.digest), found.signers(*run.digests)
    for sites, what in (
        ([s for s in run.plan.sites if s not in ever], "has not signed this run's digest"),
        (
            [s for s in run.plan.sites if s in ever - current],
            "signed the contributions, but not the payouts that `fedmerit pay` has made since",
        ),
    ):
        if sites:
            message = f"Site {listed(sites)} {what}. `fedmerit deliver` asks it to."
            if strict and (set(sites) - lost or not current):
                raise RunError(message)
            warnings.warn(message, stacklevel=2)
