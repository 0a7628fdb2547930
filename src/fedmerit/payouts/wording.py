"""Payouts and model rewards in plain words."""

import re
from collections.abc import Iterator
from decimal import Decimal

from fedmerit.core.errors import listed, quoted
from fedmerit.core.text import Data, money
from fedmerit.payouts.claims import Award, Cents, Claims, as_amount
from fedmerit.payouts.terms import MONEY, OFFERS, Terms

BY_ROWS = (
    "Merit cannot be measured: all the rows together improve predictions by no more than noise "
    "would. So the money for merit is shared by rows."
)
UNCLAIMED = "No site clearly adds {}, so the money for it is shared by rows."
NEGATIVE = "A negative contribution counts as zero,"

PROPERTIES = {
    "individual_rationality": ("Individual rationality", "No site is paid less than its cost"),
    "budget_balance": ("Budget balance", "The terms use up the pool, and call for no more"),
    "collaboration_fairness": (
        "Collaboration fairness",
        "A site that adds more never ends up with less",
    ),
    "early_contribution": ("Early contribution", "Contributing sooner never pays less"),
    "regret_distribution": ("Regret distribution", "Unpaid costs fall evenly"),
    "robustness": ("Robustness", "Free riders get nothing"),
}
FIGURES = {
    "budget_needed": "Budget that covers the costs",
    "rate": "Rate for a perfect local solution",
    "regret": "Cost still unpaid",
    "waiting": "Claim from waiting",
    "quality": "Data quality",
    "frequency": "Processor frequency asked for",
    "local_error": "Relative local error chosen",
    "reputation": "Reputation",
    "level": "Level",
    "points": "Points",
    "shapley_information": "Shapley value of information",
    "information": "Information in its model",
}
STATUSES = {
    "withheld": "It was flagged as a free rider, so it is paid nothing. The consortium can override that.",
    "overridden": "It was flagged as a free rider. The ledger records the choice to pay it anyway.",
    "absent": "It took part in no round, so it is paid nothing.",
}
_STATUS_NOTES = {
    "withheld": "Flagged as a free rider, and so paid nothing: {}. --pay-anyway overrides that.",
    "overridden": "Flagged as a free rider, but paid by the override --pay-anyway: {}.",
    "absent": "Never present, and so paid nothing: {}.",
}
PARTS = {
    "costs": "Costs repaid",
    "base": "Base",
    "rows": "For rows",
    "fairness": "For fairness",
    "coverage": "For coverage",
    "merit": "For merit",
    "adjustment": "Floors and caps",
}
COMPARED = {
    "equal": "Equal",
    "rows": "By rows",
    "shapley": "Shapley",
    "aumann-shapley": "Aumann-Shapley",
    "chosen": "Chosen",
}


def payment_notes(
    eligible: Claims, award: Award, sites: Data, terms: Terms, pool: Cents
) -> Iterator[str]:
    for status, sentence in _STATUS_NOTES.items():
        if names := [site for site, found in sites.items() if found["status"] == status]:
            yield sentence.format(listed(names))
    if not eligible.totals:
        yield "No site can be paid, so the pool is unspent."
    elif not terms.is_offer:
        # Only of our own rules is it known what they do with a contribution that is not positive.
        if terms.percents["merit"] and (eligible.by_rows or terms.reward in MONEY.built_in):
            yield from _of_merit(eligible, terms, len(award.payments) > 1)
        is_prorated = eligible.prorated or terms.percents["merit"] < 100
        if is_prorated and (left := [s for s in eligible.totals if eligible.present(s) < 1]):
            yield f"Present for part of the time, and paid in proportion: {listed(left)}."
        if (costs := sum(eligible.costs.values())) > pool:
            yield f"The costs, {as_amount(costs)}, exceed the pool. Only the pool is paid."
        yield from _of_limits(award, pool - award.paid)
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
    if raised := [site for site, limit in award.limited.items() if limit == "floor"]:
        yield f"Raised to the floor, at the other sites' expense: {listed(raised)}."
    if held := [site for site, limit in award.limited.items() if limit == "cap"]:
        fate = "What the cap cuts off goes to the other sites"
        if unspent:
            fate = f"{as_amount(unspent)} is unspent, since no site with a claim can take more"
        yield f"Held at the cap: {listed(held)}. {fate}."


