"""A study as a list of choices, each with what it needs and what it rules out.

Methods declare both in their registries, and options where they are declared.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fedmerit.core.options import Need, by_site, declared, flag, needing
from fedmerit.core.registry import Choice, Method
from fedmerit.fairness import gaps
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.registry import FAMILIES, family_named
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.payouts.settings import REWARDS
from fedmerit.runs.study.settings import OPTIONS, Study
from fedmerit.runs.study.vertical import PROTOCOLS
from fedmerit.valuation.measures import MEASURES, SHAPLEY_ESTIMATORS

# fmt: off
# Each applies when its option is left out.
_WITHOUT = {
    "time": Choice(
        "this study", rules_out={Need.TIMES: "names no column of times"}, undo="add --time COLUMN"),
    "vertical": Choice(
        "this study", rules_out={Need.VERTICAL: "has sites with rows of their own"},
        undo="add --vertical"),
    "secure_aggregation": Choice(
        "this study", rules_out={Need.SECURE_SUMS: "does not use it"},
        undo="add --secure-aggregation"),
}
_VALIDATION = Choice(
    "--validation", undo="remove --validation",
    rules_out={Need.SITE_SCORES: "scores on rows that belong to no site",
               Need.UNUSED_ROWS: "already lets the sites train on every row"})
_NOISED_SCORES = Choice(
    "--epsilon", needing(Need.HELD_OUT_ROWS),
    rules_out={Need.EXACT_SCORES: "adds noise to the sites' scores"},
    undo="give --validation")
_NO_HOLDOUT = Choice(
    "--holdout 0", rules_out=dict.fromkeys((Need.HELD_OUT_ROWS, Need.UNUSED_ROWS), "leaves none"),
    undo="raise --holdout")
# fmt: on
_FORGED_UPDATES = ("free-rider:random", "free-rider:replay", "sign-flip")


def choices(study: Study, has_validation: bool | None = None, trains: bool = True) -> list[Choice]:
    """
    Args:
        has_validation: Whether there is a `--validation` file. None leaves out what depends on it.
        trains: False for a command that only reads the files, and so needs no held-out rows.
    """
    model = model_choice(study.model.name)
    if not trains:
        model = replace(model, needs=model.needs - {Need.HELD_OUT_ROWS})
    return [
        model,
        *_options(study),
        *_methods(study),
        *(() if has_validation is None else _scoring(study, has_validation)),
    ]


def model_choice(name: str) -> Choice:
    return _method("model", name, family_named(name), FAMILIES)


def _method(option: str, name: str, entry: Method, registry: Mapping[str, Method]) -> Choice:
    others = {other: found for other, found in registry.items() if other != name}
    written = f"{flag(option)} {name}"
    return Choice(written, entry.needs, entry.rules_out, "", flag(option), others)


def _options(study: Study) -> Iterator[Choice]:
    for option, field in OPTIONS.items():
        own = declared(field)
        if not ((own.needs or own.rules_out) and study.is_changed(option)):
            continue
        name = f"{flag(option)} {study.option(option)}" if own.with_value else flag(option)
        # A survival model holds its threshold in its intercept, so a mitigation starts from it.
        rules_out = {} if option == "threshold" and study.data.time else own.rules_out
        undo = f"use {flag(option)} {field.default}" if own.with_value else f"remove {name}"
        yield Choice(name, frozenset(own.needs), rules_out, undo)
    yield from (choice for option, choice in _WITHOUT.items() if not study.is_changed(option))
    for site, fault in by_site(study.simulation.plant):
        if fault in _FORGED_UPDATES:
            forged = needing(Need.HORIZONTAL, Need.LOCAL_SGD)
            undo = "plant free-rider, feature-noise or label-noise"
            yield Choice(f"--plant {site}={fault}", forged, undo=undo)
        elif fault == "lying-scorer":
            reports = needing(Need.HORIZONTAL, Need.SERVER)
            yield Choice(f"--plant {site}={fault}", reports, undo="plant another fault")


def _methods(study: Study) -> Iterator[Choice]:
    training, fairness, estimator = study.training, study.fairness, study.contribution.estimator
    yield _method("algorithm", training.algorithm, training.algorithm_entry, ALGORITHMS)
    if study.vertical.enabled:
        yield _method(
            "protocol", study.vertical.protocol, PROTOCOLS[study.vertical.protocol], PROTOCOLS
        )
    for name in (name for name in study.contribution.measure if name != "none"):
        yield replace(_method("measure", name, MEASURES[name], MEASURES), undo="use --measure none")
    yield _method("estimator", estimator, SHAPLEY_ESTIMATORS[estimator], SHAPLEY_ESTIMATORS)
    if reward := study.rewards.reward:
        # Money is no substitute for a model as the reward, nor the other way round.
        alike = {n: e for n, e in REWARDS.items() if type(e) is type(REWARDS[reward])}
        yield replace(_method("reward", reward, REWARDS[reward], alike), undo="remove --reward")
    if mitigation := fairness.mitigation_name:
        suited = {
            name: e
            for name, e in MITIGATIONS.items()
            if gaps.kind(str(fairness.fair)) in e.criteria
        }
        choice = _method("mitigation", mitigation, MITIGATIONS[mitigation], suited)
        name = choice.name if fairness.mitigation else "--fair, by its default method,"
        yield replace(choice, name=name, undo="remove --fair")


def _scoring(study: Study, has_validation: bool) -> Iterator[Choice]:
    if has_validation:
        yield _VALIDATION
        return
    if study.privacy.epsilon is not None:
        yield _NOISED_SCORES
    if study.data.holdout == 0:
        yield _NO_HOLDOUT
