"""From a site's table to the rows that a study uses.

Reading a site's table, and encoding it for a model.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveInt

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed
from fedmerit.data import summarising
from fedmerit.data.encoding import Rows, encode, missing_inputs
from fedmerit.data.follow_up import timed_rows
from fedmerit.data.persons import with_known_persons, with_persons
from fedmerit.data.reading.table import Table, each_cell_alone
from fedmerit.data.settings import Dialect
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import ColumnProfile, Profile
from fedmerit.federation.disclosure.rule import Rule, people_in
from fedmerit.federation.messages import COORDINATOR, Preparation, Prepared
from fedmerit.federation.model import Model
from fedmerit.federation.query import NoisedStatistic, Query, registered
from fedmerit.federation.site import private_rows
from fedmerit.federation.site.site_data import SiteData


def usable_rows(site: str, table: Table, request: Preparation, model: Model) -> tuple[Rows, int]:
    """The encoded rows, and how many of the table's have a missing input."""
    schema = request.agreed
    rows = replace(encode(table, schema, dtype=model.dtype), site=site)
    if problem := model.label_problem(rows.targets):
        table.refuse(table.require(schema.target.name, "--label"), *problem)
    missing = missing_inputs(rows, schema)
    complete = missing.sum(axis=1) == 0
    if request.complete_cases and not complete.any():
        counts = missing.sum(axis=0)
        worst = [schema.features[i].name for i in np.argsort(-counts, stable=True) if counts[i]]
        raise InputError(
            f"{table.where}: no row is complete, so --complete-cases leaves nothing. The columns most "
            f"often missing are {listed(worst, 3)}. Give them to --drop, or remove --complete-cases."
        )
    return rows.take(complete) if request.complete_cases else rows, int((~complete).sum())


@registered
class Describe(Query):
    """Read your table, and say how many cells of each column are numbers, dates or gaps.

    Of the `person` column, say only how many different ids it has. Leave out rows without a `time`.
    `min_count` holds for the rest of the study. A dialect that reads `by_cell` starts a private one:
    give only the header, and from now on nothing without noise.
    """

    name = permission = "describe"
    reply = Profile
    leaves = (
        "The file's name, fingerprint and numbers of rows and people. The name of every column that the "
        "policy shows, used or not, with how many of its cells are numbers, dates, distinct or empty."
    )
    behind = "A small count of empty, filled or left-out cells is raised until it is enough."
    label: str | None
    dialect: Dialect
    min_count: PositiveInt
    person: str | None = None
    time: str | None = None

    def compute(self, site: SiteData) -> Profile:
        whole, site.rule = site.read(self.dialect, self.label), Rule(self.min_count)
        site.is_private = self.dialect.by_cell
        if site.is_private:
            whole = each_cell_alone(whole, self.dialect)
            whole = with_known_persons(whole, self.person) if self.person else whole
            whole.require(self.label or "", "--label")
            site.hold(whole, self.label)
            return private_rows.profile(whole).model_copy(update={"min_count": self.min_count})
        table = whole if self.label is None else summarising.labelled_rows(whole, self.label)
        unlabelled = len(whole) - len(table)
        table = timed_rows(table, self.time) if self.time else table
        # The coordinator's own file may well have one row a person, and no ids.
        if self.person and (site.name != COORDINATOR or name_key(self.person) in table.columns):
            table = with_persons(table, self.person)
        site.hold(table, self.label)
        return Profile(
            file=table.file,
            sha256=table.sha256,
            reading=table.reading,
            doubts=table.doubts,
            rows=len(table),
            min_count=self.min_count,
            unlabelled=unlabelled,
            untimed=len(whole) - unlabelled - len(table),
            people=None if table.persons is None else len(np.unique(table.persons)),
            columns={key: summarising.profile_column(c) for key, c in table.columns.items()},
            example_shape=table.examples.shape if table.examples else None,
            example_is_integer=bool(table.examples and table.examples.is_integer),
        )

    def suppress(self, reply: Profile, site: SiteData) -> Profile:
        rule, table, columns = site.rule, site.table() if reply.people else None, {}
        for key, own in reply.columns.items():
            people = None
            if table is not None:
                empty = table.columns[key].blank[table.columns[key].codes]
                people = people_in(~empty, table.persons), people_in(empty, table.persons)
            columns[key] = _with_filled(own, rule.part(own.filled, reply.rows, people))
        left_out = {name: rule.raised(getattr(reply, name)) for name in ("unlabelled", "untimed")}
        return reply.model_copy(update={"columns": columns, **left_out})

    def people(self, reply: Profile, site: SiteData) -> ArrayLike:
        sides = [n for own in reply.columns.values() for n in (own.filled, reply.rows - own.filled)]
        # A site too small for two such parts says only whether a column has each kind of cell.
        return [
            reply.unlabelled,
            reply.untimed,
            *(sides if reply.rows >= 2 * site.rule.least else ()),
        ]

    def accepts(self, reply: Profile) -> bool:
        labelled = self.label is None or name_key(self.label) in reply.columns
        counted = reply.rows > 0 or self.dialect.by_cell
        return labelled and counted and len(reply.columns) <= limits.COLUMNS

    @property
    def is_private(self) -> bool:
        return self.dialect.by_cell and self.label is not None and self.time is None

    @property
    def hides_own_part(self) -> bool:
        return True


