"""Schemes in which a site's reputation sets how much of the joint update it gets."""

import numpy as np

from fedmerit.contrib.model_rewards.analysis import Figures, Scheme
from fedmerit.models.training.records import State
from fedmerit.valuation.observed import cosines

_MEMORY = 0.8
_GOOD, _BAD, _FADING, _RECOMMENDING, _TRUSTED = 0.4, 0.6, 0.8, 0.9, 0.5
VACUOUS = np.array([0.0, 0.0, 1.0])


def largest(vector: np.ndarray, count: float) -> np.ndarray:
    """
    >>> largest(np.array([1.0, -3.0, 2.0]), 2)
    array([ 0., -3.,  2.])
    """
    kept, places = np.zeros_like(vector), np.argsort(-np.abs(vector), stable=True)[: round(count)]
    kept[places] = vector[places]
    return kept


def normalised(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The positive values of some sites over their total or, if there are none, equal parts."""
    kept = values.clip(0) * among
    return kept / kept.sum() if kept.any() else among / max(1, among.sum())


def _is_low(reputations: np.ndarray, active: np.ndarray) -> np.ndarray:
    return active & (3 * active.sum() * reputations < 1)


class Cffl(Scheme):
    """Collaborative fair federated learning (Lyu et al. 2020b)."""

    def start(self) -> State:
        return {"reputation": np.full(len(self.sizes), 1 / len(self.sizes))}

    def advance(self, state: State, number: int) -> tuple[State, Figures]:
        active, size = self.active(state), self.model.size
        deltas = self.short_updates(state, number)
        uploads = np.array([largest(own, max(1, self.settings["upload"] * size)) for own in deltas])
        merit = normalised(self._accuracies(state["models"] + uploads), active)
        # Beyond half the number of sites, the sinh turns any small lead into a monopoly.
        punishment = self.settings.get("punishment", min(5, active.sum() / 2))
        blend = _MEMORY * state["reputation"] + (1 - _MEMORY) * merit
        reputation = normalised(np.sinh(punishment * blend), active)
        leaving = _is_low(reputation, active)
        active &= ~leaving
        reputation, weights = normalised(reputation, active), normalised(self.sizes, active)
        joint = np.einsum("n,np->p", weights, uploads)
        quotas = reputation / (reputation.max() or 1) * weights / (weights.max() or 1)
        downloads = np.array([largest(joint, quota * size) for quota in quotas])
        own_parts = (downloads != 0) * weights[:, None] * uploads
        models = state["models"] + deltas + downloads - own_parts
        figures = {"reputation": reputation}
        return figures | {"models": models, "removed": state["removed"] + number * leaving}, figures

    def _accuracies(self, models: np.ndarray) -> np.ndarray:
        """Scores on a scale that starts at zero; for a loss, the share of chance's that is removed."""
        found, plan = self.utilities(models)
        weights = list(plan.scorers.values())
        if plan.utility != "loss":
            return found @ weights
        return 1 - found @ weights / np.dot(plan.utilities(plan.chance), weights)


class Rffl(Scheme):
    """Robust and fair federated learning (Xu and Lyu 2021), as the authors' code has it."""

    def start(self) -> State:
        return {"reputation": np.zeros(len(self.sizes))}

    def advance(self, state: State, number: int) -> tuple[State, Figures]:
        active, memory = self.active(state), self.settings["memory"]
        deltas = self.short_updates(state, number)
        weights = normalised(state["reputation"] if number > 1 else self.sizes, active)
        joint = np.einsum("n,np->p", weights, deltas)
        blend = memory * state["reputation"] + (1 - memory) * cosines(deltas, joint[None])
        reputation = normalised(blend, active)
        leaving = _is_low(reputation, active) & (number > self.settings["grace"])
        reputation = normalised(reputation, active & ~leaving)
        bounds = np.cumsum([own.size for own in self.model.tensors(state["models"][0]).values()])
        layers, quotas = np.split(joint, bounds[:-1]), reputation / (reputation.max() or 1)
        rewards = [np.hstack([largest(own, part * len(own)) for own in layers]) for part in quotas]
        models, figures = state["models"] + deltas + rewards, {"reputation": reputation}
        return figures | {"models": models, "removed": state["removed"] + number * leaving}, figures


class SubjectiveLogic(Scheme):
    """Reputation by subjective logic (Kang et al. 2019, equations 4 to 9).

    Each holder of validation rows is a publisher. An opinion is belief, disbelief and uncertainty, along
    the last axis. "verdicts" counts good and bad updates, `[slots, publishers, sites, 2]`.
    """

    def start(self) -> State:
        slots = -(-self.training.rounds // int(self.settings["slot"]))
        verdicts = np.zeros((slots, len(self.plan.scorers), len(self.sizes), 2), int)
        return {"shared": self.model.initial(), "verdicts": verdicts}

    def advance(self, state: State, number: int) -> tuple[State, Figures]:
        shared, screened = state["shared"], state["screened"] > 0
        present = self.outside(self.federation.lost) & ~screened
        deltas = self.updates(np.tile(shared, (len(present), 1)), present, number)
        scores, plan = self.utilities(np.vstack([shared, shared + deltas]))
        good = (scores[1:] - scores[0] >= -self.settings["harm"]).T & deltas.any(axis=1)
        slot, verdicts = (number - 1) // int(self.settings["slot"]), state["verdicts"].copy()
        judges = np.isin(list(self.plan.scorers), list(plan.scorers))
        verdicts[slot, judges] += np.stack([good, ~good], axis=-1) * present[:, None]
        direct = opinions(verdicts[: slot + 1, judges], self.settings["reliability"])
        reputation = list(plan.scorers.values()) @ expectation(fuse(direct, recommended(direct)))
        trusted = present & (reputation >= _TRUSTED)
        step = np.einsum("n,np->p", normalised(self.sizes, trusted), deltas)
        shared = (shared + step).astype(np.float32)
        models = np.where(trusted[:, None], shared, state["models"])
        since = np.where(state["removed"], state["removed"], number)
        # A site can earn its way back.
        removed = np.where(trusted | ~(present | screened), 0, since)
        changed = {"shared": shared, "models": models, "verdicts": verdicts, "removed": removed}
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
    alike = cosines(centred[None], centred[:, None])
    weights = _RECOMMENDING * alike.clip(0) * ~np.eye(len(direct), dtype=bool)
    totals = weights.sum(axis=1)[:, None, None]
    means = np.einsum("ij,jnk->ink", weights, direct) / totals.clip(1e-300)
    return np.where(totals > 0, means, VACUOUS)


def fuse(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The consensus of two opinions; of two certain ones, their mean."""
    first, second = one[..., 2:], other[..., 2:]
    scale = first + second - first * second
    joined = np.append(one[..., :2] * second + other[..., :2] * first, first * second, axis=-1)
    return np.where(scale > 1e-12, joined / scale.clip(1e-12), (one + other) / 2)


def expectation(opinion: np.ndarray) -> np.ndarray:
    return opinion[..., 0] + opinion[..., 2] / 2
