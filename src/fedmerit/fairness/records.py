"""The counts from which every statement about fairness follows, and their views by sensitive column."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, Literal

import numpy as np
from pydantic import Field

from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Grouping, cell_count
from fedmerit.data.scoring.tasks import Metric
from fedmerit.fairness.gaps import RATES_OF, Bounds, Pair
from fedmerit.fairness.small_cells import count_bounds, total_bounds
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import Record, RoundRecord

# Rows by cell, label and decision, flattened. An audit has a third label, for rows without one.
Outcomes = list[int]


@dataclass(frozen=True)
class View:
    """`kept` holds the places of its columns among all the groupings."""

    groupings: Sequence[Grouping]
    kept: tuple[int, ...]
    favourable: int

    @property
    def name(self) -> str:
        return " & ".join(self.groupings[place].name for place in self.kept)

    @property
    def groups(self) -> list[str]:
        columns = (self.groupings[place].names for place in self.kept)
        return [" & ".join(names) for names in product(*columns)]

    @property
    def compared(self) -> np.ndarray:
        columns = (self.groupings[place].compared for place in self.kept)
        return np.array([all(own) for own in product(*columns)])

    def totals(self, cells: Any) -> np.ndarray:
        """`[groups, entries]`, from any sums by cell."""
        sizes = [len(grouping.names) for grouping in self.groupings]
        others = tuple(place for place in range(len(sizes)) if place not in self.kept)
        found = np.reshape(cells, (*sizes, -1)).sum(axis=others)
        return found.reshape(-1, found.shape[-1])

    def counts(self, cells: Any) -> np.ndarray:
        """By group, label and decision, with the favourable outcome second."""
        found = self.totals(cells)
        found = found.reshape(len(found), -1, 2)
        return found if self.favourable else found[:, [1, 0, 2][: found.shape[1]], ::-1]

    def compared_counts(self, cells: Any) -> np.ndarray:
        return self.counts(cells) * self.compared[:, None, None]


def views(groupings: Sequence[Grouping], favourable: int) -> list[View]:
    """Each column, and then each intersection. The last crosses them all."""
    places = range(len(groupings))
    every = (kept for size in places for kept in combinations(places, size + 1))
    return [View(groupings, kept, favourable) for kept in every]


class MitigationRound(RoundRecord):
    """A round of the training called `stage`, after the shared model's own. Round 0 counts rows.

    Attributes:
        stage: A mitigation's name, or "without" and the name of a preprocessing stage.
        tried: The gap and accuracy on the training rows, of each model evaluated in this round.
        aim, unsteered, figures: As in `Mitigated`; a mitigation's last round gives them.
    """

    kind: Literal["mitigation-round"] = "mitigation-round"
    stage: str
    attended: tuple[str, ...] = ()
    tried: list[tuple[float, float]] = Field(default_factory=list)
    is_last: bool = False
    aim: float | None = None
    unsteered: tuple[str, ...] = ()
    figures: dict[str, float] = Field(default_factory=dict)


class Mitigated(Frozen):
    """
    Attributes:
        aim: The gap that it steered for on the training rows.
        unsteered: Groups with too few training rows to steer by.
        tried: The gap and accuracy of each model tried, on the training rows.
        before: By holder of validation rows, for the model without mitigation.
        model: By holder, the metrics with it.
        aims: Whether the method steers by the tolerance.
    """

    method: str
    criterion: str
    aim: float
    unsteered: tuple[str, ...]
    tried: list[tuple[float, float]]
    figures: dict[str, float]
    needs_groups: bool
    before: dict[str, Outcomes]
    model: dict[str, dict[Metric, float]]
    aims: bool = False


class Fairness(Record):
    """A ledger entry. All counts are of validation rows.

    Attributes:
        inputs: The sensitive columns that the model reads; None for decisions made elsewhere.
        coalitions: Summed over the holders, for each retrained coalition's model.
        stages: Summed likewise, for the model trained without each preprocessing stage.
        rounded: The holders that hid small cells, each with the largest step of its rounding.
        blurred: The cells in which the coordinator's total is not exact, if it is one of masked tables.
        small: Those that it leaves out, if any of them has someone. Each has too few people, or nobody.
        comparisons_withheld: Whether rounding left `coalitions` and `stages` empty.
        each_outcome: With several classes or a number, the counts for each outcome that was compared.
        errors: For a number, by cell and in the label's units: the rows, and the sums of the prediction,
            its square, the error, its square, and the absolute error.
        shared: Where each site has a model of its own, its counts under the shared one.
        sizes: Each site's training rows by cell, where the server may know them.
    """

    kind: Literal["fairness"] = "fairness"
    groupings: tuple[Grouping, ...]
    classes: tuple[str, str]
    favourable: int
    tolerance: float
    labelled: bool = True
    inputs: tuple[str, ...] | None = None
    outcomes: dict[str, Outcomes]
    consistency: dict[str, float]
    lost: tuple[str, ...] = ()
    coalitions: list[Outcomes] = Field(default_factory=list)
    stages: dict[str, Outcomes | None] = Field(default_factory=dict)
    mitigated: Mitigated | None = None
    rounded: dict[str, int] = Field(default_factory=dict)
    blurred: tuple[int, ...] = ()
    small: tuple[int, ...] = ()
    comparisons_withheld: bool = False
    each_outcome: dict[str, dict[str, Outcomes]] = Field(default_factory=dict)
    errors: list[list[float]] = Field(default_factory=list)
    shared: dict[str, Outcomes] = Field(default_factory=dict)
    sizes: dict[str, list[int]] = Field(default_factory=dict)

    @property
    def total_rounded(self) -> dict[str, int]:
        """The part of `rounded` that bears on the figures of all sites together."""
        return {h: step for h, step in self.rounded.items() if h in of_all(self.outcomes)}

    @property
    def views(self) -> list[View]:
        return views(self.groupings, self.favourable)

    @property
    def criteria(self) -> list[str]:
        return list(RATES_OF) if self.labelled else ["statistical_parity"]

    def bounds(self, view: View, outcomes: dict[str, Outcomes], kept: Any = True) -> Bounds:
        """How far rounding leaves the compared groups' counts in doubt. `kept` marks the cells that count."""
        shape = cell_count(self.groupings), -1
        tables = {holder: np.reshape(own, shape) for holder, own in of_all(outcomes).items()}
        parts = np.sum([[own, *self._ends(holder, own)] for holder, own in tables.items()], axis=0)
        counts, low, high = map(view.compared_counts, parts * np.reshape(kept, (-1, 1)))
        if not self.labelled:
            high[:, :2] = 0
        return Bounds(counts, low, high)

    def _ends(self, holder: str, counts: np.ndarray) -> Pair:
        step, blurred = self.rounded.get(holder, 0), list(self.blurred)
        if holder != COORDINATOR or not (self.blurred or self.small):
            return count_bounds(counts, step)
        low, high = counts.copy(), counts.copy()
        low[blurred], high[blurred] = total_bounds(counts[blurred], step)
        high[list(self.small)] = step - 1
        return low, high


def flat(counts: np.ndarray) -> Outcomes:
    return counts.astype(int).ravel().tolist()


def of_all(by_holder: dict[str, Outcomes]) -> dict[str, Outcomes]:
    """The tables that add up to all rows. Beside sites' rounded ones, the total is the coordinator's."""
    return {COORDINATOR: by_holder[COORDINATOR]} if COORDINATOR in by_holder else by_holder


def summed(by_holder: dict[str, Outcomes]) -> np.ndarray:
    return np.sum(list(of_all(by_holder).values()), axis=0)
