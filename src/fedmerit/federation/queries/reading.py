"""Reading a site's table, and encoding it as the rows that a study uses."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveInt

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.data.agreeing import summarising
from fedmerit.data.agreeing.summaries import LEFT_OUT, ColumnProfile, Profile
from fedmerit.data.encoding import Rows, encode, is_complete, missing_inputs
from fedmerit.data.evaluation import with_derived
from fedmerit.data.follow_up import time_faults, timed_rows, with_times
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.identities import each_row_a_person, with_known_persons, with_persons
from fedmerit.data.reading.table import Table, each_cell_alone
from fedmerit.data.recoding import coded_entries, harmonised
from fedmerit.data.selection import Selection, are_later, eligible, matched_values, truth_of
from fedmerit.data.settings import Dialect, time_columns
from fedmerit.federation.disclosure import Rule, people_in
from fedmerit.federation.messages import COORDINATOR, Preparation, Prepared
from fedmerit.federation.model import Model
from fedmerit.federation.query import NoisedStatistic, Query, registered
from fedmerit.federation.site import private
from fedmerit.federation.site.filters import safe_rows
from fedmerit.federation.site.site_data import SiteData

_COUNTS = "distinct", "numbers", "distinct_numbers", "dates"


@registered
class Describe(Query):
    """Read your table, and say how many cells of each column are numbers, dates or missing.

    Of the `person` column, say only how many different ids it has. Leave out rows without a `time`.
    `min_count` holds for the rest of the study. A dialect that reads `by_cell` starts a private one:
    give only the header, and from now on nothing without noise.
    """

    name = permission = "describe"
    reply = Profile
    hides_own_part: ClassVar[bool] = True
    leaves = (
        "The file's name, fingerprint and numbers of rows and people. The name and any label of every "
        "column that the policy shows, used or not, with how many of its cells are numbers, dates, distinct "
        "or empty. Which values that the study names occur, and whether missing or doubled times "
        "go with the label."
    )
    behind = (
        "A small count of empty, filled or left-out cells is raised until it is enough. Where a filter "
        "would set too few people apart, alone or with earlier ones, this site withholds further rows."
    )
    label: str | None
    dialect: Dialect
    min_count: PositiveInt
    person: str | None = None
    time: str | None = None
    selection: Selection = Selection()

    def compute(self, site: SiteData) -> Profile:
        whole, site.rule = site.read(self.dialect, self.label), Rule(self.min_count)
        site.is_private = self.dialect.by_cell
        whole = each_cell_alone(whole, self.dialect) if site.is_private else whole
        whole, changed = harmonised(whole, self.dialect)
        renames = (
            own for own in self.dialect.changes if own.option == "rename" and own.entry in changed
        )
        site.sources = {name_key(own.name): own.column for own in renames}
        if self.time and name_key(self.time) not in whole.columns:
            parts = (site.sources.get(name_key(own), own) for own in time_columns(self.time))
            site.sources[name_key(self.time)] = ",".join(parts)
        lacks_person = bool(self.person) and name_key(self.person or "") not in whole.columns
        found: dict[str, Any] = {"changed": changed, "lacks_person": lacks_person}
        if site.is_private:
            table = self._private_rows(self._with_people(whole, site, lacks_person))
            columns = {key: _unread(own) for key, own in table.columns.items()}
            found |= {"columns": columns, "sha256": "", "doubts": (), "rows": 0, "unlabelled": 0}
        else:
            table, counts = self._rows(whole, site, lacks_person)
            found |= counts | {
                "columns": {key: summarising.profile_column(c) for key, c in table.columns.items()},
                "sha256": table.sha256,
                "doubts": table.doubts,
                "matched": matched_values(whole, self.selection.where),
                "coded": coded_entries(whole, self.dialect),
                "elsewhere": whole.elsewhere,
                "rows": len(table),
                "people": None if table.persons is None else len(np.unique(table.persons)),
            }
        site.hold(table, self.label)
        return self._profile(table, **found)

    def _with_people(self, table: Table, site: SiteData, lacks_person: bool) -> Table:
        if not self.person or (lacks_person and site.name == COORDINATOR):
            return table
        if lacks_person:
            return each_row_a_person(table, site.name)
        return (with_known_persons if site.is_private else with_persons)(table, self.person)

    def _private_rows(self, table: Table) -> Table:
        table.require(self.label or "", "--label")
        where = self.selection.where
        return table.take(np.flatnonzero(eligible(table, where, True))) if where else table

    def _rows(
        self, whole: Table, site: SiteData, lacks_person: bool
    ) -> tuple[Table, dict[str, Any]]:
        """With how many are left out for each reason, and any faults of their times."""
        asked, rule = self.selection, site.rule if site.guarded else Rule()
        table = whole if self.label is None else summarising.labelled_rows(whole, self.label)
        counts: dict[str, Any] = {"unlabelled": len(whole) - len(table)}
        if asked.where:
            truth = truth_of(table, asked.where)
            wanted, counts["undecided"] = truth == 1, int(np.isnan(truth).sum())
            people = self._with_people(table, site, lacks_person)
            safe = safe_rows(people, wanted, rule, site.filters)
            if not safe.any():
                raise InputError(
                    f"{table.where}: {'too few people (--min-count)' if rule.least > 1 else 'no rows'} meet "
                    f"--where {quoted(asked.where, 200)}. Check its values against this file's, or leave "
                    "this site out."
                )
            counts |= {"filtered": int((~safe).sum()), "withheld": int((wanted & ~safe).sum())}
            table = table.take(np.flatnonzero(safe))
        if asked.holdout_after:
            table = replace(table, later=are_later(table, asked.holdout_after))
        for expression in asked.derived:
            table = with_derived(table, expression)
        if self.time:
            timed = timed_rows(
                with_times(table, self.time, asked.start, asked.entry), self.time, asked.entry
            )
            if self.label is not None:
                faults = time_faults(table, timed, self.time, self.label, site.rule.least)
                counts["time_faults"] = tuple(dict.fromkeys(faults))
            table, counts["untimed"] = timed, len(table) - len(timed)
        table = self._with_people(table, site, lacks_person)
        if table.later is not None:
            later = _whole_people(table.later, table.persons)
            table = replace(table, later=safe_rows(table, later, rule, site.filters))
        return table, counts

    def _profile(self, table: Table, **of_rows: Any) -> Profile:
        return Profile(
            file=table.file,
            reading=table.reading,
            min_count=self.min_count,
            example_shape=table.examples.shape if table.examples else None,
            example_is_integer=bool(table.examples and table.examples.is_integer),
            **of_rows,
        )

    def suppress(self, reply: Profile, site: SiteData) -> Profile:
        rule, table, columns = site.rule, site.table() if reply.people else None, {}
        for key, own in reply.columns.items():
            people = None
            if table is not None:
                empty = table.columns[key].blank[table.columns[key].codes]
                people = people_in(~empty, table.persons), people_in(empty, table.persons)
            columns[key] = _with_filled(own, rule.part(own.filled, reply.rows, people))
        left_out = {name: rule.raised(getattr(reply, name)) for name in LEFT_OUT}
        return reply.model_copy(update={"columns": columns, **left_out})

    def people(self, reply: Profile, site: SiteData) -> ArrayLike:
        sides = [n for own in reply.columns.values() for n in (own.filled, reply.rows - own.filled)]
        # A site too small for two such parts says only whether a column has each kind of cell.
        is_small = reply.rows < 2 * site.rule.least
        return [*(getattr(reply, name) for name in LEFT_OUT), *(() if is_small else sides)]

    def accepts(self, reply: Profile) -> bool:
        labelled = self.label is None or name_key(self.label) in reply.columns
        counted = reply.rows > 0 or self.dialect.by_cell
        return labelled and counted and len(reply.columns) <= limits.COLUMNS

    @property
    def is_private(self) -> bool:
        only_filters = self.selection == Selection(where=self.selection.where)
        return (
            self.dialect.by_cell and self.label is not None and self.time is None and only_filters
        )


def _whole_people(later: np.ndarray, persons: np.ndarray | None) -> np.ndarray:
    """Someone with an earlier row is not new to the model, and so is not held out."""
    return later if persons is None else ~np.isin(persons, persons[~later])


def _unread(column: Column) -> ColumnProfile:
    nothing = dict.fromkeys(("filled", *_COUNTS), 0)
    return ColumnProfile(
        name=column.name,
        whole=False,
        counts_rows=False,
        unit="",
        **nothing,
        **summarising.declarations(column),
    )


def _with_filled(column: ColumnProfile, filled: int) -> ColumnProfile:
    """Counts that were of all its filled cells still are, and the others still are not."""
    if filled == column.filled:
        return column
    moved = {"filled": filled}
    # Two values in five cells must not pass for five different ones.
    for name in ("numbers", "dates") if column.filled < filled else _COUNTS:
        own = getattr(column, name)
        moved[name] = filled if own == column.filled else min(own, filled - 1)
    return column.model_copy(update=moved)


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
            rows, site.other_rows = private.usable_rows(site.name, table, self, model.dtype)
        else:
            rows, incomplete = self._usable_rows(site, table, model)
        counted: dict[str, Any] = (
            {} if self.protection == "noise" else {"rows_incomplete": incomplete}
        )
        if not site.guarded:
            counted |= {"copies": site.copies.lines, "design_effect": site.copies.design_effect}
        return site.prepare(rows, self, model).ready().model_copy(update=counted)

    def _usable_rows(self, site: SiteData, table: Table, model: Model) -> tuple[Rows, int]:
        """The encoded rows, and how many of the table's have a missing input."""
        schema = self.agreed
        rows = replace(encode(table, schema, dtype=model.dtype), site=site.name)
        if problem := model.label_problem(rows.targets):
            table.refuse(table.require(schema.target.name, "--label"), *problem)
        if site.name != COORDINATOR:
            rows = replace(rows, kin=site.find_copies(table, schema).kin)
        complete = is_complete(rows, schema)
        if self.complete_cases and not complete.any():
            counts = missing_inputs(rows, schema).sum(axis=0)
            worst = [schema.features[i].name for i in np.argsort(-counts, stable=True) if counts[i]]
            raise InputError(
                f"{table.where}: no row is complete, so --complete-cases leaves nothing. The columns most "
                f"often missing are {listed(worst, 3)}. Give them to --drop, or remove --complete-cases."
            )
        return rows.take(complete) if self.complete_cases else rows, int((~complete).sum())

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
    hides_own_part: ClassVar[bool] = True


