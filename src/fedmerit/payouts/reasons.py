"""Why a site's share of merit is not its share of rows, for its statement. It names no other site."""

from collections.abc import Iterator, Mapping
from fractions import Fraction

from fedmerit.core.errors import quoted
from fedmerit.core.text import Data, percent
from fedmerit.payouts.run_claims import counted_rows, flagged_sites
from fedmerit.valuation.aumann_shapley.findings import following
from fedmerit.valuation.measures import AUMANN_SHAPLEY

# Of the typical slope: a smaller difference is not worth a sentence.
_NOTABLE_SLOPE = 0.1
_STANDINGS = {
    "typical": "Its {rows} cannot be told from typical ones, so each earns the same as those.",
    "above": "Each of its {rows} tells clearly more than a typical one, and earns {times} as much.",
    "needed": "The validation file needs more of its kind of {rows}, so each earns {times} as much as a "
    "typical one.",
    "capped": "Its outcomes are easier to predict than a typical site's. Only the part that others bear out "
    "counts, so each of its {rows} earns {part} of what a typical one does.",
    "below": "Its {rows} improved predictions clearly less than typical ones, so each earns {part} of what "
    "those do.",
    "with-group": "It is too small to judge alone. Together, the sites of its size improved predictions "
    "clearly less than others, so each of its {rows} earns {part} of what a typical one does.",
    "unconfirmed": "What its {rows} teach hardly holds at the other sites, so each earns {part} of what a "
    "typical one does.",
}


def unit(results: Data) -> str:
    return str(results.get("valuation", {}).get("unit", "rows"))


def paid_rows(results: Data) -> Mapping[str, Fraction | float]:
    if since := results["payment"].get("since"):
        return {site: own["counted"] for site, own in since["sites"].items()}
    return counted_rows(results)


def meaning(results: Data) -> str:
    """Of the Aumann-Shapley value."""
    rows, valuation = unit(results), results["valuation"]
    if valuation["standard"] is None:
        return f"Merit is how much its {rows} improved predictions for {rows} that were kept aside as a test."
    judges = (
        "the validation file bears" if valuation["folds"] == 1 else f"the other sites' {rows} bear"
    )
    more = "never more" if valuation["noised"] else f"more only as far as {judges} that out"
    return (
        f"Merit is the number of its {rows}, without copies, times how much each improves predictions beside "
        f"a typical one at the other sites. It earns less only if that is beyond chance, and {more}."
    )


def reasons(results: Data, site: str) -> Iterator[str]:
    payment, name = results["payment"], unit(results)
    own, measure = payment["sites"][site], payment["measure"]
    found = results.get("valuation", {}).get("sites", {}).get(site, {})
    if since := payment.get("since"):
        found = since["sites"][site]
        yield f"This payment is for {name} that are new since the run {quoted(since['name'])}." + (
            "" if found["counted"] else " It has none."
        )
    if payment["merit_by_rows"]:
        yield (
            f"Merit could not be measured: all the {name} together improved predictions by no more than "
            f"chance would. So the money for merit is shared by {name}."
        )
    elif not measure:
        yield "The table does not say why a contribution is as it is."
    elif own["share"] is not None and measure == AUMANN_SHAPLEY and "standing" in found:
        yield from _row_for_row(results, site, found)
    elif own["share"] is not None and not since:
        yield from _difference(results, site)
    yield from _uncounted(found, name, measure == AUMANN_SHAPLEY)
    if "privacy" in results:
        yield f"Its number of {name} carries privacy noise, so equal sites can get different shares."
    if own["presence"] < 1 and measure:
        yield (
            f"It left after {own['presence']:.0%} of the training rounds, and its shares cover only "
            "the rounds that it attended."
        )


def _uncounted(found: Data, name: str, is_by_rows: bool) -> Iterator[str]:
    counts = "in neither share" if is_by_rows else f"nothing toward its {name}"
    if copies := found.get("copies", 0) + found.get("near_copies", 0):
        nearly = ", exactly or nearly" * bool(found.get("near_copies"))
        yield f"Rows that repeat others{nearly} ({copies:,} here) count {counts}."
    if found.get("design_effect", 1) > 1:
        yield f"Some rows seem to be blurred copies, so every {found['design_effect']:.1f} count as one."
    if found.get("shared", 0) >= 1:
        yield (
            f"Some of its {name} are also at another site and count only once, so "
            f"{found['shared']:,.0f} were taken off its count."
        )


def _row_for_row(results: Data, site: str, found: Data) -> Iterator[str]:
    own, worth = results["payment"]["sites"][site], found["worth"]
    name = "new " * bool(results["payment"].get("since")) + unit(results)
    if any(
        site in owner["sites"] and owner["sites"][1:]
        for owner in results.get("owners", {}).values()
    ):
        yield f"Its owner's {name} are judged together."
    if found["standing"] == "left-out":
        yield f"Its {name} fit their own outcomes well, but harm the model for the others, and earn nothing."
    elif worth <= 0:
        yield f"Its {name} did not improve predictions for others. That earns nothing, and is never charged."
    else:
        yield _STANDINGS[found["standing"]].format(
            rows=name, times=f"{worth:.2f} times", part=f"{worth:.0%}"
        )
    # Beside its share if every other row earned as a typical one.
    weight = max(0, worth) * own["row_share"]
    lead = own["share"] - weight / max(1e-9, weight + 1 - own["row_share"])
    if worth > 0 and abs(lead) > 0.001:
        others, effect = ("less", "raises") if lead > 0 else ("more", "lowers")
        yield f"Some other sites' {name} earn {others} than typical ones, which {effect} its share."
    if found["standing"] == "below" or site in flagged_sites(results, "differs"):
        yield _cause(results, site)


def _difference(results: Data, site: str) -> Iterator[str]:
    """Under a measure that does not say what one row is worth."""
    own, name = results["payment"]["sites"][site], unit(results)
    measure = results["payment"]["measure"]
    low, high = own["share_range"] or (own["share"], own["share"])
    if percent(own["share"]) == percent(own["row_share"]):
        yield "The two shares are the same."
    elif low <= own["row_share"] <= high:
        yield (
            f"The difference is within noise: its share of merit could be anywhere from {percent(low)} "
            f"to {percent(high)}, which includes its share of {name}."
        )
    elif measure.startswith("shapley"):
        yield (
            f"This measure treats each site as one player, however many {name} it holds, so the two "
            "shares need not agree."
        )
    else:
        yield "The study did not measure why the two shares differ."
    if site in flagged_sites(results, "differs"):
        yield _cause(results, site)


def _cause(results: Data, site: str) -> str:
    valued = results["valuation"]["sites"]
    own, usual = (valued.get(site, {}).get(key) for key in ("calibration_slope", "typical_slope"))
    if own is None or usual is None or usual - own <= _NOTABLE_SLOPE * abs(usual):
        return "The study did not measure why."
    seen = f"Its outcomes {following(own, usual)}."
    if site in flagged_sites(results, "differs"):
        return (
            f"{seen} Some outcomes may be recorded wrongly, or its people or practice may really "
            "differ: the study cannot tell which."
        )
    return f"{seen} That difference may be chance, and the study measured no other reason."
