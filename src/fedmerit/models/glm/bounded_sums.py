"""A glm's gradient and Hessian, weighted so that one person moves them by a known length at most.

Clipping each row's gradient would bias the fit. Weights that depend on the inputs alone do not
(Mallows's weights, as in Avella-Medina, Bradshaw and Loh 2023).
"""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from fedmerit.federation.query import NoisedStep, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.glm.model import Glm, Multinomial, Poisson
from fedmerit.models.likelihood import triangle_places
from fedmerit.models.regression.model import in_parts

# The furthest that one person moves the packed sums. It is large, so that they can be rounded.
SENSITIVITY = 1e4
# How that length, squared, is divided.
_GRADIENT, _HESSIAN, _EACH_TOTAL = 0.54, 0.4, 0.015
_TOTALS, _FARTHEST = 4, 1e6
# A count's residual is cut off this many standard deviations and counts from its mean.
_DEVIATIONS, _COUNTS = 4, 2


@dataclass(frozen=True)
class BoundedSums:
    """Over weighted rows, with inputs and parameters in a transform's coordinates.

    Attributes:
        weight: The sum of the rows' weights times their curvature.
        squares: The sum of the squared residuals, as shares of their limit.
        expected: What those would be with a dispersion of one.
        cut: The rows whose residual was over the limit.
    """

    weight: float
    squares: float
    expected: float
    cut: float
    gradient: np.ndarray
    hessian: np.ndarray


class Bounds:
    """`reach` is a linear model's longest residual, or the largest Poisson mean with full weight.

    Attributes:
        residual, curvature: The largest length, and the largest Frobenius norm, of one row's.
    """

    def __init__(self, model: Glm, reach: float) -> None:
        self.model, self.reach = model, reach
        if isinstance(model, Poisson):
            self.residual, self.curvature = float(_count_limit(np.array(reach))), reach
        elif isinstance(model, Multinomial):
            self.residual, self.curvature = 2**0.5, 0.5
        else:
            self.residual, self.curvature = (reach, 1) if model.is_linear else (1, 0.25)

    @staticmethod
    def length(parameters: int) -> int:
        return _TOTALS + parameters + parameters * (parameters + 1) // 2

    def packed(
        self, inputs: np.ndarray, predictor: np.ndarray, targets: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """Each row adds a vector no longer than its share of `SENSITIVITY`, whatever the arguments."""
        with np.errstate(all="ignore"):
            lengths, within = np.square(inputs).sum(axis=1), predictor.clip(-_FARTHEST, _FARTHEST)
            _, slopes, curvature = self.model.derivatives(within, targets)
        sound = np.isfinite(lengths + slopes.sum(axis=1) + curvature.sum(axis=(1, 2)))
        inputs, slopes, curvature, shares = (a[sound] for a in (inputs, slopes, curvature, shares))
        weights = shares / np.maximum(1, lengths[sound])
        limits = np.full(len(shares), self.residual)
        if isinstance(self.model, Poisson):
            means = curvature[:, 0, 0]
            weights = weights * self.reach / np.maximum(means, self.reach)
            limits = _count_limit(means)
        sizes = np.hypot.reduce(np.abs(slopes), axis=1) / limits
        spreads = curvature.trace(axis1=1, axis2=2)
        slopes = slopes / np.maximum(1, sizes)[:, None]
        equations, width = slopes.shape[1], inputs.shape[1]
        hessian = np.zeros((equations, width, equations, width))
        for one, other in zip(*np.triu_indices(equations), strict=True):
            hessian[one, :, other] = (inputs.T * (weights * curvature[:, one, other])) @ inputs
        sums = [
            [weights @ spreads / equations, shares @ np.square(np.minimum(1, sizes))],
            [shares @ (spreads / np.square(limits)), shares @ (sizes > 1)],
            ((slopes.T * weights) @ inputs).ravel(),
            hessian.reshape(equations * width, -1)[np.triu_indices(equations * width)],
        ]
        return np.concatenate(sums) * self._scales(equations * width)

    def unpacked(self, packed: np.ndarray, parameters: int) -> BoundedSums:
        sums = packed / self._scales(parameters)
        hessian = sums[_TOTALS + parameters :].take(triangle_places(parameters))
        weight, squares, expected, cut = sums[:_TOTALS]
        return BoundedSums(weight, squares, expected, cut, sums[_TOTALS:][:parameters], hessian)

    def deviations(self, multiplier: float) -> BoundedSums:
        """Of the noise on each total, on an entry of the gradient, and on one off the diagonal."""
        each = self.unpacked(np.full(self.length(2), multiplier * SENSITIVITY), 2)
        return replace(each, gradient=each.gradient[0], hessian=each.hessian[0, 1])

    def _scales(self, parameters: int) -> np.ndarray:
        row, column = np.triu_indices(parameters)
        expected = _DEVIATIONS**-2 if isinstance(self.model, Poisson) else self.residual**-2
        parts = [
            _EACH_TOTAL**0.5 / np.array([self.curvature, 1, expected, 1]),
            np.full(parameters, _GRADIENT**0.5 / self.residual),
            # An entry off the diagonal stands for two.
            np.sqrt(_HESSIAN * (1 + (row != column))) / self.curvature,
        ]
        return SENSITIVITY * np.concatenate(parts)


def _count_limit(means: np.ndarray) -> np.ndarray:
    return _DEVIATIONS * np.sqrt(means) + _COUNTS


@registered
class NoisedNewtonSums(NoisedStep):
    """A glm's packed `BoundedSums` at one fit, over `transform` times the training rows' inputs."""

    name = "noised-newton-sums"
    permission = "differentiate"
    only_in = ("epsilon", "regression")
    leaves = "For each step of a regression, a weighted gradient and Hessian."
    fit: np.ndarray
    transform: np.ndarray
    reach: float = Field(ge=1e-6, le=1e12)

    def sums(self, site: SiteData) -> np.ndarray:
        model, fit, transform = site.learner.model, self.fit, self.transform
        if not (
            isinstance(model, Glm)
            and fit.shape == model.shape
            and transform.shape[1:] == model.shape[1:]
            and len(transform) <= model.shape[1]
            and self.shape == (Bounds.length(len(fit) * len(transform)),)
        ):
            raise site.learner.mismatch()
        rows, total, start = site.learner.rows("training"), np.zeros(self.shape), 0
        # A person's rows share one row's weight.
        shares = np.ones(len(rows))
        if rows.persons is not None:
            _, whose, counts = np.unique(rows.persons, return_inverse=True, return_counts=True)
            shares = 1 / counts[whose]
        for part in in_parts(rows, model.design.width):
            inputs, own = model.design.of(part), shares[start : (start := start + len(part))]
            with np.errstate(all="ignore"):
                turned, predictor = inputs @ transform.T, inputs @ fit.T
            total += Bounds(model, self.reach).packed(turned, predictor, part.targets, own)
        return total

    @property
    def sensitivity(self) -> float:
        return SENSITIVITY
