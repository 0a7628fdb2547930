"""The sites' summaries of their columns, asked for in the order that keeps them safe."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import compress

import numpy as np

from fedmerit.core.errors import Notice, quoted
from fedmerit.data.agreeing.disagreements import number_notices, oddity_notices
from fedmerit.data.agreeing.features import (
    Kind,
    category_feature,
    column_names,
    kind_of,
    left_out,
    number_feature,
    pool_moments,
    require_one_unit,
)
from fedmerit.data.agreeing.summaries import (
    Moments,
    Profiles,
    Summary,
    categories_of,
    holders,
    moments_of,
)
from fedmerit.data.schema import WILD_LIMIT, CategoryFeature, NumberFeature
from fedmerit.federation.coordinator.server import Federation, Verdict
from fedmerit.federation.queries import numbers
from fedmerit.federation.queries.numbers import PooledMoments
from fedmerit.federation.queries.summaries import NoisedSummary, Summarise
from fedmerit.models.census.queries import outweighed

_NOTHING = Moments(count=0, mean=None, variance=None)
_DROWNED = "at this --epsilon, the sites have too few rows to summarise it"
_FLAT = "all but a few people (--min-count) have the same value, and its sums would be theirs"


@dataclass
class Summaries:
    """What the sites said of some columns.

    Attributes:
        own: Each site's. Under secure aggregation, one total of the categories.
        named: Each site's odd cells and the names of its categories.
        moments: Of all sites together.
        extreme: The numbers in which a few people outweigh the rest, whom the moments leave out.
        wild: Those whose moments leave out cells that are far from all the rest.
    """

    own: dict[str, Summary]
    named: Mapping[str, Summary]
    moments: dict[str, Moments]
    extreme: set[str] = field(default_factory=set)
    wild: set[str] = field(default_factory=set)

    @property
    def distorted(self) -> set[str]:
        """The wild columns in which such cells are no few people's, and so are not cut off in every model."""
        return self.wild - self.extreme

    def features(
        self,
        kinds: Mapping[str, Kind],
        names: Mapping[str, str],
        rows: int,
        clips: str,
        noised: bool = False,
    ) -> tuple[tuple[NumberFeature, ...], tuple[CategoryFeature, ...], list[Notice]]:
        """The numbers, the categories, and why any other is left out. `clips` is the family's."""
        flat = [key for key in kinds if key in self.extreme and not self.moments[key].variance]
        tamed = self.extreme | self.wild
        clipped = {"wild": tamed, "extreme": self.extreme}.get(clips, set())
        found, categories, unusable = [], [], []
        for key in (key for key in kinds if key not in flat):
            own = (
                category_feature(key, names[key], categories_of(key, self.own), rows)
                if kinds[key] == "category"
                else number_feature(key, names[key], kinds[key] == "date", self.moments[key], rows)
            )
            if isinstance(own, NumberFeature):
                limit = WILD_LIMIT if key in clipped else None
                found.append(own.model_copy(update={"has_wild": key in tamed, "limit": limit}))
            elif isinstance(own, CategoryFeature):
                categories.append(own)
            else:
                # Noise can hide any column, so no other cause can be named.
                unusable.append(left_out(names[key], _DROWNED if noised else own))
        unusable += [left_out(names[key], _FLAT) for key in flat]
        return tuple(found), tuple(categories), unusable


def summarise(federation: Federation, kinds: dict[str, Kind], tames: bool = False) -> Summaries:
    """If it `tames`, wild cells that at least double a column's spread are left out of its moments."""
    measured: dict[str, Kind] = {key: kind for key, kind in kinds.items() if kind != "category"}
    if federation.budget:
        own = federation.ask(federation.to_all(NoisedSummary(kinds=kinds)), Summary)
        return Summaries(own, own, {key: _joined(key, own) for key in measured})
    screen = _Screen(federation, measured)
    quiet, coarse = screen.few(numbers.DOMINATED_SITES), screen.few(numbers.AT_SMALL_SITES)
    query = Summarise(kinds=kinds, quiet=quiet, coarse=coarse)
    own, moments = federation.together(partial(own_summaries, federation, query), screen.moments)
    named = federation.totals.named if federation.totals else own
    found = Summaries(own, named, moments, {*screen.bounds})
    if tames and (wild := {key: measured[key] for key in screen.enough(numbers.WILD)}):
        for key, tame in _pooled(federation, PooledMoments.of_columns(wild, of="tame")).items():
            if 0 < 4 * (tame.variance or 0) < (found.moments[key].variance or 0):
                found.moments[key] = tame.model_copy(update={"count": found.moments[key].count})
                found.wild.add(key)
    if found.wild and not federation.totals:
        wild = {key: measured[key] for key in sorted(found.wild)}
        again = query.model_copy(update={"kinds": wild, "without_wild": True})
        for site, tamed in own_summaries(federation, again).items():
            own[site] = own[site].model_copy(update={"moments": own[site].moments | tamed.moments})
    return found


