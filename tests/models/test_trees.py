"""Boosted trees against XGBoost, and against what must not change them."""

import json

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import xgboost
from helpers import people, sites, stopped_after, table, values, warnings_of
from scipy.special import expit, softmax

import fedmerit

QUICK = {"label": "outcome", "model": "trees", "measure": "none", "skip_pooled": True}


def grown(folder, tables, *settings, **options):
    results = fedmerit.run(tables, out=folder, set=settings, **QUICK | options)
    return results, safetensors.numpy.load_file(folder / "model.safetensors")


def schema_of(folder):
    return json.loads((folder / "schema.json").read_text())["table"]


def dealt(frame, *sizes):
    ends = np.cumsum([0, *sizes, len(frame) - sum(sizes)])
    return {f"s{i}": frame[ends[i] : ends[i + 1]] for i in range(len(ends) - 1)}


def assert_same(first, second):
    assert first.keys() == second.keys() and len(first["value"])
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], name)


def coarse(rows, seed, task="binary"):
    """So few values that any program bins them alike. A missing `dose` is informative."""
    frame, random = table(rows, seed, task), np.random.default_rng(seed)
    is_missing = (random.random(rows) < 0.3) & (frame["dose"].to_numpy() < 4)
    return frame.with_columns(
        age=pl.col("age") // 5 * 5,
        dose=pl.Series(
            np.where(is_missing, np.nan, frame["dose"].clip(2, 8).round() / 10)
        ).fill_nan(None),
        ward=pl.col("ward") + pl.Series(random.choice([" a", " b"], rows)),
    )


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_trees_equal_those_of_xgboost_on_the_pooled_rows(task, tmp_path):
    frame = coarse(1500, 0, task)
    settings = "trees=12", "depth=3", "stop-share=0", "min-leaf=1", "shrinkage=0.3", "penalty=2"
    settings += ("category-cost=0",)
    options = {"validation": coarse(100, 1, task), "min_count": 1}
    _, tensors = grown(tmp_path, dealt(frame, 900, 450), *settings, **options)
    target, inputs = schema_of(tmp_path)["target"], frame.drop("outcome").to_dict(as_series=False)
    classes = [found["name"] for found in target["classes"]]
    wards = np.unique(inputs["ward"], return_inverse=True)[1]
    matrix = xgboost.DMatrix(
        np.array([inputs["age"], inputs["dose"], wards], float).T,
        [classes.index(name) for name in frame["outcome"]]
        if classes
        else (frame["outcome"].to_numpy() - target["mean"]) / target["scale"],
        base_margin=np.tile(tensors["base"], (len(frame), 1)),
        feature_types=["q", "q", "c"],
        enable_categorical=True,
    )
    objective = {
        "binary": {"objective": "binary:logistic"},
        "multiclass": {"objective": "multi:softprob", "num_class": 3},
        "regression": {"objective": "reg:squarederror"},
    }[task]
    same = {"max_depth": 3, "eta": 0.3, "lambda": 2, "min_child_weight": 1e-3, "nthread": 1}
    booster = xgboost.train(objective | same | {"max_cat_to_onehot": 1}, matrix, 12)
    theirs = booster.predict(matrix, output_margin=True).astype(float)
    expected = {
        "binary": expit,
        "multiclass": lambda margins: softmax(margins, axis=1).max(axis=1),
        "regression": lambda margins: margins * target["scale"] + target["mean"],
    }[task](theirs)
    np.testing.assert_allclose(fedmerit.predict(tmp_path, frame)["score"], expected, rtol=2e-5)
    gains = booster.get_score(importance_type="total_gain")
    shares = {c: gains[f"f{i}"] / sum(gains.values()) for i, c in enumerate(inputs)}
    found = fedmerit.load(tmp_path).importance
    assert dict(found.select("column", "share").rows()) == pytest.approx(shares, abs=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_the_stored_arrays_alone_give_the_predictions_from_raw_values(tmp_path):
    """As the manual describes them, on missing values, unseen categories and values at the thresholds."""
    random = np.random.default_rng(0)
    towns = pl.Series([f"town {n}" for n in random.integers(60, size=3000)])
    frame = coarse(3000, 0).with_columns(town=towns)
    _, tensors = grown(tmp_path, dealt(frame, 2000), "trees=15", "stop-share=0", "category-cost=0")
    schema = schema_of(tmp_path)
    at = tensors["threshold"][tensors["column"] == 0].astype(float)
    new = frame[:400].with_columns(
        age=pl.Series(random.choice([*at, *(at - 1e-9), *(at - 1e-4), np.nan], 400)).fill_nan(None),
        town=pl.Series(random.choice([*towns[:50], *["new", ""] * 5], 400)),
    )

    def goes_left(row, tree, node):
        column = tensors["column"][tree, 0, node]
        if column < 0:
            return True
        feature = [*schema["numbers"], *schema["categories"]][column]
        if (value := row[feature["name"]]) in (None, ""):
            return tensors["missing_left"][tree, 0, node]
        if "categories" not in feature:
            return np.float32(value) < tensors["threshold"][tree, 0, node]
        known = feature["categories"]
        code = known.index(value) if value in known else len(known) + 1
        return tensors["left_codes"][tree, 0, node, code]

    def margin(row):
        total = tensors["base"][0]
        for tree in range(15):
            node = 0
            while node < 15:
                node = 2 * node + 2 - goes_left(row, tree, node)
            total += tensors["value"][tree, 0, node - 15]
        return total

    assert tensors["left_codes"][..., 48:].any()
    expected = expit([margin(row) for row in new.iter_rows(named=True)])
    np.testing.assert_allclose(fedmerit.predict(tmp_path, new)["score"], expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_the_trees_are_the_same_however_the_rows_are_divided_or_masked(task, tmp_path):
    frame, options = (
        table(900, 0, task),
        {"validation": table(60, 1, task), "set": "trees=9", "min_count": 1},
    )
    ways = [
        (dealt(frame, 450), {}),
        (dealt(frame.sort("dose"), 60, 300, 100), {"workers": 1, "rounds": 2}),
        (dealt(frame, 200, 300), {"secure_aggregation": True}),
    ]
    models = []
    for index, (tables, more) in enumerate(ways):
        fedmerit.run(tables, out=tmp_path / str(index), **QUICK | options | more)
        models.append(safetensors.numpy.load_file(tmp_path / str(index) / "model.safetensors"))
    assert_same(models[0], models[1])
    assert_same(models[0], models[2])


@pytest.mark.slow
def test_a_site_shares_its_rows_among_threads_without_changing_a_bit(tmp_path, monkeypatch):
    _, whole = grown(tmp_path / "whole", sites(), "trees=8")
    monkeypatch.setattr("fedmerit.models.trees.binned_rows._LEAST_BLOCK", 20)
    monkeypatch.setattr("fedmerit.models.trees.binned_rows._CELLS_A_BLOCK", 20)
    monkeypatch.setattr("fedmerit.models.trees.binned_rows._BRIEF_CELLS", 20)
    monkeypatch.setattr("fedmerit.core.limits._CHUNK_BYTES", 1)
    for workers in (1, 3):
        options = {"workers": workers, "measure": "loo"}
        assert_same(whole, grown(tmp_path / str(workers), sites(), "trees=8", **options)[1])


def test_coalitions_grow_the_model_that_they_would_grow_by_themselves():
    # With the same labels at every site, all coalitions start from the same base rate.
    frames = [coarse(1200, seed).group_by("outcome", maintain_order=True) for seed in range(3)]
    tables = {site: frame.head(200) for site, frame in zip("abc", frames, strict=True)}
    options = {"validation": coarse(300, 9), "set": ["trees=15", "stop-share=0"], "min_count": 1}
    results = fedmerit.run(tables, **QUICK | options | {"measure": "loo", "skip_pooled": False})
    without = fedmerit.run({site: tables[site] for site in "bc"}, **QUICK | options)
    expected = results["model"]["utility"] - without["model"]["utility"]
    assert values(results, "loo")["a"] == pytest.approx(expected, abs=1e-12)
    assert results["pooled"]["utility"] == results["model"]["utility"]
    alone = fedmerit.run(tables, **QUICK | options | {"measure": "shapley"})["sites"]
    assert alone == results["sites"]


def test_the_rows_that_judge_the_model_have_no_say_in_when_it_stops(tmp_path):
    judged = table(200, 5)
    shuffled = judged.with_columns(pl.col("outcome").shuffle(0))
    results, first = grown(tmp_path / "a", sites(), validation=judged)
    assert_same(first, grown(tmp_path / "b", sites(), validation=shuffled)[1])
    found = results["trees"]
    assert (found["stopped"], found["grown"] - found["trees"]) == ("early", 20)
    assert found["rows_fitted"] + found["rows_stopping"] == 450
    assert first["rows"].sum(axis=2) == pytest.approx(found["rows_fitted"], rel=0.25)


@pytest.mark.parametrize("copies", [{"person": "id"}, {}])
def test_a_persons_rows_and_a_rows_copies_are_not_used_to_stop_on_each_other(copies, tmp_path):
    """The labels are noise, so only remembering a person could lower the stopping rows' loss."""
    random = np.random.default_rng(0)
    frame = pl.DataFrame(random.normal(size=(600, 4))).with_row_index("id")
    frame = frame.with_columns(outcome=pl.Series(random.random(600) < 0.5))
    visits = pl.concat([frame] * 4).sort("id")
    if copies:
        visits = visits.with_columns(pl.col("column_0") + random.normal(0, 1e-3, len(visits)))
    else:
        visits, frame = visits.drop("id"), frame.drop("id")
    results, tensors = grown(tmp_path, dealt(visits, 1200), validation=frame, **copies)
    assert results["trees"]["trees"] < 20
    assert (
        tensors["rows"].sum(axis=2) * (4 if copies else 1) == results["trees"]["rows_fitted"]
    ).all()


def test_leaves_hold_min_count_rows(tmp_path):
    frame = table(1200, 0)
    options = {"validation": table(50, 1), "min_count": 40}
    results, tensors = grown(tmp_path, dealt(frame, 600), "trees=40", "stop-share=0", **options)
    assert results["trees"]["min_leaf"] == 40 <= tensors["rows"][tensors["rows"] > 0].min()
    settings = "trees=40", "stop-share=0", "min-leaf=40"
    _, tensors = grown(
        tmp_path / "exact", dealt(frame, 600), *settings, **options | {"min_count": 1}
    )
    assert tensors["rows"][tensors["rows"] > 0].min() >= 40


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [np.exp, lambda x: 1e-9 * x, lambda x: x + 1e4, lambda x: np.where(x == x.max(), 1e9, x)],
)
def test_bins_are_quantiles_whatever_the_scale_or_the_outliers(change, tmp_path):
    x = np.random.default_rng(0).normal(0, 3, 4000)
    frame = pl.DataFrame({"x": change(x), "outcome": x})
    settings = "trees=30", "bins=8", "stop-share=0"
    _, tensors = grown(tmp_path, dealt(frame, 1000), *settings, validation=frame[:50])
    cuts = np.unique(tensors["threshold"][tensors["column"] == 0])
    counts = np.bincount(cuts.searchsorted(change(x)))
    np.testing.assert_allclose(counts, [500] * 8, atol=65)


def test_being_missing_can_be_all_that_a_column_says():
    random = np.random.default_rng(0)
    is_missing = random.random(600) < 0.4
    frame = pl.DataFrame(
        {"x": np.where(is_missing, np.nan, random.normal(size=600)), "outcome": is_missing}
    )
    results = fedmerit.run(dealt(frame.fill_nan(None), 300), **QUICK, set="depth=1")
    assert results["model"]["accuracy"] == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("missing", "score"), [(4, 0), (12, 1)])
