"""Fixing, before training, how the sites are valued: the measures, estimator and coalitions."""

from collections.abc import Sequence
from dataclasses import replace

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice
from fedmerit.core.needs import Need
from fedmerit.core.options import by_site
from fedmerit.core.registry import fits, offers
from fedmerit.data.scoring.tasks import Metric
from fedmerit.models.family import Family, Setup
from fedmerit.models.training.records import Plan
from fedmerit.models.training.settings import TrainingSettings, attending
from fedmerit.valuation.aumann_shapley.planning import plan_basis
from fedmerit.valuation.coalitions.budget import MANY_SITES, Budget, choose_budget
from fedmerit.valuation.coalitions.designs import Designer
from fedmerit.valuation.measures import AUMANN_SHAPLEY, MEASURES, PEER_MEASURES, PER_ROUND_GAMES
from fedmerit.valuation.settings import ContributionSettings


def preferred_utility(setup: Setup, sites: int, noised: bool) -> tuple[Metric | None, list[Notice]]:
    """Where the usual one cannot be had, or would cost too much."""
    asked = setup.options.topic(ContributionSettings)
    if noised:
        return "accuracy" if setup.stored.table.target.task == "multiclass" else None, []
    by_path = (
        set(asked.measure) <= {"shapley-additive"}
        and asked.estimator in ("auto", "gradient-path")
        and not (asked.evaluations or asked.owner or asked.utility)
        and all(
            offers(setup.choices, n)
            for n in (Need.AVERAGED_UPDATES, Need.SERVER, Need.SITE_UPDATES)
        )
    )
    if sites <= MANY_SITES or not by_path:
        return None, []
    detail = (
        f"With {sites:,} sites the utility is the loss, whose gradient values them all without scoring "
        "coalitions. Another --utility takes far longer."
    )
    return "loss", [Notice(kind="other-utility", detail=detail)]


def with_measures(setup: Setup, plan: Plan, family: Family) -> Plan:
    asked, training = (
        setup.options.topic(ContributionSettings),
        setup.options.topic(TrainingSettings),
    )
    sites, model = list(plan.sites), setup.model
    owners = _owners(asked.owner, sites)
    players = sorted({owners.get(site, site) for site in sites})
    measures = asked.measure or _default_measures(setup)
    present = min(len(players), attending(len(sites), training.participation))
    if plan.graph is not None:
        measures, present = measures or PEER_MEASURES, 1 + max(map(len, plan.graph.values()))
    noised = setup.federation.budget is not None and not setup.federation.has_validator
    smooth = plan.utility in ("loss", "r2") and not (owners or model.has_statistics or noised)
    by_path = smooth and preferred_utility(setup, len(sites), noised)[1]
    basis, of_basis = plan_basis(setup, plan.sites)
    budget = choose_budget(
        measures,
        asked.evaluations,
        len(players),
        present,
        family.cost(setup, plan),
        model.size,
        "gradient-path" if by_path else asked.estimator,
        smooth,
        offers(setup.choices, Need.AVERAGED_UPDATES),
    )
    budget = _within_family_limits(setup, family, budget)
    if basis and not asked.measure:
        budget = budget.beside(AUMANN_SHAPLEY)
    obstacles = {
        "variety": not plan.variety and "compares columns, and a dataset has none",
        "song-one-round": model.has_statistics
        and "sums updates, which running statistics cannot take",
        "individual-round": plan.utility == "loss"
        and "sums scores, and a loss would count attendance against a site",
    }
    for name in (name for name in budget.measures if obstacles.get(name)):
        raise InputError(f"{name} {obstacles[name]}. Choose another --measure.")
    fixed = {game: n for game, n in budget.coalitions.items() if game not in PER_ROUND_GAMES}
    # A coalition holds half the sites on average, and some algorithms keep a vector for each.
    kept = 1 + len(sites) // 2 * (
        training.algorithm_entry.personal or training.algorithm == "scaffold"
    )
    _require_memory(sum(fixed.values()) * kept, model.size)
    designer = Designer(budget.measures, budget.estimator, training.seed)
    fields = {
        "measures": budget.measures,
        "evaluations": budget.coalitions,
        "estimator": budget.estimator,
        "designs": {game: designer.design(game, players, n, 1) for game, n in fixed.items()},
        "owners": owners,
        "basis": basis,
        "notices": (*plan.notices, *of_basis, *budget.notices, *budget.limits),
    }
    return plan.model_copy(update=fields)


def _default_measures(setup: Setup) -> tuple[str, ...]:
    """Under either protection, a measure that trains no further model, or none if that does not fit."""
    federation = setup.federation
    if federation.totals:
        name = "path-own" if federation.has_validator else "fair-private"
    elif federation.budget:
        # Noised scores would swamp a sum over rounds.
        name = "shapley-additive" if federation.has_validator else "song-one-round"
    else:
        return ()
    return (name,) if fits(MEASURES[name], setup.choices) else ("none",)


def _within_family_limits(setup: Setup, family: Family, budget: Budget) -> Budget:
    """Without the default measures that cannot be had, and with a word on those that see less."""
    measures = [name for name in budget.measures if MEASURES[name].game == "retraining"]
    users = measures + (["--leave-site-out"] if setup.options.option("leave_site_out") else [])
    if setup.federation.budget or not users:
        return budget
    obstacle, difference = family.coalition_limits(setup)
    if obstacle and (setup.options.option("measure") or users != measures):
        raise InputError(f"{users[-1]} {obstacle}. Leave out that site, or {users[-1]}.")
    if obstacle:
        detail = f"There is no {' or '.join(measures)}: fitting without a site {obstacle}."
        notice = Notice(kind="no-own-sums", detail=detail, caution=False)
        return Budget((), budget.estimator, {}, [], [notice])
    if not difference:
        return budget
    detail = f"For {' and '.join(users)}, {difference}"
    return replace(budget, limits=[Notice(kind="coarser-coalitions", detail=detail, caution=False)])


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


def _require_memory(models: int, parameters: int) -> None:
    if 4 * models * parameters > limits.COALITION_BYTES:
        raise InputError(
            f"{models:,} coalition models of {parameters:,} parameters exceed the limit of "
            f"{limits.COALITION_BYTES >> 30} GiB. Lower --evaluations, or use --measure shapley-additive."
        )
