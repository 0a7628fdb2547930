"""The column by which parties recognise the same person.

The `--person` column: reading it, and noticing a column that should have been given to it.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.table import Table
from fedmerit.data.spelling import name_key, name_words
from fedmerit.data.summaries import ColumnProfile, Profile

_WHOLE = re.compile(r"(\d+)(?:[.,]0)?", re.ASCII)
_ROUNDED = re.compile(r"\d[.,]\d+e\+?\d+", re.ASCII | re.IGNORECASE)


def read_ids(table: Table, name: str, as_numbers: bool, unique: bool = True) -> list[str]:
    """Ids are compared as they are written, except that 7.0 is 7; `as_numbers` makes 007 so too."""
    column = table.require(name, "--id")
    cells = [cell.strip() for cell in column.cells]
    # NA may be someone's id, so only an empty cell is none.
    for faulty, problem in (
        ([not cell for cell in cells], "is no id. Fill it in, or remove the row."),
        (
            [bool(_ROUNDED.fullmatch(cell)) for cell in cells],
            "looks like an id that a spreadsheet has rounded. Export the column as text.",
        ),
    ):
        if (rows := np.array(faulty)[column.codes]).any():
            table.refuse(column, rows, problem)
    matches = map(_WHOLE.fullmatch, cells)
    keys = [
        cell if found is None else (found[1].lstrip("0") or "0") if as_numbers else found[1]
        for cell, found in zip(cells, matches, strict=True)
    ]
    ids = [keys[code] for code in column.codes]
    if unique and len(counts := Counter(ids)) < len(ids):
        repeated = np.array([counts[key] > 1 for key in ids])
        lines = table.lines[np.array(ids) == ids[repeated.argmax()]]
        problem = (
            f"is repeated on line {lines[1]} ({repeated.sum():,} rows share an id). A vertical study "
            "needs one row for each person: merge or remove the repeats."
        )
        table.refuse(column, repeated, problem)
    return ids


def id_of(cell: str) -> str:
    """As `read_ids` compares it, or nothing where that would refuse it."""
    whole = _WHOLE.fullmatch(cell := cell.strip())
    return whole[1] if whole else "" if _ROUNDED.fullmatch(cell) else cell


def id_style(ids: list[str]) -> np.ndarray:
    """How many ids are digits with a leading zero, and how many are shorter digits than the longest."""
    digits = [key for key in ids if key.isascii() and key.isdigit()]
    longest = max(map(len, digits), default=0)
    padded = sum(len(key) > 1 and key[0] == "0" for key in digits)
    return np.array([padded, sum(len(key) < longest for key in digits), longest], float)


_FEWEST_PEOPLE, _MANY_ROWS = 5, 50
# Without a telling name, an id has this many values, of at most so many rows each on average.
_MANY_IDS, _SORTED_IDS, _MOST_VISITS = 20, 100, 20
_WHO = "patient|pat|person|subject|subj|participant|customer|client|member|user|student|employee"
_PERSON_NAME = re.compile(
    rf"u?({_WHO})(id|no|nr|num|number|code|key|name)?|[ps]?id|mrn|ssn|nhs(no|number)"
)


def with_persons(table: Table, name: str) -> Table:
    """The table with that column turned into hashes, so that no request can read or summarise it."""
    column = table.require(name, "--person")
    if (blank := column.missing[column.codes]).any():
        problem = (
            f"is no id ({blank.sum():,} such cells), and --person needs one in every row. Fill it "
            "in, with a new id if the person is unknown, or remove the row."
        )
        table.refuse(column, blank, problem)
    ids = read_ids(table, name, as_numbers=False, unique=False)
    persons = _hashed(ids)
    doubts = (*table.doubts, *_crowded(persons))
    return replace(table, columns=_others(table, name), persons=persons, doubts=doubts)


def with_known_persons(table: Table, name: str) -> Table:
    """As `with_persons`, for a private site. A row without an id could be anyone's, and is left out."""
    column = table.require(name, "--person")
    ids = [id_of(cell) for cell in column.cells]
    known = np.array([bool(key) for key in ids], bool) & ~column.missing
    table = replace(table, columns=_others(table, name), persons=_hashed(ids)[column.codes])
    return table.take(np.flatnonzero(known[column.codes]))


