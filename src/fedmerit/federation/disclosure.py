"""The smallest count: no number stands for fewer than `least` people, unless it stands for none.

A few people may also dominate a number. A sum of it times the other inputs is, in effect, over those whose
values outweigh the rest: one person at 10⁶ among others near 50, or the only two who are not at zero.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.federation.many_tails import DOMINANCE, ManyTails

_MOST_RUNS = 2048
# With so few rows, one look at all the columns is faster than a look at each.
_FEW_ROWS = 1024
# A count, a mean, and the summed squares about it.
Spread = tuple[int, float, float]


@dataclass(frozen=True)
class Rule:
    """With a `least` of one it hides nothing."""

    least: int = 1

    @property
    def is_off(self) -> bool:
        return self.least == 1

    def is_few(self, people: ArrayLike) -> np.ndarray:
        if isinstance(people, int):
            return np.array(0 < people < self.least)
        people = np.asarray(people)
        return (people > 0) & (people < self.least)

    def has_few(self, people: ArrayLike) -> bool:
        """Whether any count `is_few`."""
        counts: list[Any] = people if isinstance(people, list) else [people]
        if all(isinstance(count, int | float) for count in counts):
            return any(0 < count < self.least for count in counts)
        return bool(self.is_few(people).any())

    def raised(self, count: int) -> int:
        """An upper bound on a small count.

        >>> [Rule(5).raised(count) for count in (0, 1, 5, 8)]
        [0, 5, 5, 8]
        """
        return self.least if 0 < count < self.least else count

    def rounded(self, count: int) -> int:
        """So that a total less the sites' own counts does not show a site with one person.

        >>> [Rule(5).rounded(count) for count in (0, 1, 7, 8)]
        [0, 5, 5, 10]
        """
        return self.raised(count and max(1, round(count / self.least) * self.least))

    def part(self, count: int, whole: int, people: tuple[int, int] | None = None) -> int:
        """A part of a known `whole`, moved until neither it nor the rest is small.

        `people` are those in the part and in the rest, where they are not the rows.

        >>> [Rule(5).part(count, 100) for count in (0, 2, 50, 99, 100)]
        [0, 5, 50, 95, 100]
        """
        inside, outside = self.is_few(people or (count, whole - count))
        if count in (0, whole) or not (inside or outside):
            return count
        if whole < 2 * self.least:
            return whole // 2
        return self.least if inside else whole - self.least


def owners_of(persons: np.ndarray | None) -> np.ndarray | None:
    """Each row's person, numbered from zero."""
    return None if persons is None else np.unique(persons, return_inverse=True)[1]


def people_in(chosen: np.ndarray, owners: np.ndarray | None) -> int:
    """Those who have any of the `chosen` rows."""
    return int(np.count_nonzero(chosen)) if owners is None else len(np.unique(owners[chosen]))


def people_in_each(chosen: np.ndarray, owners: np.ndarray | None) -> np.ndarray:
    """The same for each column of `chosen`."""
    if owners is None:
        return np.asarray(np.count_nonzero(chosen, axis=0))
    return np.array([people_in(column, owners) for column in chosen.T], int)


def people_by(cells: np.ndarray, size: int, owners: np.ndarray | None) -> np.ndarray:
    """Those who have a row in each cell. A row may lie in several, along a second axis.

    >>> people_by(np.array([0, 0, 2, 2]), 3, np.array([0, 0, 0, 1]))
    array([1, 0, 2])
    """
    if owners is not None:
        pairs = cells.reshape(len(owners), -1 if cells.size else 0) + size * owners[:, None]
        cells = np.unique(pairs) % size
    return np.bincount(cells.ravel(), minlength=size)


def dominating(squares: np.ndarray, rest: float, rule: Rule, ratio: float = DOMINANCE) -> int:
    """How many people, if too few, each outweigh all the others together.

    `squares` holds the largest, one a person, and `rest` is the sum of all further ones.

    >>> dominating(np.array([1.0, 900, 1000]), 30, Rule(5)), dominating(np.ones(4), 30, Rule(5))
    (2, 0)
    """
    smaller, rising = 0.0, sorted(squares.tolist())
    for count, own in zip(range(len(rising), 0, -1), rising, strict=True):
        if count < rule.least and own > ratio**2 * (rest + smaller):
            return count
        smaller += own
    return 0


def largest(squares: np.ndarray, count: int) -> np.ndarray:
    """The places of that many, in any order."""
    if len(squares) <= count:
        return np.arange(len(squares))
    return np.argpartition(squares, -count)[-count:]


