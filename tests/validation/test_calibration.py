"""Calibration and thresholds, against statsmodels and scikit-learn on the same predictions."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import already_read, people, run_network, sites, table, warnings_of
from scipy.special import expit, logit
from sklearn.metrics import confusion_matrix, log_loss

import fedmerit
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import LabelClass, Target
from fedmerit.federation.site.learner import Learner
from fedmerit.validation import statistics as calibration

QUICK = {"label": "outcome", "measure": "none", "rounds": 3, "skip_pooled": True}
SITES = already_read(sites((400, 300, 200)))
CLASSES = tuple(LabelClass(name=name, keys=(name,), rows=1) for name in "01")
BINARY = Target(key="y", name="y", task="binary", numeric=True, classes=CLASSES)


def reference(predictions, outcomes, logistic=True, **fit):
    family = sm.families.Binomial() if logistic else sm.families.Gaussian()
    z, y = np.asarray(predictions, float), np.asarray(outcomes, float)
    shift = sm.GLM(y, np.ones(len(y)), family, offset=z).fit(tol=1e-13, **fit)
    line = sm.GLM(y, sm.add_constant(z), family).fit(tol=1e-13, **fit)
    return {
        "mean_predicted": (expit(z) if logistic else z).mean(),
        "mean_observed": y.mean(),
        "intercept": shift.params[0],
        "intercept_se": shift.bse[0],
        "slope": line.params[1],
        "slope_se": line.bse[1],
    }


def assert_equal(found, expected, tolerance=1e-5):
    assert {name: found[name] for name in expected} == pytest.approx(
        expected, abs=tolerance, rel=tolerance
    )


@pytest.fixture
def held_out(monkeypatch):
    """Each site's outputs and labels, as it last scored one model on its held-out rows."""
    seen, score = {}, Learner.score

    def watched(learner, models, metrics, *rest):
        if len(metrics) > 1:
            outputs = learner.predict("validation", models)[0].astype(float)
            seen[learner.name] = outputs, learner.rows("validation").targets
        return score(learner, models, metrics, *rest)

    monkeypatch.setattr(Learner, "score", watched)
    return seen


def joined(held_out):
    return (np.concatenate(part) for part in zip(*held_out.values(), strict=True))


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "linear"}, {"model": "glm", "holdout": 0}, {"algorithm": "ditto"}],
    ids=str,
)
def test_it_equals_statsmodels_on_the_pooled_rows_and_at_each_site(options, held_out):
    results = run_network(SITES, **QUICK | options)
    outputs, labels = joined(held_out)
    assert_equal(results["calibration"], reference(outputs[:, 0], labels))
    for site, (outputs, labels) in held_out.items():
        assert_equal(results["calibration"]["sites"][site], reference(outputs[:, 0], labels))
    assert results["model"]["name"] == options.get("model", "mlp")


def test_a_numeric_label_is_calibrated_in_its_own_units(tmp_path):
    new = table(300, 7, "regression").with_columns(pl.col("outcome") * 1.3)
    results = run_network(sites(task="regression"), **QUICK, validation=new, out=tmp_path)
    scores = fedmerit.predict(tmp_path, new)["score"].to_numpy()
    assert_equal(results["calibration"], reference(scores, new["outcome"], logistic=False))
    curve = pl.DataFrame(results["calibration"]["curve"])
    assert (curve["rows"] * curve["observed"]).sum() == pytest.approx(new["outcome"].sum())
    assert curve.select(((pl.col("high") - pl.col("low")).is_between(3, 40)).all()).item()
    assert warnings_of(results, "miscalibrated") and "thresholds" not in results


def test_several_classes_are_judged_by_confidence_and_each_against_the_rest(held_out):
    results = run_network(sites((400, 300), "multiclass"), **QUICK)
    outputs, labels = joined(held_out)
    chances = np.exp(outputs) / np.exp(outputs).sum(axis=1, keepdims=True)
    found = results["calibration"]
    assert_equal(found, reference(logit(chances.max(axis=1)), chances.argmax(axis=1) == labels))
    for index, name in enumerate(results["classes"]):
        assert_equal(found["classes"][name], reference(logit(chances[:, index]), labels == index))


