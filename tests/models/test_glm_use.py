"""What a statistician meets in using the glm: reference levels, remedies and notes."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import warnings_of

import fedmerit
from fedmerit.models.glm.family import GLM as FAMILY

GLM = {"model": "glm", "label": "event", "holdout": 0, "measure": "none"}
SITES = ["east", "north", "south"]


@pytest.fixture(scope="module")
def patients():
    random, rows = np.random.default_rng(0), 600
    age = random.normal(60, 10, rows)
    return pl.DataFrame(
        {
            "centre": random.choice(SITES, rows),
            "age": age,
            "site": random.choice(["arm", "leg"], rows),
            "event": (random.logistic(size=rows) < (age - 60) / 10).astype(int),
            "grade": np.array(["high", "low", "mid"])[
                np.digitize(age + random.normal(0, 15, rows), [52, 68])
            ],
        }
    )


def apart(frame):
    return {name: frame.filter(centre=name).drop("centre") for name in SITES}


def assert_equal(results, names, estimates, errors):
    found = [results["coefficients"][name] for name in names]
    assert [own["estimate"] for own in found] == pytest.approx(estimates, rel=1e-6)
    assert [own["se"] for own in found] == pytest.approx(errors, rel=1e-6)


def test_a_multinomial_fit_compares_with_the_class_asked_for(patients, tmp_path):
    options = GLM | {"label": "grade", "keep": "age", "reference": "grade=LOW"}
    results = fedmerit.run(apart(patients), **options, out=tmp_path / "run")
    y = patients["grade"].replace_strict(["low", "high", "mid"], range(3)).to_numpy()
    pooled = sm.MNLogit(y, sm.add_constant(patients["age"].to_numpy())).fit(disp=0, tol=1e-12)
    names = ["high:intercept", "high:age", "mid:intercept", "mid:age"]
    assert list(results["coefficients"]) == names
    assert_equal(results, names, pooled.params.T.ravel(), pooled.bse.T.ravel())
    page = (tmp_path / "run" / "report.html").read_text()
    assert "Each class is compared with &#39;low&#39;" in page


@pytest.mark.parametrize(
    ("term", "keep"), [("centre", "age"), ("site", "age"), ("(site)", "age,site")]
)
def test_site_effects_compare_with_the_site_asked_for(term, keep, patients):
    options = GLM | {"keep": keep, "site_effects": "fixed", "reference": f"{term}=north"}
    if term == "centre":
        results = fedmerit.run(patients, site_column="centre", **options)
    else:
        results = fedmerit.run(apart(patients), **options)
    columns = {f"{term}[{name}]": patients["centre"] == name for name in ("east", "south")}
    columns |= {"age": patients["age"]}
    columns |= {"site[leg]": patients["site"] == "leg"} if "site" in keep else {}
    x = sm.add_constant(np.column_stack(list(columns.values())).astype(float))
    pooled = sm.Logit(patients["event"].to_numpy(), x).fit(disp=0, tol=1e-12)
    assert_equal(results, ["intercept", *columns], pooled.params, pooled.bse)
    assert results["fit"]["references"] == {term: "north"} | (
        {"site": "arm"} if "site" in keep else {}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "age,centre"}, "--keep names the site column.*--site-effects fixed"),
        ({"reference": "centre=north"}, "--reference names the site column"),
        ({"reference": "centre=nort", "site_effects": "fixed"}, "no site 'nort'.*'north'"),
        ({"reference": "event=1"}, "--positive"),
        ({"reference": "age=60", "label": "age"}, "only in a multinomial model"),
        ({"reference": "grade=lo", "label": "grade"}, "no class 'lo'.*'low'"),
        ({"label": "grade", "set": "family=poisson"}, "not a number in any row.*family"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(options, message, patients):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.run(patients, site_column="centre", **GLM | options)


@pytest.mark.parametrize(("keep", "remedy"), [((), "--drop"), ("age,months,fatal", "--keep")])
def test_a_remedy_is_one_that_the_study_would_accept(keep, remedy, patients):
    frame = patients.with_columns(
        months=12 * pl.col("age"), fatal=(pl.col("age") > 70) & (pl.col("event") == 1)
    )
    results = fedmerit.run(apart(frame), **GLM, keep=keep)
    for kind in ("aliased", "separation"):
        (detail,) = (found["detail"] for found in warnings_of(results, kind))
        assert [option for option in ("--drop", "--keep") if option in detail] == [remedy]


def test_missing_values_in_the_same_rows_are_not_blamed_on_the_columns(patients):
    known = pl.int_range(pl.len()) % 10 > 0
    frame = patients.with_columns(age=pl.when(known).then("age"), site=pl.when(known).then("site"))
    (found,) = warnings_of(fedmerit.run(apart(frame), **GLM, impute=0), "aliased")
    assert "from 'site[(missing)]'" in found["detail"] and "--drop" not in found["detail"]


@pytest.mark.parametrize(
    ("column", "bound"),
    [
        ((pl.col("age") > 70) & (pl.col("event") == 1), {"extra"}),
        (12 * pl.col("age"), {"age", "extra"}),
        (pl.col("site"), set()),
    ],
    ids=["separated", "aliased", "ordinary"],
)
def test_an_estimate_that_only_the_penalty_makes_finite_is_marked(
    column, bound, patients, tmp_path
):
    frame = patients.with_columns(extra=column).drop("site", "grade")
    results = fedmerit.run(apart(frame), **GLM, set="penalty=1", out=tmp_path / "run")
    table = pl.read_csv(tmp_path / "run" / "coefficients.csv")
    assert set(table.filter(status="penalty-dependent")["term"]) == bound
    assert table["estimate"].is_finite().all(ignore_nulls=False)
    assert bool(warnings_of(results, "penalty-dependent")) == bool(bound)
    page = (tmp_path / "run" / "report.html").read_text()
    assert page.count(">depends on the penalty<") == len(bound)


def test_a_poisson_fit_of_zeros_and_ones_gets_robust_errors(patients):
    assert fedmerit.run(apart(patients), **GLM, set="family=poisson")["fit"]["errors"] == "row"
    counts = patients.with_columns(event=np.random.default_rng(0).poisson(3, len(patients)))
    results = fedmerit.run(apart(counts), **GLM, set="family=poisson")
    assert results["fit"]["errors"] == "model"


@pytest.mark.parametrize("later", [None, "age=55"])
def test_the_summary_says_when_rows_were_held_out_of_the_fit(later, patients, capsys):
    """Only a mitigation, with rows held out by time, leaves any."""
    fair = {"sensitive": "site", "fair": "statistical-parity", "mitigation": "hardt"}
    results = fedmerit.run(apart(patients), **GLM | {"holdout": None}, **fair, holdout_after=later)
    FAMILY.show(results)
    said, unused = " ".join(capsys.readouterr().out.split()), len(patients) - results["fit"]["rows"]
    assert bool(unused) == bool(later) == ("held-out" in said)
    assert not later or f"The {unused} held-out rows" in said


@pytest.mark.parametrize("family", [None, "poisson"])
def test_a_large_sites_own_fit_is_found_even_if_it_opposes_the_shared_one(family):
    def site(rows, slope):
        random = np.random.default_rng(rows)
        x = random.normal(size=rows)
        counts = random.poisson(np.exp(slope * x / 4))
        label = counts if family else slope * x + random.logistic(size=rows) > 0
        return pl.DataFrame({"x": x, "y": label})

    tables = {"a": site(20_000, 8), "b": site(600, -8)}
    options = {"label": "y", "model": "glm", "utility": "loss"}
    options |= {"task": "regression", "set": "family=poisson"} if family else {}
    # As a coalition of one, a site is fitted from the model without inputs.
    apart, as_coalition = (
        [
            own["utility_alone"]
            for own in fedmerit.run(tables, **options, measure=measure)["sites"].values()
        ]
        for measure in ("none", "shapley")
    )
    assert apart == pytest.approx(as_coalition, rel=1e-5)
