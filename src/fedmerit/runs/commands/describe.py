"""The baseline table of the sites' rows, before any training."""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, Notice, RunError, listed, quoted
from fedmerit.core.files import json_bytes, require_new_folder, write_files
from fedmerit.data.disagreements import file_notices
from fedmerit.data.kinds import Kind, agree_kinds, column_names, left_out
from fedmerit.data.pooling import common_spellings
from fedmerit.data.spelling import DIGITS_AS_WORDS, name_key
from fedmerit.data.summaries import Moments, Profile, Summary
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import ALL_SITES
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.runs.agreement import schema
from fedmerit.runs.agreement.columns import own_summaries, summarise
from fedmerit.runs.connect import Scope, connect
from fedmerit.runs.describe.queries import BaselineCells, CountBaseline, Quantiles, Spreads
from fedmerit.runs.describe.suppression import ColumnCells, category_cells, number_cells
from fedmerit.runs.describe.table import BASELINE, Tabulation, baseline_csv
from fedmerit.runs.documents import Description
from fedmerit.runs.inputs import gather, with_study_file
from fedmerit.runs.ledger.sealed import REPORT, RESULTS
from fedmerit.runs.study.settings import Study

# The count, mean and deviation of so few different numbers give away how many rows have each.
_FEW_NUMBERS = 3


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
        from fedmerit.runs.describe.table import render_description

        files = {RESULTS: json_bytes(found), BASELINE: baseline_csv(found["table"])}
        write_files(out, files | {REPORT: render_description(found)})
    return Description(found, out)


def _tabulate(federation: Federation, study: Study) -> dict[str, Any]:
    profiles = schema.describe(federation, study)
    if any(profile.example_shape for profile in profiles.values()):
        raise InputError("describe takes tables, not datasets. Give files or data frames.")
    (kinds, notices), names = _kinds(study, profiles), column_names(profiles)
    notices += file_notices(profiles, one_file=study.data.site_column is not None)
    levels, moments, counts = _summaries(federation, profiles, kinds, notices)
    spreads = _spreads(federation, study, profiles, kinds)
    rows = {site: profile.rows for site, profile in profiles.items()}
    least = {site: max(study.data.min_count, own.min_count) for site, own in profiles.items()}
    table = Tabulation(rows, least)
    if federation.totals:
        table = Tabulation({ALL_SITES: sum(rows.values())}, {ALL_SITES: max(least.values())}, True)
    table.add_rows()
    for key in _in_file_order(kinds, profiles):
        held = {site: own.columns[key] for site, own in profiles.items() if key in own.columns}
        if kinds[key] != "category":
            table.add_numbers(
                names[key],
                kinds[key],
                {site: own[key] for site, own in moments.items() if key in own},
                {site: own.columns[key] for site, own in spreads.items() if key in own.columns},
                kinds[key] == "date" or all(column.whole for column in held.values()),
                counts[key],
            )
        elif levels[key]:
            distinct = {site: column.distinct for site, column in held.items()}
            has_other = any(
                own.cells[-2].high and distinct.get(site, np.inf) > len(levels[key])
                for site, own in counts[key].items()
            )
            table.add_categories(names[key], levels[key], counts[key], has_other)
        else:
            notices.append(
                left_out(names[key], "none of its values has --min-count people at a site")
            )
    notices += [*federation.absences, *_limits(study, profiles)]
    return {
        "format": 1,
        "min_count": max(least.values()),
        "label": study.data.label,
        "sites": list(profiles),
        "table": table.lines,
        # That one quotes a count of rows, however small.
        "warnings": [n.model_dump() for n in notices if n.kind != "unlabelled-rows"],
    }


