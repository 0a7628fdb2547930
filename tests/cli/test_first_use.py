"""Mistakes that a newcomer makes, and that would otherwise end in a confident wrong number."""

import polars as pl
import pytest
from helpers import command, parties, run_network, sites, table, values, warnings_of, write

import fedmerit
from fedmerit import InputError

OPTIONS = {"label": "outcome", "rounds": 2}


def test_a_spelling_that_positive_forgets_is_refused():
    tables = sites()
    tables["c"] = tables["c"].with_columns(
        pl.col("outcome").replace({"yes": "Present", "no": "Absent"})
    )
    with pytest.raises(InputError, match=r"Site 'c' writes the label .* names neither"):
        fedmerit.check(tables, label="outcome", positive="yes")
    found = fedmerit.check(tables, label="outcome", positive="yes,Present")
    assert list(found["classes"]) == ["Absent|no", "Present|yes"]
    insisted = fedmerit.check(tables, label="outcome", positive="yes", task="binary")
    assert warnings_of(insisted, "one-class")


def test_classes_take_their_spellings_from_one_site():
    few = pl.DataFrame({"x": range(100), "y": ["0"] * 90 + ["1"] * 10})
    many = pl.DataFrame({"x": range(99), "y": ["negative"] * 9 + ["positive"] * 90})
    found = fedmerit.check({"a": few, "b": many}, label="y", numeric="x")
    assert list(found["classes"]) == ["0", "1"]


def test_a_graded_label_that_one_site_gives_as_yes_or_no_is_pointed_out():
    tables = {
        name: own.with_columns(outcome=pl.int_range(len(own)) % (2 if name == "c" else 4))
        for name, own in sites().items()
    }
    (warning,) = warnings_of(fedmerit.check(tables, label="outcome"), "coarse-label")
    assert warning["site"] == "c" and "--positive 1,2,3" in warning["detail"]


def test_a_missing_code_can_belong_to_one_column():
    zeroed = pl.when(pl.int_range(200) < 50).then(0).otherwise(pl.col("age", "dose")).name.keep()
    tables = {name: own.with_columns(zeroed) for name, own in sites((200, 200)).items()}
    found = fedmerit.check(tables, label="outcome", missing="Age=0")["columns"]
    assert (found["age"]["gaps"], found["dose"]["gaps"]) == (True, False)
    assert found["age"]["mean"] == pytest.approx(
        pl.concat(t[50:] for t in tables.values())["age"].mean()
    )


def test_a_missing_code_for_a_mistyped_column_draws_a_caution():
    across = fedmerit.check(sites(), label="outcome", missing=["agee=0", "dose=0"])
    along = fedmerit.check(parties(100), label="outcome", missing="agee=0", vertical=True, id="id")
    for found in (across, along):
        (caution,) = (own for own in warnings_of(found, "unused-option") if own["stops"])
        assert "'0' still counts as a value. Did you mean 'age'?" in caution["detail"]


def test_forgetting_vertical_is_noticed():
    tables = parties(100)
    with pytest.raises(InputError, match="give --vertical"):
        fedmerit.check(tables, label="outcome")
    labelled = {n: own.with_columns(tables["bank"]["outcome"]) for n, own in tables.items()}
    with pytest.raises(InputError, match=r"3 are at one site only.*give --vertical"):
        run_network(labelled, **OPTIONS)


@pytest.mark.slow
def test_parties_may_name_their_id_columns_differently(tmp_path):
    tables, options = parties(100), OPTIONS | {"vertical": True}
    renamed = tables | {"shop": tables["shop"].rename({"id": "Client No"})}
    with pytest.raises(InputError, match="add --id 'shop=COLUMN'"):
        run_network(renamed, **options, id="id")
    found = run_network(renamed, **options, id=["id", "shop=Client No"], out=tmp_path / "a")
    assert values(found) == values(run_network(tables, **options, id="id", out=tmp_path / "b"))
    assert fedmerit.predict(tmp_path / "a", renamed).equals(
        fedmerit.predict(tmp_path / "b", tables)
    )
    assert not warnings_of(found, "leak")


def test_a_party_with_a_copy_of_the_label_draws_a_caution():
    tables = parties(400)
    tables["shop"] = tables["shop"].with_columns(result=tables["bank"]["outcome"])
    found = fedmerit.run(tables, label="outcome", vertical=True, id="id", rounds=5)
    assert [warning["site"] for warning in warnings_of(found, "leak")] == ["shop"]
    assert "'bank'" in warnings_of(found, "labels-unpaid")[0]["detail"]


def test_only_the_score_of_a_small_site_is_called_vague():
    noisy = sites((2000, 80))
    found = run_network(noisy, **OPTIONS, plant="b=label-noise:0.4")
    assert "at 'b' are uncertain" in warnings_of(found, "vague-score")[0]["detail"]


@pytest.mark.slow
def test_a_later_payment_on_another_measure_leads_the_report(tmp_path):
    run_network(sites(), **OPTIONS, pool="50,000.00", out=tmp_path)
    output = command("pay", tmp_path, "--measure", "loo")
    assert "on loo: 50,000.00 is paid" in output and "mostly noise" in output
    assert '#the-measures">Leave-one-out' in (tmp_path / "report.html").read_text()
    assert "which this one revises" in (tmp_path / "statements" / "1-a.html").read_text()
    with pytest.raises(InputError, match="cut short"):
        fedmerit.verify(tmp_path, digest=fedmerit.verify(tmp_path)[:8])


def test_predictions_for_empty_and_outlandish_rows_come_with_a_warning(tmp_path):
    run_network(sites(), **OPTIONS, out=tmp_path / "run")
    odd = pl.DataFrame({"age": [None, 950], "dose": [None, 5.0], "ward": [None, "icu"]})
    (file,) = write(tmp_path, {"new": pl.concat([odd, table(5, 0).drop("outcome")])})
    with pytest.warns(UserWarning) as caught:
        fedmerit.predict(tmp_path / "run", file)
    far, empty = (str(warning.message) for warning in caught)
    assert "'age'" in far and "line 3" in far and "no value" in empty and "line 2" in empty
    with pytest.raises(InputError, match="written as CSV"):
        fedmerit.predict(tmp_path / "run", file, out=tmp_path / "new.xlsx")
