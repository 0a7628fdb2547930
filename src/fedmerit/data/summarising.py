"""Computing, at a site, the summaries from which a schema is agreed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.data.columns import Column
from fedmerit.data.persons import repeats_like_id
from fedmerit.data.spelling import DIGITS_AS_WORDS, tidy
from fedmerit.data.summaries import Categories, Classes, ColumnProfile
from fedmerit.data.table import Table

_ENOUGH_TO_JUDGE = 20


def labelled_rows(table: Table, label: str) -> Table:
    column = table.require(label, "--label")
    readable = np.isfinite(column.numbers)
    numeric = readable.any() and (readable | column.blank).all()
    if not numeric and column.gap_word.any():
        problem = (
            "may be a class or a missing value, as it is among this file's numbers. If it is missing, "
            "name it with --missing; if it is a class, empty those cells in the columns of numbers."
        )
        table.refuse(column, column.gap_word[column.codes], problem)
    unlabelled = (column.blank if numeric else column.missing)[column.codes]
    if unlabelled.all():
        raise InputError(
            f"{table.where}, column {quoted(column.name)}: no row has a label. "
            "Fill the column in, or leave this site out."
        )
    table.require_sound(column)
    doubts = _of_unlabelled_rows(table, unlabelled) if unlabelled.any() else ()
    labelled = table.take(np.flatnonzero(~unlabelled) if unlabelled.any() else slice(None))
    return replace(labelled, doubts=(*table.doubts, *doubts))


def _of_unlabelled_rows(table: Table, unlabelled: np.ndarray) -> tuple[str, ...]:
    """Forms that repeat, as in REDCap, put their values on rows of their own."""
    filled = {own.name: ~own.blank[own.codes] for own in table.columns.values()}
    lost = [
        n
        for n, rows in filled.items()
        if rows.sum() >= _ENOUGH_TO_JUDGE / 2 and not rows[~unlabelled].any()
    ]
    if not lost:
        return ()
    return (
        f"Only rows without a label have values in {listed(lost)}, so those are not used. If a person has "
        f"several rows, export one row for each {quoted(next(iter(filled)))}.",
    )


def profile_column(column: Column) -> ColumnProfile:
    filled = (column.counts > 0) & ~column.blank
    is_number = filled & np.isfinite(column.numbers)
    numbers = np.unique(column.numbers[is_number])
    # Only a column without a repeat can count the rows.
    steps = np.diff(column.numbers[column.codes]) if len(numbers) == len(column.codes) else ()
    return ColumnProfile(
        name=column.name,
        filled=int(column.counts[filled].sum()),
        distinct=len(numbers) + int((filled & ~is_number).sum()),
        numbers=int(column.counts[is_number].sum()),
        distinct_numbers=len(numbers),
        dates=int(column.counts[filled & np.isfinite(column.days)].sum()),
        whole=bool((numbers == np.round(numbers)).all()),
        counts_rows=bool(
            len(steps) >= _ENOUGH_TO_JUDGE and np.min(steps) > 0 and np.median(steps) == 1
        ),
        unit=column.unit,
        are_codes=column.coding == "codes",
        repeats_like_id=repeats_like_id(column),
        in_words=len(numbers) <= 2
        and any(column.cells[int(i)].removesuffix(".").isalpha() for i in is_number.nonzero()[0]),
    )


def people_by_key(table: Table, column: Column, keys: Sequence[str]) -> dict[str, int]:
    """Those who have a row with each key, where `keys` has that of each distinct cell."""
    names, which = np.unique(keys, return_inverse=True)
    if table.persons is None:
        counts = np.bincount(which, column.counts, len(names))
    else:
        owners = np.unique(table.persons, return_inverse=True)[1]
        counts = np.bincount(
            np.unique(which[column.codes] + len(names) * owners) % len(names), None, len(names)
        )
    return dict(zip(names.tolist(), counts.astype(int).tolist(), strict=True))


def category_counts(column: Column) -> Counter[str]:
    counts: Counter[str] = Counter()
    for cell in np.flatnonzero((column.counts > 0) & ~column.missing & ~column.gap_word):
        counts[column.keys[cell]] += int(column.counts[cell])
    return counts


def categories(table: Table, column: Column, min_count: int) -> Categories:
    counts = category_counts(column)
    cells = column.cells.to_list()
    common = set(compress(cells, (column.counts >= min_count) & ~column.blank))
    people = counts if table.persons is None else people_by_key(table, column, column.keys)
    named = {key: count for key, count in sorted(counts.items()) if people[key] >= min_count}
    if _mostly_unique(counts):
        named = {}
    if len(named) > limits.CATEGORIES:
        raise InputError(
            f"{table.where}, column {quoted(column.name)}: it has {len(named):,} categories, and "
            f"the limit is {limits.CATEGORIES:,}. Leave it out with --drop, or raise --min-count."
        )
    by_count = np.flatnonzero(column.counts)
    by_count = by_count[np.argsort(column.counts[by_count], stable=True)].tolist()
    return Categories(
        counts=named,
        rare=counts.total() - sum(named.values()),
        filled=counts.total(),
        spellings={column.keys[c]: tidy(cells[c]) for c in by_count if column.keys[c] in named},
        merges_case=len(set(map(str.casefold, common))) < len(common),
    )


def label_keys(table: Table, column: Column, numeric: bool) -> list[str]:
    """The class key of each distinct cell; numbers and yes/no words are keyed by their value."""
    if numeric:
        table.values(column)
    return class_keys(column, numeric)


def class_keys(column: Column, numeric: bool) -> list[str]:
    if not numeric:
        return [DIGITS_AS_WORDS.get(key, key) for key in column.keys]
    return [f"{number + 0.0:.15g}" for number in column.numbers]


def classes(table: Table, column: Column, numeric: bool) -> Classes:
    keys = label_keys(table, column, numeric)
    counts: Counter[str] = Counter()
    spellings = {}
    for cell in np.argsort(column.counts, stable=True).tolist():
        if column.counts[cell]:
            counts[keys[cell]] += int(column.counts[cell])
            spellings[keys[cell]] = column.cells[cell]
    if len(counts) > limits.CLASSES or _mostly_unique(counts):
        raise InputError(
            f"{table.where}, column {quoted(column.name)}: the label has {len(counts):,} different "
            f"values in {len(table):,} rows, too many to be classes (the limit is {limits.CLASSES}, "
            "and two rows a class). Check --label, or give --task regression for a number."
        )
    return Classes(counts=dict(sorted(counts.items())), spellings=spellings)


def _mostly_unique(counts: Counter[str]) -> bool:
    return counts.total() >= _ENOUGH_TO_JUDGE and len(counts) > counts.total() / 2
