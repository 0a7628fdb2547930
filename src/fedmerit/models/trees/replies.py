"""The compiled loops over a site's whole reply. NumPy would pass over it many times."""

import numpy as np

from fedmerit.core.runtime import compiled
from fedmerit.models.trees.layout import HEAD, ROWS, G

_index = np.uint64


@compiled
def fewest_rows(cells: np.ndarray) -> float:
    """In any bin that has some, or else infinity."""
    # Numbers that are not negative are in the order of their bits. Less one, a zero comes last.
    bits, found = cells.view(np.uint64), _index(0x7FF0 << 48) - _index(1)
    for cell in range(_index(len(cells) // 3)):
        found = min(found, bits[_index(3) * cell + _index(ROWS)] - _index(1))
    return float(_index(found + _index(1)).view(np.float64))


@compiled
def are_possible(sums: np.ndarray, models: int) -> bool:
    """Whether all are finite, and none but a gradient is negative."""
    wrong, cells = 0, sums[HEAD * models :]
    for place in range(_index(len(sums))):
        wrong += (not np.isfinite(sums[place])) + (sums[place] < 0)
    for cell in range(_index(len(cells) // 3)):
        wrong -= cells[_index(3) * cell + _index(G)] < 0
    return wrong == 0


@compiled
def add_reply(
    head: np.ndarray, cells: np.ndarray, sums: np.ndarray, is_member: np.ndarray, wanted: np.ndarray
) -> None:
    """To `[models, HEAD]` and `[wanted, bins, 3]` totals, add the reply of a member of some models."""
    at = 0
    for model in range(len(head)):
        for place in range(HEAD * is_member[model]):
            head[model, place] += sums[at + place]
        at += HEAD * is_member[model]
    for node in range(len(wanted)):
        if is_member[wanted[node, 0]]:
            into, own = cells[node].reshape(-1), sums[at:]
            for cell in range(_index(len(into))):
                into[cell] += own[cell]
            at += len(into)
