"""What a Cox model adds to its Newton rounds: baseline hazards, curves and the check of proportionality."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.design import DesignMatrix
from fedmerit.data.schema import FollowUp
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import are_counts, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.cox.model import FIELDS, Cox, CurveSums, TrendSums
from fedmerit.models.likelihood import solve
from fedmerit.models.regression.inference import Fit, contrasts
from fedmerit.models.regression.queries import IN_TOTALS, AtFit
from fedmerit.models.regression.rounds import NewtonRounds
from fedmerit.models.regression.solver import independent_columns
from fedmerit.models.survival import POOLED_BASELINE, SITE_BASELINES
from fedmerit.models.training.records import State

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


class _AtCoxFit(AtFit):
    """Of the training rows, at one fit. No time is among the sums."""

    only_in = ("exact", "cox")
    fit: np.ndarray

    def cox(self, site: SiteData) -> Cox:
        if not isinstance(model := self.model(site, self.fit), Cox):
            raise site.learner.mismatch()
        return model


@registered
class HazardTrends(_AtCoxFit):
    """Packed `TrendSums`."""

    name = "hazard-trends"
    is_total = True
    leaves = (
        "For the check of proportional hazards, a gradient and two Hessians weighted by the order "
        "of events."
    )
    behind = IN_TOTALS

    def sums(self, site: SiteData) -> np.ndarray:
        return self.cox(site).trend_sums(self.rows(site), self.fit).packed()

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:2]) and sums[1] <= sums[0]


@registered
class SurvivalCurves(_AtCoxFit):
    """Packed `CurveSums`, on the agreed grid of times."""

    name = "survival-curves"
    leaves = "This site's survival curve and baseline hazard, with the events and the rounded number at risk."
    behind = "Intervals are merged until each has the events of enough people."

    def sums(self, site: SiteData) -> np.ndarray:
        rows = site.learner.rows("training")
        return self.cox(site).curve_sums(rows, self.fit, site.rule.least).packed()

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        found = CurveSums(*reply.sums)
        return np.append(found.at_risk, found.events)

    def is_plausible(self, sums: np.ndarray) -> bool:
        found = CurveSums(*sums)
        within = (found.failing <= found.covered) & (found.covered <= found.at_risk)
        counts = np.append(found.at_risk, found.events)
        return are_counts(counts) and bool((sums >= 0).all() and within.all())


class CoxRounds(NewtonRounds[Cox]):
    def conclude(self, state: State) -> tuple[State, Fit]:
        """It also sets every fit's intercept: with a horizon, an output of zero is the threshold's risk."""
        state, fit = super().conclude(state)
        model, follow_up, totals = self.model, self.model.follow_up, state["newton.hessian"][0]
        fits = state["models"].reshape(-1, model.parameters).copy()
        fits[:, 0] = -fits[:, 1:] @ totals[1:] / totals[0]
        pooled, by_site = _curve_sums(self.federation, model, fits[0], self.context.plan.left_out)
        shape = (TrendSums.length(model.parameters),)
        request = HazardTrends(fit=fits[0], free_parameters=model.free_parameters, shape=shape)
        sums = TrendSums.unpacked(self.solver.total(request), model.parameters)
        behind = contrasts(model, state["newton.null"], state["newton.references"])
        pairs = zip(behind, fit.terms, strict=True)
        tested = {own.column: term.name for own, term in pairs if term.status == "estimated"}
        hessian = state["newton.hessian"] + np.diag(model.penalties(self.penalty))
        trends, overall = _trends(model.design, sums, hessian, state["newton.free"], tested)
        survival = Survival(
            time=follow_up.name,
            horizon=follow_up.horizon,
            threshold=follow_up.threshold,
            grid=follow_up.grid,
            events=sums.events,
            events_in_curves=round(pooled.events.sum()),
            pooled=_curve(pooled),
            sites={site: _curve(own) for site, own in by_site.items()},
            trends=trends,
            overall_trend=overall,
        )
        scale = 1.0
        if follow_up.horizon:
            scale = _hazard_at_horizon(pooled, follow_up) / -np.log1p(-follow_up.threshold)
        fits[:, 0] += np.log(scale)
        own = [survival.sites.get(site) for site in follow_up.strata]
        return state | {
            "models": fits.reshape(state["models"].shape),
            POOLED_BASELINE: _baseline(survival.pooled, follow_up) / scale,
            SITE_BASELINES: np.array([_baseline(curve, follow_up) for curve in own]) / scale,
        }, fit.model_copy(update={"survival": survival})

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return super().tensors(state) | {n: state[n] for n in (POOLED_BASELINE, SITE_BASELINES)}


def require_horizon(federation: Federation, model: Cox) -> None:
    """How far the curves reach does not depend on the fit, so it is known before training."""
    if model.follow_up.horizon:
        pooled, _ = _curve_sums(federation, model, np.zeros(model.parameters))
        _hazard_at_horizon(pooled, model.follow_up)


def _curve_sums(
    federation: Federation, model: Cox, fit: np.ndarray, left_out: Collection[str] = ()
) -> tuple[CurveSums, dict[str, CurveSums]]:
    """Pooled and, where they can be seen, by site."""
    shape = FIELDS, len(model.follow_up.grid)
    request = SurvivalCurves(fit=fit, free_parameters=model.free_parameters, shape=shape)
    found = federation.sums({s: request for s in federation.sites if s not in federation.lost})
    by_site = {} if federation.totals else {site: CurveSums(*own) for site, own in found.items()}
    return CurveSums(
        *np.sum([own for s, own in found.items() if s not in left_out], axis=0)
    ), by_site


def _hazard_at_horizon(pooled: CurveSums, follow_up: FollowUp) -> float:
    hazards, place = pooled.cumulative_hazard(), follow_up.grid.index(follow_up.horizon)
    asked = f"--horizon {follow_up.horizon:g}"
    if place >= len(hazards):
        known = (
            f"up to {follow_up.grid[len(hazards) - 1]:g} only" if len(hazards) else "for no time"
        )
        raise InputError(
            f"{asked} is too late: the sites have enough events and rows at risk to report "
            f"{quoted(follow_up.name)} {known}. Lower --horizon or --min-count."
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
