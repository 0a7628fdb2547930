"""Queries that travel together: fewer exchanges, and nothing else differs from one query at a time."""

import json
from collections import Counter

import pytest
from helpers import patients, people, sites, values

import fedmerit
from fedmerit.data.settings import Dialect
from fedmerit.deploy import messages as wire
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Failure
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.queries.summaries import ClassSizes
from fedmerit.runs.connect import connect
from fedmerit.runs.inputs import gather
from fedmerit.valuation.aumann_shapley.queries import PathSums

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
DEFAULTS = {"label": "hired", "rounds": None, "measure": None}
STUDIES = {
    "glm": DEFAULTS | {"model": "glm"},
    "cox": DEFAULTS | {"model": "cox", "label": "died", "time": "months"},
    "mlp": DEFAULTS | {"model": "mlp", "hidden": "4", "rounds": 16},
    "trees": DEFAULTS | {"model": "trees", "rounds": 3, "set": ["trees=6", "depth=2"]},
}
# One query at a time, they take 80, 83, 90 and 69.
MOST_EXCHANGES = {"glm": 38, "cox": 45, "mlp": 36, "trees": 43}


@pytest.fixture(autouse=True)
def without_the_page(monkeypatch):
    monkeypatch.setattr("fedmerit.runs.report.page.render", lambda results: b"")


def hold_tables(link, model):
    make = patients if model == "cox" else people
    link.save({site: make(300, seed) for seed, site in enumerate("abc")})


def sent(link):
    """What left site a, by kind, since this was last called."""
    log = link.folder / "a" / "sent.jsonl"
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    log.unlink()
    return Counter((own["request"], own.get("statistic")) for own in entries)


@pytest.mark.parametrize("model", STUDIES)
def test_the_same_replies_leave_in_few_exchanges(link, model, monkeypatch):
    hold_tables(link, model)
    found, exchanges, left = link.run(**STUDIES[model]), link.exchanges, sent(link)
    monkeypatch.setattr(Federation, "shares_exchanges", False)
    assert (link.run(**STUDIES[model]), sent(link)) == (found, left)
    assert exchanges <= MOST_EXCHANGES[model]


@pytest.mark.parametrize("answer", ["silent", "withdrawn"])
def test_a_site_lost_while_training_runs_ahead_is_in_no_round(link, answer, tmp_path):
    hold_tables(link, "mlp")
    points, gone = Counter(), wire.encode(Failure(message="", bad_input=True, withdrawn=True))

    def meddle(site, request, reply):
        points[site] += isinstance(request, PathSums)
        is_lost = site == "b" and points[site] > 4
        return {"silent": "silent", "withdrawn": gone}[answer] if is_lost else reply

    link.meddle, options = meddle, STUDIES["mlp"] | {"rounds": 4, "timeout": 1}
    found = link.run(**options, absent="continue", out=tmp_path / "run")
    assert found.sites["rounds_attended"].to_list() == [4, 0, 4]
    assert fedmerit.verify(tmp_path / "run")


def test_a_site_lost_after_the_valuation_keeps_its_value_and_its_rounds(link, tmp_path):
    def meddle(site, request, reply):
        is_lost = site == "b" and isinstance(request, Train) and request.step.round == 28
        return "silent" if is_lost else reply

    hold_tables(link, "mlp")
    link.meddle, options = meddle, STUDIES["mlp"] | {"rounds": 28, "timeout": 1}
    found = link.run(**options, absent="continue", out=tmp_path / "run")
    assert found.sites["rounds_attended"].to_list() == [28, 26, 28]
    assert values(found, "aumann-shapley")["b"] > 0 and fedmerit.verify(tmp_path / "run")


def test_a_poll_is_asked_once_until_the_rows_are_read_again(tmp_path):
    poll = ClassSizes(numeric=False, classes=("yes",), shape=(1,), needed=5)
    with connect(gather(sites(), {"label": "outcome", "keep_replies": tmp_path})) as federation:
        for label, has_any in (("outcome", True), ("ward", False)):
            describe = Describe(dialect=Dialect(), label=label, min_count=5)
            federation.described(federation.to_all(describe))
            federation.poll(poll).anyone[:] = not has_any
            assert federation.poll(poll).anyone == [has_any]
    assert (tmp_path / "index.csv").read_text().count("class-sizes,total") == 2


def test_a_study_stopped_while_training_runs_ahead_resumes_to_the_same_result(link, tmp_path):
    hold_tables(link, "glm")
    whole, calls = link.run(**STUDIES["glm"]), Counter()

    def meddle(site, request, reply):
        calls[request.name] += 1
        if calls["newton-sums"] == 10:
            raise KeyboardInterrupt
        return reply

    link.meddle = meddle
    with pytest.raises(KeyboardInterrupt):
        link.run(**STUDIES["glm"], out=tmp_path / "run")
    link.meddle = lambda site, request, reply: reply
    resumed = link.run(**STUDIES["glm"], out=tmp_path / "run", resume=True)
    assert dict(resumed) == {**whole, "attested": ["a", "b", "c"]}


def test_a_site_judges_and_logs_each_request_of_a_bundle_by_itself(link):
    asked = []
    link.meddle = lambda site, request, reply: asked.append(request) or reply
    link.set_policy("a", TEMPLATE.replace('= "ask"', '= "automatic"'))
    link.run(rounds=1, measure="none")
    sent(link)
    allowed = next(own for own in asked if isinstance(own, Describe))
    beyond = allowed.model_copy(update={"label": "age"})
    bundle = wire.bundled([wire.encode(beyond), b"nonsense", wire.encode(allowed)])
    refused, malformed, answered = wire.unbundled(link.gates["a"].answer(bundle))
    assert "beyond the plan" in wire.decode(refused, Failure).message
    assert "malformed" in wire.decode(malformed, Failure).message
    assert wire.decode(answered, Describe.reply).rows and sent(link).total() == 3
    assert "malformed" in wire.decode(link.gates["a"].answer(bundle[:-1]), Failure).message
