"""What validating the finished model found, as the ledger holds it."""

from typing import Any, Literal

from pydantic import Field

from fedmerit.data.scoring.tasks import Metric
from fedmerit.models.training.records import Record, RoundRecord

# Figures by name. One that the rows do not define is None.
Figures = dict[str, float | None]
Stage = Literal["leave-site-out", "refit", "without-harmful", "with-all-sites"]


class Calibration(Record):
    """Of the delivered model on the held-out rows. A numeric label is in its own units.

    Attributes:
        absent: Why it was not measured. The other fields are then empty.
        time: That by which a survival model's risks are checked.
        classes: Each class against the rest, where there are several.
        edges, bins: Totals by predicted value, as `statistics.bin_sums` gives them.
    """

    kind: Literal["calibration"] = "calibration"
    absent: str = ""
    rows: int = 0
    time: float | None = None
    overall: Figures = Field(default_factory=dict)
    classes: dict[str, Figures] = Field(default_factory=dict)
    sites: dict[str, Figures] = Field(default_factory=dict)
    edges: tuple[float, ...] = ()
    bins: tuple[tuple[float, ...], ...] = ()


class External(Record):
    """Each site's figures, on all its rows, under the model trained without it."""

    kind: Literal["external"] = "external"
    sites: dict[str, Figures]


class FurtherRound(RoundRecord):
    """A round of a training after the run's own. The last holds the family's `summary`.

    `model` is as in `Round`, where the run's scores may come from this training.
    """

    kind: Literal["further-round"] = "further-round"
    stage: Stage
    is_last: bool
    summary: dict[str, Any] | None = None
    model: dict[str, dict[Metric, float]] = Field(default_factory=dict)
