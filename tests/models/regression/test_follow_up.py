"""Curves by group, late entry, dates and competing events, against lifelines and R's survival."""

import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from cohorts import cohorts, column, fitted, late_cohorts, together
from helpers import ROOT, warnings_of
from lifelines import AalenJohansenFitter, CoxPHFitter, KaplanMeierFitter

import fedmerit
from fedmerit import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
R = json.loads((ROOT / "tests/fixtures/r/references.json").read_text())
WHOLE = late_cohorts(whole=True)


def assert_equals_lifelines(results, rows, formula="age + dose + sex", event="died", **given):
    fit = CoxPHFitter().fit(
        rows,
        "months",
        event,
        strata=["site"],
        formula=formula,
        fit_options={"precision": 1e-12, "r_precision": 1e-15},
        **given,
    )
    for field, values in (("estimate", fit.params_), ("se", fit.standard_errors_)):
        expected = {name.replace("[T.", "["): own for name, own in values.items()}
        assert column(results, field) == pytest.approx(expected, rel=1e-6)


def curves(results, name=""):
    return results["survival"]["kaplan_meier"][name]["groups"]


@pytest.mark.parametrize("whole", [False, True])
def test_late_entry(whole):
    tables = late_cohorts(whole=whole)
    results = fitted(tables, "cox", "age * sex + dose", entry="entry", measure=None, pool=10)
    assert_equals_lifelines(results, together(tables), "age * sex + dose", entry_col="entry")
    assert len(results["payouts"]) == 3


@pytest.mark.parametrize(
    ("name", "options"),
    [("weighted", {"weights": "w"}), ("offset", {"formula": "age + sex + offset(log(years))"})],
)
def test_weights_and_offsets_agree_with_r(name, options):
    results = fitted(WHOLE, "cox", entry="entry", **options)
    for field, expected in R[name].items():
        assert list(column(results, field).values()) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("entry", [None, "entry"])
@pytest.mark.parametrize("whole", [False, True])
def test_without_the_rule_the_curves_and_bands_are_lifelines(whole, entry):
    tables = late_cohorts(whole=whole)
    results, rows = fitted(tables, "cox", by="stage", entry=entry, min_count=1), together(tables)
    for level, own in curves(results, "stage").items():
        part = rows[rows["stage"] == level]
        fit = KaplanMeierFitter().fit(part["months"], part["died"], entry=entry and part[entry])
        assert own["times"] == sorted(set(part["months"][part["died"] == 1]))
        assert own["survival"]["estimate"] == pytest.approx(
            fit.predict(own["times"]).to_numpy(), abs=1e-12
        )
        ends = np.array([own["survival"][end][:-1] for end in ("low", "high")])
        assert (
            pytest.approx(fit.confidence_interval_.loc[own["times"][:-1]].to_numpy(), abs=1e-9)
            == ends.T
        )
        entered = part[entry].to_numpy() if entry else 0
        assert own["at_risk"] == [
            ((entered < t) & (part["months"] > t)).sum() for t in own["times"]
        ]


@pytest.mark.parametrize("entry", [None, "entry"])
def test_with_the_rule_each_step_has_five_events_and_the_curve_is_close(entry):
    results, rows = fitted(late_cohorts(), "cox", by="sex", entry=entry), together(late_cohorts())
    for level, own in curves(results, "sex").items():
        part = rows[rows["sex"] == level]
        fit = KaplanMeierFitter().fit(part["months"], part["died"], entry=entry and part[entry])
        assert min(own["events"]) >= 5 and min(own["at_risk"]) >= 5 and len(own["times"]) > 15
        errors = np.abs(own["survival"]["estimate"] - fit.predict(own["times"]).to_numpy())
        assert errors[:-1].max() < 0.005 and errors[-1] < 0.02


