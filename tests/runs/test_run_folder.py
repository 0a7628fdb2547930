"""Verifying a finished run, predicting from it, and opening stored ones."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from helpers import ALL_MEASURES, ROOT, sites, table, write

import fedmerit
from fedmerit.runs.ledger import records as hash_chain
from fedmerit.runs.ledger.records import Seal

FILES = [
    "contributions.csv", "ledger.jsonl", "model.safetensors", "report.html", "results.json",
    "schema.json", "study.json",
]  # fmt: skip
STORED = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return fedmerit.run(sites(), label="outcome", rounds=5, measure=ALL_MEASURES, out=out).folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_the_folder_holds_the_documented_files(folder):
    assert sorted(path.name for path in folder.glob("[!.]*")) == FILES


@pytest.mark.parametrize("name", FILES)
def test_any_edit_fails_verification(folder, name):
    path, random = folder / name, np.random.default_rng(0)
    original = path.read_bytes()
    edits = [original + b"\n", original[:-1], b"", b"".join(original.splitlines(True)[:-1])]
    for place in random.integers(len(original), size=4):
        edits.append(original[:place] + bytes([original[place] ^ 1]) + original[place + 1 :])
    for edited in edits:
        path.write_bytes(edited)
        with pytest.raises(fedmerit.RunError):
            fedmerit.verify(folder)
    path.unlink()
    with pytest.raises(fedmerit.RunError):
        fedmerit.verify(folder)
    path.write_bytes(original)
    assert len(fedmerit.verify(folder)) == 64


def test_a_resealed_result_must_still_follow_from_the_scores(folder):
    results = json.loads((folder / "results.json").read_text())
    results["contributions"]["shapley"]["b"]["value"] += 1e-6
    (folder / "results.json").write_text(json.dumps(results))
    *lines, _ = (folder / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    seal = Seal(
        files={
            n: hash_chain.sha256((folder / n).read_bytes()) for n in FILES if n != "ledger.jsonl"
        }
    )
    line, _ = hash_chain.line_for(json.loads(lines[-1])["hash"], seal)
    (folder / "ledger.jsonl").write_bytes(b"".join([*lines, line]))
    with pytest.raises(fedmerit.RunError, match="at contributions/shapley/b/value"):
        fedmerit.verify(folder)


def test_a_later_format_asks_for_an_upgrade(folder):
    (folder / "study.json").write_text('{"format": 99}')
    with pytest.raises(fedmerit.InputError, match="Upgrade"):
        fedmerit.load(folder)


def test_prediction_keeps_order_and_spelling_and_takes_unseen_values(folder):
    rows = table(300, 8)
    found = fedmerit.predict(folder, rows)
    assert (found["prediction"] == rows["outcome"]).mean() > 0.75
    assert ((found["score"] > 0.5) == (found["prediction"] == "yes")).all()
    turned = fedmerit.predict(folder, rows.reverse().select("ward", "dose", "age"))
    assert turned["score"].reverse().to_list() == pytest.approx(found["score"].to_list())
    with pytest.warns(UserWarning, match="300 rows have a rare or unseen category"):
        odd = fedmerit.predict(folder, rows.with_columns(ward=pl.lit("new wing"), dose=None))
    assert odd["score"].is_between(0, 1).all()
    with pytest.raises(fedmerit.InputError, match="needs the columns 'age'"):
        fedmerit.predict(folder, rows.drop("age"))
    with pytest.raises(fedmerit.InputError, match="a file of the run"):
        fedmerit.predict(folder, rows, out=folder / "contributions.csv")


def test_an_empty_row_keeps_its_place(folder, tmp_path):
    (tmp_path / "new.csv").write_text("age,dose,ward\n,,\n20,9,icu\n,,\n\n85,1,icu\n,,\n")
    with pytest.warns(UserWarning, match="3 rows have no value in any column"):
        scores = fedmerit.predict(folder, tmp_path / "new.csv")["score"].to_list()
    assert len(scores) == 5
    assert scores[1] < scores[0] == scores[2] == scores[4] < scores[3]


def test_prediction_does_not_guess_a_mark_that_the_run_had_to_be_told(tmp_path):
    fedmerit.run(sites(), label="outcome", rounds=1, decimal="comma", out=tmp_path / "run")
    (tmp_path / "new.csv").write_text("age,dose,ward\n20,1.234,icu\n")
    with pytest.raises(fedmerit.InputError, match="--decimal"):
        fedmerit.predict(tmp_path / "run", tmp_path / "new.csv")


def test_regression_predicts_in_the_labels_units_without_a_header(tmp_path):
    paths, rows = write(tmp_path, sites(task="regression")), table(200, 8, "regression")
    fedmerit.run(paths, label="outcome", columns=rows.columns, out=tmp_path / "run", measure="none")
    rows.drop("outcome").write_csv(tmp_path / "new.csv", include_header=False)
    found = fedmerit.predict(tmp_path / "run", tmp_path / "new.csv")
    assert (found["prediction"] - rows["outcome"]).pow(2).mean() < 25**2


def test_the_stored_format_1_run_opens_whole(tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    digest = (stored / "digest.txt").read_text()
    assert fedmerit.verify(stored / "finished", digest=digest)
    results = fedmerit.load(stored / "finished")
    assert results.contributions.height == 3 * len(ALL_MEASURES)
    assert results.history("loo-round").height == 3 * 4
    expected = pl.read_csv(stored / "predictions.csv")
    found = fedmerit.predict(stored / "finished", stored / "a.csv")
    assert found["prediction"].to_list() == expected["prediction"].to_list()
    assert found["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-5)
    assert b"Who helps whom" in fedmerit.rebuild_report(stored / "finished").read_bytes()
    assert fedmerit.verify(stored / "finished", digest=digest)
    paid = results.contributions["value"].to_list()
    for again in (
        fedmerit.run(out=stored / "unfinished", resume=True),
        fedmerit.run(stored / "study.toml"),
    ):
        assert again.contributions["value"].to_list() == pytest.approx(paid, abs=1e-5)


@pytest.mark.parametrize("kind", ["fair", "peers", "personal", "private", "rewarded", "vertical"])
def test_each_kind_of_stored_run_opens_whole(kind, tmp_path):
    kinds = STORED / "kinds"
    folder, digest = (
        shutil.copytree(kinds / kind, tmp_path / kind),
        (kinds / f"{kind}.digest").read_text(),
    )
    assert fedmerit.verify(folder, digest=digest) and fedmerit.load(folder).contributions.height
    found, expected = (
        fedmerit.predict(folder, kinds / "new.csv", site="a"),
        pl.read_csv(kinds / f"{kind}.csv"),
    )
    assert found["score"].to_list() == pytest.approx(expected["score"].to_list(), abs=1e-5)
    assert b"The measures" in fedmerit.rebuild_report(folder).read_bytes()
    assert fedmerit.pay(folder, pool=7)["payment"]["paid"] == "7.00"
