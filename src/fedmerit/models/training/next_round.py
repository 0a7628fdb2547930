"""At real sites, the next round's work travels with the exchange that scores this one."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from fedmerit.core.errors import FedmeritError, SitesLostError
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.training.records import State

Done = TypeVar("Done")
Scored = TypeVar("Scored")


class NextRound(Generic[Done]):
    """`work` takes the state, the round's number and the attending sites, and depends on nothing else.

    What was done ahead is used only for these very arguments. So a step still keeps nothing that it needs.
    """

    def __init__(
        self, federation: Federation, work: Callable[[State, int, Sequence[str]], Done]
    ) -> None:
        self._federation, self._work = federation, work
        self._ahead: tuple[State, object, Done] | None = None

    def done(self, state: State, number: int, sites: Sequence[str]) -> Done:
        ahead, self._ahead = self._ahead, None
        if (
            ahead
            and ahead[1] == self._key(number, sites)
            and all(np.array_equal(own, state[name]) for name, own in ahead[0].items())
        ):
            return ahead[2]
        return self._work(state, number, sites)

    def beside(
        self, score: Callable[[], Scored], state: State, number: int, sites: Sequence[str]
    ) -> Scored:
        """`score`, while the work of round `number` is done on this state."""

        def ahead() -> None:
            try:
                self._ahead = state, self._key(number, sites), self._work(state, number, sites)
            except SitesLostError:
                raise
            except FedmeritError:
                return  # That round meets it again, once this one is saved.

        if not self._federation.shares_exchanges:
            return score()
        scored: Scored = self._federation.together(score, ahead)[0]
        return scored

    def _key(self, number: int, sites: Sequence[str]) -> object:
        return number, tuple(sites), len(self._federation.lost)
