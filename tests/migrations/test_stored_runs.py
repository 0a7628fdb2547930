"""Finished runs and policies that earlier releases wrote still work, with their stored figures."""

import hashlib
import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from report_cache import reports_drawn_once  # noqa: F401

import fedmerit
from fedmerit.core.files import json_bytes
from fedmerit.deploy.plan import StudyPlan
from fedmerit.deploy.site.policy import read_policy
from fedmerit.runs.ledger.journal import Seal, line_for, sha256
from fedmerit.runs.ledger.sealed import open_sealed

FIXTURES = Path(__file__).parent.parent / "fixtures"
STORED = FIXTURES / "format-1"
SECOND = STORED / "ba4158c"
FIRST_RUNS = json.loads((STORED / "runs.json").read_text())
LATER_RUNS = {
    **{SECOND / name: run for name, run in json.loads((SECOND / "runs.json").read_text()).items()},
    FIXTURES / "format-2/paid": json.loads((FIXTURES / "format-2/run.json").read_text()),
}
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


def assert_stored_figures(found, stored):
    """Results may gain keys, and a private run's list of what is not covered a line."""
    for key, part in stored.items():
        if isinstance(part, dict):
            assert_stored_figures(found[key], part)
        else:
            assert found[key] == part or key == "not_covered", key


def assert_reports_and_pays(folder, run, **terms):
    assert fedmerit.verify(folder, digest=run["digest"]) == run["digest"]
    assert_stored_figures(fedmerit.load(folder), json.loads((folder / "results.json").read_text()))

    (folder / "report.html").unlink()
    assert b"</html>" in fedmerit.rebuild_report(folder).read_bytes()
    assert fedmerit.verify(folder) == run["digest"]
    if (folder / "payouts.csv").exists():
        paid = pl.read_csv(folder / "payouts.csv", infer_schema=False)["payout"].to_list()
        assert [own["earned"] for own in fedmerit.account(folder)["balances"].values()] == paid

    ledger = (folder / "ledger.jsonl").read_bytes()
    assert fedmerit.pay(folder, **terms)["payouts"] == run["payouts"]
    assert fedmerit.load(folder)["payouts"] == run["payouts"]
    assert (folder / "ledger.jsonl").read_bytes().startswith(ledger)
    with pytest.warns(UserWarning, match="not the current payouts"):
        assert fedmerit.verify(folder, digest=run["digest"]) != run["digest"]


@pytest.mark.parametrize("name", [name for name, run in FIRST_RUNS.items() if "digest" in run])
def test_a_run_of_87ea3ab_verifies_predicts_reports_and_pays(name, tmp_path):
    folder, run = shutil.copytree(STORED / name, tmp_path / "run"), FIRST_RUNS[name]
    found = fedmerit.predict(folder, STORED / run["rows"], site=run["site"])
    assert found["prediction"].to_list() == run["predictions"]["prediction"]
    assert found["score"].to_list() == pytest.approx(run["predictions"]["score"], abs=1e-5)
    assert_reports_and_pays(folder, run, pool=run["pool"], measure=run["measure"])


@pytest.mark.parametrize("stored", LATER_RUNS, ids=lambda path: path.name)
def test_a_later_run_also_exports_and_evaluates(stored, tmp_path):
    folder, run = shutil.copytree(stored, tmp_path / "run"), LATER_RUNS[stored]
    found = fedmerit.predict(folder, SECOND / "new.csv", site=run["site"])
    assert found["score"].to_list() == pytest.approx(run["scores"], abs=1e-5)
    assert fedmerit.export(folder, tmp_path / "model.onnx", site=run["site"]).stat().st_size
    assert fedmerit.evaluate(folder, SECOND / "c.csv", site=run["site"])["metrics"]
    assert_reports_and_pays(folder, run, pool=700)


def test_a_lone_pair_of_model_files_is_checked_by_its_stored_names():
    found = fedmerit.predict(SECOND / "model-alone", SECOND / "new.csv")
    assert found["score"].to_list() == pytest.approx(LATER_RUNS[SECOND / "trees"]["scores"])


def test_a_private_run_that_gave_exact_counts_says_so(tmp_path):
    folder = shutil.copytree(STORED / "kinds/private", tmp_path / "run")
    protection = fedmerit.load(folder)["protection"]
    assert "neighbours" not in protection and "no guarantee" in protection["not_covered"][0]
    assert "epsilon is no guarantee" in fedmerit.rebuild_report(folder).read_text()


def test_a_payment_whose_rule_has_changed_stands_with_a_warning(tmp_path):
    folder = shutil.copytree(STORED / "87ea3ab/rate", tmp_path / "run")
    stored = fedmerit.load(folder)["payouts"]
    with pytest.warns(UserWarning, match="Payment 1 was not recomputed"):
        assert fedmerit.account(folder)["balances"]["b"]["earned"] == stored["b"]
    assert fedmerit.pay(folder, reward="rate")["payouts"] != stored
    with pytest.warns(UserWarning, match="not recomputed") as caught:
        fedmerit.verify(folder)
    assert len(caught) == 1


def test_a_payment_whose_rule_has_changed_must_still_add_up(tmp_path):
    run = open_sealed(shutil.copytree(STORED / "87ea3ab/rate", tmp_path / "run"))
    settled = run.payment.settled
    settled["payouts"]["b"] = settled["payment"]["sites"]["b"]["amount"] = "9999.00"
    files = {"results.json": json_bytes(run.stored_results() | settled)}
    (run.folder / "results.json").write_bytes(files["results.json"])
    hashes = {name: sha256(content) for name, content in files.items()}
    paid, head = line_for(run.digest, run.payment)
    sealed, _ = line_for(head, Seal(files=run.seal.files | hashes))
    with (run.folder / "ledger.jsonl").open("ab") as ledger:
        ledger.write(paid + sealed)
    with pytest.raises(fedmerit.RunError, match="payouts do not follow"):
        fedmerit.verify(run.folder)


def test_a_signed_plan_for_a_further_payment_keeps_its_digest():
    """As ba4158c stored it in signatures.json, and at each site."""
    payment = {"reward": "proportional", "pool": "5.00", "revision": 2}
    stored = {"nonce": "n", "name": "study", "sites": ["a", "b"], "payment": payment}
    signed = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
    plan = StudyPlan.model_validate_json(json.dumps(stored))
    assert plan.digest == StudyPlan.model_validate(plan.model_dump()).digest == signed
    assert "revision" not in dict(plan.payment)


@pytest.mark.parametrize(("name", "rules"), [("provisioned", PROVISIONED), ("edited", EDITED)])
def test_a_released_policy_keeps_its_meaning(name, rules):
    policy = read_policy(STORED / "policies" / name / "policy.toml")
    found = {key: getattr(policy, key) for key in rules}
    assert {key: list(v) if isinstance(v, tuple) else v for key, v in found.items()} == rules


def test_a_new_statement_for_an_old_mitigated_run_gives_the_delivered_score(tmp_path):
    folder = shutil.copytree(STORED / "kinds/fair", tmp_path / "run")
    fedmerit.pay(folder, pool="5")
    own = fedmerit.load(folder)["sites"]["a"]
    said = (folder / "statements/1-a.html").read_text()
    assert f"scores {own['utility_mitigated']:.3f}" in said and f"{own['utility']:.3f}" not in said