@dataclass(frozen=True)
class Tails:
    """A column in brief: the values of the people farthest from its middle, and the others' moments.

    Attributes:
        middle: The mean of the middle values, as many as the rule wants.
        values, owners: The far people's rows, and whose each is.
        core: The others' count, mean and summed squares about it.
        span: The others' least and greatest value.
    """

    rule: Rule
    people: int
    middle: float
    values: np.ndarray
    owners: np.ndarray
    core: Spread
    span: tuple[float, float]

    @staticmethod
    def of(values: np.ndarray, owners: np.ndarray | None, rule: Rule) -> "Tails":
        """Missing values are left out."""
        if not (known := np.isfinite(values)).all():
            values, owners = values[known], None if owners is None else owners[known]
        values, middle = values.astype(float, copy=False), _middle(values, rule.least)
        squares = np.square(values - middle)
        if owners is None:
            people, far = len(values), largest(squares, rule.least)
            whose = np.arange(len(far))
        else:
            people = len(np.unique(owners))
            (far,) = np.nonzero(np.isin(owners, largest(np.bincount(owners, squares), rule.least)))
            whose = np.unique(owners[far], return_inverse=True)[1]
        core = np.delete(values, far)
        span = (core.min(), core.max()) if len(core) else (middle, middle)
        return Tails(rule, people, middle, values[far], whose, moments_of(core), span)

    def dominating(self) -> int:
        return self._dominating

    @cached_property
    def _dominating(self) -> int:
        return dominating(*self._squares(self.middle), self.rule)

    def sharing(self, centre: float, reaches: np.ndarray) -> np.ndarray:
        """How many people there are in effect, once each distance is cut off at each of `reaches`."""
        far, rest = self._squares(centre)
        squares, others = np.square(reaches), self.people - len(far)
        shares = np.minimum(far[:, None], squares).sum(axis=0) + np.minimum(rest, others * squares)
        return shares / squares

    def beyond(self, centre: float, reach: float) -> int:
        return int(np.count_nonzero(self._squares(centre)[0] > reach**2))

    def within(self, centre: float, reach: float) -> Spread:
        """The moments without the far people who lie beyond this."""
        near = (self._squares(centre)[0] <= reach**2)[self.owners]
        return joined(self.core, moments_of(self.values[near]))

    def ordinary_span(self) -> tuple[float, float]:
        """That of everyone who does not dominate."""
        kept = self._ordinary_values()
        return float(kept.min(initial=self.span[0])), float(kept.max(initial=self.span[1]))

    def ordinary_moments(self) -> Spread:
        return joined(self.core, moments_of(self._ordinary_values()))

    def _ordinary_values(self) -> np.ndarray:
        order = np.argsort(self._squares(self.middle)[0])[::-1]
        return self.values[np.isin(self.owners, order[self.dominating() :])]

    def _squares(self, centre: float) -> tuple[np.ndarray, float]:
        count, mean, squares = self.core
        far = np.bincount(self.owners, np.square(self.values - centre))
        return far, squares + count * (mean - centre) ** 2


def run_ends(values: np.ndarray, below: np.ndarray, least: float) -> np.ndarray:
    """Zero, and then where each of the runs of `in_runs` ends. Numba can compile it."""
    # Far finer than any bin, and few enough for a loop.
    size, ends = max(least, below[-1] / _MOST_RUNS), [0]
    while below[-1] - below[ends[-1]] >= least:
        end = min(int(np.searchsorted(below, below[ends[-1]] + size)), len(values))
        end = int(np.searchsorted(values, values[end - 1], "right"))
        start = int(np.searchsorted(values, values[end - 1]))
        # A common value is not merged into the run before it, if that can stand alone.
        if below[start] - below[ends[-1]] >= least and below[end] - below[start] >= size:
            end = start
        ends.append(end if below[-1] - below[end] >= least else len(values))
    return np.array(ends)


