"""From the options that a user gave to a study whose parts go together, or to those that `auto` tries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedmerit.core.errors import InputError, either, quoted
from fedmerit.core.options import Need, declared, flag, validated
from fedmerit.core.registry import fits, require_compatible
from fedmerit.data.harmonising import name_key
from fedmerit.data.settings import DataSettings, time_columns
from fedmerit.fairness import gaps
from fedmerit.fairness.settings import MITIGATIONS, WITHOUT_SGD, FairnessSettings
from fedmerit.models.family import Family
from fedmerit.models.registry import CANDIDATES, FAMILIES, NETWORK, WITH_TIME, family_named
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.models.training.settings import FIRST_RATE
from fedmerit.payouts.settings import MODELS, RewardSettings
from fedmerit.runs.study.choices import choices
from fedmerit.runs.study.columns import require_consistent_analysis, require_plain_random_effects
from fedmerit.runs.study.settings import OPTIONS, Study, parse_options
from fedmerit.runs.study.vertical import ENCRYPTED, PROTOCOLS
from fedmerit.validation.settings import ValidationSettings
from fedmerit.valuation.settings import ContributionSettings


def require_consistent_flags(study: Study) -> None:
    for name, field in OPTIONS.items():
        owner = declared(field).only_with
        if owner and study.is_changed(name) and not study.is_changed(owner):
            raise InputError(f"{flag(name)} needs {flag(owner)}. Give that too, or remove it.")
    require_consistent_analysis(study)
    _of_the_model(study)
    _of_the_engine(study)
    _of_the_kind_of_study(study)
    _of_fairness(study)
    _of_the_person(study)
    _of_the_time(study)


def require_consistent_settings(study: Study) -> None:
    """Of the values given to `--set`, and the terms of payment."""
    settings = study.method_settings
    require_plain_random_effects(study)
    proximal = settings.get("mu", settings.get("lambda", 0))
    if proximal * (study.training.learning_rate or FIRST_RATE) > 1:
        raise InputError(
            "With so strong a proximal term, each step overshoots. Lower it, or --learning-rate."
        )
    if study.rewards.pays:
        _ = study.money_terms


def _of_the_model(study: Study) -> None:
    if study.data.positive and study.data.task not in (None, "binary", "survival"):
        raise InputError(f"--positive makes a binary task. Remove it, or --task {study.data.task}.")
    own = family_named(study.model.name).options
    for name in (name for entry in FAMILIES.values() for name in entry.options):
        if name not in own and study.is_changed(name):
            models = [model for model, entry in FAMILIES.items() if name in entry.options]
            raise InputError(
                f"{flag(name)} applies to --model {either(models)} only, not to "
                f"{study.model.name}. Change one of them."
            )


def _of_the_person(study: Study) -> None:
    if (person := study.data.person) is None:
        return
    if not name_key(person):
        raise InputError("--person names no column. Give the column of ids, or leave it out.")
    named = {name: [study.option(name) or ""] for name in ("label", "site_column")}
    named |= {name: study.option(name) for name in ("sensitive", "keep", "numeric", "categorical")}
    for name, columns in (named | {"reference": list(study.model.references)}).items():
        if name_key(person) in map(name_key, columns):
            raise InputError(
                f"--person and {flag(name)} both name {quoted(person)}, but people's ids serve only to "
                "keep their rows together. Change one of them."
            )


def _of_the_time(study: Study) -> None:
    if (time := study.data.time) is None:
        if study.data.task == "survival":
            raise InputError("--task survival needs each row's time to the event. Give --time.")
        return
    if not all(map(name_key, time_columns(time) or [""])):
        raise InputError("--time names no column. Give the column of times, or leave it out.")
    if study.data.task not in (None, "survival"):
        raise InputError(f"--time makes a survival task. Remove it, or --task {study.data.task}.")
    named = {name: [study.option(name) or ""] for name in ("label", "site_column", "person")}
    named |= {name: study.option(name) for name in ("keep", "categorical")}
    named["sensitive"] = [entry.partition(":")[0] for entry in study.fairness.sensitive]
    for name, columns in (named | {"reference": list(study.model.references)}).items():
        for own in (
            own for own in (time, *time_columns(time)) if name_key(own) in map(name_key, columns)
        ):
            raise InputError(
                f"--time and {flag(name)} both name {quoted(own)}, but the time is part of the outcome, "
                "beside the label that says whether the event happened. Change one of them."
            )
    if study.privacy.epsilon is not None:
        raise InputError(
            "--time needs exact sums for --model cox, but --epsilon lets nothing leave a site without "
            "noise. A survival study cannot be private, so remove --epsilon."
        )
    if study.fairness.sensitive and study.data.entry:
        raise InputError(
            "--sensitive compares risks since the start, and rows with a late --entry do not show those. "
            "Compare the groups with --by."
        )


def _of_the_engine(study: Study) -> None:
    engine = study.engine.name
    unfit = ("plant", "site_column") if engine == "flare" else ("kit", "sites")
    for name in (*unfit, *["address"] * (engine != "ray")):
        if study.option(name):
            raise InputError(f"{flag(name)} does not apply to --engine {engine}. Remove it.")
    if study.training.repeats > 1 and study.engine.absent == "continue":
        raise InputError("Repeats must have the same sites. Remove --repeats or --absent continue.")


def _of_the_kind_of_study(study: Study) -> None:
    training = study.training
    if study.vertical.label_epsilon and study.vertical.protocol not in ENCRYPTED:
        raise InputError(
            f"--label-epsilon is for --protocol {either(ENCRYPTED)}, whose gradients are linear in the "
            "labels. Change one of them."
        )
    if study.vertical.enabled and not study.vertical.id:
        raise InputError("--vertical matches people by a column that every file has. Give --id.")
    if (training.topology == "custom") != bool(training.neighbours):
        raise InputError(
            "--neighbours makes a custom --topology. Give links, or a named graph, not both."
        )
    if "none" in study.contribution.measure and (
        study.contribution.advice or training.second_phase
    ):
        raise InputError("--advice and --second-phase go by a measure. Remove --measure none.")
    if training.second_phase and not training.among_peers:
        raise InputError("--second-phase is for peers. Give a --topology such as complete.")


def _of_fairness(study: Study) -> None:
    fairness = study.fairness
    method = MITIGATIONS.get(fairness.mitigation_name or "")
    if method and gaps.kind(str(fairness.fair)) not in method.criteria:
        raise InputError(
            f"{fairness.mitigation} is for {either(method.criteria)}. Change --fair or --mitigation."
        )


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options given, over the defaults of the protection, protocol and model that they name."""
    given = {"model": WITH_TIME, **given} if "time" in given else given
    model, found = _family(str(given.get("model", NETWORK))), dict[str, Any]()
    if "epsilon" in given and Need.LOCAL_SGD not in model.rules_out:
        found["batch_size"] = 256  # Noise is added once for a batch, so batches are large.
    elif "epsilon" in given:
        given = {"rounds": 12, **given}  # Each takes its part of the budget, converged or not.
    if given.get("vertical") and (protocol := PROTOCOLS.get(str(given.get("protocol", "split")))):
        found |= protocol.defaults
        model = _family(str((found | dict(given)).get("model", NETWORK)))
        if Need.LOCAL_SGD in model.rules_out:
            found = {n: own for n, own in found.items() if n not in ("batch_size", "staleness")}
    if "fair" in given and Need.LOCAL_SGD in model.rules_out and _may_use_groups(given):
        found["mitigation"] = WITHOUT_SGD
    return {"model": NETWORK, **found, **model.defaults, **given}


