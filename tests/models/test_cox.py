"""Cox regression against lifelines, statsmodels and direct computation on the pooled rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import patients, real_data, warnings_of
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from scipy.special import softmax

import fedmerit

COX = {"label": "died", "time": "months", "holdout": 0, "measure": "none"}
TERMS = {
    "age": pl.col("age"),
    "drug": pl.col("drug"),
    "sex[m]": pl.col("sex") == "m",
    "stage[II]": pl.col("stage") == "II",
    "stage[III]": pl.col("stage") == "III",
}


def clinics(sizes=(300, 200, 120), **keywords):
    return {
        "abcd"[i]: patients(rows, i, rate=0.03 * (1 + i), **keywords)
        for i, rows in enumerate(sizes)
    }


def pooled(tables, terms=TERMS, more=()):
    frame = pl.concat(own.with_columns(site=pl.lit(site)) for site, own in tables.items())
    columns = {name: term.cast(float) for name, term in terms.items()}
    return pd.DataFrame(frame.select("site", "months", "died", *more, **columns).to_dict())


def reference_fit(frame, **keywords):
    precise = {"precision": 1e-12, "r_precision": 1e-15}
    return CoxPHFitter().fit(
        frame, "months", "died", strata="site", fit_options=precise, **keywords
    )


def assert_equal(results, fit, names=None):
    found = results["coefficients"]
    assert set(names or found) == set(fit.params_.index)
    for field, wanted in (("estimate", fit.params_), ("se", fit.standard_errors_)):
        assert [found[name][field] for name in wanted.index] == pytest.approx(wanted.values, 1e-6)


def statuses(results):
    return {name: term["status"] for name, term in results["fit"]["terms"].items()}


@pytest.mark.parametrize(
    ("tied", "secure"),
    [(True, False), (False, False), (True, True)],
    ids=["tied", "untied", "masked"],
)
def test_cox_equals_the_stratified_fit_on_the_pooled_rows(tied, secure):
    tables = clinics(tied=tied)
    assert not tied or (tables["a"]["months"] == 0).any()
    results = fedmerit.run(tables, **COX, secure_aggregation=secure)
    fit = reference_fit(pooled(tables))
    assert_equal(results, fit)
    assert results["coefficients"]["drug"]["p"] == pytest.approx(fit.summary["p"]["drug"], 1e-4)
    assert results["model"]["utility"] == results["model"]["concordance"] > 0.65
    assert bool(results["survival"]["sites"]) != secure


@pytest.mark.slow
def test_cox_equals_lifelines_on_the_stroke_trial():
    path, keep = real_data("stroke/survival.csv"), "AGE,SEX,RSBP,RCONSC,STYPE"
    options = COX | {"label": "DIED", "time": "DAYS", "site_column": "COUNTRY", "keep": keep}
    results = fedmerit.run(path, **options)
    frame = pd.read_csv(path).rename(columns={"COUNTRY": "site", "DAYS": "months", "DIED": "died"})
    frame = frame[["site", "months", "died", *keep.split(",")]].dropna()
    for column in ("SEX", "RCONSC", "STYPE"):
        values = frame.pop(column)
        for level in sorted(set(values))[1:]:
            frame[f"{column}[{level}]"] = 1.0 * (values == level)
    assert_equal(results, reference_fit(frame))
    curve = results["survival"]["pooled"]
    exact = KaplanMeierFitter().fit(frame["months"], frame["died"]).predict(curve["times"])
    misses = (exact - curve["survival"]).abs()
    assert misses[180.0] < 0.001 and misses.loc[:180].max() < 0.001 and misses.max() < 0.01


def test_reference_keep_and_complete_cases_choose_the_terms_and_rows():
    known = pl.when(pl.int_range(pl.len()) % 7 > 0).then("age")
    tables = {site: own.with_columns(age=known) for site, own in clinics().items()}
    options = COX | {"keep": "age,stage", "reference": "stage=III"}
    levels = {f"stage[{level}]": pl.col("stage") == level for level in ("I", "II")}
    frame = pooled(tables, {"age": pl.col("age")} | levels)
    assert_equal(
        fedmerit.run(tables, **options, complete_cases=True), reference_fit(frame.dropna())
    )
    frame["age[(missing)]"] = 1.0 * frame["age"].isna()
    assert_equal(
        fedmerit.run(tables, **options, impute=0), reference_fit(frame.fillna(frame["age"].mean()))
    )


def test_errors_are_cluster_robust_by_person():
    tables = {
        site: pl.concat([own, own.with_columns(pl.col("months") * 1.01)]).with_columns(
            id=pl.format("{}{}", pl.lit(site), pl.int_range(pl.len()) % len(own))
        )
        for site, own in clinics((100, 80), tied=False).items()
    }
    results = fedmerit.run(tables, **COX, person="id")
    assert_equal(results, reference_fit(pooled(tables, more=["id"]), cluster_col="id"))
    plain = fedmerit.run(tables, **COX, drop="id", accept="repeating-id")["coefficients"]["age"][
        "se"
    ]
    assert results["coefficients"]["age"]["se"] > 1.2 * plain and results["fit"]["people"] == 180


def test_a_column_that_is_constant_within_sites_or_follows_from_another_is_aliased():
    tables = {
        site: own.with_columns(
            beds=100.1 * i, region=pl.lit("nns"[i] + "x"), years=pl.col("age") * 3
        )
        for i, (site, own) in enumerate(clinics().items())
    }
    results = fedmerit.run(tables, **COX)
    aliased = {name for name, status in statuses(results).items() if status == "aliased"}
    assert aliased == {"beds", "region[sx]", "years"}
    assert_equal(results, reference_fit(pooled(tables)), TERMS)
    said = {found["column"]: found["detail"] for found in warnings_of(results, "aliased")}
    assert "never varies" in said["beds"] and "from 'age'" in said["years"]


def test_a_level_without_events_is_named_and_the_other_terms_stand():
    spared = (pl.col("died") == 0) & (pl.int_range(pl.len()) % 3 == 0)
    tables = {site: own.with_columns(spared=spared) for site, own in clinics().items()}
    results = fedmerit.run(tables, **COX)
    assert statuses(results)["spared"] == "separated"
    assert "Monotone likelihood: 'spared'" in warnings_of(results, "separation")[0]["detail"]
    rest = {site: own.filter(~pl.col("spared")) for site, own in tables.items()}
    assert_equal(results, reference_fit(pooled(rest)), TERMS)
    penalised = fedmerit.run(tables, **COX, set="penalty=1")
    assert statuses(penalised)["spared"] == "penalty-dependent"


def test_a_column_that_orders_every_event_gives_no_estimate_and_is_called_a_leak():
    tables = {s: own.with_columns(last=pl.col("months")) for s, own in clinics(tied=False).items()}
    results = fedmerit.run(tables, **COX, keep="last,age")
    assert results["coefficients"]["last"]["estimate"] is None
    assert warnings_of(results, "leak")[0]["column"] == "last"


def test_the_check_of_proportional_hazards_is_the_score_test_of_a_trend():
    tables = clinics((900, 600), fading=True)
    results, frame = fedmerit.run(tables, **COX), pooled(tables)
    fit = np.array([results["coefficients"][name]["estimate"] for name in TERMS])
    score, information = np.zeros(10), np.zeros((10, 10))
    for _, own in frame.groupby("site"):
        inputs, times, events = (
            own[list(TERMS)].values,
            own["months"].values,
            own["died"].values > 0,
        )
        for time in np.unique(times[events]):
            tied = events & (times == time)
            rank = ((times[events] < time).sum() + tied.sum() / 2) / events.sum() - 0.5
            both = np.hstack([inputs, rank * inputs])
            for k in range(tied.sum()):
                logs = inputs @ fit + np.log(1 - tied * k / tied.sum())
                shares = softmax(np.where(times >= time, logs, -np.inf))
                centred = both - shares @ both
                score += centred[tied].mean(axis=0)
                information += centred.T * shares @ centred
    found = results["survival"]["proportional_hazards"]
    assert found["overall"]["chi_square"] == pytest.approx(
        score @ np.linalg.solve(information, score)
    )
    for place, name in enumerate(TERMS):
        kept = [*range(5), 5 + place]
        step = np.linalg.solve(information[np.ix_(kept, kept)], score[kept])
        assert found["terms"][name]["chi_square"] == pytest.approx(score[kept] @ step)
        assert found["terms"][name]["change"] == pytest.approx(step[-1])
    assert "for 'drug':" in warnings_of(results, "not-proportional")[0]["detail"]
    assert not warnings_of(fedmerit.run(clinics((900, 600)), **COX), "not-proportional")


def test_curves_and_risks_equal_those_of_lifelines_at_the_times_reported(tmp_path):
    tables = clinics(tied=False)
    results = fedmerit.run(tables, **COX, horizon=7.5, out=tmp_path)
    frame = pooled(tables)
    fit = reference_fit(frame)
    for site, curve in results["survival"]["sites"].items():
        own = frame[frame["site"] == site]
        exact = KaplanMeierFitter().fit(own["months"], own["died"]).predict(curve["times"])
        assert curve["survival"] == pytest.approx(exact.values) and 7.5 in curve["times"]
        steps = fit.predict_survival_function(own).loc[:7.5].iloc[-1]
        risks = fedmerit.predict(tmp_path, tables[site].drop("months", "died"), site=site)
        assert risks["score"].to_numpy() == pytest.approx(1 - steps[own.index].values, 1e-6)
        assert risks["prediction"].to_list() == ["01"[risk > 0.5] for risk in risks["score"]]
    curve = results["survival"]["pooled"]
    exact = KaplanMeierFitter().fit(frame["months"], frame["died"]).predict(curve["times"])
    assert curve["survival"] == pytest.approx(exact.values, abs=0.02)
    risks = fedmerit.predict(tmp_path, pl.concat(tables.values()), horizon=curve["times"][-4])
    assert risks["score"].mean() == pytest.approx(1 - exact.values[-4], abs=0.03)


def test_a_validation_file_gives_the_concordance(tmp_path):
    new = patients(300, 9)
    results = fedmerit.run(clinics(), **COX | {"measure": "shapley,loo"}, validation=new)
    fit = reference_fit(pooled(clinics()))
    assert_equal(results, fit)
    scores = pooled({"v": new})[list(TERMS)] @ fit.params_
    wanted = concordance_index(new["months"], -scores, new["died"])
    assert results["model"]["concordance"] == pytest.approx(wanted)
    values = [own["value"] for own in results["contributions"]["shapley"].values()]
    assert sum(values) == pytest.approx(wanted - 0.5)
    without = reference_fit(pooled({s: own for s, own in clinics().items() if s != "a"}))
    scores = pooled({"v": new})[list(TERMS)] @ without.params_
    assert results["contributions"]["loo"]["a"]["value"] == pytest.approx(
        wanted - concordance_index(new["months"], -scores, new["died"]), abs=1e-4
    )


def test_a_refit_delivers_the_fit_and_baselines_of_every_row(tmp_path):
    tables, options = clinics(), COX | {"horizon": 6}
    whole = fedmerit.run(tables, **options, out=tmp_path / "whole")
    again = fedmerit.run(tables, **options | {"holdout": 0.3}, refit=True, out=tmp_path / "again")
    assert_equal(again, reference_fit(pooled(tables)))
    assert again["survival"]["pooled"]["survival"] == whole["survival"]["pooled"]["survival"]
    one, other = (fedmerit.predict(tmp_path / run, tables["a"]) for run in ("whole", "again"))
    assert one["score"].to_list() == pytest.approx(other["score"].to_list())


def test_each_site_is_scored_by_the_fit_without_it(tmp_path):
    tables = clinics()
    results = fedmerit.run(tables, **COX, leave_site_out=True, out=tmp_path)
    for site, own in tables.items():
        fit = reference_fit(pooled({s: rows for s, rows in tables.items() if s != site}))
        scores = pooled({site: own})[list(TERMS)] @ fit.params_
        wanted = concordance_index(own["months"], -scores, own["died"])
        assert results["external"][site]["utility"] == pytest.approx(wanted, abs=1e-4)
    assert fedmerit.verify(tmp_path)
