"""How a site's rows stand beside the other sites', in a few figures that the site computes itself.

Without a validation file, none can lift a row above both its measured value and a typical row.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from fedmerit.federation.messages import Sums
from fedmerit.federation.query import registered
from fedmerit.federation.site.crowd import Crowd
from fedmerit.federation.site.site_data import SiteData
from fedmerit.valuation.aumann_shapley import crowd_fit
from fedmerit.valuation.aumann_shapley.basis import FoldSums, PathPoint, marginal_value
from fedmerit.valuation.aumann_shapley.outlook import leverages
from fedmerit.valuation.aumann_shapley.queries import AtPoint
from fedmerit.valuation.aumann_shapley.valued_rows import ValuedRows

_STEEPEST = 5
# A direction of the gradient is about normal once this much curvature lies along it.
_LEAST_CURVATURE, _FEWEST_DIRECTIONS, _LEAST_IN_ALL = 4.0, 5, 60
# The share of the directions whose scatter is averaged. A real difference lies in the few others.
_KEPT = 0.8
_NOTHING = 0.0, 0.0


class Fit(NamedTuple):
    """Each pair is a figure and its error, or zeros where the rows do not determine it.

    Attributes:
        slope: The factor on the held-out predictions that fits the labels best.
        bend: How much steeper that is for confident predictions than for the rest, as a share of it.
            For a numeric label, the logarithm of its variance over that of all sites.
        agreement: How far the labels go with the inputs as the other sites' do; 1 if just as much.
            With a validation file, how fast that file's loss falls as these rows gain weight.
        scatter: The gradient's variance over what the rows' number allows, in so many `directions`.
        strength: What the agreement is a share of: how far the others' labels go with their inputs.
        leverage: The summed `leverages`.
        likeness: The mean, and the mean square, of the score that tells the validation file's rows.
    """

    slope: float = 0
    slope_error: float = 0
    bend: float = 0
    bend_error: float = 0
    agreement: float = 0
    agreement_error: float = 0
    scatter: float = 0
    directions: float = 0
    strength: float = 0
    leverage: float = 0
    likeness: float = 0
    likeness_square: float = 0


@registered
class OwnFit(AtPoint):
    """The site's `Fit`, at the end of the path.

    Attributes:
        models: By fold.
        last, shifts, directions: With a validation file, the last `Node`, which is nearest a full fit.
        start: All sites' gradients by fold where the path starts, over so many `counted` rows.
        probes: As `leverages` takes them.
        likeness: The inputs' weights in that score.
    """

    name = "own-fit"
    permission = "appraise"
    leaves = (
        "Twelve figures on how this site's labels and inputs compare with the other sites', such as its "
        "calibration slope."
    )
    behind = "Each is over all its people. A site with too few gives none."
    shape: tuple[int, ...] = (len(Fit._fields),)
    models: np.ndarray
    last: np.ndarray
    shifts: np.ndarray
    directions: np.ndarray
    start: np.ndarray
    counted: float
    penalty: float
    probes: np.ndarray
    likeness: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        rows, point = self.rows(site), self.point
        if not self.own_figures(site):
            return np.zeros(self.shape)
        share, sample = rows.units * point.weight / self.counted, rows.thinned()
        likeness, has_classes = np.zeros(2), bool(site.learner.schema.target.classes)
        if self.likeness.any():
            scores = rows.outputs(point, self.likeness[None])
            likeness = rows.weights @ scores ** [1, 2] / rows.units
        *agreement, strength = (
            (*self._demand(rows), 1)
            if point.folds == 1
            else _agreement(rows, point, self.start, share)
        )
        found = (
            *_slope(rows, point, self.models, has_classes),
            *agreement,
            *_scatter(rows, point, share, self.penalty),
            strength,
            leverages(sample, point, self.probes).sum(),
        )
        return np.append(found, likeness)

    def compute_all(self, crowd: Crowd) -> list[Sums]:
        rows, point = self.crowd_rows(crowd), self.point
        shares = rows.units * point.weight / self.counted
        scatters, likeness = np.zeros((2, len(shares))), np.zeros((2, len(shares)))
        if point.folds == 1:
            last = point.model_copy(update={"model": self.last})
            values = rows.marginal_values(last, self.shifts, self.directions)
            errors = np.linalg.norm(values - values[:, :1], axis=1)
            agreement = np.array([values[:, 0], errors, np.ones(len(values))])
        else:
            agreement = crowd_fit.agreements(rows, point, self.start, shares)
        curvatures = rows.derivatives(rows.outputs(point, point.model), point)[1].sum(axis=(1, 2))
        # Only the largest of these sites have rows enough for a scatter.
        for place in np.flatnonzero(curvatures > _LEAST_IN_ALL - 1).tolist():
            own = self.rows(crowd.sites[place])
            scatters[:, place] = _scatter(own, point, shares[place], self.penalty)
        if self.likeness.any():
            scores = rows.outputs(point, self.likeness[None]) ** [1, 2]
            likeness = (rows.weights[:, None] @ scores)[:, 0].T / rows.units
        slopes = crowd_fit.slopes(rows, point, self.models, _STEEPEST)
        leverage = rows.leverages(point, self.probes).sum(axis=1)
        found = np.column_stack(
            [*slopes, *agreement[:2], *scatters, agreement[2], leverage, *likeness]
        )
        found[crowd.first.guard.is_few(rows.units)] = 0
        return [Sums(sums=own) for own in found]

    def _demand(self, rows: ValuedRows) -> tuple[float, ...]:
        sums = _unpacked(rows, self.point.model_copy(update={"model": self.last}))
        value, *replicates = marginal_value(sums, self.shifts, self.directions)
        return value, float(np.linalg.norm(replicates - value))

    @property
    def hides_own_part(self) -> bool:
        return True


def _unpacked(rows: ValuedRows, point: PathPoint) -> FoldSums:
    return FoldSums.unpacked(rows.sums(point), point.folds, *point.model.shape)


def _slope(
    rows: ValuedRows, point: PathPoint, models: np.ndarray, has_classes: bool
) -> tuple[float, ...]:
    """And the bend."""
    from scipy.optimize import brentq

    outputs = rows.outputs(point, models.reshape(-1, models.shape[2])).reshape(
        -1, *models.shape[:2]
    )
    outputs = outputs[np.arange(len(outputs)), rows.folds(len(models))]
    residuals, curvatures = rows.derivatives(outputs, point)
    outputs = _centred(outputs, curvatures)
    information = float((curvatures * outputs**2).sum())

    def gradient(slope: float) -> float:
        return float((rows.derivatives(slope * outputs, point)[0] * outputs).sum())

    if information < 1e-9 or not gradient(-_STEEPEST) < 0 < gradient(_STEEPEST):
        return *_NOTHING, *_NOTHING
    variance = max(information, np.square((residuals * outputs).sum(axis=1)).sum())
    slope = brentq(gradient, -_STEEPEST, _STEEPEST, xtol=1e-6)
    found = slope, variance**0.5 / information
    if not has_classes:
        spread = float(np.cov(rows.labels(point)[:, 0], aweights=rows.weights, ddof=0))
        return *found, np.log(max(spread, 1e-9)), (2 / rows.units) ** 0.5
    residuals, curvatures = rows.derivatives(slope * outputs, point)
    outputs = _centred(outputs, curvatures)
    # What a slope of its own for the confident half would add, beyond the common one.
    outer = _centred(outputs * (np.abs(outputs) > np.median(np.abs(outputs), axis=0)), curvatures)
    outer -= outputs * (curvatures * outer * outputs).sum() / (curvatures * outputs**2).sum()
    if (precision := slope**2 * (curvatures * outer**2).sum()) < 1e-9:
        return *found, *_NOTHING
    return *found, -slope * (residuals * outer).sum() / precision, precision**-0.5


def _centred(outputs: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    return outputs - (curvatures * outputs).sum(axis=0) / curvatures.sum(axis=0).clip(1e-300)


def _agreement(
    rows: ValuedRows, point: PathPoint, start: np.ndarray, share: float
) -> tuple[float, ...]:
    """Its gradient along the other sites', over their own from one fold to another. And the strength."""
    if share > 1 - 1e-9:
        return *_NOTHING, 0
    own = _unpacked(rows, point.model_copy(update={"model": np.zeros_like(point.model)}))
    others = start - own.gradients
    whole = others.sum(axis=0)
    among = (np.square(whole).sum() - np.square(others).sum()) / (1 - 1 / point.folds)
    if (unit := among * share / (1 - share)) <= 0:
        return *_NOTHING, 0
    error = np.linalg.norm((own.deviations * whole).sum(axis=(1, 2))) / (1 - share) ** 0.5
    return (own.gradients * whole).sum() / unit, error / unit, among / (1 - share) ** 2


