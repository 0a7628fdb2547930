"""What the families have in common that fit every coalition from statistics summed over its sites."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

import numpy as np

from fedmerit.core.frozen import Frozen
from fedmerit.federation.averaging import LocalModels
from fedmerit.federation.model import Model
from fedmerit.models.family import Family, Setup
from fedmerit.models.training.records import Plan, Round, State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import Trainer, TrainingContext

Fitted = TypeVar("Fitted", bound=Model)


class SummedFamily(Family):
    usual_steps: ClassVar[int]

    def cost(self, setup: Setup, plan: Plan) -> float:
        steps = (setup.model.step_cost(own.rows_train) for own in plan.sites.values())
        return self.usual_steps * sum(steps)


class SummedRounds(Trainer, Generic[Fitted]):
    """It ends with the round that has a summary of the model, so the study's rounds are only a limit."""

    def __init__(self, context: TrainingContext, model: Fitted) -> None:
        self.context, self.federation, self.model = context, context.federation, model
        sites = np.array(list(context.plan.sites), object)
        self.coalitions = [list(sites[mask]) for mask in context.plan.trained_masks]
        self.observer = context.observer(context, [model.size])

    @abstractmethod
    def first_state(self) -> State: ...

    @abstractmethod
    def models(self, state: State) -> np.ndarray:
        """One for each coalition. A further one stands for all sites among them."""

    def is_done(self, state: State, past: Sequence[Round]) -> bool:
        return bool(past) and past[-1].summary is not None

    def start(self) -> tuple[State, Round]:
        state = self.first_state()
        measured, metrics = self.observer.start(self.model.initial())
        return measured | state, Round(number=0, model=metrics)

    def recorded(
        self,
        start: np.ndarray,
        state: State,
        past: Sequence[Round],
        sites: Sequence[str],
        summary: Frozen | None,
        idle: set[str],
    ) -> tuple[State, Round]:
        """The round that led from the model `start` to this state, scored and measured."""
        updates = LocalModels(len(past), start, {}, self.context.weights)
        models, further = np.split(self.models(state), [len(self.coalitions)])
        whole, is_last = further if len(further) else None, summary is not None
        state, fields = self.observer.measure(
            state, ModelStack(models), updates, {}, past, is_last, whole
        )
        return state, Round(
            number=len(past),
            attended=tuple(self.present(sites)),
            unchanged=tuple(sorted(idle)),
            summary=summary.model_dump() if summary else None,
            **fields,
        )

    def present(self, sites: Sequence[str]) -> list[str]:
        return [site for site in sites if site not in self.federation.lost]

    def scored_sites(self) -> list[str]:
        """Those whose model, trained alone, has rows left to judge it."""
        plan = self.context.plan.without(self.federation.lost)
        return self.present([site for site in plan.sites if plan.scorer_of(site) in plan.scorers])

    def coalition_models(self, state: State) -> ModelStack | None:
        if "retraining" not in self.context.plan.designs:
            return None
        return ModelStack(self.models(state)[: len(self.coalitions)])

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return self.model.tensors(self.models(state)[0])
