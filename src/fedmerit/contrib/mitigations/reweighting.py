"""Mitigations that change how much each site, group or row counts, and train again."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from fedmerit.data.treatment import MOST_GROWTH, Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.mitigations import independence_weights
from fedmerit.fairness.mitigator import (
    Evaluation,
    MitigatedModel,
    Mitigator,
    Problem,
    RoundResult,
    cost_terms,
    loss_terms,
)
from fedmerit.models.training.records import State

# OmniFair's first multiplier, and the most steps of its searches.
_FIRST, _DOUBLINGS, _HALVINGS, _MOST_PAIRS = 0.25, 6, 5, 4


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
