"""Cox regression (Cox 1972), stratified by site, with its curves and checks as the user reads them."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, cast

from scipy.special import chdtrc

from fedmerit.core.errors import listed, quoted
from fedmerit.core.options import Need, needing
from fedmerit.core.pages import OVERALL, Pen, line_chart
from fedmerit.core.text import Data, percent, say
from fedmerit.data.schema import Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.cox.model import Cox
from fedmerit.models.cox.rounds import CoxRounds, Curve, Survival, Trend, require_horizon
from fedmerit.models.family import Factory, Setup
from fedmerit.models.regression.family import (
    BY_NEWTON,
    PENALTY,
    SEPARATION_REMEDY,
    Finding,
    RegressionFamily,
)
from fedmerit.models.training.trainer import Trainer, TrainingContext

_LEVEL, _EVENTS_A_TERM, _LEAST_IN_CURVES = 0.05, 10, 0.8
_CURVES = {
    "survival": "As observed (Kaplan-Meier)",
    "baseline_survival": "By the model, for a row with every input at its pooled mean",
}
_CAUTIONS = {
    "separation": "Monotone likelihood: {names} cannot be estimated, since the columns put some events "
    "in perfect order, as when a level has none. " + SEPARATION_REMEDY,
    "aliased:constant": "Aliased: {names} has no estimate, since it never varies among the rows at risk "
    "at one site, and sites are not compared. This does no harm to the other terms.",
    "other-reference": "No site compares other levels with {asked}, so the reference is {used}.",
    "not-proportional": "Hazards are not proportional for {names}: the effect changes with time, so "
    "its hazard ratio is an average over the follow-up, and early and late risks are less exact.",
    "few-events": "The fit has {events:,} events for {terms:,} terms. With under "
    f"{_EVENTS_A_TERM} a term, hazard ratios tend to be too extreme. Use fewer columns, or --set penalty=1.",
    "sparse-curves": "Only {shown:,} of {events:,} events lie in cells large enough to report. The pooled "
    "curve and predicted risks lack the rest, and can be far off. Hazard ratios use them all. Merge small "
    "sites, lower --min-count, or look for a mistaken time so long that it stretches the grid.",
}


class CoxFamily(RegressionFamily):
    traits = (*RegressionFamily.traits, "cox")
    queries = (*RegressionFamily.queries, "fedmerit.models.cox.rounds")
    sections: ClassVar = RegressionFamily.sections | {21: "fedmerit/models/cox/survival.html"}
    cautions: ClassVar = RegressionFamily.cautions | _CAUTIONS

    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        return Cox(spec, schema)

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        require_horizon(setup.federation, cast(Cox, setup.model))

    def trainer(self, context: TrainingContext, model: Cox) -> Trainer:
        return CoxRounds(context, model)

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        super().add_results(results, delivered, judged, rounds)
        found = Survival.model_validate(delivered["survival"])
        results["survival"] = {
            **found.model_dump(include={"time", "horizon", "threshold", "events"}),
            "pooled": _curve(found.pooled, found),
            "sites": {site: _curve(curve, found) for site, curve in found.sites.items()},
            "proportional_hazards": {
                "terms": {name: _test(trend) for name, trend in found.trends.items()},
                "overall": found.overall_trend and _test(found.overall_trend),
            },
        }
        findings = _findings(results, found)
        results["warnings"] += [self.warning(*own, results["settings"]) for own in findings]

    def heading(self, results: Data) -> str:
        return self.title

    def notes(self, results: Data) -> Iterator[str]:
        yield from super().notes(results)
        events = results["survival"]["events"]
        yield f"The fit is stratified by site, with Efron's rule for ties, and rests on {events:,} events."

    def show(self, results: Data) -> None:
        super().show(results)
        say(summary(results))


COX = CoxFamily(
    "Cox regression",
    "Hazard ratios for the time to an event, stratified by site, with Efron's rule for ties.",
    "Cox 1972; Efron 1977",
    {"penalty": PENALTY},
    options=("reference", "time", "horizon"),
    defaults={"rounds": 50},
    needs=needing(Need.HORIZONTAL, Need.SERVER, Need.EXACT_STATISTICS, Need.TIMES),
    rules_out=BY_NEWTON | {Need.CLASS_CHANCES: "gives relative hazards"},
)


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


def _findings(results: Data, found: Survival) -> Iterator[Finding]:
    if changing := changing_terms(results["survival"]):
        yield "not-proportional", {"names": listed(changing, 6)}
    terms = sum(own["estimate"] is not None for own in results["coefficients"].values())
    if found.events < _EVENTS_A_TERM * terms:
        yield "few-events", {"events": found.events, "terms": terms}
    if found.events_in_curves < _LEAST_IN_CURVES * found.events:
        yield "sparse-curves", {"events": found.events, "shown": found.events_in_curves}


def changing_terms(survival: Data) -> list[str]:
    """Those whose test passes Holm's correction for testing every term."""
    tests, found = survival["proportional_hazards"]["terms"], list[str]()
    for name in sorted(tests, key=lambda name: tests[name]["p"]):
        if tests[name]["p"] * (len(tests) - len(found)) >= _LEVEL:
            break
        found.append(name)
    return found


def summary(results: Data) -> str:
    survival = results["survival"]
    pooled, name = survival["pooled"], quoted(survival["time"])
    if not pooled["times"]:
        return "The sites have too few events to report a pooled survival curve."
    # The curve's end rests on few rows, so by default quote it where half are still followed.
    followed = sum((count or 0) >= results["fit"]["rows"] / 2 for count in pooled["at_risk"])
    time = survival["horizon"] or pooled["times"][max(0, followed - 1)]
    risk = 1 - pooled["survival"][pooled["times"].index(time)]
    return f"By {name} {time:g}, the event's observed risk is {percent(risk)}."


def charts(results: Data, pens: dict[str, Pen]) -> Iterator[dict[str, Any]]:
    survival = results["survival"]
    curves = [(pen, survival["sites"][s]) for s, pen in pens.items() if s in survival["sites"]]
    curves.append((OVERALL, survival["pooled"]))
    for field, title in _CURVES.items():
        lines = [(pen, [0, *own["times"]], [1, *own[field]]) for pen, own in curves if own["times"]]
        if lines:
            svg = line_chart(field, lines, "Time", "Free of the event")
            yield {"title": title, "svg": svg}