def test_with_the_rule_it_is_exact_where_nobody_is_censored_inside_a_step():
    cut = {"died": pl.col("died") * (pl.col("months") < 20), "months": pl.col("months").clip(0, 20)}
    tables = {
        s: own.filter((pl.col("died") == 1) | (pl.col("months") > 20)).with_columns(**cut)
        for s, own in cohorts().items()
    }
    own, rows = curves(fitted(tables, "cox"))["all rows"], together(tables)
    expected = (
        KaplanMeierFitter().fit(rows["months"], rows["died"]).predict(own["times"]).to_numpy()
    )
    assert own["survival"]["estimate"] == pytest.approx(expected, abs=1e-12)


def test_the_log_rank_test_is_rs_stratified_one():
    test = fitted(WHOLE, "cox", by="stage")["survival"]["kaplan_meier"]["stage"]["log_rank"]
    assert (test["chi_square"], test["freedom"]) == (pytest.approx(R["log_rank"], rel=1e-8), 2)


def test_sensitive_groups_are_compared_without_a_horizon(tmp_path):
    results = fitted(cohorts(), "cox", sensitive="sex", out=tmp_path)
    assert curves(results, "sex").keys() == {"f", "m"} and "sex" in results["fairness"]
    assert (
        f"{results['survival']['horizon']:g}" in warnings_of(results, "chosen-horizon")[0]["detail"]
    )
    assert "log-rank test of &#39;sex&#39;" in (tmp_path / "report.html").read_text()


def test_follow_up_as_two_dates(tmp_path):
    def dated(own):
        first = [date(2020, 1, 1) + timedelta(place) for place in range(len(own))]
        later = {
            n: [d + timedelta(t) for d, t in zip(first, own[n], strict=True)]
            for n in ("months", "entry")
        }
        return own.with_columns(
            began=pl.Series(first), **{n: pl.Series(v) for n, v in later.items()}
        )

    tables = {site: dated(own) for site, own in WHOLE.items()}
    results = fitted(tables, "cox", start="began", entry="entry", out=tmp_path)
    assert_equals_lifelines(results, together(WHOLE), entry_col="entry")
    assert fedmerit.evaluate(tmp_path, tables["s1"])["model"]["concordance"] > 0.6
    with pytest.raises(InputError, match=r"is a date. Name the date .* with --start"):
        fitted(tables, "cox")
    with pytest.raises(
        InputError, match=r"'s0'.*line 1, column 'began'.*is before the date in 'months'"
    ):
        fitted(tables, "cox", start="months", time="began")


def test_competing_events_get_hazards_and_incidences_of_their_own():
    tables, options = late_cohorts(), {"label": "cause", "positive": "stroke", "competing": "other"}
    results, rows = fitted(tables, "cox", **options, min_count=1), together(tables)
    assert_equals_lifelines(results, rows)
    assert_equals_lifelines(
        results["competing"], rows.assign(other=rows["cause"] == "other"), event="other"
    )
    own, causes = (
        curves(results)["all rows"],
        rows["cause"].map({"alive": 0, "stroke": 1, "other": 2}),
    )
    for band, event in (("incidence", 1), ("competing_incidence", 2)):
        fit = AalenJohansenFitter(calculate_variance=False).fit(rows["months"], causes, event)
        expected = fit.cumulative_density_.iloc[:, 0].asof(np.array(own["times"]) + 1e-9).to_numpy()
        assert own[band]["estimate"] == pytest.approx(expected, abs=2e-3)
    own = curves(fitted(WHOLE, "cox", **options, entry="entry", min_count=1))["all rows"]
    values, lows = (
        np.array(own["incidence"][n])[[own["times"].index(t) for t in (5, 10, 20)]]
        for n in ("estimate", "low")
    )
    assert values == pytest.approx(R["incidence"]["estimate"], abs=1e-9)
    errors = np.log(np.log(lows) / np.log(values)) * -values * np.log(values) / 1.959964
    assert errors == pytest.approx(R["incidence"]["se"], rel=0.03)
