"""Merging what too few people of the whole study have, so that an exact fit's totals show nobody."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, Literal, cast

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.core.options import Options
from fedmerit.data.agreeing.outcome import outcome_of
from fedmerit.data.design import DesignMatrix, level_codes
from fedmerit.data.schema import MISSING, RARE, WILD_LIMIT, CategoryFeature, NumberFeature, Target
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.census.queries import Census, OwnColumns, Summed, classes_shown
from fedmerit.models.family import Setup, TooFewCasesError
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.solver import Withheld
from fedmerit.models.stored import StoredSchema

_WHY = "too few people (--min-count) in the whole study would stand behind"
NO_OWN_SUMS = (
    "needs each site's own sums, and some site has too few people (--min-count) of one class, or "
    "in all"
)


FOLDS = 5
Parts = Literal["training", "both", "all", "folds"]


def fits_every_row(options: Options) -> bool:
    """Whether the delivered fit takes in the held-out rows too. A mitigation holds for one model only."""
    return options.option("epsilon") is None and not options.option("fair")


def census_of(
    federation: Federation, model: Regression, rows: Parts, least: int | None = None
) -> Census:
    summed = Summed(rows=rows, within_site=model.is_within_site)
    parts = {"both": 2, "folds": model.fits - 1}.get(rows, 1)
    return Census(federation, summed, parts, model.design.width, len(model.target.classes), least)


def own_withheld(federation: Federation, model: Regression) -> tuple[int, ...] | None:
    """The columns that sites' own sums leave out, or None if some site can give none.

    All leave out the same, since the total less the others would show whatever one alone withheld.
    """
    if federation.rule.is_off:
        return ()
    shape, least = (1 + model.design.width,), federation.rule.least
    query = OwnColumns(summed=Summed(rows="folds"), shape=shape, needed=least)
    is_unable, *withheld = federation.poll(query).anyone
    return None if is_unable else tuple(np.flatnonzero(withheld).tolist())


def withheld_apart(
    federation: Federation, model: Regression, groups: Iterable[Sequence[str]], rows: Parts
) -> Withheld:
    """So that the sums of each group of sites are safe by themselves, in each part of their `rows`."""
    found, kinds = np.zeros((2, model.design.width), bool), [rows, *["folds"] * (model.fits > 1)]
    for sites, (place, parts) in product(filter(None, groups), enumerate(kinds)):
        census = census_of(federation.among(sites), model, cast(Parts, parts))
        if is_too_few(census, model):
            raise TooFewCasesError(f"its sums would show fewer than --min-count {model.cases}")
        found[place] |= census.withheld(model.design)[0]
    found[1, : 1 + len(model.design.sites)] = False
    return Withheld(
        folds=tuple(np.flatnonzero(found[1]).tolist()), merged=to_merge(model.design, found[0])
    )


def is_too_few(census: Census, model: Regression) -> bool:
    """Whether some part has a few people in all, or in a class."""
    few, rare = census.few()
    return bool(few[0] or rare[classes_shown(model.target)].any())


def to_merge(design: DesignMatrix, withheld: np.ndarray) -> tuple[int, ...]:
    """The commonest level takes the others in."""
    staying = {
        *range(1 + len(design.sites)),
        *(commonest for _, commonest in design.commonest_levels),
    }
    return tuple(column for column in np.flatnonzero(withheld).tolist() if column not in staying)


def prepare_anew(setup: Setup, stored: StoredSchema, build: Callable[..., Any]) -> None:
    # A missing value is still filled in when its indicator is gone.
    setup.prepared = {
        site: own.model_copy(update={"rows_incomplete": setup.prepared[site].rows_incomplete})
        for site, own in setup.prepare(stored).items()
    }
    setup.stored, setup.model = stored, build(stored.model, stored.table, None)


def narrow(setup: Setup, build: Callable[..., Any]) -> Regression:
    """Leave the setup, and the sites, with a schema whose totals are safe. Returns its model."""
    if not setup.federation.budget and _needs_folds(setup):
        spec = setup.stored.model.model_copy(update={"folds": FOLDS})
        prepare_anew(setup, setup.stored.model_copy(update={"model": spec}), build)
    first, is_exact = setup.stored, not (setup.federation.budget or setup.federation.rule.is_off)
    while is_exact and (stored := _narrower(setup)) != setup.stored:
        prepare_anew(setup, stored, build)
    setup.notices += _notices(first, setup.stored)
    return cast(Regression, setup.model)


def _needs_folds(setup: Setup) -> bool:
    """Whether cross-validation must take the place of the held-out rows, for a fit on every row."""
    model, options, federation = cast(Regression, setup.model), setup.options, setup.federation
    if model.fits > 1 or setup.is_trial or federation.has_validator:
        return False
    if not fits_every_row(options):
        return not options.option("holdout_after")
    if federation.rule.is_off or not is_too_few(census_of(federation, model, "both"), model):
        return False
    if options.option("holdout_after"):
        raise _too_few(model, "on each side of --holdout-after")
    detail = f"Scores are cross-validated, as {_WHY} a class among the held-out rows or the others."
    setup.notices.append(Notice(kind="cross-validated", detail=detail, caution=False))
    return True


def _narrower(setup: Setup) -> StoredSchema:
    federation, stored, model = setup.federation, setup.stored, cast(Regression, setup.model)
    design, shown = model.design, classes_shown(model.target)
    parts: Parts = (
        "both" if setup.is_trial else "all" if fits_every_row(setup.options) else "training"
    )
    # Trials fit on several splits of the same rows. With twice the people, no two differ by just a few.
    least = federation.rule.least * (2 if setup.is_trial else 1)
    census = census_of(federation, model, parts, least)
    few, rare = census.few(design.number_columns)
    if few[0] or (len(rare) == 2 and rare[shown].any()):
        raise _too_few(
            model, "on each side of --holdout" if setup.is_trial else "among the rows fitted"
        )
    if rare[shown].any():
        task_is_open = setup.options.option("task") is None
        return _with(stored, target=_merged_classes(model.target, rare, task_is_open))
    if sites := [site for site, is_few in zip(design.sites, few[1:], strict=False) if is_few]:
        raise InputError(
            f"--site-effects fixed would show the rows of {listed(sites)}, with fewer than --min-count "
            "people. Leave out those sites, or that option."
        )
    if few.any():
        return _without(stored, design, few, is_tied=False)
    if (tied := census.twins(design, few)).any() or (tied := census.exceptions(few)).any():
        return _without(stored, design, tied, is_tied=True)
    if folds := stored.model.folds:
        few, rare = census_of(federation, model, "folds").few()
        if few[0] or rare[shown].any():
            if folds == 2:
                raise _too_few(model, "in each half of the rows, to cross-validate")
            fewer = stored.model.model_copy(update={"folds": folds - 1})
            return stored.model_copy(update={"model": fewer})
    return stored


def _too_few(model: Regression, where: str) -> TooFewCasesError:
    return TooFewCasesError(
        f"An exact fit of {quoted(model.target.name)} needs --min-count {model.cases} {where}, or its sums "
        "would show their rows. Add rows, change --holdout, or lower --min-count if the sites allow it."
    )


def _with(stored: StoredSchema, **changes: object) -> StoredSchema:
    return stored.model_copy(update={"table": stored.table.model_copy(update=changes)})


def _merged_classes(target: Target, rare: np.ndarray, task_is_open: bool) -> Target:
    """The smallest rare class joins the next, or else the commonest."""
    order = sorted(range(len(rare)), key=lambda own: (not rare[own], target.classes[own].rows))
    place, into = order[0], order[1] if rare[order[1]] else order[-1]
    small, large, classes = target.classes[place], target.classes[into], list(target.classes)
    name = f"{large.name}|{small.name}" if rare[into] else large.name
    joined = {"name": name, "keys": large.keys + small.keys, "rows": large.rows + small.rows}
    classes[into] = large.model_copy(update=joined)
    del classes[place]
    task = "binary" if len(classes) == 2 and task_is_open else target.task
    if task == "binary":
        outcome = outcome_of(target.name, {own.keys[0]: own.name for own in classes}, {})
        classes.sort(key=lambda own: own.keys[0] == outcome)
    return target.model_copy(update={"classes": tuple(classes), "task": task})


def _without(
    stored: StoredSchema, design: DesignMatrix, flagged: np.ndarray, is_tied: bool
) -> StoredSchema:
    """A column that `is_tied` to others for all but a few people goes, as they say the same."""
    blocks = {(block.kind, block.key): flagged[block.columns] for block in design.blocks}
    numbers, categories = [], []
    for number in stored.table.numbers:
        if blocks["number", number.key].any():
            if is_tied or number.limit or number.factors:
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
    """Named levels join the rare ones. If those or the missing are too few, they join the commonest."""
    missing = len(feature.categories)
    kept = [code for code in range(missing) if code not in codes]
    if not codes or not kept:
        return feature if kept else feature.model_copy(update={"categories": ()})
    has_rare = len(kept) < missing or (feature.has_rare and missing + 1 not in codes)
    has_missing = feature.has_missing and missing not in codes
    loses_level = has_missing != feature.has_missing or (feature.has_rare and not has_rare)
    return feature.model_copy(
        update={
            "categories": tuple(feature.categories[code] for code in kept),
            "spellings": tuple(feature.spellings[code] for code in kept if feature.spellings),
            "commonest": kept.index(feature.commonest) if feature.commonest in kept else 0,
            "has_missing": has_missing,
            "has_rare": has_rare,
            "merges": feature.merges or loses_level,
        }
    )


def _notices(first: StoredSchema, last: StoredSchema) -> Iterator[Notice]:
    now, target = {feature.key: feature for feature in last.table.features}, last.table.target
    for before in first.table.features:
        if change := ", and ".join(_changes(before, now.get(before.key))):
            detail = (
                f"{'Term' if getattr(before, 'factors', ()) else 'Column'} {quoted(before.name)}: "
                f"{change}, as {_WHY} the sums. The fit is exact for "
                "the columns so changed."
            )
            yield Notice(kind="merged-inputs", column=before.name, detail=detail)
    for group in target.classes:
        within = (own.name for own in first.table.target.classes if {*own.keys} <= {*group.keys})
        if parts := [name for name in within if name != group.name]:
            detail = (
                f"The label {quoted(target.name)}: {_count_as(parts, group.name, 12)}, as {_WHY} the "
                "sums. To leave those rows out, name them with --missing."
            )
            yield Notice(kind="merged-classes", column=target.name, detail=detail)
    if (folds := last.model.folds) != first.model.folds:
        detail = f"Scores are cross-validated in {folds} folds, as {_WHY} a class in more."
        yield Notice(kind="fewer-folds", detail=detail, caution=False)


def _changes(before: NumberFeature | CategoryFeature, after: object) -> Iterator[str]:
    if isinstance(before, NumberFeature) and isinstance(after, NumberFeature):
        if after.limit != before.limit:
            yield f"it is cut off at {WILD_LIMIT:g} standard deviations"
        if after.has_missing != before.has_missing:
            yield "its missing values count as its mean, with no term of their own"
    elif isinstance(before, CategoryFeature) and isinstance(after, CategoryFeature):
        names = dict(zip(before.categories, before.spellings or before.categories, strict=True))
        gone = [names[key] for key in names if key not in after.categories]
        if gone and after.has_rare:
            yield _count_as(gone, RARE)
        to_common = [] if after.has_rare else [*gone, RARE] if before.has_rare else gone
        if before.has_missing and not after.has_missing:
            to_common.append(MISSING)
        if to_common:
            yield _count_as(to_common, names[after.categories[after.commonest]])
    else:
        yield "it is left out"


def _count_as(names: list[str], into: str, most: int = 8) -> str:
    return f"{listed(names, most)} {'counts' if len(names) == 1 else 'count'} as {quoted(into)}"
