"""The pooled mean and variance of each number, without a value that would show through them.

A site reads each column once, for all the queries that agree a schema.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from fedmerit.data.agreeing.features import Kind
from fedmerit.data.agreeing.oddities import are_wild, of_numbers
from fedmerit.data.agreeing.summaries import Moments, Oddity
from fedmerit.data.encoding import OTHER_REMEDIES
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import Table
from fedmerit.federation.disclosure import (
    Rule,
    Spread,
    Tails,
    joined,
    moments_of,
    owners_of,
    people_in,
)
from fedmerit.federation.messages import Among, Sums
from fedmerit.federation.query import Poll, Query, Statistic, registered
from fedmerit.federation.site.site_data import SiteData

# Distances from a column's centre. Within the first lies whoever is not exactly at it.
REACHES = np.append(1e-150, 2.0 ** np.arange(-40, 72, 0.25))
# A moment is an exact integer in 32-bit digits, wide enough for the square of any number that we read.
_DIGITS, _POINT = 32, 256
FILLED, MISSING_WORDS, WILD, AT_SMALL_SITES, DOMINATED_SITES = FIELDS = range(5)


@dataclass(frozen=True)
class NumberColumn:
    """
    Attributes:
        missing: The rows without a value, and the people.
        wild: The people with a cell that is far from all the rest.
        tame: The moments without those cells.
    """

    is_held: bool
    tails: Tails
    missing: tuple[int, int]
    wild: int = 0
    tame: Spread = (0, 0, 0)
    oddities: tuple[Oddity, ...] = ()

    @property
    def whole(self) -> Spread:
        return self.tails.within(0, np.inf)

    @property
    def is_dominated(self) -> bool:
        """Whether its mean and variance would give a few people's values away."""
        return bool(self.tails.dominating() or self.tails.rule.is_few(self.wild))


class OfTable(Query):
    """Exact, and before any row is encoded. A party to a vertical study answers `among` the matched."""

    permission = "summarise"
    only_in = ("exact",)
    among: Among | None = None


class OfNumbers(OfTable):
    kinds: dict[str, Kind]

    def numbers(self, site: SiteData, least: int = 1) -> dict[str, NumberColumn]:
        """By the larger of the site's own rule and the study's `least`."""
        # A table that is kept on disk is loaded once, and only if a column is still unread.
        rule, table = Rule(max(least, site.rule.least)), cache(lambda: site.table(self.among))

        def read(key: str, kind: Kind) -> NumberColumn:
            return _of_column(table(), key, kind == "date", key != name_key(site.label or ""), rule)

        return {
            key: site.kept((key, kind, self.among is None, rule), partial(read, key, kind))
            for key, kind in self.kinds.items()
            if kind != "category"
        }


def _of_column(table: Table, key: str, is_date: bool, is_input: bool, rule: Rule) -> NumberColumn:
    column, owners = table.columns.get(key), owners_of(table.persons)
    if column is None:
        tails = Tails.of(np.full(len(table), np.nan), owners, rule)
        return NumberColumn(
            False, tails, (len(table), people_in(np.ones(len(table), bool), owners))
        )
    by_cell = table.cell_values(column, is_date, OTHER_REMEDIES if is_input else "", is_input)
    values = by_cell.take(column.codes)
    empty, tails = np.isnan(values), Tails.of(values, owners, rule)
    missing = int(np.count_nonzero(empty)), people_in(empty, owners)
    odd = tuple(of_numbers(table, column, by_cell, values, is_date))
    if not any(own.far for own in odd):
        return NumberColumn(True, tails, missing, 0, tails.within(0, np.inf), odd)
    wild = are_wild(values, is_date)
    tame = moments_of(values[~wild & ~empty])
    return NumberColumn(True, tails, missing, people_in(wild, owners), tame, odd)


@registered
class NumberCensus(OfNumbers, Poll):
    """`[columns, 5]`, in the order of `FIELDS`."""

    name = "number-census"
    leaves = (
        "For each number, the people with a value, without one or with a far-off cell, and whether "
        "a few dominate it."
    )

    def sums(self, site: SiteData) -> np.ndarray:
        found = []
        for own in self.numbers(site, self.needed).values():
            people, is_few = own.tails.people, own.tails.rule.is_few(own.tails.people)
            at_small_site, dominated = (people, False) if is_few else (0, own.is_dominated)
            found.append([people, own.missing[1], own.wild, at_small_site, dominated])
        return np.array(found, float)


