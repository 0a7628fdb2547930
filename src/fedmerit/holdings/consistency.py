"""Individual fairness within one site: whether similar people get the same decision."""

import numpy as np

from fedmerit.core.randomness import stream

NEIGHBOURS, _MOST_JUDGED, _MOST_SEARCHED = 5, 1000, 5000


def consistency(numbers: np.ndarray, codes: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """The share of nearest neighbours with a row's own decision (Zemel et al. 2013), and rows judged.

    Numbers are standardised, and a different category counts as it would in one-hot form.
    """
    if len(decisions) <= 2 * NEIGHBOURS or not (numbers.shape[1] or codes.shape[1]):
        return np.zeros(2)
    sample = stream(0, "consistency").permutation(len(decisions))[:_MOST_SEARCHED]
    numbers, codes, decisions = numbers[sample].astype(float), codes[sample], decisions[sample]
    judged = np.arange(min(len(sample), _MOST_JUDGED))
    # A row's own length would add the same to all its distances.
    distances = np.square(numbers).sum(axis=1) - 2 * numbers[judged] @ numbers.T
    for column in codes.T:
        distances += np.int8(2) * (column[judged, None] != column)
    distances[judged, judged] = np.inf
    nearest = distances.argpartition(NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    return np.array([(decisions[nearest] == decisions[judged, None]).mean(), len(judged)])
