"""Newton's method on noised sums, under `--epsilon`, with standard errors that include the noise.

The first steps find the fit roughly, and a transform of the inputs under which few rows lose weight.
The later ones keep that transform, so their sums can be averaged and the noise shrinks.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedmerit.core.special import block_diag, helmert
from fedmerit.models.glm.bounded_sums import Bounds, NoisedNewtonSums
from fedmerit.models.glm.model import Glm, Poisson
from fedmerit.models.regression.inference import PENALTY_SHARE, Contrast, named_fit
from fedmerit.models.regression.records import Fit
from fedmerit.models.regression.rounds import NewtonRounds
from fedmerit.models.regression.solver import level_blocks, reference_columns
from fedmerit.models.training.records import Round, State

_SEARCHING = 0.4
# The mean squared length that the transform gives a row. Longer than one, a row loses weight.
_USUAL_LENGTH = 0.7
# No direction is stretched further than this, squared: a rare level's rows would lose all weight.
_MOST_STRETCH = 0.5
# The largest root mean square change of the linear predictor in one step.
_LONGEST_STEP = 1.5
_RESIDUAL_DEVIATIONS, _USUAL_MEANS = 4, 2
# A direction counts as seen if its curvature is this many times what the noise alone could give.
_SEEN = 1.5
# How far the fit may be from the truth in each direction that is not, on the predictor's scale.
_UNSEEN_ERROR = 1.5
# A term gets no figure if those directions give more than this share of its variance.
_MOST_UNSEEN = 0.5
# Or if the last step moved it by this many standard errors.
_STILL_MOVING = 4
# The residuals that were cut off are reported if they are this many times their noise.
_CLEAR = 4


class NoisedFit(NamedTuple):
    """The state of one coalition.

    Attributes:
        fit: `[equations, width]`, the estimate so far.
        transform: `[directions, width]`. Sums are over this times each row's inputs.
        pooled: The number of steps whose sums are averaged.
        packed: The mean of their sums.
        centre: The mean of the fits at which those were taken.
        variance: The mean of their noise multipliers, squared and summed over sites.
    """

    fit: np.ndarray
    transform: np.ndarray
    reach: np.ndarray
    pooled: np.ndarray
    packed: np.ndarray
    centre: np.ndarray
    variance: np.ndarray


class Curvature:
    """The averaged sums, with the Hessian's directions sorted into those that the noise hides or not.

    `edge` is the largest eigenvalue that the noise alone would give. `penalty` is in the sums'
    coordinates, and `lift` takes a step from there to the fit's.
    """

    def __init__(self, model: Glm, own: NoisedFit, penalties: np.ndarray) -> None:
        self._model, bounds = model, Bounds(model, float(own.reach[0]))
        self.lift = np.kron(np.eye(len(own.fit)), own.transform.T)
        self.penalty = self.lift.T * penalties @ self.lift
        self.sums = bounds.unpacked(own.packed, self.lift.shape[1])
        self.noise = bounds.deviations(float(np.sqrt(own.variance / own.pooled)[0]))
        self.values, self.vectors = np.linalg.eigh(self.sums.hessian)
        # Wigner's edge, and a margin for small matrices.
        self.edge = float(self.noise.hessian * 2 * (np.sqrt(len(self.values)) + 1))
        self.weight = max(self.sums.weight, 2 * self.noise.weight)

    def matrix(self, values: np.ndarray) -> np.ndarray:
        return (self.vectors * values) @ self.vectors.T

    def dispersion(self) -> float:
        """A linear model's residual variance, erring high. For counts, their excess over Poisson's."""
        expected = max(self.sums.expected, 2 * self.noise.expected)
        if self._model.is_linear:
            return float((max(self.sums.squares, 0) + self.noise.squares) / expected)
        return max(1, self.sums.squares / expected) if self._model.shows_dispersion else 1


class NoisedRounds(NewtonRounds[Glm]):
    """It takes every round, since the budget was divided among them."""

    def first_state(self) -> State:
        model, fit = self.model, self.model.initial().reshape(self.model.shape)
        reach = _USUAL_MEANS * model.target.mean if isinstance(model, Poisson) else None
        first = NoisedFit(
            fit=fit,
            transform=self._first_transform,
            reach=np.clip([reach or _RESIDUAL_DEVIATIONS], 1e-6, 1e12),
            pooled=np.zeros(1),
            packed=np.zeros(Bounds.length(len(fit) * len(self._first_transform))),
            centre=fit,
            variance=np.zeros(1),
        )
        return _state([first] * len(self.coalitions))

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        fits = []
        for place, members in enumerate(self.coalitions):
            own = NoisedFit(*(state[f"noised.{name}"][place] for name in NoisedFit._fields))
            fits.append(self._stepped(own, members, len(past)) if self.present(members) else own)
        fit = self._described(fits[0]) if len(past) == self.rounds else None
        return self.recorded(state["models"][0], state | _state(fits), past, sites, fit, set())

    @cached_property
    def _first_transform(self) -> np.ndarray:
        # A column's levels add up to the intercept, so only their differences are directions.
        blocks, of_levels = self.model.design.blocks, level_blocks(self.model.design)
        basis = block_diag(*(helmert(len(b.levels)) if b in of_levels else [[1.0]] for b in blocks))
        return basis * (_USUAL_LENGTH / len(blocks)) ** 0.5

    def _stepped(self, own: NoisedFit, members: Sequence[str], number: int) -> NoisedFit:
        request = NoisedNewtonSums(
            fit=own.fit,
            transform=own.transform,
            reach=float(own.reach[0]),
            round=number,
            shape=own.packed.shape,
        )
        replies = self.federation.sums(dict.fromkeys(self.present(members), request))
        variance = sum(self.context.plan.noises[s].training ** 2 for s in self.present(members))
        packed, share = np.sum(list(replies.values()), axis=0), 1 / (own.pooled + 1)
        own = own._replace(
            pooled=own.pooled + 1,
            packed=own.packed + share * (packed - own.packed),
            centre=own.centre + share * (own.fit - own.centre),
            variance=own.variance + share * (variance - own.variance),
        )
        found = Curvature(self.model, own, penalties := self.model.penalties(self.penalty))
        pull = found.lift.T @ (penalties * (own.centre.ravel() - self.model.null))
        floored = found.matrix(np.maximum(found.values, found.edge))
        step = np.linalg.solve(floored + found.penalty, found.sums.gradient + pull)
        length = np.sqrt(step @ floored @ step / found.weight)
        step = found.lift @ step / max(1, length / _LONGEST_STEP)
        own = own._replace(fit=own.centre - step.reshape(own.fit.shape))
        return self._adapted(own, found) if number <= _SEARCHING * self.rounds else own

    def _adapted(self, own: NoisedFit, found: Curvature) -> NoisedFit:
        """With the inputs whitened as far as is useful, and the averages begun anew."""
        equations, directions = len(own.fit), len(own.transform)
        blocks = found.matrix(np.maximum(found.values, found.edge / 2))
        moments = blocks.reshape(equations, directions, equations, -1).trace(axis1=0, axis2=2)
        basis = self._first_transform / np.linalg.norm(self._first_transform, axis=1, keepdims=True)
        back = np.linalg.inv(own.transform @ basis.T)
        values, vectors = np.linalg.eigh(back @ moments @ back.T / (equations * found.weight))
        options = 1 / (np.geomspace(1e-2, 1e5, 400)[:, None] * values.clip(0) + 1 / _MOST_STRETCH)
        stretches = options[np.abs(options @ values - _USUAL_LENGTH).argmin()]
        transform, reach = (vectors * np.sqrt(stretches)).T @ basis, own.reach
        if self.model.is_linear:
            reach = np.array([_RESIDUAL_DEVIATIONS * found.dispersion() ** 0.5])
        return own._replace(transform=transform, reach=reach.clip(1e-6, 1e12), pooled=np.zeros(1))

    def _described(self, own: NoisedFit) -> Fit:
        """The gradient's sampling variance is at most the Hessian, as no weight exceeds one.

        That also holds for the mean of a person's rows, however alike they are.
        """
        model, found = self.model, Curvature(self.model, own, self.model.penalties(self.penalty))
        seen = found.values > _SEEN * found.edge
        # Noise pushes an eigenvalue out, from v to v + spread / v.
        spread = len(seen) * found.noise.hessian**2
        values = (found.values + np.sqrt((found.values**2 - 4 * spread).clip(0))) / 2
        floored = found.matrix(np.where(seen, values, _SEEN * found.edge))
        inverse = np.linalg.inv(floored + found.penalty)
        moved = (own.fit - own.centre).ravel()
        step = np.linalg.lstsq(found.lift, moved)[0]
        of_noise = found.noise.gradient**2 + found.noise.hessian**2 * (step @ step)
        dispersion = found.dispersion()

        def judge(contrast: Contrast, weights: np.ndarray) -> dict[str, Any]:
            along = weights @ found.lift
            solved, parts = inverse @ along, np.square(along @ found.vectors)
            unseen = _UNSEEN_ERROR**2 * parts[~seen].sum()
            variance = dispersion * solved @ floored @ solved + of_noise * solved @ solved + unseen
            # The Hessian's noise tilts every seen direction a little toward the others.
            tilt = (~seen).sum() * parts[seen] @ np.square(found.noise.hessian / values[seen])
            if unseen - _UNSEEN_ERROR**2 * tilt > _MOST_UNSEEN * variance:
                return {"status": "too-noisy"}
            if abs(weights @ moved) > _STILL_MOVING * (se := float(np.sqrt(variance))):
                return {"status": "unsettled"}
            rests = solved @ found.penalty @ solved > PENALTY_SHARE * along @ solved
            return {"status": "penalty-dependent" if rests else "estimated", "se": se}

        rows = sum(self.context.plan.sites[s].rows_train for s in self.present(self.coalitions[0]))
        cut = found.sums.cut / rows if found.sums.cut > _CLEAR * found.noise.cut else 0
        noise = {
            "unit": "people" if self.context.plan.settings.get("person") else "rows",
            "cut": float(min(1, cut)),
        }
        # Without exact counts, every level is taken to have rows, and every number its schema's mean.
        gram, asked = np.eye(model.design.width), self.references
        bases = reference_columns(model.design, gram, asked.columns)
        figures = {"rows": rows, "penalty": self.penalty, "noise": noise}
        return named_fit(model, own.fit.ravel(), gram, bases, asked, judge, **figures)


def _state(fits: Sequence[NoisedFit]) -> State:
    stacks = zip(NoisedFit._fields, map(np.stack, zip(*fits, strict=True)), strict=True)
    state = {f"noised.{name}": stack for name, stack in stacks}
    return state | {"models": np.stack([own.fit.ravel() for own in fits])}
