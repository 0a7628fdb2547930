import json
import shutil
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import ROOT, command, parties, run_network, sites, table, write
from scipy.special import logit
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

import fedmerit
from fedmerit import InputError
from fedmerit.validation.new_rows import scores

STORED = ROOT / "tests" / "fixtures" / "format-1"
QUICK = {"label": "outcome", "model": "glm", "measure": "none"}


@pytest.fixture(scope="module")
def results():
    return run_network(sites(), **QUICK, threshold=0.33)


def values(found):
    return {name: own["value"] for name, own in found["metrics"].items()}


def test_a_binary_model_is_judged_as_scikit_learn_and_statsmodels_do(results):
    rows = table(800, 7)
    found, cases = fedmerit.evaluate(results, rows), (rows["outcome"] == "yes").to_numpy()
    risks = fedmerit.predict(results, rows)["score"].to_numpy()
    assert values(found) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(cases, risks),
            "loss": metrics.log_loss(cases, risks),
            "accuracy": metrics.accuracy_score(cases, risks > 0.33),
            "brier": metrics.brier_score_loss(cases, risks),
        }
    )
    assert found.metrics.row(0, named=True)["run"] == results["model"]["auroc"]
    slope = sm.Logit(cases, sm.add_constant(logit(risks))).fit(disp=0)
    shift = sm.GLM(cases, np.ones(800), sm.families.Binomial(), offset=logit(risks)).fit()
    fit = [
        found["calibration"][name] for name in ("slope", "slope_se", "intercept", "mean_predicted")
    ]
    assert fit == pytest.approx(
        [slope.params[1], slope.bse[1], shift.params[0], risks.mean()], abs=1e-5
    )
    assert 0.33 in found.thresholds["threshold"] and found["warnings"] == []
    for line in found["thresholds"]:
        (cleared, alarms), (missed, caught) = metrics.confusion_matrix(
            cases, risks > line["threshold"]
        )
        assert (line["true_positives"], line["false_positives"]) == (caught, alarms)
        assert line["specificity"] == pytest.approx(cleared / (cleared + alarms))
        ends = proportion_confint(caught, caught + missed, method="wilson")
        assert (line["sensitivity_low"], line["sensitivity_high"]) == pytest.approx(ends)


def test_several_classes_and_numbers_are_judged_as_scikit_learn_does():
    run, rows = run_network(sites(task="multiclass"), **QUICK), table(500, 7, "multiclass")
    chances, labels = run.model.predict_proba(rows), rows["outcome"]
    assert values(fedmerit.evaluate(run, rows)) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
            "loss": metrics.log_loss(labels, chances),
            "accuracy": metrics.accuracy_score(labels, run.model.predict(rows)),
            "brier": metrics.brier_score_loss(labels, chances),
        }
    )
    run, rows = run_network(sites(task="regression"), **QUICK), table(500, 7, "regression")
    found, pair = (
        fedmerit.evaluate(run, rows),
        (rows["outcome"].to_numpy(), run.model.predict(rows)),
    )
    expected = [
        f(*pair)
        for f in (metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error)
    ]
    assert [found["model"][name] for name in ("r2", "rmse", "mae")] == pytest.approx(expected)
    assert found["calibration"]["slope"] == pytest.approx(np.polyfit(pair[1], pair[0], 1)[0])


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_the_intervals_cover_the_score_on_many_rows(task, monkeypatch):
    run = run_network(sites(task=task), **QUICK)
    truth = values(fedmerit.evaluate(run, table(60_000, 1, task)))
    # The rows are read and predicted once, and then scored in a hundred parts.
    monkeypatch.setattr("fedmerit.runs.commands.evaluate.scores", watched := Mock(wraps=scores))
    fedmerit.evaluate(run, table(100 * 300, 2, task))
    outputs, rows, target = watched.call_args.args
    found = [scores(outputs[i::100], rows.take(np.s_[i::100]), target) for i in range(100)]
    for name, value in truth.items():
        covered = sum(own[name]["low"] <= value <= own[name]["high"] for own in found)
        width = np.mean([own[name]["high"] - own[name]["low"] for own in found])
        assert covered >= 88, name
        assert width == pytest.approx(
            3.92 * np.std([own[name]["value"] for own in found]), rel=0.25
        )


def test_a_persons_repeated_rows_do_not_narrow_the_intervals():
    tables = {site: own.with_row_index("patient") for site, own in sites().items()}
    run, rows = (
        run_network(tables, **QUICK, person="patient"),
        table(400, 7).with_row_index("patient"),
    )
    once, often = (fedmerit.evaluate(run, pl.concat([rows] * n)) for n in (1, 4))
    assert (often["rows"], often["people"]) == (1600, 400)
    for name in ("auroc", "loss", "accuracy"):
        assert often["metrics"][name] == pytest.approx(once["metrics"][name], abs=1e-3)


