"""Before training: describing, summarising and encoding a site's table."""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.quantiles import Spread
from fedmerit.data.schema import Schema
from fedmerit.models.interface import ModelSpec
from fedmerit.protocol.base import Metric


class Among(Frozen):
    """Only the people on the list in `envelope`, which the lead of a vertical study sealed."""

    id: str
    as_numbers: bool
    lead: str
    envelope: np.ndarray


class Spreads(Frozen):
    columns: dict[str, Spread]


class Prepared(Frozen):
    """
    Attributes:
        chance: Each metric that the validation rows define, for a model that ignores its inputs.
        predictive_power: How well each column predicts the label alone, as AUROC or R squared.
        telling_gaps: The columns that are filled, or empty, for one class only.
        groups: Into how many groups it splits its validation rows, for intervals.
        rows_incomplete: Those with a missing input, which was filled in or cost the row.
        people: Behind the training and the validation rows, with `--person`.
    """

    rows_train: NonNegativeInt
    rows_validation: NonNegativeInt
    chance: dict[Metric, float]
    predictive_power: dict[str, float]
    telling_gaps: tuple[str, ...] = ()
    groups: int = Field(ge=0, le=100)
    rows_incomplete: NonNegativeInt | None = None
    people: tuple[NonNegativeInt, NonNegativeInt] | None = None


class Trial(Frozen):
    """One run of a comparison. `split_seed` fixes the held-out rows, and a `nested` run never sees them."""

    split_seed: int
    nested: bool


class Preparation(Frozen):
    """How to encode a site's rows and hold some out, and for which model.

    Under masks the reply says only how many rows there are, and under noise not even that. With
    `every_row` it trains on its validation rows too. With `own_guess`, guessing knows those rows'
    own base rate. With fewer than `leak_rows` it does not look for columns that leak the label.
    """

    agreed: Schema
    model: ModelSpec
    holdout: float = Field(ge=0, le=1)
    seed: int
    as_peer: bool = False
    complete_cases: bool = False
    every_row: bool = False
    leak_rows: NonNegativeInt = 0
    own_guess: bool = False
    trial: Trial | None = None
    protection: Literal["masks", "noise"] | None = None
