"""Sampled Shapley values on real 12-player games: error beside shapiq, and interval coverage.

The games are the twelve stroke countries and twelve unequal Adult sites, scored for every
coalition, so that the exact values are known.
"""

import sys
import warnings

import numpy as np
import shapiq
from tables import STROKE, STROKE_OPTIONS, deal, pooled

from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener
from fedmerit.valuation import designs as estimators
from fedmerit.valuation.designs import Designer, coalition_weights
from fedmerit.valuation.values import Source, Uncertainty

PLAYERS, BUDGETS, SEEDS = 12, (60, 120, 240), range(20)
THEIRS = {
    "KernelSHAP, paired": lambda seed: shapiq.KernelSHAP(
        PLAYERS, pairing_trick=True, random_state=seed
    ),
    "KernelSHAP": lambda seed: shapiq.KernelSHAP(PLAYERS, random_state=seed),
    "Leverage weights, paired": lambda seed: shapiq.KernelSHAP(
        PLAYERS, pairing_trick=True, sampling_weights=np.ones(PLAYERS + 1), random_state=seed
    ),
    "Unbiased KernelSHAP": lambda seed: shapiq.UnbiasedKernelSHAP(
        PLAYERS, pairing_trick=True, random_state=seed
    ),
    "kADD-SHAP": lambda seed: shapiq.kADDSHAP(
        PLAYERS, max_order=1, pairing_trick=True, random_state=seed
    ),
    "SVARM": lambda seed: shapiq.SVARM(PLAYERS, random_state=seed),
    "SVARM, paired": lambda seed: shapiq.SVARM(PLAYERS, pairing_trick=True, random_state=seed),
    "Permutation": lambda seed: shapiq.PermutationSamplingSV(PLAYERS, random_state=seed),
    "Stratified": lambda seed: shapiq.StratifiedSamplingSV(PLAYERS, random_state=seed),
    "Owen": lambda seed: shapiq.OwenSamplingSV(PLAYERS, random_state=seed),
}


def index(masks):
    return np.atleast_2d(masks) @ (1 << np.arange(PLAYERS))


def real_games():
    sizes = np.arange(3, 15) / np.arange(3, 15).sum()
    studies = {
        "adult": (
            deal(pooled("adult"), sizes, 6000, 0),
            {"label": "y", "plant": "k=label-noise:0.3"},
        )
    }
    studies |= {"stroke": (STROKE, STROKE_OPTIONS)} if STROKE.exists() else {}

    class Keep(ProgressListener):
        def planned(self, plan):
            self.weights = list(plan.scorers.values())

        def round_done(self, record):
            self.games = record.games

    for name, (files, options) in studies.items():
        kept, measures = Keep(), "shapley,shapley-round,shapley-additive"
        run_study(
            gather(
                files,
                {"model": "mlp", **options, "rounds": 3, "measure": measures, "estimator": "exact"},
            ),
            kept,
        )
        for game, found in kept.games.items():
            worth = np.zeros(2**PLAYERS)
            worth[index(found.masks)] = np.array(found.scores) @ kept.weights
            yield (
                f"{name} {game}",
                worth - worth[0],
                estimators.exact(found.masks) @ worth[index(found.masks)],
            )


def ours(estimator, worth, budget, seed):
    """The estimate and its margins. The budget counts the empty coalition, as shapiq's does."""
    design = Designer(["shapley"], estimator, seed).design(
        "retraining", list("abcdefghijkl"), budget - 1, 1
    )
    scores = worth[index(design.masks)]
    errors = estimators.sampling_errors(estimator, design.masks, design.draws[estimator], scores)
    margins = Uncertainty({"draws": Source(errors, errors.shape[1] - 1)}).margins(np.eye(PLAYERS))
    return coalition_weights(design, "shapley") @ scores, margins


def theirs(make, worth, budget, seed):
    found = make(seed).approximate(budget, lambda masks: worth[index(masks)])
    return np.array([found[(player,)] for player in range(PLAYERS)])


def error(estimates, truth):
    return np.sqrt(np.mean(np.square(np.array(estimates) - truth)))


def errors_beside_shapiq(games):
    warnings.simplefilter("ignore")
    ratios = []
    for budget in BUDGETS:
        for name, worth, truth in games:
            errors = {
                rival: error([theirs(make, worth, budget, s) for s in SEEDS], truth)
                for rival, make in THEIRS.items()
            }
            best = min(errors, key=errors.get)
            ratios.append(
                error([ours("regression", worth, budget, s)[0] for s in SEEDS], truth)
                / errors[best]
            )
            print(f"{budget} evaluations, {name}: {ratios[-1]:.2f} of the error of {best}")
        print(
            f"{budget} evaluations, geometric mean: {np.exp(np.log(ratios[-len(games) :]).mean()):.2f}"
        )
    print(f"geometric mean: {np.exp(np.log(ratios).mean()):.2f}")


def coverage(games):
    for estimator, budgets in {
        "regression": (58, 98, 240),
        "permutation": (98, 240),
        "group-testing": (98, 240),
    }.items():
        for budget in budgets:
            found = [
                (*ours(estimator, worth, budget, s), truth)
                for _, worth, truth in games
                for s in SEEDS
            ]
            covered = np.mean(
                [np.abs(values - truth) <= margins for values, margins, truth in found]
            )
            print(f"{estimator}, {budget} evaluations: intervals cover {covered:.1%}")


if __name__ == "__main__":
    found = list(real_games())
    for part in sys.argv[1:] or ["errors", "coverage"]:
        {"errors": errors_beside_shapiq, "coverage": coverage}[part](found)
