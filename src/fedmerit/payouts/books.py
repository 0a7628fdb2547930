"""The books over several periods: what each site earned in each, and what it is still owed.

`account.csv` has, for each site and period, the amount, the running total, and the share with its change.
`balances.csv` has what each site has earned, was sent and is owed, and its uncovered costs.
`account.json` has the same, and the `history` of payments. Periods go by their payments' dates, and only
a period's last payment counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedmerit.core.files import csv_bytes
from fedmerit.core.pages import fill
from fedmerit.core.text import Data, money
from fedmerit.payouts.claims import Cents, as_amount, to_cents

_OF_A_PERIOD = ("date", "amount", "running_total", "share", "share_change", "status")
ENTRY_FIELDS = ("site", "period", *_OF_A_PERIOD)
BALANCE_FIELDS = ("site", "earned", "transferred", "owed", "cost", "cost_uncovered")


@dataclass(frozen=True)
class Period:
    """A run, and the period's `payments` by the reference on their statements. The last one stands."""

    name: str
    digest: str
    payments: Mapping[str, Data]

    @property
    def payment(self) -> Data:
        return list(self.payments.values())[-1]


def sites_of(periods: Sequence[Period]) -> list[str]:
    """With those that only a revised payment has, since they may have been sent money."""
    payments = (own for period in periods for own in period.payments.values())
    return sorted({site for own in payments for site in own["sites"]})


def keep_books(periods: Sequence[Period], sent: Mapping[str, Cents] | None) -> dict[str, Any]:
    """Without `sent`, no transfer is on record, and all that was earned is owed."""
    sites = sites_of(periods)
    balances = {site: _balance(site, periods, (sent or {}).get(site, 0)) for site in sites}
    owed = [to_cents(own["earned"]) - to_cents(own["transferred"]) for own in balances.values()]
    return {
        "currency": periods[0].payment["currency"],
        "periods": [
            {"name": period.name, "date": period.payment["date"], "digest": period.digest}
            | {key: period.payment[key] for key in ("pool", "paid", "unspent", "reward", "measure")}
            for period in periods
        ],
        "history": [
            {"period": period.name, "reference": reference, "stands": own is period.payment}
            | {key: own[key] for key in ("number", "date", "paid", "currency")}
            | {"payouts": {site: found["amount"] for site, found in own["sites"].items()}}
            for period in periods
            for reference, own in period.payments.items()
        ],
        "entries": [entry for site in sites for entry in _entries(site, periods)],
        "balances": balances,
        "has_transfers": sent is not None,
        "earned": as_amount(sum(to_cents(period.payment["paid"]) for period in periods)),
        "transferred": as_amount(sum((sent or {}).values())),
        # One site's excess does not settle the debt to another.
        "owed": as_amount(sum(cents for cents in owed if cents > 0)),
        "overpaid": as_amount(-sum(cents for cents in owed if cents < 0)),
    }


def _entries(site: str, periods: Sequence[Period]) -> list[dict[str, Any]]:
    """A share is of the money paid in that period; its change is since the site's last share."""
    entries, total = [], 0
    last: float | None = None
    for period in periods:
        if (own := period.payment["sites"].get(site)) is None:
            continue
        cents, paid = to_cents(own["amount"]), to_cents(period.payment["paid"])
        total, share = total + cents, cents / paid if paid else None
        change = None if share is None or last is None else share - last
        last = last if share is None else share
        found = (
            period.payment["date"],
            own["amount"],
            as_amount(total),
            share,
            change,
            own["status"],
        )
        entries.append(dict(zip(ENTRY_FIELDS, (site, period.name, *found), strict=True)))
    return entries


def _balance(site: str, periods: Sequence[Period], sent: Cents) -> dict[str, Any]:
    own = [period.payment["sites"][site] for period in periods if site in period.payment["sites"]]
    earned = sum(to_cents(found["amount"]) for found in own)
    costs = [to_cents(found["cost"]) for found in own if found["cost"] is not None]
    return {
        "earned": as_amount(earned),
        "transferred": as_amount(sent),
        "owed": as_amount(earned - sent),
        "cost": as_amount(sum(costs)) if costs else None,
        "cost_uncovered": as_amount(max(0, sum(costs) - earned)) if costs else None,
    }


def balance_rows(books: Data) -> list[dict[str, Any]]:
    return [{"site": site, **found} for site, found in books["balances"].items()]


def books_csv(books: Data) -> dict[str, bytes]:
    def table(fields: Sequence[str], rows: Sequence[Data]) -> bytes:
        lines = ([*(row[field] for field in fields), books["currency"]] for row in rows)
        return csv_bytes((*fields, "currency"), lines)

    return {
        "account.csv": table(ENTRY_FIELDS, books["entries"]),
        "balances.csv": table(BALANCE_FIELDS, balance_rows(books)),
    }


def render_account(books: Data) -> bytes:
    return fill("fedmerit/payouts/account_page.html", books=books)


def entry_table(books: Data) -> dict[tuple[str, str], Data]:
    return {(entry["site"], entry["period"]): entry for entry in books["entries"]}


def headline(books: Data) -> str:
    count, currency = len(books["periods"]), books["currency"]
    periods = "1 period" if count == 1 else f"{count} periods"
    earned = f"Over {periods} the sites earned {money(books['earned'], currency)}."
    if not books["has_transfers"]:
        return f"{earned} All of it counts as owed, as no money is on record as sent (--transfers)."
    return (
        f"{earned} {money(books['transferred'], currency)} has been sent, and "
        f"{money(books['owed'], currency)} is still owed."
    )


def change(share: float | None) -> str:
    """
    >>> change(0.0512), change(-0.0001), change(None)
    ('+5.1 points', 'no change', '')
    """
    if share is None:
        return ""
    return f"{100 * share:+.1f} points" if round(100 * share, 1) else "no change"
