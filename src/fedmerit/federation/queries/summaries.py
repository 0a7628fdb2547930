"""A site's own summaries of its columns and its label, from which a schema is agreed."""

import math
from collections import Counter
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from fedmerit.core import limits
from fedmerit.data.agreeing import oddities, summarising
from fedmerit.data.agreeing.features import Kind
from fedmerit.data.agreeing.summaries import Categories, Classes, Moments, Oddity, Summary
from fedmerit.data.harmonising import name_key
from fedmerit.federation.accounting import Event
from fedmerit.federation.disclosure import Rule, people_in
from fedmerit.federation.messages import Among, Noise, Sums
from fedmerit.federation.queries.numbers import NumberColumn, OfNumbers, OfTable
from fedmerit.federation.query import NOBODY, Poll, Query, Statistic, are_counts, registered
from fedmerit.federation.site import private
from fedmerit.federation.site.site_data import SiteData

_UNNAMED = {"cell": "", "rows": 1}


@registered
class Summarise(OfNumbers):
    """Summarise these columns.

    Attributes:
        names_only: Every count stands as the smallest that it could be, and there are no moments.
        without_wild: Take each mean and variance without the values that are far from all the rest.
        trims: Take them without the few who outweigh the rest, in place of giving none.
        quiet, coarse: Give no mean and variance for these, or rounded ones. Exact ones, taken from
            the total, would leave those of a few people at another site.
    """

    name = "summarise"
    reply = Summary
    leaves = (
        "Each number's mean and variance. The names, declared codes and rounded counts of categories. The "
        "line of any cell that looks like a slip or a stand-in."
    )
    behind = (
        "A category, or such a cell, is named only if enough people have it. A mean is withheld if too "
        "few people have a value. If a few outweigh the rest, it is withheld or leaves them out."
    )
    names_only: bool = False
    without_wild: bool = False
    trims: bool = False
    quiet: tuple[str, ...] = ()
    coarse: tuple[str, ...] = ()

    def compute(self, site: SiteData) -> Summary:
        numbers, categories = self._held(site), {}
        odd = {key: own.oddities for key, own in numbers.items()}
        if words := [key for key, kind in self.kinds.items() if kind == "category"]:
            table = site.table(self.among, words)
            for key in (key for key in words if key in table.columns):
                table.require_sound(column := table.columns[key])
                odd[key] = tuple(oddities.of_categories(table, column))
                categories[key] = summarising.categories(table, column, site.rule.least)
        if self.names_only:
            numbers, categories = {}, {k: _names(own, site.rule) for k, own in categories.items()}
            odd = {k: tuple(o.model_copy(update=_UNNAMED) for o in own) for k, own in odd.items()}
        return Summary(
            moments={key: self._moments(own, site.rule) for key, own in numbers.items()},
            categories=categories,
            classes=None,
            oddities={key: found for key, found in odd.items() if found},
            trimmed=tuple(key for key, own in numbers.items() if self._is_trimmed(own)),
        )

    def suppress(self, reply: Summary, site: SiteData) -> Summary:
        rule, numbers, moments = site.rule, self._held(site), {}
        for key, own in reply.moments.items():
            column = numbers[key]
            people = column.tails.people, column.missing[1]
            count = rule.part(own.count, own.count + column.missing[0], people)
            if key in self.quiet or self._is_telling(column):
                own = own.model_copy(update={"mean": None, "variance": None})
            elif key in self.coarse or count != own.count:
                own = _rounded(own, rule)
            moments[key] = own.model_copy(update={"count": count})
        categories = {key: self._blurred(key, own, site) for key, own in reply.categories.items()}
        odd = {key: tuple(_unnamed(o, rule) for o in own) for key, own in reply.oddities.items()}
        changes = {"moments": moments, "categories": categories, "oddities": odd}
        return reply.model_copy(update=changes)

    def people(self, reply: Summary, site: SiteData) -> ArrayLike:
        numbers = self._held(site)
        means = [numbers[key].tails for key, own in reply.moments.items() if own.mean is not None]
        counts = [n for own in reply.categories.values() for n in (own.rare, *own.counts.values())]
        cells = [o.people or o.rows for own in reply.oddities.values() for o in own if o.cell]
        dominated = [] if self.without_wild or self.trims else [own.dominating() for own in means]
        return [*(own.people for own in means), *dominated, *counts, *cells]

    def accepts(self, reply: Summary) -> bool:
        return reply.classes is None

    @property
    def hides_own_part(self) -> bool:
        return self.names_only

    def _held(self, site: SiteData) -> dict[str, NumberColumn]:
        return {key: own for key, own in self.numbers(site).items() if own.is_held}

    def _is_telling(self, column: NumberColumn) -> bool:
        # A site that a few wild cells dominate gave no moments with them to subtract these from.
        is_tamed = self.without_wild and column.wild
        return column.is_dominated and not (is_tamed or self._is_trimmed(column))

    def _is_trimmed(self, column: NumberColumn) -> bool:
        tails = column.tails
        return self.trims and 0 < tails.dominating() <= tails.people - tails.rule.least

    def _moments(self, column: NumberColumn, rule: Rule) -> Moments:
        count, mean, squares = column.tame if self.without_wild else column.whole
        if self._is_trimmed(column):
            count, mean, squares = column.tails.ordinary_moments()
        if column.tails.people < rule.least:
            return Moments(count=column.whole[0], mean=None, variance=None)
        return Moments(count=column.whole[0], mean=mean, variance=squares / count)

    def _blurred(self, key: str, own: Categories, site: SiteData) -> Categories:
        if self.names_only or own.filled is None:
            return own
        rule = site.rule
        rows, people = site.kept(("sides", self.among is None), lambda: self._sides(site))
        counts = {name: rule.rounded(count) for name, count in own.counts.items()}
        filled, rare = rule.part(own.filled, rows, people.get(key)), rule.rounded(own.rare)
        return own.model_copy(update={"counts": counts, "rare": rare, "filled": filled})

    def _sides(self, site: SiteData) -> tuple[int, dict[str, tuple[int, int]]]:
        """The rows and, with --person, the people with and without a value in each column."""
        table, found = site.table(self.among, ()), {}
        for key, column in () if table.persons is None else site.table(self.among).columns.items():
            empty = (column.missing | column.missing_word)[column.codes]
            found[key] = people_in(~empty, table.persons), people_in(empty, table.persons)
        return len(table), found


