"""results.json and contributions.csv, computed from the ledger's records."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fedmerit.contribution.advice import advise
from fedmerit.contribution.flags import attendance, find_flags
from fedmerit.contribution.intervals import margin
from fedmerit.contribution.measures import AUMANN_SHAPLEY
from fedmerit.contribution.valuation import value_by_rows, value_sites
from fedmerit.core.files import csv_bytes
from fedmerit.data.shared_statistics import Statistics
from fedmerit.ledger.fairness_records import Fairness
from fedmerit.ledger.records import FORMAT, Alone, Plan, Record, Round
from fedmerit.ledger.valuation_records import RowValues
from fedmerit.models.ranking import ROC_GRID
from fedmerit.protocol import COORDINATOR, Metric
from fedmerit.results import cautions
from fedmerit.results.coefficients import add_coefficients
from fedmerit.results.contributions import add_contributions, add_peer_values
from fedmerit.results.fairness import add_fairness
from fedmerit.results.model_rewards import add_model_rewards
from fedmerit.results.performance import pooled_results, site_performance
from fedmerit.results.privacy import add_privacy
from fedmerit.results.survival import add_survival, add_unaudited_rows
from fedmerit.results.trees import add_trees
from fedmerit.results.validation import add_validation, last_refit
from fedmerit.results.valuation import add_valuation

Metrics = Mapping[str, Mapping[Metric, float]]
_CSV_FIELDS = ("value", "share", "low", "high", "share_low", "share_high")


def compute_results(records: Sequence[Record]) -> dict[str, Any]:
    first_plan = next(record for record in records if isinstance(record, Plan))
    alone = next(record for record in records if isinstance(record, Alone))
    every_round = [record for record in records if isinstance(record, Round)]
    start, *rounds = (record for record in every_round if record.repeat == 0)
    plan = first_plan.without(rounds[-1].lost)
    curve = [_pooled(plan, record.model) for record in (start, *rounds)]
    chance, attended = _pooled(plan, plan.chance), attendance(plan, rounds)
    by_rows = next((record for record in records if isinstance(record, RowValues)), None)
    valuations = {
        name: value_by_rows(first_plan, by_rows, rounds[: plan.settings["rounds"]])
        if by_rows and name == AUMANN_SHAPLEY
        else value_sites(name, first_plan, [r for r in every_round if r.number])
        for name in plan.measures
    }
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
                "utility": _site_utility(plan, rounds[-1].model, site),
                "utility_alone": alone.utilities.get(site),
                "gain_margin": _gain_margin(plan, alone, site),
                "rounds_attended": attended[site],
            }
            for site, rows in plan.sites.items()
        },
        "flags": find_flags(plan, rounds, alone, valuations, by_rows),
        "warnings": [
            n.model_dump()
            for n in (
                *cautions.verdicts(curve[-1], chance, valuations),
                *cautions.doubts(plan, rounds, alone, valuations),
                *plan.notices,
                *cautions.omissions(plan, rounds, alone, valuations, by_rows),
            )
        ],
        "settings": {**plan.settings, "epochs": plan.epochs, "measure": list(plan.measures)},
        "history": {
            "model": {metric: [point[metric] for point in curve] for metric in curve[0]},
            "sites": {
                site: [_site_utility(plan, record.model, site) for record in (start, *rounds)]
                for site in plan.scorers
                if site != COORDINATOR
            },
        },
    }
    if plan.choice is not None:
        results["model_choice"] = plan.choice.model_dump()
    if plan.vertical is not None:
        results |= {"validation": "label holder", "vertical": plan.vertical.model_dump(mode="json")}
    if valuations:
        add_contributions(results, plan, valuations)
    if by_rows:
        add_valuation(results, plan, by_rows, valuations[AUMANN_SHAPLEY])
    if first_plan.graph is not None:
        _add_peer_results(results, plan, rounds)
        if valuations:
            add_peer_values(results, first_plan, rounds, valuations)
    if plan.statistics is not None:
        _add_advice(results, plan.statistics)
    delivered = last_refit(records) or rounds[-1]
    if delivered.fit is not None:
        add_coefficients(results, delivered.fit, len(rounds))
        if delivered.fit.survival:
            add_survival(results, delivered.fit, delivered.fit.survival)
    if delivered.forest and rounds[-1].forest:
        add_trees(results, delivered.forest, rounds[-1].forest, plan.columns)
    if any(plan.incomplete.values()):
        handling = "complete-cases" if plan.settings["complete_cases"] else "filled"
        results["missing"] = {"handling": handling, "sites": plan.incomplete}
        if raised := [
            s for s, count in plan.incomplete.items() if count == plan.smallest_count > 1
        ]:
            results["missing"]["at_most"] = raised
    add_model_rewards(results, plan, alone, records)
    for record in (record for record in records if isinstance(record, Fairness)):
        add_fairness(results, plan, record, _pooled)
        if "survival" in results:
            add_unaudited_rows(results, plan, record.lost)
    add_privacy(results, plan, records)
    add_validation(results, first_plan, records)
    if alone.pooled:
        results["pooled"] = pooled_results(alone.pooled, plan.scorers)
    results["performance"] = site_performance(results)
    return results


def contributions_csv(results: Mapping[str, Any]) -> bytes:
    return csv_bytes(
        ("measure", "site", *_CSV_FIELDS),
        (
            (measure, site, *(found[field] for field in _CSV_FIELDS))
            for measure, sites in results.get("contributions", {}).items()
            for site, found in sites.items()
        ),
    )


def _add_peer_results(results: dict[str, Any], plan: Plan, rounds: Sequence[Round]) -> None:
    last, graph = rounds[-1], plan.graph or {}
    results["graph"] = {peer: list(neighbours) for peer, neighbours in graph.items()}
    if last.roc:
        grid = ROC_GRID.round(9).tolist()
        results["roc"] = {
            peer: {
                "auroc": last.model[peer]["auroc"],
                "false_positive_rate": grid,
                "true_positive_rate": curve,
            }
            for peer, curve in last.roc.items()
        }
    if plan.settings["second_phase"]:
        for peer, row in results["sites"].items():
            row["utility_first_phase"] = _site_utility(
                plan, rounds[plan.settings["rounds"] - 1].model, peer
            )


def _gain_margin(plan: Plan, alone: Alone, site: str) -> float | None:
    """The half-width of the interval of a site's gain from joining."""
    if site not in alone.gain_errors:
        return None
    return float(margin(alone.gain_errors[site], plan.groups[plan.scorer_of(site)] - 1))


