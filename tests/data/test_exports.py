"""Clinical and bank exports of the same people as two clean files, which must give the same results."""

import json
import math

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from helpers import ROOT, warnings_of
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import fedmerit
from fedmerit import InputError
from fedmerit.cli.commands import app
from fedmerit.cli.deferred import complete

CASES = ROOT / "tests" / "cases"
QUICK = {"holdout": 0, "measure": "none", "skip_pooled": True}
ODDS, HAZARDS = {"age": 1.066, "smoker": 2.98}, {"age": 1.055, "smoker": 2.27}
AUTOMATIC = 'approval = "automatic"\nmodels = ["cox"]\n'
GLM = {"label": "outcome", "model": "glm"}


def files(case):
    return sorted((CASES / case).iterdir())


def frames(case):
    return {path.stem: pl.read_csv(path) for path in files(case)}


def changed(case, **columns):
    return {site: own.with_columns(**columns) for site, own in frames(case).items()}


def ratios(results):
    found = results["coefficients"]
    return pytest.approx({name: math.exp(found[name]["estimate"]) for name in ODDS}, rel=2e-3)


def worded(column, event, other):
    return pl.when(pl.col(column) == 1).then(pl.lit(event)).otherwise(pl.lit(other))


@pytest.mark.parametrize(
    ("case", "options", "expected"),
    [
        ("censoring-flag", {"label": "CNSR", "time": "AVAL"}, HAZARDS),
        ("not-fraud", GLM, ODDS),
        ("checked-input", GLM, ODDS),
        ("repeated-header-name", GLM | {"keep": "age,smoker"}, ODDS),
    ],
)
def test_an_export_gives_the_ratios_of_the_clean_files(case, options, expected):
    results = fedmerit.run(files(case), **options, **QUICK)
    assert ratios(results) == expected
    assert results["coefficients"].keys() - {"intercept"} == {"age", "smoker"}


def test_the_tables_heading_names_the_outcome(tmp_path):
    options = "--label outcome --model glm --holdout 0 --measure none --sensitive smoker --out"
    words = list(map(str, ["run", *files("died-survived"), *options.split(), tmp_path / "run"]))
    complete(app, words)
    said = CliRunner().invoke(app, words).output
    heading = "Logistic regression of 'outcome' being 'died'"
    assert heading in said and "2.98" in said and "The favourable outcome is 'survived'" in said
    assert heading in (tmp_path / "run" / "report.html").read_text().replace("&#39;", "'")
    assert heading in (tmp_path / "run" / "paper" / "methods.txt").read_text()


@pytest.mark.parametrize(
    ("event", "other"),
    [
        *(
            ("died", "survived"),
            ("DECEASED", "LIVING"),
            ("1:DECEASED", "0:LIVING"),
            ("Dead", "Alive"),
        ),
        *(
            ("case", "control"),
            ("AD", "control"),
            ("Checked", "Unchecked"),
            ("malignant", "benign"),
        ),
        *(
            ("default", "no default"),
            ("Charged Off", "Fully Paid"),
            ("bad", "good"),
            ("hired", "not_hired"),
        ),
        *(("Responder", "Non-responder"), ("smoker", "nonsmoker"), ("non-survivor", "survivor")),
        *(
            ("high risk", "low risk"),
            (">50K", "<=50K"),
            ("recurrence", "disease-free"),
            ("not disease free", "disease free"),
            ("mild", "none"),
        ),
        *(
            ("verstorben", "lebend"),
            ("1", "-1"),
            ("4", "0"),
            ("TRUE", "FALSE"),
            ("outcome", "rest"),
        ),
    ],
)
def test_the_words_show_the_outcome(event, other):
    tables = changed("clean", outcome=worded("outcome", event, other))
    assert list(fedmerit.check(tables, label="outcome")["classes"]) == [other, event]


@pytest.mark.parametrize(
    "classes",
    [
        *(("1", "2"), ("-1", "0"), ("M", "F"), ("A", "B"), ("N", "S"), ("approved", "denied")),
        *(("relapse", "death"), ("alive", "healthy"), ("alive", "unknown"), ("former", "current")),
    ],
)
def test_otherwise_the_outcome_is_asked_for(classes):
    tables = changed("clean", outcome=worded("outcome", *classes))
    with pytest.raises(
        InputError, match=f"do not show which is the outcome.*--positive {classes[0]}"
    ):
        fedmerit.run(tables, **GLM)
    assert (
        list(fedmerit.check(tables, label="outcome", positive=classes[0])["classes"])[1]
        == classes[0]
    )


