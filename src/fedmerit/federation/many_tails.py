"""`Tails` for many short columns at once, where each row is a person of its own."""

from dataclasses import dataclass

import numpy as np

# A person dominates at this many times the root of the others' summed squares.
DOMINANCE = 2.0


@dataclass(frozen=True)
class ManyTails:
    """
    Attributes:
        least: The rule's.
        middle: `[...]`, each column's.
        far, core: `[..., people]`, the values that lie farthest from it, and the others.
    """

    least: int
    middle: np.ndarray
    far: np.ndarray
    core: np.ndarray

    @staticmethod
    def of(values: np.ndarray, least: int) -> "ManyTails":
        """From `[..., people]` finite values, of at least one person."""
        values, people = np.ascontiguousarray(values, float), values.shape[-1]
        count = least if people >= 3 * least else 2 - people % 2
        inner = np.sort(values)[..., (people - count) // 2 :][..., :count]
        middle = np.where(inner[..., 0] == inner[..., -1], inner[..., 0], inner.mean(axis=-1))
        if people > least:
            order = np.argpartition(np.square(values - middle[..., None]), -least)
            values = np.take_along_axis(values, order, -1)
        return ManyTails(least, middle, values[..., -least:], values[..., :-least])

    def dominating(self) -> np.ndarray:
        far, rest = self.squares(self.middle)
        far.sort()
        below = np.zeros_like(far)
        np.cumsum(far[..., :-1], axis=-1, out=below[..., 1:])
        outweighs = (far > DOMINANCE**2 * (rest[..., None] + below))[..., ::-1]
        outweighs = outweighs[..., : self.least - 1]
        return np.asarray((outweighs * np.arange(1, 1 + outweighs.shape[-1])).max(-1, initial=0))

    def sharing(self, centres: np.ndarray, reaches: np.ndarray) -> np.ndarray:
        """`[..., reaches]`."""
        (far, rest), squares = self.squares(centres), np.square(reaches)
        shares = np.minimum(rest[..., None], self.core.shape[-1] * squares)
        for own in np.moveaxis(far, -1, 0):
            shares += np.minimum(own[..., None], squares)
        return np.divide(shares, squares, out=shares)

    def beyond(self, centres: np.ndarray, reaches: np.ndarray) -> np.ndarray:
        return np.asarray((self.squares(centres)[0] > reaches[..., None] ** 2).sum(axis=-1))

    def squares(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """About these: each far person's, and the others' sum."""
        far, core = (np.square(own - centres[..., None]) for own in (self.far, self.core))
        return far, core.sum(axis=-1)
