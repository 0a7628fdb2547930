"""Adding a run's fairness findings to its results."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedmerit.contribution.designs import coalition_weights
from fedmerit.core.errors import listed, quoted
from fedmerit.core.notices import Notice
from fedmerit.fairness import gaps
from fedmerit.fairness.findings import findings
from fedmerit.fairness.views import View, views
from fedmerit.ledger.fairness_records import Fairness
from fedmerit.ledger.records import Plan
from fedmerit.protocol import Metric

Metrics = Mapping[str, Mapping[Metric, float]]
_CONSTANT = 0.01


def add_fairness(
    results: dict[str, Any],
    plan: Plan,
    record: Fairness,
    pool: Callable[[Plan, Metrics], dict[str, float]],
) -> None:
    results |= findings(record)
    for view in views(record.groupings, record.favourable) if record.coalitions else ():
        results["fairness"][view.name]["contributions"] = _moving_the_gap(view, plan, record)
    if record.mitigated is None:
        return
    stayed, mitigation = plan.without(record.lost), results["mitigation"]
    mitigation["before"]["model"] = results["model"]
    results["model"] = pool(stayed, record.mitigated.model)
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
