"""Small cells in tables by sensitive group.

Withholding a small cell is not enough, since other replies give the table's margins. So the rest of
that table is rounded at random, until the margins leave each small cell in doubt.
"""

from dataclasses import dataclass
from itertools import count, permutations

import numpy as np

from fedmerit.core.randomness import keyed_uniform
from fedmerit.disclosure.rule import Rule

# Before the step of the rounding is doubled.
_DRAWS = 12


def count_bounds(reported: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """What counts can truly be, if those under `step` were withheld and the others rounded to it.

    >>> [end.tolist() for end in count_bounds(np.array([0, 5, 20]), 5)]
    [[0, 5, 16], [4, 9, 24]]
    """
    slack = max(0, step - 1)
    return np.maximum(reported - slack, np.minimum(reported, step)), reported + slack


@dataclass(frozen=True)
class SmallCells:
    """If it `must_round`, it does so without a small cell too, to cover those of other sites."""

    rule: Rule
    secret: bytes
    must_round: bool = False

    def table(
        self, counts: np.ndarray, purpose: str, people: np.ndarray | None = None
    ) -> tuple[np.ndarray, int]:
        """Counts by group and then by anything else, and the step they were rounded to, or 0.

        `people` are those behind each count, where they are not its rows.
        """
        exact = counts.reshape(len(counts), -1)
        few = self.rule.is_few(counts if people is None else people).reshape(exact.shape)
        if not (few.any() or self.must_round):
            return counts, 0
        # A step that withholds every cell of a few people, however many rows they have.
        least = self.rule.least * (1 + int(exact[few].max(initial=0)) // self.rule.least)
        # Where the margins alone give a cell, no rounding can help.
        hopeless = _determined(exact, 0 * exact, exact + 1, least)
        for draw in count():
            step = least << draw // _DRAWS
            phases = keyed_uniform(self.secret, f"{purpose} {draw}", exact.size).reshape(
                exact.shape
            )
            rounded = np.floor(exact / step + phases) * step * (exact >= step)
            if not (_determined(exact, *count_bounds(rounded, step), least) & ~hopeless).any():
                break
        return rounded.reshape(counts.shape), step


def _determined(exact: np.ndarray, low: np.ndarray, high: np.ndarray, least: int) -> np.ndarray:
    """The small cells that no exchange of a row between two groups and two columns can change.

    Such an exchange keeps every margin. Columns come in pairs, a label's two decisions, whose
    sum another reply may give unless it is small too.
    """
    rises, falls, free = exact < high, exact > low, np.zeros(exact.shape, bool)
    for one, other in permutations(range(exact.shape[1]), 2):
        up, down = rises[:, one] & falls[:, other], falls[:, one] & rises[:, other]
        allowed = (other == one ^ 1) | (exact[:, one] + exact[:, one ^ 1] < least)
        # An empty cell is no alternative: the table might then not have been rounded.
        lower = down & (up.sum() > up) & (exact[:, one] > 1)
        free[:, one] |= allowed & (up & (down.sum() > down) | lower)
    return (exact > 0) & (exact < least) & ~free
