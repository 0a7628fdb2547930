"""A run stops where its figures would probably be wrong, and only there."""

import numpy as np
import polars as pl
import pytest
from helpers import command, parties, patients, people, warnings_of, write
from typer.testing import CliRunner

import fedmerit
from fedmerit import InputError
from fedmerit.cli.commands import app
from fedmerit.cli.deferred import complete

AGE, EVERY_TENTH = pl.col("age"), pl.int_range(pl.len()) % 10 == 0
QUICK = {"label": "hired", "model": "glm", "measure": "none"}


def three(everywhere=None, **at_b):
    tables = {
        site: people(150, seed).with_columns(**everywhere or {}) for seed, site in enumerate("abc")
    }
    return tables | {"b": tables["b"].with_columns(**at_b)}


def sometimes(value, column):
    return pl.when(EVERY_TENTH).then(pl.lit(value)).otherwise(column)


def stops(tables, **options):
    found = fedmerit.check(tables, **{"label": "hired"} | options)["warnings"]
    return {(own["kind"], own["column"]) for own in found if own["stops"]}


@pytest.mark.parametrize(
    ("tables", "kind", "column"),
    [
        (three(age=AGE * 100), "units", "age"),
        (three(age=AGE / 12), "units", "age"),
        (three(age=AGE * 2.2), "units", "age"),
        (three(skill=pl.col("skill") * 1000), "units", "skill"),
        (
            three({"heat": 37 + pl.col("skill") / 2}, heat=pl.col("heat") * 1.8 + 32),
            "units",
            "heat",
        ),
        (three(age=AGE.cast(pl.String) + "%"), "units", "age"),
        (three() | {"b": people(12, 1).with_columns(age=AGE * 100)}, "units", "age"),
        (three({"old": (AGE > 40) * 1}, old=pl.col("old") + 1), "coding", "old"),
        (three(sex=pl.col("sex").replace({"m": "male", "f": "female"})), "own-categories", "sex"),
        (three(age=sometimes(999, AGE)), "stand-in", "age"),
        (three(age=sometimes(-9, AGE)), "stand-in", "age"),
        (three(age=2020 - AGE), "units", "age"),
        (three(age=-AGE), "units", "age"),
        (three({"old": sometimes(-9, (AGE > 40) * 1)}), "stand-in", "old"),
        (three({"old": sometimes(8, (AGE > 40) * 1)}), "stand-in", "old"),
        (three({"grade": sometimes(9, AGE % 4 + 1)}), "stand-in", "grade"),
        (three({"chol": sometimes(0, 200 + 40 * pl.col("skill"))}), "stand-in", "chol"),
        (three(age=sometimes(300, AGE)), "wild", "age"),
        (three(age=0), "constant-column", "age"),
        (three(hired=sometimes("pending", "hired")), "stand-in", "hired"),
        (three(hired=sometimes("yess", "hired")), "own-class", "hired"),
        (three({"patient_id": pl.int_range(pl.len()) // 3}), "repeating-id", "patient_id"),
        (three() | {"b": people(150, 0).reverse()}, "identical-files", None),
    ],
)
def test_misread_data_stop_a_run_until_they_are_accepted(tables, kind, column):
    entry = f"{kind}:{column}" if column else kind
    assert stops(tables) == {(kind, column)} and not stops(tables, accept=entry)
    with pytest.raises(InputError, match=f"^Nothing was trained.*--accept {entry}\\.$"):
        fedmerit.run(tables, label="hired")


@pytest.mark.parametrize(
    "tables",
    [
        three(age=AGE + 30),
        three(age=AGE // 4 + 60),
        three(age=pl.when(pl.int_range(pl.len()) == 7).then(17500).otherwise(AGE)),
        three(town=pl.col("town") + "-on-sea"),
        three({"gain": sometimes(99999, (pl.int_range(pl.len()) % 10 == 1) * AGE * 100)}),
        three({"fee": sometimes(0, 200 + 40 * pl.col("skill")), "trend": AGE % 3 - 1}),
        three({"leak": pl.col("hired")}),
    ],
)
def test_people_who_differ_and_lone_slips_stop_nothing(tables):
    assert not stops(tables)


@pytest.mark.parametrize("seed", range(3))
def test_skewed_columns_at_many_small_sites_stop_nothing(seed):
    random, rows = np.random.default_rng(seed), 1500
    skewed = {
        "site": random.integers(0, 40, rows),
        "income": random.lognormal(8, 2, rows).round(),
        "claims": random.poisson(0.3, rows),
        "loss": random.lognormal(7, 1, rows).round() * (random.random(rows) < 0.1),
    }
    assert not stops(people(rows, seed).with_columns(**skewed), site_column="site")


def test_the_command_stops_writes_nothing_and_goes_on_when_told(tmp_path):
    study = [*write(tmp_path, three(age=AGE * 100)), "--label", "hired", "--model", "glm"]
    study += ["--pool", "100", "--out", tmp_path / "run"]
    said = command("run", *study, code=2)
    assert (
        "'age' may be in different units" in said
        and "--scale" in said
        and "--accept units:age" in said
    )
    assert not (tmp_path / "run").exists()
    complete(app, words := ["run", *map(str, study), "--accept", "units:AGE"])
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 0 and "but was accepted" in done.output


def test_an_entry_accepts_only_what_it_names():
    tables = three(age=AGE * 100, skill=pl.col("skill") * 1000)
    assert stops(tables, accept=["units:age", "coding"]) == {("units", "skill")}
    assert not stops(tables, accept="units") and not stops(tables, accept="all")
    assert stops(three(), missing="aeg=999") == {("unused-option", None)}
    with pytest.raises(InputError, match="Did you mean 'units'"):
        stops(tables, accept="unit")


def test_masks_cannot_tell_percentages_from_plain_numbers():
    found = stops(three(age=AGE.cast(pl.String) + "%"), secure_aggregation=True)
    assert found == {("units", "age")}


def test_missing_times_stop_a_run_only_if_they_follow_the_outcome():
    def lacking(rows, sizes=(300, 300)):
        months = pl.when(~rows).then("months")
        tables = {f"s{i}": patients(n, i).with_columns(months) for i, n in enumerate(sizes)}
        return stops(tables, label="died", time="months")

    third, censored = pl.int_range(pl.len()) % 3 == 0, pl.col("died") == 0
    assert not lacking(third)
    expected = {("untimed-rows", "months")}
    assert (
        lacking(third & censored)
        == lacking(third & ~censored)
        == lacking(censored, [12] * 6)
        == expected
    )


def test_times_in_other_units_and_events_in_other_words():
    tables = {"a": patients(200, 0), "b": patients(200, 1).with_columns(pl.col("months") * 30.4)}
    assert stops(tables, label="died", time="months") == {("units", "months")}
    tables["b"] = patients(200, 1).with_columns(
        pl.col("died").replace_strict({0: "alive", 1: "dead"})
    )
    assert stops(tables, label="died", time="months", positive=1) >= {("no-events", "died")}


def test_a_vertical_run_stops_too():
    tables = parties(150)
    tables["shop"] = tables["shop"].with_columns(dose=sometimes(-99, "dose"))
    with pytest.raises(InputError, match="--accept stand-in:dose"):
        fedmerit.run(tables, label="outcome", vertical=True, id="id")


def test_an_accepted_stop_stays_in_the_results():
    results = fedmerit.run(three(age=sometimes(999, AGE)), accept="stand-in", **QUICK)
    (found,) = warnings_of(results, "stand-in")
    assert found["caution"] and found["detail"].endswith("but was accepted.")


@pytest.mark.parametrize("term", ["log(age)", "I(age > 40)"])
def test_a_formula_hides_no_fault_of_its_column(term):
    options = {"model": "glm", "formula": f"skill + {term}"}
    assert ("stand-in", "age") in stops(three(age=sometimes(999, AGE)), **options)
    assert ("units", "age") in stops(three(age=AGE * 12), **options)
    assert not stops(three(age=sometimes(999, AGE)), **options, missing="age=999")


def test_positive_must_not_leave_out_one_sites_word_for_the_outcome():
    status = pl.col("hired").replace({"yes": "Default", "no": "Current"})
    tables = three({"hired": status}, hired=sometimes("Charged Off", "hired"))
    assert stops(tables, positive="Default") == {("own-class", "hired")}
    assert not stops(tables, positive="Default,Charged Off")


def test_several_columns_of_times_must_give_each_rows_own():
    months, died = pl.col("months") + 1, pl.col("died") == 1

    def found(time, missing=(), **columns):
        tables = {f"s{i}": patients(200, i).with_columns(**columns).drop("months") for i in (0, 1)}
        return stops(tables, label="died", time=time, missing=missing)

    zeros = {"death": months * died, "seen": months}
    assert found("death,seen", **zeros) == {("times", None)}
    assert not found("death,seen", "death=0", **zeros)
    both = {"death": pl.when(died).then(months), "seen": months - 0.5 * died}
    assert found("seen,death", **both) == {("times", None)} and not found("death,seen", **both)
    assert found("days,weeks", days=both["death"], weeks=months) == {("times", None)}
    assert found("t", t=sometimes(9999, months)) == {("stand-in", "t")}


def test_a_comparison_stops_too():
    with pytest.raises(InputError, match=r"^Nothing was trained.*--accept units:age\.$"):
        fedmerit.compare(three(age=AGE * 100), label="hired", algorithm=["fedavg", "fednova"])


def test_groups_in_other_words_and_lists_of_ticks():
    tables = three(sex=pl.col("sex").replace({"m": "male", "f": "female"}))
    assert stops(tables, sensitive="sex", drop="sex") == {("group-spelling", "sex")}
    tables = three({"signs": pl.Series(["1,3", "2,5", "4"] * 50)})
    assert stops(tables) == {("ticks", "signs")} and not stops(tables, decimal="comma")
