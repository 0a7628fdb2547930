"""Giving each real site its statement, model and digest, and taking its signature in return."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import FedmeritError, InputError, RunError, SitesLostError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.deploy.analyst.asking import Board, decisions, real_sites
from fedmerit.deploy.analyst.signatures import Dues, add_signature, read_signatures
from fedmerit.deploy.engine import RemoteEngine
from fedmerit.deploy.plan import Decision, Deliver, Signature, StudyPlan, approval_in, saying
from fedmerit.federation.coordinator.lock_step import replies_of
from fedmerit.federation.engines import Status
from fedmerit.runs.commands.verify import check_against_ledger
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.ledger.journal import locked
from fedmerit.runs.ledger.sealed import SealedRun, open_sealed
from fedmerit.runs.study.build import make_study

_MOST_BYTES_AT_ONCE = 2**26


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
        courier, plan = _Courier(run), approval.plan
        if courier.unsigned:
            kit = options.get("kit") or (manifest.kit and folder / manifest.kit)
            study = make_study(
                {**options, "engine": "flare", "sites": [*courier.unsigned], "kit": kit}
            )
            inputs = Inputs(study, {}, None, folder)
            with real_sites(inputs, status) as engine:
                engine.leave_out(set(engine.sites) - courier.unsigned.keys())
                if len(run.digests) > 1:
                    plan = _payment_plan(run, plan, study.engine.purpose or "")
                    courier.ask(engine, plan, inputs, status)
                courier.deliver(engine, plan)
    return Delivery(run.digest, courier.signed, courier.unsigned)


def deliver_at_end(engine: RemoteEngine, folder: Path, status: Status) -> None:
    """The run is sealed, so nothing here can fail it."""
    run = open_sealed(folder)
    if (approval := approval_in(run.manifest.approval)) is None or len(run.digests) > 1:
        return
    courier = _Courier(run)
    courier.deliver(engine, approval.plan)
    if courier.signed:
        status(f"Received their share and signed the digest: {listed(courier.signed)}.")
    for why in dict.fromkeys(courier.unsigned.values()):
        warnings.warn(f"{why} The run is complete; `fedmerit deliver` tries again.", stacklevel=2)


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
        payment=run.payment.terms,
        is_recorded=True,
        amends=study.digest,
    )


class _Courier:
    """Goes on with the other sites, whatever one of them does."""

    def __init__(self, run: SealedRun) -> None:
        self._run, self._dues = run, Dues(run)
        signers = read_signatures(run.folder).signers(run.digest)
        self.unsigned = {
            site: f"Site {quoted(site)} left the study, and has received nothing."
            for site in run.plan.sites
            if site not in signers
        }

    @property
    def signed(self) -> tuple[str, ...]:
        return tuple(site for site in self._run.plan.sites if site not in self.unsigned)

    def ask(self, engine: RemoteEngine, plan: StudyPlan, inputs: Inputs, status: Status) -> None:
        found: dict[str, Decision] = {}
        while not found and (sites := self._left(engine)):
            try:
                *_, found = decisions(engine, plan, sites, inputs, status)
            except SitesLostError as error:
                self._give_up(engine, error.sites, "did not answer")
        for site, own in found.items():
            if own.state == "waiting":
                self._give_up(engine, [site], f"has not yet approved payment {plan.id}")
            elif own.state == "declined":
                self._give_up(engine, [site], f"declined the payment{saying(own.reason)}")

    def deliver(self, engine: RemoteEngine, plan: StudyPlan) -> None:
        while sites := self._left(engine):
            requests = self._next_requests(engine, plan, sites)
            try:
                outcomes = engine.exchange_all([{site: own} for site, own in requests.items()])
            except SitesLostError as error:
                self._give_up(engine, error.sites, "did not answer")
                continue
            except FedmeritError as error:
                self._fail(engine, sites if engine.is_cut_off else list(requests), error)
                continue
            for site, outcome in zip(requests, outcomes, strict=True):
                try:
                    self._take_signature(plan, site, replies_of(outcome)[site])
                except FedmeritError as error:
                    self._fail(engine, [site], error)

    def _left(self, engine: RemoteEngine) -> list[str]:
        return [site for site in self.unsigned if site in engine.present]

    def _give_up(self, engine: RemoteEngine, sites: list[str], why: str) -> None:
        engine.drop(sites)
        self.unsigned |= {s: f"Site {quoted(s)} {why}." for s in sites if s in self.unsigned}

    def _fail(self, engine: RemoteEngine, sites: list[str], error: FedmeritError) -> None:
        engine.drop(sites)
        self.unsigned |= dict.fromkeys(sites, str(error))

    def _next_requests(
        self, engine: RemoteEngine, plan: StudyPlan, sites: list[str]
    ) -> dict[str, Deliver]:
        """For as many of these sites as one exchange can hold."""
        requests, held = {}, 0
        for site in sites:
            try:
                dues = self._dues.files(site)
            except FedmeritError as error:
                self._fail(engine, [site], error)
                continue
            files = {name: np.frombuffer(own, np.uint8) for name, own in dues.items()}
            requests[site] = Deliver(plan=plan.digest, digests=self._run.digests, files=files)
            if (held := held + sum(map(len, dues.values()))) > _MOST_BYTES_AT_ONCE:
                break
        return requests

    def _take_signature(self, plan: StudyPlan, site: str, reply: Frozen) -> None:
        assert isinstance(reply, Signature)
        is_asked = (reply.says.site, reply.says.digest) == (site, self._run.digest)
        if problem := self._dues.problem_with(reply, plan) if is_asked else "is on something else":
            raise RunError(f"The signature of site {quoted(site)} {problem}.")
        add_signature(self._run.folder, reply, plan)
        del self.unsigned[site]


def finish(engine: RemoteEngine, inputs: Inputs, status: Status) -> None:
    approval = approval_in(inputs.approval)
    if approval and inputs.with_baselines and inputs.trial is None:
        Board(inputs).finish(approval.plan)
    if inputs.out is not None:
        deliver_at_end(engine, inputs.out, status)
