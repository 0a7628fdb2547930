"""Findings from the sums that value the rows: copies, and sites whose labels follow another rule.

Findings about a site's contribution, each with its evidence.

They are set to be rare among honest sites. A cheat who knows the tests can pass them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

import numpy as np
from scipy.special import ndtri

from fedmerit.core.errors import quoted
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import Alone, Plan, Round, Signals
from fedmerit.valuation.aumann_shapley.records import RowValues
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.observed import WIDTH
from fedmerit.valuation.values import Valuation

Flag = tuple[str, str, str]
# The chance that a run of like sites flags any, and the least difference that matters.
_LEVEL, _LEAST_DIFFERENCE = 0.005, 0.2
_NOTABLE_COPIES = 0.05


def typical_slopes(record: RowValues) -> dict[str, tuple[float, float]]:
    """For each site, the others' median calibration slope, weighted by precision, and its error."""
    slopes = {site: own.slope for site, own in record.sites.items() if own.slope and own.slope[1]}
    sites = sorted(slopes, key=lambda site: (slopes[site], site))
    if len(sites) < 2:
        return {}
    values, errors = np.array([slopes[site] for site in sites]).T
    weights, places = errors**-2, np.arange(len(sites))
    reach = np.cumsum(weights)
    before, after = (np.append(0, np.cumsum(own)[:-1]) for own in (weights, weights[::-1]))
    half = (before + after[::-1]) / 2
    # The others' median lies before the site, or else past the site's own weight.
    later = np.maximum(reach.searchsorted(half + weights), places + 1).clip(max=len(sites) - 1)
    medians = values[np.where(before >= half, reach.searchsorted(half), later)]
    return {
        site: (float(median), math.sqrt(math.pi / 4 / own))
        for site, median, own in zip(sites, medians, half, strict=True)
    }


def differing(record: RowValues, level: float = _LEVEL) -> dict[str, tuple[float, float]]:
    """The sites whose labels follow the shared model clearly less than the others' do, with both slopes."""
    typical, found = typical_slopes(record), {}
    least = -ndtri(level / max(1, len(typical)))
    for site, (usual, error) in typical.items():
        own, own_error = record.sites[site].slope or (usual, 0)
        if usual - own > max(_LEAST_DIFFERENCE * abs(usual), least * math.hypot(error, own_error)):
            found[site] = own, usual
    return found


def row_flags(plan: Plan, record: RowValues) -> Iterator[Flag]:
    for site, (own, usual) in sorted(differing(record).items()):
        detail = (
            f"It differs from the others: its labels follow the shared predictions with a calibration "
            f"slope of {own:.2f}, against {usual:.2f} at a typical site. Some labels may be wrong, or its "
            "people or practice may really differ. This alone does not make it harmful."
        )
        yield site, "differs", detail
    for site, found in record.sites.items():
        rows = plan.sites[site].rows_train + plan.sites[site].rows_validation
        if found.copies > _NOTABLE_COPIES * rows:
            detail = (
                f"{found.copies:,} of its {rows:,} rows repeat others more often than chance would have "
                "it. They earn nothing, but still weigh in training and flatter the scores: remove them."
            )
            yield site, "copied-rows", detail
    for overlap in record.overlaps:
        if len({plan.owners.get(site, site) for site in overlap.sites}) == 1:
            continue
        detail = (
            f"About {overlap.rows:,.0f} rows are at both {' and '.join(map(quoted, overlap.sites))}. They "
            "are paid for once, in equal parts for each, whoever had them first. They still weigh twice "
            "in training and flatter the scores: remove one copy."
        )
        for site in overlap.sites:
            yield site, "near-duplicate", detail


_MARGINS = 1.6  # Of a 95% interval: a little over three standard errors.
_LEAST_HARM, _LEAST_GAP = 0.0005, 0.06
_FEWEST_ROUNDS, FEWEST_PARAMETERS = 5, 100
# The mean squared cosine, in units of what unrelated directions give.
_AIMLESS = 2.0
_MOST_RANKED = 60


