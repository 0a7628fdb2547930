"""The exchanges before training: describe, summarise, agree one schema, prepare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.data import stops
from fedmerit.data.agreeing import disagreements
from fedmerit.data.agreeing.features import agree_kinds, column_names
from fedmerit.data.agreeing.summaries import (
    Profile,
    Profiles,
    Statistics,
    Summary,
    holders,
    shared_statistics,
)
from fedmerit.data.agreeing.units import unseen_unit_notices
from fedmerit.data.design import SITE, SITE_IF_TAKEN
from fedmerit.data.harmonising import name_key
from fedmerit.data.schema import (
    CategoryFeature,
    Grouping,
    Input,
    NumberFeature,
    Schema,
    Target,
)
from fedmerit.data.settings import time_columns
from fedmerit.fairness.outcomes import outcomes_compared
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Prepared, Trial
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.models.registry import FAMILIES
from fedmerit.models.regression.narrowing import FOLDS
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Twins
from fedmerit.runs.agreement import private, selecting
from fedmerit.runs.agreement.columns import extreme_notices, source_notices, summarise
from fedmerit.runs.agreement.groupings import agree_groupings
from fedmerit.runs.agreement.notices import (
    leak_rows,
    person_notices,
    shared_columns,
    validation_notices,
    value_notices,
)
from fedmerit.runs.agreement.target import agree_target
from fedmerit.runs.study.columns import selection_of, uses_of
from fedmerit.runs.study.settings import Study
from fedmerit.valuation.advice import find_twins, variety

_NOT_COMPARED = Notice(
    kind="not-compared",
    detail="To protect the sites, no one checked their columns for units, spelling, copies or leaks.",
)


@dataclass
class Agreement:
    """`examples` are the shape of a dataset's inputs, and whether they are integers."""

    features: tuple[Input, ...]
    target: Target | None
    notices: list[Notice]
    examples: tuple[tuple[int, ...] | None, bool]
    variety: dict[str, float] = field(default_factory=dict)
    twins: tuple[Twins, ...] = ()
    statistics: dict[str, Statistics] | None = None
    groupings: tuple[Grouping, ...] = ()

    @property
    def schema(self) -> Schema:
        if self.target is None:
            raise InputError("Name the column to predict with --label.")
        return Schema(
            numbers=tuple(f for f in self.features if isinstance(f, NumberFeature)),
            categories=tuple(f for f in self.features if isinstance(f, CategoryFeature)),
            target=self.target,
            example_shape=self.examples[0],
            example_is_integer=self.examples[1],
            groupings=self.groupings,
        )


def describe(federation: Federation, study: Study) -> dict[str, Profile]:
    sites = [*federation.sites, COORDINATOR] if federation.has_validator else federation.sites
    asked = study.data.model_dump(include={"label", "min_count", "person", "time"})
    asked["selection"], known = selection_of(study), {*sites, "validation"}
    dialects = {site: study.reading.dialect(site or "validation", known) for site in sites}
    found = federation.described({s: Describe(dialect=own, **asked) for s, own in dialects.items()})
    selecting.require_named_columns(study, found)
    return found


