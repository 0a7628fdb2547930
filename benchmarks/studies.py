"""Checks at full size that are too long for `make test`. `make studies` runs them."""

import runpy
import shutil

import numpy as np
import polars as pl
import pytest
import test_docs as docs
import xgboost
from conftest import sandbox  # noqa: F401
from helpers import ROOT, real_data, values, warnings_of
from sklearn.metrics import roc_auc_score

import fedmerit
from fedmerit.demo import adult
from tests.deploy import test_slow_network as slow_network
from tests.models import test_newton as newton
from tests.valuation import test_aumann_shapley as valued
from tests.vertical import test_vertical_trees as vertical_trees
from tests.vertical.conftest import joined  # noqa: F401


@pytest.mark.parametrize(
    ("label", "family"),
    [
        ("income", "binomial"),
        ("hours-per-week", "gaussian"),
        ("race", "multinomial"),
        ("hours-per-week", "poisson"),
    ],
)
def test_glm_equals_statsmodels_on_adult(label, family):
    frame = adult().with_columns(pl.col(pl.String).replace("?", None))
    natural = frame["relationship"]
    if family == "multinomial":
        frame = frame.select(label, "age", "sex", "income")
    newton.assert_pooled_on_real_data(frame, natural, label, family)


@pytest.mark.parametrize(
    ("label", "family"), [("RSBP", "gaussian"), ("RCONSC", "multinomial"), ("RDELAY", "poisson")]
)
def test_other_families_equal_statsmodels_on_stroke(label, family):
    newton.test_glm_equals_statsmodels_on_stroke(label, family)


def test_twelve_sites_share_one_slow_proxy(sandbox, tmp_path, monkeypatch):  # noqa: F811
    run = slow_network.test_sites_finish_behind_a_proxy_at_2_mbit_with_100_ms_of_delay
    run(sandbox, tmp_path, monkeypatch, sites=12)


def test_on_credit_the_defaults_are_level_with_pooled_xgboost(joined):  # noqa: F811
    files = {p: real_data(f"credit/default_credit_hetero_{p}.csv") for p in ("guest", "host")}
    results = fedmerit.run(files, vertical=True, id="id", label="y", model="trees", measure="none")
    holder = joined["guest"]
    model = xgboost.XGBClassifier(n_estimators=300, max_depth=4, learning_rate=0.03, n_jobs=1)
    model.fit(vertical_trees.pooled(joined, "training"), holder.training_labels)
    scores = model.predict_proba(vertical_trees.pooled(joined, "validation"))[:, 1]
    theirs = roc_auc_score(holder.rows["validation"].targets, scores)
    assert results["model"]["auroc"] > theirs - 0.005


def test_errors_match_the_spread_over_fresh_samples_and_like_sites_get_their_rows():
    runs = [
        valued.run(valued.drawn([600, 300, 60], seed=s), model="linear", seed=s) for s in range(100)
    ]
    rows, (low, high) = (
        np.array([600, 300, 60]) / 960,
        (np.array([valued.column(r, end) for r in runs]) for end in ("share_low", "share_high")),
    )
    assert ((low <= rows + 1e-6) & (rows - 1e-6 <= high)).mean() > 0.93
    assert np.mean([np.abs(valued.column(r) - rows).max() < 0.03 for r in runs]) >= 0.9
    gains, highs = (np.array([r["valuation"][key] for r in runs]) for key in ("gain", "gain_high"))
    assert (np.abs(gains - gains.mean()) < highs - gains).mean() > 0.9
    assert (highs - gains).mean() < 1.6 * 2.09 * gains.std()


def test_hundreds_of_tiny_sites_are_valued(monkeypatch):
    valued.test_tiny_sites_and_many_categories_are_valued(monkeypatch, tiny=250)


def test_the_digits_example_finds_the_noisy_site():
    results = runpy.run_path(str(ROOT / "examples" / "digits_cnn.py"))["main"]()
    assert min(values(results), key=values(results).get) == "east"
    assert not warnings_of(results, "no-signal")


def test_the_worked_example_runs_as_written_and_prints_what_it_shows(tmp_path):
    shutil.copy(real_data("stroke/twelve_countries.csv"), tmp_path)
    docs.assert_runs_as_written(docs.EXAMPLE, tmp_path)
