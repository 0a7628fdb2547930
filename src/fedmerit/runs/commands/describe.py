"""The baseline table of the sites' rows, before any training."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, Notice, RunError, listed, quoted
from fedmerit.core.files import json_bytes, require_new_folder, write_files
from fedmerit.data.agreeing.disagreements import file_notices
from fedmerit.data.agreeing.features import (
    Kind,
    agree_kinds,
    column_labels,
    column_names,
    common_spellings,
    left_out,
)
from fedmerit.data.agreeing.summaries import (
    Levels,
    Moments,
    Profiles,
    Summary,
    categories_of,
    holders,
)
from fedmerit.data.harmonising import name_key
from fedmerit.data.words import DIGITS_AS_WORDS
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import ALL_SITES
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.runs.agreement import schema
from fedmerit.runs.agreement.columns import own_summaries, summarise
from fedmerit.runs.connect import Scope, connect
from fedmerit.runs.describe.queries import (
    BaselineCells,
    Cell,
    CountBaseline,
    Quantiles,
    Spreads,
    number_cells,
)
from fedmerit.runs.describe.table import (
    BASELINE,
    Tabulation,
    baseline_csv,
    in_order,
    render_description,
)
from fedmerit.runs.documents import Description
from fedmerit.runs.inputs import gather, with_study_file
from fedmerit.runs.ledger.sealed import REPORT, RESULTS
from fedmerit.runs.study.columns import uses_of
from fedmerit.runs.study.settings import Study

# The count, mean and deviation of so few different numbers give away how many rows have each.
_FEW_NUMBERS = 3
# By site and column: the moments of numbers, and every column's cells.
Figures = tuple[dict[str, dict[str, Moments]], dict[str, dict[str, tuple[Cell, ...]]]]


def describe(files: Any, options: Mapping[str, Any], out: Path | None) -> Description:
    """A TOML study's own folder and validation file belong to its run, and are not used."""
    files, given = with_study_file(files, options)
    inputs = gather(files, given | {"out": None, "validation": None, "resume": None}, trains=False)
    study = inputs.study
    if study.vertical.enabled:
        raise InputError("describe compares sites that have the same columns. Remove --vertical.")
    if study.privacy.epsilon is not None:
        raise InputError("describe gives exact counts and means. Remove --epsilon.")
    if out is not None:
        require_new_folder(out)
    with connect(inputs, scope=Scope("describe")) as federation:
        found = _tabulate(federation, study)
    if out is not None:
        files = {RESULTS: json_bytes(found), BASELINE: baseline_csv(found["table"])}
        write_files(out, files | {REPORT: render_description(found)})
    return Description(found, out)


def _tabulate(federation: Federation, study: Study) -> dict[str, Any]:
    profiles = schema.describe(federation, study)
    if any(profile.example_shape for profile in profiles.values()):
        raise InputError("describe takes tables, not datasets. Give files or data frames.")
    (kinds, notices), names = _kinds(study, profiles), column_names(profiles)
    notices += file_notices(profiles, one_file=study.data.site_column is not None)
    words: dict[str, Kind] = {key: kind for key, kind in kinds.items() if kind == "category"}
    numbers = {key: kind for key, kind in kinds.items() if key not in words}
    named = own_summaries(federation, Summarise(kinds=words, names_only=True))
    levels, merged = _levels(words, named)
    in_order = {key: tuple(own) for key, own in levels.items()}
    query = CountBaseline(numbers=tuple(numbers), levels=in_order, spellings=merged)
    rows = {site: profile.rows for site, profile in profiles.items()}
    least = {site: max(study.data.min_count, own.min_count) for site, own in profiles.items()}
    if federation.totals:
        rows, least, spreads = {ALL_SITES: sum(rows.values())}, {ALL_SITES: max(least.values())}, {}
        moments, cells = _totals(federation, query, numbers, named[ALL_SITES], rows[ALL_SITES])
    else:
        moments, cells = _by_site(federation, query, numbers, names, notices)
        spreads = _spreads(federation, profiles, numbers) if numbers else {}
    table = Tabulation(rows, least, totals_only=bool(federation.totals))
    in_file_order = dict.fromkeys(key for own in profiles.values() for key in own.columns)
    for key in (key for key in in_file_order if key in kinds):
        held, counts = holders(key, profiles), {site: own[key] for site, own in cells.items()}
        if key in numbers:
            table.add_numbers(
                names[key],
                kinds[key],
                {site: own[key] for site, own in moments.items() if key in own},
                {site: own.columns[key] for site, own in spreads.items() if key in own.columns},
                kinds[key] == "date" or all(column.whole for column in held.values()),
                counts,
            )
        elif levels[key]:
            has_other = any(
                own[-2].high and (site not in held or held[site].distinct > len(levels[key]))
                for site, own in counts.items()
            )
            table.add_categories(names[key], levels[key], counts, has_other)
        else:
            reason = "none of its values has enough people (--min-count) at a site"
            notices.append(left_out(names[key], reason))
    notices += [*federation.absences, *_limits(study, profiles)]
    return {
        "format": 1,
        "min_count": max(least.values()),
        "label": study.data.label,
        "sites": list(profiles),
        "table": table.lines,
        "labels": column_labels(profiles),
        # That one quotes a count of rows, however small.
        "warnings": [n.model_dump() for n in notices if n.kind != "unlabelled-rows"],
    }


