"""Local SGD and prediction for the built-in network, as compiled loops around BLAS products.

A step on 32 rows is dozens of tiny operations, and dispatching those from a framework costs more than
their arithmetic. The tests hold these gradients to PyTorch's. Models are looped over, so a model's
result cannot depend on its neighbours in the stack.
"""

import math
from typing import NamedTuple

import numpy as np

from fedmerit.core.runtime import vectorised
from fedmerit.models.network import embedding_loops, narrow_loops
from fedmerit.models.network.embedding_loops import WIDTH, Seen
from fedmerit.models.network.narrow_loops import FEW

BINARY, MULTICLASS, REGRESSION = range(3)
_SCORING_ROWS, _MODELS_IN_CACHE = 128, 8
_at, _single = np.uint64, np.float32


class Layout(NamedTuple):
    """Where a model's flat vector holds what.

    Attributes:
        embeddings: For each column of categories, its embedding's start and width.
        layers: For each layer, its weights' start, its numbers of inputs and outputs, and its biases'
            start. The first layer counts only numeric inputs; the embedded ones' weights follow theirs.
    """

    embeddings: np.ndarray
    layers: np.ndarray
    task: int
    is_relu: bool


class Batches(NamedTuple):
    """`order` holds each step's rows, padded with -1. `terms` and dropout's mask `kept` may be empty."""

    numbers: np.ndarray
    codes: np.ndarray
    targets: np.ndarray
    terms: np.ndarray
    order: np.ndarray
    kept: np.ndarray
    dropout: float


class Steps(NamedTuple):
    """`rates` and `proximal` are by model. `anchors` and `corrections` may have no columns."""

    rates: np.ndarray
    clip: float
    decay: float
    proximal: np.ndarray
    anchors: np.ndarray
    corrections: np.ndarray


class _Room(NamedTuple):
    """Scratch space for one batch: each layer's inputs, the loss's slopes, and its categories."""

    values: np.ndarray
    slopes: np.ndarray
    seen: Seen


@vectorised
def train(layout: Layout, models: np.ndarray, batches: Batches, steps: Steps) -> np.ndarray:
    """Change `[K, P]` models in place, and give each one's mean loss over the batches."""
    size, losses = models.shape[1], np.zeros(len(models))
    room = _room(layout, batches.order.shape[1], batches.numbers.shape[1])
    stack, gradient = _with_slack(layout, models), _with_slack(layout, models[:1])[0, :size]
    for first in range(0, len(models), _MODELS_IN_CACHE):
        for step in range(len(batches.order)):
            rows = _batch(layout, batches, step, room)
            for index in range(first, min(first + _MODELS_IN_CACHE, len(models))):
                model = stack[index, :size]
                losses[index] += _differentiate(layout, model, batches, step, rows, room, gradient)
                _update(layout, model, gradient, steps, index)
    for index in range(len(models)):
        for place in range(size):
            models[index, place] = stack[index, place]
    return losses / len(batches.order)


@vectorised
def gradient_sums(layout: Layout, models: np.ndarray, batches: Batches, clip: float) -> np.ndarray:
    """`[K, P]`, over all rows. With a finite `clip`, no batch's mean gradient counts for more than that."""
    size, sums = models.shape[1], np.zeros(models.shape)
    room = _room(layout, batches.order.shape[1], batches.numbers.shape[1])
    stack, gradient = _with_slack(layout, models), _with_slack(layout, models[:1])[0, :size]
    for step in range(len(batches.order)):
        rows = _batch(layout, batches, step, room)
        for index in range(len(models)):
            _differentiate(layout, stack[index, :size], batches, step, rows, room, gradient)
            weight, squares = float(len(rows)), 0.0
            if clip < np.inf:
                for place in range(size):
                    squares += np.float64(gradient[place]) ** 2
                if not math.isfinite(squares):
                    continue
                weight *= clip / max(math.sqrt(squares), clip)
            for place in range(size):
                sums[index, place] += weight * gradient[place]
    return sums


