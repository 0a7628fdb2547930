"""A glm under `--epsilon`. It takes every round, since the budget was divided among them."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from fedmerit.ledger.records import Round, State
from fedmerit.queries import NoisedNewtonSums
from fedmerit.training.newton.noised_fit import NoisedFit, NoisedSolver
from fedmerit.training.newton.noised_inference import describe_noised_fit
from fedmerit.training.newton.rounds import NewtonRounds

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