def _may_use_groups(given: Mapping[str, Any]) -> bool:
    """No default decides by a column that the user keeps from the model."""
    drop = validated(DataSettings, {"drop": given.get("drop", ())}).drop
    asked = validated(FairnessSettings, {"sensitive": given.get("sensitive", ())}).sensitive
    columns = {name_key(name) for entry in asked for name in (entry, entry.partition(":")[0])}
    return not given.get("vertical") and columns.isdisjoint(map(name_key, drop))


def with_default_algorithm(study: Study) -> Study:
    """For a study that names none: FedNova, if it fits.

    Until then the study holds FedAvg, which goes with everything, so no refusal blames a default.
    """
    name = "fednova" if _suits_fednova(study) else "fedavg"
    if fits(ALGORITHMS[name], choices(study)):
        return study.with_options(algorithm=name)
    return study


def _suits_fednova(study: Study) -> bool:
    """Whether a built-in model trains on the default schedule, with sites weighted by size."""
    return study.model.name in FAMILIES and not any(
        map(study.is_changed, ("learning_rate", "epsilon", "weighting"))
    )


def with_implied_task(study: Study) -> Study:
    """A setting of the model, such as a GLM's family, can decide the task."""
    for name, tasks in family_named(study.model.name).tasks.items():
        if (value := study.method_settings.get(name)) is None:
            continue
        task, written = tasks[value], f"--set {name}={value}"
        if study.data.task not in (None, task):
            raise InputError(
                f"{written} makes a {task} task, not --task {study.data.task}. Remove one of them."
            )
        if study.data.positive and task != "binary":
            raise InputError(
                f"{written} makes a {task} task, and --positive a binary one. Remove one of them."
            )
        study = study.with_options(task=task)
    return study


