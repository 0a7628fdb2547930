"""What `--fair` can name: a built-in criterion, or a rate that the user declares (Zhang et al. 2021).

A rate is a weighted sum of a group's confusion counts over a plain sum of them. Weights are
`[label, decision]`, with the favourable outcome second.

Rates, gaps and their intervals, from counts `[groups, label, decision]`.

Label and decision 1 are the favourable outcome; a label 2 holds rows without one.
A rate of no rows is NaN, and enters no gap.

Looking at the cells by one sensitive column, or by several at once.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from statistics import NormalDist
from typing import Any

import numpy as np

from fedmerit.core.errors import quoted, suggestion
from fedmerit.data.schema import Grouping

FAMILIES = ("statistical-parity", "equal-opportunity", "equalized-odds", "predictive-parity")
DECLARED = "a declared rate"
_CELLS = ("TN", "FP", "FN", "TP")
_TERM = re.compile(r"(?:(\d+\.?\d*|\.\d+)\*?)?(TN|FP|FN|TP|N)")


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
def weights(rate: str) -> tuple[np.ndarray, np.ndarray]:
    """Of the numerator and the denominator."""
    above, _, below = "".join(rate.upper().split()).partition("/")
    numerator, denominator = _sum(above, rate), _sum(below, rate)
    if not np.isin(denominator, (0, 1)).all() or (numerator > denominator).any():
        raise ValueError(
            f"{quoted(rate)} is no share from 0 to 1. Below the line, add plain counts; above it, give "
            "those counts weights of at most 1, as in (FN+0.2*FP)/N."
        )
    if not np.ptp(numerator[denominator > 0]):
        raise ValueError(f"{quoted(rate)} is the same for every group. Declare another rate.")
    changes = (np.diff(numerator), np.diff(denominator))
    if not np.any(changes):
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
        f"{np.format_float_positional(weight)}*" * bool(weight != 1) + cell
        for weight, cell in zip(own.ravel(), _CELLS, strict=True)
        if weight
    ]
    return terms[0] if len(terms) == 1 else f"({'+'.join(terms)})"


# Each criterion is the largest gap in these rates.
RATES_OF = {
    "statistical_parity": ("selection_rate",),
    "equal_opportunity": ("true_positive_rate",),
    "equalized_odds": ("true_positive_rate", "false_positive_rate"),
    "predictive_parity": ("precision",),
}
# Rows behind a rate, and in a whole group, below which chance dominates.
SMALL, SMALL_GROUP = 30, 50


def fractions(counts: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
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


def fraction(counts: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Of a built-in rate, or a declared one. Wilson's interval is conservative for weighted counts."""
    if name in (built_in := fractions(counts)):
        return built_in[name]
    hits, rows = ((counts[..., :2, :] * own).sum(axis=(-2, -1)) for own in weights(name))
    return hits, rows


