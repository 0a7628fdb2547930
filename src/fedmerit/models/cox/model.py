"""Cox regression (Cox 1972), stratified by site: a site's risk sets hold its own rows only.

Its survival curves lie on the agreed grid of times, in cells that hide single events.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import FollowUp, Schema
from fedmerit.data.scoring.risk_sets import PartialLikelihood, RiskSets
from fedmerit.federation.model import ModelSpec
from fedmerit.models.likelihood import Likelihood, PersonScores
from fedmerit.models.regression.model import Regression

# The pooled curves end where the sites that still report hold less than this share of those at risk.
_LEAST_COVERED = 2 / 3
# A step of the baseline hazard leaves this range, in logarithms, only under a monotone likelihood.
_LOG_STEPS = -30, 20
# The standard deviation of the log hazard among those at risk, up to which the steps stay in that range.
_STEEPEST = 4
FIELDS = 6
# In steps of a sum over as many rows: sorting, running sums and the concordance.
_RELATIVE_COST = 3


@dataclass(frozen=True)
class CurveSums:
    """For each interval of the grid. They add up over sites.

    Attributes:
        at_risk: At its start, with those who enter in it, to the nearest multiple of the smallest cell.
        covered: The same, or zero once the site's curves have ended.
        failing: `covered` times the chance of the event within the interval, by Kaplan and Meier.
        hazard: `covered` times the rise in the baseline's cumulative hazard.
        closes: `covered` if a cell ends with it. Inside a cell, the hazard is taken to be constant.
        events: Those of the cell that ends with it.
    """

    at_risk: np.ndarray
    covered: np.ndarray
    failing: np.ndarray
    hazard: np.ndarray
    closes: np.ndarray
    events: np.ndarray

    def packed(self) -> np.ndarray:
        return np.array(list(vars(self).values()), float)

    @property
    def reach(self) -> int:
        """How many intervals the curves span."""
        enough = (self.covered > 0) & (self.covered >= _LEAST_COVERED * self.at_risk)
        return int(np.argmin(np.append(enough, False)))

    @property
    def places(self) -> np.ndarray:
        """Those of the grid at which some site's figures are exact, and the last."""
        is_last = np.arange(self.reach) == self.reach - 1
        return np.flatnonzero((self.closes[: self.reach] > 0) | is_last)

    def survival(self) -> np.ndarray:
        return np.cumprod(1 - self.failing[: self.reach] / self.covered[: self.reach])

    def cumulative_hazard(self) -> np.ndarray:
        return np.cumsum(self.hazard[: self.reach] / self.covered[: self.reach])


def curve_sums(
    sets: RiskSets, found: PartialLikelihood, follow_up: FollowUp, min_count: int
) -> CurveSums:
    """The first interval includes time zero, and each includes its end."""
    grid, size, times = np.array(follow_up.grid), len(follow_up.grid), sets.times[::-1]
    places = grid.searchsorted(sets.times[sets.events])

    def by_interval(values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(places, values, size + 1)[:size]

    events = by_interval()
    # Tied events leave one by one, which gives Kaplan and Meier's product.
    at_event = sets.sizes - sets.fractions * sets.tied
    falls = by_interval(-np.log1p(-1 / at_event.clip(1 + 1e-12)))
    rises = by_interval(found.counts * np.exp((-found.log_totals).clip(*_LOG_STEPS)))
    followed = np.count_nonzero(len(times) - times.searchsorted(grid) >= min_count)
    horizon = follow_up.horizon and follow_up.grid.index(follow_up.horizon) + 1
    at_start = len(times) - np.append(0, times.searchsorted(grid[:-1], "right"))
    if sets.entries is not None:
        at_start -= len(times) - np.sort(sets.entries).searchsorted(grid)
    at_risk = (at_start / min_count).round() * min_count
    sums, widths = CurveSums(at_risk, *np.zeros((FIELDS - 1, size))), np.diff(grid, prepend=0)
    ends = _cell_ends(events[:followed], min_count, horizon or 0)
    for cell in map(slice, [0, *ends], ends):
        shares, covered = widths[cell] / widths[cell].sum(), at_risk[cell]
        sums.covered[cell] = covered
        sums.failing[cell] = -covered * np.expm1(-shares * falls[cell].sum())
        sums.hazard[cell] = covered * shares * rises[cell].sum()
        sums.closes[cell.stop - 1], sums.events[cell.stop - 1] = covered[-1], events[cell].sum()
    return sums


def _cell_ends(events: np.ndarray, min_count: int, horizon: int) -> list[int]:
    """Each cell has at least `min_count` events. Where it can, one ends at the horizon.

    Only the last may have none: if any could, a skipped time would show that an event lay just there.

    >>> _cell_ends(np.array([0, 2, 4, 1, 9, 3]), 5, 0), _cell_ends(np.array([0, 2, 4, 1, 9, 3]), 5, 4)
    ([3, 5], [4, 5])
    """
    ends, before = [0], np.append(0, events.cumsum())
    for end in range(1, len(before)):
        if end == horizon and before[end] >= min_count:
            while min_count > 1 and before[end] - before[ends[-1]] < min_count:
                ends.pop()
        count = before[end] - before[ends[-1]]
        if min_count == 1 or count >= min_count or (count == 0 and end == len(events)):
            ends.append(end)
    return ends[1:]


@dataclass(frozen=True)
class TrendSums:
    """For a score test of coefficients that change with g(t) (Grambsch and Therneau 1994).

    g is an event's rank in time at its site, from -1/2 to 1/2. Each is a sum over events: `score` of g
    times the Schoenfeld residual, `cross` of g times the information, and `information` of g² times it.
    """

    rows: int
    events: int
    score: np.ndarray
    cross: np.ndarray
    information: np.ndarray

    @staticmethod
    def length(width: int) -> int:
        return 2 + width + 2 * width**2

    def packed(self) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in vars(self).values()], dtype=float)

    @classmethod
    def unpacked(cls, sums: np.ndarray, width: int) -> "TrendSums":
        cross, information = sums[2 + width :].reshape(2, width, width)
        return cls(round(sums[0]), round(sums[1]), sums[2 : 2 + width], cross, information)


