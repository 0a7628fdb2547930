"""Both ends of a transfer, joined by a line that keeps its own time and fails as FLARE does."""

import json
import random

import pytest

from fedmerit.deploy.engine import LinkError
from fedmerit.deploy.flare import pieces
from fedmerit.deploy.flare.pieces import SILENT_SECONDS, Receiver, Sender, checked


class Line:
    """Each site answers `factor` copies of its request. `speeds` are in bits a second."""

    def __init__(self, speeds, shared=1e12, factor=1):
        self.speeds, self.shared, self.factor = speeds, shared, factor
        self.keys = {site: f"{number:064x}" for number, site in enumerate(speeds)}
        self.now, self.sizes, self.failures, self.worked = 0.0, [], 0, []
        self.receivers = {site: Receiver(self.keys[site], self.answer) for site in speeds}
        self.meddle = lambda site, answer: answer
        self.sender = Sender(self.command, lambda: self.now)

    def answer(self, request):
        self.worked.append(len(request))
        return request * self.factor

    def command(self, messages):
        answers = {}
        for site, message in messages.items():
            answer = self.receivers[site].receive(message | {"wait": 3})
            answer = checked(self.meddle(site, answer | {"waited": 0.0}))
            seconds = 0.2 + 8 * len(json.dumps([message, answer])) / self.speeds[site]
            answers[site] = (answer if seconds < SILENT_SECONDS else {}) | {
                "seconds": min(seconds, SILENT_SECONDS)
            }
        self.sizes += [len(json.dumps(messages)), len(json.dumps(answers))]
        seconds = 0.2 + 8 * sum(self.sizes[-2:]) / self.shared
        seconds += max(answer["seconds"] for answer in answers.values())
        self.now += min(seconds, 2 * SILENT_SECONDS)
        self.failures += sum("has" not in answer for answer in answers.values())
        if seconds > 2 * SILENT_SECONDS:
            self.failures += 1
            raise LinkError
        return answers

    def deliver(self, size, ticket="t"):
        request = random.Random(size).randbytes(size)
        pending, replies = dict.fromkeys(self.speeds, request), {}
        while pending:
            assert len(self.sizes) < 5000
            try:
                answers = self.sender.forward(ticket, pending, self.keys)
            except LinkError:
                continue
            replies |= {site: a for site, a in answers.items() if isinstance(a, bytes)}
            pending = {
                s: None if a == "busy" else request for s, a in answers.items() if s not in replies
            }
        return {site: reply == request * self.factor for site, reply in replies.items()}


def test_a_large_reply_to_a_small_request_takes_as_long_as_the_line_needs():
    line = Line(dict.fromkeys("abcdefghijkl", 1e9), shared=2e6, factor=1000)
    assert all(line.deliver(1000).values())
    least = 8 * 12e6 * 4 / 3 / 2e6
    assert 2 * SILENT_SECONDS < least < line.now < 1.4 * least
    assert (line.failures, line.worked) == (0, [1000] * 12)


def test_a_slow_site_is_not_given_the_pieces_of_a_fast_one():
    line = Line({"fast": 1e10, "slow": 2e5})
    slow = line.speeds.pop("slow")
    line.deliver(5_000_000, "alone")
    line.speeds["slow"] = slow
    assert all(line.deliver(1_000_000).values()) and line.failures == 0


@pytest.mark.parametrize("where", ["shared", "own"])
def test_pieces_shrink_when_the_line_slows_down(where):
    line = Line({"a": 1e9, "b": 1e9})
    line.deliver(1_000_000, "fast")
    line.shared, line.speeds["a"] = (1e5, 1e9) if where == "shared" else (1e9, 1e5)
    assert all(line.deliver(500_000).values())
    assert 0 < line.failures < 4


def test_no_command_grows_with_the_payloads(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_BYTES", 2**18)
    line = Line(dict.fromkeys("abcd", 1e12))
    assert all(line.deliver(2**20).values())
    assert max(line.sizes) < 1.01 * 2**18 * 4 / 3


def test_a_lost_answer_or_a_restarted_site_costs_only_time():
    line, chance = Line({"a": 1e6, "b": 1e6}), random.Random(0)

    def meddle(site, answer):
        if site == "b" and len(line.sizes) in (2, 30):
            line.receivers["b"] = Receiver(line.keys["b"], line.answer)
        return None if chance.random() < 0.2 else answer

    line.meddle = meddle
    assert all(line.deliver(1_000_000).values()) and line.failures


@pytest.mark.parametrize("change", [{"of": 1}, {"at": 5}, {"piece": "AAAA"}])
def test_a_changed_piece_spoils_only_that_sites_reply(change):
    line = Line({"a": 1e9, "b": 1e9})
    line.meddle = lambda site, answer: answer | change if site == "a" else answer
    assert line.deliver(100) == {"a": False, "b": True}


def test_a_site_ignores_pieces_under_another_key():
    line = Line({"a": 1e9, "b": 1e9})
    assert line.sender.forward("t", {"a": b"request"}, {"a": line.keys["b"]}) == {"a": "idle"}
    assert not line.worked
