"""How trees, their bins and a level's histograms lie in arrays.

A tree is one row of float64: its splits, then its leaves' values, then its leaves' rows. Every tree is
complete. Node i has the children 2i + 1 and 2i + 2, and a node that was not split sends every row left.
A split holds its column, whether a missing value goes left, and then either a threshold in the column's
own units or the bits of the categories that go left.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Schema

COLUMN, MISSING_LEFT, RULE = range(3)
NO_SPLIT = -1
# Categories to a float64, which holds whole numbers exactly up to 2**53.
WORD = 48
# The threshold that parts the missing values from all numbers.
NO_LIMIT = float(np.finfo(np.float32).max)
HISTOGRAM = "histogram"
# The numbers that a reply starts with, for each model.
HEAD = 5
BEHIND, STOPPING_ROWS, STOPPING_LOSS, FITTED_ROWS, SQUARED_GRADIENTS = range(HEAD)
# The sums of a bin: gradients, Hessians and rows.
G, H, ROWS = range(3)
# A node's tallies: its gradients' squares and fourth powers, and the weight of those below zero.
SQUARES, FOURTH_POWERS, BELOW = range(3)
# A row's bins in so many columns are the bytes of one word.
GROUP = 8
# A block has fewer rows. A bin's count times this, plus its Hessians, is then exact in one float64.
BLOCK_ROWS = 2**16


class Table(NamedTuple):
    """A block of binned rows. The fitted come first, and the others decide when to stop.

    Attributes:
        by_column: `[columns, rows]`: each row's bin.
        by_row: `[fitted, groups]`: the same as words, for the columns whose bins a byte can number.
        firsts: Twice the first bin of each of these columns. Those that fill up a word get spare bins.
        wide: The other columns.
        weights: Of the fitted rows, or none if each weighs one.
        starts, lowest: As in `Bins`.
        numbers: How many of the columns are numbers.
    """

    by_column: np.ndarray
    by_row: np.ndarray
    firsts: np.ndarray
    wide: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    starts: np.ndarray
    lowest: np.ndarray
    base: np.ndarray
    numbers: int
    depth: int
    has_classes: bool


class Kept(NamedTuple):
    """What a block keeps between requests. Each array starts with `[models, outputs]`.

    Attributes:
        margins: Of each row. slopes: The fitted rows' gradients and Hessians, in turn.
        tree, level: The rows are in the order of their nodes in that level of that tree.
        order: `[2, rows]`, for even and for odd levels.
        spans: `[nodes, 2, 2]`: where a node's fitted rows start and end in it, and then its others.
        sums, is_summed: The exact sums of the upper nodes, from which their children's are taken.
        marks: `[models, 2]`: whether the model was begun, and the hash of its trees.
        totals: `[models, 2]`: the stopping rows' loss, and the sum of the gradients' squares.
    """

    margins: np.ndarray
    slopes: np.ndarray
    tree: np.ndarray
    level: np.ndarray
    order: np.ndarray
    spans: np.ndarray
    sums: np.ndarray
    is_summed: np.ndarray
    marks: np.ndarray
    totals: np.ndarray


def plain(array: np.ndarray) -> np.ndarray:
    """For a kernel, which an array that is read-only or in another order would compile again."""
    return array if array.flags.carray else array.copy()


def standardised(
    thresholds: np.ndarray, mean: np.ndarray | float, scale: np.ndarray | float
) -> np.ndarray:
    """The bounds that a standardised number is below just if its raw value, as a float32, is below
    the threshold. Other programs for trees compare in float32, and so decide alike.
    """
    before = np.nextafter(thresholds.astype(np.float32), np.float32(-np.inf))
    return np.where(thresholds < NO_LIMIT, ((thresholds + before) / 2 - mean) / scale, np.inf)


@dataclass(frozen=True)
class Bins:
    """Those of each number and then its missing values, followed by each category's codes.

    Attributes:
        starts: Each column's first bin, and then the number of all bins.
        lowest: For each bin, its least raw value, NaN if missing, or its code.
    """

    starts: np.ndarray
    lowest: np.ndarray

    def __len__(self) -> int:
        return len(self.lowest)

    @staticmethod
    def of(cuts: np.ndarray, schema: Schema) -> "Bins":
        """`cuts` has a rising row for each numeric column, filled up with `NO_LIMIT`."""
        parts = [np.array([-np.inf, *row[row < NO_LIMIT], np.nan]) for row in cuts]
        parts += [np.arange(feature.codes, dtype=float) for feature in schema.categories]
        return Bins(np.cumsum([0, *map(len, parts)]), np.concatenate(parts))


class InnerSplit(Frozen):
    """The `share` of the training rows that decide when to stop. No tree is fitted to them."""

    share: float = Field(ge=0, lt=1)
    seed: int


class Level(Frozen):
    """`HEAD` numbers for each of K models, then `[wanted, bins, 3]` sums of gradients, Hessians
    and rows.

    A site keeps each model's margins. If it lacks them and gets only the last tree, it says that it
    is `BEHIND`, and is asked again with all trees.

    Attributes:
        cuts: Of the numeric columns, as `Bins.of` takes them.
        models: `[K, 3]`: a model's name, a hash of its trees but the last, and a hash of them all.
        trees: `[K, count, outputs, width]`: all finished trees if `is_whole`, and else the last.
        growing: `[K, outputs, width]`: the trees whose splits are known down to `level`.
        wanted: `[wanted, 3]`: a model's place, an output and a node of that level, in this order.
    """

    shape: tuple[PositiveInt, ...]
    split: InnerSplit
    cuts: np.ndarray
    models: np.ndarray
    trees: np.ndarray
    is_whole: bool
    growing: np.ndarray
    level: NonNegativeInt
    wanted: np.ndarray
