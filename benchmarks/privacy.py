"""What each protection costs: differential privacy in score, and secure aggregation in time."""

import statistics
import sys
import tempfile
import time
import warnings
from itertools import pairwise

import numpy as np
from networks import run_network
from sklearn.metrics import roc_auc_score
from tables import deal, pooled

import fedmerit
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.connect import already_read
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

OPTIONS = {"model": "mlp", "label": "y", "skip_pooled": True}


def scores():
    """Adult in four sites, five runs each. A fifth of the rows is the coordinator's, or only judges."""
    for epsilon, public in ((1, True), (3, True), (3, False), (8, True)):
        found = []
        for seed in range(5):
            sites = deal(pooled("adult"), [0.2] * 5, 48_842, seed)
            held = sites.pop("e")
            with tempfile.TemporaryDirectory() as out:
                results = run_network(
                    sites,
                    **OPTIONS,
                    epsilon=epsilon,
                    validation=held if public else None,
                    seed=seed,
                    out=out,
                )
                exact = roc_auc_score(held["y"] == ">50K", fedmerit.predict(out, held)["score"])
            found.append([exact, results["model"]["auroc"]])
        kind = "public schema" if public else "noised schema"
        print(
            f"epsilon {epsilon}, {kind}: true and reported AUROC",
            np.mean(found, 0).round(3),
            np.min(found, 0).round(3),
            flush=True,
        )


def seconds():
    """Adult in twelve sites, with the default model. The ways take turns, three times."""
    sites = already_read(gather(deal(pooled("adult"), [1 / 12] * 12, 48_842, 0), OPTIONS)).files
    ways = {
        "plain": {"measure": "none"},
        "secure": {"measure": "none", "secure_aggregation": True},
        "secure, default measure": {"secure_aggregation": True},
    }
    ends, found = [], {name: [] for name in ways}

    class Clock(ProgressListener):
        def round_done(self, record):
            ends.append(time.perf_counter())

    for name in [*ways] * 3:
        ends.clear()
        run_study(gather(sites, OPTIONS | ways[name]), Clock())
        found[name] += [after - before for before, after in pairwise(ends[2:])]
    print({name: f"{1000 * statistics.median(own):.0f} ms" for name, own in found.items()})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ["scores", "seconds"]:
        {"scores": scores, "seconds": seconds}[part]()