def _with_filled(column: ColumnProfile, filled: int) -> ColumnProfile:
    """Counts that were of all its filled cells still are, and the others still are not."""
    if filled == column.filled:
        return column
    counts = {
        name: getattr(column, name) for name in ("distinct", "numbers", "distinct_numbers", "dates")
    }
    if column.filled < filled:
        # Two values in five cells must not pass for five different ones.
        counts = {name: counts[name] for name in ("numbers", "dates")}
    moved = {
        n: filled if own == column.filled else min(own, filled - 1) for n, own in counts.items()
    }
    return column.model_copy(update={"filled": filled, **moved})


@registered
class Prepare(Preparation, Query):
    name = permission = "prepare"
    prepares = True
    reply = Prepared
    leaves = (
        "The numbers of training, held-out and incomplete rows, the score of guessing, and how well each "
        "input predicts the label."
    )
    behind = (
        "If the held-out people would be too few, a site holds out enough, or none if that is over half. "
        "A small count of incomplete rows is raised."
    )
    only_in = ("horizontal",)

    def compute(self, site: SiteData) -> Prepared:
        model, table, incomplete = site.build(self.model, self.agreed), site.table(), 0
        if site.is_private:
            rows, site.other_rows = private_rows.usable_rows(site.name, table, self, model.dtype)
        else:
            rows, incomplete = usable_rows(site.name, table, self, model)
        counted = {"rows_incomplete": incomplete} if self.protection != "noise" else {}
        return site.prepare(rows, self, model).ready().model_copy(update=counted)

    def suppress(self, reply: Prepared, site: SiteData) -> Prepared:
        raised = reply.rows_incomplete and site.rule.raised(reply.rows_incomplete)
        return reply.model_copy(update={"rows_incomplete": raised})

    def people(self, reply: Prepared, site: SiteData) -> ArrayLike:
        return [site.learner.people("validation"), reply.rows_incomplete or 0]

    def accepts(self, reply: Prepared) -> bool:
        if self.protection == "noise":
            return reply.groups != 1 and ("loss" in reply.chance) == (self.holdout > 0)
        scores = reply.rows_validation > 0 and self.protection != "masks"
        trains = reply.rows_train > 0 or self.holdout == 1
        return trains and reply.groups != 1 and ("loss" in reply.chance) == scores

    @property
    def is_private(self) -> bool:
        # These would put a row on both sides, or choose its side by the other rows.
        resplits = self.every_row or self.trial or self.model.folds
        exact = self.as_peer or self.agreed.target.time is not None
        return self.protection == "noise" and not (resplits or exact)

    @property
    def hides_own_part(self) -> bool:
        return self.protection is not None and not self.as_peer


class _NoisedCounts(NoisedStatistic):
    only_in = ("epsilon",)

    @property
    def hides_own_part(self) -> bool:
        return True


@registered
class CountCells(_NoisedCounts):
    name = "count-cells"
    permission = "describe"
    leaves = "The number of labelled rows, and of each column's numbers, dates and words."
    columns: tuple[str, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        return private_rows.cell_counts(
            private_rows.labelled(site.table(), site.label), self.columns
        )

    @property
    def sensitivity(self) -> float:
        return math.sqrt(1 + len(self.columns))


@registered
class CountRows(_NoisedCounts):
    """Each row is in one of the first four."""

    name = "count-rows"
    permission = "prepare"
    leaves = "The rows for training, for validation, unused, of an unknown class, and with an unread cell."
    shape: tuple[PositiveInt, ...] = (5,)

    def sums(self, site: SiteData) -> np.ndarray:
        learner = site.learner
        return np.append(
            [learner.people("training"), learner.people("validation")], site.other_rows
        )

    @property
    def sensitivity(self) -> float:
        return math.sqrt(2)
