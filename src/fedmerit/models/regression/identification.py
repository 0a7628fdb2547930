"""Which coefficients the rows can determine: the reference levels, and the aliased columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.data.design import MISSING, SITE, SITE_IF_TAKEN, DesignMatrix
from fedmerit.data.schema import Target
from fedmerit.data.spelling import category_key, name_key

# The share of a column's length, squared, that earlier columns may leave unexplained.
_ALIASED = 1e-10


@dataclass(frozen=True)
class References:
    """What the user asked the coefficients to compare with.

    Attributes:
        columns: By a block's first column, the column of its reference level.
        outcome: The place of a multinomial model's reference among the label's classes.
        site_term: The name of the sites' intercepts.
    """

    columns: Mapping[int, int]
    outcome: int
    site_term: str


def asked_references(
    design: DesignMatrix, asked: Mapping[str, str], site_column: str | None
) -> References:
    target, is_taken = design.schema.target, any(b.key == name_key(SITE) for b in design.blocks)
    site_term = site_column or (SITE_IF_TAKEN if is_taken else SITE)
    blocks = {b.key: b for b in design.blocks if b.kind == "category"}
    blocks |= {name_key(site_term): b for b in design.blocks if b.kind == "site"}
    columns, outcome = {}, 0
    for column, level in asked.items():
        if name_key(column) == target.key:
            outcome = _reference_class(target, level)
        elif (block := blocks.get(name_key(column))) is None:
            raise InputError(
                f"--reference: {quoted(column)} is not among the model's categorical columns. Remove it, "
                "or keep that column in the model."
            )
        else:
            absent = (
                f"there is no site {quoted(level)}"
                if block.kind == "site"
                else f"column {quoted(block.name)} has no level {quoted(level)} with --min-count "
                "rows at one site"
            )
            columns[block.start] = block.start + _place(level, block.levels, absent)
    return References(columns, outcome, site_term)


def _reference_class(target: Target, level: str) -> int:
    if target.task != "multiclass":
        remedy = "Name the event with --positive instead." if target.classes else "Remove it."
        raise InputError(
            f"--reference can name the label, {quoted(target.name)}, only in a multinomial model. {remedy}"
        )
    absent = f"the label {quoted(target.name)} has no class {quoted(level)}"
    return _place(level, [group.name for group in target.classes], absent)


def _place(level: str, levels: Sequence[str], absent: str) -> int:
    # Two sites' names may differ in case alone.
    if level in levels:
        return levels.index(level)
    keys = [category_key(name) for name in levels]
    if category_key(level) not in keys:
        raise InputError(f"--reference: {absent}. {suggestion(level, levels)}")
    return keys.index(category_key(level))


def reference_columns(
    design: DesignMatrix, gram: np.ndarray, asked: Mapping[int, int]
) -> np.ndarray:
    """For each block of levels, the one asked for or else the first, among those that have rows."""
    references = []
    for block in (block for block in design.blocks if block.kind in ("site", "category")):
        order = [asked.get(block.start, block.start), *block.columns]
        references.append(next((column for column in order if gram[column, column] > 0), order[0]))
    return np.array(references, int)


def independent_columns(gram: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The candidates that earlier ones do not determine, by Cholesky's method on X'WX."""
    kept: list[int] = []
    factor = np.zeros_like(gram)
    for column in np.flatnonzero(candidates):
        count = len(kept)
        along = (
            solve_triangular(factor[:count, :count], gram[kept, column], lower=True)
            if kept
            else np.zeros(0)
        )
        if (left := gram[column, column] - along @ along) > _ALIASED * gram[column, column]:
            factor[count, : count + 1] = *along, np.sqrt(left)
            kept.append(int(column))
    return np.isin(np.arange(len(gram)), kept)


def partners(
    design: DesignMatrix, gram: np.ndarray, free: np.ndarray, column: int, site_term: str
) -> tuple[str, ...]:
    """The table's columns that together determine an aliased column of the design."""
    parts = np.zeros(len(gram))
    parts[free] = np.linalg.solve(gram[np.ix_(free, free)], gram[free, column])
    matters = np.abs(parts) * np.sqrt(gram.diagonal() / gram[column, column]) > 1e-6
    names = []
    for block in (block for block in design.blocks[1:] if matters[block.columns].any()):
        levels = {block.levels[place] for place in np.flatnonzero(matters[block.columns])}
        name = site_term if block.kind == "site" else block.name
        names.append(f"{name}[{MISSING}]" if levels == {MISSING} else name)
    return tuple(dict.fromkeys(names))
