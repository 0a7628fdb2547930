"""Whole studies on public data, with the defaults. They are slow because those are what is tested."""

import numpy as np
import pytest
from helpers import HEART, real_data, run_network, values, warnings_of

import fedmerit
from fedmerit.demo import adult, site_tables

pytestmark = pytest.mark.slow

EQUAL = dict.fromkeys("abcd", 0.25)
MODEL_ONLY = {"measure": "none", "skip_pooled": True}


def test_adult_learns_with_the_defaults():
    results = run_network(site_tables(EQUAL), label="income")
    assert results["model"]["utility"] >= 0.90
    assert results["model"]["accuracy"] >= 0.85
    assert not results["flags"]
    # The census wrote every larger gain as 99999.
    cautions = [(own["kind"], own["column"]) for own in results["warnings"] if own["caution"]]
    assert cautions == [("stand-in", "capital-gain")]


def test_wrong_labels_come_last_on_adult():
    results = run_network(site_tables(EQUAL, 1), label="income", plant="c=label-noise:0.3", seed=1)
    assert min(values(results), key=values(results).get) == "c"


def test_raw_adult_files_need_only_columns_and_label():
    files = [real_data("adult/adult.data"), real_data("adult/adult.test")]
    results = run_network(files, columns=adult().columns, label="income", rounds=1, **MODEL_ONLY)
    rows = {site: s["rows_train"] + s["rows_validation"] for site, s in results["sites"].items()}
    assert rows == {"adult.data": 32_561, "adult.test": 16_281}
    assert results["classes"] == ["<=50K", ">50K"]


def test_the_heart_hospitals_run_once_their_zeros_are_settled():
    files = list(real_data("heart").iterdir())
    for missing, stops in (((), ["chol", "chol"]), ("chol=0", [])):
        found = fedmerit.check(files, **HEART | {"accept": (), "missing": missing})["warnings"]
        assert [own["column"] for own in found if own["stops"]] == stops
    runs = [run_network(files, **HEART)]
    runs += [run_network(files, seed=seed, **HEART, **MODEL_ONLY) for seed in range(1, 5)]
    assert np.mean([results["model"]["utility"] for results in runs]) > 0.80
    (constant,) = warnings_of(runs[0], "constant-column")
    assert (constant["site"], constant["column"]) == ("processed.switzerland", "chol")


def test_the_stroke_countries_run_as_they_are():
    file = real_data("stroke/twelve_countries.csv")
    results = run_network(file, site_column="COUNTRY", label="DEAD_OR_DEPENDENT")
    assert results["model"]["utility"] == pytest.approx(0.79, abs=0.015)
    assert results["estimators"]["shapley"]["name"] == "regression"
    assert len(values(results)) == 12
    assert min(values(results).values()) > 0


def test_compas_leaks_its_label_through_one_column():
    file = real_data("compas/compas-two-years-reduced.csv")
    found = fedmerit.check(file, site_column="sex", label="two_year_recid")
    assert [warning["column"] for warning in warnings_of(found, "leak")] == ["is_recid"]
