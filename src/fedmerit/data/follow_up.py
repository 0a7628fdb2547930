"""Each row's time to the event, from the columns that hold it, and signs that it is not what it seems."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.special import chdtrc
from fedmerit.data.agreeing.summaries import TimeFault
from fedmerit.data.agreeing.summarising import category_counts, read_times
from fedmerit.data.evaluation import number_column
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import Table
from fedmerit.data.settings import time_columns

_UNEVEN_SHARES, _BY_CHANCE, _FEWEST = 0.1, 1e-4, 5


def with_times(table: Table, time: str, start: str | None, entry: str | None) -> Table:
    """With lengths of follow-up in `time` and `entry`. Several columns of times become that one."""
    names = [time] if name_key(time) in table.columns else time_columns(time)
    if start is not None:
        table = _days_since(table, start, [*(("--time", own) for own in names), ("--entry", entry)])
    if len(names) == 1:
        return table
    each = [read_times(table, name) for name in names]
    if len(units := {table.columns[name_key(name)].unit for name in names} - {""}) > 1:
        raise InputError(
            f"{table.where}: the columns of --time have different units, {listed(sorted(units))}. "
            "Convert one with --scale."
        )
    first = reduce(lambda found, own: np.where(np.isnan(found), own, found), each)
    joined = replace(number_column(time, first), unit=max(units, default=""))
    return reduce(Table.without, names, table).with_column(joined)


def _days_since(table: Table, start: str, named: Iterable[tuple[str, str | None]]) -> Table:
    first = table.values(table.require(start, "--start"), as_dates=True)
    for option, name in named:
        if name is not None:
            column = table.require(name, option)
            days = table.values(column, True, f". With --start, {option} takes a date") - first
            if (days < 0).any():
                problem = f"is before the date in {quoted(start)} ({(days < 0).sum():,} such rows)."
                table.refuse(column, days < 0, f"{problem} Correct it, or name it with --missing.")
            table = table.with_column(number_column(column.name, days))
    return table


def timed_rows(table: Table, time: str, entry: str | None = None) -> Table:
    """Those with a time. One that ends as it enters was never at risk."""
    known = np.isfinite(times := read_times(table, time))
    if entry is not None:
        entries = read_times(table, entry, "--entry")
        if (late := entries > times).any():
            problem = (
                f"is later than the row's {quoted(time)} ({late.sum():,} such rows). Correct it."
            )
            table.refuse(table.columns[name_key(entry)], late, problem)
        known &= (entries < times) | (entries == 0)
    if not known.any():
        raise InputError(
            f"{table.where}, column {quoted(time)}: no labelled row has a time. Fill the column in, "
            "or leave this site out."
        )
    return table.take(np.flatnonzero(known))


def _lacks_by_class(whole: Table, kept: Table, label: str, least: int) -> bool:
    """Whether the rows that are not `kept` come from some classes far more than from others."""
    before, after = (category_counts(own.require(label, "--label")) for own in (whole, kept))
    rows = np.array(
        [(count, count - after[key]) for key, count in before.items() if count >= least]
    )
    if len(rows) < 2 or not least <= rows[:, 1].sum() < rows[:, 0].sum():
        return False
    shares, overall = rows[:, 1] / rows[:, 0], rows[:, 1].sum() / rows[:, 0].sum()
    chi_square = rows[:, 0] @ np.square(shares - overall) / (overall * (1 - overall))
    return bool(np.ptp(shares) > _UNEVEN_SHARES and chdtrc(len(rows) - 1, chi_square) < _BY_CHANCE)


def time_faults(
    table: Table, kept: Table, time: str, label: str, least: int
) -> Iterator[TimeFault]:
    """From the rows before their times were joined, and those that are `kept` for having one."""
    if len(kept) < len(table) and _lacks_by_class(table, kept, label, least):
        yield "by-class"
    if name_key(time) in table.columns:
        return
    column, least = table.require(label, "--label"), max(least, _FEWEST)
    classes = np.unique(column.keys, return_inverse=True)[1][column.codes]

    def is_of_one_class(rows: np.ndarray) -> bool:
        return bool(np.bincount(classes[rows]).max() >= 0.95 * rows.sum())

    columns = (table.columns[name_key(name)] for name in time_columns(time))
    each = (np.fmax(own.stored_numbers, own.days)[own.codes] for own in columns)
    for first, later in pairwise(each):
        if np.count_nonzero((first == 0) & (later > 0)) >= least:
            yield "zeros"
        # The last contact comes before a death, and must not take its place.
        is_passed_over = np.count_nonzero((later > first) & (first != 0)) >= least
        if (
            is_passed_over
            and is_of_one_class(np.isfinite(later))
            and not is_of_one_class(np.isfinite(first))
        ):
            yield "order"
