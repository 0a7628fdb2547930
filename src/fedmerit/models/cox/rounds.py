"""What a Cox model adds to its Newton rounds: baseline hazards, curves and the check of proportionality.

Sites agree on a grid of round times, with any `--horizon`. Each reports a time only if enough events lie
since its last, and enough rows are still followed. Between those times the hazard is taken to be
constant. Pooled curves weight each site by its rows at risk, and end where the sites that still report
hold under two thirds of those rows.

The results have under `survival`:

- `time`, `horizon`, `threshold`, `events` and, with `--sensitive`, `rows_unaudited`.
- `pooled`, and each of `sites`: at each of `times`, `survival` by Kaplan-Meier, `baseline_survival` for a
  row with every input at its pooled mean, and `at_risk`.
- `proportional_hazards`: for each of `terms`, and `overall`, `chi_square`, `freedom` and `p`. A term's
  `change` estimates how far its coefficient moves from the first event to the last.
- `kaplan_meier`: by column, the `log_rank` test, and in `groups` each one's `times`, `events`, `at_risk`,
  `survival` and any `incidence`.
"""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Options
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import FollowUp
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import are_counts, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.cox.groups import Comparison, comparisons
from fedmerit.models.cox.model import FIELDS, Cox, CurveSums, TrendSums
from fedmerit.models.likelihood import solve
from fedmerit.models.regression.final.fit import Final
from fedmerit.models.regression.final.queries import OnSample
from fedmerit.models.regression.inference import contrasts
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.narrowing import fits_every_row
from fedmerit.models.regression.queries import AtFit
from fedmerit.models.regression.records import Fit
from fedmerit.models.regression.rounds import NewtonRounds
from fedmerit.models.regression.solver import independent_columns
from fedmerit.models.survival import POOLED_BASELINE, SITE_BASELINES, checked_time
from fedmerit.models.training.records import State
from fedmerit.models.training.trainer import TrainingContext

# A trend cannot be tested if the coefficients leave less than this share of its information.
_NO_INFORMATION = 1e-8
# The share of the rows at risk whose site must report the horizon itself, with no interpolation.
_LEAST_EXACT = 0.5


class Curve(Frozen):
    """At these `places` of the grid: Kaplan and Meier's estimate, and the cumulative baseline hazard.

    The baseline is that of a row with every input at its pooled mean. `at_risk` is rounded.
    """

    places: tuple[int, ...]
    at_risk: tuple[int | None, ...]
    survival: tuple[float, ...]
    hazard: tuple[float, ...]


class Trend(Frozen):
    """A test of proportional hazards. `change` is that of the coefficient, from first event to last."""

    chi_square: float
    freedom: int
    change: float | None = None


class Survival(Frozen):
    """What a Cox model adds. `events_in_curves` are those in cells large enough to report."""

    time: str
    horizon: float | None
    threshold: float
    grid: tuple[float, ...]
    events: int
    events_in_curves: int
    pooled: Curve
    sites: dict[str, Curve]
    trends: dict[str, Trend]
    overall_trend: Trend | None
    comparisons: dict[str, Comparison] = Field(default_factory=dict)


@registered
class HazardTrends(OnSample):
    """Packed `TrendSums`."""

    name = "hazard-trends"
    only_in = ("exact", "cox")
    leaves = (
        "For the check of proportional hazards, a gradient and two Hessians weighted by the order "
        "of events."
    )

    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray:
        return _cox(model, site).trend_sums(rows, fit).packed()

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:, :2]) and bool((sums[:, 1] <= sums[:, 0]).all())


@registered
class SurvivalCurves(AtFit):
    """Packed `CurveSums` at one fit, on the agreed grid of times."""

    name = "survival-curves"
    only_in = ("exact", "cox")
    leaves = "This site's survival curve and baseline hazard, with the events and the rounded number at risk."
    behind = "Intervals are merged until each has the events of enough people."
    fit: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        model = _cox(self.model(site, self.fit), site)
        return model.curve_sums(self.rows(site), self.fit, site.rule.least).packed()

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        found = CurveSums(*reply.sums)
        return np.append(found.at_risk, found.events)

    def is_plausible(self, sums: np.ndarray) -> bool:
        found = CurveSums(*sums)
        within = (found.failing <= found.covered) & (found.covered <= found.at_risk)
        counts = np.append(found.at_risk, found.events)
        return are_counts(counts) and bool((sums >= 0).all() and within.all())


def _cox(model: Regression, site: SiteData) -> Cox:
    if not isinstance(model, Cox):
        raise site.learner.mismatch()
    return model


