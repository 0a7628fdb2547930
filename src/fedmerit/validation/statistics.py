"""Calibration (Cox 1958; Van Calster et al. 2016): a regression of the outcome on the prediction.

The slope is b in  link(E y) = a + b z,  with z the model's own output. The intercept is a in
link(E y) = a + z.  Both follow by Newton's method from sums over rows, so they add up over sites.

For survival, the slope is the coefficient of z in the partial likelihood, stratified by site. The intercept
is the logarithm of the observed risk by one time, after Kaplan and Meier, over the mean predicted one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit, logit, ndtri

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Target
from fedmerit.data.scoring.risk_sets import PartialLikelihood, RiskSets
from fedmerit.data.scoring.tasks import log_probabilities
from fedmerit.models.survival import checked_time
from fedmerit.validation.records import Calibration, Figures

# The columns of `Pairs.sums`. The first five are the same on every line.
_ROWS, _UNITS, _PREDICTED, _OBSERVED, _OBSERVED_SQUARE, _LOSS = range(6)
_GRADIENT, _HESSIAN, _SCORES, WIDTH = slice(6, 8), slice(8, 11), slice(11, 14), 14
# The fields of an estimate.
ESTIMATE = ("mean_predicted", "mean_observed", "intercept", "intercept_se", "slope", "slope_se")
# The columns of `bin_sums`: rows; sums of predictions, labels and squared labels; and at most how
# many rows are counted on the wrong side of the bin's upper edge.
BIN_WIDTH = 5

RISKS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, *np.arange(2, 20) / 20, 0.98, 0.99)
_MOST_STEPS, _LONGEST_STEP = 25, 4
# Newton's method squares its error, so the point after such a step is right to about 1e-10.
_SETTLED = 1e-5
_SUREST = 1e-15
_IN_LABEL_UNITS = ("mean_predicted", "mean_observed", "intercept", "intercept_se")

Z = float(ndtri(0.975))
# The metrics that lie between 0 and 1, and get their intervals as logits.
SHARES = ("auroc", "accuracy", "concordance")
# The `Pairs.sums` at these lines, over all the rows that are judged.
SumsAt = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Pairs:
    """Predictions on the link's scale and outcomes, both `[outcomes, rows]`.

    Several classes give an outcome for the predicted class being right, and then one for each class
    against the rest. `persons` numbers each row's person from zero.
    """

    predictions: np.ndarray
    outcomes: np.ndarray
    logistic: bool
    persons: np.ndarray | None = None

    def mean(self, linear: np.ndarray) -> np.ndarray:
        return expit(linear) if self.logistic else linear

    def units(self, rows: np.ndarray) -> int:
        """How many rows these are or, with --person, how many people."""
        return len(rows) if self.persons is None else len(np.unique(self.persons[rows]))

    def has_cases(self, least: int) -> bool:
        """Whether so many stand on each side of the first outcome."""
        sides = (np.flatnonzero(self.outcomes[0] == side) for side in (0, 1))
        return not self.logistic or min(map(self.units, sides)) >= least

    def sums(self, lines: np.ndarray) -> np.ndarray:
        """`[outcomes, 2, WIDTH]`: totals, and each line's loss, gradient, Hessian and squared scores."""
        z, y = self.predictions[:, None], self.outcomes[:, None]
        linear = lines[..., :1] + lines[..., 1:] * z
        means = self.mean(linear)
        errors, sums = means - y, np.zeros((len(lines), 2, WIDTH))
        if self.logistic:
            losses, weights = np.logaddexp(0, linear) - y * linear, means * (1 - means)
        else:
            losses, weights = errors**2 / 2, np.ones_like(errors)
        sums[..., _ROWS] = sums[..., _UNITS] = z.shape[-1]
        scores = errors, errors * z
        terms = (self.mean(z), y, y * y, losses, *scores, weights, weights * z, weights * z * z)
        for place, term in enumerate(terms, _PREDICTED):
            sums[..., place] = term.sum(axis=-1)
        if self.persons is not None and len(self.persons):
            a, b = np.apply_along_axis(partial(np.bincount, self.persons), -1, np.array(scores))
            sums[..., _UNITS] = a.shape[-1]
            sums[..., _SCORES] = np.stack([a * a, a * b, b * b], axis=-1).sum(axis=-2)
        return sums


