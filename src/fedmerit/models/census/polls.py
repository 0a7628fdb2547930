"""Which of a model's inputs too few people stand behind, found by polls and without any small count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedmerit.core import limits
from fedmerit.data.design import MISSING, DesignMatrix
from fedmerit.federation.coordinator.server import Federation, Verdict
from fedmerit.federation.disclosure.rule import DOMINANCE
from fedmerit.federation.queries.numbers import REACHES
from fedmerit.models.census.columns import with_commonest
from fedmerit.models.census.queries import (
    ColumnCensus,
    ColumnReach,
    OwnColumns,
    PairCensus,
    RelationCensus,
    Summed,
)

# With more levels, only the missing values are compared in pairs.
_MOST_PAIRED = 500


def outweighed(
    poll: Callable[[tuple[int, ...], np.ndarray | None], Verdict],
    shape: tuple[int, ...],
    least: int,
) -> np.ndarray:
    """For each column, the distance beyond which a few people outweigh the rest, or else infinity.

    It is zero where all but a few have the same value. `poll` takes a `Reach`'s shape and bounds.
    """
    is_shared = poll((*shape, len(REACHES)), None).enough
    steps = is_shared.sum(axis=-1)
    # At the last reach that enough people share, the rest have about `least - 1` times its square.
    bounds = DOMINANCE * (least - 1) ** 0.5 * np.append(0, REACHES)[steps]
    # Numbers on a scale beyond all the reaches are taken as they are.
    bounds[(steps == 1) | (steps == len(REACHES))] = 2 * limits.MAGNITUDE
    return np.where(poll(shape, bounds).anyone, bounds, np.inf)


@dataclass(frozen=True)
class Census:
    """Of `width` columns, in each of the `parts` into which the rows are `summed`.

    `least` is by default that of the study's rule.
    """

    federation: Federation
    summed: Summed
    parts: int
    width: int
    classes: int
    least: int | None = None

    def few(self, numbers: range = range(0)) -> tuple[np.ndarray, np.ndarray]:
        """The columns, and the classes, that a few people have, lack or dominate in some part."""
        shape = self.parts, 3 * self.width + self.classes
        verdict = self.federation.poll(
            ColumnCensus(summed=self.summed, shape=shape, needed=self._least)
        )
        sides = verdict.few[:, : 3 * self.width].reshape(self.parts, 3, -1)
        few = np.asarray(sides[:, : 2 + self.summed.within_site].any(axis=(0, 1)))
        doubted = verdict.anyone[:, 2 * self.width :].sum(axis=0)
        few[numbers] = sides[:, 0, numbers].any(axis=0)
        if asked := [place for place, column in enumerate(numbers) if doubted[column]]:
            few[np.array(numbers)[asked]] |= self._dominated(asked)
        return few, verdict.few[:, 3 * self.width :].sum(axis=0) > 0

    def twins(self, design: DesignMatrix, withheld: np.ndarray) -> np.ndarray:
        """The other columns that mark the same people as an earlier one, but for a few."""
        blocks = [block for block in design.blocks if block.kind in ("category", "indicator")]
        levels = {
            c: level
            for b in blocks
            for c, level in zip(b.columns, b.levels, strict=True)
            if not withheld[c]
        }
        columns = [
            c for c, level in levels.items() if len(levels) <= _MOST_PAIRED or level == MISSING
        ]
        found, later = np.zeros(self.width, bool), np.triu_indices(len(columns), 1)[1]
        if len(later):
            shape = self.parts, len(later)
            query = PairCensus(summed=self.summed, columns=columns, shape=shape, needed=self._least)
            found[np.array(columns)[later[self.federation.poll(query).few.any(axis=0)]]] = True
        return found

    def exceptions(self, withheld: np.ndarray) -> np.ndarray:
        """The other columns that follow from earlier ones for all but a few people."""
        columns = tuple(np.flatnonzero(withheld).tolist())
        query = RelationCensus(
            summed=self.summed, withheld=columns, shape=(self.parts, self.width), needed=self._least
        )
        if not (doubted := self.federation.poll(query).anyone).any():
            return np.zeros(self.width, bool)
        return (
            doubted & ~self.federation.poll(query.model_copy(update={"counts": True})).enough
        ).any(axis=0)

    def withheld(
        self, design: DesignMatrix, also: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """What a total over these parts must leave out, and the rare classes."""
        withheld, classes = self.few(design.number_columns)
        withheld = with_commonest(withheld if also is None else withheld | also, design)
        withheld = with_commonest(withheld | self.twins(design, withheld), design)
        withheld[0] = False
        while (more := self.exceptions(withheld)).any():
            withheld |= more
        return withheld, classes

    @property
    def _least(self) -> int:
        return self.least or self.federation.rule.least

    def _dominated(self, numbers: Sequence[int]) -> np.ndarray:
        def poll(shape: tuple[int, ...], bounds: np.ndarray | None) -> Verdict:
            fields = {"summed": self.summed, "numbers": tuple(numbers), "needed": self._least}
            return self.federation.poll(
                ColumnReach.model_validate({**fields, "shape": shape, "bounds": bounds})
            )

        return np.isfinite(outweighed(poll, (self.parts, len(numbers)), self._least)).any(axis=0)


def own_columns(federation: Federation, summed: Summed, width: int) -> np.ndarray | None:
    """What sites' own sums leave out, or None if some site can give none.

    All leave out the same, since the total less the others would show whatever one alone withheld.
    """
    query = OwnColumns(summed=summed, shape=(1 + width,), needed=federation.rule.least)
    is_unable, *withheld = federation.poll(query).anyone
    return None if is_unable else np.array(withheld)
