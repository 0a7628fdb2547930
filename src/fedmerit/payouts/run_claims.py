"""A finished run's claims: its contributions, attendance and flags, and what it measured by group."""

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.core.options import by_site
from fedmerit.core.text import Data
from fedmerit.data.harmonising import category_key
from fedmerit.fairness.gaps import FAMILIES, result_key
from fedmerit.payouts.claims import Cents, Claims, Period, exact, site_amounts, spread
from fedmerit.payouts.terms import DIMENSIONS, Terms, subjects
from fedmerit.valuation.measures import AUMANN_SHAPLEY, MEASURES

Weights = dict[str, Fraction]
_PAID_CRITERIA = FAMILIES[:3]
_COPIES = ("copied-rows", "near-duplicate", "fits-too-well")
# Of a 95% interval: about three standard errors, since every pair of sites is compared.
_CLEARLY = 1.6
_NO_LOO = (
    "--split pays for fairness, which needs the gap without each site. Give a --split without it, or "
    "run with a --measure that includes loo, on exact counts."
)
_NO_COUNTS = (
    "--split pays for coverage, which needs each site's own exact counts by group. Give a --split "
    "without it, or run without --secure-aggregation, --epsilon and --vertical."
)


def require_measurable(terms: Terms, has_groups: bool) -> None:
    for part in (part for part in DIMENSIONS if part in terms.percents and not has_groups):
        raise InputError(f"--split pays for {part}, which needs groups. Run with --sensitive.")
    if (name := subjects(terms.split).get("fairness")) and name not in _PAID_CRITERIA:
        raise InputError(f"--split fairness: {quoted(name)}? {suggestion(name, _PAID_CRITERIA)}")


def require_planned(terms: Terms, measures: Collection[str], has_own_counts: bool) -> None:
    """Before training, which may spend a privacy budget."""
    if "fairness" in terms.percents and "loo" not in measures:
        raise InputError(_NO_LOO)
    if "coverage" in terms.percents and not has_own_counts:
        raise InputError(_NO_COUNTS)


def _dimensions(results: Data, terms: Terms, rows: Mapping[str, Fraction]) -> dict[str, Weights]:
    """`rows` are those that count: without copies, and for the time that the site stayed."""
    require_measurable(terms, "fairness" in results)
    about, found = subjects(terms.split), {}
    if "fairness" in terms.percents:
        *_, finest = results["fairness"].values()
        found["fairness"] = _narrowing(finest, about["fairness"] or _PAID_CRITERIA[0])
    if "coverage" in terms.percents:
        found["coverage"] = _coverage(results["fairness"], about["coverage"], rows)
    return found


def _narrowing(view: Data, criterion: str) -> Weights:
    """How much wider the gap is without the site, where that exceeds the gap's standard error."""
    key = result_key(criterion)
    widening = view.get("contributions", {}).get("loo", {}).get(key)
    if not (widening and (interval := view["intervals"][key])):
        raise InputError(_NO_LOO)
    error = (interval[1] - interval[0]) / (2 * 1.96)
    return {site: _value(-own if -own > error else 0) for site, own in widening.items()}


def _coverage(views: Data, group: str, rows: Mapping[str, Fraction]) -> Weights:
    """The site's share of the group's rows; without a name, the mean over all compared groups."""
    *_, finest = views.values()
    if "group_shares" not in finest:
        raise InputError(_NO_COUNTS)
    chosen = list(finest["group_shares"].values())
    if group:
        known = [pair for view in views.values() for pair in view["group_shares"].items()]
        chosen = [shares for name, shares in known if category_key(name) == category_key(group)]
        if len(chosen) != 1:
            problem = "several columns have a" if chosen else "there is no"
            remedy = suggestion(group, (name for name, _ in known))
            raise InputError(f"--split coverage: {problem} group {quoted(group)}. {remedy}")
    found = dict.fromkeys(rows, Fraction(0))
    for shares in chosen:
        counts = {site: _value(shares.get(site, 0)) * own for site, own in rows.items()}
        total = sum(counts.values()) or 1
        found = {site: own + counts[site] / total for site, own in found.items()}
    return found


def run_claims(
    results: Data, attended: Sequence[Collection[str]], stayed: Weights, terms: Terms
) -> Claims:
    """A period's contribution is the site's value had the run stopped at its end, times the share of
    its rounds that the site attended. Changes from period to period would be mostly noise.

    Args:
        attended: The sites of each measured round.
        stayed: For each site that left, the share of the rounds for which it was there.
    """
    measure, values = terms.measure or "", _values(results, terms)
    rows, prorated = counted_rows(results), measure == AUMANN_SHAPLEY
    by_rows = prorated and not results["valuation"]["measurable"]
    measured = {site: _value(found["value"]) for site, found in values.items()}
    merits = {s: rows[s] / sum(rows.values()) for s in values} if by_rows else measured
    parts, costs = period_rounds(terms, len(attended)), stated_costs(terms, list(values))
    counts = {s: [sum(s in attended[number] for number in part) for part in parts] for s in values}
    bills = {site: spread(cost, counts[site]) for site, cost in costs.items() if any(counts[site])}
    standings = {site: [merit] * len(attended) for site, merit in merits.items()}
    if measure and not prorated:
        standings = {site: _standing(results, measure, site, len(attended)) for site in values}
    periods = []
    for at, part in enumerate(parts):
        presence = {site: Fraction(own[at], len(part)) for site, own in counts.items() if own[at]}
        contributions = {site: standings[site][part[-1]] * own for site, own in presence.items()}
        billed = {site: bills[site][at] for site in presence if costs}
        sizes = {site: rows[site] * own for site, own in presence.items()}
        periods.append(Period(_name(part), contributions, billed, presence, sizes))
    planted = by_site(results["settings"].get("plant", ()))
    counting = {site: count * stayed.get(site, 1) for site, count in rows.items()}
    return Claims(
        totals={s: merit * (stayed.get(s, 1) if prorated else 1) for s, merit in merits.items()},
        measured=measured,
        periods=tuple(periods),
        quality={s: found["utility_alone"] or 0 for s, found in results["sites"].items()},
        flagged=flagged_sites(results, "free-rider"),
        planted=frozenset(site or "" for site, fault in planted if fault.startswith("free-rider")),
        share_ranges=_intervals(values, "share_low", "share_high"),
        value_ranges=_intervals(values, "low", "high"),
        second_opinion=_second_opinion(results, measure),
        rows=counting,
        presence=stayed,
        owners={s: name for name, own in results.get("owners", {}).items() for s in own["sites"]},
        prorated=prorated,
        by_rows=by_rows,
        dimensions=_dimensions(results, terms, counting),
    )


