"""Under separation the saved model is Firth's, as found from the definition on the pooled rows."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from cohorts import cohorts, fitted
from helpers import stopped_after, warnings_of
from lifelines import KaplanMeierFitter
from scipy.optimize import minimize
from scipy.special import logit, softmax

import fedmerit
from fedmerit.models.regression.final.firth import FirthSums

pytestmark = pytest.mark.filterwarnings("ignore")
MONOTONE = sorted((Path(__file__).parents[2] / "cases/monotone").glob("*.csv"))
QUICK = {"measure": "none", "skip_pooled": True}
PLACE = pl.int_range(pl.len())
TABLES = cohorts((100, 70, 50), spread=0.5)


@pytest.fixture(autouse=True)
def without_the_page(monkeypatch):
    """Nothing here reads it, and drawing it takes longer than the fit."""
    monkeypatch.setattr("fedmerit.runs.report.page.render", lambda results: b"")


def changed(**columns):
    return {site: own.with_columns(**columns) for site, own in TABLES.items()}


def marked(rows):
    return changed(mark=(rows & (PLACE % 2 == 0)).cast(int))


def pooled(tables):
    return pl.concat(own.with_columns(site=pl.lit(site)) for site, own in tables.items())


def inputs(rows):
    """Firth's fit does not depend on the columns' units."""
    return np.column_stack([(rows["age"] - 60) / 10, rows["mark"]])


def by_definition(parts, size):
    """`parts` gives the log-likelihood and the information."""

    def loss(fit):
        likelihood, information = parts(fit)
        return -likelihood - np.linalg.slogdet(information)[1] / 2

    return minimize(loss, np.zeros(size), jac="3-point", options={"gtol": 1e-7}).x


def slopes_of(predictor, rows):
    return np.linalg.lstsq(np.column_stack([np.ones(len(rows)), inputs(rows)]), predictor)[0][1:]


def methods(results):
    return (results.folder / "paper/methods.txt").read_text()


@pytest.mark.parametrize("cases", [0, 30])
def test_on_a_two_by_two_table_it_adds_a_half_to_each_cell(cases, tmp_path):
    sick = [1] * cases + [0] * (30 - cases) + [1] * 50 + [0] * 120
    rows = pl.DataFrame({"arm": ["new"] * 30 + ["control"] * 170, "sick": sick})
    results = fitted({"a": rows[::2], "b": rows[1::2]}, "logistic", "arm", out=tmp_path)
    scores = fedmerit.predict(tmp_path, rows)["score"]
    ratio = (cases + 0.5) / (30.5 - cases) / (50.5 / 120.5)
    assert logit(scores[0]) - logit(scores[-1]) == pytest.approx(np.log(ratio), abs=1e-4)
    assert scores.mean() == pytest.approx(np.mean(sick))
    assert results["coefficients"]["arm[new]"]["estimate"] is None
    assert results["coefficients"]["intercept"]["estimate"] == pytest.approx(np.log(50 / 120))
    assert "Firth" in warnings_of(results, "separation")[0]["detail"]
    assert "Firth's penalty" in methods(results) and "FLIC" in methods(results)


def test_a_term_that_one_row_holds_up_settles_without_a_ridge(tmp_path):
    """That row doubles the term's curvature, so that plain steps would swing for ever."""
    sick = [0] + [1] * 20 + [0] * 150
    rows = pl.DataFrame({"arm": ["new"] + ["control"] * 170, "sick": sick})
    tables = {"a": rows[::2], "b": rows[1::2]}
    results = fitted(tables, "logistic", "arm", min_count=1, out=tmp_path)
    scores = fedmerit.predict(tmp_path, rows)["score"]
    ratio = 0.5 / 1.5 / (20.5 / 150.5)
    assert logit(scores[0]) - logit(scores[-1]) == pytest.approx(np.log(ratio), abs=1e-4)
    assert not results["fit"].get("ridge")


def test_a_class_that_a_level_lacks(tmp_path):
    rows = pooled(tables := marked(pl.col("stage") != "II"))
    fitted(tables, "logistic", "age + mark", label="stage", out=tmp_path)
    x = np.column_stack([np.ones(len(rows)), inputs(rows)])
    y = rows["stage"].to_numpy()[:, None] == ["I", "II", "III"]

    def parts(fit):
        p = softmax(np.pad(x @ fit.reshape(2, 3).T, ((0, 0), (1, 0))), axis=1)
        spread = p[:, 1:, None] * (np.eye(2) - p[:, None, 1:])
        return np.log(p[y]).sum(), np.einsum("rab,ri,rj->aibj", spread, x, x).reshape(6, 6)

    found = fedmerit.predict(tmp_path, rows).select("^probability_.*$").to_numpy()
    expected = by_definition(parts, 6).reshape(2, 3)[:, 1:].T
    assert slopes_of(np.log(found[:, 1:] / found[:, :1]), rows) == pytest.approx(expected, abs=1e-4)
    assert found.mean(axis=0) == pytest.approx(y.mean(axis=0))


def test_a_level_of_zero_counts_with_an_offset_and_weights(tmp_path):
    rows = pooled(tables := marked(pl.col("visits") == 0))
    fitted(tables, "poisson", "age + mark + offset(log(years))", weights="w", out=tmp_path)
    x = np.column_stack([np.ones(len(rows)), inputs(rows)])
    y, years, w = rows.select("visits", "years", pl.col("w") / pl.mean("w")).to_numpy().T

    def parts(fit):
        means = years * np.exp(x @ fit)
        return w @ (y * np.log(means) - means), x.T * w * means @ x

    found = fedmerit.predict(tmp_path, rows)["score"].to_numpy()
    expected = by_definition(parts, 3)[1:]
    assert slopes_of(np.log(found / years), rows) == pytest.approx(expected, abs=1e-4)
    assert w @ found == pytest.approx(w @ y)


