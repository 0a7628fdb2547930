"""The split network. Each party holds its own rows of the first layer, and the label holder the rest.

Summing the parties' embeddings gives exactly the first layer of the pooled model. Every array has a
leading axis of coalitions; a party's "first" has one for those that it belongs to.

Inputs may be sparse, so the first layer's products are NumPy's or SciPy's. The rest is JAX's, which
is imported on first use, since the command's help imports this module.
"""

from itertools import pairwise
from typing import Any, Literal

import numpy as np
from scipy import sparse, special

from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows, input_count
from fedmerit.data.schema import Schema, Target, TaskName
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.model import ModelSpec

Weights = dict[str, np.ndarray]
Optimizer = Literal["adam", "sgd"]
_WIDEST_DENSE = 256


def design_matrix(rows: Rows, schema: Schema, precision: type) -> Any:
    """The numbers and the one-hot categories; sparse if they are many."""
    parts = [sparse.csr_array(rows.numbers)]
    for codes, feature in zip(rows.codes.T, schema.categories, strict=True):
        ones = np.ones(len(rows)), codes, np.arange(len(rows) + 1)
        parts.append(sparse.csr_array(ones, (len(rows), feature.codes)))
    matrix = sparse.hstack(parts, format="csr", dtype=precision)
    return matrix if input_count(schema) > _WIDEST_DENSE else matrix.toarray()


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
        weights[f"weight.{index}"] = random.normal(0, (2 / shape[0]) ** 0.5, shape) * (
            index < len(spec.hidden)
        )
    weights[f"bias.{len(spec.hidden)}"] += baseline
    return weights


def baseline_output(target: Target, labels: np.ndarray) -> np.ndarray:
    """The outputs that ignore every column. The shared people may differ from the label holder's file."""
    if target.task == "regression":
        return np.array([labels.mean()], np.float32)
    counts = np.bincount(labels.astype(int), minlength=len(target.classes)).clip(1)
    classes = (
        c.model_copy(update={"rows": n}) for c, n in zip(target.classes, counts, strict=True)
    )
    return TASKS[target.task].chance_outputs(target.model_copy(update={"classes": tuple(classes)}))


def embed(inputs: Any, first: np.ndarray) -> np.ndarray:
    """`[coalitions, rows, width]`. One product for each, so that none depends on the others."""
    return np.stack([inputs @ weights for weights in first])


def first_layer_gradient(inputs: Any, embedding_gradients: np.ndarray) -> np.ndarray:
    """`[coalitions, inputs, width]`, from the gradients that the label holder returned."""
    return embed(inputs.T, embedding_gradients)


def top_outputs(spec: ModelSpec, weights: Weights, summed: np.ndarray) -> np.ndarray:
    """`[coalitions, rows, outputs]`, from the summed embeddings and in their precision."""
    values = summed + weights["bias.0"][:, None]
    if not spec.hidden:
        return values
    from fedmerit.vertical import split_kernels

    return split_kernels.outputs(spec.activation, _top(spec, weights), values)


def top_gradients(
    spec: ModelSpec,
    task: TaskName,
    weights: Weights,
    summed: np.ndarray,
    targets: np.ndarray,
    terms: np.ndarray | None,
) -> tuple[np.ndarray, Weights, np.ndarray]:
    """The outputs, and the mean loss's gradients by the top layers and by the summed embeddings."""
    from fedmerit.vertical import split_kernels

    outputs, gradients, by_embedding = split_kernels.gradients(
        spec.activation, task, _top(spec, weights), summed, targets, terms
    )
    if spec.hidden and terms is None and not weights["steps"][0]:
        gradients[f"bias.{len(spec.hidden)}"] = _first_bias_gradient(task, outputs, targets)
    return outputs, gradients, by_embedding


def apply_gradients(
    state: Weights, gradients: Weights, optimizer: Optimizer, rate: float, decay: float
) -> None:
    """One step. Both optimizers work entry by entry, so each party can update its own part.

    Checkpoints hold Adam's state under the names used here.
    """
    from fedmerit.vertical import split_kernels

    prefixes = ("", "moment.1.", "moment.2.") if optimizer == "adam" else ("",)
    zeros = {name: np.zeros_like(state[name]) for name in gradients}
    decayed = [g + decay * (not n.startswith("bias")) * state[n] for n, g in gradients.items()]
    before = [[state.get(prefix + name, zeros[name]) for name in gradients] for prefix in prefixes]
    after = split_kernels.update(optimizer, rate, int(state["steps"][0]), decayed, before)
    for prefix, arrays in zip(prefixes, after, strict=True):
        state.update(zip((prefix + name for name in gradients), arrays, strict=True))
    state["steps"] = state["steps"] + 1


def _first_bias_gradient(task: TaskName, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The output bias's gradient at the first step, rounded as the first release rounded it.

    That bias starts at its optimum, so over a full batch this is float32 rounding error alone, which
    Adam scales up to a real step. JAX's rounding would move a seeded study's shares by 0.1 points.
    """
    if task == "multiclass":
        errors = (
            special.softmax(outputs, axis=2)
            - np.eye(outputs.shape[2], dtype=bool)[targets.astype(int)]
        )
    elif task == "binary":
        errors = special.expit(outputs) - targets[:, None]
    else:
        errors = 2 * (outputs - targets[:, None])
    return (errors / len(targets)).astype(outputs.dtype).sum(axis=1)


def _top(spec: ModelSpec, weights: Weights) -> Weights:
    later = (f"{kind}.{i + 1}" for i in range(len(spec.hidden)) for kind in ("weight", "bias"))
    return {name: weights[name] for name in ("bias.0", *later)}
