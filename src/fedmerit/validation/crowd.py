"""Calibration at every site of a crowd at once. `found` holds the pairs of all the `stacked` rows."""

import numpy as np

from fedmerit.data.schema import Target
from fedmerit.federation.site.crowd import Stacked
from fedmerit.validation.statistics import BIN_WIDTH, ESTIMATE, Pairs, bins_of, edges, estimate


def own_calibrations(stacked: Stacked, found: Pairs, least: int) -> np.ndarray:
    """`[sites, ESTIMATE]` of the first outcome. Sites of one size are fitted like so many outcomes."""
    figures = np.full((len(stacked.sizes), len(ESTIMATE)), np.nan)
    for sites, rows in stacked.by_size():
        z, y = found.predictions[0, rows], found.outcomes[0, rows]
        figures[sites, 0], figures[sites, 1] = found.mean(z).mean(axis=1), y.mean(axis=1)
        cases = np.minimum((y == 0).sum(axis=1), (y == 1).sum(axis=1))
        # A line through too few cases would describe them.
        if (fitted := (cases >= least) | (not found.logistic)).any():
            own = Pairs(z[fitted], y[fitted], found.logistic)
            figures[sites[fitted]] = estimate(own.sums, fitted.sum(), found.logistic, True)[0]
    return figures


def bin_totals(stacked: Stacked, found: Pairs, target: Target, least: int) -> np.ndarray:
    """The sites' `bin_sums`, added up."""
    sums = np.zeros((len(edges(target)) + 1, BIN_WIDTH))
    order = np.lexsort((found.predictions[0], stacked.sets))
    order = order[stacked.sizes[stacked.sets] >= least]
    z, y, sites = found.predictions[0, order], found.outcomes[0, order], stacked.sets[order]
    if not len(z):
        return sums
    is_above = (z > target.cut) if target.task == "binary" else np.zeros(len(z), bool)
    halves = np.bincount(2 * sites + is_above, minlength=2 * len(stacked.sizes)).reshape(-1, 2)
    sides, bins = 2 * sites + is_above * (halves.min(axis=1) >= least)[sites], bins_of(z, target)
    starts = _run_starts(sides, bins, least)
    rows = np.diff(starts, append=len(z))
    totals = [np.add.reduceat(own, starts) for own in (found.mean(z), y, y * y)]
    np.add.at(sums[:, :4], bins[starts + rows // 2], np.column_stack([rows, *totals]))
    most, changes = np.minimum(least - 1, rows // 2), np.zeros(len(sums))
    np.add.at(changes, bins[starts], most)
    np.subtract.at(changes, bins[starts + rows - 1], most)
    sums[:, 4] = changes.cumsum()
    return sums


def _run_starts(sides: np.ndarray, bins: np.ndarray, least: int) -> np.ndarray:
    """A run of whole bins starts with each side, and wherever it leaves enough rows before and after."""
    (places,) = np.nonzero(np.diff(sides, prepend=-1) | np.diff(bins, prepend=-1))
    firsts, ends = (sides.searchsorted(sides[places], side).tolist() for side in ("left", "right"))
    starts = list[int]()
    for place, first, end in zip(places.tolist(), firsts, ends, strict=True):
        if place == first or min(place - starts[-1], end - place) >= least:
            starts.append(place)
    return np.array(starts)
