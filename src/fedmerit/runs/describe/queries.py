"""What `describe` asks for its table, beside the summaries.

Quartiles over several sites, from means of neighbouring values (microaggregation).
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.core.frozen import Frozen
from fedmerit.data import summarising
from fedmerit.data.kinds import Kind
from fedmerit.data.reading.table import Table
from fedmerit.federation.disclosure.rule import Tails, owners_of, people_in
from fedmerit.federation.query import Query, are_counts, are_sums, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.runs.describe.suppression import ColumnCells, category_cells, number_cells


def _rows_of_enough(rows: np.ndarray, owners: np.ndarray | None, least: int) -> int:
    """So many of these rows are of at least that many people, whichever they are."""
    if owners is None:
        return least
    return 1 + int(np.sort(np.bincount(owners[rows]))[::-1][: least - 1].sum())


def _are_groups(groups: np.ndarray) -> bool:
    if groups.ndim != 2 or len(groups) > MOST_GROUPS or not are_sums(groups, (len(groups), 3)):
        return False
    return are_counts(groups[:, 0] - 1)


class BaselineCells(Frozen):
    columns: dict[str, ColumnCells]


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
        table, least = site.table(), site.rule.least
        found = {key: number_cells(*_sides(table, key), least) for key in self.numbers}
        for key, levels in self.levels.items():
            counts, rare = Counter[str](), 0
            if key in table.columns:
                own = summarising.categories(table, table.columns[key], least)
                for name, count in own.counts.items():
                    counts[self.spellings.get(key, {}).get(name, name)] += count
                rare = own.rare
            found[key] = category_cells(
                levels, counts, rare, len(table), least, self._few(table, key, least)
            )
        return BaselineCells(columns=found)

    @property
    def columns_read(self) -> tuple[str, ...]:
        return (*self.numbers, *self.levels)

    @staticmethod
    def _few(table: Table, key: str, least: int) -> tuple[bool, bool]:
        """Whether the unnamed rows, and the gaps, are those of a few people."""
        if table.persons is None or key not in table.columns:
            return False, False
        column = table.columns[key]
        empty = (column.missing | column.missing_word)[column.codes]
        named = np.isin(column.keys, list(summarising.categories(table, column, least).counts))
        rare, gaps = (
            people_in(rows, table.persons) for rows in (~empty & ~named[column.codes], empty)
        )
        return 0 < rare < least, 0 < gaps < least

    def people(self, reply: BaselineCells, site: SiteData) -> ArrayLike:
        return [low for own in reply.columns.values() for low, high in own.bounds if low == high]

    def accepts(self, reply: BaselineCells) -> bool:
        sizes = dict.fromkeys(self.numbers, 2) | {
            key: len(own) + 2 for key, own in self.levels.items()
        }
        return {key: len(own.bounds) for key, own in reply.columns.items()} == sizes


def _sides(table: Table, key: str) -> tuple[int, int, tuple[int, int]]:
    """The rows with a value, all rows, and the people with a value and with a gap."""
    column = table.columns.get(key)
    empty = np.ones(len(table), bool) if column is None else column.blank[column.codes]
    return (
        int((~empty).sum()),
        len(table),
        (people_in(~empty, table.persons), people_in(empty, table.persons)),
    )


QUARTERS = (0.25, 0.5, 0.75)
MOST_GROUPS = 200


class Spread(Frozen):
    """One column at one site.

    Attributes:
        quartiles: Withheld unless each quarter has the smallest count of values.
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
            found[key] = spread(
                values, _rows_of_enough(np.isfinite(values), owners, site.rule.least)
            )
        return Spreads(columns=found)

    def people(self, reply: Spreads, site: SiteData) -> ArrayLike:
        return [count for own in reply.columns.values() for count in own.groups[:, 0]]

    def accepts(self, reply: Spreads) -> bool:
        return all(_are_groups(own.groups) for own in reply.columns.values())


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
