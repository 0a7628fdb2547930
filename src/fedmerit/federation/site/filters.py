"""Keeping two filters from differing by a few people, whom the difference of their sums would show.

The filters that a site has answered cut its rows into cells, and at first there is one. A new filter
may split a cell only into parts of enough people. Then no sum or difference of answers, from any number
of filters, is about fewer. Where a part would be too small, the site withholds rows that meet the filter.
It never adds one that does not.
"""

import io
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedmerit.core.files import write_files
from fedmerit.core.randomness import mixed
from fedmerit.data.reading.table import Table
from fedmerit.federation.disclosure import Rule, owners_of, people_by


def safe_rows(table: Table, chosen: np.ndarray, rule: Rule, memory: Path | None) -> np.ndarray:
    """Those of the `chosen` rows that may be used. The folder `memory` holds each file's cells, by line."""
    if rule.is_off:
        return chosen
    if memory is None:
        return _without_few(table, chosen, np.zeros(len(table), int), rule)
    memory.mkdir(parents=True, exist_ok=True)
    path = memory / f"{table.sha256}.npy"
    with FileLock(memory / "lock"):
        cells = np.load(path) if path.exists() else np.zeros(0, int)
        cells = np.pad(cells, (0, max(0, table.lines.max() + 1 - len(cells))))
        safe = _without_few(table, chosen, cells[table.lines], rule)
        cells = 2 * cells + np.isin(np.arange(len(cells)), table.lines[safe])
        np.save(content := io.BytesIO(), np.unique(cells, return_inverse=True)[1])
        write_files(memory, {path.name: content.getvalue()})
    return safe


def _without_few(table: Table, chosen: np.ndarray, cells: np.ndarray, rule: Rule) -> np.ndarray:
    owners, size = owners_of(table.persons), cells.max() + 1
    inside, outside = people_by(cells + size * ~chosen, 2 * size, owners).reshape(2, size)
    whose, safe = table.lines if owners is None else owners, chosen.copy()
    for cell in np.flatnonzero(rule.is_few(outside) | (rule.is_few(inside) & (outside > 0))):
        rows = chosen & (cells == cell)
        # Who joins those outside goes by the file's hash, and so not by anything about them.
        people = np.unique(whose[rows])
        people = people[np.argsort(mixed(people.astype(np.uint64), int(table.sha256[:15], 16)))]
        others = people[~np.isin(people, whose[~chosen & (cells == cell)])]
        joining = others[: max(0, rule.least - outside[cell])]
        is_enough = len(people) - len(joining) >= rule.least <= outside[cell] + len(joining)
        safe[rows & np.isin(whose, joining if is_enough else people)] = False
    return safe
