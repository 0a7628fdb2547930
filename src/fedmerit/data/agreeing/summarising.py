"""What a site works out from its own table: profiles, and counts of categories and classes."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.data.agreeing.summaries import Categories, Classes, ColumnProfile, Levels
from fedmerit.data.harmonising import category_key, tidy
from fedmerit.data.reading.columns import Column, distinct_values
from fedmerit.data.reading.table import Table
from fedmerit.data.words import DIGITS_AS_WORDS, FLAGS

_ENOUGH_TO_JUDGE = 20
# Without a telling name, an id has this many values, of at most so many rows each on average.
MANY_IDS, MOST_VISITS, _SORTED_IDS = 20, 20, 100
_LENGTH = (
    "--time takes the length of follow-up as a number, such as the days from entry to the event or "
    "to the last contact"
)


def labelled_rows(table: Table, label: str) -> Table:
    column = table.require(label, "--label")
    if not column.is_numeric and column.missing_word.any():
        problem = (
            "may be a class or a missing value, as it is among this file's numbers. If it is missing, "
            "name it with --missing; if it is a class, empty those cells in the columns of numbers."
        )
        table.refuse(column, column.missing_word[column.codes], problem)
    unlabelled = (column.blank if column.is_numeric else column.missing)[column.codes]
    if unlabelled.all():
        raise InputError(
            f"{table.where}, column {quoted(column.name)}: no row has a label. "
            "Fill the column in, or leave this site out."
        )
    table.require_sound(column)
    if not unlabelled.any():
        return table.take(slice(None))
    # Forms that repeat, as in REDCap, put their values on rows of their own.
    filled = {own.name: ~own.blank[own.codes] for own in table.columns.values()}
    common = (name for name, rows in filled.items() if rows.sum() >= _ENOUGH_TO_JUDGE / 2)
    if lost := [name for name in common if not filled[name][~unlabelled].any()]:
        table = table.noting(
            f"Only rows without a label have values in {listed(lost)}, so those are not used. If a "
            f"person has several rows, export one row for each {quoted(next(iter(filled)))}."
        )
    return table.take(np.flatnonzero(~unlabelled))


def read_times(table: Table, name: str, option: str = "--time") -> np.ndarray:
    """Each row's time to the event or to censoring; NaN where it is missing."""
    column = table.require(name, option)
    filled = ~column.blank[column.codes]
    if (dated := np.isfinite(column.days)[column.codes]).sum() > filled.sum() / 2:
        table.refuse(
            column, dated, "is a date. Name the date on which follow-up began with --start."
        )
    times = table.values(column, remedy=f". {_LENGTH}")
    if (negative := times < 0).any():
        problem = (
            f"is a negative time ({negative.sum():,} such cells). Correct it or, if it stands for "
            "an unknown time, name it with --missing."
        )
        table.refuse(column, negative, problem)
    return times


def profile_column(column: Column) -> ColumnProfile:
    (filled,) = ((column.counts > 0) & ~column.blank).nonzero()
    counts, values = column.counts[filled], column.numbers[filled]
    is_number, is_date = np.isfinite(values), np.isfinite(column.days[filled])
    numbers, rows = distinct_values(values[is_number]), int(counts.sum())
    others, is_whole = (
        len(filled) - np.count_nonzero(is_number),
        (numbers == np.rint(numbers)).all(),
    )
    words = (column.cells[int(cell)].removesuffix(".").isalpha() for cell in filled[is_number])
    return ColumnProfile(
        name=column.name,
        filled=rows,
        distinct=len(numbers) + others,
        numbers=int(counts @ is_number) if others else rows,
        distinct_numbers=len(numbers),
        dates=int(counts @ is_date),
        whole=bool(is_whole),
        # Only a column without a repeat can count the rows.
        counts_rows=len(numbers) == len(column.codes) and _counts_rows(column),
        unit=column.unit,
        are_codes=column.coding == "codes",
        repeats_like_id=_repeats_like_id(column, counts, rows),
        in_words=len(numbers) <= 2 and any(words),
        **declarations(column),
    )


