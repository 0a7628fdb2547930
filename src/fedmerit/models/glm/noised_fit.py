"""Newton's method on noised sums, for one set of sites.

The first steps find the fit roughly, and a transform of the inputs under which few rows lose weight.
The later ones keep that transform, so their sums can be averaged and the noise shrinks.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag, helmert

from fedmerit.models.glm.bounded_sums import BoundedSums, Bounds
from fedmerit.models.likelihood import Gaussian, Poisson
from fedmerit.models.regression.model import Regression

_SEARCHING = 0.4
# The mean squared length that the transform gives a row. Longer than one, a row loses weight.
_USUAL_LENGTH = 0.7
# No direction is stretched further than this, squared: a rare level's rows would lose all weight.
_MOST_STRETCH = 0.5
# The largest root mean square change of the linear predictor in one step.
_LONGEST_STEP = 1.5
_RESIDUAL_DEVIATIONS, _USUAL_MEANS = 4, 2


@dataclass(frozen=True)
class NoisedFit:
    """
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


@dataclass(frozen=True)
class Curvature:
    """The averaged sums, with the Hessian's directions sorted into those that the noise hides or not.

    `edge` is the largest eigenvalue that the noise alone would give. `penalty` is in the sums'
    coordinates, and `lift` takes a step from there to the fit's.
    """

    sums: BoundedSums
    noise: BoundedSums
    values: np.ndarray
    vectors: np.ndarray
    edge: float
    penalty: np.ndarray
    lift: np.ndarray

    def matrix(self, values: np.ndarray) -> np.ndarray:
        return (self.vectors * values) @ self.vectors.T


@dataclass(frozen=True)
class NoisedSolver:
    model: Regression
    penalty: float
    rounds: int

    def start(self) -> NoisedFit:
        # A column's levels add up to the intercept, so only their differences are directions.
        blocks, family = self.model.design.blocks, self.model.family
        basis = block_diag(
            *(helmert(len(b.levels)) if b.kind in ("site", "category") else [[1.0]] for b in blocks)
        )
        fit = self.model.initial().reshape(self.model.shape)
        reach = _USUAL_MEANS * family.target.mean if isinstance(family, Poisson) else None
        return NoisedFit(
            fit=fit,
            transform=basis * (_USUAL_LENGTH / len(blocks)) ** 0.5,
            reach=np.clip([reach or _RESIDUAL_DEVIATIONS], 1e-6, 1e12),
            pooled=np.zeros(1),
            packed=np.zeros(Bounds.length(len(fit) * len(basis))),
            centre=fit,
            variance=np.zeros(1),
        )

    def bounds(self, own: NoisedFit) -> Bounds:
        return Bounds(self.model.family, float(own.reach[0]))

    def step(self, own: NoisedFit, number: int, packed: np.ndarray, variance: float) -> NoisedFit:
        """With round `number`'s sums at `own.fit`."""
        share = 1 / (own.pooled + 1)
        own = replace(
            own,
            pooled=own.pooled + 1,
            packed=own.packed + share * (packed - own.packed),
            centre=own.centre + share * (own.fit - own.centre),
            variance=own.variance + share * (variance - own.variance),
        )
        found = self.curvature(own)
        pull = found.lift.T @ (self._penalties * (own.centre.ravel() - self.model.initial()))
        floored = found.matrix(np.maximum(found.values, found.edge))
        step = np.linalg.solve(floored + found.penalty, found.sums.gradient + pull)
        length = np.sqrt(step @ floored @ step / _weight(found))
        step = found.lift @ step / max(1, length / _LONGEST_STEP)
        own = replace(own, fit=own.centre - step.reshape(own.fit.shape))
        return self._adapted(own, found) if number <= _SEARCHING * self.rounds else own

    def curvature(self, own: NoisedFit) -> Curvature:
        bounds, lift = self.bounds(own), np.kron(np.eye(len(own.fit)), own.transform.T)
        sums = bounds.unpacked(own.packed, lift.shape[1])
        noise = bounds.deviations(float(np.sqrt(own.variance / own.pooled)[0]))
        values, vectors = np.linalg.eigh(sums.hessian)
        # Wigner's edge, and a margin for small matrices.
        edge = float(noise.hessian * 2 * (np.sqrt(len(values)) + 1))
        return Curvature(sums, noise, values, vectors, edge, lift.T * self._penalties @ lift, lift)

    def dispersion(self, found: Curvature) -> float:
        """A linear model's residual variance, erring high. For counts, their excess over Poisson's."""
        sums, noise = found.sums, found.noise
        expected = max(sums.expected, 2 * noise.expected)
        if isinstance(self.model.family, Gaussian):
            return float((max(sums.squares, 0) + noise.squares) / expected)
        return max(1, sums.squares / expected) if isinstance(self.model.family, Poisson) else 1

    @property
    def _penalties(self) -> np.ndarray:
        each = np.full(self.model.shape, float(self.penalty))
        each[:, 0] = 0
        return each.ravel()

    def _adapted(self, own: NoisedFit, found: Curvature) -> NoisedFit:
        """With the inputs whitened as far as is useful, and the averages begun anew."""
        equations, directions = len(own.fit), len(own.transform)
        blocks = found.matrix(np.maximum(found.values, found.edge / 2))
        moments = blocks.reshape(equations, directions, equations, -1).trace(axis1=0, axis2=2)
        basis = self.start().transform
        basis = basis / np.linalg.norm(basis, axis=1, keepdims=True)
        back = np.linalg.inv(own.transform @ basis.T)
        values, vectors = np.linalg.eigh(back @ moments @ back.T / (equations * _weight(found)))
        options = 1 / (np.geomspace(1e-2, 1e5, 400)[:, None] * values.clip(0) + 1 / _MOST_STRETCH)
        stretches = options[np.abs(options @ values - _USUAL_LENGTH).argmin()]
        reach = own.reach
        if isinstance(self.model.family, Gaussian):
            reach = np.array([_RESIDUAL_DEVIATIONS * self.dispersion(found) ** 0.5])
        return replace(
            own,
            transform=(vectors * np.sqrt(stretches)).T @ basis,
            reach=reach.clip(1e-6, 1e12),
            pooled=np.zeros(1),
        )


def _weight(found: Curvature) -> float:
    return max(found.sums.weight, 2 * found.noise.weight)
