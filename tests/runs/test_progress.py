import queue

import pytest
from helpers import sites

import fedmerit
from fedmerit.core import progress
from fedmerit.core.progress import Work, counted, watching


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    return now


def test_the_time_left_follows_the_pace_since_the_work_was_resumed(clock):
    work = Work("Rounds", 100, may_end_early=True, done=40, began=0)
    assert work.sentence(5) == "Rounds: 40 of at most 100."
    clock[0] = 30
    work.advance(10)
    assert work.sentence(30) == "Rounds: 50 of at most 100, up to about 2 min left."
    clock[0] = 150
    work.advance(40)
    assert work.sentence(151) == "Rounds: 90 of at most 100, up to about 29 s left."


def test_a_step_that_takes_long_is_shown_while_it_lasts_and_not_after(monkeypatch):
    monkeypatch.setattr(progress, "_NOTABLE", 0)
    shown = queue.Queue()
    with watching(shown.put, every=0.001):
        for _ in counted("ab", "Candidates"):
            for _ in counted("xyz", "Sites"):
                while shown.get(timeout=60) != ["Candidates: 0 of 2.", "Sites: 0 of 3."]:
                    pass
                break
            break
        while latest := shown.get(timeout=60):
            assert latest[0] == "Candidates: 0 of 2."


def test_each_long_stage_of_a_study_counts_its_steps(monkeypatch):
    counts, advance = {}, Work.advance

    def noting(work, steps=1):
        advance(work, steps)
        assert work.done <= work.total
        counts[work.title] = work.done

    monkeypatch.setattr(Work, "advance", noting)
    fedmerit.run(sites(), label="outcome", model="linear", rounds=3)
    assert counts["Rounds"] == 3 and counts["Steps of the valuation"] > 1
    assert counts["Sites that have answered"] == 3