def _levels(
    keys: Iterable[str], named: Mapping[str, Summary]
) -> tuple[dict[str, dict[str, str]], dict[str, dict[str, str]]]:
    """Each category's levels with their spellings, and the level of a bare code, such as 1 beside yes."""
    levels, merged, words = dict[str, dict[str, str]](), {}, set(DIGITS_AS_WORDS.values())
    for key in keys:
        parts = categories_of(key, named).values()
        spellings, declared = common_spellings(parts), Levels.of_all(own.levels for own in parts)
        are_answers = spellings.keys() & words and spellings.keys() <= {*words, *DIGITS_AS_WORDS}
        merged[key] = declared.meanings or (DIGITS_AS_WORDS if are_answers else {})
        shown = {merged[key].get(own, own): text for own, text in spellings.items()}
        ordered = declared.in_order(sorted(shown, key=in_order))
        levels[key] = {level: spellings.get(level, shown[level]) for level in ordered}
    return levels, merged


def _by_site(
    federation: Federation,
    query: CountBaseline,
    numbers: dict[str, Kind],
    names: Mapping[str, str],
    notices: list[Notice],
) -> Figures:
    measured = own_summaries(federation, Summarise(kinds=numbers, trims=True))
    for key in numbers:
        if sites := [site for site, own in measured.items() if key in own.trimmed]:
            detail = (
                f"At {listed(sites)}, a few values of {quoted(names[key])} lie so far from the rest that "
                "the mean would show them. Means and deviations leave them out. `fedmerit check` at the "
                "site names them."
            )
            notices.append(Notice(kind="extreme-values", column=names[key], detail=detail))
    cells = federation.ask(federation.to_all(query), BaselineCells)
    moments = {site: own.moments for site, own in measured.items()}
    return moments, {site: own.columns for site, own in cells.items()}


def _totals(
    federation: Federation,
    query: CountBaseline,
    numbers: dict[str, Kind],
    total: Summary,
    rows: int,
) -> Figures:
    least, found, cells = federation.rule.least, summarise(federation, numbers), {}
    for key, own in found.moments.items():
        cells[key] = number_cells(own.count, rows, (own.count, rows - own.count), least)
    for key, named in total.categories.items():
        cells[key] = query.category_cells(key, named, rows, least, is_total=True)
    moments = {key: own for key, own in found.moments.items() if key not in found.extreme}
    return {ALL_SITES: moments}, {ALL_SITES: cells}


def _kinds(study: Study, profiles: Profiles) -> tuple[dict[str, Kind], list[Notice]]:
    """As a run reads them, but with the outcome among them, and few numbers as categories."""
    data, uses = study.data, uses_of(study)
    keep = uses.keep and (*uses.keep, *filter(None, (data.label, data.time)))
    kinds, notices = agree_kinds(profiles, None, uses.drop, uses.numeric, uses.categorical, keep)
    for key in kinds.keys() - set(map(name_key, uses.numeric)):
        columns = holders(key, profiles).values()
        if kinds[key] == "number" and max(column.distinct for column in columns) <= _FEW_NUMBERS:
            kinds[key] = "category"
    return kinds, notices


def _spreads(
    federation: Federation, profiles: Profiles, numbers: dict[str, Kind]
) -> dict[str, Spreads]:
    request = Quantiles(kinds=numbers)
    willing = (site for site, own in profiles.items() if request.permission not in own.refuses)
    replies = federation.ask(dict.fromkeys(willing, request), Spreads)
    for site, reply in replies.items():
        if any(own.groups[:, 0].sum() > profiles[site].rows for own in reply.columns.values()):
            raise RunError(
                f"Site {quoted(site)} gave quantiles of more rows than it has. Check that it runs the "
                "same version of fedmerit."
            )
    return replies


def _limits(study: Study, profiles: Profiles) -> Iterator[Notice]:
    if study.privacy.secure_aggregation:
        detail = "Under --secure-aggregation there are only totals: no sites, and no quartiles."
        yield Notice(kind="totals-only", detail=detail, caution=False)
    elif refusing := [s for s, own in profiles.items() if Quantiles.permission in own.refuses]:
        detail = (
            f"There are no quartiles for {listed(refusing)}, and so none over all sites. A site allows "
            'them by adding "quantiles" to `requests` in its policy.'
        )
        yield Notice(kind="no-quartiles", detail=detail, caution=False)
    if person := study.data.person:
        detail = (
            f"Counts are of rows. A cell is shown only if it has enough people by {quoted(person)}."
        )
        yield Notice(kind="rows-not-people", detail=detail)
