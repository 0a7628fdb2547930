"""What a site is told of the trees that are being grown."""

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedmerit.core.frozen import Frozen

HISTOGRAM = "histogram"
# What a histogram's reply starts with, for each model.
BEHIND, STOPPING_ROWS, STOPPING_LOSS, FITTED_ROWS, SQUARED_GRADIENTS = range(5)
HEAD = 5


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
