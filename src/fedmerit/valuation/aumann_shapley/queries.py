"""What a site is asked for the Aumann-Shapley value, and what may leave it."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.core import limits
from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows, join_rows
from fedmerit.data.schema import WILD_LIMIT
from fedmerit.federation.messages import Ring, Routed, Sums
from fedmerit.federation.query import NOBODY, Query, Statistic, are_counts, registered
from fedmerit.federation.site.crowd import Crowd, Stacked
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.census.queries import Folds, Summed, parts_of, sizes_of
from fedmerit.valuation.aumann_shapley.basis import (
    BasisShape,
    FoldSums,
    PathPoint,
    basis_of,
    drawn_in,
    marginal_value,
)
from fedmerit.valuation.aumann_shapley.crowd import ValuedCrowd
from fedmerit.valuation.aumann_shapley.valued_rows import ValuedRows

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs


class SketchHead(NamedTuple):
    """The rows or people that count, the rows dropped as exact copies, and two figures of `Copies`."""

    units: float
    copies: float
    near: float
    design_effect: float
    fingerprint: float


HEAD = len(SketchHead._fields)


class OfValuedRows(Statistic):
    permission = "differentiate"
    only_in: ClassVar[tuple[str, ...]] = ("exact", "horizontal")

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return [valued_rows(site).units if reply.sums.any() else 0]


@registered
class RowSketch(OfValuedRows):
    """The `SketchHead`.

    If the shape has room, how many of the rows are distinctive, and a count sketch of these
    (Charikar et al. 2002), in which rows that two sites share show.
    """

    name = "row-sketch"
    leaves = (
        "How many rows count, how many are copies or near-copies, one hash of them all, and a sketch "
        "of their hashes. Which rows are copies stays here."
    )
    behind = "A site with under 20 rows, or too few people, gives no hash and no sketch."

    def sums(self, site: SiteData) -> np.ndarray:
        site.drop_table()
        rows = valued_rows(site)
        sketch = np.zeros(0) if self.hides_own_part else rows.sketch()
        near, effect = site.rule.raised(site.copies.near), round(site.copies.design_effect, 2)
        return np.append(
            SketchHead(rows.units, rows.copies, near, effect, rows.fingerprint), sketch
        )

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return [valued_rows(site).units if reply.sums[HEAD - 1 :].any() else 0]

    @property
    def hides_own_part(self) -> bool:
        return self.shape == (HEAD,)

    def is_plausible(self, sums: np.ndarray) -> bool:
        head = SketchHead(*sums[:HEAD])
        counts = np.delete(sums[: HEAD + 1], head._fields.index("design_effect"))
        return are_counts(counts) and head.units > 0 and head.design_effect >= 1


@registered
class LabelCounts(OfValuedRows):
    name = "label-counts"
    is_total = True
    bits = 0
    leaves = "For a numeric label, the rows below each of some values."
    behind = "Each count is rounded, in steps of enough people."
    cuts: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        if site.learner.schema.target.classes:
            raise site.learner.mismatch()
        return valued_rows(site).label_counts(self.cuts)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return np.diff(np.sort(reply.sums), prepend=0)

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums)


class AtPoint(OfValuedRows):
    is_dense = True
    point: PathPoint

    def rows(self, site: SiteData) -> ValuedRows:
        self._require_fit(site.learner)
        return valued_rows(site)

    def crowd_rows(self, crowd: Crowd) -> ValuedCrowd:
        self._require_fit(crowd.first)
        return valued_crowd(crowd)

    def _require_fit(self, learner: Learner) -> None:
        shape = learner.schema.target.outputs, self.point.basis.width
        if self.point.model.shape != shape or shape[1] > limits.NEWTON_PARAMETERS:
            raise learner.mismatch()

    def own_figures(self, site: SiteData) -> bool:
        """Whether it has enough people to give any."""
        return not site.learner.guard.is_few(valued_rows(site).units)

    @property
    def parameters(self) -> int:
        return self.point.model.shape[-1] - self.point.basis.has_constant


@registered
class PathSums(AtPoint):
    """Packed `FoldSums` of all the site's rows, at one point of the path."""

    name = "path-sums"
    is_total = True
    bits = 26
    leaves = (
        "To value the sites: gradients and Hessians by fold, and randomly weighted gradients for "
        "the intervals."
    )
    behind = (
        "In every fold, each input and class has enough people at all sites together. Other "
        "inputs are left out."
    )

    def sums(self, site: SiteData) -> np.ndarray:
        return self.rows(site).sums(self.point)

    def total_of(self, crowd: Crowd) -> np.ndarray:
        return self.crowd_rows(crowd).total(self.point)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        parts = parts_of(site, ValuedFolds(folds=self.point.folds, basis=self.point.basis))
        return [n for part in parts for n in (*sizes_of(part, site.learner), *part.fewest)]

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:1])


