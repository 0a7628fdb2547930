"""A site's columns of numbers in brief. Each is read once, for all the queries that agree a schema.

The pooled mean and variance of each number, without a value that would show through them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from fedmerit.data.encoding import OTHER_REMEDIES
from fedmerit.data.kinds import Kind
from fedmerit.data.reading.table import Table
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import Moments, Oddity
from fedmerit.data.summarising import are_wild, of_numbers
from fedmerit.federation.disclosure.rule import (
    Rule,
    Tails,
    joined,
    moments_of,
    owners_of,
    people_in,
)
from fedmerit.federation.messages import Among, Sums
from fedmerit.federation.query import Poll, Statistic, registered
from fedmerit.federation.site.site_data import SiteData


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
        # A tables_on_disk site reads its table from disk.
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
    odd = tuple(of_numbers(table, column, values, is_date))
    if not any(own.far for own in odd):
        return NumberColumn(True, tails, gaps, 0, tails.within(0, np.inf), odd)
    wild = are_wild(values, is_date)
    return NumberColumn(
        True, tails, gaps, people_in(wild, owners), moments_of(values[~wild & ~empty]), odd
    )


# Distances from a column's centre. Within the first lies whoever is not exactly at it.
REACHES = np.append(1e-150, 2.0 ** np.arange(-40, 72, 0.25))
# A moment is an exact integer in 32-bit digits, wide enough for the square of any number that we read.
_DIGITS, _POINT = 32, 256


@registered
class NumberCensus(Poll):
    """`[columns, 5]`, in the order of `FIELDS`."""

    name = "number-census"
    permission = "summarise"
    only_in = ("exact",)
    leaves = (
        "For each number, the people with a value, with a gap or with a far-off cell, and whether "
        "a few dominate it."
    )
    kinds: dict[str, Kind]
    among: Among | None = None

    def sums(self, site: SiteData) -> np.ndarray:
        found = []
        for own in number_columns(site, self.kinds, self.among, self.needed).values():
            people, is_few = own.tails.people, own.tails.rule.is_few(own.tails.people)
            found.append(
                [people, own.gaps[1], own.wild, people * is_few, own.is_dominated and not is_few]
            )
        return np.array(found, float)


FILLED, MISSING_WORDS, WILD, AT_SMALL_SITES, DOMINATED_SITES = FIELDS = range(5)


class Reach(Poll):
    """Without `bounds`, `Tails.sharing` at each of `REACHES`. With them, the people beyond."""

    bounds: np.ndarray | None = None

    def of_tails(self, tails: list[Tails], centres: list[float]) -> np.ndarray:
        if self.bounds is None:
            return np.array(
                [own.sharing(c, REACHES) for own, c in zip(tails, centres, strict=True)]
            )
        each = zip(tails, centres, self.bounds.ravel(), strict=True)
        return np.array([own.beyond(centre, bound) for own, centre, bound in each], float)


@registered
class NumberReach(Reach):
    name = "number-reach"
    permission = "summarise"
    only_in = ("exact",)
    leaves = (
        "For a number that a few people may dominate, how many share its spread, and who lies far "
        "beyond."
    )
    kinds: dict[str, Kind]
    centres: dict[str, float]
    among: Among | None = None

    def sums(self, site: SiteData) -> np.ndarray:
        columns = number_columns(site, self.kinds, self.among, self.needed)
        return self.of_tails(
            [own.tails for own in columns.values()], [self.centres[k] for k in columns]
        )


@registered
class PooledMoments(Statistic):
    """For each column the count, the sum and the sum of squares, exactly.

    Attributes:
        of: All values, each site's middle one, or those that are not wild.
        bounds: Leave out whoever is farther than this from the column's centre.
        filled: Count the gaps of these columns as lying at the centre, since they are too few to count.
    """

    name = "moments"
    permission = "summarise"
    only_in = ("exact",)
    is_total = True
    bits = 0
    leaves = "Each number's count, sum and sum of squares, and its middle value."
    behind = (
        "Enough people of all sites have a value, and any few who would outweigh them are left out."
    )
    kinds: dict[str, Kind]
    of: Literal["all", "middle", "tame"] = "all"
    centres: dict[str, float] = Field(default_factory=dict)
    bounds: dict[str, float] = Field(default_factory=dict)
    filled: tuple[str, ...] = ()
    among: Among | None = None

    @classmethod
    def of_columns(cls, kinds: dict[str, Kind], **fields: Any) -> "PooledMoments":
        return cls(kinds=kinds, shape=(len(kinds), 1 + 2 * _DIGITS), **fields)

    def sums(self, site: SiteData) -> np.ndarray:
        found = []
        for key, own in number_columns(site, self.kinds, self.among).items():
            count, mean, squares = self._moments(key, own, key in self.filled and site.guarded)
            total, second = count * Fraction(mean), Fraction(squares) + count * Fraction(mean) ** 2
            found.append([count, *_digits(total), *_digits(second)])
        return np.array(found, float)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        columns = number_columns(site, self.kinds, self.among)
        whole = [own for key, own in columns.items() if self.of == "all" and key not in self.bounds]
        return [
            *(own.tails.people for own in columns.values()),
            *(own.tails.dominating() for own in whole),
        ]

    def moments(self, total: np.ndarray) -> dict[str, Moments]:
        found = {}
        for key, (count, *digits) in zip(self.kinds, total.astype(np.int64).tolist(), strict=True):
            mean, square = (
                Fraction(
                    sum(digit << 32 * i for i, digit in enumerate(own)), max(1, count) << _POINT
                )
                for own in (digits[:_DIGITS], digits[_DIGITS:])
            )
            variance = square - mean**2
            variance *= variance > Fraction(4, 2**_POINT) * (1 + abs(mean))
            known = {"mean": float(mean), "variance": float(variance)} if count else {}
            found[key] = Moments(count=count, **{"mean": None, "variance": None, **known})
        return found

    def is_plausible(self, sums: np.ndarray) -> bool:
        return bool((sums[:, 0] >= 0).all())

    def _moments(self, key: str, own: NumberColumn, is_filled: bool) -> tuple[int, float, float]:
        if self.of == "middle":
            return int(own.tails.people >= own.tails.rule.least), own.tails.middle, 0
        centre = self.centres.get(key, 0)
        found = (
            own.tame
            if self.of == "tame"
            else own.tails.within(centre, self.bounds.get(key, np.inf))
        )
        # Counting those left out would show how few they are.
        absent = (own.whole[0] - found[0]) * (self.of == "all") + own.gaps[0] * is_filled
        return joined(found, (absent, centre, 0))


def _digits(number: Fraction) -> list[int]:
    whole = round(number * 2**_POINT)
    if not whole:
        return [0] * _DIGITS
    digits = np.frombuffer(abs(whole).to_bytes(4 * _DIGITS, "little"), "<u4").astype(np.int64)
    return list((digits if whole > 0 else -digits).tolist())