class Cox(Regression):
    """The baseline hazards take the intercept's place, so it is not fitted: it only sets their scale."""

    name, ratio, cases = "cox", "hazard ratio", "people with the event"
    has_intercept = False
    # By custom its robust errors have no such factor (Lin and Wei 1989).
    corrects_clusters = False

    def __init__(self, spec: ModelSpec, schema: Schema) -> None:
        super().__init__(spec, schema)
        assert schema.target.time is not None
        self.follow_up: FollowUp = schema.target.time

    def step_cost(self, rows: int) -> float:
        return _RELATIVE_COST * super().step_cost(rows)

    def likelihood(self, rows: Rows, fits: np.ndarray, left_out: np.ndarray) -> np.ndarray:
        """The intercept's row of the Hessian holds each column's total, as if it were fitted."""
        count, width = fits.shape
        shapes = (), (), (), (width,), (width, width)
        sums = Likelihood(*(np.zeros((count, *shape)) for shape in shapes))
        for fold in np.unique(left_out):
            part = rows if rows.folds is None else rows.take(rows.folds != fold)
            _, inputs, origin, at = self._stratum(part)
            totals = inputs.sum(axis=0) + len(part) * origin
            for index in np.flatnonzero(left_out == fold):
                found = at(inputs @ fits[index])
                sums.rows[index], sums.loss[index] = len(part), found.losses.sum()
                sums.gradient[index] = found.gradient(inputs)
                sums.hessian[index] = found.information(inputs, found.means(inputs))
                sums.hessian[index, 0] = totals
        return sums.packed()

    def information_slopes(self, rows: Rows, fit: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        _, inputs, _, at = self._stratum(rows)
        return at(inputs @ fit).information_slopes(inputs, inverse)

    def are_too_steep(self, fits: np.ndarray, null: Likelihood) -> np.ndarray:
        """As where a number puts every event in order: the baseline would leave `_LOG_STEPS`."""
        sizes = [group.rows for group in self.target.classes]
        events, slopes = null.rows * sizes[1] / sum(sizes), fits[:, 1:]
        squares = np.einsum("ka,kab,kb->k", slopes, null.hessian[:, 1:, 1:], slopes)
        return np.asarray(squares > _STEEPEST**2 * events)

    def person_scores(self, rows: Rows, fit: np.ndarray) -> PersonScores:
        assert rows.persons is not None
        sets, inputs, origin, at = self._stratum(rows)
        residuals = at(inputs @ fit).score_residuals(inputs)
        order = np.argsort(persons := rows.persons[sets.order], stable=True)
        starts = np.unique(persons[order], return_index=True)[1]
        scores = np.add.reduceat(residuals[order], starts)
        sides = PersonScores.sides_of(inputs[order] > -origin, starts)
        return PersonScores(len(rows), len(starts), sides, scores.T @ scores)

    def trend_sums(self, rows: Rows, fit: np.ndarray) -> TrendSums:
        sets, inputs, _, at = self._stratum(rows)
        found, ranks = at(inputs @ fit), sets.ranks
        means = found.means(inputs)
        plain, once, twice = (found.information(inputs, means, ranks**power) for power in range(3))
        score = (found.weights * (ranks - 0.5)) @ (inputs[sets.events] - means)
        return TrendSums(len(rows), len(ranks), score, once - plain / 2, twice - once + plain / 4)

    def curve_sums(self, rows: Rows, fit: np.ndarray, min_count: int) -> CurveSums:
        sets, inputs, origin, at = self._stratum(rows)
        return curve_sums(sets, at(inputs @ fit + origin @ fit), self.follow_up, min_count)

    def row_losses(self, predictor: np.ndarray, rows: Rows) -> np.ndarray:
        """In the Poisson form. A second column of the predictor is that of the competing events."""
        events = np.column_stack([own for own in (rows.targets, rows.competing) if own is not None])
        return (np.exp(predictor.clip(max=50)) - events[:, : predictor.shape[1]] * predictor).sum(
            axis=1
        )

    def row_shifts(self, rows: Rows, fits: np.ndarray, spread: float) -> np.ndarray:
        shifts = np.empty((len(rows), len(fits)))
        causes = [rows] if rows.competing is None else [rows, replace(rows, targets=rows.competing)]
        for place, (fit, own) in enumerate(zip(fits, causes, strict=False)):
            sets, inputs, origin, at = self._stratum(own)
            shifts[sets.order, place] = at(inputs @ fit + origin @ fit).log_exposures.clip(-700)
        return shifts

    def _stratum(
        self, rows: Rows
    ) -> tuple[RiskSets, np.ndarray, np.ndarray, Callable[[np.ndarray], PartialLikelihood]]:
        """The risk sets, the inputs in their order less an origin, that origin, and the likelihood.

        The origin is one of the rows, so a column that is constant at the site gives exactly zero.
        """
        assert rows.times is not None
        sets = RiskSets(rows.times, rows.targets > 0, rows.entries)
        inputs = self.design.of(rows := rows.take(sets.order))
        origin = inputs[:1].sum(axis=0)
        inputs -= origin
        offsets, weights = self.offsets(rows)[:, 0], self.weights(rows)
        return (
            sets,
            inputs,
            origin,
            lambda predictor: PartialLikelihood(sets, predictor + offsets, weights),
        )