def pairs(z, y, persons=None):
    no_inputs = np.zeros((len(y), 0))
    return calibration.pairs(z[:, None], Rows(no_inputs, no_inputs, y, persons=persons), BINARY)


def estimate(z, y, persons=None):
    (line,), _ = calibration.estimate(pairs(z, y, persons).sums, 1, True)
    return dict(zip(calibration.ESTIMATE, line, strict=True))


@pytest.mark.parametrize(("shift", "stretch"), [(0, 1), (9, 1), (-3, 30), (0.2, 0.01), (1, -2)])
def test_newtons_method_finds_a_line_however_far_off(shift, stretch):
    random = np.random.default_rng(0)
    truth = random.normal(size=500)
    y, z = random.random(500) < expit(truth), shift + stretch * truth
    found, line = estimate(z, y), sm.Logit(y, sm.add_constant(truth)).fit(disp=0)
    assert found["slope"] == pytest.approx(line.params[1] / stretch, rel=1e-7)
    assert expit(found["intercept"] + z).mean() == pytest.approx(y.mean(), abs=1e-9)


def test_a_line_that_does_not_exist_is_not_given():
    z = np.linspace(-2, 2, 50)
    assert np.isnan(estimate(z, z > 0)["slope"])
    assert np.isnan([estimate(z, z > 9)[name] for name in ("slope", "intercept")]).all()
    constant = estimate(0 * z, z > 1)
    assert np.isnan(constant["slope"])
    assert constant["intercept"] == pytest.approx(logit((z > 1).mean()))


def test_a_persons_rows_count_once_in_the_standard_errors():
    random = np.random.default_rng(0)
    persons = np.arange(150).repeat(4)
    z = random.normal(size=150)[persons] + random.normal(0, 0.2, 600)
    y = random.random(150)[persons] < expit(z)
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": persons}}
    assert_equal(estimate(z, y, persons), reference(z, y, **robust), 1e-3)


@pytest.mark.parametrize("seed", range(30))
def test_no_bin_is_small_and_no_more_rows_are_misplaced_than_is_said(seed):
    random = np.random.default_rng(seed)
    rows, least = random.integers(5, 200), random.integers(1, 12)
    z, y = random.normal(0, 2, rows), random.random(rows) < 0.4
    bins = calibration.bin_sums(pairs(z, y), BINARY, least)
    assert not ((bins[:, 0] > 0) & (bins[:, 0] < least)).any()
    if rows >= least:
        assert bins[:, :3].sum(axis=0) == pytest.approx([rows, expit(z).sum(), y.sum()])
        below = (expit(z) <= calibration.edges(BINARY)[:, None]).sum(axis=1)
        assert (abs(bins[:-1, 0].cumsum() - below) <= bins[:-1, 4]).all()


def test_the_threshold_table_equals_scikit_learns_counts(held_out):
    results = run_network(SITES, **QUICK, min_count=1)
    outputs, labels = joined(held_out)
    assert len(results["thresholds"]) == 28
    for line in results["thresholds"]:
        at = line["threshold"]
        cleared, alarms, missed, caught = confusion_matrix(
            labels, expit(outputs[:, 0]) > at
        ).ravel()
        assert (line["true_positives"], line["false_positives"]) == (caught, alarms)
        assert line["sensitivity"] == caught / (caught + missed)
        assert line["specificity"] == cleared / (cleared + alarms)
        assert line["ppv"] == (caught / (caught + alarms) if caught + alarms else None)
        assert line["npv"] == (cleared / (cleared + missed) if cleared + missed else None)
        assert line["net_benefit"] == pytest.approx((caught - alarms * at / (1 - at)) / len(labels))


