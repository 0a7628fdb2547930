"""The rule: no number stands for fewer than `least` people, unless it stands for none."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Rule:
    """With a `least` of one it hides nothing."""

    least: int = 1

    @property
    def is_off(self) -> bool:
        return self.least == 1

    def is_few(self, people: ArrayLike) -> np.ndarray:
        people = np.asarray(people)
        return (people > 0) & (people < self.least)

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