def test_too_few_missing_values_to_learn_from_go_with_the_larger_side(missing, score, tmp_path):
    x = np.tile(np.arange(4.0), 100)
    frame = pl.DataFrame(
        {"x": [*x, *[None] * missing], "outcome": np.r_[x == 3, np.ones(missing, bool)]}
    )
    settings = "trees=1", "depth=1", "stop-share=0", "shrinkage=1"
    grown(tmp_path, dealt(frame, 200), *settings, validation=frame[:40])
    assert fedmerit.predict(tmp_path, frame)["score"][-1] == pytest.approx(score, abs=0.25)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_a_column_of_many_categories_is_used_only_if_it_tells_something(task):
    random = np.random.default_rng(0)
    x, useless, useful = random.normal(size=4000), *random.integers(80, size=(2, 4000))
    y = x + useful % 2 + random.normal(size=4000)
    names = {"useless": [f"k{n}" for n in useless], "useful": [f"k{n}" for n in useful]}
    frame = pl.DataFrame({"x": x, **names, "outcome": y > 0.5 if task == "binary" else y})
    # The sites' noise adds to what chance gains.
    for min_count, most in ((1, 0.05), (5, 0.07)):
        found = fedmerit.run(dealt(frame, 2000), **QUICK, min_count=min_count)["importance"]
        assert found["useless"]["share"] < most < 0.1 < found["useful"]["share"]


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e60), (1e4, 1)])
def test_numbers_too_fine_for_a_float32_are_named(offset, scale):
    frame = table(300, 0).with_columns(pl.col("dose") * scale + offset)
    named = warnings_of(fedmerit.run(dealt(frame, 150), **QUICK, set="trees=1"), "coarse-numbers")
    assert [notice["column"] for notice in named] == ["dose"] * (offset != 1e4)


