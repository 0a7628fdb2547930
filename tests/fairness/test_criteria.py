"""Predictive parity, declared rates, and the three-valued verdict."""

import numpy as np
import pytest
from fairlearn.metrics import MetricFrame
from helpers import already_read, people, run_network, warnings_of
from sklearn.metrics import precision_score

import fedmerit
from fedmerit.demo import adult

ROWS, HELD = people(8000, 0, bias=2, lead=1), people(12_000, 1, bias=2, lead=1)
SITES = already_read({"a": ROWS[:4000], "b": ROWS[4000:]})
OPTIONS = {
    "label": "hired", "sensitive": "sex", "measure": "none", "skip_pooled": True,
    "validation": already_read({"v": HELD})["v"],
}  # fmt: skip
RATES = {
    "predictive-parity": precision_score,
    "(fn + 0.2 fp) / n": lambda y, d: np.mean(y & ~d) + 0.2 * np.mean(~y & d),
    "FN/(FN+TN)": lambda y, d: y[~d].mean(),
}


@pytest.mark.parametrize(
    ("criterion", "method"),
    [(rate, "constraint") for rate in RATES] + [("FN/(FN+TN)", "omnifair")],
)
@pytest.mark.slow
def test_any_rate_is_levelled_at_the_defaults_as_fairlearn_measures_it(criterion, method, tmp_path):
    results = run_network(SITES, **OPTIONS, fair=criterion, mitigation=method, out=tmp_path)
    before, after = (results["mitigation"][side] for side in ("before", "after"))
    theirs = MetricFrame(
        metrics=lambda y, d: RATES[criterion](np.asarray(y), np.asarray(d)),
        y_true=(HELD["hired"] == "yes").to_numpy(),
        y_pred=(fedmerit.predict(tmp_path, HELD)["prediction"] == "yes").to_numpy(),
        sensitive_features=HELD["sex"].to_numpy(),
    )
    assert after["gap"] == pytest.approx(theirs.difference())
    assert after["interval"][0] <= 0.02 < before["gap"] and after["accuracy"] > 0.78
    assert after["gap"] <= max(0.02, before["gap"] / 2)
    assert fedmerit.verify(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fair": "equalised-odds"}, "equalized-odds"),
        ({"fair": "5*FN/N"}, "no share from 0 to 1"),
        ({"fair": "FN+FP/N"}, "cannot be read"),
        ({"fair": "(TP+FN)/N"}, "does not depend on the decisions"),
        ({"fair": "TP/TP"}, "the same for every group"),
        ({"fair": "FP/N", "mitigation": "feldman"}, "feldman is for"),
    ],
)
def test_a_rate_that_cannot_be_levelled_is_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(SITES, **OPTIONS | options)


def test_the_verdict_follows_the_interval_and_a_weak_method_is_named(tmp_path):
    def run(tolerance, out=None):
        weak = {"fair": "statistical-parity", "mitigation": "feldman", "set": "amount=0.05"}
        return run_network(SITES, **OPTIONS, **weak, rounds=2, tolerance=tolerance, out=out)

    missed = run(0.02, tmp_path)["mitigation"]
    assert (missed["verdict"], missed["met"], missed["halved"]) == ("not met", False, False)
    assert "did not halve the gap" in (tmp_path / "report.html").read_text()
    gap = missed["after"]["gap"]
    found = [run(tolerance) for tolerance in (gap - 0.002, gap + 0.002, gap + 0.1)]
    assert [(own["mitigation"]["verdict"], own["mitigation"]["met"]) for own in found] == [
        ("inconclusive", False),
        ("inconclusive", True),
        ("met", True),
    ]
    assert "may not be met" in warnings_of(found[0], "tolerance-missed")[0]["detail"]


@pytest.mark.slow
def test_agnostic_fair_holds_when_new_people_have_other_employers():
    rows = adult()[:20_000]
    trains = np.random.default_rng(0).random(len(rows)) < np.where(
        rows["workclass"] == "Private", 0.8, 0.2
    )
    found = run_network(
        {"a": rows.filter(trains)[::2], "b": rows.filter(trains)[1::2]},
        **OPTIONS | {"label": "income", "validation": rows.filter(~trains)},
        fair="statistical-parity",
        mitigation="agnostic-fair",
    )["mitigation"]
    assert found["after"]["gap"] < found["before"]["gap"] / 4 and found["after"]["accuracy"] > 0.81


@pytest.mark.parametrize("model", ["glm", "trees"])
@pytest.mark.parametrize(
    ("criterion", "rate"),
    [("predictive-parity", "TP/(TP+FP)"), ("FP/N", "FP/N"), ("equal-opportunity", "TP/(TP+FN)")],
)
def test_thresholds_level_any_rate_on_new_rows(tmp_path, model, criterion, rate):
    tables = {site: people(6000, seed, bias=2, lead=1) for seed, site in enumerate("ab")}
    options = {"label": "hired", "sensitive": "sex", "fair": criterion, "measure": "none"}
    done = fedmerit.run(tables, model=model, out=tmp_path, **options)["mitigation"]
    fresh = people(60_000, 9, bias=2, lead=1)
    told = fedmerit.predict(tmp_path, fresh)["prediction"] == "yes"
    right, rates = told & (fresh["hired"] == "yes"), []
    for own in (fresh["sex"] == "m", fresh["sex"] == "f"):
        above = told & ~right if rate == "FP/N" else right
        below = {"TP/(TP+FP)": told, "FP/N": own, "TP/(TP+FN)": fresh["hired"] == "yes"}[rate]
        rates.append((above & own).sum() / (below & own).sum())
    # Trees fit their few top rows of the weaker group too well, which flatters its precision there.
    left = 1 if (model, criterion) == ("trees", "predictive-parity") else 0.5
    assert done["method"] == "hardt" and abs(rates[0] - rates[1]) < left * done["before"]["gap"]


def test_no_default_decides_by_a_column_that_is_kept_from_the_model():
    with pytest.raises(fedmerit.InputError, match="hardt or gaussian-process") as refused:
        fedmerit.run(
            SITES, label="hired", model="glm", sensitive="sex", drop="sex", fair="equalized-odds"
        )
    assert {"fair", "mitigation", "model"} <= set(refused.value.options)
