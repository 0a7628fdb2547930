"""The sums from which a regression is fitted, and the fit that a site's rows give alone."""

from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, PositiveInt

from fedmerit.data.encoding import Rows
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation.messages import Scores, Sums
from fedmerit.federation.queries.learning import are_scores
from fedmerit.federation.query import NOBODY, Query, Statistic, are_counts, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.census.columns import own_withheld
from fedmerit.models.census.queries import Summed, design_of, parts_of, sizes_of
from fedmerit.models.likelihood import Likelihood
from fedmerit.models.regression import kept_sums
from fedmerit.models.regression.model import NO_FOLD, Regression

IN_TOTALS = (
    "Every level, missing value and class has enough people at all sites together, and no few "
    "dominate a number."
)


def _behind_columns(site: SiteData, by_fold: bool, withheld: ArrayLike = ()) -> np.ndarray:
    """The people in each class and on the smaller side of each column, in rows that are summed apart."""

    def count() -> tuple[np.ndarray, np.ndarray]:
        parts = parts_of(site, Summed(rows="folds" if by_fold else "training"))
        sizes = [sizes_of(part, site.learner) for part in parts]
        return np.array(sizes), np.array([part.fewest for part in parts])

    sizes, fewest = site.learner.remembered(("behind columns", by_fold), count)
    return np.append(sizes, np.delete(fewest, np.asarray(withheld, int), axis=1))


def _model(site: SiteData, fits: np.ndarray) -> Regression:
    model = site.learner.model
    if not isinstance(model, Regression) or fits.shape[-1:] != (model.parameters,):
        raise site.learner.mismatch()
    return model


class AtFit(Statistic):
    """The rows of a `merged` level count as its column's commonest, and a `merged` number as zero.

    With `every_row`, the held-out rows are among them.
    """

    permission = "differentiate"
    only_in: ClassVar[tuple[str, ...]] = ("exact", "regression")
    free_parameters: PositiveInt
    merged: tuple[PositiveInt, ...] = ()
    every_row: bool = False

    def rows(self, site: SiteData) -> Rows:
        learner = site.learner
        if not self.merged:
            return learner.fitted_rows(self.every_row)
        return learner.remembered(
            (self.merged, self.every_row),
            lambda: design_of(learner).merged(learner.fitted_rows(self.every_row), self.merged),
        )

    @property
    def parameters(self) -> int:
        return self.free_parameters

    def model(self, site: SiteData, fits: np.ndarray) -> Regression:
        if (model := _model(site, fits)).free_parameters != self.free_parameters:
            raise site.learner.mismatch()
        return model

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return _behind_columns(site, False)


@registered
class NewtonSums(AtFit):
    """A packed `Likelihood` at each of `[K, P]` fits, over the training rows outside a fold.

    If it `is_first_order`, it is only the number of rows and the gradient. The `withheld` columns of
    the design count as zero.
    """

    name = "newton-sums"
    is_total = True
    leaves = (
        "For each step of a regression: the log-likelihood, gradient and Hessian, which holds the "
        "cross-table of every two inputs."
    )
    behind = (
        f"{IN_TOTALS} For fits without some of the sites, this site also gives its own sums, without "
        "each column of which that is not true at every site."
    )
    is_first_order: bool = False
    fits: np.ndarray
    left_out: tuple[int, ...]
    withheld: tuple[PositiveInt, ...] = ()

    def sums(self, site: SiteData) -> np.ndarray:
        site.drop_table()
        model, rows = self.model(site, self.fits), self.rows(site)
        if len(self.fits) != len(self.left_out):
            raise site.learner.mismatch()
        kept = np.tile(~np.isin(np.arange(model.design.width), self.withheld), model.equations)
        fits, left_out = self.fits * kept, np.array(self.left_out)
        if self.is_first_order:
            return model.gradient_sums(rows, fits, left_out) * np.append(1, kept)
        sums = kept_sums.likelihood(site.learner, model, rows, fits, left_out, keeps=True)
        return sums * Likelihood.mask(kept) if self.withheld else sums

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return _behind_columns(site, any(fold != NO_FOLD for fold in self.left_out), self.withheld)

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:, 0])

    def in_parts(self, ways: int) -> list[Query]:
        size = -(-len(self.fits) // (1 if self.is_first_order or self.ring else ways))
        return [self._part(slice(start, start + size)) for start in range(0, len(self.fits), size)]

    def _part(self, part: slice) -> Query:
        own = {"fits": self.fits[part], "left_out": self.left_out[part]}
        return self.model_copy(update=own | {"shape": (len(self.fits[part]), *self.shape[1:])})


@registered
class FitAlone(AtFit):
    """The site's own model, after a one if it has any, for a --validation file to judge."""

    name = "fit-alone"
    only_in = ("exact", "regression", "open")
    leaves = "With a validation file, the coefficients that this site's rows give alone."
    behind = "They leave out each column that too few people here stand behind."
    penalties: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        model, learner = self.model(site, self.penalties), site.learner
        parts = Summed(rows="training").parts(site, learner.guard)
        if learner.guard.is_few(sizes_of(parts[0], learner)).any():
            return np.zeros(self.shape)
        kept = ~own_withheld(parts, model.design)
        return np.append(1, model.fitted_alone(learner.rows("training"), self.penalties, kept))

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        if not reply.sums[0]:
            return NOBODY
        unused = ~reply.sums[1:].reshape(self.model(site, self.penalties).shape).any(axis=0)
        return _behind_columns(site, False, np.flatnonzero(unused))


@registered
class ScoreAlone(Query):
    """Fit your own model without the `withheld` columns, and score it and then the `shared` one."""

    name = "score-alone"
    permission = "score"
    reply = Scores
    only_in = ("exact", "regression", "open")
    leaves = "The score of the regression that this site fits alone. That model stays here."
    behind = "It is over all the held-out people."
    penalties: np.ndarray
    shared: np.ndarray
    metric: Metric
    groups: NonNegativeInt
    withheld: tuple[PositiveInt, ...] = ()

    def compute(self, site: SiteData) -> Scores:
        learner = site.learner
        learner.require_stack(self.shared[None])
        if self.penalties.ndim != 1:
            raise learner.mismatch()
        model = _model(site, self.penalties)
        own, kept = model.initial(), ~np.isin(np.arange(model.design.width), self.withheld)
        if learner.uses_rows:
            sums = partial(kept_sums.likelihood, learner, model)
            own = model.fitted_alone(
                learner.rows("training"), self.penalties, kept, self.shared, sums
            )
        stack = np.stack([own, self.shared])
        return learner.score(stack, (self.metric,), self.metric if self.groups else None)

    def people(self, reply: Scores, site: SiteData) -> ArrayLike:
        return [site.learner.people("validation")]

    def accepts(self, reply: Scores) -> bool:
        return are_scores(reply, (self.metric,), 2, self.groups)
