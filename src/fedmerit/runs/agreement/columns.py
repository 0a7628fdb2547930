"""The sites' summaries of their columns and their label, asked for in the order that keeps them safe.

Agreeing the outcome of a study with `--time`: the event, and the grid on which curves are reported.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.data import disagreements, follow_up, labels
from fedmerit.data.kinds import Kind, column_names, left_out, require_one_unit
from fedmerit.data.pooling import pool_features, pool_moments
from fedmerit.data.schema import WILD_LIMIT, CategoryFeature, FollowUp, NumberFeature, Target
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import Classes, Moments, Profile, Summary
from fedmerit.federation.coordinator.secure_aggregation import named_once
from fedmerit.federation.coordinator.server import Federation, Verdict
from fedmerit.federation.queries import numbers
from fedmerit.federation.queries.numbers import PooledMoments
from fedmerit.federation.queries.summaries import (
    ClassCounts,
    ClassSizes,
    NameClasses,
    NoisedSummary,
    Summarise,
)
from fedmerit.models.census.polls import outweighed
from fedmerit.runs.study.settings import Study

_NOTHING = Moments(count=0, mean=None, variance=None)


@dataclass
class Summaries:
    """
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

    def features(
        self,
        kinds: Mapping[str, Kind],
        names: Mapping[str, str],
        rows: int,
        clips: str,
        noised: bool = False,
    ) -> tuple[tuple[NumberFeature, ...], tuple[CategoryFeature, ...], list[Notice]]:
        """`clips` is the family's."""
        flat = {key for key in self.extreme if not self.moments[key].variance}
        used = {key: kind for key, kind in kinds.items() if key not in flat}
        found, categories, unusable = pool_features(
            used, names, self.moments, self.own.values(), rows, noised
        )
        clipped = {"wild": self.extreme | self.wild, "extreme": self.extreme}.get(clips, set())
        changed = {"has_wild": True}, {"has_wild": True, "limit": WILD_LIMIT}
        found = tuple(
            f.model_copy(update=changed[f.key in clipped])
            if f.key in self.extreme | self.wild
            else f
            for f in found
        )
        reason = "all but fewer than --min-count people have the same value, and its sums would be theirs"
        return (
            found,
            categories,
            unusable + [left_out(names[key], reason) for key in kinds if key in flat],
        )


def summarise(federation: Federation, kinds: dict[str, Kind], tames: bool = False) -> Summaries:
    """If it `tames`, wild cells that at least double a column's spread are left out of its moments."""
    measured: dict[str, Kind] = {key: kind for key, kind in kinds.items() if kind != "category"}
    if federation.budget:
        own = federation.ask(federation.to_all(NoisedSummary(kinds=kinds)), Summary)
        return Summaries(own, own, {key: _joined(key, own) for key in measured})
    screen = _Screen(federation, measured)
    query = Summarise(
        kinds=kinds,
        quiet=screen.few(numbers.DOMINATED_SITES),
        coarse=screen.few(numbers.AT_SMALL_SITES),
    )
    own = own_summaries(federation, query)
    found = Summaries(
        own,
        federation.totals.named if federation.totals else own,
        screen.moments(),
        {*screen.bounds},
    )
    if tames and (wild := {key: measured[key] for key in screen.enough(numbers.WILD)}):
        for key, tame in _pooled(federation, PooledMoments.of_columns(wild, of="tame")).items():
            if 0 < 4 * (tame.variance or 0) < (found.moments[key].variance or 0):
                found.moments[key] = tame.model_copy(update={"count": found.moments[key].count})
                found.wild.add(key)
    if found.wild and not federation.totals:
        again = query.model_copy(
            update={
                "kinds": {key: measured[key] for key in sorted(found.wild)},
                "without_wild": True,
            }
        )
        for site, tamed in own_summaries(federation, again).items():
            found.own[site] = own[site].model_copy(
                update={"moments": own[site].moments | tamed.moments}
            )
    return found


