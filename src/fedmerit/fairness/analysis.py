"""Fairness as an analysis of a run: after training it mitigates if asked, counts by group, and reports."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis, Loop, Session
from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.findings import findings, unjudged
from fedmerit.fairness.mitigator import MITIGATED, constrained_rows, rate_weights
from fedmerit.fairness.outcomes import Outcome
from fedmerit.fairness.records import (
    Fairness,
    Mitigated,
    MitigationRound,
    Outcomes,
    View,
    flat,
    summed,
    views,
)
from fedmerit.fairness.rounds import RETRAINED, MitigationRounds, StageRetraining, stage_retrainings
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import MITIGATIONS, FairnessSettings
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.family import Setup
from fedmerit.models.stored import model_vector, peer_prefix
from fedmerit.models.training.records import Plan, Record, State, first_of, last_round
from fedmerit.models.training.scoring import ModelStack
from fedmerit.valuation.designs import coalition_weights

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
    before["sites"] = {site: found["utility"] for site, found in results["sites"].items()}
    for site, found in results["sites"].items():
        found["utility"] = plan.site_utility(metrics, site)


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


def require_enough_rows(server: FairnessServer) -> None:
    """Refuse groups that are too small to mitigate for. This needs no trained model."""
    criterion, view = str(server.fairness.fair), server.finest_view
    sizes = server.training_total(server.initial).sum(axis=2)
    # The most that a rate can rest on: every row gets the decision that puts it in the denominator.
    decisions = np.eye(2)[rate_weights(criterion, view.favourable)[1][0].argmax(axis=1)]
    constrained_rows(criterion, view, sizes[..., None] * decisions)


def is_audited(loop: Loop) -> bool:
    return first_of(loop.records, Fairness) is not None


def mitigate_and_audit(
    loop: Loop,
    server: FairnessServer,
    trained: ModelStack,
    count_coalitions: Callable[[Outcome], list[Outcomes]],
) -> None:
    """Write the `Fairness` record. A mitigation leaves its model and treatment in the run's state.

    Args:
        trained: The model that each holder of validation rows was given.
        count_coalitions: Gives the outcomes of each retrained coalition's model.
    """
    shared, rounds = trained.shared[0], []
    if method := server.fairness.mitigation_name:
        rounds = loop.run(MitigationRounds(server, shared, method), f"Mitigation, by {method}")
    stages = stage_retrainings(server, shared) if server.fairness.stage_impact else []
    for stage in stages:
        loop.run(stage, f"Retraining, for the impact of {stage.without}")
    loop.status("Counting outcomes by group.")
    count = partial(_count, server, loop.state, trained, rounds, stages, count_coalitions)
    kept = {name: array for name, array in loop.state.items() if not name.startswith(RETRAINED)}
    loop.commit(loop.attempt(count), kept)


def _count(
    server: FairnessServer,
    state: State,
    trained: ModelStack,
    rounds: Sequence[MitigationRound],
    stages: Sequence[StageRetraining],
    count_coalitions: Callable[[Outcome], list[Outcomes]],
) -> Fairness:
    """Every model is counted in this one step, so that all counts are of the same sites' rows."""
    for earlier in (server.rounded, server.blurred, server.small):
        earlier.clear()
    each = {own: _outcomes(replace(server, chosen=own), trained) for own in server.outcomes}
    server = replace(server, chosen=max(each, key=lambda own: _parity(server, each[own])))
    final, treatment, mitigated, outcomes = trained, None, None, each[server.outcome]
    if rounds:
        final, treatment = ModelStack(state[MITIGATED][None]), Treatment.from_tensors(state)
        last = rounds[-1]
        mitigated = Mitigated(
            **last.model_dump(include={"aim", "unsteered", "figures"}),
            method=last.stage,
            criterion=str(server.fairness.fair),
            # Any earlier rounds were given up when a site was lost.
            tried=[point for record in rounds[-1 - last.number :] for point in record.tried],
            needs_groups=treatment.needs_groups,
            before=outcomes,
            aims=MITIGATIONS[last.stage].aims,
            model=server.metrics(state[MITIGATED], treatment),
        )
        outcomes = _outcomes(server, final, treatment)
    consistency = server.held_out("consistency", final, treatment)
    errors = _errors(server, trained) if server.schema.target.task == "regression" else []
    is_personal = server.training.algorithm_entry.keeps_shared_model
    shared = _outcomes(server, ModelStack(trained.shared)) if is_personal else {}
    rounded = dict(sorted(server.rounded.items()))
    # One holder's rounding would drown the small differences between these models' gaps.
    is_lone = len(server.plan.chance) == 1 and not server.federation.totals
    coalitions = [] if rounded and is_lone else count_coalitions(server.outcome)
    without: dict[str, Outcomes | None] = {own.without: own.outcomes(state) for own in stages}
    are_exact = not (server.rounded and is_lone)
    return Fairness(
        groupings=server.schema.groupings,
        classes=server.outcome.classes,
        favourable=server.outcome.favourable,
        tolerance=server.fairness.tolerance,
        inputs=server.sensitive_inputs,
        outcomes=outcomes,
        consistency={holder: found[0] for holder, found in consistency.items() if found[1]},
        coalitions=coalitions if are_exact else [],
        stages=without if are_exact else {},
        rounded=rounded,
        blurred=tuple(sorted(server.blurred)),
        small=tuple(sorted(server.small)),
        comparisons_withheld=not are_exact,
        mitigated=mitigated,
        lost=tuple(sorted(server.federation.lost)),
        each_outcome={own.name: found for own, found in each.items()} if len(each) > 1 else {},
        errors=errors,
        shared={site: own for site, own in shared.items() if site or len(shared) == 1},
        sizes=server.site_sizes(),
    )


def _parity(server: FairnessServer, outcomes: dict[str, Outcomes]) -> float:
    every = views(server.schema.groupings, 1)
    counts = (view.compared_counts(summed(outcomes)) for view in every)
    return max(gaps.gap(own, "statistical_parity", gaps.SMALL) or 0 for own in counts)


def _errors(server: FairnessServer, model: ModelStack) -> list[list[float]]:
    """The sites' sums are of standardised numbers, and these in the label's units."""
    target = server.schema.target
    sums = np.sum(list(server.held_out("errors", model).values()), (0, 2))
    sums = sums * target.scale ** np.array([0, 1, 2, 1, 2, 1])
    sums[:, 2] += 2 * target.mean * sums[:, 1] + target.mean**2 * sums[:, 0]
    sums[:, 1] += target.mean * sums[:, 0]
    return sums.tolist()


def _outcomes(
    server: FairnessServer, model: ModelStack, treatment: Treatment | None = None
) -> dict[str, Outcomes]:
    found = server.held_out("outcomes", model, treatment)
    return {holder: flat(own) for holder, own in found.items()}
