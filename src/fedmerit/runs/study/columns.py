"""The part that each column has in a study, from all the options that name one."""

from dataclasses import dataclass

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.options import flag
from fedmerit.data.expressions.grammar import later_than, sources_of
from fedmerit.data.expressions.syntax import names_in
from fedmerit.data.harmonising import name_key
from fedmerit.data.selection import Selection
from fedmerit.data.settings import time_columns
from fedmerit.runs.study.settings import Study

# Each pair asks for two accounts of the same thing.
_EITHER = (
    ("formula", "keep", "both name the inputs"),
    ("impute", "complete_cases", "both say what becomes of missing inputs"),
    ("holdout", "holdout_after", "both say which rows are held out"),
)


@dataclass(frozen=True)
class Uses:
    """As the options of these names would give them. `keep` is empty if every other column is an input.

    `sources` are the columns that a formula computes from.
    """

    keep: tuple[str, ...]
    drop: tuple[str, ...]
    numeric: tuple[str, ...]
    categorical: tuple[str, ...]
    sources: tuple[str, ...]


def selection_of(study: Study) -> Selection:
    own = study.data.model_dump(include={"where", "holdout_after", "start", "entry"})
    return Selection(**own, derived=study.model.derived)


def uses_of(study: Study) -> Uses:
    data, model, formula = study.data, study.model, study.model.terms
    by, keep = filter(None, [model.by]), data.keep
    named = (*(own.column for own in (formula.variables if formula else ())), *by, *model.derived)
    if keep or (formula and not formula.has_rest):
        keep = tuple(dict.fromkeys((*keep, *named)))
    later = data.holdout_after and later_than(data.holdout_after)[1].parts[0].text
    # These have another part, and so are inputs only if the study names them as such.
    others = [data.start, data.entry, later, model.weights]
    if formula:
        others += [own.column for own in formula.removed]
        others += [name.text for offset in formula.offsets for name in names_in(offset.node)]
    asked = set(map(name_key, (*keep, *named, data.label or "", data.time or "")))
    apart = (name for name in others if name and name_key(name) not in asked and not keep)
    # No site shows these, so --drop need not find them.
    unseen = set(map(name_key, (data.person or "", *time_columns(data.time)))) - {
        name_key(data.time or "")
    }
    drop = (name for name in (*data.drop, *apart) if name_key(name) not in unseen)
    categorical = (
        *data.categorical,
        *(formula.categories if formula else ()),
        *filter(None, [model.by]),
    )
    return Uses(
        keep, tuple(drop), (*data.numeric, *model.derived), categorical, sources_of(model.derived)
    )


def require_consistent_analysis(study: Study) -> None:
    for one, other, why in _EITHER:
        if (
            study.is_changed(one)
            and study.is_changed(other)
            and (one, study.option(one)) != ("impute", 0)
        ):
            raise InputError(f"{flag(one)} and {flag(other)} {why}. Remove one.")
    _of_the_columns(study)
    _of_the_estimates(study)


def _of_the_columns(study: Study) -> None:
    roles = ("label", "time", "person", "site_column", "start", "entry")
    taken = {name_key(own): name for name in reversed(roles) if (own := study.option(name))}
    for name in ("start", "entry", "by", "weights"):
        if (own := study.option(name)) is not None and not name_key(own):
            raise InputError(f"{flag(name)} names no column. Give one, or leave it out.")
        if own and (role := taken.get(name_key(own), name)) != name:
            raise InputError(
                f"{flag(name)} and {flag(role)} both name {quoted(own)}. Change one of them."
            )
    if (formula := study.model.terms) is None:
        return
    label = formula.label
    if label and (label.kind != "name" or name_key(label.text) != name_key(study.data.label or "")):
        formula.source.refuse(label, "is not the --label. Give only what follows the ~.")
    taken |= dict.fromkeys(map(name_key, study.data.drop), "drop")
    for node in formula.names:
        if (role := taken.get(name_key(node.text), "start")) not in ("start", "entry"):
            remedy = (
                "Give --site-effects in its place."
                if role == "site_column"
                else "Change one of them."
            )
            formula.source.refuse(node, f"is also given to {flag(role)}. {remedy}")


def _of_the_estimates(study: Study) -> None:
    model, is_random = study.model, study.model.site_effects == "random"
    if model.impute and study.privacy.epsilon is not None:
        raise InputError("--impute needs exact sums, which --epsilon forbids. Remove one of them.")
    if study.fairness.fair and (model.impute or is_random):
        asked = "--impute" if model.impute else "--site-effects random"
        raise InputError(
            f"{asked} delivers a new model, and --fair the one that it repaired. Remove one."
        )
    if model.cluster and model.by:
        raise InputError(
            "--by takes the subgroups to be independent, and --cluster site says that they are not. Put "
            "the interaction in --formula in its place."
        )


def require_plain_random_effects(study: Study) -> None:
    further = [flag(name) for name in ("weights", "cluster", "person") if study.is_changed(name)]
    further += ["--set penalty"] * bool(study.method_settings.get("penalty"))
    if study.model.site_effects == "random" and further:
        raise InputError(
            f"--site-effects random has the standard errors of its own model, which {further[0]} would "
            "change. Remove one of them, or use --site-effects fixed."
        )
