"""A floor and a cap on each site's whole amount.

What each site would get if its merit lay at either end of its 95% interval.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from fedmerit.core.errors import InputError, quoted
from fedmerit.payouts.claims import Award, Claims, clipped
from fedmerit.payouts.money import (
    DIMENSIONS,
    Cents,
    as_amount,
    draw_down,
    exact,
    share,
    site_amounts,
    spread,
)
from fedmerit.payouts.terms import Terms

_UNSPENT = ""  # No site has this name.


@dataclass(frozen=True)
class Limits:
    floors: Mapping[str, Cents]
    caps: Mapping[str, Cents]

    @classmethod
    def of(cls, terms: Terms, sites: Collection[str]) -> "Limits":
        return cls(
            site_amounts("--floor", terms.floor, sites), site_amounts("--cap", terms.cap, sites)
        )

    def __bool__(self) -> bool:
        return bool(self.floors or self.caps)

    def ends(self, sites: Collection[str], pool: Cents) -> tuple[list[Cents], list[Cents]]:
        return [self.floors.get(s, 0) for s in sites], [self.caps.get(s, pool) for s in sites]

    def require_feasible(
        self, sites: Collection[str], pool: Cents, costs_first: Mapping[str, Cents]
    ) -> None:
        """`sites` are those that can be paid, and `costs_first` what they are repaid first."""
        for site in (site for site in sites if site in self.caps):
            for what, least in (("--floor", self.floors), ("--cost", costs_first)):
                if least.get(site, 0) > self.caps[site]:
                    raise InputError(
                        f"The {what} of {quoted(site)}, {as_amount(least[site])}, is above its "
                        f"--cap, {as_amount(self.caps[site])}. Change one of them."
                    )
        floors = {site: self.floors.get(site, 0) for site in sites}
        needed = sum(max(floor, costs_first.get(site, 0)) for site, floor in floors.items())
        if any(floors.values()) and needed > pool:
            also = ", with the costs that come first," * (needed > sum(floors.values()))
            raise InputError(
                f"The floors{also} take {as_amount(needed)}, and the pool is {as_amount(pool)}. "
                "Lower --floor, or raise --pool."
            )


def bounded(
    fixed: np.ndarray, scaled: np.ndarray, floors: np.ndarray, caps: np.ndarray, pool: Cents
) -> np.ndarray:
    """`fixed + level * scaled` within the limits, at the level that spends the pool or else the most.

    The total is piecewise linear in the level, so arrays of fractions give an exact answer.
    """

    def at(level: float) -> np.ndarray:
        return np.minimum(np.maximum(fixed + level * scaled, floors), caps)

    moves = scaled > 0
    meets = [(limit - fixed)[moves] / scaled[moves] for limit in (floors, caps)]
    bends = np.unique(np.concatenate([np.zeros(1, fixed.dtype), *meets]).clip(0)).tolist()
    place = bisect_left(bends, pool, key=lambda level: at(level).sum())
    if place in (0, len(bends)):
        return at(bends[-1] if place else 0)
    low, high = at(bends[place - 1]), at(bends[place])
    return low + (high - low) * (pool - low.sum()) / (high.sum() - low.sum())


def apply_limits(award: Award, limits: Limits, pool: Cents) -> None:
    """Sites that are at no limit give or gain in proportion to what they get beyond their costs."""
    sites = list(award.parts)
    before = {site: award.total(site) for site in sites}
    costs = [award.parts[site].get("costs", 0) for site in sites]
    rest = [before[site] - cost for site, cost in zip(sites, costs, strict=True)]
    fixed, scaled, floors, caps = (
        np.array(list(map(Fraction, cents))) for cents in (costs, rest, *limits.ends(sites, pool))
    )
    owed = dict(zip(sites, bounded(fixed, scaled, floors, caps, pool), strict=True))
    after = share(int(sum(owed.values())), owed)
    changes = {site: after[site] - before[site] for site in sites}
    for site, change in changes.items():
        award.parts[site]["adjustment"] = change
        if change > 0 and after[site] == limits.floors.get(site):
            award.limited[site] = "floor"
        elif after[site] == limits.caps.get(site):
            award.limited[site] = "cap"
    _move(award, changes)


def _move(award: Award, changes: Mapping[str, Cents]) -> None:
    """Money moves within each period, so that none exceeds its budget."""
    freed = [0] * len(award.payments)
    for site in (site for site, change in changes.items() if change < 0):
        cuts = spread(-changes[site], [Fraction(paid.get(site, 0)) for paid in award.payments])
        for place, cut in enumerate(cuts):
            award.payments[place][site] = award.payments[place].get(site, 0) - cut
            freed[place] += cut
    gains = {site: change for site, change in changes.items() if change > 0}
    handed = draw_down(freed, gains | {_UNSPENT: -sum(changes.values())})
    for paid, extra in zip(award.payments, handed, strict=True):
        paid.update({site: paid.get(site, 0) + extra[site] for site in gains})


_MOST_REPAID = 30


@dataclass(frozen=True)
class Range:
    """Of a site's amount, and of its share of merit. Each is empty if it is not known."""

    amounts: tuple[Cents, ...] = ()
    shares: tuple[float, ...] = ()


