"""Kits and plans as 87ea3ab and ba4158c wrote them. test_flare runs studies on such kits."""

import json
from contextlib import suppress

import pytest
from deployment import as_of_87ea3ab, as_of_ba4158c
from helpers import sites, write

from fedmerit import RunError, consortium
from fedmerit.deploy.analyst.signatures import Signatures
from fedmerit.deploy.flare import parties
from fedmerit.deploy.kits.kit import EXECUTOR_CLASS, RELAY_CLASS, Kit
from fedmerit.deploy.plan import StudyPlan
from fedmerit.deploy.site import approval

# ba4158c wrote these two plans, and computed their digests.
STUDY_DIGEST = "efb2918012f0d5f1d1bc9fc22204b386a1da0f9c3473d350223c85f0a252d067"
STUDY = json.loads("""{
"nonce":"1","name":"spring","analyst":"","purpose":"","sites":["a","b"],"requests":["describe","train"],
"columns":{"label":"outcome","time":null,"person":null,"keep":[],"drop":[],"sensitive":[],"ids":{},
"prediction":null},"reading":{"a":{"columns":[],"missing":[],"not_missing":[],"century":[],"decimal":null,
"dates":null,"encoding":null,"separator":";","sheet":null,"point_is_usual":true,"keep_empty_rows":false,
"by_cell":false}},"min_count":1,"recipes":[{"model":{"name":"mlp","seed":0,"hidden":[32],"activation":"relu",
"dropout":0.0,"init":"base-rate","family":null,"sites":[],"folds":0,"trees":0,"depth":1},"rounds":30,
"epochs":1,"batch_size":32,"learning_rate":null}],"seeds":[7],"repeats":1,"holdout":0.3,
"complete_cases":false,"trials":false,"every_row":false,"subsets":false,"topology":"star","vertical":null,
"label_epsilon":null,"secure_aggregation":false,"privacy":null,"counts_epsilon":null,"threshold":null,
"payment":{"reward":"proportional","pool":"900.00","budgets":[],"periods":null,"cost":[],"pay_anyway":[],
"set":[],"measure":null,"split":[],"costs_first":false,"floor":[],"cap":[],"currency":null,
"payment_date":null,"revision":1},"model_reward":null,"is_recorded":true,"amends":null}""")
PAYMENT_DIGEST = "a3a2561f6cbcd278901f360f341c06652191d332281c54c67df96c40be965c57"
PAYMENT = {
    "nonce": "2",
    "name": "spring",
    "sites": ["a", "b"],
    "payment": {"reward": "proportional", "pool": "80.00", "revision": 2},
    "is_recorded": True,
    "amends": STUDY_DIGEST,
}


@pytest.mark.parametrize(("stored", "digest"), [(STUDY, STUDY_DIGEST), (PAYMENT, PAYMENT_DIGEST)])
def test_a_plan_keeps_its_digest_however_often_it_is_stored(stored, digest):
    plan = StudyPlan.model_validate(stored)
    again = Signatures(payments=(plan,)).model_dump_json(exclude_defaults=True)
    assert plan.digest == Signatures.model_validate_json(again).payments[0].digest == digest
    assert ('"recipes"' in again) == ("recipes" in stored)


def test_a_site_shows_its_earlier_plans_decisions_and_receipts(tmp_path):
    (tmp_path / "policy.toml").touch()
    names = {"site": "a", "name": "spring", "study": STUDY_DIGEST, "time": "2025"}
    receipt = names | {"plan": STUDY_DIGEST, "digest": "0" * 64, "amount": "450.00", "files": {}}
    files = {
        f"{STUDY_DIGEST}/plan.json": {"plan": STUDY, "site": "a", "arrived": "2025"},
        f"{STUDY_DIGEST}/received/001/receipt.json": receipt,
        f"{PAYMENT_DIGEST}/plan.json": {"plan": PAYMENT, "site": "a", "arrived": "2026"},
        f"{PAYMENT_DIGEST}/decision.json": {"approves": True, "time": "2026"},
    }
    for name, document in files.items():
        (path := tmp_path / "studies" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document))
    found = [(one.digest, one.state) for one in approval.plans(tmp_path)]
    assert found == [(PAYMENT_DIGEST, "approved"), (STUDY_DIGEST, "finished")]
    assert [one.amount for one in approval.received(tmp_path)] == ["450.00"]


@pytest.mark.parametrize("turn_back", [as_of_ba4158c, as_of_87ea3ab])
def test_starting_changes_only_the_classes_that_flare_may_run(turn_back, tmp_path, monkeypatch):
    _, coordinator, _, site = consortium.provision("a", out=tmp_path / "kits").values()
    contacts, file = Kit(site).contacts(), write(tmp_path, sites((50,)))[0]
    for kit in (coordinator, site):
        turn_back(kit)
        (kit / "startup/sub_start.sh").write_text("")
        assert "fedmerit.engines.flare" in (kit / "local/resources.json").read_text()
    for name in ("policy.toml", "spent.jsonl", "sent.jsonl"):
        (site / name).write_text("\n")
    own = {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}
    monkeypatch.setattr(parties._Flare, "_keep_up", lambda _: None)
    monkeypatch.setattr(parties.signal, "signal", lambda *_: None)
    with suppress(RunError):
        consortium.coordinator(coordinator)
    with suppress(RunError):
        consortium.site(site, file, pages=False)
    for kit, allowed in ((coordinator, RELAY_CLASS), (site, EXECUTOR_CLASS)):
        assert json.loads((kit / "local/resources.json").read_text())["class_allow_list"] == [
            allowed
        ]
    assert [path.name for path in own if path.read_bytes() != own[path]] == ["resources.json"]
    assert Kit(site).contacts() == contacts