def test_a_cox_model_is_judged_as_lifelines_does(tmp_path):
    import lifelines
    import pandas as pd

    def timed(count, seed):
        random, rows = np.random.default_rng(seed), table(count, seed)
        event = random.exponential(50 * np.exp((55 - rows["age"].to_numpy()) / 30))
        seen = random.uniform(0, 150, count)
        return rows.with_columns(outcome=1 * (event < seen), days=np.minimum(event, seen).round())

    run = fedmerit.run(
        {"a": timed(400, 0), "b": timed(400, 1)}, **QUICK | {"model": "cox"}, time="days"
    )
    rows = timed(600, 2)
    found, risks = (f(run, rows, horizon=30) for f in (fedmerit.evaluate, fedmerit.predict))
    times, events, risks = (
        rows["days"].to_numpy(),
        rows["outcome"].to_numpy(),
        risks["score"].to_numpy(),
    )
    assert values(found) == pytest.approx(
        {"concordance": lifelines.utils.concordance_index(times, -risks, events)}
    )
    frame = pd.DataFrame({"t": times, "e": events, "z": np.log(-np.log1p(-risks))})
    cox, curve = (
        lifelines.CoxPHFitter().fit(frame, "t", "e"),
        lifelines.KaplanMeierFitter().fit(times, events),
    )
    high, low = 1 - curve.confidence_interval_.loc[:30].iloc[-1]
    names = ("slope", "slope_se", "mean_observed", "observed_low", "observed_high")
    assert [found["calibration"][name] for name in names] == pytest.approx(
        [cox.params_["z"], cox.standard_errors_["z"], 1 - curve.predict(30), low, high], abs=1e-5
    )
    usual = fedmerit.evaluate(run, rows, out=tmp_path / "a")["calibration"]
    assert usual["time"] == run["calibration"]["time"]
    short = fedmerit.evaluate(
        run, rows.filter(pl.col("days") < 20, outcome=0), horizon=30, out=tmp_path / "b"
    )
    assert short["calibration"]["mean_observed"] is None and short["metrics"] == {}


def test_shifted_small_and_unlabelled_rows_are_named(results):
    rows = table(900, 7)
    older = fedmerit.evaluate(results, rows.with_columns(pl.col("age") + 15))
    assert older["calibration"]["intercept"] < -1 and "miscalibrated" in older["warnings"][0]
    few = fedmerit.evaluate(
        results, rows.with_columns(pl.when(pl.int_range(900) < 50).then("outcome"))
    )
    assert (few["rows"], few["rows_left_out"]) == (50, 850) and "Only" in few["warnings"][0]
    with pytest.raises(InputError, match="no column 'outcome'"):
        fedmerit.evaluate(results, rows.drop("outcome"))
    with pytest.raises(
        InputError, match="line 1, column 'outcome': '2' is none of the model's classes"
    ):
        fedmerit.evaluate(results, rows.with_columns(outcome=2))


@pytest.mark.parametrize("count", [1, 2, 40])
def test_one_class_gives_no_auroc(results, count, tmp_path):
    found = fedmerit.evaluate(results, table(200, 7).filter(outcome="no").head(count), out=tmp_path)
    assert "auroc" not in found["metrics"] and found["calibration"]["slope"] is None
    assert "vary too little" in found["warnings"][0] and "accuracy" in found._repr_html_()


def test_each_site_of_the_file_gets_its_score_and_stays_text(results, tmp_path):
    rows = table(400, 7).with_columns(site=pl.Series(["<b>x", "y"] * 200))
    found = fedmerit.evaluate(results, rows, out=tmp_path)
    own = rows.filter(site="<b>x")
    area = metrics.get_scorer("roc_auc")(results.model, own, own["outcome"])
    assert found["sites"]["<b>x"]["value"] == pytest.approx(area)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>x" not in page
    assert json.loads((tmp_path / "evaluation.json").read_text()) == dict(found)


def test_a_vertical_model_is_judged_on_the_people_in_every_file():
    run = fedmerit.run(parties(300), vertical=True, id="id", label="outcome", measure="none")
    new, whole = parties(200, 7), table(200, 7).with_row_index("id")[20:]
    found = fedmerit.evaluate(
        run, {"telco": new["telco"][20:], "shop": new["shop"].reverse(), "bank": new["bank"]}
    )
    area = metrics.get_scorer("roc_auc")(run.model, whole, whole["outcome"])
    assert found["rows"] == 180 and found["model"]["auroc"] == pytest.approx(area)


def test_the_command_judges_a_model_of_the_first_release(tmp_path):
    output = command("evaluate", STORED / "finished", STORED / "a.csv")
    labels = pl.read_csv(STORED / "a.csv")["outcome"]
    area = metrics.roc_auc_score(labels, pl.read_csv(STORED / "predictions.csv")["score"])
    assert f"{area:.3f} (" in output and "The run" in output and "was trained on" in output
    for name in ("schema.json", "model.safetensors"):
        shutil.copy(STORED / "finished" / name, tmp_path)
    (new,) = write(tmp_path, {"new": table(100, 7)})
    assert "run" not in fedmerit.evaluate(tmp_path, new, out=tmp_path / "judged")
