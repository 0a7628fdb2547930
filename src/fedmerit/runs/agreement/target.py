"""Agreeing what is predicted: classes, a number, or an event with its time."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.data.agreeing import disagreements, label_notices, labels
from fedmerit.data.agreeing.features import (
    column_labels,
    column_names,
    pool_moments,
    require_one_unit,
)
from fedmerit.data.agreeing.labels import Label
from fedmerit.data.agreeing.summaries import Classes, Levels, Profiles, Summary, holders, moments_of
from fedmerit.data.agreeing.summarising import class_keys
from fedmerit.data.agreeing.units import unit_notices, unseen_unit_notices
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import read_table
from fedmerit.data.schema import (
    WILD_LIMIT,
    FollowUp,
    LabelClass,
    NumberFeature,
    Target,
    is_in_points,
)
from fedmerit.data.settings import Dialect
from fedmerit.federation.coordinator.secure_aggregation import named_once
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.queries.summaries import (
    ClassCounts,
    ClassSizes,
    NameClasses,
    NoisedSummary,
)
from fedmerit.runs.agreement.columns import extreme_notices, summarise
from fedmerit.runs.agreement.private import LESS_NOISE
from fedmerit.runs.study.settings import Study


def agree_target(
    federation: Federation, study: Study, profiles: Profiles, notices: list[Notice]
) -> tuple[Target, dict[str, Summary]]:
    """With each site's summary of the label."""
    data, least, key = study.data, federation.rule.least, name_key(study.data.label or "")
    name, columns = column_names(profiles)[key], holders(key, profiles).values()
    numeric, undecided = labels.is_numeric(columns), data.task is None and not data.positive
    if data.time is not None:
        if not data.positive and labels.is_regression(columns):
            raise InputError(
                f"The label {quoted(name)} holds many different numbers, but with --time it must say "
                "whether the event happened, as 1 and 0 do. Check that --label and --time are not swapped."
            )

        def events() -> tuple[Label, Target, LabelClass | None]:
            title = column_labels(profiles).get(name, "")
            label = replace(_counted(federation, key, name, numeric), title=title)
            return label, *label.as_events(data.positive, data.competing, least)

        of_time: list[Notice] = []
        (label, target, competing), time = federation.together(
            events, partial(_agree_time, federation, study, profiles, of_time)
        )
        notices += label_notices.eventless_notices(target, label.by_site, least)
        notices += label_notices.unnamed_outcome_notices(target, label.by_site, competing)
        notices += of_time
        target = target.model_copy(
            update={"time": time.model_copy(update={"competing": competing})}
        )
    elif federation.budget:
        return _agree_privately(federation, study, key, name)
    elif data.task == "regression" or (undecided and labels.is_regression(columns)):
        return _agree_number(federation, key, profiles, notices)
    else:
        label = _counted(federation, key, name, numeric)
        if undecided and numeric and len(label.rows) > labels.MOST_NUMERIC_CLASSES:
            return _agree_number(federation, key, profiles, notices)
        target = label.as_classes(data.task, data.positive)
        notices += label_notices.unnamed_outcome_notices(target, label.by_site)
        are_exact = not federation.totals
        notices += label_notices.class_notices(target, label.by_site, are_exact, undecided, least)
    sites = label.by_site.items()
    return target, {site: Summary(moments={}, categories={}, classes=own) for site, own in sites}


def _counted(federation: Federation, key: str, name: str, numeric: bool) -> Label:
    """The classes that each site names, and the rows of each. These are rounded if any is too small."""
    query = NameClasses(numeric=numeric, names_only=federation.totals is not None)
    common = federation.ask(federation.to_all(query), Classes)
    known = tuple(sorted({value for own in common.values() for value in own.counts}))
    rare = federation.ask(federation.to_all(query.model_copy(update={"known": known})), Classes)
    by_site = {
        s: Classes(
            counts=own.counts | rare[s].counts,
            spellings=own.spellings | rare[s].spellings,
            levels=Levels.of_all((own.levels, rare[s].levels)),
        )
        for s, own in common.items()
    }
    if federation.totals:
        federation.totals.lone[""] = named_once({site: own.counts for site, own in by_site.items()})
    values = tuple(sorted({value for own in by_site.values() for value in own.counts}))
    if not values:
        return Label(key, name, numeric, by_site, {})
    least = federation.rule.least
    sizes = ClassSizes(numeric=numeric, classes=values, shape=(len(values),), needed=least)
    large = list(compress(values, federation.poll(sizes).enough))
    rows = dict.fromkeys(values, 1)
    rows |= {value: sum(own.counts.get(value, 0) for own in by_site.values()) for value in large}
    # The rows less all the others would give a small class, so the smallest of those goes uncounted too.
    if counted := tuple(sorted(large, key=rows.__getitem__)[len(large) < len(values) :]):
        counts = ClassCounts(numeric=numeric, classes=counted, shape=(len(counted),))
        totals = federation.total(counts)
        rows.update(zip(counted, map(int, totals), strict=True))
    return Label(key, name, numeric, by_site, rows).with_bare_codes_labelled()