def flagged_sites(results: Data, *kinds: str) -> frozenset[str]:
    return frozenset(flag["site"] for flag in results["flags"] if flag["kind"] in kinds)


def counted_rows(results: Data) -> dict[str, Fraction]:
    """Rows or people without their copies, where the run looked for those; otherwise all rows."""
    counted = results.get("valuation", {}).get("sites", {})
    # Cross-validation scores the rows that it trains on.
    sides = (
        ["rows_train"] if results.get("fit", {}).get("folds") else ["rows_train", "rows_validation"]
    )
    return {
        site: exact(counted[site]["counted"] if site in counted else sum(own[s] for s in sides))
        for site, own in results["sites"].items()
    }


def _values(results: Data, terms: Terms) -> Mapping[str, Data]:
    measure, measured = terms.measure, results.get("contributions", {})
    if measure is None:  # Then no site has any merit.
        return {site: {"value": 0.0} for site in results["sites"]}
    if measure not in measured:
        remedy = (
            f"Choose from {listed(measured)}." if measured else "Run it again with a --measure."
        )
        raise InputError(
            f"This run did not measure {quoted(measure)}, so it cannot pay on it. {remedy}"
        )
    follows_it = measure == AUMANN_SHAPLEY and terms.follows_merit
    if follows_it and results["valuation"]["adds_up"] is False:
        others = [name for name in measured if name != measure]
        raise InputError(
            f"The sites' own {measure} values do not add up to their total, so at least one site "
            "misreported and nothing can be paid on them. Choose a --split without merit, such as "
            f"rows=100{f', or a --measure from {listed(others)}' if others else ''}."
        )
    return measured[measure]


def _intervals(values: Mapping[str, Data], *fields: str) -> dict[str, Any]:
    return {
        site: tuple(found[name] for name in fields)
        for site, found in values.items()
        if all(found.get(name) is not None for name in fields)
    }


def _second_opinion(results: Data, paid: str) -> tuple[str, dict[str, Any]] | None:
    """A measure that is not worked out from the same figures as the one paid on."""
    for name in (name for name in (AUMANN_SHAPLEY, "loo", "shapley") if name != paid):
        if name == AUMANN_SHAPLEY:
            valuation = results.get("valuation")
            usable = bool(valuation and valuation["adds_up"] is not False)
        else:
            # These two are sums over the same retrained models.
            usable = paid not in ("loo", "shapley")
        values = results.get("contributions", {}).get(name, {})
        if usable and (found := _intervals(values, "value", "low", "high")):
            # Retraining takes copies for data, so it is no judge of a site that holds some.
            copied = () if name == AUMANN_SHAPLEY else flagged_sites(results, *_COPIES)
            return name, {
                site: (value, math.inf if site in copied else _CLEARLY * (high - low) / 2)
                for site, (value, low, high) in found.items()
            }
    return None


def period_rounds(terms: Terms, rounds: int) -> list[list[int]]:
    count = terms.periods or len(terms.budgets) or (rounds if terms.reward == "fli" else 1)
    if count > rounds:
        raise InputError(
            f"{count:,} periods need as many rounds, and there are {rounds:,}. Use fewer periods."
        )
    return [part.tolist() for part in np.array_split(np.arange(rounds), count)]


def stated_costs(terms: Terms, sites: Sequence[str]) -> dict[str, Cents]:
    given = site_amounts("--cost", terms.cost, sites)
    if given and (missing := [site for site in sites if site not in given]):
        raise InputError(
            f"--cost leaves out {listed(missing)}. Add them, or --cost 0 for all the rest."
        )
    return given


def _value(measured: float) -> Fraction:
    """Without the rounding error that would otherwise count as a contribution."""
    return exact(round(measured, 12))


def _name(rounds: list[int]) -> str:
    first, last = rounds[0] + 1, rounds[-1] + 1
    return f"round {first}" if first == last else f"rounds {first} to {last}"


def _standing(results: Data, measure: str, site: str, rounds: int) -> list[Fraction]:
    """The site's value had the run stopped after each round."""
    history = results["history"]["contributions"][measure][site][:-1]
    if MEASURES[measure].reduction in ("sum", "unit-sum", "discounted"):
        history = list(accumulate(history))
    elif MEASURES[measure].reduction == "mean" or MEASURES[measure].taken == "at-end":
        history = []
    final = [results["contributions"][measure][site]["value"]] * (max(rounds - len(history), 1))
    return list(map(_value, history + final))
