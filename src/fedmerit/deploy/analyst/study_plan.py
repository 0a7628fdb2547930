"""From a study to the plan that its real sites are asked to approve. It asks no more than it needs."""

from collections.abc import Iterator, Sequence

from fedmerit.data.settings import Dialect
from fedmerit.deploy.messages import PEER_QUERIES, PERMISSIONS
from fedmerit.deploy.plan import Columns, Privacy, Recipe, StudyPlan
from fedmerit.federation.settings import LONGEST_NAME
from fedmerit.models.training.settings import MOST_EPOCHS, VERTICAL_STEPS
from fedmerit.payouts.settings import MODELS
from fedmerit.payouts.terms import PaymentTerms
from fedmerit.runs.agreement.schema import model_spec
from fedmerit.runs.connect import Scope
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.study.settings import Study
from fedmerit.valuation.measures import AUMANN_SHAPLEY

_ON_GRADIENTS = {AUMANN_SHAPLEY, "influence", "shapley-additive", "path-own"}
_OF_A_REWARD = {"credibility": "tabulate", "sim": "multiply"}


def plan_of(inputs: Inputs, scope: Scope, sites: Sequence[str]) -> StudyPlan:
    """Its nonce is still to be set."""
    study, data, privacy = inputs.study, inputs.study.data, inputs.study.privacy
    studies, is_run = scope.candidates or [study], scope.command == "run"
    prepares = scope.trains or (scope.command == "check" and data.label is not None)
    wanted = {kind for one in studies for kind in _requests(one, scope, prepares)}
    name = inputs.title or (inputs.out.resolve().name if inputs.out else scope.command)
    plan = StudyPlan(
        nonce="",
        name=name.encode(errors="replace").decode()[:LONGEST_NAME],
        analyst=study.engine.analyst or "",
        purpose=study.engine.purpose or "",
        sites=tuple(sites),
        requests=tuple(kind for kind in PERMISSIONS if kind in wanted),
        columns=_columns(study, scope, sites),
        reading={s: own for s in sites if (own := study.reading.dialect(s)) != Dialect()},
        min_count=data.min_count,
        vertical=study.vertical.protocol if study.vertical.enabled else None,
        secure_aggregation=privacy.secure_aggregation,
        privacy=Privacy(epsilon=privacy.epsilon, delta=privacy.delta) if privacy.epsilon else None,
        threshold=scope.threshold,
    )
    if scope.command == "predict":
        # Matching people names a split, which this plan never uses.
        return plan.model_copy(update={"seeds": (study.training.seed,), "holdout": data.holdout})
    if not prepares:
        return plan
    on_file, reward = inputs.validation is not None, study.rewards.reward if is_run else None
    repeats = study.training.repeats if is_run else 1
    recipes = (_recipe(one, scope, sites, on_file) for one in studies)
    return plan.model_copy(
        update={
            "recipes": tuple(dict.fromkeys(recipes)),
            "seeds": tuple(map(study.training.seed_of, range(max(repeats, scope.trial_seeds)))),
            "repeats": repeats,
            "holdout": 0.0 if on_file else data.holdout,
            "complete_cases": data.complete_cases,
            "trials": scope.trial_seeds > 0,
            "every_row": is_run and (study.evidence.refit or study.evidence.leave_site_out),
            "subsets": reward == "hffl",
            "topology": "peers" if study.training.among_peers else "star",
            "label_epsilon": study.vertical.label_epsilon,
            "counts_epsilon": study.method_settings["epsilon"] if reward == "credibility" else None,
            "payment": PaymentTerms(**dict(study.money_terms))
            if is_run and study.rewards.pays
            else None,
            "model_reward": reward if reward in MODELS else None,
            "is_recorded": is_run and inputs.out is not None,
        }
    )


def _columns(study: Study, scope: Scope, sites: Sequence[str]) -> Columns:
    data, is_vertical = study.data, study.vertical.enabled
    return Columns(
        label=data.label,
        time=None if is_vertical else data.time,
        person=None if is_vertical else data.person,
        keep=() if scope.command == "audit" else scope.inputs or data.keep,
        drop=data.drop,
        sensitive=() if scope.command == "describe" else study.fairness.sensitive,
        ids={site: study.vertical.id_column(site) for site in sites if is_vertical},
        prediction=scope.prediction,
    )


def _requests(study: Study, scope: Scope, prepares: bool) -> Iterator[str]:
    if scope.command == "predict":
        yield from ("describe", "align", "predict")
        return
    is_masked = study.privacy.secure_aggregation
    yield from ("describe", "summarise", *["sum"] * is_masked)
    yield from ["quantiles"] * (scope.command == "describe" and not is_masked)
    yield from ["audit"] * (scope.command == "audit")
    if prepares:
        yield from ("align", "join") if study.vertical.enabled else ("prepare",)
    if not scope.trains:
        return
    yield from ["count"] * bool(study.fairness.sensitive)
    if study.vertical.enabled:
        yield "move"
        return
    measures = study.contribution.measure
    yield from ("score", study.family.permission)
    yield from ["appraise"] * is_masked
    if study.training.among_peers:
        yield from (kind.permission for kind in PEER_QUERIES)
    elif study.privacy.epsilon is None and (not measures or _ON_GRADIENTS & set(measures)):
        yield "differentiate"
        yield from ["appraise"] if not measures or AUMANN_SHAPLEY in measures else []
    if study.rewards.reward in _OF_A_REWARD:
        yield _OF_A_REWARD[study.rewards.reward]


def _recipe(study: Study, scope: Scope, sites: Sequence[str], on_file: bool) -> Recipe:
    spec = model_spec(study, sites, on_file)
    spec, training = spec.model_copy(update={"seed": 0}), study.training
    if not scope.trains or not study.family.by_sgd:
        return Recipe(model=spec)
    # A mitigation numbers its rounds from 1 again.
    mitigating = study.method_settings.get("fair-rounds", 2 * training.rounds)
    return Recipe(
        model=spec,
        rounds=max(
            training.rounds + training.second_phase, int(mitigating) * bool(study.fairness.fair)
        ),
        epochs=training.epochs or (VERTICAL_STEPS if study.vertical.enabled else MOST_EPOCHS),
        batch_size=training.batch_size,
        learning_rate=training.learning_rate,
    )
