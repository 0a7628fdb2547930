"""The shapes of the built-in network, and where each tensor lies in its flat vector.

The built-in linear model and MLP.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema, TaskName
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.model import LocalRound, LocalTrainer, ModelSpec, SgdModel, StepModifiers
from fedmerit.models.network import sgd_loops

_WIDEST_EMBEDDING = 32


@dataclass(frozen=True)
class Architecture:
    """Hashable, so that every site with the same model shares one compilation.

    An MLP embeds a column of k categories in ceil(k/2) dimensions (Berdoz et al. 2021). A linear
    model instead adds one weight a category straight to each output, which keeps it convex.
    """

    task: TaskName
    numbers: int
    embeddings: tuple[tuple[int, int], ...]
    widths: tuple[int, ...]
    activation: str
    dropout: float

    @classmethod
    def of(cls, spec: ModelSpec, schema: Schema) -> "Architecture":
        hidden, outputs = spec.hidden if spec.name == "mlp" else (), schema.target.outputs
        embeddings = tuple(
            (f.codes, min(_WIDEST_EMBEDDING, math.ceil(f.codes_seen / 2)) if hidden else outputs)
            for f in schema.categories
        )
        inputs = schema.numeric_inputs + sum(width for _, width in embeddings if hidden)
        return cls(
            task=schema.target.task,
            numbers=schema.numeric_inputs,
            embeddings=embeddings,
            widths=(inputs, *hidden, outputs),
            activation=spec.activation,
            dropout=spec.dropout,
        )

    @property
    def is_linear(self) -> bool:
        return len(self.widths) == 2

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            f"embedding.{index}": shape for index, shape in enumerate(self.embeddings)
        }
        for index, (inputs, outputs) in enumerate(pairwise(self.widths)):
            shapes[f"layer.{index}.weight"] = (inputs, outputs)
            shapes[f"layer.{index}.bias"] = (outputs,)
        return shapes

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def split(self, vector: Any) -> dict[str, Any]:
        """Views of a NumPy or JAX vector, by name."""
        tensors, start = {}, 0
        for name, shape in self.shapes.items():
            tensors[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return tensors


_PRODUCTS_A_STEP = 4_000 * 32
_GRADIENT_BATCH = 256


class Network(SgdModel):
    def __init__(self, spec: ModelSpec, schema: Schema) -> None:
        self._spec, self._schema = spec, schema
        self._shape = Architecture.of(spec, schema)
        self._layout = _layout(self._shape)
        self.size, self.has_statistics = self._shape.size, False

    def step_cost(self, batch_size: int) -> float:
        return max(1, self.size * batch_size / _PRODUCTS_A_STEP)

    def initial(self) -> np.ndarray:
        random, vector = stream(self._spec.seed, "initial model"), np.zeros(self.size, np.float32)
        tensors, last = self.tensors(vector), len(self._shape.widths) - 2
        kaiming = self._spec.init == "kaiming"
        for index, feature in enumerate(() if self._shape.is_linear else self._schema.categories):
            # Gaps and unseen categories start at zero, and so stay neutral if never trained.
            named = tensors[f"embedding.{index}"][: len(feature.categories)]
            named[:] = random.normal(0, 1 if kaiming else named.shape[1] ** -0.5, named.shape)
        for index in range(last + kaiming):
            weight = tensors[f"layer.{index}.weight"]
            gain = 2 if kaiming or self._spec.activation == "relu" else 1
            weight[:] = random.normal(0, math.sqrt(gain / max(len(weight), 1)), weight.shape)
        if not kaiming:
            tensors[f"layer.{last}.bias"][:] = TASKS[self._schema.target.task].chance_outputs(
                self._schema.target
            )
        return vector

    def trainable(self) -> np.ndarray:
        return np.ones(self.size, bool)

    def trainer(self, rows: Rows, work: LocalRound) -> LocalTrainer:
        batches = _batches(rows, work.batches)
        if self._shape.dropout:
            # Drawn once for the whole stack, which is much cheaper than inside each step.
            units = (*work.batches.shape, sum(self._shape.widths[1:-1]))
            draws = np.random.default_rng(work.noise_seed).integers(
                2**16, size=units, dtype=np.uint16
            )
            kept = draws >= round(self._shape.dropout * (2**16 - 1))
            batches = batches._replace(kept=kept, dropout=float(self._shape.dropout))

        def train(
            models: np.ndarray, modifiers: StepModifiers | None
        ) -> tuple[np.ndarray, np.ndarray]:
            trained = np.array(models, np.float32, order="C")
            steps = _steps(work, modifiers, len(models))
            return trained, sgd_loops.train(self._layout, trained, batches, steps)

        return train

    def predictor(self, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        inputs = _inputs(rows)
        return lambda models: sgd_loops.predict(self._layout, _plain(models), *inputs)

    def gradients(self, rows: Rows, models: np.ndarray, direction: np.ndarray | None) -> np.ndarray:
        if direction is None:
            return sgd_loops.gradient_sums(
                self._layout, _plain(models), _in_order(rows, _GRADIENT_BATCH), np.inf
            ) / len(rows)
        from fedmerit.models.network import kernels

        return kernels.curvatures(self._shape, rows, models, direction)

    def clipped_gradient(self, rows: Rows, vector: np.ndarray, clip: float) -> np.ndarray:
        return sgd_loops.gradient_sums(
            self._layout, _plain(vector[None]), _in_order(rows, 1), float(clip)
        )[0]

    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        return self._shape.split(vector)

    def vector(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([tensors[name].ravel() for name in self._shape.shapes])


def _layout(shape: Architecture) -> sgd_loops.Layout:
    starts = np.cumsum([0, *map(math.prod, shape.shapes.values())])
    embeddings = [(starts[column], width) for column, (_, width) in enumerate(shape.embeddings)]
    weights, biases = starts[len(embeddings) : -1].reshape(-1, 2).T
    layers = weights, (shape.numbers, *shape.widths[1:-1]), shape.widths[1:], biases
    return sgd_loops.Layout(
        np.array(embeddings, np.int64).reshape(-1, 2),
        np.array(layers, np.int64).T.copy(),
        ("binary", "multiclass", "regression").index(shape.task),
        shape.activation == "relu",
    )


def _plain(array: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Each other type, order or read-only flag would cost a compilation of its own."""
    is_plain = array.dtype == dtype and array.flags.c_contiguous and array.flags.writeable
    return array if is_plain else np.array(array, dtype, order="C")


