"""Collaborative fair federated learning (Lyu et al. 2020b).

Robust and fair federated learning (Xu and Lyu 2021), as the authors' code has it.

Reputation by subjective logic (Kang et al. 2019, equations 4 to 9).

Each holder of validation rows is a publisher. An opinion is belief, disbelief and uncertainty,
along the last axis.
"""

import numpy as np

from fedmerit.contrib.model_rewards.base import (
    Figures,
    Scheme,
    below_threshold,
    largest,
    normalised,
    shortened,
)
from fedmerit.models.training.records import State
from fedmerit.valuation.observed import cosines

_MEMORY = 0.8


class Cffl(Scheme):
    def start(self) -> State:
        return super().start() | {"reputation": np.full(len(self.sizes), 1 / len(self.sizes))}

    def step(self, state: State, number: int) -> tuple[State, Figures]:
        active, size = self.active(state), self.model.size
        deltas = shortened(self.updates(state["models"], active, number), self.settings["norm"])
        uploads = np.array(
            [largest(delta, max(1, self.settings["upload"] * size)) for delta in deltas]
        )
        merit = normalised(self._accuracies(state["models"] + uploads), active)
        # Beyond half the number of sites, the sinh turns any small lead into a monopoly.
        punishment = self.settings.get("punishment", min(5, active.sum() / 2))
        reputation = normalised(
            np.sinh(punishment * (_MEMORY * state["reputation"] + (1 - _MEMORY) * merit)), active
        )
        leaving = below_threshold(reputation, active)
        active &= ~leaving
        reputation, weights = normalised(reputation, active), normalised(self.sizes, active)
        joint = np.einsum("n,np->p", weights, uploads)
        quotas = reputation / (reputation.max() or 1) * weights / (weights.max() or 1)
        downloads = np.array([largest(joint, quota * size) for quota in quotas])
        changed = {
            "models": state["models"]
            + deltas
            + downloads
            - (downloads != 0) * weights[:, None] * uploads,
            "reputation": reputation,
            "removed": state["removed"] + number * leaving,
        }
        return changed, {"reputation": reputation}

    def _accuracies(self, models: np.ndarray) -> np.ndarray:
        """Scores on a scale that starts at zero; for a loss, the share of chance's that is removed."""
        found, plan = self.utilities(models)
        weights = list(plan.scorers.values())
        scores = found @ weights
        return (
            1 - scores / np.dot(plan.utilities(plan.chance), weights)
            if plan.utility == "loss"
            else scores
        )


class Rffl(Scheme):
    def start(self) -> State:
        return super().start() | {"reputation": np.zeros(len(self.sizes))}

    def step(self, state: State, number: int) -> tuple[State, Figures]:
        active, memory = self.active(state), self.settings["memory"]
        deltas = shortened(self.updates(state["models"], active, number), self.settings["norm"])
        joint = np.einsum(
            "n,np->p", normalised(state["reputation"] if number > 1 else self.sizes, active), deltas
        )
        agreement = cosines(deltas, np.broadcast_to(joint, deltas.shape))
        reputation = normalised(memory * state["reputation"] + (1 - memory) * agreement, active)
        leaving = below_threshold(reputation, active) & (number > self.settings["grace"])
        reputation = normalised(reputation, active & ~leaving)
        bounds = np.cumsum(
            [tensor.size for tensor in self.model.tensors(state["models"][0]).values()]
        )
        layers, quotas = np.split(joint, bounds[:-1]), reputation / (reputation.max() or 1)
        rewards = [
            np.concatenate([largest(layer, quota * len(layer)) for layer in layers])
            for quota in quotas
        ]
        changed = {
            "models": state["models"] + deltas + rewards,
            "reputation": reputation,
            "removed": state["removed"] + number * leaving,
        }
        return changed, {"reputation": reputation}


_GOOD, _BAD, _FADING, _RECOMMENDING = 0.4, 0.6, 0.8, 0.9
_TRUSTED = 0.5
VACUOUS = np.array([0.0, 0.0, 1.0])


class SubjectiveLogic(Scheme):
    """ "verdicts" counts good and bad updates, `[slots, publishers, sites, 2]`."""

    def start(self) -> State:
        slots = -(-self.training.rounds // int(self.settings["slot"]))
        verdicts = np.zeros((slots, len(self.plan.scorers), len(self.sizes), 2), int)
        return super().start() | {"shared": self.model.initial(), "verdicts": verdicts}

    def step(self, state: State, number: int) -> tuple[State, Figures]:
        present, shared = (
            ~np.isin(list(self.plan.sites), list(self.federation.lost)),
            state["shared"],
        )
        screened = state.get("screened", 0 * present) > 0
        present &= ~screened
        deltas = self.updates(np.tile(shared, (len(present), 1)), present, number)
        scores, plan = self.utilities(np.vstack([shared, shared + deltas]))
        good = (scores[1:] - scores[0] >= -self.settings["harm"]).T & deltas.any(axis=1)
        slot, verdicts = (number - 1) // int(self.settings["slot"]), state["verdicts"].copy()
        judges = np.isin(list(self.plan.scorers), list(plan.scorers))
        verdicts[slot, judges] += np.stack([good, ~good], axis=-1) * present[:, None]
        direct = opinions(verdicts[: slot + 1, judges], self.settings["reliability"])
        reputation = list(plan.scorers.values()) @ expectation(fuse(direct, recommended(direct)))
        trusted = present & (reputation >= _TRUSTED)
        shared = (shared + np.einsum("n,np->p", normalised(self.sizes, trusted), deltas)).astype(
            np.float32
        )
        changed = {
            "shared": shared,
            "models": np.where(trusted[:, None], shared, state["models"]),
            "verdicts": verdicts,
            # A site can earn its way back.
            "removed": np.where(
                trusted | ~(present | screened),
                0,
                np.where(state["removed"], state["removed"], number),
            ),
        }
        return changed, {"reputation": reputation * ~screened}


def opinions(verdicts: np.ndarray, reliability: float) -> np.ndarray:
    """The mean over slots, the latest weighing most. A slot with no update says nothing."""
    weighted = verdicts * [_GOOD, _BAD]
    totals = weighted.sum(axis=-1, keepdims=True)
    certain = reliability * weighted / totals.clip(1e-12)
    by_slot = np.concatenate([certain, 1 - certain.sum(axis=-1, keepdims=True)], axis=-1)
    return np.average(by_slot, axis=0, weights=_FADING ** np.arange(len(verdicts))[::-1])


def recommended(direct: np.ndarray) -> np.ndarray:
    """For each publisher, the mean opinion of those whose ratings correlate with its own."""
    ratings = expectation(direct)
    centred = (ratings - ratings.mean(axis=1, keepdims=True)).round(12)
    alike = np.array([cosines(centred, np.broadcast_to(row, centred.shape)) for row in centred])
    weights = _RECOMMENDING * alike.clip(0) * ~np.eye(len(direct), dtype=bool)
    totals = weights.sum(axis=1)[:, None, None]
    return np.where(
        totals > 0, np.einsum("ij,jnk->ink", weights, direct) / totals.clip(1e-300), VACUOUS
    )


def fuse(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The consensus of two opinions; of two certain ones, their mean."""
    first, second = one[..., 2:], other[..., 2:]
    scale = first + second - first * second
    joined = np.concatenate(
        [one[..., :2] * second + other[..., :2] * first, first * second], axis=-1
    )
    return np.where(scale > 1e-12, joined / scale.clip(1e-12), (one + other) / 2)


def expectation(opinion: np.ndarray) -> np.ndarray:
    return opinion[..., 0] + opinion[..., 2] / 2