def test_a_private_study_does_not_guess_the_outcome_either():
    tables = {
        s: pl.concat([t] * 9)
        for s, t in changed("clean", outcome=worded("outcome", "a", "b")).items()
    }
    with pytest.raises(InputError, match="--positive a or --positive b"):
        fedmerit.run(tables, **GLM, epsilon=50)


def test_a_rare_third_class_does_not_hand_the_outcome_to_the_alphabet():
    def with_third(*words):
        own = (
            pl.when(pl.int_range(pl.len()) == 3)
            .then(pl.lit("moved"))
            .otherwise(worded("outcome", *words))
        )
        return changed("clean", outcome=own)

    assert "died" in fedmerit.run(with_third("died", "survived"), **GLM, **QUICK)["classes"][1]
    with pytest.raises(InputError, match="--positive"):
        fedmerit.run(with_third("east", "west"), label="outcome", model="glm")


@pytest.mark.parametrize(
    "name", ["censored", "Censorship", "OSCENS", "survival", "isAlive", "event_free"]
)
def test_a_label_that_may_mark_censoring_is_asked_about(name):
    tables = {site: own.rename({"CNSR": name}) for site, own in frames("censoring-flag").items()}
    with pytest.raises(InputError, match="give --positive 0"):
        fedmerit.check(tables, label=name, time="AVAL")
    assert list(fedmerit.check(tables, label=name, time="AVAL", positive=0)["classes"])[1] == "0"


def test_every_kind_of_censoring_and_events_in_words():
    kinds = changed("censoring-flag", CNSR=pl.col("CNSR") * (1 + pl.col("age") % 3))
    assert list(fedmerit.check(kinds, label="CNSR", time="AVAL")["classes"]) == ["1|2|3", "0"]
    words = changed("clean-survival", event=worded("event", "Dead", "censored"))
    assert list(fedmerit.check(words, label="event", time="days")["classes"]) == [
        "censored",
        "Dead",
    ]


