"""Two files that differ in one row: with the noise off, no reply may differ by more than it declares."""

import json
import math
import shutil
import typing

import numpy as np
import polars as pl
import pytest
import torch
from helpers import lone_site, run_network, sites, stopped_after, table, write

import fedmerit
from fedmerit.data.encoding import Rows
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.deploy import messages as wire
from fedmerit.deploy.messages import PERMISSIONS, every_query
from fedmerit.deploy.plan import Deliver, Propose
from fedmerit.deploy.site.consent import SPENT, spend
from fedmerit.deploy.site.policy import TEMPLATE, Policy
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.federation.messages import Failure, Noise
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.federation.queries.masking import Addend, SelfReport, Sum
from fedmerit.federation.queries.reading import CountCells, CountRows, Describe, Prepare
from fedmerit.federation.queries.summaries import NoisedSummary
from fedmerit.federation.release import Release
from fedmerit.federation.settings import PrivacySettings
from fedmerit.federation.site import private
from fedmerit.models.glm.bounded_sums import NoisedNewtonSums
from fedmerit.valuation.aumann_shapley.noised import NoisedFitSums

PRIVATE = TEMPLATE.replace("# epsilon = 3.1", "epsilon = 1000")
STUDY = {"label": "outcome", "model": "linear", "rounds": 1, "epsilon": 20, "measure": None}
# All that a private site answers. The comparison below must meet each, and all others are refused.
ANSWERED = {Describe, CountCells, NoisedSummary, Prepare, CountRows, Train, Score, Sum, SelfReport}
ANSWERED |= {NoisedNewtonSums, NoisedFitSums}
# The other two never reach the rows: their replies are a decision and a signature.
OF_ROWS = [
    kind for kind in (*every_query().values(), Propose, Deliver) if kind not in (Propose, Deliver)
]
HEADER, BY_CELL = b"age,dose,ward,outcome\n", Dialect(by_cell=True)
ROWS = {
    "ordinary": b"50,5.5,icu,yes",
    "a word among numbers": b"unknown,high,icu,no",
    "a decimal comma": b'50,"2,5",icu,no',
    "an ambiguous number": b'"1,234",5 mg,icu,no',
    "a huge number": b"1e300,1e9,icu,yes",
    "a new class": b"50,5,icu,maybe",
    "a new spelling": b"50,5,a secret,YES",
    "no label": b"50,5,icu,",
    "too many cells": b"50,5,icu,yes,1;2;3;4;5;6",
    "an open quote": b'50,"5,icu,yes',
    "another encoding": b"50,5,\xe4rzte,yes",
    "a total": b"total,,,",
    "a long cell": b"50,5," + b"x" * 200_000 + b",yes",
}


