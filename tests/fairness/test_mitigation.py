"""Each mitigation in its limit, and at its job."""

import numpy as np
import polars as pl
import pytest
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from helpers import already_read, command, people, run_network, stopped_after, write
from sklearn.linear_model import LogisticRegression, Ridge

import fedmerit
from fedmerit.contrib.mitigations import levelling_growth, posterior_means
from fedmerit.data import encoding as features
from fedmerit.fairness.mitigations import ascend, independence_weights, repair_table
from fedmerit.fairness.settings import MITIGATIONS

ROWS, HELD = people(6000, 0, lead=1), people(6000, 1, lead=1)
# No site could see or close the gap alone: each holds one group.
SITES = already_read({"f": ROWS.filter(sex="f"), "m": ROWS.filter(sex="m")})
MIXED = already_read({"a": ROWS[:3000], "b": ROWS[3000:]})
SMALL = already_read({"a": ROWS[:400], "b": ROWS[400:800]})
OPTIONS = {
    "label": "hired", "sensitive": "sex", "model": "linear", "rounds": 10, "measure": "none",
    "skip_pooled": True, "fair": "statistical-parity", "validation": already_read({"v": HELD})["v"],
}  # fmt: skip
BRIEF = OPTIONS | {"rounds": 3, "validation": None}


def mitigated(tables=MIXED, **options):
    return run_network(tables, **OPTIONS | options)["mitigation"]


@pytest.mark.parametrize("method", ["constraint", "omnifair", "hardt"])
@pytest.mark.parametrize("fair", ["statistical-parity", "equal-opportunity", "equalized-odds"])
@pytest.mark.slow
def test_the_tolerance_is_met_on_new_rows_though_each_site_holds_one_group(method, fair):
    found = mitigated(
        SITES, mitigation=method, fair=fair, tolerance=0.06, rounds=20, batch_size=256
    )
    assert found["before"]["gap"] > 0.2 and found["met"]
    assert found["after"]["accuracy"] > 0.68


@pytest.mark.slow
@pytest.mark.parametrize("method", MITIGATIONS)
def test_at_its_defaults_each_method_does_its_job(method):
    options = {name: OPTIONS[name] for name in ("label", "sensitive", "measure", "validation")}
    # Quantile repair is for a model that does not read the group.
    options |= {"drop": "sex"} if method == "feldman" else {}
    fair = MITIGATIONS[method].criteria[0]
    found = run_network(MIXED, **options, mitigation=method, fair=fair)["mitigation"]
    before, after = found["before"], found["after"]
    if MITIGATIONS[method].aims:
        assert after["interval"][0] <= 0.02 < 0.15 < before["gap"]
    # These two level the labels' rates, and leave the part of the gap that follows skill.
    assert after["gap"] < (0.65 if method in ("fairfed", "reweighing") else 0.5) * before["gap"]
    assert found["halved"] == (after["gap"] <= before["gap"] / 2)
    assert after["accuracy"] > 0.68


def test_a_constant_model_is_called_out():
    results = run_network(MIXED, **OPTIONS, keep="sex")
    assert "constant-model" in [warning["kind"] for warning in results["warnings"]]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((name, {"tolerance": 1}) for name in ("constraint", "omnifair", "hardt")),
        ("gaussian-process", {"set": "weight=0,features=16"}),
        ("feldman", {"set": "amount=0"}),
        ("synthetic", {"set": "amount=0"}),
    ],
)
def test_limits_that_change_nothing(method, options):
    results = run_network(SMALL, **BRIEF | options, mitigation=method)
    assert results["model"] == pytest.approx(results["mitigation"]["before"]["model"], abs=1e-7)


@pytest.mark.parametrize(
    "ways",
    [
        # All are then FedAvg, continued.
        [
            {"mitigation": "zafar", "set": "covariance=100"},
            {"mitigation": "kamishima", "set": "eta=0"},
        ],
        [
            {"mitigation": "zafar", "set": "covariance=0.05"},
            {"mitigation": "agnostic-fair", "set": "kernels=1,width=1e9,covariance=0.05"},
        ],
    ],
)
def test_limits_that_coincide(ways):
    first, *others = (run_network(SMALL, **BRIEF | way)["model"]["loss"] for way in ways)
    assert others == pytest.approx([first] * len(others), abs=1e-5)


