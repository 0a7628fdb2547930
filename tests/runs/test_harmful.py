"""The model is delivered without a site that harms it, and the other is kept."""

import edits
import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import command, patients, run_network, sites, stopped_after, table, warnings_of, write
from problems import sample
from tables import deal

import fedmerit

STUDY = {"label": "outcome", "model": "glm", "measure": "aumann-shapley", "skip_pooled": True}


def with_bad(task="binary", rows=900):
    tables = sites((rows,) * 4, task)
    return tables | {"d": tables["d"].with_columns(pl.col("outcome").shuffle(0))}


def harmful(results):
    return [flag["site"] for flag in results["flags"] if flag["kind"] == "harmful"]


def test_both_fits_equal_those_of_the_pooled_rows(tmp_path):
    tables, out = with_bad(), tmp_path / "run"
    results = run_network(tables, **STUDY, holdout=0, pool=90, out=out)
    fits = {"abc": results, "abcd": results["left_out"]["with_all_sites"]}
    for names, own in fits.items():
        rows = pl.concat(tables[site] for site in names).with_columns(
            y=(pl.col("outcome") == "yes") * 1
        )
        expected = smf.logit("y ~ age + dose + ward", rows.to_dict(as_series=False)).fit(disp=0)
        for term in ("age", "dose"):
            assert own["coefficients"][term]["estimate"] == pytest.approx(
                expected.params[term], rel=1e-6
            )
            assert own["coefficients"][term]["se"] == pytest.approx(expected.bse[term], rel=1e-6)
    assert (
        harmful(results) == results["left_out"]["sites"] == ["d"]
        and results["payouts"]["d"] == "0.00"
    )
    assert (out / "with-all-sites/coefficients.csv").read_text() != (
        out / "coefficients.csv"
    ).read_text()
    assert 'id="both-fits"' in (out / "report.html").read_text()
    assert "trained without its rows" in (out / "statements/4-d.html").read_text()
    fedmerit.verify(out)


@pytest.mark.parametrize(
    "options", [{"model": "glm"}, {"model": "trees"}, {"model": "mlp", "rounds": 10}]
)
def test_the_figures_are_of_the_delivered_model_and_the_other_predicts(options, tmp_path):
    options, new = STUDY | options | {"measure": ["aumann-shapley", "loo"]}, table(3000, 9)
    without = run_network(with_bad(), **options, out=tmp_path / "without")
    kept = run_network(with_bad(), **options, harmful="keep", out=tmp_path / "kept")
    assert without["contributions"] == kept["contributions"] and "left_out" not in kept
    other = fedmerit.predict(tmp_path / "without/with-all-sites", new)
    assert other.equals(fedmerit.predict(tmp_path / "kept", new))

    def loss(chances):
        is_case = (new["outcome"] == "yes").to_numpy()
        return -np.log(np.where(is_case, chances["score"], 1 - chances["score"])).mean()

    assert loss(fedmerit.predict(tmp_path / "without", new)) < loss(other) - 0.02
    assert without["model"]["loss"] < without["left_out"]["with_all_sites"]["model"]["loss"]
    assert without["calibration"]["slope"] == pytest.approx(1, abs=0.2)
    assert (
        without["calibration"]["sites"]["a"]["slope"] < kept["calibration"]["sites"]["a"]["slope"]
    )


def test_it_works_for_hazards_a_validation_file_and_a_refit():
    tables = {site: patients(900, seed) for seed, site in enumerate("abcd")}
    tables["d"] = tables["d"].with_columns(tables["d"].select("months", "died").reverse())
    options = STUDY | {"label": "died", "time": "months", "model": "cox"}
    results = run_network(tables, **options, holdout=0)
    clean = run_network({site: tables[site] for site in "abc"}, **options, holdout=0)
    assert results["coefficients"]["age"] == pytest.approx(clean["coefficients"]["age"], rel=1e-6)
    assert results["survival"]["events"] == clean["survival"]["events"]
    assert harmful(
        run_network(with_bad("regression"), **STUDY, validation=table(900, 9, "regression"))
    ) == ["d"]
    refitted = run_network(with_bad(), **STUDY, refit=True)
    assert refitted["refit"]["rows"] == refitted["fit"]["rows"] == 2700


