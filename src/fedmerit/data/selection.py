"""Which of a table's rows a study uses, and the columns that it computes from the others."""

import numpy as np

from fedmerit.core.frozen import Frozen
from fedmerit.data.evaluation import Evaluation
from fedmerit.data.expressions.grammar import condition, later_than, text_values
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
