"""How a study asks for its model to be validated, and what the ledger then holds."""

from typing import Any, Literal

from pydantic import Field

from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Need, option
from fedmerit.models.training.records import Record, RoundRecord

# Figures by name. One that the rows do not define is None.
Figures = dict[str, float | None]
Stage = Literal["leave-site-out", "refit"]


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
    """A round of a training after the run's own. The last holds the family's `summary`."""

    kind: Literal["further-round"] = "further-round"
    stage: Stage
    is_last: bool
    summary: dict[str, Any] | None = None


class ValidationSettings(Frozen):
    # fmt: off
    threshold: float | None = option(
        None, "Validation", "P",
        "Predict the positive class, or with --time the event by the horizon, above this probability. It "
        "is stored with the model. Default: 0.5.",
        gt=0, lt=1,
        needs=(Need.HORIZONTAL, Need.EXACT_SCORES, Need.TWO_CLASSES),
        rules_out={Need.OWN_THRESHOLDS: "fixes that"})
    leave_site_out: bool = option(
        False, "Validation", "", "Also score each site under a model trained without it.",
        needs=(
            Need.HORIZONTAL, Need.SHARED_MODEL, Need.COALITION_MODELS, Need.FURTHER_MODELS, Need.NEW_SITES))
    refit: bool = option(
        False, "Validation", "", "Once the model is judged, fit it again on every row, and deliver that.",
        needs=(Need.HORIZONTAL, Need.SHARED_MODEL, Need.FURTHER_MODELS, Need.UNUSED_ROWS),
        rules_out={Need.REPAIRED_MODEL: "delivers a new one"})
    # fmt: on
