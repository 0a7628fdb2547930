"""GTG-Shapley (Liu et al. 2022): permutations that stop once the whole gain is nearly reached.

The games of one round: which model each coalition stands for, and scoring them.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.core.randomness import stream
from fedmerit.federation.averaging import LocalModels
from fedmerit.models.training.records import Design, GameName, from_text
from fedmerit.valuation.coalitions import designs
from fedmerit.valuation.coalitions.designs import CoalitionIndex, Designer
from fedmerit.valuation.coalitions.designs import chains as marginals

THRESHOLD = 0.001
_FEWEST, _MOST, _WINDOW, _TOLERANCE = 30, 500, 10, 0.05


def extend(
    design: Design,
    known: np.ndarray,
    evaluate: Callable[[np.ndarray], np.ndarray],
    weights: np.ndarray,
    budget: int,
    random: np.random.Generator,
    threshold: float = THRESHOLD,
) -> tuple[Design, np.ndarray]:
    """Add GTG's chains to a design, whose coalitions have the scores `known`.

    Args:
        evaluate: Gives a row of scores for each coalition.
        weights: Turn a row of scores into one value.
    """
    players, roster, rows = len(design.players), CoalitionIndex(len(design.players)), list(known)
    roster.rows(design.masks)
    chains: list[list[int]] = []

    def unfinished(row: int) -> bool:
        return bool(abs((rows[1] - rows[row]) @ weights) > threshold)

    while unfinished(0) and len(chains) < _MOST:
        # Each player leads once. The chains advance together, so that a step is one exchange.
        room = (
            players if budget >= 2**players - 1 else max(0, budget + 1 - len(rows)) // (players - 1)
        )
        leads = random.permutation(players)[:room]
        orders = [
            [lead, *random.permutation(np.delete(np.arange(players), lead))] for lead in leads
        ]
        paths, batch = (
            [designs.chain(np.array(order)) for order in orders],
            [[0] for _ in orders],
        )
        for size in range(1, players + 1):
            for path, walked in zip(paths, batch, strict=True):
                if len(walked) == size and unfinished(walked[-1]):
                    walked += roster.rows(path[size : size + 1])
            if new := roster.coalitions[len(rows) :]:
                rows += list(evaluate(from_text(new)))
        chains += batch
        if not batch or _converged(from_text(roster.coalitions), chains, np.array(rows) @ weights):
            break
    update = {"coalitions": roster.coalitions, "draws": design.draws | {"gtg": chains}}
    return design.model_copy(update=update), np.array(rows)


def _converged(masks: np.ndarray, chains: list[list[int]], values: np.ndarray) -> bool:
    if len(chains) < max(_FEWEST, masks.shape[1]):
        return False
    totals = np.cumsum([marginals(masks, [chain]) @ values for chain in chains], axis=0)
    means = (totals / np.arange(1, len(chains) + 1)[:, None])[-_WINDOW:]
    changes = np.abs(means - means[-1]) / (np.abs(means[-1]) + 1e-12)
    return bool(changes.mean(axis=1).max() < _TOLERANCE)


# From a stack of models to a row of scores for each.
Scorer = Callable[[np.ndarray], np.ndarray]


def score_coalitions(
    updates: LocalModels, game: GameName, masks: np.ndarray, players: Sequence[str], scorer: Scorer
) -> list[np.ndarray]:
    parts = chunks(len(masks), 2 * updates.start.nbytes)
    return [row for part in parts for row in scorer(updates.models(game, masks[part], players))]


def play(
    updates: LocalModels,
    game: GameName,
    designer: Designer,
    budget: int,
    ends: np.ndarray,
    scorer: Scorer,
    weights: np.ndarray,
) -> tuple[Design, np.ndarray]:
    """The game's design and its rows of scores.

    Args:
        ends: The rows of the empty coalition and of the whole.
        weights: Turn a row into one value.
    """
    players = updates.players(game)
    design = designer.design(game, players, budget, updates.number)

    def evaluate(masks: np.ndarray) -> np.ndarray:
        return np.array(score_coalitions(updates, game, masks, players, scorer)).reshape(
            len(masks), ends.shape[1]
        )

    rows = np.concatenate([ends, evaluate(design.masks[2:])])
    if "gtg" not in design.estimators.values():
        return design, rows
    return extend(
        design, rows, evaluate, weights, budget, stream(designer.seed, "gtg", updates.number)
    )