def make_study(
    options: Mapping[str, Any],
    has_validation: bool | None = None,
    trains: bool = True,
) -> Study:
    """Validate options, named with hyphens or underscores; None means the default.

    `choices` explains `has_validation` and `trains`.
    """
    given = {name.replace("-", "_"): value for name, value in options.items() if value is not None}
    if isinstance(name := given.get("algorithm"), str) and name in MODELS:
        raise InputError(f"--algorithm: {name} is a reward scheme. Use --reward {name}.")
    study = parse_options(with_defaults(given))
    require_consistent_flags(study)
    require_compatible(choices(study, has_validation, trains))
    if "algorithm" not in given:
        study = with_default_algorithm(study)
    try:
        require_consistent_settings(study)
    except ValueError as error:
        raise InputError(str(error)) from None
    return with_implied_task(study)


@dataclass(frozen=True)
class Candidates:
    """By model: its study, or why the other options rule it out."""

    studies: dict[str, Study]
    refusals: dict[str, str]


def make_candidates(given: Mapping[str, Any], has_validation: bool, trains: bool) -> Candidates:
    studies, refusals = {}, {}
    for name in (WITH_TIME,) if given.get("time") else CANDIDATES:
        try:
            studies[name] = make_study({**given, "model": name}, has_validation, trains)
        except InputError as error:
            refusals[name] = str(error)
    if not studies:
        raise no_model(refusals)
    return Candidates(studies, refusals)


def no_model(refusals: Mapping[str, str]) -> InputError:
    if len(reasons := set(refusals.values())) == 1:
        return InputError(*reasons)
    each = " ".join(f"For {name}: {reason}" for name, reason in refusals.items())
    return InputError(f"--model auto found no model that suits this study. {each}")


def trial_of(study: Study, repeat: int) -> Study:
    """The same training, with nothing measured, repaired or paid."""
    known = FAMILIES[study.model.name].settings.keys() | study.training.algorithm_entry.settings
    topics = {
        "contribution": ContributionSettings(measure=("none",), utility=study.contribution.utility),
        "rewards": RewardSettings(),
        "fairness": FairnessSettings(),
        "evidence": ValidationSettings(),
    }
    return study.model_copy(update=topics).with_options(
        set=tuple(entry for entry in study.training.set if entry.partition("=")[0] in known),
        seed=study.training.seed_of(repeat),
        repeats=1,
        resume=False,
        # Every model must be judged on the same sites.
        absent="stop",
    )


def _family(name: str) -> Family:
    """An unknown name is refused later, with the other options."""
    return family_named(name if name in FAMILIES or ":" in name else NETWORK)
