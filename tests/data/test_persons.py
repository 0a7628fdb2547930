"""--person: rows that belong together stay together, count as one, and widen the intervals."""

import json

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import (
    HEART,
    command,
    lone_site,
    real_data,
    run_network,
    stopped_after,
    table,
    values,
    warnings_of,
    write,
)

import fedmerit
from fedmerit.data.reading.identities import with_persons
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.demo import adult
from fedmerit.deploy.site.policy import TEMPLATE, Policy
from fedmerit.federation.messages import Prepared
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.site.learner import Learner
from fedmerit.models.regression.final.queries import PersonSums

STUDY = {"label": "outcome", "person": "patient"}
QUICK = {**STUDY, "model": "glm", "measure": "none"}


def visits(people, seed, each=4, task="binary", noise=False):
    """A person's visits share a label and differ a little in dose. `each` None draws 1 to 6."""
    random, once = np.random.default_rng([seed, 1]), table(people, seed, task)
    if noise:
        once = once.with_columns(pl.col("outcome").shuffle(seed))
    who = random.permutation(np.repeat(np.arange(people), each or random.integers(1, 7, people)))
    return once[who].with_columns(
        pl.col("dose") + random.normal(0, 0.05, len(who)).round(3),
        patient=pl.Series([f"secret-{seed}-{person}" for person in who]),
    )


def clinics(people=80, **options):
    return {site: visits(people, seed, **options) for seed, site in enumerate("abc")}


@pytest.fixture
def learners(monkeypatch):
    made, ready = [], Learner.ready
    monkeypatch.setattr(Learner, "ready", lambda self: made.append(self) or ready(self))
    return made


def sides(learner):
    return [set(learner.rows(side).persons.tolist()) for side in ("training", "validation")]


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "linear", "rounds": 1}, {"secure_aggregation": True}],
    ids=["glm", "linear", "secure"],
)
def test_no_person_is_on_both_sides_of_the_holdout(learners, options):
    results = run_network(clinics(each=None), **QUICK | options)
    assert results["columns"] == ["age", "dose", "ward"] and len(learners) == 3
    for training, validation in map(sides, learners):
        assert not training & validation and len(training | validation) == 80
        assert abs(len(validation) - 24) <= 1


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_person_has_one_fold_and_one_group(learners, task):
    run_network(clinics(each=None, task=task), **QUICK, holdout=0)
    for learner in learners:
        rows = learner.rows("validation")
        assert learner.groups == 16
        for parts, count in ((rows.folds, 5), (learner.grouping, 16)):
            pairs = set(zip(rows.persons.tolist(), parts.tolist(), strict=True))
            sizes = np.bincount([part for _, part in pairs])
            assert len(pairs) == 80 and len(sizes) == count and np.ptp(sizes) <= 3


def test_the_trials_that_choose_a_candidate_never_see_the_held_out_people(learners):
    fedmerit.compare(
        clinics(), **STUDY, model="linear", rounds=1, seeds=2, candidate=["fedavg", "fedprox"]
    )
    splits = [sides(learner) for learner in learners if learner.name == "a"]
    held = next(validation for training, validation in splits if len(training | validation) == 80)
    nested = [split for split in splits if len(split[0] | split[1]) < 80]
    assert nested and all(not (t & v) and not (t | v) & held for t, v in nested)


def test_sites_mostly_hold_out_the_same_people_of_those_they_share(learners):
    shared = visits(1000, 0)
    run_network({"a": shared[:2000], "b": shared[2000:]}, **QUICK)
    (training, held), (other_training, other_held) = map(sides, learners)
    crossed = len(training & other_held) + len(held & other_training)
    assert crossed < 0.05 * len((training | held) & (other_training | other_held))


