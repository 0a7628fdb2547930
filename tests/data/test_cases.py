"""Made-up exports that were once misread, each with its right result."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, run_network

import fedmerit
from fedmerit import InputError

CASES = ROOT / "tests" / "cases"


def files(case, *names):
    return sorted(path for name in names or ["*"] for path in (CASES / case).glob(name))


def check(case, *names, **options):
    return fedmerit.check(files(case, *names), **{"label": "outcome"} | options)


def said(found, *words):
    """The one caution that has all these words."""
    (detail,) = (
        w["detail"]
        for w in found["warnings"]
        if w["caution"] and all(x in w["detail"] for x in words)
    )
    return detail


def mean(found, column):
    return pytest.approx(found["columns"][column]["mean"], abs=0.006, rel=1e-6)


def is_quiet(found):
    return not [w["detail"] for w in found["warnings"] if w["caution"]]


def test_repeat_visits_are_noticed_and_earn_nothing_once_named():
    assert said(check("repeat-visits"), "'patient_id'", "'east'", "--person")
    results = fedmerit.run(
        files("repeat-visits"), label="outcome", person="patient_id", model="linear"
    )
    shares = {
        site: own["share"] for site, own in results["contributions"][results["measure"]].items()
    }
    assert min(shares, key=shares.get) == "east"
    # By chance, the AUROC of twelve held-out people has a standard deviation of 0.17.
    assert results["sites"]["east"]["utility_alone"] < 0.5 + 2 * 0.17


@pytest.mark.parametrize(
    ("case", "missing", "means"),
    [
        ("code-999", ["weight=999", "glucose=-99", "height=9999"], [78.18, 98.82, 169.29]),
        ("age-as-300", ["age=300"], [58.82]),
        ("placeholder-date", ["admitted=1900-01-01", "admitted=9999-12-31"], [18992.1, 18992.1]),
    ],
)
def test_a_stand_in_is_named_with_the_option_that_makes_it_missing(case, missing, means):
    before, after = check(case), check(case, missing=missing)
    for entry, expected in zip(missing, means, strict=True):
        assert said(before, f"--missing {entry}")
        assert after["columns"][entry.partition("=")[0]]["mean"] == pytest.approx(
            expected, abs=0.006, rel=3e-6
        )
    assert is_quiet(after)


@cache
def with_north(name, seed):
    north, south = files("one-wild-value", name, "south.csv")
    options = {"label": "outcome", "measure": "aumann-shapley", "seed": seed}
    return run_network({"north": north, "south": south}, **options)


@pytest.mark.parametrize("north", ["north.csv", "north-1e9.csv"])
def test_one_wild_value_is_named_and_costs_neither_the_model_nor_the_site(north):
    # With 100 rows a site, the folds alone move a share by several points.
    runs = [[with_north(name, seed) for seed in range(3)] for name in (north, "north-correct.csv")]
    (wild, *_), (right, *_) = runs
    assert said(wild, "'height'", "'north', line 13", "--missing") and "units" not in str(
        wild["warnings"]
    )
    assert wild["model"]["auroc"] == pytest.approx(right["model"]["auroc"], abs=0.03)
    shares = [
        sum(r["contributions"]["aumann-shapley"]["north"]["share"] for r in own) / 3 for own in runs
    ]
    assert shares[0] == pytest.approx(shares[1], abs=0.05)


@pytest.mark.parametrize("options", [{}, {"categorical": "diagnosis"}])
def test_leading_zeros_tell_codes_apart(options):
    found = check("icd-leading-zeros", **options)["columns"]["diagnosis"]
    assert found["categories"] == ["0010", "008.45", "042", "10", "250.00", "42"]


def test_codes_with_letters_and_lists_of_ticks():
    found = check("mixed-code-columns")
    codes = found["columns"]["diagnosis"]["categories"]
    assert (
        len(codes) == 13
        and {"v45", "e11.9"} <= set(codes)
        and said(found, "'diagnosis'", "as codes")
    )
    assert said(check("multi-select-as-decimal"), "'symptoms'", "2,5", "--categorical", "--decimal")
    assert is_quiet(check("multi-select-as-decimal", decimal="comma"))


def test_one_cell_does_not_change_how_the_others_are_read():
    with pytest.raises(InputError, match=r"line 9, column 'creatinine': '2,5'.*--decimal"):
        check("stray-comma", "north.csv", "south.csv")
    assert (
        mean(check("stray-comma", "north-other*", "south.csv", drop="symptoms"), "creatinine")
        == 1.972
    )
    treatment = check("one-unknown-cell", "north.csv", "south.csv")["columns"]["treatment"]
    assert (len(treatment["categories"]), treatment["gaps"]) == (3, False)


def test_namibia_can_be_kept(tmp_path):
    assert said(
        check("na-is-a-category", categorical="country"), "'NA'", "--not-missing country=NA"
    )
    north, south = files("na-is-a-category")
    options = {"label": "outcome", "model": "glm", "measure": "none", "set": "penalty=1"}
    results = run_network([north, south], not_missing="country=NA", out=tmp_path / "run", **options)
    assert check("na-is-a-category", not_missing="country=NA")["columns"]["country"] == {
        "kind": "category", "categories": ["bw", "na", "za"], "gaps": True,
    }  # fmt: skip
    new = pl.DataFrame({"age": [50, 50], "country": ["NA", ""]})
    assert fedmerit.predict(results.folder, new)["score"].n_unique() == 2


@pytest.mark.parametrize(
    ("name", "word", "yes"),
    [("unk", "unk", "yes"), ("not-known", "not known", "yes"), ("9", "9", "1")],
)
def test_an_unknown_label_is_named(name, word, yes):
    for positive in (None, yes):
        assert said(
            check("unk-in-label", f"*-{name}.csv", positive=positive),
            f"outcome={word}",
            "--missing",
        )
    found = check("unk-in-label", f"*-{name}.csv", missing=f"outcome={word}")
    assert (found["task"], sum(found["classes"].values())) == ("binary", 50)


def test_grades_and_sites_with_different_classes():
    found = check("grade-as-classes", label="grade")
    assert said(found, "'grade'") == said(found, "--task regression")
    assert check("class-subsets", label="species")["classes"] == {
        "finch": 40,
        "robin": 10,
        "wren": 10,
    }
    coded = {
        site: pl.DataFrame({"x": np.arange(20) % 7, "y": np.arange(20) % 2 + i})
        for i, site in enumerate("ab")
    }
    with pytest.raises(InputError, match="written differently"):
        fedmerit.check(coded, label="y")


def test_a_column_that_only_the_dead_have_is_a_leak():
    found = check("missed-leak", label="died")
    assert said(found, "'date_of_death' may leak", "--drop") and said(
        found, "'cause_of_death' may leak", "--drop"
    )


def test_the_layouts_of_redcap_and_qualtrics():
    found = check("redcap-repeating-rows")
    assert said(
        found,
        "'north.csv'",
        "'redcap_repeat_instrument'",
        "'systolic'",
        "one row for each 'record_id'",
    )
    survey = check("qualtrics-header-rows", label="Q3")
    assert said(survey, "'north.csv'", "Line 2 and 3") and survey["classes"] == {
        "No": 22,
        "Yes": 18,
    }
    assert {own["rows"] for one in (found, survey) for own in one["sites"].values()} == {20}


def test_what_is_left_out_is_said():
    assert said(check("mean-omits-small-site"), "'lactate'", "--min-count", "those of the others")
    assert mean(check("mean-omits-small-site", min_count=4), "lactate") == 2.746
    found = check("blank-site-cell", site_column="hospital")
    assert said(found, "'hospital'", "line 22", "One row")
    assert {site: own["rows"] for site, own in found["sites"].items()} == {"north": 20, "south": 20}


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [("over", "age", 59.5), ("plus", "age", 59.55), ("under", "crp", 14.4225)],
)
def test_a_bound_is_read_as_its_number(name, column, expected):
    found = check("age-over-89", f"north-{name}.csv", "south.csv")
    assert mean(found, column) == expected and said(found, f"'{column}'", "bound")


def test_two_digit_years_need_their_century():
    with pytest.raises(InputError, match="--century"):
        check("two-digit-years", dates="day-first")
    for century in ("1900", "born=1946"):
        assert mean(check("two-digit-years", dates="day-first", century=century), "born") == 302.475


def test_merged_cells_and_durations_in_a_workbook():
    assert not check("merged-cells")["columns"]["ward"]["gaps"]
    found = check("excel-durations")
    assert found["columns"]["wait"]["kind"] == "number" and mean(found, "wait") == 53845.5


@pytest.mark.parametrize("kind", ["dta", "sav", "xpt", "csv"])
def test_stata_spss_and_sas(kind):
    found = check("stata-spss-sas", f"north.{kind}", "south.csv")
    assert found["sites"]["north"]["rows"] == 20
    assert found["columns"]["weight"]["gaps"] and mean(found, "weight") == 79.508


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("cp1250", "cp1250"), ("cp1251", None), ("shift-jis", "cp932"), ("gb18030", "gb18030")],
)
def test_legacy_encodings_match_or_are_named(name, encoding):
    found = check("legacy-encodings", f"*-{name}.csv")
    assert said(found, "encoding was guessed")
    # A word or two among digits tell a detector little, but the other site's spelling does.
    if encoding:
        assert said(found, "'sex'", f"--encoding north-{name}={encoding}")
        found = check("legacy-encodings", f"*-{name}.csv", encoding=f"north-{name}={encoding}")
    assert len(found["columns"]["sex"]["categories"]) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nul", "'visits': .* Correct the cell"),
        ("time", "'seen': '2020-01-01 99:99' .*--missing"),
        ("month", "'seen': '3 marbles 2020' .*--missing"),
    ],
)
def test_a_slip_is_refused_by_its_line(name, message):
    with pytest.raises(InputError, match=f"line 7, column {message}"):
        check("reader-slips", f"north-{name}.csv", "south.csv")


def test_a_patient_called_sum_is_kept():
    assert (
        check("reader-slips", "north-sum.csv", "south.csv", drop="surname")["sites"]["north-sum"][
            "rows"
        ]
        == 20
    )
