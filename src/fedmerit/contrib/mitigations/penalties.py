"""Mitigations that put a penalty on the gap into the loss: of the model, or of a surrogate for it."""

import numpy as np
from scipy.optimize import linprog
from scipy.special import logit

from fedmerit.core.randomness import stream
from fedmerit.data.encoding import input_count
from fedmerit.data.schema import Schema
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.mitigations import DualAscent, ascend
from fedmerit.fairness.mitigator import (
    Evaluation,
    MitigatedModel,
    Mitigator,
    PostProcessor,
    Problem,
    RoundResult,
    loss_terms,
)
from fedmerit.models.training.records import State

_ASCENT = DualAscent(2.0, 0.5, 8.0)
# The largest noise variance of Nguyen et al. 2021.
_NOISE = 0.5
_SEARCHES, _STEPS = 12, np.geomspace(0.1, 30, 16)


class CovarianceConstraint(Mitigator):
    """A bound on the covariance of group and probability, after Zafar et al. 2017.

    They bound the logit's. A model can meet that by pushing rows that it is already sure of, and change no
    decision.
    """

    def start(self, problem: Problem) -> State:
        return _ASCENT.start(problem.rows) | {"model": problem.shared}

    def reweigh(self, problem: Problem, state: State, number: int) -> tuple[State, Treatment]:
        """The next state, and the rows' weights in this round."""
        return state, Treatment()

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        state, weighting = self.reweigh(problem, state, number)
        means = problem.means(state["model"], weighting)
        slack = problem.settings["covariance"] / _shares(means["weight"]).clip(1e-9)
        state = _ASCENT.update(state, means["probability"], means["weight"], slack)
        terms = loss_terms(np.ones_like(problem.sizes), problem.by_label(state["prices"]))
        treatment = weighting.model_copy(update={"terms": terms})
        model = problem.fine_tune(state["model"], number, treatment)
        tried = [problem.evaluate(model)]
        if number < problem.rounds:
            return state | {"model": model}, tried
        means = problem.means(model, weighting)
        shares, chances = _shares(means["weight"]), means["probability"]
        covariances = shares * (chances - (shares * chances).sum(axis=1, keepdims=True))
        return MitigatedModel(model, figures={"covariance": float(abs(covariances).max())}), tried


class AgnosticFair(CovarianceConstraint):
    """Du et al. 2021: the same bound, under the worst smooth reweighting of the rows."""

    def reweigh(self, problem: Problem, state: State, number: int) -> tuple[State, Treatment]:
        server, settings, count = problem.server, problem.settings, int(problem.settings["kernels"])
        kernels = Treatment(
            centres=_centres(server.schema, count, stream(server.training.seed, "kernel centres")),
            width=settings["width"] * len(server.schema.features) / 2,
        )
        sums = server.total("kernels", state["model"], (server.cells, count, 3), kernels)
        worst = _worst_weights(problem, sums / problem.sizes.sum())
        # Each answer is a corner, so the model trains against their mean.
        earlier = state.get("kernel_weights", worst)
        mean = {"kernel_weights": earlier + (worst - earlier) / number}
        return state | mean, kernels.model_copy(update=mean)


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=1, keepdims=True)


def _centres(schema: Schema, count: int, random: np.random.Generator) -> np.ndarray:
    """The article takes training rows as centres. These are drawn, since no row may leave its site."""
    missing = np.zeros((schema.numeric_inputs - len(schema.numbers), count))
    chosen = [
        np.arange(f.codes)[:, None] == random.integers(len(f.categories), size=count)
        for f in schema.categories
    ]
    return np.vstack([random.normal(size=(len(schema.numbers), count)), missing, *chosen])


def _worst_weights(problem: Problem, sums: np.ndarray) -> np.ndarray:
    """The kernel weights of the highest loss, from each cell's sums of 1, loss and chance by kernel."""
    rows, bound = problem.rows[0], problem.settings["bound"]
    mass = sums[..., 0].sum(axis=0).clip(1e-300)
    losses, chances = sums[..., 1].sum(axis=0) / mass, sums[rows > 0, :, 2] / mass
    covariances = chances - np.outer(rows[rows > 0] / rows.sum(), chances.sum(axis=0))
    mixture = {"A_eq": np.ones((1, len(mass))), "b_eq": [1], "bounds": (0, bound / len(mass))}
    sides = np.vstack([covariances, -covariances])
    found = linprog(-losses, sides, np.full(len(sides), problem.settings["covariance"]), **mixture)
    # Until the model has moved, no weights may meet the bound.
    return (found.x if found.success else linprog(-losses, **mixture).x) / mass