def test_a_table_of_few_distinct_rows_is_learnt_whole():
    random = np.random.default_rng(0)
    a, b = random.choice(["p", "q", "r"], (2, 2000))
    frame = pl.DataFrame({"a": a, "b": b, "outcome": (a == "p") != (b == "q")})
    assert fedmerit.run(dealt(frame, 900), **QUICK)["model"]["accuracy"] == 1


def test_a_model_without_a_tree_is_saved_and_predicts_the_base_rate(tmp_path):
    frame = pl.DataFrame({"x": np.arange(400) // 2 % 2, "outcome": np.arange(400) % 2})
    results, tensors = grown(tmp_path, dealt(frame, 200), "min-leaf=1000")
    assert results["trees"]["trees"] == len(tensors["value"]) == 0
    assert results["importance"] == {"x": {"share": 0, "splits": 0}}
    assert warnings_of(results, "no-signal")
    assert set(fedmerit.predict(tmp_path, frame)["score"]) == {0.5}


def test_a_run_says_when_the_number_of_trees_was_not_chosen_by_the_rows():
    assert warnings_of(fedmerit.run(sites(), **QUICK, set="trees=3"), "tree-limit")
    results = fedmerit.run(sites((30, 30)), **QUICK)
    assert warnings_of(results, "few-stopping-rows") and results["trees"]["trees"] == 20


@pytest.mark.slow
@pytest.mark.parametrize("commits", [1, 3])
def test_a_stopped_run_resumes_to_the_same_files(commits, tmp_path):
    options = {"label": "outcome", "model": "trees", "pool": 100, "set": "trees=40", "rounds": 8}
    whole = fedmerit.run(sites(), out=tmp_path / "whole", **options)
    stopped_after(commits, sites(), out=tmp_path / "cut", **options)
    assert dict(fedmerit.run(sites(), out=tmp_path / "cut", resume=True, **options)) == dict(whole)
    models = {(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "cut")}
    assert len(models) == 1
    fedmerit.verify(tmp_path / "cut")
    assert list(whole["contributions"]) == ["aumann-shapley", "shapley", "loo"]
    assert "What the trees go by" in (tmp_path / "cut" / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("least", [10, 1000])
def test_a_refit_grows_the_judged_number_of_trees_on_every_row(least, tmp_path):
    judged = fedmerit.run(sites(), **QUICK, set=f"min-leaf={least}")
    count, options = judged["trees"]["trees"], {"refit": True, "leave_site_out": True}
    results, tensors = grown(tmp_path / "refit", sites(), f"min-leaf={least}", **options)
    assert results["model"] == judged["model"] and set(results["external"]) == set("abc")
    assert (len(tensors["value"]), results["trees"]["rows_fitted"]) == (count, 450)
    assert fedmerit.verify(tmp_path / "refit")
    if count:
        fixed = f"trees={count}", "stop-share=0"
        assert_same(tensors, grown(tmp_path / "all", sites(), *fixed, validation=table(50, 9))[1])


def test_a_free_rider_adds_nothing_and_is_flagged():
    results = fedmerit.run(sites(), **QUICK | {"measure": "loo"}, plant="c=free-rider")
    assert values(results, "loo")["c"] == 0
    assert ("c", "free-rider") in {(flag["site"], flag["kind"]) for flag in results["flags"]}


@pytest.mark.parametrize("masks", [False, True])
def test_group_thresholds_repair_the_trees(masks, tmp_path):
    tables = {site: people(1200, seed, bias=2) for seed, site in enumerate("abc")}
    fair = {"sensitive": "sex", "fair": "statistical-parity", "mitigation": "hardt"}
    grown(tmp_path, tables, "trees=12", label="hired", secure_aggregation=masks, **fair)
    new = people(5000, 9, bias=2)
    hired = (fedmerit.predict(tmp_path, new)["prediction"] == "yes").to_numpy()
    male = (new["sex"] == "m").to_numpy()
    assert abs(hired[male].mean() - hired[~male].mean()) < 0.1
    assert (hired == (new["hired"] == "yes").to_numpy()).mean() > 0.7
