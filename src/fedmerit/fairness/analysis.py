"""Fairness as an analysis of a run: after training it mitigates if asked, counts by group, and reports."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis, Session
from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.audit import is_audited, mitigate_and_audit, require_enough_rows
from fedmerit.fairness.findings import findings, unjudged
from fedmerit.fairness.mitigation.base import MITIGATED
from fedmerit.fairness.outcomes import Outcome
from fedmerit.fairness.records import Fairness, MitigationRound, Outcomes, View, flat
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import FairnessSettings
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.family import Setup
from fedmerit.models.stored import model_vector, peer_prefix
from fedmerit.models.training.records import Plan, Record, first_of, last_round
from fedmerit.models.training.scoring import ModelStack
from fedmerit.valuation.coalitions.designs import coalition_weights

_CONSTANT, _MOST_UNAUDITED = 0.01, 0.1


class FairnessAnalysis(Analysis):
    records = (MitigationRound, Fairness)
    queries = ("fedmerit.fairness.queries", "fedmerit.fairness.audit_queries")
    sections: ClassVar = {50: "fedmerit/fairness/section.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        if (asked := setup.options.topic(FairnessSettings)).fair:
            context, initial = setup.context(plan), setup.model.initial()
            require_enough_rows(FairnessServer(context, asked, setup.stored.table, initial))
        return plan

    def after_training(self, run: Session) -> None:
        asked, loop = run.options.topic(FairnessSettings), run.loop
        if asked.sensitive and not is_audited(loop):
            context, stack = run.trainer.context, run.trainer.coalition_models(loop.state)
            server = FairnessServer(context, asked, run.stored.table, run.model.initial())

            def count_coalitions(chosen: Outcome) -> list[Outcomes]:
                tables = replace(server, chosen=chosen).held_out_totals(stack) if stack else ()
                return list(map(flat, tables))

            mitigate_and_audit(loop, server, _trained_models(server, run), count_coalitions)
        if MITIGATED in loop.state:
            treatment = Treatment.from_tensors(loop.state)
            run.tensors = run.tensors | run.model.tensors(loop.state[MITIGATED]) | treatment.tensors

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        if not (record := first_of(records, Fairness)):
            return
        plan = plan.without(last_round(records).lost)
        results |= findings(record)
        for view in record.views if record.coalitions else ():
            results["fairness"][view.name]["contributions"] = _moving_the_gap(view, plan, record)
        if record.mitigated:
            _add_mitigated_scores(results, plan.without(record.lost), record.mitigated.model)
            results["warnings"][:0] = [own.model_dump() for own in _cautions(results["mitigation"])]
        if "survival" in results:
            _add_unaudited_rows(results, plan, record.lost)


FAIRNESS = FairnessAnalysis()


def _trained_models(server: FairnessServer, run: Session) -> ModelStack:
    """Each site's own model where it has one, and otherwise the shared one."""
    plan, vector = server.plan, partial(model_vector, run.model, run.tensors)
    owners = plan.sites.keys() - run.federation.lost if plan.own_models or plan.graph else ()
    own = {site: vector(peer_prefix(plan, site)) for site in owners}
    return ModelStack((server.initial if plan.graph else vector())[None], [own])


def _add_mitigated_scores(
    results: dict[str, Any], plan: Plan, metrics: Mapping[str, Mapping[Metric, float]]
) -> None:
    before, after = (results["mitigation"][side] for side in ("before", "after"))
    before["model"], results["model"] = results["model"], plan.pooled(metrics)
    if "rounded" in results["audit"]:
        # The withheld cells are mostly errors, so the tables flatter the model.
        before["accuracy"] = before["model"].get("accuracy", before["accuracy"])
        after["accuracy"] = results["model"].get("accuracy", after["accuracy"])
    for site, found in results["sites"].items():
        found["utility_mitigated"] = plan.site_utility(metrics, site)


def _moving_the_gap(view: View, plan: Plan, record: Fairness) -> dict[str, Any]:
    """By measure, criterion and site. No one at all decides alike for everyone: a gap of zero."""
    design, found = plan.designs["retraining"], dict[str, Any]()
    counts = [view.compared_counts(own) for own in record.coalitions]
    for measure in (name for name in ("shapley", "loo") if name in design.estimators):
        weights = plan.split(design.players) @ coalition_weights(design, measure)
        found[measure] = dict.fromkeys(list(gaps.RATES_OF)[:3])
        for name in found[measure]:
            if None not in (worth := [0.0, *(gaps.gap(own, name) for own in counts)]):
                values = (weights @ np.array(worth)).tolist()
                found[measure][name] = dict(zip(plan.sites, values, strict=True))
    return found


def _cautions(mitigation: Mapping[str, Any]) -> Iterator[Notice]:
    after, name = mitigation["after"], mitigation["criterion"].replace("-", " ")
    if mitigation["met"] is None:
        yield Notice(kind="tolerance-unjudged", detail=unjudged(mitigation))
    elif not mitigation["met"]:
        missed, doubt = "was not", ""
        if mitigation["verdict"] == "inconclusive":
            missed, doubt = "may not be", ", and its confidence interval includes the tolerance"
        yield Notice(
            kind="tolerance-missed",
            detail=f"The tolerance of {mitigation['tolerance']:g} {missed} met: on held-out rows the gap in "
            f"{name} by {quoted(after['column'])} is {after['gap']:.3f}{doubt}.",
        )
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


def _add_unaudited_rows(results: dict[str, Any], plan: Plan, lost: Collection[str]) -> None:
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