@dataclass(frozen=True, kw_only=True)
class SurvivalPairs(Pairs):
    """The pairs are the risk's log odds and `weighted_events`. They are empty if either is unknown.

    `hazards` are the model's outputs. `strata` holds risk sets, each with its rows in their order.
    """

    hazards: np.ndarray
    events: np.ndarray
    strata: list[tuple[RiskSets, np.ndarray]]

    def has_cases(self, least: int) -> bool:
        return self.units(np.flatnonzero(self.events)) >= least

    def sums(self, lines: np.ndarray) -> np.ndarray:
        return np.array([[self._ratio_sums(lines[0, 0, 0]), self._slope_sums(lines[0, 1, 1])]])

    def _ratio_sums(self, shift: float) -> list[float]:
        """Those of a Poisson regression with the risk as its offset."""
        risks, y = self.mean(self.predictions[0]), self.outcomes[0]
        if not len(y):
            return [0.0] * WIDTH
        means = risks * np.exp(shift)
        scores = means - y if self.persons is None else np.bincount(self.persons, means - y)
        totals = len(y), len(scores), risks.sum(), y.sum(), y @ y, (means - shift * y).sum()
        return [*totals, scores.sum(), 0, means.sum(), 0, 0, float(scores @ scores), 0, 0]

    def _slope_sums(self, slope: float) -> list[float]:
        """The baseline takes the place of a, which is held still by a made-up curvature."""
        rows, events = len(self.hazards), int(self.events.sum())
        loss = gradient = information = squares = 0.0
        residuals = np.zeros(rows)
        for sets, own in self.strata:
            inputs = (self.hazards[own] - self.hazards[own[0]])[:, None]
            fit = PartialLikelihood(sets, slope * inputs[:, 0])
            loss += fit.losses.sum()
            gradient += fit.gradient(inputs)[0]
            information += fit.information(inputs, fit.means(inputs))[0, 0]
            if self.persons is not None:
                residuals[own] = fit.score_residuals(inputs)[:, 0]
        if self.persons is not None:
            squares = np.square(np.bincount(self.persons, residuals)).sum()
        totals = rows, self.units(np.arange(rows)), 0, min(events, rows - 1), 0, loss
        return [*totals, 0, gradient, events, 0, information, 0, 0, squares]


def outcome_count(target: Target) -> int:
    return 1 + len(target.classes) * (target.task == "multiclass")


def edges(target: Target) -> np.ndarray:
    """Between the bins: risks, or standard deviations of a numeric label."""
    if not target.classes:
        return np.arange(-12, 13) / 4
    return np.array(sorted({*RISKS, target.threshold or 0.5}))


def bins_of(predictions: np.ndarray, target: Target) -> np.ndarray:
    """From the link's scale."""
    bounds = edges(target)
    if target.classes:
        bounds = np.where(bounds == target.threshold, target.cut, logit(bounds))
    return bounds.searchsorted(predictions)


def pairs(
    outputs: np.ndarray,
    rows: Rows,
    target: Target,
    baseline: float | None = None,
    sites: np.ndarray | None = None,
) -> Pairs:
    """From one model's `[rows, outputs]`.

    For survival, `baseline` is the cumulative hazard of an output of zero at the checked time, and `sites`
    gives each row's stratum.
    """
    labels = rows.targets
    persons = None if rows.persons is None else np.unique(rows.persons, return_inverse=True)[1]
    if target.task == "multiclass":
        logs = log_probabilities(outputs).T
        hits = np.vstack(
            [outputs.argmax(axis=1) == labels, labels == np.arange(len(logs))[:, None]]
        )
        logs = np.vstack([logs.max(axis=0), logs]).clip(max=-_SUREST)
        return Pairs(logs - np.log(-np.expm1(logs)), hits.astype(float), True, persons)
    z = outputs[:, 0].astype(float)
    if target.time is None or rows.times is None:
        return Pairs(z[None], labels[None].astype(float), bool(target.classes), persons)
    events, known, strata = labels > 0, np.zeros((2, 0)), []
    sites = np.zeros(len(rows)) if sites is None else sites
    for own in (np.flatnonzero(sites == site) for site in np.unique(sites[events])):
        sets = RiskSets(rows.times[own], events[own], *rows.outcomes[own].T[2:])
        strata.append((sets, own[sets.order]))
    # Someone who entered late shows nothing of the risk since the start.
    is_checked = baseline and rows.entries is None
    weighted = (
        weighted_events(rows.times, events, checked_time(target.time)) if is_checked else None
    )
    if baseline and weighted is not None:
        risks = -np.expm1(-baseline * np.exp(z.clip(max=100)))
        known = np.array([logit(risks.clip(_SUREST, 1 - _SUREST)), weighted])
    return SurvivalPairs(
        known[:1], known[1:], True, persons, hazards=z, events=events, strata=strata
    )


