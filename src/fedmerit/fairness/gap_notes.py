"""How far the sites' rounding of small cells leaves each gap in doubt.

Plain notes on a gap: what it leaves out, and where the sites' own views mislead.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedmerit.core.errors import listed, quoted
from fedmerit.data.schema import cell_count
from fedmerit.fairness import gaps
from fedmerit.fairness.gaps import View
from fedmerit.fairness.records import Fairness, Outcomes, of_all, summed
from fedmerit.fairness.small_cells import count_bounds, total_bounds
from fedmerit.federation.messages import COORDINATOR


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


def rounding_note(view: View, record: Fairness) -> dict[str, str]:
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


Note = dict[str, str]
_MANY_MISSING, _ROWS_A_STEP = 0.05, 20


def about(view: View, record: Fairness, criteria: list[str]) -> Iterator[Note]:
    total = view.compared_counts(summed(record.outcomes))
    local = {s: view.compared_counts(own) for s, own in record.outcomes.items() if s != COORDINATOR}
    # A tiny group's rate would drown what the larger ones show.
    large = (total.sum(axis=(1, 2)) >= gaps.SMALL)[:, None, None]
    # Only in a large group can rounded counts show that a site clearly disagrees with the total.
    least = {site: _ROWS_A_STEP * record.rounded.get(site, 0) for site in local}
    local = {
        s: own * large * (own.sum(axis=(1, 2), keepdims=True) >= least[s])
        for s, own in local.items()
    }
    local = {} if record.total_rounded and not (record.blurred or record.small) else local
    found: dict[tuple[str, str], list[str]] = {}
    if record.total_rounded:
        yield rounding_note(view, record)
    everyone = view.counts(summed(record.outcomes))
    if len(view.kept) == 1 and (missing := everyone[-1].sum()) > _MANY_MISSING * everyone.sum():
        detail = (
            f"{missing:,} of {everyone.sum():,} rows have no {quoted(view.name)}, and are in no gap. "
            f"{everyone[-1, :, 1].sum() / missing:.1%} of them are decided favourably."
        )
        yield {"kind": "missing", "column": view.name, "detail": detail}
    for criterion in criteria:
        for note in (
            *_coverage(view, total, criterion),
            *_disagreements(view, total * large, local, criterion, record),
        ):
            found.setdefault(note, []).append(criterion.replace("_", " "))
    for criterion in criteria:
        if sites := [site for site in record.shared if _widens(view, record, site, criterion)]:
            detail = (
                f"at {listed(sites, 5)}, its own model has a clearly wider gap than the shared one."
            )
            found.setdefault(("personal", detail), []).append(criterion.replace("_", " "))
    for (kind, detail), names in found.items():
        opening = f"By {quoted(view.name)}, {', '.join(names)}"
        yield {"kind": kind, "column": view.name, "detail": f"{opening}: {detail}"}


def _widens(view: View, record: Fairness, site: str, criterion: str) -> bool:
    own, shared = (view.compared_counts(side[site]) for side in (record.outcomes, record.shared))
    before = gaps.gap(shared, criterion)
    return before is not None and _exceeds(own, criterion, max(before, record.tolerance))


def _coverage(view: View, total: np.ndarray, criterion: str) -> Iterator[tuple[str, str]]:
    if (pair := gaps.extremes(total, criterion)) is None:
        yield "undefined", "the gap is undefined, since fewer than two groups have rows for it."
        return
    rows = {name: gaps.fractions(total)[name][1] for name in gaps.RATES_OF[criterion]}
    present, lacking = total.any(axis=(1, 2)), np.min(list(rows.values()), axis=0) == 0
    if names := [view.groups[group] for group in np.flatnonzero(present & lacking)]:
        yield "undefined", f"a rate is undefined for {listed(names, 5)}, and left out of the gap."
    if small := [view.groups[group] for group in pair[1:] if rows[pair[0]][group] < gaps.SMALL]:
        rest = gaps.gap(total, criterion, gaps.SMALL)
        among = "" if rest is None else f" Among the larger groups it is {rest:.3f}."
        yield "small", f"the gap rests on under {gaps.SMALL} rows of {listed(small)}.{among}"


def _disagreements(
    view: View, total: np.ndarray, local: dict[str, np.ndarray], criterion: str, record: Fairness
) -> Iterator[tuple[str, str]]:
    tolerance, rounded = record.tolerance, bool(record.rounded)
    pair, whole = gaps.extremes(total, criterion), gaps.gap(total, criterion)
    if pair is None or whole is None or len(local) < 2:
        return
    clear = [site for site, counts in local.items() if _exceeds(counts, criterion, tolerance)]
    if whole <= tolerance and clear:
        yield (
            "unfair-locally",
            f"the gap is only {whole:.3f} over all sites, but clearly above {tolerance:g} within "
            f"{listed(clear, 5)}. The total hides it.",
        )
    if not _exceeds(total, criterion, tolerance):
        return
    own = {site: gaps.signed_gap(counts, *pair) for site, counts in local.items()}
    seen = {site: found for site, found in own.items() if found is not None}
    sizes = [local[site][list(pair[1:])].sum(axis=(1, 2)).min() for site in seen]
    # Sites too small to show a gap do not disagree with the total; their mean has to.
    typical = np.average(list(seen.values()), weights=sizes) if seen else 0
    if not clear and (seen or not rounded) and typical < whole / 2:
        yield (
            "fair-locally",
            f"{_local_view(seen, tolerance)}, yet the gap over all sites is {whole:.3f}, against "
            f"{quoted(view.groups[pair[2]])}. The groups are spread unevenly over sites with different "
            "rates, which no site can see alone.",
        )
    elif turned := [site for site in seen if seen[site] < 0 and _favours_low(local[site], *pair)]:
        yield (
            "reversed",
            f"over all sites {quoted(view.groups[pair[1]])} has the higher rate, but within "
            f"{listed(turned, 5)} it is clearly {quoted(view.groups[pair[2]])}.",
        )


def _local_view(own_gaps: dict[str, float], tolerance: float) -> str:
    if (largest := max(map(abs, own_gaps.values()), default=0)) <= tolerance:
        return "no site looks unfair on its own rows"
    return f"no site's own gap is clear of chance (the largest is {largest:.3f})"


def _exceeds(counts: np.ndarray, criterion: str, tolerance: float) -> bool:
    interval = gaps.gap_interval(counts, criterion)
    return interval is not None and interval[0] > tolerance


def _favours_low(counts: np.ndarray, name: str, high: int, low: int) -> bool:
    return bool(gaps.differences(*gaps.fractions(counts[[high, low]])[name], 1.96)[1][0, 1] < 0)
