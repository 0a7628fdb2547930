"""A fit on the design's own columns, with its uncertainty: by the model, a sandwich, or Rubin's rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedmerit.core.special import chdtrc, fdtrc
from fedmerit.models.likelihood import PersonScores, solve
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.records import Errors, JointTest

# Counts vary more or less than Poisson's if their dispersion is this far from one, and this unlikely.
_DISPERSION_RATIO, _DISPERSION_LEVEL = 1.1, 0.01


@dataclass(frozen=True)
class Estimate:
    """
    Attributes:
        free: The design's columns that were fitted. `bases` holds those of the reference levels.
        null: The Hessian at the fit without inputs. Its first block is X'X up to a factor.
        covariance: The inverse of the penalised Hessian at the fit.
        sampling: The covariance that intervals use, within one set of rows. None if the rows are too few.
        between: That between the fits of several `imputations`.
        sides: As in `PersonScores`.
        spread: The deviation of the sites' intercepts. That of a linear model is relative to the rows' own.
        intercepts: By site, its own and that one's variance.
    """

    fit: np.ndarray
    free: np.ndarray
    bases: np.ndarray
    null: np.ndarray
    hessian: np.ndarray
    gradient: np.ndarray
    covariance: np.ndarray
    rows: int
    penalty: float
    has_converged: bool
    sampling: np.ndarray | None = None
    freedom: float | None = None
    dispersion: float | None = None
    is_scaled: bool = False
    errors: Errors = "model"
    clusters: int | None = None
    sides: np.ndarray | None = None
    between: np.ndarray | None = None
    imputations: int = 1
    spread: float = 0
    intercepts: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def residual_freedom(self) -> float:
        whole = len(self.fit) // len(self.free) * self.free.sum()
        return float(
            self.rows - (np.sum(self.covariance * self.hessian) if self.penalty else whole)
        )

    def variance(self, weights: np.ndarray) -> tuple[float, float | None, float | None]:
        """Of `weights` times the fit, with its degrees of freedom and the share that imputation adds.

        Those are by Barnard and Rubin (1999).
        """
        assert self.sampling is not None
        within = max(0.0, quadratic(weights, self.sampling))
        if self.between is None or not within:
            return within, self.freedom, None
        added = (1 + 1 / self.imputations) * max(0.0, quadratic(weights, self.between))
        lost = added / (within + added)
        return within + added, self._capped(lost**2 / (self.imputations - 1), lost), lost

    def _capped(self, inverse: float, lost: float) -> float:
        """Degrees of freedom, from the `inverse` of those that the imputations alone would give."""
        if self.freedom:
            inverse += (self.freedom + 3) / (self.freedom * (self.freedom + 1) * (1 - lost))
        return 1 / max(inverse, 1e-9)

    def joint_covariance(self, weights: np.ndarray) -> tuple[np.ndarray, float | None]:
        """Of several combinations, with a denominator's degrees of freedom (Li et al. 1991)."""
        assert self.sampling is not None
        within, count = weights @ self.sampling @ weights.T, len(weights)
        if count == 1:
            variance, freedom, _ = self.variance(weights[0])
            return np.array([[variance]]), freedom
        if self.between is None:
            return within, self.freedom
        ratio = np.trace(solve(within, weights @ self.between @ weights.T)) / count
        ratio, t = max(1e-9, (1 + 1 / self.imputations) * ratio), count * (self.imputations - 1)
        freedom = t * (1 + 1 / count) * (1 + 1 / ratio) ** 2 / 2
        if t > 4:
            freedom = 4 + (t - 4) * (1 + (1 - 2 / t) / ratio) ** 2
        return (1 + ratio) * within, self._capped(float(1 / freedom), float(ratio / (1 + ratio)))

    def test(self, weights: np.ndarray) -> JointTest | None:
        """That all these combinations are zero. Few clusters cannot test many."""
        if self.sampling is None or (self.clusters and self.clusters <= len(weights)):
            return None
        covariance, freedom = self.joint_covariance(weights)
        values = weights @ self.fit
        return joint_test(float(values @ solve(covariance, values)), len(weights), freedom)


