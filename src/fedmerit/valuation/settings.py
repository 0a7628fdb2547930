"""How a study values its sites, and the views of a measure's history that it may ask for.

The views are those of Berdoz et al. 2021, sections 4.2 and 5.1.
"""

from contextlib import suppress
from typing import Literal, get_args

import numpy as np
from pydantic import field_validator

from fedmerit.core import limits
from fedmerit.core.errors import quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, Need, Several, option
from fedmerit.data.scoring.tasks import Metric
from fedmerit.valuation.measures import MEASURES

Normalisation = Literal["l2", "softmax", "minmax", "standard"]
NORMALISATIONS: tuple[Normalisation, ...] = get_args(Normalisation)
# The authors' factors, rescaled to true mean losses.
_SOFTMAX_FACTOR, _CUMULATIVE_SOFTMAX_FACTOR = 250.0, 6.3


def view(
    history: np.ndarray,
    cumulative: bool = False,
    smooth: str | None = None,
    normalise: Normalisation | None = None,
    temperature: float | None = None,
) -> np.ndarray:
    """Sum `[rounds, sites]`, then smooth, then normalise across sites. NaN where that is undefined."""
    values = history.cumsum(axis=0) if cumulative else history
    if smooth is not None:
        values = _smoothed(values, *_parse_smoothing(smooth))
    if normalise is not None:
        usual = _CUMULATIVE_SOFTMAX_FACTOR if cumulative else _SOFTMAX_FACTOR
        values = _normalised(values, normalise, temperature or usual)
    return values


def _parse_smoothing(text: str) -> tuple[str, float]:
    kind, _, amount = text.partition(":")
    with suppress(ValueError):
        if kind == "mean" and int(amount) >= 1:
            return kind, float(amount)
        if kind == "exponential" and 0 < float(amount) <= 1:
            return kind, float(amount)
    raise ValueError(
        f"{text!r} is not a filter. Use mean:5 (a window of rounds) or exponential:0.3 "
        "(the weight of the newest round, up to 1)."
    )


def _smoothed(values: np.ndarray, kind: str, amount: float) -> np.ndarray:
    smoothed = values.astype(float)
    for index in range(1, len(values)):
        if kind == "mean":
            smoothed[index] = values[max(0, index + 1 - int(amount)) : index + 1].mean(axis=0)
        else:
            smoothed[index] = amount * values[index] + (1 - amount) * smoothed[index - 1]
    return smoothed


def _normalised(values: np.ndarray, kind: Normalisation, factor: float) -> np.ndarray:
    def across(statistic: str) -> np.ndarray:
        return getattr(np, statistic)(values, axis=1, keepdims=True)

    if kind == "softmax":
        top = np.exp(factor * (values - across("max")))
        bottom = top.sum(axis=1, keepdims=True)
    elif kind == "l2":
        top, bottom = values, np.linalg.norm(values, axis=1, keepdims=True)
    elif kind == "minmax":
        top, bottom = values - across("min"), across("ptp")
    else:
        top, bottom = values - across("mean"), across("std")
    return top / np.where(bottom > 1e-14, bottom, np.nan)


class ContributionSettings(Frozen):
    # fmt: off
    measure: Names = option(
        (), "Contribution", "NAME",
        "A measure that `fedmerit methods` lists, or none. The first is paid on. "
        "Default: aumann-shapley, shapley and loo; among peers, the per-round forms of the last two.",
        title="Measure of merit", labels={**MEASURES, "none": "None"},
        hint="By default the Aumann-Shapley value, with two others beside it.")
    utility: Metric | None = option(
        None, "Contribution", "NAME",
        "auroc, loss, accuracy, r2 or concordance. Default: auroc; r2 for regression; concordance for cox.",
        title="Score")
    evaluations: int | None = option(
        None, "Contribution", "N",
        "The most coalitions for a Shapley measure. Default: chosen from their cost.",
        ge=1, le=limits.COALITIONS)
    estimator: Literal[
        "auto", "exact", "regression", "permutation", "gtg", "group-testing", "gradient-path"
    ] = option(
        "auto", "Contribution", "NAME",
        "For Shapley values: auto, exact, regression, permutation, gtg, group-testing or "
        "gradient-path.")
    owner: Several = option(
        (), "Contribution", "SITE=OWNER", "Value the sites of one owner as a single player.",
        needs=(Need.HORIZONTAL, Need.COALITION_MODELS),
        rules_out={Need.SINGLE_SITES: "makes one player of an owner's sites"}, title="Owners",
        hint="Value the sites of one owner as a single player, such as north=Trust A.")
    baseline: Literal["previous", "initial"] = option(
        "previous", "Contribution", "NAME",
        "The empty coalition: the previous round's model (chance, when retraining) "
        "or the initial model.",
        needs=(Need.HORIZONTAL,), rules_out={Need.PREVIOUS_MODEL: "initial starts from the first one"})
    cumulative: bool = option(
        False, "Contribution", "", "Show each measure's history as a running sum.")
    smooth: str | None = option(
        None, "Contribution", "FILTER", "Smooth the shown history: mean:5 or exponential:0.3.")
    normalise: Normalisation | None = option(
        None, "Contribution", "NAME",
        "Normalise the shown history across sites: l2, softmax, minmax or standard.")
    temperature: float | None = option(
        None, "Contribution", "FACTOR", "The softmax factor. Default: 250, or 6.3 if cumulative.",
        gt=0, le=1e12)
    advice: Names = option(
        (), "Contribution", "A,B",
        "Sites that share their summary statistics and get advice, or all. "
        "A real site must also allow it.",
        needs=(Need.HORIZONTAL, Need.SITE_STATISTICS, Need.EXACT_STATISTICS), title="Advice to sites")
    # fmt: on

    @field_validator("measure")
    @classmethod
    def _known_measures(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in (*MEASURES, "none"):
                remedy = suggestion(name, MEASURES)
                raise ValueError(f"no measure is called {quoted(name)}. {remedy}")
        if "none" in names and len(set(names)) > 1:
            raise ValueError("'none' cannot be combined with a measure.")
        return tuple(dict.fromkeys(names))

    @field_validator("smooth")
    @classmethod
    def _known_filter(cls, text: str | None) -> str | None:
        if text is not None:
            _parse_smoothing(text)
        return text
