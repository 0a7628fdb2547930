"""Checking a run against what its sites were due and signed, in signatures.json. No seal covers that.

Whoever rewrites a folder can also replace every certificate in it. So only the consortium's root
certificate or a site's own receipt, which come from outside the folder, make this a proof.
"""

import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from cryptography import x509
from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, listed, quoted
from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.data.treatment import PREFIX
from fedmerit.deploy.plan import (
    COLUMNS,
    STATEMENT,
    WORKINGS,
    Signature,
    StudyPlan,
    approval_in,
    model_fingerprint,
)
from fedmerit.deploy.site.studies import Receipt
from fedmerit.models.stored import MODEL, SCHEMA, VerticalSchema, peer_prefix
from fedmerit.models.survival import SITE_BASELINES
from fedmerit.models.training.records import RoundRecord
from fedmerit.payouts.analysis import Payment, claims_of, statement_files
from fedmerit.payouts.own_payout import workings
from fedmerit.payouts.terms import Terms
from fedmerit.runs.ledger.journal import Seal
from fedmerit.runs.ledger.sealed import ModelFiles, SealedRun, Usage

SIGNATURES = "signatures.json"
_DISTRUST = "Do not rely on this folder."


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
    payments = found.payments
    if plan.amends and plan.digest not in (own.digest for own in payments):
        payments += (plan,)
    found = Signatures(signatures=(*found.signatures, signature), payments=payments)
    write_atomically(folder / SIGNATURES, json_bytes(found.model_dump(exclude_defaults=True)))


class Dues:
    """What each real site is due from a sealed run. It holds nothing that is another site's own."""

    def __init__(self, run: SealedRun) -> None:
        self._run, usage = run, Usage.of(run.manifest, run.plan.sites)
        self._model = ModelFiles(run.read(SCHEMA), safetensors.numpy.load(run.read(MODEL)), usage)

    def files(self, site: str) -> dict[Any, bytes]:
        run, tensors, stored = self._run, self.tensors(site), self._model.stored
        files = {}
        if isinstance(stored, VerticalSchema):
            files[MODEL] = safetensors.numpy.save(tensors)
            files[COLUMNS] = json_bytes(stored.parties[site].model_dump())
        elif tensors:
            files[MODEL] = replace(self._model, tensors=tensors).model_file()
            files[SCHEMA] = self._model.schema_file
        if payment := run.payment:
            claims = claims_of(
                run.results(), run.records, Terms(**dict(payment.terms)), payment.new_rows
            )
            names = statement_files(run.seal.files, payment.settled["payment"]["sites"])
            files[STATEMENT] = run.read(names[site])
            amount = payment.settled["payouts"][site]
            files[WORKINGS] = workings(site, amount, claims, payment.terms)
        return files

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

    def problem_with(self, own: Signature, plan: StudyPlan | None) -> str | None:
        """Where a site's signature on a digest, under this plan, does not fit the run."""
        run, says, approval = self._run, own.says, approval_in(self._run.manifest.approval)
        assert approval is not None
        if not own.signer or says.site not in run.plan.sites:
            return "is not valid"
        study = plan and (plan.amends or plan.digest)
        if not plan or says.plan != plan.digest or study != approval.plan.digest:
            return "is for another plan"
        if says.digest not in run.digests or not set(says.earlier) <= set(run.digests):
            return "is for another digest: the run was rewritten"
        *records, seal = run.records[: run.hashes.index(str(says.digest)) + 1]
        assert isinstance(seal, Seal)
        amount = statement = None
        if payment := next((r for r in reversed(records) if isinstance(r, Payment)), None):
            agreed = plan.payment and plan.payment.without(approval.out)
            if not (agreed and self._follows(payment.terms, agreed)):
                return "is for another payment rule"
            amount = payment.settled["payouts"][says.site]
            statement = seal.files[
                statement_files(seal.files, payment.settled["payment"]["sites"])[says.site]
            ]
        if (says.amount, says.statement) != (amount, statement):
            return "is for another payout or statement"
        tensors = self.tensors(says.site)
        if says.model != (model_fingerprint(tensors) if tensors else None):
            return "is for another model"
        return None

    def _follows(self, terms: Terms, agreed: Terms) -> bool:
        left_open = {
            "payment_date": agreed.payment_date or terms.payment_date,
            "measure": agreed.measure or self._run.results().get("measure"),
        }
        return dict(terms) == dict(agreed) | left_open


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
    for site in run.plan.sites:
        own = approval.signatures.get(site)
        if not (own and own.approves(site, approval.plan)):
            raise RunError(f"Site {quoted(site)} did not sign this run's plan. {_DISTRUST}")
    plans, dues = {plan.digest: plan for plan in (approval.plan, *found.payments)}, Dues(run)
    for own in found.signatures:
        if problem := dues.problem_with(own, plans.get(own.says.plan)):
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


def _check_certificates(signatures: Collection[Signature], root: Path | None) -> None:
    try:
        authority = None if root is None else x509.load_pem_x509_certificate(root.read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"--root {quoted(str(root), 300)} is no certificate. Name startup/rootCA.pem in your kit."
        ) from None
    holders: dict[str | None, str] = {}
    for own in signatures:
        site = own.says.site
        if (other := holders.setdefault(own.signer, site)) != site:
            raise RunError(f"One certificate signs for {listed((other, site))}. {_DISTRUST}")
        if authority is not None and not own.is_under(authority):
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
    replaced = "signed the contributions, but not the payouts that `fedmerit pay` has made since"
    never = run.plan.sites.keys() - ever
    for sites, what in ((never, "has not signed this run's digest"), (ever - current, replaced)):
        if sites:
            message = f"Site {listed(sorted(sites))} {what}. `fedmerit deliver` asks it to."
            if strict and (sites - lost or not current):
                raise RunError(message)
            warnings.warn(message, stacklevel=2)
