"""A finite fit where the likelihood has no maximum: Firth's (1993) penalty, half of log det I(β).

Heinze and Schemper (2001, 2002) apply it to Cox and logistic regression. It draws predictions toward one
half, so the intercepts are then fitted again without it (FLIC; Puhr et al. 2017).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.federation.query import registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.likelihood import Likelihood
from fedmerit.models.regression.descent import minimise, newton_step
from fedmerit.models.regression.estimate import inverse_of
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.final.queries import InTotal
from fedmerit.models.regression.model import NO_FOLD, Regression
from fedmerit.models.regression.solver import NewtonSolver, independent_columns
from fedmerit.models.training.records import State

# The steps only estimate the penalty's own curvature, so they take more than Newton's.
_MOST_STEPS, _LONGEST_STEP, _SECANTS = 100, 5, 4
# A step shows nothing of that if it finds under this share of the curvature, or is lost in rounding.
_LEAST_CURVATURE, _SHORTEST_SECANT = 0.1, 1e-16
# Tried in turn beside it, while a fit does not settle or is too steep for its model.
_RIDGES = (0, *(4**power for power in range(12)))


@registered
class FirthSums(InTotal):
    """The rows outside a fold, and the gradient of tr(inverse · Hessian) for each fit.

    That is the limit of a difference between the Hessians at two fits, so it tells nothing that those
    could not. A column that an inverse leaves out counts as zero.
    """

    name = "firth-sums"
    leaves = (
        "Only if a term has no finite estimate, for each step of Firth's penalty: each input's sum, with "
        "the rows weighted by their leverage."
    )
    behind = f"{InTotal.behind} It follows from how the Hessian changes with the fit."
    inverses: np.ndarray
    left_out: tuple[int, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        model, rows, (count, size) = self.model(site, self.fits), self.rows(site), self.fits.shape
        if self.inverses.shape != (count, size, size) or len(self.left_out) != count:
            raise site.learner.mismatch()
        found = np.zeros(self.shape)
        for line, fit, inverse, fold in zip(
            found, self.fits, self.inverses, self.left_out, strict=True
        ):
            if len(part := rows if rows.folds is None else rows.take(rows.folds != fold)):
                slopes = model.information_slopes(part, fit, inverse)
                line[:] = len(part), *(slopes * (inverse.diagonal() > 0))
        return found


@dataclass(frozen=True)
class Firth:
    """
    Attributes:
        likelihood: The totals at `[K, parameters]` fits.
        slopes: Those of `FirthSums`, at such fits and their inverses.
    """

    model: Regression
    likelihood: Callable[[np.ndarray], Likelihood]
    slopes: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def fitted(
        self, candidates: np.ndarray, near: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A fit on each of `[K, width]` sets of columns, and the ridge that each needed.

        It starts at the fits `near` it, if those are better than the one without inputs.
        """
        model, width, likelihood = self.model, self.model.design.width, _once(self.likelihood)
        fits, ridges = np.tile(model.null, (len(candidates), 1)), np.zeros(len(candidates))
        null = likelihood(fits)
        columns = [
            independent_columns(gram, own & (gram.diagonal() > 0))
            for gram, own in zip(null.hessian[:, :width, :width], candidates, strict=True)
        ]
        free, pending = np.tile(columns, model.equations), np.ones(len(fits), bool)
        if near is not None:
            near = np.where(free, near, fits)
            is_better = (likelihood(near).loss < null.loss) & ~model.are_too_steep(near, null)
            fits[is_better] = near[is_better]
        for ridge in _RIDGES:
            ridges[pending] = ridge
            sums_at = _Penalised(replace(self, likelihood=likelihood), free, ridges, null)
            fits, _, have_converged = minimise(
                sums_at, fits, np.asarray(free.any(axis=0)), _MOST_STEPS
            )
            if not (pending := ~have_converged | model.are_too_steep(fits, null)).any():
                break
            if ridge != _RIDGES[-1]:
                fits[pending] = model.null
        if model.has_intercept:
            intercepts = np.arange(model.parameters) % width == 0
            fits = minimise(likelihood, fits, intercepts, _MOST_STEPS).points
        return fits, ridges


def _once(likelihood: Callable[[np.ndarray], Likelihood]) -> Callable[[np.ndarray], Likelihood]:
    """The same fits twice in a row are asked for once."""
    last: dict[bytes, Likelihood] = {}

    def at(fits: np.ndarray) -> Likelihood:
        if (key := fits.tobytes()) not in last:
            last.clear()
            last[key] = likelihood(fits)
        return last[key]

    return at


