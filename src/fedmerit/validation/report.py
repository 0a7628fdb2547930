"""Calibration, thresholds and external validation: in words, as the lines of tables, and as charts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from markupsafe import Markup
from scipy.special import ndtri

from fedmerit.core.charts import GUIDE, OVERALL, Chart, Marker, Pen, pen
from fedmerit.core.errors import listed
from fedmerit.core.text import Data, number, percent
from fedmerit.models import wording
from fedmerit.models.regression.coefficients import figure
from fedmerit.validation.results import predicted
from fedmerit.validation.statistics import RISKS, Z

_MARKERS: dict[str, Marker] = {"solid": "circle", "dashed": "square", "dotted": "triangle"}
_MOST_POINTS = 500
# With such an error, the interval takes in both a useless model and a perfect one twice over.
_VAGUE_SLOPE = 1
_SHOWN = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Effect:
    """`marks` are the estimate and its interval's ends, in percent of the plot's width."""

    value: str
    interval: str
    marks: tuple[float, ...]


def sentences(results: Data) -> Iterator[str]:
    """For the terminal."""
    found = calibration_sentence(results), external_sentence(results)
    return filter(None, (*found, wording.warned(results, "refit")))


def amount(results: Data, value: float | None) -> str:
    """A mean prediction or outcome."""
    if results["classes"] or value is None:
        return percent(value)
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def with_interval(found: Data, name: str) -> tuple[str, str]:
    value, error = found[name], found[f"{name}_se"]
    if value is None:
        return "none", ""
    if name == "slope" and (error or 0) > _VAGUE_SLOPE:
        return "too uncertain to give", ""
    show = figure if error and not 0.005 < error < 5 else lambda v: number(v, 2)
    return show(value), f"{show(value - Z * error)} to {show(value + Z * error)}" if error else ""


def calibration_sentence(results: Data) -> str:
    if "calibration" not in results:
        return wording.warned(results, "no-calibration")
    found, observed = results["calibration"], "is observed"
    if results["task"] == "multiclass":
        observed = "of predictions are right"
    slope, interval = with_interval(found, "slope")
    when = f" by time {found['time']:g}" if "time" in found else ""
    means = (
        f"The mean {predicted(results['task'])}{when} is {amount(results, found['mean_predicted'])}, where "
        f"{amount(results, found['mean_observed'])} {observed}."
    )
    if results["settings"].get("competing"):
        means += " Both are as if no competing event occurred."
    if results["settings"].get("entry"):
        means = "Risks are not checked where rows enter late."
    elif found["mean_predicted"] is None:
        means = f"Too few rows are followed long enough to check the risks{when}; try another --horizon."
    if found["slope"] is None:
        slope = "undefined"
    return f"{means} The calibration slope is {slope}{interval and f' ({interval})'}; 1 is right."


def sites_sentence(results: Data) -> str:
    """Errors at different sites can cancel in the total. Bonferroni's correction covers their number."""
    sites = {s: own for s, own in results["calibration"]["sites"].items() if own["intercept_se"]}
    reach = ndtri(1 - 0.025 / max(1, len(sites)))
    scores, parts = {s: own["intercept"] / own["intercept_se"] for s, own in sites.items()}, []
    for word, sign in (("low", 1), ("high", -1)):
        if names := [site for site in sites if sign * scores[site] > reach]:
            parts.append(f"too {word} at {listed(names, 6)}")
    what = predicted(results["task"])
    return f"Beyond chance, the {what} is {', and '.join(parts)}." if parts else ""


def threshold(results: Data) -> float:
    return float(results["model"].get("threshold", 0.5))


def threshold_lines(results: Data) -> list[Data]:
    """The model's own, and round ones that divide the rows, unless that leaves too few."""
    own = threshold(results)
    lines = [
        line
        for line in results["thresholds"]
        if line["threshold"] == own or None not in (line["ppv"], line["npv"])
    ]
    shown = [line for line in lines if line["threshold"] in (*_SHOWN, own)]
    return shown if len(lines) > len(_SHOWN) else lines


def external_sentence(results: Data) -> str:
    if not (found := results.get("heterogeneity", {}).get("utility")):
        return ""
    sentence = (
        f"At a site left out of training, the model scores {number(found['mean'])} on average "
        f"({number(found['low'])} to {number(found['high'])})."
    )
    if found["prediction_low"] is None:
        return f"{sentence} Two sites are too few to say what a new one would see."
    return (
        f"{sentence} A new site like these can expect {number(found['prediction_low'])} to "
        f"{number(found['prediction_high'])}."
    )


