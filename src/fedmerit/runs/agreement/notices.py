"""What to tell the user of people with several rows, leaks, the validation file and lone totals.

A lone total is one that masks cannot protect, because only one site adds anything to it. Only what the
analyst is told openly is used to find them: counting each entry's contributors would show more.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.data.agreeing.features import Kind, about, column_names, left_out
from fedmerit.data.agreeing.summaries import ColumnProfile, Profile, Profiles, holders
from fedmerit.data.agreeing.summarising import MANY_IDS, MOST_VISITS
from fedmerit.data.copies.exact import NOTABLE_COPIES
from fedmerit.data.harmonising import name_key, name_words
from fedmerit.data.schema import Input, Schema
from fedmerit.data.stops import stopping
from fedmerit.data.words import PEOPLE, any_of
from fedmerit.federation.messages import Prepared
from fedmerit.runs.study.columns import uses_of
from fedmerit.runs.study.settings import Study

_LEAKING = 0.95
_FEWEST_PEOPLE, _MANY_ROWS = 5, 50
# The evidence of a name that says whose id a column is.
_NAMED = 4
_PERSON_NAME = re.compile(
    rf"u?{any_of(PEOPLE)}(id|no|nr|num|number|code|key|name)?|[ps]?id|mrn|ssn|nhs(no|number)"
)
_KIND, _VALIDATION = "lone-total", "the validation file"


def leak_rows(sites: int) -> int:
    """The fewest rows in which to look for a leak. Among many small sites, one is perfect by luck."""
    return 100 if sites > 10 else 0


def leak_notices(schema: Schema, prepared: Mapping[str, Prepared]) -> Iterator[Notice]:
    metrics = {"regression": "R squared", "survival": "AUROC or concordance"}
    metric = metrics.get(schema.target.task, "AUROC")
    named = {site or _VALIDATION: ready for site, ready in prepared.items()}
    for feature in schema.features:
        powers = {site: ready.predictive_power.get(feature.key, 0) for site, ready in named.items()}
        if sites := [site for site, power in powers.items() if power >= _LEAKING]:
            text = (
                f"may leak the label: alone, it reaches {metric} {max(powers.values()):.2f} (at "
                f"{listed(sites, 6)}). If it is not known at the time of prediction, leave it out "
                "with --drop."
            )
            yield about(feature.name, "leak", text)
        elif sites := [site for site in named if feature.key in named[site].telling_missing]:
            text = (
                "may leak the label: it is filled, or empty, for one class only (at "
                f"{listed(sites, 6)}). If it is recorded after the outcome, give it to --drop."
            )
            yield about(feature.name, "leak", text)


def copy_notices(prepared: Mapping[str, Prepared]) -> Iterator[Notice]:
    for site, own in prepared.items():
        if len(own.copies) > NOTABLE_COPIES * (own.rows_train + own.rows_validation):
            examples = ", ".join(
                f"line {line} repeats line {first}" for line, first in own.copies[:3]
            )
            detail = (
                f"Site {quoted(site)}: {len(own.copies):,} rows repeat others, exactly or nearly "
                f"({examples}). They count once. Remove them or, if they are one person's, name the column "
                "of ids with --person. --copies FILE lists them all."
            )
            yield Notice(kind="copied-rows", site=site, detail=detail)
        if own.design_effect > 1:
            detail = (
                f"Site {quoted(site)}: {'other' if own.copies else 'some'} rows are changed too much to be "
                f"picked out as copies, but close rows share their labels as if each stood "
                f"{own.design_effect:.1f} times. Give the file as it was before any oversampling."
            )
            yield Notice(kind="copied-rows", site=site, detail=detail)


def validation_notices(own: Profile, features: Sequence[Input]) -> Iterator[Notice]:
    where = f"The validation file {quoted(own.file)}"
    if absent := [feature.name for feature in features if feature.key not in own.columns]:
        raise InputError(
            f"{where} lacks the columns {listed(absent)}. Add them, or give them to --drop."
        )
    for doubt in own.doubts:
        yield Notice(kind="reading", detail=f"{where}: {doubt}")
    if own.unlabelled:
        detail = f"{where}: rows without a label are left out: {own.unlabelled:,}."
        yield Notice(kind="unlabelled-rows", detail=detail)


def person_notices(
    study: Study, profiles: Profiles, validation: Profile | None
) -> Iterator[Notice]:
    if (person := study.data.person) is None:
        yield from _repeating_id_notices(study, profiles)
        return
    if lacking := [site for site, own in profiles.items() if own.lacks_person]:
        detail = f"There is no column {quoted(person)} at {listed(lacking)}: each row there is one person."
        yield Notice(kind="no-person", column=person, detail=detail)
    # Private sites say nothing exact of their people, and are checked by their noised counts.
    if study.privacy.epsilon is None:
        yield from _people_notices(person, profiles)
    if validation is not None and validation.people is None:
        detail = (
            f"The validation file lacks {quoted(person)}, so each of its rows counts as a person."
        )
        yield Notice(kind="no-person", column=person, detail=detail)
    if study.fairness.sensitive:
        detail = "The fairness figures count rows, not people, so with --person their ranges are too narrow."
        yield Notice(kind="rows-not-people", detail=detail)


def _people_notices(name: str, profiles: Profiles) -> Iterator[Notice]:
    people = {site: profile.people or 0 for site, profile in profiles.items()}
    if max(people.values()) < _FEWEST_PEOPLE:
        raise InputError(
            f"Column {quoted(name)} has at most {max(people.values())} different values at a site, too few "
            f"people to hold some out ({_FEWEST_PEOPLE} are needed). Give --person the column of their ids."
        )
    large = (site for site, profile in profiles.items() if profile.rows >= _MANY_ROWS)
    if few := [site for site in large if people[site] < _FEWEST_PEOPLE]:
        detail = (
            f"By column {quoted(name)}, all the rows at {listed(few)} belong to under {_FEWEST_PEOPLE} "
            "people, so they earn little and their scores are vague. Check the ids there."
        )
        yield Notice(kind="few-people", column=name, detail=detail)


def _repeating_id_notices(study: Study, profiles: Profiles) -> Iterator[Notice]:
    """Of the likeliest column, even if it is no input: the rows repeat all the same."""
    found: dict[str, dict[str, ColumnProfile]] = {}
    for site, profile in profiles.items():
        for key, column in profile.columns.items():
            if key != name_key(study.data.label or "") and _evidence(column):
                found.setdefault(key, {})[site] = column
    if not found:
        return
    held = max(
        found.values(),
        key=lambda own: (max(map(_evidence, own.values())), sum(c.distinct for c in own.values())),
    )
    text = (
        f"looks like an id that repeats: at {listed(held, 4)}, {sum(c.filled for c in held.values()):,} "
        f"rows share {sum(c.distinct for c in held.values()):,} values. If one person has several rows, "
        "scores and shares will be too high and intervals too narrow. Give that column to --person. If "
        "the rows are about different outcomes, choose one with --where."
    )
    if study.privacy.epsilon is not None:
        text += " Without it, --epsilon protects single rows."
    notice = about(next(iter(held.values())).name, "repeating-id", text)
    yield stopping(notice, max(map(_evidence, held.values())) >= _NAMED)


def _evidence(column: ColumnProfile) -> int:
    """0 for none. A name counts for more than counts do."""
    repeats = _FEWEST_PEOPLE <= column.distinct <= 0.95 * column.filled
    if not (repeats and column.whole) or column.dates > max(column.numbers, column.filled / 2):
        return 0
    words = name_words(column.name)
    if _PERSON_NAME.fullmatch("".join(words)):
        return _NAMED + column.repeats_like_id
    could_be_people = column.distinct >= max(MANY_IDS, column.filled / MOST_VISITS)
    named = could_be_people and bool({"id", "uuid", "identifier", "pseudonym"} & set(words))
    return 2 * named + column.repeats_like_id


def shared_columns(
    study: Study, kinds: Mapping[str, Kind], profiles: Profiles, notices: list[Notice]
) -> dict[str, Kind]:
    """Without those that just one site fills, unless the study names them."""
    uses, names, kept = uses_of(study), column_names(profiles), dict(kinds)
    asked = set(map(name_key, (*uses.keep, *uses.numeric, *uses.categorical)))
    asked |= set(map(name_key, study.model.references))
    for key in kinds:
        fillers = [site for site, column in holders(key, profiles).items() if column.filled]
        if len(fillers) != 1:
            continue
        reason = f"only {quoted(fillers[0])} fills it, so its totals"
        if key in asked:
            text = f"is not hidden: {reason} are that site's own."
            notices.append(about(names[key], _KIND, text, fillers))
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
    scorers = [site for site, ready in prepared.items() if site and ready.rows_validation]
    if len(scorers) == 1:
        detail = (
            f"Only {quoted(scorers[0])} holds rows out, so every score is that site's own, and masks do "
            "not hide it. Give --validation, or raise --holdout."
        )
        yield Notice(kind=_KIND, site=scorers[0], detail=detail)
