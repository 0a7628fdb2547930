"""What the commands print."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedmerit.core.errors import listed
from fedmerit.core.text import money, number, say, show_table
from fedmerit.fairness.report import (
    criteria,
    ends,
    favourable_sentence,
    mitigation_sentence,
    reading_sentence,
)
from fedmerit.models.registry import family_of
from fedmerit.models.wording import UTILITY_NAMES, all_rounds
from fedmerit.payouts.wording import (
    COMPARED,
    amount_range,
    by_payout,
    fairness_sentence,
    paid_sentence,
    payout_title,
    shown_parts,
    shows_cost,
    shows_range,
)
from fedmerit.runs.describe import table
from fedmerit.runs.describe.table import HIDDEN, shown_sites
from fedmerit.runs.documents import Comparison, Description, FairnessAudit, PayoutComparison
from fedmerit.runs.harmful import results as harmful
from fedmerit.runs.report import overview, wording
from fedmerit.runs.report.decision import decide
from fedmerit.runs.report.overview import evenness_sentence, pooled_sentence
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.validation import report
from fedmerit.valuation.measures import AUMANN_SHAPLEY

_MOST_SITES, _MOST_MEASURES, _MOST_CAUTIONS, _MOST_DESCRIBED = 40, 5, 12, 4


def show_results(results: Mapping[str, Any]) -> None:
    """In the order of the report's first screen."""
    for fault in wording.planted(results):
        say(f"What-if: {fault}", "cyan")
    decision = decide(results)
    _heading(decision.headline)
    if decision.detail:
        say(decision.detail)
    _heading(
        "Are the models good?" if overview.has_several_models(results) else "Is the model good?"
    )
    _show_model(results)
    _heading("Who is owed what?" if "contributions" in results else "Who took part?")
    _show_sites(results)
    if "model_rewards" in results:
        say(fairness_sentence(results))
    if "payment" in results:
        show_payment(results["payment"])
    for site, chosen in list(results.get("collaborators", {}).items())[:_MOST_SITES]:
        say(f"{site} is best helped by {listed(chosen) or 'no neighbour'}.")
    for site, found in results.get("advice", {}).items():
        for item in found["items"]:
            say(f"Advice to {site}: {item['detail']}")
    _heading("What needs attention?")
    items = list(map(str, wording.attention(results)))
    show_cautions(items)
    if not items:
        say(wording.all_clear(results))
    say()


def _heading(question: str) -> None:
    say()
    say(question, "bold")


def _show_model(results: Mapping[str, Any]) -> None:
    if verdict := overview.model_verdict(results):
        say(verdict, "bold red")
    say(overview.model_sentence(results))
    if without := harmful.sentence(results):
        say(without, "bold")
    for line in overview.model_choice(results):
        say(line)
    metrics = (
        f"{name} {number(value)}"
        for name, value in results["model"].items()
        if name not in ("utility", "name")
    )
    say(f"Model: {', '.join(metrics)}. {wording.gain_sentence(results)}")
    for sentence in filter(None, (evenness_sentence(results), pooled_sentence(results))):
        say(sentence)
    for sentence in report.sentences(results):
        say(sentence)
    if "vertical" not in results:
        family_of(results).show(results)
    if "missing" in results and "coefficients" not in results:
        show_missing(results["missing"])
    if "privacy" in results:
        spent = [own["epsilon"] for own in results["privacy"].values()]
        say(
            f"Epsilon spent by a site: {min(spent):.3f} to {max(spent):.3f}. The report lists "
            "what it does not cover."
        )
    if "fairness" in results:
        show_fairness(results)


def _show_sites(results: Mapping[str, Any]) -> None:
    shares, sites, rounds = overview.shares(results), results["sites"], all_rounds(results)
    measures = {} if shares.doubt else results.get("contributions", {})
    shown, rest = shares.order[:_MOST_SITES], shares.order[_MOST_SITES:]
    columns = {"Site": shown}
    if any(found["rounds_attended"] < rounds for found in sites.values()):
        columns["Attended"] = [f"{sites[site]['rounds_attended']}/{rounds}" for site in shown]
    if shares.rows:
        columns[f"Share of {shares.unit}"] = [shares.rows_of([site]) for site in shown]
    if shares.merit:
        columns["Share of merit"] = [shares.merit_of([site]) for site in shown]
        if shares.has_ranges:
            columns["95% CI"] = list(map(shares.range, shown))
    for name, found in list(measures.items())[:_MOST_MEASURES]:
        digits = overview.value_digits(name, found)
        columns[name] = [number(found[site]["value"], digits, signed=True) for site in shown]
    if "protection" not in results:
        for title, key in (("Alone", "utility_alone"), ("Together", "utility")):
            columns[title] = [number(sites[site][key]) for site in shown]
    if shares.doubt:
        say(" ".join(shares.doubt), "bold red")
    show_table(list(columns), zip(*columns.values(), strict=True))
    if rest:
        merit = f", with {shares.merit_of(rest)} of the merit," if shares.merit else ""
        say(f"The other {len(rest):,} sites{merit} are in the report.")
    if len(measures) > _MOST_MEASURES:
        say("The other measures are in contributions.csv.")
    if shares.merit:
        paid = wording.paid_measure(results)
        unit = ", whose values are a fall in loss, not in the score's unit" * (
            paid == AUMANN_SHAPLEY
        )
        say(f"Merit is by {paid}{unit}.")
    if "mitigation" in results and shares.merit:
        say("Merit is measured before the mitigation.")