def own_summaries(federation: Federation, query: Summarise) -> dict[str, Summary]:
    if federation.totals:
        return federation.totals.summaries(query)
    return federation.ask(federation.to_all(query), Summary)


def count_classes(
    federation: Federation, numeric: bool
) -> tuple[dict[str, Classes], dict[str, int]]:
    """Those that each site names, and the rows of each. These are rounded if any class is too small."""
    query = NameClasses(numeric=numeric, names_only=federation.totals is not None)
    common = federation.ask(federation.to_all(query), Classes)
    known = tuple(sorted({name for own in common.values() for name in own.counts}))
    rare = federation.ask(federation.to_all(query.model_copy(update={"known": known})), Classes)
    by_site = {
        site: Classes(
            counts=own.counts | rare[site].counts, spellings=own.spellings | rare[site].spellings
        )
        for site, own in common.items()
    }
    if federation.totals:
        federation.totals.lone[""] = named_once({site: own.counts for site, own in by_site.items()})
    names = tuple(sorted({name for own in by_site.values() for name in own.counts}))
    if not names:
        return by_site, {}
    least = federation.rule.least
    enough = federation.poll(
        ClassSizes(numeric=numeric, classes=names, shape=(len(names),), needed=least)
    ).enough
    # The rows less all the others would give a small class, so the smallest of those goes uncounted too.
    rough = {
        n: sum(own.counts.get(n, 0) for own in by_site.values()) if big else 1
        for n, big in zip(names, enough, strict=True)
    }
    counted = sorted(
        (n for n, big in zip(names, enough, strict=True) if big), key=rough.__getitem__
    )[not enough.all() :]
    if not counted:
        return by_site, rough
    totals = federation.total(
        ClassCounts(numeric=numeric, classes=tuple(counted), shape=(len(counted),))
    )
    return by_site, rough | dict(zip(counted, map(int, totals), strict=True))


def as_summaries(classes: Mapping[str, Classes]) -> dict[str, Summary]:
    return {site: Summary(moments={}, categories={}, classes=own) for site, own in classes.items()}


def extreme_notices(features: Iterable[NumberFeature], found: Summaries) -> Iterator[Notice]:
    """It is no caution where a site has named the cell, which draws its own."""
    named = {
        key
        for own in found.named.values()
        for key, odd in own.oddities.items()
        if any(o.far for o in odd)
    }
    for feature in (f for f in features if f.key in found.extreme):
        cut = f", and it is cut off at {feature.limit:g} such deviations" if feature.limit else ""
        detail = (
            f"In column {quoted(feature.name)}, fewer than --min-count people lie so far from the rest that "
            f"sums would show their rows. Its mean and deviation are those of the others{cut}."
        )
        yield Notice(
            kind="extreme-values",
            column=feature.name,
            detail=detail,
            caution=bool(cut) and feature.key not in named,
        )


