"""What a passive party can tell of the labels from its own gradients, with and without label privacy."""

import sys
from unittest import mock

import numpy as np
import polars as pl
from networks import run_network
from scipy.special import expit
from tables import DATA

from fedmerit.vertical.party.encrypted import LinearOperations

OPTIONS = {"vertical": True, "id": "id", "label": "y"}
EPSILONS = None, 3, 2, 1


def credit(rows=None):
    files = {p: DATA / "credit" / f"default_credit_hetero_{p}.csv" for p in ("guest", "host")}
    return {
        party: pl.read_csv(file).sort("id").head(rows or 10**6) for party, file in files.items()
    }


def recovery(tables, **options):
    """The share of each class that the host gets right, from what its own process holds.

    For the model of its columns alone, a gradient is X'(z + 2 - 4y) / 4n with its own scores z, up to
    a bias that barely moves. So each step gives linear equations in the labels.
    """
    apply, equations, sides, labels = LinearOperations.learn, [], [], {}

    def watched(context, gradient):
        party = context.party
        if party.is_label_holder:
            labels["true"] = party.rows["training"].targets
        else:
            (rows,) = context.batches(context.request.backward)
            (alone,) = np.flatnonzero(context.members() & (context.coalitions.sum(axis=1) == 1))
            inputs, scores = context.inputs(rows), context.scores(rows)[:, alone]
            spread = np.zeros((inputs.shape[1], len(party.rows["training"])))
            spread[:, rows] = inputs.T
            equations.append(spread)
            sides.append(inputs.T @ scores / 4 - len(rows) * gradient[:, alone])
        apply(context, gradient)

    with mock.patch.object(LinearOperations, "learn", watched):
        run_network(tables, **OPTIONS, **options)
    solved = np.linalg.lstsq(np.vstack(equations), np.concatenate(sides))[0]
    cut = solved.mean()
    for _ in range(20):
        cut = (solved[solved > cut].mean() + solved[solved <= cut].mean()) / 2
    return [float(((solved > cut) == kind)[labels["true"] == kind].mean()) for kind in (0, 1)]


def recover():
    for epsilon in EPSILONS:
        options = {"protocol": "paillier", "batch_size": 64, "label_epsilon": epsilon}
        right = recovery(credit(600), **options, rounds=6, epochs=2)
        bound = 1 if epsilon is None else expit(epsilon)
        print(
            f"epsilon {epsilon}: {np.mean(right):.3f} of {np.round(right, 3)}, bound {bound:.3f}",
            flush=True,
        )


def quality():
    """By `secureml`, which takes the same labels and is far faster."""
    from vertical import matching_once

    with matching_once():
        for epsilon in EPSILONS:
            options = OPTIONS | {
                "protocol": "secureml",
                "measure": "none",
                "label_epsilon": epsilon,
            }
            runs = [run_network(credit(), **options, rounds=5, seed=seed) for seed in range(3)]
            print(
                f"epsilon {epsilon}: AUROC",
                np.round([r["model"]["auroc"] for r in runs], 4),
                flush=True,
            )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["recover", "quality"]:
        {"recover": recover, "quality": quality}[part]()
