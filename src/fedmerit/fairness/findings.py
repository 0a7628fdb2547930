"""For a predicted number: each group's mean prediction and errors, and the gaps between them.

The `fairness`, `audit` and `mitigation` keys of the results, from the counts alone.
"""

from math import comb
from typing import Any

import numpy as np

from fedmerit.data.treatment import ADDED_STAGES
from fedmerit.fairness import gap_notes, gaps
from fedmerit.fairness.gap_notes import Bounds
from fedmerit.fairness.gaps import View, result_key, views
from fedmerit.fairness.records import Fairness, Mitigated, Outcomes, of_all, summed
from fedmerit.federation.messages import COORDINATOR

# The columns of `ERROR_SUMS` that hold each quantity and its square.
_MEANS = {"mean_prediction": (1, 2), "mean_error": (3, 4), "mean_absolute_error": (5, 4)}


def by_group(view: View, cells: list[list[float]]) -> dict[str, Any]:
    sums = view.totals(np.array(cells))
    groups = {
        name: {"rows": round(own[0]), **{mean: own[i] / own[0] for mean, (i, _) in _MEANS.items()}}
        for name, own in zip(view.groups, sums.tolist(), strict=True)
        if own[0]
    }
    compared = sums[view.compared & (sums[:, 0] > 1)]
    return {
        "groups": groups,
        "gaps": {name: _gap(compared[:, [0, *places]]) for name, places in _MEANS.items()},
    }


def _gap(sums: np.ndarray) -> dict[str, Any] | None:
    """A normal interval for each pair of groups, widened to hold for all pairs."""
    if len(sums) < 2:
        return None
    rows = sums[:, 0]
    means, squares = sums[:, 1:].T / rows
    variances = (squares - means**2).clip(0) / (rows - 1)
    half = gaps.quantile(comb(len(rows), 2)) * np.sqrt(variances[:, None] + variances)
    apart, pairs = means[:, None] - means, ~np.eye(len(rows), dtype=bool)
    ends = (max(0.0, float((apart + side * half)[pairs].max())) for side in (-1, 1))
    return {"gap": float(np.ptp(means)), "interval": list(ends)}


def findings(record: Fairness) -> dict[str, Any]:
    every = list(views(record.groupings, record.favourable))
    criteria = list(gaps.RATES_OF)[: None if record.labelled else 1]
    found: dict[str, Any] = {
        "fairness": {view.name: _view(view, record, criteria) for view in every},
        "audit": {
            "favourable": record.classes[record.favourable],
            "tolerance": record.tolerance,
            "labelled": record.labelled,
            "rows": int(summed(record.outcomes).sum()),
            "inputs": None if record.inputs is None else list(record.inputs),
            "consistency": record.consistency,
            "notes": [note for view in every for note in gap_notes.about(view, record, criteria)],
        },
    }
    if record.total_rounded:
        found["audit"]["rounded"] = record.total_rounded
    if by_site := {s: step for s, step in record.rounded.items() if s not in record.total_rounded}:
        found["audit"]["rounded_by_site"] = by_site
    if record.each_outcome:
        found["audit"]["outcomes"] = list(record.each_outcome)
    if record.comparisons_withheld:
        found["audit"]["comparisons_withheld"] = True
    if record.mitigated:
        found["mitigation"] = _mitigation(record, record.mitigated, every)
    return found


def _gaps(
    view: View,
    record: Fairness,
    outcomes: dict[str, Outcomes],
    criteria: list[str],
    family: int = 1,
) -> dict[str, Any]:
    found = _exact_gaps(view.compared_counts(summed(outcomes)), criteria, family)
    if record.rounded.keys() & of_all(outcomes).keys():
        bounds, intervals = Bounds.of(view, record, outcomes), found["intervals"]
        found["intervals"] = {n: bounds.widened(n, found[n], own) for n, own in intervals.items()}
        found["rounding"] = {n: own and bounds.span(n) for n, own in intervals.items()}
    return found


def _exact_gaps(counts: np.ndarray, criteria: list[str], family: int) -> dict[str, Any]:
    values = {name: gaps.gap(counts, name) if name in criteria else None for name in gaps.RATES_OF}
    return values | {
        "disparate_impact": gaps.impact(counts),
        "intervals": {
            name: None if value is None else gaps.gap_interval(counts, name, family)
            for name, value in values.items()
        }
        | {"disparate_impact": gaps.impact_interval(counts, family)},
    }


def _widest(
    view: View, record: Fairness, holders: list[str], criteria: list[str]
) -> dict[str, Any]:
    """The gaps among those holders' rows; with several outcomes, the widest of any."""
    each = [
        _gaps(
            view,
            record,
            {h: own[h] for h in holders if h in own},
            criteria,
            len(record.each_outcome) or 1,
        )
        for own in record.each_outcome.values() or [record.outcomes]
    ]
    found = each[0]
    for name in found["intervals"] if record.each_outcome else ():
        defined, pick = [own for own in each if own[name] is not None], max
        if name == "disparate_impact":
            pick = min
        found[name] = pick((own[name] for own in defined), default=None)
        for part in found.keys() & {"intervals", "rounding"}:
            found[part][name] = [
                *map(pick, zip(*(own[part][name] for own in defined), strict=True))
            ] or None
    return found


