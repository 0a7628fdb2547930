"""Whether a new table is like those that a model was trained on."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.data.encoding import Rows
from fedmerit.data.expressions.grammar import columns_of
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Schema

_OUTLANDISH = 20


def table_warnings(table: Table, schema: Schema, rows: Rows) -> Iterator[str]:
    yield from table.doubts
    if len(table.columns) == 1 and (np.diff(table.lines) > 1).any():
        yield "Blank lines are no rows. In a file of one column, write a missing value as NA."
    if absent := [feature.name for feature in schema.inputs if feature.key not in table.columns]:
        yield f"The columns {listed(absent)} are absent, and count as missing."
    used = {feature.key for feature in schema.inputs}
    for index, category in enumerate(schema.categories):
        if category.key in used and (
            unseen := int((rows.codes[:, index] == category.codes - 1).sum())
        ):
            yield f"Column {quoted(category.name)}: {unseen:,} rows have a rare or unseen category."
    codes = np.unravel_index(rows.cells, [len(g.names) for g in schema.groupings] or [1])
    for grouping, own in zip(schema.groupings, codes, strict=False):
        if unknown := int((own >= len(grouping.values)).sum()):
            yield (
                f"Column {quoted(grouping.name)}: {unknown:,} rows have a rare, unseen or missing group, "
                "and may get no mitigation."
            )
    for index, number in enumerate(schema.numbers):
        if number.factors or number.role == "weight":
            continue
        if (column := table.columns.get(number.key)) and column.unit not in (number.unit, "", "%"):
            yield f"Column {quoted(number.name)} is in {quoted(column.unit)}. Were the training files?"
        # Only a column of 0 and 1 has the variance p(1 - p).
        is_flag = math.isclose(number.scale**2, number.mean * (1 - number.mean), rel_tol=1e-6)
        if (
            column
            and is_flag
            and (odd := column.rows_with(np.abs(column.numbers - 0.5) > 0.5)).any()
        ):
            yield f"Column {quoted(number.name)}: {odd.sum():,} rows are beyond the 0 and 1 of training."
        elif abs(np.median(rows.numbers[:, index])) > 5:
            yield f"Column {quoted(number.name)} is far from its training values. Check its units."
        elif (far := np.abs(rows.numbers[:, index]) > _OUTLANDISH).any():
            yield (
                f"Column {quoted(number.name)}: {far.sum():,} rows are over {_OUTLANDISH} standard "
                f"deviations from the training mean, the first on line {table.lines[far.argmax()]}."
            )
    present = (table.columns[f.key] for f in schema.features if f.key in table.columns)
    empty = np.all([column.missing[column.codes] for column in present] or False, axis=0)
    if empty.any():
        yield (
            f"{empty.sum():,} rows have no value in any column of the model, the first on line "
            f"{table.lines[empty.argmax()]}. Their predictions say nothing about them."
        )


def require_answers(table: Table, column: Column) -> None:
    """The 2 of a questionnaire's yes and no would count as twice yes."""
    if (
        others := column.rows_with(np.isfinite(column.numbers) & ~np.isin(column.numbers, (0, 1)))
    ).any():
        problem = "is neither yes nor no, as the training values were. Give --recode or --missing."
        table.refuse(column, others, problem)


def require_columns(table: Table, schema: Schema, renaming: Sequence[str]) -> None:
    if (table.examples and table.examples.shape) != schema.example_shape:
        wanted = f"examples of shape {schema.example_shape}" if schema.example_shape else "a table"
        raise InputError(f"{table.where}: the model takes {wanted}. Give that.")
    inputs = schema.inputs
    absent = [feature for feature in inputs if feature.key not in table.columns]
    lacking = (f for f in absent if not f.has_missing or len(absent) > len(inputs) / 2)
    needed = dict.fromkeys(
        n for f in lacking for n in columns_of(f) if name_key(n) not in table.columns
    )
    if needed:
        theirs = (
            f" If it has the names of {listed(renaming)}, give that --site." if renaming else ""
        )
        raise InputError(
            f"{table.where}: the model needs the columns {listed(needed)}. Add them, empty if "
            f"unknown. If the file has no header, give --columns.{theirs}"
        )
