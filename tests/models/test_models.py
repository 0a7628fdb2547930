"""The compiled loops, against PyTorch's arithmetic."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import CategoryFeature, LabelClass, NumberFeature, Schema, Target
from fedmerit.federation.model import LocalRound, ModelSpec
from fedmerit.federation.site.sampling import batches
from fedmerit.models.registry import build_model

CLASSES = {"binary": 2, "multiclass": 3, "regression": 0}


def problem(task, counts=(3, 6), rows=70):
    random = np.random.default_rng(0)
    classes = tuple(LabelClass(name=str(i), keys=(str(i),), rows=5) for i in range(CLASSES[task]))
    schema = Schema(
        numbers=(
            NumberFeature(key="x", name="x", is_date=False, mean=0, scale=1, has_missing=True),
        ),
        categories=tuple(
            CategoryFeature(
                key="c",
                name="c",
                categories=tuple(map(str, range(k))),
                has_missing=False,
                has_rare=False,
            )
            for k in counts
        ),
        target=Target(key="y", name="y", task=task, numeric=True, classes=classes),
    )
    codes = np.stack([random.integers(k + 2, size=rows) for k in counts], axis=1).astype(np.int32)
    targets = random.integers(CLASSES[task] or 4, size=rows).astype(np.float32)
    return schema, Rows(random.normal(size=(rows, 2)).astype(np.float32), codes, targets)


def forward(tensors, spec, rows):
    values = torch.tensor(rows.numbers)
    embedded = [
        tensors[f"embedding.{i}"][torch.tensor(c).long()] for i, c in enumerate(rows.codes.T)
    ]
    if spec.name == "linear":
        return values @ tensors["layer.0.weight"] + tensors["layer.0.bias"] + sum(embedded)
    values = torch.cat([values, *embedded], dim=1)
    for index in range(len(spec.hidden) + 1):
        values = getattr(torch, spec.activation)(values) if index else values
        values = values @ tensors[f"layer.{index}.weight"] + tensors[f"layer.{index}.bias"]
    return values


@pytest.mark.parametrize(
    ("task", "settings", "clip", "counts"),
    [
        ("binary", {"name": "mlp", "hidden": (8, 4)}, None, (3, 6)),
        ("multiclass", {"name": "mlp", "hidden": (5,), "activation": "tanh"}, 0.3, (3, 6)),
        ("regression", {"name": "linear"}, None, (3, 6)),
        ("multiclass", {"name": "linear"}, None, (3, 6)),
        ("binary", {"name": "mlp", "hidden": (4,)}, None, (3,) * 40),
    ],
)
def test_training_and_prediction_equal_pytorchs(task, settings, clip, counts):
    spec, (schema, rows) = ModelSpec(**settings, init="kaiming"), problem(task, counts)
    model, order = build_model(spec, schema), batches(70, 32, 2, np.random.default_rng(0))
    start = model.initial()
    tensors = {
        name: torch.tensor(t, requires_grad=True) for name, t in model.tensors(start).items()
    }
    optimiser = torch.optim.SGD(tensors.values(), lr=0.05)
    for batch in (rows.take(indices[indices >= 0]) for indices in order):
        outputs, targets = forward(tensors, spec, batch), torch.tensor(batch.targets)
        optimiser.zero_grad()
        if task == "multiclass":
            functional.cross_entropy(outputs, targets.long()).backward()
        elif task == "binary":
            functional.binary_cross_entropy_with_logits(outputs[:, 0], targets).backward()
        else:
            functional.mse_loss(outputs[:, 0], targets).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(tensors.values(), clip)
        optimiser.step()
    trained, _ = model.trainer(rows, LocalRound(order, 0.05, clip, 0))(start[None], None)
    theirs = model.vector({name: tensor.detach().numpy() for name, tensor in tensors.items()})
    assert np.abs(theirs - start).max() > 0.01
    assert trained[0] == pytest.approx(theirs, abs=1e-5)
    expected = forward(tensors, spec, rows).detach().numpy()
    assert model.predictor(rows)(trained)[0] == pytest.approx(expected, abs=1e-4)


def test_a_models_result_does_not_depend_on_its_stack_even_with_dropout():
    schema, rows = problem("binary", rows=20_000)
    spec = ModelSpec(name="mlp", hidden=(8, 4), dropout=0.2, init="kaiming")
    model = build_model(spec, schema)
    work = LocalRound(batches(len(rows), 32, 2, np.random.default_rng(0)), 0.05, None, 7)
    stack = np.stack([model.initial() * (1 + index / 10) for index in range(11)])
    together = model.trainer(rows, work)(stack, None)[0]
    assert np.array_equal(together[9], model.trainer(rows, work)(stack[9:10], None)[0][0])
    without = build_model(spec.model_copy(update={"dropout": 0.0}), schema)
    assert not np.allclose(together, without.trainer(rows, work)(stack, None)[0])
    assert np.array_equal(model.predictor(rows)(together), without.predictor(rows)(together))


def test_adult_has_the_papers_59_inputs():
    schema, _ = problem("binary", counts=(9, 16, 7, 15, 6, 5, 2, 42))
    schema = schema.model_copy(update={"numbers": schema.numbers * 3})
    model = build_model(ModelSpec(name="mlp", hidden=(64, 16, 4)), schema)
    assert model.tensors(model.initial())["layer.0.weight"].shape == (59, 64)
