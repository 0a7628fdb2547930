"""What a site computes, and what it lets out."""

import numpy as np
import polars as pl
import pytest
from helpers import ALL_MEASURES, run_network, sites
from sklearn import metrics as reference

import fedmerit
from fedmerit.contrib.planted import plant
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import LabelClass, NumberFeature, Schema, Target
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.messages import Trained
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.federation.release import Release
from fedmerit.federation.site import sampling
from fedmerit.runs.study.settings import Fault


def test_binary_metrics_equal_scikit_learns_with_ties():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(4, 300, 1)).round(1), random.integers(2, size=300)
    for metric, theirs in {
        "auroc": lambda z: reference.roc_auc_score(labels, z),
        "loss": lambda z: reference.log_loss(labels, 1 / (1 + np.exp(-z))),
        "accuracy": lambda z: reference.accuracy_score(labels, z > 0),
    }.items():
        ours = TASKS["binary"].score(metric, logits, labels)
        assert ours == pytest.approx([theirs(z[:, 0]) for z in logits])


def test_multiclass_auroc_covers_the_classes_that_a_site_has():
    random = np.random.default_rng(1)
    logits, labels = random.normal(size=(1, 200, 4)), random.choice([0, 1, 3], 200)
    chances = np.exp(logits[0]) / np.exp(logits[0]).sum(axis=1, keepdims=True)
    areas = [reference.roc_auc_score(labels == c, chances[:, c]) for c in (0, 1, 3)]
    assert TASKS["multiclass"].score("auroc", logits, labels) == pytest.approx(np.mean(areas))
    loss = reference.log_loss(labels, chances, labels=range(4))
    assert TASKS["multiclass"].score("loss", logits, labels) == pytest.approx(loss)


def test_r2_equals_scikit_learns():
    outputs, targets = np.random.default_rng(2).normal(size=(2, 50))
    ours = TASKS["regression"].score("r2", outputs[None, :, None], targets)
    assert ours == pytest.approx(reference.r2_score(targets, outputs))


@pytest.mark.parametrize("seed", range(20))
def test_the_holdout_gives_every_class_its_share(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(4, random.integers(5, 400), p=[0.6, 0.3, 0.07, 0.03])
    held = sampling.hold_out(labels, True, 0.3, random)
    assert held.sum() == round(0.3 * len(labels))
    for label in range(4):
        assert abs(held[labels == label].sum() - 0.3 * (labels == label).sum()) < 1.5


@pytest.mark.parametrize("rows", [1, 31, 32, 33, 100])
def test_every_row_is_used_once_an_epoch(rows):
    batches = sampling.batches(rows, 32, 3, np.random.default_rng(0))
    assert np.bincount(batches[batches >= 0]).tolist() == [3] * rows


def test_planted_noise_has_the_stated_size():
    random = np.random.default_rng(0)
    classes = tuple(LabelClass(name=name, keys=(name,), rows=1) for name in "abc")
    schema = Schema(
        numbers=(
            NumberFeature(key="x", name="x", is_date=False, mean=0, scale=1, has_missing=True),
        ),
        categories=(),
        target=Target(key="y", name="y", task="multiclass", numeric=False, classes=classes),
    )
    rows = Rows(
        random.normal(size=(20_000, 2)), np.zeros((20_000, 0)), random.integers(3, size=20_000)
    )
    relabelled = plant(Fault(kind="label-noise", level=0.3), rows, schema, random)
    assert (relabelled.targets != rows.targets).sum() == 6000
    noisy = plant(Fault(kind="feature-noise", level=0.75), rows, schema, random).numbers
    assert noisy[:, 0].std() == pytest.approx(1, abs=0.02)
    assert np.corrcoef(noisy[:, 0], rows.numbers[:, 0])[0, 1] == pytest.approx(0.8, abs=0.01)
    assert (noisy[:, 1] == rows.numbers[:, 1]).all()


def leaves(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | np.ndarray):
        return [leaf for part in value for leaf in leaves(part)]
    return [value]


def everything_sent(monkeypatch, rows):
    sent, answer = [], Release.answer

    def listen(site, request):
        sent.append(answer(site, request))
        return sent[-1]

    tables = {
        site: frame.with_columns(
            name=pl.Series([f"secret {site}{i}" for i in range(rows)]),
            ward=pl.Series(["secret ward", *frame["ward"][1:]]),
            dose=pl.Series([987.654, *frame["dose"][1:]]),
            lone=pl.Series([876.543, *[None] * (rows - 1)]),
        )
        for site, frame in sites((rows, rows)).items()
    }
    with monkeypatch.context() as patch:
        patch.setattr(Release, "answer", listen)
        run_network(tables, label="outcome", rounds=2, measure=ALL_MEASURES)
    # A simulated site quotes a wild cell to its own user. A real site's policy withholds it.
    return leaves([reply.model_dump(exclude={"oddities"}) for reply in sent])


def test_no_reply_carries_rows(monkeypatch):
    few, many = everything_sent(monkeypatch, 400), everything_sent(monkeypatch, 3000)
    assert len(few) >= len(many), "what a site sends must not grow with its rows"
    assert "icu" in few
    for leaf in few + many:
        assert not any(secret in str(leaf) for secret in ("secret", "987.65", "876.54"))


def test_a_reply_of_the_wrong_shape_is_rejected_by_name(monkeypatch):
    answer = Release.answer

    def truncate(site, request):
        reply = answer(site, request)
        if site.data.name == "b" and isinstance(reply, Trained):
            return Trained(models=reply.models[:, :-1], losses=reply.losses)
        return reply

    monkeypatch.setattr(Release, "answer", truncate)
    with pytest.raises(fedmerit.RunError, match="Site 'b' sent a malformed reply"):
        run_network(sites(), label="outcome", rounds=1)


@pytest.mark.parametrize("ways", [2, 5])
def test_a_stack_cut_into_parts_gives_the_same_replies(ways, monkeypatch):
    answer, cut = Release.answer, set()

    def compared(site, request):
        whole = answer(site, request)
        if isinstance(request, Train | Score) and len(parts := request.in_parts(ways)) > 1:
            joined = request.joined([answer(site, part) for part in parts])
            np.testing.assert_equal(joined.model_dump(), whole.model_dump())
            cut.add(type(request))
        return whole

    monkeypatch.setattr(Release, "answer", compared)
    options = {"model": "linear", "algorithm": "scaffold", "measure": "shapley"}
    run_network(sites(), label="outcome", rounds=2, **options)
    assert cut == {Train, Score}


def test_the_pooled_model_has_every_row_though_the_first_site_rides_free():
    options = {"label": "outcome", "model": "trees", "set": {"trees": 3}, "measure": "none"}
    assert run_network(sites(), **options, plant="a=free-rider")["pooled"]["utility"] > 0.7
