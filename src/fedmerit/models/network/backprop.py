"""A network's forward and backward pass in NumPy. Any leading axes are a stack of models.

Local SGD has compiled loops of its own. This serves the top layers of a vertical study, and second
derivatives by the complex step, so every function here must also take complex weights.
"""

from typing import Any

import numpy as np
from scipy import sparse

from fedmerit.data.encoding import Rows, input_count
from fedmerit.data.schema import Schema, TaskName

# The weights and the biases of each layer after the first.
Later = list[tuple[np.ndarray, np.ndarray]]
_WIDEST_DENSE = 256


def design_matrix(rows: Rows, schema: Schema, precision: type) -> Any:
    """The numbers and the one-hot categories; sparse if they are many."""
    starts = np.cumsum([0, *(feature.codes for feature in schema.categories)])
    places, ends = (rows.codes + starts[:-1]).ravel(), np.arange(len(rows) + 1) * len(starts[1:])
    one_hot = sparse.csr_array((np.ones(len(places)), places, ends), (len(rows), starts[-1]))
    matrix = sparse.hstack([sparse.csr_array(rows.numbers), one_hot], "csr", precision)
    return matrix if input_count(schema) > _WIDEST_DENSE else matrix.toarray()


def forward(layers: Later, activation: str, values: np.ndarray) -> list[np.ndarray]:
    """Each layer's inputs and then the outputs, from the first layer's values before activation."""
    inputs = []
    for weight, bias in layers:
        inputs.append(np.tanh(values) if activation == "tanh" else values * (values.real > 0))
        values = inputs[-1] @ weight + bias[..., None, :]
    return [*inputs, values]


def loss_slopes(task: TaskName, outputs: np.ndarray, rows: Rows) -> np.ndarray:
    """Of each row's loss by its outputs: the task's own, or the one that the rows' `terms` define."""
    targets = rows.targets[:, None]
    if task == "regression":
        return 2 * (outputs - targets)
    if task == "multiclass":
        odds = np.exp(outputs - outputs.real.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True) - (targets == np.arange(odds.shape[-1]))
    chances = (1 + np.tanh(outputs / 2)) / 2  # SciPy's sigmoid is for real numbers only.
    if rows.terms is None:
        return chances - targets
    scale, slope, tilt = rows.terms.T[..., None].astype(outputs.dtype)
    return scale * chances - slope + tilt * chances * (1 - chances)


def backward(
    layers: Later, activation: str, inputs: list[np.ndarray], slopes: np.ndarray
) -> tuple[np.ndarray, Later]:
    """From the slopes by the outputs, those by the first layer's values and by each later layer."""
    gradients: Later = []
    for (weight, _), own in zip(layers[::-1], inputs[::-1], strict=True):
        gradients.insert(0, (own.swapaxes(-1, -2) @ slopes, slopes.sum(axis=-2)))
        slopes = slopes @ weight.swapaxes(-1, -2)
        slopes *= 1 - own**2 if activation == "tanh" else own.real > 0
    return slopes, gradients