def test_one_threshold_decides_in_predict_accuracy_the_table_and_the_audit(tmp_path):
    tables, new = {site: people(300, seed) for seed, site in enumerate("ab")}, people(400, 9)
    options = QUICK | {"label": "hired", "validation": new, "sensitive": "sex"}
    results = run_network(tables, **options, threshold=0.27, out=tmp_path)
    found = fedmerit.predict(tmp_path, new)
    flagged, cases = (found["prediction"] == "yes").to_numpy(), (new["hired"] == "yes").to_numpy()
    scores = found["score"].to_numpy()
    assert (flagged == (scores > 0.27)).all() and (flagged != (scores > 0.5)).any()
    assert results["model"]["accuracy"] == pytest.approx((flagged == cases).mean())
    (line,) = (line for line in results["thresholds"] if line["threshold"] == 0.27)
    assert (line["true_positives"], line["rows_uncertain"]) == ((flagged & cases).sum(), 0)
    rates = [flagged[(new["sex"] == sex).to_numpy()].mean() for sex in "mf"]
    gap = results["fairness"]["sex"]["statistical_parity"]
    assert abs(gap) == pytest.approx(abs(rates[0] - rates[1]))
    assert results["model"]["threshold"] == 0.27 and fedmerit.verify(tmp_path)


@pytest.mark.parametrize(
    ("task", "threshold", "message"),
    [
        ("multiclass", 0.3, "two classes"),
        ("regression", 0.3, "two classes"),
        ("binary", 30, "than 1"),
    ],
)
def test_a_threshold_needs_two_classes_and_a_probability(task, threshold, message):
    with pytest.raises(fedmerit.InputError, match=f"--threshold.*{message}"):
        run_network(sites(task=task), **QUICK, threshold=threshold)


def test_a_mitigated_model_is_calibrated_as_it_is_delivered(tmp_path):
    tables, new = {site: people(400, seed) for seed, site in enumerate("ab")}, people(400, 9)
    fair = {"sensitive": "sex", "fair": "statistical-parity", "mitigation": "hardt"}
    results = run_network(
        tables, **QUICK | {"label": "hired"}, **fair, validation=new, out=tmp_path
    )
    scores = fedmerit.predict(tmp_path, new)["score"].to_numpy()
    assert_equal(results["calibration"], reference(logit(scores), new["hired"] == "yes"))


def test_secure_aggregation_gives_the_same_totals_and_nothing_by_site():
    options = QUICK | {"model": "glm", "rounds": 20}
    plain, secure = (run_network(SITES, **options, secure_aggregation=s) for s in (False, True))
    assert_equal(secure["calibration"], {n: plain["calibration"][n] for n in calibration.ESTIMATE})
    assert secure["thresholds"] == plain["thresholds"] and secure["calibration"]["sites"] == {}
    assert not warnings_of(plain, "miscalibrated")


def test_a_private_study_says_that_it_has_none():
    results = run_network(SITES, **QUICK, epsilon=20)
    assert "calibration" not in results and "thresholds" not in results
    assert "--epsilon" in warnings_of(results, "no-calibration")[0]["detail"]


def test_small_sites_hold_out_enough_people_or_none():
    results = run_network(sites((12,) * 20 + (9, 3)), **QUICK)
    assert [site["rows_validation"] for site in results["sites"].values()] == [5] * 20 + [0, 0]
    assert results["calibration"]["rows"] == 100
    with pytest.raises(fedmerit.InputError, match="No site can hold out"):
        run_network(sites((9,) * 20), **QUICK)


def test_guessing_on_a_validation_file_knows_that_files_base_rate():
    new = table(600, 9)
    new = pl.concat([new.filter(outcome="no"), new.filter(outcome="yes").head(40)])
    results = run_network(sites(), **QUICK, validation=new)
    cases = (new["outcome"] == "yes").to_numpy()
    assert results["chance"]["accuracy"] == pytest.approx(1 - cases.mean())
    assert results["chance"]["loss"] == pytest.approx(log_loss(cases, [cases.mean()] * len(new)))
    assert warnings_of(results, "miscalibrated")
    shifted = table(200, 9, "regression").with_columns(pl.col("outcome") + 30)
    numeric = run_network(sites(task="regression"), **QUICK, validation=shifted)
    assert numeric["chance"]["r2"] == pytest.approx(0, abs=1e-6)
