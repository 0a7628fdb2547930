"""With --label-epsilon, other parties' gradients follow from randomised labels alone."""

import numpy as np
import polars as pl
import pytest
from helpers import parties, stopped_after
from scipy.special import expit

import fedmerit
from fedmerit.data.schema import LabelClass, Target
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.vertical.party import party
from fedmerit.vertical.party.encrypted import LinearOperations
from fedmerit.vertical.party.party import private_labels
from fedmerit.vertical.queries import Join

pytestmark = pytest.mark.usefixtures("reused_matching")

OPTIONS = {"vertical": True, "id": "id", "label": "outcome", "rounds": 2, "epochs": 1}
OPTIONS |= {"protocol": "secureml", "measure": "none"}
CLASSES = tuple(LabelClass(name=name, keys=(name,), rows=0) for name in ("no", "yes"))
TARGET = Target(key="y", name="y", task="binary", numeric=False, classes=CLASSES)


@pytest.mark.parametrize("epsilon", [0.5, 2])
def test_labels_flip_at_the_stated_odds_stay_unbiased_and_follow_the_person(epsilon):
    ids = list(map(str, range(20_000)))
    for label in (0, 1):
        labels = np.full(len(ids), float(label))
        noised = private_labels(labels, ids, TARGET, epsilon, b"key")
        assert ((noised > 0.5) == label).mean() == pytest.approx(expit(epsilon), abs=0.012)
        assert noised.mean() == pytest.approx(label, abs=4 * noised.std() / len(ids) ** 0.5)
    assert (
        private_labels(labels[:99], ids[98::-1], TARGET, epsilon, b"key") == noised[98::-1]
    ).all()
    assert (private_labels(labels[:99], ids[:99], TARGET, epsilon, b"other") != noised[:99]).any()


def test_a_run_at_a_lower_epsilon_adds_nothing_and_swapped_classes_draw_alike():
    ids, labels = list(map(str, range(20_000))), np.zeros(20_000)
    high, low = (private_labels(labels, ids, TARGET, e, b"key") > 0.5 for e in (1, 0.9))
    # The second must follow from the first by the same chance, whether the first was true or not.
    further = (1 - np.tanh(0.45) / np.tanh(0.5)) / 2
    for flipped in (False, True):
        assert (high != low)[high == flipped].mean() == pytest.approx(further, abs=0.012)
    swapped = TARGET.model_copy(update={"classes": CLASSES[::-1]})
    assert ((private_labels(1 - labels, ids, swapped, 1, b"key") < 0.5) == high).all()


def test_a_second_party_with_labels_keeps_them():
    tables = parties(60)
    tables["shop"] = tables["shop"].with_columns(tables["bank"]["outcome"])
    with pytest.raises(fedmerit.InputError, match="keep the label in one file"):
        fedmerit.run(tables, **OPTIONS, label_epsilon=1)


@pytest.mark.parametrize("protocol", ["secureml", pytest.param("paillier", marks=pytest.mark.slow)])
def test_true_labels_reach_other_parties_only_through_the_randomised_ones(protocol, monkeypatch):
    seen, apply = [], LinearOperations.learn

    def watched(context, gradient):
        if context.party.name == "shop":
            seen[-1].append(gradient)
            assert not any(found.rows for found in context.party.schema.target.classes)
        apply(context, gradient)

    monkeypatch.setattr(LinearOperations, "learn", watched)
    monkeypatch.setattr(party, "private_labels", lambda labels, *_: np.arange(len(labels)) % 2.0)
    tables = parties(80)
    others = tables["bank"].with_columns(outcome=pl.Series(["yes", "no", "no", "no"] * 20))
    for bank in (tables["bank"], others):
        seen.append([])
        fedmerit.run(tables | {"bank": bank}, **OPTIONS | {"protocol": protocol}, label_epsilon=1)
    assert np.abs(seen[0]).max() > 0.01 and np.allclose(*seen, atol=1e-3)


def test_a_site_can_insist_and_a_resume_draws_nothing_new(link, tmp_path, monkeypatch):
    link.save(parties(120))
    for site in link.files:
        policy = TEMPLATE.replace("vertical = []", 'vertical = ["secureml"]')
        link.set_policy(site, policy.replace("# label_epsilon", "label_epsilon"))
    for epsilon in (None, 3):
        with pytest.raises(fedmerit.InputError, match="without --label-epsilon 2 or less"):
            link.run(**OPTIONS, label_epsilon=epsilon)
    drawn, sent = [], []
    monkeypatch.setattr(
        party, "private_labels", lambda *a: drawn.append(private_labels(*a)) or drawn[-1]
    )
    link.meddle = lambda site, request, reply: sent.append(request) or reply
    options = OPTIONS | {"label_epsilon": 1, "out": tmp_path / "run"}
    stopped_after(1, None, **options, engine="flare")
    results = fedmerit.run(**options, engine="flare", resume=True)
    fedmerit.run(link.files, **OPTIONS, label_epsilon=1)
    assert (drawn[0] == drawn[1]).all() and (drawn[0] != drawn[2]).any()
    assert {r.label_epsilon for r in sent if isinstance(r, Join)} == {1}
    assert fedmerit.verify(tmp_path / "run")
    assert "label privacy at epsilon 1" in (tmp_path / "run" / "report.html").read_text()
    assert "labels-exposed" not in {warning["kind"] for warning in results["warnings"]}


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("binary", {"protocol": "split"}, "is for --protocol paillier or secureml"),
        ("regression", {}, "randomises two classes"),
    ],
)
def test_it_is_refused_where_it_would_not_hold(task, options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.run(parties(60, task=task), **OPTIONS | options, label_epsilon=1)
