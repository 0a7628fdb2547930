"""The exchanges before training: describe, summarise, agree one schema, prepare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.data import disagreements, labels
from fedmerit.data.design import SITE, SITE_IF_TAKEN
from fedmerit.data.disagreements import oddity_notices
from fedmerit.data.follow_up import untimed_notices
from fedmerit.data.kinds import agree_kinds, column_names, require_one_unit
from fedmerit.data.labels import class_notices
from fedmerit.data.pooling import pool_moments
from fedmerit.data.schema import (
    WILD_LIMIT,
    CategoryFeature,
    Grouping,
    NumberFeature,
    Schema,
    Target,
)
from fedmerit.data.shared_statistics import Statistics, shared_statistics
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import Profile, Summary
from fedmerit.fairness.outcomes import outcomes_compared
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Prepared, Trial
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.models.registry import FAMILIES
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Twins
from fedmerit.runs.agreement import private
from fedmerit.runs.agreement.columns import (
    agree_survival,
    as_summaries,
    count_classes,
    extreme_notices,
    summarise,
)
from fedmerit.runs.agreement.groupings import agree_groupings
from fedmerit.runs.agreement.notices import (
    column_notices,
    leak_rows,
    person_notices,
    shared_columns,
    validation_notices,
    value_notices,
)
from fedmerit.runs.agreement.private import LESS_NOISE
from fedmerit.runs.study.settings import Study
from fedmerit.valuation.advice import find_twins, variety

_FOLDS = 5
_NOT_COMPARED = Notice(
    kind="not-compared",
    detail="To protect the sites, no one checked their columns for units, spelling, copies or leaks.",
)


@dataclass(frozen=True)
class Agreement:
    numbers: tuple[NumberFeature, ...]
    categories: tuple[CategoryFeature, ...]
    target: Target | None
    notices: list[Notice]
    example_shape: tuple[int, ...] | None
    example_is_integer: bool
    variety: dict[str, float] = field(default_factory=dict)
    twins: tuple[Twins, ...] = ()
    statistics: dict[str, Statistics] | None = None
    groupings: tuple[Grouping, ...] = ()

    @property
    def features(self) -> tuple[NumberFeature | CategoryFeature, ...]:
        return (*self.numbers, *self.categories)

    @property
    def schema(self) -> Schema:
        if self.target is None:
            raise InputError("Name the column to predict with --label.")
        return Schema(
            numbers=self.numbers,
            categories=self.categories,
            target=self.target,
            example_shape=self.example_shape,
            example_is_integer=self.example_is_integer,
            groupings=self.groupings,
        )


def describe(federation: Federation, study: Study) -> dict[str, Profile]:
    holders = [*federation.sites, *[COORDINATOR] * federation.has_validator]
    requests = {
        site: Describe(
            label=study.data.label,
            dialect=study.reading.dialect(site or "validation"),
            min_count=study.data.min_count,
            person=study.data.person,
            time=study.data.time,
        )
        for site in holders
    }
    return federation.described(requests)


def agree(federation: Federation, study: Study, described: Mapping[str, Profile]) -> Agreement:
    if federation.budget and federation.has_validator:
        return _agree_publicly(federation, study, described)
    profiles = {site: described[site] for site in federation.sites}
    if federation.budget:
        profiles = private.surveyed(federation, federation.budget, study, profiles)
    names = column_names(profiles)
    shape, is_integer = _agree_examples(study, described)
    kinds, left_out = agree_kinds(
        profiles,
        study.data.label,
        [name for name in study.data.drop if name_key(name) != name_key(study.data.person or "")]
        + [*filter(None, [study.data.time])],
        study.data.numeric,
        study.data.categorical,
        study.data.keep,
        _referenced_inputs(study, names),
    )
    notices = list(person_notices(study, profiles, described.get(COORDINATOR)))
    notices += disagreements.file_notices(profiles, one_file=study.data.site_column is not None)
    notices += untimed_notices(study.data.time or "", described)
    notices += disagreements.missing_notices(study.reading.missing, profiles)
    target, of_label = (
        (None, {})
        if study.data.label is None
        else agree_target(federation, study, profiles, notices)
    )
    if federation.totals:
        kinds = shared_columns(study, kinds, profiles, left_out)
    found = summarise(federation, kinds, tames=True)
    rows, noised = sum(profile.rows for profile in profiles.values()), federation.budget is not None
    numbers, categories, unusable = found.features(kinds, names, rows, study.family.clips, noised)
    if not numbers and not categories and shape is None:
        reasons = " ".join(notice.detail for notice in [*left_out, *unusable][:8])
        remedy = f" {LESS_NOISE}" if noised and unusable else ""
        raise InputError(
            f"No column is left to learn from. {reasons or 'Add one, or --drop less.'}{remedy}"
        )
    summaries = dict(found.own)
    notices += [*left_out, *unusable, *oddity_notices((*numbers, *categories), found.named)]
    notices += extreme_notices(numbers, found)
    units = {key: c.unit for p in profiles.values() for key, c in p.columns.items() if c.unit}
    worded = {key for p in profiles.values() for key, c in p.columns.items() if c.in_words}
    # One site's yes and no beside another's measurements must still take numbers.
    worded -= {
        key for p in profiles.values() for key, c in p.columns.items() if c.distinct_numbers > 2
    }
    numbers = tuple(
        f.model_copy(update={"unit": units.get(f.key, ""), "in_words": f.key in worded})
        for f in numbers
    )
    agreed, compares = (
        Agreement(numbers, categories, target, notices, shape, is_integer),
        _is_exact(federation),
    )
    if federation.has_validator and compares:
        request = Summarise(kinds=kinds)
        summaries["(validation)"] = federation.ask({COORDINATOR: request}, Summary)[COORDINATOR]
    notices += (
        column_notices(numbers, categories, summaries, profiles, study.data.min_count)
        if compares
        else [_NOT_COMPARED]
    )
    if federation.has_validator:
        notices += validation_notices(described, {f.key: f.name for f in agreed.features})
    if study.fairness.sensitive:
        if target is not None:
            outcomes_compared(target, study.fairness.favourable)
        agreed = replace(agreed, groupings=agree_groupings(federation, study, described, notices))
    if federation.totals:
        used = {"", *kinds, *(grouping.key for grouping in agreed.groupings)}
        titles = names | {"": study.data.label or ""}
        notices += value_notices(federation.totals.lone, titles, used)
    if agreed.features and compares:
        of_sites = {site: summaries[site] for site in profiles}
        twins = find_twins(
            of_sites, {site: found.rows for site, found in profiles.items()}, agreed.features
        )
        spreads = {site: variety(summary, agreed.features) for site, summary in of_sites.items()}
        agreed = replace(agreed, variety=spreads, twins=tuple(twins))
    if not study.contribution.advice or target is None:
        return agreed
    statistics = {
        site: shared_statistics(
            profiles[site],
            summaries[site],
            of_label[site],
            agreed.features,
            target,
            study.data.min_count,
        )
        for site in _opted_in(study, profiles, notices)
    }
    return replace(agreed, statistics=statistics)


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


def _is_exact(federation: Federation) -> bool:
    """Whether each site's own summaries are known, without noise."""
    return _protection(federation) is None