@registered
class OwnValue(AtPoint):
    """The sum of the site's `marginal_value` over the nodes of the path, each at one of the `models`.

    With `of_small_sites`, only a site too small to give its own answers, within a total.
    """

    name = "own-value"
    permission = "appraise"
    leaves = "This site's own value and its errors, which it computes from the totals."
    behind = "They are over all its people. Sites with too few give theirs only as one total."
    models: np.ndarray
    shifts: np.ndarray
    directions: np.ndarray
    of_small_sites: bool = False

    def sums(self, site: SiteData) -> np.ndarray:
        rows, total, point = self.rows(site), np.zeros(self.shape), self.point
        if self.own_figures(site) == self.of_small_sites:
            return total
        for model, *node in zip(self.models, self.shifts, self.directions, strict=True):
            sums = rows.sums(point.model_copy(update={"model": model}))
            total += marginal_value(FoldSums.unpacked(sums, point.folds, *model.shape), *node)
        return total

    def compute_all(self, crowd: Crowd) -> list[Sums]:
        rows, total = self.crowd_rows(crowd), np.zeros((len(crowd.sites), *self.shape))
        for model, *node in zip(self.models, self.shifts, self.directions, strict=True):
            total += rows.marginal_values(self.point.model_copy(update={"model": model}), *node)
        total[crowd.first.guard.is_few(rows.units) != self.of_small_sites] = 0
        return [Sums(sums=own) for own in total]

    @property
    def hides_own_part(self) -> bool:
        return True


@registered
class PadProducts(Query):
    """For the `PathSums` that were masked under this ring, each neighbour's pad times the `weights`.

    With the masked sums, these give each site's value at that node, whatever it claims.
    """

    name = "pad-products"
    permission = "appraise"
    reply = Routed
    only_in = ("exact", "horizontal", "open")
    leaves = (
        "Only if the sites' values miss their total: one number for each neighbour's mask, which "
        "shows who misreported."
    )
    behind = "They give no more than each site's value, step by step."
    ring: Ring
    weights: np.ndarray

    def compute(self, site: SiteData) -> Routed:
        pads = site.ring_masks.pads(self.ring, len(self.weights))
        products = {other: (pad @ self.weights)[None] for other, pad in pads.items()}
        return Routed(mail={}, clear=products)

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        return NOBODY

    def accepts(self, reply: Routed) -> bool:
        forms = {other: (own.shape, own.dtype) for other, own in reply.clear.items()}
        return forms == dict.fromkeys(self.ring.neighbours, ((1,), np.uint64))


@registered
class FoldGradients(AtPoint):
    """`ValuedRows.fold_gradients` on the site's own view of its rows, or zeros if it has none."""

    name = "fold-gradients"
    only_in = ("exact", "horizontal", "open")
    leaves = "To show who helps whom, this site's own gradients by fold."
    behind = (
        "Each fold's rows are merged as for a trained model, and every row has a secret weight."
    )
    models: np.ndarray
    shifts: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        if (view := self.rows(site).own_view(self.point.folds)) is None:
            return np.zeros(self.shape)
        return view.fold_gradients(self.point, self.models, self.shifts)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        folds = valued_rows(site).by_fold(self.point.folds) if reply.sums.any() else []
        return [rows.people or len(rows) for rows in folds]


def valued_rows(site: SiteData) -> ValuedRows:
    def make() -> ValuedRows:
        learner = site.learner
        training, held = learner.rows("training"), learner.rows("validation")
        rows = join_rows([training] if held is training else [training, held])
        # Whatever the model, one slip of the pen must not move the money.
        wild = [place for place, feature in enumerate(learner.schema.numbers) if feature.has_wild]
        rows.numbers[:, wild] = rows.numbers[:, wild].clip(-WILD_LIMIT, WILD_LIMIT)
        return site.make(ValuedRows, rows, learner.schema, site.name, learner.seed, learner.rule)

    return site.kept(ValuedRows, make)


def valued_crowd(crowd: Crowd) -> ValuedCrowd:
    def make() -> ValuedCrowd:
        each = list(map(valued_rows, crowd.sites))
        return ValuedCrowd(each, crowd.first.schema, crowd.first.rule)

    return crowd.kept(ValuedCrowd, make)


class ValuedFolds(Summed):
    """The valuation's `folds`, on its `basis` or else on the design's columns."""

    rows: Literal["valued"] = "valued"  # type: ignore[assignment]
    folds: Folds = 1
    basis: BasisShape | None = None

    def row_sets(self, site: SiteData) -> list[Rows]:
        return valued_rows(site).by_fold(self.folds)

    def stacked(self, crowd: Crowd) -> Stacked:
        return valued_crowd(crowd).by_fold(self.folds)

    def inputs(self, rows: Rows, learner: Learner) -> tuple["SparseInputs", range]:
        from fedmerit.data.sparse_inputs import SparseInputs

        if self.basis is None:
            design = DesignMatrix(learner.schema)
            rows = replace(rows, numbers=drawn_in(rows.numbers.astype(float)))
            return design.as_sparse(rows), design.number_columns
        if self.basis.width:
            return basis_of(learner.schema, self.basis).as_sparse(rows), range(0)
        nothing = np.zeros((len(rows), 1), np.uint32), np.zeros((len(rows), 0))
        return SparseInputs(1, *nothing), range(0)