@vectorised
def predict(
    layout: Layout, models: np.ndarray, numbers: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """`[K, rows, outputs]`."""
    every, outputs = np.arange(len(numbers)), layout.layers[-1, 2]
    room = _room(layout, min(_SCORING_ROWS, len(numbers)), numbers.shape[1])
    stack, kept = _with_slack(layout, models), np.empty((0, 0), np.bool_)
    found = np.empty((len(models), len(numbers) * outputs), _single)
    for start in range(0, len(numbers), _SCORING_ROWS):
        rows = every[start : start + _SCORING_ROWS]
        _gather(layout, numbers, codes, rows, room)
        for index in range(len(models)):
            _forward(layout, stack[index], len(rows), room, kept, 0.0)
            for place in range(len(rows) * outputs):
                found[index, start * outputs + place] = room.values[-1, place]
    return found.reshape(len(models), len(numbers), outputs)


@vectorised
def _room(layout: Layout, rows: int, numbers: int) -> _Room:
    layers, widest = layout.layers, numbers
    for layer in range(len(layers)):
        widest = max(widest, layers[layer, 2])
    return _Room(
        _padded(len(layers) + 1, rows * widest, 0),
        _padded(2, rows * widest, 0),
        embedding_loops.room_for(rows, len(layout.embeddings), layers[0, 0]),
    )


@vectorised
def _padded(rows: int, size: int, origin: int) -> np.ndarray:
    """Rows of zeros with slack, whose place `origin` starts a cache line."""
    width = (size // WIDTH + 2) * WIDTH
    return _matrix(embedding_loops.aligned(rows * width), -origin % WIDTH, rows, width)


@vectorised
def _with_slack(layout: Layout, models: np.ndarray) -> np.ndarray:
    stack = _padded(len(models), models.shape[1], layout.layers[0, 0])
    for index in range(len(models)):
        for place in range(models.shape[1]):
            stack[index, place] = models[index, place]
    return stack


@vectorised
def _differentiate(
    layout: Layout,
    model: np.ndarray,
    batches: Batches,
    step: int,
    rows: np.ndarray,
    room: _Room,
    gradient: np.ndarray,
) -> float:
    """One batch's mean loss. Its gradient is written to `gradient`."""
    kept = batches.kept[step if batches.dropout else 0]
    _forward(layout, model, len(rows), room, kept, batches.dropout)
    loss = _loss(layout, batches, rows, room)
    _backward(layout, model, len(rows), room, kept, batches.dropout, gradient)
    return loss


@vectorised
def _matrix(flat: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    return flat[start : start + rows * columns].reshape(rows, columns)


@vectorised
def _gather(
    layout: Layout, numbers: np.ndarray, codes: np.ndarray, rows: np.ndarray, room: _Room
) -> None:
    """The first layer's inputs, which all models of a stack share."""
    first = _matrix(room.values[0], 0, len(rows), numbers.shape[1])
    for row in range(len(rows)):
        source = _at(rows[row])
        for column in range(numbers.shape[1]):
            first[row, column] = numbers[source, column]
    if len(layout.layers) > 1:
        embedding_loops.locate(layout.embeddings, codes, rows, room.seen)
        return
    for row in range(len(rows)):  # With no products to share, a linear model's slots are places.
        for column in range(len(layout.embeddings)):
            start, width = layout.embeddings[column, 0], layout.embeddings[column, 1]
            room.seen.slots[row, column] = start + codes[_at(rows[row]), column] * width


@vectorised
def _batch(layout: Layout, batches: Batches, step: int, room: _Room) -> np.ndarray:
    """The step's rows, which it gathers."""
    rows, real = batches.order[step], batches.order.shape[1]
    while rows[real - 1] < 0:
        real -= 1
    _gather(layout, batches.numbers, batches.codes, rows[:real], room)
    return rows[:real]


@vectorised
def _forward(
    layout: Layout, model: np.ndarray, count: int, room: _Room, kept: np.ndarray, dropout: float
) -> None:
    """Leave each layer's inputs in `room.values`, and last the outputs."""
    (values, _, seen), layers, unit = room, layout.layers, 0
    for layer in range(len(layers)):
        start, inputs, outputs, biases = layers[layer]
        out, bias = _matrix(values[layer + 1], 0, count, outputs), model[biases:]
        if outputs == 1:
            narrow_loops.times_vector(
                values[layer], model[start:], count, inputs, values[layer + 1]
            )
        elif inputs <= FEW:
            narrow_loops.product(
                values[layer],
                (inputs, 1),
                model[start:],
                (count, inputs, outputs),
                values[layer + 1],
            )
        else:
            before = _matrix(values[layer], 0, count, inputs)
            np.dot(before, _matrix(model, start, inputs, outputs), out)
        if layer == 0 and len(layers) > 1:
            embedding_loops.add_products(
                layout.embeddings, model, start + inputs * outputs, seen, count, outputs, values[1]
            )
        is_hidden = layer < len(layers) - 1
        floor = _single(0 if is_hidden and layout.is_relu else -np.inf)
        for row in range(count):
            for column in range(outputs):
                value = out[row, column] + bias[column]
                out[row, column] = floor if value < floor else value
        if is_hidden and not layout.is_relu:
            for row in range(count):
                for column in range(outputs):
                    out[row, column] = math.tanh(out[row, column])
        if is_hidden and dropout:
            for row in range(count):
                for column in range(outputs):
                    out[row, column] *= kept[row, unit + column] / _single(1 - dropout)
            unit += outputs
    # A linear model adds every column's entries straight to its outputs.
    outputs, last = _at(layers[-1, 2]), values[-1]
    for output in range(_at(outputs if len(layers) == 1 else 0)):
        for row in range(_at(count)):
            for column in range(seen.slots.shape[1]):
                last[row * outputs + output] += model[seen.slots[row, column] + output]


@vectorised
def _loss(layout: Layout, batches: Batches, rows: np.ndarray, room: _Room) -> float:
    """The batch's mean loss. Its derivatives by the outputs go to `room.slopes`."""
    outputs, slopes, width = room.values[-1], room.slopes[0], layout.layers[-1, 2]
    total, share, one = 0.0, _single(1 / len(rows)), _single(1)
    for row in range(len(rows)):
        target, value = batches.targets[rows[row]], outputs[row]
        if layout.task == REGRESSION:
            total += (value - target) ** 2
            slopes[row] = _single(2) * (value - target) * share
        elif layout.task == BINARY:
            scale, slope, tilt = one, target, _single(0)
            if len(batches.terms):
                scale, slope, tilt = batches.terms[rows[row]]
            tail = math.exp(-abs(value))
            chance = (one if value > 0 else tail) / (one + tail)
            softplus = (value if value > 0 else _single(0)) + math.log(one + tail)
            total += scale * softplus - slope * value + tilt * chance
            slopes[row] = (scale * chance - slope + tilt * chance * (one - chance)) * share
        else:
            first, top, mass = row * width, _single(-np.inf), _single(0)
            for place in range(first, first + width):
                top = max(top, outputs[place])
            for place in range(first, first + width):
                slopes[place] = math.exp(outputs[place] - top)
                mass += slopes[place]
            for place in range(first, first + width):
                slopes[place] *= share / mass
            total += math.log(mass) + top - outputs[first + int(target)]
            slopes[first + int(target)] -= share
    return total / len(rows)


@vectorised
def _backward(
    layout: Layout,
    model: np.ndarray,
    count: int,
    room: _Room,
    kept: np.ndarray,
    dropout: float,
    gradient: np.ndarray,
) -> None:
    (values, slopes, seen), layers, side = room, layout.layers, 0
    unit, retained = kept.shape[1], _single(1 - dropout)
    for layer in range(len(layers) - 1, -1, -1):
        start, inputs, outputs, biases = layers[layer]
        before = _matrix(values[layer], 0, count, inputs)
        after = _matrix(slopes[side], 0, count, outputs)
        if outputs == 1:
            narrow_loops.product(
                slopes[side], (0, 1), values[layer], (1, count, inputs), gradient[start:]
            )
        elif inputs <= FEW:
            narrow_loops.product(
                values[layer], (1, inputs), slopes[side], (inputs, count, outputs), gradient[start:]
            )
        else:
            np.dot(before.T, after, _matrix(gradient, start, inputs, outputs))
        narrow_loops.add_rows(slopes[side], count, outputs, gradient[biases:])
        if layer == 0:
            break
        side = 1 - side
        earlier = _matrix(slopes[side], 0, count, inputs)
        if outputs == 1:
            narrow_loops.product(
                slopes[1 - side], (1, 0), model[start:], (count, 1, inputs), slopes[side]
            )
        else:
            np.dot(after, _matrix(model, start, inputs, outputs).T, earlier)
        if layout.is_relu:
            scale = _single(1) / retained
            for place in range(count * inputs):
                slopes[side, place] *= scale if values[layer, place] > 0 else _single(0)
        else:
            unit -= inputs
            for row in range(count):
                for column in range(inputs):
                    is_kept = kept[row, unit + column] if dropout else True
                    slope = _single(1) - (before[row, column] * retained) ** 2
                    earlier[row, column] *= is_kept * slope / retained
    start, inputs, outputs, _ = layers[0]
    gradient[:start], first = 0, slopes[side]
    if len(layers) > 1:
        weights = start + inputs * outputs
        embedding_loops.add_gradients(
            layout.embeddings, model, weights, seen, count, outputs, first, gradient
        )
    for output in range(_at(outputs if len(layers) == 1 else 0)):
        for row in range(_at(count)):
            slope = first[row * _at(outputs) + output]
            for column in range(seen.slots.shape[1]):
                gradient[seen.slots[row, column] + output] += slope


@vectorised
def _update(
    layout: Layout, model: np.ndarray, gradient: np.ndarray, steps: Steps, index: int
) -> None:
    rate = length = steps.rates[index]
    if steps.clip:
        squares = _single(0)
        for place in range(len(model)):
            squares += gradient[place] * gradient[place]
        length = rate * _single(steps.clip) / max(math.sqrt(squares), _single(steps.clip))
    if steps.anchors.shape[1]:
        pull, anchor = rate * steps.proximal[index], steps.anchors[index]
        for place in range(len(model)):
            model[place] -= pull * (model[place] - anchor[place])
    if steps.corrections.shape[1]:
        correction = steps.corrections[index]
        for place in range(len(model)):
            model[place] -= rate * correction[place]
    shrunk, start = _single(1) - rate * _single(steps.decay), _at(0)
    for _, _, outputs, biases in layout.layers:
        for place in range(start, _at(biases)):
            model[place] = shrunk * model[place] - length * gradient[place]
        start = _at(biases + outputs)
        for place in range(_at(biases), start):  # Biases do not decay.
            model[place] -= length * gradient[place]
