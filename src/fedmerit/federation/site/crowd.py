"""Many tiny simulated sites, with their rows side by side, so that one call computes for all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from fedmerit.data.encoding import Rows, join_rows
from fedmerit.data.schema import Schema
from fedmerit.federation.site.learner import TINY, Learner, Side
from fedmerit.federation.site.site_data import SiteData

Held = TypeVar("Held")
# The rows of so many stay in the processor's cache.
_MOST_SITES, _MOST_CELLS = 200, 2**23


@dataclass(frozen=True)
class Stacked:
    """Sets of rows, one after another, and how many each has."""

    rows: Rows
    sizes: np.ndarray

    @staticmethod
    def of(sets: Sequence[Rows]) -> "Stacked":
        return Stacked(join_rows(sets), np.array([len(own) for own in sets]))

    @cached_property
    def sets(self) -> np.ndarray:
        """Each row's."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def present(self) -> np.ndarray:
        """`[sets, longest]`: where a `padded` array has a row."""
        return np.arange(self.sizes.max()) < self.sizes[:, None]

    def padded(self, values: np.ndarray) -> np.ndarray:
        """From `[rows, ...]` to `[sets, longest, ...]`, with zeros after each set's rows."""
        shape = *self.present.shape, *values.shape[1:]
        if self.present.size == len(values):
            return values.reshape(shape)
        found = np.zeros(shape, values.dtype)
        found[self.present] = values
        return found

    def by_size(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each size but zero, the sets that have it and their `[sets, size]` rows."""
        starts = self.sizes.cumsum() - self.sizes
        for size in np.unique(self.sizes[self.sizes > 0]):
            (sets,) = np.nonzero(self.sizes == size)
            yield sets, starts[sets, None] + np.arange(size)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """From `[rows, ...]` to `[sets, ...]`."""
        return np.asarray(self.padded(values).sum(axis=1))


@dataclass(frozen=True)
class Crowd:
    """Sites of one `Learner.kind`."""

    sites: Sequence[SiteData]

    @staticmethod
    def most_sites(schema: Schema) -> int:
        """So that their rows fit in memory with a column for every level, and five for every output."""
        levels = sum(feature.codes for feature in schema.categories)
        width = schema.numeric_inputs + levels + 5 * schema.target.outputs
        return min(_MOST_SITES, max(1, _MOST_CELLS // (TINY * width)))

    @cached_property
    def learners(self) -> tuple[Learner, ...]:
        return tuple(site.learner for site in self.sites)

    @property
    def first(self) -> Learner:
        """For what all have in common, such as the schema, the model and the rule."""
        return self.sites[0].learner

    def kept(self, key: object, make: Callable[[], Held]) -> Held:
        """As long as `SiteData.kept`."""
        return self.sites[0].kept((key, self.learners), make)

    def rows(self, side: Side) -> Stacked:
        return Stacked.of([learner.rows(side) for learner in self.learners])

    def predict(self, validation: Stacked, models: np.ndarray) -> np.ndarray:
        """`[K, rows, outputs]`, site by site: an output's last bit depends on the rows beside it."""
        self.first.require_stack(models)
        holders = (own for own, size in zip(self.learners, validation.sizes, strict=True) if size)
        return np.concatenate([own.predict("validation", models) for own in holders], axis=1)
