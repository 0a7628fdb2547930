"""A random intercept for each site: by REML in a linear model, and else by Laplace's approximation.

With η = x·β + s·u and u standard normal, each site integrates out its own u. What is left still adds up
over sites, and so do its derivatives by β and s (Luo et al. 2022).
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.data.encoding import Rows
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.glm.model import Glm
from fedmerit.models.likelihood import Likelihood, solve
from fedmerit.models.regression.descent import Optimum, minimise
from fedmerit.models.regression.estimate import Estimate, by_the_model, inverse_of, is_misdispersed
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.final.queries import OnSample
from fedmerit.models.regression.model import Regression, in_parts

_FIRST_SPREAD, _DIFFERENCE = 0.3, 1e-3
_OF_SMALL_SITES = "A site of too few people has no intercept of its own."


def laplace_sums(model: Glm, rows: Rows, fit: np.ndarray, s: float) -> tuple[Likelihood, float]:
    """Over β and then s. With it comes the part of the loss that is half a log-determinant."""
    predictor = model.design.as_sparse(rows).times(fit[None]) + model.offsets(rows)
    u = model.mode(predictor, rows.targets, s)
    losses, slopes, curvature = model.derivatives(predictor + s * u, rows.targets)
    by_row = np.array(
        [slopes[:, 0], w := curvature[:, 0, 0], *model.curvature_slopes(predictor[:, 0] + s * u, w)]
    )
    # Each derivative of the loss times the products of (x, 1). The first x is the intercept's one.
    products, start = np.zeros((4, len(fit) + 1, len(fit) + 1)), 0
    for part in in_parts(rows, len(fit)):
        inputs = np.column_stack([model.design.of(part), np.ones(len(part))])
        products += inputs.T * by_row[:, None, start : start + len(part)] @ inputs
        start += len(part)
    (slope, weight, third, _), e = products[:, -1, -1], np.eye(len(fit) + 1)[-1]
    direct = np.diag([*np.ones(len(fit)), u])
    size, tie = 1 + s**2 * weight, s * direct @ products[1, -1] + slope * e
    # Through the mode, each row's η changes by `total` times its (x, 1).
    total = direct - np.outer(s * tie / size, e)
    first, second = products[:, -1] @ total.T, total @ products @ total.T

    def crossed(vector: np.ndarray) -> np.ndarray:
        return np.outer(e, vector) + np.outer(vector, e)

    of_intercept = -(slope * crossed(e) + 2 * s * crossed(first[1]) + s**2 * second[2]) / size
    size_slope = 2 * s * weight * e + s**2 * first[2]
    size_curve = (
        weight * crossed(e) + 2 * s * crossed(first[2]) + s**2 * (second[3] + third * of_intercept)
    )
    gradient = direct @ products[0, -1] + size_slope / (2 * size)
    hessian = direct @ products[1] @ direct - np.outer(tie, tie) / size
    hessian += size_curve / (2 * size) - np.outer(size_slope, size_slope) / (2 * size**2)
    half_log = float(np.log(size)) / 2
    pearson = np.minimum(np.square(slopes[:, 0]) / np.maximum(w, 1e-12), 1e12).sum() + u**2
    sums = len(rows), losses.sum() + u**2 / 2 + half_log, pearson, gradient, hessian
    return Likelihood(*(np.array([own]) for own in sums)), half_log


class _AtMixedFit(OnSample):
    """The last of each fit's numbers is s."""

    only_in = ("exact", "regression", "random")

    def model(self, site: SiteData, fits: np.ndarray) -> Regression:
        if not isinstance(model := super().model(site, fits[:, :-1]), Glm) or model.equations > 1:
            raise site.learner.mismatch()
        return model


@registered
class MixedSums(_AtMixedFit):
    """A packed `Likelihood`, and then the half log-determinant."""

    name = "mixed-sums"
    leaves = (
        "The same sums as for any regression, once this site's random intercept is integrated out."
    )
    behind = f"{OnSample.behind} {_OF_SMALL_SITES}"

    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray:
        is_few = self.is_few(rows, site)
        found, half_log = laplace_sums(cast(Glm, model), rows, fit[:-1], 0 if is_few else fit[-1])
        if is_few:
            found.gradient[:, -1] = found.hessian[:, -1] = found.hessian[:, :, -1] = 0
        return np.append(found.packed(), half_log)


@registered
class SiteIntercept(_AtMixedFit):
    """The rows, the likeliest intercept, and its variance given the fit."""

    name = "site-intercept"
    is_total = False
    leaves = "This site's random intercept, with its variance."
    behind = _OF_SMALL_SITES

    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray:
        if self.is_few(rows, site) or not isinstance(model, Glm):
            return np.zeros(3)
        predictor, s = (
            model.design.as_sparse(rows).times(fit[None, :-1]) + model.offsets(rows),
            fit[-1],
        )
        own = s * model.mode(predictor, rows.targets, s)
        weight = model.derivatives(predictor + own, rows.targets)[2].sum()
        return np.array([len(rows), own, s**2 / (1 + s**2 * weight)])

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return reply.sums[:, 0]