class CoxRounds(NewtonRounds[Cox]):
    def conclude(self, state: State) -> tuple[State, Fit]:
        state, fit = super().conclude(state)
        context, fits = self.context, state["models"].reshape(-1, self.model.parameters)
        every_row = _has_one_set_of_curves(context.options)
        fits, baselines, *_ = with_baselines(
            context, self.model, fits, state["newton.hessian"][0], every_row
        )
        for fold in fits[1 : self.model.fits] if fit.firth or fit.unscored else ():
            fold[0] += self._shift_to(baselines[POOLED_BASELINE], fold, every_row)
        return state | baselines | {"models": fits.reshape(state["models"].shape)}, fit

    def _shift_to(self, baseline: np.ndarray, fit: np.ndarray, every_row: bool) -> float:
        """What a fold's fit must add to its intercept for its risks to hold under the whole fit's baseline.

        The two can be far apart under separation, or if the fold's lacks a column of great effect.
        """
        follow_up, left_out = self.model.follow_up, self.context.plan.left_out
        if not len(known := np.flatnonzero(baseline > 0)):
            return 0
        place = known[np.abs(known - follow_up.grid.index(checked_time(follow_up))).argmin()]
        pooled, _ = _curve_sums(self.federation, self.model, fit, every_row, left_out)
        hazards = pooled.cumulative_hazard()
        # A site may have left in between, and the round is then done again.
        is_known = place < len(hazards) and hazards[place] > 0
        return float(np.log(hazards[place] / baseline[place])) if is_known else 0

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return super().tensors(state) | {n: state[n] for n in (POOLED_BASELINE, SITE_BASELINES)}


def _has_one_set_of_curves(options: Options) -> bool:
    """Those of the training rows, less those of all, would count a few held-out events.

    Validation in time needs the earlier rows' own baseline all the same.
    """
    return fits_every_row(options) and not options.option("holdout_after")


def with_baselines(
    context: TrainingContext, model: Cox, fits: np.ndarray, totals: np.ndarray, every_row: bool
) -> tuple[np.ndarray, dict[str, np.ndarray], CurveSums, dict[str, Curve]]:
    """The fits with an intercept, the first one's baselines, and its pooled sums and sites' curves.

    With a horizon, an output of zero is the threshold's risk. `totals` are those of the design's columns.
    """
    fits, follow_up, scale = fits.copy(), model.follow_up, 1.0
    fits[:, 0] = -fits[:, 1:] @ totals[1:] / totals[0]
    pooled, by_site = _curve_sums(
        context.federation, model, fits[0], every_row, context.plan.left_out
    )
    if follow_up.horizon:
        scale = _hazard_at_horizon(pooled, follow_up) / -np.log1p(-follow_up.threshold)
    fits[:, 0] += np.log(scale)
    curves = {site: _curve(own) for site, own in by_site.items()}
    baselines = {
        POOLED_BASELINE: _baseline(_curve(pooled), follow_up) / scale,
        SITE_BASELINES: np.array([_baseline(curves.get(s), follow_up) for s in follow_up.strata])
        / scale,
    }
    return fits, baselines, pooled, curves


def survival_of(
    context: TrainingContext, model: Cox, final: Final
) -> tuple[np.ndarray, State, Survival]:
    """The delivered fit and its baselines. After imputation, the check is of the first completed rows."""
    fitter, first, follow_up = final.fitter, final.first, model.follow_up
    every_row, fits = fitter.sample["every_row"], final.delivered[None]
    among, by = context.federation.among(fitter.sites), context.options.option("by")
    (fits, baselines, pooled, curves), (packed,), compared = context.federation.together(
        partial(with_baselines, context, model, fits, first.hessian[0], every_row),
        partial(fitter.total, HazardTrends, first.fit[None], TrendSums.length(model.parameters)),
        partial(comparisons, among, model.design.schema, by, every_row),
    )
    sums = TrendSums.unpacked(packed, model.parameters)
    pairs = zip(contrasts(model, first.null, first.bases), final.fit.terms, strict=True)
    tested = {own.column: term.name for own, term in pairs if term.status == "estimated"}
    hessian = first.hessian + np.diag(model.penalties(fitter.penalty))
    trends, overall = _trends(model.design, sums, hessian, first.free, tested)
    survival = Survival(
        **follow_up.model_dump(include={"horizon", "threshold", "grid"}),
        time=follow_up.name,
        events=sums.events,
        events_in_curves=round(pooled.events.sum()),
        pooled=_curve(pooled),
        sites=curves,
        trends=trends,
        overall_trend=overall,
        comparisons=compared,
    )
    return fits[0], baselines, survival


