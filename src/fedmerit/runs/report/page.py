"""Assembling the report: one file, with no script and nothing fetched."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedmerit.core.charts import GUIDE, MOST_LINES, OVERALL, Pen, line_chart, pen
from fedmerit.core.pages import fill
from fedmerit.core.text import Data
from fedmerit.fairness.report import trade_off_chart
from fedmerit.models.registry import family_of
from fedmerit.models.wording import UTILITY_NAMES, has_own_models
from fedmerit.runs import migrations
from fedmerit.runs.performance import site_performance
from fedmerit.runs.registry import analyses_in
from fedmerit.runs.report import overview, wording
from fedmerit.validation import report
from fedmerit.valuation import settings as views
from fedmerit.valuation.flag_wording import site_tags
from fedmerit.valuation.measures import MEASURES

_MOST_IN_MATRIX = 25
_OWN_SECTIONS = {
    70: "fedmerit/vertical/vertical.html",
    71: "fedmerit/runs/report/performance.html",
    100: "fedmerit/runs/report/learning.html",
    110: "fedmerit/runs/report/flow.html",
    120: "fedmerit/runs/report/missing.html",
}


def render(stored: Data) -> bytes:
    results = migrations.for_pages(stored)
    shares = overview.shares(results)
    order = shares.order
    pens = {site: pen(index) for index, site in enumerate(order[:MOST_LINES])}
    paid = results.get("contributions", {}).get(wording.paid_measure(results), {})
    return fill(
        "fedmerit/runs/report/report.html",
        results=results,
        performance=site_performance(results),
        reputation=list(_reputation_charts(results, pens)),
        trade_off=trade_off_chart(results["mitigation"]) if "mitigation" in results else None,
        validation_charts=report.charts(results, pens),
        order=order,
        tags=site_tags(results),
        sections=_sections(results),
        shares=shares,
        pens=pens,
        overall=OVERALL,
        paid=paid,
        learning=list(_learning_charts(results, pens)),
        histories=[] if shares.doubt else list(_history_charts(results, pens)),
        matrix=None if shares.doubt else _matrix(results, order[:_MOST_IN_MATRIX]),
    )


def _sections(results: Data) -> list[str]:
    parts = [family_of(results), *analyses_in(results)]
    placed = [*_OWN_SECTIONS.items(), *(own for part in parts for own in part.sections.items())]
    return [template for _, template in sorted(placed)]


def _learning_charts(results: Data, pens: dict[str, Pen]) -> Iterator[dict[str, Any]]:
    history, name = results["history"], UTILITY_NAMES[results["utility"]]
    rounds = range(1, len(history["model"]["utility"]))
    lines: list[Any] = [
        (pens[s], rounds, found[1:]) for s, found in history["sites"].items() if s in pens
    ]
    lines.append((OVERALL, rounds, history["model"]["utility"][1:]))
    yield {
        "title": _score_title(results),
        "svg": line_chart("score", lines, "Round", name),
    }
    if curves := [
        (pens[s], curve["false_positive_rate"], curve["true_positive_rate"])
        for s, curve in results.get("roc", {}).items()
        if s in pens
    ]:
        axes = "False-positive rate", "True-positive rate"
        lines = [(GUIDE, (0, 1), (0, 1)), *curves]
        yield {
            "title": "Each peer's ROC curve, with its final model",
            "svg": line_chart("roc", lines, *axes),
        }
    if "loss" not in history["model"]:
        return
    loss = [(OVERALL, range(len(rounds) + 1), history["model"]["loss"])]
    yield {"title": "Validation loss", "svg": line_chart("loss", loss, "Round", "Loss")}


def _score_title(results: Data) -> str:
    if "graph" in results:
        return "Each peer's score"
    personal = has_own_models(results) and "model_rewards" not in results
    return "Each site's score, with its own model" if personal else "The shared model's score"


def _reputation_charts(results: Data, pens: dict[str, Pen]) -> Iterator[dict[str, Any]]:
    if sites := results["history"].get("reputation"):
        lines = [(own, range(1, len(sites[site]) + 1), sites[site]) for site, own in pens.items()]
        yield {
            "title": "Reputation",
            "svg": line_chart("reputation", lines, "Round", "Reputation"),
        }


def _history_charts(results: Data, pens: dict[str, Pen]) -> Iterator[dict[str, Any]]:
    settings, history = results["settings"], results["history"]
    steps = [
        settings.get("cumulative") and "running sum",
        settings.get("smooth"),
        settings.get("normalise"),
    ]
    view = ", ".join(filter(None, steps))
    for name, sites in history.get("shown", history.get("contributions", {})).items():
        if MEASURES[name].taken != "each-round":
            continue
        lines = [(own, range(1, len(sites[site]) + 1), sites[site]) for site, own in pens.items()]
        plain = (
            "in each round"
            if MEASURES[name].reduction in ("sum", "mean", "unit-sum", "discounted")
            else "had training stopped there"
        )
        yield {
            "title": f"{MEASURES[name].title} ({view or plain})",
            "svg": line_chart(name, lines, "Round", "Value"),
        }


def _matrix(results: Data, sites: list[str]) -> dict[str, Any] | None:
    viewers = results.get("peers", {}).get(results.get("measure"))
    if not viewers:
        return None
    rows, normalisation = (
        {},
        [results["settings"].get(name) for name in ("normalise", "temperature")],
    )
    for viewer in (site for site in sites if site in viewers):
        shown = views.view(np.array([list(viewers[viewer].values())]), True, None, *normalisation)[
            0
        ]
        known = {
            site: value
            for site, value in zip(viewers[viewer], shown.tolist(), strict=True)
            if math.isfinite(value)
        }
        values = [known.get(site) for site in sites]
        largest = max(abs(value or 0) for value in values) or 1
        rows[viewer] = [(value, _shade((value or 0) / largest)) for value in values]
    return {"sites": sites, "rows": rows, "normalise": normalisation[0]}


def _shade(strength: float) -> str:
    colour = "0,114,178" if strength > 0 else "213,94,0"
    return f"rgba({colour},{0.55 * abs(strength) ** 2:.2f})"
