"""The federated glm against statsmodels on the pooled rows."""

import json
import shutil
import warnings

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import (
    command,
    people,
    real_data,
    sites,
    stopped_after,
    table,
    values,
    warnings_of,
    write,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedmerit
from fedmerit.deploy.site.policy import TEMPLATE

GLM = {"model": "glm", "holdout": 0, "measure": "none", "min_count": 1, "impute": 0}
FAMILIES = ["binomial", "gaussian", "multinomial", "poisson"]


def made_up(family, rows=900, seed=0):
    task = {"binomial": "binary", "multinomial": "multiclass"}.get(family, "regression")
    frame, random = table(rows, seed, task), np.random.default_rng(seed + 1)
    if family == "poisson":
        counts = random.poisson(np.exp((frame["outcome"].to_numpy() - 90) / 40))
        frame = frame.with_columns(outcome=counts)
    return frame.with_columns(
        dose=pl.when(pl.Series(random.random(rows) > 0.1)).then("dose"),
        ward=pl.when(pl.Series(random.random(rows) > 0.05)).then("ward"),
    )


def dealt(frame, *shares):
    ends = (np.cumsum([0, *shares]) / sum(shares) * len(frame)).round().astype(int)
    return {f"s{i}": frame[ends[i] : ends[i + 1]] for i in range(len(shares))}


def inputs(frame, results):
    """A column for each term, built from the term's name and the raw rows alone."""
    columns = {}
    for name in dict.fromkeys(name.split(":")[-1] for name in results["coefficients"]):
        column, _, level = name.removesuffix("]").partition("[")
        if name == "intercept":
            columns[name] = np.ones(len(frame))
        elif level == "(missing)":
            columns[name] = frame[column].is_null().to_numpy()
        elif level:
            columns[name] = (frame[column].cast(pl.String) == level).fill_null(False).to_numpy()
        else:
            columns[name] = frame[column].fill_null(frame[column].mean()).to_numpy()
    return {name: own.astype(float) for name, own in columns.items()}


def pooled_fit(frame, results):
    """By term: the estimate, standard error, interval and p-value."""
    fit, label = results["fit"], frame[results["label"]]
    aliased = {n.split(":")[-1] for n, t in fit["terms"].items() if t["status"] == "aliased"}
    columns = {name: own for name, own in inputs(frame, results).items() if name not in aliased}
    x, classes, names = np.column_stack(list(columns.values())), results["classes"], list(columns)
    y = label.cast(pl.String).replace_strict(classes, range(len(classes))) if classes else label
    with warnings.catch_warnings(action="ignore"):
        if fit["family"] == "multinomial":
            found = sm.MNLogit(y.to_numpy(), x).fit(disp=0, tol=1e-12)
            names = [f"{outcome}:{name}" for outcome in classes[1:] for name in names]
        elif fit["family"] == "gaussian":
            found = sm.OLS(y.to_numpy(), x).fit()
        else:
            family = sm.families.Binomial() if classes else sm.families.Poisson()
            errors = "HC0" if fit["errors"] == "row" else "nonrobust"
            found = sm.GLM(y.to_numpy(), x, family).fit(tol=1e-12, maxiter=30, cov_type=errors)
        ends = found.conf_int().reshape(-1, 2).T
    parts = [found.params.T.ravel(), found.bse.T.ravel(), *ends, found.pvalues.T.ravel()]
    fields = ("estimate", "se", "low", "high", "p")
    return {n: dict(zip(fields, row, strict=True)) for n, *row in zip(names, *parts, strict=True)}


def assert_pooled(frame, results, expected=None):
    expected = expected or pooled_fit(frame, results)
    ours = {n: found for n, found in results["coefficients"].items() if found["se"] is not None}
    assert len(ours) > len(results["coefficients"]) * 0.75
    for name, found in ours.items():
        assert found == pytest.approx(expected[name], rel=1e-6, abs=1e-8), name


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_glm_equals_the_pooled_fit_however_the_rows_are_divided(family):
    frame = made_up(family)
    options = GLM | {"label": "outcome", "set": f"family={family}", "min_count": 5}
    for tables, more in (
        (dealt(frame, 1, 1), {}),
        (dealt(frame.sort("outcome"), 500, 3, 297, 100), {}),
        (dealt(frame.sort("age"), 1, 2, 3), {"secure_aggregation": True}),
    ):
        results = fedmerit.run(tables, **options, **more)
        assert (results["fit"]["family"], results["fit"]["rows"]) == (family, 900)
        assert len(results["coefficients"]) == 7 * (1 + (family == "multinomial"))
        assert_pooled(frame, results)


def assert_pooled_on_real_data(frame, natural, label, family, **options):
    """Divided by a column, and then unequally under secure aggregation."""
    options |= GLM | {"label": label, "set": f"family={family}"}
    results = fedmerit.run(
        {name: frame.filter(natural == name) for name in set(natural)}, **options
    )
    assert_pooled(frame, results, expected := pooled_fit(frame, results))
    secure = fedmerit.run(dealt(frame, 70, 29, 1), **options, secure_aggregation=True)
    assert_pooled(frame, secure, expected)


def test_glm_equals_statsmodels_on_stroke(label="DEAD_OR_DEPENDENT", family="binomial"):
    """benchmarks/studies.py has the other families."""
    frame = pl.read_csv(real_data("stroke/twelve_countries.csv"))
    natural, frame = frame["COUNTRY"], frame.drop("COUNTRY")
    if family == "multinomial":
        frame = frame.select(label, "AGE", "SEX", "RSBP", "RATRIAL")
    yes_or_no = [c.name for c in frame if set(c.drop_nulls()) == {"Y", "N"}]
    assert_pooled_on_real_data(frame, natural, label, family, categorical=yes_or_no)


def test_keep_reference_site_effects_and_complete_cases():
    frame = made_up("binomial").with_columns(ward=pl.col("ward").str.to_uppercase())
    tables = dealt(frame, 3, 2, 1)
    chosen = {"keep": "dose,ward", "reference": "ward=surgery", "site_effects": "fixed"}
    results = fedmerit.run(tables, **GLM, label="outcome", **chosen, complete_cases=True)
    terms = ["intercept", "dose", "ward[EAST WING]", "ward[ICU]", "site[s1]", "site[s2]"]
    assert list(results["coefficients"]) == terms
    assert results["fit"]["references"] == {"site": "s0", "ward": "SURGERY"}
    whole = pl.concat(own.with_columns(site=pl.lit(site)) for site, own in tables.items())
    assert_pooled(whole.drop_nulls(), results)
    lost = {site: len(own) - len(own.drop_nulls()) for site, own in tables.items()}
    assert results["missing"] == {"handling": "complete-cases", "sites": lost}
    filled = fedmerit.run(tables, **GLM, label="outcome")
    assert filled["missing"] == {"handling": "filled", "sites": lost}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "ward=ICCU"}, "no level 'ICCU'"),
        ({"reference": "ward"}, "COLUMN=LEVEL"),
        ({"reference": "wart=icu"}, "Did you mean 'ward'"),
        ({"reference": "ward=icu", "keep": "age"}, "not among the model's categorical"),
        ({"keep": "age", "drop": "age"}, "both name 'age'"),
        ({"set": "family=poison"}, "or 'poisson', not 'poison'"),
        ({"set": "family=poisson", "label": "change"}, "'a'.*'change'.*is no count"),
        ({"complete_cases": True}, "'b'.*no row is complete.*'change'"),
    ],
)
def test_a_fit_that_cannot_be_made_is_refused_before_it_starts(options, message, tmp_path):
    tables = {s: own.with_columns(change=pl.col("dose") - 4) for s, own in sites().items()}
    if options.get("complete_cases"):
        tables["b"] = tables["b"].with_columns(change=None)
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.run(tables, **GLM | {"label": "outcome"} | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_aliased_columns_are_named_and_the_rest_still_fit():
    frame = made_up("binomial").with_columns(months=pl.col("age") * 12 + 6)
    results = fedmerit.run(dealt(frame, 1, 1), **GLM, label="outcome")
    assert set(results["coefficients"]["months"].values()) == {None}
    (warning,) = warnings_of(results, "aliased")
    assert all(part in warning["detail"] for part in ("'months'", "'age'", "--set penalty="))
    assert_pooled(frame, results)


@pytest.mark.parametrize("family", ["binomial", "poisson", "multinomial"])
@pytest.mark.parametrize("level", ["aaa", "zzz"])
def test_separation_is_named_and_no_huge_coefficient_is_given(family, level):
    frame = made_up(family).drop_nulls()
    lowest = frame["outcome"].min()
    hit = (pl.col("outcome") == lowest) & (pl.int_range(pl.len()) % 6 == 0)
    frame = frame.with_columns(ward=pl.when(hit).then(pl.lit(level)).otherwise("ward"))
    options = GLM | {"label": "outcome", "set": f"family={family}"}
    results = fedmerit.run(dealt(frame, 1, 1), **options)
    unknown = {n.split(":")[-1] for n, own in results["coefficients"].items() if own["se"] is None}
    # If the reference level separates, nothing can be compared with it.
    others = {"intercept", "ward[east wing]", "ward[icu]", "ward[surgery]"}
    assert unknown == ({"ward[zzz]"} if level == "zzz" else others)
    assert "--set penalty=" in warnings_of(results, "separation")[0]["detail"]
    without = fedmerit.run(dealt(frame.filter(pl.col("ward") != level), 1, 1), **options)
    for name in (name for name in results["coefficients"] if name.endswith("age")):
        assert results["coefficients"][name] == pytest.approx(
            without["coefficients"][name], abs=1e-7
        )


def test_complete_separation_gives_no_estimate_until_there_is_a_penalty():
    frame = table(400, 0).drop("ward").with_columns(outcome=pl.col("age") > 50)
    options = GLM | {"label": "outcome"}
    plain = fedmerit.run(dealt(frame, 1, 1), **options)
    assert {found["estimate"] for found in plain["coefficients"].values()} == {None}
    assert warnings_of(plain, "separation")
    penalised = fedmerit.run(dealt(frame, 1, 1), **options, set="penalty=2")
    x = frame.select("age", "dose").to_numpy()
    ridge = LogisticRegression(C=1 / 2, solver="newton-cholesky", tol=1e-12)
    expected = ridge.fit((x - x.mean(axis=0)) / x.std(axis=0), frame["outcome"]).coef_[0]
    found = [penalised["coefficients"][name]["estimate"] for name in ("age", "dose")]
    assert found == pytest.approx(expected / x.std(axis=0), rel=1e-6)
    assert warnings_of(penalised, "penalised") and not warnings_of(penalised, "separation")


def test_a_fit_cut_short_gives_no_coefficient():
    results = fedmerit.run(sites(), **GLM, label="outcome", rounds=2)
    assert {found["estimate"] for found in results["coefficients"].values()} == {None}
    assert "--rounds" in warnings_of(results, "not-converged")[0]["detail"]


def test_a_poisson_fit_recovers_from_an_overshoot_and_allows_for_overdispersion():
    random = np.random.default_rng(0)
    x = random.standard_t(3, 600).clip(-8, 8)
    counts = random.poisson(np.exp(1.2 * x + random.normal(0, 0.7, 600)))
    frame = pl.DataFrame({"x": x, "y": counts})
    results = fedmerit.run(dealt(frame, 1, 1), **GLM, label="y", set="family=poisson")
    assert_pooled(frame, results)
    assert results["fit"]["errors"] == "row"


def test_cross_validated_scores_do_not_flatter_an_overfitted_model(tmp_path):
    random = np.random.default_rng(0)
    frame = pl.DataFrame(random.normal(size=(300, 40))).with_columns(y=random.random(300) < 0.5)
    results = fedmerit.run(dealt(frame, 1, 1), **GLM, label="y", out=tmp_path)
    in_sample = roc_auc_score(frame["y"], fedmerit.predict(tmp_path, frame)["score"])
    assert results["model"]["auroc"] < 0.6 < 0.68 < in_sample
    assert results["fit"]["folds"] == 5
    assert "cross-validated" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("family", ["binomial", "gaussian", "poisson"])
def test_predictions_follow_the_published_coefficients(family, tmp_path):
    frame = made_up(family)
    options = {"label": "outcome", "set": f"family={family}", "site_effects": "fixed"}
    results = fedmerit.run(dealt(frame, 1, 1), **GLM, **options, out=tmp_path)
    columns = inputs(frame.with_columns(site=pl.lit("s1")), results)
    linear = sum(found["estimate"] * columns[n] for n, found in results["coefficients"].items())
    expected = {"binomial": 1 / (1 + np.exp(-linear)), "poisson": np.exp(linear)}.get(
        family, linear
    )
    assert fedmerit.predict(tmp_path, frame, site="s1")["score"].to_numpy() == pytest.approx(
        expected
    )
    with pytest.raises(fedmerit.InputError, match="Give --site"):
        fedmerit.predict(tmp_path, frame)


def test_loo_equals_refitting_without_each_site():
    tables, held = sites((300, 120, 60)), table(500, 9)
    options = {"label": "outcome", "validation": held, "measure": "shapley,loo", "utility": "loss"}
    results = fedmerit.run(tables, model="glm", **options)
    y = (held["outcome"] == "yes").to_numpy()

    def utility(names):
        frame = pl.concat(tables[name] for name in names)
        found, x = pooled_fit(frame, results), inputs(held, results)
        logits = sum(found[name]["estimate"] * x[name] for name in x)
        return -np.logaddexp(0, np.where(y, -logits, logits)).mean()

    for site, found in results["contributions"]["loo"].items():
        assert found["value"] == pytest.approx(
            utility("abc") - utility(set("abc") - {site}), abs=1e-4
        )
    total = sum(found["value"] for found in results["contributions"]["shapley"].values())
    assert total == pytest.approx(results["model"]["utility"] - results["chance"]["utility"])


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"pool": 100}, {"secure_aggregation": True, "holdout": 0}])
def test_a_glm_resumes_to_the_same_bytes(more, tmp_path):
    files, options = write(tmp_path, sites()), {"label": "outcome", "model": "glm", **more}
    whole = fedmerit.run(files, **options, out=tmp_path / "whole")
    stopped_after(2, files, **options, out=tmp_path / "cut")
    assert fedmerit.run(resume=True, out=tmp_path / "cut").digest == whole.digest