def _view(view: View, record: Fairness, criteria: list[str]) -> dict[str, Any]:
    total = summed(record.outcomes)
    rows = zip(view.groups, view.counts(total), view.compared.tolist(), strict=True)
    found = _widest(view, record, list(record.outcomes), criteria) | {
        "groups": {
            name: _group(counts) | {"compared": compared}
            for name, counts, compared in rows
            if counts.any()
        },
        "sites": {
            site: _widest(view, record, [site], criteria)
            for site in record.outcomes
            if site != COORDINATOR
        },
    }
    if record.each_outcome:
        found["outcomes"] = {
            name: _gaps(view, record, own, criteria) for name, own in record.each_outcome.items()
        }
    if record.sizes:
        sizes = {site: view.totals(own)[:, 0] for site, own in record.sizes.items()}
        found["group_shares"] = {
            name: {site: float(own[place] / max(1, own.sum())) for site, own in sizes.items()}
            for place, name in enumerate(view.groups)
            if view.compared[place] and any(own[place] for own in sizes.values())
        }
    if record.errors:
        found["errors"] = by_group(view, record.errors)
    if record.shared:
        found["personal"] = {
            site: {
                "own": _gaps(view, record, {site: record.outcomes[site]}, criteria),
                "shared": _gaps(view, record, {site: own}, criteria),
            }
            for site, own in record.shared.items()
        }
    if record.stages:
        with_stage = view.compared_counts(
            summed(record.mitigated.before) if record.mitigated else total
        )
        found["stages"] = {
            stage: {
                name: None
                if without is None
                else _impact(with_stage, view.compared_counts(without), name, stage)
                for name in criteria
            }
            for stage, without in record.stages.items()
        }
    return found


def _group(counts: np.ndarray) -> dict[str, Any]:
    parts = {name: (int(hits), int(rows)) for name, (hits, rows) in gaps.fractions(counts).items()}
    return {
        "rows": int(counts.sum()),
        "small": bool(counts.sum() < gaps.SMALL_GROUP),
        **{name: hits / rows if rows else None for name, (hits, rows) in parts.items()},
        "counts": {name: list(pair) for name, pair in parts.items()},
    }


def _impact(
    with_stage: np.ndarray, without: np.ndarray, criterion: str, stage: str
) -> float | None:
    """Biswas and Rajan 2021, with its sign such that more is a wider gap."""
    if (pair := gaps.extremes(with_stage, criterion)) is None:
        return None
    one, other = gaps.signed_gap(with_stage, *pair), gaps.signed_gap(without, *pair)
    if one is None or other is None:
        return None
    return other - one if stage in ADDED_STAGES else one - other


def _mitigation(record: Fairness, done: Mitigated, every: list[View]) -> dict[str, Any]:
    criterion, criteria = result_key(done.criterion), list(gaps.RATES_OF)
    sides: dict[str, Any] = {}
    steered = ~np.isin(every[-1].groups, done.unsteered)
    for side, outcomes in (("before", done.before), ("after", record.outcomes)):
        total = summed(outcomes)
        table, verdict_counts = (
            total.reshape(-1, 2, 2).sum(axis=0),
            total.reshape(-1, 2, 2) * steered[:, None, None],
        )
        # Rows that lack one sensitive value are in no intersection, yet count in the other columns.
        view = max(
            reversed(every),
            key=lambda view: gaps.gap(view.compared_counts(verdict_counts), criterion) or 0,
        )
        counts = view.compared_counts(verdict_counts)
        sides[side] = {
            "column": view.name,
            "gap": gaps.gap(counts, criterion),
            "interval": gaps.gap_interval(counts, criterion),
            "accuracy": float(table.trace() / max(1, table.sum())),
            "selection_rate": float(table[:, record.favourable].sum() / max(1, table.sum())),
            "fairness": {view.name: _gaps(view, record, outcomes, criteria) for view in every},
        }
        if record.total_rounded:
            ends = [Bounds.of(own, record, outcomes, steered) for own in every]
            spans = [span for own in ends if (span := own.span(criterion))]
            sides[side]["rounding"] = np.max(spans, axis=0).tolist() if spans else None
            sides[side]["interval"] = ends[every.index(view)].widened(
                criterion, sides[side]["gap"], sides[side]["interval"]
            )
    after = sides["after"]["gap"]
    low, high = sides["after"].get("rounding") or (after, after)
    is_open = after is None or low <= record.tolerance < high
    # The first release's results have neither key.
    judged = {} if done.aims is None else _judged(sides["before"], sides["after"], record.tolerance)
    return {
        **done.model_dump(mode="json", exclude={"before", "model", "aims"}),
        **judged,
        "column": every[-1].name,
        "tolerance": record.tolerance,
        "met": None if is_open else after <= record.tolerance,
        **sides,
    }


def _judged(before: dict[str, Any], after: dict[str, Any], tolerance: float) -> dict[str, Any]:
    is_known = before["gap"] is not None and after["gap"] is not None
    return {
        "verdict": gaps.verdict(after["interval"], tolerance),
        "halved": after["gap"] <= before["gap"] / 2 if is_known else None,
    }
