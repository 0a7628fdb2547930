"""The part of results.json that values the sites.

The `valuation` key of the results: what stands behind the Aumann-Shapley values.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.files import csv_bytes
from fedmerit.data.shared_statistics import Statistics
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import Plan, Round
from fedmerit.valuation import settings
from fedmerit.valuation.advice import advise
from fedmerit.valuation.aumann_shapley.records import MOST_UNEXPLAINED, RowValues
from fedmerit.valuation.flags import typical_slopes
from fedmerit.valuation.settings import NORMALISATIONS
from fedmerit.valuation.values import Valuation, choose_collaborators

_MOST_COMPARED = 60


def add_contributions(
    results: dict[str, Any], plan: Plan, valuations: Mapping[str, Valuation]
) -> None:
    def named(values: np.ndarray) -> dict[str, Any]:
        return dict(zip(plan.sites, plain_numbers(values.tolist()), strict=True))

    paid, sites = valuations[plan.measures[0]], list(plan.sites)
    results["measure"] = plan.measures[0]
    results["contributions"] = {
        name: _contributions(sites, found) for name, found in valuations.items()
    }
    results["estimators"] = {
        name: {
            "name": found.estimator,
            "evaluations": found.evaluations,
            "interval_covers": list(found.uncertainty.sources) if found.uncertainty else [],
        }
        for name, found in valuations.items()
    }
    if paid.uncertainty is not None and len(sites) <= _MOST_COMPARED:
        apart = paid.uncertainty.told_apart(paid.values)
        results["ties"] = {
            s: [o for j, o in enumerate(sites) if o != s and not apart[i, j]]
            for i, s in enumerate(sites)
        }
    results["agreement"] = {
        name: _rank_correlation(paid.values, found.values) for name, found in valuations.items()
    }
    if plan.owners:
        results["owners"] = _owners(plan, results["contributions"][plan.measures[0]])
    if COORDINATOR not in plan.scorers:
        results["peers"] = {
            name: dict(zip(plan.scorers, map(named, found.by_scorer.T), strict=True))
            for name, found in valuations.items()
            if found.by_scorer is not None
        }
    temperature = plan.settings.get("temperature")
    results["normalised"] = {
        name: {
            kind: named(settings.view(found.history, True, None, kind, temperature)[-1])
            for kind in NORMALISATIONS
        }
        for name, found in valuations.items()
    }
    results["history"]["contributions"] = {
        name: named(f.history.T) for name, f in valuations.items()
    }
    shown: dict[str, Any] = {
        option: plan.settings.get(option) for option in ("cumulative", "smooth", "normalise")
    }
    if any(shown.values()):
        results["history"]["shown"] = {
            name: named(settings.view(found.history, temperature=temperature, **shown).T)
            for name, found in valuations.items()
        }


def add_peer_values(
    results: dict[str, Any],
    plan: Plan,
    rounds: Sequence[Round],
    valuations: Mapping[str, Valuation],
) -> None:
    """Keep each viewer's values to its own neighbourhood, and add their histories."""
    graph, chosen = plan.graph or {}, choose_collaborators(plan, rounds[: plan.settings["rounds"]])
    results["collaborators"] = {peer: list(others) for peer, others in chosen.items()}
    results["history"]["peers"] = {name: {} for name in valuations}
    for name, found in valuations.items():
        viewers = results["peers"][name]
        for viewer, history in zip(list(viewers), np.asarray(found.scorer_history).T, strict=True):
            lines = dict(zip(plan.sites, plain_numbers(history.tolist()), strict=True))
            circle = sorted({viewer, *graph[viewer]})
            viewers[viewer] = {site: viewers[viewer][site] for site in circle}
            results["history"]["peers"][name][viewer] = {site: lines[site] for site in circle}


def plain_numbers(values: Iterable[Any]) -> list[Any]:
    """Nested lists of numbers, with null for an undefined one."""
    return [
        plain_numbers(v) if isinstance(v, list) else None if math.isnan(v) else v + 0.0
        for v in values
    ]


def _contributions(sites: Sequence[str], found: Valuation) -> dict[str, dict[str, float | None]]:
    values, shares = found.values, found.shares
    margins, ranges = np.full(len(sites), np.nan), np.full((2, len(sites)), np.nan)
    if found.uncertainty is not None:
        margins = found.uncertainty.own_margins()
        if not np.isnan(shares).any():
            ranges = found.uncertainty.share_ranges(values)
    columns = {
        "value": values,
        "share": shares,
        "low": values - margins,
        "high": values + margins,
        "share_low": ranges[0],
        "share_high": ranges[1],
    }
    rows = plain_numbers(np.array(list(columns.values())).T.tolist())
    return {
        site: dict(zip(columns, row, strict=True)) for site, row in zip(sites, rows, strict=True)
    }


def _owners(plan: Plan, paid: Mapping[str, Any]) -> dict[str, Any]:
    owners = {}
    for owner in sorted(set(plan.owners.values())):
        sites = [site for site in plan.sites if plan.owners.get(site, site) == owner]
        values, shares = ([paid[site][key] for site in sites] for key in ("value", "share"))
        owners[owner] = {
            "sites": sites,
            "value": math.fsum(values),
            "share": None if None in shares else math.fsum(shares),
        }
    return owners


