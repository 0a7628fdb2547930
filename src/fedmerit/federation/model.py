"""What a model must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.encoding import Rows


class ModelSpec(Frozen):
    """
    Attributes:
        family: Of a glm, where it is not that of the task.
        sites: Those that get an intercept of their own.
        folds: The model is also fitted without each of this many folds, to score every row.
        trees, depth: The most that a boosted model has.
    """

    name: str
    seed: int = 0
    hidden: tuple[PositiveInt, ...] = ()
    activation: Literal["relu", "tanh"] = "relu"
    dropout: float = Field(default=0.0, ge=0, lt=1)
    init: Literal["base-rate", "kaiming"] = "base-rate"
    family: Literal["poisson"] | None = None
    sites: tuple[str, ...] = ()
    folds: int = Field(default=0, ge=0, le=20)
    trees: int = Field(default=0, ge=0)
    depth: int = Field(default=1, ge=1, le=12)


class StepModifiers(Frozen):
    """What an algorithm adds to the local step of each of K models.

    y <- y - rate_scale * rate * (clipped gradient + proximal * (y - anchor) + correction)
    """

    rate_scales: np.ndarray
    proximal_weights: np.ndarray
    anchors: np.ndarray | None = None
    corrections: np.ndarray | None = None

    def part(self, rows: slice) -> "StepModifiers":
        return StepModifiers(**{name: array[rows] for name, array in self if array is not None})

    def fits(self, models: np.ndarray) -> bool:
        shapes = dict.fromkeys(("rate_scales", "proximal_weights"), models.shape[:1])
        return all(a is None or are_parameters(a, shapes.get(n, models.shape)) for n, a in self)


# From `[K, P]` models to trained ones and their mean training losses.
LocalTrainer = Callable[[np.ndarray, StepModifiers | None], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class LocalRound:
    """One site's work in one round, the same for every model that it trains.

    Attributes:
        batches: Row indices, `[steps, batch size]`; -1 pads an epoch's last batch.
        clip: The largest gradient norm that a step may use.
        noise_seed: Seeds dropout.
        decay: The L2 penalty on the built-in MLP's weights and embeddings.
    """

    batches: np.ndarray
    learning_rate: float
    clip: float | None
    noise_seed: int
    decay: float = 0


class Model(ABC):
    """Its parameters are one flat vector of `size` numbers of type `dtype`, as are its inputs."""

    size: int
    dtype: type = np.float32
    # Whether the vector holds running statistics, which are not trained and do not add up.
    has_statistics = False

    @abstractmethod
    def initial(self) -> np.ndarray:
        """The starting parameters, `[P]`."""

    @abstractmethod
    def predictor(self, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        """A thread-safe map from `[K, P]` models to raw outputs, `[K, rows, outputs]`."""

    @abstractmethod
    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """The parameters by name, for saving."""

    @abstractmethod
    def vector(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        """The inverse of `tensors`."""

    @abstractmethod
    def step_cost(self, rows: int) -> float:
        """The work of one step on that many rows, in SGD steps of a small compiled model."""

    def label_problem(self, targets: np.ndarray) -> tuple[np.ndarray, str] | None:
        """The rows whose label it cannot learn, and why."""
        return None


class SgdModel(Model):
    """A model that sites train by local gradient steps."""

    @abstractmethod
    def trainable(self) -> np.ndarray:
        """Which of the `[P]` entries gradients move."""

    def tied(self, vector: np.ndarray) -> np.ndarray:
        """The vector with every copy of a shared parameter set to the one that gradients move."""
        return vector

    @abstractmethod
    def trainer(self, rows: Rows, work: LocalRound) -> LocalTrainer:
        """It is thread-safe, and no model's result depends on the others in the stack."""

    @abstractmethod
    def gradients(self, rows: Rows, models: np.ndarray, direction: np.ndarray | None) -> np.ndarray:
        """Each model's gradient of the mean loss without dropout, or its Hessian times a direction."""

    @abstractmethod
    def clipped_gradient(self, rows: Rows, vector: np.ndarray, clip: float) -> np.ndarray:
        """The sum of each row's own gradient without dropout, cut to that length; zero if not finite."""


def layer_numbers(model: Model) -> np.ndarray:
    """Each parameter's layer, counted from the last. A layer's tensors share a name up to the last dot."""
    tensors = model.tensors(model.initial())
    owners = [name.rpartition(".")[0] for name in tensors]
    order = list(dict.fromkeys(reversed(owners)))
    return np.repeat([order.index(owner) for owner in owners], [t.size for t in tensors.values()])


def are_parameters(values: np.ndarray, shape: tuple[int, ...]) -> bool:
    return values.shape == shape and values.dtype == np.float32 and bool(np.isfinite(values).all())
