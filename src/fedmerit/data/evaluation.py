"""Computing a checked tree on a table. A condition gives 1, 0, or NaN where a cell is missing."""

from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl

from fedmerit.core import limits
from fedmerit.core.errors import ContentError, InputError, quoted, suggestion
from fedmerit.data.expressions import grammar
from fedmerit.data.expressions.syntax import Node, Source, names_in
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.table import Table
from fedmerit.data.words import FLAGS

_OPERATORS: dict[str, np.ufunc] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power},
    **{"==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal},
    **{">": np.greater, ">=": np.greater_equal},
}


@dataclass(frozen=True)
class Evaluation:
    """Where cells are `each_alone`, as in a private study, none of them causes an error."""

    source: Source
    table: Table
    each_alone: bool = False

    def of(self, node: Node) -> np.ndarray:
        """A number for each row."""
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._values(node), len(self.table))

    def _values(self, node: Node, as_dates: bool | None = None) -> np.ndarray:
        if node.kind == "name":
            return self._numbers(node, as_dates)
        if not node.parts:
            return np.array(float(node.text) if node.kind == "number" else grammar.day_of(node))
        if grammar.is_condition(node):
            return self._truth(node)
        parts = list(map(self._values, node.parts))
        if node.kind == "call":
            return grammar.FUNCTIONS.get(grammar.function_of(node), np.positive)(parts[0])
        return -parts[0] if len(parts) == 1 else reduce(_OPERATORS[node.text], parts)

    def _truth(self, node: Node) -> np.ndarray:
        if node.kind == "call":
            column = self._column(node.parts[0])
            return 1.0 * _is_missing(column, self.each_alone)[column.codes]
        if node.text == "not":
            return 1 - self._truth(node.parts[0])
        if node.text in ("and", "or"):
            parts, decisive = np.broadcast_arrays(*map(self._truth, node.parts)), node.text == "or"
            return np.where(np.equal(parts, decisive).any(axis=0), decisive, np.mean(parts, axis=0))
        if matched := grammar.matching(node):
            found = self.among(*matched)
            return 1 - found if node.text == "!=" else found
        if node.text in ("==", "!=") and all(part.kind == "name" for part in node.parts):
            # The second may be a value that lacks its quotes.
            self._column(node.parts[1])
        kinds = {part.kind for part in node.parts}
        as_dates = True if kinds & {"date", "text"} else False if "number" in kinds else None
        left, right = (self._values(part, as_dates) for part in node.parts)
        # A time of day belongs to its date.
        left, right = (np.floor(left), np.floor(right)) if as_dates else (left, right)
        return np.where(np.isnan(left + right), np.nan, _OPERATORS[node.text](left, right))

    def among(self, name: Node, values: tuple[Node, ...]) -> np.ndarray:
        column, texts = self._column(name), [grammar.literal(value) or "" for value in values]
        days = [day for day in map(grammar.day_of, values) if day is not None]
        found = cells_among(column, texts) | np.isin(np.floor(column.days), days)
        return np.where(_is_missing(column, self.each_alone), np.nan, found)[column.codes]

    def _numbers(self, node: Node, as_dates: bool | None) -> np.ndarray:
        column = self._column(node)
        if self.each_alone:
            either = np.where(np.isnan(column.numbers), column.days, column.numbers)
            return {True: column.days, False: column.numbers, None: either}[as_dates][column.codes]
        filled = column.counts * ~column.blank
        numbers, dates = (filled @ np.isfinite(own) for own in (column.stored_numbers, column.days))
        is_dated = dates > max(numbers, filled.sum() / 2) or bool(as_dates and dates)
        if filled.any() and not numbers + dates:
            self._refuse(
                node, 'holds text, which only ==, != and in can compare, as in sex == "F".'
            )
        if filled.any() and as_dates not in (None, is_dated):
            example = (
                "dates. Compare it with one such as 2020-12-31"
                if is_dated
                else "numbers, not dates"
            )
            self._refuse(node, f"holds {example}.")
        return self.table.values(column, is_dated, implied=True)

    def _column(self, node: Node) -> Column:
        if column := self.table.columns.get(key := name_key(node.text)):
            return self.table.usable(column)
        if key in self.table.constants:
            return text_column(node.text, self.table.constants[key], len(self.table))
        hint = suggestion(node.text, (own.name for own in self.table.columns.values()))
        problem = self.source.fault(node.start, node.end, "is no column. ")
        raise ContentError(
            f"{self.table.where}: {problem}", hint, " If it is a value, put it in quotes."
        )

    def _refuse(self, node: Node, problem: str) -> None:
        raise InputError(f"{self.table.where}: {self.source.fault(node.start, node.end, problem)}")


def cells_among(column: Column, texts: list[str]) -> np.ndarray:
    """Which distinct cells are one of these values, however each is spelt."""
    texts = list(map(column.declared.spelt, texts))
    keys, numbers = set(map(category_key, texts)), []
    for text in texts:
        with suppress(ValueError):
            numbers.append(float(FLAGS.get(text.lower(), text)))
    if column.coding in ("codes", "clash"):
        return column.cells.str.to_lowercase().is_in([text.lower() for text in texts]).to_numpy()
    # Only a word can match by its spelling, and there may be a million numbers.
    words, found = np.flatnonzero(np.isnan(column.numbers)), np.isin(column.numbers, numbers)
    found[words] = [category_key(cell) in keys for cell in column.cells.gather(words)]
    return found


def _is_missing(column: Column, each_alone: bool) -> np.ndarray:
    is_measured = not each_alone and (column.is_numeric or np.isfinite(column.days).any())
    return column.blank if is_measured else column.missing | column.missing_word


def number_column(name: str, values: np.ndarray) -> Column:
    distinct, codes = np.unique(values, return_inverse=True)
    empty, no_dates = np.isnan(distinct), np.full(len(distinct), np.nan)
    cells = pl.Series(distinct, nan_to_null=True).cast(pl.String).fill_null("")
    return Column(name, codes, cells, empty, np.zeros_like(empty), empty, distinct, no_dates)


def text_column(name: str, text: str, rows: int) -> Column:
    no, nothing = np.zeros(1, bool), np.full(1, np.nan)
    return Column(name, np.zeros(rows, int), pl.Series([text]), no, no, no, nothing, nothing)


def with_derived(table: Table, expression: str) -> Table:
    """With a column of that name, such as log(dose), unless the table lacks one that it needs."""
    is_weight = expression.startswith("weight(")
    source = Source("--weights" if is_weight else "--formula", expression)
    grammar.require_number(source, tree := source.parse())
    names = names_in(tree)
    columns = [table.columns.get(name_key(own.text)) for own in names]
    if None in columns and not is_weight:
        return table
    values = Evaluation(source, table).of(tree)
    is_known = ~np.any([_is_missing(own, False)[own.codes] for own in columns if own], axis=0)
    is_wrong = ~(values > 0) if is_weight else is_known & ~(np.abs(values) < limits.MAGNITUDE)
    if is_wrong.any() and columns and columns[0]:
        problem = (
            "is no weight above zero. Correct it, or leave such rows out with --where."
            if is_weight
            else f"gives {quoted(expression)} no value ({is_wrong.sum():,} such rows). Change the formula, "
            "name the cell with --missing, or leave such rows out with --where."
        )
        table.refuse(columns[0], is_wrong, problem)
    values = np.where(np.abs(values) < limits.MAGNITUDE, values, np.nan)
    return table.with_column(number_column(expression, values))
