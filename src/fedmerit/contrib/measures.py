"""The less used measures that are read from a round. They never change the average."""

from collections.abc import Callable, Mapping

import numpy as np

from fedmerit.core.errors import RunError
from fedmerit.core.options import Need
from fedmerit.core.randomness import stream
from fedmerit.federation.queries.learning import Differentiate, Gradients
from fedmerit.models.registry import family_named
from fedmerit.valuation.observed import OpenRound, Values, cosines, sketch

_SELECTIONS, _SKETCH, _HIDDEN, _RATE = 16, 30, 8, 0.3
_LINEAR_DAMPINGS, _DAMPINGS = (1e-5, 1e-3), (0.01, 0.1, 1, 10, 100)
_MOST_STEPS, _RESIDUAL = 60, 1e-3


def cosine(view: OpenRound) -> Values:
    return view.by_site(_to_average(view))


def angle(view: OpenRound) -> Values:
    return view.by_site(np.arccos(_to_average(view)))


def _to_average(view: OpenRound) -> np.ndarray:
    deltas = view.updates.deltas
    return cosines(deltas, np.einsum("n,np->p", view.updates.shares, deltas))


def fedcm(view: OpenRound) -> Values:
    """Each site's part of the attention-weighted step (Liu et al. 2020), averaged over the layers.

    The article divides entry by entry, which turns on the signs of the weights. This projects instead.
    """
    shares = []
    for layer in np.split(view.updates.deltas.astype(float), np.cumsum(view.layers)[:-1], axis=1):
        distances = np.linalg.norm(layer, axis=1)
        parts = np.exp(distances - distances.max())[:, None] * layer
        if (step := parts.sum(axis=0)).any():
            shares.append(parts @ step / (step @ step))
    return view.by_site(np.mean(shares or [np.zeros(len(view.trained))], axis=0))


def self_reported(view: OpenRound) -> Values:
    losses = [chance["loss"] for chance in view.plan.chance.values()]
    guessing = np.average(losses, weights=list(view.plan.validation_rows.values()))
    return view.by_site(1 - np.array([view.losses[site] for site in view.trained]) / guessing)


def learned_value(view: OpenRound) -> Values:
    """The chance of being averaged that a small network gives each update (Zhao et al. 2021).

    Several selections are drawn and scored in each round, and the network moves toward those that
    beat that round's mean (REINFORCE). Its last row is its output layer.
    """
    features = _features(view)
    if (network := view.state.get("learned")) is None:
        network = stream(view.seed, "learned").normal(0, 0.5, (features.shape[1] + 1, _HIDDEN))
        network[-1] = 0
    hidden = np.tanh(features @ network[:-1])
    chances = 1 / (1 + np.exp(-(hidden @ network[-1]).clip(-30, 30)))
    random = stream(view.seed, "selections", view.updates.number)
    selections = random.random((_SELECTIONS, len(chances))) < chances
    rewards = view.utilities(selections)
    advantages = (rewards - rewards.mean()) / max(rewards.std(), 1e-9)
    by_logit = advantages @ (selections - chances) / _SELECTIONS
    by_input = features.T @ (np.outer(by_logit, network[-1]) * (1 - hidden**2))
    view.state["learned"] = network + _RATE * np.vstack([by_input, by_logit @ hidden])
    return view.by_site(chances)


def _features(view: OpenRound) -> np.ndarray:
    """Each update's direction in brief, its agreement with the average, and its relative length."""
    directions = sketch(view.updates.deltas, _SKETCH, stream(view.seed, "learned sketch"))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-30)
    lengths = np.linalg.norm(view.updates.deltas.astype(float), axis=1)
    relative = np.tanh(lengths / max(lengths.mean(), 1e-30) - 1)
    return np.column_stack([directions, _to_average(view), relative, np.ones(len(lengths))])


def influence(view: OpenRound) -> Values:
    """p_i grad L_validation . (H + damping)^-1 grad F_i, by conjugate gradients (Koh and Liang 2017)."""
    present = {s: w for s, w in view.updates.weights.items() if s not in view.federation.lost}
    shares, held = _over_total(present), _over_total(view.plan.validation_rows)
    training = Differentiate(models=view.model[None], rows="training")

    def curvature(direction: np.ndarray) -> np.ndarray:
        length = np.linalg.norm(direction)
        request = training.model_copy(update={"direction": (direction / length).astype(np.float32)})
        return length * view.gradients(request, shares)[0]

    target = view.gradients(Differentiate(models=view.model[None], rows="validation"), held)[0]
    is_linear = Need.LINEAR_MODEL not in family_named(view.plan.settings["model"]).rules_out
    for damping in _LINEAR_DAMPINGS if is_linear else _DAMPINGS:
        if (solution := _solve(curvature, target, damping)) is not None:
            own = view.federation.ask(dict.fromkeys(shares, training), Gradients)
            return {site: shares[site] * float(own[site].gradients[0] @ solution) for site in own}
    raise RunError("influence needs a model near a minimum of its loss. Train longer, or use loo.")


def _over_total(weights: Mapping[str, float]) -> Values:
    total = sum(weights.values())
    return {site: weight / total for site, weight in weights.items()}


def _solve(
    curvature: Callable[[np.ndarray], np.ndarray], target: np.ndarray, damping: float
) -> np.ndarray | None:
    """Conjugate gradients; None if the damped matrix proves not to be positive definite."""
    solution, residual, direction = np.zeros_like(target), target, target
    for _ in range(_MOST_STEPS):
        if np.linalg.norm(residual) <= _RESIDUAL * np.linalg.norm(target):
            break
        bent = curvature(direction) + damping * direction
        if direction @ bent <= 0:
            return None
        length = residual @ residual / (direction @ bent)
        solution, following = solution + length * direction, residual - length * bent
        direction = following + following @ following / (residual @ residual) * direction
        residual = following
    return solution