def show_missing(missing: Mapping[str, Any]) -> None:
    fates = {
        "complete-cases": "were left out",
        "learnt": "go the way that each split learnt for them",
    }
    fate = fates.get(missing["handling"], "had it filled in")
    say(
        f"{'Up to ' * ('at_most' in missing)}{sum(missing['sites'].values()):,} rows with a "
        f"missing input {fate}."
    )


def show_cautions(cautions: Sequence[str]) -> None:
    for caution in cautions[:_MOST_CAUTIONS]:
        say(f"Careful: {caution}", "yellow")
    if len(cautions) > _MOST_CAUTIONS:
        say(f"The report has {len(cautions) - _MOST_CAUTIONS} more cautions.", "yellow")


def show_payment(payment: Mapping[str, Any], dry_run: bool = False) -> None:
    order, sites = by_payout(payment), payment["sites"]
    ranged, with_costs = shows_range(payment), shows_cost(payment)
    parts, since = shown_parts(payment), payment.get("since")
    rows = [
        [
            site,
            *([f"{since['sites'][site]['counted']:,.0f}"] if since else []),
            *(money(found["parts"][part]) for part in parts),
            money(found["amount"]),
            *[amount_range(found)] * ranged,
            *[money(found["cost"])] * with_costs,
        ]
        for site, found in ((site, sites[site]) for site in order[:_MOST_SITES])
    ]
    show_table(
        [
            "Site",
            *["New rows"] * bool(since),
            *parts.values(),
            payout_title(payment),
            *["95% CI"] * ranged,
            *["Cost"] * with_costs,
        ],
        rows,
    )
    if len(order) > _MOST_SITES:
        say(f"The other {len(order) - _MOST_SITES:,} sites are in payouts.csv.")
    say(paid_sentence(payment, "would be" if dry_run else "is"))
    if payment["periods"] and not payment["measure"]:
        say(f"Periods, in order: {listed(payment['periods'])}.")


def show_payout_comparison(found: PayoutComparison) -> None:
    payouts, sites = found["payouts"], found["sites"]
    show_table(
        ["Site", *(COMPARED[rule] for rule in payouts)],
        [
            [site, *(money(own[site]) if own else "missing" for own in payouts.values())]
            for site in sites
        ],
    )
    say(f"Each column shares {money(found['pool'], found['currency'])}. Chosen: {found['chosen']}.")
    for rule, reason in found["missing"].items():
        say(f"{COMPARED[rule]} is missing. {reason}", "yellow")
    show_cautions(found["notes"])
    say("Nothing was written.")


def show_fairness(results: Mapping[str, Any]) -> None:
    rows = [
        [
            column if not place else "",
            title,
            number(found[name]),
            ends(found, name),
        ]
        for column, found in results["fairness"].items()
        for place, (name, title) in enumerate(criteria(results).items())
    ]
    show_table(["Groups", "Criterion", "Value", "95% CI"], rows, text_columns=2)
    say(favourable_sentence(results))
    if "mitigation" in results:
        say(mitigation_sentence(results["mitigation"]))
        if results["settings"].get("protocol") in ENCRYPTED:
            say(
                "These figures are on half of the held-out rows. The other half steered the mitigation."
            )
    if any("stages" in found for found in results["fairness"].values()):
        say("The report gives each preprocessing stage's part in the gaps.")
    for note in results["audit"]["notes"][:_MOST_CAUTIONS]:
        say(note["detail"], "yellow")


def show_audit(found: FairnessAudit) -> None:
    if reading := reading_sentence(found):
        say(reading)
    show_fairness(found)
    for warning in (warning for warning in found["warnings"] if warning["caution"]):
        say(f"Careful: {warning['detail']}", "yellow")
    if found.folder:
        say(f"Report: {(found.folder / 'report.html').resolve()}")
    else:
        say("Give --out for a report with each group and site.")


def show_comparison(found: Comparison) -> None:
    show_table(
        ["Candidate", "Mean", "Worst site", "Spread", "Sites worse than alone"],
        [
            [name, *map(number, scores[:3]), str(scores[-1])]
            for name, *scores in found.table.iter_rows()
        ],
    )
    say(f"Scores are {UTILITY_NAMES[found['utility']]}, on rows that played no part in the choice.")
    for warning in found["warnings"][:_MOST_CAUTIONS]:
        say(f"Careful: {warning}", "yellow")
    say(f"Recommended: {found['recommended']}. {found['reason']}", "green")


def show_description(found: Description) -> None:
    sites = shown_sites(found, _MOST_DESCRIBED)
    lines, last = [], None
    for row in table.rows(found, sites):
        cells = (f"{figure} ({aside})" if aside else figure for figure, aside in row.cells)
        lines.append([row.column * (row.column != last), row.title, *cells])
        last = row.column
    show_table(["Column", "", "All sites", *sites], lines, text_columns=2)
    say(
        f"{HIDDEN} Withheld: under {found['min_count']} rows, or it would give away such a "
        "count. A total that includes one is a range."
    )
    if 0 < len(sites) < len(found["sites"]):
        say(f"These are the {len(sites)} largest of {len(found['sites']):,} sites.")
    for warning in found["warnings"]:
        say(f"Note: {warning['detail']}", "yellow")
    if found.folder:
        say(f"Report: {(found.folder / 'report.html').resolve()}")
    else:
        say("Give --out for a page and a CSV file with every site.")
