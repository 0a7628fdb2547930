"""Vertical studies: matching people and labels across files, and refusing bad input."""

import polars as pl
import pytest
from helpers import already_read, parties, values

import fedmerit

FRAMES = parties(400)
PARTIES = already_read(FRAMES)
OPTIONS = {"vertical": True, "id": "id", "label": "outcome"}
QUICK = OPTIONS | {"rounds": 3}


def test_order_and_strangers_change_nothing_and_equal_names_stay_apart():
    whole = fedmerit.run(PARTIES, **QUICK)
    shuffled = {
        name: frame.sample(fraction=1, shuffle=True, seed=len(name))
        for name, frame in FRAMES.items()
    }
    shuffled["shop"] = shuffled["shop"].rename({"dose": "age"})
    again = fedmerit.run(dict(reversed(shuffled.items())), **QUICK)
    assert values(again) == pytest.approx(values(whole), abs=1e-5)
    assert again["columns"] == ["bank=age", "shop=age", "telco=ward"]
    partly = fedmerit.run(
        {**FRAMES, "shop": FRAMES["shop"][100:], "telco": FRAMES["telco"][:250]}, **QUICK
    )
    assert partly["vertical"]["people"] == 150 and partly["vertical"]["shared"] == {
        "shop": 300,
        "telco": 250,
    }
    strangers = FRAMES["shop"].with_columns(pl.col("id") + 1000, pl.col("dose") * 1e6)
    padded = fedmerit.run({**PARTIES, "shop": pl.concat([FRAMES["shop"], strangers])}, **QUICK)
    assert values(padded) == values(whole)
    assert "little-overlap" in [warning["kind"] for warning in partly["warnings"]]


@pytest.mark.usefixtures("reused_matching")
def test_several_parties_may_hold_the_label():
    labels = FRAMES["bank"]["outcome"]
    tables = {
        "bank": FRAMES["bank"].with_columns(pl.when(pl.int_range(400) < 300).then("outcome")),
        "shop": FRAMES["shop"].with_columns(
            outcome=pl.when(pl.int_range(400) > 200).then(labels == "yes")
        ),
        "telco": FRAMES["telco"],
    }
    assert values(fedmerit.run(tables, **QUICK)) == pytest.approx(
        values(fedmerit.run(PARTIES, **QUICK))
    )
    tables["shop"] = tables["shop"].with_columns(~pl.col("outcome"))
    with pytest.raises(
        fedmerit.InputError, match="its label differs from another party's for 99 people"
    ):
        fedmerit.run(tables, **QUICK)


def with_ids(party, expression):
    return {**PARTIES, party: FRAMES[party].with_columns(id=expression)}


PADDED = with_ids("shop", pl.col("id").cast(str).str.zfill(3))


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (
            with_ids("shop", pl.col("id") // 2),
            {},
            "Site 'shop'.*line 1, column 'id': '0' is repeated on line 2",
        ),
        (
            with_ids("shop", pl.col("id") + 1000),
            {},
            "no ids in common.*0 with 'shop', 400 with 'telco'",
        ),
        (with_ids("shop", pl.when(pl.col("id") > 0).then("id")), {}, "is no id"),
        (PADDED, {}, "'shop' have leading zeros.*--id-match number"),
        (PARTIES, {"id": "key"}, "Site 'bank'.*no column 'key' for --id"),
        (PARTIES, {"id": None}, "Give --id"),
        (PARTIES, {"label": "result"}, "No party has labels"),
        (PARTIES, {"drop": "dose"}, "'shop' has no column to learn from"),
        (PARTIES, {"drop": "id"}, "Say whose, such as 'bank=id'"),
        (PARTIES, {"algorithm": "afl"}, "afl needs sites with rows of their own"),
        (PARTIES, {"measure": "cosine"}, "cosine needs sites with rows of their own"),
        (PARTIES, {"protocol": "paillier", "model": "mlp"}, "needs a linear model.*--model linear"),
        (PARTIES, {"protocol": "secureml", "batch_size": 8}, "could solve the gradient"),
        (PARTIES, {"holdout": 0.001}, "Change --holdout"),
        (PARTIES, {"vertical": False}, "--id needs --vertical"),
    ],
)
@pytest.mark.usefixtures("reused_matching")
def test_bad_input_is_named_and_leaves_nothing(tables, options, message, tmp_path):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.run(tables, **QUICK | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_leading_zeros_mean_what_the_user_says():
    found = [
        fedmerit.check(PADDED, **OPTIONS, id_match=rule)["people"] for rule in ("number", "text")
    ]
    assert found == [400, 300]
