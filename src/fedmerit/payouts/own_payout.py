"""What a site needs to recompute its own payout, with no other site's name, and that check."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from fedmerit.core.errors import InputError
from fedmerit.core.files import json_bytes
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import by_site
from fedmerit.payouts.claims import Claims, Period
from fedmerit.payouts.money import site_amounts, to_cents
from fedmerit.payouts.settlement import settle
from fedmerit.payouts.terms import BY_SITE, PaymentTerms, Terms

OWN = "this site"
Value = TypeVar("Value")


class PayoutError(Exception):
    """Its text says why the site does not accept the amount."""


class Workings(Frozen):
    """The others are numbered by their contributions, so that their order tells no name."""

    amount: str
    terms: PaymentTerms
    claims: Claims


def workings(site: str, amount: str, claims: Claims, terms: PaymentTerms) -> bytes:
    others = sorted(claims.totals.keys() - {site}, key=lambda s: (-claims.totals[s], s))
    names = {site: OWN} | {other: f"other {place}" for place, other in enumerate(others, start=1)}

    def renamed(values: Mapping[str, Value]) -> dict[str, Value]:
        return {alias: values[name] for name, alias in names.items() if name in values}

    owners = list(dict.fromkeys(renamed(claims.owners).values()))
    periods = tuple(
        Period(p.name, *map(renamed, (p.contributions, p.costs, p.presence, p.rows)), p.budget)  # type: ignore[arg-type, call-arg]
        for p in claims.periods
    )
    anonymous = Claims(
        totals=renamed(claims.totals),
        measured=renamed(claims.totals),
        periods=periods,
        quality=renamed(claims.quality) if Terms(**dict(terms)).is_offer else {},
        flagged=frozenset(names[name] for name in claims.flagged or ()),
        rows=renamed(claims.rows),
        presence=renamed(claims.presence),
        owners={s: f"owner {owners.index(own) + 1}" for s, own in renamed(claims.owners).items()},
        prorated=claims.prorated,
        by_rows=claims.by_rows,
        dimensions={part: renamed(own) for part, own in claims.dimensions.items()},
    )
    entries = {
        part: tuple(
            sorted(f"{names[s]}={own}" if s else own for s, own in by_site(getattr(terms, part)))
        )
        for part in BY_SITE
    }
    entries["pay_anyway"] = tuple(sorted(names[name] for name in terms.pay_anyway))
    found = Workings(amount=amount, terms=PaymentTerms(**dict(terms) | entries), claims=anonymous)
    return _in_order(found)


def checked_amount(
    content: bytes, site: str, approved: PaymentTerms, invited: Collection[str]
) -> str:
    """The amount that the site is told, if it follows from the approved rule and the figures."""
    try:
        found = Workings.model_validate_json(content)
        terms, claims = Terms(**dict(found.terms)), found.claims
        if not _is_approved(terms, approved, site, len(invited) - len(claims.totals)):
            raise PayoutError("the payment's rule is not the one that it approved")
        costs = site_amounts("--cost", terms.cost, claims.totals)
        if any(claims.costs[s] != costs.get(s, 0) for s in claims.totals.keys() - claims.absent):
            raise PayoutError("the costs in the payment are not those that it approved")
        settled = settle(replace(claims, measured=claims.totals), terms)
        own, stated = settled["payouts"][OWN], to_cents(found.amount)
    except (InputError, ValueError, LookupError, ArithmeticError):
        raise PayoutError("the figures behind its payout cannot be used") from None
    # Odd cents follow the sites' names in a tie, and it is not told those.
    limited = sum(bool(one["limit"]) for one in settled["payment"]["sites"].values())
    if abs(stated - to_cents(own)) > len(terms.percents) * len(claims.periods) + limited:
        raise PayoutError(f"it is told {found.amount}, but the approved rule gives it {own}")
    return found.amount


def _is_approved(terms: PaymentTerms, approved: PaymentTerms, site: str, left_out: int) -> bool:
    """Entries for others must match but for their names. Those who are `left_out` have none."""
    open_ = {name for name in ("measure", "payment_date") if getattr(approved, name) is None}
    apart = {*BY_SITE, "pay_anyway", "revision", *open_}
    if left_out < 0 or terms.model_dump(exclude=apart) != approved.model_dump(exclude=apart):
        return False
    for part in (*BY_SITE, "pay_anyway"):
        (own, others), (agreed, all_others) = (
            _entries(terms, part, OWN),
            _entries(approved, part, site),
        )
        if own != agreed or others - all_others or (all_others - others).total() > left_out:
            return False
    return True


def _entries(terms: PaymentTerms, part: str, site: str) -> tuple[list[str | None], Counter[str]]:
    """The entry for any site and that for this one, and then the values given to others."""
    given = getattr(terms, part)
    found: dict[str | None, str] = dict(
        by_site(given) if part in BY_SITE else ((s, "") for s in given)
    )
    return [found.pop(None, None), found.pop(site, None)], Counter(found.values())


def _in_order(found: Workings) -> bytes:
    """A set's order differs between processes, and a repeated delivery must be the same bytes."""
    document = found.model_dump(mode="json")
    document["claims"]["flagged"].sort()
    return json_bytes(document)
