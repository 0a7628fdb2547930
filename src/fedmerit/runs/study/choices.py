"""A study as a list of choices, each with what it needs and what it withholds.

Methods declare both in their registries. Options that are not methods declare them here.

What combines with what: two choices conflict where one needs what the other withholds.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fedmerit.core.options import by_site, flag
from fedmerit.core.registry import Choice, Method, Need, needing
from fedmerit.fairness import gaps
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.registry import FAMILIES, family_named
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.payouts.settings import REWARDS
from fedmerit.runs.study.settings import Study
from fedmerit.runs.study.vertical import PROTOCOLS
from fedmerit.valuation.measures import MEASURES, SHAPLEY_ESTIMATORS


def _option(name: str, *needs: Need, withholds: Mapping[Need, str] | None = None) -> Choice:
    return Choice(name, needing(*needs), withholds or {}, f"remove {name}")


# fmt: off
# Each applies when its option is not at the default.
OPTIONS = {
    "vertical": _option(
        "--vertical", Need.HELD_OUT_ROWS, Need.SITE_SCORES,
        withholds={Need.HORIZONTAL: "joins parties that hold columns about the same people"}),
    "topology": Choice(
        "--topology",
        needing(Need.HORIZONTAL, Need.LOCAL_SGD, Need.FEDAVG, Need.EVERY_SITE, Need.SITE_SCORES),
        dict.fromkeys(
            (Need.SHARED_MODEL, Need.SERVER, Need.COALITION_MODELS),
            "has no server, and gives each peer a model of its own"),
        "use --topology star"),
    "secure_aggregation": _option(
        "--secure-aggregation", Need.HORIZONTAL, Need.SERVER, Need.EVERY_SITE, Need.EXACT_SCORES,
        withholds={
            Need.SITE_UPDATES: "shows the server only totals",
            Need.SITE_STATISTICS: "shows the server only totals",
            Need.COALITION_MODELS: "hides each site's own update, which two coalitions' sums would reveal"}),
    "epsilon": _option(
        "--epsilon", Need.HORIZONTAL, Need.SERVER, Need.GRADIENT_STEPS,
        withholds={
            Need.EXACT_STATISTICS: "lets nothing about them leave a site without noise",
            Need.FURTHER_MODELS: "spends the whole budget on the first"}),
    "participation": _option(
        "--participation", Need.HORIZONTAL, Need.LOCAL_SGD,
        withholds={Need.EVERY_SITE: "draws only some of them"}),
    "owner": _option(
        "--owner", Need.HORIZONTAL, Need.COALITION_MODELS,
        withholds={Need.SINGLE_SITES: "makes one player of an owner's sites"}),
    "baseline": _option(
        "--baseline", Need.HORIZONTAL,
        withholds={Need.PREVIOUS_MODEL: "initial starts from the first one"}),
    "repeats": _option("--repeats", Need.SERVER, Need.LOCAL_SGD),
    "weighting": _option("--weighting equal", Need.HORIZONTAL, Need.LOCAL_SGD),
    "epochs": _option("--epochs", Need.LOCAL_SGD),
    "batch_size": _option("--batch-size", Need.LOCAL_SGD),
    "learning_rate": _option("--learning-rate", Need.LOCAL_SGD),
    "dropout": _option("--dropout", Need.HORIZONTAL),
    "init": _option("--init", Need.HORIZONTAL),
    "site_effects": _option(
        "--site-effects fixed", Need.SITE_STATISTICS, Need.SITE_SCORES,
        withholds={Need.NEW_SITES: "has an intercept only for the sites that it was fitted on"}),
    "threshold": _option(
        "--threshold", Need.HORIZONTAL, Need.EXACT_SCORES, Need.TWO_CLASSES,
        withholds={Need.OWN_THRESHOLDS: "fixes that"}),
    "leave_site_out": _option(
        "--leave-site-out", Need.HORIZONTAL, Need.SHARED_MODEL, Need.COALITION_MODELS,
        Need.FURTHER_MODELS, Need.NEW_SITES),
    "refit": _option(
        "--refit", Need.HORIZONTAL, Need.SHARED_MODEL, Need.FURTHER_MODELS, Need.UNUSED_ROWS,
        withholds={Need.REPAIRED_MODEL: "delivers a new one"}),
    "site_column": _option("--site-column", Need.HORIZONTAL),
    "person": _option("--person", Need.HORIZONTAL),
    "keep": _option("--keep", Need.HORIZONTAL),
    "complete_cases": _option("--complete-cases", Need.HORIZONTAL, Need.EXACT_STATISTICS),
    "absent": _option("--absent continue", Need.HORIZONTAL),
    "staleness": _option("--staleness", Need.CLEAR_OUTPUTS, Need.LOCAL_SGD),
    "advice": _option("--advice", Need.HORIZONTAL, Need.SITE_STATISTICS, Need.EXACT_STATISTICS),
    "sensitive": _option("--sensitive", Need.EXACT_SCORES),
    "fair": _option(
        "--fair", Need.SHARED_MODEL, Need.EXACT_STATISTICS, Need.TWO_CLASSES,
        Need.REPAIRED_MODEL, Need.OWN_THRESHOLDS),
    "stage_impact": _option(
        "--stage-impact", Need.HORIZONTAL, Need.SHARED_MODEL, Need.LOCAL_SGD, Need.FEDAVG,
        Need.EVERY_SITE, Need.SITE_STATISTICS, Need.EXACT_STATISTICS, Need.TWO_CLASSES),
}
# Each applies when its option is left out.
_WITHOUT = {
    "time": Choice(
        "this study", withholds={Need.TIMES: "names no column of times"}, undo="add --time COLUMN"),
    "vertical": Choice(
        "this study", withholds={Need.VERTICAL: "has sites with rows of their own"},
        undo="add --vertical"),
    "secure_aggregation": Choice(
        "this study", withholds={Need.SECURE_SUMS: "does not use it"},
        undo="add --secure-aggregation"),
}
_VALIDATION = _option(
    "--validation",
    withholds={Need.SITE_SCORES: "scores on rows that belong to no site",
               Need.UNUSED_ROWS: "already lets the sites train on every row"})
_NOISED_SCORES = Choice(
    "--epsilon", needing(Need.HELD_OUT_ROWS),
    withholds={Need.EXACT_SCORES: "adds noise to the sites' scores"},
    undo="give --validation")
_NO_HOLDOUT = Choice(
    "--holdout 0", withholds=dict.fromkeys((Need.HELD_OUT_ROWS, Need.UNUSED_ROWS), "leaves none"),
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
    return Choice(written, entry.needs, entry.withholds, "", flag(option), others)


def _options(study: Study) -> Iterator[Choice]:
    for option, choice in OPTIONS.items():
        if option == "topology":
            choice = replace(choice, name=f"--topology {study.training.topology}")
        if option == "threshold" and study.data.time:
            # A Cox model holds it in its intercept, so a mitigation starts from it.
            choice = replace(choice, withholds={})
        if study.is_changed(option):
            yield choice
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
        name = choice.name if fairness.mitigation else f"--fair, by its default {choice.name},"
        yield replace(choice, name=name, undo="remove --fair")


def _scoring(study: Study, has_validation: bool) -> Iterator[Choice]:
    if has_validation:
        yield _VALIDATION
        return
    if study.privacy.epsilon is not None:
        yield _NOISED_SCORES
    if study.data.holdout == 0:
        yield _NO_HOLDOUT
