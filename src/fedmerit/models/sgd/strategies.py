"""Training algorithms. `training.registry` describes them, and each has a file.

What a strategy is, with FedAvg (McMahan et al. 2017) as the base that the others change.

A strategy sees one coalition, and keeps nothing itself. Its state holds "models", the shared
model, and whatever else it needs; an entry named "own.*" has a row for each member.

FedProx (Li et al. 2020a): the local loss gains mu/2 times the squared distance to the shared model.

SCAFFOLD (Karimireddy et al. 2020, option II), with the controls weighted as the models are.

The coordinate-wise median and trimmed mean (Yin et al. 2018). Each site has one vote.

FedAdam (Reddi et al. 2021): minus the round's average update serves as the gradient of a server's Adam.
"""

import math
from dataclasses import dataclass

import numpy as np
import optax

from fedmerit.core.registry import Settings
from fedmerit.federation import averaging

ServerState = dict[str, np.ndarray]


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
        start_losses: Of the first job, if the algorithm asks for them.
        steps: The local steps of each.
        member_weights: Of every member, attending or not.
        normalised: The factor on each update, if the algorithm divides them by their local steps.
    """

    number: int
    rate: float
    places: np.ndarray
    starts: np.ndarray
    models: np.ndarray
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
    """
    Attributes:
        layers: The layer of each parameter, counted from the last.
        trainable: Which parameters gradients move; the rest are statistics or constants.
    """

    settings: Settings
    rounds: int
    layers: np.ndarray
    trainable: np.ndarray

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
    everyone = np.ones(1, bool)
    replies = (
        (everyone, weight, model[None]) for weight, model in zip(weights, models, strict=True)
    )
    return averaging.aggregate(start[None], replies, total)[0]


def with_rows(array: np.ndarray, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
    changed = array.copy()
    changed[places] = rows
    return changed


class FedProx(FedAvg):
    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        return [[Job(state["models"], state["models"], self.settings["mu"])]] * len(places)


class Scaffold(FedAvg):
    def start(self, initial: np.ndarray, members: int) -> ServerState:
        controls = np.zeros((members, len(initial)), np.float32)
        return {"models": initial, "control": controls[0], "own.controls": controls}

    def jobs(self, state: ServerState, places: np.ndarray) -> list[list[Job]]:
        corrections = state["control"] - state["own.controls"][places]
        return [[Job(state["models"], correction=correction)] for correction in corrections]

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        changes = (
            -state["control"] - self.trainable * done.deltas / (done.steps * done.rate)[:, None]
        )
        controls = with_rows(
            state["own.controls"], done.places, state["own.controls"][done.places] + changes
        )
        control = np.average(controls, axis=0, weights=done.member_weights)
        return super().aggregate(state, done) | {"control": control, "own.controls": controls}


class Median(FedAvg):
    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        return {"models": np.median(done.models[:, 0], axis=0)}


class TrimmedMean(FedAvg):
    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        count = len(done.places)
        cut = min(math.ceil(round(self.settings["trim"] * count, 9)), (count - 1) // 2)
        return {
            "models": np.sort(done.models[:, 0], axis=0)[cut : count - cut].mean(
                axis=0, dtype=float
            )
        }


_LAST_SHARE = 0.1


class FedAdam(FedAvg):
    def start(self, initial: np.ndarray, members: int) -> ServerState:
        return {"models": initial, "mu": np.zeros_like(initial), "nu": np.zeros_like(initial)}

    def aggregate(self, state: ServerState, done: ClientUpdates) -> ServerState:
        gradient = state["models"] - super().aggregate(state, done)["models"]
        adam = optax.scale_by_adam(b1=0.9, b2=0.99, eps=self.settings["adaptivity"])
        moments = optax.ScaleByAdamState(np.int32(done.number - 1), state["mu"], state["nu"])
        direction, moments = adam.update(gradient, moments)
        remaining = (1 + math.cos(math.pi * (done.number - 1) / self.rounds)) / 2
        rate = self.settings["server-rate"] * (_LAST_SHARE + (1 - _LAST_SHARE) * remaining)
        return {
            "models": state["models"] - np.float32(rate) * np.asarray(direction),
            "mu": np.asarray(moments.mu),
            "nu": np.asarray(moments.nu),
        }
