"""What a finished run's own figures say about how far to trust its values."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.models.training.records import Alone, Plan, Round
from fedmerit.valuation.aumann_shapley.records import RowValues
from fedmerit.valuation.flags import unchecked
from fedmerit.valuation.measures import MEASURES
from fedmerit.valuation.values import Valuation

_NEAR_PERFECT, _VAGUE_ERROR = 0.98, 0.1
_FEWEST_CASES, _FEWEST_ROWS = 5, 25
# Of all positive values.
_NOTABLE_LOSS = 0.1


def omissions(
    plan: Plan,
    rounds: Sequence[Round],
    alone: Alone,
    valuations: Mapping[str, Valuation],
    by_rows: RowValues | None,
) -> Iterator[Notice]:
    if late := [site for site in alone.lost if site not in rounds[-1].lost]:
        detail = (
            f"{listed(late)} left after the last round, so a score alone or a model may be missing."
        )
        yield Notice(kind="left-late", detail=detail)
    if valuations and (checks := unchecked(plan, rounds, valuations, by_rows)):
        yield Notice(
            kind="unchecked",
            detail=f"This run did not check for: {'; '.join(checks)}.",
            caution=False,
        )


def verdicts(
    model: Mapping[str, float], chance: Mapping[str, float], valuations: Mapping[str, Valuation]
) -> Iterator[Notice]:
    ranking = model.get("auroc", model.get("concordance", 1))
    if model["utility"] <= chance["utility"] or ranking < 0.55:
        detail = (
            "The model is little or no better than chance, so the contributions are mostly noise. "
            "Check the label and the columns, or train for more rounds."
        )
        yield Notice(kind="no-signal", detail=detail)
    for name, found in list(valuations.items())[:1]:
        if found.is_noise:
            detail = (
                "Merit cannot be measured: all the rows together improve predictions by no more than "
                "noise would. So there are no shares. Add rows or more informative columns."
            )
            yield Notice(kind="no-shares", detail=detail)
        elif np.isnan(found.shares).all():
            yield Notice(
                kind="no-shares",
                detail=f"No site has a positive {name} value, so there are no shares.",
            )


def doubts(
    plan: Plan, rounds: Sequence[Round], alone: Alone, valuations: Mapping[str, Valuation]
) -> Iterator[Notice]:
    if plan.vertical is not None:
        yield from _party_doubts(plan.vertical.label_holder, plan, alone)
    elif plan.utility in ("auroc", "concordance") and not plan.noises:
        vague = [site for site in plan.scorers if _is_vague(plan, rounds[-1], site)]
        if vague:
            detail = (
                f"The scores at {listed(vague)} are uncertain by 0.2 or more: too few rows of one class are "
                "held out there. Do not read much into them, or into who is served worst."
            )
            yield Notice(kind="vague-score", detail=detail)
    for name, paid in list(valuations.items())[:1]:
        yield from _negative_values(plan, paid)
        if MEASURES[name].game and MEASURES[name].per_round:
            yield from _luck_of_the_draw(plan, rounds, paid)


def _is_vague(plan: Plan, last: Round, site: str) -> bool:
    if site not in plan.sites or site not in plan.groups:
        return False
    # A few cases that happen to rank well have a small error, and none if they rank perfectly. There
    # are no more groups than cases, unless it is a high --min-count that limits them.
    rows, groups = plan.sites[site].rows_validation, plan.groups[site]
    most = min(_FEWEST_CASES, rows // plan.settings.get("min_count", 1))
    is_scant = groups < most or rows < _FEWEST_ROWS
    return is_scant or last.score_errors.get(site, 0) > _VAGUE_ERROR


def _party_doubts(holder: str, plan: Plan, alone: Alone) -> Iterator[Notice]:
    for party, score in alone.utilities.items():
        if score >= _NEAR_PERFECT:
            detail = (
                f"The columns of {quoted(party)} alone score {score:.3f}, so one may leak the label. If it "
                "is not known at the time of prediction, --drop it and run again before paying."
            )
            yield Notice(kind="leak", site=party, detail=detail)
    if plan.measures:
        detail = (
            f"Credit is for columns alone. The labels come from {quoted(holder)}, and no party could train "
            "without them: agree separately what they are worth."
        )
        yield Notice(kind="labels-unpaid", detail=detail)


def _negative_values(plan: Plan, paid: Valuation) -> Iterator[Notice]:
    least = -_NOTABLE_LOSS * paid.values.clip(0).sum()
    if not paid.is_noise and (
        below := [s for s, value in zip(plan.sites, paid.values, strict=True) if value < least < 0]
    ):
        detail = (
            f"On this measure {listed(below)} set the model back, by up to {-paid.values.min():.4g} against "
            f"{paid.values.clip(0).sum():.4g} added by the rest. A share of zero does not show that."
        )
        yield Notice(kind="negative-value", detail=detail)


def _luck_of_the_draw(plan: Plan, rounds: Sequence[Round], paid: Valuation) -> Iterator[Notice]:
    first, gains = rounds[0], np.nan_to_num(paid.history).clip(0).sum(axis=1)
    if len(first.attended) + len(first.lost) < len(plan.sites) and gains[0] > 0.2 * gains.sum():
        detail = (
            f"Round 1 earned {gains[0] / gains.sum():.0%} of all credit, and only {len(first.attended):,} of "
            f"{len(plan.sites):,} sites were drawn for it. So the shares largely reflect the draw: train "
            "every site in every round before paying."
        )
        yield Notice(kind="luck-of-the-draw", detail=detail)
