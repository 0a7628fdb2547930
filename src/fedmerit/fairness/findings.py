"""The `fairness`, `audit` and `mitigation` keys of the results, from the counts alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import comb
from typing import Any

import numpy as np

from fedmerit.core.errors import listed, quoted
from fedmerit.data.schema import cell_count
from fedmerit.data.treatment import ADDED_STAGES
from fedmerit.fairness import gaps
from fedmerit.fairness.records import Fairness, Mitigated, Outcomes, View, of_all, summed
from fedmerit.federation.messages import COORDINATOR

# The columns of `Fairness.errors` that hold each quantity and its square.
_MEANS = {"mean_prediction": (1, 2), "mean_error": (3, 4), "mean_absolute_error": (5, 4)}
_MANY_MISSING, _ROWS_A_STEP = 0.05, 20

# Each note's kind and its words.
Notes = Iterator[tuple[str, str]]


def findings(record: Fairness) -> dict[str, Any]:
    audit: dict[str, Any] = {
        "favourable": record.classes[record.favourable],
        "tolerance": record.tolerance,
        "labelled": record.labelled,
        "rows": int(summed(record.outcomes).sum()),
        "inputs": None if record.inputs is None else list(record.inputs),
        "consistency": record.consistency,
        "notes": [
            {"kind": kind, "column": view.name, "detail": detail}
            for view in record.views
            for kind, detail in _notes(view, record)
        ],
    }
    in_total = record.total_rounded
    optional = {
        "rounded": in_total,
        "rounded_by_site": {s: step for s, step in record.rounded.items() if s not in in_total},
        "outcomes": list(record.each_outcome),
        "comparisons_withheld": record.comparisons_withheld,
    }
    audit |= {key: value for key, value in optional.items() if value}
    found = {"fairness": {view.name: _view(view, record) for view in record.views}, "audit": audit}
    if record.mitigated:
        found["mitigation"] = _mitigation(record, record.mitigated)
    return found


def _gaps(
    view: View, record: Fairness, outcomes: dict[str, Outcomes], family: int = 1
) -> dict[str, Any]:
    counts = view.compared_counts(summed(outcomes))
    found: dict[str, Any] = dict.fromkeys(gaps.RATES_OF)
    intervals = found.copy()
    for name in record.criteria:
        found[name], intervals[name] = (
            gaps.gap(counts, name),
            gaps.gap_interval(counts, name, family),
        )
    found["disparate_impact"] = gaps.impact(counts)
    intervals["disparate_impact"] = gaps.impact_interval(counts, family)
    if not record.rounded.keys() & of_all(outcomes).keys():
        return found | {"intervals": intervals}
    bounds = record.bounds(view, outcomes)
    return found | {
        "intervals": {n: bounds.widened(n, found[n], own) for n, own in intervals.items()},
        "rounding": {n: own and bounds.span(n) for n, own in intervals.items()},
    }


def _widest(view: View, record: Fairness, holders: list[str]) -> dict[str, Any]:
    """The gaps among those holders' rows; with several outcomes, the widest of any."""
    tables = list(record.each_outcome.values()) or [record.outcomes]
    each = [_gaps(view, record, {h: t[h] for h in holders if h in t}, len(tables)) for t in tables]
    found = each[0]
    for name in found["intervals"] if record.each_outcome else ():
        defined = [own for own in each if own[name] is not None]
        pick = min if name == "disparate_impact" else max
        found[name] = pick((own[name] for own in defined), default=None)
        for part in found.keys() & {"intervals", "rounding"}:
            ends = zip(*(own[part][name] for own in defined), strict=True)
            found[part][name] = list(map(pick, ends)) or None
    return found


