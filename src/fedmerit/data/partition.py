"""Naming sites, and cutting one table into several."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.data.reading.table import Table
from fedmerit.data.spelling import category_key, name_key, written_key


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


def _shortest_name(path: Path, paths: Sequence[Path]) -> str:
    def spelled(other: Path, folders: int, extension: bool) -> str:
        parents = other.absolute().parts[1:-1]
        return "/".join([*parents[::-1][:folders][::-1], other.name if extension else _stem(other)])

    rivals = [other for other in paths if other != path and _stem(other) == _stem(path)]
    for folders in range(len(path.absolute().parts)):
        for extension in (False, True):
            name = spelled(path, folders, extension)
            same_folder = any(other.parent == path.parent for other in rivals)
            if extension == same_folder and all(
                spelled(other, folders, extension) != name for other in rivals
            ):
                return name
    return str(path)


def split_by_site(table: Table, site_column: str) -> dict[str, Table]:
    """One table for each value of a column, named by that value's commonest spelling."""
    column = table.require(site_column, "--site-column")
    # NA may be Namibia or North America, so only an empty cell or a question mark is no name.
    nameless = column.cells.is_in(["", "?"]).to_numpy()[column.codes]
    if nameless.all():
        table.refuse(
            column, nameless, "names no site, nor does any other row. Check --site-column."
        )
    table.require_sound(column)
    keys, groups = np.unique(list(map(written_key, column.cells)), return_inverse=True)
    limits.require_within("SITES", len(keys), table.where, "Check --site-column.")
    if count := int(nameless.sum()):
        lines = ", ".join(map(str, table.lines[nameless][:10]))
        doubt = (
            f"{'One row has' if count == 1 else f'{count:,} rows have'} no site in {quoted(column.name)}, "
            f"and {'is' if count == 1 else 'are'} left out: line {lines}."
        )
        table = replace(table, doubts=(*table.doubts, doubt))
    names = {
        int(groups[cell]): column.cells[int(cell)]
        for cell in np.argsort(column.counts, stable=True)
    }
    loose = Counter(map(category_key, names.values()))
    if alike := sorted(name for name in names.values() if loose[category_key(name)] > 1):
        doubt = f"{listed(alike)} in {quoted(column.name)} are different sites. If not, write them alike."
        table = replace(table, doubts=(*table.doubts, doubt))
    rest = {key: other for key, other in table.columns.items() if key != name_key(site_column)}
    site_of_row = groups[column.codes]
    bounds = np.cumsum(np.bincount(site_of_row, minlength=len(keys)))[:-1]
    parts = np.split(np.argsort(site_of_row, stable=True), bounds)
    return {
        names[group]: replace(
            table,
            columns=rest,
            where=f"Site {quoted(names[group])}, {table.where[0].lower()}{table.where[1:]}",
        ).take(rows)
        for group, rows in enumerate(parts)
        if len(rows) and not nameless[rows[0]]
    }


def with_labels(parts: dict[str, Table], label: str | None) -> dict[str, Table]:
    """Leave out the sites without any label. No one can simply omit their files, as there is one."""
    key = name_key(label or "")
    columns = {site: part.columns[key] for site, part in parts.items() if key in part.columns}
    empty = {site for site, column in columns.items() if column.missing[column.codes].all()}
    if not empty or len(empty) == len(parts):
        return parts
    doubt = f"No row has a label at {listed(sorted(empty))}, so those sites are left out and get no value."
    return {
        site: replace(part, doubts=(*part.doubts, doubt))
        for site, part in parts.items()
        if site not in empty
    }
