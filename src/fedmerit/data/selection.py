"""Which of a table's rows a study uses, and the columns that it computes from the others."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy.special import chdtrc

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.summarising import category_counts, read_times
from fedmerit.data.evaluation import Evaluation, number_column
from fedmerit.data.expressions.grammar import condition, later_than, text_values
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import Table
from fedmerit.data.settings import time_columns

_UNEVEN_SHARES, _BY_CHANCE = 0.1, 1e-4


class Selection(Frozen):
    """By the options of the same names. `derived` are expressions, such as log(dose)."""

    where: str | None = None
    holdout_after: str | None = None
    start: str | None = None
    entry: str | None = None
    derived: tuple[str, ...] = ()


def truth_of(table: Table, where: str, each_alone: bool = False) -> np.ndarray:
    source, tree = condition("--where", where)
    return Evaluation(source, table, each_alone).of(tree)


def eligible(table: Table, where: str, each_alone: bool = False) -> np.ndarray:
    """A row for which the filter is unknown does not meet it."""
    return np.asarray(truth_of(table, where, each_alone) == 1)


def matched_values(table: Table, where: str | None) -> tuple[int, ...]:
    if not where:
        return ()
    source, tree = condition("--where", where)
    among = Evaluation(source, table).among
    return tuple(own.start for name, own in text_values(tree) if (among(name, (own,)) == 1).any())


def are_later(table: Table, holdout_after: str) -> np.ndarray:
    source, tree = later_than(holdout_after)
    return np.asarray(Evaluation(source, table).of(tree) == 1)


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


def lacks_by_class(whole: Table, kept: Table, label: str, least: int) -> bool:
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
