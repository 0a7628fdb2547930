"""Hiding small counts in a table whose margins are published.

A site's cells of one column add up to its rows, so a small cell is hidden together with a larger
one. A total over sites is then given as a range, built only from what a reader can already tell, so
subtracting the other sites from it shows nothing more.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

from pydantic import NonNegativeInt

from fedmerit.core.frozen import Frozen

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Cell:
    """A count lies from `low` to `high`. A hidden one shows neither."""

    low: int
    high: int

    @property
    def count(self) -> int | None:
        return self.low if self.low == self.high else None


class ColumnCells(Frozen):
    """The least and most rows with a value or with each level, then with any other, and with a gap."""

    bounds: tuple[tuple[NonNegativeInt, NonNegativeInt], ...]

    @staticmethod
    def of(cells: Iterable[Cell]) -> "ColumnCells":
        return ColumnCells(bounds=tuple((cell.low, cell.high) for cell in cells))

    @property
    def cells(self) -> list[Cell]:
        return [Cell(*own) for own in self.bounds]


def number_cells(filled: int, rows: int, people: tuple[int, int], min_count: int) -> ColumnCells:
    counts = {"filled": filled, "gaps": rows - filled}
    few = [count for count, own in zip(counts.values(), people, strict=True) if own < min_count]
    return ColumnCells.of(suppress(counts, rows, _covering(min_count, few), "").values())


def category_cells(
    levels: Sequence[str],
    named: Mapping[str, int],
    rare: int,
    rows: int,
    min_count: int,
    are_few: tuple[bool, bool] = (False, False),
    is_total: bool = False,
) -> ColumnCells:
    """`are_few` says whether the `rare` rows and the gaps are a few people's, however many they are."""
    other, gaps, missing = len(levels), len(levels) + 1, rows - rare - sum(named.values())
    unnamed = [level for level in levels if level not in named] * bool(rare)
    order = sorted(range(len(levels)), key=lambda place: named.get(levels[place], 0))
    counts = {
        place: None if levels[place] in unnamed else named.get(levels[place], 0) for place in order
    }
    counts |= {other: None if unnamed else rare, gaps: missing}
    cells = suppress(counts, rows, _covering(min_count, compress((rare, missing), are_few)), other)
    if rare and (is_total or not named):
        # A level may then have any number of rows among the unnamed ones.
        lows = {key: 0 if key == other else cell.low for key, cell in cells.items()}
        spare = rows - sum(lows.values())
        for key in (key for key in range(gaps) if is_total or cells[key].count is None):
            cells[key] = Cell(lows[key], max(cells[key].high, lows[key] + spare))
    return ColumnCells.of(cells[key] for key in range(gaps + 1))


def _covering(min_count: int, few: Iterable[int]) -> int:
    """A smallest cell that hides all these rows of a few people, and does not say how many they are."""
    return min_count * (1 + max(few, default=0) // min_count)


def site_rows(rows: int, min_count: int) -> Cell:
    return Cell(rows, rows) if rows >= min_count else Cell(0, min_count - 1)


def suppress(
    counts: Mapping[Key, int | None], rows: int, min_count: int, rest: Key
) -> dict[Key, Cell]:
    """
    Args:
        counts: Cells that add up to `rows`, in the order in which they are given up to cover a small
            one. None is a count under `min_count` that the site did not name.
        rest: The cell of all else. It alone may be large while it is None.

    >>> suppress({"f": 2, "m": 98, "gap": 0}, 100, 5, "gap")
    {'f': Cell(low=0, high=4), 'm': Cell(low=96, high=100), 'gap': Cell(low=0, high=0)}
    """
    most = min_count - 1
    if rows < min_count:
        return dict.fromkeys(counts, Cell(0, most))
    small = [key for key, count in counts.items() if count is None or 0 < count < min_count]
    cells = {key: Cell(n, n) for key, n in counts.items() if n is not None and key not in small}
    if not small:
        return cells
    unnamed = rows - sum(count or 0 for count in counts.values())
    total = rows - sum(cell.low for cell in cells.values())
    covers = [(key, cell.low) for key, cell in cells.items() if cell.low]
    if unnamed >= min_count:
        small, covers = [key for key in small if key != rest], [(rest, 0), *covers]
    # Bounds say which cells are the small ones. So cells are given up until, by the hidden total alone,
    # the small ones could be anything up to their bound.
    bound, together = most, most * len(small)
    if unnamed >= min_count and min_count + most <= total <= together - most:
        return _filled(counts, cells | {rest: Cell(0, total)}, small, bound)
    for cover, count in covers:
        total += count
        if total - together >= min_count:
            return _filled(counts, cells | {cover: Cell(total - together, total)}, small, bound)
        small.append(cover)
        bound = together = together + min_count
    return dict.fromkeys(counts, Cell(0, rows))


def _filled(
    keys: Iterable[Key], cells: Mapping[Key, Cell], small: Collection[Key], bound: int
) -> dict[Key, Cell]:
    return {key: Cell(0, bound) if key in small else cells[key] for key in keys}