def test_the_two_fits_together_show_nobody_at_the_harmful_site(tmp_path):
    """Their sums differ by that site's own, in which one person has this level."""
    tables, place = with_bad(), pl.int_range(pl.len())
    for site, own in tables.items():
        ward = pl.when(place < (2 if site == "d" else 60)).then(pl.lit("rare")).otherwise("ward")
        tables[site] = own.with_columns(ward=ward)
    results = run_network(tables, **STUDY, holdout=0, out=tmp_path / "run")
    assert results["fit"]["terms"]["ward[rare]"]["status"] == "merged"
    assert results["left_out"]["with_all_sites"]["coefficients"]["ward[rare]"]["se"]
    assert "'ward[rare]'" in warnings_of(results, "merged-inputs")[0]["detail"]
    commonest = tables["a"]["ward"].append(tables["b"]["ward"]).append(tables["c"]["ward"])
    commonest = commonest.append(tables["d"]["ward"]).mode()[0]
    twins = pl.DataFrame({"age": 50, "dose": 5.0, "ward": ["rare", commonest]})
    rare, usual = fedmerit.predict(tmp_path / "run", twins)["score"]
    assert rare == pytest.approx(usual)


def test_a_leak_is_left_out_and_unpaid_but_cleaner_labels_stay():
    tables, random = (
        deal(sample("Weak signal", 12_000, 0), [0.25] * 4, 12_000, 0),
        np.random.default_rng(0),
    )
    options = STUDY | {"label": "y", "pool": 90}
    leaking = run_network(tables | {"b": edits.leaking(tables["b"], random)}, **options)
    assert harmful(leaking) == ["b"] and set(leaking["payouts"].values()) == {"0.00", "30.00"}
    noisy = [f"{site}=label-noise:0.15" for site in "abc"]
    cleaner = run_network(sites((2000,) * 4), **STUDY, pool=100, plant=noisy)
    assert not harmful(cleaner) and float(cleaner["payouts"]["d"]) >= 25


@pytest.mark.parametrize("options", [{"secure_aggregation": True}, {"epsilon": 50}])
def test_where_no_second_model_may_be_trained_it_says_so(options):
    results = run_network(with_bad(), **STUDY | options)
    (warning,) = warnings_of(results, "harmful-kept")
    assert "left_out" not in results and warning["caution"] and "'d'" in warning["detail"]


@pytest.mark.parametrize("commits", [6, 10, 14])
def test_it_resumes_to_the_same_files(commits, tmp_path):
    options = STUDY | {"pool": 90, "payment_date": "2026-01-01"}
    stopped_after(commits, with_bad(), **options, out=tmp_path / "resumed")
    resumed = run_network(with_bad(), **options, out=tmp_path / "resumed", resume=True)
    assert resumed.digest == run_network(with_bad(), **options, out=tmp_path / "whole").digest


def test_real_sites_approve_it_sign_for_their_rows_and_get_the_delivered_model(link, tmp_path):
    link.save(with_bad())
    results = link.run(**STUDY, pool=90, out=tmp_path / "run")
    (plan,), (own,) = fedmerit.plans(link.folder / "a"), fedmerit.received(link.folder / "a")
    words = " ".join(line for section in plan.words for line in section.lines)
    assert "real and its own" in words and "clearly better without some site" in words
    assert "signed that its rows are real and its own" in own.statement.read_text()
    assert results["attested"] == list("abcd") and harmful(results) == ["d"]
    assert fedmerit.predict(own.folder, table(9, 9)).equals(
        fedmerit.predict(tmp_path / "run", table(9, 9))
    )


def test_the_command_says_so_on_its_first_lines(tmp_path):
    printed = command(
        "run",
        *write(tmp_path, with_bad()),
        "--label",
        "outcome",
        "--model",
        "glm",
        "--out",
        tmp_path / "run",
    )
    assert (
        "The model is trained without 'd'" in printed
        and "with its coefficients, is in the folder with-all-sites" in " ".join(printed.split())
    )
