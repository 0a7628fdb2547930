"""Repeats that run at the same time leave the run that one after another would."""

import threading

import pytest
from helpers import run_network, sites, stopped_after, write

from fedmerit.core.errors import RunError
from fedmerit.federation.engines.local import LocalEngine

OPTIONS = {"label": "outcome", "repeats": 3, "rounds": 4}


def as_a_cluster(monkeypatch, at_once, fails=False):
    """Like a Ray worker, it answers any thread, one request at a time. Returns the threads seen."""
    exchange, lock, callers = LocalEngine.exchange, threading.Lock(), set()

    def in_turn(engine, *arguments):
        callers.add(threading.current_thread())
        if fails and threading.current_thread() is not threading.main_thread():
            raise RunError("A worker failed.")
        with lock:
            return exchange(engine, *arguments)

    monkeypatch.setattr(LocalEngine, "at_once", at_once)
    monkeypatch.setattr(LocalEngine, "exchange", in_turn)
    return callers


def ledger(folder):
    """Without the hashes and the seal, which follow from the folder's name."""
    lines = (folder / "ledger.jsonl").read_bytes().splitlines()
    return [line.partition(b'"entry"')[2] for line in lines][:-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "scaffold", "measure": "shapley,shapley-round"},
        {"participation": 0.7},
        {"algorithm": "ditto"},
    ],
)
def test_the_ledger_and_the_model_are_the_same(tmp_path, monkeypatch, options):
    files, options = write(tmp_path, sites((200, 150, 90))), OPTIONS | options
    expected = run_network(files, **options, skip_pooled=True, out=tmp_path / "one")
    callers = as_a_cluster(monkeypatch, 3)
    found = run_network(files, **options, skip_pooled=True, out=tmp_path / "three")
    assert len(callers) > 1
    assert all(ledger(found.folder)) and ledger(found.folder) == ledger(expected.folder)
    models = {(run.folder / "model.safetensors").read_bytes() for run in (found, expected)}
    assert len(models) == 1


@pytest.mark.parametrize("commits", [3, 12])
def test_a_stopped_run_resumes(tmp_path, monkeypatch, commits):
    files = write(tmp_path, sites((200, 150)))
    expected = run_network(files, **OPTIONS)
    as_a_cluster(monkeypatch, 2)
    stopped_after(commits, files, **OPTIONS, out=tmp_path / "run")
    found = run_network(files, **OPTIONS, out=tmp_path / "run", resume=True)
    assert all(found[key] == expected[key] for key in ("contributions", "model", "history"))


def test_a_failure_in_another_repeat_stops_the_run(monkeypatch):
    as_a_cluster(monkeypatch, 2, fails=True)
    with pytest.raises(RunError, match="A worker failed"):
        run_network(sites((200, 150)), **OPTIONS)
