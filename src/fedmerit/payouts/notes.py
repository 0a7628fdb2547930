"""The special rules that came into play in a payment, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedmerit.core.errors import listed
from fedmerit.payouts.claims import Award, Claims
from fedmerit.payouts.money import Cents, as_amount
from fedmerit.payouts.terms import Terms

BY_ROWS = (
    "Merit cannot be measured: all the rows together improve predictions by no more than noise "
    "would. So the money for merit is shared by rows."
)
UNCLAIMED = "No site clearly adds {}, so the money for it is shared by rows."
NEGATIVE = "A negative contribution counts as zero,"
_STATUSES = {
    "withheld": "Flagged as a free rider, and so paid nothing: {}. --pay-anyway overrides that.",
    "overridden": "Flagged as a free rider, but paid by the override --pay-anyway: {}.",
    "absent": "Never present, and so paid nothing: {}.",
}


def payment_notes(
    eligible: Claims, award: Award, sites: Mapping[str, Any], terms: Terms, pool: Cents
) -> Iterator[str]:
    for status, sentence in _STATUSES.items():
        if names := [site for site, found in sites.items() if found["status"] == status]:
            yield sentence.format(listed(names))
    if not eligible.totals:
        yield "No site can be paid, so the pool is unspent."
    elif not terms.is_offer:
        if terms.percents["merit"]:
            yield from _of_merit(eligible, terms, len(award.payments) > 1)
        is_prorated = eligible.prorated or terms.percents["merit"] < 100
        if is_prorated and (left := [s for s in eligible.totals if eligible.present(s) < 1]):
            yield f"Present for part of the time, and paid in proportion: {listed(left)}."
        if (costs := sum(eligible.costs.values())) > pool:
            yield f"The costs, {as_amount(costs)}, exceed the pool. Only the pool is paid."
        yield from _of_limits(award, pool - sum(map(award.total, eligible.totals)))
    yield from award.notes


def _of_merit(eligible: Claims, terms: Terms, by_period: bool) -> Iterator[str]:
    counted = [p.contributions for p in eligible.periods] if by_period else [eligible.totals]
    if eligible.by_rows:
        yield BY_ROWS
    elif not any(value > 0 for values in (*counted, eligible.totals) for value in values.values()):
        follows_costs = terms.reward == "fli" and any(eligible.costs.values())
        fallback = "the sites' costs" if follows_costs else "an equal split"
        yield f"No contribution is positive, so the measure gives no basis; the fallback is {fallback}."
    elif negative := sorted({site for values in counted for site in values if values[site] < 0}):
        rule = NEGATIVE.replace(",", " in its period,") if by_period else NEGATIVE
        yield f"{rule} and is never charged: {listed(negative)}."


def _of_limits(award: Award, unspent: Cents) -> Iterator[str]:
    raised, held = (
        [site for site, limit in award.limited.items() if limit == kind]
        for kind in ("floor", "cap")
    )
    if raised:
        yield f"Raised to the floor, at the other sites' expense: {listed(raised)}."
    if held:
        fate = (
            f"{as_amount(unspent)} is unspent, since no site with a claim can take more"
            if unspent
            else "What the cap cuts off goes to the other sites"
        )
        yield f"Held at the cap: {listed(held)}. {fate}."
