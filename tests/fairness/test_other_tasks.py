"""Gaps for several classes and for a number, by stage, and under personal models."""

import numpy as np
import polars as pl
import pytest
from fairlearn import metrics
from helpers import people, run_network

import fedmerit

OPTIONS = {"label": "y", "sensitive": "sex", "rounds": 6, "measure": "none", "skip_pooled": True}


def rows(count, seed, task):
    found = people(count, seed, lead=1).drop("hired")
    pay = 50 + 10 * found["skill"] + np.random.default_rng(seed).normal(0, 4, count)
    label = (
        pay.round(0)
        if task == "regression"
        else pl.Series(np.array(list("cba"))[np.digitize(pay, [42, 55])])
    )
    return found.with_columns(y=label.cast(pl.String))


def study(task, folder, **options):
    held = rows(1500, 9, task)
    tables = {site: rows(500, seed, task) for seed, site in enumerate("abc")}
    results = run_network(tables, **OPTIONS | options, validation=held, out=folder)
    assert fedmerit.verify(folder)
    return results["fairness"]["sex"], held, fedmerit.predict(folder, held)["prediction"]


def theirs(metric, held, labels, decisions):
    return metric(
        labels.to_numpy(), decisions.to_numpy(), sensitive_features=held["sex"].to_numpy()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"model": "trees", "set": "trees=5", "secure_aggregation": True}]
)
def test_with_several_classes_a_gap_is_the_widest_of_any_class(options, tmp_path):
    found, held, predicted = study("multiclass", tmp_path, **options)
    for name, metric in (
        ("statistical_parity", metrics.demographic_parity_difference),
        ("equalized_odds", metrics.equalized_odds_difference),
    ):
        each = {c: theirs(metric, held, held["y"] == c, predicted == c) for c in "abc"}
        assert {c: own[name] for c, own in found["outcomes"].items()} == pytest.approx(each)
        assert found[name] == pytest.approx(max(each.values()))
    assert "widest over 3 outcomes" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("model", ["mlp", "glm"])
def test_for_a_number_each_groups_errors_and_each_thresholds_gap_are_exact(model, tmp_path):
    found, held, predicted = study("regression", tmp_path, model=model)
    labels = held["y"].cast(float)
    for sex, own in found["errors"]["groups"].items():
        errors = (predicted - labels).filter(held["sex"] == sex)
        assert own["mean_prediction"] == pytest.approx(predicted.filter(held["sex"] == sex).mean())
        assert own["mean_error"] == pytest.approx(errors.mean(), abs=1e-4)
        assert own["mean_absolute_error"] == pytest.approx(errors.abs().mean(), abs=1e-4)
    apart, alike = (found["errors"]["gaps"][n] for n in ("mean_prediction", "mean_absolute_error"))
    assert apart["interval"][0] < 10 < apart["interval"][1] and alike["interval"][0] == 0
    assert len(found["outcomes"]) == 5
    for name, own in found["outcomes"].items():
        cut = float(name.removeprefix("over "))
        expected = theirs(metrics.equalized_odds_difference, held, labels > cut, predicted > cut)
        assert own["equalized_odds"] == pytest.approx(expected)


def test_favourable_picks_one_outcome(tmp_path):
    found, held, predicted = study("regression", tmp_path, favourable="<45")
    expected = theirs(
        metrics.equal_opportunity_difference, held, held["y"].cast(float) < 45, predicted < 45
    )
    assert "outcomes" not in found and found["equal_opportunity"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"favourable": "high"}, "takes a threshold"),
        ({"fair": "statistical-parity"}, "two classes"),
    ],
)
def test_what_a_number_does_not_allow(options, message, tmp_path):
    with pytest.raises(fedmerit.InputError, match=message):
        study("regression", tmp_path, **options)


@pytest.mark.slow
def test_each_added_stage_shows_the_gap_that_was_planted_for_it():
    def table(seed):
        random = np.random.default_rng(seed)
        male, skill = random.random(6000) < 0.5, random.normal(size=6000)
        # Ordinal codes put the men's trade in the same half as the women's.
        trade = np.where(
            male ^ (random.random(6000) < 0.1),
            "a",
            random.choice(list("bcd"), 6000, p=[0.9, 0.05, 0.05]),
        )
        chance = 1 / (1 + np.exp(3 - 2 * skill - 1.5 * (trade == "a")))
        sex, label = np.where(male, "m", "f"), random.random(6000) < chance
        return pl.DataFrame({"skill": skill, "trade": trade, "sex": sex, "y": label})

    options = OPTIONS | {"rounds": 20, "drop": "sex", "stage_impact": True}
    found = run_network({"a": table(0), "b": table(1)}, **options)["fairness"]["sex"]
    gap, impact = (
        found["statistical_parity"],
        {s: f["statistical_parity"] for s, f in found["stages"].items()},
    )
    assert impact["encoding"] > 0.7 * gap > 0.05
    assert impact["feature-selection"] == pytest.approx(-gap, abs=0.03)
    assert impact["sampling"] > 0.04


@pytest.mark.slow
def test_personal_models_are_compared_with_the_shared_one_at_each_site(tmp_path):
    tables = {
        s: people(3000, seed, bias=bias)
        for seed, (s, bias) in enumerate(zip("abc", (3, 0, -3), strict=True))
    }
    options = OPTIONS | {"label": "hired", "rounds": 20, "algorithm": "ditto"}
    results = run_network(tables, **options, out=tmp_path)
    own, shared = (
        {
            site: found[side]["statistical_parity"]
            for site, found in results["fairness"]["sex"]["personal"].items()
        }
        for side in ("own", "shared")
    )
    assert min(own["a"], own["c"]) > 0.3 > 0.1 > max(own["b"], *shared.values())
    assert any(
        n["kind"] == "personal" and "'a', 'c'" in n["detail"].replace(" and", ",")
        for n in results["audit"]["notes"]
    )
    assert "What personalising does" in (tmp_path / "report.html").read_text()
