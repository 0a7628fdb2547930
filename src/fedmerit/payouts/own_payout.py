"""What a site needs to recompute its own payout, with no other site's name, and that check."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from fedmerit.core.errors import InputError
from fedmerit.core.files import json_bytes
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import by_site
from fedmerit.payouts.claims import Claims, renamed, site_amounts, to_cents
from fedmerit.payouts.settlement import settle
from fedmerit.payouts.terms import BY_SITE, Terms

OWN = "this site"
_NAMING = (*BY_SITE, "pay_anyway")


class PayoutError(Exception):
    """Its text says why the site does not accept the amount."""


class Workings(Frozen):
    """The others are numbered by their contributions, so that their order tells no name."""

    amount: str
    terms: Terms
    claims: Claims


def workings(site: str, amount: str, claims: Claims, terms: Terms) -> bytes:
    others = sorted(claims.totals.keys() - {site}, key=lambda s: (-claims.totals[s], s))
    names = {site: OWN} | {other: f"other {place}" for place, other in enumerate(others, start=1)}
    owned = renamed(claims.owners, names)
    owners = list(dict.fromkeys(owned.values()))
    anonymous = Claims(
        totals=renamed(claims.totals, names),
        measured=renamed(claims.totals, names),
        periods=tuple(period.renamed(names) for period in claims.periods),
        quality=renamed(claims.quality, names) if terms.is_offer else {},
        flagged=frozenset(names[name] for name in claims.flagged or ()),
        rows=renamed(claims.rows, names),
        presence=renamed(claims.presence, names),
        owners={site: f"owner {owners.index(own) + 1}" for site, own in owned.items()},
        prorated=claims.prorated,
        by_rows=claims.by_rows,
        dimensions={part: renamed(own, names) for part, own in claims.dimensions.items()},
    )
    entries = {"pay_anyway": tuple(sorted(names[name] for name in terms.pay_anyway))}
    for part in BY_SITE:
        given = by_site(getattr(terms, part))
        entries[part] = tuple(sorted(f"{names[s]}={own}" if s else own for s, own in given))
    found = Workings(amount=amount, terms=terms.model_copy(update=entries), claims=anonymous)
    document = found.model_dump(mode="json")
    # A set's order differs between processes, and a repeated delivery must be the same bytes.
    document["claims"]["flagged"].sort()
    return json_bytes(document)


def checked_amount(content: bytes, site: str, approved: Terms, invited: Collection[str]) -> str:
    """The amount that the site is told, if it follows from the approved rule and the figures."""
    try:
        found = Workings.model_validate_json(content)
        terms, claims = found.terms, found.claims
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


def _is_approved(terms: Terms, approved: Terms, site: str, left_out: int) -> bool:
    """Entries for others must match but for their names. Those who are `left_out` have none."""
    open_ = {name for name in ("measure", "payment_date") if getattr(approved, name) is None}
    fixed = Terms.model_fields.keys() - {*_NAMING, *open_}
    if left_out < 0 or any(getattr(terms, name) != getattr(approved, name) for name in fixed):
        return False
    for part in _NAMING:
        own, others = _entries(terms, part, OWN)
        agreed, all_others = _entries(approved, part, site)
        if own != agreed or others - all_others or (all_others - others).total() > left_out:
            return False
    return True


def _entries(terms: Terms, part: str, site: str) -> tuple[list[str | None], Counter[str]]:
    """The entry for any site and that for this one, and then the values given to others."""
    given = getattr(terms, part)
    found = dict(by_site(given)) if part in BY_SITE else dict.fromkeys(given, "")
    return [found.pop(None, None), found.pop(site, None)], Counter(found.values())
