"""Applying the schema to a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedmerit.core.errors import quoted
from fedmerit.data.columns import places_among
from fedmerit.data.examples import Examples, join_examples
from fedmerit.data.follow_up import read_times
from fedmerit.data.groups import group_cells
from fedmerit.data.schema import CategoryFeature, Schema, Target
from fedmerit.data.summarising import label_keys
from fedmerit.data.table import Table

OTHER_REMEDIES = "; or give the column to --categorical or --drop"
FARTHEST = 1e6
_UNKNOWN_CLASS = (
    "is a class that no site has or, with --epsilon, one that is too rare to name or not in the "
    "--validation file. Correct or remove the row, or give a validation file that has the class."
)


@dataclass(frozen=True)
class Rows:
    """Model inputs.

    Attributes:
        numbers: The standardised features, then their gap indicators.
        groups: Each row's cell of the sensitive columns.
        terms: Replaces a binary task's loss by a softplus(z) - b z + c sigmoid(z), `[rows, 3]`.
        folds: Each row's fold of a cross-validation.
        persons: A 64-bit hash of each row's `--person`.
        times: Each row's `--time`. Its target then says whether the event ended it.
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
    site: str = ""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def outcomes(self) -> np.ndarray:
        """What a task scores against: the targets, beside any times."""
        return self.targets if self.times is None else np.column_stack([self.targets, self.times])

    @property
    def cells(self) -> np.ndarray:
        return np.zeros(len(self), int) if self.groups is None else self.groups

    @property
    def people(self) -> int | None:
        return None if self.persons is None else len(np.unique(self.persons))

    def take(self, rows: np.ndarray | slice) -> "Rows":
        arrays: dict[str, Any] = {
            name: own[rows] for name, own in vars(self).items() if isinstance(own, np.ndarray)
        }
        return replace(self, **arrays, examples=self.examples and self.examples.take(rows))


def join_rows(parts: Sequence[Rows]) -> Rows:
    examples = [part.examples for part in parts if part.examples]
    persons = [part.persons for part in parts if part.persons is not None]
    times = [part.times for part in parts if part.times is not None]
    return Rows(
        np.concatenate([part.numbers for part in parts]),
        np.concatenate([part.codes for part in parts]),
        np.concatenate([part.targets for part in parts]),
        join_examples(examples) if examples else None,
        np.concatenate([part.cells for part in parts]),
        persons=np.concatenate(persons) if persons else None,
        times=np.concatenate(times) if times else None,
    )


def encode(table: Table, schema: Schema, labelled: bool = True, dtype: type = np.float32) -> Rows:
    numbers: np.ndarray = np.zeros((schema.numeric_inputs, len(table)), dtype)
    indicator = len(schema.numbers)
    for index, feature in enumerate(schema.numbers):
        values, cells = np.array([np.nan]), np.zeros(len(table), np.int32)
        if feature.key in table.columns:
            column = table.columns[feature.key]
            if feature.unit and column.unit not in ("", feature.unit):
                problem = (
                    f"is not in {quoted(feature.unit)}, as the training files are. Convert it."
                )
                table.refuse(column, ~column.blank[column.codes], problem)
            values, cells = table.cell_values(column, feature.is_date, implied=True), column.codes
        with np.errstate(over="ignore"):  # Cells that no row uses were not checked for size.
            standard = np.nan_to_num((values - feature.mean) / feature.scale)
        numbers[index] = standard.clip(-(limit := feature.limit or FARTHEST), limit).take(cells)
        if feature.has_gaps:
            numbers[indicator] = np.isnan(values).take(cells)
            indicator += 1
    codes = np.zeros((len(table), len(schema.categories)), np.int32)
    for index, category in enumerate(schema.categories):
        codes[:, index] = _codes(table, category)
    targets = encode_labels(table, schema.target) if labelled else np.zeros(len(table))
    groups = group_cells(table, schema.groupings) if schema.groupings else None
    times = read_times(table, schema.target.time.name) if labelled and schema.target.time else None
    return Rows(
        np.ascontiguousarray(numbers.T),
        codes,
        targets.astype(dtype),
        table.examples,
        groups,
        persons=table.persons,
        times=times,
    )


def _codes(table: Table, feature: CategoryFeature) -> np.ndarray | int:
    gap, other = len(feature.categories), len(feature.categories) + 1
    if feature.key not in table.columns:
        return gap
    column = table.columns[feature.key]
    table.require_sound(column)
    codes = places_among(column, feature.categories)
    return np.where(codes < 0, np.where(column.blank, gap, other), codes)[column.codes]


def encode_labels(table: Table, target: Target) -> np.ndarray:
    column = table.require(target.name, "--label")
    if target.task == "regression":
        limit = target.limit or np.inf
        return ((table.values(column) - target.mean) / target.scale).clip(-limit, limit)
    known = {key: index for index, group in enumerate(target.classes) for key in group.keys}
    keys = label_keys(table, column, target.numeric)
    targets = np.array([known.get(key, -1) for key in keys])[column.codes]
    if (targets < 0).any():
        table.refuse(column, targets < 0, _UNKNOWN_CLASS)
    return targets
