"""`Tails` for many short columns at once, where each row is a person of its own."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A person dominates at this many times the root of the others' summed squares.
DOMINANCE = 2.0


@dataclass(frozen=True)
class ManyTails:
    """Of `[..., people]` finite values, with the rule's `least` and each column's `middle`."""

    values: np.ndarray
    least: int
    middle: np.ndarray

    @staticmethod
    def of(values: np.ndarray, least: int) -> "ManyTails":
        values, people = np.ascontiguousarray(values, float), values.shape[-1]
        count = least if people >= 3 * least else 2 - people % 2
        inner = np.sort(values)[..., (people - count) // 2 :][..., :count]
        mean = inner.sum(axis=-1) / count
        return ManyTails(
            values, least, np.where(inner[..., 0] == inner[..., -1], inner[..., 0], mean)
        )

    @property
    def others(self) -> int:
        """The people who are not among the farthest."""
        return max(0, self.values.shape[-1] - self.least)

    def dominating(self) -> np.ndarray:
        squares = np.square(self.values - self.middle[..., None])
        squares.sort()
        below = np.zeros(squares.shape)
        squares[..., :-1].cumsum(axis=-1, out=below[..., 1:])
        outweighs = (squares > DOMINANCE**2 * below)[..., : -self.least : -1]
        return np.asarray((outweighs * np.arange(1, 1 + outweighs.shape[-1])).max(-1, initial=0))

    def sharing(self, centres: np.ndarray, reaches: np.ndarray) -> np.ndarray:
        """`[..., reaches]`."""
        (far, rest), squares = self.squares(centres), np.square(reaches)
        shares = np.minimum(rest[..., None], self.others * squares)
        for own in np.moveaxis(far, -1, 0):
            shares += np.minimum(own[..., None], squares)
        return np.divide(shares, squares, out=shares)

    def beyond(self, centres: np.ndarray, reaches: np.ndarray) -> np.ndarray:
        return np.asarray((self.squares(centres)[0] > reaches[..., None] ** 2).sum(axis=-1))

    def squares(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """About these: each far person's, and the others' sum."""
        squares = np.square(self._farthest_last - centres[..., None])
        return squares[..., self.others :], squares[..., : self.others].sum(axis=-1)

    @cached_property
    def _farthest_last(self) -> np.ndarray:
        if not self.others:
            return self.values
        order = np.square(self.values - self.middle[..., None]).argpartition(-self.least)
        return np.take_along_axis(self.values, order, -1)
