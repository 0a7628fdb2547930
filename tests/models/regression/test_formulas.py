"""Formulas, weights, offsets, filters, subgroups and clustered errors, against pooled statsmodels."""

import csv
import re

import numpy as np
import onnxruntime
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from cohorts import OUTCOMES, cohorts, column, fitted, together
from helpers import warnings_of

import fedmerit
from fedmerit import InputError
from fedmerit.federation.site.site_data import SiteData

pytestmark = pytest.mark.filterwarnings("ignore")
TABLES = cohorts()
POOLED = together(TABLES)
FAMILIES = {"logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}


def reference(kind, formula, rows=POOLED, fit=None, **given):
    text = f"{OUTCOMES[kind]['label']} ~ {formula}"
    if kind == "linear":
        return smf.wls(text, rows, weights=given.get("var_weights", 1.0)).fit(**fit or {})
    return smf.glm(text, rows, family=FAMILIES[kind], **given).fit(tol=1e-13, **fit or {})


def in_our_words(name):
    name = re.sub(r"C\((\w+).*?\)+\[", r"\1[", name).replace("[T.", "[").replace("np.", "")
    return frozenset(name.replace(" ** ", "^").replace("Intercept", "intercept").split(":"))


def assert_equal(results, expected, fields=("estimate", "se", "p")):
    theirs = dict(zip(fields, (expected.params, expected.bse, expected.pvalues), strict=False))
    for field, values in theirs.items():
        ours = {frozenset(term.split(":")): own for term, own in column(results, field).items()}
        assert ours == pytest.approx(
            {in_our_words(n): v for n, v in values.items()}, rel=1e-6, abs=1e-10
        )


@pytest.mark.parametrize("kind", ["logistic", "linear", "poisson"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("age * sex + log(dose)", "age * sex + np.log(dose)"),
        (
            "(age + sex + stage)^2 + I(age^2) + dose",
            "(age + sex + stage) ** 2 + I(age ** 2) + dose",
        ),
        ("sex + age:sex + dose:age", "sex + age:sex + dose:age"),
        (
            "dose * relevel(factor(stage), ref='III') + age",
            "dose * C(stage, Treatment('III')) + age",
        ),
    ],
)
def test_a_formula_gives_the_fit_on_every_pooled_row(kind, ours, theirs):
    results = fitted(TABLES, kind, ours)
    robust = {"cov_type": "HC0"} if results["fit"]["errors"] == "row" else {}
    assert_equal(results, reference(kind, theirs, fit=robust))
    assert (
        results["fit"]["rows"] == len(POOLED) and results["sites"]["s0"]["rows_validation"] == 120
    )


def test_an_interaction_has_its_fixed_name():
    assert list(fitted(TABLES, "linear", "age * sex")["coefficients"]) == [
        "intercept",
        "age",
        "sex[m]",
        "age:sex[m]",
    ]


def test_a_dot_stands_for_the_other_columns():
    tables = {
        site: own.select("age", "sex", "dose", "stage", "score") for site, own in TABLES.items()
    }
    assert_equal(
        fitted(tables, "linear", "score ~ . + age:sex - stage"),
        reference("linear", "age * sex + dose"),
    )


@pytest.mark.parametrize("kind", ["logistic", "poisson"])
def test_an_offset(kind):
    results = fitted(TABLES, kind, "age + dose + sex + offset(log(years))")
    assert_equal(results, reference(kind, "age + dose + sex", offset=np.log(POOLED["years"])))


def test_an_offset_of_a_linear_model_is_in_the_labels_units():
    rows = POOLED.assign(score=POOLED["score"] - POOLED["dose"])
    assert_equal(fitted(TABLES, "linear", "age + offset(dose)"), reference("linear", "age", rows))


@pytest.mark.parametrize("kind", ["logistic", "linear", "poisson"])
def test_weights_get_sandwich_errors(kind):
    fit = {"cov_type": "HC0", "use_t": kind == "linear"}
    expected = reference(kind, "age + dose + sex", fit=fit, var_weights=POOLED["w"])
    assert_equal(fitted(TABLES, kind, weights="w"), expected)


@pytest.mark.parametrize("kind", ["logistic", "linear", "poisson"])
def test_errors_clustered_by_site(kind):
    tables = cohorts([120, 60, 90, 40, 200, 70], spread=0.5)
    rows, results = together(tables), fitted(tables, kind, cluster="site")
    fit = {
        "cov_type": "cluster",
        "cov_kwds": {"groups": rows["site"].factorize()[0]},
        "use_t": True,
    }
    assert_equal(results, reference(kind, "age + dose + sex", rows, fit))
    assert "6 sites" in warnings_of(results, "few-clusters")[0]["detail"]


def test_a_filter():
    results = fitted(
        TABLES, "logistic", where="age >= 55 & (stage %in% c('I', 'III') | not sex = 'F')"
    )
    rows = POOLED.query("age >= 55 and (stage != 'II' or sex != 'f')")
    assert_equal(results, reference("logistic", "age + dose + sex", rows))


def test_overdispersed_counts_get_robust_errors_and_poisson_counts_do_not():
    noise = np.random.default_rng(0)
    tables = {
        s: own.with_columns(visits=noise.poisson(own["visits"] * noise.gamma(1, 1, len(own))))
        for s, own in TABLES.items()
    }
    expected = reference("poisson", "age + dose + sex", together(tables), {"cov_type": "HC0"})
    assert_equal(fitted(tables, "poisson"), expected)
    assert (
        fitted(TABLES, "poisson", "age + dose + sex + offset(log(years))")["fit"]["errors"]
        == "model"
    )


def test_a_spline_is_patsys_and_its_band_and_tests_follow():
    results = fitted(TABLES, "logistic", "cr(age, df=3) + stage + dose")
    curve = results["splines"]["cr(age)"]
    first, *inner, last = curve["knots"]
    assert curve["knots"] == pytest.approx(
        POOLED["age"].quantile([0.05, 0.35, 0.65, 0.95]), abs=1.01
    )
    spline = (
        f"cr(age, knots={inner}, lower_bound={first}, upper_bound={last}, constraints='center')"
    )
    expected = reference("logistic", f"{spline} + stage + dose")
    assert column(results, "se")["dose"] == pytest.approx(expected.bse["dose"], rel=1e-6)
    ages = POOLED.iloc[[0] * 42].assign(age=[*curve["values"], curve["reference"]])
    design = np.asarray(expected._transform_predict_exog(ages)[0])
    change = expected.t_test(design[:-1] - design[-1])
    assert curve["estimate"] == pytest.approx(change.effect, abs=1e-6)
    assert curve["high"] == pytest.approx(change.conf_int()[:, 1], abs=1e-6)
    tests = expected.wald_test_terms(scalar=True).table
    assert results["tests"]["stage"]["p"] == pytest.approx(tests.loc["stage", "pvalue"], rel=1e-6)
    assert results["tests"]["cr(age)"]["chi_square"] == pytest.approx(
        tests.loc[spline, "statistic"], rel=1e-6
    )
    assert results["tests"]["cr(age), non-linear part"]["freedom"] == 2


def test_subgroups_are_separate_fits_and_the_test_is_that_of_the_interaction():
    results = fitted(TABLES, "logistic", by="stage")
    for level, own in results["subgroups"]["levels"].items():
        assert_equal(
            own, reference("logistic", "age + dose + sex", POOLED[POOLED["stage"] == level])
        )
    tests = reference("logistic", "stage * (age + dose + sex)").wald_test_terms(scalar=True).table
    for term, test in results["subgroups"]["tests"].items():
        assert test["p"] == pytest.approx(tests.loc[f"stage:{term}", "pvalue"], rel=1e-6)
    assert len(results["subgroups"]["tests"]) == 3
    assert_equal(results, reference("logistic", "age + dose + sex"))


def test_a_subgroup_of_few_cases_is_not_fitted_nor_left_over():
    few = (pl.col("stage") != "III") | (pl.col("age") == 60) & (pl.col("sex") == "m") & (
        pl.col("dose") > 5
    )
    tables = {site: own.with_columns(sick=pl.col("sick") * few) for site, own in TABLES.items()}
    assert 0 < together(tables).query("stage == 'III'")["sick"].sum() < 5
    results = fitted(tables, "logistic", by="stage")
    assert "III" in results["subgroups"]["unfitted"] and len(results["subgroups"]["levels"]) <= 1
    assert warnings_of(results, "no-subgroup")


def test_a_cell_of_an_interaction_with_two_people_is_left_out():
    in_cell = (pl.col("sex") == "m") & (pl.col("stage") == "III")
    tables = {
        s: own.filter(~in_cell | (in_cell.cum_sum() <= 2 * (s == "s0")))
        for s, own in TABLES.items()
    }
    results = fitted(tables, "linear", "sex * stage")
    assert (
        "sex[m]:stage[III]" not in results["coefficients"]
        and "sex[m]:stage[II]" in results["coefficients"]
    )
    assert "sex[m]:stage[III]" in warnings_of(results, "merged-inputs")[0]["detail"]


def test_a_level_that_is_rare_only_among_the_held_out_rows_keeps_its_term():
    rare = pl.when(pl.int_range(pl.len()) < 9).then(pl.lit("IV")).otherwise("stage")
    tables = TABLES | {"s0": TABLES["s0"].with_columns(stage=rare)}
    assert_equal(
        fitted(tables, "linear", "age + stage"),
        reference("linear", "age + stage", together(tables)),
    )


def test_too_few_held_out_cases_are_cross_validated():
    cases = pl.int_range(pl.len()) < 4
    tables = {site: own.with_columns(sick=cases.cast(int)) for site, own in TABLES.items()}
    results = fitted(tables, "logistic", "age")
    assert_equal(results, reference("logistic", "age", together(tables)))
    assert results["fit"]["folds"] == 2 and "refit" not in results


def test_under_secure_aggregation_and_with_every_measure_the_fit_is_the_same():
    options = {"formula": "age * sex + cr(dose, df=2)", "weights": "w", "by": "stage"}
    plain = fitted(TABLES, "logistic", **options, measure=None, pool=100)
    masked = fitted(TABLES, "logistic", **options, secure_aggregation=True)
    assert column(masked, "se") == pytest.approx(column(plain, "se"), rel=1e-8)
    assert sum(map(float, plain["payouts"].values())) == pytest.approx(100)


@pytest.mark.parametrize("kind", ["logistic", "linear", "poisson"])
def test_predict_and_export_apply_the_same_terms(kind, tmp_path):
    spline = "cr(dose, knots=c(4.5, 5.5), lower_bound=3, upper_bound=7)"
    results = fitted(
        TABLES,
        kind,
        f"age * sex + I(age^2) + {spline} + I(w > 2) + offset(log(years))",
        weights="w",
        by="stage",
        out=tmp_path / "run",
        **{"set": "family=gaussian"} if kind == "linear" else {},
    )
    spline = "cr(dose, knots=[4.5, 5.5], lower_bound=3, upper_bound=7, constraints='center')"
    theirs = f"age * sex + I(age ** 2) + {spline} + I(w > 2)"
    new, family = (
        cohorts([50], seed=1)["s0"].select("age", "sex", "dose", "years", "w"),
        FAMILIES.get(kind),
    )
    model = smf.glm(
        f"{results['label']} ~ {theirs}",
        POOLED,
        family=family,
        offset=np.log(POOLED["years"]),
        var_weights=POOLED["w"],
    )
    expected = (
        model.fit(tol=1e-13)
        .predict(together({"new": new}), offset=np.log(new["years"].to_numpy()))
        .to_numpy()
    )
    assert fedmerit.predict(tmp_path / "run", new)["score"].to_numpy() == pytest.approx(
        expected, rel=1e-6
    )
    fedmerit.export(tmp_path / "run", out=tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    cells = {own.name: new[own.name].to_numpy()[:, None] for own in session.get_inputs()}
    assert session.run(["score"], cells)[0][:, 0] == pytest.approx(expected, rel=1e-6)
    fedmerit.export(tmp_path / "run", out=tmp_path / "card.csv")
    totals = [points_by_hand(tmp_path / "card.csv", row) for row in new.iter_rows(named=True)]
    assert (family.link.inverse(np.array(totals)) if family else totals) == pytest.approx(
        expected, rel=1e-6
    )


def points_by_hand(path, row):
    row, total = row | {"offset(log(years))": np.log(row["years"]), "I(w > 2)": row["w"] > 2}, 0
    for line in csv.DictReader(path.open(encoding="utf-8-sig")):
        formula = re.sub(r"\[(.*?)\]", lambda found: repr(row[found[1]]), line["value"])
        if line["kind"] == "per unit of":
            total += float(line["points"]) * eval(
                formula.replace("^", "**").replace("=", "=="), {"MAX": max}
            )
        elif line["kind"] in ("intercept", "per unit", "level"):
            total += float(line["points"]) * {
                "intercept": 1,
                "per unit": row.get(line["column"]),
            }.get(line["kind"], row.get(line["column"]) == line["value"])
    return total


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"formula": "age + + sex"}, "+"),
        ({"formula": "age + lgo(dose)"}, "lgo"),
        ({"formula": "age + cr(dose, dof=4)"}, "dof"),
        ({"formula": "age + cr(dose, df=40)"}, "40"),
        ({"formula": "age * (sex + dose"}, "("),
        ({"formula": "age sex"}, "sex"),
        ({"formula": "age^2"}, "^"),
        ({"formula": "age - 1"}, "1"),
        ({"formula": "age + (1 | site)"}, "|"),
        ({"formula": "age + sick"}, "sick"),
        ({"formula": "score ~ age"}, "score"),
        ({"formula": "age:offset(dose)"}, "offset"),
        ({"formula": "I(__import__('os').system('true'))"}, ".system"),
        ({"formula": "I(__import__('os'))"}, "__import__"),
        ({"formula": "(" * 500 + "age" + ")" * 500}, "("),
        ({"where": "age >= 70 and"}, ""),
        ({"where": "age => 70"}, ">"),
        ({"where": "age"}, "age"),
        ({"where": "sex > 'f'"}, "'f'"),
        ({"where": "50 < age < 70"}, "<"),
        ({"where": "age > 70; drop table"}, ";"),
        ({"where": "sex == 'f"}, "'"),
        ({"where": "seen > 2020-13-45"}, "2020-13-45"),
        ({"recode": "s0:sex:1=m,2"}, "2"),
        ({"recode": "sex:1=m,1=f"}, "1"),
        ({"scale": "dose=1,5"}, "1,5"),
        ({"rename": "s9:gender=sex"}, "s9"),
    ],
)
def test_a_bad_text_is_refused_at_its_word_before_any_file_is_read(options, word, monkeypatch):
    monkeypatch.setattr(SiteData, "hold", None)
    with pytest.raises(InputError) as error:
        fitted(TABLES, "logistic", **options)
    assert f"»{word}«" in str(error.value).replace("\\'", "'")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"formula": "age * sexx"}, "»sexx«.*Did you mean 'sex'"),
        ({"formula": "log(dsoe)"}, "»dsoe«.*Did you mean 'dose'"),
        ({"formula": "log(sex)"}, "»sex«.*holds text"),
        ({"formula": "cr(stage)"}, "»stage«.*holds categories"),
        (
            {"formula": "log(visits)"},
            r"'s0'.*line \d+, column 'visits': '0' gives 'log\(visits\)' no value",
        ),
        ({"where": "agee > 3"}, "'s0'.*»agee«.*Did you mean 'age'"),
        ({"where": "sex == f"}, "»f«.*put it in quotes"),
        ({"where": "age > 2020-01-01"}, "»age«.*not dates"),
        ({"where": "sex == 'female'"}, "meet --where"),
        ({"recode": "s1:sex:1=m,2=f"}, "»1«.*no value of 'sex' at 's1'"),
        ({"rename": "gendre=sex"}, "»gendre«.*no column at any site"),
        ({"rename": "s0:age=dose"}, "»dose«.*another column"),
        ({"weights": "visits"}, "column 'visits': '0' is no weight above zero"),
        ({"weights": "wt"}, "--weights.*»wt«"),
        ({"by": "stag"}, "'stag' given to --by"),
    ],
)
def test_a_name_or_value_that_the_files_lack_is_named(options, words):
    with pytest.raises(InputError, match=words):
        fitted(TABLES, "logistic", **options)
