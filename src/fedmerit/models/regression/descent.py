"""Newton's method on summed statistics: w <- w - H^-1 g, where a step that overshoots is halved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmerit.core.progress import counted
from fedmerit.models.likelihood import SETTLED, Likelihood, solve
from fedmerit.models.regression.model import has_risen

_LONGEST_STEP = 1e3
# So short a step, on standardised inputs, moves the Hessian by less than any figure shows.
_UNSEEN_STEP = 1e-9
RUNNING, _CLOSING, DONE = range(3)


@dataclass(frozen=True)
class Descent:
    """Of several fits, changed in place.

    Attributes:
        points: Where the sums are wanted next.
        accepted, losses: The last point that lowered each loss, and that loss.
    """

    points: np.ndarray
    accepted: np.ndarray
    losses: np.ndarray
    stages: np.ndarray

    def has_overshot(self, index: int, loss: float) -> bool:
        """If so, it goes half the way back."""
        if has_overshot := has_risen(loss, self.losses[index]):
            self.points[index] = (self.points[index] + self.accepted[index]) / 2
        return has_overshot

    def advance(
        self,
        index: int,
        sums: tuple[float, np.ndarray, np.ndarray],
        free: np.ndarray,
        closes: bool = True,
    ) -> None:
        """One that `closes` ends on sums at its last point, as standard errors need."""
        loss, gradient, hessian = sums
        self.accepted[index], self.losses[index] = self.points[index], loss
        if self.stages[index] == _CLOSING:
            self.stages[index] = DONE
            return
        self.points[index] -= (step := newton_step(gradient, hessian, free))
        if not gradient @ step < SETTLED:
            return
        if is_there := np.abs(step).max() < _UNSEEN_STEP:
            self.accepted[index] = self.points[index]
        self.stages[index] = _CLOSING if closes and not is_there else DONE


class Optimum(NamedTuple):
    """`found` is without any penalty."""

    points: np.ndarray
    found: Likelihood
    have_converged: np.ndarray


def minimise(
    sums_at: Callable[[np.ndarray], Likelihood],
    start: np.ndarray,
    free: np.ndarray,
    steps: int,
    penalties: np.ndarray | None = None,
    origin: np.ndarray | float = 0,
    at_start: Likelihood | None = None,
) -> Optimum:
    """From each of `[K, parameters]` points. The sums `at_start` are not asked for again."""
    count = len(start)
    descent = Descent(start.copy(), start.copy(), np.full(count, np.inf), np.full(count, RUNNING))
    penalties = np.zeros(len(free)) if penalties is None else penalties
    for step in counted(range(steps), "Steps of the fit", may_end_early=True):
        found = at_start if at_start and not step else sums_at(descent.points)
        for own in np.flatnonzero(descent.stages != DONE).tolist():
            sums = found.penalised(own, penalties, descent.points[own] - origin)
            if not descent.has_overshot(own, sums[0]):
                descent.advance(own, sums, free)
        if (descent.stages == DONE).all():
            break
    return Optimum(descent.accepted, found, descent.stages == DONE)


def newton_step(gradient: np.ndarray, hessian: np.ndarray, free: np.ndarray) -> np.ndarray:
    # A separated level's curvature can round to nothing, and its step would then overflow.
    free, step = free & (hessian.diagonal() > 0), np.zeros(len(gradient))
    step[free] = solve(hessian if free.all() else hessian[np.ix_(free, free)], gradient[free])
    return step * min(1, _LONGEST_STEP / max(np.abs(step).max(), 1))