def test_fairfed_without_beta_is_local_reweighing_and_beta_moves_the_weights():
    twins = {"a": SMALL["a"], "b": SMALL["a"]}
    local, pooled = (
        run_network(twins, **OPTIONS, **way, accept="identical-files")["model"]
        for way in ({"mitigation": "fairfed", "set": "beta=0"}, {"mitigation": "reweighing"})
    )
    assert local == pytest.approx(pooled, abs=1e-6)
    tables = {**MIXED, "odd": people(3000, 2, bias=5, lead=3)}
    still, moved = (mitigated(tables, mitigation="fairfed", set=f"beta={beta}") for beta in (0, 1))
    assert moved["after"]["accuracy"] != still["after"]["accuracy"]


def test_two_groups_prices_follow_fedfairs_multipliers():
    prices, rows, multiplier = np.zeros((1, 2)), np.array([[1.0, 1.0]]), 0
    for gap in (0.3, 0.2, 0.05, 0.0, 0.12):
        multiplier = max(0, multiplier + 0.5 * (gap - 0.1))
        prices = ascend(prices, np.array([[gap, 0]]), rows, 0.05, np.ones(1))
        assert prices[0] == pytest.approx([multiplier, -multiplier])


def test_reweighing_makes_group_and_label_independent_and_growth_levels_the_odds():
    sizes, everyone = (
        np.random.default_rng(0).integers(20, 200, (3, 2)).astype(float),
        np.ones(3, bool),
    )
    for changed in (
        sizes * independence_weights(sizes, everyone),
        sizes * (1 + np.outer(levelling_growth(sizes, everyone, 1), [0, 1])),
    ):
        assert np.ptp(changed[:, 1] / changed[:, 0]) < 1e-12


def test_repair_aligns_the_groups_and_keeps_their_order():
    random = np.random.default_rng(0)
    values = [random.normal(-1, 0.5, 5000), random.exponential(1, 3000)]
    counts = [
        [np.bincount(features.value_bins(own), minlength=features.VALUE_BINS)] for own in values
    ]
    table = repair_table(np.array(counts), np.ones(2, bool))
    ranks = np.linspace(0.05, 0.95, 19)
    middle = np.mean([np.quantile(own, ranks) for own in values], axis=0)
    for own, (targets,) in zip(values, table, strict=True):
        assert np.quantile(targets[features.value_bins(own)], ranks) == pytest.approx(
            middle, abs=0.03
        )
        assert (np.diff(targets) >= 0).all()


def test_the_posterior_mean_is_ridge_regression_and_without_noise_the_scores_themselves():
    random = np.random.default_rng(0)
    inputs, scores = np.column_stack([random.normal(size=(20, 40)), np.ones(20)]), random.random(20)
    exact, smooth = (
        inputs @ posterior_means(inputs.T @ inputs, inputs.T @ scores, noise)
        for noise in (1e-8, 30)
    )
    assert exact == pytest.approx(scores, abs=1e-5)
    assert smooth == pytest.approx(Ridge(30).fit(inputs[:, :-1], scores).predict(inputs[:, :-1]))


def test_thresholds_close_the_gap_in_expectation_as_well_as_fairlearns():
    found = mitigated(mitigation="hardt", fair="equalized-odds", tolerance=0, validation=ROWS)
    assert found["figures"]["expected_gap"] < 1e-7 and found["after"]["gap"] < 0.03
    inputs, labels = (
        ROWS.drop("hired").to_dummies(["sex", "town"]).to_numpy(),
        ROWS["hired"] == "yes",
    )
    groups = {"sensitive_features": ROWS["sex"].to_numpy()}
    theirs = ThresholdOptimizer(
        estimator=LogisticRegression(max_iter=500), constraints="equalized_odds"
    )
    decisions = theirs.fit(inputs, labels.to_numpy(), **groups).predict(
        inputs, **groups, random_state=0
    )
    assert found["after"]["accuracy"] == pytest.approx(
        (decisions == labels.to_numpy()).mean(), abs=0.015
    )


def test_intersections_and_a_favourable_negative_class():
    options = {"sensitive": "sex,town", "favourable": "no", "fair": "equal-opportunity"}
    found = mitigated(**options, tolerance=0.1, rounds=20)
    assert found["column"] == "sex & town" and found["after"]["gap"] < 0.1 < found["before"]["gap"]