def test_times_in_two_columns(tmp_path):
    paths, names = files("two-time-columns"), ["days_to_death", "days_to_last_followup"]
    with pytest.raises(
        InputError, match=r"99, at 'north', 'south'.*depends on its outcome.*--time"
    ):
        fedmerit.run(paths, label="event", time=names[0], drop=names[1], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    results = fedmerit.run(
        paths, label="event", time=names, drop=names[1], out=tmp_path / "run", **QUICK
    )
    assert ratios(results) == HAZARDS and results["columns"] == ["age", "smoker"]
    assert fedmerit.evaluate(tmp_path / "run", paths[0])["rows"] == 150


def test_dates_in_two_columns():
    start = pl.date(2020, 1, 1) + pl.duration(days=pl.int_range(pl.len()))
    end, died = start + pl.duration(days="days"), pl.col("event") == 1
    tables = changed(
        "clean-survival", began=start, died=pl.when(died).then(end), seen=pl.when(~died).then(end)
    )
    options = {"label": "event", "start": "began", "time": "died,seen", "drop": "days"}
    assert ratios(fedmerit.run(tables, **options, **QUICK)) == HAZARDS


def test_a_real_site_must_allow_each_column_of_the_time(link):
    link.save(frames("two-time-columns"))
    link.set_policy("north", AUTOMATIC + 'labels = ["event", "days_to_death"]')
    with pytest.raises(
        InputError, match="does not allow predicting 'days_to_death,days_to_last_followup'"
    ):
        fedmerit.check(engine="flare", label="event", time="days_to_death,days_to_last_followup")
    link.set_policy(
        "north", AUTOMATIC + 'labels = ["event", "days_to_death", "days_to_last_followup"]'
    )
    options = {"label": "event", "time": "days_to_death,days_to_last_followup"}
    assert ratios(fedmerit.run(engine="flare", **options, **QUICK)) == HAZARDS


@pytest.mark.parametrize(
    ("case", "column", "mean", "gaps"),
    [("accounting-format", "balance", 178.09, False), ("percent", "rate", 0.495, False)],
)
def test_money_and_percentages(case, column, mean, gaps):
    found = fedmerit.check(files(case), label="outcome")
    assert found["columns"][column]["mean"] == pytest.approx(mean, rel=1e-3)
    assert (found["columns"][column]["gaps"], found["warnings"]) == (gaps, [])


def test_bracketed_words_are_missing_values():
    assert fedmerit.run(files("bracketed-missing"), **GLM, **QUICK)["fit"]["imputation"][
        "imputed"
    ] == {"weight": 26}
    stage = pl.Series(["I", "II", "[Not Evaluated]", "'--", "(unknown)"] * 30)
    found = fedmerit.check(changed("clean", stage=stage))["columns"]["stage"]
    assert (found["categories"], found["gaps"]) == (["i", "ii"], True)


@pytest.mark.parametrize(
    "cells",
    [
        ("-   €", "1.200,50 €", "(600,50) €"),
        ("£-", "£1,200.50", "(£600.50)"),
        ("CHF -", "CHF 1'200.50", "CHF -600.50"),
    ],
)
def test_other_accounting_formats(cells):
    found = fedmerit.check(changed("clean", owed=pl.Series(cells * 50)))["columns"]["owed"]
    assert (found["mean"], found["gaps"]) == (pytest.approx(200), False)


def test_a_bare_dash_among_bracketed_amounts_is_not_guessed():
    tables = changed("clean", owed=pl.Series([" -   ", "1,200.50", "(600.50)"] * 50))
    with pytest.raises(InputError, match="'owed': '-' may be an accountant's zero"):
        fedmerit.check(tables)
    assert fedmerit.check(tables, recode="owed:-=0")["columns"]["owed"]["mean"] == pytest.approx(
        200
    )
    assert fedmerit.check(tables, missing="owed=-")["columns"]["owed"]["mean"] == pytest.approx(300)


def test_a_repeated_name_is_refused_only_where_it_is_used(tmp_path):
    for site, own in frames("clean").items():
        text = own.with_columns(a=pl.col("age") % 2, b=pl.col("age") % 3).write_csv()
        (tmp_path / f"{site}.csv").write_text(text.replace("a,b", "Complete?,Complete?", 1))
    paths = sorted(tmp_path.iterdir())
    for options in (
        {},
        {"keep": "age", "where": "`Complete?` == 1"},
        {"keep": "age", "label": "Complete?"},
    ):
        with pytest.raises(
            InputError, match=r"'north.csv', column 'Complete\?': two columns have the same"
        ):
            fedmerit.check(paths, **options)
    assert list(fedmerit.check(paths, drop="Complete?")["columns"]) == ["age", "outcome", "smoker"]


def test_a_missing_code_that_matches_nothing_is_named():
    missing = ["age=82.0", "north:smoker=9", "-99", "[not available]"]
    (found,) = warnings_of(
        fedmerit.check(files("bracketed-missing"), missing=missing), "unused-option"
    )
    assert "'north:smoker=9', '-99' matches no cell at any site" in found["detail"]


def test_nominal_codes_are_categories():
    results = fedmerit.run(files("nominal-codes"), **GLM, **QUICK)
    levels = [own["level"] for own in results["fit"]["terms"].values() if own["column"] == "region"]
    assert levels == ["hills", "plain", "city", "island", "6"]
    assert (results["fit"]["references"], results["classes"]) == ({"region": "coast"}, ["0", "1"])


@pytest.fixture(scope="module")
def declared(tmp_path_factory):
    """An SPSS file with labels at one site, and bare codes at the other."""
    folder, tables = tmp_path_factory.mktemp("declared"), changed("clean", q7=1 + pl.col("age") % 3)
    pyreadstat.write_sav(
        pd.DataFrame(tables["north"].to_dict(as_series=False)),
        folder / "north.sav",
        column_labels={"age": "Age in years", "q7": "Pain", "outcome": "Death by day 30"},
        variable_value_labels={"q7": {1: "slight", 2: "moderate", 3: "extreme"}},
        variable_measure={"q7": "ordinal"},
    )
    tables["south"].write_csv(folder / "south.csv")
    return [folder / "north.sav", folder / "south.csv"]


def test_tables_show_the_declared_labels_in_their_order(declared, tmp_path):
    results = fedmerit.run(declared, **GLM, **QUICK, out=tmp_path / "run")
    assert list(results["coefficients"]) == [
        "intercept",
        "age",
        "q7[moderate]",
        "q7[extreme]",
        "smoker",
    ]
    paper = {
        name: (tmp_path / "run" / "paper" / f"{name}.csv").read_text()
        for name in ("baseline", "coefficients")
    }
    assert "Pain[extreme],slight" in paper["coefficients"] and "Age in years" in paper["baseline"]
    assert "Pain[moderate]" in (tmp_path / "run" / "report.html").read_text()
    new = pl.DataFrame({"age": 60, "smoker": 0, "q7": ["3", "extreme", "1"]})
    by_code, by_label, other = fedmerit.predict(results.folder, new)["score"]
    assert by_code == by_label != other

    import onnxruntime

    fedmerit.export(results.folder, format="onnx", out=tmp_path / "model.onnx")
    inputs = {
        own.name: own.to_numpy()[:, None] for own in new.cast({"age": float, "smoker": float})
    }
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["score"], inputs)
    assert scores.ravel() == pytest.approx([by_code, by_label, other], rel=1e-5)