def _counts_rows(column: Column) -> bool:
    values = column.numbers[column.codes]
    if len(values) <= _ENOUGH_TO_JUDGE or not (values[1:] > values[:-1]).all():
        return False
    return bool(np.median(np.diff(values)) == 1)


def declarations(column: Column) -> dict[str, Any]:
    """The fields of its profile that no row has a say in. Yes and no, coded 1 and 0, are a number."""
    own = column.declared
    answers = {level: FLAGS.get(category_key(level)) for level in own.levels}
    are_answers = answers and all(
        flag and own.codes.get(level, flag) == flag for level, flag in answers.items()
    )
    return {
        "label": own.label,
        "is_category": own.is_category and not are_answers,
        "problem": own.problem,
    }


def _levels(column: Column, keys: Sequence[str]) -> Levels:
    """`keys` has that of each distinct cell."""
    if not (own := column.declared).levels:
        return Levels()
    key_of = dict(zip(column.cells, keys, strict=True))
    return Levels(
        places={key_of[cell]: place for place, cell in enumerate(own.levels) if cell in key_of},
        codes={
            key_of[cell]: category_key(code) for cell, code in own.codes.items() if cell in key_of
        },
    )


def _repeats_like_id(column: Column, counts: np.ndarray, rows: int) -> bool:
    """Whether its counts alone suggest visits: as many rows for most values, or each one's in a run."""
    if len(counts) < MANY_IDS or not 1.5 <= rows / len(counts) <= MOST_VISITS:
        return False
    if (usual := np.median(counts)) < 2:
        return False
    in_runs = np.count_nonzero(np.diff(column.codes)) + 1 == np.count_nonzero(column.counts)
    return bool((counts == usual).mean() >= 0.8 or (in_runs and len(counts) >= _SORTED_IDS))


def people_by_key(table: Table, column: Column, keys: Sequence[str]) -> dict[str, int]:
    """Those who have a row with each key, where `keys` has that of each distinct cell."""
    if table.persons is None:
        rows = dict.fromkeys(sorted(keys), 0)
        for key, count in zip(keys, column.counts.tolist(), strict=True):
            rows[key] += count
        return rows
    names, which = np.unique(keys, return_inverse=True)
    owners = np.unique(table.persons, return_inverse=True)[1]
    pairs = np.unique(which[column.codes] + len(names) * owners)
    counts = np.bincount(pairs % len(names), minlength=len(names))
    return dict(zip(names.tolist(), counts.tolist(), strict=True))


def category_counts(column: Column) -> Counter[str]:
    counts: Counter[str] = Counter()
    (cells,) = ((column.counts > 0) & ~(column.missing | column.missing_word)).nonzero()
    for cell, count in zip(cells.tolist(), column.counts[cells].tolist(), strict=True):
        counts[column.keys[cell]] += count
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
        levels=_levels(column, column.keys).among(named),
    )


def class_keys(column: Column, numeric: bool) -> list[str]:
    """The class of each distinct cell; numbers and yes/no words are keyed by their value."""
    if not numeric:
        return [DIGITS_AS_WORDS.get(key, key) for key in column.keys]
    return [f"{number + 0.0:.15g}" for number in column.stored_numbers]


def label_keys(table: Table, column: Column, numeric: bool) -> list[str]:
    """As `class_keys`, but a word among numbers is refused."""
    if numeric:
        table.values(column)
    return class_keys(column, numeric)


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
    levels = _levels(column, keys).among(counts)
    return Classes(counts=dict(sorted(counts.items())), spellings=spellings, levels=levels)


def _mostly_unique(counts: Counter[str]) -> bool:
    return counts.total() >= _ENOUGH_TO_JUDGE and len(counts) > counts.total() / 2
