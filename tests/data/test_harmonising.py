"""Names, codes and units that differ between sites, matched without editing a file."""

import polars as pl
import pytest
from cohorts import cohorts, column, fitted
from helpers import command, warnings_of, write

import fedmerit
from fedmerit import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
CLEAN = {
    site: own.select(
        "age",
        "sick",
        sex=pl.when(pl.col("w") < 3).then(pl.lit("M")).otherwise(pl.lit("F")),
        glucose="dose",
    )
    for site, own in cohorts().items()
}
MESSY = CLEAN | {
    "s1": CLEAN["s1"].select("age", "sick", "glucose", gender=1 + (pl.col("sex") == "F")),
    "s2": CLEAN["s2"].select("age", "sex", ill="sick", glc=pl.col("glucose") * 18.016),
}
CHANGES = {
    "rename": ["s1:gender=sex", "s2:ill=sick", "s2:glc=glucose"],
    "recode": "s1:sex:1=M,2=F",
    "scale": "s2:glucose=1/18.016",
}


def fit(tables, **options):
    return fitted(tables, "logistic", "age + sex + glucose", **options)


def assert_as_clean(results):
    for field in ("estimate", "se"):
        assert column(results, field) == pytest.approx(column(fit(CLEAN), field), rel=1e-9)


@pytest.mark.parametrize(
    "changes",
    [
        CHANGES,
        {
            "rename": ["gender=sex", "ill=sick", "glc=glucose"],
            "recode": "gender:1=M,2=F",
            "scale": "glc=1/18.016",
        },
        {
            "rename": {"s1": {"gender": "sex"}, "s2": {"ill": "sick", "glc": "glucose"}},
            "recode": {"s1": {"sex": {1: "M", 2: "F"}}},
            "scale": {"s2": {"glucose": 1 / 18.016}},
        },
    ],
)
def test_the_fit_is_that_of_files_that_agree(changes):
    assert_as_clean(fit(MESSY, **changes))


def test_codes_and_names_can_swap():
    swapped = CLEAN["s1"].select(age="glucose", glucose="age", sex="sex", sick=1 - pl.col("sick"))
    changes = {"rename": ["s1:age=glucose", "s1:glucose=age"], "recode": "s1:sick:0=1,1=0"}
    assert_as_clean(fit(CLEAN | {"s1": swapped}, **changes))


def test_one_file_that_is_split_by_site():
    parts = CLEAN | {"s2": CLEAN["s2"].with_columns(pl.col("glucose") * 10)}
    whole = pl.concat(own.with_columns(ward=pl.lit(site)) for site, own in parts.items())
    assert_as_clean(fit(whole, site_column="ward", scale="s2:glucose=0.1"))
    assert fit(whole, site_column="ward", where="ward != 's2'")["sites"].keys() == {"s0", "s1"}


@pytest.mark.parametrize("missing", ["s1:age=60", "s1:60"])
def test_a_missing_code_for_one_site(missing):
    results = fit(CLEAN, missing=missing)
    assert results["missing"]["sites"] == {"s0": 0, "s1": (CLEAN["s1"]["age"] == 60).sum(), "s2": 0}
    assert not warnings_of(results, "unused-option")


def test_a_missing_code_goes_by_the_new_name_too_and_is_not_scaled():
    tables = MESSY | {
        "s2": MESSY["s2"].with_columns(
            glc=pl.when(pl.int_range(pl.len()) < 20).then(999).otherwise("glc")
        )
    }
    assert fit(tables, **CHANGES, missing="glucose=999")["missing"]["sites"]["s2"] == 20


def test_column_names_for_the_one_file_without_a_header(tmp_path):
    files = write(tmp_path, CLEAN)
    CLEAN["s1"].write_csv(files[1], include_header=False)
    assert_as_clean(fit(files, columns="s1:age,sick,sex,glucose"))


def test_only_some_sites_have_the_person_column():
    twice = pl.concat([CLEAN["s0"].with_row_index("id")] * 2)
    results = fit(CLEAN | {"s0": twice}, person="id")
    assert results["fit"]["people"] == 900 and results["fit"]["rows"] == 1300
    assert "'s1', 's2'" in warnings_of(results, "no-person")[0]["detail"]
    with pytest.raises(InputError, match="No site has the column 'id' given to --person"):
        fit(CLEAN, person="id")


def test_predict_reads_a_sites_file_as_the_run_did(tmp_path):
    fit(MESSY, **CHANGES, out=tmp_path)
    for site in ("s1", "s2"):
        expected = fedmerit.predict(tmp_path, CLEAN[site])["score"].to_numpy()
        assert fedmerit.predict(tmp_path, MESSY[site], site=site)[
            "score"
        ].to_numpy() == pytest.approx(expected)


def test_check_proposes_what_makes_them_agree_and_applies_none():
    found = fedmerit.check(MESSY)
    assert {(own["option"], own["entry"]) for own in found["proposals"]} == {
        (option, entry)
        for option, own in CHANGES.items()
        for entry in ([own] if isinstance(own, str) else own)
    }
    assert "gender" not in found["columns"] and found["columns"]["glucose"]["gaps"]
    assert fedmerit.check(MESSY, **CHANGES)["proposals"] == fedmerit.check(CLEAN)["proposals"] == []


def test_the_command_proposes_even_where_the_label_is_not_found(tmp_path):
    assert "--rename s2:ill=sick" in command(
        "check", *write(tmp_path, MESSY), "--label", "sick", code=2
    )


def test_a_private_study_is_harmonised_and_filtered_too():
    tables = {site: pl.concat([own] * 5) for site, own in MESSY.items()}
    results = fedmerit.run(
        tables, label="sick", model="glm", epsilon=50, where="age >= 60", **CHANGES
    )
    assert set(results["columns"]) == {"age", "sex", "glucose"}
    rows = sum(own["rows_train"] + own["rows_validation"] for own in results["sites"].values())
    assert rows == pytest.approx(sum((own["age"] >= 60).sum() for own in tables.values()), rel=0.05)
