"""What every way of training is given.

The algorithm that trains a run's model, and what the rest of the run needs of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Event
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from fedmerit.core.options import Options
from fedmerit.core.registry import Settings
from fedmerit.federation.averaging import LocalModels, Normalisation
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Step
from fedmerit.models.training.records import Alone, Plan, Record, Round, RoundRecord, State
from fedmerit.models.training.scoring import Metrics, ModelStack, Scoring
from fedmerit.models.training.settings import CLIP, TrainingSettings, learning_rate, settling

# Clipping each row shortens a step, and batches are large.
_PRIVATE_RATE_SCALE = 5
_MOST_RATE_SCALE, _ENOUGH_STEPS = 4, 40


@dataclass(frozen=True)
class TrainingContext:
    """
    Attributes:
        settings: What `--set` and the defaults give the chosen methods.
        observer: Makes one, given the sizes of the model's layers.
        with_alone: Whether `alone` will follow the rounds, if the study's protection allows it.
    """

    federation: Federation
    plan: Plan
    training: TrainingSettings
    options: Options
    settings: Settings
    observer: Callable[["TrainingContext", list[int]], "Observer"]
    repeat: int = 0
    with_alone: bool = False

    @cached_property
    def weights(self) -> dict[str, float]:
        """Each site's weight in an average of models."""
        by_size = self.training.weighting == "size"
        return {s: float(rows.rows_train if by_size else 1) for s, rows in self.plan.sites.items()}

    @property
    def personal_rate_scale(self) -> float:
        """A site's own layers learn from its own steps alone, and a small site takes few."""
        if self.training.learning_rate is not None:
            return 1
        steps = max(self.step(1).steps(rows.rows_train) for rows in self.plan.sites.values())
        return min(_MOST_RATE_SCALE, max(1, _ENOUGH_STEPS / steps))

    def step(self, number: int, rounds: int | None = None) -> Step:
        """The local step at that place in a schedule of `rounds`. A second phase starts it again."""
        training, rounds = self.training, rounds or self.training.rounds
        position = (number - rounds, training.second_phase) if number > rounds else (number, rounds)
        private = bool(self.plan.noises) and training.learning_rate is None
        step = Step(
            round=number,
            repeat=self.repeat,
            learning_rate=learning_rate(training.learning_rate, *position)
            * (_PRIVATE_RATE_SCALE if private else 1),
            epochs=self.plan.epochs or 1,
            batch_size=training.batch_size,
            clip=CLIP if training.learning_rate is None else None,
            decay=self.plan.decay,
        )
        settles = self._normalises and training.learning_rate is None and not private
        return step.model_copy(update=settling(*position)) if settles else step

    def normalisation(self, step: Step) -> Normalisation | None:
        if not self._normalises:
            return None
        rows = {site: own.rows_train for site, own in self.plan.sites.items()}
        reaches = {site: step.steps(count) * step.rate(count) for site, count in rows.items()}
        return Normalisation(reaches, damped=self.training.learning_rate is None)

    @property
    def _normalises(self) -> bool:
        return self.training.algorithm_entry.normalises


Entry = TypeVar("Entry", bound=RoundRecord)


class Algorithm(ABC, Generic[Entry]):
    """Steps over explicit state. It keeps nothing itself, so any step can be repeated or resumed.

    `past` is always its own earlier records, and `state` the run's arrays, by name.
    """

    @property
    @abstractmethod
    def rounds(self) -> int:
        """The most rounds that it takes."""

    @abstractmethod
    def owns(self, record: Record) -> bool:
        """Whether one of its steps made this record."""

    @abstractmethod
    def step(
        self, state: State, past: Sequence[Entry], sites: Sequence[str]
    ) -> tuple[State, Entry]:
        """Ask the attending `sites` and aggregate: the next state, and the round's record."""

    def is_done(self, state: State, past: Sequence[Entry]) -> bool:
        return bool(past) and past[-1].number >= self.rounds

    def spending(self, past: Sequence[Entry], records: Sequence[Record]) -> Record | None:
        """Privacy that the next step spends. It is written first, since a lost reply still counts."""
        return None


# The state's row for each site, once a scheme of model rewards has run.
REWARDED = "reward.models"


class Observer(Protocol):
    """Scores each round's models, and values the sites on them. It never changes the training.

    What it measures is the next state, and the round's fields for the ledger.
    """

    scoring: Scoring

    def start(self, initial: np.ndarray) -> tuple[State, Metrics]: ...

    def measure(
        self,
        before: State,
        models: ModelStack,
        updates: LocalModels,
        losses: Mapping[str, float],
        past: Sequence[Round],
        is_last: bool,
        whole: np.ndarray | None = None,
    ) -> tuple[State, dict[str, Any]]:
        """`whole` stands for all sites among the coalitions, if the shared model is unlike those."""

    def measure_total(
        self, start: np.ndarray, step: np.ndarray, shares: Mapping[str, float], is_last: bool
    ) -> dict[str, Any]:
        """A round of which only the total `step` is seen."""


class Trainer(Algorithm[Round]):
    """Round 0 scores the initial model."""

    context: TrainingContext

    @abstractmethod
    def start(self) -> tuple[State, Round]: ...

    @abstractmethod
    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]: ...

    @abstractmethod
    def tensors(self, state: State) -> dict[str, np.ndarray]:
        """What model.safetensors holds."""

    def alone(self, state: State) -> Alone:
        """Each site's score with a model that it trains by itself, where that can be known."""
        return Alone(utilities={})

    def refit_settings(self, state: State) -> Settings:
        """What this training found out, and a fit on every row must keep."""
        return {}

    def pooled(self, state: State, abandoned: Event) -> np.ndarray | None:
        """The `[1, P]` model of the simulated site that has all rows. It runs in a thread."""
        return None

    def coalition_models(self, state: State) -> ModelStack | None:
        """The model of every retrained coalition, everyone's first."""
        return None

    @property
    def rounds(self) -> int:
        return self.context.training.rounds + self.context.training.second_phase

    def owns(self, record: Record) -> bool:
        return isinstance(record, Round) and record.repeat == self.context.repeat

    def step(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        state, record = self.train_round(state, past, sites) if past else self.start()
        return state, record.model_copy(update={"repeat": self.context.repeat})
