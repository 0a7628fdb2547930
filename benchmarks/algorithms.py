"""The algorithms: their cost, one comparison on real sites, and the Adult split of Mohri et al. 2019."""

import statistics
import sys
import time
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl
from networks import run_network
from quality import study
from tables import available

import fedmerit
from fedmerit.demo import adult, site_tables
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.connect import already_read
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

CATEGORIES = "workclass education marital-status occupation relationship race sex native-country"


def cost():
    """Adult in four sites with the default model; the algorithms take turns, three times."""
    tables = already_read(
        gather(site_tables(dict.fromkeys("abcd", 0.25)), {"label": "income"})
    ).files
    ends, seconds = [], {name: [] for name in ALGORITHMS}

    class Clock(ProgressListener):
        def round_done(self, record):
            ends.append(time.perf_counter())

    for name in [*ALGORITHMS] * 3:
        ends.clear()
        inputs = gather(
            tables,
            {"label": "income", "model": "mlp", "algorithm": name, "measure": "none", "rounds": 12},
        )
        run_study(replace(inputs, with_baselines=False), Clock())
        seconds[name] += [after - before for before, after in pairwise(ends[2:])]
    plain = statistics.median(seconds["fedavg"])
    print(f"fedavg: {1000 * plain:.0f} ms a round")
    print({name: round(statistics.median(found) / plain, 1) for name, found in seconds.items()})


def real():
    for name in (name for name in available() if name != "adult"):
        files, options = study(name, 0)
        found = fedmerit.compare(files, **options, algorithm=list(ALGORITHMS))
        for candidate, mean, worst, *_, losers in found.table.iter_rows():
            print(f"{name} | {candidate} | {mean:.3f} | {worst:.3f} | {losers}")
        print(found["recommended"], found["reason"], flush=True)


def doctorate():
    """As in the article: logistic regression on the categorical columns. Five splits."""
    rows = adult().select(*CATEGORIES.split(), "income")
    doctors = pl.col("education") == "Doctorate"
    tables = {"doctorate": rows.filter(doctors), "others": rows.filter(~doctors)}
    options = {
        "label": "income",
        "model": "linear",
        "utility": "accuracy",
        "measure": "none",
        "skip_pooled": True,
    }
    tables = already_read(gather(tables, options)).files
    for name, settings in (("fednova", ()), ("fedavg", ()), ("afl", ()), ("qfedavg", "q=5")):
        runs = [
            run_network(tables, **options, algorithm=name, set=settings, seed=seed)
            for seed in range(5)
        ]
        scores = 100 * np.array(
            [[r["sites"]["doctorate"]["utility"], r["model"]["accuracy"]] for r in runs]
        )
        print(
            name,
            settings,
            "doctorate, overall:",
            scores.mean(axis=0).round(2),
            scores.std(axis=0, ddof=1).round(2),
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cost", "real", "doctorate"]:
        {"cost": cost, "real": real, "doctorate": doctorate}[part]()
