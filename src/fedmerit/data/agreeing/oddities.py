"""The cells of a site's column that may not mean what they are read as."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from fedmerit.data.agreeing.summaries import Oddity
from fedmerit.data.harmonising import name_words
from fedmerit.data.reading.columns import Column, distinct_values
from fedmerit.data.reading.table import Table
from fedmerit.data.words import MEASUREMENTS, NO_DATES, UNKNOWN_CODES

_FEWEST_VALUES, _MOST_ODD, _FEW_ANSWERS, _FEWEST_CODED = 10, 3, 8, 5
_NINES = re.compile(r"-?(9{2,}[6-9]?|9{3,}0|([678])\2{2,}|([78])\3|9[6-8])(\.9+)?|-?9+\.9{2,}")
_NO_DAYS = np.array(sorted(NO_DATES), "M8[D]").astype(float)


def outliers(
    values: np.ndarray, are_dates: bool = False, repeats: np.ndarray | None = None
) -> Iterator[tuple[float, str, bool]]:
    """Each value that stands apart from all the rest, its kind, and whether it would flatten them.

    `repeats` says how many rows hold each value, if not one.

    >>> list(outliers(np.array([*range(150, 190), 999, 17500.0])))
    [(17500.0, 'wild', True), (999.0, 'stand-in', True)]
    """
    repeats = np.ones(len(values), int) if repeats is None else repeats
    used = np.isfinite(values) & (repeats > 0)
    if _are_close(values[used], are_dates) or repeats[used].sum() < _FEWEST_VALUES:
        return
    distinct, which = np.unique(values[used], return_inverse=True)
    counts = np.bincount(which, repeats[used])
    # Odd values can shield each other, so the ordinary ones are sought first.
    low, high = 0, len(distinct)
    for _ in range(2):
        for side in (1, -1):
            own, rows = (side * distinct[low:high])[::side], counts[low:high][::side]
            tops = range(min(_MOST_ODD, len(own) - 2), 0, -1)
            taken = next((top for top in tops if _stands_apart(own, rows, top, side, are_dates)), 0)
            low, high = (low, high - taken) if side > 0 else (low + taken, high)
        if high - low == len(distinct):
            return
    span = distinct[high - 1] - distinct[low]
    for value in (*distinct[high:][::-1].tolist(), *distinct[:low].tolist()):
        beyond = max(value - distinct[high - 1], distinct[low] - value)
        kind = "stand-in" if _is_stand_in(value, are_dates) else "wild"
        yield value, kind, bool(beyond > 2 * span)


def _are_close(values: np.ndarray, are_dates: bool) -> bool:
    """A quick proof that none stands apart: no end is a stand-in, or beyond twice the others' span."""
    if len(distinct := distinct_values(values)) <= _MOST_ODD:
        return False
    low, inner_low, inner_high, high = distinct[[0, _MOST_ODD, -1 - _MOST_ODD, -1]].tolist()
    if high - inner_high > 2 * (inner_high - low) or inner_low - low > 2 * (high - inner_low):
        return False
    return not (_is_stand_in(low, are_dates) or _is_stand_in(high, are_dates))


def _is_stand_in(value: float, is_date: bool) -> bool:
    if is_date:
        return np.floor(value) in _NO_DAYS
    return value in (-1, -7, -8, -9, 9) or bool(_NINES.fullmatch(f"{value:.15g}"))


def _stands_apart(own: np.ndarray, rows: np.ndarray, top: int, side: int, are_dates: bool) -> bool:
    """Whether the `top` largest of these sorted values do. Skewed columns have honest extremes."""
    rest, value, repeats = own[:-top], own[-top], rows[-top]
    beyond, span = value - rest[-1], rest[-1] - rest[0]
    if (beyond <= span / 2 and rest[-1] > 0) or 2 * rows[-top:].sum() > rows.sum():
        return False
    if all(_is_stand_in(side * one, are_dates) for one in own[-top:]):
        if not are_dates and side < 0 and rest[-1] <= 0 < value:
            return bool(value > 9 or (repeats > 1 and len(rest) > 10 and beyond > 1))
        spans = 0.5 if abs(value) > 99 or are_dates else 2
        return bool(beyond > spans * span and (repeats > 1 or abs(value) > 9))
    if beyond <= 2 * span:
        return False
    shares = np.cumsum(rows[:-top]) / rows[:-top].sum()
    lower, middle, upper = rest[np.searchsorted(shares, [0.25, 0.5, 0.75])]
    is_even = span <= 7 * (upper - lower) and rest[-1] - middle <= 2 * (middle - rest[0])
    if is_even and len(rest) >= 10 and (repeats > 1 or rows.sum() >= 30):
        return True
    return bool(beyond > (10 if upper > lower else 100) * span)


