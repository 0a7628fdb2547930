"""A page that explains a site's payout to a reader who is no statistician, and names no other site."""

import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import partial

from fedmerit.core.pages import fill
from fedmerit.core.text import Data, money, number
from fedmerit.models import wording
from fedmerit.payouts import reasons
from fedmerit.payouts.revising import Revised
from fedmerit.payouts.terms import MONEY, OFFERS
from fedmerit.payouts.wording import UNCLAIMED, title
from fedmerit.valuation.flag_wording import is_unconfirmed
from fedmerit.valuation.measures import AUMANN_SHAPLEY, MEASURES

_FLAGS = {
    "harmful": "The model scored higher when it was trained without this site.",
    "fits-too-well": "Its outcomes are far easier to predict than others'. That alone earns nothing extra.",
    "row-count": "Its sums are not what so many independent rows would give. Its rows are paid as real ones.",
    "label-noise": "Its outcomes are harder to predict than a typical site's, even for its own model.",
    "near-duplicate": "Its data closely resemble another site's.",
    "decides-ranking": "Its test rows decide the order of two sites.",
}
_LEFT_OUT = (
    "The delivered model is trained without its rows, since it is clearly better so for the others."
)
_UNCONFIRMED = (
    "One test scored the model higher without this site, and a second did not confirm it."
)
# Warnings that name no other site, and flags that the rest of the page explains.
_GENERAL = ("luck-of-the-draw", "no-signal")
_OWN = ("constant-column", "empty-column", "absent-column", "one-class", "leak")
_EXPLAINED = ("differs", "copied-rows", "absent")


def study(results: Data) -> str:
    count = f"{len(results['payment']['sites']):,} sites"
    if not results["payment"]["measure"]:
        return f"{count}, whose contributions were given in a table"
    if not results["task"]:
        return f"{count} trained one model"
    goal = wording.task_sentence(results["label"], results["task"], results["classes"])
    return f"{count} trained a model to predict {goal}"


def lines(results: Data, own: Data, pots: Data) -> Iterator[tuple[str, str, str]]:
    """The title, explanation and amount of each part."""
    rule = MONEY[results["payment"]["reward"]]
    if not own["parts"]:
        yield rule.title, rule.meaning, own["amount"]
    for part, amount in own["parts"].items():
        if rule is not MONEY["proportional"]:
            yield title(part), rule.title, amount
        elif part != "adjustment":
            yield title(part), _how(results, own, part, pots[part]), amount
        elif Decimal(amount):
            yield title(part), _adjustment(own, Decimal(amount)), amount


def _how(results: Data, own: Data, part: str, pot: str) -> str:
    payment, has_owners = results["payment"], "owners" in results
    if part == "costs":
        return f"Toward its stated costs of {money(own['cost'] or '0.00')}"
    whole = "the pool after costs" if payment["costs_first"] else "the pool"
    of = f"the {pot} set aside ({payment['split'][part]:g}% of {whole})"
    of = of if len(own["parts"].keys() - {"adjustment"}) > 1 else f"the pool of {pot}"
    if part == "base":
        # Owners of several sites, and sites that left, get another part.
        is_equal = not payment["periods"] and not has_owners and own["presence"] == 1
        return f"{'An equal' if is_equal else 'Its'} part of {of}"
    if UNCLAIMED.format(part) in payment["notes"]:
        return f"Its share of {of}, by rows, since no site clearly adds {part}"
    if part == "fairness":
        return f"Its share of {of}, by how much wider the gap between groups is without its rows"
    if part == "coverage":
        return f"Its share of {of}, by its part of the agreed groups' rows"
    size = own["row_share" if part == "rows" else "share"]
    if payment["periods"]:
        return f"Its part, period by period, of {of}"
    if size is None:
        return f"An equal part of {of}, since no contribution is positive"
    is_by_rows = part == "merit" and payment["merit_by_rows"]
    return f"{size:.2%} of {of}{', shared by rows' if is_by_rows else ''}"


def _adjustment(own: Data, change: Decimal) -> str:
    if own["limit"] == "floor":
        return f"Raised to its agreed floor of {money(own['floor'])}"
    if own["limit"] == "cap" and change < 0:
        return f"Cut to its agreed cap of {money(own['cap'])}"
    if change < 0:
        return "Its part of raising other sites to their floors"
    limit = ", up to its own cap" if own["limit"] else ""
    return f"Its part of what other sites' caps cut off{limit}"


def merit_meaning(results: Data) -> str:
    measure = results["payment"]["measure"]
    if measure == AUMANN_SHAPLEY:
        return reasons.meaning(results)
    said = f"Merit is the {MEASURES[measure].title}. {MEASURES[measure].meaning}"
    if caveat := MEASURES[measure].caveat:
        said += f" This measure {caveat}."
    if "vertical" in results:
        said += " Credit is for columns alone: nothing here pays for the labels."
    return said


