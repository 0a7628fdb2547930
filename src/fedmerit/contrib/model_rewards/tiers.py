"""Schemes in which a site's model sees more of the others' rows, the more it brings."""

import math
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.contrib.model_rewards.analysis import Figures, Scheme
from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.federation.messages import Sums
from fedmerit.federation.queries.learning import behind_own_rows
from fedmerit.federation.query import Statistic, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.training.records import State
from fedmerit.valuation.designs import Designer, coalition_weights

_COALITIONS, _ROWS_AT_ONCE = 4095, 4096


class Hffl(Scheme):
    """Hierarchically fair federated learning (Zhang et al. 2020, Algorithm 1).

    Each level trains for the study's rounds. Higher levels hold the lower level's model meanwhile.
    """

    @cached_property
    def levels(self) -> np.ndarray:
        """From 1, by training rows, in groups as even as equal sizes allow. A free rider has none."""
        eligible = self.outside(self.flagged)
        ranks = np.sort(self.sizes[eligible]).searchsorted(self.sizes)
        groups = ranks * int(self.settings["levels"]) // max(1, eligible.sum())
        return (1 + np.unique(groups[eligible]).searchsorted(groups)) * eligible

    @property
    def rounds(self) -> int:
        return self.training.rounds * max(1, int(self.levels.max()))

    def advance(self, state: State, number: int) -> tuple[State, Figures]:
        done, past = divmod(number - 1, self.training.rounds)
        members, models = (self.levels > done) & self.active(state), state["models"].astype(float)
        if members.any():
            rows = int(self.sizes[self.levels == done + 1].min())
            deltas = self.updates(state["models"], members, past + 1, rows)
            models[members] += deltas[members].mean(axis=0)
        return {"models": models, "removed": (self.levels == 0).astype(int)}, {"level": self.levels}


class Sim(Scheme):
    """Model rewards by information gain (Sim et al. 2020), for Bayesian linear regression.

    The article's centre holds the rows. Sums of products are enough: noise of variance eta on the
    others' labels adds a Gaussian of covariance eta X'X to their X'y.
    """

    @property
    def rounds(self) -> int:
        return 1

    def advance(self, state: State, number: int) -> tuple[State, Figures]:
        size, eligible = self.model.size, self.outside(self.flagged)
        query = Multiply(model=self.shared, shape=(size + 1, size + 1))
        sums = self.sums(query, compress(self.sites, eligible)) / self.settings["variance"]
        grams, moments = sums[:, :-1, :-1], sums[:, :-1, -1]
        values, targets = self._targets(grams)
        models = np.zeros((len(self.sites), size))
        for place in np.flatnonzero(eligible):
            gram, moment = grams[place], moments[place]
            others, theirs = grams.sum(axis=0) - gram, moments.sum(axis=0) - moment
            trust = _trust(gram, others, targets[place])
            spreads, axes = np.linalg.eigh(others)
            draws = stream(self.training.seed, "sim", self.sites[place]).normal(size=size)
            noise = axes @ (spreads.clip(0) ** 0.5 * draws)
            evidence = moment + trust * theirs + math.sqrt(trust * (1 - trust)) * noise
            models[place] = np.linalg.solve(np.eye(size) + gram + trust * others, evidence)
        gains = np.maximum(targets, [information_gain(gram) for gram in grams])
        figures = {"shapley_information": values, "information": gains}
        return {"models": models, "removed": (~eligible).astype(int)}, figures

    def _targets(self, grams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each site's Shapley value of the information gain, and the gain that it is due."""
        giving, values = grams.any(axis=(1, 2)), np.zeros(len(grams))
        if not giving.any():
            return values, values
        players = [str(place) for place in np.flatnonzero(giving)]
        designer = Designer(["shapley"], "auto", self.training.seed)
        design = designer.design("retraining", players, max(_COALITIONS, 8 * len(players) + 1), 1)
        gains = np.array([information_gain(grams[giving][m].sum(axis=0)) for m in design.masks])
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
    from scipy.optimize import brentq

    return float(brentq(surplus, 0, 1, xtol=1e-14))


def _design(rows: Rows, schema: Schema, model: np.ndarray) -> np.ndarray:
    """The inputs in the order of the linear model's parameters, and then the label."""
    columns = zip(rows.codes.T, schema.categories, strict=True)
    one_hot = [codes[:, None] == np.arange(feature.codes) for codes, feature in columns]
    inputs = np.column_stack([*one_hot, rows.numbers, np.ones(len(rows))])
    if schema.target.task == "regression":
        return np.column_stack([inputs, rows.targets])
    # Near a model, the log loss is weighted least squares on these working responses.
    logits = inputs @ model
    chances = (1 + np.tanh(logits / 2)) / 2
    weights = (chances * (1 - chances)).clip(1e-3)
    responses = logits + (rows.targets - chances) / weights
    return np.sqrt(weights)[:, None] * np.column_stack([inputs, responses])


@registered
class Multiply(Statistic):
    """A logistic model is first expanded around `model`."""

    name = permission = "multiply"
    leaves = "Sums of products of every two inputs and the label."
    behind = "They are over the same merged rows as a trained model."
    model: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        site.learner.require_stack(self.model[None])
        rows, schema = site.learner.own_rows("training"), site.learner.schema
        starts = range(0, max(len(rows), 1), _ROWS_AT_ONCE)
        parts = (rows.take(slice(start, start + _ROWS_AT_ONCE)) for start in starts)
        designs = (_design(part, schema, self.model) for part in parts)
        return np.asarray(sum(design.T @ design for design in designs))

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def is_plausible(self, sums: np.ndarray) -> bool:
        return bool(np.linalg.eigvalsh(sums)[0] >= -1e-9 * np.abs(sums).max())
