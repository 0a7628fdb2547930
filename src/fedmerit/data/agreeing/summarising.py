"""What a site works out from its own table: profiles, counts of categories and classes, and odd cells."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.data.agreeing.summaries import Categories, Classes, ColumnProfile, Levels, Oddity
from fedmerit.data.harmonising import category_key, tidy
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.table import Table
from fedmerit.data.words import DIGITS_AS_WORDS, FLAGS, NO_DATES

_ENOUGH_TO_JUDGE = 20
_FEWEST_VALUES, _MOST_ODD = 10, 3
_NINES = re.compile(r"-?(9{2,}[6-9]?|9{3,}0|([678])\2{2,}|([78])\3|9[6-8])(\.9+)?|-?9+\.9{2,}")
_NO_DAYS = np.array(sorted(NO_DATES), "M8[D]").astype(float)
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
    filled = (column.counts > 0) & ~column.blank
    is_number = filled & np.isfinite(column.numbers)
    numbers = np.unique(column.numbers[is_number])
    # Only a column without a repeat can count the rows.
    steps = np.diff(column.numbers[column.codes]) if len(numbers) == len(column.codes) else ()
    is_rising = len(steps) >= _ENOUGH_TO_JUDGE and np.min(steps) > 0
    words = (column.cells[int(cell)].removesuffix(".").isalpha() for cell in is_number.nonzero()[0])
    return ColumnProfile(
        name=column.name,
        filled=int(column.counts[filled].sum()),
        distinct=len(numbers) + int((filled & ~is_number).sum()),
        numbers=int(column.counts[is_number].sum()),
        distinct_numbers=len(numbers),
        dates=int(column.counts[filled & np.isfinite(column.days)].sum()),
        whole=bool((numbers == np.round(numbers)).all()),
        counts_rows=bool(is_rising and np.median(steps) == 1),
        unit=column.unit,
        are_codes=column.coding == "codes",
        repeats_like_id=_repeats_like_id(column),
        in_words=len(numbers) <= 2 and any(words),
        **declarations(column),
    )


def declarations(column: Column) -> dict[str, Any]:
    """The fields of its profile that no row has a say in. Yes and no stay a number, however declared."""
    own = column.declared
    are_answers = own.levels and all(category_key(level) in FLAGS for level in own.levels)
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


def _repeats_like_id(column: Column) -> bool:
    """Whether its counts alone suggest visits: as many rows for most values, or each one's in a run."""
    counts = column.counts[(column.counts > 0) & ~column.blank]
    if len(counts) < MANY_IDS or counts.mean() > MOST_VISITS or (usual := np.median(counts)) < 2:
        return False
    in_runs = np.count_nonzero(np.diff(column.codes)) + 1 == np.count_nonzero(column.counts)
    return bool((counts == usual).mean() >= 0.8 or (in_runs and len(counts) >= _SORTED_IDS))


def people_by_key(table: Table, column: Column, keys: Sequence[str]) -> dict[str, int]:
    """Those who have a row with each key, where `keys` has that of each distinct cell."""
    names, which = np.unique(keys, return_inverse=True)
    if table.persons is None:
        counts = np.bincount(which, column.counts, len(names))
    else:
        owners = np.unique(table.persons, return_inverse=True)[1]
        pairs = np.unique(which[column.codes] + len(names) * owners)
        counts = np.bincount(pairs % len(names), minlength=len(names))
    return dict(zip(names.tolist(), counts.astype(int).tolist(), strict=True))


def category_counts(column: Column) -> Counter[str]:
    counts: Counter[str] = Counter()
    for cell in np.flatnonzero((column.counts > 0) & ~column.missing & ~column.missing_word):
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


def outliers(
    values: np.ndarray, are_dates: bool = False, repeats: np.ndarray | None = None
) -> Iterator[tuple[float, str, bool]]:
    """Each value that stands apart from all the rest, its kind, and whether it would flatten them.

    `repeats` says how many rows hold each value, if not one.

    >>> list(outliers(np.array([*range(150, 190), 999, 17500.0])))
    [(17500.0, 'wild', True), (999.0, 'stand-in', True)]
    """
    repeats = np.ones(len(values), int) if repeats is None else repeats
    used = np.isfinite(values) & (repeats > 0)
    if repeats[used].sum() < _FEWEST_VALUES:
        return
    distinct, which = np.unique(values[used], return_inverse=True)
    counts = np.bincount(which, repeats[used])
    # Odd values can shield each other, so the ordinary ones are sought first.
    low, high = 0, len(distinct)
    for _ in range(2):
        for side in (1, -1):
            own, rows = (side * distinct[low:high])[::side], counts[low:high][::side]
            tops = range(min(_MOST_ODD, len(own) - 2), 0, -1)
            taken = next((top for top in tops if _stands_apart(own, rows, top, side, are_dates)), 0)
            low, high = (low, high - taken) if side > 0 else (low + taken, high)
        if high - low == len(distinct):
            return
    span = distinct[high - 1] - distinct[low]
    for value in (*distinct[high:][::-1].tolist(), *distinct[:low].tolist()):
        beyond = max(value - distinct[high - 1], distinct[low] - value)
        kind = "stand-in" if _is_stand_in(value, are_dates) else "wild"
        yield value, kind, bool(beyond > 2 * span)


