"""A study's plan for real sites, which asks no more than the study needs."""

from collections.abc import Iterator, Sequence

from fedmerit.data.settings import Dialect
from fedmerit.deploy.messages import AMONG_PEERS, PERMISSIONS
from fedmerit.deploy.plan import (
    Columns,
    Estimation,
    Privacy,
    StudyPlan,
    Training,
)
from fedmerit.federation.settings import LONGEST_NAME
from fedmerit.models.regression.narrowing import FOLDS
from fedmerit.models.training.settings import MOST_EPOCHS, VERTICAL_STEPS
from fedmerit.payouts.settings import MODELS
from fedmerit.runs.agreement.schema import model_spec
from fedmerit.runs.connect import Scope
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.study.columns import selection_of, uses_of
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
    name = study.rewards.title or (inputs.out.resolve().name if inputs.out else scope.command)
    known = {*sites, "validation"}
    plan = StudyPlan(
        nonce="",
        name=name.encode(errors="replace").decode()[:LONGEST_NAME],
        analyst=study.engine.analyst or "",
        purpose=study.engine.purpose or "",
        sites=tuple(sites),
        requests=tuple(kind for kind in PERMISSIONS if kind in wanted),
        columns=_columns(study, scope, sites),
        reading={s: own for s in sites if (own := study.reading.dialect(s, known)) != Dialect()},
        selection=selection_of(study),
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
    repeats, pays = study.training.repeats if is_run else 1, is_run and study.rewards.pays
    finishes = any(one.family.finishes(one) for one in studies)
    trainings = (_training(one, scope, sites, on_file) for one in studies)
    return plan.model_copy(
        update={
            "trainings": tuple(dict.fromkeys(trainings)),
            "seeds": tuple(map(study.training.seed_of, range(max(repeats, scope.trial_seeds)))),
            "repeats": repeats,
            "holdout": 0.0 if on_file else data.holdout,
            "complete_cases": data.complete_cases,
            "trials": scope.trial_seeds > 0,
            "every_row": is_run
            and (finishes or study.evidence.refit or study.evidence.leave_site_out),
            "estimation": Estimation(
                **study.model.model_dump(include={"formula", "by"}),
                competing=data.competing,
                imputes=is_run and finishes and study.model.impute != 0 and not data.complete_cases,
                is_random=study.model.site_effects == "random",
                clusters_sites=study.model.cluster is not None,
            ),
            "subsets": reward == "hffl",
            "topology": "peers" if study.training.among_peers else "star",
            "label_epsilon": study.vertical.label_epsilon,
            "counts_epsilon": study.method_settings["epsilon"] if reward == "credibility" else None,
            "payment": study.money_terms if pays else None,
            "model_reward": reward if reward in MODELS else None,
            "is_recorded": is_run and inputs.out is not None,
            "attests": is_run and inputs.out is not None and not study.vertical.enabled,
            "leaves_out": is_run
            and study.evidence.harmful == "leave-out"
            and not study.vertical.enabled,
        }
    )


def _columns(study: Study, scope: Scope, sites: Sequence[str]) -> Columns:
    data, uses, is_vertical = study.data, uses_of(study), study.vertical.enabled
    return Columns(
        label=data.label,
        time=None if is_vertical else data.time,
        person=None if is_vertical else data.person,
        keep=() if scope.command == "audit" else scope.inputs or uses.keep,
        drop=uses.drop,
        sensitive=() if scope.command == "describe" else study.fairness.sensitive,
        ids={site: study.vertical.id_column(site) for site in sites if is_vertical},
        prediction=scope.prediction,
    )


def _requests(study: Study, scope: Scope, prepares: bool) -> Iterator[str]:
    if scope.command == "predict":
        yield from ("describe", "align", "predict")
        return
    is_masked = study.privacy.secure_aggregation
    yield from ("describe", "summarise")
    if is_masked:
        yield "sum"
    elif scope.command == "describe":
        yield "quantiles"
    if scope.command == "audit":
        yield "audit"
    if prepares:
        yield from ("align", "join") if study.vertical.enabled else ("prepare",)
    if not scope.trains:
        return
    if study.fairness.sensitive:
        yield "count"
    if study.vertical.enabled:
        yield "move"
        return
    measures = study.contribution.measure
    yield from ("score", study.family.permission)
    if is_masked:
        yield "appraise"
    if study.training.among_peers:
        yield from AMONG_PEERS
    elif study.privacy.epsilon is None and (not measures or _ON_GRADIENTS & set(measures)):
        yield "differentiate"
    if not study.training.among_peers and (not measures or AUMANN_SHAPLEY in measures):
        yield "appraise"
    if study.rewards.reward in _OF_A_REWARD:
        yield _OF_A_REWARD[study.rewards.reward]


def _training(study: Study, scope: Scope, sites: Sequence[str], on_file: bool) -> Training:
    spec = model_spec(study, sites, on_file)
    spec, training = spec.model_copy(update={"seed": 0}), study.training
    if scope.trains and study.family.finishes(study) and not on_file:
        spec = spec.model_copy(update={"folds": FOLDS})
    if not scope.trains or not study.family.by_sgd:
        return Training(model=spec)
    rounds = training.rounds + training.second_phase
    if study.fairness.fair:
        # A mitigation numbers its rounds from 1 again.
        rounds = max(rounds, int(study.method_settings.get("fair-rounds", 2 * training.rounds)))
    return Training(
        model=spec,
        rounds=rounds,
        epochs=training.epochs or (VERTICAL_STEPS if study.vertical.enabled else MOST_EPOCHS),
        batch_size=training.batch_size,
        learning_rate=training.learning_rate,
    )
