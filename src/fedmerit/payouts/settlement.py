"""From claims and terms to payouts: the rules that hold under every scheme."""

from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.registry import Settings, load
from fedmerit.payouts.claims import Award, Claims, clipped
from fedmerit.payouts.limits import Limits, amount_ranges, apply_limits
from fedmerit.payouts.money import DIMENSIONS, Cents, as_amount, spread, to_cents
from fedmerit.payouts.notes import payment_notes
from fedmerit.payouts.properties import check_properties
from fedmerit.payouts.sharing import flexible, share_in_parts
from fedmerit.payouts.terms import MONEY, Terms


def settle(claims: Claims, terms: Terms) -> dict[str, Any]:
    """The `payouts` and `payment` keys of the results."""
    _require_known(claims, terms)
    flagged, absent = claims.flagged or frozenset(), claims.absent
    excluded = dict.fromkeys(flagged - set(terms.pay_anyway), "withheld") | dict.fromkeys(
        absent, "absent"
    )
    claims, pool = _with_budgets(claims, terms)
    eligible, limits = claims.without(excluded), Limits.of(terms, claims.totals)
    if pool is not None:
        limits.require_feasible(eligible.totals, pool, eligible.costs if terms.costs_first else {})
    repay = partial(_award, terms=terms, limits=limits, pool=pool)
    award = repay(eligible)
    paid, costs = sum(map(award.total, eligible.totals)), award.costs or claims.costs
    pool = paid if pool is None else pool
    ranges = amount_ranges(eligible, award, terms, limits, pool, repay)
    ranged = {site for site, found in ranges.items() if found.amounts}
    weights = clipped(eligible.totals)
    rows = {site: count for site, count in claims.rows.items() if site not in excluded}
    all_merit, all_rows = sum(weights.values()), sum(rows.values())
    no_parts = dict.fromkeys(next(iter(award.parts.values()), ()), 0)
    sites = {
        site: {
            "amount": as_amount(award.total(site)),
            "low": as_amount(ranges[site].amounts[0]) if site in ranged else None,
            "high": as_amount(ranges[site].amounts[1]) if site in ranged else None,
            "contribution": float(claims.measured[site]),
            "share": float(weights.get(site, 0) / all_merit) if all_merit else None,
            "cost": as_amount(costs[site])
            if site in costs and (award.costs or claims.has_costs)
            else None,
            "status": excluded.get(site, "overridden" if site in flagged else "paid"),
            "by_period": [as_amount(payment.get(site, 0)) for payment in award.payments],
            "contributed": [float(p.contributions.get(site, 0)) for p in claims.periods]
            * (len(award.payments) > 1),
            "figures": award.by_site.get(site, {}),
            "parts": {
                part: as_amount(cents) for part, cents in award.parts.get(site, no_parts).items()
            },
            "share_range": list(ranges[site].shares) if site in ranges else [],
            "row_share": float(rows.get(site, 0) / all_rows) if all_rows else None,
            "presence": float(claims.present(site)),
            "floor": as_amount(limits.floors[site]) if site in limits.floors else None,
            "cap": as_amount(limits.caps[site]) if site in limits.caps else None,
            "limit": award.limited.get(site),
        }
        for site in claims.totals
    }
    checked = check_properties(eligible, award, terms, pool, repay) if eligible.totals else {}
    return {
        "payouts": {site: found["amount"] for site, found in sites.items()},
        "payment": {
            "reward": terms.reward,
            "measure": terms.measure,
            "settings": {
                name: value
                for name, value in _settings(eligible, terms, pool).items()
                if name != "efforts"
            },
            "pool": as_amount(pool),
            "paid": as_amount(paid),
            "unspent": as_amount(pool - paid),
            "currency": terms.currency,
            "date": terms.payment_date,
            "split": {part: float(percent) for part, percent in terms.percents.items()},
            "costs_first": terms.costs_first,
            "merit_by_rows": claims.by_rows and not terms.is_offer,
            "periods": [p.name for p in claims.periods] if len(award.payments) > 1 else [],
            "sites": sites,
            "figures": award.figures,
            "notes": list(payment_notes(eligible, award, sites, terms, pool)),
            "properties": checked,
        },
    }


def _require_known(claims: Claims, terms: Terms) -> None:
    for site in sorted(set(terms.pay_anyway) - claims.totals.keys()):
        raise InputError(
            f"--pay-anyway names no site: {quoted(site)}. {suggestion(site, claims.totals)}"
        )
    if terms.percents["rows"] and not claims.rows:
        raise InputError("--split pays for rows, and the table has no column 'rows'. Add it.")
    for part in (part for part in DIMENSIONS if terms.percents.get(part)):
        if part not in claims.dimensions:
            raise InputError(
                f"--split pays for {part}, which only a run measures. Remove that part."
            )
    if terms.costs_first and not (claims.has_costs or terms.cost):
        raise InputError("--costs-first needs the sites' costs. Give --cost, or a cost column.")


def _award(claims: Claims, terms: Terms, limits: Limits, pool: Cents | None) -> Award:
    if not claims.totals:
        return Award([{}])
    if terms.reward == "flexible":
        return flexible(claims, pool, terms.settings)
    if pool is None:
        raise InputError(
            f"{terms.reward} needs the amount to share. Give --pool, such as --pool 10000.00."
        )
    if terms.reward != "proportional":
        return load(MONEY[terms.reward].code)(claims, pool, _settings(claims, terms, pool))
    award = share_in_parts(claims, pool, terms)
    if limits:
        apply_limits(award, limits, pool)
    return award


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
    budgets = list(map(to_cents, terms.budgets)) or spread(pool, [Fraction(1)] * len(periods))
    funded = (
        replace(period, budget=budget) for period, budget in zip(periods, budgets, strict=True)
    )
    return replace(claims, periods=tuple(funded)), pool