def _agree_publicly(
    federation: Federation, study: Study, described: Mapping[str, Profile]
) -> Agreement:
    """From the coordinator's own file, which costs the sites no privacy."""
    agreed = agree(federation.public_view(), study, described)
    for site in federation.sites:
        if absent := [
            feature.name
            for feature in agreed.features
            if feature.key not in described[site].columns
        ]:
            detail = f"Site {quoted(site)} lacks the columns {listed(absent)}; they count as missing there."
            agreed.notices.append(Notice(kind="absent-column", site=site, detail=detail))
    agreed.notices.append(_NOT_COMPARED)
    return replace(agreed, variety={}, twins=())


def _opted_in(study: Study, profiles: Mapping[str, Profile], notices: list[Notice]) -> list[str]:
    for site in set(study.contribution.advice) - {"all", *profiles}:
        raise InputError(
            f"--advice names no site: {quoted(site)}. {suggestion(site, ['all', *profiles])}"
        )
    asked = [
        site
        for site in profiles
        if site in study.contribution.advice or "all" in study.contribution.advice
    ]
    if declined := [site for site in asked if not profiles[site].shares_statistics]:
        detail = f"By their policy, {listed(declined)} share no statistics, and so get no advice."
        notices.append(Notice(kind="no-advice", detail=detail, caution=False))
    return [site for site in asked if site not in declined]


