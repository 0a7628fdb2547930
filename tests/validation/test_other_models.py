"""The same evidence for Cox, trees and PyTorch, and from real sites."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import patients, run_network, sites, stopped_after, table, warnings_of
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from scipy.special import logit

import fedmerit
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.site.learner import Learner
from fedmerit.validation.queries import CalibrationBins

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")
WARDS = {site: patients(300, seed) for seed, site in enumerate("abc")}
COX = {"label": "died", "time": "months", "measure": "none", "keep": "age,drug"}
QUICK = {"label": "outcome", "measure": "none", "rounds": 2, "skip_pooled": True}


def frame(tables):
    parts = (
        own.select("age", "drug", "months", "died", site=pl.lit(s)) for s, own in tables.items()
    )
    return pd.DataFrame(pl.concat(parts).to_dict(as_series=False))


def cox(rows, *columns):
    return CoxPHFitter().fit(
        rows[[*columns, "months", "died", "site"]], "months", "died", strata="site",
        fit_options={"precision": 1e-12, "r_precision": 1e-14},
    )  # fmt: skip


def test_a_cox_model_is_calibrated_against_lifelines(tmp_path):
    new = patients(500, 9, rate=0.1)
    results = run_network(WARDS, **COX, horizon=6, validation=new, out=tmp_path)
    found, risks = results["calibration"], fedmerit.predict(tmp_path, new)["score"].to_numpy()
    rows = frame({"new": new}).assign(z=np.log(-np.log1p(-risks)))
    line, observed = cox(rows, "z"), 1 - KaplanMeierFitter().fit(rows.months, rows.died).predict(6)
    assert (found["slope"], found["slope_se"]) == pytest.approx(
        (line.params_["z"], line.standard_errors_["z"]), abs=1e-5
    )
    assert (found["mean_predicted"], found["mean_observed"]) == pytest.approx(
        (risks.mean(), observed)
    )
    assert found["intercept"] == pytest.approx(np.log(observed / risks.mean()))
    assert found["time"] == 6 and warnings_of(results, "miscalibrated")


def test_a_cox_model_leaves_sites_out_and_refits(tmp_path):
    results = run_network(WARDS, **COX, refit=True, leave_site_out=True, out=tmp_path)
    expected = cox(frame(WARDS), "age", "drug").params_
    assert results["coefficients"]["age"]["estimate"] == pytest.approx(expected["age"], abs=1e-6)
    assert results["survival"]["events"] == frame(WARDS).died.sum() and fedmerit.verify(tmp_path)
    assert results["calibration"]["sites"].keys() == results["external"].keys() == WARDS.keys()
    whole = run_network(WARDS, **COX, holdout=0, leave_site_out=True)["external"]["c"]
    own, others = frame({"c": WARDS["c"]}), cox(frame({s: WARDS[s] for s in "ab"}), "age", "drug")
    own["z"] = own[["age", "drug"]] @ others.params_
    assert whole["utility"] == pytest.approx(
        concordance_index(own.months, -own.z, own.died), abs=1e-4
    )
    assert whole["calibration_slope"] == pytest.approx(cox(own, "z").params_["z"], abs=1e-4)


def network(inputs, outputs):
    return pytest.importorskip("torch").nn.Linear(inputs, outputs)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "trees", "set": "trees=10"},
        pytest.param({"model": network}, marks=pytest.mark.slow),
    ],
    ids=["trees", "pytorch"],
)
def test_any_model_is_calibrated_left_out_and_refitted(options, tmp_path):
    options, new, own = (
        QUICK | options,
        table(300, 9),
        {"model": network} if "set" not in options else {},
    )
    judged = run_network(sites(), **options, validation=new, out=tmp_path / "all")
    scores = fedmerit.predict(tmp_path / "all", new, **own)["score"].to_numpy()
    line = sm.Logit((new["outcome"] == "yes").to_numpy(), sm.add_constant(logit(scores))).fit(
        disp=0
    )
    assert judged["calibration"]["slope"] == pytest.approx(line.params[1], rel=1e-4)
    options |= {"refit": True, "leave_site_out": True, "out": tmp_path / "refit"}
    stopped_after(10, sites(), **options)
    results = run_network(sites(), **options, resume=True)
    assert min(found["utility"] for found in results["external"].values()) > 0.7
    refitted = fedmerit.predict(tmp_path / "refit", new, **own)["score"].to_numpy()
    # Trees also gain the rows that told the first fit when to stop.
    assert np.corrcoef(refitted, scores)[0, 1] > (0.99 if own else 0.95)
    if not own:
        first = fedmerit.run(sites(), **QUICK, model="trees", set=options["set"])
        assert results["trees"]["trees"] == first["trees"]["trees"]


def test_real_sites_give_the_same_and_log_it_as_scores(link):
    options = QUICK | {"refit": True, "leave_site_out": True, "threshold": 0.3}
    assert link.run(**options) == run_network(link.files, **options)
    sent = map(json.loads, (link.folder / "a" / "sent.jsonl").read_text().splitlines())
    kinds = {(entry["request"], entry["statistic"]) for entry in sent if "statistic" in entry}
    assert kinds >= {
        ("score", n) for n in ("calibration-sums", "calibration-bins", "site-validation")
    }


def test_a_sites_own_smallest_count_merges_its_bins(link, monkeypatch):
    link.set_policy("a", TEMPLATE.replace("min_count = 5", "min_count = 25"))
    found, sums = {}, CalibrationBins.sums
    monkeypatch.setattr(
        CalibrationBins, "sums", lambda q, site: found.setdefault(site.name, sums(q, site))
    )
    link.run(**QUICK)
    bins = found["a"]
    assert min(rows for rows, *_ in bins if rows) >= 25


@pytest.mark.slow
@pytest.mark.parametrize("absent", ["stop", "continue"])
def test_a_site_that_drops_out_of_the_refit(link, absent):
    trained = []

    def meddle(site, request, reply):
        trained.extend([site] * isinstance(request, Train))
        gone = trained.count("c") > (5 if absent == "stop" else 4)
        back = absent == "stop" and not (isinstance(request, Train) and trained.count("c") <= 7)
        return "silent" if site == "c" and gone and not back else reply

    link.meddle = meddle
    results = link.run(**QUICK, refit=True, absent=absent, timeout=60 if absent == "stop" else 0.5)
    if absent == "stop":
        assert trained.count("c") > 7
        assert results == run_network(link.files, **QUICK, refit=True)
    else:
        assert (results["refit"]["lost"], results["refit"]["rows"]) == (["c"], 350)


def test_a_file_that_changes_before_the_refit_stops_the_run(link, monkeypatch):
    score = Learner.score

    def changing(*given):
        table(200, 77).write_csv(link.files["a"])
        return score(*given)

    monkeypatch.setattr(Learner, "score", changing)
    with pytest.raises(fedmerit.RunError, match="site 'a' changed during the run"):
        run_network(link.files, **QUICK, refit=True)
