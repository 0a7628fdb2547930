"""What to do with a run: the first thing that the report, the app and the terminal say."""

from dataclasses import dataclass
from decimal import Decimal

from fedmerit.core.errors import listed
from fedmerit.core.text import Data, money
from fedmerit.models.wording import gain_verdict
from fedmerit.runs.report import wording
from fedmerit.valuation.flag_wording import Item

# More would push the payouts off the first screen.
_MOST_URGENT = 3


@dataclass(frozen=True)
class Decision:
    """`urgent` and `others` are all that needs attention. `tone` is good, careful or doubt."""

    headline: str
    detail: str
    tone: str
    urgent: list[Item]
    others: list[Item]


def decide(results: Data) -> Decision:
    items, is_paid = list(wording.attention(results)), "payment" in results
    of_study = [item for item in items if item.tone == "grave" and not item.sites]
    of_sites = [item for item in items if item.remedy or any(part.remedy for part in item.parts)]
    urgent = [*of_study, *of_sites][:_MOST_URGENT]
    others = [item for item in items if item not in urgent]
    sites = list(dict.fromkeys(site for item in of_sites for site in item.sites))
    step, tone = "paying" if is_paid else "using the model", "careful"
    if of_study:
        headline, tone = f"Do not {'pay or ' if is_paid else ''}use the model yet.", "doubt"
    elif sites:
        headline = f"Check {listed(sites, 4)} before {step}."
        tone = "doubt" if any(item.tone == "grave" for item in of_sites) else tone
    elif wording.merit_doubt(results):
        headline = "Do not pay by merit: this run cannot measure it."
    elif others:
        cautions = "the caution" if len(others) == 1 else f"the {len(others)} cautions"
        headline = f"No site's data is flagged. Read {cautions} below before {step}."
    else:
        headline, tone = f"No check speaks against {step}.", "good"
    doubts = [own for own in (_open_gap(results), _worse_off(results)) if own]
    detail = " ".join([_money(results, sites), *doubts]).strip()
    return Decision(
        headline,
        detail,
        "careful" if tone == "good" and doubts else tone,
        urgent,
        others,
    )


def _money(results: Data, doubted: list[str]) -> str:
    if (payment := results.get("payment")) is None:
        return ""
    whole = money(payment["paid"], payment["currency"])
    if not doubted:
        return f"{whole} is shared as below."
    theirs = sum(Decimal(results["payouts"][site]) for site in doubted)
    who = "it gets" if len(doubted) == 1 else "they get"
    return f"As it stands, {who} {money(str(theirs)) if theirs else 'nothing'} of {whole}."


def _open_gap(results: Data) -> str:
    is_open = results.get("mitigation", {}).get("verdict") == "not met"
    return "The gap between groups is not closed." if is_open else ""


def _worse_off(results: Data) -> str:
    """A site that the model is trained without is no surprise."""
    left_out = results.get("left_out", {}).get("sites", ())
    sites = results["sites"].items()
    worse = [site for site, own in sites if gain_verdict(results, own) < 0 and site not in left_out]
    return f"A model of its own serves {listed(worse, 4)} better than this one." if worse else ""
