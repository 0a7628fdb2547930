"""Fixing, before training, how the sites are valued: the measures, estimator and coalitions.

Work is counted, never timed, so the same study makes the same choice on every machine.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice
from fedmerit.core.options import Need, by_site
from fedmerit.core.registry import fits, offers
from fedmerit.data.scoring.tasks import Metric
from fedmerit.models.family import Family, Setup
from fedmerit.models.training.records import GameName, Plan
from fedmerit.models.training.settings import TrainingSettings, attending
from fedmerit.valuation.aumann_shapley.planning import plan_basis
from fedmerit.valuation.designs import Designer, smallest_budget
from fedmerit.valuation.measures import (
    AUMANN_SHAPLEY,
    MEASURES,
    PEER_MEASURES,
    PER_ROUND_GAMES,
    SHAPLEY_ESTIMATORS,
)
from fedmerit.valuation.settings import ContributionSettings

# In SGD steps of a small model, each some tens of microseconds.
_QUICK_STEPS, _BEARABLE_STEPS = 600_000, 40_000_000
_BEARABLE_BYTES, _MANY_SITES = 2**30, 60
_ALWAYS_EXACT, _MOST_BY_DEFAULT = 2**6 - 1, 2**8 - 1
_TOO_COSTLY = "would take too much time or memory"


class Budget(NamedTuple):
    measures: tuple[str, ...]
    estimator: str
    coalitions: dict[GameName, int]


def preferred_utility(setup: Setup, sites: int, noised: bool) -> tuple[Metric | None, list[Notice]]:
    """Where the usual one cannot be had, or would cost too much."""
    asked = setup.options.topic(ContributionSettings)
    if noised:
        return "accuracy" if setup.stored.table.target.task == "multiclass" else None, []
    needs = Need.AVERAGED_UPDATES, Need.SERVER, Need.SITE_UPDATES
    by_path = (
        set(asked.measure) <= {"shapley-additive"}
        and asked.estimator in ("auto", "gradient-path")
        and not (asked.evaluations or asked.owner or asked.utility)
        and all(offers(setup.choices, need) for need in needs)
    )
    if sites <= _MANY_SITES or not by_path:
        return None, []
    detail = (
        f"With {sites:,} sites the utility is the loss, whose gradient values them all without scoring "
        "coalitions. Another --utility takes far longer."
    )
    return "loss", [Notice(kind="other-utility", detail=detail)]


def with_measures(setup: Setup, plan: Plan, family: Family) -> Plan:
    asked = setup.options.topic(ContributionSettings)
    training, sites, model = setup.options.topic(TrainingSettings), list(plan.sites), setup.model
    owners = _owners(asked.owner, sites)
    players = sorted({owners.get(site, site) for site in sites})
    present = min(len(players), attending(len(sites), training.participation))
    if plan.graph is not None:
        present = 1 + max(map(len, plan.graph.values()))
    noised = setup.federation.budget is not None and not setup.federation.has_validator
    smooth = plan.utility in ("loss", "r2") and not (owners or model.has_statistics or noised)
    by_path = smooth and preferred_utility(setup, len(sites), noised)[1]
    estimator, steps = "gradient-path" if by_path else asked.estimator, family.cost(setup, plan)
    basis, notices = plan_basis(setup, plan.sites)
    measures, cheaper = asked.measure, ""
    if not measures:
        can_retrain = affords_retraining(len(players), steps, model.size, asked.evaluations)
        measures, cheaper = _default_measures(setup, plan, estimator, len(players), can_retrain)
    budget = choose_budget(
        measures, asked.evaluations, len(players), present, steps, estimator, smooth
    )
    budget, limited = _within_family_limits(setup, family, budget)
    detail = f"Retraining for every coalition {_TOO_COSTLY}, {cheaper}. --measure shapley retrains anyway."
    if basis and not asked.measure:
        # It needs no coalitions, and comes first. The rest are then only for comparison.
        budget = budget._replace(measures=(AUMANN_SHAPLEY, *budget.measures))
        detail = (
            f"Retraining for shapley {_TOO_COSTLY}, so it is left out. Name it after "
            f"{AUMANN_SHAPLEY} in --measure to retrain anyway."
        )
    if cheaper and not any(notice.kind == "no-own-sums" for notice in limited):
        notices.append(Notice(kind="cheaper-measure", detail=detail, caution=not basis))
    _require_workable(setup, plan, budget.measures)
    fixed = {game: n for game, n in budget.coalitions.items() if game not in PER_ROUND_GAMES}
    _require_memory(sum(fixed.values()), len(sites), training, model.size)
    designer = Designer(budget.measures, budget.estimator, training.seed)
    fields = {
        "measures": budget.measures,
        "evaluations": budget.coalitions,
        "estimator": budget.estimator,
        "designs": {game: designer.design(game, players, n, 1) for game, n in fixed.items()},
        "owners": owners,
        "basis": basis,
        "notices": (*plan.notices, *notices, *limited),
    }
    return plan.model_copy(update=fields)


def affords_retraining(sites: int, steps: float, parameters: int, evaluations: int | None) -> bool:
    """By default. `steps` are those of one model at every site, and a coalition holds half on average."""
    models = _usual(sites)
    costly = models * steps / 2 > _BEARABLE_STEPS or 4 * parameters * models > _BEARABLE_BYTES
    return sites <= _MANY_SITES and not (costly and evaluations is None)


def _default_measures(
    setup: Setup, plan: Plan, estimator: str, players: int, can_retrain: bool
) -> tuple[tuple[str, ...], str]:
    """With the words that say so, if they only stand in for retraining."""
    federation = setup.federation
    if federation.totals or federation.budget:
        # Under either protection, one that trains no further model.
        if federation.totals:
            name = "path-own" if federation.has_validator else "fair-private"
        else:  # Noised scores would swamp a sum over rounds.
            name = "shapley-additive" if federation.has_validator else "song-one-round"
        return (name,) if fits(MEASURES[name], setup.choices) else (), ""
    if plan.graph is not None:
        return PEER_MEASURES, ""
    if Need.AVERAGED_UPDATES in SHAPLEY_ESTIMATORS[estimator].needs:
        return ("shapley-additive",), ""
    if can_retrain:
        return ("shapley", "loo"), ""
    if offers(setup.choices, Need.AVERAGED_UPDATES):
        return ("shapley-additive",), "so the measure is shapley-additive"
    name = "loo" if players <= _MANY_SITES else "none"
    return (name,), f"and this training has no per-round measure, so the measure is {name}"


def choose_budget(
    asked: Sequence[str],
    evaluations: int | None,
    sites: int,
    attending: int,
    run_steps: float,
    estimator: str = "auto",
    smooth: bool = False,
) -> Budget:
    """
    Args:
        run_steps: The work of training one model at every site for the whole run.
        smooth: Whether the utility has a gradient.
    """
    measures = {name: MEASURES[name] for name in asked if name != "none"}
    games = {measure.game for measure in measures.values() if measure.rule == "shapley"}
    has_path = smooth and games == {"additive"}
    least = smallest_budget("auto", attending)
    is_short = attending > _MANY_SITES if evaluations is None else evaluations < least
    if estimator == "auto" and has_path and is_short:
        estimator = "gradient-path"
    if estimator == "gradient-path" and not has_path:
        raise InputError(
            "--estimator gradient-path needs --utility loss or r2, shapley-additive as the only "
            "Shapley measure, and no --owner or BatchNorm. Change those, or leave the estimator out."
        )
    if estimator == "gtg" and not games <= {*PER_ROUND_GAMES}:
        raise InputError(
            "--estimator gtg chooses coalitions as it scores them, so it needs a per-round measure. "
            "Use shapley-round or shapley-additive, or leave the estimator out."
        )
    coalitions: dict[GameName, int] = {}
    for name, measure in measures.items():
        if measure.game is None or (measure.game == "additive" and estimator == "gradient-path"):
            continue
        players = attending if measure.per_round else sites
        count = min(players + 1, 2**players - 1)
        if measure.rule in ("shapley", "banzhaf"):
            quick = int(2 * _QUICK_STEPS / run_steps) if measure.game == "retraining" else 0
            own = estimator if measure.rule == "shapley" else "auto"
            count = _count(name, own, players, evaluations, quick)
        coalitions[measure.game] = max(coalitions.get(measure.game, 0), count)
    return Budget(tuple(measures), estimator, coalitions)


def _usual(players: int) -> int:
    return min(max(_ALWAYS_EXACT, 8 * players + 1), limits.COALITIONS)


def _count(measure: str, estimator: str, players: int, evaluations: int | None, quick: int) -> int:
    least, most = smallest_budget(estimator, players), limits.COALITIONS
    usual = max(_usual(players), min(quick, _MOST_BY_DEFAULT))
    count = evaluations or min(max(30 * players if estimator == "gtg" else usual, least), most)
    if count < least:
        remedy = (
            "Choose another --estimator or --measure" if least > most else "Raise --evaluations"
        )
        raise InputError(
            f"{measure} needs at least {least:,} evaluations for {players:,} sites, and has "
            f"{count:,} (the limit is {most:,}). {remedy}."
        )
    return min(count, 2**players - 1) if estimator in ("auto", "exact", "regression") else count


def _within_family_limits(
    setup: Setup, family: Family, budget: Budget
) -> tuple[Budget, list[Notice]]:
    """Without the default measures that cannot be had, and with a word on those that see less."""
    measures = [name for name in budget.measures if MEASURES[name].game == "retraining"]
    users = measures + (["--leave-site-out"] if setup.options.option("leave_site_out") else [])
    if setup.federation.budget or not users:
        return budget, []
    obstacle, difference = family.coalition_limits(setup)
    if obstacle and (setup.options.option("measure") or users != measures):
        raise InputError(f"{users[-1]} {obstacle}. Leave out that site, or {users[-1]}.")
    if obstacle:
        detail = f"There is no {' or '.join(measures)}: fitting without a site {obstacle}."
        notice = Notice(kind="no-own-sums", detail=detail, caution=False)
        return Budget((), budget.estimator, {}), [notice]
    detail = f"For {' and '.join(users)}, {difference}"
    notice = Notice(kind="coarser-coalitions", detail=detail, caution=False)
    return budget, [notice] if difference else []


def _owners(entries: Sequence[str], sites: list[str]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for site, owner in by_site(entries):
        if site is None or not owner or owners.setdefault(site, owner) != owner:
            raise InputError("--owner takes SITE=OWNER, with one owner for each site. Correct it.")
    if owners and len({owners.get(site, site) for site in sites}) < 2:
        raise InputError(
            "--owner gives every site one owner, so there is no one to compare. Remove it."
        )
    return owners


def _require_workable(setup: Setup, plan: Plan, measures: Sequence[str]) -> None:
    for name in measures:
        if name == "variety" and not plan.variety:
            obstacle = "compares columns, and a dataset has none"
        elif name == "song-one-round" and setup.model.has_statistics:
            obstacle = "sums updates, which running statistics cannot take"
        elif name == "individual-round" and plan.utility == "loss":
            obstacle = "sums scores, and a loss would count attendance against a site"
        else:
            continue
        raise InputError(f"{name} {obstacle}. Choose another --measure.")


def _require_memory(models: int, sites: int, training: TrainingSettings, parameters: int) -> None:
    # A coalition holds half the sites on average, and some algorithms keep a vector for each.
    if training.algorithm_entry.personal or training.algorithm == "scaffold":
        models *= 1 + sites // 2
    if 4 * models * parameters > limits.COALITION_BYTES:
        raise InputError(
            f"{models:,} coalition models of {parameters:,} parameters exceed the limit of "
            f"{limits.COALITION_BYTES >> 30} GiB. Lower --evaluations, or use --measure shapley-additive."
        )
