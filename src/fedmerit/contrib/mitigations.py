"""The less used mitigations: a penalty on the gap in a loss, or training again under other weights."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog
from scipy.special import logit

from fedmerit.core.randomness import stream
from fedmerit.data.encoding import input_count
from fedmerit.data.schema import Schema
from fedmerit.data.treatment import MOST_GROWTH, Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.mitigations import DualAscent, ascend, independence_weights
from fedmerit.fairness.mitigator import (
    Evaluation,
    MitigatedModel,
    Mitigator,
    PostProcessor,
    Problem,
    RoundResult,
    cost_terms,
    loss_terms,
)
from fedmerit.models.training.records import State

_ASCENT = DualAscent(2.0, 0.5, 8.0)
# The largest noise variance of Nguyen et al. 2021.
_NOISE = 0.5
_SEARCHES, _STEPS = 12, np.geomspace(0.1, 30, 16)
# OmniFair's first multiplier, and the most steps of its searches.
_FIRST, _DOUBLINGS, _HALVINGS, _MOST_PAIRS = 0.25, 6, 5, 4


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


class FairFed(Mitigator):
    """Ezzeldin et al. 2023: local reweighing, and site weights that follow the gaps."""

    passes = 1

    def start(self, problem: Problem) -> State:
        weights = np.array([problem.server.context.weights[site] for site in problem.sites])
        return {"model": problem.server.initial, "weights": weights, "sizes": problem.site_sizes()}

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        server, sites, weights = problem.server, problem.sites, state["weights"]
        own = {
            site: Treatment(terms=loss_terms(independence_weights(sizes, problem.view.compared)))
            for site, sizes in zip(sites, state["sizes"], strict=True)
        }
        by_site = dict(zip(sites, weights, strict=True))
        model = server.train_round(sites, state["model"], number, problem.rounds, own, by_site)
        tried = [problem.evaluate(model)]
        if number == problem.rounds:
            return MitigatedModel(model), tried
        distances = _distances(problem, list(server.training_outcomes(model).values()))
        change = problem.settings["beta"] * (distances - distances.mean())
        return state | {
            "model": model,
            "weights": (weights / weights.sum() - change).clip(0),
        }, tried


def _distances(problem: Problem, outcomes: list[np.ndarray]) -> np.ndarray:
    """How far each site's gap is from the global one, or its accuracy where it has no gap."""
    local = [problem.view.compared_counts(own) for own in outcomes]
    total, criterion = np.sum(local, axis=0), gaps.result_key(str(problem.server.fairness.fair))
    pair = gaps.extremes(total, criterion)
    accuracy = np.sum(outcomes, axis=(0, 1)).trace() / max(1, np.sum(outcomes))
    distances = []
    for own, counts in zip(outcomes, local, strict=True):
        found, whole = (pair and gaps.signed_gap(part, *pair) for part in (counts, total))
        fallback = own.sum(axis=0).trace() / own.sum() - accuracy if own.any() else 0
        distances.append(abs(fallback if found is None or whole is None else found - whole))
    return np.array(distances)


class _Candidate(NamedTuple):
    """A model that was trained under `prices`."""

    prices: np.ndarray
    model: np.ndarray
    evaluation: Evaluation

    def saved(self, name: str) -> State:
        arrays = {"prices": self.prices, "model": self.model, "outcomes": self.evaluation.outcomes}
        return {f"{name}.{part}": array for part, array in arrays.items()}

    @classmethod
    def load(cls, problem: Problem, state: State, name: str) -> "_Candidate":
        evaluation = problem.evaluate_counts(state[f"{name}.outcomes"])
        return cls(state[f"{name}.prices"], state[f"{name}.model"], evaluation)


class OmniFair(Mitigator):
    """Zhang et al. 2021: double, then bisect, one multiplier for the two groups furthest apart.

    Each multiplier is tried for a whole pass. The state holds the `model` in training, the `bracket` around
    the multiplier, and three candidates: the `origin` of this pair's search, the last that was `feasible`,
    and the `best`.
    """

    passes = _MOST_PAIRS * (1 + _DOUBLINGS + _HALVINGS)

    def start(self, problem: Problem) -> State | MitigatedModel:
        shared = _Candidate(0 * problem.rows, problem.shared, problem.baseline)
        return _next_pair(problem, shared, shared, np.array([0]))

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        server, origin = problem.server, _Candidate.load(problem, state, "origin")
        event, pair, direction = _widest_pair(problem, origin.evaluation)
        low, high = state["bracket"]
        multiplier = (low + high) / 2 if high < np.inf else max(_FIRST, 2 * low)
        prices, rounds = origin.prices + multiplier * direction, server.training.rounds
        place = (number - 1) % rounds + 1
        # Every candidate starts from the same model, so that the gap depends on the multiplier alone.
        model = origin.model if place == 1 else state["model"]
        treatment = Treatment(terms=cost_terms(problem.by_label(prices, origin.evaluation.rates)))
        model = server.train_round(problem.sites, model, place, rounds, treatment)
        if place < rounds:
            return state | {"model": model}, []
        found = _Candidate(prices, model, problem.evaluate(model))
        halvings = state["halvings"] + (high < np.inf)
        if np.subtract(*found.evaluation.rates[event, pair]) <= problem.aim:
            state, high = state | found.saved("feasible"), multiplier
        else:
            low = multiplier
        tried = [found.evaluation]
        if halvings[0] < _HALVINGS and low < _FIRST * 2**_DOUBLINGS:
            return state | {"bracket": np.array([low, high]), "halvings": halvings}, tried
        chosen = _Candidate.load(problem, state, "feasible") if high < np.inf else found
        best = _Candidate.load(problem, state, "best")
        best = max(best, chosen, key=lambda own: own.evaluation.objective)
        return _next_pair(problem, chosen, best, state["pairs"] + 1), tried