def rate(hits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return hits / np.where(rows > 0, rows, np.nan)


def gap(counts: np.ndarray, criterion: str, least_rows: int = 1) -> float | None:
    """The highest rate less the lowest; None unless two groups have each of the criterion's rates."""
    parts = _defined(counts, criterion, least_rows)
    return max(float(np.ptp(hits / rows)) for hits, rows in parts) if parts else None


def gap_interval(counts: np.ndarray, criterion: str, family: int = 1) -> list[float] | None:
    """From Newcombe's interval for each pair of groups, widened to hold for all pairs at once.

    `family` is the number of such gaps that it must hold for together.
    """
    if not (parts := _defined(counts, criterion, 1)):
        return None
    z = quantile(family * sum(math.comb(len(rows), 2) for _, rows in parts))
    ends = [differences(hits, rows, z) for hits, rows in parts]
    return [max(0.0, *(float(np.nanmax(pair[side])) for pair in ends)) for side in (0, 1)]


def verdict(interval: list[float] | None, tolerance: float) -> str:
    """
    >>> [verdict(interval, 0.02) for interval in ([0, 0.02], [0.01, 0.03], [0.03, 0.05])]
    ['met', 'inconclusive', 'not met']
    """
    if interval is None or interval[0] <= tolerance < interval[1]:
        return "inconclusive"
    return "met" if interval[1] <= tolerance else "not met"


def differences(hits: np.ndarray, rows: np.ndarray, z: float) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper ends for rate i less rate j, with NaN on the diagonal."""
    rates = hits / rows
    low, high = wilson(hits, rows, z)
    below = np.hypot((rates - low)[:, None], high - rates)
    middle = np.where(np.eye(len(rows), dtype=bool), np.nan, rates[:, None] - rates)
    return middle - below, middle + below.T


def wilson(hits: np.ndarray, rows: np.ndarray, z: float) -> tuple[np.ndarray, np.ndarray]:
    half = z * np.sqrt(hits * (rows - hits) / rows + z * z / 4)
    return (hits + z * z / 2 - half) / (rows + z * z), (hits + z * z / 2 + half) / (rows + z * z)


def impact(counts: np.ndarray) -> float | None:
    """The lowest selection rate over the highest."""
    for hits, rows in _defined(counts, "statistical_parity", 1):
        return float((hits / rows).min() / (hits / rows).max()) if hits.any() else None
    return None


def impact_interval(counts: np.ndarray, family: int = 1) -> list[float] | None:
    """The same method on the log of each pair's ratio (Donner and Zou 2012)."""
    if impact(counts) is None:
        return None
    ((hits, rows),) = _defined(counts, "statistical_parity", 1)
    low, high = wilson(hits, rows, quantile(family * math.comb(len(rows), 2)))
    # A rate of zero is taken as a limit.
    logs, low, high = np.log((hits / rows).clip(1e-99)), np.log(low.clip(1e-200)), np.log(high)
    low = np.where(hits > 0, low, 2 * logs)
    below, middle = np.hypot((logs - low)[:, None], high - logs), logs[:, None] - logs
    pairs = ~np.eye(len(rows), dtype=bool)
    ends = (middle - below)[pairs].min(), (middle + below.T)[pairs].min()
    return [round(math.exp(min(0, end)), 15) for end in ends]


def extremes(counts: np.ndarray, criterion: str) -> tuple[str, int, int] | None:
    """The rate that sets the gap, and its highest and lowest group."""
    if gap(counts, criterion) is None:
        return None
    rates = {name: rate(*fraction(counts, name)) for name in rates_of(criterion)}
    name = max(rates, key=lambda name: np.nanmax(rates[name]) - np.nanmin(rates[name]))
    order = np.argsort(rates[name], stable=True)[: np.isfinite(rates[name]).sum()]
    return name, int(order[-1]), int(order[0])


def signed_gap(counts: np.ndarray, name: str, high: int, low: int) -> float | None:
    rates = rate(*fraction(counts, name))
    return None if np.isnan(found := rates[high] - rates[low]) else float(found)


def _defined(counts: np.ndarray, criterion: str, least: int) -> list[tuple[np.ndarray, np.ndarray]]:
    parts = (fraction(counts, name) for name in rates_of(criterion))
    kept = [(hits[rows >= least], rows[rows >= least]) for hits, rows in parts]
    return kept if all(len(rows) > 1 for _, rows in kept) else []


def quantile(comparisons: int) -> float:
    """For 95% intervals that hold together, by Bonferroni's rule."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


@dataclass(frozen=True)
class View:
    """`kept` holds the places of its columns among all the groupings."""

    groupings: Sequence[Grouping]
    kept: tuple[int, ...]
    favourable: int

    @property
    def name(self) -> str:
        return " & ".join(self.groupings[place].name for place in self.kept)

    @property
    def groups(self) -> list[str]:
        return [
            " & ".join(names) for names in product(*(self.groupings[p].names for p in self.kept))
        ]

    @property
    def compared(self) -> np.ndarray:
        return np.array(
            [all(own) for own in product(*(self.groupings[p].compared for p in self.kept))]
        )

    def totals(self, cells: Any) -> np.ndarray:
        """`[groups, entries]`, from any sums by cell."""
        sizes = [len(grouping.names) for grouping in self.groupings]
        others = tuple(place for place in range(len(sizes)) if place not in self.kept)
        found = np.reshape(cells, (*sizes, -1)).sum(axis=others)
        return found.reshape(-1, found.shape[-1])

    def counts(self, cells: Any) -> np.ndarray:
        """By group, label and decision, with the favourable outcome second."""
        found = self.totals(cells)
        found = found.reshape(len(found), -1, 2)
        return found if self.favourable else found[:, [1, 0, 2][: found.shape[1]], ::-1]

    def compared_counts(self, cells: Any) -> np.ndarray:
        return self.counts(cells) * self.compared[:, None, None]


def views(groupings: Sequence[Grouping], favourable: int) -> Iterator[View]:
    """Each column, and then each intersection. The last crosses them all."""
    for size in range(1, len(groupings) + 1):
        for kept in combinations(range(len(groupings)), size):
            yield View(groupings, kept, favourable)
