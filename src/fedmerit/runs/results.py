"""results.json, computed from the ledger's records alone."""

from collections.abc import Sequence
from typing import Any

from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.registry import family_of
from fedmerit.models.training.records import Alone, Plan, Record, of_kind, own_rounds
from fedmerit.runs.migrations import FORMAT
from fedmerit.runs.registry import analyses
from fedmerit.runs.report.performance import pooled_results, site_performance
from fedmerit.validation.results import last_refit
from fedmerit.valuation.flags import attendance
from fedmerit.valuation.values import margin


def compute_results(records: Sequence[Record]) -> dict[str, Any]:
    first_plan, alone = of_kind(records, Plan)[0], of_kind(records, Alone)[0]
    start, *rounds = own_rounds(records)
    plan = first_plan.without(rounds[-1].lost)
    curve = [plan.pooled(record.model) for record in (start, *rounds)]
    chance, attended = plan.pooled(plan.chance), attendance(plan, rounds)
    results: dict[str, Any] = {
        "format": FORMAT,
        "task": plan.task,
        "label": plan.label,
        "classes": list(plan.classes),
        "columns": list(plan.columns),
        "utility": plan.utility,
        "model": curve[-1],
        "chance": chance,
        "validation": "coordinator" if COORDINATOR in plan.chance else "sites",
        "sites": {
            site: {
                **rows.model_dump(),
                "utility": plan.site_utility(rounds[-1].model, site),
                "utility_alone": alone.utilities.get(site),
                "gain_margin": _gain_margin(plan, alone, site),
                "rounds_attended": attended[site],
            }
            for site, rows in plan.sites.items()
        },
        "flags": [],
        "warnings": [notice.model_dump() for notice in plan.notices],
        "settings": {**plan.settings, "epochs": plan.epochs, "measure": list(plan.measures)},
        "history": {
            "model": {metric: [point[metric] for point in curve] for metric in curve[0]},
            "sites": {
                site: [plan.site_utility(record.model, site) for record in (start, *rounds)]
                for site in plan.scorers
                if site != COORDINATOR
            },
        },
    }
    if plan.choice is not None:
        results["model_choice"] = plan.choice.model_dump()
    if plan.vertical is not None:
        results |= {"validation": "label holder", "vertical": plan.vertical.model_dump(mode="json")}
    if judged := rounds[-1].summary:
        delivered = (last_refit(records) or rounds[-1]).summary or judged
        family_of(results).add_results(results, delivered, judged, len(rounds))
    if any(plan.incomplete.values()):
        handling = "complete-cases" if plan.settings["complete_cases"] else "filled"
        results["missing"] = {"handling": handling, "sites": plan.incomplete}
        if raised := [
            s for s, count in plan.incomplete.items() if count == plan.smallest_count > 1
        ]:
            results["missing"]["at_most"] = raised
    for analysis in analyses():
        analysis.add_results(results, first_plan, records)
    if alone.pooled:
        results["pooled"] = pooled_results(alone.pooled, plan.scorers)
    results["performance"] = site_performance(results)
    return results


def _gain_margin(plan: Plan, alone: Alone, site: str) -> float | None:
    """The half-width of the interval of a site's gain from joining."""
    if site not in alone.gain_errors:
        return None
    return float(margin(alone.gain_errors[site], plan.groups[plan.scorer_of(site)] - 1))
