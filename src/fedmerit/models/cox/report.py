"""The `survival` key of the results: curves, and the check of proportional hazards.

A Cox model's survival curves and its check of proportional hazards.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from scipy.special import chdtrc

from fedmerit.core import figures
from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.text import Data, percent
from fedmerit.models.regression.coefficients import p_value
from fedmerit.models.regression.inference import Curve, Fit, Survival, Trend

_LEVEL, _EVENTS_A_TERM, _LEAST_IN_CURVES = 0.05, 10, 0.8


def add_survival(results: dict[str, Any], fit: Fit, found: Survival) -> None:
    tests = {name: _test(trend) for name, trend in found.trends.items()}
    results["survival"] = {
        **found.model_dump(include={"time", "horizon", "threshold", "events"}),
        "pooled": _curve(found.pooled, found),
        "sites": {site: _curve(curve, found) for site, curve in found.sites.items()},
        "proportional_hazards": {
            "terms": tests,
            "overall": found.overall_trend and _test(found.overall_trend),
        },
    }
    results["warnings"] += [n.model_dump() for n in _cautions(fit, found, results["survival"])]


def changing_terms(survival: Mapping[str, Any]) -> list[str]:
    """Those whose test passes Holm's correction for testing every term."""
    tests, found = survival["proportional_hazards"]["terms"], list[str]()
    for name in sorted(tests, key=lambda name: tests[name]["p"]):
        if tests[name]["p"] * (len(tests) - len(found)) >= _LEVEL:
            break
        found.append(name)
    return found


def _test(trend: Trend) -> dict[str, Any]:
    p = float(chdtrc(trend.freedom, trend.chi_square))
    return trend.model_dump(exclude_none=True) | {"p": p}


def _curve(curve: Curve, found: Survival) -> dict[str, Any]:
    return {
        "times": [found.grid[place] for place in curve.places],
        "at_risk": list(curve.at_risk),
        "survival": list(curve.survival),
        "baseline_survival": [math.exp(-hazard) for hazard in curve.hazard],
    }


def _cautions(fit: Fit, found: Survival, survival: Mapping[str, Any]) -> Iterator[Notice]:
    if changing := changing_terms(survival):
        detail = (
            f"Hazards are not proportional for {listed(changing, 6)}: the effect changes with time, so "
            "its hazard ratio is an average over the follow-up, and early and late risks are less exact."
        )
        yield Notice(kind="not-proportional", detail=detail)
    terms = sum(term.estimate is not None for term in fit.terms)
    if found.events < _EVENTS_A_TERM * terms:
        detail = (
            f"The fit has {found.events:,} events for {terms:,} terms. With under {_EVENTS_A_TERM} a term, "
            "hazard ratios tend to be too extreme. Use fewer columns, or --set penalty=1."
        )
        yield Notice(kind="few-events", detail=detail)
    if found.events_in_curves < _LEAST_IN_CURVES * found.events:
        detail = (
            f"Only {found.events_in_curves:,} of {found.events:,} events lie in cells large enough to "
            "report. The pooled curve and predicted risks lack the rest, and can be far off. Hazard "
            "ratios use them all. Merge small sites, lower --min-count, or look for a mistaken time so "
            "long that it stretches the grid."
        )
        yield Notice(kind="sparse-curves", detail=detail)


_CURVES = {
    "survival": "As observed (Kaplan-Meier)",
    "baseline_survival": "By the model, for a row with every input at its pooled mean",
}


def summary(results: Data) -> str:
    survival = results["survival"]
    pooled, name = survival["pooled"], quoted(survival["time"])
    if not pooled["times"]:
        return "The sites have too few events to report a pooled survival curve."
    # The curve's end rests on few rows, so by default quote it where half are still followed.
    counts = [count or 0 for count in pooled["at_risk"]]
    time = (
        survival["horizon"]
        or pooled["times"][max(0, sum(count >= results["fit"]["rows"] / 2 for count in counts) - 1)]
    )
    risk = 1 - pooled["survival"][pooled["times"].index(time)]
    return f"By {name} {time:g}, the event's observed risk is {percent(risk)}."


def charts(results: Data, pens: dict[str, figures.Pen]) -> Iterator[dict[str, Any]]:
    survival = results["survival"]
    curves = [(pen, survival["sites"][s]) for s, pen in pens.items() if s in survival["sites"]]
    curves.append((figures.OVERALL, survival["pooled"]))
    for field, title in _CURVES.items():
        lines = [(pen, [0, *own["times"]], [1, *own[field]]) for pen, own in curves if own["times"]]
        if lines:
            svg = figures.line_chart(field, lines, "Time", "Free of the event")
            yield {"title": title, "svg": svg}


def trend_lines(results: Data) -> Iterator[dict[str, Any]]:
    survival = results["survival"]
    changing = changing_terms(survival)
    for name, test in survival["proportional_hazards"]["terms"].items():
        direction = "rises" if test["change"] > 0 else "falls"
        yield {
            "term": name,
            "chi_square": f"{test['chi_square']:,.2f}",
            "p": p_value(test["p"]),
            "finding": f"hazard ratio {direction} with time" if name in changing else "",
        }
