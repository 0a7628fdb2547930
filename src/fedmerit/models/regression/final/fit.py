"""From the judged model to the one that is delivered, with all that a paper would report of it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmerit.models.regression.coefficients import reach_of
from fedmerit.models.regression.estimate import Estimate, pooled
from fedmerit.models.regression.final import effects, firth, imputing
from fedmerit.models.regression.final.baseline import baseline_of
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.final.subgroups import subgroup_levels, subgroups_of
from fedmerit.models.regression.inference import (
    asked_references,
    describe_fit,
    is_separated,
    unit_of,
)
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.narrowing import fits_every_row, withheld_apart
from fedmerit.models.regression.records import Errors, Fit, Imputation, Interval, RandomEffects
from fedmerit.models.settings import ModelSettings
from fedmerit.models.training.trainer import TrainingContext


@dataclass(frozen=True)
class Final:
    """
    Attributes:
        fitter: On the rows as the table has them, and so imputed.
        first: The estimate on the first of its imputations.
        delivered: The fit for new rows, in which a missing value has an effect of its own.
    """

    fitter: Fitter
    first: Estimate
    estimate: Estimate
    delivered: np.ndarray
    fit: Fit


def final_fit(
    context: TrainingContext, model: Regression, kind: type[Fitter], judged: np.ndarray
) -> Final:
    """On the sites that the plan does not leave out."""
    asked, fitter = context.options.topic(ModelSettings), _fitter(context, model, kind)
    has_competing = bool(model.target.time and model.target.time.competing)

    def surveyed() -> tuple[object, dict[str, int], tuple[str, ...]]:
        baseline, missing = baseline_of(fitter)
        return baseline, missing, _to_impute(context, fitter, missing)

    (baseline, missing, columns), each = context.federation.together(
        surveyed, partial(fitter.estimates, judged)
    )
    first, merged, by_firth = each[:1] if columns else [], fitter.sample["merged"], None
    if columns:
        first += fitter.on(is_competing=True).estimates(model.null) if has_competing else []
        shares = [missing[key] / first[0].rows for key in columns]
        count = asked.impute or imputing.usual_count(sum(shares))
        plain, seed = fitter, context.training.seed

        def imputed() -> tuple[Fitter, list[Estimate]]:
            own = imputing.imputed(plain, first, columns, count, max(shares), seed)
            return own, own.estimates(first[0].fit)

        def for_new_rows() -> tuple[np.ndarray, float] | None:
            """Without random intercepts, Firth's fit does not wait for the imputations."""
            if first[0].intercepts or not is_separated(model, first[0], plain.references, merged):
                return None
            return firth.delivered_fit(plain, first[0].free, judged)

        (fitter, each), by_firth = context.federation.together(imputed, for_new_rows)
    if not each[0].has_converged and is_separated(model, each[0], fitter.references, merged):
        # The judged fit was Firth's, and so no start on the long way to infinity.
        each = fitter.estimates(each[0].fit)
    found = pooled(each)

    def further(own: Fitter) -> tuple[Estimate, Fit]:
        estimate = pooled(own.estimates(found.fit))
        return estimate, _described(own, estimate)

    more: dict[str, object] = {"baseline": baseline}
    if any(missing.values()):
        names = {own.key: own.name for own in model.design.schema.inputs if missing.get(own.key)}
        more["imputation"] = Imputation(
            count=fitter.count if columns else 0,
            cycles=fitter.sample["draw"].cycle + 1 if columns else 0,
            imputed={name: missing[key] for key, name in names.items() if key in columns},
            kept={name: missing[key] for key, name in names.items() if key not in columns},
        )
    if asked.by:
        place, levels = subgroup_levels(model.design.schema, asked.by)
        name = model.design.schema.categories[place].name
        sizes = {line.level: line.counts[0] or 0 for line in baseline if line.column == name}
        more["subgroups"] = subgroups_of(
            fitter, asked.by, [sizes[own] for own in levels.values()], further
        )
    if has_competing:
        more["competing"] = further(fitter.on(is_competing=True))[1]
    if not fitter.sample["every_row"] and model.fits == 1:
        more["held_out"] = sum(context.plan.sites[site].rows_validation for site in fitter.sites)
    # Imputation can hide a separation that new rows meet again, as that of the missing values.
    if any(is_separated(model, own, fitter.references, merged) for own in (found, *first[:1])):
        delivered, ridge = by_firth or firth.delivered_fit(
            fitter.for_new_rows(found), (first or each)[0].free, judged
        )
        more |= {"firth": True, "ridge": ridge}
    else:
        delivered = imputing.with_indicators(fitter, found, columns) if columns else found.fit
    delivered = model.design.unmerged(delivered, merged)
    return Final(
        fitter, each[0], found, delivered, _described(fitter, found).model_copy(update=more)
    )


def _fitter(context: TrainingContext, model: Regression, kind: type[Fitter]) -> Fitter:
    federation, plan, options = context.federation, context.plan, context.options
    present = [site for site in plan.sites if site not in federation.lost]
    sites, every_row, merged = (
        [s for s in present if s not in plan.left_out],
        fits_every_row(options),
        (),
    )
    if len(sites) < len(present) and not federation.rule.is_off:
        groups = [site for site in present if site in plan.left_out], sites
        merged = withheld_apart(
            federation, model, groups, "all" if every_row else "training"
        ).merged  # type: ignore[assignment]
    units: dict[str, Errors] = {"cluster": "site", "person": "person", "weights": "row"}
    errors: Errors = next((unit for name, unit in units.items() if options.option(name)), "model")
    sample, references = (
        {"every_row": every_row, "merged": merged},
        asked_references(model.design, options),
    )
    penalty, steps = context.settings["penalty"], context.training.rounds
    return kind(federation, model, sites, sample, references, penalty, errors, steps)


def _to_impute(
    context: TrainingContext, fitter: Fitter, missing: dict[str, int]
) -> tuple[str, ...]:
    is_wanted = context.options.option("impute") != 0 and fits_every_row(context.options)
    return (
        imputing.imputable(fitter, missing) if is_wanted and imputing.is_small(fitter.model) else ()
    )


def _described(fitter: Fitter, found: Estimate) -> Fit:
    model, asked = fitter.model, fitter.references
    fit = describe_fit(model, found, asked, fitter.sample["merged"])
    terms = effects.weighed_terms(model, found, fit, asked)
    more = {
        "tests": effects.joint_tests(model, found, terms),
        "splines": dict(effects.spline_curves(model, found, terms)),
        "random_effects": _random_effects(model, found) if found.intercepts else None,
    }
    return fit.model_copy(update=more)


def _random_effects(model: Regression, found: Estimate) -> RandomEffects:
    unit, sites = unit_of(model), {}
    residual = unit * (found.dispersion or 0) ** 0.5 if model.is_linear else None
    for site, (value, variance) in found.intercepts.items():
        value, reach = unit * value, reach_of(unit * variance**0.5, None)
        sites[site] = Interval(estimate=value, low=value - reach, high=value + reach)
    return RandomEffects(
        sd=found.spread * (1 if residual is None else residual), residual_sd=residual, sites=sites
    )
