"""What the sites' summaries say: their variety, rows that two share, and advice to each.

Advice names where a site's data differs from that of the sites that help it most.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fedmerit.core.errors import listed, quoted
from fedmerit.core.special import chdtr
from fedmerit.data.agreeing.summaries import Moments, Statistics, Summary
from fedmerit.data.agreeing.units import in_other_units
from fedmerit.data.schema import CategoryFeature, NumberFeature
from fedmerit.models.training.records import Twins

Features = Sequence[NumberFeature | CategoryFeature]
_FEWEST_ROWS, _MOST_SITES = 50, 1000
# Correlated columns make chance agreement likelier than the test assumes, hence so strict a level.
_CLOSENESS, _LEVEL = 0.2, 1e-5
_HELPERS = 3
# Many columns are compared at many sites, so a difference must be both large and very unlikely.
_STANDARD_ERRORS = 4
_LEAST_SHARE, _LEAST_LABEL_SHARE, _LEAST_LABEL_SHIFT = 0.10, 0.05, 0.25
_ENOUGH_ROWS = 20

_SENTENCES = {
    "missing": "Column {column} is empty in {own:.0%} of your rows, against {theirs:.0%} at {helpers}. "
    "Record or export it, if you can.",
    "units": "Column {column} averages {own:.4g} in your rows, against {theirs:.4g} at {helpers}. "
    "Check that you use the same unit.",
    "label-rate": "The label is {value} in {own:.0%} of your rows, against {theirs:.0%} at {helpers}. "
    "Check that you define the outcome, and select cases, in the same way.",
    "label-mean": "The label averages {own:.4g} in your rows, against {theirs:.4g} at {helpers}. "
    "Check that you define and measure it in the same way.",
    "categories": "Column {column} is {value} in {own:.0%} of your rows, against {theirs:.0%} at "
    "{helpers}. Check that you code it in the same way.",
}


def variety(summary: Summary, features: Features) -> float:
    """The mean over columns of the share of categories, or of the pooled deviation, that a site has."""
    covered = []
    for feature in features:
        if isinstance(feature, CategoryFeature):
            covered.append(len(_counts(summary, feature)) / len(feature.categories))
        else:
            own = summary.moments.get(feature.key)
            covered.append(min(1.0, math.sqrt((own and own.variance) or 0) / feature.scale))
    return fmean(covered)


def find_twins(
    summaries: Mapping[str, Summary], rows: Mapping[str, int], features: Features
) -> list[Twins]:
    """Pairs whose means are closer than independent samples of one population would be."""
    sites = [site for site in summaries if rows[site] >= _FEWEST_ROWS]
    if not features or not 1 < len(sites) <= _MOST_SITES:
        return []
    found = np.array([list(_means(summaries[site], rows[site], features)) for site in sites])
    means, errors = found.transpose(2, 0, 1)
    twins, pairs = [], math.comb(len(sites), 2)
    for first in range(len(sites) - 1):
        squares = (means[first] - means[first + 1 :]) ** 2 / (errors[first] + errors[first + 1 :])
        compared, totals = np.isfinite(squares).sum(axis=1), np.nansum(squares, axis=1)
        close = (compared > 1) & (totals < _CLOSENESS * compared)
        if not close.any():
            continue
        for other in np.flatnonzero(close & (pairs * chdtr(compared, totals) < _LEVEL)).tolist():
            pair = sites[first], sites[first + 1 + other]
            closeness = round(math.sqrt(totals[other] / compared[other]), 3)
            twins.append(Twins(sites=pair, statistics=compared[other], closeness=closeness))
    return twins


def _means(summary: Summary, rows: int, features: Features) -> Iterator[tuple[float, float]]:
    """Each mean or category share with its squared standard error; NaN where it tells nothing."""
    unknown = math.nan, math.nan
    for feature in features:
        if isinstance(feature, CategoryFeature):
            counts = _counts(summary, feature)
            for count in (counts.get(category, 0) for category in feature.categories[1:]):
                share = count / rows
                yield (share, share * (1 - share) / rows) if 20 <= count <= rows - 20 else unknown
        elif (own := summary.moments.get(feature.key)) and own.count >= _FEWEST_ROWS:
            yield (own.mean or 0.0, own.variance / own.count) if own.variance else unknown
        else:
            yield unknown


def _counts(summary: Summary, feature: CategoryFeature) -> Mapping[str, int]:
    return summary.categories[feature.key].counts if feature.key in summary.categories else {}


class Difference(NamedTuple):
    kind: str
    column: str
    value: str
    own: float
    theirs: float


def advise(
    site: str, values: Mapping[str, float], statistics: Mapping[str, Statistics], label: str
) -> dict[str, Any]:
    """`values` holds what each other site is worth to this one."""
    others = sorted((s for s in values if s != site and s in statistics), key=lambda s: -values[s])
    helpers = [other for other in others[:_HELPERS] if values[other] > 0] or others[:1]
    found: dict[tuple[str, str, str, bool], dict[str, Difference]] = defaultdict(dict)
    for helper in helpers:
        for d in _differences(statistics[site], statistics[helper], label):
            found[d.kind, d.column, d.value, d.own > d.theirs][helper] = d
    # Differing from one helper among several says more about that helper.
    agreed = [by_helper for by_helper in found.values() if len(by_helper) > len(helpers) / 2]
    agreed.sort(key=lambda by_helper: -max(abs(d.own - d.theirs) for d in by_helper.values()))
    items: dict[tuple[str, str], dict[str, str]] = {}
    for by_helper in agreed:
        kind, column, value, own, _ = next(iter(by_helper.values()))
        theirs, at = fmean(d.theirs for d in by_helper.values()), listed(by_helper)
        detail = _SENTENCES[kind].format(
            column=quoted(column), value=quoted(value), own=own, theirs=theirs, helpers=at
        )
        items.setdefault((kind, column), {"kind": kind, "column": column, "detail": detail})
    return {"helpers": helpers, "items": [items[key] for key in sorted(items)]}


def _differences(own: Statistics, other: Statistics, label: str) -> Iterator[Difference]:
    for column, missing in own.gaps.items():
        # A count that is too small to show is near zero or near all, and the other figures tell which.
        has_values = column in other.moments or other.categories.get(column)
        theirs = other.gaps.get(column, 0 if has_values else other.rows)
        shares = _apart(missing, own.rows, theirs, other.rows, _LEAST_SHARE)
        if shares and shares[0] > shares[1]:
            yield Difference("missing", column, "", *shares)
    for column, moments in own.moments.items():
        mine, typical = _spread(moments), _spread(other.moments.get(column))
        if mine and typical and in_other_units(mine, typical):
            yield Difference("units", column, "", mine[0], typical[0])
    for column, counts in own.categories.items():
        if not (counts and (others := other.categories.get(column))):
            continue
        rows, other_rows = (one.rows - one.gaps.get(column, 0) for one in (own, other))
        for value in sorted(counts.keys() | others.keys()):
            count, theirs = counts.get(value, 0), others.get(value, 0)
            if shares := _apart(count, rows, theirs, other_rows, _LEAST_SHARE):
                yield Difference("categories", column, value, *shares)
    for value in (name for name in reversed(own.classes) if name in other.classes):
        count, theirs = own.classes[value], other.classes[value]
        if shares := _apart(count, own.rows, theirs, other.rows, _LEAST_LABEL_SHARE):
            yield Difference("label-rate", label, value, *shares)
    mine, typical = _spread(own.label), _spread(other.label)
    if own.label and other.label and mine and typical:
        error = math.sqrt(mine[1] ** 2 / own.label.count + typical[1] ** 2 / other.label.count)
        least = max(_STANDARD_ERRORS * error, _LEAST_LABEL_SHIFT * typical[1])
        if abs(mine[0] - typical[0]) > least:
            yield Difference("label-mean", label, "", mine[0], typical[0])


def _spread(moments: Moments | None) -> tuple[float, float] | None:
    if not moments or moments.mean is None or not moments.variance or moments.count < _ENOUGH_ROWS:
        return None
    return moments.mean, math.sqrt(moments.variance)


def _apart(
    count: int, rows: int, other: int, other_rows: int, least: float
) -> tuple[float, float] | None:
    """The two shares, if a two-proportion test and the size of the difference both set them apart."""
    if min(rows, other_rows) < _ENOUGH_ROWS:
        return None
    shares, pooled = (count / rows, other / other_rows), (count + other) / (rows + other_rows)
    error = math.sqrt(pooled * (1 - pooled) * (1 / rows + 1 / other_rows))
    return shares if abs(shares[0] - shares[1]) > max(least, _STANDARD_ERRORS * error) else None