def model_spec(study: Study, sites: Sequence[str], has_validation: bool) -> ModelSpec:
    cross_validated = not (study.data.holdout or has_validation)
    spec = study.model_spec.model_copy(update={"folds": _FOLDS * cross_validated})
    return study.family.spec(spec, study, sites)


def stored_schema(federation: Federation, study: Study, schema: Schema) -> StoredSchema:
    spec = model_spec(study, federation.sites, federation.has_validator)
    # A Cox model has its threshold in its intercept.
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
    holdouts = dict.fromkeys(
        federation.sites, 0.0 if federation.has_validator else study.data.holdout
    )
    if federation.has_validator:
        holdouts[COORDINATOR] = 1.0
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


def _agree_examples(
    study: Study, profiles: Mapping[str, Profile]
) -> tuple[tuple[int, ...] | None, bool]:
    """The one shape and type of the sites' datasets, or None for tables."""
    forms = {(p.example_shape, p.example_is_integer): site for site, p in profiles.items()}
    if len(forms) > 1:
        found = "; ".join(
            f"{quoted(site or 'validation')} has {shape or 'a table'}{' of integers' * whole}"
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


def agree_target(
    federation: Federation, study: Study, profiles: Mapping[str, Profile], notices: list[Notice]
) -> tuple[Target, dict[str, Summary]]:
    if study.data.time is not None:
        return agree_survival(federation, study, profiles, notices)
    key = name_key(study.data.label or "")
    held = {site: profile.columns[key] for site, profile in profiles.items()}
    name, columns = column_names(profiles)[key], list(held.values())
    if federation.budget:
        return private.agree_target(federation, study, key, name)
    undecided = study.data.task is None and not study.data.positive
    if study.data.task != "regression" and not (undecided and labels.is_regression(columns)):
        numeric = labels.is_numeric(columns)
        classes, totals = count_classes(federation, numeric)
        if not (undecided and numeric and len(totals) > labels.MOST_NUMERIC_CLASSES):
            target = labels.agree_classes(
                key, name, numeric, classes, study.data.task, study.data.positive
            )
            target = labels.with_rows(target, totals)
            least = federation.rule.least
            notices += class_notices(target, classes, _is_exact(federation), undecided, least)
            return target, as_summaries(classes)
    if any(c.filled for c in columns) and not any(c.numbers or c.dates for c in columns):
        raise InputError(
            f"The label {quoted(name)} is not a number in any row, so it allows no regression. Check "
            "--label, or remove --task and any --set family."
        )
    require_one_unit(name, held)
    found = summarise(federation, {key: "number"})
    mean, scale = pool_moments([found.moments[key]]) or (0.0, 0.0)
    if scale == 0:
        raise InputError(
            f"The label {quoted(name)} has one value for all but fewer than --min-count people, "
            "so there is nothing to learn. Check --label."
        )
    is_cut = key in found.extreme
    as_feature = NumberFeature(
        key=key,
        name=name,
        is_date=False,
        mean=mean,
        scale=scale,
        has_missing=False,
        has_wild=is_cut,
        limit=WILD_LIMIT if is_cut else None,
    )
    if _is_exact(federation):
        notices += disagreements.number_notices(
            as_feature, {s: own.moments[key] for s, own in found.own.items()}
        )
    notices += [*oddity_notices([as_feature], found.named), *extreme_notices([as_feature], found)]
    target = Target(
        key=key,
        name=name,
        task="regression",
        numeric=True,
        mean=mean,
        scale=scale,
        limit=as_feature.limit,
    )
    return target, found.own