def calibration(sums_at: SumsAt, bins: np.ndarray, target: Target) -> Calibration:
    """From sums over the same rows, wherever they are held."""
    fits, rows = estimate(sums_at, outcome_count(target), bool(target.classes))
    overall, *classes = (in_label_units(ESTIMATE, fit, target) for fit in fits)
    bounds = edges(target)
    if not target.classes:
        # The squares are left about the label's mean, since raw ones would lose their digits.
        bounds, scale = target.mean + target.scale * bounds, target.scale
        bins = bins * [1, scale, scale, scale**2, 1] + bins[:, :1] * target.mean * [0, 1, 1, 0, 0]
    return Calibration(
        rows=rows,
        overall=overall,
        classes={found.name: own for found, own in zip(target.classes, classes, strict=False)},
        edges=bounds.tolist(),
        bins=bins.tolist(),
    )


def in_label_units(names: Sequence[str], values: np.ndarray, target: Target) -> Figures:
    found = dict(zip(names, values, strict=True))
    for name in () if target.classes else _IN_LABEL_UNITS:
        found[name] = target.scale * found[name] + target.mean * name.startswith("mean")
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def estimate(
    sums_at: SumsAt, outcomes: int, logistic: bool, apart: bool = False
) -> tuple[np.ndarray, int]:
    """`[outcomes, ESTIMATE]`, with NaN for a line that no finite fit exists for; and the number of rows.

    Outcomes that are fitted `apart` each stop where they would alone.
    """
    # The (a, b) of the intercept's line and of the slope's start at perfect calibration.
    lines, settled = np.tile([0.0, 1.0], (outcomes, 2, 1)), np.zeros((outcomes, 2), bool)
    accepted, losses = lines, np.full((outcomes, 2), np.inf)
    for _ in range(_MOST_STEPS):
        sums = sums_at(lines)
        inverse = _inverse(sums, logistic)
        steps = np.einsum("olij,olj->oli", inverse, sums[..., _GRADIENT])
        hopeless, length = np.isnan(steps).any(axis=-1), np.abs(steps).max(axis=-1)
        worse = sums[..., _LOSS] > losses + 1e-9 * (1 + np.abs(losses))
        if logistic:
            # The root mean square of the change in the rows' log odds.
            gains = (steps * sums[..., _GRADIENT]).sum(axis=-1).clip(0)
            change = np.sqrt(gains / sums[..., _HESSIAN.start].clip(1e-300))
            steps = steps / np.maximum(1, change / _LONGEST_STEP)[..., None]
        settled, losses = ~worse & (length < _SETTLED), np.where(worse, losses, sums[..., _LOSS])
        onward = np.where(worse[..., None], (lines + accepted) / 2, lines - np.nan_to_num(steps))
        if (done := (settled | (hopeless & ~worse)).all(axis=1)).all():
            break
        accepted = np.where(worse[..., None], accepted, lines)
        lines = np.where((apart & done)[:, None, None], lines, onward)
    errors = np.sqrt(_variances(sums, inverse, logistic).clip(0))
    fits = np.where(settled[..., None], np.stack([onward[:, [0, 1], [0, 1]], errors], -1), np.nan)
    rows = sums[:, 0, [_ROWS]]
    means = sums[:, 0, [_PREDICTED, _OBSERVED]] / np.where(rows > 0, rows, np.nan)
    return np.column_stack([means, fits.reshape(outcomes, 4)]), round(sums[0, 1, _ROWS])