def agree(federation: Federation, study: Study, described: Profiles) -> Agreement:
    if federation.budget and federation.has_validator:
        return _agree_publicly(federation, study, described)
    data, profiles = study.data, {site: described[site] for site in federation.sites}
    if federation.budget:
        profiles = private.surveyed(federation, federation.budget, study, profiles)
    names, examples = column_names(profiles), _agree_examples(study, described)
    uses, references = uses_of(study), _referenced_inputs(study, names)
    drop = [*uses.drop, *filter(None, [data.time])]
    kinds, left_out = agree_kinds(
        profiles, data.label, drop, uses.numeric, uses.categorical, uses.keep, references
    )
    notices = list(person_notices(study, profiles, described.get(COORDINATOR)))
    notices += disagreements.file_notices(profiles, one_file=data.site_column is not None)
    notices += selecting.filter_notices(profiles)
    notices += selecting.unmatched_notices(study, profiles)
    are_seen = study.privacy.epsilon is None
    unseen = filter(None, (data.person, data.site_column, *time_columns(data.time)))
    notices += disagreements.missing_notices(study.reading, described, are_seen, unseen)

    def agree_label() -> tuple[Target | None, dict[str, Summary]]:
        target, own = None, dict[str, Summary]()
        if data.label is not None:
            target, own = agree_target(federation, study, profiles, notices)
        notices.extend(selecting.untimed_notices(study, described, target))
        notices.extend(selecting.time_column_notices(study, profiles))
        return target, own

    if federation.totals:
        target, of_label = agree_label()
        kinds = shared_columns(study, kinds, profiles, left_out)
        found = summarise(federation, kinds, tames=True)
    else:
        of_inputs = partial(summarise, federation, kinds, tames=True)
        (target, of_label), found = federation.together(agree_label, of_inputs)
    sizes = {site: profile.rows for site, profile in profiles.items()}
    rows, noised = sum(sizes.values()), federation.budget is not None
    numbers, categories, unusable = found.features(kinds, names, rows, study.family.clips, noised)
    derived = set(map(name_key, study.model.derived))
    numbers = tuple(_as_written(own, profiles, own.key in derived) for own in numbers)
    features: tuple[Input, ...] = (*numbers, *categories)
    if not features and examples[0] is None:
        reasons = " ".join(notice.detail for notice in [*left_out, *unusable][:8])
        remedy = f" {private.LESS_NOISE}" if noised and unusable else ""
        raise InputError(
            f"No column is left to learn from. {reasons or 'Add one, or give fewer to --drop.'}{remedy}"
        )
    plain = [own for own in features if own.key not in derived]
    notices += [
        *left_out,
        *unusable,
        *disagreements.oddity_notices(plain, found.named, found.distorted),
    ]
    notices += extreme_notices(numbers, found)
    notices += source_notices(federation, profiles, {*map(name_key, uses.sources)} - kinds.keys())
    agreed = Agreement(features, target, notices, examples)
    if _protection(federation):
        notices.append(_NOT_COMPARED)
        notices += (
            n for own in numbers for n in unseen_unit_notices(own.name, holders(own.key, profiles))
        )
    else:
        summaries = dict(found.own)
        if federation.has_validator:
            reply = federation.ask({COORDINATOR: Summarise(kinds=kinds)}, Summary)
            summaries["(validation)"] = reply[COORDINATOR]
        notices += disagreements.column_notices(features, summaries, profiles, data.min_count)
        if features:
            own = {site: found.own[site] for site in profiles}
            agreed.twins = tuple(find_twins(own, sizes, features))
            agreed.variety = {site: variety(summary, features) for site, summary in own.items()}
    if federation.has_validator:
        notices += validation_notices(described[COORDINATOR], features)
    if study.fairness.sensitive:
        if target is not None:
            outcomes_compared(target, study.fairness.favourable)
        agreed.groupings = agree_groupings(federation, study, described, notices)
    if federation.totals:
        used = {"", *kinds, *(grouping.key for grouping in agreed.groupings)}
        notices += value_notices(federation.totals.lone, names | {"": data.label or ""}, used)
    if study.contribution.advice and target is not None:
        schema = agreed.schema
        agreed.statistics = {
            s: shared_statistics(profiles[s], found.own[s], of_label[s], schema, data.min_count)
            for s in _opted_in(study, profiles, notices)
        }
    agreed.notices = stops.accepted(notices, data.accept)
    return agreed


def _as_written(number: NumberFeature, profiles: Profiles, is_derived: bool) -> NumberFeature:
    columns = holders(number.key, profiles).values()
    units = ["", *(column.unit for column in columns if column.unit)]
    # One site's yes and no beside another's measurements must still take numbers.
    in_words = any(c.in_words for c in columns) and all(c.distinct_numbers <= 2 for c in columns)
    return number.in_unit(units[-1]).model_copy(
        update={"in_words": in_words, "is_derived": is_derived}
    )


def _referenced_inputs(study: Study, names: Mapping[str, str]) -> list[str]:
    """--reference may also name the label, or the sites' own intercepts."""
    others = {name_key(study.data.label or "")}
    if study.model.site_effects == "fixed":
        others |= set(map(name_key, (study.data.site_column or SITE, SITE_IF_TAKEN))) - names.keys()
    return [column for column in study.model.references if name_key(column) not in others]


