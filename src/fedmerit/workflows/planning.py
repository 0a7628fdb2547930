"""Fixing, before training, everything that the study left to be chosen."""

import math
from collections.abc import Mapping

from fedmerit.contribution.budget import MANY_SITES, choose_budget
from fedmerit.contribution.designs import Designer
from fedmerit.contribution.measures import AUMANN_SHAPLEY, PEER_MEASURES, PER_ROUND_GAMES
from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed
from fedmerit.core.needs import Need
from fedmerit.core.notices import Notice
from fedmerit.core.options import by_site
from fedmerit.data.schema import TaskName
from fedmerit.data.summaries import Profile
from fedmerit.federation.server import Federation
from fedmerit.ledger.records import REVISION, Plan, SiteRows
from fedmerit.models.glm import Glm
from fedmerit.models.interface import Model, SgdModel, layer_numbers
from fedmerit.models.registry import fitted_by
from fedmerit.models.tasks import TASKS
from fedmerit.protocol import COORDINATOR, Metric, Prepared
from fedmerit.rewards.dimensions import require_planned
from fedmerit.rewards.registry import MODELS
from fedmerit.study.choices import offers
from fedmerit.study.defaults import default_measures
from fedmerit.study.settings import Study
from fedmerit.training import schedule
from fedmerit.training.topology import build_graph
from fedmerit.workflows.default_measure import plan_basis
from fedmerit.workflows.feasibility import require_workable
from fedmerit.workflows.own_sums import with_own_sums
from fedmerit.workflows.schema_agreement import Agreement

# What a fit usually takes.
_USUAL_STEPS = {"newton": 10, "boosting": 150}
_MOST_LEFT_OUT = 200
_ONE_FILE = Notice(
    kind="one-site",
    detail="This is a trial on one file, to show what would leave it. "
    "Shares and gains from joining mean nothing here.",
)