def bin_sums(found: Pairs, target: Target, min_count: int) -> np.ndarray:
    """`[bins, BIN_WIDTH]` of the first outcome. Every bin is empty or has `min_count` rows or people.

    Smaller bins are merged with their neighbours, into the bin of the middle row. No merge crosses
    the model's own threshold, unless one side of it is too small.
    """
    z, y = found.predictions[0], found.outcomes[0]
    sums, order = np.zeros((len(edges(target)) + 1, BIN_WIDTH)), np.argsort(z)
    if not len(z) or found.units(order) < min_count:
        return sums
    bins, sides = bins_of(z, target), [order]
    if target.task == "binary":
        halves = np.split(order, [(z <= target.cut).sum()])
        sides = halves if min(map(found.units, halves)) >= min_count else sides
    for rows in (rows for side in sides for rows in _merged(found, side, bins, min_count)):
        own, labels = bins[rows], y[rows]
        totals = len(rows), found.mean(z[rows]).sum(), labels.sum(), labels @ labels
        sums[own[len(own) // 2], :4] += totals
        # Were it the true number, it would undo the merge.
        most = len(rows) // 2 if found.persons is not None else min(min_count - 1, len(rows) // 2)
        sums[own[0] : own[-1], 4] += most
    return sums


def _merged(found: Pairs, rows: np.ndarray, bins: np.ndarray, least: int) -> list[np.ndarray]:
    """Runs of whole bins, from rows in the order of their bins."""
    ends, kept = [*(np.flatnonzero(np.diff(bins[rows])) + 1).tolist(), len(rows)], [0]
    for end in ends:
        if found.units(rows[kept[-1] : end]) >= least:
            kept.append(end)
    return np.split(rows, kept[1:-1])


def _inverse(sums: np.ndarray, logistic: bool) -> np.ndarray:
    """Of each line's Hessian in its free parameters; NaN where the rows do not determine them."""
    aa, ab, bb = np.moveaxis(sums[..., _HESSIAN], -1, 0).copy()
    ab[:, 0], bb[:, 0] = 0, 1
    determinant = aa * bb - ab**2
    usable = determinant > 1e-10 * aa * bb
    if logistic:
        usable &= (sums[..., _OBSERVED] > 0.5) & (sums[..., _OBSERVED] < sums[..., _ROWS] - 0.5)
    inverse = _symmetric(bb, -ab, aa) / np.where(usable, determinant, np.nan)[..., None, None]
    inverse[:, 0, 1, 1] = 0
    return inverse


def _variances(sums: np.ndarray, inverse: np.ndarray, logistic: bool) -> np.ndarray:
    """Of the first line's a and the second's b. Where scores were summed, it is the sandwich."""
    rows, units, free = sums[..., _ROWS], sums[..., _UNITS], np.array([1, 2])
    meat = _symmetric(*np.moveaxis(sums[..., _SCORES], -1, 0))
    own = np.s_[:, [0, 1], [0, 1], [0, 1]]
    robust = (inverse @ meat @ inverse)[own] * units / (units - 1).clip(1)
    residual = 2 * sums[..., _LOSS] / np.where(rows > free, rows - free, np.nan)
    return np.where(meat.any(axis=(2, 3)), robust, inverse[own] * (1 if logistic else residual))


def _symmetric(aa: np.ndarray, ab: np.ndarray, bb: np.ndarray) -> np.ndarray:
    return np.stack([aa, ab, ab, bb], axis=-1).reshape(*aa.shape, 2, 2)


def weighted_events(times: np.ndarray, events: np.ndarray, until: float) -> np.ndarray | None:
    """Each event by then, weighted for those censored before it. The mean is Kaplan and Meier's risk.

    None if follow-up ends in censoring before then.

    >>> weighted_events(np.array([1.0, 2, 3, 4]), np.array([True, False, True, False]), 3)
    array([1. , 0. , 1.5, 0. ])
    """
    distinct, places, leaving = np.unique(times, return_inverse=True, return_counts=True)
    at_risk = leaving[::-1].cumsum()[::-1]
    survival = np.cumprod(1 - np.bincount(places, events) / at_risk)
    if distinct[-1] < until and survival[-1] > 0:
        return None
    weights = len(times) * np.append(1, survival[:-1]) / at_risk
    return np.asarray(weights[places] * (events & (times <= until)))


def wilson(hits: float, rows: float) -> tuple[float, float]:
    middle, scale = hits + Z**2 / 2, rows + Z**2
    reach = Z * float(np.sqrt(max(0, hits * (rows - hits)) / rows + Z**2 / 4))
    return max(0.0, (middle - reach) / scale), min(1.0, (middle + reach) / scale)
