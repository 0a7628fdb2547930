"""Fairness as an analysis of a horizontal run: which models are audited, saved and reported."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis, Loop, Session, Tensors
from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.data.schema import Schema
from fedmerit.data.treatment import Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.audit import is_audited, mitigate_and_audit, require_enough_rows
from fedmerit.fairness.findings import findings
from fedmerit.fairness.gaps import View, views
from fedmerit.fairness.mitigation.base import MITIGATED
from fedmerit.fairness.records import Fairness, MitigationRound, flat
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import FairnessSettings
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.model import Model
from fedmerit.models.family import Setup
from fedmerit.models.stored import model_vector, peer_prefix
from fedmerit.models.training.records import Plan, Record, first_of, last_round
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.valuation.coalitions.designs import coalition_weights


class FairnessAnalysis(Analysis):
    records = (MitigationRound, Fairness)
    queries = ("fedmerit.fairness.queries", "fedmerit.fairness.audit_queries")
    sections: ClassVar = {50: "fedmerit/fairness/section.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        if (asked := setup.options.topic(FairnessSettings)).fair:
            require_enough_rows(
                make_server(setup.context(plan), asked, setup.stored.table, setup.model)
            )
        return plan

    def after_training(self, run: Session) -> None:
        if (asked := run.options.topic(FairnessSettings)).sensitive:
            server = make_server(run.trainer.context, asked, run.stored.table, run.model)
            run.tensors = with_fairness(run.loop, server, run.model, run.trainer, run.tensors)

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        if record := first_of(records, Fairness):
            plan = plan.without(last_round(records).lost)
            add_fairness(results, plan, record)
            if "survival" in results:
                add_unaudited_rows(results, plan, record.lost)


FAIRNESS = FairnessAnalysis()


def make_server(
    context: TrainingContext, fairness: FairnessSettings, schema: Schema, model: Model
) -> FairnessServer:
    parts = context, fairness, schema, model.initial()
    if context.federation.totals is None:
        return FairnessServer(*parts)
    from fedmerit.fairness.server import SecureFairnessServer

    return SecureFairnessServer(*parts, context.federation.totals)


def with_fairness(
    loop: Loop, server: FairnessServer, model: Model, trainer: Trainer, tensors: Tensors
) -> Tensors:
    """Do what the ledger lacks of the mitigation and audit, and return the tensors to save."""
    if not is_audited(loop):
        coalitions = trainer.coalition_models(loop.state)
        mitigate_and_audit(
            loop,
            server,
            _trained_models(server, model, tensors),
            lambda chosen: (
                list(map(flat, replace(server, chosen=chosen).held_out_totals(coalitions)))
                if coalitions
                else []
            ),
        )
    if MITIGATED not in loop.state:
        return tensors
    treatment = Treatment.from_tensors(loop.state)
    return tensors | model.tensors(loop.state[MITIGATED]) | treatment.tensors


def _trained_models(server: FairnessServer, model: Model, tensors: Tensors) -> ModelStack:
    """Each site's own model where it has one, and otherwise the shared one."""
    plan = server.plan
    prefixes = {
        site: peer_prefix(plan, site) for site in plan.sites if plan.own_models or plan.graph
    }
    own = {
        site: model_vector(model, tensors, prefix)
        for site, prefix in prefixes.items()
        if site not in server.federation.lost
    }
    shared = server.initial if plan.graph else model_vector(model, tensors)
    return ModelStack(shared[None], [own])


_CONSTANT, _MOST_UNAUDITED = 0.01, 0.1


