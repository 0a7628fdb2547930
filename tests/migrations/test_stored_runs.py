"""Run folders and policies that the first release wrote still work."""

import json
import shutil
from pathlib import Path

import pytest

import fedmerit
from fedmerit.deploy.site.policy import read_policy

STORED = Path(__file__).parent.parent / "fixtures" / "format-1"
RUNS = json.loads((STORED / "runs.json").read_text())
FINISHED = [name for name, run in RUNS.items() if "digest" in run]
NOISY = "stopped/private"
UNFINISHED = [name for name in RUNS if name not in (*FINISHED, NOISY)]
PROVISIONED = {
    "requests": [
        "describe", "summarise", "prepare", "train", "score", "differentiate", "sum", "appraise",
        "align", "join", "move", "share", "mix", "reveal",
    ],
    "secure_aggregation": False, "epsilon": None, "delta": 1e-5, "vertical": [],
    "max_epsilon": 3.0, "min_count": 5, "rare_classes": False, "models": ["mlp", "linear"],
    "max_parameters": 10_000_000, "labels": [], "hide": [], "share_statistics": False,
    "keep_replies": False,
}  # fmt: skip
EDITED = {
    "requests": [*PROVISIONED["requests"][:11], "count", "audit", "tabulate", "multiply"],
    "secure_aggregation": True, "epsilon": 3.1, "delta": 1e-6, "vertical": ["split", "secureml"],
    "max_epsilon": 1.5, "min_count": 10, "rare_classes": True, "models": ["linear", "nets:small"],
    "max_parameters": 50_000, "labels": ["hired"], "hide": ["name", "post code"],
    "share_statistics": True, "keep_replies": True,
}  # fmt: skip


@pytest.fixture
def copy(tmp_path):
    """Copy a run, with the tables where its relative paths expect them."""

    def copied(name):
        shutil.copytree(STORED / "tables", tmp_path / "tables")
        for table in STORED.glob("*.csv"):
            shutil.copy(table, tmp_path)
        return shutil.copytree(STORED / name, tmp_path / name)

    return copied


@pytest.fixture
def assert_whole(assert_as_stored):
    def check(folder, run, digest):
        assert fedmerit.verify(folder, digest=digest) == digest
        assert_as_stored(fedmerit.load(folder), run["results"])
        found = fedmerit.predict(folder, STORED / run["rows"], site=run["site"])
        assert_as_stored(found.to_dict(as_series=False), run["predictions"])

        (folder / "report.html").unlink()
        assert b"</html>" in fedmerit.rebuild_report(folder).read_bytes()
        assert fedmerit.verify(folder, digest=digest) == digest

        ledger = (folder / "ledger.jsonl").read_bytes()
        paid = fedmerit.pay(folder, pool=run["pool"], measure=run["measure"])
        assert paid["payouts"] == run["payouts"]
        assert fedmerit.load(folder)["payouts"] == run["payouts"]
        assert (folder / "ledger.jsonl").read_bytes().startswith(ledger)
        assert fedmerit.verify(folder) != digest

    return check


def resumed(folder):
    with pytest.raises(fedmerit.InputError, match="unfinished"):
        fedmerit.verify(folder)
    ledger = (folder / "ledger.jsonl").read_bytes()
    results = fedmerit.run(resume=True, out=folder)
    # Starting afresh would give the same results.
    assert (folder / "ledger.jsonl").read_bytes().startswith(ledger)
    assert not (folder / "checkpoint.safetensors").exists()
    return results


def test_every_stored_run_is_tested():
    folders = {path.parent.relative_to(STORED).as_posix() for path in STORED.rglob("study.json")}
    assert folders == set(RUNS)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_loads_verifies_predicts_reports_and_pays(name, copy, assert_whole):
    assert_whole(copy(name), RUNS[name], RUNS[name]["digest"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * ("paillier" in n)) for n in UNFINISHED]
)
def test_an_unfinished_run_resumes_to_the_released_results(name, copy, assert_whole, exact_tables):
    folder = copy(name)
    assert_whole(folder, RUNS[name], resumed(folder).digest)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in UNFINISHED if "fair" in name])
def test_an_unfinished_run_finishes_with_its_small_cells_hidden(name, copy):
    results = resumed(folder := copy(name))
    assert fedmerit.verify(folder) == results.digest
    assert results["model"]["auroc"] == pytest.approx(
        RUNS[name]["results"]["model"]["auroc"], abs=0.02
    )


def test_a_private_run_resumes_and_spends_the_same_budget(copy, assert_as_stored):
    folder, run = copy(NOISY), RUNS[NOISY]
    results = resumed(folder)
    assert_as_stored(results, run["results"])
    assert_as_stored(results["history"]["model"]["loss"][:2], run["first_losses"])
    assert fedmerit.predict(folder, STORED / "tables" / "new.csv")["score"].is_between(0, 1).all()
    assert b"</html>" in fedmerit.rebuild_report(folder).read_bytes()
    assert fedmerit.verify(folder, digest=results.digest)
    assert fedmerit.pay(folder, pool=70, measure=run["measure"])["payment"]["pool"] == "70.00"
    assert fedmerit.verify(folder)


@pytest.mark.parametrize(("name", "rules"), [("provisioned", PROVISIONED), ("edited", EDITED)])
def test_a_released_policy_keeps_its_meaning(name, rules):
    policy = read_policy(STORED / "policies" / name / "policy.toml")
    found = {key: getattr(policy, key) for key in rules}
    assert {key: list(v) if isinstance(v, tuple) else v for key, v in found.items()} == rules
