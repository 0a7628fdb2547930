"""Verifying a finished run, predicting from it, and opening stored ones."""

import shutil

import numpy as np
import polars as pl
import pytest
from helpers import ALL_MEASURES, ROOT, run_network, sites, table, write
from report_cache import reports_drawn_once  # noqa: F401

import fedmerit
from fedmerit.core.files import json_bytes
from fedmerit.runs.ledger.journal import Seal, line_for, sha256
from fedmerit.runs.ledger.sealed import open_sealed

FILES = [
    "contributions.csv", "ledger.jsonl", "model.safetensors", "report.html", "results.json",
    "schema.json", "study.json",
]  # fmt: skip
STORED = ROOT / "tests" / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return run_network(sites(), label="outcome", rounds=5, measure=ALL_MEASURES, out=out).folder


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


def reseal_with(folder, results):
    """Rewrite the folder around other results, as a forger would, and return its digest."""
    run = open_sealed(folder)
    (folder / "results.json").write_bytes(content := json_bytes(results))
    lines = (folder / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    del lines[run.hashes.index(run.digests[0]) :]
    head = run.hashes[len(lines) - 1]
    seal = Seal(files=run.seal.files | {"results.json": sha256(content)})
    for record in filter(None, (run.payment, seal)):
        line, head = line_for(head, record)
        lines.append(line)
    (folder / "ledger.jsonl").write_bytes(b"".join(lines))
    return head


def test_results_may_gain_a_key(folder):
    digest = reseal_with(folder, open_sealed(folder).results() | {"new": 1})
    assert fedmerit.verify(folder) == digest


def test_the_money_must_follow_from_the_results(folder):
    fedmerit.pay(folder, pool=1000)
    results = open_sealed(folder).results()
    results["contributions"]["shapley"]["b"]["value"] += 1e-6
    reseal_with(folder, results)
    with pytest.raises(fedmerit.RunError, match="payouts do not follow"):
        fedmerit.verify(folder)


def test_a_payment_fixes_the_results_that_no_money_depends_on(folder):
    fedmerit.pay(folder, pool=1000)
    results = open_sealed(folder).results()
    results["model"]["auroc"] = 0.99
    reseal_with(folder, results)
    with pytest.raises(fedmerit.RunError, match="changed along with a payment"):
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
    run_network(sites(), label="outcome", rounds=1, decimal="comma", out=tmp_path / "run")
    (tmp_path / "new.csv").write_text("age,dose,ward\n20,1.234,icu\n")
    with pytest.raises(fedmerit.InputError, match="--decimal"):
        fedmerit.predict(tmp_path / "run", tmp_path / "new.csv")


def test_regression_predicts_in_the_labels_units_without_a_header(tmp_path):
    paths, rows = write(tmp_path, sites(task="regression")), table(200, 8, "regression")
    run_network(paths, label="outcome", columns=rows.columns, out=tmp_path / "run", measure="none")
    rows.drop("outcome").write_csv(tmp_path / "new.csv", include_header=False)
    found = fedmerit.predict(tmp_path / "run", tmp_path / "new.csv")
    assert (found["prediction"] - rows["outcome"]).pow(2).mean() < 25**2


def test_the_stored_format_1_run_opens_whole(tmp_path):
    """tests/migrations has the rest."""
    folder = shutil.copytree(STORED / "finished", tmp_path / "finished")
    results = fedmerit.load(folder)
    assert results.contributions.height == 3 * len(ALL_MEASURES)
    assert results.history("loo-round").height == 3 * 4
    page = fedmerit.rebuild_report(folder).read_bytes()
    assert b"Who helps whom" in page and b"The measures" in page
