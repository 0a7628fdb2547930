"""Counting decisions that were made elsewhere, and that a site holds as a column."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.summarising import labelled_rows
from fedmerit.data.encoding import encode_labels, group_cells
from fedmerit.data.harmonising import category_key, looks_like_identifier, name_key
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Grouping, Target, cell_count
from fedmerit.data.words import FLAGS
from fedmerit.fairness.queries import BY_GROUP, IN_TOTAL, consistency, outcomes
from fedmerit.fairness.small_cells import Cover, SmallCells, TablePoll
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import Query, Statistic, are_counts, are_sums, registered
from fedmerit.federation.site.site_data import SiteData

_UNLABELLED = 2


class Auditing(Frozen):
    """Rows by sensitive group, label and the decision in the column `prediction`."""

    prediction: str
    predicted: tuple[str, ...]
    threshold: float | None
    target: Target | None
    groupings: tuple[Grouping, ...] = Field(min_length=1)
    drop: tuple[str, ...]


class Audited(Frozen):
    """`seen` says, for each value of `predicted`, whether any row has it.

    `rounded_to` is the step of `count_bounds`, or 0 if the outcomes are exact.
    """

    outcomes: np.ndarray
    consistency: np.ndarray
    seen: tuple[bool, ...]
    rounded_to: NonNegativeInt = 0


@dataclass(frozen=True)
class _Decided:
    decisions: np.ndarray
    rows: np.ndarray
    people: np.ndarray
    secret: bytes

    @staticmethod
    def at(site: SiteData, request: Auditing) -> "_Decided":
        table = site.table()
        column = table.require(request.prediction, "--prediction")
        if (empty := column.missing[column.codes]).any():
            table.refuse(column, empty, "is no prediction. Fill it in, or remove the row.")
        decisions, labels = _decisions(table, column, request), np.full(len(table), _UNLABELLED)
        if request.target:
            labelled = labelled_rows(table, request.target.name)
            labels[np.isin(table.lines, labelled.lines)] = encode_labels(labelled, request.target)
        cells = group_cells(table, request.groupings)
        counted = cells, (cell_count(request.groupings), 3), labels, decisions
        secret = hashlib.sha256(np.column_stack([cells, labels, decisions]).tobytes()).digest()
        return _Decided(decisions, outcomes(*counted), outcomes(*counted, table.persons), secret)


@registered
class Audit(Auditing, Query):
    name = permission = "audit"
    reply = Audited
    leaves = (
        "Counts of the recorded decisions by sensitive group and label, and how alike similar "
        "people are treated."
    )
    behind = BY_GROUP
    must_round: bool = False

    def compute(self, site: SiteData) -> Audited:
        table, found = site.table(), _Decided.at(site, self)
        column = table.require(self.prediction, "--prediction")
        present = _meanings(column)[column.counts > 0]
        return Audited(
            outcomes=found.rows,
            consistency=consistency(*_other_columns(table, self), found.decisions),
            seen=tuple(bool(_meaning(value) in present) for value in self.predicted),
        )

    def suppress(self, reply: Audited, site: SiteData) -> Audited:
        found = _Decided.at(site, self)
        cells = SmallCells(site.rule, found.secret, self.must_round)
        counts, step = cells.table(reply.outcomes, "audit", found.people)
        shown = reply.consistency * (reply.consistency[1] >= site.rule.least)
        return Audited(outcomes=counts, consistency=shown, seen=reply.seen, rounded_to=step)

    def people(self, reply: Audited, site: SiteData) -> ArrayLike:
        return np.append(reply.outcomes, reply.consistency[1])

    def accepts(self, reply: Audited) -> bool:
        return (
            are_sums(reply.outcomes, (cell_count(self.groupings), 3, 2))
            and are_counts(reply.outcomes)
            and are_sums(reply.consistency, (2,))
            and 0 <= reply.consistency[0] <= 1
            and len(reply.seen) == len(self.predicted)
        )


@registered
class AuditCensus(Auditing, TablePoll):
    name = "audit-census"
    permission = "audit"
    leaves = (
        "The people in each group and cell of the audit, and whether this site has a small cell."
    )

    def sums(self, site: SiteData) -> np.ndarray:
        return self.of_table(_Decided.at(site, self).people[None], site.table().persons is not None)


@registered
class AuditTotal(Auditing, Statistic):
    name = "audit-total"
    permission = "audit"
    is_total = True
    bits = 0
    leaves = "Where sites round the audit's counts, the exact ones."
    behind = IN_TOTAL
    cover: Cover | None = None

    def sums(self, site: SiteData) -> np.ndarray:
        if self.cover is None:
            raise site.out_of_turn()
        found = _Decided.at(site, self)
        return self.cover.applied(found.rows[None], site.rule, found.secret, "audit")

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return _Decided.at(site, self).people


def _meaning(text: str) -> str:
    return FLAGS.get(category_key(text), category_key(text))


def _meanings(column: Column) -> np.ndarray:
    return np.array([_meaning(cell) for cell in column.cells])


def _decisions(table: Table, column: Column, request: Auditing) -> np.ndarray:
    if request.threshold is not None:
        scores = table.values(column)
        if np.isnan(scores).any():
            table.refuse(column, np.isnan(scores), "is no score. Fill it in, or remove the row.")
        return scores >= request.threshold
    meanings = _meanings(column)[column.codes]
    if request.predicted:
        return np.isin(meanings, [_meaning(value) for value in request.predicted])
    known = [["0"], ["1"]]
    if request.target:
        known = [[_meaning(text) for text in (c.name, *c.keys)] for c in request.target.classes]
    if (unknown := ~np.isin(meanings, [*known[0], *known[1]])).any():
        problem = (
            f"is not {'a class of the label' if request.target else 'yes or no'}. Name the values "
            "that mean a positive prediction with --predicted, or give --threshold for a score."
        )
        table.refuse(column, unknown, problem)
    return np.isin(meanings, known[1])


def _other_columns(table: Table, request: Auditing) -> tuple[np.ndarray, np.ndarray]:
    """What makes two people similar. The measure is local, so no schema need be agreed."""
    named = (request.prediction, *request.drop, *([request.target.name] if request.target else []))
    skipped = {*map(name_key, named), *(grouping.key for grouping in request.groupings)}
    numbers, codes = [np.zeros((len(table), 0))], [np.zeros((len(table), 0), int)]
    for column in (found for key, found in table.columns.items() if key not in skipped):
        values, varied = column.numbers[column.codes], (column.counts > 0).sum() > len(table) / 2
        if (np.isfinite(values) | column.blank[column.codes]).all():
            known = values[np.isfinite(values)]
            if len(known) and known.std() and not (varied and looks_like_identifier(column.name)):
                numbers.append(np.nan_to_num((values - known.mean()) / known.std()))
        elif not varied:
            codes.append(np.unique(column.keys, return_inverse=True)[1][column.codes])
    return np.column_stack(numbers), np.column_stack(codes)