def _protection(federation: Federation) -> Literal["noise", "masks"] | None:
    if federation.budget:
        return "noise"
    return "masks" if federation.totals else None


def _agree_publicly(federation: Federation, study: Study, described: Profiles) -> Agreement:
    """From the coordinator's own file, which costs the sites no privacy."""
    agreed = agree(federation.public_view(), study, described)
    for site in federation.sites:
        if absent := [f.name for f in agreed.features if f.key not in described[site].columns]:
            detail = f"Site {quoted(site)} lacks the columns {listed(absent)}; they count as missing there."
            agreed.notices.append(Notice(kind="absent-column", site=site, detail=detail))
    agreed.notices.append(_NOT_COMPARED)
    return replace(agreed, variety={}, twins=())


def _opted_in(study: Study, profiles: Profiles, notices: list[Notice]) -> list[str]:
    named = set(study.contribution.advice)
    for site in named - {"all", *profiles}:
        hint = suggestion(site, ["all", *profiles])
        raise InputError(f"--advice names no site: {quoted(site)}. {hint}")
    asked = [site for site in profiles if site in named or "all" in named]
    if declined := [site for site in asked if not profiles[site].shares_statistics]:
        detail = f"By their policy, {listed(declined)} share no statistics, and so get no advice."
        notices.append(Notice(kind="no-advice", detail=detail, caution=False))
    return [site for site in asked if site not in declined]


def model_spec(study: Study, sites: Sequence[str], has_validation: bool) -> ModelSpec:
    cross_validated = not (study.data.holdout or has_validation)
    spec = study.model_spec.model_copy(update={"folds": FOLDS if cross_validated else 0})
    return study.family.spec(spec, study, sites)


def stored_schema(federation: Federation, study: Study, schema: Schema) -> StoredSchema:
    spec = model_spec(study, federation.sites, federation.has_validator)
    # With a time, the threshold is a risk, and its follow-up holds it.
    threshold = None if schema.target.time else study.evidence.threshold
    target = schema.target.model_copy(update={"threshold": threshold})
    return StoredSchema(table=schema.model_copy(update={"target": target}), model=spec)


def prepare(
    federation: Federation,
    study: Study,
    stored: StoredSchema,
    trial: Trial | None = None,
    every_row: bool = False,
) -> dict[str, Prepared]:
    holdouts = dict.fromkeys(federation.sites, study.data.holdout)
    if federation.has_validator:
        holdouts = dict.fromkeys(federation.sites, 0.0) | {COORDINATOR: 1.0}
    requests = {
        site: Prepare(
            agreed=stored.table,
            model=stored.model,
            holdout=holdout,
            seed=study.training.seed,
            as_peer=study.training.among_peers,
            trial=trial,
            every_row=every_row,
            leak_rows=leak_rows(len(holdouts)),
            complete_cases=study.data.complete_cases,
            protection=None if site == COORDINATOR else _protection(federation),
        )
        for site, holdout in holdouts.items()
    }
    prepared = federation.ask(requests, Prepared)
    return federation.totals.with_holder(prepared) if federation.totals else prepared


def _agree_examples(study: Study, profiles: Profiles) -> tuple[tuple[int, ...] | None, bool]:
    """The one shape and type of the sites' datasets, or None for tables."""
    forms = {(p.example_shape, p.example_is_integer): site for site, p in profiles.items()}
    if len(forms) > 1:
        found = "; ".join(
            f"{quoted(site or 'validation')} has {shape or 'a table'}{' of integers' if whole else ''}"
            for (shape, whole), site in forms.items()
        )
        raise InputError(f"The sites' inputs differ: {found}. Give every site the same kind.")
    (form,) = forms
    if form[0] is not None and study.model.name in FAMILIES:
        raise InputError("A dataset needs a PyTorch module. Give its factory as `model`.")
    for kind in ("feature-noise", "category-noise") if form[0] is not None else ():
        if any(f"={kind}" in entry for entry in study.simulation.plant):
            raise InputError(f"{kind} applies to tables. Add the noise to the dataset itself.")
    return form