def _is_stand_in(value: float, is_date: bool) -> bool:
    if is_date:
        return np.floor(value) in _NO_DAYS
    return value in (-1, -7, -8, -9, 9) or bool(_NINES.fullmatch(f"{value:.15g}"))


def _stands_apart(own: np.ndarray, rows: np.ndarray, top: int, side: int, are_dates: bool) -> bool:
    """Whether the `top` largest of these sorted values do. Skewed columns have honest extremes."""
    rest, value, repeats = own[:-top], own[-top], rows[-top]
    beyond, span = value - rest[-1], rest[-1] - rest[0]
    if (beyond <= span / 2 and rest[-1] > 0) or 2 * rows[-top:].sum() > rows.sum():
        return False
    if all(_is_stand_in(side * one, are_dates) for one in own[-top:]):
        if not are_dates and side < 0 and rest[-1] <= 0 < value:
            return bool(value > 9 or (repeats > 1 and len(rest) > 10 and beyond > 1))
        spans = 0.5 if abs(value) > 99 or are_dates else 2
        return bool(beyond > spans * span and (repeats > 1 or abs(value) > 9))
    if beyond <= 2 * span:
        return False
    shares = np.cumsum(rows[:-top]) / rows[:-top].sum()
    lower, middle, upper = rest[np.searchsorted(shares, [0.25, 0.5, 0.75])]
    is_even = span <= 7 * (upper - lower) and rest[-1] - middle <= 2 * (middle - rest[0])
    if is_even and len(rest) >= 10 and (repeats > 1 or rows.sum() >= 30):
        return True
    return bool(beyond > (10 if upper > lower else 100) * span)


def are_wild(values: np.ndarray, are_dates: bool) -> np.ndarray:
    return np.isin(values, [value for value, _, far in outliers(values, are_dates) if far])


def of_numbers(
    table: Table, column: Column, values: np.ndarray, are_dates: bool
) -> Iterator[Oddity]:
    by_cell = np.full(len(column.cells), np.nan)
    by_cell[column.codes] = values
    if odd := list(outliers(by_cell, are_dates, column.counts)):
        rest = values[np.isfinite(values) & ~np.isin(values, [own[0] for own in odd])]
        is_sparse = bool(np.ptp(rest) > 10 and not np.ptp(np.quantile(rest, [0.25, 0.75])))
        for value, kind, far in odd:
            yield _oddity(table, column, values == value, kind=kind, far=far, is_sparse=is_sparse)
    if are_dates:
        return
    if (implied := column.rows_with(np.isnan(column.stored_numbers) & ~column.blank)).any():
        bounds = implied & ~column.cells.str.contains(":").to_numpy()[column.codes]
        if bounds.any():
            yield _oddity(table, column, bounds, kind="bound")
    for value in np.unique(values[values % 1 > 0])[:_MOST_ODD] if column.may_be_ticks else ():
        yield _oddity(table, column, values == value, kind="ticks")
    if column.coding and np.isfinite(values).any():
        first = _oddity(table, column, np.isfinite(values), kind="digits")
        yield first.model_copy(update={"cell": ""})


def of_categories(table: Table, column: Column) -> Iterator[Oddity]:
    """NA is Namibia among two-letter codes, and sodium among elements."""
    used = column.counts > 0
    if not column.missing[used].any():
        return
    named = column.cells.filter(used & ~column.blank)
    are_short = len(named) > 1 and named.str.contains("^[A-Z][A-Za-z]?$").all()
    are_answers = named.str.to_lowercase().is_in(["no", "ja", "si", "y", "n"]).all()
    if are_short and (named.str.len_chars() == 2).any() and not are_answers:
        rows = column.rows_with(column.cells.is_in(["NA", "Na"]).to_numpy() & column.missing)
        if rows.any():
            yield _oddity(table, column, rows, kind="real-value")


def _oddity(table: Table, column: Column, rows: np.ndarray, **found: Any) -> Oddity:
    first = int(np.argmax(rows))
    same = rows & (column.codes == column.codes[first])
    cell, line = column.cells[int(column.codes[first])][:100], int(table.lines[first])
    people = None if table.persons is None else len(np.unique(table.persons[same]))
    return Oddity(cell=cell, rows=int(same.sum()), people=people, line=line, **found)
