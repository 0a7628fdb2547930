"""Payouts and model rewards in plain words."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from fedmerit.core.text import money
from fedmerit.payouts.settings import REWARDS
from fedmerit.payouts.terms import OFFERS

Data = Mapping[str, Any]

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


def figure(value: float | str) -> str:
    return (
        money(value)
        if isinstance(value, str)
        else f"{value:,}"
        if isinstance(value, int)
        else f"{value:,.3f}"
    )


def amount_range(site: Data) -> str:
    return "" if site["low"] is None else f"{money(site['low'])} to {money(site['high'])}"


def by_payout(payment: Data) -> list[str]:
    return sorted(payment["sites"], key=lambda site: -Decimal(payment["sites"][site]["amount"]))


def shown_parts(payment: Data) -> dict[str, str]:
    """The title of each part, unless merit is all there is."""
    parts = list(next(iter(payment["sites"].values())).get("parts", ()))
    return {} if parts == ["merit"] else {part: PARTS[part] for part in parts}


def shows_range(payment: Data) -> bool:
    return any(found["low"] != found["high"] for found in payment["sites"].values())


def shows_cost(payment: Data) -> bool:
    """Unless it would only repeat the costs repaid."""
    return any(
        found["cost"] not in (None, found.get("parts", {}).get("costs"))
        for found in payment["sites"].values()
    )


def payout_title(payment: Data) -> str:
    return f"Payout ({payment['currency']})" if payment.get("currency") else "Payout"


def split_phrase(payment: Data) -> str:
    """
    >>> split_phrase({"split": {"base": 10.0, "rows": 0.0, "merit": 90.0}, "costs_first": True})
    'costs first, then 10% in equal parts, 90% by merit'
    """
    ways = {"base": "in equal parts", "rows": "by rows", "merit": "by merit"}
    ways |= {"fairness": "for narrowing the gap", "coverage": "for covering groups"}
    split = payment.get("split", {"merit": 100})
    if split["merit"] == 100 and not payment.get("costs_first"):
        return ""
    parts = ", ".join(f"{size:g}% {ways[part]}" for part, size in split.items() if size)
    return "costs first, then " * payment["costs_first"] + parts


def terms_phrase(payment: Data) -> str:
    phrase = REWARDS[payment["reward"]].title
    if payment.get("split", {"merit": 100})["merit"] and payment["reward"] not in OFFERS:
        basis = "rows in place of merit" if payment.get("merit_by_rows") else payment["measure"]
        phrase += f", on {basis}" * bool(basis)
    return phrase + f" ({split_phrase(payment)})" * bool(split_phrase(payment))


def paid_sentence(payment: Data, verb: str = "is") -> str:
    paid, unspent = (money(payment[key], payment.get("currency")) for key in ("paid", "unspent"))
    left = f"; {unspent} is unspent" * bool(Decimal(payment["unspent"]))
    periods = f" over {len(payment['periods'])} periods" * bool(payment["periods"])
    return f"{terms_phrase(payment)}: {paid} {verb} paid{periods}{left}."


def cautions(payment: Data) -> Iterator[str]:
    yield from payment["notes"]
    for name, found in payment["properties"].items():
        if found["verdict"] == "fails":
            title, meaning = PROPERTIES[name]
            yield f"The payouts fail {title.lower()} ({meaning.lower()}). {found['detail']}"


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
