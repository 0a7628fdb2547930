"""What a site gives for the baseline table: counts with the small ones hidden, and quartiles.

A site's cells of one column add up to its rows, so a small cell is hidden together with a larger
one. A total over sites is then given as a range, built only from what a reader can already tell, so
subtracting the other sites from it shows nothing more.

Quartiles over several sites come from means of neighbouring values (microaggregation).
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing import summarising
from fedmerit.data.agreeing.features import Kind
from fedmerit.data.agreeing.summaries import Categories
from fedmerit.federation.disclosure import Tails, owners_of, people_in
from fedmerit.federation.query import Query, are_counts, are_sums, registered
from fedmerit.federation.site.site_data import SiteData

QUARTERS = (0.25, 0.5, 0.75)
MOST_GROUPS = 200
Key = TypeVar("Key", bound=Hashable)


class Cell(NamedTuple):
    """A count lies from `low` to `high`. A hidden one shows neither."""

    low: NonNegativeInt
    high: NonNegativeInt

    @property
    def exact(self) -> int | None:
        return self.low if self.low == self.high else None


class BaselineCells(Frozen):
    """The rows with a number; or with each level and then with any other. Last, those with no value."""

    columns: dict[str, tuple[Cell, ...]]


@registered
class CountBaseline(Query):
    """Count the rows with a value in each number, and with each of these `levels` in each category.

    `spellings` maps a site's own way of writing yes and no to the level.
    """

    name = "baseline"
    permission = "summarise"
    reply = BaselineCells
    only_in = ("table", "exact", "open")
    leaves = "For the baseline table, the rows in each category and with a missing value."
    behind = "A small count is given as a range, and so is a larger one that would show it by subtraction."
    numbers: tuple[str, ...]
    levels: dict[str, tuple[str, ...]]
    spellings: dict[str, dict[str, str]]

    def compute(self, site: SiteData) -> BaselineCells:
        table, least, found = site.table(), site.rule.least, {}
        for key in self.numbers:
            column = table.columns.get(key)
            empty = column.blank[column.codes] if column else np.ones(len(table), bool)
            people = people_in(~empty, table.persons), people_in(empty, table.persons)
            found[key] = number_cells(int((~empty).sum()), len(table), people, least)
        for key in self.levels:
            own, are_few = Categories(counts={}, rare=0, merges_case=False), [False, False]
            if column := table.columns.get(key):
                own = summarising.categories(table, column, least)
            if column and table.persons is not None:
                empty = (column.missing | column.missing_word)[column.codes]
                rare = ~empty & ~np.isin(column.keys, list(own.counts))[column.codes]
                are_few = [0 < people_in(rows, table.persons) < least for rows in (rare, empty)]
            found[key] = self.category_cells(key, own, len(table), least, are_few)
        return BaselineCells(columns=found)

    def category_cells(
        self,
        key: str,
        own: Categories,
        rows: int,
        least: int,
        are_few: Iterable[bool] = (),
        is_total: bool = False,
    ) -> tuple[Cell, ...]:
        """`are_few` says whether the rare rows, and those with no value, are a few people's."""
        levels, named = self.levels[key], Counter[str]()
        for name, count in own.counts.items():
            named[self.spellings.get(key, {}).get(name, name)] += count
        other, last, missing = len(levels), len(levels) + 1, rows - own.rare - named.total()
        order = sorted(range(other), key=lambda place: named[levels[place]])
        counts = {place: named.get(levels[place], None if own.rare else 0) for place in order}
        counts |= {other: None if None in counts.values() else own.rare, last: missing}
        smallest = _covering(least, compress((own.rare, missing), are_few))
        cells = suppress(counts, rows, smallest, other)
        if own.rare and (is_total or not named):
            # A level may then have any number of rows among the unnamed ones.
            lows = {place: 0 if place == other else cell.low for place, cell in cells.items()}
            spare = rows - sum(lows.values())
            for place in (place for place in range(last) if is_total or cells[place].exact is None):
                cells[place] = Cell(lows[place], max(cells[place].high, lows[place] + spare))
        return tuple(cells[place] for place in range(last + 1))

    @property
    def columns_read(self) -> tuple[str, ...]:
        return (*self.numbers, *self.levels)

    def people(self, reply: BaselineCells, site: SiteData) -> ArrayLike:
        return [low for cells in reply.columns.values() for low, high in cells if low == high]

    def accepts(self, reply: BaselineCells) -> bool:
        sizes = dict.fromkeys(self.numbers, 2) | {k: len(own) + 2 for k, own in self.levels.items()}
        return {key: len(cells) for key, cells in reply.columns.items()} == sizes


def number_cells(filled: int, rows: int, people: tuple[int, int], least: int) -> tuple[Cell, ...]:
    """`people` are those with a value, and those without."""
    counts = {"filled": filled, "missing": rows - filled}
    few = [count for count, own in zip(counts.values(), people, strict=True) if own < least]
    cells = suppress(counts, rows, _covering(least, few), "")
    return cells["filled"], cells["missing"]


