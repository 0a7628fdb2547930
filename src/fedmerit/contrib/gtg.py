"""GTG-Shapley (Liu et al. 2022): permutations that stop once the whole gain is nearly reached."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedmerit.models.training.records import Design, from_text
from fedmerit.valuation import designs

_FEWEST, _MOST, _WINDOW, _TOLERANCE = 30, 500, 10, 0.05


def extend(
    design: Design,
    known: np.ndarray,
    evaluate: Callable[[np.ndarray], Iterable[np.ndarray]],
    weights: Sequence[float],
    budget: int,
    random: np.random.Generator,
    threshold: float = 0.001,
) -> tuple[Design, np.ndarray]:
    """Add GTG's chains to a design, whose coalitions have the scores `known`.

    Args:
        evaluate: Gives a row of scores for each coalition.
        weights: Turn the first scores of a row into one value.
    """
    players, rows, chains = len(design.players), list(known), list[list[int]]()
    numbers = {coalition: row for row, coalition in enumerate(design.coalitions)}
    factors = np.pad(weights, (0, known.shape[1] - len(weights)))

    def unfinished(row: int) -> bool:
        return bool(abs((rows[1] - rows[row]) @ factors) > threshold)

    while unfinished(0) and len(chains) < _MOST:
        # Each player leads once. The chains advance together, so that a step is one exchange.
        room, paths = players, []
        if budget < 2**players - 1:
            room = max(0, budget + 1 - len(rows)) // (players - 1)
        for lead in random.permutation(players)[:room]:
            rest = random.permutation(np.delete(np.arange(players), lead))
            paths.append(designs.chain(np.append(lead, rest)))
        batch = [[0] for _ in paths]
        for size in range(1, players + 1):
            for path, walked in zip(paths, batch, strict=True):
                if len(walked) == size and unfinished(walked[-1]):
                    walked += designs.numbered(numbers, path[size : size + 1])
            if new := list(numbers)[len(rows) :]:
                rows.extend(evaluate(from_text(new)))
        chains += batch
        if not batch or _converged(from_text(numbers), chains, np.array(rows) @ factors):
            break
    update = {"coalitions": tuple(numbers), "draws": design.draws | {"gtg": chains}}
    return design.model_copy(update=update), np.array(rows)


def _converged(masks: np.ndarray, chains: list[list[int]], values: np.ndarray) -> bool:
    if len(chains) < max(_FEWEST, masks.shape[1]):
        return False
    totals = np.cumsum([designs.chains(masks, [chain]) @ values for chain in chains], axis=0)
    means = (totals / np.arange(1, len(chains) + 1)[:, None])[-_WINDOW:]
    changes = np.abs(means - means[-1]) / (np.abs(means[-1]) + 1e-12)
    return bool(changes.mean(axis=1).max() < _TOLERANCE)
