"""Fitting many coalitions at once, by the chord method.

Most coalitions' fits lie near the whole federation's. So the sites' Hessians at that one point serve
them all, and each further step needs only gradients, which are large matrix products. A fit that does
not settle in this way is left to Newton's method.
"""

from dataclasses import replace

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.core.runtime import vectorised
from fedmerit.models.likelihood import Likelihood
from fedmerit.models.regression.descent import DONE
from fedmerit.models.regression.model import NO_FOLD
from fedmerit.models.regression.queries import NewtonSums
from fedmerit.models.regression.solver import LEAST_PENALTY, NewtonSolver
from fedmerit.models.training.records import State

_MOST_STEPS, _ROWS_A_PARAMETER = 12, 10
# A step's squared length in standard errors. After so short a step, what is left moves no score.
_SETTLED = 0.25
# Where the curvature is nearly nil, a step can be short in standard errors and still decide a row.
_LONGEST_LAST_STEP = 1


def fit_all(solver: NewtonSolver, state: State, most_steps: int) -> tuple[State, set[str]]:
    """The state once every fit has converged or had that many steps, and the sites without rows."""
    idle = set[str]()
    for _ in range(most_steps):
        if not solver.has_converged(state):
            state, found = solver.step(state, only_reported=True)
            idle |= found
    state = {name: array.copy() for name, array in state.items()}
    # With the coalitions' small penalty. Without it, a separated level would lie where all is flat.
    whole = replace(solver, coalitions=solver.coalitions[:1], reports=False)
    centre = _by_newton(whole, whole.start(), most_steps)["models"][0, -solver.model.parameters :]
    state = _by_chords(solver, state, centre)
    return _by_newton(solver, state, most_steps if solver.has_converged(state) else 0), idle


def _by_newton(solver: NewtonSolver, state: State, most_steps: int) -> State:
    for _ in range(most_steps):
        if not solver.is_done(state):
            state, _ = solver.step(state)
    return state


def _by_chords(solver: NewtonSolver, state: State, centre: np.ndarray) -> State:
    model = solver.model
    sites = sorted(set(solver.coalitions[0]) - set(solver.federation.lost))
    members = np.array([[site in own for site in sites] for own in map(set, solver.coalitions)])
    centres = np.tile(centre, (model.fits, 1))
    request = solver.query(centres, np.arange(model.fits), solver.withheld.own or ())
    replies = solver.federation.sums(dict.fromkeys(sites, request))
    at_centre = np.array([replies[site] for site in sites])
    fits, running = state["models"].reshape(-1, model.parameters), state["newton.stage"] != DONE
    running[: model.fits] = False
    for fold in range(model.fits):
        places = fold + model.fits * np.flatnonzero(running[fold :: model.fits])
        for own in (places[part] for part in chunks(len(places), 32 * model.parameters**2)):
            masks = members[own // model.fits]
            found = Likelihood.unpacked(masks @ at_centre[:, fold], model.parameters)
            by_site = dict(zip(sites, masks.T, strict=True))
            points, settled = _settle(solver, found, centre, by_site, fold)
            fits[own[settled]], state["newton.stage"][own[settled]] = points[settled], DONE
    return state


def _settle(
    solver: NewtonSolver,
    at_centre: Likelihood,
    centre: np.ndarray,
    members: dict[str, np.ndarray],
    fold: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's last point, and whether it has settled there."""
    penalties, origin = solver.model.penalties(solver.penalty, LEAST_PENALTY), solver.model.null
    hessians, each = at_centre.hessian, np.arange(len(centre))
    hessians[:, each, each] += penalties + 1e-12 * hessians[:, each, each]
    factors = np.linalg.cholesky(hessians)
    points, gradients = np.tile(centre, (len(factors), 1)), at_centre.gradient
    last, settled = np.full(len(points), np.inf), np.zeros(len(points), bool)
    # A few rows are easily separated, and their fit then lies far from the centre.
    live = np.flatnonzero(at_centre.rows >= _ROWS_A_PARAMETER * solver.model.free_parameters)
    damping, gradients = np.ones(len(points)), gradients[live]
    for number in range(_MOST_STEPS):
        if not len(live):
            break
        if number:
            among = {site: own[live] for site, own in members.items()}
            gradients = _gradients(solver, points[live], among, fold)
        gradients = gradients + penalties * (points[live] - origin)
        steps = _solved(factors, live, gradients)
        lengths = (gradients * steps).sum(axis=1)
        # A rare level can have far more curvature than at the centre, and then steps overshoot.
        damping[live] /= np.where(lengths > 0.7 * last[live], 2, 1)
        points[live] -= damping[live, None] * steps
        # The first step rests on the centre alone, and proves nothing.
        is_short = (lengths < _SETTLED) & (np.abs(steps).max(axis=1) < _LONGEST_LAST_STEP)
        settled[live], last[live] = is_short & (number > 0), lengths
        live = live[~settled[live] & (damping[live] > 0.1)]
    return points, settled


def _gradients(
    solver: NewtonSolver, points: np.ndarray, members: dict[str, np.ndarray], fold: int
) -> np.ndarray:
    total, sites = np.zeros(points.shape), [site for site, own in members.items() if own.any()]
    for part in chunks(len(sites), points.nbytes):
        requests = {
            site: NewtonSums(
                merged=solver.withheld.merged,
                is_first_order=True,
                withheld=solver.withheld.own or (),
                fits=points[members[site]],
                left_out=(fold + NO_FOLD,) * int(members[site].sum()),
                free_parameters=solver.model.free_parameters,
                shape=(int(members[site].sum()), 1 + points.shape[1]),
            )
            for site in sites[part]
        }
        for site, sums in solver.federation.sums(requests).items():
            total[members[site]] += sums[:, 1:]
    return total


@vectorised
def _solved(factors: np.ndarray, chosen: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each row of `right`, with the lower factor that `chosen` names for it. SciPy would loop in Python."""
    found = right.copy()
    for index in range(len(chosen)):
        factor, own = factors[chosen[index]], found[index]
        for row in range(len(own)):
            total = own[row]
            for column in range(row):
                total -= factor[row, column] * own[column]
            own[row] = total / factor[row, row]
        for row in range(len(own) - 1, -1, -1):
            value = own[row] = own[row] / factor[row, row]
            for column in range(row):
                own[column] -= factor[row, column] * value
    return found
