"""Fairness training as an algorithm of the round loop, with its own part of the checkpoint."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmerit.fairness.records import MitigationRound
from fedmerit.fairness.server import FairnessServer
from fedmerit.models.training.records import Record, State
from fedmerit.models.training.trainer import Algorithm

_WORKING = "mitigation."


@dataclass(frozen=True)
class FairnessRounds(Algorithm[MitigationRound]):
    """Round 0 counts the attending sites' rows, and later rounds rest on those counts.

    So if the loop goes on without a site, the training starts again with those that are left.
    """

    server: FairnessServer

    @property
    @abstractmethod
    def stage(self) -> str:
        """Its name in the ledger."""

    @abstractmethod
    def advance(
        self, state: State, number: int, sites: Sequence[str]
    ) -> tuple[State, MitigationRound]:
        """From its working state, which is empty in round 0, to the next one.

        The last round instead returns what the run's state keeps.
        """

    def owns(self, record: Record) -> bool:
        return isinstance(record, MitigationRound) and record.stage == self.stage

    def is_done(self, state: State, past: Sequence[MitigationRound]) -> bool:
        return bool(past) and past[-1].is_last

    def step(
        self, state: State, past: Sequence[MitigationRound], sites: Sequence[str]
    ) -> tuple[State, MitigationRound]:
        number = past[-1].number + 1 if past and past[-1].attended == tuple(sites) else 0
        own, record = self.advance(unprefixed(_WORKING, state) if number else {}, number, sites)
        # The checkpoint's memory layout, so that sums round alike with and without a resume.
        own = {name: np.ascontiguousarray(array) for name, array in own.items()}
        rest = {name: array for name, array in state.items() if not name.startswith(_WORKING)}
        return (
            rest | (own if record.is_last else prefixed(_WORKING, own)),
            record.model_copy(update={"attended": tuple(sites)}),
        )


def prefixed(prefix: str, state: State) -> State:
    return {prefix + name: array for name, array in state.items()}


def unprefixed(prefix: str, state: State) -> State:
    """Only the arrays under that prefix."""
    return {n.removeprefix(prefix): array for n, array in state.items() if n.startswith(prefix)}
