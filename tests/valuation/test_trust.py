"""Intervals and flags."""

import numpy as np
import polars as pl
import pytest
from helpers import already_read, run_network, sites, table, values, warnings_of

from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.site.sampling import count_groups, group_errors
from fedmerit.runs.report import wording


def run(tables, **options):
    return run_network(tables, **{"label": "outcome", "rounds": 8, "skip_pooled": True} | options)


def flags(results):
    return {(flag["site"], flag["kind"]) for flag in results["flags"]}


def widths(results, measure="shapley"):
    return np.array(
        [found["high"] - found["low"] for found in results["contributions"][measure].values()]
    )


@pytest.mark.parametrize(
    ("metric", "task"),
    [
        ("auroc", "binary"),
        ("auroc", "multiclass"),
        ("loss", "binary"),
        ("accuracy", "multiclass"),
        ("r2", "regression"),
    ],
)
def test_group_errors_give_the_spread_of_a_difference_over_fresh_samples(metric, task):
    random, differences, variances = np.random.default_rng(0), [], []
    for _ in range(400):
        targets = (
            random.normal(size=150)
            if task == "regression"
            else random.integers(2 + (task != "binary"), size=150)
        )
        signal = np.eye(3)[targets] if task == "multiclass" else targets[:, None]
        outputs = (
            signal
            + random.normal(size=signal.shape)
            + random.normal(size=(2, *signal.shape)) * [[[0.2]], [[1]]]
        )
        differences.append(np.diff(TASKS[task].score(metric, outputs, targets)))
        variances.append(
            np.square(
                np.diff(group_errors(metric, task, outputs, targets, np.arange(150) % 15), axis=0)
            ).sum()
        )
    assert np.sqrt(np.mean(variances)) == pytest.approx(np.std(differences), rel=0.12)


@pytest.mark.parametrize("utility", ["auroc", "loss"])
@pytest.mark.slow
def test_intervals_from_few_rows_cover_the_values_on_many(utility):
    measures = ["shapley", "loo", "shapley-additive", "shapley-round"]
    options = {"measure": measures, "rounds": 3, "utility": utility}
    tables = already_read(sites())
    truth, covered = run(tables, validation=table(40_000, 99), **options), []
    for seed in range(15):
        found = run(tables, validation=table(400, [50, seed]), **options)
        covered += [
            f["low"] <= values(truth, m)[s] <= f["high"]
            for m in measures
            for s, f in found["contributions"][m].items()
        ]
    assert np.mean(covered) > 0.85
    assert widths(found) / widths(truth) == pytest.approx([10] * 3, rel=0.6)


@pytest.mark.slow
def test_repeats_and_small_budgets_widen_the_intervals():
    tables, options = already_read(sites((60,) * 7)), {"validation": table(30_000, 9), "rounds": 3}
    once, sampled, repeated = (
        run(tables, **options),
        run(tables, evaluations=37, **options),
        run(tables, repeats=3, **options),
    )
    assert once["estimators"]["shapley"]["interval_covers"] == ["validation rows"]
    assert repeated["estimators"]["shapley"]["interval_covers"] == [
        "validation rows",
        "training seed",
    ]
    assert min(widths(sampled).mean(), widths(repeated).mean()) > 1.5 * widths(once).mean()
    assert repeated["model"] == once["model"]


def test_ties_separate_a_bad_site_from_equal_good_ones():
    results = run(sites((300,) * 3), plant="c=free-rider", measure="shapley,self-reported")
    assert results["ties"] == {"a": ["b"], "b": ["a"], "c": []}
    said = " ".join(wording.cautions(results))
    assert "cannot be told apart" in said
    assert "'self-reported' ranks the sites differently" in said
    for found in results["contributions"]["shapley"].values():
        assert found["share_low"] <= found["share"] <= found["share_high"]


def test_too_few_validation_rows_give_no_interval_and_say_so():
    results = run(sites((25, 25)), measure="shapley")
    assert set(values(results, field="low").values()) == {None}
    assert "no error bars" in " ".join(wording.cautions(results))


@pytest.mark.parametrize(
    ("fault", "evidence"), [("", "unchanged"), (":random", "look random"), (":replay", "replays")]
)
def test_each_kind_of_free_rider_is_flagged_with_its_evidence(fault, evidence):
    (flag,) = [
        f
        for f in run(sites((300,) * 4), plant=f"b=free-rider{fault}")["flags"]
        if f["kind"] == "free-rider"
    ]
    assert (flag["site"], evidence in flag["detail"]) == ("b", True)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1},
        {"seed": 2, "participation": 0.6},
        {"model": "linear", "batch_size": 10**4, "learning_rate": 1e-4},
        {"model": "linear", "batch_size": 10**4, "learning_rate": 2, "rounds": 60},
    ],
)
def test_honest_sites_are_not_flagged(options):
    assert not flags(run(sites((600, 300, 150, 60)), **options))


def test_wrong_labels_are_flagged_and_another_rule_is_not_called_noise():
    assert ("c", "label-noise") in flags(run(sites((1000,) * 4), plant="c=label-noise:0.3"))
    tables = sites((1000,) * 4)
    tables["c"] = tables["c"].with_columns(
        outcome=pl.when(pl.col("dose") > 5).then(pl.lit("yes")).otherwise(pl.lit("no"))
    )
    assert ("c", "label-noise") not in flags(run(tables))
    assert flags(run(tables, validation=table(3000, 9))) == {("c", "harmful"), ("c", "differs")}


def test_a_near_copy_is_flagged_unless_it_is_declared():
    random = np.random.default_rng(0)
    tables = {
        s: t.hstack(pl.DataFrame(random.normal(size=(400, 15))))
        for s, t in sites((400,) * 3).items()
    }
    tables["d"] = tables["a"].sample(fraction=0.95, shuffle=True, seed=0)
    assert flags(run(tables, rounds=2)) == {("a", "near-duplicate"), ("d", "near-duplicate")}
    assert not flags(run(tables, rounds=2, owner="d=a"))


def test_a_site_whose_rows_decide_the_ranking_is_flagged():
    tables = sites((3000, 500, 500))
    tables["a"] = tables["a"].with_columns(pl.col("outcome").replace({"yes": "no", "no": "yes"}))
    ranked = run(tables, measure="shapley")
    assert {site for site, kind in flags(ranked) if kind == "decides-ranking"} == {"a"}


def test_a_few_cases_among_many_rows_give_few_degrees_of_freedom():
    assert [count_groups("binary", np.arange(120) < cases, 5) for cases in (1, 3, 60)] == [0, 3, 24]


def test_no_verdict_without_a_margin_and_skipped_checks_are_named():
    results = run(sites((20, 20)), measure="shapley", rounds=2)
    assert wording.gain_sentence(results).endswith("which may be chance.")
    assert "harmful sites" in warnings_of(results, "unchecked")[0]["detail"]
    assert not warnings_of(run(sites()), "unchecked")
