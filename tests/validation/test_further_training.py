"""--leave-site-out and --refit, against separate runs, statsmodels and scikit-learn."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import already_read, run_network, sites, stopped_after, table, warnings_of
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

import fedmerit
from fedmerit.validation.results import pool

TABLES = sites((300, 200, 150, 120))
SITES = already_read(TABLES)
QUICK = {"label": "outcome", "measure": "none", "rounds": 3, "skip_pooled": True}
GLM = QUICK | {"model": "glm", "rounds": 30}


def frame(tables):
    whole = pl.concat(tables).with_columns(y=(pl.col("outcome") == "yes").cast(int))
    return pd.DataFrame(whole.to_dict(as_series=False))


def logistic(tables):
    return smf.logit("y ~ age + dose + ward", frame(tables)).fit(disp=0, tol=1e-12)


def further_rounds(folder):
    lines = (folder / "ledger.jsonl").read_text().splitlines()
    return [line for line in lines if "further-round" in line]


@pytest.mark.parametrize(
    "options", [{"holdout": 0}, {"validation": table(100, 9)}], ids=["cv", "file"]
)
def test_each_site_is_scored_by_the_exact_fit_on_the_others(options, tmp_path):
    results = run_network(SITES, **GLM, **options, leave_site_out=True, out=tmp_path)
    for site, found in results["external"].items():
        own = frame([TABLES[site]])
        own["z"] = logit(logistic([t for s, t in TABLES.items() if s != site]).predict(own))
        line = smf.logit("y ~ z", own).fit(disp=0)
        assert found["utility"] == pytest.approx(roc_auc_score(own["y"], own["z"]), abs=1e-4)
        assert found["calibration_slope"] == pytest.approx(line.params["z"], abs=1e-4)
        assert found["calibration_slope_se"] == pytest.approx(line.bse["z"], abs=1e-4)
        assert found["rows"] == len(own)
    assert len(results["external"]) == 4 and fedmerit.verify(tmp_path)


def test_the_error_of_an_auroc_is_delongs():
    results = run_network(SITES, **GLM, holdout=0, leave_site_out=True)
    own = frame([TABLES["a"]])
    z = logistic([TABLES[site] for site in "bcd"]).predict(own).to_numpy()
    wins = z[own["y"] == 1][:, None] > z[own["y"] == 0]
    variance = sum(wins.mean(axis).var(ddof=1) / len(wins.mean(axis)) for axis in (0, 1))
    assert results["external"]["a"]["utility_se"] == pytest.approx(variance**0.5, rel=0.01)


def test_leave_one_out_coalitions_are_reused_and_equal_fresh_ones(tmp_path):
    plain, found = run_network(SITES, **QUICK), {}
    for measure in ("none", "loo"):
        options = QUICK | {"measure": measure, "out": tmp_path / measure}
        found[measure] = run_network(SITES, **options, leave_site_out=True)
    assert (len(further_rounds(tmp_path / "none")), len(further_rounds(tmp_path / "loo"))) == (4, 0)
    assert found["none"]["external"] == found["loo"]["external"]
    assert found["none"]["model"] == plain["model"]


def test_a_site_never_helps_the_model_that_scores_it():
    swapped = pl.col("outcome").replace({"yes": "no", "no": "yes"})
    tables = sites((100, 100, 100)) | {"odd": table(1500, 5).with_columns(swapped)}
    results = run_network(tables, **QUICK, leave_site_out=True)
    assert results["sites"]["odd"]["utility"] > 0.8 > 0.2 > results["external"]["odd"]["utility"]


@pytest.mark.parametrize("seed", range(5))
def test_heterogeneity_equals_statsmodels_meta_analysis(seed):
    random = np.random.default_rng(seed)
    estimates, errors = random.normal(1, 0.6, 7), random.uniform(0.05, 0.3, 7)
    found, expected = pool(estimates, errors), combine_effects(estimates, errors**2, "dl")
    assert [
        found[name] for name in ("mean", "tau_squared", "i_squared", "q", "p")
    ] == pytest.approx(
        [expected.mean_effect_re, expected.tau2, expected.i2, *expected.test_homogeneity()]
    )
    _, usual, _, scaled = expected.conf_int(use_t=True)
    assert found["high"] == pytest.approx(max(usual[1], scaled[1]))
    reach = stats.t.ppf(0.975, 5) * np.sqrt(expected.tau2 + expected.var_eff_w_re)
    assert found["prediction_low"] == pytest.approx(expected.mean_effect_re - reach)


def test_an_auroc_is_pooled_in_logits_and_two_sites_predict_nothing():
    results = run_network({site: SITES[site] for site in "ab"}, **GLM, leave_site_out=True)
    areas, errors = np.array(
        [(s["utility"], s["utility_se"]) for s in results["external"].values()]
    ).T
    found = results["heterogeneity"]["utility"]
    weights = 1 / ((errors / areas / (1 - areas)) ** 2 + found["tau_squared"])
    assert found["mean"] == pytest.approx(expit(np.average(logit(areas), weights=weights)))
    assert found["prediction_low"] is None


@pytest.mark.parametrize("secure", [False, True])
def test_a_refitted_glm_is_the_fit_on_every_row_and_keeps_the_earlier_scores(secure, tmp_path):
    options = GLM | {"secure_aggregation": secure}
    plain, expected = run_network(SITES, **options), logistic(TABLES.values())
    results = run_network(SITES, **options, refit=True, out=tmp_path)
    for term in ("age", "dose"):
        found = results["coefficients"][term]
        assert found["estimate"] == pytest.approx(expected.params[term], rel=1e-7)
        assert found["se"] == pytest.approx(expected.bse[term], rel=1e-7)
    scores = fedmerit.predict(tmp_path, TABLES["a"])["score"].to_numpy()
    assert scores == pytest.approx(expected.predict(frame([TABLES["a"]])), abs=1e-8)
    assert results["fit"]["rows"] == results["refit"]["rows"] == 770
    assert all(results[key] == plain[key] for key in ("model", "calibration", "sites"))
    assert "earlier fit" in warnings_of(results, "refit")[0]["detail"]
    assert b"earlier fit" in (tmp_path / "report.html").read_bytes() and fedmerit.verify(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{}, {"algorithm": "scaffold"}, {"secure_aggregation": True}], ids=str
)
def test_a_refitted_network_is_the_one_that_training_on_every_row_gives(more, tmp_path):
    options, new = QUICK | more | {"epochs": 2, "learning_rate": 0.05}, table(50, 9)
    run_network(SITES, **options, refit=True, out=tmp_path / "refit")
    run_network(SITES, **options, validation=new, out=tmp_path / "all")
    refit, whole = (fedmerit.predict(tmp_path / name, new)["score"] for name in ("refit", "all"))
    assert refit.to_numpy() == pytest.approx(whole.to_numpy(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stops"),
    [
        (QUICK | {"refit": True}, (4, 7, 10, 12, 14)),
        (GLM | {"refit": True}, (12, 21)),
        (GLM | {"holdout": 0}, (12,)),
    ],
    ids=["mlp", "glm", "cross-validated"],
)
def test_both_resume_to_the_same_ledger(options, stops, tmp_path):
    options = options | {"leave_site_out": True}
    whole = run_network(SITES, **options, out=tmp_path / "whole")
    for stop in stops:
        stopped_after(stop, SITES, **options, out=tmp_path / "cut", resume=stop != stops[0])
    assert run_network(SITES, **options, out=tmp_path / "cut", resume=True).digest == whole.digest


def test_too_many_sites_are_refused_before_training(monkeypatch):
    monkeypatch.setattr("fedmerit.validation.analysis._MOST_LEFT_OUT", 3)
    with pytest.raises(fedmerit.InputError, match="up to 3 sites, not 4"):
        run_network(SITES, **QUICK, leave_site_out=True)