def with_ids(frame):
    return frame.select(pl.int_range(len(frame)).alias("id") // 2, pl.all())


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """What site a was asked in studies with noised scores, with secure sums, of a glm and of people."""
    asked, answer = {}, Release.answer
    frames = sites((600, 600, 600))

    def watched(site, request):
        if site.data.name == "a":
            asked[next(reversed(asked))].append(request)
        return answer(site, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Release, "answer", watched)
        one_step = {"batch_size": 1000, "epochs": 1}
        for name, more in (
            ("scores", one_step),
            ("sums", one_step | {"validation": table(200, 7), "secure_aggregation": True}),
            ("glm", {"model": "glm", "rounds": 3}),
            ("people", one_step | {"person": "id"}),
            ("people, glm", {"model": "glm", "person": "id"}),
        ):
            asked[name] = []
            own = {site: with_ids(f) if "person" in more else f for site, f in frames.items()}
            run_network(own, **STUDY | more)
    return frames["a"], asked


def replies(link, content, requests):
    """From a real site with a fresh kit."""
    link.files["a"].write_bytes(content)
    shutil.rmtree(link.folder / "a")
    link.set_policy(
        "a",
        PRIVATE.replace('= "ask"', '= "automatic"') + 'person = "id"' * bool(requests[0].person),
    )
    link.open(["a"])
    found = [link.gates["a"].answer(wire.encode(request)) for request in requests]
    return [wire.decode(one, r.reply, Failure) for one, r in zip(found, requests, strict=True)]


def exact_sums(link, monkeypatch, content, requests):
    """Each reply with the noise off, and the sums that a summary or a score would have noised."""
    sums, bounded, summary = [], private._bounded_sums, private.summary

    def summed(columns, least, noise, numbers, categories, classes):
        cells = {(k, name): n for k, own in categories.items() for name, n in own.items()}
        cells |= {("", name): n for name, n in (classes or {}).items()}
        for key, own in numbers.items():
            values, counts = np.unique(own[np.isfinite(own)], return_counts=True)
            cells |= {(key, value): n for value, n in zip(values, counts, strict=True)}
        sums.append(cells)
        return summary(columns, least, noise, numbers, categories, classes)

    def scored(*arguments):
        found = bounded(*arguments)
        sums.append({(index, ""): value for index, value in enumerate(found)})
        return found

    with monkeypatch.context() as patch:
        patch.setattr(private, "gaussian", np.zeros)
        patch.setattr(private, "random_words", lambda count: np.zeros(count, np.uint64))
        patch.setattr(private, "summary", summed)
        patch.setattr(private, "_bounded_sums", scored)
        return replies(link, content, requests), sums


@pytest.mark.parametrize("study", ["scores", "sums", "glm"])
@pytest.mark.parametrize("row", ROWS)
def test_one_row_changes_no_exact_reply_and_no_other_by_more_than_its_sensitivity(
    row, study, studies, link, monkeypatch
):
    frame, asked = studies
    content = frame.write_csv(include_header=False).encode()
    compare(link, monkeypatch, asked[study], HEADER + content, HEADER + ROWS[row] + b"\n" + content)


@pytest.mark.parametrize("study", ["people", "people, glm"])
@pytest.mark.parametrize("person", ["p1", "p2", "p3", "p6", "", "NA", "1.23E+15"])
def test_nor_do_all_of_one_persons_rows(person, study, studies, link, monkeypatch):
    frame, asked = studies
    header, content = b"id," + HEADER, with_ids(frame).write_csv(include_header=False).encode()
    extra = b"".join(person.encode() + b"," + row[:99] + b"\n" for row in ROWS.values()) * 9
    same = compare(link, monkeypatch, asked[study], header + content, header + extra + content)
    assert same == (not person.startswith("p"))


def compare(link, monkeypatch, asked, *files):
    """Whether all replies were the same."""
    # The stages of a sum carry keys, and the update that is compared here as a `Train`.
    requests = [r for r in asked if not isinstance(r, Sum | SelfReport)]
    (one, sums), (other, more) = (exact_sums(link, monkeypatch, own, requests) for own in files)
    for request, first, second in zip(requests, one, other, strict=True):
        assert isinstance(first, request.reply) and isinstance(second, request.reply), second
        if request.event is None:
            assert wire.encode(first) == wire.encode(second)
        elif isinstance(request, CountCells | CountRows):
            assert np.linalg.norm(first.sums - second.sums) <= request.sensitivity
        elif isinstance(request, NoisedNewtonSums | NoisedFitSums):
            rounding = len(first.sums) ** 0.5
            assert np.linalg.norm(first.sums - second.sums) <= request.sensitivity + rounding
        elif isinstance(request, Train):
            most = request.step.learning_rate * request.noise.clip / request.noise.rows
            assert np.linalg.norm(first.models - second.models, axis=1).max() <= most * 1.001
        else:
            assert isinstance(request, NoisedSummary | Score)
    for first, second in zip(sums, more, strict=True):
        moved = {}
        for cell in first.keys() | second.keys():
            moved[cell[0]] = moved.get(cell[0], 0) + abs(first.get(cell, 0) - second.get(cell, 0))
        assert max(moved.values()) <= 1 + 1e-4
    return list(map(wire.encode, one)) == list(map(wire.encode, other))


def test_noised_replies_follow_from_the_noised_sums_alone(studies, link, monkeypatch):
    """With the sums held still, nothing else of the rows, such as their number, gets through."""
    frame, asked = studies
    are_sums = CountCells | CountRows | Train | NoisedFitSums
    requests = [r for r in asked["scores"] if not isinstance(r, are_sums)]
    summary = private.summary
    monkeypatch.setattr(private, "gaussian", np.zeros)
    monkeypatch.setattr(private, "_bounded_sums", lambda m, t, outputs, _: np.ones(len(outputs)))
    monkeypatch.setattr(
        private, "summary", lambda c, k, n, *_: summary(c, k, n, {}, {"w": {"a": 500}}, None)
    )
    # Rows of the negative class leave the noised count of cases still too.
    fewer = frame.filter((pl.col("outcome") == "yes") | (pl.int_range(len(frame)) > 100))
    one, other = (replies(link, own.write_csv().encode(), requests) for own in (frame, fewer))
    assert not any(isinstance(reply, Failure) for reply in one)
    assert list(map(wire.encode, one)) == list(map(wire.encode, other))


def test_the_comparison_meets_every_request_that_a_private_site_answers(studies):
    assert {type(request) for own in studies[1].values() for request in own} == ANSWERED


@pytest.mark.parametrize("kind", [kind for kind in OF_ROWS if kind not in ANSWERED])
def test_every_other_request_and_statistic_is_refused_at_both_ends(kind):
    request = kind.model_construct(noise=Noise(multiplier=1))
    site = lone_site(table(9, 0))
    site.answer(Describe(label="outcome", dialect=BY_CELL, min_count=5))
    policy = Policy(epsilon=3, requests=PERMISSIONS)
    with pytest.raises(fedmerit.RunError, match="asks for something exact"):
        site.answer(request)
    with pytest.raises(fedmerit.InputError, match="without --epsilon"):
        policy.admit(site.data, request)
    with pytest.raises(fedmerit.RunError, match="no private form"):
        PrivacyBudget(PrivacySettings(epsilon=3), 1).protect({"a": request})
    for field in ("statistic", "path"):
        assert not Sum.model_construct(addend=Addend.model_construct(**{field: request})).is_private


def test_answered_requests_are_refused_in_their_exact_forms(studies):
    asked = {type(request): request for own in ("glm", "scores") for request in studies[1][own]}
    folded = asked[Prepare].model.model_copy(update={"folds": 5})
    changes = [(kind, {"noise": None}) for kind in asked if "noise" in typing.get_type_hints(kind)]
    changes += [
        (Describe, {"dialect": Dialect()}),
        (Describe, {"time": "age"}),
        (Prepare, {"protection": "masks"}),
        (Prepare, {"every_row": True}),
        (Prepare, {"model": folded}),
        (Train, {"with_start_losses": True}),
    ]
    assert len(changes) == 13 and all(request.is_private for request in asked.values())
    both = Addend.model_construct(train=asked[Train], statistic=asked[NoisedNewtonSums])
    assert not Sum.model_construct(addend=both).is_private
    assert not any(asked[kind].model_copy(update=own).is_private for kind, own in changes)


def test_a_site_without_a_usable_row_answers_like_any_other(studies, link):
    # A noised count below the policy's `min_count` would be refused.
    requests = [request for request in studies[1]["scores"] if not isinstance(request, CountRows)]
    found = replies(link, HEADER, requests)
    assert [type(reply) for reply in found] == [request.reply for request in requests]
    trained = next(index for index, r in enumerate(requests) if isinstance(r, Train))
    assert (found[trained].models != requests[trained].models).any()


def test_a_study_cannot_count_a_value_or_make_a_row_the_header(link):
    dialects = [
        {"missing": ("50",)},
        {"separator": "5"},
        {"columns": ("50", "5", "icu", "outcome")},
    ]
    requests = [
        Describe(label="outcome", dialect=Dialect(by_cell=True, **d), min_count=5)
        for d in [{}, *dialects]
    ]
    found = replies(link, HEADER + b"50,5,icu,yes\n" * 9, requests)
    assert all(reply == found[0] for reply in found) and found[0].sha256 == "version 1"
    link.files["a"].write_bytes(HEADER)
    changed = wire.decode(link.gates["a"].answer(wire.encode(requests[0])), Describe.reply)
    assert changed.sha256 == "version 2"


def test_each_cell_is_read_alone(tmp_path):
    cells = ["2,5", "1.5", "1,234", "1.234", "3 kg", "yes", "unknown", "13/01/2020", "02/01/2020"]
    path = tmp_path / "a.csv"
    pl.DataFrame({"x": cells, "y": "no"}).write_csv(path)

    def read(**options):
        column = read_table(path, Dialect(by_cell=True, **options)).columns["x"]
        return np.fmax(column.numbers, column.days)[column.codes].tolist()

    nan = math.nan
    assert read() == pytest.approx([2.5, 1.5, nan, 1.234, 3, 1, nan, 18274, nan], nan_ok=True)
    assert read(decimal="comma", dates="day-first") == pytest.approx(
        [2.5, 1.5, 1.234, 1234, 3, 1, nan, 18274, 18263], nan_ok=True
    )


def test_many_rows_that_cannot_be_used_are_reported_from_noised_counts():
    frames, options = sites((600, 600)), STUDY | {"validation": table(200, 7)}
    unread = frames | {"b": frames["b"].with_columns(dose=pl.lit("1,234"))}
    with pytest.raises(fedmerit.InputError, match=r"Nothing was trained.*--decimal"):
        run_network(unread, **options)
    results = run_network(unread, **options, accept="reading")
    assert [w["site"] for w in results["warnings"] if "ambiguous" in w["detail"]] == ["b"]
    assert results["sites"]["a"]["rows_train"] == pytest.approx(600, abs=30)
    with pytest.raises(fedmerit.InputError, match=r"'b' has about \d+ rows whose label"):
        run_network(frames | {"b": frames["b"].with_columns(outcome=pl.lit("ill"))}, **options)


def test_a_finished_run_holds_no_hash_and_an_unfinished_one_notices_a_changed_file(tmp_path):
    files, out = write(tmp_path, sites((600, 600))), tmp_path / "run"
    stopped_after(2, files, **STUDY | {"rounds": 2}, out=out)
    content, hashes = files[0].read_bytes(), json.loads((out / "hashes.json").read_text())
    files[0].write_bytes(content + b"50,5,icu,yes\n")
    with pytest.raises(fedmerit.InputError, match="file of 'a' has changed"):
        run_network(resume=True, out=out)
    files[0].write_bytes(content)
    assert run_network(resume=True, out=out)["protection"]["neighbours"] == "add or remove one row"
    assert not any(hashes["a"].encode() in p.read_bytes() for p in out.rglob("*") if p.is_file())
    assert "counts of rows in this" in (out / "report.html").read_text() and fedmerit.verify(out)


def test_removing_an_example_moves_no_other_between_the_sides():
    class Augmented(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs + torch.rand(3), label

    inputs, labels = torch.arange(600.0).reshape(200, 3), torch.zeros(200)

    def held(start):
        examples = read_table(Augmented(inputs[start:], labels[start:]), BY_CELL).examples
        empty = np.zeros((200 - start, 0), np.int32)
        return private.held_out(Rows(empty, empty, np.zeros(len(empty)), examples), 0.3, True)

    assert (held(0)[1:] == held(1)).all() and 40 < held(0).sum() < 80


def test_a_sites_delta_lasts_for_any_number_of_studies(tmp_path):
    noise = Noise(multiplier=100, delta=1e-5 / 6)
    request = NoisedSummary(classes="words", noise=noise)
    used = [spend("a", tmp_path, str(n), request, 3, 1e-5).noise.delta for n in range(60)]
    written = [json.loads(line)["event"]["delta"] for line in (tmp_path / SPENT).open()]
    assert used == written and used[0] == noise.delta and sum(used) <= 0.5e-5


def test_a_half_written_line_costs_nothing_and_a_damaged_one_is_named(tmp_path):
    request, path = CountRows(noise=Noise(multiplier=100)), tmp_path / SPENT
    spend("a", tmp_path, "one", request, 3, 1e-5)
    line = path.read_bytes()
    for cut in range(len(line)):
        path.write_bytes(line + line[:cut])
        spend("a", tmp_path, "one", request, 3, 1e-5)
        assert path.read_bytes() == line * (2 + (cut == len(line) - 1))
    path.write_bytes(line[:20] + b"\n" + line)
    with pytest.raises(fedmerit.InputError, match=r"line 1 of its spent\.jsonl is damaged"):
        spend("a", tmp_path, "one", request, 3, 1e-5)
