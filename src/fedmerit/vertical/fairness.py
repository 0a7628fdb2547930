"""Vertical fairness (Liu et al. 2021): the label holder counts by group, and weights its gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.numpy

from fedmerit.analysis import Loop
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.analysis import is_audited, mitigate_and_audit
from fedmerit.fairness.mitigator import MITIGATED
from fedmerit.fairness.queries import Count, CountKind
from fedmerit.fairness.records import Outcomes, flat
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import FairnessSettings
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.vertical.queries import PartyOperation
from fedmerit.vertical.rounds import VerticalRounds


@dataclass(frozen=True)
class VerticalFairnessServer(FairnessServer):
    """A model is here the parties' sealed weights, as bytes.

    Under encryption the label holder sees no training row's score. So a mitigation steers by one half
    of the held-out rows, and the other half judges it.
    """

    trainer: VerticalRounds

    @classmethod
    def of(cls, trainer: VerticalRounds, fairness: FairnessSettings) -> "VerticalFairnessServer":
        schema = trainer.stored.parties[trainer.roles.label_holder]
        return cls(trainer.context, fairness, schema, packed(trainer.start()[0]), trainer)

    @property
    def sensitive_inputs(self) -> tuple[str, ...]:
        stored = self.trainer.stored
        return tuple(
            grouping.name
            for party, grouping in stored.groupings
            if grouping.key in {feature.key for feature in stored.parties[party].features}
        )

    def by_site(
        self,
        kind: CountKind,
        model: np.ndarray,
        shape: tuple[int, ...],
        treatment: Treatment | None = None,
    ) -> dict[str, np.ndarray]:
        request = Count(kind=kind, models=np.zeros(1, int), rows="training", shape=shape)
        if self._halves:
            request = request.model_copy(update={"rows": "validation", "half": 0})
        return {self.trainer.roles.label_holder: self._count(model, request)}

    def held_out(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None = None
    ) -> dict[str, np.ndarray]:
        if kind == "consistency":
            return {}  # No party has all the columns by which people are alike.
        return {COORDINATOR: self._held_out_sums(kind, models.shared[0], 1)}

    def coalition_outcomes(self, model: np.ndarray) -> list[Outcomes]:
        if "retraining" not in self.plan.designs:
            return []
        return list(map(flat, self._held_out_sums("outcomes", model, len(self.plan.trained_masks))))

    def _held_out_sums(self, kind: CountKind, model: np.ndarray, coalitions: int) -> np.ndarray:
        request = Count(
            kind=kind,
            models=np.arange(coalitions),
            rows="validation",
            shape=self.shape(kind, coalitions),
            outcome=self.outcome.value,
            half=1 if self._halves else None,
        )
        return self._count(model, request)

    @property
    def _halves(self) -> bool:
        return bool(self.fairness.fair) and self.trainer.roles.protocol in ENCRYPTED

    def metrics(self, model: np.ndarray, treatment: Treatment) -> dict[str, dict[Metric, float]]:
        self.trainer.router.state = unpacked(model)
        return self.trainer.metrics(self.trainer.score(self.trainer.masks[:1]))

    def train_round(
        self,
        sites: Sequence[str],
        model: np.ndarray,
        number: int,
        rounds: int,
        treatment: Treatment | Mapping[str, Treatment],
        weights: Mapping[str, float] | None = None,
    ) -> np.ndarray:
        assert isinstance(treatment, Treatment)
        self.trainer.router.state = unpacked(model)
        base = PartyOperation(coalitions=self.trainer.masks[:1], treatment=treatment)
        self.trainer.train(base, number, rounds)
        return packed(self.trainer.router.state)

    def _count(self, model: np.ndarray, count: Count) -> np.ndarray:
        self.trainer.router.state = unpacked(model)
        masks = self.trainer.masks[: len(count.models)]
        reply = self.trainer.judge(PartyOperation(operation="count", coalitions=masks, count=count))
        if count.rows == "validation" and "rounded_to" in reply.arrays:
            self._note_rounding(COORDINATOR, int(reply.numbers("rounded_to", 1)[0]))
        return reply.numbers("sums", *count.shape)


def with_fairness(loop: Loop, trainer: VerticalRounds, fairness: FairnessSettings) -> State:
    """Do what the ledger lacks of the mitigation and audit, and return the parties' weights to save."""
    if not is_audited(loop):
        server, model = VerticalFairnessServer.of(trainer, fairness), packed(loop.state)

        def outcomes(chosen: Any) -> list[Outcomes]:
            return replace(server, chosen=chosen).coalition_outcomes(model)

        mitigate_and_audit(loop, server, ModelStack(model[None]), outcomes)
    return unpacked(loop.state[MITIGATED]) if MITIGATED in loop.state else loop.state


def packed(state: State) -> np.ndarray:
    weights = {name: array for name, array in state.items() if name.startswith("party.")}
    return np.frombuffer(safetensors.numpy.save(weights), np.uint8)


def unpacked(model: np.ndarray) -> State:
    return safetensors.numpy.load(model.tobytes())
