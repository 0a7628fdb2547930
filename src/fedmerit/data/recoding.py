"""Applying `--rename`, `--recode` and `--scale` to a table that has been read. The file stays as it is."""

from dataclasses import replace

import numpy as np
import polars as pl

from fedmerit.core.errors import ContentError, InputError, quoted, suggestion
from fedmerit.data.changes import Change
from fedmerit.data.evaluation import cells_among
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading import by_cell, interpreting
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.layout import Grid
from fedmerit.data.reading.table import Table
from fedmerit.data.settings import Dialect


def harmonised(
    table: Table, dialect: Dialect, is_strict: bool = True
) -> tuple[Table, tuple[str, ...]]:
    """With the `Change.parts` that found something to change. A column may go by its old name or its new one.

    A site's own entry for a column takes the place of one for all sites. If it `is_strict`, that
    column must be there.
    """
    if not dialect.changes:
        return table, ()
    changed, used = dict(table.columns), list[str]()
    renames = {c.key: c for c in dialect.changes if c.option == "rename" and c.key in changed}
    by_new_name = {name_key(change.name): key for key, change in renames.items()}
    chosen: dict[tuple[str, str], list[Change]] = {}
    for change in dialect.changes:
        key = change.key if change.option == "rename" else by_new_name.get(change.key, change.key)
        if key in changed:
            earlier = chosen.get((change.option, key), [])
            chosen[change.option, key] = [*(c for c in earlier if c.site == change.site), change]
            used += [own for c in earlier if c.site != change.site for own in c.parts]
        elif change.site and is_strict:
            hint = suggestion(change.column, (own.name for own in table.columns.values()))
            raise ContentError(
                f"{table.where}: {change.fault(change.column, 'is no column. ')}", hint, ""
            )
    for (option, key), changes in chosen.items():
        if option == "recode":
            changed[key], matched = _recoded(table, changed[key], changes, dialect)
            used += matched
            continue
        if len({(own.name, own.factor) for own in changes}) > 1:
            raise InputError(
                changes[-1].fault(changes[-1].column, "is changed twice. Keep one entry.")
            )
        if option == "scale":
            changed[key] = _scaled(table, changed[key], changes[0].factor, dialect)
        used += [change.entry for change in changes]
    return _renamed(replace(table, columns=changed), renames), tuple(used)


def coded_entries(table: Table, dialect: Dialect) -> tuple[str, ...]:
    """Those of --missing that some cell has."""

    def is_coded(entry: str) -> bool:
        alone = dialect.model_copy(update={"missing": (entry,)})
        matching = (own for own in table.columns.values() if own.matched)
        return any(own.matched & interpreting.stated_missing(own.name, alone) for own in matching)

    return tuple(filter(is_coded, dialect.missing))


def _renamed(table: Table, renames: dict[str, Change]) -> Table:
    """All at once, so two columns can swap their names."""
    keys = {key: name_key(renames[key].name) if key in renames else key for key in table.columns}
    for key, change in renames.items():
        if list(keys.values()).count(keys[key]) > 1:
            problem = "is the name of another column here. Rename that one too."
            raise InputError(f"{table.where}: {change.fault(change.name, problem)}")
    named = {
        keys[key]: replace(column, name=renames[key].name) if key in renames else column
        for key, column in table.columns.items()
    }
    written = table.written and {keys.get(key, key): own for key, own in table.written.items()}
    return replace(table, columns=named, written=written)


def _recoded(
    table: Table, column: Column, changes: list[Change], dialect: Dialect
) -> tuple[Column, list[str]]:
    """All at once, so two codes can swap. The new cells are then read as the file's own would be."""
    cells, used = column.cells.clone(), []
    for change in changes:
        for part, (old, new) in zip(change.parts, change.codes, strict=True):
            cells.scatter(places := np.flatnonzero(cells_among(column, [old])), new)
            # In a private study, no row may cause an error.
            used += [part] * bool(dialect.by_cell or column.counts[places].any())
    found = {"decimal": table.reading.get("decimal mark"), "dates": table.reading.get("dates")}
    as_read = dialect.model_copy(update={name: own for name, own in found.items() if own})
    grid = Grid(pl.DataFrame([cells.gather(column.codes)]), table.lines, (column.name,))
    interpret = by_cell.interpret if dialect.by_cell else interpreting.interpret
    (read,), _ = interpret(grid, as_read)
    # Labels that are recoded as numbers are meant as such.
    declared = replace(
        column.declared, is_category=column.declared.is_category and column.is_numeric
    )
    return replace(read, declared=declared, matched=column.matched | read.matched), used


def _scaled(table: Table, column: Column, factor: float, dialect: Dialect) -> Column:
    """The cells stay as they are written, for messages to quote."""
    remedy = f". --scale needs numbers in {quoted(column.name)}"
    values = column.numbers if dialect.by_cell else table.cell_values(column, False, remedy, True)
    declared = replace(column.declared, is_category=False)
    return replace(column, numbers=values * factor, unit="", declared=declared)
