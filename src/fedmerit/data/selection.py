"""Which of a table's rows a study uses, and the columns that it computes from the others."""

import numpy as np

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.summarising import read_times
from fedmerit.data.evaluation import Evaluation, number_column
from fedmerit.data.expressions.grammar import condition, later_than, text_values
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import Table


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


def days_since_start(table: Table, start: str | None, time: str, entry: str | None) -> Table:
    """With the dates in `time` and `entry` turned into days since that in `start`."""
    if start is None:
        return table
    first = table.values(table.require(start, "--start"), as_dates=True)
    for option, name in (("--time", time), ("--entry", entry)):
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
