"""Contributions from derivatives that the sites compute on their own rows."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np

from fedmerit.core.errors import RunError
from fedmerit.federation.averaging import LocalModels, path_gradient, path_nodes
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Gradients
from fedmerit.federation.queries.learning import Differentiate
from fedmerit.models.training.records import Plan

_DAMPINGS = {"linear": (1e-5, 1e-3), "other": (0.01, 0.1, 1, 10, 100)}
_MOST_STEPS, _RESIDUAL = 60, 1e-3


def gradient_path(federation: Federation, plan: Plan, updates: LocalModels) -> np.ndarray:
    """Additive Shapley values, by integrating the utility's gradient along the round's step.

    It is exact for a quadratic utility, and costs the same for any number of sites.
    """
    steps = updates.shares[:, None] * updates.deltas
    models = path_nodes(updates.start, steps.sum(axis=0))
    slopes = {scorer: -weight / _loss_unit(plan, scorer) for scorer, weight in plan.scorers.items()}
    gradients = _combined(federation, Differentiate(models=models, rows="validation"), slopes)
    return np.einsum("np,p->n", steps, path_gradient(gradients))


def influence(
    federation: Federation, plan: Plan, model: np.ndarray, shares: Mapping[str, float]
) -> dict[str, float]:
    """p_i grad L_validation . (H + damping)^-1 grad F_i, by conjugate gradients (Koh and Liang 2017)."""

    def curvature(direction: np.ndarray) -> np.ndarray:
        length = np.linalg.norm(direction)
        request = Differentiate(
            models=model[None], rows="training", direction=(direction / length).astype(np.float32)
        )
        return length * _combined(federation, request, shares)[0]

    total = sum(plan.validation_rows.values())
    weights = {holder: rows / total for holder, rows in plan.validation_rows.items()}
    target = _combined(federation, Differentiate(models=model[None], rows="validation"), weights)[0]
    kind: Literal["linear", "other"] = "linear" if plan.settings["model"] == "linear" else "other"
    solutions = (_solve(curvature, target, damping) for damping in _DAMPINGS[kind])
    solution = next((found for found in solutions if found is not None), None)
    if solution is None:
        raise RunError(
            "influence needs a model near a minimum of its loss. Train longer, or use loo."
        )
    own = federation.ask(
        dict.fromkeys(shares, Differentiate(models=model[None], rows="training")), Gradients
    )
    return {
        site: shares[site] * float(reply.gradients[0] @ solution) for site, reply in own.items()
    }


def _loss_unit(plan: Plan, scorer: str) -> float:
    """R squared is one less the loss over the site's label variance, which its chance level reveals."""
    chance = plan.chance[scorer]
    return chance["loss"] / (1 - chance["r2"]) if plan.utility == "r2" else 1.0


def _combined(
    federation: Federation, request: Differentiate, weights: Mapping[str, float]
) -> np.ndarray:
    replies = federation.ask(dict.fromkeys(weights, request), Gradients)
    total = np.zeros(request.models.shape)
    for site, reply in replies.items():
        total += np.float64(weights[site]) * reply.gradients
    return total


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