class _Screen:
    """What polls say of the numbers, before any of their moments is asked for."""

    def __init__(self, federation: Federation, kinds: dict[str, Kind]) -> None:
        self._federation, self._kinds, least = federation, kinds, federation.rule.least
        self._verdict = Verdict(*np.zeros((2, 0, len(numbers.FIELDS)), bool))
        self.bounds: dict[str, float] = {}
        self._centres: dict[str, float] = {}
        if not kinds:
            return
        shape = len(kinds), len(numbers.FIELDS)
        self._verdict = federation.poll(
            numbers.NumberCensus(kinds=kinds, shape=shape, needed=least)
        )
        self._usable = {key: kinds[key] for key in self.enough(numbers.FILLED)}
        anyone = self._verdict.anyone[:, [numbers.DOMINATED_SITES, numbers.AT_SMALL_SITES]].any(
            axis=1
        )
        keys = () if federation.rule.is_off else self._keys(np.asarray(anyone))
        doubted = {key: kinds[key] for key in keys if key in self._usable}
        centred = doubted | {
            key: kinds[key] for key in self.few(numbers.MISSING_WORDS) if key in self._usable
        }
        if centred:
            middles = _pooled(federation, PooledMoments.of_columns(centred, of="middle"))
            self._centres = {key: own.mean or 0.0 for key, own in middles.items()}

        def poll(shape: tuple[int, ...], bounds: np.ndarray | None) -> Verdict:
            return federation.poll(
                numbers.NumberReach(
                    kinds=doubted, centres=self._centres, shape=shape, bounds=bounds, needed=least
                )
            )

        if doubted:
            bounds = zip(doubted, outweighed(poll, (len(doubted),), least).tolist(), strict=True)
            self.bounds = {key: bound for key, bound in bounds if bound < np.inf}

    def few(self, field: int) -> tuple[str, ...]:
        return self._keys(self._verdict.few[:, field])

    def enough(self, field: int) -> tuple[str, ...]:
        return self._keys(self._verdict.enough[:, field])

    def moments(self) -> dict[str, Moments]:
        found, filled = dict.fromkeys(self._kinds, _NOTHING), self.few(numbers.MISSING_WORDS)
        if self._kinds and self._usable:
            query = PooledMoments.of_columns(
                self._usable, centres=self._centres, bounds=self.bounds, filled=filled
            )
            found |= _pooled(self._federation, query)
        # A count below the rows says that there are gaps.
        return found | {
            key: found[key].model_copy(update={"count": max(0, found[key].count - 1)})
            for key in filled
        }

    def _keys(self, chosen: np.ndarray) -> tuple[str, ...]:
        return tuple(key for key, is_chosen in zip(self._kinds, chosen, strict=True) if is_chosen)


def _pooled(federation: Federation, query: PooledMoments) -> dict[str, Moments]:
    return query.moments(federation.total(query))


def _joined(key: str, summaries: Mapping[str, Summary]) -> Moments:
    parts = [own.moments[key] for own in summaries.values() if key in own.moments]
    count, pooled = sum(part.count for part in parts), pool_moments(parts)
    return Moments(count=count, mean=pooled and pooled[0], variance=pooled and pooled[1] ** 2)


def agree_survival(
    federation: Federation, study: Study, profiles: Mapping[str, Profile], notices: list[Notice]
) -> tuple[Target, dict[str, Summary]]:
    key = name_key(study.data.label or "")
    name, columns = column_names(profiles)[key], [p.columns[key] for p in profiles.values()]
    if not study.data.positive:
        follow_up.require_event_column(name, columns)
    numeric = labels.is_numeric(columns)
    classes, totals = count_classes(federation, numeric)
    target = labels.with_rows(
        follow_up.agree_event(key, name, numeric, classes, study.data.positive), totals
    )
    notices += follow_up.eventless_notices(target, classes, federation.rule.least)
    time = _agree_time(federation, study, profiles, notices)
    return target.model_copy(update={"time": time}), as_summaries(classes)


def _agree_time(
    federation: Federation, study: Study, profiles: Mapping[str, Profile], notices: list[Notice]
) -> FollowUp:
    key = name_key(study.data.time or "")
    name = column_names(profiles)[key]
    require_one_unit(name, {site: profile.columns[key] for site, profile in profiles.items()})
    found = summarise(federation, {key: "number"})
    moments = {site: own.moments[key] for site, own in found.own.items() if key in own.moments}
    mean, deviation = pool_moments([found.moments[key]]) or (0.0, 0.0)
    if deviation == 0:
        raise InputError(
            f"Column {quoted(name)} has one time for all but fewer than --min-count people, so events "
            "cannot be put in order. Check --time, or leave it out and use --model glm."
        )
    spreads = {s: (m.mean, m.variance**0.5) for s, m in moments.items() if m.mean and m.variance}
    notices += disagreements.unit_notices(name, spreads)
    return FollowUp(
        key=key,
        name=name,
        grid=follow_up.time_grid(mean, deviation, study.model.horizon),
        strata=federation.sites,
        horizon=study.model.horizon,
        threshold=study.evidence.threshold or 0.5,
    )
