"""What only large sites use, against the plain way."""

import json

import numpy as np
import polars as pl
import pytest
from helpers import table

import fedmerit
from fedmerit.data.encoding import encode
from fedmerit.data.reading.table import read_table
from fedmerit.data.schema import CategoryFeature, LabelClass, NumberFeature, Schema, Target
from fedmerit.data.settings import Dialect
from fedmerit.data.sparse_inputs import SparseInputs
from fedmerit.federation.disclosure import Rule, Tails
from fedmerit.federation.model import ModelSpec
from fedmerit.models.census.columns import Part
from fedmerit.models.glm.model import Multinomial
from fedmerit.models.regression import kept_sums


def test_encoding_in_blocks_and_sparse_predictions():
    random, count = np.random.default_rng(0), 50_001
    x, c, y = random.normal(size=count).round(2), *random.integers(3, size=(2, count))
    x[::7] = np.nan
    read = read_table(pl.DataFrame({"x": x, "c": np.array([*"abc"])[c], "y": y}), Dialect())
    classes = tuple(LabelClass(name=own, keys=(own,), rows=1) for own in "012")
    schema = Schema(
        numbers=[
            NumberFeature(key="x", name="x", is_date=False, mean=1, scale=2, has_missing=True)
        ],
        categories=[
            CategoryFeature(
                key="c", name="c", categories=[*"abc"], has_missing=False, has_rare=False
            )
        ],
        target=Target(key="y", name="y", task="multiclass", numeric=True, classes=classes),
    )
    model = Multinomial(ModelSpec(name="glm"), schema)
    dense = np.c_[np.ones(count), np.eye(3)[c], np.nan_to_num((x - 1) / 2), np.isnan(x)]
    fits = random.normal(size=(3, 2, 6))
    found = model.predictor(encode(read, schema, dtype=float))(fits.reshape(3, -1))
    np.testing.assert_allclose(found[..., 1:], dense @ fits.mT, atol=1e-12)


@pytest.mark.parametrize("visits", [1, 10])
def test_no_dominated_number_passes_the_quick_bound(visits):
    random, rule, found = np.random.default_rng(visits), Rule(5), 0
    owners = np.arange(400) // visits if visits > 1 else None
    for size in np.geomspace(1, 300, 40):
        numbers = random.normal(size=(400, 3)) * [1, 1, 0] + [0, 1e9, 5]
        numbers = numbers[:, : random.integers(1, 4)].copy()
        numbers[: visits * random.integers(1, 6)] += size
        inputs = SparseInputs(1, np.zeros((400, 1), np.uint32), numbers)
        part = Part(inputs, owners, np.zeros(0), range(1, 1 + numbers.shape[1]), rule)
        expected = [Tails.of(own, owners, rule).dominating() for own in numbers.T]
        assert part.fewest[1:].tolist() == expected
        found += expected[0] > 0
    assert 5 < found < 35


def test_kept_sums_give_the_same_fits(tmp_path, monkeypatch):
    def fitted(folder):
        sites = {name: table(900, seed) for seed, name in enumerate("ab")}
        fedmerit.run(sites, label="outcome", model="glm", measure="none", out=tmp_path / folder)
        return json.loads((tmp_path / folder / "results.json").read_text())

    plain = fitted("plain")
    monkeypatch.setattr(kept_sums, "_MANY_ROWS", 0)
    monkeypatch.setattr(kept_sums, "_ROWS_A_PARAMETER", 0)
    kept = fitted("kept")
    assert kept["performance"]["gains"] == pytest.approx(plain["performance"]["gains"])
    for name, term in plain["coefficients"].items():
        assert kept["coefficients"][name] == pytest.approx(term, rel=1e-7)