def in_runs(
    values: np.ndarray, below: np.ndarray, rule: Rule, find: Callable[..., np.ndarray] = run_ends
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted values, and the weight before each, as runs that each stand at their middle value.

    The weight between any two cuts is then none or enough, and an extreme value is not among them.

    >>> in_runs(np.array([1.0, 2, 2, 3, 4, 5, 999]), np.arange(8.0), Rule(3))
    (array([2., 5.]), array([0., 3., 7.]))
    """
    if rule.is_off:
        return values, below
    places = find(values, below, float(rule.least))
    return values[(places[:-1] + places[1:]) // 2], below[places]


def moments_of(values: np.ndarray) -> Spread:
    if not len(values):
        return 0, 0.0, 0.0
    if values[0] == values[-1] and (values == values[0]).all():
        return len(values), float(values[0]), 0.0
    apart = values - (mean := values.sum() / len(values))
    variance = np.square(apart, out=apart).sum() / len(values)
    return len(values), float(mean), float(variance) * len(values)


def joined(*parts: Spread) -> Spread:
    count, mean, squares = 0, 0.0, 0.0
    for more, centre, own in (part for part in parts if part[0]):
        shift, count = centre - mean, count + more
        squares += own + shift**2 * more * (count - more) / count
        mean = centre if count == more else mean + shift * more / count
    return count, mean, squares


def _middle(values: np.ndarray, count: int) -> float:
    """The median, where that many would not lie clear of the ends."""
    if len(values) < 3 * count:
        return float(np.median(values)) if len(values) else 0.0
    start = (len(values) - count) // 2
    # NumPy vectorises a partition only about one place.
    (upper := np.partition(values, start)[start:]).partition(count - 1)
    inner = np.sort(upper[:count])
    return moments_of(inner)[1]


def merged(rows: Rows, schema: Schema, rule: Rule) -> Rows:
    """With nothing that a few people alone have. A site of too few people has no such rows at all."""
    if rule.is_off:
        return rows
    if rule.is_few(rows.people or len(rows)):
        return rows.take(slice(0))
    rows = blended(rows, schema, rule)
    owners, numbers, codes = owners_of(rows.persons), rows.numbers.copy(), rows.codes.copy()
    for place, feature in enumerate(schema.categories):
        _merge_levels(codes[:, place], feature.codes, owners, rule)
    indicators = iter(numbers[:, len(schema.numbers) :].T)
    for column, number in zip(numbers.T, schema.numbers, strict=False):
        if number.has_missing:
            is_missing = next(indicators)
            if rule.is_few(people_in(is_missing == 0, owners)):
                column[:], is_missing[:] = 0, 1
            elif rule.is_few(people_in(is_missing > 0, owners)):
                is_missing[:] = 0
    measured = numbers.T[: len(schema.numbers)]
    doubted = np.ones(len(measured))
    if owners is None and 0 < len(rows) <= _FEW_ROWS:
        doubted = ManyTails.of(measured, rule.least).dominating()
    for place in np.flatnonzero(doubted).tolist():
        measured[place] = _capped(measured[place], owners, rule)
    return replace(rows, numbers=numbers, codes=codes)


def blended(rows: Rows, schema: Schema, rule: Rule) -> Rows:
    """With no label that sets a few people apart: their gradients would dwarf the others'.

    Someone in a rare class keeps it, and gets the typical inputs of the people most like them.
    """
    owners, classes = owners_of(rows.persons), len(schema.target.classes)
    if rule.is_off or (rows.people or len(rows)) < rule.least:
        return rows
    if not classes:
        return replace(rows, targets=_capped(rows.targets, owners, rule))
    labels = rows.targets.astype(int)
    is_rare = rule.is_few(people_by(labels, classes, owners))[labels]
    if not is_rare.any():
        return rows
    if rows.examples is not None:
        return rows.take(~is_rare)
    numbers, codes, measured = rows.numbers.copy(), rows.codes.copy(), len(schema.numbers)
    for row in np.flatnonzero(is_rare).tolist():
        near = _nearest(rows, row, owners, rule.least)
        numbers[row] = rows.numbers[near].mean(axis=0)
        codes[row] = [np.bincount(column).argmax() for column in rows.codes[near].T]
    numbers[:, measured:] = numbers[:, measured:].round()
    return replace(rows, numbers=numbers, codes=codes)


def fewest_behind(rows: Rows, schema: Schema, rule: Rule) -> np.ndarray:
    """The people in all, with each level, and with and without each missing value."""
    if rule.is_off:
        return np.zeros(0)
    owners, empty = owners_of(rows.persons), (rows.numbers[:, len(schema.numbers) :] > 0).T
    columns = zip(rows.codes.T, schema.categories, strict=True)
    levels = [people_by(codes, feature.codes, owners) for codes, feature in columns]
    sides = [people_in(side, owners) for own in empty for side in (own, ~own)]
    return np.concatenate([[rows.people or len(rows)], *levels, sides])


def _nearest(rows: Rows, row: int, owners: np.ndarray | None, count: int) -> np.ndarray:
    """A row of each of that many people, the first being this one."""
    distances = np.square(rows.numbers - rows.numbers[row]).sum(axis=1)
    order = np.argsort(distances + 2 * (rows.codes != rows.codes[row]).sum(axis=1), stable=True)
    if owners is not None:
        order = order[np.sort(np.unique(owners[order], return_index=True)[1])]
    return order[:count]


def _merge_levels(codes: np.ndarray, size: int, owners: np.ndarray | None, rule: Rule) -> None:
    """Rare levels take the last code, that of all else. If it is still rare, others fill it up."""
    other = size - 1
    codes[rule.is_few(people_by(codes, size, owners))[codes]] = other
    counts = people_by(codes, size, owners)
    if not rule.is_few(counts[other]):
        return
    whose = np.arange(len(codes)) if owners is None else owners
    common, lacking = codes == counts.argmax(), rule.least - counts[other]
    candidates = np.setdiff1d(whose[common], whose[codes == other])
    if min(counts.max() - rule.least, len(candidates)) >= lacking:
        spread = np.linspace(0, len(candidates) - 1, lacking).astype(int)
        common &= np.isin(whose, candidates[spread])
    codes[common] = other


def _capped(values: np.ndarray, owners: np.ndarray | None, rule: Rule) -> np.ndarray:
    tails = Tails.of(values, owners, rule)
    if not tails.dominating():
        return values
    return values.clip(*tails.ordinary_span()).astype(values.dtype)
