"""Model rewards by information gain (Sim et al. 2020), for Bayesian linear regression.

The article's centre holds the rows. Sums of products are enough: noise of variance eta on the
others' labels adds a Gaussian of covariance eta X'X to their X'y.
"""

import math

import numpy as np
from scipy.optimize import brentq

from fedmerit.contribution.designs import Designer, coalition_weights
from fedmerit.core.randomness import stream
from fedmerit.ledger.records import State
from fedmerit.protocol import Sums
from fedmerit.queries import Multiply
from fedmerit.rewards.models.base import Figures, Scheme

_COALITIONS = 4095


class Sim(Scheme):
    @property
    def steps(self) -> int:
        return 1

    def step(self, state: State, number: int) -> tuple[State, Figures]:
        sites, size = list(self.plan.sites), self.model.size
        request = Multiply(model=self.shared, shape=(size + 1, size + 1))
        asked = {site: request for site in sites if site not in self.flagged}
        replies = self.federation.ask(asked, Sums)
        nothing = np.zeros((size + 1, size + 1))
        sums = (
            np.array([replies[s].sums if s in replies else nothing for s in sites])
            / self.settings["variance"]
        )
        grams, moments = sums[:, :-1, :-1], sums[:, :-1, -1]
        values, targets = self._targets(grams)
        models = np.zeros((len(sites), size))
        for place, site in enumerate(sites):
            others, their_moments = (
                grams.sum(axis=0) - grams[place],
                moments.sum(axis=0) - moments[place],
            )
            trust = _trust(grams[place], others, targets[place])
            spreads, axes = np.linalg.eigh(others)
            noise = axes @ (
                spreads.clip(0) ** 0.5 * stream(self.training.seed, "sim", site).normal(size=size)
            )
            evidence = (
                moments[place] + trust * their_moments + math.sqrt(trust * (1 - trust)) * noise
            )
            models[place] = np.linalg.solve(np.eye(size) + grams[place] + trust * others, evidence)
        gains = np.maximum(targets, [information_gain(gram) for gram in grams])
        removed = np.array([site in self.flagged for site in sites], int)
        return {"models": models * (1 - removed[:, None]), "removed": removed}, {
            "shapley_information": values,
            "information": gains,
        }

    def _targets(self, grams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each site's Shapley value of the information gain, and the gain that it is due."""
        giving, values = grams.any(axis=(1, 2)), np.zeros(len(grams))
        if not giving.any():
            return values, values
        players = [str(place) for place in np.flatnonzero(giving)]
        designer = Designer(["shapley"], "auto", self.training.seed)
        design = designer.design("retraining", players, max(_COALITIONS, 8 * len(players) + 1), 1)
        gains = np.array(
            [information_gain(grams[giving][mask].sum(axis=0)) for mask in design.masks]
        )
        values[giving] = (coalition_weights(design, "shapley") @ gains).clip(1e-12)
        whole, ratios = gains[1], values / values.max()
        bounds = [
            math.log(information_gain(gram) / whole) / math.log(ratio)
            for gram, ratio in zip(grams, ratios, strict=True)
            if 0 < ratio < 1 - 1e-9
        ]
        return values, giving * whole * ratios ** self.settings.get("rho", min([1.0, *bounds]))


def information_gain(gram: np.ndarray) -> float:
    return float(np.linalg.slogdet(np.eye(len(gram)) + gram)[1] / 2)


def _trust(own: np.ndarray, others: np.ndarray, target: float) -> float:
    """The label's variance over that of the others' noised labels, at which the gain meets the target."""

    def surplus(trust: float) -> float:
        return information_gain(own + trust * others) - target

    if surplus(0) >= 0 or surplus(1) <= 0:
        return float(surplus(0) < 0)
    return float(brentq(surplus, 0, 1, xtol=1e-14))