def title(name: str) -> str:
    """Of a figure or a part. A rule from another package names its own.

    >>> title("regret"), title("minimum_wage")
    ('Cost still unpaid', 'Minimum wage')
    """
    return (FIGURES | PARTS).get(name) or name.replace("_", " ").capitalize()


def figure(value: float | str) -> str:
    if isinstance(value, str):
        return money(value) if re.fullmatch(r"-?\d+\.\d\d", value) else value
    return f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"


def amount_range(site: Data) -> str:
    return "" if site["low"] == site["high"] else f"{money(site['low'])} to {money(site['high'])}"


def by_payout(payment: Data) -> list[str]:
    return sorted(payment["sites"], key=lambda site: -Decimal(payment["sites"][site]["amount"]))


def shown_parts(payment: Data) -> dict[str, str]:
    """The title of each part, unless merit is all there is."""
    parts = list(next(iter(payment["sites"].values()))["parts"])
    return {} if parts == ["merit"] else {part: title(part) for part in parts}


def applying(payment: Data) -> dict[str, Data]:
    """The properties that could be checked."""
    return {
        name: own
        for name, own in payment["properties"].items()
        if own["verdict"] != "does not apply"
    }


def shows_range(payment: Data) -> bool:
    return any(found["low"] != found["high"] for found in payment["sites"].values())


def shows_cost(payment: Data) -> bool:
    """Unless it would only repeat the costs repaid."""
    sites = payment["sites"].values()
    return any(own["cost"] not in (None, own["parts"].get("costs")) for own in sites)


def payout_title(payment: Data) -> str:
    return f"Payout ({payment['currency']})" if payment["currency"] else "Payout"


def split_phrase(payment: Data) -> str:
    """
    >>> split_phrase({"split": {"base": 10.0, "rows": 0.0, "merit": 90.0}, "costs_first": True})
    'costs first, then 10% in equal parts, 90% by merit'
    """
    ways = {"base": "in equal parts", "rows": "by rows", "merit": "by merit"}
    ways |= {"fairness": "for narrowing the gap", "coverage": "for covering groups"}
    if payment["split"]["merit"] == 100 and not payment["costs_first"]:
        return ""
    parts = ", ".join(f"{size:g}% {ways[part]}" for part, size in payment["split"].items() if size)
    return f"costs first, then {parts}" if payment["costs_first"] else parts


def terms_phrase(payment: Data) -> str:
    phrase, split = MONEY[payment["reward"]].title, split_phrase(payment)
    basis = "rows in place of merit" if payment["merit_by_rows"] else payment["measure"]
    if basis and payment["split"]["merit"] and payment["reward"] not in OFFERS:
        phrase += f", on {basis}"
    return f"{phrase} ({split})" if split else phrase


def paid_sentence(payment: Data, verb: str = "is") -> str:
    paid, unspent = (money(payment[key], payment["currency"]) for key in ("paid", "unspent"))
    left = f"; {unspent} is unspent" if Decimal(payment["unspent"]) else ""
    periods = f" over {len(payment['periods'])} periods" if payment["periods"] else ""
    new = (
        f" for the rows that are new since {quoted(payment['since']['name'])}"
        if "since" in payment
        else ""
    )
    return f"{terms_phrase(payment)}: {paid} {verb} paid{new}{periods}{left}."


def cautions(payment: Data) -> Iterator[str]:
    yield from payment["notes"]
    for name, found in payment["properties"].items():
        if found["verdict"] == "fails":
            failed, meaning = map(str.lower, PROPERTIES[name])
            yield f"The payouts fail {failed} ({meaning}). {found['detail']}"


def fairness_sentence(results: Data) -> str:
    found = results["model_rewards"]
    if found["fairness"] is None:
        return (
            f"Under {found['reward']}, Pearson fairness is undefined: it needs three remaining sites, "
            "with different models and different scores alone."
        )
    return (
        f"Under {found['reward']}, Pearson fairness is {found['fairness']:.2f}; at 1, the sites' own models "
        "would be spaced just as their scores alone are."
    )
