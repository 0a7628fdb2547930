"""Proportional sharing (Zhou et al. 2021), and each amount's range over the interval of its merit.

A fixed budget is shared in parts: costs first, then a base, rows and merit. Floors and caps come last.

Amounts are exact fractions, and the largest remainders get the last cents. What each site gets beyond its
costs is scaled by one factor, so that the amounts spend the pool within their limits. With periods, each
budget goes to the sites present, by their values had the run stopped there. Money for merit that nobody
earns in a period moves to the next.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.payouts.claims import (
    Award,
    Cents,
    Claims,
    apportion,
    as_amount,
    clipped,
    draw_down,
    exact,
    share_out,
    site_amounts,
    spread,
)
from fedmerit.payouts.terms import DIMENSIONS, Terms
from fedmerit.payouts.wording import UNCLAIMED

ByPeriod = list[dict[str, Cents]]
_UNSPENT = ""  # No site has this name.
_MOST_REPAID = 30


def flexible(claims: Claims, cap: Cents | None) -> Award:
    costs, values = claims.costs, clipped(claims.totals)
    if not claims.has_costs:
        raise InputError(
            "flexible sets the budget from the sites' costs. Give --cost, or a cost column."
        )
    total, notes = sum(values.values()), []
    needs = [costs[site] * total / value for site, value in values.items() if value]
    needed = math.ceil(max(needs, default=max(costs.values()) * len(costs)))
    uncovered = [site for site, value in values.items() if costs[site] and not value]
    if total and uncovered:
        notes.append(
            f"No budget can cover the cost of {listed(uncovered)}, whose contribution is not "
            "positive, so it does not count toward the budget."
        )
    if cap is not None and cap < needed:
        notes.append(f"Covering the costs takes {as_amount(needed)}, but only the pool is paid.")
    budget = needed if cap is None else min(cap, needed)
    figures: dict[str, float | str] = {"budget_needed": as_amount(needed)}
    return Award([share_out(budget, values)], figures=figures, notes=notes)


def proportional(claims: Claims, pool: Cents, terms: Terms) -> Award:
    periods = [period for period in claims.periods if period.budget is not None]
    budgets = [period.budget or 0 for period in periods] or [pool]
    paid: dict[str, ByPeriod] = {}
    if terms.costs_first:
        paid["costs"] = _repaid(claims.costs, budgets)
        budgets = [b - sum(bills.values()) for b, bills in zip(budgets, paid["costs"], strict=True)]
    by_part = draw_down(budgets, apportion(sum(budgets), terms.percents))
    pots = {part: [own[part] for own in by_part] for part, size in terms.percents.items() if size}
    notes: list[str] = []
    if "base" in pots:
        weights = [_by_owner(period.presence, claims.owners) for period in periods]
        whole = _by_owner({site: claims.present(site) for site in claims.totals}, claims.owners)
        paid["base"] = _shared(pots["base"], weights, whole)
    if "rows" in pots:
        whole = {site: claims.rows[site] for site in claims.totals}
        paid["rows"] = _shared(pots["rows"], [period.rows for period in periods], whole)
    for part in (part for part in DIMENSIONS if part in pots):
        brought = {site: claims.dimensions[part][site] for site in claims.totals}
        if not any(brought.values()):
            notes.append(UNCLAIMED.format(part))
            brought = {site: claims.rows[site] for site in claims.totals}
        paid[part] = [apportion(pot, brought) for pot in pots[part]]
    if "merit" in pots and periods:
        paid["merit"] = _by_merit(pots["merit"], claims, notes)
    elif "merit" in pots:
        paid["merit"] = [share_out(pots["merit"][0], claims.totals)]
    payments = [
        {site: sum(own.get(site, 0) for own in period) for site in claims.totals}
        for period in zip(*paid.values(), strict=True)
    ]
    parts = {
        site: {part: sum(own.get(site, 0) for own in paid[part]) for part in paid}
        for site in claims.totals
    }
    award = Award(payments, notes=notes, parts=parts)
    if limits := Limits.of(terms, claims.measured):
        _apply_limits(award, limits, pool)
    return award


def _by_merit(pots: list[Cents], claims: Claims, notes: list[str]) -> ByPeriod:
    paid, carried, idle = ByPeriod(), 0, []
    for period, pot in zip(claims.periods, pots, strict=True):
        carried += pot
        is_earned = any(clipped(period.contributions).values())
        paid.append(share_out(carried, period.contributions) if is_earned else {})
        carried -= sum(paid[-1].values())
        if carried:
            idle.append(period.name)
    if carried:
        paid[-1] = share_out(carried, claims.totals)
    if idle:
        notes.append(
            f"No contribution was positive in period {listed(idle)}, so that money moved to the next "
            "period or, after the last, followed the total contributions."
        )
    return paid


def _repaid(costs: Mapping[str, Cents], budgets: list[Cents]) -> ByPeriod:
    """Costs come off the whole pool, so that no early period pays merit while a later cost is unmet."""
    total = min(sum(costs.values()), sum(budgets))
    return draw_down(spread(total, budgets), apportion(total, costs))


def _by_owner(presence: Mapping[str, Fraction], owners: Mapping[str, str]) -> dict[str, Fraction]:
    """An owner's sites divide one base, so that entering as several gains nothing."""
    counts = Counter(owners.get(site, site) for site in presence)
    return {site: own / counts[owners.get(site, site)] for site, own in presence.items()}


