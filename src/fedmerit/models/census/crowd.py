"""`Part` for every site of a crowd at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.many_tails import ManyTails
from fedmerit.federation.query import POLL_GRAIN
from fedmerit.federation.site.crowd import Stacked
from fedmerit.models.census.columns import people_apart

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs


@dataclass(frozen=True)
class CrowdParts:
    """The `stacked` sets are the first site's `count` parts, then the second's, and so on."""

    stacked: Stacked
    count: int
    inputs: "SparseInputs"
    measured: range
    rule: Rule

    def total(self, by_set: np.ndarray) -> np.ndarray:
        """From `[sets, ...]` to `[parts, ...]`."""
        return np.asarray(
            by_set.reshape(-1, self.count, *by_set.shape[1:]).sum(axis=0, dtype=float)
        )

    def tally(self, cells: np.ndarray, size: int) -> np.ndarray:
        """`[sets, size]`, from `[rows, any]` cells."""
        places = (cells + size * self.stacked.sets[:, None]).ravel()
        return np.bincount(places, minlength=size * len(self.stacked.sizes)).reshape(-1, size)

    @cached_property
    def holders(self) -> np.ndarray:
        indicators, ones, numbers = self.inputs
        levels = self.tally(np.minimum(ones, indicators), indicators + 1)[:, :-1]
        found = np.hstack([levels, self.stacked.sums(numbers != 0)])
        found[:, self.measured] = self.stacked.sizes[:, None]
        return found

    @cached_property
    def fewest(self) -> np.ndarray:
        found = np.minimum(self.holders, self.stacked.sizes[:, None] - self.holders)
        for sets, tails in self._tails(np.arange(len(self.measured))):
            found[sets[:, None], self.measured] = tails.dominating()
        return found

    def beyond(self, numbers: tuple[int, ...], within_site: bool, bounds: np.ndarray) -> np.ndarray:
        """`[parts, numbers]`, as are the `bounds`."""
        found = np.zeros((len(self.stacked.sizes), len(numbers)))
        for sets, tails in self._tails(np.array(numbers)):
            found[sets] = tails.beyond(tails.middle * within_site, bounds[sets % self.count])
        return self.total(found)

    def sharing(
        self, numbers: tuple[int, ...], within_site: bool, reaches: np.ndarray
    ) -> np.ndarray:
        """`[parts, numbers, reaches]`. Each site's share is rounded down, as a poll would have it."""
        found = np.zeros((self.count, len(numbers), len(reaches)))
        anyone = np.zeros((self.count, len(numbers)))
        for sets, tails in self._tails(np.array(numbers)):
            centres, parts = tails.middle * within_site, sets % self.count == np.c_[: self.count]
            far, rest = tails.squares(centres)
            whole, each = (
                far.sum(axis=-1) + rest,
                np.append(far, rest / max(1, tails.others)),
            )
            anyone += parts @ whole
            if not whole.any():
                continue
            # Below these reaches every share stays the same, and above them it rounds to nothing.
            span = np.sqrt([each[each > 0].min(), POLL_GRAIN * whole.max()])
            low, high = np.add(reaches.searchsorted(span), (-1, 1)).clip(0)
            shares = np.floor(POLL_GRAIN * tails.sharing(centres, reaches[low:high]))
            shares = np.tensordot(parts, shares, 1) / POLL_GRAIN
            found[..., :low] += shares[..., :1]
            found[..., low:high] += shares
        return found + (anyone > 0)[..., None] / (2 * POLL_GRAIN)

    def differing(self, columns: tuple[int, ...]) -> np.ndarray:
        """`[parts, pairs]`."""
        chosen = np.c_[list(columns)] == np.arange(self.holders.shape[1])
        marks = self.stacked.padded(self.inputs.times(chosen))
        marks, found = marks.reshape(-1, self.count, *marks.shape[1:]), np.zeros(())
        for sites in chunks(len(marks), 32 * self.count * len(columns) ** 2):
            found = found + people_apart(marks[sites].mT @ marks[sites]).sum(axis=0)
        return found

    def _tails(self, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, ManyTails]]:
        """Sets of one size, and the `[sets, numbers]` tails of these measured columns."""
        values = self.inputs.numbers[:, self.measured.start - self.inputs.indicators + numbers]
        for sets, rows in self.stacked.by_size() if len(numbers) else ():
            yield sets, ManyTails.of(values[rows].mT, self.rule.least)