def _next_pair(
    problem: Problem, origin: _Candidate, best: _Candidate, pairs: np.ndarray
) -> State | MitigatedModel:
    if origin.evaluation.gap <= problem.aim or pairs[0] == _MOST_PAIRS:
        return MitigatedModel(best.model)
    search = {"bracket": np.array([0, np.inf]), "halvings": np.array([0]), "pairs": pairs}
    return search | origin.saved("origin") | best.saved("best")


def _widest_pair(problem: Problem, evaluation: Evaluation) -> tuple[int, list[int], np.ndarray]:
    """The event, its highest and lowest cell, and the change of prices that brings them together."""
    rates = np.where(problem.constrained, evaluation.rates, np.nan)
    event = int(np.argmax(np.nanmax(rates, axis=1) - np.nanmin(rates, axis=1)))
    pair = [int(np.nanargmax(rates[event])), int(np.nanargmin(rates[event]))]
    direction, rows = np.zeros_like(problem.rows), problem.rows[event, pair]
    direction[event, pair] = np.array([1, -1]) * rows.min() / rows
    return event, pair, direction


class SyntheticRows(Mitigator):
    """After Abusitta et al. 2019: add rows to the groups that lose.

    Levelling the labels' rates leaves the part of a gap that follows the other columns. So each further
    pass corrects the number of rows by the gap that the last one left. The state holds the logarithm of
    each cell's growth, and the last pass's with its shortfall.
    """

    passes = 4

    def start(self, problem: Problem) -> State:
        growth = levelling_growth(problem.sizes, problem.treated_cells, problem.view.favourable)
        return {
            "model": problem.server.initial,
            "sizes": problem.site_sizes(),
            "logs": np.log1p(growth),
            "last logs": np.zeros(len(growth)),
            "last shortfall": _shortfall(problem, problem.baseline),
            "best": problem.shared,
            "best figures": np.array([problem.baseline.objective, 0]),
        }

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        server, growth = problem.server, np.zeros_like(problem.sizes)
        growth[:, problem.view.favourable] = np.expm1(state["logs"]).clip(0, MOST_GROWTH)
        growth *= problem.settings["amount"]
        rows = {
            site: sizes.sum() + (growth * sizes).round().sum()
            for site, sizes in zip(problem.sites, state["sizes"], strict=True)
        }
        place, treatment = (number - 1) % server.training.rounds + 1, Treatment(growth=growth)
        model = server.retrain_round(problem.sites, state["model"], place, treatment, rows)
        if place < server.training.rounds:
            return state | {"model": model}, []
        found = problem.evaluate(model)
        if found.objective > state["best figures"][0]:
            figures = np.array([found.objective, sum(rows.values()) - problem.sizes.sum()])
            state = state | {"best": model, "best figures": figures}
        is_fixed = problem.settings["amount"] < 1
        if is_fixed or found.gap <= problem.aim or number == problem.rounds:
            added = {"synthetic_rows": float(state["best figures"][1])}
            return MitigatedModel(state["best"], figures=added), [found]
        return state | _corrected(problem, state, found) | {"model": server.initial}, [found]


def _shortfall(problem: Problem, evaluation: Evaluation) -> np.ndarray:
    """By cell, the log odds by which its favourable decisions fall short of the mean."""
    odds = logit(evaluation.rates.clip(0.005, 0.995)) * (2 * problem.view.favourable - 1)
    mean = np.average(odds, axis=1, weights=problem.constrained)
    weights = problem.constrained * (evaluation.rates * (1 - evaluation.rates)).clip(0.01)
    return ((mean[:, None] - odds) * weights).sum(axis=0) / weights.sum(axis=0).clip(1e-9)


def _corrected(problem: Problem, state: State, found: Evaluation) -> State:
    """A secant step, with one slope for all cells."""
    among, shortfall = problem.treated_cells, _shortfall(problem, found)
    moved = (state["logs"] - state["last logs"])[among]
    moved, closed = moved - moved.mean(), (state["last shortfall"] - shortfall)[among]
    slope = np.clip(moved @ closed / max(moved @ moved, 1e-9), 0.3, 4)
    logs = state["logs"] + shortfall / slope
    return {
        "logs": among * (logs - logs[among].min()),
        "last logs": state["logs"],
        "last shortfall": shortfall,
    }


def levelling_growth(sizes: np.ndarray, among: np.ndarray, favourable: int) -> np.ndarray:
    """By cell, the new favourable rows for each real one, so that every group has the best group's odds."""
    good, other = sizes[:, favourable], sizes[:, 1 - favourable]
    wanted = (good / other.clip(1))[among].max() * other
    return among * (wanted / good.clip(1) - 1).clip(0, MOST_GROWTH)
