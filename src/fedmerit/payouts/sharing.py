"""Proportional sharing, with a fixed or a flexible budget (Zhou et al. 2021).

Proportional sharing in parts: costs first, then a base, a part for rows and a part for merit.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from fedmerit.core.errors import InputError, listed
from fedmerit.core.registry import Settings
from fedmerit.payouts.claims import Award, Claims, clipped, share_out
from fedmerit.payouts.money import DIMENSIONS, Cents, as_amount, draw_down, share, spread
from fedmerit.payouts.notes import UNCLAIMED
from fedmerit.payouts.terms import Terms


def proportional(claims: Claims, pool: Cents, settings: Settings) -> Award:
    if claims.periods[0].budget is None:
        return Award([share_out(pool, claims.totals)])
    award, carried, idle = Award([]), 0, []
    for period in claims.periods:
        carried += period.budget or 0
        earned = any(clipped(period.contributions).values())
        award.payments.append(share_out(carried, period.contributions) if earned else {})
        idle += [period.name] * (carried > 0 and not earned)
        carried *= not earned
    for site, cents in share_out(carried, claims.totals).items():
        award.payments[-1][site] = award.payments[-1].get(site, 0) + cents
    if idle:
        award.notes.append(
            f"No contribution was positive in period {listed(idle)}, so that money moved to the next "
            "period or, after the last, followed the total contributions."
        )
    return award


def flexible(claims: Claims, cap: Cents | None, settings: Settings) -> Award:
    costs, values = claims.costs, clipped(claims.totals)
    if not claims.has_costs:
        raise InputError(
            "flexible sets the budget from the sites' costs. Give --cost, or a cost column."
        )
    total, notes = sum(values.values()), []
    needs = [costs[site] * total / value for site, value in values.items() if value]
    needed = math.ceil(max(needs, default=max(costs.values()) * len(costs)))
    if total and (
        uncovered := [site for site, value in values.items() if costs[site] and not value]
    ):
        notes.append(
            f"No budget can cover the cost of {listed(uncovered)}, whose contribution is not "
            "positive, so it does not count toward the budget."
        )
    if cap is not None and cap < needed:
        notes.append(f"Covering the costs takes {as_amount(needed)}, but only the pool is paid.")
    budget = needed if cap is None else min(cap, needed)
    return Award(
        [share_out(budget, values)], figures={"budget_needed": as_amount(needed)}, notes=notes
    )


ByPeriod = list[dict[str, Cents]]


def share_in_parts(claims: Claims, pool: Cents, terms: Terms) -> Award:
    by_period = claims.periods[0].budget is not None
    budgets = [period.budget or 0 for period in claims.periods] if by_period else [pool]
    paid: dict[str, ByPeriod] = {}
    if terms.costs_first:
        paid["costs"] = _repaid(claims.costs, budgets)
        budgets = [b - sum(bills.values()) for b, bills in zip(budgets, paid["costs"], strict=True)]
    by_part = draw_down(budgets, share(sum(budgets), terms.percents))
    pots = {part: [own[part] for own in by_part] for part, size in terms.percents.items() if size}
    periods, notes = claims.periods * by_period, []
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
        paid[part] = [share(pot, brought) for pot in pots[part]]
    if "merit" in pots:
        funded = tuple(
            replace(p, budget=pot) for p, pot in zip(periods, pots["merit"], strict=False)
        )
        merit = proportional(
            replace(claims, periods=funded or claims.periods), sum(pots["merit"]), {}
        )
        paid["merit"], notes = merit.payments, [*notes, *merit.notes]
    return Award(
        [
            {site: sum(own.get(site, 0) for own in period) for site in claims.totals}
            for period in zip(*paid.values(), strict=True)
        ],
        notes=notes,
        parts={
            site: {part: sum(own.get(site, 0) for own in paid[part]) for part in paid}
            for site in claims.totals
        },
    )


def _repaid(costs: Mapping[str, Cents], budgets: list[Cents]) -> ByPeriod:
    """Costs come off the whole pool, so that no early period pays merit while a later cost is unmet."""
    total = min(sum(costs.values()), sum(budgets))
    owed = share(total, {site: Fraction(cost) for site, cost in costs.items()})
    pots = spread(total, list(map(Fraction, budgets))) if total else [0] * len(budgets)
    return draw_down(pots, owed)


def _by_owner(presence: Mapping[str, Fraction], owners: Mapping[str, str]) -> dict[str, Fraction]:
    """An owner's sites divide one base, so that entering as several gains nothing."""
    counts = Counter(owners.get(site, site) for site in presence)
    return {site: own / counts[owners.get(site, site)] for site, own in presence.items()}


def _shared(
    pots: list[Cents], periods: Sequence[Mapping[str, Fraction]], whole: Mapping[str, Fraction]
) -> ByPeriod:
    """A period that no one attended follows the weights of the whole time."""
    return [
        share(pot, weights if any(weights.values()) else whole)
        for pot, weights in zip(pots, periods or [whole], strict=True)
    ]
