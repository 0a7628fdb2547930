"""The six properties of a fair incentive mechanism (Zhou et al. 2021), checked on actual payouts.

Collaboration fairness is judged by a measure that was not paid on, since the paid one would always agree.
Shapley values and leave-one-out share their models, so neither judges the other.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedmerit.core.errors import listed, quoted
from fedmerit.payouts.claims import Award, Cents, Claims, as_amount, clipped, to_cents
from fedmerit.payouts.terms import Terms

Finding = dict[str, Any]
_MOST_TRIED = 12
_EVEN_REGRET = 0.05


def check_properties(
    claims: Claims, award: Award, terms: Terms, pool: Cents, repay: Callable[[Claims], Award]
) -> dict[str, Finding]:
    """`claims` are those of the sites that can be paid, and `repay` runs the scheme on others."""
    if not claims.totals:
        return {}
    costs = award.costs or (claims.costs if claims.has_costs else {})
    profits = {site: award.total(site) - costs.get(site, 0) for site in claims.totals}
    no_costs = _skipped("No costs were given.")
    return {
        "individual_rationality": _rationality(profits) if costs else no_costs,
        "budget_balance": _balance(claims, award, terms, pool),
        "collaboration_fairness": _fairness(claims, profits, len(award.payments), costs, terms),
        "early_contribution": _earliness(claims, award, repay),
        "regret_distribution": _regret(claims, award, costs) if costs else no_costs,
        "robustness": _robustness(claims, award),
    }


def _finding(holds: bool, figure: float, detail: str) -> Finding:
    return {"verdict": "holds" if holds else "fails", "figure": figure, "detail": detail}


def _skipped(reason: str) -> Finding:
    return {"verdict": "does not apply", "figure": None, "detail": reason}


def _rationality(profits: Mapping[str, Cents]) -> Finding:
    site = min(profits, key=profits.__getitem__)
    detail = f"The smallest payout less cost is {as_amount(profits[site])}, at {quoted(site)}."
    return _finding(profits[site] >= 0, profits[site] / 100, detail)


def _balance(claims: Claims, award: Award, terms: Terms, pool: Cents) -> Finding:
    """No scheme can overspend, so this asks whether the terms fit the pool."""
    if terms.is_offer:
        return _skipped("The offers are priced to fit the pool.")
    detail = f"{as_amount(award.paid)} is paid of {as_amount(pool)}."
    promised = sum(claims.costs.values()) if terms.costs_first else 0
    if terms.reward == "flexible":
        promised = to_cents(str(award.figures["budget_needed"]))
    if promised > pool:
        detail += f" The terms call for {as_amount(promised)}."
        return _finding(False, (pool - promised) / 100, detail)
    unspent = pool - award.paid
    return _finding(not unspent or terms.reward == "flexible", unspent / 100, detail)


def _fairness(
    claims: Claims,
    profits: Mapping[str, Cents],
    slack: Cents,
    costs: Mapping[str, Cents],
    terms: Terms,
) -> Finding:
    """Payouts always agree with the figures that they were made from, so those are no test."""
    what = "payout less cost" if costs else "payout"
    if claims.second_opinion:
        name, found = claims.second_opinion
        values, margins = np.array([found[site] for site in profits]).T
        yardstick, clearly = f"A separate measure, {name},", "clearly "
    elif costs and len(set(costs.values())) > 1 and not terms.costs_first:
        values, margins = np.array([(float(v), 0) for v in clipped(claims.totals).values()]).T
        yardstick, clearly = "Contribution", ""
    else:
        return _skipped("There is no separate measure to check the payouts against.")
    ahead = (values - margins)[:, None] > values + margins
    gains = np.array(list(profits.values()))
    if not ahead.any():
        return _skipped(f"{yardstick} tells no two of the paid sites apart.")
    if not np.ptp(gains):
        detail = f"The {what} is the same at every site, though contributions differ."
        return _finding(False, 0.0, detail)
    # Each payment rounds to the cent.
    reversed_pairs = int((ahead & (gains[:, None] + slack < gains)).sum())
    correlation = round(float(np.corrcoef(values, gains)[0, 1]), 6)
    detail = (
        f"{yardstick} and the {what} correlate at {correlation:.2f}. Pairs of sites in which the one "
        f"that {clearly}adds more gets less: {reversed_pairs or 'none'} of {ahead.sum():,}."
    )
    return _finding(not reversed_pairs, correlation, detail)


def _earliness(claims: Claims, award: Award, repay: Callable[[Claims], Award]) -> Finding:
    """Move half of a site's last period, with its cost, into the first, and pay again."""
    if len(award.payments) == 1:
        return _skipped("The pool is paid once, so timing plays no part.")
    changes = {}
    for site in sorted(claims.totals, key=lambda site: (-claims.totals[site], site))[:_MOST_TRIED]:
        places = [i for i, p in enumerate(claims.periods) if p.contributions.get(site, 0) > 0]
        if places and places[-1]:
            sooner = repay(_brought_forward(claims, site, places[-1]))
            changes[site] = sooner.total(site) - award.total(site)
    if not changes:
        return _skipped("No site contributed after the first period.")
    site = min(changes, key=changes.__getitem__)
    detail = (
        f"Moving half of its last period's work to the first would change the payout of {quoted(site)} by "
        f"{as_amount(changes[site])}, the worst among {len(changes)} sites tried."
    )
    return _finding(changes[site] >= -len(award.payments), changes[site] / 100, detail)


def _brought_forward(claims: Claims, site: str, last: int) -> Claims:
    periods = list(claims.periods)
    value, cost = periods[last].contributions[site] / 2, periods[last].costs.get(site, 0) // 2
    for place, sign in ((last, -1), (0, 1)):
        values, costs = dict(periods[place].contributions), dict(periods[place].costs)
        values[site] = values.get(site, 0) + sign * value
        costs[site] = costs.get(site, 0) + sign * cost
        periods[place] = replace(periods[place], contributions=values, costs=costs)
    return replace(claims, periods=tuple(periods))


def _regret(claims: Claims, award: Award, costs: Mapping[str, Cents]) -> Finding:
    bills = [period.costs for period in claims.periods] if len(award.payments) > 1 else [costs]
    regrets = dict.fromkeys(claims.totals, 0)
    for bill, paid in zip(bills, award.payments, strict=True):
        regrets = {s: max(0, owed + bill.get(s, 0) - paid.get(s, 0)) for s, owed in regrets.items()}
    least, most = min(regrets.values()), max(regrets.values())
    detail = (
        f"Costs still unpaid at the end run from {as_amount(least)} to {as_amount(most)}; "
        f"a spread of {_EVEN_REGRET:.0%} of the mean cost is allowed."
    )
    allowed = _EVEN_REGRET * sum(costs.values()) / len(costs)
    return _finding(most - least <= allowed, (most - least) / 100, detail)


def _robustness(claims: Claims, award: Award) -> Finding:
    if claims.flagged is None:
        return _skipped("A file of contributions holds no evidence about free riders.")
    if not (riders := sorted(claims.flagged | claims.planted)):
        return _skipped("No site was flagged as a free rider.")
    paid = sum(map(award.total, riders))
    detail = f"Free riders ({listed(riders)}) get {as_amount(paid)}."
    if missed := [site for site in riders if site not in claims.flagged]:
        detail += f" No flag caught {listed(missed)}."
    return _finding(not paid, paid / 100, detail)
