"""What a mitigation method implements: pure steps over arrays that the round loop checkpoints.

A mitigation method as an algorithm of the round loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedmerit.core.registry import load
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.mitigation.problem import Evaluation, Problem
from fedmerit.fairness.records import MitigationRound
from fedmerit.fairness.rounds import FairnessRounds, prefixed, unprefixed
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.training.records import State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import TrainingContext


@dataclass(frozen=True)
class MitigatedModel:
    """`treatment` is what prediction must apply, and `figures` the method's own diagnostics."""

    model: np.ndarray
    treatment: Treatment = field(default_factory=Treatment)
    figures: dict[str, float] = field(default_factory=dict)


# The next state, or the result after the last round; and the models that the round evaluated.
RoundResult = tuple[State | MitigatedModel, list[Evaluation]]


class Mitigator(ABC):
    """It keeps nothing between rounds, so any round can be repeated or resumed."""

    def rounds(self, context: TrainingContext) -> int:
        """The most that it takes. By default it fine-tunes the shared model for `fair-rounds`."""
        return int(context.settings.get("fair-rounds", 2 * context.training.rounds))

    @abstractmethod
    def start(self, problem: Problem) -> State | MitigatedModel:
        """The first state, or the result if there is nothing to do."""

    @abstractmethod
    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        """Round `number`, from 1, with at most one round of training."""


class PostProcessor(Mitigator):
    """Fits a treatment of the shared model's outputs, in one round and without training."""

    @abstractmethod
    def fit(self, problem: Problem) -> tuple[MitigatedModel, list[Evaluation]]: ...

    def rounds(self, context: TrainingContext) -> int:
        return 1

    def start(self, problem: Problem) -> State:
        return {}

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        return self.fit(problem)


# The mitigated model's name in the run's state. Its treatment's tensors lie beside it.
MITIGATED = "mitigated"
_COUNTS, _METHOD = "counts.", "method."


@dataclass(frozen=True)
class MitigationRounds(FairnessRounds):
    """The working state holds the `shared` model's outcomes by group, and the method's arrays."""

    method: str
    shared: np.ndarray

    @property
    def stage(self) -> str:
        return self.method

    @property
    def rounds(self) -> int:
        return self._mitigator.rounds(self.server.context)

    @property
    def _mitigator(self) -> Mitigator:
        return load(MITIGATIONS[self.method].code)

    def advance(
        self, state: State, number: int, sites: Sequence[str]
    ) -> tuple[State, MitigationRound]:
        counts = unprefixed(_COUNTS, state) if number else self._count()
        outcomes = dict(zip(self.server.reporters(sites), counts["training"], strict=True))
        total = counts.get("total", counts["training"].sum(axis=0))
        problem = Problem(self.server, sites, self.shared, outcomes, total, counts["validation"])
        if number:
            found, tried = self._mitigator.step(problem, unprefixed(_METHOD, state), number)
        else:
            found, tried = self._mitigator.start(problem), [problem.baseline]
        points = [(evaluation.gap, evaluation.accuracy) for evaluation in tried]
        if not isinstance(found, MitigatedModel):
            record = MitigationRound(number=number, stage=self.stage, tried=points)
            return prefixed(_COUNTS, counts) | prefixed(_METHOD, found), record
        return {MITIGATED: found.model, **found.treatment.tensors}, MitigationRound(
            number=number,
            stage=self.stage,
            tried=points,
            is_last=True,
            aim=problem.aim,
            unsteered=problem.unconstrained_groups,
            figures=found.figures,
        )

    def _count(self) -> State:
        return {
            "validation": self.server.held_out_totals(ModelStack(self.shared[None]))[0],
            "total": self.server.training_total(self.shared),
            "training": np.array(list(self.server.training_outcomes(self.shared).values())),
        }
