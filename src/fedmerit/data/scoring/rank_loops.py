"""Counting, for sorted scores, how many of the other class lie below. A tie counts half."""

import numpy as np

from fedmerit.core.runtime import compiled


@compiled
def pairs_won(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Both are `[K, rows]`, and sorted along each row."""
    found, ranks = np.zeros(len(own)), np.empty(own.shape[1])
    for model in range(len(own)):
        found[model] = _rank(own[model], others[model], ranks)
    return found


@compiled
def write_influences(
    found: np.ndarray,
    positives: np.ndarray,
    negatives: np.ndarray,
    positive_orders: np.ndarray,
    negative_orders: np.ndarray,
    positive_places: np.ndarray,
    negative_places: np.ndarray,
) -> None:
    """Each class has `[K, rows]` scores, the orders that sort them, and its places in `found`."""
    ones, zeros = np.empty(positives.shape[1]), np.empty(negatives.shape[1])
    for model in range(len(found)):
        for place in range(len(ones)):
            ones[place] = positives[model, positive_orders[model, place]]
        for place in range(len(zeros)):
            zeros[place] = negatives[model, negative_orders[model, place]]
        _write(found[model], ones, zeros, positive_orders[model], positive_places, 1.0)
        _write(found[model], zeros, ones, negative_orders[model], negative_places, -1.0)


@compiled
def _write(
    found: np.ndarray,
    own: np.ndarray,
    others: np.ndarray,
    order: np.ndarray,
    places: np.ndarray,
    sign: float,
) -> None:
    count, ranks = len(own), np.empty(len(own))
    mean = _rank(own, others, ranks) / count
    scale = sign / (len(others) * np.sqrt(count * max(1, count - 1)))
    for place in range(count):
        found[places[order[place]]] = (ranks[place] - mean) * scale


@compiled
def _rank(own: np.ndarray, others: np.ndarray, ranks: np.ndarray) -> float:
    """Fill `ranks`, and give their sum."""
    below, through, total = 0, 0, 0.0
    for place in range(len(own)):
        while below < len(others) and others[below] < own[place]:
            below += 1
        through = max(through, below)
        while through < len(others) and others[through] <= own[place]:
            through += 1
        ranks[place] = (below + through) / 2
        total += ranks[place]
    return total