def _shared(
    pots: list[Cents], periods: Sequence[Mapping[str, Fraction]], whole: Mapping[str, Fraction]
) -> ByPeriod:
    """A period that no one attended follows the weights of the whole time."""
    return [
        apportion(pot, weights if any(weights.values()) else whole)
        for pot, weights in zip(pots, periods or [whole], strict=True)
    ]


@dataclass(frozen=True)
class Limits:
    floors: Mapping[str, Cents]
    caps: Mapping[str, Cents]

    @classmethod
    def of(cls, terms: Terms, sites: Collection[str]) -> "Limits":
        floors = site_amounts("--floor", terms.floor, sites)
        return cls(floors, site_amounts("--cap", terms.cap, sites))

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
            also = ", with the costs that come first," if needed > sum(floors.values()) else ""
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


def _apply_limits(award: Award, limits: Limits, pool: Cents) -> None:
    """Sites that are at no limit give or gain in proportion to what they get beyond their costs."""
    sites = list(award.parts)
    costs = [award.parts[site].get("costs", 0) for site in sites]
    rest = [award.total(site) - cost for site, cost in zip(sites, costs, strict=True)]
    fixed, scaled, floors, caps = (
        np.array(list(map(Fraction, cents))) for cents in (costs, rest, *limits.ends(sites, pool))
    )
    owed = dict(zip(sites, bounded(fixed, scaled, floors, caps, pool), strict=True))
    after = apportion(int(sum(owed.values())), owed)
    changes = {site: after[site] - award.total(site) for site in sites}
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
        cuts = spread(-changes[site], (paid.get(site, 0) for paid in award.payments))
        for place, cut in enumerate(cuts):
            award.payments[place][site] = award.payments[place].get(site, 0) - cut
            freed[place] += cut
    gains = {site: change for site, change in changes.items() if change > 0}
    handed = draw_down(freed, gains | {_UNSPENT: -sum(changes.values())})
    for paid, extra in zip(award.payments, handed, strict=True):
        paid.update({site: paid.get(site, 0) + extra[site] for site in gains})


@dataclass(frozen=True)
class Range:
    """Of a site's amount, and of its share of merit. None or empty where that is not known."""

    low: Cents | None = None
    high: Cents | None = None
    shares: tuple[float, ...] = ()


def amount_ranges(
    claims: Claims, award: Award, terms: Terms, pool: Cents, repay: Callable[[Claims], Award]
) -> dict[str, Range]:
    """`claims` are those of the sites that can be paid."""
    sites = list(claims.totals)
    if terms.is_offer or not sites:
        return {}
    is_fixed = claims.by_rows or not terms.percents["merit"]
    if claims.by_rows or not claims.value_ranges:
        return {site: Range(award.total(site), award.total(site)) for site in sites if is_fixed}
    values = np.array([float(total) for total in claims.totals.values()])
    is_small, quick, found = len(sites) <= _MOST_REPAID, None, {}
    if terms.reward == "proportional" and (len(award.payments) == 1 or not is_small):
        quick = _Resharing(award, Limits.of(terms, claims.measured), pool, values)
    for place, (site, ends) in enumerate(zip(sites, _ends(claims, values), strict=True)):
        amounts = [award.total(site)]
        if quick and not is_fixed:
            amounts += [quick.amount(place, end) for end in ends]
        elif is_small and not is_fixed:
            amounts += [repay(_revalued(claims, end, values)).total(site) for end in ends]
        elif not is_fixed:
            amounts = []
        shares = [float(_shares(end)[place]) for end in (*ends, values)]
        low, high = min(amounts, default=None), max(amounts, default=None)
        found[site] = Range(low, high, (min(shares), max(shares)))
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
        self._offset = part("merit") - self._merit * _shares(values) if award.payments[1:] else 0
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