def _summaries(
    federation: Federation,
    profiles: Mapping[str, Profile],
    kinds: dict[str, Kind],
    notices: list[Notice],
) -> tuple[
    dict[str, dict[str, str]], dict[str, dict[str, Moments]], dict[str, dict[str, ColumnCells]]
]:
    """Each category's levels with their spellings, each site's moments, and each column's cells by site."""
    words: dict[str, Kind] = {key: kind for key, kind in kinds.items() if kind == "category"}
    numbers = {key: kind for key, kind in kinds.items() if key not in words}
    named = own_summaries(federation, Summarise(kinds=words, names_only=True))
    levels, merged = {}, {}
    for key in words:
        spellings = common_spellings(
            own.categories[key] for own in named.values() if key in own.categories
        )
        merged[key] = _one_spelling(spellings.keys())
        levels[key] = {
            merged[key].get(level, level): text for level, text in sorted(spellings.items())
        }
    if federation.totals:
        return levels, *_totals(federation, profiles, named[ALL_SITES], numbers, levels, merged)
    measured = own_summaries(federation, Summarise(kinds=numbers, trims=True))
    moments, names = {site: own.moments for site, own in measured.items()}, column_names(profiles)
    for key in numbers:
        if sites := [site for site, own in measured.items() if key in own.trimmed]:
            detail = (
                f"At {listed(sites)}, a few values of {quoted(names[key])} lie so far from the "
                "rest that the mean "
                "would show them. Means and deviations leave them out. `fedmerit check` at the "
                "site names them."
            )
            notices.append(Notice(kind="extreme-values", column=names[key], detail=detail))
    query = CountBaseline(
        numbers=tuple(numbers),
        levels={k: tuple(own) for k, own in levels.items()},
        spellings=merged,
    )
    cells = federation.ask(federation.to_all(query), BaselineCells)
    return (
        levels,
        moments,
        {key: {site: own.columns[key] for site, own in cells.items()} for key in kinds},
    )


def _totals(
    federation: Federation,
    profiles: Mapping[str, Profile],
    total: Summary,
    numbers: dict[str, Kind],
    levels: Mapping[str, Mapping[str, str]],
    merged: Mapping[str, Mapping[str, str]],
) -> tuple[dict[str, dict[str, Moments]], dict[str, dict[str, ColumnCells]]]:
    rows, least, found = (
        sum(own.rows for own in profiles.values()),
        federation.rule.least,
        summarise(federation, numbers),
    )
    cells = {
        key: number_cells(m.count, rows, (m.count, rows - m.count), least)
        for key, m in found.moments.items()
    }
    for key, own in total.categories.items():
        counts = Counter[str]()
        for level, count in own.counts.items():
            counts[merged[key].get(level, level)] += count
        cells[key] = category_cells(list(levels[key]), counts, own.rare, rows, least, is_total=True)
    moments = {key: own for key, own in found.moments.items() if key not in found.extreme}
    return {ALL_SITES: moments}, {key: {ALL_SITES: own} for key, own in cells.items()}


def _one_spelling(levels: Set[str]) -> dict[str, str]:
    """One site may write yes and no where another writes 1 and 0."""
    words = set(DIGITS_AS_WORDS.values())
    return (
        dict(DIGITS_AS_WORDS) if levels <= words | DIGITS_AS_WORDS.keys() and levels & words else {}
    )


def _kinds(study: Study, profiles: Mapping[str, Profile]) -> tuple[dict[str, Kind], list[Notice]]:
    """As a run reads them, but with the outcome among them, and few numbers as categories."""
    data = study.data
    keep = data.keep and (*data.keep, *filter(None, (data.label, data.time)))
    drop = [name for name in data.drop if name_key(name) != name_key(data.person or "")]
    kinds, notices = agree_kinds(profiles, None, drop, data.numeric, data.categorical, keep)
    for key in kinds.keys() - set(map(name_key, data.numeric)):
        columns = [own.columns[key] for own in profiles.values() if key in own.columns]
        if kinds[key] == "number" and max(column.distinct for column in columns) <= _FEW_NUMBERS:
            kinds[key] = "category"
    return kinds, notices


def _in_file_order(kinds: Mapping[str, Kind], profiles: Mapping[str, Profile]) -> list[str]:
    keys = dict.fromkeys(key for profile in profiles.values() for key in profile.columns)
    return [key for key in keys if key in kinds]


def _spreads(
    federation: Federation, study: Study, profiles: Mapping[str, Profile], kinds: Mapping[str, Kind]
) -> dict[str, Spreads]:
    numbers = {key: kind for key, kind in kinds.items() if kind != "category"}
    if federation.totals or not numbers:
        return {}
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


def _limits(study: Study, profiles: Mapping[str, Profile]) -> Iterator[Notice]:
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