def _view(view: View, record: Fairness) -> dict[str, Any]:
    found = _widest(view, record, list(record.outcomes))
    rows = zip(view.groups, view.counts(summed(record.outcomes)), view.compared, strict=True)
    found["groups"] = {name: _group(own, compared) for name, own, compared in rows if own.any()}
    found["sites"] = {s: _widest(view, record, [s]) for s in record.outcomes if s != COORDINATOR}
    if record.each_outcome:
        found["outcomes"] = {n: _gaps(view, record, own) for n, own in record.each_outcome.items()}
    if record.sizes:
        sizes = {site: view.totals(own)[:, 0] for site, own in record.sizes.items()}
        found["group_shares"] = {
            name: {site: float(own[place] / max(1, own.sum())) for site, own in sizes.items()}
            for place, name in enumerate(view.groups)
            if view.compared[place] and any(own[place] for own in sizes.values())
        }
    if record.errors:
        found["errors"] = _errors(view, record.errors)
    if record.shared:
        found["personal"] = {
            site: {
                "own": _gaps(view, record, {site: record.outcomes[site]}),
                "shared": _gaps(view, record, {site: own}),
            }
            for site, own in record.shared.items()
        }
    if record.stages:
        usual = summed(record.mitigated.before if record.mitigated else record.outcomes)
        found["stages"] = {
            stage: {name: _impact(view, usual, other, name, stage) for name in record.criteria}
            for stage, other in record.stages.items()
        }
    return found


def _group(counts: np.ndarray, compared: bool) -> dict[str, Any]:
    parts = {name: (int(hits), int(rows)) for name, (hits, rows) in gaps.fractions(counts).items()}
    return {
        "rows": int(counts.sum()),
        "small": bool(counts.sum() < gaps.SMALL_GROUP),
        **{name: hits / rows if rows else None for name, (hits, rows) in parts.items()},
        "counts": {name: list(pair) for name, pair in parts.items()},
        "compared": bool(compared),
    }


def _errors(view: View, cells: list[list[float]]) -> dict[str, Any]:
    """For a predicted number: each group's means, and the gaps between them."""
    sums = view.totals(np.array(cells))
    groups = {
        name: {"rows": round(own[0]), **{mean: own[i] / own[0] for mean, (i, _) in _MEANS.items()}}
        for name, own in zip(view.groups, sums.tolist(), strict=True)
        if own[0]
    }
    compared = sums[view.compared & (sums[:, 0] > 1)]
    between = {name: _mean_gap(compared[:, [0, *places]]) for name, places in _MEANS.items()}
    return {"groups": groups, "gaps": between}


def _mean_gap(sums: np.ndarray) -> dict[str, Any] | None:
    """A normal interval for each pair of groups, widened to hold for all pairs."""
    if len(sums) < 2:
        return None
    rows = sums[:, 0]
    means, squares = sums[:, 1:].T / rows
    variances = (squares - means**2).clip(0) / (rows - 1)
    half = gaps.quantile(comb(len(rows), 2)) * np.sqrt(variances[:, None] + variances)
    ends = [max(0.0, gaps.widest(means[:, None] - means + side * half)) for side in (-1, 1)]
    return {"gap": float(np.ptp(means)), "interval": ends}


def _impact(
    view: View, usual: np.ndarray, changed: Outcomes | None, criterion: str, stage: str
) -> float | None:
    """Biswas and Rajan 2021, with its sign such that more is a wider gap."""
    if changed is None or (pair := gaps.extremes(view.compared_counts(usual), criterion)) is None:
        return None
    one, other = (gaps.signed_gap(view.compared_counts(own), *pair) for own in (usual, changed))
    if one is None or other is None:
        return None
    return other - one if stage in ADDED_STAGES else one - other


def _mitigation(record: Fairness, done: Mitigated) -> dict[str, Any]:
    before, after = _side(record, done, done.before), _side(record, done, record.outcomes)
    gap, tolerance = after["gap"], record.tolerance
    low, high = after.get("rounding") or (gap, gap)
    return {
        **done.model_dump(mode="json", exclude={"before", "model", "aims"}),
        "verdict": gaps.verdict(after["interval"], tolerance),
        "halved": None if None in (gap, before["gap"]) else gap <= before["gap"] / 2,
        "column": record.views[-1].name,
        "tolerance": tolerance,
        "met": None if gap is None or low <= tolerance < high else gap <= tolerance,
        "before": before,
        "after": after,
    }


def unjudged(mitigation: Mapping[str, Any]) -> str:
    """Why `met` is None."""
    if mitigation["after"]["gap"] is None:
        return "The held-out rows have too few groups to judge the mitigation."
    return "The sites' rounding of small cells leaves open whether the tolerance is met."