def certainty(results: Data, site: str) -> str:
    payment = results["payment"]
    own = payment["sites"][site]
    if own["status"] in ("withheld", "absent"):
        return "The amount follows from that rule, whatever the site's merit."
    if payment["reward"] in OFFERS:
        return "The offer is as good as the stated costs and settings, which nothing here checks."
    if payment["merit_by_rows"] or not payment["split"]["merit"]:
        return "The amount follows from counts and the agreed terms, so chance plays no part in it."
    if not payment["measure"]:
        return "The contributions were measured elsewhere and taken as given, so their error is not known."
    if own["low"] is None:
        return (
            "No range is known for this amount, so small differences between sites may be chance."
        )
    if own["low"] == own["high"]:
        return "Merit is an estimate, but the amount is the same across its whole 95% confidence interval."
    low, high = (money(own[end], payment["currency"]) for end in ("low", "high"))
    covers = results["estimators"][payment["measure"]]["interval_covers"]
    trains = payment["measure"] != AUMANN_SHAPLEY and "fit" not in results
    luck = (
        " The range leaves out the luck of training."
        if trains and "training seed" not in covers
        else ""
    )
    return (
        f"Merit is estimated from a sample, and the amount that it truly merits may be anywhere from "
        f"{low} to {high} (a 95% confidence interval). The amount above is the best estimate.{luck}"
    )


def gain(results: Data, site: str) -> str:
    found = results["sites"][site]
    if (change := wording.gain(found)) is None:
        return "The study has no score for this site both alone and together, so its gain is not known."
    verdict = {
        1: f"So it gains {number(change)} by taking part.",
        -1: f"So its own model serves it better, by {number(-change)}.",
        0: "The study cannot tell these two apart.",
    }[wording.gain_verdict(results, found)]
    if found.get("gain_margin") is None and "graph" not in results:
        verdict = "The study cannot say whether that difference is chance."
    together = (
        "the delivered one, whose gap was closed,"
        if "mitigation" in results
        else "one trained together"
    )
    if "refit" in results and site not in results.get("left_out", {}).get("sites", ()):
        verdict += " The delivered model was then fitted again on those rows too."
    rows = "its own test rows" if results["validation"] == "sites" else "the study's test rows"
    return (
        f"On {rows}, a model trained on its data alone scores {number(found['utility_alone'])}, and "
        f"{together} scores {number(found['utility'])}. {verdict} The score is "
        f"{wording.UTILITY_NAMES[results['utility']]}, {wording.UTILITY_MEANINGS[results['utility']]}."
    )


def cautions(results: Data, site: str) -> list[str]:
    left_out = results.get("left_out", {}).get("sites", ())
    own = [_LEFT_OUT] * (site in left_out)
    said = _FLAGS | {"harmful": _UNCONFIRMED} if is_unconfirmed(results, site) else _FLAGS
    flags = (
        said.get(flag["kind"], flag["detail"] if flag["kind"] == "free-rider" else "")
        or f"It is flagged ({flag['kind']}): see the report."
        for flag in results["flags"]
        if flag["site"] == site and flag["kind"] not in _EXPLAINED
        if not (flag["kind"] == "harmful" and site in left_out)
    )
    warnings = (
        warning["detail"]
        for warning in results["warnings"]
        if warning["kind"] in _GENERAL or (warning["site"] == site and warning["kind"] in _OWN)
    )
    return list(dict.fromkeys((*own, *flags, *warnings)))


def attestation(results: Data, site: str) -> str:
    if site in results.get("attested", ()):
        return "When it approved the study, this site signed that its rows are real and its own."
    return (
        ""
        if "vertical" in results
        else "No signature that this site's rows are real and its own is on record."
    )


def statements(results: Data, reference: str, revised: Revised | None = None) -> dict[str, bytes]:
    """By file name."""
    payment, measure = results["payment"], results["payment"]["measure"]
    parts = [own["parts"] for own in payment["sites"].values()]
    shared = {
        "results": results,
        "payment": payment,
        "reference": reference,
        "revised": revised,
        "pots": {part: money(str(sum(Decimal(own[part]) for own in parts))) for part in parts[0]},
        "rows": reasons.paid_rows(results) if measure else {},
        "unsound": measure == AUMANN_SHAPLEY and results["valuation"]["adds_up"] is False,
    }
    page = partial(fill, "fedmerit/payouts/statement.html", **shared)
    sites = enumerate(payment["sites"].items(), start=1)
    return {statement_name(number, site): page(site=site, own=own) for number, (site, own) in sites}


def statement_name(number: int, site: str) -> str:
    """
    >>> statement_name(2, "../São Paulo"), statement_name(4, "東京")
    ('2-São-Paulo.html', '4-東京.html')
    """
    kept = unicodedata.normalize("NFC", site)[:40]
    letters = "".join(own if unicodedata.category(own)[0] in "LMN" else " " for own in kept)
    return "-".join([str(number), *letters.split()]) + ".html"