def make_plan(
    federation: Federation,
    study: Study,
    agreed: Agreement,
    model: Model,
    profiles: Mapping[str, Profile],
    prepared: Mapping[str, Prepared],
    notices: list[Notice],
    schema_sha256: str,
) -> Plan:
    schema, target, settings = agreed.schema, agreed.schema.target, study.settings
    sites = {
        site: SiteRows(rows_train=ready.rows_train, rows_validation=ready.rows_validation)
        for site, ready in prepared.items()
        if site != COORDINATOR
    }
    sizes = [found.rows_train for found in sites.values()]
    epochs = study.training.epochs or schedule.default_epochs(sizes, study.training.batch_size)
    steps: float = (
        study.training.rounds
        * epochs
        * sum(math.ceil(size / study.training.batch_size) for size in sizes)
    )
    steps *= (
        study.training.repeats
        * study.training.participation
        * model.step_cost(min(study.training.batch_size, max(sizes)))
    )
    steps *= study.training.algorithm_entry.jobs
    by_sgd = fitted_by(study.model.name) == "sgd"
    if not by_sgd:
        steps = _USUAL_STEPS[fitted_by(study.model.name)] * sum(map(model.step_cost, sizes))
    on_file = not any(found.rows_validation for found in sites.values())
    noised = study.privacy.epsilon is not None and not on_file
    require_workable(study, schema, model, list(sites))
    preferred, reasons = _preferred_utility(study, target.task, len(sites), noised)
    utility, fallback = choose_utility(
        study.contribution.utility or preferred,
        target.task,
        {COORDINATOR: prepared[COORDINATOR]} if COORDINATOR in prepared else prepared,
    )
    weights = {site: r.rows_validation for site, r in prepared.items() if utility in r.chance}
    owners = _owners(study, list(sites))
    players = sorted({owners.get(site, site) for site in sites})
    graph, asked = None, study.contribution.measure or default_measures(study, on_file)
    attending = min(len(players), schedule.attending(len(sites), study.training.participation))
    if study.training.among_peers:
        graph = build_graph(
            study.training.topology, study.training.neighbours, list(sites), study.training.seed
        )
        asked, attending = asked or PEER_MEASURES, 1 + max(map(len, graph.values()))
    smooth = utility in ("loss", "r2") and not owners and not model.has_statistics and not noised
    if reasons and smooth:
        study = study.with_options(estimator="gradient-path")
    basis, of_basis = plan_basis(federation, study, schema, sites, profiles)
    budget = choose_budget(
        asked,
        study.contribution.evaluations,
        len(players),
        attending,
        steps,
        model.size,
        study.contribution.estimator,
        smooth,
        offers(study, Need.AVERAGED_UPDATES),
    )
    if isinstance(model, Glm):
        budget = with_own_sums(federation, study, model, budget)
    if basis and not study.contribution.measure:
        budget = budget.beside(AUMANN_SHAPLEY)
    if study.rewards.pays and not budget.measures:
        reason = "".join(
            f" {notice.detail}" for notice in (*of_basis, *budget.notices, *budget.limits)
        )
        raise InputError(
            f"Payouts follow a measure, and this study has none.{reason} Use --measure volume."
        )
    if study.rewards.pays:
        is_open = not (study.privacy.secure_aggregation or study.privacy.epsilon)
        require_planned(study.money_terms, budget.measures, is_open)
    obstacles = {
        "variety": not agreed.variety and "compares columns, and a dataset has none",
        "song-one-round": model.has_statistics
        and "sums updates, which running statistics cannot take",
        "individual-round": utility == "loss"
        and "sums scores, and a loss would count attendance against a site",
    }
    for name in (name for name in budget.measures if obstacles.get(name)):
        raise InputError(f"{name} {obstacles[name]}. Choose another --measure.")
    fixed = {
        game: count for game, count in budget.coalitions.items() if game not in PER_ROUND_GAMES
    }
    # A coalition holds half the sites on average, and some algorithms keep a vector for each.
    kept = 1 + len(sites) // 2 * (
        study.training.algorithm_entry.personal or study.training.algorithm == "scaffold"
    )
    _require_memory(sum(fixed.values()) * kept, model.size)
    if study.evidence.leave_site_out:
        _require_few_sites(len(sites), model.size)
    designer = Designer(budget.measures, budget.estimator, study.training.seed)
    return Plan(
        settings=settings,
        schema_sha256=schema_sha256,
        label=target.name,
        task=target.task,
        classes=tuple(group.name for group in target.classes),
        columns=tuple(feature.name for feature in schema.features),
        model=study.model.name,
        parameters=model.size,
        epochs=epochs if by_sgd else None,
        decay=schedule.default_decay(sizes)
        if study.model.name == "mlp"
        and study.training.learning_rate is None
        and study.privacy.epsilon is None
        else 0,
        sites=sites,
        validation_rows={site: r.rows_validation for site, r in prepared.items() if r.chance},
        chance={site: ready.chance for site, ready in prepared.items() if ready.chance},
        utility=utility,
        scorers={site: rows / sum(weights.values()) for site, rows in weights.items()},
        measures=budget.measures,
        evaluations=budget.coalitions,
        estimator=budget.estimator,
        designs={game: designer.design(game, players, count, 1) for game, count in fixed.items()},
        groups={site: ready.groups for site, ready in prepared.items() if ready.chance},
        incomplete={s: count for s in sites if (count := prepared[s].rows_incomplete) is not None},
        small_sites=tuple(
            s
            for s in sites
            if federation.rule.is_few((prepared[s].people or [sites[s].rows_train])[0])
            and not federation.budget
        ),
        smallest_count=federation.rule.least,
        owners=owners,
        variety=agreed.variety,
        twins=agreed.twins,
        graph=graph,
        statistics=agreed.statistics,
        own_models=study.training.algorithm_entry.personal or study.rewards.reward in MODELS,
        notices=(
            *[_ONE_FILE] * (len(sites) == 1),
            *_nothing_shared(study, model),
            *notices,
            *reasons,
            *fallback,
            *of_basis,
            *budget.notices,
            *budget.limits,
        ),
        basis=basis,
        revision=REVISION,
    )


