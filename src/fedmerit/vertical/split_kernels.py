"""The compiled parts of the split network: the top layers, their gradients, and the optimizers.

Arrays are padded to shapes that do not depend on the number of coalitions, which are looped over. So
a run needs few compilations, and a coalition's result cannot depend on its neighbours in the stack.
Float64 is switched on for one call on one thread: other sites may be training in float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from fedmerit.data.schema import TaskName
from fedmerit.models.network import kernels

Weights = dict[str, Any]
_OPTIMIZERS = {"adam": partial(optax.adam, b1=0.9, b2=0.99, eps=1e-6), "sgd": optax.sgd}
_ROW_MULTIPLE, _SCORING_ROWS = 64, 1024
_CELLS_A_CALL, _MOST_MODELS_A_CALL, _ENTRIES_A_CALL = 2**16, 16, 2**12


def outputs(activation: str, top: Weights, values: np.ndarray) -> np.ndarray:
    """`[coalitions, rows, outputs]`, from the first layer's values with their bias."""
    found = []
    with jax.enable_x64(values.dtype == np.float64):
        for index, own in enumerate(values):
            weights = jax.device_put({name: array[index] for name, array in top.items()})
            pages = [_outputs(activation, weights, page) for page in _pages(own, _SCORING_ROWS)]
            found.append(np.concatenate(pages)[: len(own)])
    return np.stack(found)


def gradients(
    activation: str,
    task: TaskName,
    top: Weights,
    summed: np.ndarray,
    targets: np.ndarray,
    terms: np.ndarray | None,
) -> tuple[np.ndarray, Weights, np.ndarray]:
    """For each coalition: outputs, and the gradients by `top` and by `summed`."""
    (models, rows, width), precision = summed.shape, summed.dtype
    length = rows + -rows % _ROW_MULTIPLE
    size = min(max(1, _CELLS_A_CALL // (length * width)), _MOST_MODELS_A_CALL)
    # Padding rows have no weight.
    batch = [
        None if part is None else _padded(part.astype(precision), length)
        for part in (targets, np.full(rows, 1 / rows), terms)
    ]
    found = []
    with jax.enable_x64(precision == np.float64):
        for start in range(0, models, size):
            chosen, count = slice(start, start + size), min(size, models - start)
            weights = {name: _padded(array[chosen], size) for name, array in top.items()}
            stack = weights, _padded(summed[chosen], size, length)
            found.append(_gradients(activation, task, stack, np.int32(count), *batch))
    predicted, (by_top, by_summed) = jax.tree.map(lambda *p: np.concatenate(p)[:models], *found)
    return predicted[:, :rows], by_top, by_summed[:, :rows]


def update(
    optimizer: str,
    rate: float,
    steps: int,
    gradient: Sequence[np.ndarray],
    state: Sequence[Sequence[np.ndarray]],
) -> list[list[np.ndarray]]:
    """`state` after one more step: the weights and then any moments, each shaped like `gradient`.

    All tensors are laid end to end and cut into pages, so that every party shares one compilation.
    """
    precision, ends = state[0][0].dtype, np.cumsum([part.size for part in gradient])
    table = np.zeros((1 + len(state), ends[-1] + -ends[-1] % _ENTRIES_A_CALL), precision)
    for row, parts in zip(table, (gradient, *state), strict=True):
        np.concatenate([part.ravel() for part in parts], out=row[: ends[-1]])
    with jax.enable_x64(precision == np.float64):
        for start in range(0, table.shape[1], _ENTRIES_A_CALL):
            page = table[:, start : start + _ENTRIES_A_CALL]
            page[1:] = _update(optimizer, precision.type(rate), np.int32(steps), page)
    return [
        [
            row[end - part.size : end].reshape(part.shape)
            for part, end in zip(gradient, ends, strict=True)
        ]
        for row in table[1:]
    ]


@partial(jax.jit, static_argnums=0)
def _outputs(activation: str, top: Weights, values: Array) -> Array:
    layers = [(top[f"weight.{i}"], top[f"bias.{i}"]) for i in range(1, len(top) // 2 + 1)]
    return kernels.later_layers(layers, activation, values)


@partial(jax.jit, static_argnums=(0, 1))
def _gradients(
    activation: str,
    task: TaskName,
    stack: tuple[Weights, Array],
    count: Array,
    targets: Array,
    weights: Array,
    terms: Array | None,
) -> tuple[Array, tuple[Weights, Array]]:
    def loss(model: tuple[Weights, Array]) -> tuple[Array, Array]:
        top, summed = model
        predicted = _outputs(activation, top, summed + top["bias.0"])
        return kernels.weighted_loss(task, predicted, targets, weights, terms), predicted

    return _map_first(lambda model: jax.grad(loss, has_aux=True)(model)[::-1], stack, count)


@partial(jax.jit, static_argnums=0)
def _update(optimizer: str, rate: Array, steps: Array, page: Array) -> Array:
    gradient, weights, *moments = page
    transformation = _OPTIMIZERS[optimizer](rate)
    state = transformation.init(weights)
    if moments:
        state = optax.tree.set(state, count=steps, mu=moments[0], nu=moments[1])
    updates, state = transformation.update(gradient, state, weights)
    moments = [optax.tree.get(state, name) for name in ("mu", "nu") if moments]
    return jnp.stack([optax.apply_updates(weights, updates), *moments])


def _map_first(function: Callable[[Any], Any], stack: Any, count: Array) -> Any:
    """Like `lax.map`, but it skips the padding after the first `count` models."""

    def one(index: Array, results: Any) -> Any:
        result = function(jax.tree.map(lambda array: array[index], stack))
        return jax.tree.map(lambda whole, own: whole.at[index].set(own), results, result)

    shapes = jax.eval_shape(partial(lax.map, function), stack)
    return lax.fori_loop(0, count, one, jax.tree.map(jnp.zeros_like, shapes))


def _pages(array: np.ndarray, length: int) -> list[np.ndarray]:
    return [_padded(array[at : at + length], length) for at in range(0, len(array), length)]


def _padded(array: np.ndarray, *lengths: int) -> np.ndarray:
    """With zeros, to these lengths on the leading axes."""
    if array.shape[: len(lengths)] == lengths:
        return array
    padded = np.zeros((*lengths, *array.shape[len(lengths) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