def _side(record: Fairness, done: Mitigated, outcomes: dict[str, Outcomes]) -> dict[str, Any]:
    """The figures before the mitigation or after it. Its gap is among the groups that it steered by."""
    criterion, every = gaps.result_key(done.criterion), record.views
    steered, total = ~np.isin(every[-1].groups, done.unsteered), summed(outcomes).reshape(-1, 2, 2)
    table, judged = total.sum(axis=0), total * steered[:, None, None]
    # Rows that lack one sensitive value are in no intersection, yet count in the other columns.
    view = max(reversed(every), key=lambda v: gaps.gap(v.compared_counts(judged), criterion) or 0)
    counts = view.compared_counts(judged)
    gap, interval = gaps.gap(counts, criterion), gaps.gap_interval(counts, criterion)
    found = {
        "column": view.name,
        "gap": gap,
        "interval": interval,
        "accuracy": float(table.trace() / max(1, table.sum())),
        "selection_rate": float(table[:, record.favourable].sum() / max(1, table.sum())),
        "fairness": {own.name: _gaps(own, record, outcomes) for own in every},
    }
    if record.total_rounded:
        bounds = [record.bounds(own, outcomes, steered) for own in every]
        spans = [span for own in bounds if (span := own.span(criterion))]
        found["rounding"] = np.max(spans, axis=0).tolist() if spans else None
        found["interval"] = bounds[every.index(view)].widened(criterion, gap, interval)
    return found


def _notes(view: View, record: Fairness) -> Notes:
    """What a gap leaves out, and where the sites' own views mislead."""
    if record.total_rounded:
        yield (
            "rounded",
            f"By {quoted(view.name)}, the figures are not exact{_inexact(view, record)}",
        )
    everyone = view.counts(summed(record.outcomes))
    if len(view.kept) == 1 and (missing := everyone[-1].sum()) > _MANY_MISSING * everyone.sum():
        detail = (
            f"{missing:,} of {everyone.sum():,} rows have no {quoted(view.name)}, and are in no gap. "
            f"{everyone[-1, :, 1].sum() / missing:.1%} of them are decided favourably."
        )
        yield "missing", detail
    total, found = view.compared_counts(summed(record.outcomes)), defaultdict(list)
    # A tiny group's rate would drown what the larger ones show.
    large, local = (total.sum(axis=(1, 2)) >= gaps.SMALL)[:, None, None], {}
    if record.blurred or record.small or not record.total_rounded:
        for site in (site for site in record.outcomes if site != COORDINATOR):
            own = view.compared_counts(record.outcomes[site])
            # Only in a large group can rounded counts show that a site clearly disagrees with the total.
            least = _ROWS_A_STEP * record.rounded.get(site, 0)
            local[site] = own * large * (own.sum(axis=(1, 2), keepdims=True) >= least)
    for criterion in record.criteria:
        disagreements = _disagreements(view, record, total * large, local, criterion)
        for note in (*_coverage(view, total, criterion), *disagreements):
            found[note].append(criterion)
    for criterion in record.criteria:
        if sites := [site for site in record.shared if _widens(view, record, site, criterion)]:
            wider = "its own model has a clearly wider gap than the shared one"
            found["personal", f"at {listed(sites, 5)}, {wider}."].append(criterion)
    for (kind, detail), names in found.items():
        yield kind, f"By {quoted(view.name)}, {', '.join(names).replace('_', ' ')}: {detail}"


def _inexact(view: View, record: Fairness) -> str:
    step, reach = max(record.total_rounded.values()), ""
    if span := record.bounds(view, record.outcomes).span("statistical_parity"):
        reach = (
            f" By rounding alone, the statistical parity gap is from {span[0]:.3f} to {span[1]:.3f}, and "
            "every range allows for that."
        )
    if not (record.blurred or record.small):
        return (
            f": to hide small cells, {listed(filter(None, record.total_rounded), 5) or 'the label holder'} "
            f"withheld cells of under {step} rows and rounded the others, by up to {step - 1} rows each."
            f"{reach} A group whose rows were all withheld is in no gap, so the true gap may be wider."
        )
    text, is_blurred = ".", np.isin(np.arange(cell_count(record.groupings)), record.blurred)
    if record.small:
        text += f" A group of under {step} people is in no figure, so the true gap may be wider."
    if names := [view.groups[place] for place in np.flatnonzero(view.totals(is_blurred))]:
        text += (
            f" In {listed(names, 5)}, a cell of under {step} people counts as {step // 2}, and the other "
            f"cells are moved by up to {step - 1} rows."
        )
    return text + reach


