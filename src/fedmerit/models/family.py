"""A family of models: its trainer, queries, results, report section and export, behind one object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Need, Options
from fedmerit.core.registry import Choice, Method
from fedmerit.core.text import Data
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.data.schema import Schema, TaskName
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Prepared
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.export.portable import Forest, Layers
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Plan
from fedmerit.models.training.trainer import Trainer, TrainingContext

# It takes the inputs and the number of outputs, and returns a PyTorch module.
Factory = Callable[[Any, int], Any]


@dataclass
class Setup:
    """A horizontal study whose schema is agreed, and whose plan is still to be made.

    Attributes:
        choices: The study's methods and options, with what each needs and rules out.
        is_trial: Whether it only tries a candidate, and delivers nothing.
        prepare: Has the sites encode their rows by another schema.
        context: What a trainer would be given under that plan.
    """

    federation: Federation
    options: Options
    choices: Sequence[Choice]
    profiles: Mapping[str, Profile]
    stored: StoredSchema
    model: Model
    prepared: dict[str, Prepared]
    notices: list[Notice]
    is_trial: bool
    prepare: Callable[[StoredSchema], dict[str, Prepared]]
    context: Callable[[Plan], TrainingContext]


class Feature:
    """What a family and an analysis have in common.

    Attributes:
        queries: The modules that declare its queries. A real site answers no others.
        sections: Its templates in the report, by their place there.
    """

    queries: ClassVar[tuple[str, ...]] = ()
    sections: ClassVar[Mapping[int, str]] = {}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        """Refuse the study, or fix what it left to be chosen. The family does so first."""
        return plan

    def files(self, results: Data) -> dict[str, bytes]:
        """For the run folder."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Family(Method, Feature, ABC):
    """Registered in `registry.FAMILIES`, or as an entry point of `fedmerit.families`.

    Attributes:
        options: The options that only some families take, and this one does.
        tasks: For a setting that decides the task, the task of each of its values.
        permission: The entry of a site's `requests` that its training needs.
        traits: The words by which its own queries say where they are used.
        clips: Which numbers are drawn in before it sees them: none, the extreme ones, or all wild ones.
        missing_inputs: Whether it has them filled in, or learns where they go.
        method: Completes "3 coalitions will ...", unless it trains for a fixed number of rounds.
        luck: What else the seed decides in its fit, which no interval covers.
    """

    options: tuple[str, ...] = ()
    tasks: Mapping[str, Mapping[str, TaskName]] = field(default_factory=dict)

    permission: ClassVar[str] = "train"
    traits: ClassVar[tuple[str, ...]] = ()
    clips: ClassVar[Literal["none", "extreme", "wild"]] = "wild"
    missing_inputs: ClassVar[Literal["filled", "learnt"]] = "filled"
    method: ClassVar[str] = ""
    luck: ClassVar[str] = ""

    @property
    def by_sgd(self) -> bool:
        return Need.LOCAL_SGD not in self.rules_out

    def spec(self, spec: ModelSpec, options: Options, sites: Sequence[str]) -> ModelSpec:
        """With the fields that are its own. Sites approve this, and build the model from it."""
        return spec

    @abstractmethod
    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model: ...

    def prepare(self, setup: Setup) -> None:
        """Before planning: refuse the study, add notices, or narrow its schema."""

    @abstractmethod
    def cost(self, setup: Setup, plan: Plan) -> float:
        """Of training one model on all sites, in the units of `Model.step_cost`."""

    def coalition_limits(self, setup: Setup) -> tuple[str, str]:
        """Why it cannot be fitted without some of the sites, and else how such fits differ."""
        reason = self.rules_out.get(Need.COALITION_MODELS)
        return f"is not possible, as the model {reason}" if reason else "", ""

    def unsafe_columns(self, federation: Federation, model: Any) -> np.ndarray | None:
        """The design's columns that another total over all rows must leave out, beside its own totals."""
        return None

    @abstractmethod
    def trainer(self, context: TrainingContext, model: Any) -> Trainer: ...

    def finishes(self, options: Options) -> bool:
        """Whether `finish` makes the delivered model from the judged one, with or without `--refit`."""
        return False

    def finish(
        self, context: TrainingContext, model: Any, judged: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], Frozen]:
        """The tensors that take the place of the `judged` ones, and the summary that is delivered."""
        raise NotImplementedError

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        """From its trainer's `Round.summary`. After a refit, the delivered model is not the judged one."""

    def show(self, results: Data) -> None:
        """Print its part of the closing summary."""

    def portable(
        self, model: Any, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Layers | Forest:
        """The model in a form that every export format starts from."""
        raise InputError(
            f"{quoted(stored.model.name)} has no export format. Use `fedmerit predict`."
        )


class UnsuitedError(InputError):
    """The study cannot be planned with this model. Nothing is stored yet, and another model may do."""


class TooFewCasesError(UnsuitedError):
    """The rows suffice for the study, but perhaps not for a further split of them."""