def forest(results: Data, name: str, digits: int, null: float | None = None) -> dict[str, Any]:
    """One measure's column of the forest plot. Its line is at `null`, or else at the mean."""
    sites = {
        site: (found[name], found[f"{name}_low"], found[f"{name}_high"])
        for site, found in results["external"].items()
    }
    pooled = results["heterogeneity"].get(name, {})
    mean = tuple(pooled.get(field) for field in ("mean", "low", "high"))
    new = (None, pooled.get("prediction_low"), pooled.get("prediction_high"))
    null = mean[0] if null is None else null
    # With few sites the pooled intervals are so wide that they would squeeze the rest.
    ends = [v for own in (*sites.values(), (null,)) for v in own if v is not None] or [0.0]
    room = (max(ends) - min(ends)) / 2
    ends += [v for v in (*mean, *new) if v is not None and min(ends) - room < v < max(ends) + room]
    least, most = min(ends), max(ends)

    def place(value: float) -> float:
        return round(min(100, max(0, 4 + 92 * (value - least) / (most - least or 1))), 2)

    def effect(value: float | None, low: float | None, high: float | None) -> Effect:
        shown = "" if value is None else number(value, digits)
        if low is None or high is None:
            return Effect(shown, "", () if value is None else (place(value),) * 3)
        marks = place(low if value is None else value), place(low), place(high)
        return Effect(shown, f"{number(low, digits)} to {number(high, digits)}", marks)

    return {
        "sites": {site: effect(*own) for site, own in sites.items()},
        "mean": effect(*mean),
        "new": effect(*new),
        "pooled": pooled,
        "null": None if null is None else place(null),
        "axis": (number(least, digits), number(most, digits)),
    }


def charts(results: Data, pens: Mapping[str, Pen]) -> dict[str, list[dict[str, Any]]]:
    found, what = results.get("calibration", {}), predicted(results["task"])
    observed = {"risk": "Observed rate", "confidence": "Share right"}.get(what, "Mean observed")
    labels, plots, curves = (f"Mean {what}", observed), [], []
    if found.get("curve"):
        svg = _curve(found["curve"], *labels)
        plots.append({"title": f"Rows grouped by {what}, with 95% intervals", "svg": svg})
    sites = {s: f for s, f in found.get("sites", {}).items() if f["mean_observed"] is not None}
    if len(sites) > 1:
        svg = _by_site(sites, pens, *labels)
        plots.append({"title": "Each site's mean", "svg": svg})
    if len(results.get("thresholds", ())) > 2:
        curves.append({"title": "Decision curve", "svg": _benefits(results)})
        curves.append({"title": "Errors by threshold", "svg": _rates(results)})
    return {"calibration": plots, "thresholds": curves}


def _curve(points: list[Data], x_label: str, y_label: str) -> Markup:
    chart = Chart("calibration", x_label, y_label, has_diagonal=True)
    xs, ys, lows, highs = _columns(points, "predicted", "observed", "low", "high")
    for x, low, high in zip(xs, lows, highs, strict=True):
        chart.line([x, x], [low, high], thin := replace(pen(0), width=1))
    chart.line(xs, ys, thin)
    chart.points(xs, ys, thin, "dot")
    return chart.svg()


def _by_site(sites: Data, pens: Mapping[str, Pen], x_label: str, y_label: str) -> Markup:
    chart = Chart("calibration-sites", x_label, y_label, 0.15, has_diagonal=True)
    rest = sorted((sites[s] for s in sites if s not in pens), key=lambda own: -own["rows"])
    xs, ys = _columns(rest[:_MOST_POINTS], "mean_predicted", "mean_observed")
    chart.points(xs, ys, GUIDE, "dot")
    for site, own in pens.items():
        if site in sites:
            xs, ys = _columns([sites[site]], "mean_predicted", "mean_observed")
            chart.points(xs, ys, own, _MARKERS[own.dash])
    return chart.svg()


def _benefits(results: Data) -> Markup:
    (xs, model), first = _by_threshold(results, "net_benefit"), results["thresholds"][0]
    # Acting on all needs only the share of cases, so it is known at every threshold.
    free = (1 - first["net_benefit_all"]) * (1 - first["threshold"])
    everyone = 1 - free / (1 - xs)
    top = max(np.nanmax(model), everyone.max(), 0.01)
    span = max(min(np.nanmin(model), 0), -top) - 0.12 * top, 1.1 * top
    chart = Chart("decision-curve", "Threshold", "Net benefit", y_span=span)
    chart.line(xs, model, pen(0), "By the model")
    chart.points(xs, model, pen(0), "dot")
    chart.line(xs, everyone, replace(pen(1), dash="dashed"), "Act on all")
    chart.across(0, replace(OVERALL, width=1), "Act on none")
    chart.upright(threshold(results), GUIDE)
    return chart.svg()


def _rates(results: Data) -> Markup:
    chart = Chart("threshold-rates", "Threshold", "Share")
    for index, name in enumerate(("sensitivity", "specificity"), 2):
        xs, ys = _by_threshold(results, name)
        chart.line(xs, ys, pen(index), name.title())
        chart.points(xs, ys, pen(index), "dot")
    chart.upright(threshold(results), GUIDE)
    return chart.svg()


def _by_threshold(results: Data, name: str) -> np.ndarray:
    """`[2, thresholds]`, with NaN at those left out, so that no line claims a value there."""
    known = {line["threshold"]: line[name] for line in results["thresholds"]}
    every = sorted({*known, *(own for own in RISKS if min(known) < own < max(known))})
    return np.array([every, list(map(known.get, every))], float)


def _columns(rows: list[Data], *names: str) -> list[np.ndarray]:
    return [np.array([row[name] for row in rows], float) for name in names]
