"""Polls on a model's inputs, which say what may go into a total and into a site's own sums."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, PositiveInt, SerializeAsAny

from fedmerit.core import limits
from fedmerit.core.frozen import Frozen
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import MISSING, Target
from fedmerit.federation.coordinator.server import Federation, Verdict
from fedmerit.federation.disclosure import DOMINANCE, Rule, owners_of, people_by
from fedmerit.federation.queries.numbers import REACHES, Reach
from fedmerit.federation.query import Poll, registered
from fedmerit.federation.site.crowd import Crowd, Stacked
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.census.columns import (
    PEOPLE_A_COLUMN,
    UNRELATED,
    DesignedModel,
    Part,
    own_withheld,
    with_commonest,
)
from fedmerit.models.census.crowd import CrowdParts

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs

Folds = Literal[1, 2, 5]
# With more levels, only the missing values are compared in pairs.
_MOST_PAIRED = 500


class Summed(Frozen):
    """Which rows are summed apart, and on which inputs. A subclass has a name of its own in `rows`.

    Attributes:
        rows: The training rows whole, both sides apart, all together, or the model's folds.
        within_site: Whether each site's own mean is taken off, as by an intercept of its own.
    """

    rows: Literal["training", "both", "all", "folds"]
    within_site: bool = False

    def row_sets(self, site: SiteData) -> list[Rows]:
        learner, rows = site.learner, site.learner.rows("training")
        if self.rows == "folds" and rows.folds is not None:
            return [rows.take(rows.folds == fold) for fold in range(learner.folds)]
        if self.rows == "all":
            return [learner.fitted_rows(every_row=True)]
        return [rows, learner.rows("validation")] if self.rows == "both" else [rows]

    def stacked(self, crowd: Crowd) -> Stacked | None:
        """Every site's `row_sets`. None if their inputs depend on whose they are."""
        if design_of(crowd.first).sites:
            return None

        def make() -> Stacked:
            return Stacked.of([rows for site in crowd.sites for rows in self.row_sets(site)])

        return crowd.kept(self, make)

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
    model = learner.model
    return model.design if isinstance(model, DesignedModel) else DesignMatrix(learner.schema)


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

    def parts(self, site: SiteData) -> list[Part]:
        return parts_of(site, self.summed, self.needed)

    def crowd_parts(self, crowd: Crowd) -> CrowdParts | None:
        if (stacked := self.summed.stacked(crowd)) is None:
            return None
        inputs, numbers = self.summed.inputs(stacked.rows, crowd.first)
        rule = Rule(max(self.needed, crowd.first.rule.least))
        return CrowdParts(stacked, len(stacked.sizes) // len(crowd.sites), inputs, numbers, rule)


@registered
class ColumnCensus(_OnInputs):
    """`[parts, 3 * width + classes]`: who has each column, lacks it and is on its smaller side.

    For a number the last says whether a few may dominate it. Then comes each class.
    """

    name = "column-census"
    leaves = "The people with each level, missing value and class, among the training rows and in each fold."

    def sums(self, site: SiteData) -> np.ndarray:
        found = []
        for part in self.parts(site):
            fewest = part.fewest.copy()
            fewest[part.measured] += part.rule.is_few(part.people)
            found.append([*part.holders, *part.people - part.holders, *fewest, *part.classes])
        return np.array(found, float)

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        if (parts := self.crowd_parts(crowd)) is None:
            return None
        people, fewest = parts.stacked.sizes[:, None], parts.fewest.copy()
        fewest[:, parts.measured] += parts.rule.is_few(people)
        found = [parts.holders, people - parts.holders, fewest]
        if classes := len(crowd.first.schema.target.classes):
            found.append(parts.tally(parts.stacked.rows.targets.astype(int)[:, None], classes))
        return parts.total(np.hstack(found))


@registered
class ColumnReach(_OnInputs, Reach):
    """For each part, and each of these `numbers`."""

    name = "column-reach"
    leaves = "Who shares a number's spread, and who lies far beyond, among the training rows and by fold."
    numbers: tuple[int, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        tails = [part.tails(j) for part in self.parts(site) for j in self.numbers]
        # The inputs are standardised, so their pooled mean is zero.
        centres = [own.middle * self.summed.within_site for own in tails]
        return self.of_tails(tails, centres).reshape(self.shape)

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        if (parts := self.crowd_parts(crowd)) is None:
            return None
        if self.bounds is None:
            return parts.sharing(self.numbers, self.summed.within_site, REACHES)
        return parts.beyond(self.numbers, self.summed.within_site, self.bounds)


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
        for own, part in zip(found, self.parts(site), strict=True):
            kept = ~np.isin(np.arange(part.width), self.withheld)
            if self.counts and part.people:
                exceptions = part.exceptions(kept)
                own[:] = np.where(exceptions == UNRELATED, part.holders, exceptions)
            elif part.people and (kept & (part.holders > 0)).sum() <= part.most_columns:
                own[:] = part.rule.is_few(part.exceptions(kept))
        return found

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        """Most tiny sites have too few people for their columns, and so add nothing."""
        if self.counts or (parts := self.crowd_parts(crowd)) is None:
            return None
        used = np.delete(parts.holders > 0, self.withheld, axis=1).sum(axis=1)
        adds = (used <= parts.stacked.sizes // PEOPLE_A_COLUMN) & (parts.stacked.sizes > 0)
        sites = compress(crowd.sites, adds.reshape(-1, parts.count).any(axis=1))
        return sum(map(self.sums, sites), np.zeros(self.shape))


@registered
class PairCensus(_OnInputs):
    """`[parts, pairs]` of these `columns`. Unlike a relation among many, it shows at the smallest site."""

    name = "pair-census"
    leaves = "For each two levels or missing values, the people who have just one of them."
    columns: tuple[PositiveInt, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        return np.array([part.differing(np.array(self.columns)) for part in self.parts(site)])

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        if (parts := self.crowd_parts(crowd)) is None:
            return None
        return parts.differing(self.columns)


@registered
class OwnColumns(_OnInputs):
    """`[1 + width]`: whether the site can give no sums of its own, and the columns that it must withhold."""

    name = "own-columns"
    only_in = ("exact", "regression", "open")
    leaves = "A count of one for each column that this site could not put into sums of its own."

    def sums(self, site: SiteData) -> np.ndarray:
        parts = self.parts(site)
        if any(part.rule.is_few(sizes_of(part, site.learner)).any() for part in parts):
            return np.eye(1, self.shape[0])[0]
        return np.append(0.0, own_withheld(parts, design_of(site.learner)))


def classes_shown(target: Target) -> slice:
    """Those that a fit's sums single out. With times to an event, that is the events and not the rest."""
    return slice(1 if target.time else 0, None)


def sizes_of(part: Part, learner: Learner) -> np.ndarray:
    """Its people, and those of each class that is shown."""
    return np.append(part.people, part.classes[classes_shown(learner.schema.target)])


def outweighed(
    poll: Callable[[tuple[int, ...], np.ndarray | None], Verdict],
    shape: tuple[int, ...],
    least: int,
) -> np.ndarray:
    """For each column, the distance beyond which a few people outweigh the rest, or else infinity.

    It is zero where all but a few have the same value. `poll` takes a `Reach`'s shape and bounds.
    """
    is_shared = poll((*shape, len(REACHES)), None).enough
    steps = is_shared.sum(axis=-1)
    # At the last reach that enough people share, the rest have about `least - 1` times its square.
    bounds = DOMINANCE * (least - 1) ** 0.5 * np.append(0, REACHES)[steps]
    # Numbers on a scale beyond all the reaches are taken as they are.
    bounds[(steps == 1) | (steps == len(REACHES))] = 2 * limits.MAGNITUDE
    return np.where(poll(shape, bounds).anyone, bounds, np.inf)


@dataclass(frozen=True)
class Census:
    """Of `width` columns, in each of the `parts` into which the rows are `summed`.

    `least` is by default that of the study's rule.
    """

    federation: Federation
    summed: Summed
    parts: int
    width: int
    classes: int
    least: int | None = None

    def few(self, numbers: range = range(0)) -> tuple[np.ndarray, np.ndarray]:
        """The columns, and the classes, that a few people have, lack or dominate in some part."""
        verdict = self._poll(ColumnCensus, (self.parts, 3 * self.width + self.classes))
        sides = verdict.few[:, : 3 * self.width].reshape(self.parts, 3, -1)
        few = np.asarray(sides[:, : 2 + self.summed.within_site].any(axis=(0, 1)))
        doubted = verdict.anyone[:, 2 * self.width :].sum(axis=0)
        few[numbers] = sides[:, 0, numbers].any(axis=0)
        if asked := [place for place, column in enumerate(numbers) if doubted[column]]:
            few[np.array(numbers)[asked]] |= self._dominated(tuple(asked))
        return few, verdict.few[:, 3 * self.width :].sum(axis=0) > 0

    def twins(self, design: DesignMatrix, withheld: np.ndarray) -> np.ndarray:
        """The other columns that mark the same people as an earlier one, but for a few."""
        blocks = [block for block in design.blocks if block.kind in ("category", "indicator")]
        pairs = (pair for block in blocks for pair in zip(block.columns, block.levels, strict=True))
        levels = {column: level for column, level in pairs if not withheld[column]}
        columns = [c for c in levels if len(levels) <= _MOST_PAIRED or levels[c] == MISSING]
        found, later = np.zeros(self.width, bool), np.triu_indices(len(columns), 1)[1]
        if len(later):
            few = self._poll(PairCensus, (self.parts, len(later)), columns=columns).few
            found[np.array(columns)[later[few.any(axis=0)]]] = True
        return found

    def exceptions(self, withheld: np.ndarray) -> np.ndarray:
        """The other columns that follow from earlier ones for all but a few people."""
        columns, shape = np.flatnonzero(withheld).tolist(), (self.parts, self.width)
        if (doubted := self._poll(RelationCensus, shape, withheld=columns).anyone).any():
            doubted &= ~self._poll(RelationCensus, shape, withheld=columns, counts=True).enough
        return np.asarray(doubted.any(axis=0))

    def withheld(
        self, design: DesignMatrix, also: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """What a total over these parts must leave out, and the rare classes."""
        withheld, classes = self.few(design.number_columns)
        withheld = with_commonest(withheld if also is None else withheld | also, design)
        withheld = with_commonest(withheld | self.twins(design, withheld), design)
        withheld[0] = False
        while (more := self.exceptions(withheld)).any():
            withheld |= more
        return withheld, classes

    @property
    def _least(self) -> int:
        return self.least or self.federation.rule.least

    def _poll(self, kind: Callable[..., Poll], shape: tuple[int, ...], **own: object) -> Verdict:
        query = kind(summed=self.summed, shape=shape, needed=self._least, **own)
        return self.federation.poll(query)

    def _dominated(self, numbers: tuple[int, ...]) -> np.ndarray:
        def poll(shape: tuple[int, ...], bounds: np.ndarray | None) -> Verdict:
            return self._poll(ColumnReach, shape, numbers=numbers, bounds=bounds)

        return np.isfinite(outweighed(poll, (self.parts, len(numbers)), self._least)).any(axis=0)