def _add_advice(results: dict[str, Any], statistics: Mapping[str, Statistics]) -> None:
    """A site with no score of its own goes by the contributions overall."""
    overall = {
        site: found["value"] for site, found in results["contributions"][results["measure"]].items()
    }
    by_viewer = results.get("peers", {}).get(results["measure"], {})
    results["advice"] = {
        site: advise(site, by_viewer.get(site, overall), statistics, results["label"])
        for site in statistics
    }


def _pooled(plan: Plan, metrics: Metrics) -> dict[str, float]:
    """Means weighted by validation rows: Algorithm 3 of Berdoz et al. 2021, corrected."""

    def mean(metric: Metric) -> float:
        rows = {
            site: count for site, count in plan.validation_rows.items() if metric in metrics[site]
        }
        return math.fsum(count * metrics[site][metric] for site, count in rows.items()) / sum(
            rows.values()
        )

    defined = sorted({metric for found in plan.chance.values() for metric in found})
    return {"utility": plan.sign * mean(plan.utility)} | {
        metric: mean(metric) for metric in defined
    }


def _site_utility(plan: Plan, metrics: Metrics, site: str) -> float | None:
    scorer = plan.scorer_of(site)
    return plan.sign * metrics[scorer][plan.utility] if scorer in plan.scorers else None