def find_flags(
    plan: Plan,
    rounds: Sequence[Round],
    alone: Alone,
    valuations: Mapping[str, Valuation],
    by_rows: RowValues | None,
) -> list[dict[str, str]]:
    overlapping = {frozenset(overlap.sites) for overlap in by_rows.overlaps} if by_rows else set()
    # A low score alone can come from a few wild labels, or from people who are harder to tell apart.
    cleared = typical_slopes(by_rows).keys() - differing(by_rows, 0.1).keys() if by_rows else set()
    ranked = [found for name, found in list(valuations.items())[:1] if name != AUMANN_SHAPLEY]
    found = [
        *_absent(plan, rounds),
        *free_riders(plan, rounds),
        *_harmful(plan, valuations),
        *(flag for flag in _noisy_labels(plan, rounds[-1], alone) if flag[0] not in cleared),
        *(row_flags(plan, by_rows) if by_rows else ()),
        *_near_duplicates(plan, overlapping),
        *_alike_parties(rounds[-1]),
        *(flag for paid in ranked for flag in _deciding_rows(plan, paid)),
    ]
    return [{"site": site, "kind": kind, "detail": detail} for site, kind, detail in found]


def unchecked(
    plan: Plan,
    rounds: Sequence[Round],
    valuations: Mapping[str, Valuation],
    by_rows: RowValues | None,
) -> list[str]:
    """What this run could not look for, so that silence is not taken for a clean bill."""
    if plan.vertical is not None:
        return [
            "wrong labels",
            "columns that leak the label at other parties",
            *["harmful parties (by loo)"] * ("loo" not in valuations),
        ]
    noise_shows = (
        plan.utility in ("auroc", "r2", "concordance")
        and len(rounds[-1].score_errors) > 1
        and not plan.noises
    )
    has_signals = sum(bool(record.signals) for record in rounds) >= _FEWEST_ROUNDS
    checks = {
        "harmful sites (by loo, on one shared model)": "loo" in valuations
        and valuations["loo"].uncertainty is not None,
        "random or replayed updates": has_signals,
        "random updates (the model is too small)": not has_signals
        or plan.parameters >= FEWEST_PARAMETERS,
        "wrong labels": noise_shows or bool(by_rows and typical_slopes(by_rows)),
        "rows that two sites share": not (by_rows and plan.settings.get("secure_aggregation")),
    }
    return [check for check, done in checks.items() if not done]


def attendance(plan: Plan, rounds: Sequence[Round]) -> dict[str, int]:
    counts = Counter(site for record in rounds for site in record.attended)
    return {site: counts[site] for site in plan.sites}


def _absent(plan: Plan, rounds: Sequence[Round]) -> Iterator[Flag]:
    for site, attended in attendance(plan, rounds).items():
        if site in rounds[-1].lost:
            detail = (
                f"It stopped answering, and trained in {attended} of {len(rounds)} rounds. Its value "
                "covers only those, and its validation rows count in no score."
            )
            yield site, "absent", detail
        elif not attended:
            yield (
                site,
                "absent",
                "It trained in no round of the saved model, so its value says little about its data.",
            )


def free_riders(plan: Plan, rounds: Sequence[Round]) -> Iterator[Flag]:
    idle = Counter(
        site for record in rounds for site in record.unchanged if site not in plan.small_sites
    )
    signals: dict[str, list[Signals]] = defaultdict(list)
    for record in rounds:
        for site in record.signals.keys() - set(record.unchanged):
            signals[site].append(record.signals[site])
    signals = {site: seen for site, seen in signals.items() if len(seen) >= _FEWEST_ROUNDS}
    novelty = {site: median(signal.novelty for signal in seen) for site, seen in signals.items()}
    liveliest, width = max(novelty.values(), default=0), min(plan.parameters, WIDTH)
    for site, attended in attendance(plan, rounds).items():
        if idle[site] > attended / 2:
            what = (
                "sent the same embedding for everyone"
                if plan.vertical
                else "returned the model unchanged"
            )
            yield site, "free-rider", f"It {what} in {idle[site]} of its {attended} rounds."
        elif site not in signals:
            continue
        # Honest full-batch updates also settle, but then everyone's do.
        elif novelty[site] < min(0.002, liveliest / 100):
            detail = (
                f"It replays updates: a typical one differs from an earlier one by {novelty[site]:.2%}, "
                f"against up to {liveliest:.0%} at other sites."
            )
            yield site, "free-rider", detail
        elif width >= FEWEST_PARAMETERS:
            others = width * fmean(signal.with_others**2 for signal in signals[site])
            own = width * fmean(signal.with_own_last**2 for signal in signals[site][1:])
            if max(others, own) < _AIMLESS:
                detail = (
                    f"Its updates look random: they line up with the other sites' {others:.1f} times as "
                    f"much as noise would, and with its own earlier ones {own:.1f} times."
                )
                yield site, "free-rider", detail