class Reach(Poll):
    """Without `bounds`, `Tails.sharing` at each of `REACHES`. With them, the people beyond."""

    bounds: np.ndarray | None = None

    def of_tails(self, tails: list[Tails], centres: list[float]) -> np.ndarray:
        if self.bounds is None:
            pairs = zip(tails, centres, strict=True)
            return np.array([own.sharing(centre, REACHES) for own, centre in pairs])
        each = zip(tails, centres, self.bounds.ravel(), strict=True)
        return np.array([own.beyond(centre, bound) for own, centre, bound in each], float)


@registered
class NumberReach(OfNumbers, Reach):
    name = "number-reach"
    leaves = (
        "For a number that a few people may dominate, how many share its spread, and who lies far "
        "beyond."
    )
    centres: dict[str, float]

    def sums(self, site: SiteData) -> np.ndarray:
        columns = self.numbers(site, self.needed)
        centres = [self.centres[key] for key in columns]
        return self.of_tails([own.tails for own in columns.values()], centres)


@registered
class PooledMoments(OfNumbers, Statistic):
    """For each column the count, the sum and the sum of squares, exactly.

    Attributes:
        of: All values, each site's middle one, or those that are not wild.
        bounds: Leave out whoever is farther than this from the column's centre.
        filled: Count these columns' missing values as lying at the centre, as they are too few to count.
    """

    name = "moments"
    is_total = True
    bits = 0
    leaves = "Each number's count, sum and sum of squares, and its middle value."
    behind = (
        "Enough people of all sites have a value, and any few who would outweigh them are left out."
    )
    of: Literal["all", "middle", "tame"] = "all"
    centres: dict[str, float] = Field(default_factory=dict)
    bounds: dict[str, float] = Field(default_factory=dict)
    filled: tuple[str, ...] = ()

    @classmethod
    def of_columns(cls, kinds: dict[str, Kind], **fields: Any) -> "PooledMoments":
        return cls(kinds=kinds, shape=(len(kinds), 1 + 2 * _DIGITS), **fields)

    def sums(self, site: SiteData) -> np.ndarray:
        found = []
        for key, own in self.numbers(site).items():
            count, mean, squares = self._spread(key, own, key in self.filled and site.guarded)
            total, second = count * Fraction(mean), Fraction(squares) + count * Fraction(mean) ** 2
            found.append([count, *_digits(total), *_digits(second)])
        return np.array(found, float)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        tails = {key: own.tails for key, own in self.numbers(site).items()}
        whole = [own for key, own in tails.items() if self.of == "all" and key not in self.bounds]
        return [own.people for own in tails.values()] + [own.dominating() for own in whole]

    def moments(self, total: np.ndarray) -> dict[str, Moments]:
        found = dict.fromkeys(self.kinds, Moments(count=0, mean=None, variance=None))
        for key, (count, *digits) in zip(self.kinds, total.astype(np.int64).tolist(), strict=True):
            if count:
                mean = _number(digits[:_DIGITS]) / count
                variance = _number(digits[_DIGITS:]) / count - mean**2
                variance *= variance > Fraction(4, 2**_POINT) * (1 + abs(mean))
                found[key] = Moments(count=count, mean=float(mean), variance=float(variance))
        return found

    def is_plausible(self, sums: np.ndarray) -> bool:
        return bool((sums[:, 0] >= 0).all())

    def readable(self, total: np.ndarray) -> dict[str, Any]:
        moments = {key: own.model_dump() for key, own in self.moments(total).items()}
        return {"sums": total, "moments": moments}

    def _spread(self, key: str, own: NumberColumn, is_filled: bool) -> Spread:
        if self.of == "middle":
            return int(own.tails.people >= own.tails.rule.least), own.tails.middle, 0
        centre, at_centre = self.centres.get(key, 0), own.missing[0] if is_filled else 0
        if self.of == "tame":
            found = own.tame
        else:
            found = own.tails.within(centre, self.bounds.get(key, np.inf))
            # Counting those left out would show how few they are.
            at_centre += own.whole[0] - found[0]
        return joined(found, (at_centre, centre, 0))


def _number(digits: list[int]) -> Fraction:
    return Fraction(sum(digit << 32 * place for place, digit in enumerate(digits)), 2**_POINT)


def _digits(number: Fraction) -> list[int]:
    whole = round(number * 2**_POINT)
    if not whole:
        return [0] * _DIGITS
    digits = np.frombuffer(abs(whole).to_bytes(4 * _DIGITS, "little"), "<u4").astype(np.int64)
    return list((digits if whole > 0 else -digits).tolist())
