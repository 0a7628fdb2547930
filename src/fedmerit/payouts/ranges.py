"""What each site would get if its merit lay at either end of its 95% interval."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedmerit.payouts.claims import Award, Cents, Claims, clipped, exact
from fedmerit.payouts.sharing import Limits, bounded
from fedmerit.payouts.terms import DIMENSIONS, Terms

_MOST_REPAID = 30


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