def _inputs(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return _plain(rows.numbers), _plain(rows.codes, np.int32)


def _batches(rows: Rows, order: np.ndarray) -> sgd_loops.Batches:
    terms = np.zeros((0, 3), np.float32) if rows.terms is None else _plain(rows.terms)
    arrays = *_inputs(rows), _plain(rows.targets), terms, _plain(order, np.int64)
    return sgd_loops.Batches(*arrays, np.zeros((1, 0, 0), bool), 0.0)


def _in_order(rows: Rows, size: int) -> sgd_loops.Batches:
    size = max(1, min(size, len(rows)))
    order = np.append(np.arange(len(rows)), np.full(-len(rows) % size, -1))
    return _batches(rows, order.reshape(-1, size))


def _steps(work: LocalRound, modifiers: StepModifiers | None, models: int) -> sgd_loops.Steps:
    ones, absent = np.ones(models, np.float32), np.zeros((models, 0), np.float32)
    own = modifiers or StepModifiers.model_construct(rate_scales=ones, proximal_weights=ones)
    with np.errstate(over="ignore"):
        rates = np.float32(work.learning_rate) * _plain(own.rate_scales)
    return sgd_loops.Steps(
        rates,
        float(work.clip or 0),
        float(work.decay),
        _plain(own.proximal_weights),
        absent if own.anchors is None else _plain(own.anchors),
        absent if own.corrections is None else _plain(own.corrections),
    )