def _names(own: Categories, rule: Rule) -> Categories:
    counts = dict.fromkeys(own.counts, rule.least)
    return Categories(
        counts=counts, rare=0, merges_case=False, spellings=own.spellings, levels=own.levels
    )


def _unnamed(own: Oddity, rule: Rule) -> Oddity:
    """The line is enough for the site to find the cell."""
    is_few = rule.is_few(own.people or own.rows)
    return own.model_copy(update=_UNNAMED | {"people": None}) if is_few else own


def _rounded(own: Moments, rule: Rule) -> Moments:
    """To about what the rule's count of people would change."""
    if own.mean is None or not own.variance:
        return own

    def to_step(value: float, size: float) -> float:
        step = 2.0 ** math.floor(math.log2(2 * size * rule.least / own.count))
        return round(value / step) * step

    variance = to_step(own.variance, own.variance / 2) or own.variance
    mean = to_step(own.mean, own.variance**0.5)
    return own.model_copy(update={"mean": mean, "variance": variance})


class _OfClasses(OfTable):
    numeric: bool

    def held(self, site: SiteData) -> tuple[Classes, dict[str, int]]:
        return classes_of(site, self.numeric, self.among)


@registered
class NameClasses(_OfClasses):
    """Name the label's common classes or, given those that are `known` already, all the others."""

    name = "classes"
    reply = Classes
    leaves = "The names, declared codes and rounded counts of the label's classes."
    behind = (
        "A class that too few people have here goes without its count, and is not named at all if another "
        "site has enough people to name it."
    )
    known: tuple[str, ...] | None = None
    names_only: bool = False

    def compute(self, site: SiteData) -> Classes:
        found, people = self.held(site)
        least = site.rule.least
        if self.known is None:
            names = [name for name in found.counts if people[name] >= least]
        else:
            names = [name for name in found.counts if name not in self.known]
        return Classes(
            counts={name: least if self.names_only else found.counts[name] for name in names},
            spellings={name: found.spellings[name] for name in names},
            levels=found.levels.among(names),
        )

    def suppress(self, reply: Classes, site: SiteData) -> Classes:
        rule, people = site.rule, self.held(site)[1]
        counts = {
            n: rule.rounded(min(own, people[n]) if rule.is_few(people[n]) else own)
            for n, own in reply.counts.items()
        }
        return reply.model_copy(update={"counts": counts})

    def people(self, reply: Classes, site: SiteData) -> ArrayLike:
        return list(reply.counts.values())

    def accepts(self, reply: Classes) -> bool:
        return _are_classes(reply)

    @property
    def hides_own_part(self) -> bool:
        return self.names_only