def _harmful(plan: Plan, valuations: Mapping[str, Valuation]) -> Iterator[Flag]:
    found = valuations.get("loo")
    if found is None or found.uncertainty is None:
        return
    margins = found.uncertainty.margins(np.eye(len(plan.sites)))
    typical_rows = fmean(rows.rows_train for rows in plan.sites.values())
    doubtful = _below_its_rows(plan, valuations.get(AUMANN_SHAPLEY))
    for site, value, margin in zip(plan.sites, found.values, margins, strict=True):
        if -value <= max(_LEAST_HARM, _MARGINS * margin) or site not in doubtful:
            continue
        detail = f"The model scores {-value:.4f} (± {margin:.4f}) higher when trained without it."
        if site in plan.owners:
            detail += " This is its part, by rows, of its owner's figure."
        if plan.epochs and plan.sites[site].rows_train < typical_rows / 2:
            detail += " A small site can do this just by slowing the average: try more --rounds."
        yield site, "harmful", detail


def _below_its_rows(plan: Plan, by_rows: Valuation | None) -> set[str]:
    """The sites whose rows earn clearly under half of what average rows do; all, if that is unknown.

    One retraining can come out better by luck, above all with a heavy-tailed label.
    """
    if by_rows is None or by_rows.uncertainty is None:
        return set(plan.sites)
    rows = np.array([own.rows_train + own.rows_validation for own in plan.sites.values()])
    due = max(0, by_rows.values.sum()) * rows / rows.sum()
    highs = by_rows.values + by_rows.uncertainty.own_margins()
    return {site for site, low in zip(plan.sites, highs < due / 2, strict=True) if low}


def _noisy_labels(plan: Plan, last: Round, alone: Alone) -> Iterator[Flag]:
    """No model predicts its labels: not the shared one, and not its own."""
    scores = {site: plan.sign * last.model[site][plan.utility] for site in last.score_errors}
    if (
        COORDINATOR in scores
        or len(scores) < 2
        or plan.utility in ("loss", "accuracy")
        or plan.noises
    ):
        return  # Those two also move with a site's label rate.
    for site, score in scores.items():
        others = sorted((other for other in scores if other != site), key=scores.__getitem__)
        typical = others[(len(others) - 1) // 2]
        gap = scores[typical] - max(score, alone.utilities.get(site, score))
        if gap > max(
            _LEAST_GAP, 3.3 * math.hypot(last.score_errors[site], last.score_errors[typical])
        ):
            detail = (
                f"The model scores {score:.3f} on its rows, against {scores[typical]:.3f} at a typical other "
                "site, and its own model does not make up for that. Its labels may be wrong, or its "
                "columns less informative."
            )
            yield site, "label-noise", detail


def _near_duplicates(plan: Plan, known: set[frozenset[str]]) -> Iterator[Flag]:
    for twins in plan.twins:
        if (
            len({plan.owners.get(site, site) for site in twins.sites}) == 1
            or frozenset(twins.sites) in known
        ):
            continue
        detail = (
            f"The {twins.statistics} means and shares of {' and '.join(map(quoted, twins.sites))} differ by "
            f"{twins.closeness:.0%} of what separate samples would. They probably share rows; "
            "--owner values them as one."
        )
        for site in twins.sites:
            yield site, "near-duplicate", detail


def _alike_parties(last: Round) -> Iterator[Flag]:
    for *pair, correlation in last.alike:
        detail = (
            f"The columns of {' and '.join(map(quoted, pair))} alone predict nearly alike (correlation "
            f"{correlation:.3f}). A copy earns a share of its own."
        )
        for site in pair:
            yield site, "near-duplicate", detail


def _deciding_rows(plan: Plan, paid: Valuation) -> Iterator[Flag]:
    """A clear lead that turns into a deficit once one site's validation rows are set aside."""
    sites, weights = list(plan.sites), np.array(list(plan.scorers.values()))
    if (
        paid.uncertainty is None
        or paid.by_scorer is None
        or len(weights) < 2
        or len(sites) > _MOST_RANKED
    ):
        return
    each = np.eye(len(sites))
    leads = paid.values[:, None] - paid.values
    clear = leads > 1e-9 + _MARGINS * np.array(
        [paid.uncertainty.margins(each - row) for row in each]
    )
    for scorer, weight, own in zip(plan.scorers, weights, paid.by_scorer.T, strict=True):
        rest = (paid.values - weight * own) / (1 - weight)
        turned = np.where(clear, rest - rest[:, None], 0)
        ahead, behind = np.unravel_index(turned.argmax(), turned.shape)
        if turned[ahead, behind] > 0:
            detail = (
                f"With its validation rows {quoted(sites[ahead])} leads {quoted(sites[behind])} by "
                f"{leads[ahead, behind]:.4f}; without them it trails by {turned[ahead, behind]:.4f}."
            )
            yield scorer, "decides-ranking", detail
