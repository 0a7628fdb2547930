"""The sums from which `glm` and `cox` are fitted."""

from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeInt, PositiveInt

from fedmerit.disclosure.columns import own_withheld
from fedmerit.holdings.site_data import SiteData
from fedmerit.models import bounded_sums
from fedmerit.models.bounded_sums import Bounds
from fedmerit.models.cox import Cox
from fedmerit.models.curves import CurveSums
from fedmerit.models.glm import NO_FOLD, Glm
from fedmerit.models.likelihood import Likelihood
from fedmerit.models.own_fit import fitted_alone
from fedmerit.protocol import Metric, Noise, Scores, Sums
from fedmerit.protocol.privacy_accounting import Event
from fedmerit.queries.base import NOBODY, Query, Statistic, are_counts, registered
from fedmerit.queries.census import Summed, parts_of, sizes_of
from fedmerit.queries.learning import are_scores

_IN_TOTALS = (
    "Every level, missing value and class has enough people at all sites together, and no few "
    "dominate a number."
)


def _behind_columns(site: SiteData, by_fold: bool, withheld: tuple[int, ...] = ()) -> np.ndarray:
    """The people in each class and on the smaller side of each column, in rows that are summed apart."""
    learner = site.learner

    def count() -> tuple[np.ndarray, np.ndarray]:
        parts = parts_of(site, Summed(rows="folds" if by_fold else "training"))
        return np.array([sizes_of(part, learner) for part in parts]), np.array(
            [p.fewest for p in parts]
        )

    sizes, fewest = learner.remembered(("behind columns", by_fold), count)
    return np.append(sizes, np.delete(fewest, withheld, axis=1))


class _AtFit(Statistic):
    permission = "differentiate"
    only_in: ClassVar[tuple[str, ...]] = ("exact", "regression")
    free_parameters: PositiveInt

    @property
    def parameters(self) -> int:
        return self.free_parameters

    def model(self, site: SiteData, fits: np.ndarray) -> Glm:
        model = site.learner.model
        if not (
            isinstance(model, Glm)
            and fits.shape[-1:] == (model.parameters,)
            and self.free_parameters == model.free_parameters
        ):
            raise site.learner.mismatch()
        return model

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return _behind_columns(site, False)


@registered
class NewtonSums(_AtFit):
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
        f"{_IN_TOTALS} For fits without some of the sites, this site also gives its own sums, without "
        "each column of which that is not true at every site."
    )
    is_first_order: bool = False
    fits: np.ndarray
    left_out: tuple[int, ...]
    withheld: tuple[PositiveInt, ...] = ()

    def sums(self, site: SiteData) -> np.ndarray:
        site.drop_table()
        model, rows = self.model(site, self.fits), site.learner.rows("training")
        is_cox = isinstance(model, Cox)
        if len(self.fits) != len(self.left_out) or (self.is_first_order and is_cox):
            raise site.learner.mismatch()
        kept = np.tile(~np.isin(np.arange(model.design.width), self.withheld), model.shape[0])
        if self.is_first_order:
            return model.gradient_sums(rows, self.fits * kept, np.array(self.left_out)) * np.append(
                1, kept
            )
        sums = model.likelihood(rows, self.fits * kept, np.array(self.left_out))
        return sums * Likelihood.mask(kept) if self.withheld else sums

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return _behind_columns(site, any(fold != NO_FOLD for fold in self.left_out), self.withheld)

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:, 0])


@registered
class PersonSums(_AtFit):
    """Packed `PersonScores` at one fit, over the training rows."""

    name = "person-sums"
    only_in = ("exact", "regression", "person")
    is_total = True
    leaves = "For robust standard errors, the products of each person's gradient, summed."
    behind = _IN_TOTALS
    fit: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        if (rows := site.learner.rows("training")).persons is None:
            raise site.learner.mismatch()
        return self.model(site, self.fit).person_scores(rows, self.fit).packed()

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:2])


class _AtCoxFit(_AtFit):
    """Of the training rows, at one fit. No time is among the sums."""

    only_in = ("exact", "cox")
    fit: np.ndarray

    def cox(self, site: SiteData) -> Cox:
        if not isinstance(model := self.model(site, self.fit), Cox):
            raise site.learner.mismatch()
        return model


