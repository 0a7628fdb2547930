"""Mutual credibility and the trade in update entries (Lyu et al. 2020a)."""

from typing import Any

import numpy as np

from fedmerit.contribution.similarity import cosines
from fedmerit.core.randomness import stream
from fedmerit.ledger.records import State
from fedmerit.models import generator
from fedmerit.models.outputs import log_probabilities
from fedmerit.protocol import Sums
from fedmerit.queries import Tabulate
from fedmerit.rewards.models.base import Figures, Scheme, largest, normalised, shortened

_MEMORY = 0.2
# In the first rounds a model mostly learns its site's base rate, and honest sites can disagree.
_GRACE = 5
_FEWEST_SAMPLES, _MOST_SAMPLES = 50, 2000


class Credibility(Scheme):
    """Step 1 releases the generators, and each later step is a round. "credibility" is `[rater, site]`."""

    @property
    def steps(self) -> int:
        return 1 + self.training.rounds

    def releases(self, number: int) -> dict[str, Any]:
        return {name: self.settings[name] for name in ("epsilon", "delta")} if number == 1 else {}

    def step(self, state: State, number: int) -> tuple[State, Figures]:
        if number == 1:
            return self._open(), {}
        active = self.active(state)
        deltas = shortened(self.updates(state["models"], active, number - 1), self.settings["norm"])
        local = (state["models"] + deltas).astype(np.float32)
        fresh = np.array(
            [self._ratings(rater, state, local, active) for rater in range(len(local))]
        )
        blend = fresh if number == 2 else _MEMORY * state["credibility"] + (1 - _MEMORY) * fresh
        others = active & active[:, None] & ~np.eye(len(local), dtype=bool)
        credibility = np.array(
            [normalised(row, among) for row, among in zip(blend, others, strict=True)]
        )
        distrusted = others & (3 * (active.sum() - 1) * credibility < 1)
        leaving = active & (3 * distrusted.sum(axis=0) >= 2 * max(1, active.sum() - 1))
        leaving &= number > 1 + _GRACE
        active &= ~leaving
        steps, points = trade(
            deltas, credibility * active * active[:, None], state["points"], self._offered
        )
        changed = {
            "models": state["models"] + steps,
            "credibility": credibility,
            "points": points,
            "removed": state["removed"] + (number - 1) * leaving,
        }
        return changed, {
            "reputation": normalised(credibility.sum(axis=0), active),
            "points": points,
        }

    @property
    def _offered(self) -> int:
        return max(1, round(self.settings["upload"] * self.model.size))

    def _open(self) -> State:
        sites, shape = list(self.plan.sites), generator.table_shape(self.schema)
        replies = self.federation.ask(
            dict.fromkeys(
                sites, Tabulate(**self.releases(1), shape=shape, columns=len(self.schema.features))
            ),
            Sums,
        )
        return {
            "counts": np.array(
                [replies[s].sums if s in replies else np.zeros(shape) for s in sites]
            ),
            "credibility": np.zeros((len(sites), len(sites))),
            "points": np.full(len(sites), self._offered * (len(sites) - 1)),
        }

    def _ratings(
        self, rater: int, state: State, local: np.ndarray, active: np.ndarray
    ) -> np.ndarray:
        """How well each site's logits correlate with the median site's, on the rater's samples."""
        if not active[rater]:
            return np.zeros(len(local))
        size = int(
            np.clip(self.settings["upload"] * self.sizes[rater], _FEWEST_SAMPLES, _MOST_SAMPLES)
        )
        random = stream(self.training.seed, "samples", rater)
        samples = generator.sample_rows(state["counts"][rater], self.schema, size, random)
        logs = log_probabilities(self.model.predictor(samples)(local))
        # The article counts votes. Where one class is common, a constant model wins most of them.
        logits = logs - logs.mean(axis=2, keepdims=True)
        logits = (logits - logits.mean(axis=1, keepdims=True)).reshape(len(local), -1).round(6)
        agreement = cosines(logits, np.median(logits[active], axis=0)[None])
        return normalised(agreement, active & (np.arange(len(local)) != rater))


def trade(
    deltas: np.ndarray, credibility: np.ndarray, points: np.ndarray, offered: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each site's step and its new points. An entry costs a point.

    The article adds the bought entries up. They are averaged here, so that the step does not grow
    with the number of sites.
    """
    wanted = np.minimum((credibility * points[:, None] + 1e-9).astype(int), offered)
    steps, bought = deltas.copy(), np.zeros_like(wanted)
    for buyer, counts in enumerate(wanted):
        parts = np.array(
            [largest(delta, count) for delta, count in zip(deltas, counts, strict=True)]
        )
        bought[buyer] = (parts != 0).sum(axis=1)
        steps[buyer] = (deltas[buyer] + parts.sum(axis=0)) / (1 + (parts != 0).sum(axis=0))
    return steps, points - bought.sum(axis=1) + bought.sum(axis=0)
