"""Small cells in tables by sensitive group.

In a site's own table, leaving out a small cell is not enough, since other replies give the margins. So the
rest of that table is rounded at random, until the margins leave each small cell in doubt.

For the total of the sites' tables, `[models, groups, cells]`, a first poll says which groups have enough
people. The others are left out whole, and nobody learns which of them have anyone. A second says which cells
have a few people, and those are left out too. Their groups' other cells get noise, and so does another group
where the table's margins would still give one away.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, permutations
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import keyed_uniform
from fedmerit.federation.coordinator.server import Federation, Verdict
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.query import Poll, Statistic

# Before the step of the rounding is doubled.
_DRAWS = 12
# A group's size is polled at these multiples of the smallest count, to find a small one to blur.
_SCALES = 4.0 ** np.arange(7)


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
        # A step that hides every cell of a few people, however many rows they have.
        least = self.rule.least * (1 + int(exact[few].max(initial=0)) // self.rule.least)
        # Where the margins alone give a cell, no rounding can help.
        hopeless = _determined(exact, 0 * exact, exact + 1, least)
        for draw in count():
            step = least << draw // _DRAWS
            phases = keyed_uniform(self.secret, f"{purpose} {draw}", exact.size)
            rounded = np.floor(exact / step + phases.reshape(exact.shape)) * step * (exact >= step)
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


class TablePoll(Poll):
    """The sizes of a table's groups or, once it is known which groups are `small`, its cells.

    The cells are followed by whether any small group has someone, and whether the site has a small cell.
    """

    small: tuple[bool, ...] | None = None

    @property
    def tells_anyone(self) -> bool:
        return self.small is not None

    def of_table(self, people: np.ndarray, has_persons: bool) -> np.ndarray:
        people = people.reshape(*people.shape[:2], -1)
        if self.small is None:
            # A person can be in several of a group's cells.
            sizes = people[0].max(axis=1) if has_persons else people[0].sum(axis=1)
            return np.asarray(sizes[:, None] / _SCALES)
        is_small = np.array(self.small)
        flags = [people[:, is_small].any(), Rule(self.needed).is_few(people).any()]
        return np.append(people * ~is_small[:, None], flags)


class Cover(Frozen):
    """Every site leaves out the `withheld` cells and `small` groups, and one adds noise to the `noised`."""

    withheld: np.ndarray
    noised: np.ndarray
    small: tuple[NonNegativeInt, ...]

    @staticmethod
    def of(sizes: np.ndarray, cells: Verdict, shape: tuple[int, ...]) -> "Cover":
        """From how many of the scales each group reaches, and the second poll."""
        flat, has_small = (*shape[:2], -1), cells.anyone[-2]
        is_full, few = cells.enough[:-2].reshape(flat), cells.few[:-2].reshape(flat)
        blurred = np.asarray(few.any(axis=(0, 2)))
        for model, cell in zip(*np.nonzero(few.any(axis=1) | has_small), strict=True):
            (others,) = np.nonzero(is_full[model, :, cell])
            if len(others) and not blurred[others].any():
                blurred[others[sizes[others].argmin()]] = True
        return Cover(
            withheld=few.reshape(shape),
            noised=(is_full & blurred[:, None]).reshape(shape),
            small=np.flatnonzero((sizes == 0) & has_small).tolist(),
        )

    @property
    def blurred(self) -> tuple[int, ...]:
        """The groups that are counted, but not exactly."""
        return tuple(np.unique(np.nonzero(self.withheld | self.noised)[1]).tolist())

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


@dataclass(frozen=True)
class TableCensus:
    """If some site has a small cell, all must round their own tables, or the total would give it away."""

    federation: Federation
    cover: Cover
    must_round: bool
    # How many of the scales each group reaches.
    sizes: np.ndarray

    @staticmethod
    def of(
        federation: Federation,
        tables: Mapping[str, Statistic],
        poll: type[TablePoll],
        sizes: np.ndarray | None = None,
    ) -> "TableCensus":
        """`poll` has the fields of the `tables`. `sizes` are those of an earlier census of the same rows."""
        shape = next(iter(tables.values())).shape

        def polled(**own: Any) -> Verdict:
            own["needed"], asked = federation.rule.least, {}
            for site, table in tables.items():
                asked[site] = poll(**{n: v for n, v in table if n in poll.model_fields} | own)
            return federation.poll(asked)

        if sizes is None:
            sizes = polled(shape=(shape[1], len(_SCALES))).enough.sum(axis=1)
        cells = polled(shape=(math.prod(shape) + 2,), small=(sizes == 0).tolist())
        cover = Cover.of(sizes, cells, shape)
        return TableCensus(federation, cover, bool(cells.anyone[-1]), sizes)

    @property
    def merged_groups(self) -> tuple[int, ...]:
        """Each group itself, or the largest if it has too few people."""
        return tuple(np.where(self.sizes, np.arange(len(self.sizes)), self.sizes.argmax()).tolist())

    def total(self, tables: Mapping[str, Statistic]) -> np.ndarray:
        first = min(tables.keys() - self.federation.lost)
        plain = self.cover.model_copy(update={"noised": np.zeros_like(self.cover.noised)})
        covered = {
            site: table.model_copy(update={"cover": self.cover if site == first else plain})
            for site, table in tables.items()
        }
        return self.cover.estimate(self.federation.total(covered), self.federation.rule)
