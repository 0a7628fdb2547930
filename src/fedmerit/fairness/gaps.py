"""Rates, gaps and their intervals, from counts `[groups, label, decision]`.

Label and decision 1 are the favourable outcome; a label 2 holds rows without one. A rate of no rows enters
no gap. Beside the built-in rates, a user can declare one (Zhang et al. 2021): a weighted sum of a group's
confusion counts over a plain sum of them.
"""

import math
import re
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from fedmerit.core.errors import quoted, suggestion

FAMILIES = ("statistical-parity", "equal-opportunity", "equalized-odds", "predictive-parity")
DECLARED = "a declared rate"
# Each criterion is the largest gap in these rates.
RATES_OF = {
    "statistical_parity": ("selection_rate",),
    "equal_opportunity": ("true_positive_rate",),
    "equalized_odds": ("true_positive_rate", "false_positive_rate"),
    "predictive_parity": ("precision",),
}
# Rows behind a rate, and in a whole group, below which chance dominates.
SMALL, SMALL_GROUP = 30, 50
_CELLS = ("TN", "FP", "FN", "TP")
_TERM = re.compile(r"(?:(\d+\.?\d*|\.\d+)\*?)?(TN|FP|FN|TP|N)")

Pair = tuple[np.ndarray, np.ndarray]


def canonical(text: str) -> str:
    """
    >>> canonical("(0.2 fp + fn) / n"), canonical("equalized-odds")
    ('(0.2*FP+FN)/N', 'equalized-odds')
    """
    if text in FAMILIES:
        return text
    if "/" not in text:
        raise ValueError(
            f"{quoted(text)} is not known. {suggestion(text, FAMILIES)} Or declare a rate, such as "
            "FN/(FN+TN)."
        )
    return "/".join(map(_written, weights(text)))


def kind(criterion: str) -> str:
    return criterion if criterion in FAMILIES else DECLARED


def result_key(criterion: str) -> str:
    return criterion.replace("-", "_")


@cache
def weights(rate: str) -> Pair:
    """Of the numerator and the denominator, each `[label, decision]`."""
    above, _, below = "".join(rate.upper().split()).partition("/")
    numerator, denominator = _sum(above, rate), _sum(below, rate)
    if not np.isin(denominator, (0, 1)).all() or (numerator > denominator).any():
        raise ValueError(
            f"{quoted(rate)} is no share from 0 to 1. Below the line, add plain counts; above it, give "
            "those counts weights of at most 1, as in (FN+0.2*FP)/N."
        )
    if not np.ptp(numerator[denominator > 0]):
        raise ValueError(f"{quoted(rate)} is the same for every group. Declare another rate.")
    if not np.any([np.diff(numerator), np.diff(denominator)]):
        raise ValueError(f"{quoted(rate)} does not depend on the decisions. Declare another rate.")
    return numerator, denominator


def _sum(text: str, rate: str) -> np.ndarray:
    inner = text[1:-1] if text.startswith("(") and text.endswith(")") else text
    terms = [_TERM.fullmatch(part) for part in inner.split("+")]
    if not all(terms) or (len(terms) > 1 and inner == text):
        raise ValueError(
            f"{quoted(rate)} cannot be read. Write a sum of TP, FP, FN, TN or N over another, each in "
            "brackets, such as (FN+0.2*FP)/N."
        )
    found = np.zeros(4)
    for term in filter(None, terms):
        found += float(term[1] or 1) * np.array([term[2] in (cell, "N") for cell in _CELLS])
    return found.reshape(2, 2)


def _written(own: np.ndarray) -> str:
    if (own == 1).all():
        return "N"
    terms = [
        cell if weight == 1 else f"{np.format_float_positional(weight)}*{cell}"
        for weight, cell in zip(own.ravel(), _CELLS, strict=True)
        if weight
    ]
    return terms[0] if len(terms) == 1 else f"({'+'.join(terms)})"


def fractions(counts: np.ndarray) -> dict[str, Pair]:
    """Each rate's numerator and denominator, by group."""
    selected = counts[..., 1].sum(axis=-1)
    return {
        "selection_rate": (selected, counts.sum(axis=(-2, -1))),
        "true_positive_rate": (counts[..., 1, 1], counts[..., 1, :].sum(axis=-1)),
        "false_positive_rate": (counts[..., 0, 1], counts[..., 0, :].sum(axis=-1)),
        "precision": (counts[..., 1, 1], counts[..., :2, 1].sum(axis=-1)),
    }


def rates_of(criterion: str) -> tuple[str, ...]:
    return RATES_OF.get(criterion, (criterion,))


def fraction(counts: np.ndarray, name: str) -> Pair:
    """Of a built-in rate, or a declared one. Wilson's interval is conservative for weighted counts."""
    if name in (built_in := fractions(counts)):
        return built_in[name]
    hits, rows = ((counts[..., :2, :] * own).sum(axis=(-2, -1)) for own in weights(name))
    return hits, rows


def rate(counts: np.ndarray, name: str) -> np.ndarray:
    hits, rows = fraction(counts, name)
    return hits / np.where(rows > 0, rows, np.nan)


def gap(counts: np.ndarray, criterion: str, least_rows: int = 1) -> float | None:
    """The highest rate less the lowest; None unless two groups have each of the criterion's rates."""
    parts = _defined(counts, criterion, least_rows)
    return max(float(np.ptp(hits / rows)) for hits, rows in parts) if parts else None


