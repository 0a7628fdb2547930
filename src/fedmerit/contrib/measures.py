"""A value estimator trained by REINFORCE (Zhao et al. 2021).

A small network gives each update a chance of being averaged. Several selections are drawn and
scored in each round, and the network moves toward those that beat that round's mean. The real
average never uses its choices.
"""

from collections.abc import Callable

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.valuation import derivatives
from fedmerit.valuation import observed as similarity
from fedmerit.valuation.observed import OpenRound, Values, sketch, to_average

SELECTIONS = 16
_SKETCH, _HIDDEN, _RATE = 30, 8, 0.3


def learn(
    network: np.ndarray | None,
    deltas: np.ndarray,
    shares: np.ndarray,
    utilities: Callable[[np.ndarray], np.ndarray],
    seed: int,
    number: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The network after one round, and the chance that it gave each update.

    The network's last row is its output layer. `utilities` scores `[K, N]` selections.
    """
    features = _features(deltas, shares, seed)
    if network is None:
        network = stream(seed, "learned").normal(0, 0.5, (features.shape[1] + 1, _HIDDEN))
        network[-1] = 0
    hidden = np.tanh(features @ network[:-1])
    chances = 1 / (1 + np.exp(-(hidden @ network[-1]).clip(-30, 30)))
    selections = stream(seed, "selections", number).random((SELECTIONS, len(chances))) < chances
    rewards = utilities(selections)
    advantages = (rewards - rewards.mean()) / max(rewards.std(), 1e-9)
    by_logit = advantages @ (selections - chances) / SELECTIONS
    by_input = features.T @ (np.outer(by_logit, network[-1]) * (1 - hidden**2))
    return network + _RATE * np.vstack([by_input, by_logit @ hidden]), chances


def _features(deltas: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Each update's direction in brief, its agreement with the average, and its relative length."""
    directions = sketch(deltas, _SKETCH, stream(seed, "learned sketch"))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-30)
    lengths = np.linalg.norm(deltas.astype(float), axis=1)
    relative = np.tanh(lengths / max(lengths.mean(), 1e-30) - 1)
    return np.column_stack([directions, to_average(deltas, shares), relative, np.ones(len(deltas))])


def cosine(view: OpenRound) -> Values:
    return view.by_site(to_average(view.updates.deltas, view.updates.shares))


def angle(view: OpenRound) -> Values:
    return view.by_site(np.arccos(to_average(view.updates.deltas, view.updates.shares)))


def fedcm(view: OpenRound) -> Values:
    return view.by_site(similarity.fedcm(view.updates.deltas, view.layers))


def influence(view: OpenRound) -> Values:
    present = {s: w for s, w in view.updates.weights.items() if s not in view.federation.lost}
    shares = {site: weight / sum(present.values()) for site, weight in present.items()}
    return derivatives.influence(view.federation, view.plan, view.model, shares)


def learned_value(view: OpenRound) -> Values:
    updates = view.updates
    view.state["learned"], chances = learn(
        view.state.get("learned"),
        updates.deltas,
        updates.shares,
        view.utilities,
        view.seed,
        updates.number,
    )
    return view.by_site(chances)


def self_reported(view: OpenRound) -> Values:
    guessing = np.average(
        [chance["loss"] for chance in view.plan.chance.values()],
        weights=list(view.plan.validation_rows.values()),
    )
    return view.by_site(1 - np.array([view.losses[site] for site in view.trained]) / guessing)
