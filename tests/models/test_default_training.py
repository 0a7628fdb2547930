import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import real_data, run_network, sites, table

import fedmerit
from fedmerit.demo import adult
from fedmerit.federation.averaging import LocalModels, Normalisation, coefficients

QUICK = {"label": "outcome", "measure": "none", "skip_pooled": True}


def risks(tables, folder, **options):
    run_network(tables, **QUICK | options, out=folder)
    whole = pl.concat(tables.values())
    return fedmerit.predict(folder, whole).to_numpy()[:, -1].astype(float), whole[
        "outcome"
    ] == "yes"


def test_fednova_follows_the_articles_formula():
    sizes, steps = {"a": 900, "b": 100}, {"a": 30, "b": 2}
    effective = 0.9 * 30 + 0.1 * 2
    assert coefficients(sizes, Normalisation(steps, damped=False)) == pytest.approx(
        {"a": effective * 0.9 / 30, "b": effective * 0.1 / 2}
    )
    equal = Normalisation({"a": 7, "b": 7}, damped=True)
    assert coefficients(sizes, equal) == pytest.approx({"a": 0.9, "b": 0.1})


def test_many_sites_at_their_optimum_are_not_overshot():
    sizes = {"big": 5000} | {f"s{i}": 100 for i in range(50)}
    reaches = {site: size / 10 for site, size in sizes.items()}
    assert sum(coefficients(sizes, Normalisation(reaches, damped=False)).values()) > 10
    assert sum(coefficients(sizes, Normalisation(reaches, damped=True)).values()) == pytest.approx(
        1.5
    )


def test_a_coalition_of_one_is_its_local_model_and_the_additive_game_adds_up():
    local = {"a": np.float32([1, 0]), "b": np.float32([0, 1])}
    steps = Normalisation({"a": 30, "b": 2}, damped=False)
    updates = LocalModels(1, np.zeros(2, np.float32), local, {"a": 900, "b": 100}, {}, steps)
    each = np.eye(2, dtype=bool)
    assert updates.models("round", each, ["a", "b"]) == pytest.approx(np.eye(2))
    assert updates.models("additive", each, ["a", "b"]).sum(axis=0) == pytest.approx(
        updates.average()
    )
    assert updates.average() == pytest.approx(updates.shares)


def test_the_default_counts_a_sites_size_once(tmp_path):
    """The small site has far fewer positives, and nothing in the columns shows whose a row is."""
    small = table(2400, 1)
    small = small.with_columns(outcome=pl.Series(["no"] * 1600 + small["outcome"][1600:].to_list()))
    tables = {"big": table(5600, 0), "small": small}
    (new, observed), (old, _) = (
        risks(tables, tmp_path / str(name), algorithm=name) for name in (None, "fedavg")
    )
    assert abs(new.mean() - observed.mean()) < 0.01 < 0.02 < abs(old.mean() - observed.mean())


@pytest.mark.parametrize(
    ("options", "algorithm"),
    [
        ({}, "fednova"),
        ({"model": "linear", "secure_aggregation": True}, "fednova"),
        ({"learning_rate": 0.1}, "fedavg"),
        ({"weighting": "equal"}, "fedavg"),
        ({"topology": "ring"}, "fedavg"),
        ({"model": "glm"}, "fedavg"),
    ],
)
def test_which_algorithm_is_the_default(options, algorithm):
    assert run_network(sites(), **QUICK | options, rounds=1)["settings"]["algorithm"] == algorithm


def test_masks_do_not_change_fednova():
    tables = sites((900, 150, 60))
    plain, masked = (
        run_network(tables, **QUICK, rounds=12, secure_aggregation=s) for s in (None, True)
    )
    assert masked["model"] == pytest.approx(plain["model"], abs=1e-5)


def test_fedadam_learns_and_needs_no_tuned_local_rate():
    """With a local rate far too low, only the adaptive server gets anywhere."""
    tables = sites((600, 400, 200))
    loss = {
        (name, rate): run_network(tables, **QUICK, algorithm=name, learning_rate=rate)["model"][
            "loss"
        ]
        for name in ("fedadam", "fednova")
        for rate in (None, 0.001)
    }
    assert loss["fedadam", None] < loss["fednova", None] + 0.02
    assert loss["fedadam", 0.001] < loss["fednova", 0.001] - 0.1


def test_the_default_is_calibrated_on_stroke(tmp_path):
    file = real_data("stroke") / "twelve_countries.csv"
    options = QUICK | {"label": "DEAD_OR_DEPENDENT", "site_column": "COUNTRY"}
    run_network(file, **options, out=tmp_path / "run")
    risk = fedmerit.predict(tmp_path / "run", file).to_numpy()[:, -1].astype(float)
    observed = pl.read_csv(file)["DEAD_OR_DEPENDENT"].to_numpy()
    fit = sm.Logit(observed, sm.add_constant(np.log(risk / (1 - risk)))).fit(disp=0)
    assert risk.mean() == pytest.approx(observed.mean(), abs=0.01)
    assert fit.params[1] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_the_default_serves_adults_doctorates():
    """The split of Mohri et al. 2019: a linear model of the categorical columns."""
    rows, doctors = adult().select(pl.col(pl.String)), pl.col("education") == "Doctorate"
    tables = {"doctorate": rows.filter(doctors), "others": rows.filter(~doctors)}
    options = QUICK | {"label": "income", "model": "linear", "utility": "accuracy"}
    assert run_network(tables, **options)["sites"]["doctorate"]["utility"] >= 0.68
