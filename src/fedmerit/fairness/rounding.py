"""How far the sites' rounding of small cells leaves each gap in doubt."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedmerit.core.errors import listed, quoted
from fedmerit.data.schema import cell_count
from fedmerit.disclosure.pooled_tables import total_bounds
from fedmerit.disclosure.tables import count_bounds
from fedmerit.fairness import gaps
from fedmerit.fairness.views import View
from fedmerit.ledger.fairness_records import Fairness, Outcomes, of_all, summed
from fedmerit.protocol import COORDINATOR


@dataclass(frozen=True)
class Bounds:
    """The compared groups' counts as reported, and the least and the most that they can be."""

    counts: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(
        cls,
        view: View,
        record: Fairness,
        outcomes: Mapping[str, Outcomes],
        cells: np.ndarray | None = None,
    ) -> "Bounds":
        """`cells` marks those that count, if not all do."""
        each = (
            _ends(record, holder, np.array(own)) for holder, own in of_all(dict(outcomes)).items()
        )
        ends = np.sum(list(each), axis=0)
        parts = np.array([summed(dict(outcomes)), *ends])
        if cells is not None:
            parts = parts.reshape(3, len(cells), -1) * cells[:, None]
        counts, low, high = map(view.compared_counts, parts)
        if not record.labelled:
            high[:, :2] = 0
        return cls(counts, low, high)

    def span(self, criterion: str) -> list[float] | None:
        """The least and the most that the gap can be, among the groups with reported rows."""
        if criterion == "disparate_impact":
            if gaps.impact(self.counts) is None:
                return None
            low, high = self._rates("selection_rate")
            return [float(low.min() / high.max()), float(min(1, high.min() / low.max()))]
        if gaps.gap(self.counts, criterion) is None:
            return None
        rates = [self._rates(name) for name in gaps.rates_of(criterion)]
        return [
            max(0.0, *(float(low.max() - high.min()) for low, high in rates)),
            max(_widest(low, high) for low, high in rates),
        ]

    def widened(
        self, criterion: str, value: float | None, interval: list[float] | None
    ) -> list[float] | None:
        """An interval for chance, with each end moved out as far as rounding can move the value."""
        if value is None or interval is None or (span := self.span(criterion)) is None:
            return interval
        return [
            max(0.0, interval[0] - (value - span[0])),
            min(1.0, interval[1] + (span[1] - value)),
        ]

    def _rates(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        seen = gaps.fraction(self.counts, name)[1] > 0
        (few, least), (many, most) = (
            [part[seen] for part in gaps.fraction(end, name)] for end in (self.low, self.high)
        )
        return few / (few + most - many), many / (many + least - few)


def _ends(record: Fairness, holder: str, counts: np.ndarray) -> np.ndarray:
    step = record.rounded.get(holder, 0)
    if holder != COORDINATOR or not (record.blurred or record.small):
        return np.array(count_bounds(counts, step))
    by_cell = counts.reshape(cell_count(record.groupings), -1)
    ends, blurred = np.array([by_cell, by_cell]), list(record.blurred)
    ends[:, blurred], ends[1, list(record.small)] = total_bounds(by_cell[blurred], step), step - 1
    return ends.reshape(2, -1)


def _widest(low: np.ndarray, high: np.ndarray) -> float:
    return float((high[:, None] - low)[~np.eye(len(low), dtype=bool)].max())


def note(view: View, record: Fairness) -> dict[str, str]:
    span = Bounds.of(view, record, record.outcomes).span("statistical_parity")
    reach = span and (
        f" By rounding alone, the statistical parity gap is from {span[0]:.3f} to {span[1]:.3f}, and "
        "every range allows for that."
    )
    step, sites = (
        max(record.total_rounded.values()),
        [site for site in record.total_rounded if site],
    )
    if record.blurred or record.small:
        is_blurred = np.isin(np.arange(cell_count(record.groupings)), record.blurred)
        names = [view.groups[place] for place in np.flatnonzero(view.totals(is_blurred))]
        small = f" A group of under {step} people is in no figure, so the true gap may be wider."
        moved = (
            f" In {listed(names, 5)}, a cell of under {step} people counts as {step // 2}, and the other "
            f"cells are moved by up to {step - 1} rows."
        )
        detail = (
            f"By {quoted(view.name)}, the figures are not exact.{small * bool(record.small)}"
            f"{moved * bool(names)}{reach or ''}"
        )
        return {"kind": "rounded", "column": view.name, "detail": detail}
    detail = (
        f"By {quoted(view.name)}, the figures are not exact: to hide small cells, "
        f"{listed(sites, 5) or 'the label holder'} withheld cells of under {step} rows and rounded the "
        f"others, by up to {step - 1} rows each.{reach or ''} A group whose rows were all withheld is in "
        "no gap, so the true gap may be wider."
    )
    return {"kind": "rounded", "column": view.name, "detail": detail}
