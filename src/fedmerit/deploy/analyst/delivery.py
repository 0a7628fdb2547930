"""Giving each real site its statement, model and digest, and taking its signature in return."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedmerit.core.errors import FedmeritError, InputError, RunError, SitesLostError, listed, quoted
from fedmerit.deploy.analyst.asking import Board, decisions, real_sites
from fedmerit.deploy.analyst.signatures import (
    Dues,
    add_signature,
    read_signatures,
    signature_problem,
)
from fedmerit.deploy.engine import RemoteEngine
from fedmerit.deploy.plan import Deliver, Signature, StudyPlan, approval_in
from fedmerit.payouts.terms import PaymentTerms
from fedmerit.runs.commands.verify import check_against_ledger
from fedmerit.runs.connect import Status
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.ledger.journal import locked
from fedmerit.runs.ledger.sealed import SealedRun, open_sealed
from fedmerit.runs.study.build import make_study

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Delivery:
    """The sites that have `signed` this digest, and why each other one has not."""

    digest: str
    signed: tuple[str, ...]
    unsigned: dict[str, str]


def deliver(folder: Path, options: Mapping[str, Any], status: Status) -> Delivery:
    """For the sites that missed the end of a run, and for all after `fedmerit pay`."""
    manifest = open_sealed(folder).manifest
    if (approval := approval_in(manifest.approval)) is None:
        raise InputError(
            f"No real site approved the run in {quoted(str(folder), 300)}, so there is no one to "
            "deliver it to. Send its statements yourself."
        )
    with locked(folder):
        run = open_sealed(folder)
        check_against_ledger(run)
        sites, unsigned = _yet_to_sign(run), {}
        if sites:
            stored = {
                "engine": "flare",
                "sites": sites,
                "kit": manifest.kit and folder / manifest.kit,
            }
            given = {name: value for name, value in options.items() if value is not None}
            inputs = Inputs(make_study(stored | given), {}, None, folder)
            with real_sites(inputs, status) as engine:
                engine.leave_out(set(engine.sites) - set(sites))
                courier, plan = _Courier(engine, run), approval.plan
                if len(run.digests) > 1:
                    plan = _payment_plan(run, plan, inputs.study.engine.purpose or "")
                    courier.ask(plan, Board(inputs), status)
                unsigned = courier.deliver(plan)
    return Delivery(run.digest, tuple(s for s in run.plan.sites if s not in unsigned), unsigned)


def deliver_at_end(engine: RemoteEngine, folder: Path, status: Status) -> None:
    """The run is sealed, so nothing here can fail it."""
    run = open_sealed(folder)
    if (approval := approval_in(run.manifest.approval)) is None or len(run.digests) > 1:
        return
    unsigned = _Courier(engine, run).deliver(approval.plan)
    if signed := [site for site in run.plan.sites if site not in unsigned]:
        status(f"Received their share and signed the digest: {listed(signed)}.")
    for why in dict.fromkeys(unsigned.values()):
        warnings.warn(f"{why} The run is complete; `fedmerit deliver` tries again.", stacklevel=2)


def _yet_to_sign(run: SealedRun) -> list[str]:
    signed = read_signatures(run.folder).signers(run.digest)
    return [site for site in run.plan.sites if site not in signed]


def _payment_plan(run: SealedRun, study: StudyPlan, purpose: str) -> StudyPlan:
    """A site approved one rule and signed one payment, so each later one is put to it."""
    assert run.payment is not None
    # Once a site has signed it, the plan stays as it is.
    for plan in read_signatures(run.folder).payments:
        if plan.nonce == run.digest:
            return plan
    return StudyPlan(
        nonce=run.digest,
        name=study.name,
        analyst=study.analyst,
        purpose=purpose,
        sites=tuple(run.plan.sites),
        payment=PaymentTerms(**dict(run.payment.terms)),
        is_recorded=True,
        amends=study.digest,
    )


class _Courier:
    """Goes on with the other sites, whatever one of them does."""

    def __init__(self, engine: RemoteEngine, run: SealedRun) -> None:
        self._engine, self._run, self._sites = engine, run, _yet_to_sign(run)
        self._unsigned = {
            site: f"Site {quoted(site)} left the study, and has received nothing."
            for site in self._sites
            if site not in engine.present
        }

    def ask(self, plan: StudyPlan, board: Board, status: Status) -> None:
        def wait() -> dict[str, Any]:
            return [*decisions(self._engine, plan, self._left(), board, status)][-1]

        for site, own in (self._with_those_present(wait) or {}).items():
            if own.state == "waiting":
                self._unsigned[site] = (
                    f"Site {quoted(site)} has not yet approved payment {plan.id}."
                )
            elif own.state == "declined":
                saying = f", saying {quoted(own.reason, 300)}" if own.reason else ""
                self._unsigned[site] = f"Site {quoted(site)} declined the payment{saying}."

    def deliver(self, plan: StudyPlan) -> dict[str, str]:
        dues = Dues(self._run)
        for site in self._left():
            try:
                self._with_those_present(partial(self._hand_over, site, plan, dues))
            except FedmeritError as error:
                self._unsigned[site] = str(error)
                if self._engine.is_cut_off:
                    return dict.fromkeys(_yet_to_sign(self._run), str(error)) | self._unsigned
        return self._unsigned

    def _left(self) -> list[str]:
        return [site for site in self._sites if site not in self._unsigned]

    def _with_those_present(self, work: Callable[[], Outcome]) -> Outcome | None:
        while self._engine.present and self._left():
            try:
                return work()
            except SitesLostError as error:
                self._engine.drop(error.sites)
                for site in set(error.sites) & set(_yet_to_sign(self._run)):
                    self._unsigned[site] = f"Site {quoted(site)} did not answer."
        return None

    def _hand_over(self, site: str, plan: StudyPlan, dues: Dues) -> None:
        if site in self._unsigned:
            return
        run = self._run
        files = {name: np.frombuffer(own, np.uint8) for name, own in dues.files(site).items()}
        request = Deliver.model_validate(
            {"plan": plan.digest, "digests": run.digests, "files": files}
        )
        reply = self._engine.exchange({site: request}, lambda: None)[site]
        assert isinstance(reply, Signature)
        if reply.says.site != site or reply.says.digest != run.digest:
            problem: str | None = "is on something else"
        else:
            problem = signature_problem(run, dues, reply, plan)
        if problem:
            raise RunError(f"The signature of site {quoted(site)} {problem}.")
        add_signature(run.folder, reply, plan)
