"""Fixing, before training, everything that the study left to be chosen."""

from collections.abc import Iterator, Mapping

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.core.options import Need, needing
from fedmerit.core.registry import Choice, require_compatible
from fedmerit.data.agreeing.features import column_labels
from fedmerit.data.agreeing.summaries import LEFT_OUT
from fedmerit.data.schema import Schema, TaskName
from fedmerit.data.scoring.tasks import TASKS, Metric
from fedmerit.federation.messages import COORDINATOR, Prepared
from fedmerit.federation.model import Model
from fedmerit.models.family import Setup
from fedmerit.models.training.records import Plan, SiteRows
from fedmerit.models.training.settings import build_graph
from fedmerit.runs.agreement.schema import Agreement
from fedmerit.runs.ledger.earlier import earlier_run, revised_payment
from fedmerit.runs.registry import analyses
from fedmerit.runs.study.settings import Study
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.planning import preferred_utility

_SMALL_MODEL = 2000


def _require_workable(setup: Setup, sites: int) -> None:
    chosen, measures = list(setup.choices), setup.options.option("measure")
    if setup.federation.totals and measures not in (("none",), (AUMANN_SHAPLEY,)):
        measuring = "Measuring under --secure-aggregation"
        chosen.append(Choice(measuring, needing(Need.GRADIENT_STEPS), undo="use --measure none"))
    require_compatible([*chosen, *_circumstances(setup.stored.table, setup.model, sites)])


def _circumstances(schema: Schema, model: Model, sites: int) -> Iterator[Choice]:
    """What the files and the built model withhold."""
    if sites < 3:
        yield Choice("the study", rules_out={Need.THREE_SITES: f"has {sites}"})
    if schema.example_shape:
        yield Choice("the sites", rules_out={Need.TABLES: "hold datasets"})
    if schema.target.task == "regression":
        yield Choice("the label", rules_out={Need.CLASSES: "is a number"})
    if schema.target.task == "multiclass":
        yield Choice("the label", rules_out={Need.ONE_OUTPUT: "has more classes"})
    if schema.target.task not in ("binary", "survival"):
        other = {Need.TWO_CLASSES: f"makes a {schema.target.task} task"}
        yield Choice("the label", rules_out=other, undo="name its positive values with --positive")
    if model.size > _SMALL_MODEL:
        size = f"has {model.size:,} parameters, and the limit is {_SMALL_MODEL:,}"
        yield Choice(
            "this one", rules_out={Need.SMALL_MODEL: size}, undo="give some columns to --drop"
        )
    if model.has_statistics:
        why = "keeps running statistics, as in BatchNorm, which mix rows"
        yield Choice(
            "the model", rules_out={Need.GRADIENT_STEPS: why}, undo="use GroupNorm or LayerNorm"
        )


_ONE_FILE = Notice(
    kind="one-site",
    detail="This is a trial on one file, to show what would leave it. "
    "Shares and gains from joining mean nothing here.",
)


def make_plan(setup: Setup, study: Study, agreed: Agreement, schema_sha256: str) -> Plan:
    federation, prepared, schema = setup.federation, setup.prepared, setup.stored.table
    training, target = study.training, schema.target
    sites = {
        site: SiteRows(rows_train=ready.rows_train, rows_validation=ready.rows_validation)
        for site, ready in prepared.items()
        if site != COORDINATOR
    }
    _require_workable(setup, len(sites))
    if (later := study.data.holdout_after) and not any(
        own.rows_validation for own in prepared.values()
    ):
        raise InputError(
            f"No site has enough people after --holdout-after {quoted(later)}. Give an earlier value."
        )
    noised = federation.budget is not None and not federation.has_validator
    preferred, reasons = preferred_utility(setup, len(sites), noised)
    utility, fallback = choose_utility(
        study.contribution.utility or preferred,
        target.task,
        {COORDINATOR: prepared[COORDINATOR]} if COORDINATOR in prepared else prepared,
    )
    weights = {site: r.rows_validation for site, r in prepared.items() if utility in r.chance}
    scored = {site: ready for site, ready in prepared.items() if ready.chance}
    people = {site: (prepared[site].people or [own.rows_train])[0] for site, own in sites.items()}
    used, graph = {own.name for own in (target, *schema.features, *schema.groupings)}, None
    if training.among_peers:
        graph = build_graph(training.topology, training.neighbours, list(sites), training.seed)
    plan = Plan(
        settings=study.settings,
        schema_sha256=schema_sha256,
        label=target.name,
        task=target.task,
        classes=tuple(group.name for group in target.classes),
        columns=tuple(feature.name for feature in schema.inputs),
        labels={name: own for name, own in column_labels(setup.profiles).items() if name in used},
        model=study.model.name,
        parameters=setup.model.size,
        epochs=None,
        sites=sites,
        validation_rows={site: ready.rows_validation for site, ready in scored.items()},
        chance={site: ready.chance for site, ready in scored.items()},
        groups={site: ready.groups for site, ready in scored.items()},
        utility=utility,
        scorers={site: rows / sum(weights.values()) for site, rows in weights.items()},
        measures=(),
        evaluations={},
        incomplete={s: count for s in sites if (count := prepared[s].rows_incomplete) is not None},
        small_sites=()
        if federation.budget
        else tuple(s for s in sites if federation.rule.is_few(people[s])),
        excluded={}
        if federation.budget
        else {s: setup.profiles[s].model_dump(include={*LEFT_OUT}) for s in sites},
        elsewhere=setup.profiles[next(iter(sites))].elsewhere,
        folds=setup.stored.model.folds,
        smallest_count=federation.rule.least,
        earlier=earlier.model_dump(mode="json")
        if (earlier := earlier_run(study.rewards.since))
        else None,
        revised=revised.model_dump()
        if (revised := revised_payment(study.rewards.revises))
        else None,
        attested=tuple(sites) if (federation.approval or {}).get("plan", {}).get("attests") else (),
        variety=agreed.variety,
        twins=agreed.twins,
        graph=graph,
        statistics=agreed.statistics,
        own_models=training.algorithm_entry.personal,
        notices=(*([_ONE_FILE] if len(sites) == 1 else []), *setup.notices, *reasons, *fallback),
    )
    for part in (study.family, *analyses()):
        plan = part.plan(setup, plan)
    return plan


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
            "No site can hold out enough people (--min-count). Add rows, raise --holdout, "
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