class PrejudiceRemover(Mitigator):
    """Kamishima et al. 2012: log loss plus eta times I(prediction; group).

    The information's derivative by a row's probability is its group's log odds less everyone's.
    """

    def start(self, problem: Problem) -> State:
        return {"model": problem.shared, "slopes": 0 * problem.rows}

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        eta = problem.settings["eta"]
        means = problem.means(state["model"])["probability"].clip(1e-6, 1 - 1e-6)
        overall = np.average(means, weights=problem.rows)
        wanted = eta * problem.constrained * (logit(means) - logit(overall))
        # The sums are a round old, so a full step would oscillate.
        slopes = state["slopes"] + (wanted - state["slopes"]) / (2 + 2 * eta)
        terms = loss_terms(np.ones_like(problem.sizes), problem.by_label(slopes))
        model = problem.fine_tune(state["model"], number, Treatment(terms=terms))
        state, tried = {"model": model, "slopes": slopes}, [problem.evaluate(model)]
        return (state if number < problem.rounds else MitigatedModel(model)), tried


class GaussianProcessRepair(PostProcessor):
    """The repair of a black box (Nguyen et al. 2021), with the fairness term in the fit.

    With random features for the kernel, the posterior mean needs only sums of products over rows. A price
    on a group's decisions lowers its rows' scores before the fit, and so moves the weights linearly.
    """

    def fit(self, problem: Problem) -> RoundResult:
        server, shared = problem.server, problem.shared
        count, random = int(problem.settings["features"]), stream(server.training.seed, "waves")
        spread = (2 * len(server.schema.features)) ** -0.5
        frequencies = random.normal(0, spread, (input_count(server.schema), count))
        waves = np.vstack([frequencies, random.uniform(0, 2 * np.pi, count)])
        weights, tried = _search(problem, waves)
        every = Treatment(waves=waves, surrogate=weights)
        agreed = server.total("agreement", shared, (len(weights),), every)
        disagreement = 1 - agreed / problem.sizes.sum()
        excess = (np.array([own.gap for own in (problem.baseline, *tried)]) - problem.aim).clip(0)
        costs = np.append(0, disagreement) + problem.settings["weight"] * excess
        if (best := int(costs.argmin()) - 1) < 0:
            return MitigatedModel(shared), tried
        treatment = Treatment(waves=waves, surrogate=weights[[best]])
        figures = {"noise": _NOISE, "disagreement": disagreement[best]}
        return MitigatedModel(shared, treatment, figures), tried


def _search(problem: Problem, waves: np.ndarray) -> tuple[np.ndarray, list[Evaluation]]:
    """Dual ascent, with one request for each line search. Gives the weights that each search chose."""
    server, shared, size = problem.server, problem.shared, waves.shape[1] + 1
    products = server.total("waves", shared, (size, size + 1), Treatment(waves=waves))
    by_group = server.total("wave-sums", shared, (server.cells, 2, size), Treatment(waves=waves))

    def direction(prices: np.ndarray, rates: np.ndarray) -> np.ndarray:
        return ascend(prices, rates, problem.rows, problem.aim / 2, np.ones(len(prices))) - prices

    prices, rates, chosen, tried = 0 * problem.rows, problem.baseline.rates, [], []
    for _ in range(_SEARCHES):
        candidates = prices + _STEPS[:, None, None] * direction(prices, rates)
        shifts = [np.einsum("cl,clf->f", problem.by_label(p, rates), by_group) for p in candidates]
        weights = posterior_means(products[:, :-1], products[:, -1] - np.array(shifts) / 2, _NOISE)
        each = Treatment(waves=waves, surrogate=weights)
        outcomes = server.total("outcomes", shared, server.shape("outcomes", len(weights)), each)
        found = [problem.evaluate_counts(own) for own in outcomes]
        left = [
            (problem.rows * direction(own, evaluation.rates) ** 2).sum()
            for own, evaluation in zip(candidates, found, strict=True)
        ]
        best = int(np.argmin(left))
        prices, rates = candidates[best], found[best].rates
        chosen.append(weights[best])
        tried.append(found[best])
        if 0.9 * problem.aim <= found[best].gap <= problem.aim:
            break
    return np.array(chosen), tried


def posterior_means(gram: np.ndarray, products: np.ndarray, noise: float) -> np.ndarray:
    """Weights for each row of `products`. The constant feature, which is last, is not shrunk."""
    shrunk = np.diag(np.arange(len(gram)) < len(gram) - 1)
    return np.linalg.solve(gram + noise * shrunk, products.T).T.copy()