def _nothing_shared(study: Study, model: Model) -> list[Notice]:
    if study.training.algorithm != "fedper" or not isinstance(model, SgdModel):
        return []
    personal = study.method_settings["layers"]
    if not (layer_numbers(model) >= personal).any():
        detail = "every layer of this model stays personal, so each site trains alone"
    elif personal and study.model.name == "linear":
        detail = (
            "a linear model shares only its categories' weights, so each site fits the rest alone"
        )
    else:
        return []
    detail = f"Under fedper {detail}. Use --model mlp, or --algorithm ditto."
    return [Notice(kind="nothing-shared", detail=detail)]


def _preferred_utility(
    study: Study, task: TaskName, sites: int, noised: bool
) -> tuple[Metric | None, list[Notice]]:
    """Where the usual one cannot be had, or would cost too much."""
    if noised:
        return "accuracy" if task == "multiclass" else None, []
    additive = set(study.contribution.measure) <= {"shapley-additive"} and offers(
        study, Need.AVERAGED_UPDATES
    )
    by_path = (
        additive
        and study.contribution.estimator in ("auto", "gradient-path")
        and not (study.contribution.evaluations or study.contribution.owner)
    )
    if (
        study.contribution.utility
        or sites <= MANY_SITES
        or not by_path
        or study.training.among_peers
        or study.privacy.secure_aggregation
    ):
        return None, []
    detail = (
        f"With {sites:,} sites the utility is the loss, whose gradient values them all without scoring "
        "coalitions. Another --utility takes far longer."
    )
    return "loss", [Notice(kind="other-utility", detail=detail)]


def _owners(study: Study, sites: list[str]) -> dict[str, str]:
    owners: dict[str, str] = {}
    for site, owner in by_site(study.contribution.owner):
        if site is None or not owner or owners.setdefault(site, owner) != owner:
            raise InputError("--owner takes SITE=OWNER, with one owner for each site. Correct it.")
    if owners and len({owners.get(site, site) for site in sites}) < 2:
        raise InputError(
            "--owner gives every site one owner, so there is no one to compare. Remove it."
        )
    return owners


def _require_few_sites(sites: int, parameters: int) -> None:
    most = min(_MOST_LEFT_OUT, limits.COALITION_BYTES // (4 * parameters))
    if sites > most:
        raise InputError(
            f"--leave-site-out trains a model for each site, and takes up to {most:,} sites, not "
            f"{sites:,}. Group the sites by region with --site-column, or leave it out."
        )


def _require_memory(models: int, parameters: int) -> None:
    if 4 * models * parameters > limits.COALITION_BYTES:
        raise InputError(
            f"{models:,} coalition models of {parameters:,} parameters exceed the limit of "
            f"{limits.COALITION_BYTES >> 30} GiB. Lower --evaluations, or use --measure shapley-additive."
        )


def choose_utility(
    asked: Metric | None, task: TaskName, prepared: Mapping[str, Prepared]
) -> tuple[Metric, list[Notice]]:
    allowed = TASKS[task].metrics
    utility = asked or allowed[0]
    if utility not in allowed:
        raise InputError(
            f"--utility {utility} does not suit a {task} task. Choose from {listed(allowed)}."
        )
    holders = {site: ready for site, ready in prepared.items() if ready.rows_validation}
    if not holders:
        raise InputError(
            "No site has enough rows to hold out --min-count people. Add rows, raise --holdout, "
            "or give --validation."
        )
    unable = [site for site, ready in holders.items() if utility not in ready.chance]
    if not unable:
        return utility, []
    where = (
        f" at {listed(unable)}" if COORDINATOR not in unable else ", or one site's part of them,"
    )
    cause = f"The validation rows{where} vary too little in their label to give {utility}."
    if asked and len(unable) == len(holders):
        raise InputError(f"{cause} Use --utility loss.")
    lost = sum(holders[site].rows_validation for site in unable)
    too_few = (
        len(holders) - len(unable) < 2
        or lost > sum(r.rows_validation for r in holders.values()) / 2
    )
    if too_few and not asked:
        detail = f"{cause} Too little is left, so the utility is the loss."
        return "loss", [Notice(kind="other-utility", detail=detail)]
    return utility, [
        Notice(kind="no-score", detail=f"{cause} Those rows get no weight in the score.")
    ]
