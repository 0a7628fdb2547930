"""A threshold, or a lottery among a few, for each group (Hardt et al. 2016). It follows any model.

The lotteries come from linear programming on summed histograms of scores.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, linprog

from fedmerit.core.errors import RunError
from fedmerit.data.encoding import LOGIT_CUTS
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.gaps import SMALL
from fedmerit.fairness.mitigator import MitigatedModel, PostProcessor, Problem, RoundResult

# The two ends accept or refuse every row, so some lottery always levels a rate over fixed rows.
_CUTS = np.concatenate([[-1e4], LOGIT_CUTS, [1e4]])
_USUAL, _POINTS_OF_TRADE_OFF, _LEVELS = len(_CUTS) // 2, 8, 21


class GroupThresholds(PostProcessor):
    def fit(self, problem: Problem) -> RoundResult:
        server, shared, tried = problem.server, problem.shared, []
        counts = server.total("histogram", shared, (server.cells, 2, len(LOGIT_CUTS) + 1))
        # By cell, label and cut: the rows above the cut.
        above = np.pad(counts[..., ::-1].cumsum(axis=2)[..., ::-1], ((0, 0), (0, 0), (0, 1)))
        weights = problem.numerators, problem.denominators
        for gap in np.linspace(problem.baseline.gap, problem.aim, _POINTS_OF_TRADE_OFF + 1)[1:]:
            chances = best_lotteries(above, problem.sizes, weights, problem.constrained, gap)
            accepted = np.einsum("clk,ck->cl", above, chances)
            outcomes = np.stack([problem.sizes - accepted, accepted], axis=-1)
            tried.append(problem.evaluate_counts(outcomes))
        used = np.argsort(-chances, axis=1, stable=True)[:, : (chances > 1e-9).sum(axis=1).max()]
        table = np.stack([_CUTS[used], np.take_along_axis(chances, used, axis=1)], axis=-1)
        treatment, expected = Treatment(thresholds=table), tried.pop()
        tried.append(problem.evaluate(shared, treatment))
        return MitigatedModel(shared, treatment, {"expected_gap": expected.gap}), tried


def best_lotteries(
    above: np.ndarray,
    sizes: np.ndarray,
    weights: tuple[np.ndarray, np.ndarray],
    constrained: np.ndarray,
    gap: float,
) -> np.ndarray:
    """`[cells, cuts]` chances with the fewest errors, such that each event's rates span at most `gap`.

    `sizes`, the rates' `weights` and `constrained` are as in `Problem`.
    """
    cells = np.flatnonzero(constrained.any(axis=0))
    outcomes = np.stack([sizes[..., None] - above, above], axis=2)[cells]
    hits, rows = (np.einsum("eld,cldk->eck", own, outcomes) for own in weights)
    # Among equally good cuts, the usual one wins.
    errors = above[cells, 0] - above[cells, 1] + 1e-6 * np.abs(np.arange(len(_CUTS)) - _USUAL)
    if np.diff(weights[1]).any():
        found = _at_best_level(errors, hits[0], rows[0], gap)
    else:
        found = _over_fixed_rows(errors, hits / rows.clip(1), constrained[:, cells], gap)
    if not found.success:
        raise RunError("No thresholds bring these groups' rates that close. Raise --tolerance.")
    chances = np.tile(np.eye(len(_CUTS))[_USUAL], (len(above), 1))
    chances[cells] = found.x[: errors.size].reshape(errors.shape).clip(0)
    return chances


def _over_fixed_rows(
    errors: np.ndarray, rates: np.ndarray, constrained: np.ndarray, gap: float
) -> OptimizeResult:
    """The unknowns are the cells' chances, and then each event's lowest rate."""
    blocks = []
    for own, kept, event in zip(rates, constrained, np.eye(len(rates)), strict=True):
        block = sparse.hstack([_by_cell(own), np.tile(-event, (len(errors), 1))], format="csr")
        blocks.append(block[np.flatnonzero(kept)])
    excess = sparse.vstack(blocks)
    return _solved(errors, sparse.vstack([excess, -excess]), np.repeat([gap, 0], excess.shape[0]))


def _at_best_level(
    errors: np.ndarray, hits: np.ndarray, rows: np.ndarray, gap: float
) -> OptimizeResult:
    """Decisions move the denominator, so the bounds are linear only once the lowest rate is fixed."""
    usual = hits[:, _USUAL] / rows[:, _USUAL].clip(1)
    # A rate over no rows would meet any bound.
    limits = np.concatenate([np.zeros(2 * len(rows)), -np.minimum(SMALL, rows[:, _USUAL])])
    found = []
    for level in np.linspace(usual.min() - gap, usual.max(), _LEVELS):
        parts = level * rows - hits, hits - (level + gap) * rows, -rows
        found.append(_solved(errors, sparse.vstack(list(map(_by_cell, parts))), limits))
    return min(found, key=lambda own: own.fun if own.success else np.inf)


def _by_cell(values: np.ndarray) -> sparse.csr_matrix:
    return sparse.block_diag(values[:, None], "csr")


def _solved(errors: np.ndarray, bounded: sparse.csr_matrix, limits: np.ndarray) -> OptimizeResult:
    further = np.zeros((len(errors), bounded.shape[1] - errors.size))
    totals = sparse.hstack([_by_cell(np.ones_like(errors)), further])
    return linprog(np.append(errors, further[0]), bounded, limits, totals, np.ones(len(errors)))
