"""The built-in linear model and MLP, as one flat vector.

An MLP embeds a column of k categories in ceil(k/2) dimensions (Berdoz et al. 2021). A linear model
instead adds one weight a category straight to each output, which keeps it convex.
"""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.core.runtime import OnUse
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.model import LocalRound, LocalTrainer, ModelSpec, SgdModel, StepModifiers
from fedmerit.models.export.portable import Affine, Layers

if TYPE_CHECKING:
    from fedmerit.models.network import sgd_loops
else:
    # A check builds a network, and runs none.
    sgd_loops = OnUse("fedmerit.models.network.sgd_loops")

_WIDEST_EMBEDDING = 32
_PRODUCTS_A_STEP = 4_000 * 32
_GRADIENT_BATCH, _CURVATURE_BATCH = 256, 2048
# No difference is taken, so the step can be too short for anything but the derivative to show.
_COMPLEX_STEP = 2.0**-32
Layer = tuple[np.ndarray, np.ndarray]


class Network(SgdModel):
    def __init__(self, spec: ModelSpec, schema: Schema) -> None:
        self._spec, self._schema, outputs = spec, schema, schema.target.outputs
        self._hidden = hidden = spec.hidden if spec.name == "mlp" else ()
        self._embedded = [
            min(_WIDEST_EMBEDDING, math.ceil(feature.codes_seen / 2)) if hidden else outputs
            for feature in schema.categories
        ]
        self._shapes: dict[str, tuple[int, ...]] = {
            f"embedding.{index}": (schema.categories[index].codes, width)
            for index, width in enumerate(self._embedded)
        }
        inputs = schema.numeric_inputs + (sum(self._embedded) if hidden else 0)
        for index, shape in enumerate(pairwise((inputs, *hidden, outputs))):
            self._shapes |= {f"layer.{index}.weight": shape, f"layer.{index}.bias": shape[1:]}
        self._starts = np.cumsum([0, *map(math.prod, self._shapes.values())])
        self.size = int(self._starts[-1])

    @cached_property
    def _layout(self) -> "sgd_loops.Layout":
        schema, hidden, outputs = self._schema, self._hidden, self._schema.target.outputs
        weights, biases = self._starts[len(self._embedded) : -1].reshape(-1, 2).T
        layers = weights, (schema.numeric_inputs, *hidden), (*hidden, outputs), biases
        return sgd_loops.Layout(
            np.array([self._starts[: len(self._embedded)], self._embedded], np.int64).T.copy(),
            np.array(layers, np.int64).T.copy(),
            ("binary", "multiclass", "regression").index(schema.target.task),
            self._spec.activation == "relu",
        )

    def step_cost(self, batch_size: int) -> float:
        return max(1, self.size * batch_size / _PRODUCTS_A_STEP)

    def initial(self) -> np.ndarray:
        random, vector = stream(self._spec.seed, "initial model"), np.zeros(self.size, np.float32)
        (embeddings, layers), target = self._parts(vector), self._schema.target
        kaiming = self._spec.init == "kaiming"
        for index, feature in enumerate(self._schema.categories if self._hidden else ()):
            # Missing and unseen categories start at zero, and so stay neutral if never trained.
            named = embeddings[index][: len(feature.categories)]
            named[:] = random.normal(0, 1 if kaiming else named.shape[1] ** -0.5, named.shape)
        gain = 2 if kaiming or self._spec.activation == "relu" else 1
        for weight, _ in layers if kaiming else layers[:-1]:
            weight[:] = random.normal(0, math.sqrt(gain / max(len(weight), 1)), weight.shape)
        if not kaiming:
            vector[-target.outputs :] = TASKS[target.task].chance_outputs(target)
        return vector

    def trainable(self) -> np.ndarray:
        return np.ones(self.size, bool)

    def trainer(self, rows: Rows, work: LocalRound) -> LocalTrainer:
        batches = _batches(rows, work.batches)
        if dropout := float(self._spec.dropout):
            # Drawn once for the whole stack, which is much cheaper than inside each step.
            random = np.random.default_rng(work.noise_seed)
            units = (*work.batches.shape, sum(self._hidden))
            kept = random.integers(2**16, size=units, dtype=np.uint16) >= round(dropout * 0xFFFF)
            batches = batches._replace(kept=kept, dropout=dropout)

        def train(models: np.ndarray, modifiers: StepModifiers | None) -> tuple[Any, Any]:
            trained = np.array(models, np.float32, order="C")
            steps = _steps(work, modifiers, len(models))
            return trained, sgd_loops.train(self._layout, trained, batches, steps)

        return train

    def predictor(self, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        inputs = _inputs(rows)
        return lambda models: sgd_loops.predict(self._layout, _plain(models), *inputs)

    def gradients(self, rows: Rows, models: np.ndarray, direction: np.ndarray | None) -> np.ndarray:
        if direction is None:
            batches = _in_order(rows, _GRADIENT_BATCH)
            sums = sgd_loops.gradient_sums(self._layout, _plain(models), batches, np.inf)
            return sums / len(rows)
        # The complex step: the gradient at w + ihv has the imaginary part h Hv.
        nudged = (models + 1j * _COMPLEX_STEP * direction).astype(np.complex64)
        sums = np.zeros(models.shape)
        for start in range(0, len(rows), _CURVATURE_BATCH):
            batch = rows.take(slice(start, start + _CURVATURE_BATCH))
            sums += [self._gradient_sum(batch, vector).imag for vector in nudged]
        return sums / _COMPLEX_STEP / len(rows)

    def clipped_gradient(self, rows: Rows, vector: np.ndarray, clip: float) -> np.ndarray:
        models = _plain(vector[None])
        return sgd_loops.gradient_sums(self._layout, models, _in_order(rows, 1), float(clip))[0]

    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        places = zip(self._shapes.items(), pairwise(self._starts), strict=True)
        return {name: vector[start:end].reshape(shape) for (name, shape), (start, end) in places}

    def vector(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([tensors[name].ravel() for name in self._shapes])

    def folded(self, vector: np.ndarray) -> Layers:
        """The same function, with each embedding multiplied into the first layer."""
        tables, ((weight, bias), *later) = self._parts(vector)
        by_numbers, *blocks = self._by_column(weight, self._embedded)
        if later:
            tables = list(map(np.matmul, tables, blocks))
        return Layers(Affine(bias, by_numbers, tables), later, self._spec.activation)

    def _parts(self, vector: np.ndarray) -> tuple[list[np.ndarray], list[Layer]]:
        """Views of the embeddings, and of each layer's weights and biases."""
        tensors, count = list(self.tensors(vector).values()), len(self._embedded)
        return tensors[:count], list(zip(tensors[count::2], tensors[count + 1 :: 2], strict=True))

    def _by_column(self, matrix: np.ndarray, heights: list[int]) -> list[np.ndarray]:
        """The numbers' rows, and then those of each column of categories."""
        return np.split(matrix, np.cumsum([self._schema.numeric_inputs, *heights])[:-1])

    def _gradient_sum(self, rows: Rows, vector: np.ndarray) -> np.ndarray:
        """At a complex64 vector, which the compiled loops do not take."""
        from fedmerit.models.network import backprop

        model, design = self.folded(vector), backprop.design_matrix(rows, self._schema, np.float32)
        first = _times(design, np.vstack([model.first.numbers, *model.first.categories]))
        first += model.first.intercept
        *inputs, outputs = backprop.forward(model.later, model.activation, first)
        slopes = backprop.loss_slopes(self._schema.target.task, outputs, rows)
        slopes, by_later = backprop.backward(model.later, model.activation, inputs, slopes)
        embeddings, ((weight, _), *_) = self._parts(vector)
        by_weight, *by_tables = self._by_column(_times(design.T, slopes), [*map(len, embeddings)])
        if model.later:
            blocks = self._by_column(weight, self._embedded)[1:]
            by_blocks = [table.T @ own for table, own in zip(embeddings, by_tables, strict=True)]
            by_weight = np.vstack([by_weight, *by_blocks])
            by_tables = [own @ block.T for own, block in zip(by_tables, blocks, strict=True)]
        parts = *by_tables, by_weight, slopes.sum(axis=0), *chain(*by_later)
        return np.concatenate([part.ravel() for part in parts])


def _times(real: Any, matrix: np.ndarray) -> np.ndarray:
    """With a complex matrix, at half the cost of making both complex."""
    return (real @ matrix.view(np.float32)).view(np.complex64)


def _plain(array: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Each other type, order or read-only flag would cost a compilation of its own."""
    is_plain = array.dtype == dtype and array.flags.c_contiguous and array.flags.writeable
    return array if is_plain else np.array(array, dtype, order="C")


def _inputs(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return _plain(rows.numbers), _plain(rows.codes, np.int32)


def _batches(rows: Rows, order: np.ndarray) -> "sgd_loops.Batches":
    terms = np.zeros((0, 3), np.float32) if rows.terms is None else _plain(rows.terms)
    arrays = *_inputs(rows), _plain(rows.targets), terms, _plain(order, np.int64)
    return sgd_loops.Batches(*arrays, np.zeros((1, 0, 0), bool), 0.0)


def _in_order(rows: Rows, size: int) -> "sgd_loops.Batches":
    size = max(1, min(size, len(rows)))
    order = np.append(np.arange(len(rows)), np.full(-len(rows) % size, -1))
    return _batches(rows, order.reshape(-1, size))


def _steps(work: LocalRound, own: StepModifiers | None, models: int) -> "sgd_loops.Steps":
    ones, absent = np.ones(models, np.float32), np.zeros((models, 0), np.float32)
    bounds = float(work.clip or 0), float(work.decay)
    with np.errstate(over="ignore"):
        rates = np.float32(work.learning_rate) * (_plain(own.rate_scales) if own else ones)
    if own is None:
        return sgd_loops.Steps(rates, *bounds, ones, absent, absent)
    return sgd_loops.Steps(
        rates,
        *bounds,
        _plain(own.proximal_weights),
        absent if own.anchors is None else _plain(own.anchors),
        absent if own.corrections is None else _plain(own.corrections),
    )