def are_wild(values: np.ndarray, are_dates: bool) -> np.ndarray:
    return np.isin(values, [value for value, _, far in outliers(values, are_dates) if far])


def of_numbers(
    table: Table, column: Column, by_cell: np.ndarray, values: np.ndarray, are_dates: bool
) -> Iterator[Oddity]:
    """With the values of the distinct cells, and of the rows."""
    by_cell = np.where(column.counts > 0, by_cell, np.nan)
    if odd := list(outliers(by_cell, are_dates, column.counts)):
        rest = values[np.isfinite(values) & ~np.isin(values, [own[0] for own in odd])]
        is_sparse = bool(np.ptp(rest) > 10 and not np.ptp(np.quantile(rest, [0.25, 0.75])))
        for value, kind, far in odd:
            yield _oddity(table, column, values == value, kind=kind, far=far, is_sparse=is_sparse)
    if are_dates:
        return
    for value in _codes_among(column, by_cell) - {own[0] for own in odd}:
        yield _oddity(table, column, values == value, kind="stand-in")
    if not column.is_regular:
        implied = column.rows_with(np.isnan(column.stored_numbers) & ~column.blank)
        bounds = implied & ~column.cells.str.contains(":").to_numpy()[column.codes]
        if bounds.any():
            yield _oddity(table, column, bounds, kind="bound")
    for value in np.unique(values[values % 1 > 0])[:_MOST_ODD] if column.may_be_ticks else ():
        yield _oddity(table, column, values == value, kind="ticks")
    if column.coding and np.isfinite(values).any():
        first = _oddity(table, column, np.isfinite(values), kind="digits")
        yield first.model_copy(update={"cell": ""})


@lru_cache(maxsize=2**13)
def _is_measurement(name: str) -> bool:
    return bool(MEASUREMENTS & {*name_words(name)})


def _codes_among(column: Column, by_cell: np.ndarray) -> set[float]:
    """Stand-ins that lie near the rest: a survey's -9 or 8 beside its few answers, and a measurement of 0."""
    used, is_measured = np.isfinite(by_cell), _is_measurement(column.name) and 0 in by_cell
    if np.count_nonzero(used) > _FEW_ANSWERS and not is_measured:
        return set()
    values, which = np.unique(by_cell[used], return_inverse=True)
    rows = dict(zip(values.tolist(), np.bincount(which, column.counts[used]).tolist(), strict=True))
    rest = sorted(rows.keys() - UNKNOWN_CODES - {-1})
    if len(rest) > _FEW_ANSWERS:
        # The gap above it is far wider than the steps between real values.
        is_apart = rest[0] == 0 and rest[1] > (rest[len(rest) // 2] - rest[1]) / 2
        codes = {0.0} if is_measured and is_apart else set()
    elif rest == [0, 1]:
        codes = rows.keys() - {0, 1}
    else:
        is_scale = len(rest) > 1 and rest == list(range(1, len(rest) + 1)) and len(rest) <= 5
        codes = {
            code for code in rows.keys() - {*rest} if is_scale and not -2 < code < len(rest) + 3
        }
    most = sum(rows.values()) / (2 if codes == {0} else 4)
    return {code for code in codes if _FEWEST_CODED <= rows[code] < most}


def of_categories(table: Table, column: Column) -> Iterator[Oddity]:
    """NA is Namibia among two-letter codes, and sodium among elements."""
    used = column.counts > 0
    if not column.missing[used].any():
        return
    named = column.cells.filter(used & ~column.blank)
    are_short = len(named) > 1 and named.str.contains("^[A-Z][A-Za-z]?$").all()
    are_answers = named.str.to_lowercase().is_in(["no", "ja", "si", "y", "n"]).all()
    if are_short and (named.str.len_chars() == 2).any() and not are_answers:
        rows = column.rows_with(column.cells.is_in(["NA", "Na"]).to_numpy() & column.missing)
        if rows.any():
            yield _oddity(table, column, rows, kind="real-value")


def _oddity(table: Table, column: Column, rows: np.ndarray, **found: Any) -> Oddity:
    first = int(np.argmax(rows))
    same = rows & (column.codes == column.codes[first])
    cell, line = column.cells[int(column.codes[first])][:100], int(table.lines[first])
    people = None if table.persons is None else len(np.unique(table.persons[same]))
    return Oddity(cell=cell, rows=int(same.sum()), people=people, line=line, **found)
