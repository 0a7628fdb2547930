"""From a fit on noised sums to coefficients whose standard errors include the noise.

A glm under `--epsilon`. It takes every round, since the budget was divided among them.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from fedmerit.models.glm.bounded_sums import NoisedNewtonSums
from fedmerit.models.glm.noised_fit import NoisedFit, NoisedSolver
from fedmerit.models.likelihood import Gaussian
from fedmerit.models.regression.identification import References, reference_columns
from fedmerit.models.regression.inference import Contrast, Fit, FitNoise, named_terms
from fedmerit.models.regression.rounds import NewtonRounds
from fedmerit.models.training.records import Round, State

# A direction counts as seen if its curvature is this many times what the noise alone could give.
_SEEN = 1.5
# How far the fit may be from the truth in each direction that is not, on the predictor's scale.
_UNSEEN_ERROR = 1.5
# A term gets no figure if those directions give more than this share of its variance.
_MOST_UNSEEN = 0.5
# Or if the last step moved it by this many standard errors.
_STILL_MOVING = 4
_PENALTY_SHARE, _CLEAR = 0.5, 4


def describe_noised_fit(
    solver: NoisedSolver, own: NoisedFit, asked: References, rows: int, by_person: bool
) -> Fit:
    """The gradient's sampling variance is at most the Hessian, as no weight exceeds one.

    That also holds for the mean of a person's rows, however alike they are.
    """
    model, found = solver.model, solver.curvature(own)
    target, is_linear = model.family.target, isinstance(model.family, Gaussian)
    unit, origin = (target.scale, target.mean) if is_linear else (1.0, 0.0)
    seen = found.values > _SEEN * found.edge
    # Noise pushes an eigenvalue out, from v to v + spread / v.
    spread = len(seen) * found.noise.hessian**2
    values = (found.values + np.sqrt((found.values**2 - 4 * spread).clip(0))) / 2
    floored = found.matrix(np.where(seen, values, _SEEN * found.edge))
    inverse = np.linalg.inv(floored + found.penalty)
    moved = (own.fit - own.centre).ravel()
    step = np.linalg.lstsq(found.lift, moved)[0]
    of_noise = found.noise.gradient**2 + found.noise.hessian**2 * (step @ step)
    dispersion = solver.dispersion(found)

    def figures(contrast: Contrast, equation: np.ndarray) -> dict[str, Any]:
        weights = np.kron(equation, contrast.weights)
        along = weights @ found.lift
        solved = inverse @ along
        parts = np.square(along @ found.vectors)
        unseen = _UNSEEN_ERROR**2 * parts[~seen].sum()
        variance = dispersion * solved @ floored @ solved + of_noise * solved @ solved + unseen
        # The Hessian's noise tilts every seen direction a little toward the others.
        tilt = (~seen).sum() * parts[seen] @ np.square(found.noise.hessian / values[seen])
        if unseen - _UNSEEN_ERROR**2 * tilt > _MOST_UNSEEN * variance:
            return {"status": "too-noisy"}
        if abs(weights @ moved) > _STILL_MOVING * np.sqrt(variance):
            return {"status": "unsettled"}
        rests = solved @ found.penalty @ solved > _PENALTY_SHARE * along @ solved
        return {
            "status": "penalty-dependent" if rests else "estimated",
            "estimate": float(unit * weights @ own.fit.ravel() + origin * (contrast.column == 0)),
            "se": float(unit * np.sqrt(variance)),
        }

    # Without exact counts, every level is taken to have rows, and every number its schema's mean.
    gram = np.eye(model.design.width)
    terms, levels = named_terms(
        model, gram, reference_columns(model.design, gram, asked.columns), asked, figures
    )
    cut = found.sums.cut / rows if found.sums.cut > _CLEAR * found.noise.cut else 0
    return Fit(
        family=model.family.name,
        ratio=model.family.ratio,
        rows=rows,
        penalty=solver.penalty,
        freedom=None,
        dispersion=None,
        references=levels,
        folds=0,
        terms=terms,
        noise=FitNoise(unit="people" if by_person else "rows", cut=float(min(1, cut))),
    )


_NAMES = tuple(field.name for field in fields(NoisedFit))


class NoisedNewtonRounds(NewtonRounds):
    def first_state(self) -> State:
        return _state([self._noised.start()] * len(self.solver.coalitions))

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        number, fit = len(past), None
        fits = [
            self._stepped(NoisedFit(*(state[f"noised.{n}"][index] for n in _NAMES)), own, number)
            for index, own in enumerate(self.solver.coalitions)
        ]
        if number == self.rounds:
            by_person = bool(self.context.plan.settings.get("person"))
            rows = self._rows(self.solver.coalitions[0])
            fit = describe_noised_fit(self._noised, fits[0], self._references, rows, by_person)
        return self.recorded(state, state | _state(fits), past, sites, fit, set())

    @property
    def _noised(self) -> NoisedSolver:
        return NoisedSolver(self.model, self.solver.penalty, self.rounds)

    def _present(self, members: Sequence[str]) -> list[str]:
        return [site for site in members if site not in self.context.federation.lost]

    def _rows(self, members: Sequence[str]) -> int:
        return sum(self.context.plan.sites[site].rows_train for site in self._present(members))

    def _stepped(self, own: NoisedFit, members: Sequence[str], number: int) -> NoisedFit:
        if not self._present(members):
            return own
        request = NoisedNewtonSums(
            fit=own.fit,
            transform=own.transform,
            reach=float(own.reach[0]),
            round=number,
            shape=own.packed.shape,
        )
        replies = self.context.federation.sums(dict.fromkeys(self._present(members), request))
        variance = sum(self.context.plan.noises[s].training ** 2 for s in self._present(members))
        total = np.sum(list(replies.values()), axis=0)
        return self._noised.step(own, number, total, variance)


def _state(fits: Sequence[NoisedFit]) -> State:
    state = {f"noised.{name}": np.stack([getattr(own, name) for own in fits]) for name in _NAMES}
    return state | {"models": np.stack([own.fit.ravel() for own in fits])}
