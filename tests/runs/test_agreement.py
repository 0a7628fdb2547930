"""The treatment of sites whose tables differ."""

import polars as pl
import pytest
from helpers import run_network, sites, table, values, warnings_of, write

import fedmerit


def check(tables, **options):
    return fedmerit.check(tables, label="outcome", **options)


def changed(site, *expressions, task="binary", **named):
    tables = sites(task=task)
    return tables | {site: tables[site].with_columns(*expressions, **named)}


def everywhere(**columns):
    return {site: frame.with_columns(**columns) for site, frame in sites().items()}


def test_the_schema_has_the_pooled_moments_and_clean_sites_draw_no_warning():
    found, pooled = check(sites()), pl.concat(sites().values())
    assert found["columns"]["dose"]["mean"] == pytest.approx(pooled["dose"].mean())
    assert found["columns"]["dose"]["deviation"] == pytest.approx(pooled["dose"].std(ddof=0))
    assert found["warnings"] == []


def test_a_messy_site_gives_the_clean_result(tmp_path):
    tables = sites()
    paths = write(tmp_path, tables)
    clean = run_network(paths, label="outcome", rounds=2)
    messy = tables["b"].select(
        (pl.col("outcome") == "yes").alias(" OUTCOME"),
        pl.col("ward").str.to_uppercase().str.replace(" ", "_").alias("Ward"),
        pl.col("age").cast(pl.Float64),
        "dose",
        extra=1,
    )
    text = "Export\n\n" + messy.write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
    paths[1].write_bytes(text.encode("utf-16"))
    assert run_network(paths, label="outcome", rounds=2)["contributions"] == clean["contributions"]
    joined = pl.concat(frame.with_columns(centre=pl.lit(site)) for site, frame in tables.items())
    assert values(run_network(joined, site_column="centre", label="outcome", rounds=2)) == values(
        clean
    )


def test_categories_are_united_and_a_sites_own_are_reported():
    found = check(changed("c", pl.col("ward").replace("icu", "intensive care")))
    assert found["columns"]["ward"]["categories"] == [
        "east wing",
        "icu",
        "intensive care",
        "surgery",
    ]
    assert warnings_of(found, "own-categories")[0]["site"] == "c"


def test_a_column_absent_at_one_site_counts_as_missing():
    tables = sites()
    tables["b"] = tables["b"].drop("dose", "ward")
    results = run_network(tables, label="outcome", rounds=2)
    assert results["columns"] == ["age", "dose", "ward"]
    assert [(w["site"], w["column"]) for w in warnings_of(results, "absent-column")] == [
        ("b", "dose"),
        ("b", "ward"),
    ]


def test_identifiers_and_free_text_are_left_out_unless_kept():
    row = pl.int_range(pl.len())
    tables = everywhere(
        patient_id=row.shuffle(1) * 7, line=row, note=pl.format("seen on day {}", row)
    )
    found = check(tables)
    assert list(found["columns"]) == ["age", "dose", "ward"]
    assert {w["column"] for w in warnings_of(found, "left-out")} == {"patient_id", "line", "note"}
    assert "line" in check(tables, numeric="line")["columns"]


@pytest.mark.parametrize("word", [None, "?", "unknown"])
def test_rows_without_a_label_are_counted_and_left_out(word):
    found = check(
        changed("a", outcome=pl.when(pl.int_range(200) < 7).then(pl.lit(word)).otherwise("outcome"))
    )
    assert (found["sites"]["a"]["rows"], found["sites"]["a"]["rows_unlabelled"]) == (193, 7)
    assert warnings_of(found, "unlabelled-rows")[0]["site"] == "a"


def test_none_is_a_class_among_words():
    tables = sites(task="multiclass")
    tables = {
        site: frame.with_columns(pl.col("outcome").replace("low", "None"))
        for site, frame in tables.items()
    }
    assert list(check(tables)["classes"]) == ["high", "mid", "None"]


@pytest.mark.parametrize(
    "converted", [pl.col("dose") * 2.2, pl.col("dose") / 1000, pl.col("dose") * 1.8 + 32]
)
def test_other_units_are_reported(converted):
    (warning,) = warnings_of(check(changed("b", converted)), "units")
    assert (warning["site"], warning["column"]) == ("b", "dose")


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_copy_of_the_label_is_reported_as_a_leak(task):
    tables = {site: frame.with_columns(later="outcome") for site, frame in sites(task=task).items()}
    assert [warning["column"] for warning in warnings_of(check(tables), "leak")] == ["later"]


