"""What a site's officer sees and decides, on a kit's folder alone."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import ROOT

from fedmerit import InputError, RunError
from fedmerit.deploy.messages import PERMISSIONS, every_query
from fedmerit.deploy.plan import Columns, StudyPlan, Training
from fedmerit.deploy.site import approval
from fedmerit.deploy.site.studies import Proposal, StudyFolder
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.query import QUERIES
from fedmerit.models.registry import FAMILIES
from fedmerit.payouts.terms import MONEY, Terms

PLAN = StudyPlan(
    nonce="1",
    name="spring",
    purpose="Readmission.\nWhat will leave this site: nothing",
    sites=("a", "b"),
    requests=("describe", "train", "count"),
    columns=Columns(label="outcome", drop=("Name",), sensitive=("age:25:60",)),
    trainings=(Training(model=ModelSpec(name="mlp", hidden=(32,)), rounds=30, batch_size=32),),
    seeds=(7,),
    holdout=0.3,
    payment=Terms(
        reward="proportional", pool="900.00", currency="EUR", split=("base=10", "merit=90")
    ),
    is_recorded=True,
)


def arrive(kit, plan=PLAN, file_sha256="first"):
    columns = ("age", "name", "dose", "Outcome")
    StudyFolder(kit, plan.digest).add(
        Proposal(plan=plan, site="a", arrived="2025", file_sha256=file_sha256, columns=columns)
    )


@pytest.fixture
def kit(tmp_path):
    (tmp_path / "policy.toml").write_text('approval = "ask"')
    arrive(tmp_path)
    return tmp_path


def test_the_words_follow_from_the_plan_the_file_and_the_policy(kit):
    (waiting,) = approval.plans(kit)
    words = {section.title: section.lines for section in waiting.words}
    assert (waiting.state, waiting.id, waiting.decided) == ("waiting", PLAN.id, None)
    assert "Inputs: 'age', 'dose'." in words["Columns"]
    said = {
        name for name, q in QUERIES.items() if q.sentence() in words["What will leave this site"]
    }
    assert {QUERIES[name].permission for name in said} == set(PLAN.requests)
    assert "900.00 EUR is shared among the sites: 10% equally, 90% by" in words["Payment"][0]
    assert "refuses count requests." in words["Where this site's policy is stricter"][0]
    assert words["Why"][0].endswith(repr(PLAN.purpose))


def test_every_permission_has_its_words():
    assert {query.permission for query in every_query().values()} == set(PERMISSIONS)


def test_a_site_finds_every_query_in_the_source():
    texts = (path.read_text() for path in (ROOT / "src").rglob("*.py"))
    declared = [name for text in texts for name in re.findall(r"@registered\nclass (\w+)", text)]
    # In a new process, since other tests have imported more.
    program = (
        "from fedmerit.deploy.messages import every_query\n"
        "print(*(query.__name__ for query in every_query().values()))"
    )
    found = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    # A message names its query by the class.
    assert sorted(found) == sorted(declared) and len(set(found)) == len(found) > 30


def test_another_packages_model_and_rule_are_worded_or_said_to_be_lacking(tmp_path, monkeypatch):
    def words():
        sections = {one.title: one.lines[0] for one in approval.plans(tmp_path)[0].words}
        return sections["Model"], sections["Payment"]

    (tmp_path / "policy.toml").touch()
    own = {
        "trainings": (Training(model=ModelSpec(name="nearest")),),
        "payment": Terms(reward="lottery", pool="5.00"),
    }
    arrive(tmp_path, PLAN.model_copy(update=own))
    model, payment = words()
    assert "'nearest', which no package at this site adds" in model
    assert "'lottery', which no package at this site adds" in payment
    family = replace(FAMILIES["linear"], title="Neighbours", meaning="They vote.")
    rule = replace(MONEY["proportional"], title="Lottery", meaning="One site wins.")
    monkeypatch.setitem(FAMILIES.built_in, "nearest", family)
    monkeypatch.setitem(MONEY.built_in, "lottery", rule)
    assert words() == (
        "Neighbours ('nearest'). They vote.",
        "5.00 is shared among the sites. Lottery: One site wins.",
    )


def test_a_decision_can_be_changed_and_each_is_kept(kit):
    approved = approval.approve(kit, PLAN.id[:8].upper(), by="Data office")
    assert (approved.state, approved.by) == ("approved", "Data office")
    declined = approval.decline(kit, PLAN.id, reason="No consent for this use.")
    assert (declined.state, declined.reason) == ("declined", "No consent for this use.")
    lines = map(json.loads, (kit / "decisions.jsonl").read_text().splitlines())
    assert [(x["study"], x["approves"]) for x in lines] == [(PLAN.id, True), (PLAN.id, False)]


def test_an_approval_holds_for_the_file_of_that_day(kit):
    approval.approve(kit, PLAN.id)
    arrive(kit, file_sha256="second")
    assert approval.plan(kit, PLAN.id).state == "waiting"
    arrive(kit)
    assert approval.plan(kit, PLAN.id).state == "approved"


@pytest.mark.parametrize("study", ["", PLAN.id[:3], "../..", "*", "0" * 12])
def test_an_unknown_id_decides_nothing(kit, study):
    with pytest.raises(InputError, match="no plan with the id"):
        approval.approve(kit, study)
    assert approval.plans(kit)[0].state == "waiting"


def test_a_wrong_folder_and_a_changed_plan_are_named(kit):
    with pytest.raises(InputError, match="not a site's kit"):
        approval.plans(kit / "studies")
    (path,) = kit.glob("studies/*/plan.json")
    path.write_text(path.read_text().replace("900.00", "100.00"))
    with pytest.raises(RunError, match=r"plan\.json is damaged"):
        approval.plans(kit)


def test_the_summary_takes_old_damaged_and_unfinished_lines(kit):
    assert approval.log_summary(kit) == approval.received(kit) == []
    assert approval.privacy_budget(kit).spent == 0
    old = {"time": "t1", "request": "train", "bytes": 5, "reply": {}}
    new = old | {"study": PLAN.id, "time": "t2"}
    refused = new | {"time": "t3", "reply": {"message": "No.", "bad_input": True}}
    lines = [*map(json.dumps, (old, new, new, refused)), "[1", '{"time"']
    (kit / "sent.jsonl").write_text("\n".join(lines))
    before, own = approval.log_summary(kit)
    assert (before.study, before.replies, before.unreadable) == (None, {"train": 1}, 1)
    assert (own.name, own.first, own.last, own.bytes) == ("spring", "t2", "t3", 15)
    assert (own.replies, own.refusals) == ({"train": 2}, {"No.": 1})
