"""A private site's rows. Whether one is used, and on which side, depends on that row alone.

With `--person` it depends on that person's rows alone, and whatever is counted counts people.
"""

from dataclasses import replace

import numpy as np

from fedmerit.core.randomness import mixed
from fedmerit.data import encoding
from fedmerit.data.encoding import Rows, encode, is_complete
from fedmerit.data.reading.table import Table
from fedmerit.data.reading.values import read_each_number
from fedmerit.data.schema import NumberFeature, Target
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import ColumnProfile, Profile
from fedmerit.data.summarising import class_keys
from fedmerit.federation.messages import Preparation


def profile(table: Table) -> Profile:
    """The names in the header, with every count at zero."""
    nothing = dict.fromkeys(("filled", "distinct", "numbers", "distinct_numbers", "dates"), 0)
    return Profile(
        file=table.file,
        sha256="",
        reading=table.reading,
        doubts=(),
        rows=0,
        unlabelled=0,
        columns={
            key: ColumnProfile.model_validate(
                {"name": column.name, "whole": False, "counts_rows": False, "unit": "", **nothing}
            )
            for key, column in table.columns.items()
        },
        example_shape=table.examples.shape if table.examples else None,
        example_is_integer=bool(table.examples and table.examples.is_integer),
    )


def labelled(table: Table, label: str | None) -> Table:
    """The rows that are summarised: one for each person, if there are people."""
    column = table.columns[name_key(label or "")]
    table = table.take(np.flatnonzero(~column.missing[column.codes]))
    return table if table.persons is None else table.take(one_each(table.persons))


def one_each(persons: np.ndarray) -> np.ndarray:
    """The place of one row of each person. It goes by their hash, as a first visit is not typical."""
    people, counts = np.unique(persons, return_counts=True)
    turns = (mixed(people, 1) % counts.astype(np.uint64)).astype(int)
    return np.argsort(persons, stable=True)[np.cumsum(counts) - counts + turns]


def cell_counts(table: Table, columns: tuple[str, ...]) -> np.ndarray:
    """As `CountCells` lays them out. A word such as "no" or "F" counts as a word."""
    counts = [len(table)]
    for key in columns:
        if (column := table.columns.get(key)) is None:
            counts += [0, 0, 0]
            continue
        is_number = np.isfinite(column.numbers) & column.cells.str.contains(r"\d").to_numpy()
        is_date = np.isfinite(column.days) & ~is_number
        kinds = is_number, is_date, ~(is_number | is_date | column.blank)
        counts += [column.counts[cells].sum() for cells in kinds]
    return np.array(counts, float)


def usable_rows(
    site: str, table: Table, request: Preparation, dtype: type
) -> tuple[Rows, np.ndarray]:
    """The encoded rows, and the last three of `CountRows`. What cannot be read is a gap."""
    schema, columns = request.agreed.model_copy(update={"groupings": ()}), dict(table.columns)
    unreadable = np.zeros(len(table), bool)
    for feature in (feature for feature in schema.numbers if feature.key in columns):
        column, values = columns[feature.key], _values(table, feature)
        unreadable |= (np.isnan(values) & ~column.blank)[column.codes]
        columns[feature.key] = replace(column, numbers=values, days=values, blank=np.isnan(values))
    known, unknown = _labels(table, schema.target)
    units = np.arange(len(table)) if table.persons is None else table.persons
    table = replace(table, columns=columns).take(np.flatnonzero(known))
    # Rows that `held_out` hashes alike must be alike, and it hashes single precision.
    rows = encode(table, schema)
    rows = replace(
        rows, numbers=rows.numbers.astype(dtype), targets=rows.targets.astype(dtype), site=site
    )
    used = units[known]
    if request.complete_cases:
        complete = is_complete(rows, schema)
        rows, used = rows.take(complete), used[complete]
    unused = np.setdiff1d(units, used)
    strange = np.isin(unused, units[unknown]).sum()
    others = [len(unused) - strange, strange, len(np.unique(units[unreadable & known]))]
    return rows, np.array(others, float)


def held_out(rows: Rows, share: float, by_example: bool) -> np.ndarray:
    """By each row's hash. An even split would let one row move many others between the two sides."""
    if rows.persons is not None:
        return (mixed(rows.persons, 0) >> np.uint64(11)) / 2.0**53 < share
    whole = replace(rows, numbers=np.column_stack([rows.numbers, rows.targets]))
    if by_example and rows.examples is not None and share:
        whole = replace(whole, codes=np.column_stack([rows.codes, rows.examples.hashes()]))
    return encoding.lot(whole) < share


def _values(table: Table, feature: NumberFeature) -> np.ndarray:
    column = table.columns[feature.key]
    if feature.is_date:
        return column.days
    if not feature.unit:
        return column.numbers
    units = read_each_number(column.cells.str.to_lowercase())[1]
    return np.where(np.isin(units, ["", feature.unit]), column.numbers, np.nan)


def _labels(table: Table, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The rows with a label that the schema knows, and those with another."""
    column = table.require(target.name, "--label")
    gap = column.blank if target.numeric else column.missing
    if target.task == "regression":
        known = np.isfinite(column.numbers)
    else:
        classes = {key for group in target.classes for key in group.keys}
        known = np.array([key in classes for key in class_keys(column, target.numeric)], bool)
    return (known & ~gap)[column.codes], (~known & ~gap)[column.codes]
