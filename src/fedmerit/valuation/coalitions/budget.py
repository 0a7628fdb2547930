"""Choosing the measures, the estimator and the number of coalitions, from a count of the work.

Work is counted, never timed, so the same study makes the same choice on every machine.

Whether a regression can be fitted again without some sites, which takes each site's own sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice
from fedmerit.core.needs import Need
from fedmerit.models.training.records import GameName
from fedmerit.valuation.coalitions.designs import smallest_budget
from fedmerit.valuation.measures import MEASURES, SHAPLEY_ESTIMATORS

# In SGD steps of a small model, each some tens of microseconds.
_QUICK_STEPS = 600_000
_BEARABLE_STEPS = 40_000_000
_BEARABLE_BYTES = 2**30
MANY_SITES = 60
_ALWAYS_EXACT = 2**6 - 1
_MOST_BY_DEFAULT = 2**8 - 1


@dataclass(frozen=True)
class Budget:
    measures: tuple[str, ...]
    estimator: str
    coalitions: dict[GameName, int]
    notices: list[Notice]
    # What the sites' smallest count changes about the measures.
    limits: list[Notice] = field(default_factory=list)

    def beside(self, paid: str) -> "Budget":
        """With a measure that needs no coalitions put first. The rest are then only for comparison."""
        shown = f"so it is left out. Name it after {paid} in --measure to retrain anyway."
        detail = f"Retraining for shapley would take too much time or memory, {shown}"
        notices = [Notice(kind=n.kind, detail=detail, caution=False) for n in self.notices]
        return replace(self, measures=(paid, *self.measures), notices=notices)


def choose_budget(
    asked: Sequence[str],
    evaluations: int | None,
    sites: int,
    attending: int,
    run_steps: float,
    parameters: int = 0,
    estimator: str = "auto",
    smooth: bool = False,
    averages: bool = True,
) -> Budget:
    """
    Args:
        run_steps: The work of training one model at every site for the whole run.
        smooth: Whether the utility has a gradient.
        averages: Whether per-round measures have a meaning under the model and the algorithm.
    """
    measures, notices = _choose_measures(
        asked, evaluations, estimator, sites, run_steps, parameters
    )
    if notices and not averages:
        measures = ("loo",) if sites <= MANY_SITES else ()
        detail = (
            "Retraining for every coalition would take too much time or memory, and this training has no "
            f"per-round measure, so the measure is {', '.join(measures) or 'none'}. --measure "
            "shapley retrains anyway."
        )
        notices = [Notice(kind="cheaper-measure", detail=detail)]
    shapley = [MEASURES[name] for name in measures if MEASURES[name].rule == "shapley"]
    only_additive = bool(shapley) and all(measure.game == "additive" for measure in shapley)
    short = (
        attending > MANY_SITES
        if evaluations is None
        else evaluations < smallest_budget("auto", attending)
    )
    if estimator == "auto" and only_additive and smooth and short:
        estimator = "gradient-path"
    if estimator == "gradient-path" and not (only_additive and smooth):
        raise InputError(
            "--estimator gradient-path needs --utility loss or r2, shapley-additive as the only "
            "Shapley measure, and no --owner or BatchNorm. Change those, or leave the estimator out."
        )
    if estimator == "gtg" and not all(measure.per_round for measure in shapley):
        raise InputError(
            "--estimator gtg chooses coalitions as it scores them, so it needs a per-round measure. "
            "Use shapley-round or shapley-additive, or leave the estimator out."
        )
    coalitions: dict[GameName, int] = {}
    for name, measure in ((name, MEASURES[name]) for name in measures):
        if measure.game is None or (measure.game == "additive" and estimator == "gradient-path"):
            continue
        players = attending if measure.per_round else sites
        count = min(players + 1, 2**players - 1)
        if measure.rule in ("shapley", "banzhaf"):
            quick = int(2 * _QUICK_STEPS / run_steps) if measure.game == "retraining" else 0
            count = _count(
                name,
                estimator if measure.rule == "shapley" else "auto",
                players,
                evaluations,
                quick,
            )
        coalitions[measure.game] = max(coalitions.get(measure.game, 0), count)
    return Budget(measures, estimator, coalitions, notices)


def _choose_measures(
    asked: Sequence[str],
    evaluations: int | None,
    estimator: str,
    sites: int,
    run_steps: float,
    parameters: int,
) -> tuple[tuple[str, ...], list[Notice]]:
    if asked:
        return tuple(name for name in asked if name != "none"), []
    if Need.AVERAGED_UPDATES in SHAPLEY_ESTIMATORS[estimator].needs:
        return ("shapley-additive",), []
    # A coalition holds half the sites on average.
    costly = (
        _usual(sites) * run_steps / 2 > _BEARABLE_STEPS
        or 4 * parameters * _usual(sites) > _BEARABLE_BYTES
    )
    if sites <= MANY_SITES and not (costly and evaluations is None):
        return ("shapley", "loo"), []
    detail = (
        "Retraining for every coalition would take too much time or memory, so the measure is "
        "shapley-additive. --measure shapley retrains anyway."
    )
    return ("shapley-additive",), [Notice(kind="cheaper-measure", detail=detail)]


def _usual(players: int) -> int:
    return min(max(_ALWAYS_EXACT, 8 * players + 1), limits.COALITIONS)


def _count(measure: str, estimator: str, players: int, evaluations: int | None, quick: int) -> int:
    least = smallest_budget(estimator, players)
    usual = (
        30 * players if estimator == "gtg" else max(_usual(players), min(quick, _MOST_BY_DEFAULT))
    )
    count = evaluations or min(max(usual, least), limits.COALITIONS)
    if count < least:
        remedy = (
            "Raise --evaluations"
            if least <= limits.COALITIONS
            else "Choose another --estimator or --measure"
        )
        raise InputError(
            f"{measure} needs at least {least:,} evaluations for {players:,} sites, and has "
            f"{count:,} (the limit is {limits.COALITIONS:,}). {remedy}."
        )
    return min(count, 2**players - 1) if estimator in ("auto", "exact", "regression") else count