def _hashed(ids: list[str]) -> np.ndarray:
    hashes = {key: hashlib.blake2b(key.encode(), digest_size=8).digest() for key in set(ids)}
    return np.frombuffer(b"".join(hashes[key] for key in ids), "<u8")


def _others(table: Table, name: str) -> dict[str, Column]:
    return {key: other for key, other in table.columns.items() if key != name_key(name)}


def _crowded(persons: np.ndarray) -> Iterator[str]:
    counts = np.sort(np.unique(persons, return_counts=True)[1])
    if len(counts) > 1 and counts[-1] > max(_MANY_ROWS, 10 * counts[-2]):
        yield (
            f"One --person id has {counts[-1]:,} rows, and no other has more than {counts[-2]:,}. If it "
            "stands for unknown people, give each their own id: they now count as one."
        )


def require_people(name: str, profiles: Mapping[str, Profile]) -> list[Notice]:
    people = {site: profile.people or 0 for site, profile in profiles.items()}
    if max(people.values()) < _FEWEST_PEOPLE:
        raise InputError(
            f"Column {quoted(name)} has at most {max(people.values())} different values at a site, too few "
            f"people to hold some out ({_FEWEST_PEOPLE} are needed). Give --person the column of their ids."
        )
    few = [s for s, p in profiles.items() if people[s] < _FEWEST_PEOPLE and p.rows >= _MANY_ROWS]
    detail = (
        f"By column {quoted(name)}, all the rows at {listed(few)} belong to under {_FEWEST_PEOPLE} people, "
        "so they earn little and their scores are vague. Check the ids there."
    )
    return [Notice(kind="few-people", column=name, detail=detail)] * bool(few)


def repeats_like_id(column: Column) -> bool:
    """Whether its counts alone suggest visits: as many rows for most values, or each one's in a run."""
    counts = column.counts[(column.counts > 0) & ~column.blank]
    if len(counts) < _MANY_IDS or counts.sum() > _MOST_VISITS * len(counts):
        return False
    if counts.max() < 2 or np.median(counts) < 2:
        return False
    in_runs = np.count_nonzero(np.diff(column.codes)) + 1 == np.count_nonzero(column.counts)
    return bool(
        (counts == np.median(counts)).mean() >= 0.8 or (in_runs and len(counts) >= _SORTED_IDS)
    )


def repeating_id_notices(
    profiles: Mapping[str, Profile], label: str | None, remedy: str
) -> Iterator[Notice]:
    """Of the likeliest column, even if it is no input: the rows repeat all the same."""
    found: dict[str, dict[str, ColumnProfile]] = {}
    for site, profile in profiles.items():
        for key, column in profile.columns.items():
            if key != name_key(label or "") and _evidence(column):
                found.setdefault(key, {})[site] = column
    if not found:
        return
    held = max(
        found.values(),
        key=lambda own: (max(map(_evidence, own.values())), sum(c.distinct for c in own.values())),
    )
    name = next(iter(held.values())).name
    detail = (
        f"Column {quoted(name)} looks like an id that repeats: at {listed(held, 4)}, "
        f"{sum(c.filled for c in held.values()):,} rows share {sum(c.distinct for c in held.values()):,} "
        "values. If one person has several rows, scores and shares will be too high and intervals too "
        f"narrow. {remedy}"
    )
    yield Notice(kind="repeating-id", column=name, detail=detail)


def _evidence(column: ColumnProfile) -> int:
    """0 for none. A name counts for more than counts do."""
    repeats = _FEWEST_PEOPLE <= column.distinct <= 0.95 * column.filled
    if not (repeats and column.whole) or column.dates > max(column.numbers, column.filled / 2):
        return 0
    words = name_words(column.name)
    if _PERSON_NAME.fullmatch("".join(words)):
        return 4 + column.repeats_like_id
    could_be_people = column.distinct >= max(_MANY_IDS, column.filled / _MOST_VISITS)
    named = could_be_people and bool({"id", "uuid", "identifier", "pseudonym"} & set(words))
    return 2 * named + column.repeats_like_id
