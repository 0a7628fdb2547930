"""Multiple imputation. benchmarks/missing_values.py measures its coverage over many studies."""

import numpy as np
import polars as pl
import pytest
from cohorts import OUTCOMES, cohorts, column, fitted, with_gaps
from helpers import stopped_after, warnings_of

import fedmerit

pytestmark = pytest.mark.filterwarnings("ignore")
LARGE = cohorts([3000, 2000, 1000])


def gappy(tables, name, outcome):
    return {
        site: with_gaps(own, name, outcome, place)
        for place, (site, own) in enumerate(tables.items())
    }


def distances(results, whole):
    """From the fit on the values that were hidden, in its standard errors."""
    ours, theirs = column(results, "estimate"), whole["coefficients"]
    return [abs(ours[term] - own["estimate"]) / own["se"] for term, own in theirs.items()]


@pytest.mark.parametrize("name", ["dose", "sex"])
@pytest.mark.parametrize("kind", OUTCOMES)
def test_by_default_the_fit_is_near_that_on_the_hidden_values(kind, name):
    formula = "age + dose + sex" + " + offset(log(years))" * (kind == "poisson")
    tables, whole = gappy(LARGE, name, OUTCOMES[kind]["label"]), fitted(LARGE, kind, formula)
    results = fitted(tables, kind, formula)
    assert results["coefficients"].keys() == whole["coefficients"].keys()
    assert (
        max(distances(results, whole))
        < 2.5
        < max(distances(fitted(tables, kind, formula, impute=0), whole))
    )
    term = {"dose": "dose", "sex": "sex[m]"}[name]
    assert 1.05 < column(results, "se")[term] / column(whole, "se")[term] < 1.8


def test_an_interaction_survives_imputation():
    crossed = pl.col("score") + (pl.col("dose") - 5) * (pl.col("sex") == "m")
    tables = {site: own.with_columns(score=crossed) for site, own in LARGE.items()}
    whole = fitted(tables, "linear", "age + dose * sex")
    assert (
        max(distances(fitted(gappy(tables, "dose", "score"), "linear", "age + dose * sex"), whole))
        < 2.5
    )


@pytest.mark.parametrize("site_effects", ["fixed", "random"])
def test_sites_that_differ_keep_their_slopes(site_effects):
    tables = cohorts([1500] * 4, spread=1)
    tables = {
        s: own.with_columns(pl.col("dose") + 2 * i) for i, (s, own) in enumerate(tables.items())
    }
    whole = fitted(tables, "linear", site_effects=site_effects)
    results = fitted(gappy(tables, "dose", "score"), "linear", site_effects=site_effects)
    assert max(distances(results, whole)) < 2.5


def test_a_column_that_one_site_lacks(tmp_path):
    tables = LARGE | {"s1": LARGE["s1"].drop("dose")}
    results, whole = fitted(tables, "logistic", impute=20, out=tmp_path), fitted(LARGE, "logistic")
    assert max(distances(results, whole)) < 2 and results["fit"]["rows"] == 6000
    assert results["fit"]["imputation"]["imputed"] == {"dose": 2000}
    said = "Missing values of 'dose' (2,000 rows) were imputed 20 times"
    assert said in (tmp_path / "paper/methods.txt").read_text()
    assert (
        said.replace("'", "&#39;")
        in (tmp_path / "report.html").read_text().split('id="coefficients"')[1]
    )


def test_the_delivered_model_has_the_tables_coefficients_and_is_right_on_average_for_gaps(tmp_path):
    tables = gappy(LARGE, "dose", "score")
    found, rows = (
        column(fitted(tables, "linear", out=tmp_path), "estimate"),
        pl.concat(tables.values()),
    )
    scores, is_missing = fedmerit.predict(tmp_path, rows)["score"], rows["dose"].is_null()
    by_hand = (
        found["intercept"]
        + found["age"] * rows["age"]
        + found["dose"] * rows["dose"]
        + found["sex[m]"] * (rows["sex"] == "m")
    )
    assert scores.filter(~is_missing).to_numpy() == pytest.approx(by_hand.drop_nulls().to_numpy())
    assert (scores - rows["score"]).filter(is_missing).mean() == pytest.approx(0, abs=1e-4)


def test_a_few_missing_values_are_not_imputed_as_the_sums_would_show_their_rows():
    tables = cohorts([60, 40])
    tables["s0"] = tables["s0"].with_columns(pl.when(pl.int_range(pl.len()) >= 6).then("dose"))
    results = fitted(tables, "linear", "age + dose + sex + stage + w")
    assert results["fit"]["imputation"]["kept"] == {"dose": 6} and warnings_of(
        results, "not-imputed"
    )
    assert fitted(tables, "linear", "age + dose + sex + stage + w", min_count=1)["fit"][
        "imputation"
    ]["imputed"]


def test_several_classes_and_several_columns_at_once():
    label = pl.col("score").cut([9, 10.5], labels=["low", "mid", "high"]).cast(pl.String)
    tables = {site: own.with_columns(band=label) for site, own in LARGE.items()}
    whole = fitted(tables, "logistic", label="band")
    results = fitted(
        gappy(gappy(tables, "dose", "score"), "sex", "w"), "logistic", label="band", impute=10
    )
    assert max(distances(results, whole)) < 2.5


def test_a_resumed_run_draws_the_same_values(tmp_path):
    tables, options = (
        gappy(cohorts(), "dose", "sick"),
        {"label": "sick", "model": "glm", "formula": "age + dose", "measure": "none"},
    )
    whole = fedmerit.run(tables, out=tmp_path / "whole", **options)
    entries = len((tmp_path / "whole/ledger.jsonl").read_text().splitlines())
    for stop in (entries - 4, entries - 3):
        stopped_after(stop, tables, out=tmp_path / str(stop), **options)
        again = fedmerit.run(tables, out=tmp_path / str(stop), resume=True, **options)
        assert again["coefficients"] == whole["coefficients"]
        for name in ("model.safetensors", "paper/tables.docx"):
            assert (tmp_path / str(stop) / name).read_bytes() == (
                tmp_path / "whole" / name
            ).read_bytes()
    assert np.isfinite(list(column(whole, "se").values())).all()
