"""Quantile bins for the numeric columns, agreed from summed counts alone.

The float32 numbers are searched in order: first by sign and power of two, and then by cutting each
crowded interval in sixteen. So no scale is assumed, an outlier costs nothing, and an interval with few
rows is never looked into.
"""

from collections.abc import Iterator

import numpy as np

from fedmerit.core.errors import quoted
from fedmerit.core.notices import Notice
from fedmerit.data.schema import Schema
from fedmerit.federation.server import Federation
from fedmerit.models.trees.bins import padded
from fedmerit.models.trees.layout import NO_LIMIT
from fedmerit.protocol.trees import InnerSplit
from fedmerit.queries import CountsBelow

_OCTAVE, _PARTS = 2**23, 16
# A float32's place in order is its bits, with the sign as a sign. This is that of `NO_LIMIT`.
_LAST = 255 * _OCTAVE - 1
_INTERVALS_A_BIN, _COLUMNS_AT_ONCE = 4, 256
# The coarsest step between floats is in standard deviations.
_LARGEST, _COARSEST = 1e36, 0.05


def precision_notices(schema: Schema) -> Iterator[Notice]:
    for number in schema.numbers:
        size = abs(number.mean) + number.scale
        if (
            size > _LARGEST
            or size * 2**-23 > number.scale * _COARSEST
            or number.scale < 1 / _LARGEST
        ):
            detail = (
                "Trees compare numbers as 32-bit floats, which cannot tell the values of "
                f"{quoted(number.name)} well apart. Subtract about {number.mean:.10g} from it, and "
                f"divide by {number.scale:.2g}."
            )
            yield Notice(kind="coarse-numbers", column=number.name, detail=detail)


def agree_cuts(
    federation: Federation, columns: int, bins: int, least: int, split: InnerSplit
) -> np.ndarray:
    """Up to `bins` - 1 cuts for each column, with at least `least` rows in every bin."""
    cuts: list[np.ndarray] = []
    while len(cuts) < columns:
        lost, count = len(federation.lost), min(_COLUMNS_AT_ONCE, columns - len(cuts))
        found = _survey(federation, len(cuts), count, bins, least, split)
        # Counts over different sites cannot be subtracted.
        if len(federation.lost) == lost:
            cuts += [_cuts(*column, bins, least) for column in found]
    return padded(cuts)


def _survey(
    federation: Federation, first: int, columns: int, bins: int, least: int, split: InnerSplit
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each column, rising places and the rows below each."""
    found = [(np.array([-_LAST]), np.zeros(1))] * columns
    asked = [np.append(np.arange(-254, 255) * _OCTAVE, _LAST)] * columns
    while any(map(len, asked)):
        cuts = padded([_numbers(places) for places in asked])
        counts = federation.total(
            CountsBelow(split=split, first=first, cuts=cuts, shape=cuts.shape)
        )
        for column, (places, below) in enumerate(found):
            places = np.append(places, asked[column])
            below, order = np.append(below, counts[column, : len(asked[column])]), places.argsort()
            found[column] = places[order], below[order]
        asked = [_finer(*column, bins, least) for column in found]
    return found


def _finer(places: np.ndarray, below: np.ndarray, bins: int, least: int) -> np.ndarray:
    widths, rows = np.diff(places), np.diff(below)
    enough = max(2 * least, _bin_size(rows[rows > 0], bins * _INTERVALS_A_BIN))
    crowded = (rows >= enough) & (widths > 1)
    steps = widths[crowded, None] * np.arange(1, _PARTS) // _PARTS
    return np.unique((places[:-1][crowded, None] + steps)[steps > 0])


def _bin_size(rows: np.ndarray, bins: int) -> float:
    """The rows to a bin, when an interval with more than that fills only one."""
    if len(rows) <= bins:
        return 0
    rest = np.sort(rows).cumsum()[::-1][:bins]
    return float((rest / (bins - np.arange(bins))).min())


def _cuts(places: np.ndarray, below: np.ndarray, bins: int, least: int) -> np.ndarray:
    (occupied,) = np.nonzero(np.diff(below))
    rows = np.diff(below)[occupied]
    ends = np.arange(len(rows) - 1)
    if size := _bin_size(rows, bins):
        shares = np.minimum(rows / size, 1)
        (ends,) = np.nonzero(np.diff((shares.cumsum() - shares / 2).astype(int)))
    kept, before = [], 0.0
    for end, count in zip(ends.tolist(), below[occupied[ends] + 1].tolist(), strict=True):
        if count - before >= least and below[-1] - count >= least:
            kept.append(end)
            before = count
    # A cut lies halfway across the empty stretch between two bins.
    after, start = places[occupied[kept] + 1], places[occupied[1:][kept]]
    middle = ((_numbers(after - 1) + _numbers(start)) / 2).astype(np.float32)
    return np.maximum(middle, _numbers(after))


def _numbers(places: np.ndarray) -> np.ndarray:
    sizes = np.abs(places).astype(np.uint32).view(np.float32).astype(float)
    return np.minimum(np.sign(places) * sizes, NO_LIMIT)