@dataclass(frozen=True)
class MixedFitter(Fitter):
    @property
    def is_within_site(self) -> bool:
        return True

    def likelihood(self, fits: np.ndarray) -> Likelihood:
        found = self._sums(np.column_stack([fits, np.full(len(fits), self.spread)]))[0]
        return replace(found, gradient=found.gradient[:, :-1], hessian=found.hessian[:, :-1, :-1])

    def completed(self, found: list[Estimate]) -> list[Estimate]:
        """From the fits without intercepts to those with them."""
        free, model = np.append(found[0].free, True), self.model
        start = np.array([[*own.fit, self.spread or _FIRST_SPREAD] for own in found])
        if model.is_linear:
            points, sums, have_converged = self._by_reml(start, free[:-1])
        else:
            points, sums, have_converged = minimise(self._convex_sums, start, free, self.steps)
        points[:, -1] = np.abs(points[:, -1])
        query = self.query(SiteIntercept, points, 3)
        intercepts, each = self.federation.sums(dict.fromkeys(self.sites, query)), []
        for place, plain in enumerate(found):
            # As in lme4, a linear model's errors take the spread as known.
            covariance = inverse_of(sums.hessian[place], np.append(plain.free, not model.is_linear))
            own = replace(
                plain,
                fit=points[place, :-1],
                gradient=sums.gradient[place, :-1],
                covariance=covariance[:-1, :-1],
                has_converged=bool(have_converged[place]),
                spread=float(points[place, -1]),
            )
            own = by_the_model(own, model, float(sums.pearson[place]))
            scale = (own.dispersion or 0) if model.is_linear else 1
            sites = {
                s: (v[place, 1], scale * v[place, 2]) for s, v in intercepts.items() if v[place, 0]
            }
            each.append(replace(own, freedom=None, intercepts=sites))
        if is_misdispersed(each[0], model):
            return [
                replace(own, is_scaled=True, sampling=(own.dispersion or 1) * own.covariance)
                for own in each
            ]
        return each

    def _sums(self, points: np.ndarray) -> tuple[Likelihood, np.ndarray]:
        sums = self.total(MixedSums, points, Likelihood.length(points.shape[1]) + 1)
        return Likelihood.unpacked(sums[:, :-1], points.shape[1]), sums[:, -1]

    def _convex_sums(self, points: np.ndarray) -> Likelihood:
        """Far from its best, the loss can bend the wrong way in s. A step then goes downhill all the same."""
        found = self._sums(points)[0]
        for hessian, gradient, point in zip(found.hessian, found.gradient, points, strict=True):
            used = np.flatnonzero((hessian.diagonal() > 0)[:-1] & (point[:-1] != 0))
            explained = hessian[-1, used] @ solve(hessian[np.ix_(used, used)], hessian[-1, used])
            hessian[-1, -1] = explained + _safe_curvature(
                hessian[-1, -1] - explained, gradient[-1], point[-1]
            )
        return found

    def _by_reml(self, start: np.ndarray, free: np.ndarray) -> Optimum:
        """For any s, one step gives the best β. The restricted likelihood is then a function of s alone."""
        fits, count = start[:, :-1].copy(), len(start)

        def profile(spreads: np.ndarray) -> Likelihood:
            reach = _DIFFERENCE * np.abs(spreads).clip(0.01)
            around = np.concatenate([spreads - reach, spreads + reach, spreads])
            (found, losses), steps = (
                self._sums(np.column_stack([np.tile(fits, (3, 1)), around])),
                [],
            )
            for place, rows in enumerate(found.rows):
                gradient, hessian = (
                    found.gradient[place, :-1][free],
                    found.hessian[place, :-1, :-1][np.ix_(free, free)],
                )
                steps.append(solve(hessian, gradient))
                squares = max(found.pearson[place] - gradient @ steps[-1], 1e-300)
                losses[place] += (
                    (rows - free.sum()) * np.log(squares) + np.linalg.slogdet(hessian)[1]
                ) / 2
            fits[:, free] -= steps[-count:]
            below, above, middle = losses.reshape(3, count, 1)
            slopes, curves = (above - below) / (2 * reach), (above + below - 2 * middle) / reach**2
            safe = [
                _safe_curvature(*own)
                for own in zip(curves.flat, slopes.flat, spreads.flat, strict=True)
            ]
            return Likelihood(
                found.rows, middle[:, 0], found.pearson, slopes, np.reshape(safe, (-1, 1, 1))
            )

        spreads, _, have_converged = minimise(profile, start[:, -1:], np.ones(1, bool), self.steps)
        points = np.column_stack([fits, spreads])
        return Optimum(points, self._sums(points)[0], have_converged)


def _safe_curvature(curvature: float, slope: float, spread: float) -> float:
    """Positive, and so large that a step changes the spread by no more than its own size, or a little."""
    return max(abs(curvature), abs(slope) / max(0.9 * abs(spread), 0.1), 1e-9)