def _widens(view: View, record: Fairness, site: str, criterion: str) -> bool:
    own, shared = (view.compared_counts(side[site]) for side in (record.outcomes, record.shared))
    before = gaps.gap(shared, criterion)
    return before is not None and _exceeds(own, criterion, max(before, record.tolerance))


def _coverage(view: View, total: np.ndarray, criterion: str) -> Notes:
    if (pair := gaps.extremes(total, criterion)) is None:
        yield "undefined", "the gap is undefined, since fewer than two groups have rows for it."
        return
    rows = {name: gaps.fractions(total)[name][1] for name in gaps.RATES_OF[criterion]}
    present, lacking = total.any(axis=(1, 2)), np.min(list(rows.values()), axis=0) == 0
    if names := [view.groups[group] for group in np.flatnonzero(present & lacking)]:
        yield "undefined", f"a rate is undefined for {listed(names, 5)}, and left out of the gap."
    if small := [view.groups[group] for group in pair[1:] if rows[pair[0]][group] < gaps.SMALL]:
        rest = gaps.gap(total, criterion, gaps.SMALL)
        among = "" if rest is None else f" Among the larger groups it is {rest:.3f}."
        yield "small", f"the gap rests on under {gaps.SMALL} rows of {listed(small)}.{among}"


def _disagreements(
    view: View, record: Fairness, total: np.ndarray, local: dict[str, np.ndarray], criterion: str
) -> Notes:
    tolerance, rounded = record.tolerance, bool(record.rounded)
    pair, whole = gaps.extremes(total, criterion), gaps.gap(total, criterion)
    if pair is None or whole is None or len(local) < 2:
        return
    clear = [site for site, counts in local.items() if _exceeds(counts, criterion, tolerance)]
    if whole <= tolerance and clear:
        yield (
            "unfair-locally",
            f"the gap is only {whole:.3f} over all sites, but clearly above {tolerance:g} within "
            f"{listed(clear, 5)}. The total hides it.",
        )
    if not _exceeds(total, criterion, tolerance):
        return
    own = {site: gaps.signed_gap(counts, *pair) for site, counts in local.items()}
    seen = {site: found for site, found in own.items() if found is not None}
    sizes = [local[site][list(pair[1:])].sum(axis=(1, 2)).min() for site in seen]
    # Sites too small to show a gap do not disagree with the total; their mean has to.
    typical = np.average(list(seen.values()), weights=sizes) if seen else 0
    if not clear and (seen or not rounded) and typical < whole / 2:
        alone = "no site looks unfair on its own rows"
        if (largest := max(map(abs, seen.values()), default=0)) > tolerance:
            alone = f"no site's own gap is clear of chance (the largest is {largest:.3f})"
        yield (
            "fair-locally",
            f"{alone}, yet the gap over all sites is {whole:.3f}, against "
            f"{quoted(view.groups[pair[2]])}. The groups are spread unevenly over sites with different "
            "rates, which no site can see alone.",
        )
    elif turned := [site for site in seen if seen[site] < 0 and _favours_low(local[site], *pair)]:
        yield (
            "reversed",
            f"over all sites {quoted(view.groups[pair[1]])} has the higher rate, but within "
            f"{listed(turned, 5)} it is clearly {quoted(view.groups[pair[2]])}.",
        )


def _exceeds(counts: np.ndarray, criterion: str, tolerance: float) -> bool:
    interval = gaps.gap_interval(counts, criterion)
    return interval is not None and interval[0] > tolerance


def _favours_low(counts: np.ndarray, name: str, high: int, low: int) -> bool:
    return bool(gaps.differences(*gaps.fractions(counts[[high, low]])[name], 1.96)[1][0, 1] < 0)
