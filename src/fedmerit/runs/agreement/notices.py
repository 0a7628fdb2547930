"""What to tell the user about the agreed columns: where sites disagree, leaks, and the validation file.

What to tell the user about people who have several rows, with `--person` or without.

Totals that masks cannot protect, because only one site adds anything to them.

Only what the analyst is told openly is used. Counting each entry's contributors would show them more.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.data import disagreements
from fedmerit.data.codes import matched_codes
from fedmerit.data.disagreements import encoding_notices
from fedmerit.data.kinds import Kind, column_names, left_out
from fedmerit.data.persons import repeating_id_notices, require_people
from fedmerit.data.schema import CategoryFeature, NumberFeature, Schema
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import Profile, Summary
from fedmerit.federation.messages import COORDINATOR, Prepared
from fedmerit.runs.study.settings import Study

_LEAKING = 0.95


def column_notices(
    numbers: Sequence[NumberFeature],
    categories: Sequence[CategoryFeature],
    summaries: Mapping[str, Summary],
    profiles: Mapping[str, Profile],
    min_count: int,
) -> Iterator[Notice]:
    yield from disagreements.twin_notices(summaries)
    for number in numbers:
        moments = {
            s: f.moments[number.key] for s, f in summaries.items() if number.key in f.moments
        }
        yield from disagreements.number_notices(number, moments)
        yield from disagreements.identifier_notices(number, profiles)
    for category in categories:
        counts = {
            s: f.categories[category.key]
            for s, f in summaries.items()
            if category.key in f.categories
        }
        yield from encoding_notices(category.name, counts, profiles)
        yield from disagreements.category_notices(category, matched_codes(counts))
    yield from disagreements.rarity_notices(categories, min_count)


def leak_rows(sites: int) -> int:
    """The fewest rows in which to look for a leak. Among many small sites, one is perfect by luck."""
    return 100 * (sites > 10)


def leak_notices(schema: Schema, prepared: Mapping[str, Prepared]) -> Iterator[Notice]:
    metrics = {"regression": "R squared", "survival": "AUROC or concordance"}
    metric = metrics.get(schema.target.task, "AUROC")
    for feature in schema.features:
        found = {
            site or "the validation file": ready.predictive_power[feature.key]
            for site, ready in prepared.items()
            if ready.predictive_power.get(feature.key, 0) >= _LEAKING
        }
        if found:
            detail = (
                f"Column {quoted(feature.name)} may leak the label: alone, it reaches {metric} "
                f"{max(found.values()):.2f} (at {listed(found, 6)}). If it is not known at the "
                "time of prediction, leave it out with --drop."
            )
            yield Notice(kind="leak", column=feature.name, detail=detail)
        elif sites := [
            s or "the validation file"
            for s, r in prepared.items()
            if feature.key in r.telling_missing
        ]:
            detail = (
                f"Column {quoted(feature.name)} may leak the label: it is filled, or empty, for one class "
                f"only (at {listed(sites, 6)}). If it is recorded after the outcome, --drop it."
            )
            yield Notice(kind="leak", column=feature.name, detail=detail)


def validation_notices(
    profiles: Mapping[str, Profile], used: Mapping[str, str]
) -> Iterator[Notice]:
    own = profiles[COORDINATOR]
    where = f"The validation file {quoted(own.file)}"
    if absent := [name for key, name in used.items() if key not in own.columns]:
        raise InputError(f"{where} lacks the columns {listed(absent)}. Add them, or --drop them.")
    for doubt in own.doubts:
        yield Notice(kind="reading", detail=f"{where}: {doubt}")
    if own.unlabelled:
        detail = f"{where}: rows without a label are left out: {own.unlabelled:,}."
        yield Notice(kind="unlabelled-rows", detail=detail)


def person_notices(
    study: Study, profiles: Mapping[str, Profile], validation: Profile | None
) -> Iterator[Notice]:
    if (person := study.data.person) is None:
        remedy = "Give that column to --person."
        if study.privacy.epsilon is not None:
            remedy += " Without it, --epsilon protects single rows."
        yield from repeating_id_notices(profiles, study.data.label, remedy)
        return
    # Private sites say nothing exact of their people, and are checked by their noised counts.
    if study.privacy.epsilon is None:
        yield from require_people(person, profiles)
    if validation is not None and validation.people is None:
        detail = (
            f"The validation file lacks {quoted(person)}, so each of its rows counts as a person."
        )
        yield Notice(kind="no-person", column=person, detail=detail)
    if study.fairness.sensitive:
        detail = "The fairness figures count rows, not people, so with --person their ranges are too narrow."
        yield Notice(kind="rows-not-people", detail=detail)


_KIND = "lone-total"


def shared_columns(
    study: Study, kinds: Mapping[str, Kind], profiles: Mapping[str, Profile], notices: list[Notice]
) -> dict[str, Kind]:
    """Without those that just one site fills, unless the study names them."""
    data, names, kept = study.data, column_names(profiles), dict(kinds)
    asked = set(map(name_key, (*data.keep, *data.numeric, *data.categorical)))
    asked |= set(map(name_key, study.model.references))
    for key in kinds:
        holders = [s for s, p in profiles.items() if key in p.columns and p.columns[key].filled]
        if len(holders) != 1:
            continue
        reason = f"only {quoted(holders[0])} fills it, so its totals"
        if key in asked:
            detail = f"Column {quoted(names[key])} is not hidden: {reason} are that site's own."
            notices.append(Notice(kind=_KIND, column=names[key], site=holders[0], detail=detail))
        else:
            del kept[key]
            remedy = "name it with --numeric or --categorical to accept that"
            notices.append(left_out(names[key], f"{reason} would be that site's own ({remedy})"))
    return kept


def value_notices(
    lone: Mapping[str, Mapping[str, str]], names: Mapping[str, str], used: Collection[str]
) -> Iterator[Notice]:
    """`lone` has, by column, the site that alone named each value."""
    for key in (key for key in lone if key in used):
        for site in sorted(set(lone[key].values())):
            values = [value for value, holder in lone[key].items() if holder == site]
            detail = (
                f"In column {quoted(names[key])}, only {quoted(site)} names {listed(values, 5)}. Totals "
                "for those rows are that site's own, or nearly, and masks do not hide them. Merge such "
                "values with others, or leave the column out."
            )
            yield Notice(kind=_KIND, column=names[key], site=site, detail=detail)


def score_notices(prepared: Mapping[str, Prepared]) -> Iterator[Notice]:
    holders = [site for site, ready in prepared.items() if site and ready.rows_validation]
    if len(holders) == 1:
        detail = (
            f"Only {quoted(holders[0])} holds rows out, so every score is that site's own, and masks do "
            "not hide it. Give --validation, or raise --holdout."
        )
        yield Notice(kind=_KIND, site=holders[0], detail=detail)
