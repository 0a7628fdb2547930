"""The pooled mean and variance of each number, without a value that would show through them.

A site reads each column once, for all the queries that agree a schema.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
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
from fedmerit.federation import small_tails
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
        whole: The moments of all its values.
        missing: The rows without a value, and the people.
        wild: The people with a cell that is far from all the rest.
        tame: The moments without those cells.
    """

    is_held: bool
    tails: Tails
    whole: Spread
    missing: tuple[int, int]
    wild: int = 0
    tame: Spread = (0, 0, 0)
    oddities: tuple[Oddity, ...] = ()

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
        rule = Rule(max(least, site.rule.least))
        read = site.kept(
            ("numbers", self.among is None, rule), dict[tuple[str, Kind], NumberColumn]
        )
        asked = [own for own in self.kinds.items() if own[1] != "category"]
        # A table that is kept on disk is loaded once, and only if a column is still unread.
        if unread := [own for own in asked if own not in read]:
            table = site.table(self.among, {key for key, _ in unread})
            found = _read(table, unread, name_key(site.label or ""), rule)
            read |= zip(unread, found, strict=True)
        return {own[0]: read[own] for own in asked}


def _read(
    table: Table, asked: list[tuple[str, Kind]], label: str, rule: Rule
) -> Iterator[NumberColumn]:
    owners = owners_of(table.persons)
    is_small = owners is None and len(table) <= small_tails.MOST_ROWS
    for batch in [asked] if is_small else ([own] for own in asked):
        columns = [_values(table, key, kind == "date", key != label) for key, kind in batch]
        if is_small:
            found = small_tails.tails_of_each([values for _, values in columns], rule)
        else:
            found = [(tails := Tails.of(columns[0][1], owners, rule), tails.within(0, np.inf))]
        for (key, kind), (by_cell, values), (tails, whole) in zip(
            batch, columns, found, strict=True
        ):
            absent = len(values) - whole[0]
            missing = absent, absent and people_in(np.isnan(values), owners)
            if (column := table.columns.get(key)) is None:
                yield NumberColumn(False, tails, whole, missing)
                continue
            odd, wild, tame = (
                tuple(of_numbers(table, column, by_cell, values, kind == "date")),
                0,
                whole,
            )
            if any(own.far for own in odd):
                is_wild = are_wild(values, kind == "date")
                wild, tame = (
                    people_in(is_wild, owners),
                    moments_of(values[~is_wild & ~np.isnan(values)]),
                )
            yield NumberColumn(True, tails, whole, missing, wild, tame, odd)


def _values(table: Table, key: str, is_date: bool, is_input: bool) -> tuple[np.ndarray, np.ndarray]:
    """Of the distinct cells, and of the rows."""
    if (column := table.columns.get(key)) is None:
        return np.zeros(0), np.full(len(table), np.nan)
    by_cell = table.cell_values(column, is_date, OTHER_REMEDIES if is_input else "", is_input)
    return by_cell, by_cell.take(column.codes)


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
        spreads = [
            self._spread(key, own, key in self.filled and site.guarded)
            for key, own in self.numbers(site).items()
        ]
        found = np.empty((len(spreads), 1 + 2 * _DIGITS))
        found[:, 0] = [own[0] for own in spreads]
        sums = [total for own in spreads for total in _first_two(*own)]
        found[:, 1:] = _digits(sums).reshape(-1, 2 * _DIGITS)
        return found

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
            found = own.tails.within(centre, self.bounds[key]) if key in self.bounds else own.whole
            # Counting those left out would show how few they are.
            at_centre += own.whole[0] - found[0]
        return joined(found, (at_centre, centre, 0))


def _number(digits: list[int]) -> Fraction:
    return Fraction(sum(digit << 32 * place for place, digit in enumerate(digits)), 2**_POINT)


def _first_two(count: int, mean: float, squares: float) -> tuple[int, int]:
    """The sum and the sum of squares, in units of the last digit."""
    (top, bottom), (upper, lower) = (
        float(mean).as_integer_ratio(),
        float(squares).as_integer_ratio(),
    )
    total, second = int(count) * top, upper * bottom**2 + int(count) * top**2 * lower
    return _rounded(total << _POINT, bottom), _rounded(second << _POINT, lower * bottom**2)


def _rounded(top: int, bottom: int) -> int:
    whole, rest = divmod(top, bottom)
    return round(Fraction(top, bottom)) if rest else whole


def _digits(numbers: list[int]) -> np.ndarray:
    packed = b"".join(abs(own).to_bytes(4 * _DIGITS, "little") for own in numbers)
    signs = np.array([-1 if own < 0 else 1 for own in numbers], np.int64)
    return np.frombuffer(packed, "<u4").reshape(-1, _DIGITS) * signs[:, None]
