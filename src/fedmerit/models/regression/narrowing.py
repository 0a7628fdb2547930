"""Merging what too few people of the whole study have, so that an exact fit's totals show nobody."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.data.design import MISSING, RARE, DesignMatrix, level_codes
from fedmerit.data.schema import WILD_LIMIT, CategoryFeature, NumberFeature, Schema, Target
from fedmerit.federation.messages import Prepared
from fedmerit.models.family import Setup, TooFewCasesError
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.rounds import census_of
from fedmerit.models.stored import StoredSchema

_WHY = "fewer than --min-count people in the whole study would stand behind"


def narrowed(
    setup: Setup, build: Callable[..., Any]
) -> tuple[StoredSchema, dict[str, Prepared], list[Notice]]:
    """The sites are left prepared for the schema that is returned."""
    federation, first, prepared = setup.federation, setup.stored, setup.prepared
    stored, found, is_exact = first, prepared, not (federation.budget or federation.rule.is_off)
    while is_exact:
        if (
            narrower := _narrower(setup, stored, build(stored.model, stored.table, None))
        ) == stored:
            break
        stored, found = narrower, setup.prepare(narrower)
    # A gap is still filled in when its indicator is gone.
    found = {
        s: own.model_copy(update={"rows_incomplete": prepared[s].rows_incomplete})
        for s, own in found.items()
    }
    return stored, found, list(_notices(first, stored))


def _narrower(setup: Setup, stored: StoredSchema, model: Regression) -> StoredSchema:
    federation, schema = setup.federation, stored.table
    rows = "both" if setup.is_trial or setup.options.option("refit") else "training"
    # Trials fit on several splits of the same rows. With twice the people, no two differ by just a few.
    census = census_of(federation, model, rows, federation.rule.least * (1 + setup.is_trial))
    few, rare = census.few(model.design.number_columns)
    if _lacks_cases(few, rare, schema.target):
        raise TooFewCasesError(
            _too_few(
                schema.target,
                "among the training rows" if census.parts == 1 else "on each side of --holdout",
            )
        )
    if schema.target.time is None and rare.any():
        return _with(
            stored,
            target=_merged_classes(schema.target, rare, setup.options.option("task") is None),
        )
    if sites := [site for site, is_few in zip(model.design.sites, few[1:], strict=False) if is_few]:
        raise InputError(
            f"--site-effects fixed would show the rows of {listed(sites)}, with fewer than --min-count "
            "people. Leave out those sites, or that option."
        )
    if few.any():
        return _without(stored, model.design, few, is_tied=False)
    if (tied := census.twins(model.design, few)).any() or (tied := census.exceptions(few)).any():
        return _without(stored, model.design, tied, is_tied=True)
    if stored.model.folds:
        few, rare = census_of(federation, model, "folds").few()
        if few[0] or rare[schema.target.time is not None :].any():
            if stored.model.folds == 2:
                raise TooFewCasesError(
                    _too_few(schema.target, "in each half of the rows, to cross-validate")
                )
            return stored.model_copy(
                update={"model": stored.model.model_copy(update={"folds": stored.model.folds - 1})}
            )
    return stored


def _lacks_cases(few: np.ndarray, rare: np.ndarray, target: Target) -> bool:
    """A Cox model's sums single out events, and not the rest."""
    return bool(few[0] or (rare[1] if target.time else len(rare) == 2 and rare.any()))


def _too_few(target: Target, where: str) -> str:
    who = (
        "people with the event"
        if target.time
        else "people of each class"
        if target.classes
        else "people"
    )
    return (
        f"An exact fit of {quoted(target.name)} needs --min-count {who} {where}, or its sums would "
        "show their rows. Add rows, change --holdout, or lower --min-count if the sites allow it."
    )


def _with(stored: StoredSchema, **changes: object) -> StoredSchema:
    return stored.model_copy(update={"table": stored.table.model_copy(update=changes)})


def _merged_classes(target: Target, rare: np.ndarray, task_is_open: bool) -> Target:
    """The smallest rare class joins the next, or else the commonest."""
    order = sorted(
        range(len(rare)), key=lambda place: (not rare[place], target.classes[place].rows)
    )
    place, into = order[0], order[1] if rare[order[1]] else order[-1]
    small, large, classes = target.classes[place], target.classes[into], list(target.classes)
    name = f"{large.name}|{small.name}" if rare[into] else large.name
    classes[into] = large.model_copy(
        update={"name": name, "keys": large.keys + small.keys, "rows": large.rows + small.rows}
    )
    del classes[place]
    task = "binary" if len(classes) == 2 and task_is_open else target.task
    return target.model_copy(update={"classes": tuple(classes), "task": task})