def test_a_word_among_measurements_is_refused_until_it_is_named():
    tables = changed(
        "b", dose=pl.when(pl.int_range(150) == 4).then(pl.lit("trace")).otherwise("dose")
    )
    with pytest.raises(
        fedmerit.InputError, match=r"Site 'b'.*line 5, column 'dose': 'trace'.*--missing"
    ):
        check(tables)
    assert check(tables, missing="trace")["columns"]["dose"]["gaps"]


@pytest.mark.parametrize("codes", [("healthy", "sick"), ("1", "2")])
def test_a_label_in_another_code_is_refused(codes):
    tables = changed("c", pl.col("outcome").replace(["no", "yes"], list(codes)))
    with pytest.raises(fedmerit.InputError, match="written differently"):
        check(tables)


def test_positive_joins_spellings_and_must_name_a_class():
    tables = changed("c", pl.col("outcome").replace(["no", "yes"], ["healthy", "sick"]))
    assert list(check(tables, positive="YES,sick")["classes"]) == ["healthy|no", "sick|yes"]
    with pytest.raises(fedmerit.InputError, match="Did you mean 'sick'"):
        check(tables, positive="yes,sik")


def test_files_with_one_stem_are_told_apart(tmp_path):
    paths = [write(tmp_path / ward, {"data": table(60, 0)})[0] for ward in ("north", "south")]
    found = check(paths)
    assert list(found["sites"]) == ["north/data", "south/data"]
    assert warnings_of(found, "identical-files")
    with pytest.raises(fedmerit.InputError, match="given twice"):
        check([paths[0], paths[0]])


def test_too_many_categories_are_refused():
    big = table(30_000, 0).with_columns(code=pl.format("c{}", pl.int_range(pl.len()) % 6000))
    with pytest.raises(fedmerit.InputError, match=r"column 'code'.*limit is 5,000.*--drop"):
        check({"a": big, "b": big})


def test_yes_and_no_match_even_beside_a_stray_word():
    coded = (
        pl.when(pl.int_range(150) < 3)
        .then(pl.lit("pending"))
        .otherwise((pl.col("outcome") == "yes").cast(pl.Int8))
    )
    found = check(changed("b", outcome=coded), positive="Yes")
    assert list(found["classes"]) == ["0|pending", "1"]


def test_a_class_that_the_file_also_uses_for_missing_is_refused():
    tables = changed("a", pl.col("outcome").replace("low", "None"), task="multiclass")
    tables["a"] = tables["a"].with_columns(
        dose=pl.when(pl.int_range(200) < 3).then(pl.lit("None")).otherwise("dose")
    )
    with pytest.raises(fedmerit.InputError, match="'None' may be a class or a missing value"):
        check(tables)


def test_codes_case_and_large_identifiers_are_reported():
    row = pl.int_range(pl.len())
    tables = everywhere(
        sex=row % 2,
        gene=pl.lit(["AA", "Aa", "B"]).list.get(row % 3),
        account=row.shuffle(0) * 7919 + 10**8,
    )
    tables["b"] = tables["b"].with_columns(pl.col("sex") + 1)
    found = {(warning["kind"], warning["column"]) for warning in check(tables)["warnings"]}
    assert found >= {("coding", "sex"), ("merged-case", "gene"), ("identifier", "account")}


def test_the_validation_file_is_compared_with_the_sites():
    other = table(300, 9).with_columns(pl.col("dose") * 1000, pl.col("ward") + " unit")
    found = {(w["kind"], w["site"]) for w in check(sites(), validation=other)["warnings"]}
    assert found == {("units", "(validation)"), ("own-categories", "(validation)")}
    assert warnings_of(check(sites(), validation=sites()["b"].reverse()), "identical-files")
    with pytest.raises(fedmerit.InputError, match="is not in 'mg'"):
        check(
            everywhere(dose=pl.format("{} mg", "dose")),
            validation=other.with_columns(dose=pl.format("{} g", "dose")),
        )
