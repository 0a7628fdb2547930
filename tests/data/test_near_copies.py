"""Rows that repeat others with small changes."""

import csv
import json

import edits
import numpy as np
import polars as pl
import pytest
from helpers import command, run_network, table, warnings_of, write
from problems import sample

import fedmerit
from fedmerit.data.copies import near
from fedmerit.federation.site.learner import Learner

STUDY = {"label": "y", "model": "glm", "measure": "aumann-shapley", "skip_pooled": True}


def tripled(problem="Number", rows=600):
    """Row i is a copy of the rows that are `rows` away."""
    whole = sample(problem, 2 * rows, 0)
    return {"a": whole[:rows], "b": edits.tripled(whole[rows:], np.random.default_rng(0))}


def found_at_b(tables, **options):
    return fedmerit.check(tables, label="y", **options)["copies"].get("b", [])


@pytest.mark.parametrize("problem", ["Adult", "Number", "Three classes"])
def test_check_names_the_right_lines(problem):
    pairs = np.array(found_at_b(tripled(problem)))
    assert 1100 < len(pairs) < 1260
    assert ((pairs[:, 0] - pairs[:, 1]) % 600 == 0).mean() > 0.9


def test_copies_show_in_a_number_with_little_noise():
    x = np.random.default_rng(0).normal(size=(2000, 6))
    whole = pl.DataFrame(x[:, 1:]).with_columns(y=x[:, 1:].sum(axis=1) + 0.2 * x[:, 0])
    tables = {"a": whole[:1000], "b": edits.tripled(whole[1000:], np.random.default_rng(0))}
    assert len(found_at_b(tables)) == pytest.approx(2000, abs=100)


def test_the_order_of_rows_changes_nothing():
    tables = tripled()
    turned = tables | {"b": tables["b"].reverse()}
    counts = [
        run_network(own, **STUDY)["valuation"]["sites"]["b"]["counted"] for own in (tables, turned)
    ]
    assert counts[0] == counts[1]


def test_a_table_larger_than_one_block_loses_few(monkeypatch):
    monkeypatch.setattr(near, "_BLOCK", 500)
    assert len(found_at_b(tripled())) == pytest.approx(1200, abs=60)


def test_a_rare_class_drawn_a_hundred_times_counts_about_once():
    whole = sample("Weak signal", 12_000, 0)
    own = pl.concat([whole.filter(~pl.col("y"))[:2970], whole.filter("y")[:30]])
    tables = {"a": whole[-2000:], "b": edits.oversampled(own, np.random.default_rng(0))}
    counted = run_network(tables, **STUDY, harmful="keep")["valuation"]["sites"]["b"]["counted"]
    assert 2200 < counted < 3400


@pytest.mark.parametrize("rows", [300, 3000])
@pytest.mark.parametrize(
    "label",
    [
        pl.col("outcome"),
        pl.col("dose") > 5,
        pl.col("dose") * pl.col("age"),
        (pl.col("dose") * 2).sin(),
    ],
)
def test_close_rows_of_an_honest_table_are_no_copies_even_if_the_label_has_no_noise(rows, label):
    tables = {
        s: table(rows, seed).with_columns(y=label).drop("outcome") for seed, s in enumerate("ab")
    }
    assert not warnings_of(fedmerit.check(tables, label="y"), "copied-rows")


@pytest.mark.parametrize("holdout", [0.3, 0])
def test_copies_stay_on_one_side_and_in_one_fold(holdout, monkeypatch):
    learners, ready = {}, Learner.ready
    monkeypatch.setattr(
        Learner, "ready", lambda own: learners.update({own.name: own}) or ready(own)
    )
    run_network(tripled(), **STUDY, holdout=holdout)
    training, held = (learners["b"].rows(side) for side in ("training", "validation"))
    # The last column has no noise, and tells the originals.
    if holdout:
        assert len(np.intersect1d(training.numbers[:, -1], held.numbers[:, -1])) < 10
        assert len(held) == pytest.approx(540, rel=0.2)
    else:
        assert len({*zip(training.numbers[:, -1], training.folds, strict=True)}) < 615


def test_copies_no_longer_flatter_the_score():
    noise = {
        s: own.with_columns(pl.col("y").shuffle(0))
        for s, own in tripled("Weak signal", 300).items()
    }
    noise["b"] = edits.jittered(
        pl.concat([noise["a"].with_columns(pl.col("column_5") * -1)] * 6), np.random.default_rng(0)
    )
    results = run_network(noise, **STUDY | {"model": "trees", "measure": "none"})
    assert results["sites"]["b"]["utility_alone"] < 0.65


def test_a_persons_copy_under_another_id_counts_once():
    tables = {s: own.with_row_index("id") for s, own in tripled().items()}
    results = run_network(tables, **STUDY, person="id")
    assert results["valuation"]["sites"]["b"]["counted"] == pytest.approx(600, rel=0.05)


def test_the_command_lists_them_in_a_new_file(tmp_path):
    files, listed = write(tmp_path, tripled()), tmp_path / "copies.csv"
    printed = command("check", *files, "--label", "y", "--copies", listed)
    rows = list(csv.DictReader(listed.open()))
    assert f"{len(rows):,} rows repeat others" in printed and {row["site"] for row in rows} == {"b"}
    assert min(int(row["repeats_line"]) for row in rows) == 2


def test_only_the_site_learns_which_rows_they_are(link, tmp_path):
    link.save(tripled())
    results = link.run(**STUDY, pool=100, out=tmp_path / "run", keep_replies=tmp_path / "kept")
    own = results["valuation"]["sites"]["b"]
    assert len((link.folder / "b/copies.csv").read_text().splitlines()) == 1 + own["near_copies"]
    assert not (link.folder / "a/copies.csv").exists()
    for path in (tmp_path / "kept").glob("*-prepare.npz"):
        assert json.loads(str(np.load(path)["fields"]))["copies"] == []
    assert "exactly or nearly" in (tmp_path / "run/statements/2-b.html").read_text()
