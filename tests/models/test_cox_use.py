"""A survival study from the user's side: bad input, paying, auditing, predicting, resuming, real sites."""

import json
from datetime import date

import numpy as np
import polars as pl
import pytest
from helpers import command, patients, stopped_after, values, warnings_of, write

import fedmerit
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.queries.masking import Sum
from fedmerit.models.cox.rounds import SurvivalCurves

STUDY = {"label": "died", "time": "months"}
QUICK = STUDY | {"measure": "none"}
FIRST = pl.int_range(pl.len()) == 0


def clinics(sizes=(300, 200, 150), seed=0):
    return {"abcd"[i]: patients(rows, [seed, i]) for i, rows in enumerate(sizes)}


def changed(**columns):
    return {site: own.with_columns(**columns) for site, own in clinics().items()}


def first_time(value):
    return {"months": pl.when(FIRST).then(pl.lit(value)).otherwise(pl.col("months").cast(str))}


@pytest.fixture(scope="module")
def plain():
    return fedmerit.run(clinics(), **QUICK, holdout=0)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (first_time("-3"), {}, "Site 'a'.*column 'months': '-3' is a negative time.*--missing"),
        (first_time("ongoing"), {}, "'ongoing' is not a number.*length of follow-up"),
        ({"months": date(2020, 1, 1) + pl.duration(days="months")}, {}, "is a date.*--start"),
        ({"months": pl.lit(None, pl.Float64)}, {}, "no labelled row has a time"),
        ({"months": 12}, {}, "one time for all but.*--model glm"),
        ({"died": 0}, {}, "No row has the event"),
        ({"died": pl.col("died") + 1}, {}, "it has '1', '2'. Name the event with --positive"),
        ({}, {"label": "stage"}, "whether the event happened.*counts as censored"),
        ({}, {"label": "months", "time": "died"}, "swapped"),
        ({}, {"time": "month"}, "no column 'month' for --time.*'months'"),
        ({}, {"time": None, "model": "cox"}, "add --time COLUMN"),
        ({}, {"time": None, "task": "survival"}, "Give --time"),
        ({}, {"model": "glm"}, "--time applies to --model cox only"),
        ({}, {"task": "binary"}, "--time makes a survival task"),
        ({}, {"keep": "age,months"}, "--time and --keep both name 'months'"),
        ({}, {"site_effects": "fixed"}, "applies to --model glm only"),
        ({}, {"utility": "auroc"}, "does not suit a survival task"),
        ({}, {"sensitive": "sex", "entry": "age"}, "Compare the groups with --by"),
        ({"months": pl.col("months") + 10}, {"horizon": 4}, "--horizon 4 is too early"),
        ({}, {"horizon": 200}, "--horizon 200 is too late.*up to \\d+ only"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_remedy_before_training(columns, options, message, tmp_path):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.run(changed(**columns), **QUICK | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("cell", "options"), [("", {}), ("-9", {"missing": "months=-9"})])
def test_a_row_without_a_time_is_left_out_and_counted(cell, options):
    results = fedmerit.run(changed(**first_time(cell)), **QUICK, **options, holdout=0)
    rest = fedmerit.run({site: own[1:] for site, own in clinics().items()}, **QUICK, holdout=0)
    assert results["coefficients"] == rest["coefficients"]
    assert "left out: up to 15" in warnings_of(results, "untimed-rows")[0]["detail"]


@pytest.mark.parametrize(
    ("event", "others", "positive"),
    [("yes", ["no"], None), ("dead", ["living", "moved"], "dead"), ("1", ["2"], "1")],
)
def test_the_event_may_be_spelt_in_any_way(event, others, positive, plain):
    other = (pl.int_range(pl.len()) % len(others)).replace_strict(dict(enumerate(others)))
    tables = changed(died=pl.when(pl.col("died") == 1).then(pl.lit(event)).otherwise(other))
    results = fedmerit.run(tables, **QUICK, positive=positive, holdout=0)
    assert results["coefficients"] == plain["coefficients"]


def test_nobody_need_be_censored():
    results = fedmerit.run(changed(died=1), **STUDY, holdout=0)
    assert results["survival"]["events"] == 650 and results["coefficients"]["age"]["low"] > 0
    assert all(site["gain_margin"] for site in results["sites"].values())


@pytest.mark.parametrize("secure", [False, True])
def test_a_site_without_events_changes_no_estimate_and_earns_nothing(secure, plain, tmp_path):
    tables = clinics() | {"d": patients(100, 7).with_columns(died=0)}
    options = {"holdout": 0, "pool": 100, "secure_aggregation": secure}
    results = fedmerit.run(tables, **STUDY, **options, out=tmp_path)
    for name, term in plain["coefficients"].items():
        assert results["coefficients"][name] == pytest.approx(term, rel=1e-6)
    assert warnings_of(results, "no-events")[0]["site"] == "d"
    assert results["payouts"]["d"] == "0.00" and fedmerit.verify(tmp_path)


def test_a_site_that_counts_days_among_months_is_noticed():
    tables = clinics()
    tables["b"] = tables["b"].with_columns(pl.col("months") * 30)
    details = [found["detail"] for found in fedmerit.check(tables, **STUDY)["warnings"]]
    assert any("'months' may be in different units" in detail for detail in details)


def shares(tables, **options):
    results = fedmerit.run(tables, **STUDY, measure="aumann-shapley", **options)
    return values(results, "aumann-shapley", "share"), results


def test_shares_follow_rows_and_splitting_or_copying_earns_nothing():
    tables = clinics((4000, 2000, 1000, 1000))
    found, _ = shares(tables)
    assert list(found.values()) == pytest.approx([0.5, 0.25, 0.125, 0.125], abs=0.04)
    assert shares(tables, secure_aggregation=True)[0] == pytest.approx(found, abs=1e-3)
    halves, _ = shares(tables | {"b": tables["b"][:1000], "e": tables["b"][1000:]})
    assert halves["b"] + halves["e"] == pytest.approx(found["b"], abs=0.01)
    tripled, _ = shares(tables | {"c": pl.concat([tables["c"]] * 3)})
    assert tripled["c"] == pytest.approx(found["c"], abs=0.01)


def test_a_share_falls_as_outcomes_are_scrambled():
    tables = clinics((1500,) * 4)
    runs = [shares(tables, plant=plant) for plant in ((), "a=label-noise:0.3", "a=label-noise:1")]
    clean, some, every = (found["a"] for found, _ in runs)
    assert clean > 0.2 and some < 0.6 * clean and every == 0
    flagged = [{flag["site"] for flag in results["flags"]} for _, results in runs]
    assert flagged == [set(), {"a"}, {"a"}]


def test_rows_that_differ_only_in_their_time_are_copies_only_if_it_is_close():
    rows = patients(300, 0, tied=False)
    others = rows.with_columns(rows.select("months", "died").sample(300, shuffle=True, seed=0))
    later = rows.with_columns(pl.col("months") + 0.5)
    for other, counted in ((others, 600), (later, 300), (rows, 300)):
        _, results = shares({"a": pl.concat([rows, other]), "b": patients(300, 1)})
        assert results["valuation"]["sites"]["a"]["counted"] == pytest.approx(counted, abs=5)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_an_audit_counts_the_decisions_that_predict_makes_and_thresholds_repair_them(
    secure, tmp_path
):
    tables, new = clinics((1500, 1000, 800)), patients(3000, 9)
    options = QUICK | {"sensitive": "sex", "horizon": 6, "threshold": 0.3, "validation": new}
    fair = {"fair": "statistical-parity", "mitigation": "hardt"}
    happened = (pl.col("died") == 1) & (pl.col("months") <= 6)
    known = new.with_columns(happened=happened).filter(happened | (pl.col("months") >= 6))
    gaps = []
    for name, more in (("plain", {}), ("fair", fair)):
        out = tmp_path / name
        results = fedmerit.run(tables, **options, **more, secure_aggregation=secure, out=out)
        risks = fedmerit.predict(out, known)
        assert more or ((risks["score"] > 0.3) == (risks["prediction"] == "1")).all()
        decided = known.with_columns(spared=risks["prediction"] == "0")
        for sex, group in results["fairness"]["sex"]["groups"].items():
            own = decided.filter(sex=sex)
            assert group["counts"]["selection_rate"] == [own["spared"].sum(), len(own)]
            assert group["true_positive_rate"] == own.filter(~pl.col("happened"))["spared"].mean()
        assert results["survival"]["rows_unaudited"] == len(new) - len(known) > 0
        assert "censored before then" in (out / "report.html").read_text() and fedmerit.verify(out)
        gaps.append(results["fairness"]["sex"]["statistical_parity"])
    assert gaps[0] > 0.25 and gaps[1] < 0.06
    with pytest.raises(fedmerit.InputError, match="hold for --horizon 6 only"):
        fedmerit.predict(out, known, horizon=10)


def test_a_cross_validated_audit_decides_as_the_delivered_model_does(tmp_path):
    tables = clinics((1500, 1000))
    options = {"sensitive": "sex", "horizon": 20, "holdout": 0, "measure": "loo"}
    results = fedmerit.run(tables, **STUDY, **options, out=tmp_path)
    known = pl.concat(tables.values()).filter((pl.col("died") == 1) | (pl.col("months") >= 20))
    decided = known.with_columns(spared=fedmerit.predict(tmp_path, known)["prediction"] == "0")
    for sex, group in results["fairness"]["sex"]["groups"].items():
        wanted = decided.filter(sex=sex)["spared"].mean()
        assert group["selection_rate"] == pytest.approx(wanted, abs=0.02)
    assert warnings_of(results, "censored-in-audit")


def test_predict_says_what_it_cannot_know(tmp_path):
    tables, new = clinics() | {"d": patients(6, 1)}, patients(20, 9).drop("died", "months")
    fedmerit.run(tables, **QUICK, out=tmp_path / "run")
    for options, message in [
        ({}, "Give --horizon: a time above 0"),
        ({"horizon": 500}, "not known at 500"),
        ({"horizon": -1}, "not known at -1"),
        ({"horizon": float("nan")}, "not known at nan"),
        ({"horizon": [5, 10]}, "takes one number"),
        ({"horizon": 5, "site": "d"}, "too few events.*Leave out --site"),
    ]:
        with pytest.raises(fedmerit.InputError, match=message):
            fedmerit.predict(tmp_path / "run", new, **options)
    ends = [fedmerit.predict(tmp_path / "run", new, horizon=time)["score"] for time in (6, 9)]
    with pytest.warns(UserWarning, match="interpolated between 6 and 9"):
        between = fedmerit.predict(tmp_path / "run", new, horizon=7.5)["score"]
    assert (1 - between).to_numpy() == pytest.approx(np.sqrt((1 - ends[0]) * (1 - ends[1])))
    fedmerit.run(tables, label="died", model="glm", measure="none", out=tmp_path / "glm")
    with pytest.raises(fedmerit.InputError, match="--horizon applies to a run with --time"):
        fedmerit.predict(tmp_path / "glm", new, horizon=5)


def test_a_risk_before_the_first_event_is_not_passed_off_as_known(tmp_path):
    tables = changed(months=pl.col("months") + 10)
    assert fedmerit.run(tables, **QUICK, out=tmp_path)["survival"]["pooled"]["times"][0] == 10
    with pytest.warns(UserWarning, match="interpolated between 0 and 10"):
        fedmerit.predict(tmp_path, tables["a"], horizon=5)


@pytest.mark.slow
def test_sites_too_small_for_curves_still_give_hazard_ratios(tmp_path):
    tables = {f"s{seed}": patients(8, seed) for seed in range(30)}
    results = fedmerit.run(tables, **QUICK, holdout=0, keep="age", out=tmp_path)
    assert results["coefficients"]["age"]["low"] > 0 and warnings_of(results, "sparse-curves")
    # Kaplan and Meier's curve needs enough events only at all sites together.
    assert (
        results["survival"]["kaplan_meier"][""]["groups"]
        and not results["survival"]["pooled"]["times"]
    )
    with pytest.raises(fedmerit.InputError, match="lower --min-count"):
        fedmerit.predict(tmp_path, tables["s0"], horizon=5)


@pytest.mark.slow
@pytest.mark.parametrize("rounds_left", [5, 1, 0])
def test_an_interrupted_run_resumes_to_the_same_results_and_model(rounds_left, tmp_path):
    options = STUDY | {"horizon": 6, "pool": 100, "sensitive": "sex"}
    whole = fedmerit.run(clinics(), **options, out=tmp_path / "whole")
    commits = 1 + whole["settings"]["rounds"] - rounds_left
    stopped_after(commits, clinics(), **options, out=tmp_path / "run")
    assert fedmerit.run(clinics(), **options, out=tmp_path / "run", resume=True) == whole
    assert len({(tmp_path / n / "model.safetensors").read_bytes() for n in ("whole", "run")}) == 1


@pytest.mark.slow
def test_a_study_file_runs_and_the_command_predicts(tmp_path):
    files, out = write(tmp_path, clinics()), tmp_path / "run"
    study = 'files = ["a.csv", "b.csv", "c.csv"]\nlabel = "died"\ntime = "months"\nhorizon = 12'
    (tmp_path / "study.toml").write_text(study)
    said = command("run", tmp_path / "study.toml", "--out", out)
    assert "Hazard ratio" in said and "By 'months' 12" in said
    assert "hazard_ratio_low" in (out / "coefficients.csv").read_text()
    assert "Are the hazards proportional?" in (out / "report.html").read_text()
    command(
        "predict", out, files[0], "--site", "a", "--horizon", 9, "--out", tmp_path / "risks.csv"
    )
    wanted = fedmerit.predict(out, files[0], site="a", horizon=9)["score"]
    assert pl.read_csv(tmp_path / "risks.csv")["score"].to_list() == wanted.to_list()


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_real_sites_give_the_same_results_and_log_no_time(link, secure):
    tables = {site: patients(200, seed, tied=False) for seed, site in enumerate("abc")}
    link.save(tables)
    options = STUDY | {"rounds": 50, "measure": "aumann-shapley", "secure_aggregation": secure}
    found, local = link.run(**options), fedmerit.run(link.files, **options)
    assert all(found[key] == local[key] for key in ("coefficients", "survival", "contributions"))
    sent = (link.folder / "a" / "sent.jsonl").read_text()
    assert "survival-curves" in sent
    assert not [time for time in tables["a"]["months"] if repr(time)[:12] in sent]


def test_a_real_site_keeps_to_its_own_smallest_cell_and_its_list_of_outcomes(link):
    link.save(clinics())
    link.set_policy("a", TEMPLATE.replace("min_count = 5", "min_count = 25"))
    link.run(**QUICK, rounds=50)
    entries = map(json.loads, (link.folder / "a" / "sent.jsonl").read_text().splitlines())
    *_, sums = (e["reply"]["sums"] for e in entries if e.get("statistic") == "survival-curves")
    assert min(filter(None, sums[-1])) >= 25 and not any(count % 25 for count in sums[0])
    link.set_policy("a", TEMPLATE.replace("labels = []", 'labels = ["died"]'))
    with pytest.raises(fedmerit.InputError, match="Site 'a' does not allow predicting 'months'"):
        link.run(**QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_a_site_that_leaves_at_the_very_end_is_in_no_figure(link, secure, plain):
    link.save(clinics((300, 200, 150, 100)))
    gone = []

    def meddle(site, request, reply):
        asked = request.addend.statistic if isinstance(request, Sum) and request.addend else request
        gone.extend([site] * isinstance(asked, SurvivalCurves))
        return "busy" if site == "d" and gone else reply

    link.meddle = meddle
    options = {"rounds": 50, "holdout": 0, "absent": "continue", "timeout": 0.5}
    results = link.run(**QUICK, **options, secure_aggregation=secure)
    assert results["survival"]["events"] == plain["survival"]["events"]
    for name, term in plain["coefficients"].items():
        assert results["coefficients"][name] == pytest.approx(term, rel=1e-6)
