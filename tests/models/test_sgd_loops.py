"""The hand-written backpropagation, against PyTorch's derivatives and against finite differences."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import CategoryFeature, LabelClass, NumberFeature, Schema, Target
from fedmerit.federation.model import LocalRound, ModelSpec, StepModifiers
from fedmerit.models.network.model import Network

ROWS = 37


def problem(task="binary", numbers=3, categories=(2, 7), **spec):
    random, count = np.random.default_rng(0), {"binary": 2, "multiclass": 4, "regression": 0}[task]
    common = {"key": "", "name": "", "has_missing": False}
    schema = Schema(
        numbers=[NumberFeature(**common, is_date=False, mean=0, scale=1)] * numbers,
        categories=[
            CategoryFeature(**common, categories=list(map(str, range(k))), has_rare=False)
            for k in categories
        ],
        target=Target(
            key="", name="", task=task, numeric=False,
            classes=[LabelClass(name="", keys=(), rows=1)] * count,
        ),
    )  # fmt: skip
    spec = ModelSpec(name="mlp" if spec.get("hidden") else "linear", **spec)
    rows = Rows(
        random.normal(size=(ROWS, numbers)).astype(np.float32),
        random.integers(np.add(categories, 2), size=(ROWS, len(categories))).astype(np.int32),
        (random.integers(count, size=ROWS) if count else random.normal(size=ROWS)).astype(
            np.float32
        ),
    )
    model = Network(spec, schema)
    return model, spec, rows, random.normal(0, 0.5, model.size).astype("f")


def loss_in_pytorch(model, spec, rows, vector, task="binary"):
    shapes = {name: own.shape for name, own in model.tensors(model.initial()).items()}
    parts = vector.split([math.prod(shape) for shape in shapes.values()])
    tensors = {n: own.reshape(shapes[n]) for n, own in zip(shapes, parts, strict=True)}
    values, targets = torch.tensor(rows.numbers).double(), torch.tensor(rows.targets).double()
    embedded = [tensors[f"embedding.{i}"][codes] for i, codes in enumerate(rows.codes.T)]
    values = torch.cat([values, *embedded], dim=1) if spec.hidden else values
    for index in range(len(spec.hidden) + 1):
        values = getattr(torch, spec.activation)(values) if index else values
        values = values @ tensors[f"layer.{index}.weight"] + tensors[f"layer.{index}.bias"]
    values = values if spec.hidden else values + sum(embedded)
    if rows.terms is not None:
        (scale, slope, tilt), z = torch.tensor(rows.terms).T, values[:, 0]
        return (scale * functional.softplus(z) - slope * z + tilt * z.sigmoid()).mean()
    if task == "multiclass":
        return functional.cross_entropy(values, targets.long())
    if task == "binary":
        return functional.binary_cross_entropy_with_logits(values[:, 0], targets)
    return functional.mse_loss(values[:, 0], targets)


def by_pytorch(model, spec, rows, vector, task="binary"):
    vector = torch.tensor(vector, dtype=torch.float64, requires_grad=True)
    loss = loss_in_pytorch(model, spec, rows, vector, task)
    loss.backward()
    return loss.item(), vector.grad.numpy()


@pytest.fixture(
    params=[
        {},
        {"hidden": (8, 5, 3)},
        {"task": "multiclass"},
        {"task": "multiclass", "numbers": 0},
        {"task": "multiclass", "hidden": (6,), "activation": "tanh", "numbers": 0},
        {"task": "regression", "hidden": (6, 2), "activation": "tanh", "categories": ()},
        {"hidden": (4,), "terms": True},
        {"hidden": (32,)},
        {"hidden": (70, 33), "activation": "tanh"},
        {"hidden": (5,), "categories": (300, 2)},
    ],
    ids=str,
)
def form(request):
    options = dict(request.param)
    has_terms = options.pop("terms", False)
    model, spec, rows, vector = problem(**options)
    if has_terms:
        rows = replace(rows, terms=np.random.default_rng(2).normal(size=(ROWS, 3)).astype("f"))
    return model, spec, rows, vector, options.get("task", "binary")


def test_the_hessians_products_are_pytorchs(form, monkeypatch):
    model, spec, rows, vector, task = form
    monkeypatch.setattr("fedmerit.models.network.model._CURVATURE_BATCH", 16)
    stack = np.array([vector, -vector])
    direction = np.random.default_rng(1).normal(size=model.size).astype(np.float32)
    for own, found in zip(stack, model.gradients(rows, stack, direction), strict=True):
        _, expected = torch.autograd.functional.vhp(
            lambda weights: loss_in_pytorch(model, spec, rows, weights, task),
            torch.tensor(own).double(),
            torch.tensor(direction).double(),
        )
        largest = np.abs(found).max()
        assert largest > 0.01 and found == pytest.approx(expected.numpy(), abs=1e-5 * largest)


def test_a_step_is_the_documented_one_on_pytorchs_gradient(form):
    (model, _, rows, vector, _), random = form, np.random.default_rng(1)
    loss, gradient = by_pytorch(*form)
    assert model.gradients(rows, vector[None], None)[0] == pytest.approx(gradient, abs=2e-5)
    anchor, correction = random.normal(size=(2, 1, model.size)).astype(np.float32)
    modifiers = StepModifiers(
        rate_scales=np.array([0.5], "f"), proximal_weights=np.array([0.3], "f"),
        anchors=anchor, corrections=correction,
    )  # fmt: skip
    work = LocalRound(np.append(np.arange(ROWS), [-1] * 3)[None], 0.2, 0.05, 0, 0.1)
    (found,), (mean,) = model.trainer(rows, work)(vector[None], modifiers)
    decays = np.concatenate(
        [np.full(t.size, "bias" not in n) for n, t in model.tensors(vector).items()]
    )
    moved = vector - 0.1 * (0.3 * (vector - anchor[0]) + correction[0])
    expected = moved * (1 - 0.01 * decays) - 0.1 * 0.05 * gradient / np.linalg.norm(gradient)
    assert mean == pytest.approx(float(loss), rel=1e-5) and found == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_under_dropout_the_step_is_the_slope_of_the_loss(activation):
    model, _, rows, vector = problem(hidden=(9, 6), activation=activation, dropout=0.3)
    train = model.trainer(rows, LocalRound(np.arange(ROWS)[None], 1.0, None, 5, 0))
    gradient = vector - train(vector[None], None)[0][0]
    nudge = 1e-3 * gradient / np.linalg.norm(gradient)
    above, below = train(np.array([vector + nudge, vector - nudge]), None)[1]
    assert (above - below) / 2e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.01)


@pytest.mark.parametrize("hidden", [(), (5,), (40, 3)])
def test_nothing_carries_over_between_batches_or_models(hidden):
    model, _, rows, vector = problem(hidden=hidden)
    order, stack = np.arange(36).reshape(-1, 4), np.array([vector, -vector, vector / 2])

    def train(batches, models):
        return model.trainer(rows, LocalRound(batches, 0.1, 1.0, 0, 0.1))(models, None)[0]

    for start, together in zip(stack, train(order, stack), strict=True):
        alone = start[None]
        for batch in order:
            alone = train(batch[None], alone)
        assert np.array_equal(alone[0], together)


def test_each_rows_gradient_is_clipped_alone():
    model, spec, rows, vector = problem(hidden=(5,))
    rows = rows.take(np.arange(4))
    each = np.array(
        [by_pytorch(model, spec, rows.take(np.array([i])), vector)[1] for i in range(4)]
    )
    lengths = np.linalg.norm(each, axis=1, keepdims=True)
    clip = float(np.median(lengths))
    expected = (each * clip / lengths.clip(clip)).sum(axis=0)
    assert model.clipped_gradient(rows, vector, clip) == pytest.approx(expected, abs=1e-5)
