"""`--model trees` beside XGBoost: its `speed`, and its quality on the `pooled` rows and `alone`.

For quality, both are judged on the same 30% of the rows, and keep a tenth of the rest to stop on.
For speed, XGBoost grows as many trees as ours did, with the same settings, on as many rows and on
all cores. Ours runs with its default safeguards. Times are seconds on the clock.
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
import rival_xgboost
import xgboost
from processes import FEDMERIT, measured
from scale import write_rows
from sklearn.metrics import roc_auc_score
from tables import DATA, deal, pooled

from fedmerit.demo import site_tables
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
        self.seconds = time.perf_counter()

    def finished(self):
        self.seconds = time.perf_counter() - self.seconds


def rows_of(name):
    if name == "adult":
        return pooled("adult").with_columns(pl.col("y").str.contains(">").cast(int))
    table = pl.read_csv(DATA / "credit" / "UCI_Credit_Card.csv", infer_schema_length=None)
    return table.drop("ID").rename({"default.payment.next.month": "y"})


def federated(sites, **options):
    """The results, and the seconds of the rounds. These include agreeing bins and scoring."""
    options, watch = {"label": "y", "model": "trees", "measure": "none"} | options, Stopwatch()
    results = run_study(replace(gather(sites, options), with_baselines=False), watch)
    return results, watch.seconds


def rival(training, judged, settings, seed):
    """Its scores for the judged rows, and its trees grown."""
    both = pl.concat([training, judged]).drop("y")
    kinds = ["c" if kind == pl.String else "q" for kind in both.dtypes]
    x = both.with_columns(pl.col(pl.String).rank("dense")).to_numpy().astype(np.float32)
    x, new, y = x[: len(training)], x[len(training) :], training["y"].to_numpy()
    stops = np.random.default_rng(seed).random(len(y)) < OURS["stop-share"]
    form = {"feature_types": kinds, "enable_categorical": True}
    fitted = xgboost.DMatrix(x[~stops], y[~stops], **form)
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
    return booster.predict(xgboost.DMatrix(new, **form), iteration_range=(0, best)), grown


def split(name, seed):
    table = rows_of(name)
    training, judged = deal(table, (0.7, 0.3), len(table), seed).values()
    return training, deal(training, SHARES, len(training), seed), judged


def beside_pooled():
    print("| Data | Program | AUROC | Trees grown |")
    for name in ("adult", "credit"):
        found = {}
        for seed in SEEDS:
            training, sites, judged = split(name, seed)
            results, _ = federated(sites, validation=judged, seed=seed)
            ours = results["model"]["auroc"], results["trees"]["grown"]
            found.setdefault("fedmerit", []).append(ours)
            for title, settings in RIVALS.items():
                scores, grown = rival(training, judged, settings, seed)
                own = roc_auc_score(judged["y"], scores), grown
                found.setdefault(f"XGBoost, {title}", []).append(own)
        for title, own in found.items():
            auroc, trees = np.mean(own, axis=0)
            print(f"| {name} | {title} | {auroc:.4f} | {trees:.0f} |")


def beside_alone():
    """The sites are alike, so the judged rows stand for each one's future customers."""
    print("| Site's rows | XGBoost with | AUROC alone | Gain from joining ± standard error |")
    gains = {}
    for seed in SEEDS:
        _, sites, judged = split("credit", seed)
        ours = federated(sites, validation=judged, seed=seed)[0]["model"]["auroc"]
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


def timed(title, files, trees, repeats):
    """The medians of turns. A round has ten trees, as by default."""
    own = {"set": f"trees={trees}", "rounds": trees // 10}
    flags = [
        "--label",
        "y",
        "--model",
        "trees",
        "--measure",
        "none",
        "--skip-pooled",
        "--out",
        "run",
    ]
    flags += [f"--{name}={value}" for name, value in own.items()]
    table, rounds, whole = rival_xgboost.read(files), [], []
    for _ in range(repeats):
        results, seconds = federated(files, **own)
        found = results["trees"]
        sizes = found["grown"], found["rows_fitted"], found["rows_stopping"]
        same = [RIVALS["same settings"], *sizes]
        rounds.append((rival_xgboost.fit(table, *same)[2], seconds))
        line = [sys.executable, rival_xgboost.__file__, json.dumps(same), *files]
        theirs = measured(line)
        whole.append((theirs.seconds, measured([*FEDMERIT, "run", *files, *flags]).seconds))
    scores = f"{float(theirs.output):.3f}, {results['model']['auroc']:.3f}"
    for job, turns in (("the rounds alone", rounds), ("with reading", whole)):
        rivals, ours = map(median, zip(*turns, strict=True))
        times = f"{rivals:.2f} | {ours:.2f} | {rivals / ours:.2f}"
        print(f"| {title} | {job} | {sizes[0]} | {scores} | {times} |", flush=True)


def speed(rows=500_000):
    """Only our command also checks the files, grows a model for each site alone and writes a report."""
    print("| Data | Job | Trees | AUROCs | XGBoost | fedmerit | Ratio |")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        for site, table in site_tables(dict.fromkeys("abcd", 0.25)).items():
            table.rename({"income": "y"}).write_csv(Path(small, f"{site}.csv"))
        # Loads the compiled kernels.
        federated(files := sorted(Path(small).iterdir()), set="trees=2")
        timed("Adult, 4 sites", files, OURS["trees"], 3)
        write_rows(large, rows)
        timed(f"{rows:,} rows of 50 columns, 10 sites", sorted(Path(large).iterdir()), 200, 1)


if __name__ == "__main__":
    parts = {"speed": speed, "pooled": beside_pooled, "alone": beside_alone}
    for name in sys.argv[1:] or parts:
        parts[name]()
