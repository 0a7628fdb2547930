"""Fairness training in the round loop: resuming, the checkpoint, lost sites and progress."""

import json

import polars as pl
import pytest
import safetensors.numpy
from helpers import already_read, people, run_network

import fedmerit
from fedmerit.core.errors import DivergedError, SitesLostError
from fedmerit.fairness.queries import Count
from fedmerit.fairness.records import Fairness, MitigationRound
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.federation.coordinator.connection import Connection
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.queries.masking import Sum
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.ledger.journal import FolderJournal
from fedmerit.runs.loop import ProgressListener
from fedmerit.vertical.queries import PartyOperation

ROWS = people(1200, 0, lead=1)
INCOMPLETE = ROWS.with_columns(pl.when(pl.col("age") > 25).then("age"))
SITES = already_read({site: INCOMPLETE.slice(400 * i, 400) for i, site in enumerate("abc")})
KEYED = ROWS.with_row_index("id")
PARTIES = already_read({"a": KEYED["id", "hired", "age"], "b": KEYED["id", "skill", "sex"]})
OPTIONS = {"label": "hired", "sensitive": "sex", "model": "linear", "rounds": 2, "measure": "none"}
FAIR = OPTIONS | {"fair": "statistical-parity"}
SETTINGS = {"gaussian-process": "weight=9,features=32", "agnostic-fair": "kernels=9"}
# The rounds of training that each takes, after two rounds of the shared model.
TRAINS = {
    **dict.fromkeys(["constraint", "fedfair", "zafar", "kamishima", "agnostic-fair"], 4),
    **dict.fromkeys(["fairfed", "reweighing", "feldman"], 2),
    **dict.fromkeys(["hardt", "gaussian-process"], 0),
}


def treated_training(request):
    """The request to train on treated rows, whether sent plainly, in a secure sum or to a party."""
    if isinstance(request, Sum):
        request = request.addend and request.addend.train
    trains = isinstance(request, Train) or (
        isinstance(request, PartyOperation) and request.operation == "active step"
    )
    return request if trains and request.treatment else None


@pytest.fixture
def trained(monkeypatch):
    """The round number of each such request to site a."""
    numbers, ask = [], Connection.ask

    def watched(connection, requests, expected):
        if request := treated_training(requests.get("a")):
            numbers.append(request.step.round)
        return ask(connection, requests, expected)

    monkeypatch.setattr(Connection, "ask", watched)
    return numbers


def entries(folder):
    lines = (folder / "ledger.jsonl").read_text().splitlines()
    found = [json.loads(line)["entry"] for line in lines]
    return [entry for entry in found if entry["kind"] == "mitigation-round"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stop_after_every_round(tables, options, folder, trained):
    """Check that this ends as an unbroken run does, with no training done twice."""
    run_network(tables, **options, out=folder / "whole")
    unbroken, commit, checkpoints = list(trained), FolderJournal.commit, []
    rounds = entries(folder / "whole")
    trained.clear()

    def stopping(journal, record, state=None):
        commit(journal, record, state)
        if isinstance(record, MitigationRound | Fairness):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FolderJournal, "commit", stopping)
        for stop in range(len(rounds) + 1):
            with pytest.raises(KeyboardInterrupt):
                run_network(tables, **options, out=folder / "cut", resume=stop > 0)
            names = safetensors.numpy.load_file(folder / "cut" / "checkpoint.safetensors")
            checkpoints.append({name.removeprefix("state.").split(".")[0] for name in names})
    run_network(tables, **options, out=folder / "cut", resume=True)
    assert trained == unbroken
    assert contents(folder / "cut") == contents(folder / "whole")
    assert fedmerit.verify(folder / "cut")
    working = ["mitigation" in names for names in checkpoints]
    assert working == [*(not entry["is_last"] for entry in rounds), False]
    assert "without" not in checkpoints[-1]
    return rounds