def add_fairness(results: dict[str, Any], plan: Plan, record: Fairness) -> None:
    results |= findings(record)
    for view in views(record.groupings, record.favourable) if record.coalitions else ():
        results["fairness"][view.name]["contributions"] = _moving_the_gap(view, plan, record)
    if record.mitigated is None:
        return
    stayed, mitigation = plan.without(record.lost), results["mitigation"]
    mitigation["before"]["model"] = results["model"]
    results["model"] = stayed.pooled(record.mitigated.model)
    if record.total_rounded:
        # The withheld cells are mostly errors, so the tables flatter the model.
        for side, metrics in (
            ("before", mitigation["before"]["model"]),
            ("after", results["model"]),
        ):
            mitigation[side]["accuracy"] = metrics.get("accuracy", mitigation[side]["accuracy"])
    for site, found in results["sites"].items():
        scored = stayed.scorer_of(site) in stayed.scorers
        own = record.mitigated.model[stayed.scorer_of(site)][plan.utility] if scored else None
        found["utility_mitigated"] = own and plan.sign * own
    results["warnings"][:0] = [notice.model_dump() for notice in _cautions(mitigation)]


def _moving_the_gap(view: View, plan: Plan, record: Fairness) -> dict[str, Any]:
    """By measure, criterion and site. No one at all decides alike for everyone: a gap of zero."""
    design, found = plan.designs["retraining"], dict[str, Any]()
    counts = [view.compared_counts(own) for own in record.coalitions]
    worth = {
        name: [0.0, *(gaps.gap(own, name) for own in counts)] for name in list(gaps.RATES_OF)[:3]
    }
    for measure in (name for name in ("shapley", "loo") if name in design.estimators):
        weights = plan.split(design.players) @ coalition_weights(design, measure)
        found[measure] = {
            name: None
            if None in values
            else dict(zip(plan.sites, (weights @ np.array(values)).tolist(), strict=True))
            for name, values in worth.items()
        }
    return found


def _cautions(mitigation: Mapping[str, Any]) -> Iterator[Notice]:
    after, name = mitigation["after"], mitigation["criterion"].replace("-", " ")
    if mitigation["met"] is None:
        detail = (
            "The held-out rows have too few groups to judge the mitigation."
            if after["gap"] is None
            else "The sites' rounding of small cells leaves open whether the tolerance is met."
        )
        yield Notice(kind="tolerance-unjudged", detail=detail)
    elif not mitigation["met"]:
        is_open = mitigation.get("verdict") == "inconclusive"
        detail = (
            f"The tolerance of {mitigation['tolerance']:g} {'may not be' if is_open else 'was not'} met: "
            f"on held-out rows the gap in {name} by {quoted(after['column'])} is {after['gap']:.3f}"
            f"{', and its confidence interval includes the tolerance' * is_open}."
        )
        yield Notice(kind="tolerance-missed", detail=detail)
    if after["gap"] is None and "rounding" in after:
        return
    if not _CONSTANT < after["selection_rate"] < 1 - _CONSTANT:
        detail = "The mitigated model decides alike for nearly everyone, which closes any gap."
        yield Notice(kind="constant-model", detail=detail)
    if mitigation["unsteered"]:
        detail = (
            f"These groups have too few training rows to mitigate for, and are left out of the verdict on "
            f"the tolerance: {listed(mitigation['unsteered'], 6)}."
        )
        yield Notice(kind="small-groups", detail=detail)


def add_unaudited_rows(results: dict[str, Any], plan: Plan, lost: Collection[str]) -> None:
    """Those censored before the horizon."""
    at_sites = sum(rows.rows_validation for site, rows in plan.sites.items() if site not in lost)
    rows = at_sites or plan.validation_rows[COORDINATOR]
    count = results["survival"]["rows_unaudited"] = rows - results["audit"]["rows"]
    if count > _MOST_UNAUDITED * rows:
        detail = (
            f"The fairness figures leave out {count:,} of {rows:,} rows, which were censored before the "
            "horizon. The rest overstate how common the event is, most of all in a group that was "
            "followed for less long. An earlier --horizon leaves out fewer."
        )
        results["warnings"].append(Notice(kind="censored-in-audit", detail=detail).model_dump())
