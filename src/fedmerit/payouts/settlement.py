"""From claims and terms to payouts: the rules that hold under every scheme."""

from dataclasses import replace
from functools import partial
from typing import Any

from fedmerit.core.errors import InputError, RunError
from fedmerit.core.registry import Settings, load
from fedmerit.payouts.claims import (
    Award,
    Cents,
    Claims,
    as_amount,
    clipped,
    require_sites,
    spread,
    to_cents,
)
from fedmerit.payouts.properties import check_properties
from fedmerit.payouts.sharing import Limits, Range, amount_ranges, flexible, proportional
from fedmerit.payouts.terms import DIMENSIONS, MONEY, NAMES, Terms
from fedmerit.payouts.wording import payment_notes


def settle(claims: Claims, terms: Terms) -> dict[str, Any]:
    """The `payouts` and `payment` keys of the results."""
    _require_known(claims, terms)
    flagged = claims.flagged or frozenset()
    excluded = dict.fromkeys(flagged - set(terms.pay_anyway), "withheld")
    excluded |= dict.fromkeys(claims.absent, "absent")
    claims, pool = _with_budgets(claims, terms)
    eligible, limits = claims.without(excluded), Limits.of(terms, claims.totals)
    if pool is not None:
        limits.require_feasible(eligible.totals, pool, eligible.costs if terms.costs_first else {})
    repay = partial(_award, terms=terms, pool=pool)
    award = repay(eligible)
    pool = award.paid if pool is None else pool
    ranges = dict.fromkeys(claims.totals, Range())
    ranges |= amount_ranges(eligible, award, terms, pool, repay)
    costs = award.costs or (claims.costs if claims.has_costs else {})
    weights = clipped(eligible.totals)
    rows = {site: count for site, count in claims.rows.items() if site not in excluded}
    all_merit, all_rows = sum(weights.values()), sum(rows.values())
    periods = claims.periods if len(award.payments) > 1 else ()
    no_parts = {part: 0 for own in award.parts.values() for part in own}
    sites = {
        site: {
            "amount": as_amount(award.total(site)),
            "low": _amount(ranges[site].low),
            "high": _amount(ranges[site].high),
            "contribution": float(claims.measured[site]),
            "share": float(weights.get(site, 0) / all_merit) if all_merit else None,
            "cost": _amount(costs.get(site)),
            "status": excluded.get(site, "overridden" if site in flagged else "paid"),
            "by_period": [as_amount(payment.get(site, 0)) for payment in award.payments],
            "contributed": [float(period.contributions.get(site, 0)) for period in periods],
            "figures": award.by_site.get(site, {}),
            "parts": {n: as_amount(c) for n, c in (no_parts | award.parts.get(site, {})).items()},
            "share_range": list(ranges[site].shares),
            "row_share": float(rows.get(site, 0) / all_rows) if all_rows else None,
            "presence": float(claims.present(site)),
            "floor": _amount(limits.floors.get(site)),
            "cap": _amount(limits.caps.get(site)),
            "limit": award.limited.get(site),
        }
        for site in claims.totals
    }
    settings = _settings(eligible, terms, pool)
    return {
        "payouts": {site: found["amount"] for site, found in sites.items()},
        "payment": {
            "reward": terms.reward,
            "measure": terms.measure,
            "settings": {name: value for name, value in settings.items() if name != "efforts"},
            "pool": as_amount(pool),
            "paid": as_amount(award.paid),
            "unspent": as_amount(pool - award.paid),
            "currency": terms.currency,
            "date": terms.payment_date,
            **terms.model_dump(include={*NAMES}),
            "split": {part: float(percent) for part, percent in terms.percents.items()},
            "costs_first": terms.costs_first,
            "merit_by_rows": claims.by_rows and not terms.is_offer,
            "periods": [period.name for period in periods],
            "sites": sites,
            "figures": award.figures,
            "notes": list(payment_notes(eligible, award, sites, terms, pool)),
            "properties": check_properties(eligible, award, terms, pool, repay),
        },
    }


def _amount(cents: Cents | None) -> str | None:
    return None if cents is None else as_amount(cents)


def _require_known(claims: Claims, terms: Terms) -> None:
    require_sites("--pay-anyway", terms.pay_anyway, claims.totals)
    if terms.percents["rows"] and not claims.rows:
        raise InputError("--split pays for rows, and the table has no column 'rows'. Add it.")
    for part in (p for p in DIMENSIONS if p in terms.percents and p not in claims.dimensions):
        raise InputError(f"--split pays for {part}, which only a run measures. Remove that part.")
    if terms.costs_first and not (claims.has_costs or terms.cost):
        raise InputError("--costs-first needs the sites' costs. Give --cost, or a cost column.")


def _award(claims: Claims, terms: Terms, pool: Cents | None) -> Award:
    if not claims.totals:
        return Award([{}])
    if pool is None:
        terms.require_pool()
    if pool is None or terms.reward == "flexible":
        return flexible(claims, pool)
    if terms.reward == "proportional":
        return proportional(claims, pool, terms)
    award = load(MONEY[terms.reward].code)(claims, pool, _settings(claims, terms, pool))
    if problem := _problem(award, claims, pool):
        raise RunError(
            f"The rule {terms.reward} {problem}, so nothing is paid. Repair it, or choose another --reward."
        )
    return award


def _problem(award: Award, claims: Claims, pool: Cents) -> str | None:
    """A rule may come from another package."""
    amounts = [pair for payment in award.payments for pair in payment.items()]
    if len(award.payments) not in (1, len(claims.periods)):
        return "gave neither one payment nor one for each period"
    if not all(isinstance(cents, int) and cents >= 0 for _, cents in amounts):
        return "gave an amount that is negative, or is not an int of cents"
    if any(site not in claims.totals for site, _ in amounts):
        return "paid a site that has no claim"
    if any(sum(own.values()) != award.total(site) for site, own in award.parts.items()):
        return "gave parts that do not add up to a site's amount"
    return "paid more than the pool" if award.paid > pool else None


def _settings(claims: Claims, terms: Terms, pool: Cents | None) -> Settings:
    derive = MONEY[terms.reward].settings_from
    return load(derive)(claims, terms, pool) if derive else terms.settings


def _with_budgets(claims: Claims, terms: Terms) -> tuple[Claims, Cents | None]:
    periods, pool = claims.periods, terms.pool_cents
    if periods[0].budget is not None:
        total = sum(period.budget or 0 for period in periods)
        if terms.budgets or pool not in (None, total):
            raise InputError(
                f"The file's budget column adds up to {as_amount(total)}. Leave out --pool "
                "and --budgets, or the column."
            )
        return claims, total
    if terms.budgets and len(terms.budgets) != len(periods):
        raise InputError(
            f"--budgets needs an amount for each of the {len(periods)} periods. Correct it."
        )
    if pool is None or not (terms.budgets or terms.periods or terms.reward == "fli"):
        return claims, pool
    budgets = list(map(to_cents, terms.budgets)) or spread(pool, [1] * len(periods))
    funded = (replace(own, budget=budget) for own, budget in zip(periods, budgets, strict=True))
    return replace(claims, periods=tuple(funded)), pool
