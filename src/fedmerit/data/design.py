"""The design matrix of a linear predictor: which column stands for what."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import MISSING, RARE, CategoryFeature, Schema

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs

# What the sites' intercepts are called without --site-column. A column may have the first name.
SITE, SITE_IF_TAKEN = "site", "(site)"
Kind = Literal["intercept", "site", "category", "number", "indicator"]


@dataclass(frozen=True)
class Block:
    """The design's columns that come from one of the table's. `levels` names them, if several."""

    kind: Kind
    key: str
    name: str
    start: int
    levels: tuple[str, ...] = ("",)
    is_fitted: bool = True

    @property
    def columns(self) -> range:
        return range(self.start, self.start + len(self.levels))


@dataclass(frozen=True)
class DesignMatrix:
    """Every level has a column, so that a penalty treats all alike. A fit chooses the reference.

    Of two aliased columns the later is left out, so the order matters: intercept, sites,
    categories, numbers, and the indicators of missing numbers. If it has `terms_only`, the columns of
    an input with another role are zero.
    """

    schema: Schema
    sites: tuple[str, ...] = ()
    terms_only: bool = False

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = [Block("intercept", "", "intercept", 0)]

        def add(
            kind: Kind, key: str, name: str, levels: tuple[str, ...], role: str = "term"
        ) -> None:
            is_fitted = role == "term" or not self.terms_only
            blocks.append(Block(kind, key, name, blocks[-1].columns.stop, levels, is_fitted))

        if self.sites:
            add("site", "", SITE, self.sites)
        for category in self.schema.categories:
            names = (*(category.spellings or category.categories), MISSING, RARE)
            levels = tuple(names[code] for code in level_codes(category))
            add("category", category.key, category.name, levels, category.role)
        for number in self.schema.numbers:
            add("number", number.key, number.name, ("",), number.role)
        for number in (number for number in self.schema.numbers if number.has_missing):
            add("indicator", number.key, number.name, (MISSING,))
        return blocks

    @cached_property
    def width(self) -> int:
        return self.blocks[-1].columns.stop

    @property
    def free_columns(self) -> int:
        """Those that one site's rows inform, without the reference levels."""
        fitted = (own for own in self.blocks if own.is_fitted and own.kind != "site")
        return sum(len(block.levels) - (block.kind == "category") for block in fitted)

    @cached_property
    def commonest_levels(self) -> list[tuple[Block, int]]:
        """Each categorical column's block, and the column of its commonest level."""
        blocks = (block for block in self.blocks if block.kind == "category")
        return [
            (block, block.start + level_codes(category).index(category.commonest))
            for category, block in zip(self.schema.categories, blocks, strict=True)
        ]

    @property
    def number_columns(self) -> range:
        first = self.width - self.schema.numeric_inputs
        return range(first, first + len(self.schema.numbers))

    def left_out(self, columns: Collection[int]) -> tuple[str, ...]:
        """Such as `age`, or `country[Peru]`. The commonest level only takes others in, and is not named."""
        names = [
            f"{b.name}[{level}]" if level else b.name for b in self.blocks for level in b.levels
        ]
        out = set(columns)
        joined = {c for block, c in self.commonest_levels if len(out & {*block.columns}) > 1}
        return tuple(names[column] for column in sorted(out - joined))

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each code lies, and where each column's codes start. Those never seen lie past the end."""
        lookups = [np.zeros(0, int)]
        pairs = zip(self.schema.categories, self.commonest_levels, strict=True)
        for category, (block, commonest) in pairs:
            lookups.append(np.full(category.codes, commonest if category.merges else self.width))
            lookups[-1][level_codes(category)] = block.columns
            if not block.is_fitted:
                lookups[-1][:] = self.width
        return np.concatenate(lookups), np.cumsum([len(own) for own in lookups])[:-1]

    @property
    def code_columns(self) -> list[np.ndarray]:
        """For each categorical column, that of each code, or `width` for one never seen."""
        return np.split(*self._lookup)[1:]

    def merged(self, rows: Rows, columns: Collection[int]) -> Rows:
        """With each of these levels taken for its column's commonest, and each of these numbers for zero."""
        codes, numbers = rows.codes.copy(), rows.numbers.copy()
        for own, places, category in zip(
            codes.T, self.code_columns, self.schema.categories, strict=True
        ):
            own[np.isin(places[own], list(columns))] = category.commonest
        first = self.width - numbers.shape[1]
        numbers[:, [column - first for column in columns if column >= first]] = 0
        return replace(rows, codes=codes, numbers=numbers)

    def unmerged(self, fits: np.ndarray, columns: Collection[int]) -> np.ndarray:
        """Fits on `merged` rows, for any rows: each such level gets the commonest one's coefficient."""
        each = fits.reshape(-1, self.width).copy()
        for block, commonest in self.commonest_levels:
            each[:, [column for column in block.columns if column in columns]] = each[
                :, [commonest]
            ]
        return each.reshape(fits.shape)

    @cached_property
    def missing_columns(self) -> dict[str, int]:
        """By an input's key, the column that marks its missing values."""
        marked = (
            block for block in self.blocks if block.kind != "site" and MISSING in block.levels
        )
        return {block.key: block.start + block.levels.index(MISSING) for block in marked}

    def of(self, rows: Rows) -> np.ndarray:
        """`[rows, width]`."""
        matrix, each = np.zeros((len(rows), self.width + 1)), np.arange(len(rows))
        matrix[:, 0] = 1
        if rows.site in self.sites:
            matrix[:, 1 + self.sites.index(rows.site)] = 1
        places, starts = self._lookup
        matrix[each[:, None], places[rows.codes + starts]] = 1
        matrix[:, self.width - rows.numbers.shape[1] : self.width] = self._numbers(rows)
        return matrix[:, :-1]

    @cached_property
    def _are_fitted(self) -> np.ndarray:
        return np.array(
            [b.is_fitted for b in self.blocks if b.kind in ("number", "indicator")], bool
        )

    def _numbers(self, rows: Rows) -> np.ndarray:
        return rows.numbers if self._are_fitted.all() else rows.numbers * self._are_fitted

    def as_sparse(self, rows: Rows) -> "SparseInputs":
        # Imported on use, since most of a site's processes never need the compiler.
        from fedmerit.data.sparse_inputs import SparseInputs, looked_up

        fixed = [0, 1 + self.sites.index(rows.site)] if rows.site in self.sites else [0]
        ones = looked_up(np.array(fixed), np.ascontiguousarray(rows.codes, np.int32), *self._lookup)
        numbers = np.ascontiguousarray(self._numbers(rows), float)
        return SparseInputs(self.width - numbers.shape[1], ones, numbers)


def level_codes(category: CategoryFeature) -> list[int]:
    """Those that occur, with categories that are all numbers in numerical order."""
    named = list(range(len(category.categories)))
    if all(re.fullmatch(r"-?\d+(\.\d+)?", text) for text in category.categories):
        named.sort(key=lambda code: float(category.categories[code]))
    others = [len(named), len(named) + 1]
    return [*named, *compress(others, [category.has_missing, category.has_rare])]
