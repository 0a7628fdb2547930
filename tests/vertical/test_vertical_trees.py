"""Boosted trees across parties, plain and encrypted."""

import numpy as np
import polars as pl
import pytest
import xgboost
from helpers import already_read, parties, stopped_after, values
from sklearn.metrics import roc_auc_score

import fedmerit
from fedmerit.federation.release import Release
from fedmerit.vertical.mail import Mailbox
from fedmerit.vertical.queries import PartyOperation

pytestmark = pytest.mark.usefixtures("reused_matching")

OPTIONS = {"vertical": True, "id": "id", "label": "outcome", "model": "trees", "rounds": 2}
NEW = parties(200, 5)


def pooled(joined, part):
    return np.hstack([party.inputs[part] for party in joined.values()])


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_trees_are_xgboosts_on_the_pooled_columns(task, joined):
    settings = "trees=8,depth=2,stop-share=0,min-leaf=1,bins=4096"
    results = fedmerit.run(
        parties(900, task=task), **OPTIONS, set=settings, min_count=1, measure="none"
    )
    holder, is_binary = joined["bank"], task == "binary"
    model = xgboost.train(
        {"objective": "binary:logistic" if is_binary else "reg:squarederror", "tree_method": "exact",
         "max_depth": 2, "eta": 0.15, "lambda": 5, "min_child_weight": 0,
         "base_score": float(holder.training_labels.mean())},
        xgboost.DMatrix(pooled(joined, "training"), holder.training_labels), 8,
    )  # fmt: skip
    scores = model.predict(xgboost.DMatrix(pooled(joined, "validation")))
    labels = holder.rows["validation"].targets
    losses = -np.log(np.where(labels, scores, 1 - scores)) if is_binary else (scores - labels) ** 2
    assert results["model"]["loss"] == pytest.approx(losses.mean(), rel=3e-3)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.slow
def test_the_encrypted_form_equals_the_plain_one_and_sends_no_gradient(task, tmp_path, monkeypatch):
    tables, options = already_read(parties(150, task=task)), OPTIONS | {"set": "trees=2,depth=2"}
    if task == "multiclass":  # Each class of each coalition costs an encryption a row.
        del tables["telco"]
    plain, sent, write = fedmerit.run(tables, **options, out=tmp_path / "plain"), [], Mailbox.write

    def noted(box, topic, *recipients, **arrays):
        if topic == "gradients" and recipients != ("bank",):
            sent.extend(own.shape[-1] for own in arrays["values"])
        write(box, topic, *recipients, **arrays)

    monkeypatch.setattr(Mailbox, "write", noted)
    hidden = fedmerit.run(tables, **options, protocol="secureboost", out=tmp_path / "hidden")
    assert set(sent) == {512} and hidden["contributions"] == plain["contributions"]
    first, second = (fedmerit.predict(tmp_path / name, NEW) for name in ("plain", "hidden"))
    assert first.equals(second) and first["score"].n_unique() > 3


@pytest.mark.slow
def test_it_resumes_pays_predicts_as_it_scored_and_flags_a_free_rider(tmp_path, joined):
    frames = parties(600)
    options = OPTIONS | {"rounds": 4, "set": "trees=24", "pool": 100, "plant": "telco=free-rider"}
    whole = fedmerit.run(frames, **options)
    stopped_after(2, frames, **options, out=tmp_path)
    results = fedmerit.run(frames, **options, out=tmp_path, resume=True)
    assert results == whole and fedmerit.verify(tmp_path)
    assert (
        results["payouts"]["telco"] == "0.00"
        and min(values(results)[p] for p in ("bank", "shop")) > 0.05
    )
    assert [f["site"] for f in results["flags"] if f["kind"] == "free-rider"] == ["telco"]
    scores = fedmerit.predict(tmp_path, frames)["score"]
    assert (
        roc_auc_score(frames["bank"]["outcome"] == "yes", scores) > results["model"]["auroc"] > 0.8
    )


def test_a_party_of_trees_cannot_be_asked_for_an_embedding(monkeypatch):
    answer = Release.answer

    def swapped(site, request):
        if isinstance(request, PartyOperation) and request.operation == "offer splits":
            request = request.model_copy(update={"operation": "send embeddings"})
        return answer(site, request)

    monkeypatch.setattr(Release, "answer", swapped)
    with pytest.raises(fedmerit.RunError, match="an operation that split does not have"):
        fedmerit.run(parties(100), **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "trees"])
def test_real_sites_predict_together_and_only_the_label_holder_gets_the_result(model, link):
    policy = 'approval = "ask"\nvertical = ["split"]\nmodels = ["mlp", "trees"]\n'
    run, settings = link.folder / "run", {"set": "trees=6"} if model == "trees" else {}
    fedmerit.run(parties(300), **OPTIONS | {"model": model}, **settings, measure="none", out=run)
    kit = link.folder / "kit"
    new = NEW | {"bank": NEW["bank"].drop("outcome"), "shop": NEW["shop"][10:].reverse()}
    link.save(new)
    for site in new:
        link.set_policy(site, policy)
    with pytest.raises(fedmerit.InputError, match="predict"):
        fedmerit.predict(run, kit=kit)
    for site in new:
        link.set_policy(site, policy + 'requests = ["describe", "align", "predict"]')
    assert fedmerit.predict(run, kit=kit).row(0) == ("bank", 190, "predictions/1.csv")
    found = pl.read_csv(link.folder / "bank/predictions/1.csv").sort("id")
    assert found["id"].to_list() == list(range(10, 200))
    assert found["score"].to_numpy() == pytest.approx(
        fedmerit.predict(run, NEW)["score"][10:].to_numpy()
    )
    assert not (link.folder / "shop/predictions").exists()
