"""Which rows of a site's table are one record: exact copies, near-copies and a person's rows.

It reads the cells as they are written, so that merging a rare level later changes nothing.
"""

import hashlib
import zlib
from dataclasses import dataclass

import numpy as np

from fedmerit.core.files import csv_bytes
from fedmerit.data.agreeing.summarising import read_times
from fedmerit.data.copies.exact import find_originals
from fedmerit.data.copies.near import NearCopies, first_linked
from fedmerit.data.encoding import Rows, bits_of, encode_labels
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Schema

# A few exact repeats flatter no score.
_NEGLIGIBLE = 0.02
_FEWEST_ROWS, _FEW_COLUMNS, _MOST_COLUMNS, _MOST_CLASSES = 64, 8, 64, 8


@dataclass(frozen=True)
class Copies:
    """
    Attributes:
        kin: As in `Rows`. None if hardly a row is a copy.
        lines: `[copies, 2]`, the line of each and that of the first like it. They never leave the site.
        near: How many fewer rows, or people, there are once near-copies count as one.
        design_effect: How many of the rest count as one, where copies are too blurred to pick out.
    """

    kin: np.ndarray | None = None
    lines: tuple[tuple[int, int], ...] = ()
    near: int = 0
    design_effect: float = 1.0

    def as_csv(self) -> bytes:
        return csv_bytes(("line", "repeats_line"), self.lines)


def written_inputs(table: Table, schema: Schema) -> Rows:
    """Without labels. A cell gives the same number in any file, whatever the other rows hold."""
    numbers = [own for own in schema.numbers if own.key in table.columns]
    categories = [table.columns[own.key] for own in schema.categories if own.key in table.columns]
    values = np.empty((len(numbers), len(table)))
    codes = np.empty((len(categories), len(table)), np.uint32)
    for line, own in zip(values, numbers, strict=True):
        found = table.cell_values(column := table.columns[own.key], own.is_date, implied=True)
        # A missing number is a value like any other, and NaN has many forms.
        line[:] = np.where(np.isnan(found), np.inf, found).take(column.codes)
    for hashed, column in zip(codes, categories, strict=True):
        hashes = np.array([zlib.crc32(key.encode(errors="replace")) for key in column.keys])
        hashed[:] = np.where(column.missing, 0, hashes).astype(np.uint32).take(column.codes)
    return Rows(values.T, codes.T, np.zeros(len(table)))


def find_copies(table: Table, schema: Schema) -> Copies:
    if not schema.features or (len(table) < _FEWEST_ROWS and _all_differ(table, schema)):
        return Copies()
    inputs, time = written_inputs(table, schema), schema.target.time
    labels, times = (
        encode_labels(table, schema.target),
        read_times(table, time.name) if time else None,
    )
    column = table.require(schema.target.name, "--label")
    # A standardised label would give another order with every other set of sites.
    written = labels if schema.target.classes else table.values(column)
    rows = Rows(inputs.numbers, inputs.codes, written, times=times)
    originals, each = find_originals(rows, rates_all=False), np.arange(len(rows))
    hashes = np.zeros(len(rows), np.uint64)
    hashes[originals.places] = originals.hashes
    links = [np.array([each, originals.sources])[:, each != originals.sources]]
    # Honest repeats say nothing on near-copies, and a person's rows are known to be alike.
    compared = originals.distinct
    if table.persons is not None:
        compared = compared[np.sort(np.unique(table.persons[compared], return_index=True)[1])]
    has_classes = bool(schema.target.classes)
    # The trials of `auto` would each search the same rows.
    key = hashlib.sha256(hashes[compared].tobytes() + bytes([has_classes])).digest()
    if key not in table.searches:
        table.searches[key] = _near_copies(rows, compared, has_classes)
    firsts, effect = table.searches[key]
    links.append(np.array([compared, compared[firsts]])[:, compared != compared[firsts]])
    if not (near := links[1].shape[1]) and links[0].shape[1] <= _NEGLIGIBLE * len(rows):
        return Copies(None, tuple(map(tuple, table.lines[links[0]].T.tolist())), 0, effect)
    sources = first_linked(np.hstack(links), len(rows))
    lines = table.lines[np.array([each, sources])[:, each != sources]].T.tolist()
    if table.persons is not None:
        _, starts, which = np.unique(table.persons, return_index=True, return_inverse=True)
        sources = first_linked(np.hstack([*links, [each, starts[which]]]), len(rows))
        hashes[originals.places] = table.persons[originals.places]
    # The greatest hash names each set, whatever the order of the rows.
    names = np.zeros(len(rows), np.uint64)
    np.maximum.at(names, sources, hashes)
    return Copies(names[sources], tuple(map(tuple, lines)), near, effect)


def _all_differ(table: Table, schema: Schema) -> bool:
    """A quick proof from the first few numbers, for a table too small to show near-copies."""
    rows: list[tuple[int, ...]] = [()] * len(table)
    for own in (own for own in schema.numbers[:_FEW_COLUMNS] if own.key in table.columns):
        values = table.values(table.columns[own.key], own.is_date, implied=True)
        bits = bits_of(np.fmin(values, np.inf)).tolist()
        rows = [(*row, bit) for row, bit in zip(rows, bits, strict=True)]
        if len(set(rows)) == len(rows):
            return True
    return False


def _near_copies(rows: Rows, order: np.ndarray, has_classes: bool) -> tuple[np.ndarray, float]:
    """Among the rows in that `order`."""
    columns, targets = [*rows.codes.T, *rows.numbers.T], rows.targets[order]
    if len(order) < _FEWEST_ROWS or not columns:
        return np.arange(len(order)), 1.0
    varied = np.argsort([-len(np.unique(own[order[:1000]])) for own in columns], stable=True)
    chosen, labels = np.sort(varied[:_MOST_COLUMNS]), targets[:, None]
    if has_classes:
        classes = np.argsort(-np.bincount(targets.astype(int), minlength=2), stable=True)
        labels = labels == classes[1:_MOST_CLASSES]
    labels = labels if rows.times is None else np.column_stack([labels, rows.times[order]])
    is_number, same = chosen >= rows.codes.shape[1], targets if has_classes else None
    finite = [_finite(columns[place], order) for place in chosen]
    return NearCopies(finite, order, is_number, labels, same).find()


def _finite(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """With the missing ones well below those of the rows in that `order`."""
    if (is_known := np.isfinite(values)).all():
        return values
    if not len(known := values[order[is_known[order]]]):
        return np.zeros(len(values))
    return np.where(is_known, values, known.min() - 2 * known.std() - 1e-9)