@registered
class CountCells(_NoisedCounts):
    name = "count-cells"
    part = 0.03
    permission = "describe"
    leaves = "The number of labelled rows, and of each column's numbers, dates and words."
    columns: tuple[str, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        """A word such as "no" or "F" counts as a word."""
        table = private.labelled(site.table(), site.label)
        counts = [len(table)]
        for key in self.columns:
            if (column := table.columns.get(key)) is None:
                counts += [0, 0, 0]
                continue
            is_number = np.isfinite(column.numbers) & column.cells.str.contains(r"\d").to_numpy()
            is_date = np.isfinite(column.days) & ~is_number
            kinds = is_number, is_date, ~(is_number | is_date | column.blank)
            counts += [column.counts[cells].sum() for cells in kinds]
        return np.array(counts, float)

    @property
    def sensitivity(self) -> float:
        return math.sqrt(1 + len(self.columns))


@registered
class CountRows(_NoisedCounts):
    """Each row is in one of the first four."""

    name = "count-rows"
    part = 0.02
    permission = "prepare"
    leaves = "The rows for training, for validation, unused, of an unknown class, and with an unread cell."
    shape: tuple[PositiveInt, ...] = (5,)

    def sums(self, site: SiteData) -> np.ndarray:
        used = [site.learner.people("training"), site.learner.people("validation")]
        return np.append(used, site.other_rows)

    @property
    def sensitivity(self) -> float:
        return math.sqrt(2)
