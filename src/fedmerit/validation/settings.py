"""How a study validates and delivers its model."""

from typing import Literal

from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Need, option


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
            Need.HORIZONTAL, Need.SHARED_MODEL, Need.COALITION_MODELS, Need.FURTHER_MODELS, Need.NEW_SITES),
        title="Test on unseen sites")
    harmful: Literal["leave-out", "keep"] = option(
        "leave-out", "Validation", "CHOICE",
        "Where the model is clearly better on the others' rows without a site: leave-out delivers that "
        "model, and stores the other too. keep trains on every site.", title="A harmful site",
        hint="One without which the model is clearly better.",
        labels={"leave-out": "Leave it out of the model", "keep": "Keep it in"})
    refit: bool = option(
        False, "Validation", "",
        "Once the model is judged, fit it again on every row, and deliver that. A glm or cox always is.",
        needs=(Need.HORIZONTAL, Need.SHARED_MODEL, Need.FURTHER_MODELS, Need.UNUSED_ROWS),
        rules_out={Need.REPAIRED_MODEL: "delivers a new one"})
    # fmt: on
