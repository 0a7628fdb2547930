"""Randomised response (Warner 1965) on the training labels, once and for all.

Whatever other parties get in training then follows from the randomised labels, however long it runs.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from fedmerit.core.randomness import keyed_uniform
from fedmerit.data.schema import Target

# At the least epsilon, 0.1, a label is toggled 1.5 times on average, and never this often.
_MOST_TOGGLES = 32


def private_labels(
    labels: np.ndarray, ids: Sequence[str], target: Target, epsilon: float, key: bytes
) -> np.ndarray:
    """Each label, flipped with the chance 1 / (1 + e^epsilon), and stretched so that its mean is true.

    The encrypted protocols' gradients are linear in the labels, so they stay unbiased. A label is
    toggled at the times of a person's own Poisson process, and a lower epsilon reads it later. So any
    number of runs tell no more than the one with the largest epsilon.
    """
    # The class is in the purpose, so that a label which changes between runs is drawn afresh.
    purposes = [f"label {target.key!r} {sorted(found.keys)}" for found in target.classes]
    draws = np.array(
        [
            keyed_uniform(key, f"{purposes[int(label)]} {own}", _MOST_TOGGLES)
            for label, own in zip(labels, ids, strict=True)
        ]
    )
    chance = expit(-epsilon)
    toggles = (np.cumsum(-np.log1p(-draws), axis=1) < -np.log1p(-2 * chance) / 2).sum(axis=1)
    return (np.where(toggles % 2, 1 - labels, labels) - chance) / (1 - 2 * chance)
