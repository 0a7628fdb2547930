"""What a release costs in privacy, and the epsilon of many, by dp-accounting's Renyi accountant.

Two files are neighbours if one has a row more or, with `--person`, a person more. So a count of
either is a release like any other.
Half of delta is spent here. The other half covers the thresholds under which rare categories go unnamed.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

import numpy as np

from fedmerit.core.errors import InputError
from fedmerit.core.frozen import Frozen

ORDERS = (*range(2, 65), 96, 128, 256, 512)
# The label and the columns are summarised apart. One share is to spare.
_MOST_SUMMARIES = 3


class Event(Frozen):
    """`count` Gaussian releases, each of rows sampled at `rate`, with `noise` times its sensitivity.

    `delta` is what naming categories costs besides.
    """

    rows: Literal["all", "training", "validation"]
    noise: float
    count: int
    rate: float = 1
    delta: float = 0


class Noises(Frozen):
    """A site's noise multipliers, and what its summaries had already cost."""

    summaries: tuple[Event, ...]
    training: float
    scores: dict[str, float]


def schedule(rows: int, batch_size: int, epochs: int) -> tuple[float, int]:
    """The sampling rate of DP-SGD, and its steps in a round."""
    return min(1, batch_size / rows), epochs * math.ceil(rows / batch_size)


def summary_delta(delta: float) -> float:
    """What one summary may spend on naming categories."""
    return delta / 2 / _MOST_SUMMARIES


def epsilon_of(events: Iterable[Event], delta: float) -> float:
    """Within a study a row is either trained on or held out, so the two never add up."""
    return max(_epsilon(total, delta / 2) for total in _by_side(events))


def epsilon_of_studies(studies: Iterable[Iterable[Event]], delta: float) -> float:
    """Each study splits the rows anew. All of this `delta` is spent here."""
    return _epsilon(np.sum([np.max(_by_side(events), axis=0) for events in studies], axis=0), delta)


def _epsilon(divergences: np.ndarray, delta: float) -> float:
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon(ORDERS, divergences, delta)[0])


def _by_side(events: Iterable[Event]) -> list[np.ndarray]:
    costs = {rows: np.zeros(len(ORDERS)) for rows in ("all", "training", "validation")}
    for event in events:
        costs[event.rows] += event.count * _divergences(event.rate, event.noise)
    return [costs["all"] + costs[rows] for rows in ("training", "validation")]


@lru_cache(4096)
def least_noise(earlier: tuple[Event, ...], planned: Event, epsilon: float, delta: float) -> float:
    """For `planned`, so that with the earlier events it stays within epsilon."""

    def suffices(noise: float) -> bool:
        return epsilon_of([*earlier, planned.model_copy(update={"noise": noise})], delta) <= epsilon

    low, high = 0.05, 1e6
    if not suffices(high):
        raise InputError(
            f"No amount of noise reaches --epsilon {epsilon:g} at --delta {delta:g}. Raise one of them."
        )
    while high > 1.0005 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


@lru_cache(4096)
def _divergences(rate: float, noise: float) -> np.ndarray:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, rdp

    event = PoissonSampledDpEvent(rate, GaussianDpEvent(noise))
    return rdp.RdpAccountant(ORDERS).compose(event).rdp
