"""How a server sends out local jobs and aggregates them. `training.algorithms` describes each way.

A strategy sees one coalition, and keeps nothing itself. Its state holds "models", the shared
model, and whatever else it needs; an entry named "own.*" has a row for each member.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmerit.core.registry import Settings
from fedmerit.federation import averaging

ServerState = dict[str, np.ndarray]
# The share of its first rate to which the server's Adam decays.
_LAST_SHARE = 0.1


@dataclass(frozen=True)
class Job:
    """One model for a site to train; see `StepModifiers`."""

    start: np.ndarray
    anchor: np.ndarray | None = None
    proximal: float = 0
    correction: np.ndarray | None = None
    rate_scale: float = 1


@dataclass(frozen=True)
class ClientUpdates:
    """A round's work by the members at `places`. The arrays have a row for each of those.

    Attributes:
        starts, models: Before and after training, `[attending, jobs, P]`.
        losses, start_losses: Of the first job: while training, and before it if the strategy asks.
        steps: The local steps of each.
        member_weights: Of every member, attending or not.
        normalised: The factor on each update, if the algorithm divides them by their local steps.
    """

    number: int
    rate: float
    places: np.ndarray
    starts: np.ndarray
    models: np.ndarray
    losses: np.ndarray
    start_losses: np.ndarray
    steps: np.ndarray
    member_weights: np.ndarray
    normalised: np.ndarray | None = None

    @property
    def weights(self) -> np.ndarray:
        return self.member_weights[self.places]

    @property
    def deltas(self) -> np.ndarray:
        """The first job's updates."""
        return np.subtract(self.models[:, 0], self.starts[:, 0], dtype=np.float64)


@dataclass(frozen=True)
class FedAvg:
    """McMahan et al. 2017, and the base that the other strategies change.

    Attributes:
        layers: The layer of each parameter, counted from the last.
        trainable: Which parameters gradients move; the rest are statistics or constants.
        rate_scale: Multiplies the learning rate of a personal model.
    """

    settings: Settings
    rounds: int
    layers: np.ndarray
    trainable: np.ndarray
    rate_scale: float = 1

    needs_start_losses = False

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        return {"models": initial}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        return [[Job(state["models"])]] * len(places)

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        """The entries that change."""
        if done.normalised is not None:
            return {"models": stepped(state["models"], done.models[:, 0], done.normalised)}
        return {"models": average(state["models"], done.models[:, 0], done.weights)}

    def personal(self, state: ServerState) -> np.ndarray | None:
        """Each member's own model, if it has one."""
        return state.get("own.models")


def stepped(start: np.ndarray, models: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """`start`, plus each model's update times its factor."""
    return average(start, models, factors, 1)


def average(
    start: np.ndarray, models: np.ndarray, weights: np.ndarray, total: float | None = None
) -> np.ndarray:
    replies = zip(np.ones((len(models), 1), bool), weights, models[:, None], strict=True)
    return averaging.aggregate(start[None], replies, total)[0]


def adam(gradient: np.ndarray, mu: Any, nu: Any, step: int, tau: float) -> tuple[np.ndarray, ...]:
    """Adam's direction at that step, counted from one, and its two moments after it."""
    mu, nu = 0.9 * mu + 0.1 * gradient, 0.99 * nu + 0.01 * gradient**2
    return mu / (1 - 0.9**step) / (np.sqrt(nu / (1 - 0.99**step)) + tau), mu, nu


class FedProx(FedAvg):
    """Li et al. 2020a: the local loss gains mu/2 times the squared distance to the shared model."""

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        return [[Job(state["models"], state["models"], self.settings["mu"])]] * len(places)


class Scaffold(FedAvg):
    """Karimireddy et al. 2020, option II, with the controls weighted as the models are."""

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        controls = np.zeros((members, len(initial)), np.float32)
        return {"models": initial, "control": controls[0], "own.controls": controls}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        corrections = state["control"] - state["own.controls"][places]
        return [[Job(state["models"], correction=correction)] for correction in corrections]

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        controls, reaches = state["own.controls"].copy(), done.steps * done.rate
        controls[done.places] -= state["control"] + self.trainable * done.deltas / reaches[:, None]
        control = np.average(controls, axis=0, weights=done.member_weights)
        return super().aggregate(state, done) | {"control": control, "own.controls": controls}


class Median(FedAvg):
    """Yin et al. 2018, coordinate by coordinate. Each site has one vote, as in `TrimmedMean`."""

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        return {"models": np.median(done.models[:, 0], axis=0)}


class TrimmedMean(FedAvg):
    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        count = len(done.places)
        cut = min(math.ceil(round(self.settings["trim"] * count, 9)), (count - 1) // 2)
        kept = np.sort(done.models[:, 0], axis=0)[cut : count - cut]
        return {"models": kept.mean(axis=0, dtype=float)}


class FedAdam(FedAvg):
    """Reddi et al. 2021: minus the round's average update is the gradient of a server's Adam."""

    def start(self, initial: np.ndarray, members: int) -> ServerState:
        return {"models": initial, "mu": np.zeros_like(initial), "nu": np.zeros_like(initial)}

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        gradient = state["models"] - super().aggregate(state, done)["models"]
        tau = self.settings["adaptivity"]
        direction, mu, nu = adam(gradient, state["mu"], state["nu"], done.number, tau)
        remaining = (1 + math.cos(math.pi * (done.number - 1) / self.rounds)) / 2
        rate = self.settings["server-rate"] * (_LAST_SHARE + (1 - _LAST_SHARE) * remaining)
        return {"models": state["models"] - rate * direction, "mu": mu, "nu": nu}
