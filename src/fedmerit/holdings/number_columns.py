"""A site's columns of numbers in brief. Each is read once, for all the queries that agree a schema."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedmerit.data import oddities
from fedmerit.data.encoding import OTHER_REMEDIES
from fedmerit.data.kinds import Kind
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import Oddity
from fedmerit.data.table import Table
from fedmerit.disclosure.rule import Rule, owners_of, people_in
from fedmerit.disclosure.tails import Tails, moments_of
from fedmerit.holdings.site_data import SiteData
from fedmerit.protocol import Among


@dataclass(frozen=True)
class NumberColumn:
    """
    Attributes:
        gaps: The rows without a value, and the people.
        wild: The people with a cell that is far from all the rest.
        tame: The moments without those cells.
    """

    is_held: bool
    tails: Tails
    gaps: tuple[int, int]
    wild: int = 0
    tame: tuple[int, float, float] = (0, 0, 0)
    oddities: tuple[Oddity, ...] = ()

    @property
    def whole(self) -> tuple[int, float, float]:
        return self.tails.within(0, np.inf)

    @property
    def is_dominated(self) -> bool:
        """Whether its mean and variance would give a few people's values away."""
        return bool(self.tails.dominating() or self.tails.rule.is_few(self.wild))


def number_columns(
    site: SiteData, kinds: Mapping[str, Kind], among: Among | None, least: int = 1
) -> dict[str, NumberColumn]:
    """By the larger of the site's own rule and the study's `least`."""
    rule, tables = Rule(max(least, site.rule.least)), list[Table]()

    def read(key: str, kind: Kind) -> NumberColumn:
        # A frugal site reads its table from disk.
        tables[:] = tables or [site.table(among)]
        return _of_column(tables[0], key, kind == "date", key != name_key(site.label or ""), rule)

    return {
        key: site.kept((key, kind, among is None, rule), lambda key=key, kind=kind: read(key, kind))  # type: ignore[misc]
        for key, kind in kinds.items()
        if kind != "category"
    }


def _of_column(table: Table, key: str, is_date: bool, is_input: bool, rule: Rule) -> NumberColumn:
    column, owners = table.columns.get(key), owners_of(table.persons)
    values = np.full(len(table), np.nan)
    if column is not None:
        values = table.values(column, is_date, OTHER_REMEDIES * is_input, is_input)
    empty, tails = np.isnan(values), Tails.of(values, owners, rule)
    gaps = int(empty.sum()), people_in(empty, owners)
    if column is None:
        return NumberColumn(False, tails, gaps)
    odd = tuple(oddities.of_numbers(table, column, values, is_date))
    if not any(own.far for own in odd):
        return NumberColumn(True, tails, gaps, 0, tails.within(0, np.inf), odd)
    wild = oddities.are_wild(values, is_date)
    return NumberColumn(
        True, tails, gaps, people_in(wild, owners), moments_of(values[~wild & ~empty]), odd
    )