def amount_ranges(
    claims: Claims,
    award: Award,
    terms: Terms,
    limits: Limits,
    pool: Cents,
    repay: Callable[[Claims], Award],
) -> dict[str, Range]:
    """`claims` are those of the sites that can be paid."""
    sites = list(claims.totals)
    if terms.is_offer or not sites:
        return {}
    is_fixed = claims.by_rows or not terms.percents["merit"]
    if claims.by_rows or not claims.value_ranges:
        return {site: Range((award.total(site),) * 2) for site in sites if is_fixed}
    values = np.array([float(total) for total in claims.totals.values()])
    is_small = len(sites) <= _MOST_REPAID
    is_quick = terms.reward == "proportional" and (len(award.payments) == 1 or not is_small)
    quick, found = _Resharing(award, limits, pool, values) if is_quick else None, {}
    for place, (site, ends) in enumerate(zip(sites, _ends(claims, values), strict=True)):
        amounts = []
        if is_fixed:
            amounts = [award.total(site)]
        elif quick:
            amounts = [quick.amount(place, end) for end in ends]
        elif is_small:
            amounts = [repay(_revalued(claims, end, values)).total(site) for end in ends]
        amounts += [award.total(site)] * bool(amounts)
        shares = [float(_shares(end)[place]) for end in (*ends, values)]
        found[site] = Range(
            (min(amounts), max(amounts)) if amounts else (), (min(shares), max(shares))
        )
    return found


def _ends(claims: Claims, values: np.ndarray) -> Iterator[list[np.ndarray]]:
    """For each site, everyone's values when its own merit is least, and when it is most."""
    sites = list(claims.totals)
    scales = np.array([float(claims.merit_scale(site)) for site in sites])
    bounds = np.array([claims.value_ranges[site] for site in sites]).T * scales
    positive = clipped(claims.measured)
    everyone = sum(positive.values())
    for place, site in enumerate(sites):
        own = np.arange(len(sites)) == place
        if site in claims.share_ranges and (values[~own] > 0).any():
            others = float(everyone - positive[site])
            shares = np.minimum(claims.share_ranges[site], 1 - 1e-12)
            yield [np.where(own, scales * others * s / (1 - s), values) for s in shares]
        else:
            # With no rival above zero, what matters is how high the rivals may really be.
            yield [np.where(own, bounds[side], bounds[1 - side]) for side in (0, 1)]


def _shares(values: np.ndarray) -> np.ndarray:
    positive = values.clip(0) if (values > 0).any() else np.ones(len(values))
    return positive / positive.sum()


class _Resharing:
    """The merit part shared again in floating point, which is quick for hundreds of sites."""

    def __init__(self, award: Award, limits: Limits, pool: Cents, values: np.ndarray) -> None:
        def part(name: str) -> np.ndarray:
            return np.array([own.get(name, 0) for own in award.parts.values()], float)

        self._costs, self._fixed = part("costs"), sum(map(part, ("base", "rows", *DIMENSIONS)))
        self._merit, self._pool = part("merit").sum(), pool
        # Paying period by period departs from the shares of the totals by this much.
        self._offset = (part("merit") - self._merit * _shares(values)) * (len(award.payments) > 1)
        self._limits = np.array(limits.ends(award.parts, pool), float) if limits else None

    def amount(self, place: int, values: np.ndarray) -> Cents:
        scaled = self._fixed + (self._merit * _shares(values) + self._offset).clip(0, self._merit)
        if self._limits is None:
            return round(self._costs[place] + scaled[place])
        floors, caps = self._limits
        return round(bounded(self._costs, scaled, floors, caps, self._pool)[place])


def _revalued(claims: Claims, values: np.ndarray, before: np.ndarray) -> Claims:
    shifts = dict(zip(claims.totals, map(exact, (values - before).tolist()), strict=True))
    periods = (
        replace(
            period,
            contributions={
                site: value + shifts[site] * period.presence[site] / (claims.merit_scale(site) or 1)
                for site, value in period.contributions.items()
            },
        )
        for period in claims.periods
    )
    totals = {site: total + shifts[site] for site, total in claims.totals.items()}
    return replace(claims, totals=totals, periods=tuple(periods))