def gap_interval(counts: np.ndarray, criterion: str, family: int = 1) -> list[float] | None:
    """From Newcombe's interval for each pair of groups, widened to hold for all pairs at once.

    `family` is the number of such gaps that it must hold for together.
    """
    if not (parts := _defined(counts, criterion)):
        return None
    z = quantile(family * sum(math.comb(len(rows), 2) for _, rows in parts))
    ends = [differences(hits, rows, z) for hits, rows in parts]
    return [max(0.0, *(widest(pair[side]) for pair in ends)) for side in (0, 1)]


def verdict(interval: list[float] | None, tolerance: float) -> str:
    """
    >>> [verdict(interval, 0.02) for interval in ([0, 0.02], [0.01, 0.03], [0.03, 0.05])]
    ['met', 'inconclusive', 'not met']
    """
    if interval is None or interval[0] <= tolerance < interval[1]:
        return "inconclusive"
    return "met" if interval[1] <= tolerance else "not met"


def differences(hits: np.ndarray, rows: np.ndarray, z: float) -> Pair:
    """The lower and upper ends for rate i less rate j."""
    rates = hits / rows
    low, high = wilson(hits, rows, z)
    below = np.hypot((rates - low)[:, None], high - rates)
    return rates[:, None] - rates - below, rates[:, None] - rates + below.T


def wilson(hits: np.ndarray, rows: np.ndarray, z: float) -> Pair:
    half = z * np.sqrt(hits * (rows - hits) / rows + z * z / 4)
    return (hits + z * z / 2 - half) / (rows + z * z), (hits + z * z / 2 + half) / (rows + z * z)


def impact(counts: np.ndarray) -> float | None:
    """The lowest selection rate over the highest."""
    for hits, rows in _defined(counts, "statistical_parity"):
        return float((hits / rows).min() / (hits / rows).max()) if hits.any() else None
    return None


def impact_interval(counts: np.ndarray, family: int = 1) -> list[float] | None:
    """The same method on the log of each pair's ratio (Donner and Zou 2012)."""
    if impact(counts) is None:
        return None
    ((hits, rows),) = _defined(counts, "statistical_parity")
    low, high = wilson(hits, rows, quantile(family * math.comb(len(rows), 2)))
    # A rate of zero is taken as a limit.
    logs, low, high = np.log((hits / rows).clip(1e-99)), np.log(low.clip(1e-200)), np.log(high)
    low = np.where(hits > 0, low, 2 * logs)
    below, middle = np.hypot((logs - low)[:, None], high - logs), logs[:, None] - logs
    ends = -widest(below - middle), -widest(-middle - below.T)
    return [round(math.exp(min(0, end)), 15) for end in ends]


def extremes(counts: np.ndarray, criterion: str) -> tuple[str, int, int] | None:
    """The rate that sets the gap, and its highest and lowest group."""
    if gap(counts, criterion) is None:
        return None
    rates = {name: rate(counts, name) for name in rates_of(criterion)}
    name = max(rates, key=lambda name: np.nanmax(rates[name]) - np.nanmin(rates[name]))
    order = np.argsort(rates[name], stable=True)[: np.isfinite(rates[name]).sum()]
    return name, int(order[-1]), int(order[0])


def signed_gap(counts: np.ndarray, name: str, high: int, low: int) -> float | None:
    rates = rate(counts, name)
    return None if np.isnan(found := rates[high] - rates[low]) else float(found)


def _defined(counts: np.ndarray, criterion: str, least: int = 1) -> list[Pair]:
    parts = (fraction(counts, name) for name in rates_of(criterion))
    kept = [(hits[rows >= least], rows[rows >= least]) for hits, rows in parts]
    return kept if all(len(rows) > 1 for _, rows in kept) else []


def widest(pairs: np.ndarray) -> float:
    """Of values `[groups, groups]`, the largest for two different groups."""
    return float(pairs[~np.eye(len(pairs), dtype=bool)].max())


def quantile(comparisons: int) -> float:
    """For 95% intervals that hold together, by Bonferroni's rule."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


@dataclass(frozen=True)
class Bounds:
    """Rounded counts, and the least and the most that they can truly be."""

    counts: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def span(self, criterion: str) -> list[float] | None:
        """The least and the most that the gap can be, among the groups with reported rows."""
        if criterion == "disparate_impact":
            if impact(self.counts) is None:
                return None
            low, high = self._rates("selection_rate")
            return [float(low.min() / high.max()), float(min(1, high.min() / low.max()))]
        if gap(self.counts, criterion) is None:
            return None
        rates = [self._rates(name) for name in rates_of(criterion)]
        return [
            max(0.0, *(float(low.max() - high.min()) for low, high in rates)),
            max(widest(high[:, None] - low) for low, high in rates),
        ]

    def widened(
        self, criterion: str, value: float | None, interval: list[float] | None
    ) -> list[float] | None:
        """An interval for chance, with each end moved out as far as rounding can move the value."""
        if value is None or interval is None or (span := self.span(criterion)) is None:
            return interval
        return [
            max(0.0, interval[0] - (value - span[0])),
            min(1.0, interval[1] + (span[1] - value)),
        ]

    def _rates(self, name: str) -> Pair:
        seen = fraction(self.counts, name)[1] > 0
        few, least = fraction(self.low[seen], name)
        many, most = fraction(self.high[seen], name)
        return few / (few + most - many), many / (many + least - few)