def checked_horizon(federation: Federation, model: Cox, options: Options) -> float | None:
    """The study's own or, if groups are to be compared, the last at which half the rows are followed.

    How far the curves reach does not depend on the fit, so it is known before training.
    """
    follow_up = model.follow_up
    if not (follow_up.horizon or model.design.schema.groupings):
        return None
    pooled, _ = _curve_sums(
        federation, model, np.zeros(model.parameters), _has_one_set_of_curves(options)
    )
    if follow_up.horizon:
        _hazard_at_horizon(pooled, follow_up)
        return follow_up.horizon
    hazards, left = pooled.cumulative_hazard(), np.append(pooled.at_risk[1:], 0)
    known = np.flatnonzero(
        (hazards > 0) & (pooled.closes >= _LEAST_EXACT * pooled.covered)[: len(hazards)]
    )
    if not len(known):
        raise InputError(
            "--sensitive compares risks by a time, and the sites have too few events to report one. Compare "
            "the groups with --by, or lower --min-count."
        )
    return follow_up.grid[max(known[left[known] >= pooled.at_risk[0] / 2], default=known[0])]


def _curve_sums(
    federation: Federation,
    model: Cox,
    fit: np.ndarray,
    every_row: bool,
    left_out: Collection[str] = (),
) -> tuple[CurveSums, dict[str, CurveSums]]:
    """Pooled and, where they can be seen, by site."""
    shape, size = (FIELDS, len(model.follow_up.grid)), model.free_parameters
    request = SurvivalCurves(fit=fit, free_parameters=size, shape=shape, every_row=every_row)
    found = federation.sums({s: request for s in federation.sites if s not in federation.lost})
    by_site = {} if federation.totals else {site: CurveSums(*own) for site, own in found.items()}
    kept = [own for site, own in found.items() if site not in left_out]
    return CurveSums(*np.sum(kept, axis=0)), by_site


def _hazard_at_horizon(pooled: CurveSums, follow_up: FollowUp) -> float:
    hazards, place = pooled.cumulative_hazard(), follow_up.grid.index(follow_up.horizon)
    asked = f"--horizon {follow_up.horizon:g}"
    if place >= len(hazards):
        known = (
            f"up to {follow_up.grid[len(hazards) - 1]:g} only" if len(hazards) else "for no time"
        )
        raise InputError(
            f"{asked} is too late: the sites have enough events and rows at risk to report "
            f"{'days' if follow_up.start else quoted(follow_up.name)} {known}. "
            "Lower --horizon or --min-count."
        )
    if not (hazards[place] > 0 and pooled.closes[place] >= _LEAST_EXACT * pooled.covered[place]):
        raise InputError(
            f"{asked} is too early: most rows are at sites with under --min-count events by then, "
            "which report no risk for it. Raise --horizon, or lower --min-count."
        )
    return float(hazards[place])


def _curve(sums: CurveSums) -> Curve:
    shown = sums.places
    # Those who enter the next interval are the ones still at risk at this one's end.
    left = [*map(round, sums.at_risk[1:]), None]
    return Curve(
        places=shown.tolist(),
        at_risk=tuple(left[place] for place in shown),
        survival=sums.survival()[shown].tolist(),
        hazard=sums.cumulative_hazard()[shown].tolist(),
    )


def _baseline(curve: Curve | None, follow_up: FollowUp) -> np.ndarray:
    hazards = np.full(len(follow_up.grid), np.nan)
    if curve is not None:
        hazards[list(curve.places)] = curve.hazard
    return hazards


def _trends(
    design: DesignMatrix,
    sums: TrendSums,
    hessian: np.ndarray,
    free: np.ndarray,
    tested: Mapping[int, str],
) -> tuple[dict[str, Trend], Trend | None]:
    """Score tests for adding a column times g(t): each term's, and that of all together."""
    if not tested:
        return {}, None
    cross = sums.cross[free]
    variance = sums.information - cross.T @ solve(hessian[np.ix_(free, free)], cross)
    usable = np.isin(np.arange(len(free)), list(tested))
    usable &= variance.diagonal() > _NO_INFORMATION * hessian.diagonal()
    scales = [number.scale for number in design.schema.numbers]
    units = dict(zip(design.number_columns, scales, strict=True))
    trends = {
        name: Trend(
            chi_square=sums.score[column] ** 2 / variance[column, column],
            freedom=1,
            change=sums.score[column] / variance[column, column] / units.get(column, 1),
        )
        for column, name in tested.items()
        if usable[column]
    }
    if not (kept := independent_columns(variance, usable)).any():
        return trends, None
    together = sums.score[kept] @ solve(variance[np.ix_(kept, kept)], sums.score[kept])
    return trends, Trend(chi_square=together, freedom=int(kept.sum()))