def test_options_name_a_labelled_value_by_its_code(declared):
    def pain(**options):
        return fedmerit.check(declared, **options)["columns"]["q7"]

    assert pain()["categories"] == ["slight", "moderate", "extreme"]
    assert (
        pain(missing="q7=3")["categories"]
        == pain(where="q7 != 3")["categories"]
        == ["slight", "moderate"]
    )
    assert pain(where="q7 > 1")["categories"] == ["moderate", "extreme"]
    ages = pl.concat(frames("clean").values())["age"]
    assert pain(numeric="q7")["mean"] == pytest.approx((1 + ages % 3).mean())
    described = fedmerit.describe(declared)
    lines = [own for own in described["table"] if own["column"] == "q7" and own["site"] is None]
    counts = dict(zip(("slight", "moderate", "extreme"), np.bincount(ages % 3), strict=True))
    assert [(own["level"], own["count"]) for own in lines[:3]] == list(counts.items())
    assert described["labels"]["q7"] == "Pain"


def test_predict_reads_with_what_the_run_learnt(tmp_path):
    seen = pl.date(2020, 1, 1) + pl.duration(days=pl.int_range(pl.len()) * 7 % 400)
    smoker, dose = worded("smoker", "yes", "no"), (pl.col("age") * 37 % 101) / 8 + 2
    tables = changed("clean", seen=seen.dt.strftime("%d/%m/%Y"), dose=dose, smoker=smoker)
    for site, own in tables.items():
        own.write_csv(tmp_path / f"{site}.csv", separator=";", decimal_comma=True)
    run = fedmerit.run(sorted(tmp_path.glob("*.csv")), **GLM, **QUICK, out=tmp_path / "run").folder
    (tmp_path / "model").mkdir()
    for name in ("schema.json", "model.safetensors"):
        (tmp_path / "model" / name).write_bytes((run / name).read_bytes())

    def score(*rows, folder=run):
        (tmp_path / "new.txt").write_text("\n".join(["age;smoker;seen;dose", *rows]))
        return fedmerit.predict(folder, tmp_path / "new.txt")["score"][0]

    march, april = (score(f"60;yes;2020-{day};2,1250") for day in ("03-04", "04-03"))
    assert score("60;yes;04/03/2020;2,125") == march != april
    assert score("60;yes;04/03/2020;2,125", folder=tmp_path / "model") == march
    assert score("60;yes;04/03/2020;2,125", "60;no;04/25/2020;3") == april
    # The training files wrote this column in plain points.
    assert score("60;yes;04/03/2020;2,125%") == pytest.approx(march)
    with pytest.raises(InputError, match="column 'smoker': '2' is neither yes nor no"):
        score("60;2;04/03/2020;2,125")


