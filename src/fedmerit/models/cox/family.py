"""Cox regression (Cox 1972), stratified by site, with its curves and checks as the user reads them."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, cast

import numpy as np

from fedmerit.core.charts import OVERALL, Pen, line_chart
from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.options import Need, needing
from fedmerit.core.special import chdtrc
from fedmerit.core.text import Data, percent, say
from fedmerit.data.schema import Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.cox import curves
from fedmerit.models.cox.model import Cox
from fedmerit.models.cox.rounds import (
    CoxRounds,
    Curve,
    Survival,
    Trend,
    checked_horizon,
    survival_of,
)
from fedmerit.models.family import Factory, Setup
from fedmerit.models.regression.family import (
    BY_NEWTON,
    OPTIONS,
    PENALTY,
    SEPARATION_REMEDY,
    Finding,
    RegressionFamily,
)
from fedmerit.models.regression.final.fit import Final
from fedmerit.models.regression.narrowing import prepare_anew
from fedmerit.models.regression.records import Fit
from fedmerit.models.survival import moment, moment_in
from fedmerit.models.training.records import State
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
    queries = (
        *RegressionFamily.queries,
        "fedmerit.models.cox.rounds",
        "fedmerit.models.cox.group_queries",
    )
    sections: ClassVar = RegressionFamily.sections | {21: "fedmerit/models/cox/survival.html"}
    cautions: ClassVar = RegressionFamily.cautions | _CAUTIONS

    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        return Cox(spec, schema)

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        model, stored = cast(Cox, setup.model), setup.stored
        horizon = checked_horizon(setup.federation, model, setup.options)
        if horizon is None or horizon == model.follow_up.horizon:
            return
        target = model.target.model_copy(
            update={"time": model.follow_up.model_copy(update={"horizon": horizon})}
        )
        table = stored.table.model_copy(update={"target": target})
        prepare_anew(setup, stored.model_copy(update={"table": table}), self.build)
        when = moment(model.follow_up.name, model.follow_up.start, horizon)
        detail = (
            f"Groups are compared on the risk by {when}, a time to which "
            "many rows were followed. --horizon chooses another."
        )
        setup.notices.append(Notice(kind="chosen-horizon", detail=detail, caution=False))

    def delivered(
        self, context: TrainingContext, model: Cox, final: Final
    ) -> tuple[np.ndarray, State, Fit]:
        fit, baselines, survival = survival_of(context, model, final)
        return fit, baselines, final.fit.model_copy(update={"survival": survival})

    def trainer(self, context: TrainingContext, model: Cox) -> Trainer:
        return CoxRounds(context, model)

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        super().add_results(results, delivered, judged, rounds)
        if not delivered["survival"]:
            return  # A trial has no final fit.
        found = Survival.model_validate(delivered["survival"])
        results["survival"] = {
            **found.model_dump(
                mode="json", include={"time", "horizon", "threshold", "events", "grid"}
            ),
            "pooled": _curve(found.pooled, found),
            "sites": {site: _curve(curve, found) for site, curve in found.sites.items()},
            "kaplan_meier": {
                name: own.model_dump(mode="json") for name, own in found.comparisons.items()
            },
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
        events, settings = results["survival"]["events"], results["settings"]
        yield f"The fit is stratified by site, with Efron's rule for ties, and rests on {events:,} events."
        if settings.get("entry"):
            yield f"A row is at risk only after its {quoted(settings['entry'])}."
        if competing := settings.get("competing"):
            yield f"Hazard ratios are cause-specific: {listed(competing)} ends a row's time at risk."

    def methods(self, results: Data) -> Iterator[str]:
        yield from curves.methods(results)

    def show(self, results: Data) -> None:
        super().show(results)
        for sentence in (summary(results), *curves.log_rank_sentences(results)):
            say(sentence)

    def files(self, results: Data) -> dict[str, bytes]:
        return super().files(results) | curves.files(results)


COX = CoxFamily(
    "Cox regression",
    "Hazard ratios for the time to an event, stratified by site, with Efron's rule for ties.",
    "Cox 1972; Efron 1977",
    {"penalty": PENALTY},
    options=(*OPTIONS, "time", "horizon"),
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
    if own := curves.observed_risks(results):
        return own
    pooled = survival["pooled"]
    if not pooled["times"]:
        return "The sites have too few events to report a pooled survival curve."
    # The curve's end rests on few rows, so by default quote it where half are still followed.
    followed = sum((count or 0) >= results["fit"]["rows"] / 2 for count in pooled["at_risk"])
    time = survival["horizon"] or pooled["times"][max(0, followed - 1)]
    risk = 1 - pooled["survival"][pooled["times"].index(time)]
    return f"By {moment_in(results, time)}, the event's observed risk is {percent(risk)}."


def charts(results: Data, pens: dict[str, Pen]) -> Iterator[dict[str, Any]]:
    survival = results["survival"]
    shown = [(pen, survival["sites"][s]) for s, pen in pens.items() if s in survival["sites"]]
    shown.append((OVERALL, survival["pooled"]))
    for field, title in _CURVES.items():
        lines = [(pen, [0, *own["times"]], [1, *own[field]]) for pen, own in shown if own["times"]]
        if lines:
            svg = line_chart(field, lines, "Time", "Free of the event")
            yield {"title": title, "svg": svg}
