"""Hierarchically fair federated learning (Zhang et al. 2020, Algorithm 1).

Model rewards by information gain (Sim et al. 2020), for Bayesian linear regression.

The article's centre holds the rows. Sums of products are enough: noise of variance eta on the
others' labels adds a Gaussian of covariance eta X'X to their X'y.

The built-in linear model as least squares, which sums of products determine.
"""

import math
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from fedmerit.contrib.model_rewards.base import Figures, Scheme
from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.federation.messages import Sums
from fedmerit.federation.queries.learning import behind_own_rows
from fedmerit.federation.query import Statistic, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.training.records import State
from fedmerit.valuation.coalitions.designs import Designer, coalition_weights


class Hffl(Scheme):
    """Each level trains for the study's rounds. Higher levels hold the lower level's model meanwhile."""

    @cached_property
    def levels(self) -> np.ndarray:
        """From 1, by training rows, in groups as even as equal sizes allow. A free rider has none."""
        eligible = ~np.isin(list(self.plan.sites), list(self.flagged))
        ranks = np.sort(self.sizes[eligible]).searchsorted(self.sizes)
        groups = ranks * int(self.settings["levels"]) // max(1, eligible.sum())
        return (1 + np.unique(groups[eligible]).searchsorted(groups)) * eligible

    @property
    def steps(self) -> int:
        return self.training.rounds * max(1, int(self.levels.max()))

    def step(self, state: State, number: int) -> tuple[State, Figures]:
        done, past = divmod(number - 1, self.training.rounds)
        members, models = (self.levels > done) & self.active(state), state["models"].astype(float)
        if members.any():
            rows = int(self.sizes[self.levels == done + 1].min())
            models[members] += self.updates(state["models"], members, past + 1, rows)[members].mean(
                axis=0
            )
        return {"models": models, "removed": (self.levels == 0).astype(int)}, {"level": self.levels}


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


_ROWS_AT_ONCE = 4096


def product_sums(rows: Rows, schema: Schema, model: np.ndarray) -> np.ndarray:
    """Z'Z, where Z holds the inputs in the order of the model's parameters, and then the label."""
    starts = range(0, max(len(rows), 1), _ROWS_AT_ONCE)
    parts = (
        _design(rows.take(np.arange(len(rows))[i : i + _ROWS_AT_ONCE]), schema, model)
        for i in starts
    )
    return np.asarray(sum(part.T @ part for part in parts))


def _design(rows: Rows, schema: Schema, model: np.ndarray) -> np.ndarray:
    columns = zip(rows.codes.T, schema.categories, strict=True)
    one_hot = [codes[:, None] == np.arange(feature.codes) for codes, feature in columns]
    inputs = np.column_stack([*one_hot, rows.numbers, np.ones(len(rows))])
    if schema.target.task == "regression":
        return np.column_stack([inputs, rows.targets])
    # Near a model, the log loss is weighted least squares on these working responses.
    logits = inputs @ model
    chances = (1 + np.tanh(logits / 2)) / 2
    weights = (chances * (1 - chances)).clip(1e-3)
    return np.sqrt(weights)[:, None] * np.column_stack(
        [inputs, logits + (rows.targets - chances) / weights]
    )


@registered
class Multiply(Statistic):
    """A logistic model is first expanded around `model`."""

    name = permission = "multiply"
    leaves = "Sums of products of every two inputs and the label."
    behind = "They are over the same merged rows as a trained model."
    model: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        site.learner.require_stack(self.model[None])
        return product_sums(site.learner.own_rows("training"), site.learner.schema, self.model)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def is_plausible(self, sums: np.ndarray) -> bool:
        return bool(np.linalg.eigvalsh(sums)[0] >= -1e-9 * np.abs(sums).max())
