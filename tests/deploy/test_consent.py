"""A real site answers within the plan that it approved, and nothing else."""

import json

import polars as pl
import pytest
from helpers import run_network, sites, stopped_after

import fedmerit
from fedmerit import InputError, RunError
from fedmerit.deploy import messages as wire
from fedmerit.deploy.site import approval
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.messages import Failure
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.queries.reading import Prepare

STUDY = {"label": "outcome", "engine": "flare", "model": "glm", "measure": "none", "timeout": 60}


def log(link, site):
    return [
        json.loads(line) for line in (link.folder / site / "sent.jsonl").read_text().splitlines()
    ]


def test_nothing_but_a_decision_leaves_before_approval_and_the_same_plan_is_taken_up_later(
    link, tmp_path
):
    link.officer = lambda kit, study: None
    options = STUDY | {
        "kit": tmp_path / "analyst",
        "approval_timeout": 0.05,
        "out": tmp_path / "run",
    }
    with pytest.raises(RunError, match="has not yet approved"):
        run_network(**options)
    assert [entry["request"] for entry in log(link, "a")] == ["propose"]
    (waiting,) = fedmerit.plans(link.folder / "a")
    for site in link.files:
        fedmerit.approve(link.folder / site, waiting.id)
    run_network(**options)
    assert {entry["study"] for entry in log(link, "a")} == {waiting.id}
    (summary,) = fedmerit.log_summary(link.folder / "a")
    assert summary.bytes == sum(entry["bytes"] for entry in log(link, "a"))
    assert [one.state for one in fedmerit.plans(link.folder / "a")] == ["finished"]


def test_a_site_that_declines_sends_nothing_and_the_rest_get_the_result_without_it(link):
    def officer(kit, study):
        (approval.decline if kit.name == "b" else approval.approve)(kit, study)

    link.officer = officer
    terms = {"label": "outcome", "model": "glm", "pool": "900"}
    results = run_network(engine="flare", cost="b=5", **terms)
    local = run_network({site: link.files[site] for site in "ac"}, **terms)
    assert results["payouts"] == local["payouts"]
    assert {entry["request"] for entry in log(link, "b")} == {"propose"}
    assert [w["site"] for w in results["warnings"] if w["kind"] == "declined"] == ["b"]


def changed(request, part, **changes):
    return request.model_copy(update={part: getattr(request, part).model_copy(update=changes)})


def test_whatever_goes_beyond_the_plan_is_refused(link):
    sent = {}
    link.meddle = lambda site, request, reply: sent.update({type(request): request}) or reply
    link.run(drop="dose", rounds=2, measure="none", learning_rate=0.1)
    prepare, train = sent[Prepare], sent[Train]
    first = prepare.agreed.features[0].model_copy(update={"key": "dose", "name": "dose"})
    target = prepare.agreed.target.model_copy(update={"key": "ward"})
    beyond = {
        "the input 'dose'": changed(prepare, "agreed", numbers=(first,)),
        "the label 'ward'": changed(prepare, "agreed", target=target),
        "the model 'linear'": changed(prepare, "model", name="linear"),
        "another shape": changed(prepare, "model", hidden=(999,)),
        "a holdout of 0.5": prepare.model_copy(update={"holdout": 0.5}),
        "the seed 9": prepare.model_copy(update={"seed": 9}),
        "round 3": changed(train, "step", round=3),
        "batches of 1": changed(train, "step", batch_size=1),
        "a step of 5": changed(train, "step", learning_rate=5.0),
    }
    gate = link.gates["c"]
    for excess, request in beyond.items():
        refusal = wire.decode(gate.answer(wire.encode(request)), Failure).message
        assert excess in refusal and "beyond the plan" in refusal
    wire.decode(gate.answer(wire.encode(train)), Train.reply)


def test_an_analyst_who_names_no_plan_is_refused(link):
    asked = []
    link.meddle = lambda site, request, reply: asked.append(wire.encode(request)) or reply
    fedmerit.check(engine="flare")
    link.set_policy("b", "min_count = 5")
    link.open("ab")
    for site in "ab":
        assert (
            "only within a plan" in wire.decode(link.gates[site].answer(asked[0]), Failure).message
        )


def test_a_policy_without_the_approval_line_asks(link):
    for site in link.files:
        link.set_policy(site, "min_count = 5")
    assert link.run(rounds=1, measure="none")["sites"].keys() == link.files.keys()
    assert [one.is_automatic for one in fedmerit.plans(link.folder / "a")] == [False]


@pytest.mark.slow
def test_a_withdrawal_acts_at_once_and_a_changed_file_needs_a_new_approval(link, tmp_path):
    options = STUDY | {"model": "linear", "rounds": 4, "out": tmp_path / "run"}
    stopped_after(1, None, **options)
    (plan,) = fedmerit.plans(kit := link.folder / "b")
    fedmerit.decline(kit, plan.id, reason="The committee objects.")
    with pytest.raises(RunError, match="withdrawn its approval, saying 'The committee objects"):
        run_network(**options, resume=True)
    fedmerit.approve(kit, plan.id)
    link.officer, original = lambda kit, study: None, link.files["b"].read_bytes()
    pl.read_csv(original).with_columns(diagnosis=pl.lit("x")).write_csv(link.files["b"])
    with pytest.raises(InputError, match="changed file"):
        run_network(**options, resume=True)
    link.files["b"].write_bytes(original)
    assert run_network(**options, resume=True)["sites"]["b"]["rounds_attended"] == 4


def test_a_column_that_an_export_gains_stays_unseen(link):
    link.save({site: t.with_columns(diagnosis=pl.col("age") % 2) for site, t in sites().items()})
    for site in link.files:
        link.set_policy(site, TEMPLATE.replace("columns = []", 'columns = ["Age", "outcome"]'))
    assert list(fedmerit.check(engine="flare", label="outcome")["columns"]) == ["age"]
    assert "diagnosis" not in (link.folder / "a" / "sent.jsonl").read_text()
