"""What takes the place of exact counts under `--epsilon`. All of it follows from noised replies."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.data import labels
from fedmerit.data.kinds import column_names
from fedmerit.data.reading.table import read_table
from fedmerit.data.schema import Target
from fedmerit.data.settings import Dialect
from fedmerit.data.spelling import name_key, name_words
from fedmerit.data.summaries import Classes, ColumnProfile, Profile, Summary
from fedmerit.data.summarising import class_keys
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Prepared, Sums
from fedmerit.federation.queries.reading import CountCells, CountRows
from fedmerit.federation.queries.summaries import NoisedSummary
from fedmerit.runs.study.settings import Study

LESS_NOISE = "Give a --validation file, from which the schema then comes, or raise --epsilon."
_CLEAR = 5
_MOST_UNKNOWN = 0.1
_IDENTIFIERS = {"id", "uuid", "mrn", "ssn", "identifier", "unnamed"}


def surveyed(
    federation: Federation, budget: PrivacyBudget, study: Study, profiles: Mapping[str, Profile]
) -> dict[str, Profile]:
    """Profiles in which each column is wholly of the kind that most of its cells are, at all sites."""
    data = study.data
    settled = set(map(name_key, (data.label or "", *data.drop, *data.numeric, *data.categorical)))
    asked = set(map(name_key, data.keep)) or column_names(profiles).keys()
    columns = tuple(sorted(asked - settled))
    request = CountCells(columns=columns, shape=(1 + 3 * len(columns),))
    replies = federation.ask(dict.fromkeys(profiles, request), Sums)
    totals = np.sum([reply.sums[1:] for reply in replies.values()], axis=0).reshape(-1, 3)
    kinds = dict(zip(request.columns, totals.argmax(axis=1).tolist(), strict=True))
    rows = {site: max(1, int(reply.sums[0])) for site, reply in replies.items()}
    budget.labelled_rows = rows

    def filled(column: ColumnProfile, kind: int | None, rows: int) -> ColumnProfile:
        is_id = bool(_IDENTIFIERS & set(name_words(column.name)))
        counts = {"filled": rows, "numbers": rows * (kind == 0), "dates": rows * (kind == 1)}
        return column.model_copy(update=counts | {"distinct": rows * is_id, "whole": is_id})

    return {
        site: own.model_copy(
            update={
                "rows": rows[site],
                "columns": {k: filled(c, kinds.get(k), rows[site]) for k, c in own.columns.items()},
            }
        )
        for site, own in profiles.items()
    }


def agree_target(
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
    classes = {}
    for site, counts in named.items():
        merged: Counter[str] = Counter()
        cells = sorted(counts.keys() & keys.keys(), key=lambda cell: (counts[cell], cell))
        for cell in cells:
            merged[keys[cell]] += counts[cell]
        classes[site] = Classes(counts=merged, spellings={keys[cell]: cell for cell in cells})
    return labels.agree_classes(key, name, numeric, classes, data.task, data.positive), replies


def _keys(cells: list[str]) -> tuple[dict[str, str], bool]:
    """The class of each spelling that is not a gap, and whether all are numbers."""
    if not cells:
        return {}, False
    column = read_table(pl.DataFrame({"label": cells}), Dialect()).columns["label"]
    readable = np.isfinite(column.numbers)
    numeric = bool(readable.any() and (readable | column.blank).all())
    keys = class_keys(column, numeric)
    pairs = zip(cells, column.codes.tolist(), strict=True)
    return {cell: keys[code] for cell, code in pairs if readable[code] or not numeric}, numeric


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
    for site, reply in replies.items():
        training, validation, unused, unknown, unreadable = map(int, reply.sums)
        # A smaller count is mostly noise, and dividing by it would blow up the steps and scores.
        least, clear = math.ceil(deviation), _CLEAR * deviation
        found[site] = prepared[site].model_copy(
            update={
                "rows_train": max(training, least),
                "rows_validation": max(validation, least) if prepared[site].chance else 0,
            }
        )
        where, check = (
            f"Site {quoted(site)} has about",
            "The site can find them with fedmerit check.",
        )
        if unknown > max(clear, _MOST_UNKNOWN * (training + validation)):
            raise InputError(
                f"{where} {unknown:,} {rows} whose label is too rare to name at this --epsilon, or is not "
                f"in the --validation file. Recode them, or give a validation file that has it. {check}"
            )
        if unused > clear > training:
            raise InputError(
                f"{where} {unused:,} {lines} that have no label, are incomplete or do not fit the header, "
                f"and hardly any others. Check --separator, --columns and --complete-cases. {check}"
            )
        for kind, count, problem in (
            ("unlabelled-rows", unused, f"{lines} left out as unlabelled, incomplete or malformed."),
            ("unlabelled-rows", unknown, f"{rows} left out for a label that the study does not know."),
            ("reading", unreadable, f"{rows} with an unreadable or ambiguous number or date, taken as "
             "missing. Give --decimal, --dates or --categorical."),
        ):  # fmt: skip
            if count > clear:
                detail = f"{where} {count:,} {problem} {check}"
                notices.append(Notice(kind=kind, site=site, detail=detail))
    return found, notices