def _covering(least: int, few: Iterable[int]) -> int:
    """A smallest cell that hides all these rows of a few people, and does not say how many they are."""
    return least * (1 + max(few, default=0) // least)


def suppress(
    counts: Mapping[Key, int | None], rows: int, min_count: int, rest: Key
) -> dict[Key, Cell]:
    """The cells as they may be published beside their total.

    Args:
        counts: Cells that add up to `rows`, in the order in which they are given up to cover a small
            one. None is a count under `min_count` that the site did not name.
        rest: The cell of all else. It alone may be large while it is None.

    >>> suppress({"f": 2, "m": 98, "missing": 0}, 100, 5, "missing")
    {'m': Cell(low=96, high=100), 'missing': Cell(low=0, high=0), 'f': Cell(low=0, high=4)}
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
        return cells | {rest: Cell(0, total)} | dict.fromkeys(small, Cell(0, bound))
    for cover, count in covers:
        total += count
        if total - together >= min_count:
            cells[cover] = Cell(total - together, total)
            return cells | dict.fromkeys(small, Cell(0, bound))
        small.append(cover)
        bound = together = together + min_count
    return dict.fromkeys(counts, Cell(0, rows))


class Spread(Frozen):
    """One column at one site.

    Attributes:
        quartiles: None unless each quarter has the smallest count of values.
        groups: In ascending order: the values' count, their mean, and 1 if they are all equal.
    """

    quartiles: tuple[float, float, float] | None
    groups: np.ndarray


class Spreads(Frozen):
    columns: dict[str, Spread]


@registered
class Quantiles(Query):
    name = permission = "quantiles"
    reply = Spreads
    leaves = "Quartiles of the numeric columns, and means of neighbouring values."
    behind = (
        "Each mean has enough people, and a value that outweighs the rest counts as the next one."
    )
    kinds: dict[str, Kind]

    def compute(self, site: SiteData) -> Spreads:
        table, found = site.table(), {}
        owners = owners_of(table.persons)
        for key in (key for key in self.kinds if key in table.columns):
            values = table.values(table.columns[key], self.kinds[key] == "date", implied=True)
            if (tails := Tails.of(values, owners, site.rule)).dominating():
                values = values.clip(*tails.ordinary_span())
            enough = site.rule.least
            if owners is not None:
                # So many rows are of enough people, whichever rows they are.
                visits = np.sort(np.bincount(owners[np.isfinite(values)]))[::-1]
                enough = 1 + int(visits[: enough - 1].sum())
            found[key] = spread(values, enough)
        return Spreads(columns=found)

    def people(self, reply: Spreads, site: SiteData) -> ArrayLike:
        return [count for own in reply.columns.values() for count in own.groups[:, 0]]

    def accepts(self, reply: Spreads) -> bool:
        return all(
            g.ndim == 2
            and len(g) <= MOST_GROUPS
            and are_sums(g, (len(g), 3))
            and are_counts(g[:, 0] - 1)
            for g in (own.groups for own in reply.columns.values())
        )


def spread(values: np.ndarray, min_count: int) -> Spread:
    values = np.sort(values[np.isfinite(values)])
    if len(values) < min_count:
        return Spread(quartiles=None, groups=np.zeros((0, 3)))
    size, ends = max(min_count, -(-len(values) // MOST_GROUPS)), [0]
    while len(values) - ends[-1] >= 2 * size:
        start = ends[-1]
        # A run of equal values stays whole, which keeps a common value exact.
        end = max(start + size, int(values.searchsorted(values[start], "right")))
        ends.append(min(end, len(values) - size))
    groups = [
        (len(part), part[0] if (tied := part[0] == part[-1]) else part.mean(), tied)
        for part in np.split(values, ends[1:])
    ]
    quartiles = np.quantile(values, QUARTERS).tolist() if len(values) >= 4 * min_count else None
    return Spread(quartiles=quartiles, groups=np.array(groups, float))


def pooled_quartiles(spreads: Iterable[Spread], whole: bool, min_count: int) -> list[float] | None:
    """Exact where every group is of equal values. `whole` says that all values are whole numbers."""
    values = np.concatenate([np.zeros(0), *(_rebuilt(own.groups) for own in spreads)])
    if len(values) < 4 * min_count:
        return None
    return list(np.quantile(values.round() if whole else values, QUARTERS).tolist())


def _rebuilt(groups: np.ndarray) -> np.ndarray:
    """Stand-ins for the sorted values: a line through each group's middle, flat across equal ones."""
    if not len(groups):
        return np.zeros(0)
    counts, means, tied = groups.T
    middles, reach = counts.cumsum() - (counts + 1) / 2, tied * (counts - 1) / 2
    ranks = np.column_stack([middles - reach, middles + reach]).ravel()
    return np.asarray(np.interp(np.arange(counts.sum()), ranks, means.repeat(2)))