@registered
class HazardTrends(_AtCoxFit):
    """Packed `TrendSums`."""

    name = "hazard-trends"
    is_total = True
    leaves = (
        "For the check of proportional hazards, a gradient and two Hessians weighted by the order "
        "of events."
    )
    behind = _IN_TOTALS

    def sums(self, site: SiteData) -> np.ndarray:
        return self.cox(site).trend_sums(site.learner.rows("training"), self.fit).packed()

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:2]) and sums[1] <= sums[0]


@registered
class SurvivalCurves(_AtCoxFit):
    """Packed `CurveSums`, on the agreed grid of times."""

    name = "survival-curves"
    leaves = "This site's survival curve and baseline hazard, with the events and the rounded number at risk."
    behind = "Intervals are merged until each has the events of enough people."

    def sums(self, site: SiteData) -> np.ndarray:
        return (
            self.cox(site)
            .curve_sums(site.learner.rows("training"), self.fit, site.rule.least)
            .packed()
        )

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        found = CurveSums(*reply.sums)
        return np.append(found.at_risk, found.events)

    def is_plausible(self, sums: np.ndarray) -> bool:
        found = CurveSums(*sums)
        within = (found.failing <= found.covered) & (found.covered <= found.at_risk)
        return are_counts(np.append(found.at_risk, found.events)) and bool(
            (sums >= 0).all() and within.all()
        )


@registered
class FitAlone(_AtFit):
    """The site's own model, after a one if it has any, for a --validation file to judge."""

    name = "fit-alone"
    only_in = ("exact", "regression", "open")
    leaves = "With a validation file, the coefficients that this site's rows give alone."
    behind = "They leave out each column that too few people here stand behind."
    penalties: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        model, learner = self.model(site, self.penalties), site.learner
        parts = Summed(rows="training").parts(learner, learner.guard)
        if learner.guard.is_few(sizes_of(parts[0], learner)).any():
            return np.zeros(self.shape)
        kept = np.tile(~own_withheld(parts, model.design), model.shape[0])
        return np.append(1, fitted_alone(model, learner.rows("training"), self.penalties, kept))

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        if not reply.sums[0]:
            return NOBODY
        unused = ~reply.sums[1:].reshape(self.model(site, self.penalties).shape).any(axis=0)
        return _behind_columns(site, False, tuple(np.flatnonzero(unused)))


@registered
class ScoreAlone(Query):
    """Fit your own model, and score it and then the `shared` one."""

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

    def compute(self, site: SiteData) -> Scores:
        learner = site.learner
        learner.require_stack(self.shared[None])
        if not (
            isinstance(model := learner.model, Glm) and self.penalties.shape == (model.parameters,)
        ):
            raise learner.mismatch()
        stack = np.stack([learner.fitted_alone(model, self.penalties, self.shared), self.shared])
        return learner.score(stack, (self.metric,), self.metric if self.groups else None)

    def people(self, reply: Scores, site: SiteData) -> ArrayLike:
        return [site.learner.people("validation")]

    def accepts(self, reply: Scores) -> bool:
        return are_scores(reply, (self.metric,), 2, self.groups)


@registered
class NoisedNewtonSums(Statistic):
    """A glm's packed `BoundedSums` at one fit, over `transform` times the training rows' inputs."""

    name = "noised-newton-sums"
    permission = "differentiate"
    only_in = ("epsilon", "regression")
    leaves = "For each step of a regression, a weighted gradient and Hessian."
    behind = "Each number has the noise of differential privacy."
    fit: np.ndarray
    transform: np.ndarray
    reach: float = Field(ge=1e-6, le=1e12)
    round: PositiveInt
    noise: Noise | None = None

    def sums(self, site: SiteData) -> np.ndarray:
        model, fit, transform = site.learner.model, self.fit, self.transform
        if not (
            self.noise
            and type(model) is Glm
            and fit.shape == model.shape
            and transform.shape[1:] == model.shape[1:]
            and len(transform) <= model.shape[1]
            and self.shape == (Bounds.length(len(fit) * len(transform)),)
        ):
            raise site.learner.mismatch()
        return model.bounded_sums(site.learner.rows("training"), fit, transform, self.reach)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return NOBODY

    @property
    def sensitivity(self) -> float:
        return bounded_sums.SENSITIVITY

    @property
    def noise_multiplier(self) -> float:
        return self.noise.multiplier if self.noise else 0

    @property
    def is_private(self) -> bool:
        return self.noise is not None

    @property
    def event(self) -> Event | None:
        return Event(rows="training", noise=self.noise.multiplier, count=1) if self.noise else None