def quadratic(weights: np.ndarray, matrix: np.ndarray) -> float:
    """`weights @ matrix @ weights`, where most weights are zero, as in a contrast of two levels."""
    (used,) = weights.nonzero()
    return float(weights[used] @ matrix[used[:, None], used] @ weights[used])


def joint_test(chi_square: float, freedom: int, denominator: float | None = None) -> JointTest:
    chi_square = max(0.0, chi_square)
    p = (
        fdtrc(freedom, denominator, chi_square / freedom)
        if denominator
        else chdtrc(freedom, chi_square)
    )
    return JointTest(chi_square=chi_square, freedom=freedom, denominator=denominator, p=float(p))


def inverse_of(hessian: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Within the `free` parameters, and zero elsewhere."""
    whole, kept = np.zeros_like(hessian), np.ix_(free, free)
    whole[kept] = solve(hessian[kept], np.eye(free.sum()))
    return whole


def by_the_model(own: Estimate, model: Regression, pearson: float) -> Estimate:
    """With the variance that the model itself implies."""
    freedom = own.residual_freedom
    own = replace(own, dispersion=pearson / freedom if freedom >= 1 else None)
    if not model.is_linear:
        return replace(own, sampling=own.covariance)
    sampling = None if own.dispersion is None else own.dispersion * own.covariance
    return replace(own, sampling=sampling, freedom=freedom)


def is_misdispersed(own: Estimate, model: Regression) -> bool:
    if not model.shows_dispersion or not (times := own.dispersion):
        return False
    above = chdtrc(own.residual_freedom, times * own.residual_freedom)
    return bool(
        max(times, 1 / times) > _DISPERSION_RATIO and min(above, 1 - above) < _DISPERSION_LEVEL
    )


def by_sandwich(own: Estimate, model: Regression, scores: PersonScores, errors: Errors) -> Estimate:
    """Over rows it has no factor for small samples (HC0). Over clusters it has Stata's and statsmodels'."""
    count, factor, freedom = scores.people, 1.0, own.freedom
    if errors != "row":
        freedom = count - 1 if errors == "site" or model.is_linear else None
        own = replace(own, clusters=count, sides=scores.sides if errors == "person" else None)
        if count < 2 or own.residual_freedom < 1:
            return replace(own, errors=errors, sampling=None)
        factor = count / (count - 1) if errors == "site" or model.corrects_clusters else 1
        factor *= (own.rows - 1) / own.residual_freedom if model.corrects_clusters else 1
    sampling = factor * own.covariance @ scores.products @ own.covariance
    return replace(own, errors=errors, sampling=sampling, freedom=freedom)


def pooled(each: Sequence[Estimate]) -> Estimate:
    """By Rubin's (1987) rules."""
    if len(each) == 1:
        return each[0]
    fits, first = np.array([own.fit for own in each]), each[0]
    samplings = [own.sampling for own in each if own.sampling is not None]
    intercepts = {}
    for site in first.intercepts:
        values, variances = np.array([own.intercepts[site] for own in each]).T
        intercepts[site] = (
            values.mean(),
            variances.mean() + (1 + 1 / len(each)) * values.var(ddof=1),
        )
    return replace(
        first,
        fit=fits.mean(axis=0),
        has_converged=all(own.has_converged for own in each),
        sampling=np.mean(samplings, axis=0) if len(samplings) == len(each) else None,
        dispersion=first.dispersion and float(np.mean([own.dispersion or 0 for own in each])),
        between=np.atleast_2d(np.cov(fits.T)),
        imputations=len(each),
        spread=float(np.sqrt(np.mean([own.spread**2 for own in each]))),
        intercepts=intercepts,
    )
