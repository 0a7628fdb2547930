"""What the ledger holds of the Aumann-Shapley value."""

from typing import Literal

from pydantic import Field

from fedmerit.core.frozen import Frozen
from fedmerit.models.training.records import BasisSize, RoundRecord

# The share of their size by which the sites' own values may miss their total.
MOST_UNEXPLAINED = 1e-3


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
        copies: The rows dropped as exact copies.
        near_copies, design_effect: As in `Copies`.
        weight: That of each unit; below 1 if another site holds some of them too, or for the design effect.
        value: As it was measured, before it is held against a typical row's.
        errors: By replicate. Their squares add up to the value's variance.
        slope: The calibration slope of its rows under the model fitted without them, and its error.
        bend, agreement, scatter, leverage, strength: As in `Fit`.
        need: Its share of what the validation file needs, over its share of the rows.
        by_judge: Its value as each site's rows see it.
        cells: A sketch of its rows as they are written, by which a later run finds them again.
    """

    units: int
    copies: int
    weight: float
    value: float
    errors: tuple[float, ...]
    slope: tuple[float, float] | None = None
    by_judge: dict[str, float] = Field(default_factory=dict)
    near_copies: int = 0
    design_effect: float = 1
    bend: tuple[float, float] | None = None
    agreement: tuple[float, float] | None = None
    scatter: tuple[float, float] | None = None
    leverage: float | None = None
    strength: float = 1
    need: float = 1
    cells: tuple[int, ...] = ()

    @property
    def counted(self) -> float:
        return self.units * self.weight


class FileRows(Frozen):
    """The validation file beside the sites.

    Attributes:
        distance: The squared Mahalanobis distance of its mean inputs from theirs, less what chance gives.
        columns: Those in which it differs most.
    """

    slope: tuple[float, float] | None = None
    distance: float = 0
    distance_error: float = 0
    columns: tuple[str, ...] = ()


class Kind(Frozen):
    """Rows with a `level` of a column, or a number `above` or `below` a bound.

    Attributes:
        worth: That of one more of them, over that of an average row.
    """

    column: str
    level: str | None = None
    above: float | None = None
    below: float | None = None
    is_date: bool = False
    share: float = 0
    worth: float = 1


class RowValues(RoundRecord):
    """
    Attributes:
        penalty: The ridge penalty at which the held-out loss is least, and the path ends.
        unexplained: How far the sites' own values miss their total, as a share of their size.
        corrected: The sites that misreported, and whose values come from their masked sums instead.
        sketched: The `sketched_columns`.
        is_noised: Whether the values come from noised sums. The sites' errors are then independent.
    """

    kind: Literal["row-values"] = "row-values"
    sites: dict[str, ValuedSite]
    overlaps: tuple[Overlap, ...]
    folds: int
    penalty: float
    unexplained: float | None = None
    corrected: tuple[str, ...] = ()
    inputs: ValuedInputs | None = None
    file: FileRows | None = None
    kinds: tuple[Kind, ...] = ()
    sketched: int = 0
    is_noised: bool = False