def classes_of(
    site: SiteData, numeric: bool, among: Among | None
) -> tuple[Classes, dict[str, int]]:
    """With the people in each."""

    def count() -> tuple[Classes, dict[str, int]]:
        table = site.table(among, [name_key(site.label or "")])
        column = table.require(site.label or "", "--label")
        found = summarising.classes(table, column, numeric)
        keys = summarising.class_keys(column, numeric)
        return found, summarising.people_by_key(table, column, keys)

    return site.kept(("classes", numeric, among is None), count)


def _are_classes(found: Classes) -> bool:
    return all(found.counts.values()) and len(found.counts) <= limits.CLASSES


@registered
class ClassSizes(_OfClasses, Poll):
    name = "class-sizes"
    leaves = "The people in each of the label's classes."
    classes: tuple[str, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        people = self.held(site)[1]
        return np.array([people.get(name, 0) for name in self.classes], float)


@registered
class ClassCounts(_OfClasses, Statistic):
    name = "class-counts"
    is_total = True
    bits = 0
    leaves = "The rows in each of the label's classes."
    behind = "A class is counted only if all sites together have enough people in it."
    classes: tuple[str, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        counts = self.held(site)[0].counts
        return np.array([counts.get(name, 0) for name in self.classes], float)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return list(self.held(site)[1].values())

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums)


@registered
class CategoryCounts(Statistic):
    """For each column, its other filled cells and then the rows with each of the `names`."""

    name = "category-counts"
    permission = "sum"
    is_total = True
    bits = 0
    leaves = (
        "Under secure aggregation, the rows in each category that it names, and in all the rest."
    )
    behind = (
        "Each category has enough people at this site. The rest are counted only within the total."
    )
    names: dict[str, tuple[str, ...]]

    @property
    def columns_read(self) -> tuple[str, ...]:
        return tuple(self.names)

    def sums(self, site: SiteData) -> np.ndarray:
        table, found = site.table(needed=self.names), list[int]()
        for key, names in self.names.items():
            own = Categories(counts={}, rare=0, merges_case=False)
            if key in table.columns:
                own = summarising.categories(table, table.columns[key], site.rule.least)
            found += [own.rare, *(own.counts.get(name, 0) for name in names)]
        return np.array(found, float)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return reply.sums

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums)


@registered
class NoisedSummary(Query):
    """No cell is refused, as the refusal would be exact."""

    name = "noised-summary"
    permission = "summarise"
    reply = Summary
    only_in = ("epsilon",)
    leaves = "Means, variances, and the names and counts of common categories and classes."
    behind = "Each has the noise of differential privacy."
    kinds: dict[str, Kind] = Field(default_factory=dict)
    classes: Literal["words"] | None = None
    noise: Noise | None = None

    def compute(self, site: SiteData) -> Summary:
        if not (self.noise and site.is_private):
            raise site.out_of_turn()
        table, numbers, words = private.labelled(site.table(), site.label), {}, {}
        for key in (key for key in self.kinds if key in table.columns):
            column, kind = table.columns[key], self.kinds[key]
            if kind == "category":
                words[key] = summarising.category_counts(column)
            else:
                numbers[key] = (column.days if kind == "date" else column.stored_numbers)[
                    column.codes
                ]
        classes = None
        if self.classes and site.label:
            column = table.columns[name_key(site.label)]
            classes = Counter(column.cells.gather(column.codes).to_list())
        columns, least = len(self.kinds), site.rule.least
        return private.summary(columns, least, self.noise, numbers, words, classes)

    def people(self, reply: Summary, site: SiteData) -> ArrayLike:
        return NOBODY

    def accepts(self, reply: Summary) -> bool:
        return self.classes is None if reply.classes is None else _are_classes(reply.classes)

    @property
    def is_private(self) -> bool:
        return self.noise is not None

    @property
    def event(self) -> Event | None:
        if self.noise is None:
            return None
        return Event(rows="all", noise=self.noise.multiplier, count=1, delta=self.noise.delta)
