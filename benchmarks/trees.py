"""`--model trees` beside XGBoost: on the pooled rows, and at each credit site alone.

Both are judged on the same 30% of the rows, and both keep a tenth of the rest to stop on. Times are
processor seconds over all threads, from tables in memory to a model.
"""

import sys
import time
from dataclasses import replace

import numpy as np
import polars as pl
import xgboost
from sklearn.metrics import roc_auc_score
from tables import DATA, deal, pooled

from fedmerit.models.registry import FAMILIES
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

SEEDS, SHARES = range(5), (0.6, 0.25, 0.1, 0.05)
OURS = {name: setting.default for name, setting in FAMILIES["trees"].settings.items()}
_TUNED = "slow, sampled, refitted on all training rows"
RIVALS = {
    "same settings": {
        "max_depth": OURS["depth"],
        "eta": OURS["shrinkage"],
        "lambda": OURS["penalty"],
        "max_bin": OURS["bins"],
    },
    "its defaults": {},
    _TUNED: {"max_depth": 5, "eta": 0.04, "subsample": 0.8, "colsample_bytree": 0.6},
}


class Stopwatch(ProgressListener):
    def started(self, title, done, rounds):
        self.seconds = time.process_time()

    def finished(self):
        self.seconds = time.process_time() - self.seconds


def rows_of(name):
    if name == "adult":
        return pooled("adult").with_columns(pl.col("y").str.contains(">").cast(int))
    table = pl.read_csv(DATA / "credit" / "UCI_Credit_Card.csv", infer_schema_length=None)
    return table.drop("ID").rename({"default.payment.next.month": "y"})


def federated(sites, judged, seed, out=None, **options):
    """The results, the seconds of the rounds, and those of the whole run."""
    options |= {"label": "y", "model": "trees", "measure": "none", "seed": seed, "out": out}
    start, watch = time.process_time(), Stopwatch()
    inputs = gather(sites, options | {"validation": judged})
    results = run_study(replace(inputs, with_baselines=False), watch)
    return results, watch.seconds, time.process_time() - start


def rival(training, judged, settings, seed):
    """Its scores for the judged rows, its trees grown, and its seconds."""
    both = pl.concat([training, judged]).drop("y")
    kinds = ["c" if kind == pl.String else "q" for kind in both.dtypes]
    x = both.with_columns(pl.col(pl.String).rank("dense")).to_numpy().astype(np.float32)
    x, new, y = x[: len(training)], x[len(training) :], training["y"].to_numpy()
    stops = np.random.default_rng(seed).random(len(y)) < OURS["stop-share"]
    start, form = time.process_time(), {"feature_types": kinds, "enable_categorical": True}
    fitted = xgboost.DMatrix(x[~stops], y[~stops], **form)
    # Threads that wait for a busy machine's cores would add to its time.
    every = {"objective": "binary:logistic", "nthread": 1, "seed": seed, **settings}
    booster = xgboost.train(
        every,
        fitted,
        2000,
        evals=[(xgboost.DMatrix(x[stops], y[stops], **form), "stop")],
        early_stopping_rounds=round(OURS["patience"] * max(1, 0.15 / settings.get("eta", 0.3))),
        verbose_eval=False,
    )
    grown, best = booster.num_boosted_rounds(), booster.best_iteration + 1
    if settings is RIVALS[_TUNED]:
        booster = xgboost.train(every, xgboost.DMatrix(x, y, **form), best)
    seconds = time.process_time() - start
    return booster.predict(xgboost.DMatrix(new, **form), iteration_range=(0, best)), grown, seconds


def split(name, seed):
    table = rows_of(name)
    training, judged = deal(table, (0.7, 0.3), len(table), seed).values()
    return training, deal(training, SHARES, len(training), seed), judged


def beside_pooled(name):
    found = {}
    for seed in SEEDS:
        training, sites, judged = split(name, seed)
        results, seconds, whole = federated(sites, judged, seed)
        ours = results["model"]["auroc"], results["trees"]["grown"]
        found.setdefault("fedmerit, rounds", []).append((*ours, seconds))
        found.setdefault("fedmerit, whole run", []).append((*ours, whole))
        for title, settings in RIVALS.items():
            scores, *cost = rival(training, judged, settings, seed)
            own = roc_auc_score(judged["y"], scores), *cost
            found.setdefault(f"XGBoost, {title}", []).append(own)
    for title, own in found.items():
        auroc, trees, seconds = np.mean(own, axis=0)
        print(f"| {name} | {title} | {auroc:.4f} | {trees:.0f} | {seconds:.2f} |")


def beside_alone():
    """The sites are alike, so the judged rows stand for each one's future customers."""
    gains = {}
    for seed in SEEDS:
        _, sites, judged = split("credit", seed)
        ours = federated(sites, judged, seed)[0]["model"]["auroc"]
        for own in sites.values():
            for title, settings in RIVALS.items():
                alone = roc_auc_score(judged["y"], rival(own, judged, settings, seed)[0])
                gains.setdefault((len(own), title), []).append((alone, ours - alone))
    for (rows, title), own in gains.items():
        (alone, gain), error = (
            np.mean(own, axis=0),
            np.std(own, axis=0, ddof=1)[1] / len(own) ** 0.5,
        )
        print(f"| {rows:,} | {title} | {alone:.4f} | {gain:+.4f} ± {error:.4f} |")


if __name__ == "__main__":
    _, sites, judged = split("adult", 0)
    federated(sites, judged, 0, set="trees=2")  # Loads the compiled kernels.
    print("| Data | Program | AUROC | Trees grown | Seconds |")
    for name in ("adult", "credit"):
        beside_pooled(name)
    if "pooled" not in sys.argv:
        print("\n| Site's rows | XGBoost with | AUROC alone | Gain from joining ± standard error |")
        beside_alone()
