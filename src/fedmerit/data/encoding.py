"""Applying the schema to a table, and what follows from the encoded rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from fedmerit.core.errors import quoted
from fedmerit.core.randomness import mixed
from fedmerit.data.agreeing.summarising import label_keys, read_times
from fedmerit.data.products import fill_products
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.examples import Examples, join_examples
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import CategoryFeature, Grouping, Schema, Target
from fedmerit.data.words import FLAGS

OTHER_REMEDIES = "; or give the column to --categorical or --drop"
FARTHEST = 1e6
_ROWS_A_BLOCK, _NO_VALUE = 5_000, np.array([np.nan])
_UNKNOWN_CLASS = (
    "is none of the model's classes: no training site had it, or too few people to name it. Correct or "
    "remove the row, or give --recode."
)
# Bins of a standardised number: fine near the mean, and coarser out to 74 deviations.
VALUE_BINS, _REACH = 1001, 5.0
VALUE_CENTRES = np.sinh(np.linspace(-_REACH, _REACH, VALUE_BINS))
# The logits at which a score may be cut. Zero, the usual threshold, is among them.
LOGIT_CUTS = np.sinh(np.arange(-200, 201) / 60)


@dataclass(frozen=True)
class Rows:
    """Model inputs.

    Attributes:
        numbers: The standardised features, then the indicators of their missing values.
        groups: Each row's cell of the sensitive columns.
        terms: Replaces a binary task's loss by a softplus(z) - b z + c sigmoid(z), `[rows, 3]`.
        folds: Each row's fold of a cross-validation.
        persons: A 64-bit hash of each row's `--person`.
        kin: Where the table has copies, a hash that they share, as do a person's rows.
        times: Each row's `--time`. Its target then says whether the event ended it.
        entries: Each row's `--entry`.
        competing: Whether a competing event ended it.
        later: Whether `--holdout-after` holds it out.
        site: Whose rows they are.
    """

    numbers: np.ndarray
    codes: np.ndarray
    targets: np.ndarray
    examples: Examples | None = None
    groups: np.ndarray | None = None
    terms: np.ndarray | None = None
    folds: np.ndarray | None = None
    persons: np.ndarray | None = None
    times: np.ndarray | None = None
    kin: np.ndarray | None = None
    entries: np.ndarray | None = None
    competing: np.ndarray | None = None
    later: np.ndarray | None = None
    site: str = ""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def outcomes(self) -> np.ndarray:
        """What a task scores against: the targets, beside any times and entries."""
        beside = [own for own in (self.times, self.entries) if own is not None]
        return np.column_stack([self.targets, *beside]) if beside else self.targets

    @property
    def cells(self) -> np.ndarray:
        return np.zeros(len(self), int) if self.groups is None else self.groups

    @property
    def people(self) -> int | None:
        return None if self.persons is None else len(np.unique(self.persons))

    def alike_in_kin(self, choices: np.ndarray) -> np.ndarray:
        """Each row's choice, such as a fold, with copies following the first of them."""
        if self.kin is None:
            return choices
        _, firsts, which = np.unique(self.kin, return_index=True, return_inverse=True)
        return choices[firsts[which]]

    def take(self, rows: np.ndarray | slice) -> "Rows":
        fields = {**vars(self), "examples": self.examples and self.examples.take(rows)}
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        for name, own in fields.items():
            if isinstance(own, np.ndarray):
                fields[name] = _taken(own, rows)
        return Rows(**fields)


