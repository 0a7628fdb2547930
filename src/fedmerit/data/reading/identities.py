"""Whose a row is: naming sites, cutting one table into several, and the ids of people."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.randomness import mixed
from fedmerit.data.harmonising import category_key, name_key, written_key
from fedmerit.data.reading.table import Table

_WHOLE = re.compile(r"(\d+)(?:[.,]0)?", re.ASCII)
_ROUNDED = re.compile(r"\d[.,]\d+e\+?\d+", re.ASCII | re.IGNORECASE)
_CROWD = 50


def name_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each file by its stem, adding folders and then the extension where stems collide.

    >>> list(name_files([Path("north/data.csv"), Path("south/data.csv"), Path("east.csv.gz")]))
    ['north/data', 'south/data', 'east']
    """
    for path, count in Counter(path.resolve() for path in paths).items():
        if count > 1:
            raise InputError(f"File {quoted(str(path), 300)} is given twice. Give each site once.")
    limits.require_within("SITES", len(paths), "The study", "Join some.")
    alike = defaultdict(list)
    for path in paths:
        alike[_stem(path)].append(path)
    return {_shortest_name(path, alike[_stem(path)]): path for path in paths}


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _shortest_name(path: Path, alike: Sequence[Path]) -> str:
    def spelled(other: Path, folders: int) -> str:
        parents = other.absolute().parts[1:-1][::-1][:folders][::-1]
        return "/".join([*parents, other.name if shares_folder else _stem(other)])

    rivals = [other for other in alike if other != path]
    shares_folder = any(other.parent == path.parent for other in rivals)
    for folders in range(len(path.absolute().parts)):
        if spelled(path, folders) not in (spelled(other, folders) for other in rivals):
            return spelled(path, folders)
    return str(path)


def split_by_site(table: Table, site_column: str) -> dict[str, Table]:
    """One table for each value of a column, named by that value's commonest spelling."""
    column = table.require(site_column, "--site-column")
    # NA may be Namibia or North America, so only an empty cell or a question mark is no name.
    nameless = column.cells.is_in(["", "?"]).to_numpy()[column.codes]
    if nameless.all():
        problem = "names no site, nor does any other row. Check --site-column."
        table.refuse(column, nameless, problem)
    table.require_sound(column)
    keys, groups = np.unique(list(map(written_key, column.cells)), return_inverse=True)
    limits.require_within("SITES", len(keys), table.where, "Check --site-column.")
    if count := int(nameless.sum()):
        lines = ", ".join(map(str, table.lines[nameless][:10]))
        have, are = ("One row has", "is") if count == 1 else (f"{count:,} rows have", "are")
        doubt = f"{have} no site in {quoted(column.name)}, and {are} left out: line {lines}."
        table = table.noting(doubt)
    by_count = np.argsort(column.counts, stable=True).tolist()
    names = {int(groups[cell]): column.cells[cell] for cell in by_count}
    loose = Counter(map(category_key, names.values()))
    if alike := sorted(name for name in names.values() if loose[category_key(name)] > 1):
        doubt = f"{listed(alike)} in {quoted(column.name)} are different sites. If not, write them alike."
        table = table.noting(doubt)
    rest, where = table.without(site_column), table.where[0].lower() + table.where[1:]
    site_of_row = groups[column.codes]
    sizes, order = (
        np.bincount(site_of_row, minlength=len(keys)),
        np.argsort(site_of_row, stable=True),
    )
    starts = sizes.cumsum() - sizes
    return {
        names[group]: replace(
            part,
            where=f"Site {quoted(names[group])}, {where}",
            constants={name_key(site_column): names[group]},
        )
        for group, part in enumerate(rest.split(order, sizes))
        if len(part) and not nameless[order[starts[group]]]
    }


def with_labels(parts: dict[str, Table], label: str | None) -> dict[str, Table]:
    """Leave out the sites without any label. No one can simply omit their files, as there is one."""
    key = name_key(label or "")
    columns = {site: part.columns[key] for site, part in parts.items() if key in part.columns}
    empty = {site for site, column in columns.items() if column.missing[column.codes].all()}
    if not empty or len(empty) == len(parts):
        return parts
    doubt = f"No row has a label at {listed(sorted(empty))}, so those sites are left out and get no value."
    return {site: part.noting(doubt) for site, part in parts.items() if site not in empty}


def read_ids(table: Table, name: str, as_numbers: bool, unique: bool = True) -> list[str]:
    """Ids are compared as they are written, except that 7.0 is 7; `as_numbers` makes 007 so too."""
    column = table.require(name, "--id")
    # NA may be someone's id, so only an empty cell is none.
    if (empty := column.rows_with((column.cells == "").to_numpy())).any():
        table.refuse(column, empty, "is no id. Fill it in, or remove the row.")
    keys = [_id_of(cell, as_numbers) for cell in column.cells]
    if (rounded := column.rows_with(np.array([not key for key in keys]))).any():
        problem = "looks like an id that a spreadsheet has rounded. Export the column as text."
        table.refuse(column, rounded, problem)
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


def _id_of(cell: str, as_number: bool = False) -> str:
    """Nothing for a cell that is empty or rounded."""
    if whole := _WHOLE.fullmatch(cell):
        return whole[1].lstrip("0") or "0" if as_number else whole[1]
    return "" if _ROUNDED.fullmatch(cell) else cell


def id_style(ids: list[str]) -> np.ndarray:
    """How many ids are digits with a leading zero, and how many are shorter digits than the longest."""
    digits = [key for key in ids if key.isascii() and key.isdigit()]
    longest = max(map(len, digits), default=0)
    padded = sum(len(key) > 1 and key[0] == "0" for key in digits)
    return np.array([padded, sum(len(key) < longest for key in digits), longest], float)


def with_persons(table: Table, name: str) -> Table:
    """The table with that column turned into hashes, so that no request can read or summarise it."""
    column = table.require(name, "--person")
    if (blank := column.missing[column.codes]).any():
        problem = (
            f"is no id ({blank.sum():,} such cells), and --person needs one in every row. Fill it "
            "in, with a new id if the person is unknown, or remove the row."
        )
        table.refuse(column, blank, problem)
    persons = _hashed(read_ids(table, name, as_numbers=False, unique=False))
    counts = np.sort(np.unique(persons, return_counts=True)[1])
    if len(counts) > 1 and counts[-1] > max(_CROWD, 10 * counts[-2]):
        table = table.noting(
            f"One --person id has {counts[-1]:,} rows, and no other has more than {counts[-2]:,}. If it "
            "stands for unknown people, give each their own id: they now count as one."
        )
    return replace(table.without(name), persons=persons)


def each_row_a_person(table: Table, site: str) -> Table:
    """For a site without the `--person` column. None of its people is taken for another site's."""
    return replace(table, persons=mixed(_hashed([site]), table.lines))


def with_known_persons(table: Table, name: str) -> Table:
    """As `with_persons`, for a private site. A row without an id could be anyone's, and is left out."""
    column = table.require(name, "--person")
    ids = list(map(_id_of, column.cells))
    known = np.array([bool(key) for key in ids], bool) & ~column.missing
    table = replace(table.without(name), persons=_hashed(ids)[column.codes])
    return table.take(np.flatnonzero(known[column.codes]))


def _hashed(ids: list[str]) -> np.ndarray:
    hashes = {key: hashlib.blake2b(key.encode(), digest_size=8).digest() for key in set(ids)}
    return np.frombuffer(b"".join(hashes[key] for key in ids), "<u8")