@pytest.mark.parametrize("method", MITIGATIONS)
@pytest.mark.slow
def test_each_mitigation_resumes_at_the_round_where_it_stopped(method, tmp_path, trained):
    options = OPTIONS | {"mitigation": method, "fair": MITIGATIONS[method].criteria[0]}
    options["set"] = SETTINGS.get(method)
    rounds = stop_after_every_round(SITES, options, tmp_path, trained)
    assert [entry["number"] for entry in rounds] == list(range(1 + max(1, len(trained))))
    if method == "omnifair":
        assert len(trained) >= 12 and trained == [1, 2] * (len(trained) // 2)
    elif method == "synthetic":
        assert trained == [1, 2] * 4
    else:
        assert trained == list(range(1, 1 + TRAINS[method]))


def test_stage_impact_resumes_after_a_mitigation(tmp_path, trained):
    options = FAIR | {"mitigation": "feldman", "stage_impact": True}
    rounds = stop_after_every_round(SITES, options, tmp_path, trained)
    changed = "gap-filling scaling sensitive-inputs encoding sampling feature-selection"
    stages = ["feldman", *(f"without {stage}" for stage in changed.split())]
    assert [entry["stage"] for entry in rounds if entry["is_last"]] == stages
    assert trained == [1, 2] * 7


def test_a_mitigation_under_secure_aggregation_resumes_at_the_round(tmp_path, trained):
    stop_after_every_round(SITES, FAIR | {"secure_aggregation": True}, tmp_path, trained)
    assert trained == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_vertical_mitigation_resumes_at_the_round(tmp_path, trained):
    options = FAIR | {"vertical": True, "id": "id", "epochs": 10}
    stop_after_every_round(PARTIES, options, tmp_path, trained)
    assert trained == sorted([1, 2, 3, 4] * 10)


def test_a_round_that_was_cut_short_is_the_only_one_done_again(tmp_path, trained):
    whole, ask = run_network(SITES, **FAIR, out=tmp_path / "whole"), Connection.ask
    trained.clear()

    def failing(connection, requests, expected):
        if trained == [1, 2, 3] and isinstance(requests.get("a"), Count):
            raise KeyboardInterrupt
        return ask(connection, requests, expected)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Connection, "ask", failing)
        run_network(SITES, **FAIR, out=tmp_path / "cut")
    assert run_network(SITES, **FAIR, out=tmp_path / "cut", resume=True).digest == whole.digest
    assert trained == [1, 2, 3, 3, 4]


def losing_c(when, **options):
    """Site c stops answering at the first request for which `when` holds."""
    ask = Connection.ask

    def failing(connection, requests, expected):
        if "c" not in connection.lost and when(requests.get("c")):
            raise SitesLostError(["c"], "did not answer")
        return ask(connection, requests, expected)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "ask", failing)
        return run_network(SITES, **FAIR | options, absent="continue", skip_pooled=True)


@pytest.mark.parametrize("method", ["constraint", "fairfed"])
def test_without_a_lost_site_the_mitigation_starts_again_from_the_others_counts(method, tmp_path):
    def in_round_2(request):
        return treated_training(request) and request.step.round == 2

    late = losing_c(in_round_2, mitigation=method, out=tmp_path)
    early = losing_c(lambda r: isinstance(r, Count) and r.rows == "validation", mitigation=method)
    assert late["mitigation"] == early["mitigation"] and late["model"] == early["model"]
    assert [(e["number"], e["lost"]) for e in entries(tmp_path)[:4]] == [
        (0, []), (1, []), (0, ["c"]), (1, ["c"]),
    ]  # fmt: skip
    assert fedmerit.verify(tmp_path)


def test_a_site_lost_after_the_mitigation_is_in_none_of_the_held_out_counts(tmp_path, trained):
    def in_the_audit(request):
        return isinstance(request, Count) and request.kind == "consistency"

    losing_c(in_the_audit, stage_impact=True, out=tmp_path)
    lines = (tmp_path / "ledger.jsonl").read_text().splitlines()
    (record,) = (e for line in lines if (e := json.loads(line)["entry"])["kind"] == "fairness")
    assert list(record["outcomes"]) == list(record["mitigated"]["before"]) == ["a", "b", ""]
    rows = sum(record["outcomes"][""])
    assert [sum(counts) for counts in record["stages"].values()] == pytest.approx(
        [rows] * 6, abs=25
    )
    assert rows == pytest.approx(
        sum(
            own["rows_validation"]
            for s, own in fedmerit.load(tmp_path)["sites"].items()
            if s != "c"
        ),
        abs=12,
    )
    assert trained == [1, 2, 3, 4, *[1, 2] * 6]


def test_a_stage_without_which_training_diverges_has_no_impact_figure(monkeypatch):
    train = FairnessServer.retrain_round

    def diverging(server, sites, model, number, treatment, rows):
        if treatment.without == "scaling" and number == 2:
            raise DivergedError("The model diverged.")
        return train(server, sites, model, number, treatment, rows)

    monkeypatch.setattr(FairnessServer, "retrain_round", diverging)
    stages = run_network(SITES, **OPTIONS, stage_impact=True)["fairness"]["sex"]["stages"]
    undefined = [stage for stage, found in stages.items() if found["statistical_parity"] is None]
    assert undefined == ["scaling"] and len(stages) == 6


def test_progress_shows_the_mitigations_rounds_and_then_the_counting():
    told = []

    class Listener(ProgressListener):
        def started(self, title, done, rounds):
            told.append((title, rounds))

        def status(self, message):
            told.append(message)

    run_study(gather(SITES, FAIR), Listener())
    assert told[-2:] == [("Mitigation, by constraint", 4), "Counting outcomes by group."]