@pytest.mark.parametrize("method", MITIGATIONS)
@pytest.mark.slow
def test_each_method_resumes_verifies_and_is_what_predict_applies(method, tmp_path):
    options = OPTIONS | {
        "rounds": 2,
        "mitigation": method,
        "fair": MITIGATIONS[method].criteria[-1],
    }
    options["set"] = {"gaussian-process": "weight=9,features=32", "agnostic-fair": "kernels=9"}.get(
        method
    )
    whole = run_network(SMALL, **options)
    stopped_after(3, SMALL, **options, out=tmp_path)
    assert run_network(SMALL, **options, out=tmp_path, resume=True) == whole
    assert fedmerit.verify(tmp_path)
    right = fedmerit.predict(tmp_path, OPTIONS["validation"])["prediction"] == HELD["hired"]
    assert right.mean() == pytest.approx(whole["model"]["accuracy"], abs=1e-12)
    assert right.mean() == pytest.approx(whole["mitigation"]["after"]["accuracy"], abs=1e-12)
    assert MITIGATIONS[method].title in (tmp_path / "report.html").read_text()


def test_thresholds_split_identical_rows():
    tables = {
        site: people(6000, seed, lead=1).drop("age").with_columns(pl.col("skill") > 0)
        for seed, site in enumerate("ab")
    }
    found = mitigated(tables, mitigation="hardt", validation=None, tolerance=0.04)
    assert found["before"]["gap"] > 0.04 and found["met"] and found["tried"][-1][0] < 0.03


def test_the_verdict_ignores_a_stray_row_but_not_rows_that_lack_one_column():
    stray = pl.concat([HELD, HELD[:1].with_columns(sex=pl.lit("x"))])
    results = run_network(MIXED, **OPTIONS | {"validation": stray}, tolerance=0.05)
    assert results["mitigation"]["met"] and results["fairness"]["sex"]["statistical_parity"] > 0.3
    assert results["mitigation"]["unsteered"] == ["(rare)"]
    tables = {"a": ROWS[:3000], "b": ROWS[3000:].with_columns(town=None)}
    found = mitigated(
        tables, sensitive="sex,town", mitigation="hardt", tolerance=0.2, validation=None
    )
    assert found["after"]["column"] == "sex" and not found["met"]


def test_thresholds_need_the_group_and_give_a_row_one_answer(tmp_path):
    options = BRIEF | {"fair": "equalized-odds", "mitigation": "hardt", "drop": "sex"}
    run_network(MIXED, **options, out=tmp_path)
    # Identical rows take turns, by their order.
    distinct = HELD.unique(["skill", "age", "town"], maintain_order=True)
    forward, backward = (
        fedmerit.predict(tmp_path, rows) for rows in (distinct, distinct.reverse())
    )
    assert forward["prediction"].equals(backward["prediction"].reverse())
    with pytest.raises(fedmerit.InputError, match="no column 'sex' for the mitigation"):
        fedmerit.predict(tmp_path, HELD.drop("sex"))
    with pytest.warns(UserWarning, match="9 rows have a rare, unseen or missing group"):
        fedmerit.predict(tmp_path, HELD[:9].with_columns(sex=pl.lit("x")))


def one_layer(inputs, outputs):
    return torch.nn.Linear(inputs, outputs)


@pytest.mark.slow
def test_a_pytorch_model_is_mitigated():
    found = mitigated(model=one_layer, batch_size=1024, learning_rate=0.5, tolerance=0.05)
    assert found["before"]["gap"] > 0.3 and found["met"]


@pytest.mark.slow
def test_the_command_and_toml_mitigate_and_say_when_the_tolerance_is_missed(tmp_path):
    write(tmp_path, {"a": ROWS[:500], "b": ROWS[500:1000]})
    study = 'files = ["a.csv", "b.csv"]\nlabel = "hired"\nsensitive = "sex"\nmitigation = "feldman"'
    (tmp_path / "study.toml").write_text(study)
    flags = [
        "--fair",
        "statistical-parity",
        "--tolerance",
        "0.001",
        "--rounds",
        "3",
        "--stage-impact",
    ]
    output = command("run", tmp_path / "study.toml", *flags, "--out", tmp_path / "run")
    assert "The tolerance of 0.001 was not met" in output
    assert fedmerit.load(tmp_path / "run").fairness.height == 3 * 5
