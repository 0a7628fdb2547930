"""A bound on the covariance of group and score (Zafar et al. 2017), also under shift (Du et al. 2021).

The prejudice remover (Kamishima et al. 2012): log loss plus eta times I(prediction; group).

The information's derivative by a row's probability is its group's log odds less everyone's.

Gaussian-process repair of a black box (Nguyen et al. 2021), with the fairness term in the fit.

With random features for the kernel, the posterior mean needs only sums of products over rows. A price
on a group's decisions lowers its rows' scores before the fit, and so moves the weights linearly.
"""

import numpy as np
from scipy.optimize import linprog
from scipy.special import logit

from fedmerit.core.randomness import stream
from fedmerit.data.encoding import input_count
from fedmerit.data.schema import Schema
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.mitigation.base import MitigatedModel, Mitigator, PostProcessor, RoundResult
from fedmerit.fairness.mitigation.methods import DualAscent, ascend
from fedmerit.fairness.mitigation.problem import Evaluation, Problem, loss_terms
from fedmerit.models.training.records import State

# A price of one can move a group's mean logit by ten.
_ASCENTS = {"logit": DualAscent(0.02, 0.01, 0.3), "probability": DualAscent(2.0, 0.5, 8.0)}


class CovarianceConstraint(Mitigator):
    """The articles bound the logit's. A model can meet that by pushing rows that it is already sure
    of, and change no decision. So by default this bounds the probability's.
    """

    def start(self, problem: Problem) -> State:
        return _ASCENTS[problem.settings["score"]].start(problem.rows) | {"model": problem.shared}

    def reweigh(self, problem: Problem, state: State, number: int) -> tuple[State, Treatment]:
        """The next state, and the rows' weights in this round."""
        return state, Treatment()

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        server, rounds = problem.server, self.rounds(problem.server.context)
        state, weighting = self.reweigh(problem, state, number)
        means = problem.means(state["model"], weighting)
        slack = problem.settings["covariance"] / _shares(means["weight"]).clip(1e-9)
        score = problem.settings["score"]
        state = _ASCENTS[score].update(state, means[score], means["weight"], slack)
        terms = loss_terms(
            np.ones_like(problem.sizes), **{score: problem.by_label(state["prices"])}
        )
        treatment = weighting.model_copy(update={"terms": terms})
        model = server.train_round(problem.sites, state["model"], number, rounds, treatment)
        tried = [problem.evaluate(model)]
        if number < rounds:
            return state | {"model": model}, tried
        covariance = _largest_covariance(problem.means(model, weighting), score)
        return MitigatedModel(model, figures={"covariance": covariance}), tried


class AgnosticFair(CovarianceConstraint):
    def reweigh(self, problem: Problem, state: State, number: int) -> tuple[State, Treatment]:
        server, settings, count = problem.server, problem.settings, int(problem.settings["kernels"])
        kernels = Treatment(
            centres=_centres(server.schema, count, stream(server.training.seed, "kernel centres")),
            width=settings["width"] * len(server.schema.features) / 2,
        )
        sums = server.total("kernels", state["model"], (server.cells, count, 4), kernels)
        sums = sums[..., [0, 1, 2 if settings["score"] == "logit" else 3]]
        worst = _worst_weights(
            sums / problem.sizes.sum(), problem.rows[0], settings["bound"], settings["covariance"]
        )
        # Each answer is a corner, so the model trains against their mean.
        earlier = state.get("kernel_weights", worst)
        mean = {"kernel_weights": earlier + (worst - earlier) / number}
        return state | mean, kernels.model_copy(update=mean)


zafar, agnostic_fair = CovarianceConstraint(), AgnosticFair()


def _largest_covariance(means: dict[str, np.ndarray], score: str) -> float:
    shares = _shares(means["weight"])
    centred = means[score] - (shares * means[score]).sum(axis=1, keepdims=True)
    return float(np.abs(shares * centred).max())


def _shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(axis=1, keepdims=True)


def _centres(schema: Schema, count: int, random: np.random.Generator) -> np.ndarray:
    """The article takes training rows as centres. These are drawn, since no row may leave its site."""
    gaps = np.zeros((schema.numeric_inputs - len(schema.numbers), count))
    chosen = [
        np.arange(f.codes)[:, None] == random.integers(len(f.categories), size=count)
        for f in schema.categories
    ]
    return np.vstack([random.normal(size=(len(schema.numbers), count)), gaps, *chosen])


def _worst_weights(
    sums: np.ndarray, rows: np.ndarray, bound: float, covariance: float
) -> np.ndarray:
    """The kernel weights of the highest loss, from each cell's sums of 1, loss and score by kernel."""
    mass = sums[..., 0].sum(axis=0).clip(1e-300)
    losses, logits = sums[..., 1].sum(axis=0) / mass, sums[rows > 0, :, 2] / mass
    covariances = logits - np.outer(rows[rows > 0] / rows.sum(), logits.sum(axis=0))
    mixture = {"A_eq": np.ones((1, len(mass))), "b_eq": [1], "bounds": (0, bound / len(mass))}
    limits = np.vstack([covariances, -covariances])
    found = linprog(-losses, limits, np.full(len(limits), covariance), **mixture)
    # Until the model has moved, no weights may meet the bound.
    return (found.x if found.success else linprog(-losses, **mixture).x) / mass


class PrejudiceRemover(Mitigator):
    def start(self, problem: Problem) -> State:
        return {"model": problem.shared, "slopes": 0 * problem.rows}

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        server, rounds = problem.server, self.rounds(problem.server.context)
        eta = problem.settings["eta"]
        means = problem.means(state["model"])["probability"].clip(1e-6, 1 - 1e-6)
        overall = np.average(means, weights=problem.rows)
        wanted = eta * problem.constrained * (logit(means) - logit(overall))
        # The sums are a round old, so a full step would oscillate.
        slopes = state["slopes"] + (wanted - state["slopes"]) / (2 + 2 * eta)
        terms = loss_terms(np.ones_like(problem.sizes), probability=problem.by_label(slopes))
        treatment = Treatment(terms=terms)
        model = server.train_round(problem.sites, state["model"], number, rounds, treatment)
        found = {"model": model, "slopes": slopes} if number < rounds else MitigatedModel(model)
        return found, [problem.evaluate(model)]


kamishima = PrejudiceRemover()

# The article's largest noise variance.
_NOISE, _SEARCHES = 0.5, 12
_STEPS = np.geomspace(0.1, 30, 16)


class GaussianProcessRepair(PostProcessor):
    def fit(self, problem: Problem) -> tuple[MitigatedModel, list[Evaluation]]:
        server, shared = problem.server, problem.shared
        if problem.baseline.gap <= problem.aim:
            return MitigatedModel(shared), []
        count, random = int(problem.settings["features"]), stream(server.training.seed, "waves")
        frequencies = random.normal(
            0, (2 * len(server.schema.features)) ** -0.5, (input_count(server.schema), count)
        )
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


gaussian_process = GaussianProcessRepair()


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
        shape = len(weights), server.cells, 2, 2
        outcomes = server.total(
            "outcomes", shared, shape, Treatment(waves=waves, surrogate=weights)
        )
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
