"""The built-in network in JAX, for second derivatives and for the top layers of a vertical study."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from platformdirs import user_cache_path

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import TaskName
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.models.network.model import Architecture

# Sites already work on threads of their own. Handing each call to yet another doubles a small one's time.
jax.config.update("jax_cpu_enable_async_dispatch", False)
if jax.config.values["jax_compilation_cache_dir"] is None:
    jax.config.update("jax_compilation_cache_dir", str(user_cache_path("fedmerit") / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Two shapes serve all sites: each costs a compilation, and padding would swamp a tiny site.
_SMALL_BATCH, _USUAL_BATCH = 32, 512


def curvatures(
    shape: Architecture, rows: Rows, models: np.ndarray, direction: np.ndarray
) -> np.ndarray:
    """The mean loss's Hessian at each of `[K, P]` models, times `direction`."""
    size, total = (
        _SMALL_BATCH if len(rows) <= _SMALL_BATCH else _USUAL_BATCH,
        np.zeros(models.shape),
    )
    for start in range(0, len(rows), size):
        # Padding repeats the last row, with no weight.
        places = np.arange(start, start + size)
        batch, weights = rows.take(places.clip(max=len(rows) - 1)), places < len(rows)
        arrays = batch.numbers, batch.codes, batch.targets, weights.astype(np.float32), batch.terms
        total += np.asarray(_curvatures(shape, models, direction, arrays))
    return total / len(rows)


def summed_loss(
    shape: Architecture,
    vector: Array,
    numbers: Array,
    codes: Array,
    targets: Array,
    weights: Array,
    terms: Array | None = None,
) -> Array:
    tensors = shape.split(vector)
    (weight, bias), *later = (
        (tensors[f"layer.{index}.weight"], tensors[f"layer.{index}.bias"])
        for index in range(len(shape.widths) - 1)
    )
    embedded = [tensors[f"embedding.{i}"][codes[:, i]] for i in range(len(shape.embeddings))]
    if shape.is_linear:
        first = numbers @ weight + bias + sum(embedded)
    else:
        first = jnp.concatenate([numbers, *embedded], axis=1) @ weight + bias
    outputs = later_layers(later, shape.activation, first)
    return weighted_loss(shape.task, outputs, targets, weights, terms)


def later_layers(layers: list[tuple[Array, Array]], activation: str, values: Array) -> Array:
    """The outputs, from the first layer's values before their activation."""
    for weight, bias in layers:
        values = jax.nn.relu(values) if activation == "relu" else jnp.tanh(values)
        values = values @ weight + bias
    return values


def weighted_loss(
    task: TaskName, outputs: Array, targets: Array, weights: Array, terms: Array | None
) -> Array:
    """The task's loss summed over rows, or the one that a `Treatment`'s terms define."""
    if terms is not None:
        logits, (scale, slope, tilt) = outputs[:, 0], terms.T
        losses = scale * jax.nn.softplus(logits) - slope * logits + tilt * jax.nn.sigmoid(logits)
    else:
        losses = TASKS[task].jax_losses(outputs, targets)
    return (losses * weights).sum()


@partial(jax.jit, static_argnums=0)
def _curvatures(shape: Architecture, models: Array, direction: Array, batch: tuple) -> Array:
    gradient = jax.grad(lambda vector: summed_loss(shape, vector, *batch))
    return jax.lax.map(lambda model: jax.jvp(gradient, (model,), (direction,))[1], models)
