"""What the ledger holds of the Aumann-Shapley value."""

from typing import Literal

from pydantic import Field

from fedmerit.core.frozen import Frozen
from fedmerit.ledger.round_record import RoundRecord

# The share of their size by which the sites' own values may miss their total.
MOST_UNEXPLAINED = 1e-3


class BasisSize(Frozen):
    """How many inputs come from the table's columns, and how many random features join them."""

    linear: int
    features: int


class ValuedInputs(BasisSize):
    """Those that were used. Too few people in some fold stood behind the `merged` columns and classes."""

    merged: tuple[str, ...] = ()
    rare_classes: tuple[str, ...] = ()


class Overlap(Frozen):
    """Two sites that hold about this many of the same rows."""

    sites: tuple[str, str]
    rows: float


class ValuedSite(Frozen):
    """
    Attributes:
        units: Its rows or people, without its own copies.
        copies: The rows dropped as copies.
        weight: That of each unit; below 1 if another site holds some of them too.
        errors: By replicate. Their squares add up to the value's variance.
        slope: The calibration slope of its rows under the model fitted without them, and its error.
        by_judge: Its value as each site's rows see it.
    """

    units: int
    copies: int
    weight: float
    value: float
    errors: tuple[float, ...]
    slope: tuple[float, float] | None = None
    by_judge: dict[str, float] = Field(default_factory=dict)


class RowValues(RoundRecord):
    """
    Attributes:
        penalty: The ridge penalty at which the held-out loss is least, and the path ends.
        unexplained: How far the sites' own values miss their total, as a share of their size.
        corrected: The sites that misreported, and whose values come from their masked sums instead.
    """

    kind: Literal["row-values"] = "row-values"
    sites: dict[str, ValuedSite]
    overlaps: tuple[Overlap, ...]
    folds: int
    penalty: float
    unexplained: float | None = None
    corrected: tuple[str, ...] = ()
    inputs: ValuedInputs | None = None