def test_intervals_are_as_wide_as_with_one_row_a_person():
    once = clinics(300, each=1)
    repeated = {site: pl.concat([rows] * 9) for site, rows in once.items()}

    def margin(tables, **options):
        results = run_network(tables, **QUICK | options, holdout=0, accept="repeating-id")
        return np.mean([site["gain_margin"] for site in results["sites"].values()])

    assert margin(repeated) == pytest.approx(margin(once), rel=0.05)
    # Without their ids, the rows are found to be copies.
    assert margin(repeated, person=None, drop="patient") == pytest.approx(margin(once), rel=0.3)


@pytest.mark.slow
def test_a_site_of_noise_with_four_visits_a_patient_earns_about_nothing():
    census = adult()

    def share(seed, **options):
        rows = census.sample(2000, seed=seed, shuffle=True).with_row_index("patient")
        tables = {site: rows[500 * i : 500 * (i + 1)] for i, site in enumerate("abcd")}
        noise = tables["d"].with_columns(pl.col("income").shuffle(seed))[np.arange(2000) // 4]
        tables["d"] = noise.with_columns(pl.col("age").cast(int) + np.arange(2000) % 4)
        options |= {"rounds": 1, "measure": "aumann-shapley", "seed": seed, "skip_pooled": True}
        results = run_network(tables, label="income", **options)
        return values(results, "aumann-shapley", "share")["d"]

    assert max(share(seed, person="patient") for seed in range(3)) < 0.02
    assert max(share(seed, drop="patient", accept="repeating-id") for seed in range(3)) < 0.05


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("family", ["binomial", "gaussian", "poisson", "multinomial"])
def test_standard_errors_equal_the_cluster_robust_ones_of_statsmodels(family, secure, monkeypatch):
    monkeypatch.setattr("fedmerit.models.regression.model._CELLS_AT_ONCE", 500)
    task = {"binomial": "binary", "multinomial": "multiclass"}.get(family, "regression")
    tables = clinics(each=None, task=task)
    options = {"holdout": 0, "reference": ["ward=east wing"], "secure_aggregation": secure}
    if family == "poisson":
        tables = {s: t.with_columns((pl.col("outcome") // 20).clip(0)) for s, t in tables.items()}
        options["set"] = "family=poisson"
    results, rows = run_network(tables, **QUICK, **options), pl.concat(tables.values())
    wards = [rows["ward"] == ward for ward in ("icu", "surgery")]
    inputs = np.column_stack([np.ones(len(rows)), rows["age"], rows["dose"], *wards])
    label, groups = rows["outcome"].to_numpy(), rows["patient"].rank("dense").to_numpy().astype(int)
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    if family == "gaussian":
        fit = sm.OLS(label, inputs).fit(**robust, use_t=True)
    elif family == "multinomial":
        base = results["fit"]["references"]["outcome"]
        order = [base, *(name for name in results["classes"] if name != base)]
        codes = np.array([order.index(name) for name in label])
        fit = sm.MNLogit(codes, inputs).fit(**robust, disp=0)
    else:
        kind = sm.families.Binomial() if family == "binomial" else sm.families.Poisson()
        label = label == "yes" if family == "binomial" else label
        fit = sm.GLM(label * 1.0, inputs, kind).fit(**robust, tol=1e-12)
    for field, expected in (("estimate", fit.params), ("se", fit.bse), ("p", fit.pvalues)):
        found = [term[field] for term in results["coefficients"].values()]
        assert found == pytest.approx(expected.T.ravel(), rel=1e-5, abs=1e-12)
    assert results["fit"]["people"] == 240 and not warnings_of(results, "few-clusters")


def test_a_level_that_one_person_has_is_not_presented_as_a_finding():
    tables = clinics(each=6, task="regression")
    alone = pl.when(patient="secret-0-0").then(pl.lit("urology")).otherwise("ward")
    tables["a"] = tables["a"].with_columns(ward=alone)
    (warning,) = warnings_of(run_network(tables, **QUICK, holdout=0, min_count=1), "few-clusters")
    assert "ward[urology]" in warning["detail"] and "icu" not in warning["detail"]


@pytest.mark.slow
def test_a_study_file_resumes_and_predicts_and_stores_no_id(tmp_path):
    tables, out = clinics(), tmp_path / "run"
    files = write(tmp_path, tables)
    whole = fedmerit.run(files, **STUDY, model="glm")
    stopped_after(2, files, **STUDY, model="glm", out=out)
    assert "cluster-robust by person" in command("run", "--resume", "--out", out)
    assert json.loads((out / "results.json").read_text())["coefficients"] == whole["coefficients"]
    assert "cluster-robust by person" in (out / "report.html").read_text()
    assert not [p for p in out.rglob("*") if p.is_file() and b"secret-" in p.read_bytes()]
    assert len(fedmerit.predict(out, tables["a"].drop("patient"))) == 320
    study = 'files = ["a.csv", "b.csv"]\nlabel = "outcome"\nperson = "Patient"\ndrop = ["patient"]'
    (tmp_path / "study.toml").write_text(study)
    assert "320 (80 people)" in command("check", tmp_path / "study.toml")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"topology": "ring"},
        {"algorithm": "ditto"},
        {"secure_aggregation": True},
        {"validation": visits(60, 9)},
        {"sensitive": "ward", "fair": "statistical-parity", "mitigation": "synthetic"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_kinds_of_study_keep_people_together(learners, options):
    run_network(clinics(200), **STUDY, rounds=2, **options)
    assert len(learners) >= 3 and not any(t & v for t, v in map(sides, learners))


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_real_sites_give_the_same_errors_and_send_no_id(link, secure):
    link.save(clinics())
    options = QUICK | {"rounds": 50, "secure_aggregation": secure}
    assert link.run(**options)["coefficients"] == run_network(clinics(), **options)["coefficients"]
    sent = (link.folder / "a" / "sent.jsonl").read_text()
    assert "person-sums" in sent and "secret-" not in sent
    if not secure:
        link.set_policy("c", TEMPLATE.replace("ratio = 0.33", "ratio = 0.05"))
        with pytest.raises(fedmerit.InputError, match=r"'c'.*0.05 a person.*max_parameter_ratio"):
            link.run(**options)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_a_site_that_leaves_before_the_errors_is_left_out_of_the_fit(link, secure):
    tables, gone = clinics() | {"d": visits(80, 3)}, []
    link.save(tables)

    def meddle(site, request, reply):
        asked = getattr(getattr(request, "addend", None), "statistic", request)
        gone.extend([True] * isinstance(asked, PersonSums))
        return "silent" if gone and site == "d" else reply

    link.meddle, options = meddle, QUICK | {"rounds": 50, "holdout": 0}
    found = link.run(**options, secure_aggregation=secure, absent="continue", timeout=0.5)
    assert (found["fit"]["rows"], found["fit"]["people"]) == (960, 240)
    for name, term in run_network(clinics(), **options)["coefficients"].items():
        assert found["coefficients"][name] == pytest.approx(term, rel=1e-5)


def test_a_site_says_nothing_of_its_ids_but_their_number():
    request = Describe(label="outcome", dialect=Dialect(), person="patient", min_count=5)
    profile = lone_site(visits(30, 0)).answer(request)
    assert profile.people == 30 and "patient" not in profile.model_dump_json()


def test_the_smallest_count_of_a_real_site_applies_to_people():
    site = lone_site(visits(30, 0)).data
    reply = Prepared(rows_train=90, rows_validation=30, chance={}, predictive_power={}, groups=0)
    Policy().release(site, None, reply.model_copy(update={"people": (9, 5)}))
    with pytest.raises(fedmerit.InputError, match="under 5 people"):
        Policy().release(site, None, reply.model_copy(update={"people": (9, 3)}))


def test_an_id_is_the_same_however_a_file_types_it():
    def hashes(ids):
        rows = read_table(pl.DataFrame({"who": ids, "x": [1.5, 2.5, 3.5]}), Dialect())
        return with_persons(rows, "who").persons.tolist()

    assert hashes([7, 8, 7]) == hashes([7.0, 8.0, 7.0]) == hashes(["7", " 8", "7 "])
    assert len(set(hashes([2**60, 2**60 + 1, 2**60 + 2]))) == 3


def last_id(text):
    return lambda rows: rows.with_columns(patient=pl.Series([*rows["patient"][:-1], text]))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (last_id(None), {}, "Site 'b'.*line 320, column 'patient'.*is no id"),
        (last_id("NA"), {}, "Site 'b'.*'NA' is no id"),
        (last_id("1.23E+15"), {}, "Site 'b'.*spreadsheet has rounded"),
        (None, {"person": "nobody"}, "'nobody'.*--person|--person.*'nobody'"),
        (None, {"person": "outcome"}, "--person and --label"),
        (None, {"sensitive": "Patient"}, "--person and --sensitive"),
        (None, {"keep": "age,patient"}, "--person and --keep"),
        (None, {"person": "ward"}, "'ward' has at most 3 .* too few people"),
        (None, {"model": "mlp", "vertical": True, "id": "patient"}, "--person needs.*--vertical"),
    ],
)
def test_bad_input_is_refused(change, options, message):
    tables = clinics()
    tables["b"] = change(tables["b"]) if change else tables["b"]
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(tables, **QUICK | options)


def test_doubtful_ids_get_a_warning():
    tables = clinics()
    tables["a"] = tables["a"].with_columns(patient=pl.lit("anonymous"))
    unknown = pl.when(pl.col("age") > 60).then(pl.lit("0")).otherwise("patient")
    tables["b"] = tables["b"].with_columns(patient=unknown)
    found = fedmerit.check(tables, **STUDY, validation=table(100, 9))
    said = " ".join(warning["detail"] for warning in found["warnings"])
    assert "at 'a' belong to under 5 people" in said and "One --person id has" in said
    assert "validation file lacks 'patient'" in said


@pytest.mark.parametrize(
    ("name", "each", "ordered"),
    [("PatientID", None, False), ("study_id", None, False), ("v1", 4, False), ("v1", None, True)],
)
def test_a_repeating_id_is_noticed_by_its_name_or_its_counts(name, each, ordered):
    tables = {
        site: (rows.sort("patient") if ordered else rows).rename({"patient": name})
        for site, rows in clinics(120, each=each).items()
    }
    (warning,) = warnings_of(fedmerit.check(tables, label="outcome"), "repeating-id")
    assert warning["column"] == name and "--person" in warning["detail"] and warning["caution"]
    assert not warnings_of(fedmerit.check(tables, label="outcome", person=name), "repeating-id")


def test_a_run_warns_of_a_repeating_id_even_if_it_is_dropped_but_not_of_a_unique_one():
    options = QUICK | {"person": None, "drop": "patient", "accept": "repeating-id"}
    assert warnings_of(run_network(clinics(), **options), "repeating-id")
    assert not warnings_of(run_network(clinics(each=1), **options), "repeating-id")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("adult", {"site_column": "relationship"}),
        ("heart", {"columns": HEART["columns"]}),
        ("stroke/all_hospitals.csv", {"site_column": "COUNTRY"}),
        ("stroke/all_hospitals.csv", {"site_column": "HOSPNUM"}),
        ("compas/compas-two-years-reduced.csv", {"site_column": "sex"}),
        ("credit/UCI_Credit_Card.csv", {"site_column": "SEX"}),
    ],
)
def test_public_tables_have_no_repeating_id(file, options):
    files = adult() if file == "adult" else real_data(file)
    files = sorted(files.glob("*.data")) if file == "heart" else files
    assert not warnings_of(fedmerit.check(files, **options), "repeating-id")
