"""What takes the place of exact counts under `--epsilon`. All of it follows from noised replies."""

import math
from collections.abc import Mapping

import numpy as np

from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.data.agreeing.features import column_names
from fedmerit.data.agreeing.summaries import ColumnProfile, Profile, Profiles
from fedmerit.data.harmonising import name_key, name_words
from fedmerit.data.stops import stopping
from fedmerit.data.words import IDENTIFIERS
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Prepared, Sums
from fedmerit.federation.queries.reading import CountCells, CountRows
from fedmerit.runs.study.settings import Study

LESS_NOISE = "Give a --validation file, from which the schema then comes, or raise --epsilon."
_MOST_UNKNOWN = 0.1
_CLEAR = 5
_CHECK = "The site can find them with fedmerit check."


def surveyed(
    federation: Federation, budget: PrivacyBudget, study: Study, profiles: Profiles
) -> dict[str, Profile]:
    """Profiles in which each column is wholly of the kind that most of its cells are, at all sites."""
    data = study.data
    settled = set(map(name_key, (data.label or "", *data.drop, *data.numeric, *data.categorical)))
    asked = set(map(name_key, data.keep)) or column_names(profiles).keys()
    columns = tuple(sorted(asked - settled))
    request = CountCells(columns=columns, shape=(1 + 3 * len(columns),))
    replies = federation.ask(dict.fromkeys(profiles, request), Sums)
    totals = np.sum([reply.sums[1:] for reply in replies.values()], axis=0).reshape(-1, 3)
    commonest = np.array(["numbers", "dates", ""])[totals.argmax(axis=1)]
    kinds = dict(zip(columns, commonest.tolist(), strict=True))
    rows = {site: max(1, int(reply.sums[0])) for site, reply in replies.items()}
    budget.labelled_rows = rows

    def filled(key: str, column: ColumnProfile, rows: int) -> ColumnProfile:
        is_id = bool(IDENTIFIERS & set(name_words(column.name)))
        counts = {"filled": rows, "numbers": 0, "dates": 0, "distinct": rows if is_id else 0}
        if kind := kinds.get(key):
            counts[kind] = rows
        return column.model_copy(update=counts | {"whole": is_id})

    found = {}
    for site, own in profiles.items():
        held = {key: filled(key, column, rows[site]) for key, column in own.columns.items()}
        found[site] = own.model_copy(update={"rows": rows[site], "columns": held})
    return found


def counted(
    federation: Federation,
    budget: PrivacyBudget,
    prepared: Mapping[str, Prepared],
    person: str | None,
) -> tuple[dict[str, Prepared], list[Notice]]:
    """With noised counts of rows or people, which the study then treats as the true ones."""
    request, found, notices = CountRows(), dict(prepared), []
    deviation = budget.multiplier(request) * request.sensitivity
    replies = federation.ask(dict.fromkeys(federation.sites, request), Sums)
    people = sum(reply.sums[:4].sum() for reply in replies.values())
    if person and people < _CLEAR * deviation * math.sqrt(len(replies)):
        raise InputError(
            f"By column {quoted(person)}, the sites have too few people to stand out from the noise. Give "
            "--person the column of their ids, filled in on every row, or raise --epsilon."
        )
    rows, lines = ("people with rows",) * 2 if person else ("rows", "lines")
    # A smaller count is mostly noise, and dividing by it would blow up the steps and scores.
    least, clear = math.ceil(deviation), _CLEAR * deviation
    for site, reply in replies.items():
        training, validation, unused, unknown, unreadable = map(int, reply.sums)
        held_out = max(validation, least) if prepared[site].chance else 0
        counts = {"rows_train": max(training, least), "rows_validation": held_out}
        found[site] = prepared[site].model_copy(update=counts)
        where = f"Site {quoted(site)} has about"
        if unknown > max(clear, _MOST_UNKNOWN * (training + validation)):
            raise InputError(
                f"{where} {unknown:,} {rows} whose label is too rare to name at this --epsilon, or is not "
                f"in the --validation file. Recode them, or give a validation file that has it. {_CHECK}"
            )
        if unused > clear > training:
            raise InputError(
                f"{where} {unused:,} {lines} that have no label, are incomplete or do not fit the header, "
                f"and hardly any others. Check --separator, --columns and --complete-cases. {_CHECK}"
            )
        for kind, count, problem in (
            ("unlabelled-rows", unused, f"{lines} left out as unlabelled, incomplete or malformed."),
            ("unlabelled-rows", unknown, f"{rows} left out for a label that the study does not know."),
            ("reading", unreadable, f"{rows} with an unreadable or ambiguous number or date, taken as "
             "missing. Give --decimal, --dates or --categorical."),
        ):  # fmt: skip
            if count > clear:
                detail = f"{where} {count:,} {problem} {_CHECK}"
                notice = Notice(kind=kind, site=site, detail=detail)
                is_misread = kind == "reading" and count > _MOST_UNKNOWN * (training + validation)
                notices.append(stopping(notice) if is_misread else notice)
    return found, notices