def test_a_level_without_events_among_tied_times(tmp_path):
    tables = marked(pl.col("died") == 0)
    tables = {s: own.with_columns((pl.col("months") / 3).ceil()) for s, own in tables.items()}
    fitted(tables, "cox", "age + mark", out=tmp_path)

    def parts(fit):
        likelihood, information = 0, 0
        for own in tables.values():
            x, times, died = inputs(own), own["months"].to_numpy(), own["died"].to_numpy() > 0
            for time in np.unique(times[died]):
                tied = died & (times == time)
                likelihood += (x[tied] @ fit).sum()
                for share in np.arange(tied.sum()) / tied.sum():
                    hazards = np.exp(x @ fit) * ((times >= time) - share * tied)
                    about = x - hazards @ x / hazards.sum()
                    likelihood -= np.log(hazards.sum())
                    information += about.T * hazards @ about / hazards.sum()
        return likelihood, information

    risks = fedmerit.predict(tmp_path, rows := pooled(tables), horizon=3)["score"].to_numpy()
    found = slopes_of(np.log(-np.log1p(-risks)), rows)
    assert found == pytest.approx(by_definition(parts, 2), abs=1e-4)


def test_the_risks_and_the_report_agree_with_kaplan_and_meier(tmp_path):
    options = {"label": "event", "time": "days", "holdout": 0, **QUICK}
    results = fedmerit.run(MONOTONE, **options, out=tmp_path / "whole")
    rows = pl.concat(map(pl.read_csv, MONOTONE))
    curve = KaplanMeierFitter().fit(rows["days"].to_numpy(), rows["event"].to_numpy())
    for time in (20, 100, 250):
        risks = fedmerit.predict(results.folder, rows, horizon=time)["score"]
        assert risks.mean() == pytest.approx(1 - curve.predict(time), abs=0.01)
        assert 0 < risks.min() <= risks.max() < 1
    assert results["calibration"]["mean_predicted"] == pytest.approx(risks.mean(), abs=0.01)
    # One fold has too few people with it, so neither the shared fits nor a site's own may use it.
    assert "'early'" in warnings_of(results, "unscored")[0]["detail"]
    assert min(results["performance"]["gains"].values()) > -0.01
    assert "Firth's penalty" in methods(results) and "FLIC" not in methods(results)
    stopped_after(
        results["settings"]["rounds"] - 1, MONOTONE, **options, model="auto", out=tmp_path / "cut"
    )
    assert fedmerit.run(resume=True, out=tmp_path / "cut").digest == results.digest


def test_a_number_that_orders_every_event_needs_a_ridge_too(tmp_path):
    rows = pooled(tables := changed(last=pl.col("months").log(), died=pl.col("months") < 30))
    results = fitted(tables, "cox", "last", out=tmp_path)
    for time in (2, 10, 20):
        risks = fedmerit.predict(tmp_path, rows, horizon=time)["score"]
        assert risks.mean() == pytest.approx((rows["months"] <= time).mean(), abs=0.1)
    assert f"a ridge penalty of {results['fit']['ridge']:g}" in methods(results)


SPARED = marked(pl.col("sick") == 0)
FORMS = {
    "a number": (changed(mark="dose", sick=pl.col("dose") > 5), {"holdout": 0}),
    "missing": (changed(mark=pl.when((pl.col("sick") == 0) | (PLACE % 2 == 0)).then("dose")), {}),
    "random": (SPARED, {"site_effects": "random"}),
    "masked": (SPARED, {"secure_aggregation": True}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_mean_prediction_is_as_observed_and_no_row_is_certain(form, tmp_path):
    tables, options = FORMS[form]
    results = fitted(tables, "logistic", "age + mark", **options, out=tmp_path)
    scores = pl.concat(
        fedmerit.predict(tmp_path, own, site=site if form == "random" else None)["score"]
        for site, own in tables.items()
    )
    assert scores.mean() == pytest.approx(pooled(tables)["sick"].mean())
    assert 0 < scores.min() <= scores.max() < 1 and "Firth" in methods(results)


@pytest.mark.parametrize(
    ("formula", "options"),
    [("age", {}), ("age", {"rounds": 2}), ("age + mark", {"set": "penalty=1"})],
)
def test_a_finite_fit_neither_asks_for_it_nor_claims_it(formula, options, monkeypatch, tmp_path):
    monkeypatch.setattr(FirthSums, "sums", None)
    results = fitted(SPARED, "logistic", formula, **options, out=tmp_path)
    assert not results["fit"]["firth"] and "Firth" not in methods(results)


def test_a_finite_effect_that_the_folds_lack_leaves_the_reported_risk_right():
    tables = {path.stem: pl.read_csv(path) for path in MONOTONE}
    # Two neighbours in time swap it, so the hazard ratio is large but finite.
    own = tables["north"]
    last = own.filter(early=1)["days"].max()
    first = own.filter(pl.col("days") > last, event=1)["days"].min()
    days = pl.col("days").replace({last: first, first: last})
    tables["north"] = own.with_columns(days)
    results = fedmerit.run(tables, label="event", time="days", holdout=0, **QUICK)
    assert (results["fit"]["firth"], results["fit"]["unscored"]) == (False, ["early"])
    found = results["calibration"]
    assert found["mean_predicted"] == pytest.approx(found["mean_observed"], abs=0.02)
