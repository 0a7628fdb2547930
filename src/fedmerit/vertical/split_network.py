"""The split network. Each party holds its own rows of the first layer, and the label holder the rest.

Summing the parties' embeddings gives exactly the first layer of the pooled model. In training every
array has a leading axis of coalitions; a party's "first" has one for those that it belongs to.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows, input_count
from fedmerit.data.schema import Schema, Target, TaskName
from fedmerit.federation.messages import Step
from fedmerit.federation.model import ModelSpec
from fedmerit.models.network import backprop
from fedmerit.models.sgd.strategies import adam

Weights = dict[str, np.ndarray]
Optimizer = Literal["adam", "sgd"]
_ADAM_EPSILON = 1e-6


def precision_of(spec: ModelSpec) -> type:
    return np.float32 if spec.hidden else np.float64


def first_layer(spec: ModelSpec, schema: Schema, party: str, all_inputs: int) -> np.ndarray:
    if not spec.hidden:
        return np.zeros((input_count(schema), schema.target.outputs))
    shape = input_count(schema), spec.hidden[0]
    return stream(spec.seed, "first layer", party).normal(0, all_inputs**-0.5, shape)


def top_layers(spec: ModelSpec, baseline: np.ndarray) -> Weights:
    """The last starts at zero, so that the model starts at the chance level."""
    widths, random = (*spec.hidden, len(baseline)), stream(spec.seed, "top layers")
    weights = {f"bias.{index}": np.zeros(width) for index, width in enumerate(widths)}
    for index, shape in enumerate(pairwise(widths), start=1):
        spread = (2 / shape[0]) ** 0.5 if index < len(spec.hidden) else 0
        weights[f"weight.{index}"] = random.normal(0, spread, shape)
    weights[f"bias.{len(spec.hidden)}"] += baseline
    return weights


def baseline_output(target: Target, labels: np.ndarray) -> np.ndarray:
    """The outputs that ignore every column. The shared people may differ from the label holder's file."""
    if target.task == "regression":
        return np.array([labels.mean()], np.float32)
    logs = np.log(np.bincount(labels.astype(int), minlength=len(target.classes)).clip(1))
    return (np.diff(logs) if target.task == "binary" else logs - logs.mean()).astype(np.float32)


def products(inputs: Any, stack: np.ndarray) -> np.ndarray:
    """One for each coalition, so that none depends on the others. `inputs` may be sparse."""
    return np.stack([inputs @ own for own in stack])


def party_part(inputs: Any, first: np.ndarray) -> np.ndarray:
    """Of a finished model: a party's `[rows, width]` embeddings."""
    return (inputs @ first).astype(float)


def combined(spec: ModelSpec, weights: Mapping[str, np.ndarray], summed: np.ndarray) -> np.ndarray:
    """`[..., rows, outputs]`, from the parties' summed embeddings."""
    first = summed + weights["bias.0"][..., None, :]
    return backprop.forward(_later(spec, weights), spec.activation, first)[-1]


def top_gradients(
    spec: ModelSpec, task: TaskName, weights: Weights, summed: np.ndarray, rows: Rows
) -> tuple[np.ndarray, Weights, np.ndarray]:
    """The outputs, and the mean loss's gradients by the top layers and by the summed embeddings."""
    later, first = _later(spec, weights), summed + weights["bias.0"][:, None]
    *inputs, outputs = backprop.forward(later, spec.activation, first)
    slopes = backprop.loss_slopes(task, outputs, rows) / len(rows)
    by_embedding, by_later = backprop.backward(later, spec.activation, inputs, slopes)
    gradients = {"bias.0": by_embedding.sum(axis=1)}
    for index, (by_weight, by_bias) in enumerate(by_later, start=1):
        gradients |= {f"weight.{index}": by_weight, f"bias.{index}": by_bias}
    return outputs, gradients, by_embedding


def apply_gradients(state: Weights, gradients: Weights, optimizer: Optimizer, step: Step) -> None:
    """Both optimizers work entry by entry, so each party can update its own part."""
    state["steps"] = state["steps"] + 1
    for name, own in gradients.items():
        direction = own if name.startswith("bias") else own + step.decay * state[name]
        if optimizer == "adam":
            mu, nu, number = f"mu.{name}", f"nu.{name}", int(state["steps"][0])
            moments = state.get(mu, 0), state.get(nu, 0)
            direction, state[mu], state[nu] = adam(direction, *moments, number, _ADAM_EPSILON)
        state[name] = (state[name] - step.learning_rate * direction).astype(state[name].dtype)


def _later(spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> backprop.Later:
    return [(weights[f"weight.{i}"], weights[f"bias.{i}"]) for i in range(1, len(spec.hidden) + 1)]
