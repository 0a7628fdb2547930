"""Where safety and exactness cannot both be had: the fit is exact on the merged columns, and says so."""

import json

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import run_network, sites, warnings_of

import fedmerit

GLM = {"label": "outcome", "model": "glm", "holdout": 0, "skip_pooled": True}
PLACE = pl.int_range(pl.len())


def changed(tables, column, value, **first_rows):
    return {
        site: own.with_columns(
            pl.when(PLACE.lt(first_rows.get(site, 0)))
            .then(pl.lit(value))
            .otherwise(column)
            .alias(column)
        )
        for site, own in tables.items()
    }


def assert_pooled_fit(results, tables):
    frame = pl.concat(tables.values(), how="vertical_relaxed")
    inputs = frame.select("age", "dose", "ward").to_dummies("ward").to_numpy()
    fit = sm.Logit((frame["outcome"] == "yes").to_numpy(), inputs).fit(disp=False, tol=1e-12)
    assert len(results["coefficients"]) == len(fit.params)
    for place, name in enumerate(("age", "dose")):
        term = results["coefficients"][name]
        assert (term["estimate"], term["se"]) == pytest.approx(
            (fit.params[place], fit.bse[place]), rel=1e-6
        )


def commonest(tables):
    return pl.concat(tables.values())["ward"].mode()[0]


def test_a_level_of_one_person_joins_the_commonest(tmp_path):
    tables = changed(sites(), "ward", "isolation", a=1)
    results = run_network(tables, **GLM, out=tmp_path)
    assert_pooled_fit(results, changed(tables, "ward", commonest(tables), a=1))
    (said,) = warnings_of(results, "merged-inputs")
    assert f"counts as '{commonest(tables)}'" in said["detail"]
    assert not any(
        b"isolation" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
    both = pl.concat([tables["a"][:1], changed(tables, "ward", commonest(tables), a=1)["a"][:1]])
    assert fedmerit.predict(tmp_path, both)["score"].n_unique() == 1


def test_a_level_that_is_rare_at_one_site_alone_stays_exact():
    tables = changed(sites(), "ward", "isolation", a=1, b=30)
    results = run_network(tables, **GLM)
    assert_pooled_fit(results, tables)
    assert not warnings_of(results, "merged-inputs")
    assert "ward[isolation]" in warnings_of(results, "coarser-coalitions")[0]["detail"]
    assert {"shapley", "loo"} <= results["contributions"].keys()


def test_a_lone_missing_value_counts_as_the_mean():
    tables = changed(sites(), "dose", None, a=1)
    results = run_network(tables, **GLM)
    assert results["missing"]["sites"]["a"] == 5 and results["missing"]["at_most"] == ["a"]
    mean, fits = pl.concat(tables.values())["dose"].mean(), results["coefficients"]
    filled = run_network(changed(tables, "dose", mean, a=1), **GLM)["coefficients"]
    assert (
        fits.keys() == filled.keys()
        and "no term" in warnings_of(results, "merged-inputs")[0]["detail"]
    )
    assert fits["dose"]["estimate"] == pytest.approx(filled["dose"]["estimate"], rel=1e-4)


def test_an_extreme_number_is_cut_off_in_the_fit_and_in_predictions(tmp_path):
    tables = changed(sites(), "dose", 1e6, a=1)
    results = run_network(tables, **GLM, out=tmp_path)
    others = pl.concat(tables.values())["dose"][1:].to_numpy()
    dose = json.loads((tmp_path / "schema.json").read_text())["table"]["numbers"][1]
    limit = dose["mean"] + 6 * dose["scale"]
    assert limit == pytest.approx(others.mean() + 6 * others.std(), rel=0.005)
    assert_pooled_fit(results, changed(tables, "dose", limit, a=1))
    assert warnings_of(results, "extreme-values")[0]["column"] == "dose"
    far = tables["a"][[0, 0]].with_columns(dose=np.array([1e3, 1e6]))
    assert fedmerit.predict(tmp_path, far)["score"].n_unique() == 1


def test_a_person_with_many_rows_is_still_one():
    tables = changed(sites(), "ward", "isolation", a=10)
    assert "ward[isolation]" in run_network(tables, **GLM)["coefficients"]
    visits = {
        site: own.with_columns(id=site + (PLACE // 5).cast(str)) for site, own in tables.items()
    }
    results = run_network(visits, **GLM, person="id")
    assert "isolation" not in str(results) and warnings_of(results, "merged-inputs")


def test_an_exact_fit_of_a_few_cases_is_refused():
    tables = changed(
        changed(sites(), "outcome", "no", a=200, b=150, c=100), "outcome", "yes", a=2, b=2
    )
    with pytest.raises(fedmerit.InputError, match="needs --min-count people of each class"):
        run_network(tables, **GLM)


@pytest.mark.parametrize("sizes", [(200, 150, 100), (12,) * 40], ids=["large", "tiny"])
def test_two_columns_that_are_missing_together_do_not_show_the_one_exception(sizes):
    tables = sites(sizes)
    for column in ("age", "dose"):
        tables = changed(tables, column, None, **dict.fromkeys(tables, 3))
    terms = run_network(tables, **GLM, measure="none", impute=0)["fit"]["terms"]
    assert terms["dose[(missing)]"]["status"] == "aliased"
    results = run_network(changed(tables, "dose", None, a=4), **GLM, measure="none")
    assert "dose[(missing)]" not in results["fit"]["terms"] and warnings_of(
        results, "merged-inputs"
    )
