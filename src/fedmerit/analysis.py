"""An analysis: what it asks of a run, its records, its results and its report section, behind one object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from fedmerit.core.options import Options
from fedmerit.core.registry import Choice
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.model import Model
from fedmerit.models.family import Family, Feature
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Plan, Record, State
from fedmerit.models.training.trainer import Algorithm, Entry, Trainer, TrainingContext

Tensors = dict[str, np.ndarray]
Outcome = TypeVar("Outcome")


class Loop(Protocol):
    """The one round loop, over a run's ledger and checkpointed state."""

    @property
    def records(self) -> Sequence[Record]: ...

    @property
    def state(self) -> State: ...

    def commit(self, record: Record, state: State | None = None) -> None: ...

    def status(self, message: str) -> None: ...

    def run(
        self, algorithm: Algorithm[Entry], title: str, participation: float = 1, seed: int = 0
    ) -> list[Entry]: ...

    def attempt(self, work: Callable[[], Outcome]) -> Outcome: ...


class Session(ABC):
    """A horizontal run under way. It may be resumed, so each step first looks for its record.

    `trainer` and `tensors` are set once the model is trained. The last `tensors` are delivered, and
    `other_models` are stored beside them, each in the folder of its name. A run that `is_trial`
    delivers nothing.
    """

    options: Options
    federation: Federation
    profiles: Mapping[str, Profile]
    plan: Plan
    loop: Loop
    family: Family
    stored: StoredSchema
    model: Model
    trainer: Trainer
    tensors: Tensors
    other_models: dict[str, Tensors]
    choices: Sequence[Choice]
    is_trial: bool

    @abstractmethod
    def make_trainer(self, stored: StoredSchema, context: TrainingContext) -> Trainer: ...

    @abstractmethod
    def use_every_row(self, stored: StoredSchema) -> None:
        """From now on the sites train on their held-out rows too."""


class Analysis(Feature):
    """Registered in `runs.registry.ANALYSES`, or as an entry point of `fedmerit.analyses`.

    A horizontal run calls each step, in the order below.
    An analysis that was not asked for does nothing.
    """

    # The kinds of entry that it writes in the ledger.
    records: ClassVar[tuple[type[Record], ...]] = ()

    def before_training(self, run: Session) -> None: ...

    def after_training(self, run: Session) -> None: ...

    def after_baselines(self, run: Session) -> None:
        """The model is judged, so the held-out rows may now be used up. A trial ends before this."""

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        """From the ledger alone."""
