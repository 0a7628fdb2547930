"""The measures, through whole runs."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import (
    ALL_MEASURES,
    already_read,
    patients,
    run_network,
    sites,
    table,
    values,
    warnings_of,
    write,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import fedmerit
from fedmerit.core import limits as chunks
from fedmerit.models.registry import FAMILIES
from fedmerit.valuation import planning
from fedmerit.valuation.measures import MEASURES, Measure
from fedmerit.valuation.planning import affords_retraining, choose_budget

SITES = already_read(sites())
QUICK = {"label": "outcome", "rounds": 4, "skip_pooled": True}


def run(tables=None, **options):
    return run_network(tables or SITES, **QUICK | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"utility": "loss"},
        {"utility": "loss", "init": "kaiming", "baseline": "initial", "dropout": 0.2},
    ],
)
def test_retraining_and_per_round_measures_agree_in_round_one_only(options):
    results = run(measure=ALL_MEASURES, **options)
    history = results["history"]["contributions"]
    for whole in ("shapley", "loo"):
        retrained, averaged = (
            np.array(list(history[m].values())) for m in (whole, f"{whole}-round")
        )
        assert retrained[:, 0] == pytest.approx(averaged[:, 0], abs=1e-12)
        assert not np.allclose(retrained[:, -1], averaged[:, -1], atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"participation": 0.5}, {"evaluations": 33}])
def test_shapley_values_sum_to_the_whole_gain(options):
    results = run(sites((90,) * 6), measure=ALL_MEASURES, **options)
    for measure in ("shapley", "shapley-round", "shapley-additive"):
        assert sum(values(results, measure).values()) == pytest.approx(
            results["model"]["utility"] - 0.5
        )


def test_the_initial_baseline_makes_each_round_sum_to_the_gain_so_far():
    results = run(measure="shapley-round", baseline="initial", utility="loss")
    sums = results.history()["value"].to_numpy().reshape(4, 3).sum(axis=1)
    curve = np.array(results["history"]["model"]["utility"])
    assert sums == pytest.approx(curve[1:] - curve[0])


def test_per_round_values_equal_a_calculation_by_hand():
    # One full-batch step from zero on y = slope * x moves the weight to 2 * rate * slope.
    x = np.tile([-1.0, 1.0], 10)
    tables = {
        "a": pl.DataFrame({"x": x, "y": x}),
        "b": pl.DataFrame({"x": np.tile(x, 3), "y": -np.tile(x, 3)}),
    }
    results = fedmerit.run(
        tables, label="y", task="regression", validation=tables["a"], model="linear", utility="loss",
        rounds=1, epochs=1, batch_size=1000, learning_rate=0.1, measure=ALL_MEASURES,
    )  # fmt: skip

    def shapley(none, a, b, both):
        none, a, b, both = (-((1 - weight) ** 2) for weight in (none, a, b, both))
        return {"a": (a - none + both - b) / 2, "b": (b - none + both - a) / 2}

    assert values(results, "shapley-round") == pytest.approx(shapley(0, 0.2, -0.2, -0.1), abs=1e-6)
    assert values(results, "shapley-additive") == pytest.approx(
        shapley(0, 0.05, -0.15, -0.1), abs=1e-6
    )
    assert values(results, "loo") == pytest.approx({"a": 1.44 - 1.21, "b": 0.64 - 1.21}, abs=1e-6)


def test_a_coalitions_model_is_the_one_that_it_would_train_by_itself():
    # Identical marginals give every subset of sites the same schema.
    base, random = table(120, 0), np.random.default_rng(0)
    tables = {s: base.with_columns(dose=pl.Series(random.permutation(base["dose"]))) for s in "abc"}
    options = {"validation": table(400, 9), "utility": "loss", "accept": "identical-files"}
    whole, pair = run(tables, **options), run({s: tables[s] for s in "ac"}, **options)
    loss = whole["model"]["utility"] - pair["model"]["utility"]
    assert values(whole, "loo")["b"] == pytest.approx(loss, abs=1e-6)


@pytest.mark.slow
def test_full_batch_fedavg_reaches_pooled_logistic_regression(tmp_path):
    tables, fresh = sites((300, 80, 40)), table(200, 9)
    options = {
        "model": "linear",
        "rounds": 220,
        "epochs": 1,
        "batch_size": 10**6,
        "learning_rate": 2,
    }
    results = run(tables, validation=fresh, measure="none", out=tmp_path, **options)
    pooled = pl.concat(tables.values())
    inputs = [frame.drop("outcome").to_dummies("ward").to_numpy() for frame in (pooled, fresh)]
    theirs = LogisticRegression(C=1e9, tol=1e-10, max_iter=10**4).fit(inputs[0], pooled["outcome"])
    ours = fedmerit.predict(tmp_path, fresh)["score"].to_numpy()
    assert ours == pytest.approx(theirs.predict_proba(inputs[1])[:, 1], abs=2e-3)
    assert results["model"]["loss"] == pytest.approx(log_loss(fresh["outcome"], ours))
    assert results["model"]["utility"] == pytest.approx(roc_auc_score(fresh["outcome"], ours))
    assert results["sites"]["a"]["rows_train"] == 300
    equal = run(tables, validation=fresh, measure="none", weighting="equal", **options)
    assert abs(equal["model"]["loss"] - results["model"]["loss"]) > 1e-4


def test_scores_are_weighted_by_validation_rows_and_split_by_viewer():
    results = run(utility="loss")
    rows = results.sites["rows_validation"].to_numpy()
    assert rows.tolist() == [60, 45, 30]
    assert results["model"]["loss"] == pytest.approx(
        -np.average(results.sites["utility"], weights=rows)
    )
    matrix = [list(row.values()) for row in results["peers"]["shapley"].values()]
    assert np.average(matrix, axis=0, weights=rows) == pytest.approx(list(values(results).values()))


def test_measuring_never_changes_training_or_the_scores_alone(tmp_path):
    off = run(measure="none", dropout=0.1, out=tmp_path / "off")
    on = run(measure=ALL_MEASURES, dropout=0.1, out=tmp_path / "on")
    assert len({(r.folder / "model.safetensors").read_bytes() for r in (off, on)}) == 1
    assert off["sites"] == on["sites"]
    assert "contributions" not in off


@pytest.mark.slow
def test_results_ignore_file_order_workers_and_chunking(tmp_path, monkeypatch):
    paths = write(tmp_path, sites((200, 150, 100, 60, 40)))
    options = {"measure": ALL_MEASURES, "evaluations": 29, "participation": 0.8}
    first = run(paths, workers=1, out=tmp_path / "first", **options)
    monkeypatch.setattr(chunks, "_CHUNK_BYTES", 10_000)
    second = run(paths[::-1], workers=5, out=tmp_path / "second", **options)
    assert json.dumps(dict(first)) == json.dumps(dict(second))
    assert first.digest == second.digest
    assert values(first) != values(run(paths, seed=1, **options))


@pytest.mark.parametrize("evaluations", [None, 33])
def test_a_free_rider_is_flagged_and_earns_nothing_additively(evaluations):
    options = {"measure": "shapley-additive,shapley", "evaluations": evaluations}
    results = run(sites((100,) * 6), plant={"b": "free-rider"}, **options)
    assert values(results, "shapley-additive")["b"] == 0
    assert min(values(results), key=values(results).get) == "b"
    assert [flag["site"] for flag in results["flags"] if flag["kind"] == "free-rider"] == ["b"]


def test_absent_sites_get_zero_for_that_round():
    results = run(
        sites((80,) * 4), measure="loo-round", participation=0.5, rounds=6, utility="loss"
    )
    paid = results.history().filter(pl.col("value") != 0)
    assert paid.group_by("round").len()["len"].to_list() == [2] * 6
    attended = dict(results.sites.select("site", "rounds_attended").rows())
    assert dict(paid.group_by("site").len().rows()) == {s: n for s, n in attended.items() if n}


@pytest.mark.parametrize(
    ("task", "least"), [("binary", 0.88), ("multiclass", 0.83), ("regression", 0.68)]
)
@pytest.mark.parametrize("model", ["mlp", "linear"])
@pytest.mark.slow
def test_the_defaults_learn_and_rank_wrong_labels_last(task, least, model):
    tables, options = sites((300,) * 3, task), {"rounds": None, "model": model}
    clean = run(tables, **options)
    assert (clean["task"], clean["model"]["utility"] > least) == (task, True)
    # Unlike AUROC, R squared on wrong labels rewards a timid model, so it needs clean rows.
    trusted = table(300, 9, task) if task == "regression" else None
    noisy = run(tables, **options, plant="c=label-noise:0.45", validation=trusted)
    assert min(values(noisy), key=values(noisy).get) == "c"


def test_a_one_class_site_is_valued_but_does_not_score():
    tables = sites()
    tables["c"] = tables["c"].filter(outcome="no")
    results = run(tables)
    assert (results["utility"], results["sites"]["c"]["utility"]) == ("auroc", None)
    assert set(results["peers"]["shapley"]) == {"a", "b"}
    assert warnings_of(results, "one-class")[0]["site"] == "c"
    tables["b"] = tables["b"].filter(outcome="yes")
    fallen = run(tables)
    assert fallen["utility"] == "loss"
    assert warnings_of(fallen, "other-utility")


def test_a_label_without_signal_is_called_out():
    noise = pl.col("outcome").shuffle(seed=0)
    results = run({site: frame.with_columns(noise) for site, frame in sites((2000, 2000)).items()})
    assert warnings_of(results, "no-signal")
    assert not warnings_of(run(), "no-signal")


def test_the_default_measure_follows_the_cost(monkeypatch):
    assert affords_retraining(12, 10**5, 0, None) and not affords_retraining(12, 10**8, 0, None)
    assert choose_budget(("shapley", "loo"), None, 4, 4, 10**5).coalitions == {"retraining": 15}
    assert choose_budget(("shapley", "loo"), None, 12, 12, 10**5).coalitions == {"retraining": 97}
    monkeypatch.setattr(planning, "_BEARABLE_STEPS", -1)
    for options, measures in [({}, ["shapley-additive"]), ({"model": "glm"}, ["loo"])]:
        results = run(**options)
        assert list(results["contributions"]) == ["aumann-shapley", *measures]
        assert not warnings_of(results, "cheaper-measure")[0]["caution"]
    assert list(run(measure="shapley")["contributions"]) == ["shapley"]
    monkeypatch.setattr(planning, "plan_basis", lambda *_: (None, []))
    (notice,) = warnings_of(run(), "cheaper-measure")
    assert notice["caution"] and "so the measure is shapley-additive. --measure" in notice["detail"]


@pytest.fixture
def added_measures(monkeypatch):
    def once(view):
        return {site: rows.rows_train for site, rows in view.plan.sites.items()}

    def each(view):
        return view.by_site(np.ones(len(view.trained)))

    added = {
        "once": Measure("Once", "Rows.", "us", reduction="last", code=once, taken="at-start"),
        "each": Measure("Each", "One.", "us", reduction="mean", code=each),
    }
    points = {name: SimpleNamespace(load=lambda own=own: own) for name, own in added.items()}
    monkeypatch.setattr(MEASURES, "_added", points)
    return list(added)


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("model", FAMILIES)
def test_another_packages_measure_works_with_every_family(added_measures, model, secure):
    tables, options = sites(), {"set": "trees=2"} if model == "trees" else {}
    if model == "cox":
        tables = {site: patients(150, seed) for seed, site in enumerate("abc")}
        options = {"label": "died", "time": "months"}
    options |= {"rounds": None if model in ("glm", "cox") else 2, "secure_aggregation": secure}
    results = run(tables, model=model, measure=added_measures, pool=90, **options)
    assert values(results, "once") == dict(results.sites.select("site", "rows_train").rows())
    assert values(results, "each") == dict.fromkeys("abc", 1)
    assert results["payment"]["measure"] == "once"


def test_another_packages_measure_is_refused_where_no_server_would_run_it(added_measures):
    with pytest.raises(fedmerit.InputError, match="once needs a server"):
        run(measure="once", topology="complete")


def test_the_shown_history_follows_the_options():
    options = {"cumulative": True, "normalise": "l2"}
    results = run(measure="shapley-round", **options)
    total = np.array(list(values(results, "shapley-round").values()))
    expected = total / np.linalg.norm(total)
    assert [
        line[-1] for line in results["history"]["shown"]["shapley-round"].values()
    ] == pytest.approx(expected)
    assert list(results["normalised"]["shapley-round"]["l2"].values()) == pytest.approx(expected)
    assert results.history(**options).tail(3)["value"].to_numpy() == pytest.approx(expected)


def test_a_tiny_site_with_similar_labels_cannot_decide_r2():
    tables = sites((600, 600, 8), "regression")
    tables["c"] = tables["c"].with_columns(outcome=100 + pl.col("outcome") / 100)
    results = run(tables)
    assert results["sites"]["c"]["utility"] is None
    assert values(results, field="share")["c"] < 0.2
