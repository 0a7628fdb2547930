"""The usual ways to close a gap: during training, and before it.

Each fits on training rows, and leaves the held-out ones to judge it. Sites send sums by group, so the gap is
exact even if each site holds one group only. A price is a group's Lagrange multiplier over its share of rows.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from fedmerit.core import limits
from fedmerit.core.errors import InputError
from fedmerit.data.encoding import VALUE_BINS, VALUE_CENTRES
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.mitigator import (
    MitigatedModel,
    Mitigator,
    Problem,
    RoundResult,
    cost_terms,
    loss_terms,
)
from fedmerit.models.training.records import State

_HIGHEST_PRICE = 20


@dataclass(frozen=True)
class DualAscent:
    """Its step size grows while the prices keep their direction, and shrinks once they overshoot."""

    first: float
    least: float
    most: float

    def start(self, rows: np.ndarray) -> State:
        return {"prices": 0 * rows, "change": 0 * rows, "steps": np.full(len(rows), self.first)}

    def update(
        self, state: State, values: np.ndarray, rows: np.ndarray, slack: np.ndarray | float
    ) -> State:
        prices, steps = state["prices"], state["steps"]
        change = ascend(prices, values, rows, slack, steps) - prices
        agrees = (rows * change * state["change"]).sum(axis=1)
        factors = np.select([agrees > 0, agrees < 0], [1.2, 0.7], 1)
        steps = (steps * factors).clip(self.least, self.most)
        return state | {"prices": prices + change, "change": change, "steps": steps}


class GlobalConstraint(Mitigator):
    """Cost-sensitive training, after Agarwal et al. 2018. The best round's model is kept."""

    def ascent(self, problem: Problem) -> DualAscent:
        return DualAscent(1.0, 0.2, 4.0)

    def terms(self, prices: np.ndarray) -> np.ndarray:
        """The loss, given the price of a positive decision by cell and label."""
        return cost_terms(prices)

    def result(self, problem: Problem, model: np.ndarray) -> MitigatedModel:
        return MitigatedModel(model)

    def start(self, problem: Problem) -> State | MitigatedModel:
        if problem.baseline.gap <= problem.aim:
            return self.result(problem, problem.shared)
        return self.ascent(problem).start(problem.rows) | {
            "model": problem.shared,
            "rates": problem.baseline.rates,
            "best": problem.shared,
            "best objective": np.array([problem.baseline.objective]),
        }

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        state = self.ascent(problem).update(state, state["rates"], problem.rows, problem.aim / 2)
        prices = problem.by_label(state["prices"], state["rates"])
        model = problem.fine_tune(state["model"], number, Treatment(terms=self.terms(prices)))
        found = problem.evaluate(model)
        state = state | {"model": model, "rates": found.rates}
        if found.objective > state["best objective"][0]:
            state |= {"best": model, "best objective": np.array([found.objective])}
        return (state if number < problem.rounds else self.result(problem, state["best"])), [found]


class FedFair(GlobalConstraint):
    """Chu et al. 2021: the multipliers weight the groups' mean losses.

    The article also bounds the gap in loss, which leaves a gap in rates. Here they follow the rates.
    """

    def ascent(self, problem: Problem) -> DualAscent:
        beta = problem.settings["beta"]
        return DualAscent(beta, beta / 10, 2 * beta)

    def terms(self, prices: np.ndarray) -> np.ndarray:
        return loss_terms((1 + prices * [1, -1]).clip(0))

    def result(self, problem: Problem, model: np.ndarray) -> MitigatedModel:
        loss_gap = problem.spread(problem.means(model)["loss"])
        return MitigatedModel(model, figures={"loss_gap": loss_gap})


def ascend(
    prices: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    slack: np.ndarray | float,
    steps: np.ndarray,
) -> np.ndarray:
    """One step for "every group's value lies within its slack of some centre", for each event.

    For two groups this is the usual pair of multipliers on their difference.
    """
    slacks = np.broadcast_to(slack, prices.shape)
    return np.array(list(map(_ascend_event, prices, values, rows, slacks, steps)))


def _ascend_event(
    prices: np.ndarray, values: np.ndarray, rows: np.ndarray, slack: np.ndarray, step: float
) -> np.ndarray:
    def around(centre: float) -> np.ndarray:
        moved = prices + step * (values - centre)
        return (rows > 0) * np.sign(moved) * (np.abs(moved) - step * slack).clip(0, _HIGHEST_PRICE)

    reach = np.abs(values).max() + np.abs(prices).max() / step + slack[rows > 0].max() + 1
    return around(brentq(lambda centre: rows @ around(centre), -reach, reach, maxiter=500))


class PreProcessor(Mitigator):
    """Trains again from the start. The state holds the model, and the arrays of the rows' treatment."""

    passes = 1

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        treatment = Treatment.model_validate({n: a for n, a in state.items() if n != "model"})
        model = problem.server.retrain_round(problem.sites, state["model"], number, treatment)
        if number < problem.rounds:
            return state | {"model": model}, []
        kept = Treatment.from_tensors(treatment.tensors)
        return MitigatedModel(model, kept), [problem.evaluate(model, kept)]


class Reweighing(PreProcessor):
    def start(self, problem: Problem) -> State:
        weights = independence_weights(problem.sizes, problem.treated_cells)
        return {"model": problem.server.initial, "terms": loss_terms(weights)}


class QuantileRepair(PreProcessor):
    """Feldman et al. 2015. Prediction repairs its rows too."""

    def start(self, problem: Problem) -> State:
        server, among = problem.server, problem.treated_cells
        cells, columns = server.cells, len(server.schema.numbers)
        if not 0 < cells * columns <= limits.REPAIRED_COLUMNS:
            raise InputError(
                f"feldman repairs columns of numbers, at most {limits.REPAIRED_COLUMNS:,} over all groups; "
                f"here are {columns:,} in {cells:,} groups. Choose another --mitigation."
            )
        counts = server.total("values", problem.shared, (cells, columns, VALUE_BINS))
        repaired = float(problem.settings["amount"]) * among
        return {
            "model": server.initial,
            "repair": repair_table(counts, among),
            "repaired": repaired,
        }


def independence_weights(sizes: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Kamiran and Calders 2012: the rows expected in each cell and label, over those found."""
    kept = sizes * among[:, None]
    expected = np.outer(kept.sum(axis=1), kept.sum(axis=0)) / max(1, kept.sum())
    return np.where(kept > 0, expected / kept.clip(1), 1)


def repair_table(counts: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each bin of each group, the median over groups of the value at the same rank."""
    table = np.broadcast_to(VALUE_CENTRES, counts.shape).copy()
    for column in range(counts.shape[1]):
        cells = np.flatnonzero(among & counts[:, column].any(axis=1))
        own = counts[cells, column]
        ranks = own.cumsum(axis=1) / own.sum(axis=1, keepdims=True)
        middles = (ranks - own / own.sum(axis=1, keepdims=True) / 2).clip(1e-12, 1 - 1e-12)
        for cell, wanted in zip(cells, middles, strict=True):
            quantiles = [VALUE_CENTRES[other.searchsorted(wanted)] for other in ranks]
            table[cell, column] = np.median(quantiles, axis=0)
    return table