@pytest.mark.slow
def test_a_glm_is_audited_repaired_and_paid_on_from_a_study_file(tmp_path):
    write(tmp_path, {site: people(500, seed) for seed, site in enumerate("abc")})
    (tmp_path / "study.toml").write_text(
        'files = ["a.csv", "b.csv", "c.csv"]\nlabel = "hired"\nmodel = "glm"\nholdout = 0\npool = 90\n'
        'sensitive = "sex"\nfair = "statistical-parity"\nmitigation = "hardt"\n'
        'reference.town = "south"\nplant.c = "free-rider"\n'
    )
    out = tmp_path / "run"
    assert "Odds ratio" in command("run", tmp_path / "study.toml", "--out", out)
    results = fedmerit.load(out)
    assert results["payouts"]["c"] == "0.00" and results["fit"]["rows"] == 1000
    assert results["mitigation"]["after"]["gap"] < 0.06 < results["mitigation"]["before"]["gap"]
    written = pl.read_csv(out / "coefficients.csv")
    assert written.select(results.coefficients.columns).equals(results.coefficients)
    assert written["odds_ratio"].to_numpy() == pytest.approx(np.exp(written["estimate"]))
    assert fedmerit.verify(out) == results.digest
    edited = shutil.copytree(out, tmp_path / "edited")
    (edited / "coefficients.csv").write_text("term,estimate\n")
    with pytest.raises(fedmerit.RunError, match=r"coefficients\.csv"):
        fedmerit.verify(edited)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_real_sites_give_the_same_fit_and_refuse_too_many_parameters(link, secure):
    options = {"model": "glm", "rounds": 50, "measure": "none", "secure_aggregation": secure}
    local = fedmerit.run(sites(), label="outcome", **options)
    assert link.run(**options)["coefficients"] == local["coefficients"]
    logged = map(json.loads, (link.folder / "c" / "sent.jsonl").read_text().splitlines())
    assert "newton-sums" in {entry.get("statistic") for entry in logged}
    link.set_policy("c", TEMPLATE.replace("ratio = 0.33", "ratio = 0.07"))
    with pytest.raises(
        fedmerit.InputError, match=r"'c'.*5 parameters to its 70 .*max_parameter_ratio"
    ):
        link.run(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "holdout"), [("binary", 0.3), ("multiclass", 0.3), ("regression", 0)]
)
def test_many_coalitions_by_chords_give_newtons_values(task, holdout, monkeypatch):
    tables = sites((400, 300, 200, 150, 100, 60, 40), task)
    options = {"label": "outcome", "model": "glm", "measure": "shapley", "evaluations": 127}
    quick = fedmerit.run(tables, **options, holdout=holdout)
    monkeypatch.setattr("fedmerit.models.glm.family._FEWEST_COALITIONS", 1000)
    exact = fedmerit.run(tables, **options, holdout=holdout)
    assert (
        len(quick["history"]["model"]["utility"]) == 2 < len(exact["history"]["model"]["utility"])
    )
    assert quick["coefficients"] == exact["coefficients"]
    assert values(quick) == pytest.approx(values(exact), abs=1e-3)


def test_a_separated_level_and_tiny_sites_leave_the_chords_near_newtons_values(monkeypatch):
    tables = {
        site: own.with_columns(
            coma=(pl.col("outcome") == "yes") & (pl.int_range(len(own)) % 25 == 0)
        )
        for site, own in sites((900, 500, 200, 90, 40, 12, 5, 3)).items()
    }
    options = {"label": "outcome", "model": "glm", "measure": "shapley,loo", "min_count": 1}
    quick = fedmerit.run(tables, **options)
    monkeypatch.setattr("fedmerit.models.glm.family._FEWEST_COALITIONS", 1000)
    exact = fedmerit.run(tables, **options)
    assert quick["fit"]["terms"]["coma"]["status"] == "separated"
    assert values(quick, "loo") == pytest.approx(values(exact, "loo"), abs=5e-4)
    assert values(quick) == pytest.approx(values(exact), abs=1e-3)