def own_summaries(federation: Federation, query: Summarise) -> dict[str, Summary]:
    if federation.totals:
        return federation.totals.summaries(query)
    return federation.ask(federation.to_all(query), Summary)


def extreme_notices(features: Iterable[NumberFeature], found: Summaries) -> Iterator[Notice]:
    """It is no caution where a site has named the cell, which draws its own."""
    for feature in (f for f in features if f.key in found.extreme):
        cut = f", and it is cut off at {feature.limit:g} such deviations" if feature.limit else ""
        detail = (
            f"In column {quoted(feature.name)}, too few people (--min-count) lie so far from the rest that "
            f"sums would show their rows. Its mean and deviation are those of the others{cut}."
        )
        odd = (one for own in found.named.values() for one in own.oddities.get(feature.key, ()))
        caution = bool(cut) and not any(one.far for one in odd)
        yield Notice(kind="extreme-values", column=feature.name, detail=detail, caution=caution)


def source_notices(
    federation: Federation, profiles: Profiles, keys: Iterable[str]
) -> Iterator[Notice]:
    """Of the numbers that a formula computes from. In a logarithm, a 999 or another unit would pass."""
    names, kinds = column_names(profiles), dict[str, Kind]()
    for key in sorted(keys):
        if (held := holders(key, profiles)) and kind_of(held.values()) == "number":
            require_one_unit(names[key], held)
            kinds[key] = "number"
    if not kinds:
        return
    found, rows = (
        summarise(federation, kinds, tames=True),
        sum(own.rows for own in profiles.values()),
    )
    numbers = found.features(kinds, names, rows, clips="")[0]
    yield from oddity_notices(numbers, found.named, found.distorted)
    for own in () if federation.totals else numbers:
        yield from number_notices(own, moments_of(own.key, found.own), holders(own.key, profiles))


class _Screen:
    """What polls say of the numbers, before any of their moments is asked for."""

    def __init__(self, federation: Federation, kinds: dict[str, Kind]) -> None:
        self._federation, self._kinds, least = federation, kinds, federation.rule.least
        self._verdict = Verdict(*np.zeros((2, 0, len(numbers.FIELDS)), bool))
        if kinds:
            shape = len(kinds), len(numbers.FIELDS)
            census = numbers.NumberCensus(kinds=kinds, shape=shape, needed=least)
            self._verdict = federation.poll(census)
        self._usable = {key: kinds[key] for key in self.enough(numbers.FILLED)}
        anyone = self._verdict.anyone
        at_risk = anyone[:, numbers.DOMINATED_SITES] | anyone[:, numbers.AT_SMALL_SITES]
        doubted = self._among_usable(() if federation.rule.is_off else compress(kinds, at_risk))
        self._centres: dict[str, float] = {}
        if centred := doubted | self._among_usable(self.few(numbers.MISSING_WORDS)):
            middles = _pooled(federation, PooledMoments.of_columns(centred, of="middle"))
            self._centres = {key: own.mean or 0.0 for key, own in middles.items()}
        reach = partial(numbers.NumberReach, kinds=doubted, centres=self._centres, needed=least)

        def poll(shape: tuple[int, ...], bounds: np.ndarray | None) -> Verdict:
            return federation.poll(reach(shape=shape, bounds=bounds))

        bounds = outweighed(poll, (len(doubted),), least).tolist() if doubted else []
        self.bounds = {key: own for key, own in zip(doubted, bounds, strict=True) if own < np.inf}

    def few(self, field: int) -> tuple[str, ...]:
        return tuple(compress(self._kinds, self._verdict.few[:, field]))

    def enough(self, field: int) -> tuple[str, ...]:
        return tuple(compress(self._kinds, self._verdict.enough[:, field]))

    def moments(self) -> dict[str, Moments]:
        found, filled = dict.fromkeys(self._kinds, _NOTHING), self.few(numbers.MISSING_WORDS)
        if self._usable:
            query = PooledMoments.of_columns(
                self._usable, centres=self._centres, bounds=self.bounds, filled=filled
            )
            found |= _pooled(self._federation, query)
        # A count below the rows says that some value is missing.
        for key in filled:
            found[key] = found[key].model_copy(update={"count": max(0, found[key].count - 1)})
        return found

    def _among_usable(self, keys: Iterable[str]) -> dict[str, Kind]:
        return {key: self._usable[key] for key in keys if key in self._usable}


def _pooled(federation: Federation, query: PooledMoments) -> dict[str, Moments]:
    return query.moments(federation.total(query))


def _joined(key: str, summaries: Mapping[str, Summary]) -> Moments:
    parts = moments_of(key, summaries).values()
    count, pooled = sum(part.count for part in parts), pool_moments(parts)
    return Moments(count=count, mean=pooled and pooled[0], variance=pooled and pooled[1] ** 2)