def _scatter(rows: ValuedRows, point: PathPoint, share: float, penalty: float) -> tuple[float, ...]:
    """Rows drawn from a model are as noisy as the fewer rows behind it, and are so in every direction."""
    residuals, curvatures = rows.derivatives(rows.outputs(point, point.model), point)
    if curvatures.sum() < _LEAST_IN_ALL:
        return _NOTHING
    own, squares = _unpacked(rows, point), []
    # Each unit's rows are summed first, since they are not independent.
    noise = np.square(rows.by_unit(residuals)).sum(axis=0) / curvatures.sum(axis=0).clip(1e-300)
    gradients = own.gradients.sum(axis=0) + share * penalty * point.model
    for model, gradient, hessian, unit in zip(
        point.model, gradients, own.hessians.sum(axis=0), noise, strict=True
    ):
        # Labels that are merely sharper or flatter differ along the model itself.
        along = hessian @ model
        gradient = gradient - along * (gradient @ model) / max(along @ model, 1e-300)
        values, vectors = np.linalg.eigh(hessian)
        values, parts = (
            values[values > _LEAST_CURVATURE],
            (gradient @ vectors)[values > _LEAST_CURVATURE],
        )
        fitted = values / (values + share * penalty)
        squares += list(
            parts**2 / (max(unit, 1e-12) * values * (1 - share * fitted * (2 - fitted)))
        )
    if len(squares) < _FEWEST_DIRECTIONS:
        return _NOTHING
    kept = np.sort(squares)[: round(_KEPT * len(squares))]
    usual = chdtri(1, 1 - (np.arange(len(kept)) + 0.5) / len(squares))
    return kept.sum() / usual.sum(), len(squares)
