"""Valuation as an analysis, and its part of results.json. `measuring` observes each round."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis, Session
from fedmerit.core.files import csv_bytes
from fedmerit.core.text import Data
from fedmerit.data.agreeing.summaries import Statistics
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.family import Setup
from fedmerit.models.registry import family_named
from fedmerit.models.training.records import Alone, Plan, Record, Round, of_kind, own_rounds
from fedmerit.valuation.advice import advise
from fedmerit.valuation.aumann_shapley import results as by_rows
from fedmerit.valuation.aumann_shapley.noised import value_with_noise
from fedmerit.valuation.aumann_shapley.records import RowValues
from fedmerit.valuation.aumann_shapley.value import value_rows_once
from fedmerit.valuation.flags import Evidence, Review
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.planning import with_measures
from fedmerit.valuation.settings import NORMALISATIONS, view
from fedmerit.valuation.values import Valuation, value_sites

_MOST_COMPARED = 60
_FIELDS = ("value", "share", "low", "high", "share_low", "share_high")


class ValuationAnalysis(Analysis):
    records = (RowValues,)
    queries = tuple(
        f"fedmerit.valuation.aumann_shapley.{name}"
        for name in ("queries", "periods", "own_fit", "outlook", "validation_file", "noised")
    )
    sections: ClassVar = {
        85: "fedmerit/valuation/aumann_shapley/outlook.html",
        90: "fedmerit/valuation/advice.html",
        110: "fedmerit/valuation/section.html",
    }

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        return with_measures(setup, plan, family_named(plan.model))

    def before_training(self, run: Session) -> None:
        value_rows_once(run)

    def after_training(self, run: Session) -> None:
        value_with_noise(run)

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        rounds, alone = own_rounds(records)[1:], of_kind(records, Alone)[0]
        stayed, rows = plan.without(rounds[-1].lost), by_rows.read(plan, records)
        played = [record for record in of_kind(records, Round) if record.number]
        valuations = {
            name: rows.found if rows and name == AUMANN_SHAPLEY else value_sites(name, plan, played)
            for name in plan.measures
        }
        review = Review(
            stayed, rounds, alone, valuations, rows.findings.evidence() if rows else Evidence()
        )
        results["flags"] = review.flags()
        results["warnings"][:0] = [notice.model_dump() for notice in review.cautions(results)]
        results["warnings"] += [notice.model_dump() for notice in review.omissions()]
        if valuations:
            _add_contributions(results, stayed, valuations)
            _add_histories(results, plan, valuations)
        if rows:
            rows.add_results(results)
        if plan.statistics is not None:
            _add_advice(results, plan.statistics)

    def files(self, results: Data) -> dict[str, bytes]:
        rows = (
            (measure, site, *(found[field] for field in _FIELDS))
            for measure, sites in results.get("contributions", {}).items()
            for site, found in sites.items()
        )
        return {"contributions.csv": csv_bytes(("measure", "site", *_FIELDS), rows)}


VALUATION = ValuationAnalysis()


def by_site(plan: Plan, values: np.ndarray, viewer: str | None = None) -> dict[str, Any]:
    """Each site's number or list, with null where undefined. A peer sees only its neighbourhood."""
    plain = np.where(np.isnan(values), np.array(None), values + 0.0).tolist()
    found = dict(zip(plan.sites, plain, strict=True))
    if viewer is None or plan.graph is None:
        return found
    return {site: found[site] for site in sorted({viewer, *plan.graph[viewer]})}


def _add_contributions(
    results: dict[str, Any], plan: Plan, valuations: Mapping[str, Valuation]
) -> None:
    paid, sites = valuations[plan.measures[0]], list(plan.sites)
    results |= {"measure": plan.measures[0], "contributions": {}, "estimators": {}, "agreement": {}}
    for name, found in valuations.items():
        results["contributions"][name] = contributions_of(plan, found)
        results["estimators"][name] = {
            "name": found.estimator,
            "evaluations": found.evaluations,
            "interval_covers": found.covers,
        }
        results["agreement"][name] = _rank_correlation(paid.values, found.values)
    if paid.covers and len(sites) <= _MOST_COMPARED:
        apart = paid.are_apart()
        results["ties"] = {
            site: [other for j, other in enumerate(sites) if other != site and not apart[i, j]]
            for i, site in enumerate(sites)
        }
    held: dict[str, list[int]] = {owner: [] for owner in sorted(set(plan.owners.values()))}
    for place, site in enumerate(sites):
        held.get(plan.owners.get(site, site), []).append(place)
    for owner, places in held.items():
        own = [sites[place] for place in places]
        value, share = math.fsum(paid.values[places]), math.fsum(paid.shares[places])
        totals = {"sites": own, "value": value, "share": None if math.isnan(share) else share}
        results.setdefault("owners", {})[owner] = totals
    if COORDINATOR not in plan.scorers:
        results["peers"] = {
            name: {s: by_site(plan, found.by_scorer[:, i], s) for i, s in enumerate(plan.scorers)}
            for name, found in valuations.items()
            if found.by_scorer is not None
        }


def _add_histories(
    results: dict[str, Any], plan: Plan, valuations: Mapping[str, Valuation]
) -> None:
    history, temperature = results["history"], plan.settings.get("temperature")
    shown: Any = {name: plan.settings.get(name) for name in ("cumulative", "smooth", "normalise")}
    for name, found in valuations.items():
        history.setdefault("contributions", {})[name] = by_site(plan, found.history.T)
        results.setdefault("normalised", {})[name] = {
            kind: by_site(plan, view(found.history, True, None, kind, temperature)[-1])
            for kind in NORMALISATIONS
        }
        if any(shown.values()):
            lines = view(found.history, temperature=temperature, **shown).T
            history.setdefault("shown", {})[name] = by_site(plan, lines)


def contributions_of(plan: Plan, found: Valuation) -> dict[str, dict[str, float | None]]:
    rows = by_site(plan, np.column_stack([found.values, found.shares, *found.intervals()]))
    return {site: dict(zip(_FIELDS, row, strict=True)) for site, row in rows.items()}


def _rank_correlation(one: np.ndarray, other: np.ndarray) -> float | None:
    """Spearman's; undefined if either gives every site the same value."""
    ranks = []
    for values in (one.round(12), other.round(12)):
        ordered = np.sort(values)
        ranks.append(ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right"))
    return round(float(np.corrcoef(ranks)[0, 1]), 6) if np.ptp(ranks, axis=1).all() else None


def _add_advice(results: dict[str, Any], statistics: Mapping[str, Statistics]) -> None:
    """A site with no score of its own goes by the contributions overall."""
    paid = results["measure"]
    overall = {site: found["value"] for site, found in results["contributions"][paid].items()}
    by_viewer = results.get("peers", {}).get(paid, {})
    results["advice"] = {
        site: advise(site, by_viewer.get(site, overall), statistics, results["label"])
        for site in statistics
    }
