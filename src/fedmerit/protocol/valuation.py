"""The Aumann-Shapley path, as sites are told of it."""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.models.basis import BasisShape

SKETCH_BUCKETS = 256
Folds = Literal[1, 2, 5]


class PathPoint(Frozen):
    """An `[equations, width]` model on the valuation's basis.

    Attributes:
        own_intercept: Whether the site fits one of its own, which then takes the constant's place.
        weight: That of each of the site's rows.
        cuts, scores: A numeric label is replaced by the score of its bin.
        rare_classes: Those that too few people have in some fold. They count as the commonest.
    """

    model: np.ndarray
    basis: BasisShape
    own_intercept: bool = True
    folds: Folds
    weight: float = Field(default=1, gt=0, le=1)
    cuts: np.ndarray
    scores: np.ndarray
    rare_classes: tuple[NonNegativeInt, ...] = ()