def _without(
    stored: StoredSchema, design: DesignMatrix, flagged: np.ndarray, is_tied: bool
) -> StoredSchema:
    """A column that `is_tied` to others for all but a few people goes, as they say the same."""
    blocks = {(block.kind, block.key): flagged[block.columns] for block in design.blocks}
    numbers, categories = [], []
    for number in stored.table.numbers:
        if blocks["number", number.key].any():
            if is_tied or number.limit:
                continue
            number = number.model_copy(update={"limit": WILD_LIMIT})
        is_lone = blocks.get(("indicator", number.key), np.zeros(0)).any()
        numbers.append(number.model_copy(update={"has_missing": False}) if is_lone else number)
    for category in stored.table.categories:
        codes = set(np.array(level_codes(category))[blocks["category", category.key]].tolist())
        if (merged := _merged_levels(category, codes)).categories and merged.codes_seen > 1:
            categories.append(merged)
    if not numbers and not categories:
        raise InputError(
            f"No column is left to learn from: {_WHY} each. Add rows, or lower --min-count."
        )
    return _with(stored, numbers=tuple(numbers), categories=tuple(categories))


def _merged_levels(feature: CategoryFeature, codes: set[int]) -> CategoryFeature:
    """Named levels join the rare ones. If those or the gaps are still too few, they join the commonest."""
    gap, kept = (
        len(feature.categories),
        [c for c in range(len(feature.categories)) if c not in codes],
    )
    is_fed = len(kept) < gap
    if not codes or not kept:
        return feature.model_copy(update={"categories": feature.categories * bool(kept)})
    has_rare = is_fed or (feature.has_rare and gap + 1 not in codes)
    has_missing = feature.has_missing and gap not in codes
    return feature.model_copy(
        update={
            "categories": tuple(feature.categories[code] for code in kept),
            "spellings": tuple(feature.spellings[code] for code in kept if feature.spellings),
            "commonest": kept.index(feature.commonest) if feature.commonest in kept else 0,
            "has_missing": has_missing,
            "has_rare": has_rare,
            "merges": feature.merges
            or has_missing != feature.has_missing
            or (feature.has_rare and not has_rare),
        }
    )


def _notices(first: StoredSchema, last: StoredSchema) -> Iterator[Notice]:
    now = {feature.key: feature for feature in last.table.features}
    for before in first.table.features:
        if change := _change(before, now.get(before.key)):
            detail = (
                f"Column {quoted(before.name)}: {change}, as {_WHY} the sums. The fit is exact for "
                "the columns so changed."
            )
            yield Notice(kind="merged-inputs", column=before.name, detail=detail)
    yield from _class_notices(first.table, last.table)
    if last.model.folds != first.model.folds:
        detail = (
            f"Scores are cross-validated in {last.model.folds} folds, as {_WHY} a class in more."
        )
        yield Notice(kind="fewer-folds", detail=detail, caution=False)


def _change(
    before: NumberFeature | CategoryFeature, after: NumberFeature | CategoryFeature | None
) -> str:
    if after is None:
        return "it is left out"
    if isinstance(before, NumberFeature) and isinstance(after, NumberFeature):
        changes = (
            [f"it is cut off at {WILD_LIMIT:g} standard deviations"]
            if after.limit != before.limit
            else []
        )
        changes += (
            ["its missing values count as its mean, with no term of their own"]
            if after.has_missing != before.has_missing
            else []
        )
        return ", and ".join(changes)
    assert isinstance(before, CategoryFeature) and isinstance(after, CategoryFeature)
    names = dict(zip(before.categories, before.spellings or before.categories, strict=True))
    gone, common = (
        [names[key] for key in names if key not in after.categories],
        names[after.categories[after.commonest]],
    )
    to_rare = gone if after.has_rare else []
    to_common = [] if after.has_rare else gone + ([RARE] if before.has_rare else [])
    to_common += [MISSING] if before.has_missing and not after.has_missing else []
    pairs = (to_rare, RARE), (to_common, common)
    return ", and ".join(
        f"{listed(own, 8)} count{'s' * (len(own) == 1)} as {quoted(into)}"
        for own, into in pairs
        if own
    )


def _class_notices(first: Schema, last: Schema) -> Iterator[Notice]:
    for group in last.target.classes:
        parts = [
            own.name
            for own in first.target.classes
            if {*own.keys} <= {*group.keys} and own.name != group.name
        ]
        if parts:
            detail = (
                f"The label {quoted(last.target.name)}: {listed(parts)} count{'s' * (len(parts) == 1)} as "
                f"{quoted(group.name)}, as {_WHY} the sums. To leave those rows out, name them "
                "with --missing."
            )
            yield Notice(kind="merged-classes", column=last.target.name, detail=detail)