@dataclass(frozen=True)
class _Penalised:
    """The sums with both penalties, for one descent.

    Newton's method passes over a parameter that is not `free`, as it has no curvature here. The `trail` has
    each fit's last points, with the gradient of Firth's penalty there.
    """

    firth: Firth
    free: np.ndarray
    ridges: np.ndarray
    null: Likelihood
    trail: dict[int, list[tuple[np.ndarray, np.ndarray]]] = field(default_factory=dict)

    def __call__(self, fits: np.ndarray) -> Likelihood:
        model, found = self.firth.model, self.firth.likelihood(fits)
        inverses = np.zeros((*fits.shape, fits.shape[1]))
        losses, gradients, hessians = np.zeros(len(fits)), np.zeros_like(fits), inverses.copy()
        for place, (fit, own) in enumerate(zip(fits, self.free, strict=True)):
            penalties, kept = model.penalties(self.ridges[place]), np.ix_(own, own)
            loss, gradient, hessian = found.penalised(place, penalties, fit - model.null)
            try:
                root = np.linalg.cholesky(found.hessian[place][kept])
            except np.linalg.LinAlgError:
                # The step went so far that no information is left, and must be halved.
                losses[place] = np.inf
                continue
            losses[place] = loss - np.log(root.diagonal()).sum()
            gradients[place], hessians[place][kept] = gradient * own, hessian[kept]
            inverses[place] = inverse_of(found.hessian[place], own)
        if len(finite := np.flatnonzero(np.isfinite(losses))):
            pulls = -self.firth.slopes(fits, inverses)[:, 1:] / 2
            gradients += pulls
        for place in finite.tolist():
            trail = self.trail.setdefault(place, [])
            trail[:] = *trail[-_SECANTS:], (fits[place].copy(), pulls[place])
            hessians[place] = _with_secants(hessians[place], trail)
            reach = np.abs(newton_step(gradients[place], hessians[place], self.free[place])).max()
            hessians[place] *= max(1, reach / _LONGEST_STEP)
        # Such a fit starts again with a larger ridge, so it need go no further.
        gradients[model.are_too_steep(fits, self.null)] = 0
        return replace(found, loss=losses, gradient=gradients, hessian=hessians)


def _with_secants(hessian: np.ndarray, trail: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """With the penalty's own curvature as the last steps showed it, by the updates of BFGS.

    Where one row holds a term up, that doubles the curvature, and steps without it would swing for ever.
    """
    found = hessian.copy()
    for (start, before), (end, after) in pairwise(trail):
        step = end - start
        change, expected = hessian @ step + after - before, found @ step
        if step @ change > _LEAST_CURVATURE * (step @ expected) > _SHORTEST_SECANT:
            found += np.outer(change, change) / (step @ change)
            found -= np.outer(expected, expected) / (step @ expected)
    return found


def delivered_fit(
    fitter: Fitter, columns: np.ndarray, near: np.ndarray
) -> tuple[np.ndarray, float]:
    """With its ridge. Any random intercepts stay as the fitter's `shifts` have them."""

    def slopes(fits: np.ndarray, inverses: np.ndarray) -> np.ndarray:
        own = {"inverses": inverses, "left_out": (NO_FOLD,)}
        return fitter.total(FirthSums, fits, 1 + fits.shape[1], **own)

    firth = Firth(fitter.model, partial(Fitter.likelihood, fitter), slopes)
    (fit,), (ridge,) = firth.fitted(columns[None], near[None])
    return fit, float(ridge)


def judged_fits(solver: NewtonSolver, state: State) -> tuple[np.ndarray, float]:
    """The vector of all sites together, with the ridge of its first fit."""
    model = solver.model
    # A fold may lack the reference level, so it finds its own.
    candidates = np.ones((model.fits, model.design.width), bool)
    candidates[:, 0], candidates[0] = model.has_intercept, state["newton.free"]
    found = [
        _on_training_rows(solver, np.arange(model.fits)[part]).fitted(candidates[part])
        for part in chunks(model.fits, 32 * model.parameters**2)
    ]
    return np.concatenate([fits.ravel() for fits, _ in found]), float(found[0][1][0])


def _on_training_rows(solver: NewtonSolver, chosen: np.ndarray) -> Firth:
    model = solver.model

    def likelihood(fits: np.ndarray) -> Likelihood:
        every = np.zeros((model.fits, model.parameters))
        every[chosen] = fits
        return solver.likelihoods(every, chosen, set())

    def slopes(fits: np.ndarray, inverses: np.ndarray) -> np.ndarray:
        query = FirthSums(
            fits=fits,
            inverses=inverses,
            left_out=tuple((chosen + NO_FOLD).tolist()),
            free_parameters=model.free_parameters,
            merged=solver.withheld.merged,
            shape=(len(fits), 1 + model.parameters),
        )
        return solver.federation.total(dict.fromkeys(solver.coalitions[0], query))

    return Firth(model, likelihood, slopes)