@pytest.mark.filterwarnings("ignore:This model")
def test_a_stored_model_reads_percentages_as_it_was_trained_to(tmp_path):
    run = fedmerit.run(files("percent"), **GLM, **QUICK, out=tmp_path / "run").folder
    # As an earlier release wrote it: in points, and with no header.
    stored = json.loads((run / "schema.json").read_text())
    for number in stored["table"]["numbers"]:
        del number["in_points"]
        if number["unit"] == "%":
            number |= {"mean": 100 * number["mean"], "scale": 100 * number["scale"]}
    (tmp_path / "schema.json").write_text(json.dumps(stored))
    save_file(load_file(run / "model.safetensors"), tmp_path / "model.safetensors")

    def score(folder, rate):
        new = pl.DataFrame({"age": [60], "smoker": 1, "rate": rate})
        return fedmerit.predict(folder, new)["score"][0]

    expected = pytest.approx(score(run, "0.8"))
    assert [score(run, "80%"), score(tmp_path, "80%"), score(tmp_path, "80")] == [expected] * 3


def coded(folder, column, yes, no, labels, bare=("south",)):
    """The clean files with that column in other codes: as SPSS files, or `bare` as CSV."""
    tables = changed("clean", **{column: pl.col(column).replace_strict({1: yes, 0: no})})
    for site, own in tables.items():
        if site in bare:
            own.write_csv(folder / f"{site}.csv")
        else:
            frame = pd.DataFrame(own.to_dict(as_series=False))
            pyreadstat.write_sav(
                frame, folder / f"{site}.sav", variable_value_labels={column: labels}
            )
    return sorted(folder.iterdir())


def test_a_code_means_its_label_and_not_yes_or_no(tmp_path):
    paths = coded(tmp_path, "smoker", 2, 1, {1: "No", 2: "Yes"})
    results = fedmerit.run(paths, **GLM, **QUICK)
    assert math.exp(results["coefficients"]["smoker[Yes]"]["estimate"]) == pytest.approx(
        2.98, abs=0.01
    )
    smokers = frames("clean")["north"]["smoker"].sum()
    found = fedmerit.check(paths, keep="age", where="smoker == 1")
    assert found["sites"]["north"]["rows"] == 150 - smokers
    found = fedmerit.check(paths, missing="smoker=1", label="outcome")
    assert found["columns"]["smoker"]["categories"] == ["yes"]


@pytest.mark.parametrize(
    ("column", "refusal"), [("smoker", "own-categories"), ("outcome", "bare codes at 'south'")]
)
def test_a_bare_zero_beside_a_zero_labelled_yes_is_not_guessed(column, refusal, tmp_path):
    with pytest.raises(InputError, match=refusal):
        fedmerit.run(coded(tmp_path, column, 0, 1, {0: "Yes", 1: "No"}), **GLM)


@pytest.mark.parametrize("labels", [{0: "Dead", 1: "Alive"}, {0: "Died"}, {1: "Survived"}])
def test_the_labels_of_the_outcome_count_for_bare_codes_too(labels, tmp_path):
    assert ratios(fedmerit.run(coded(tmp_path, "outcome", 0, 1, labels), **GLM, **QUICK)) == ODDS


def test_nor_is_a_bare_one_beside_a_one_labelled_no(tmp_path):
    paths = coded(tmp_path, "outcome", 2, 1, {1: "No", 2: "Yes"})
    with pytest.raises(InputError, match="bare codes at 'south'"):
        fedmerit.run(paths, **GLM, positive=2)
    assert ratios(fedmerit.run(paths, **GLM, **QUICK, recode="south:outcome:1=no,2=yes")) == ODDS


def test_further_header_rows_of_a_registry(tmp_path):
    header, *rows = files("bracketed-missing")[0].read_text().splitlines()
    further = ["age_at_diagnosis,tobacco,weight_kg,status", ",".join(["CDE_ID:2006657"] * 4)]
    (tmp_path / "north.csv").write_text("\n".join([header, *further, *rows]))
    found = fedmerit.check([tmp_path / "north.csv", files("bracketed-missing")[1]], label="outcome")
    assert found["sites"]["north"]["rows"] == 150


def test_a_column_that_cannot_be_read_is_refused_only_where_it_is_used(tmp_path):
    for site, own in changed("clean", visits=pl.concat_list("age", "smoker")).items():
        own.write_parquet(tmp_path / f"{site}.parquet")
    paths = sorted(tmp_path.iterdir())
    with pytest.raises(
        InputError, match=r"Site 'north', file 'north.parquet', column 'visits': .*lists"
    ):
        fedmerit.check(paths, label="outcome")
    assert list(fedmerit.check(paths, label="outcome", drop="visits")["columns"]) == [
        "age",
        "smoker",
    ]