def _agree_number(
    federation: Federation, key: str, profiles: Profiles, notices: list[Notice]
) -> tuple[Target, dict[str, Summary]]:
    name, held = column_names(profiles)[key], holders(key, profiles)
    is_readable = any(
        column.numbers or column.dates or column.is_category for column in held.values()
    )
    if any(column.filled for column in held.values()) and not is_readable:
        raise InputError(
            f"The label {quoted(name)} is not a number in any row, so it allows no regression. Check "
            "--label, or remove --task and any --set family."
        )
    require_one_unit(name, held)
    found = summarise(federation, {key: "number"})
    mean, scale = pool_moments([found.moments[key]]) or (0.0, 0.0)
    if scale == 0:
        raise InputError(
            f"The label {quoted(name)} has one value for all but a few people (--min-count), "
            "so there is nothing to learn. Check --label."
        )
    limit = WILD_LIMIT if key in found.extreme else None
    shared: dict[str, Any] = {
        "key": key,
        "name": name,
        "mean": mean,
        "scale": scale,
        "limit": limit,
        "in_points": is_in_points(mean, max(own.unit for own in held.values())),
    }
    feature = NumberFeature(**shared, is_date=False, has_missing=False, has_wild=bool(limit))
    if federation.totals:
        notices += unseen_unit_notices(name, held)
    else:
        notices += disagreements.number_notices(feature, moments_of(key, found.own), held)
    notices += disagreements.oddity_notices([feature], found.named, found.distorted)
    notices += extreme_notices([feature], found)
    return Target(**shared, task="regression", numeric=True), found.own


def _agree_time(
    federation: Federation, study: Study, profiles: Profiles, notices: list[Notice]
) -> FollowUp:
    key = name_key(study.data.time or "")
    name = column_names(profiles)[key]
    require_one_unit(name, holders(key, profiles))
    found = summarise(federation, {key: "number"})
    mean, deviation = pool_moments([found.moments[key]]) or (0.0, 0.0)
    if deviation == 0:
        raise InputError(
            f"Column {quoted(name)} has one time for all but a few people (--min-count), so events "
            "cannot be put in order. Check --time, or leave it out and use --model glm."
        )
    notices += unit_notices(name, moments_of(key, found.own), holders(key, profiles))
    time = NumberFeature(
        key=key, name=name, is_date=False, mean=mean, scale=deviation, has_missing=False
    )
    odd = disagreements.oddity_notices([time], found.named, found.distorted)
    # Long follow-up has honest extremes, so only a code is named.
    notices += (own for own in odd if own.kind == "stand-in")
    return FollowUp(
        key=key,
        name=name,
        grid=labels.time_grid(mean, deviation, study.model.horizon),
        strata=federation.sites,
        start=study.data.start,
        entry=study.data.entry,
        is_whole=all(own.whole for own in holders(key, profiles).values()),
        horizon=study.model.horizon,
        threshold=study.evidence.threshold or 0.5,
    )


def _agree_privately(
    federation: Federation, study: Study, key: str, name: str
) -> tuple[Target, dict[str, Summary]]:
    """Sites name their common spellings of the label, and only those decide how it is read."""
    data = study.data
    no_scale = InputError(
        f"With --epsilon, the scale of {quoted(name)} and the chance level can only be guessed, so "
        "scores of a number would mislead. Give a --validation file."
    )
    if data.task == "regression":
        raise no_scale
    replies = federation.ask(federation.to_all(NoisedSummary(classes="words")), Summary)
    named = {site: found.classes.counts for site, found in replies.items() if found.classes}
    keys, numeric = _keys(sorted({cell for counts in named.values() for cell in counts}))
    if len(set(keys.values())) < 2:
        raise InputError(
            f"At this --epsilon, the sites have too few rows to name two classes of {quoted(name)}, "
            f"or it is a number. {LESS_NOISE}"
        )
    undecided = data.task is None and not data.positive
    if undecided and numeric and len(set(keys.values())) > labels.MOST_NUMERIC_CLASSES:
        raise no_scale
    classes, rows = {}, Counter[str]()
    for site, counts in named.items():
        merged: Counter[str] = Counter()
        cells = sorted(counts.keys() & keys.keys(), key=lambda cell: (counts[cell], cell))
        for cell in cells:
            merged[keys[cell]] += counts[cell]
        classes[site] = Classes(counts=merged, spellings={keys[cell]: cell for cell in cells})
        rows.update(merged)
    return Label(key, name, numeric, classes, rows).as_classes(data.task, data.positive), replies


def _keys(cells: list[str]) -> tuple[dict[str, str], bool]:
    """The class of each spelling that is not a missing value, and whether all are numbers."""
    if not cells:
        return {}, False
    column = read_table(pl.DataFrame({"label": cells}), Dialect()).columns["label"]
    readable, numeric = np.isfinite(column.numbers), column.is_numeric
    keys = class_keys(column, numeric)
    pairs = zip(cells, column.codes.tolist(), strict=True)
    return {cell: keys[code] for cell, code in pairs if readable[code] or not numeric}, numeric
