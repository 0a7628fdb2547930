"""Small cells in tables by sensitive group.

Withholding a small cell is not enough, since other replies give the table's margins. So the rest of
that table is rounded at random, until the margins leave each small cell in doubt.

Small cells in the total of the sites' tables by sensitive group, `[models, groups, cells]`.

A first poll says which groups have enough people. The others are left out whole, and nobody learns which of
them have anyone. A second says which cells have a few people, and those are withheld. Their groups' other
cells get noise, and so does another group where the table's margins would still give one away.
"""

from dataclasses import dataclass
from itertools import count, permutations

import numpy as np
from pydantic import NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import keyed_uniform
from fedmerit.federation.disclosure.rule import Rule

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


# A group's size is polled at these multiples of the smallest count, to find a small one to blur.
SCALES = 4.0 ** np.arange(7)


def group_census(people: np.ndarray, has_persons: bool) -> np.ndarray:
    """What a site adds to the first poll. A person can be in several of a group's cells."""
    sizes = people[0].max(axis=1) if has_persons else people[0].sum(axis=1)
    return np.asarray(sizes[:, None] / SCALES)


def cell_census(people: np.ndarray, is_small: np.ndarray, rule: Rule) -> np.ndarray:
    """To the second: its cells, whether any small group has someone, and whether it has a small cell."""
    flags = [people[:, is_small].any(), rule.is_few(people).any()]
    return np.append(people * ~is_small[:, None], flags)


class Cover(Frozen):
    """Every site leaves out the `withheld` cells and `small` groups, and one adds noise to the `noised`."""

    withheld: np.ndarray
    noised: np.ndarray
    small: tuple[NonNegativeInt, ...]

    @staticmethod
    def of(
        sizes: np.ndarray, anyone: np.ndarray, enough: np.ndarray, shape: tuple[int, ...]
    ) -> "Cover":
        """From how many of the `SCALES` each group reaches, and the second poll's verdicts."""
        flat = (*shape[:2], -1)
        is_full, few = enough[:-2].reshape(flat), (anyone & ~enough)[:-2].reshape(flat)
        blurred = few.any(axis=(0, 2))
        for model, cell in zip(*np.nonzero(few.any(axis=1) | anyone[-2]), strict=True):
            (others,) = np.nonzero(is_full[model, :, cell])
            if len(others) and not blurred[others].any():
                blurred[others[sizes[others].argmin()]] = True
        return Cover(
            withheld=few.reshape(shape),
            noised=(is_full & blurred[:, None]).reshape(shape),
            small=np.flatnonzero((sizes == 0) & anyone[-2]).tolist(),
        )

    @property
    def groups(self) -> np.ndarray:
        """Which of those that are counted are not exact."""
        touched = self.withheld | self.noised
        return np.asarray(touched.reshape(*touched.shape[:2], -1).any(axis=(0, 2)))

    def without_noise(self) -> "Cover":
        return self.model_copy(update={"noised": np.zeros_like(self.noised)})

    def applied(self, counts: np.ndarray, rule: Rule, secret: bytes, purpose: str) -> np.ndarray:
        """Each model gets the same noise, so that asking about many does not average it out."""
        draws = keyed_uniform(secret, f"{purpose} total", counts[0].size).reshape(counts[0].shape)
        noise = np.floor(draws * (2 * rule.least - 1)) - (rule.least - 1)
        found = np.asarray(counts * ~self.withheld + noise * self.noised)
        found[:, list(self.small)] = 0
        return found

    def estimate(self, total: np.ndarray, rule: Rule) -> np.ndarray:
        """A withheld cell stands at the middle of what it can be."""
        total = np.where(self.noised, np.maximum(total, rule.least), total)
        return np.where(self.withheld, rule.least // 2, total)


def total_bounds(estimate: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """What a blurred group's counts can truly be.

    >>> [end.tolist() for end in total_bounds(np.array([0, 2, 5, 20]), 5)]
    [[0, 1, 5, 16], [0, 4, 9, 24]]
    """
    is_small, anyone = estimate < least, estimate > 0
    low = np.where(is_small, anyone, np.maximum(estimate - least + 1, least))
    return low, np.where(is_small, (least - 1) * anyone, estimate + least - 1)
