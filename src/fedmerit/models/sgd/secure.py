"""Rounds of SGD under secure aggregation, in which only the total of the updates is seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmerit.federation.coordinator.secure_aggregation import Totals
from fedmerit.federation.model import Model, StepModifiers
from fedmerit.federation.queries.learning import Train
from fedmerit.models.training.records import Round, State
from fedmerit.models.training.trainer import Observer, Trainer, TrainingContext


@dataclass(frozen=True)
class SecureRounds(Trainer):
    context: TrainingContext
    totals: Totals
    model: Model

    @cached_property
    def _observer(self) -> Observer:
        return self.context.observer(self.context, [self.model.size])

    def start(self) -> tuple[State, Round]:
        initial = self.model.initial()
        return {"models": initial[None]}, Round(number=0, model=self._observer.start(initial)[1])

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        context, start, number = self.context, state["models"], len(past)
        proximal = np.array([context.settings.get("mu", 0)], np.float32)
        modifiers = (
            StepModifiers(
                rate_scales=np.ones(1, np.float32), proximal_weights=proximal, anchors=start
            )
            if proximal
            else None
        )
        request = Train(models=start, step=context.step(number), modifiers=modifiers)
        step, shares = self.totals.mean_update(
            request, context.weights, context.normalisation(request.step)
        )
        models = (start + step).astype(np.float32)
        fields = self._observer.measure_total(start[0], step, shares, number == self.rounds)
        return {"models": models}, Round(number=number, attended=tuple(shares), **fields)

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return self.model.tensors(state["models"][0])