def _taken(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """In the array's own order in memory, which is several times as quick as indexing."""
    if not isinstance(rows, np.ndarray) or not array.flags.forc:
        return array[rows]
    return array.take(rows, axis=0) if array.flags.c_contiguous else array.T.take(rows, axis=1).T


def join_rows(parts: Sequence[Rows]) -> Rows:
    def joined(name: str) -> Any:
        arrays = [own for part in parts if (own := getattr(part, name)) is not None]
        return np.concatenate(arrays) if arrays else None

    datasets = [part.examples for part in parts if part.examples]
    examples = join_examples(datasets) if datasets else None
    names = "numbers", "codes", "targets", "persons", "times", "entries", "competing"
    arrays = {name: joined(name) for name in names}
    kin = joined("kin") if all(part.kin is not None for part in parts) else None
    return Rows(**arrays, groups=joined("cells"), examples=examples, kin=kin)


@np.errstate(over="ignore")  # Cells that no row uses were not checked for size.
def _numbers(table: Table, schema: Schema) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each input's value at the distinct cells, and each row's cell."""
    standards, indicators, nowhere = [], [], np.zeros(len(table), np.int8)
    for feature in schema.numbers:
        values, cells, factor = _NO_VALUE, nowhere, 1
        if not feature.factors and (column := table.columns.get(feature.key)):
            if feature.unit and column.unit not in ("", feature.unit):
                problem = (
                    f"is not in {quoted(feature.unit)}, as the training files are. Convert it."
                )
                table.refuse(column, ~column.blank[column.codes], problem)
            values, cells = table.cell_values(column, feature.is_date, implied=True), column.codes
            factor = _percent_factor(column, feature.in_points)
        standard = ((values if factor == 1 else values * factor) - feature.mean) / feature.scale
        limit, standard[np.isnan(standard)] = feature.limit or FARTHEST, 0
        standards.append((np.minimum(np.maximum(standard, -limit), limit), cells))
        if feature.has_missing:
            indicators.append((np.isnan(values), cells))
    return standards + indicators


def encode(table: Table, schema: Schema, labelled: bool = True, dtype: type = np.float32) -> Rows:
    numbers = _by_row(_numbers(table, schema), len(table), dtype)
    codes = _by_row(
        [_category_codes(table, own) for own in schema.categories], len(table), np.int32
    )
    targets = encode_labels(table, schema.target) if labelled else np.zeros(len(table))
    groups = group_cells(table, schema.groupings) if schema.groupings else None
    targets = targets.astype(dtype)
    fill_products(schema, numbers, codes)
    rows = Rows(
        numbers, codes, targets, table.examples, groups, persons=table.persons, later=table.later
    )
    return _followed(rows, table, schema.target) if labelled else rows


def _by_row(columns: list[tuple[np.ndarray, np.ndarray]], rows: int, dtype: type) -> np.ndarray:
    """`[rows, columns]`, from each column's values and each row's place among them."""
    found: np.ndarray = np.empty((rows, len(columns)), dtype)
    # A block at a time is turned within the cache, and the whole is never held twice.
    block: np.ndarray = np.empty((len(columns), min(rows, _ROWS_A_BLOCK)), dtype)
    for start in range(0, rows, _ROWS_A_BLOCK):
        part = found[start : start + _ROWS_A_BLOCK]
        for line, (values, places) in zip(block, columns, strict=True):
            line[: len(part)] = values.take(places[start : start + _ROWS_A_BLOCK])
        part[:] = block[:, : len(part)].T
    return found


def _percent_factor(column: Column, in_points: bool) -> int:
    return 100 if in_points and column.unit == "%" else 1


def _followed(rows: Rows, table: Table, target: Target) -> Rows:
    if (time := target.time) is None:
        return rows
    entries, competing = read_times(table, time.entry, "--entry") if time.entry else None, None
    if time.competing:
        column = table.require(target.name, "--label")
        competing = np.isin(label_keys(table, column, target.numeric), time.competing.keys)[
            column.codes
        ]
    return replace(rows, times=read_times(table, time.name), entries=entries, competing=competing)


def _category_codes(table: Table, feature: CategoryFeature) -> tuple[np.ndarray, np.ndarray]:
    """That of each distinct cell, and each row's cell."""
    missing, other = len(feature.categories), len(feature.categories) + 1
    if (column := table.columns.get(feature.key)) is None:
        return np.array([missing]), np.broadcast_to(0, len(table))
    table.require_sound(column)
    codes = column.places_among(feature.categories)
    if aliased := feature.aliased:
        codes = np.where(codes < 0, [aliased.get(key, -1) for key in column.keys], codes)
    return np.where(codes < 0, np.where(column.blank, missing, other), codes), column.codes


def group_cells(table: Table, groupings: Sequence[Grouping]) -> np.ndarray:
    """Each row's cell: one combination of the sensitive columns' values."""
    codes = [_group_codes(table, grouping) for grouping in groupings]
    return np.asarray(np.ravel_multi_index(codes, [len(g.names) for g in groupings]))


def _group_codes(table: Table, grouping: Grouping) -> np.ndarray:
    rare, missing = len(grouping.values), len(grouping.values) + 1
    if (column := table.columns.get(grouping.key)) is None:
        return np.full(len(table), missing)
    if grouping.cuts:
        values = table.values(column, implied=True)
        return np.where(np.isnan(values), missing, np.searchsorted(grouping.cuts, values, "right"))
    known = {value: code for code, value in enumerate(grouping.values)}
    places = column.places_among(grouping.values)
    if all(value in FLAGS for value in known):
        meant = {FLAGS[value]: code for value, code in known.items()}
        known = {word: meant[FLAGS[word]] for word in FLAGS if FLAGS[word] in meant} | known
        places = np.array([known.get(key, -1) for key in column.keys], int)
    otherwise = np.where(column.missing | column.missing_word, missing, rare)
    return np.where(places < 0, otherwise, places)[column.codes]


def encode_labels(table: Table, target: Target) -> np.ndarray:
    column = table.require(target.name, "--label")
    if target.task == "regression":
        limit = target.limit or np.inf
        values = table.values(column) * _percent_factor(column, target.in_points)
        return ((values - target.mean) / target.scale).clip(-limit, limit)
    known = {key: index for index, group in enumerate(target.classes) for key in group.keys}
    keys = label_keys(table, column, target.numeric)
    # Where 0 is the event, any other number is a kind of censoring.
    otherwise = 0 if target.time and target.numeric and target.classes[1].keys == ("0",) else -1
    targets = np.array([known.get(key, otherwise) for key in keys])[column.codes]
    if (targets < 0).any():
        table.refuse(column, targets < 0, _UNKNOWN_CLASS)
    return targets


def bits_of(values: np.ndarray) -> np.ndarray:
    # Adding zero gives -0.0 the bits of 0.0.
    return (values.astype(np.float32) + np.float32(0)).view(np.uint32)


def input_count(schema: Schema) -> int:
    return schema.numeric_inputs + sum(feature.codes for feature in schema.categories)


def value_bins(values: np.ndarray) -> np.ndarray:
    places = (np.arcsinh(values) / _REACH + 1) * (VALUE_BINS - 1) / 2
    return places.round().clip(0, VALUE_BINS - 1).astype(int)


def missing_numbers(rows: Rows, schema: Schema) -> np.ndarray:
    """`[rows, numbers]`: where a number was filled in."""
    found = np.zeros((len(rows), len(schema.numbers)), bool)
    shown = [index for index, number in enumerate(schema.numbers) if number.has_missing]
    found[:, shown] = rows.numbers[:, len(schema.numbers) :] > 0
    return found


def missing_inputs(rows: Rows, schema: Schema) -> np.ndarray:
    """`[rows, features]`."""
    empty = rows.codes == [len(feature.categories) for feature in schema.categories]
    return np.hstack([missing_numbers(rows, schema), empty])


def is_complete(rows: Rows, schema: Schema) -> np.ndarray:
    empty = rows.codes == np.array([len(own.categories) for own in schema.categories], np.int32)
    return ~(empty.any(axis=1) | (rows.numbers[:, len(schema.numbers) :] > 0).any(axis=1))


def kernels(rows: Rows, schema: Schema, centres: np.ndarray, width: float) -> np.ndarray:
    """`[rows, kernels]`, for centres in the columns of `[inputs, kernels]`."""
    lengths = np.square(rows.numbers).sum(axis=1) + len(schema.categories)
    of_centres = np.square(centres).sum(axis=0, dtype=np.float32)
    distances = lengths[:, None] - 2 * _times(rows, schema, centres) + of_centres
    return np.exp(-distances / (2 * width), dtype=float)


def waves(rows: Rows, schema: Schema, frequencies: np.ndarray) -> np.ndarray:
    """Random Fourier features (Rahimi and Recht 2007), then a constant. The last row holds phases."""
    angles = (_times(rows, schema, frequencies[:-1]) + frequencies[-1]).astype(np.float32)
    return np.column_stack([np.cos(angles) * (2 / frequencies.shape[1]) ** 0.5, np.ones(len(rows))])


def lot(rows: Rows, together: int = 1) -> np.ndarray:
    """A uniform number from the row's hash, so that asking again changes no decision.

    Identical rows step on evenly from there, that many `together`, or a table of few distinct rows
    could not be split.
    """
    state = reduce(mixed, [*bits_of(rows.numbers).T, *rows.codes.T], np.zeros(len(rows), np.uint64))
    order, repeats = np.argsort(state, stable=True), np.zeros(len(rows))
    repeats[order] = np.arange(len(rows)) - state[order].searchsorted(state[order])
    return ((state >> np.uint64(11)) / 2.0**53 + repeats // together * (5**0.5 - 1) / 2) % 1


def _times(rows: Rows, schema: Schema, matrix: np.ndarray) -> np.ndarray:
    """The one-hot inputs times a matrix, without building them."""
    matrix = matrix.astype(np.float32)
    product, start = rows.numbers @ matrix[: schema.numeric_inputs], schema.numeric_inputs
    for codes, feature in zip(rows.codes.T, schema.categories, strict=True):
        product += matrix[start + codes]
        start += feature.codes
    return product
