"""Polls on a model's inputs, which say what may go into a total and into a site's own sums."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, PositiveInt, SerializeAsAny

from fedmerit.core.frozen import Frozen
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.federation.disclosure.rule import Rule, owners_of, people_by
from fedmerit.federation.queries.numbers import Reach
from fedmerit.federation.query import Poll, registered
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.census.columns import UNRELATED, Part, own_withheld

Folds = Literal[1, 2, 5]


if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs


class Summed(Frozen):
    """Which rows are summed apart, and on which inputs. A subclass has a name of its own in `rows`.

    Attributes:
        rows: The training rows whole, both sides, or the model's folds.
        within_site: Whether each site's own mean is taken off, as by an intercept of its own.
    """

    rows: Literal["training", "both", "folds"]
    within_site: bool = False

    def row_sets(self, site: SiteData) -> list[Rows]:
        learner, rows = site.learner, site.learner.rows("training")
        if self.rows == "folds" and rows.folds is not None:
            return [rows.take(rows.folds == fold) for fold in range(learner.folds)]
        return [rows, learner.rows("validation")] if self.rows == "both" else [rows]

    def inputs(self, rows: Rows, learner: Learner) -> tuple["SparseInputs", range]:
        """With the columns among them that are numbers."""
        design = design_of(learner)
        return design.as_sparse(rows), design.number_columns

    def parts(self, site: SiteData, rule: Rule) -> list[Part]:
        classes, parts = len(site.learner.schema.target.classes), []
        for rows in self.row_sets(site):
            owners, sizes = owners_of(rows.persons), np.zeros(0, int)
            if classes:
                sizes = people_by(rows.targets.astype(int), classes, owners)
            inputs, numbers = self.inputs(rows, site.learner)
            parts.append(Part(inputs, owners, sizes, numbers, rule))
        return parts


def _by_rows(given: Any) -> Any:
    for kind in Summed.__subclasses__():
        if isinstance(given, dict) and given.get("rows") == kind.model_fields["rows"].default:
            return kind.model_validate(given)
    return given


def design_of(learner: Learner) -> DesignMatrix:
    return getattr(learner.model, "design", None) or DesignMatrix(learner.schema)


def parts_of(site: SiteData, summed: Summed, least: int = 1) -> list[Part]:
    """Only the last are kept, as they hold a copy of the rows."""
    rule, last = Rule(max(least, site.rule.least)), site.kept("parts", dict[object, list[Part]])
    if (key := (summed.model_copy(update={"within_site": False}), rule)) not in last:
        last.clear()
        last[key] = summed.parts(site, rule)
    return last[key]


class _OnInputs(Poll):
    permission = "prepare"
    only_in: ClassVar[tuple[str, ...]] = ("exact", "horizontal")
    summed: Annotated[SerializeAsAny[Summed], BeforeValidator(_by_rows)]


@registered
class ColumnCensus(_OnInputs):
    """`[parts, 3 * width + classes]`: who has each column, lacks it and is on its smaller side.

    For a number the last says whether a few may dominate it. Then comes each class.
    """

    name = "column-census"
    leaves = "The people with each level, missing value and class, among the training rows and in each fold."

    def sums(self, site: SiteData) -> np.ndarray:
        found = []
        for part in parts_of(site, self.summed, self.needed):
            fewest = part.fewest.copy()
            fewest[part.measured] += part.rule.is_few(part.people)
            found.append([*part.holders, *part.people - part.holders, *fewest, *part.classes])
        return np.array(found, float)


@registered
class ColumnReach(_OnInputs, Reach):
    """For each part, and each of these `numbers`."""

    name = "column-reach"
    leaves = "Who shares a number's spread, and who lies far beyond, among the training rows and by fold."
    numbers: tuple[int, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        tails = [
            part.tails[j] for part in parts_of(site, self.summed, self.needed) for j in self.numbers
        ]
        # The inputs are standardised, so their pooled mean is zero.
        centres = [own.middle * self.summed.within_site for own in tails]
        return self.of_tails(tails, centres).reshape(self.shape)


@registered
class RelationCensus(_OnInputs):
    """`[parts, width]`: where a few people break a relation between the columns that are not `withheld`.

    If it `counts`, the people who set each column apart from the earlier ones.
    """

    name = "relation-census"
    leaves = "The people who keep one column from following exactly from the others."
    withheld: tuple[PositiveInt, ...] = ()
    counts: bool = False

    def sums(self, site: SiteData) -> np.ndarray:
        found = np.zeros(self.shape)
        for own, part in zip(found, parts_of(site, self.summed, self.needed), strict=True):
            kept = ~np.isin(np.arange(part.width), self.withheld)
            if self.counts and part.people:
                exceptions = part.exceptions(kept)
                own[:] = np.where(exceptions == UNRELATED, part.holders, exceptions)
            elif part.people and part.has_room_for(int((kept & (part.holders > 0)).sum())):
                own[:] = part.rule.is_few(part.exceptions(kept))
        return found


@registered
class PairCensus(_OnInputs):
    """`[parts, pairs]` of these `columns`. Unlike a relation among many, it shows at the smallest site."""

    name = "pair-census"
    leaves = "For each two levels or missing values, the people who have just one of them."
    columns: tuple[PositiveInt, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        parts = parts_of(site, self.summed, self.needed)
        return np.array([part.differing(np.array(self.columns)) for part in parts])


@registered
class OwnColumns(_OnInputs):
    """`[1 + width]`: whether the site can give no sums of its own, and the columns that it must withhold."""

    name = "own-columns"
    only_in = ("exact", "regression", "open")
    leaves = "A count of one for each column that this site could not put into sums of its own."

    def sums(self, site: SiteData) -> np.ndarray:
        parts = parts_of(site, self.summed, self.needed)
        if any(part.rule.is_few(sizes_of(part, site.learner)).any() for part in parts):
            return np.eye(1, self.shape[0])[0]
        return np.append(0.0, own_withheld(parts, design_of(site.learner)))


def sizes_of(part: Part, learner: Learner) -> np.ndarray:
    """Its people, and those of each class. A Cox model's sums single out events, and not the rest."""
    return np.append(part.people, part.classes[learner.schema.target.time is not None :])