def _rank_correlation(one: np.ndarray, other: np.ndarray) -> float | None:
    """Spearman's; undefined if either gives every site the same value."""
    ranks = []
    for values in (one.round(12), other.round(12)):
        ordered = np.sort(values)
        ranks.append(ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right"))
    return round(float(np.corrcoef(ranks)[0, 1]), 6) if np.ptp(ranks, axis=1).all() else None


# The least part of the model's gain in log loss that the values must account for.
_LEAST_COVERED, _NOTABLE_GAIN = 0.4, 0.02


def add_valuation(results: dict[str, Any], plan: Plan, record: RowValues, found: Valuation) -> None:
    assert plan.basis and found.uncertainty
    gain, typical = float(found.values.sum()), typical_slopes(record)
    margin = float(found.uncertainty.margins(np.ones((1, len(plan.sites))))[0])
    results["valuation"] = {
        "gain": gain,
        "gain_low": gain - margin,
        "gain_high": gain + margin,
        "measurable": not found.is_noise,
        "adds_up": None if record.unexplained is None else record.unexplained <= MOST_UNEXPLAINED,
        "unit": "people" if plan.settings.get("person") else "rows",
        "folds": record.folds,
        "penalty": record.penalty,
        "inputs": (record.inputs or plan.basis).linear,
        "random_features": (record.inputs or plan.basis).features,
        "sites": {
            site: {
                "counted": round(own.units * own.weight, 6),
                "copies": own.copies,
                "shared": round(own.units * (1 - own.weight), 6),
                "calibration_slope": own.slope and own.slope[0],
                "typical_slope": typical[site][0] if site in typical else None,
            }
            for site, own in record.sites.items()
        },
    }
    results["warnings"][:0] = [notice.model_dump() for notice in _cautions(results, record)]


def _cautions(results: Mapping[str, Any], record: RowValues) -> Iterator[Notice]:
    valuation = results["valuation"]
    if valuation["adds_up"] is False:
        detail = (
            f"The sites' own aumann-shapley values miss their total by {record.unexplained:.1%}. At least "
            "one site misreported, so nothing can be paid on them."
        )
        yield Notice(kind="reports-disagree", detail=detail)
    for site in record.corrected:
        detail = (
            f"Site {quoted(site)} misreported its aumann-shapley value. The one shown follows from the "
            "masked sums that it had sent before. Its interval is still by its own account."
        )
        yield Notice(kind="misreported-value", site=site, detail=detail)
    if record.inputs and (merged := [*record.inputs.merged, *record.inputs.rare_classes]):
        detail = (
            f"The aumann-shapley values do not see {listed(merged, 6)}: in some fold, fewer than --min-count "
            "people would stand behind the sums. Such a level or class counts as its column's commonest."
        )
        yield Notice(kind="unvalued-inputs", detail=detail, caution=not record.inputs.linear)
    rows = [own.units * own.weight for own in record.sites.values()]
    below = np.average([own.value < 0 for own in record.sites.values()], weights=rows)
    if record.folds == 1 and valuation["measurable"] and below > 0.5:
        detail = (
            f"Sites with {below:.0%} of the rows are valued below zero on the validation file. It may need "
            "more of some kind of row than the sites hold. Then further rows of the usual kind set the "
            "model back, though it could not do without them all. Check the file, and agree on a floor "
            "and a cap, before paying."
        )
        yield Notice(kind="validation-decides", detail=detail)
    if results["classes"]:
        trained = results["chance"]["loss"] - results["model"]["loss"]
        if trained > _NOTABLE_GAIN and valuation["gain"] < _LEAST_COVERED * trained:
            rates = "the sites' different base rates, which earn nothing, or in " * (
                record.folds > 1
            )
            detail = (
                f"The aumann-shapley values account for {max(0, valuation['gain']) / trained:.0%} of what "
                f"the model gains over guessing. The rest lies in {rates}patterns that the values' "
                "fixed inputs miss."
            )
            yield Notice(kind="partly-valued", detail=detail)


CONTRIBUTIONS = "contributions.csv"
_CSV_FIELDS = ("value", "share", "low", "high", "share_low", "share_high")


def contributions_csv(results: Mapping[str, Any]) -> bytes:
    return csv_bytes(
        ("measure", "site", *_CSV_FIELDS),
        (
            (measure, site, *(found[field] for field in _CSV_FIELDS))
            for measure, sites in results.get("contributions", {}).items()
            for site, found in sites.items()
        ),
    )


def add_advice(results: dict[str, Any], statistics: Mapping[str, Statistics]) -> None:
    """A site with no score of its own goes by the contributions overall."""
    overall = {
        site: found["value"] for site, found in results["contributions"][results["measure"]].items()
    }
    by_viewer = results.get("peers", {}).get(results["measure"], {})
    results["advice"] = {
        site: advise(site, by_viewer.get(site, overall), statistics, results["label"])
        for site in statistics
    }
