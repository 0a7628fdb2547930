"""A mitigation method as an algorithm of the round loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from fedmerit.fairness.mitigation.base import MitigatedModel, Mitigator
from fedmerit.fairness.mitigation.problem import Problem
from fedmerit.fairness.registry import MITIGATIONS
from fedmerit.fairness.rounds import FairnessRounds, prefixed, unprefixed
from fedmerit.ledger.fairness_records import MitigationRound
from fedmerit.ledger.records import State
from fedmerit.training.scoring import ModelStack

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
        module, _, attribute = MITIGATIONS[self.method].code.partition(".")
        return getattr(import_module(f"{__package__}.{module}"), attribute)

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
