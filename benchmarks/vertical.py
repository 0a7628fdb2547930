"""Vertical studies: model quality, fair training, each protocol's cost, and a slow party."""

import functools
import sys
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import polars as pl
from tables import DATA

import fedmerit
from fedmerit.demo import adult
from fedmerit.deploy import messages as wire
from fedmerit.federation.engines.local import LocalEngine
from fedmerit.federation.release import Release
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.connect import already_read
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener
from fedmerit.vertical.party.party import Party

CREDIT = {
    party: DATA / "credit" / f"default_credit_hetero_{party}.csv" for party in ("guest", "host")
}
OPTIONS, SEEDS = {"vertical": True, "id": "id", "label": "y"}, range(5)


class Clock(ProgressListener):
    def __init__(self, traffic=None):
        self.traffic, self.marks = traffic or Counter(), []

    def round_done(self, record):
        self.marks.append((time.perf_counter(), self.traffic.copy(), record.model[""]["loss"]))


@contextmanager
def matching_once():
    """The same ids give the same intersection, so the slow steps of matching are kept from the first run."""
    answer, kept = Release.answer, {}

    def remembering(site, request):
        if getattr(request, "operation", None) not in ("psi_request", "psi_response", "intersect"):
            return answer(site, request)
        key = site.data.name, request.operation, request.roles.parties
        return kept.get(key) or kept.setdefault(key, answer(site, request))

    with mock.patch.object(Release, "answer", remembering):
        yield


@functools.cache
def credit():
    return already_read(gather(CREDIT, OPTIONS)).files


def quality():
    with matching_once():
        for model in ("mlp", "linear"):
            runs = [fedmerit.run(credit(), **OPTIONS, model=model, seed=seed) for seed in SEEDS]
            scores = np.array([[r["model"]["auroc"], *r.sites["utility_alone"]] for r in runs])
            print(
                model,
                "together, guest, host:",
                scores.mean(axis=0).round(3),
                scores.min(axis=0).round(3),
            )
        host = pl.read_csv(CREDIT["host"])
        noise = pl.DataFrame(np.random.default_rng(0).normal(size=(len(host), 10))).with_columns(
            host["id"]
        )
        for name, extra in (("noise", noise), ("copy", host)):
            for seed in SEEDS:
                found = fedmerit.run(credit() | {name: extra}, **OPTIONS, seed=seed)[
                    "contributions"
                ]["shapley"]
                print(
                    name,
                    {
                        p: [round(100 * f[k], 1) for k in ("share", "share_low", "share_high")]
                        for p, f in found.items()
                    },
                )


def trees():
    """Beside XGBoost on the same rows with the columns pooled, and the encrypted form's cost."""
    import xgboost
    from sklearn.metrics import roc_auc_score

    joined, start = {}, Party.__init__

    def kept(party, *given):
        start(party, *given)
        joined[party.name] = party

    with matching_once(), mock.patch.object(Party, "__init__", kept):
        options, scores = OPTIONS | {"model": "trees", "measure": "none"}, []
        for seed in SEEDS:
            ours = fedmerit.run(credit(), **options, seed=seed)["model"]["auroc"]
            training, held = (
                (
                    np.hstack([p.inputs[part] for p in joined.values()]),
                    joined["guest"].rows[part].targets,
                )
                for part in ("training", "validation")
            )
            model = xgboost.XGBClassifier(n_estimators=300, max_depth=4, learning_rate=0.03)
            scores.append(
                [ours, roc_auc_score(held[1], model.fit(*training).predict_proba(held[0])[:, 1])]
            )
        print(
            "trees, XGBoost:",
            np.mean(scores, axis=0).round(4),
            "most behind",
            np.diff(scores).max().round(4),
        )
        for protocol in ("split", "secureboost"):
            clock = Clock()
            run_study(
                gather(credit(), options | {"protocol": protocol, "set": "trees=1", "rounds": 1}),
                clock,
            )
            print(f"{protocol}: {clock.marks[1][0] - clock.marks[0][0]:.2f} s a tree", flush=True)


def fair():
    rows = adult().with_row_index("id").rename({"income": "y"})
    own = ["age", "sex", "race", "marital-status", "relationship", "native-country", "y"]
    tables = already_read(
        gather({"bank": rows.select("id", *own), "work": rows.drop(own)}, OPTIONS)
    ).files
    options = OPTIONS | {"sensitive": "sex", "fair": "equal-opportunity", "measure": "none"}
    with matching_once():
        for method in ("constraint", "fedfair"):
            for way in ({}, {"staleness": 3}, {"protocol": "vfb2"}):
                runs = [
                    fedmerit.run(tables, **options, **way, mitigation=method, seed=s)["mitigation"]
                    for s in SEEDS
                ]
                means = [
                    np.mean([r[side][key] for r in runs])
                    for key in ("gap", "accuracy")
                    for side in ("before", "after")
                ]
                print(
                    method,
                    way,
                    "gap and accuracy, before and after:",
                    np.round(means, 4),
                    flush=True,
                )


def cost():
    """One epoch over 21,000 training rows, with the three coalitions and their scoring."""
    traffic, exchange = Counter(start=0), LocalEngine.exchange

    def counted(engine, requests, announce):
        replies = exchange(engine, requests, announce)
        sizes = (len(wire.encode(message)) for message in (*requests.values(), *replies.values()))
        traffic.update(exchanges=1, bytes=sum(sizes))
        return replies

    ways = [
        ("split", "mlp"),
        *((protocol, "linear") for protocol in ("split", "vfb2", "secureml", "paillier")),
    ]
    with matching_once(), mock.patch.object(LocalEngine, "exchange", counted):
        for protocol, model in ways:
            clock, options = (
                Clock(traffic),
                OPTIONS | {"protocol": protocol, "model": model, "rounds": 1},
            )
            began = time.perf_counter()
            run_study(gather(credit(), options), clock)
            (start, before, _), (end, after, _) = clock.marks
            used = after - before
            print(
                f"{protocol} {model}: {end - start:.2f} s, {used['bytes'] / 1e6:.1f} MB, {used['exchanges']} "
                f"exchanges; before training {start - began:.1f} s, {before['bytes'] / 1e6:.1f} MB so far",
                flush=True,
            )


def slow():
    """A party's operation takes 2 ms for each of its steps, and the slow party's four times that."""
    with matching_once():
        answer, curves = Release.answer, {}

        def slowed(site, request):
            spans = [
                span
                for span in (getattr(request, name, None) for name in ("backward", "forward"))
                if span
            ]
            steps = max((end - start for start, end in spans), default=0)
            time.sleep(0.002 * steps * (4 if site.data.name == "host" else 1))
            return answer(site, request)

        with mock.patch.object(Release, "answer", slowed):
            for staleness in (0, 3):
                clock, options = (
                    Clock(),
                    {"protocol": "vfb2", "staleness": staleness, "measure": "none"},
                )
                run_study(gather(credit(), OPTIONS | options), clock)
                curves[staleness] = [
                    (moment - clock.marks[0][0], loss) for moment, _, loss in clock.marks
                ]
    goal = 1.001 * curves[0][-1][1]
    for staleness, curve in curves.items():
        reached = next((f"{moment:.1f} s" for moment, loss in curve if loss <= goal), "never")
        print(
            f"staleness {staleness}: loss {goal:.4f} after {reached}; {curve[-1][1]:.4f} after "
            f"{curve[-1][0]:.1f} s"
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["quality", "trees", "fair", "cost", "slow"]:
        {"quality": quality, "trees": trees, "fair": fair, "cost": cost, "slow": slow}[part]()
