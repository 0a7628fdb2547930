"""The sums behind the final fit. Each is over a sample: every row, a subgroup, or rows once imputed."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import are_counts, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.likelihood import upper_triangle
from fedmerit.models.regression import kept_sums
from fedmerit.models.regression.final.chains import Chains, Draw
from fedmerit.models.regression.model import NO_FOLD, Regression
from fedmerit.models.regression.queries import IN_TOTALS, AtFit


class InTotal(AtFit):
    """A line of sums for each of `[K, parameters]` fits, which starts with the number of rows."""

    is_total = True
    behind = IN_TOTALS
    fits: np.ndarray

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        """They are only ever asked for in a total, so alone they count as one person's."""
        return [1]

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:, 0])


class OnSample(InTotal):
    """With a `draw`, the fits take the imputations in turn.

    Attributes:
        subgroup: The place of a category, and one of its codes.
        is_competing: Whether the competing events are the outcome.
    """

    subgroup: tuple[NonNegativeInt, NonNegativeInt] | None = None
    is_competing: bool = False
    draw: Draw | None = None

    @abstractmethod
    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray: ...

    def sums(self, site: SiteData) -> np.ndarray:
        model, found = self.model(site, self.fits), np.zeros(self.shape)
        for line, fit, rows in zip(found, self.fits, self._samples(model, site), strict=True):
            line[:] = self.of(model, rows, fit, site) if len(rows) else 0
        return found

    def is_few(self, rows: Rows, site: SiteData) -> bool:
        return bool(site.learner.guard.is_few(rows.people or len(rows)))

    def _samples(self, model: Regression, site: SiteData) -> Iterator[Rows]:
        whole = site.learner.fitted_rows(self.every_row)
        chains = self.draw and self._chains(self.draw, model, whole, site)
        for place in range(len(self.fits)):
            if self.draw and chains:
                rows = chains.completed(place % len(self.draw.fits))
                rows = model.design.merged(rows, self.merged) if self.merged else rows
            else:
                rows = self.rows(site) if self.merged else whole
            if self.subgroup:
                # A row's subgroup is the one in its file, and never an imputed one.
                rows = rows.take(whole.codes[:, self.subgroup[0]] == self.subgroup[1])
            if self.is_competing and rows.competing is not None:
                rows = replace(rows, targets=1.0 * rows.competing)
            yield rows

    def _chains(self, draw: Draw, model: Regression, rows: Rows, site: SiteData) -> Chains:
        kept = site.learner.remembered("chains", dict[object, Chains])
        key = draw.chain, draw.columns, len(draw.fits), self.every_row
        if key not in kept or kept[key].cycle not in (draw.cycle - 1, draw.cycle):
            kept.clear()
            kept[key] = Chains(model, rows, draw, site.learner.secret)
        if kept[key].cycle != draw.cycle:
            kept[key].advance(draw)
        return kept[key]


@registered
class FinalSums(OnSample):
    """Packed `Likelihood`s."""

    name = "final-sums"
    leaves = (
        "For each step of the regression that is delivered: the log-likelihood, gradient and Hessian. "
        "Imputed values enter these sums, and never leave otherwise."
    )
    behind = f"{IN_TOTALS} The same holds within any subgroup."

    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray:
        return kept_sums.likelihood(site.learner, model, rows, fit[None], np.array([NO_FOLD]))[0]


@registered
class PersonSums(OnSample):
    """Packed `PersonScores`, with each row, person or site as one."""

    name = "person-sums"
    leaves = "For robust standard errors, the products of each row's, person's or site's gradient, summed."
    behind = f"{IN_TOTALS} A site of too few people is no cluster: its people count one by one."
    unit: Literal["row", "person", "site"]

    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray:
        if self.unit == "site" and not self.is_few(rows, site):
            rows = replace(rows, persons=np.zeros(len(rows), np.uint64))
        elif self.unit == "row" or rows.persons is None:
            rows = replace(rows, persons=np.arange(len(rows), dtype=np.uint64))
        return model.person_scores(rows, fit).packed()

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:, :2])


@registered
class InputProducts(OnSample):
    """Each column's sum, and the upper triangle of the plain design's products about its means.

    Those are the site's own if the sums are `within_site`, and else the `centre`.
    """

    name = "input-products"
    only_in = ("exact", "regression", "imputes")
    leaves = "To impute missing inputs, the sums of the products of every two inputs."
    behind = (
        f"{IN_TOTALS} A column is imputed only if more people lack it than the model has terms."
    )
    centre: np.ndarray
    within_site: bool

    def sums(self, site: SiteData) -> np.ndarray:
        """The complete rows are the same in every imputation and cycle, so they are summed once."""
        model, whole = self.model(site, self.fits), site.learner.fitted_rows(self.every_row)
        if self.draw is None or self.subgroup or not len(whole):
            return super().sums(site)
        chains, found = self._chains(self.draw, model, whole, site), np.zeros(self.shape)

        def products(rows: Rows) -> np.ndarray:
            rows = model.design.merged(rows, self.merged) if self.merged else rows
            return self._products(model, rows, site)

        key = "complete products", self.draw.columns, self.every_row, self.merged
        fixed = site.learner.remembered(key, lambda: products(chains.complete_rows()))
        for place, (line, _) in enumerate(zip(found, self.fits, strict=True)):
            own = products(chains.imputed_rows(place % len(self.draw.fits)))
            line[:] = self._centred(fixed + own, whole, site)
        return found

    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray:
        return self._centred(self._products(model, rows, site), rows, site)

    def _products(self, model: Regression, rows: Rows, site: SiteData) -> np.ndarray:
        plain = site.learner.remembered("plain design", lambda: DesignMatrix(model.design.schema))
        if self.centre.shape != (plain.width,):
            raise site.learner.mismatch()
        products = np.zeros((1, plain.width * (plain.width + 1) // 2))
        plain.as_sparse(rows).add_products(
            products, np.ones(len(rows)), np.zeros(len(rows), int), plain.width
        )
        return products[0]

    def _centred(self, products: np.ndarray, rows: Rows, site: SiteData) -> np.ndarray:
        sums, (one, other) = products[: len(self.centre)], upper_triangle(len(self.centre))
        centre = (
            sums / len(rows) if self.within_site and not self.is_few(rows, site) else self.centre
        )
        about = centre[one] * (sums[other] - len(rows) * centre[other]) + sums[one] * centre[other]
        return np.concatenate([sums, products - about])
