"""Small cells in the total of the sites' tables by sensitive group, `[models, groups, cells]`.

A poll says which cells of the total have a few people. Those are withheld. Their groups' other cells get
noise, and so does another group where the table's margins would still give one away. The rest is exact.
"""

import math

import numpy as np

from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import keyed_uniform
from fedmerit.disclosure.rule import Rule

# A group's size is polled at these multiples of the smallest count, to find a small one to blur.
_SCALES = 4.0 ** np.arange(7)


def census(people: np.ndarray, rule: Rule) -> np.ndarray:
    """What a site adds to the poll: its cells, its groups' sizes, and whether it has a small cell."""
    sizes = people[0].sum(axis=1)[:, None] / _SCALES
    return np.concatenate([people.ravel(), sizes.ravel(), [rule.is_few(people).any()]])


def census_length(shape: tuple[int, ...]) -> int:
    return math.prod(shape) + shape[1] * len(_SCALES) + 1


class Cover(Frozen):
    """Every site leaves out the `withheld` cells, and one adds noise to those that are `noised`."""

    withheld: np.ndarray
    noised: np.ndarray

    @staticmethod
    def of(anyone: np.ndarray, enough: np.ndarray, shape: tuple[int, ...]) -> "Cover":
        """From the verdicts on a `census`."""
        size, flat = math.prod(shape), (*shape[:2], -1)
        is_full, few = enough[:size].reshape(flat), (anyone & ~enough)[:size].reshape(flat)
        blurred, sizes = few.any(axis=(0, 2)), enough[size:-1].reshape(shape[1], -1).sum(axis=1)
        for model, cell in zip(*np.nonzero(few.any(axis=1)), strict=True):
            (others,) = np.nonzero(is_full[model, :, cell])
            if len(others) and not blurred[others].any():
                blurred[others[sizes[others].argmin()]] = True
        return Cover(
            withheld=few.reshape(shape), noised=(is_full & blurred[:, None]).reshape(shape)
        )

    @property
    def groups(self) -> np.ndarray:
        """Which are not exact."""
        touched = self.withheld | self.noised
        return np.asarray(touched.reshape(*touched.shape[:2], -1).any(axis=(0, 2)))

    def without_noise(self) -> "Cover":
        return Cover(withheld=self.withheld, noised=np.zeros_like(self.noised))

    def applied(self, counts: np.ndarray, rule: Rule, secret: bytes, purpose: str) -> np.ndarray:
        """Each model gets the same noise, so that asking about many does not average it out."""
        draws = keyed_uniform(secret, f"{purpose} total", counts[0].size).reshape(counts[0].shape)
        noise = np.floor(draws * (2 * rule.least - 1)) - (rule.least - 1)
        return np.asarray(counts * ~self.withheld + noise * self.noised)

    def estimate(self, total: np.ndarray, rule: Rule) -> np.ndarray:
        """A withheld cell stands at the middle of what it can be."""
        total = np.where(self.noised, np.maximum(total, rule.least), total)
        return np.where(self.withheld, rule.least // 2, total)


def merged_groups(enough: np.ndarray, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Each group itself, or the largest if it has too few people."""
    sizes = enough[math.prod(shape) : -1].reshape(shape[1], -1).sum(axis=1)
    return tuple(np.where(sizes, np.arange(len(sizes)), sizes.argmax()).tolist())


def total_bounds(estimate: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """What a blurred group's counts can truly be.

    >>> [end.tolist() for end in total_bounds(np.array([0, 2, 5, 20]), 5)]
    [[0, 1, 5, 16], [0, 4, 9, 24]]
    """
    is_small, anyone = estimate < least, estimate > 0
    low = np.where(is_small, anyone, np.maximum(estimate - least + 1, least))
    return low, np.where(is_small, (least - 1) * anyone, estimate + least - 1)
