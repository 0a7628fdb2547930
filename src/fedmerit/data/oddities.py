"""Finding, at a site, cells that may not mean what they are read as: stand-ins, slips and bounds."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedmerit.data.columns import Column
from fedmerit.data.summaries import Oddity
from fedmerit.data.table import Table

_FEWEST_VALUES, _MOST_ODD = 10, 3
_NINES = re.compile(r"-?(9{2,}[6-9]?|9{3,}0|([678])\2{2,}|([78])\3|9[6-8])(\.9+)?|-?9+\.9{2,}")
# Days since 1970 of the dates that databases and spreadsheets write for none.
_NO_DATES: tuple[str, ...] = (
    "0001-01-01",
    "1753-01-01",
    "1800-01-01",
    "1899-12-30",
    "1899-12-31",
    "1900-01-01",
)
_NO_DATES += ("1901-01-01", "1904-01-01", "1960-01-01", "1970-01-01", "2099-12-31", "2999-12-31")
_NO_DAYS = np.array(
    [*_NO_DATES, "4712-12-31", "9999-01-01", "9999-09-09", "9999-12-31"], "M8[D]"
).astype(float)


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
    if repeats[used].sum() < _FEWEST_VALUES:
        return
    distinct, which = np.unique(values[used], return_inverse=True)
    counts = np.bincount(which, repeats[used])
    # Odd values can shield each other, so the ordinary ones are sought first.
    low, high = 0, len(distinct)
    for _ in range(2):
        for side in (1, -1):
            own, rows = (side * distinct[low:high])[::side], counts[low:high][::side]
            apart = (
                k
                for k in range(min(_MOST_ODD, len(own) - 2), 0, -1)
                if _stands_apart(own, rows, k, side, are_dates)
            )
            taken = next(apart, 0)
            low, high = (low, high - taken) if side > 0 else (low + taken, high)
        if high - low == len(distinct):
            return
    span = distinct[high - 1] - distinct[low]
    for value in (*distinct[high:][::-1].tolist(), *distinct[:low].tolist()):
        beyond = max(value - distinct[high - 1], distinct[low] - value)
        yield (
            value,
            "stand-in" if _is_stand_in(value, are_dates) else "wild",
            bool(beyond > 2 * span),
        )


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
        return bool(
            beyond > (0.5 if abs(value) > 99 or are_dates else 2) * span
            and (repeats > 1 or abs(value) > 9)
        )
    if beyond <= 2 * span:
        return False
    shares = np.cumsum(rows[:-top]) / rows[:-top].sum()
    lower, middle, upper = rest[np.searchsorted(shares, [0.25, 0.5, 0.75])]
    is_even = (
        len(rest) >= 10
        and span <= 7 * (upper - lower)
        and rest[-1] - middle <= 2 * (middle - rest[0])
    )
    if is_even and (repeats > 1 or rows.sum() >= 30):
        return True
    return bool(beyond > (10 if upper > lower else 100) * span)


def are_wild(values: np.ndarray, are_dates: bool) -> np.ndarray:
    return np.isin(values, [value for value, _, far in outliers(values, are_dates) if far])


def of_numbers(
    table: Table, column: Column, values: np.ndarray, are_dates: bool
) -> Iterator[Oddity]:
    by_cell = np.full(len(column.cells), np.nan)
    by_cell[column.codes] = values
    for value, kind, far in outliers(by_cell, are_dates, column.counts):
        yield _oddity(table, column, values == value, kind=kind, far=far)
    if are_dates:
        return
    if (implied := column.rows_with(np.isnan(column.numbers) & ~column.blank)).any():
        bounds = implied & ~column.cells.str.contains(":").to_numpy()[column.codes]
        yield from [_oddity(table, column, bounds, kind="bound")] if bounds.any() else ()
    for value in np.unique(values[values % 1 > 0])[:_MOST_ODD] if column.may_be_ticks else ():
        yield _oddity(table, column, values == value, kind="ticks")
    if column.coding and np.isfinite(values).any():
        yield _oddity(table, column, np.isfinite(values), kind="digits").model_copy(
            update={"cell": ""}
        )


def of_categories(table: Table, column: Column) -> Iterator[Oddity]:
    """NA is Namibia among two-letter codes, and sodium among elements."""
    used = column.counts > 0
    if not column.missing[used].any():
        return
    named = column.cells.filter(used & ~column.blank)
    if (
        len(named) > 1
        and named.str.contains("^[A-Z]{2}$|^[A-Z][a-z]?$").all()
        and (named.str.len_chars() == 2).any()
    ):
        rows = (column.cells.is_in(["NA", "Na"]).to_numpy() & column.missing)[column.codes]
        is_answer = set(named.str.to_lowercase()) <= {"no", "ja", "si", "y", "n"}
        yield from (
            [_oddity(table, column, rows, kind="real-value")]
            if rows.any() and not is_answer
            else ()
        )


def _oddity(table: Table, column: Column, rows: np.ndarray, **found: Any) -> Oddity:
    first = int(np.argmax(rows))
    same = column.codes == column.codes[first]
    cell = column.cells[int(column.codes[first])][:100]
    people = None if table.persons is None else len(np.unique(table.persons[same & rows]))
    line = int(table.lines[first])
    return Oddity(cell=cell, rows=int((same & rows).sum()), people=people, line=line, **found)
