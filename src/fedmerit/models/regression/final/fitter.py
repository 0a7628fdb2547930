"""Newton's method to the end, on one sample of the rows or on all its imputations at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.likelihood import Likelihood, PersonScores
from fedmerit.models.regression.descent import minimise
from fedmerit.models.regression.estimate import (
    Estimate,
    by_sandwich,
    by_the_model,
    inverse_of,
    is_misdispersed,
)
from fedmerit.models.regression.final.queries import FinalSums, InTotal, PersonSums
from fedmerit.models.regression.inference import References
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.records import Errors
from fedmerit.models.regression.solver import identify


@dataclass(frozen=True)
class Fitter:
    """
    Attributes:
        sample: The fields of `OnSample` that say which rows.
        steps: The most that Newton's method takes.
        shifts: By site, what it adds to the intercept.
        spread: As in `Estimate`, where `likelihood` holds that fixed.
    """

    federation: Federation
    model: Regression
    sites: Sequence[str]
    sample: Mapping[str, Any]
    references: References
    penalty: float
    errors: Errors
    steps: int
    shifts: Mapping[str, float] = field(default_factory=dict)
    spread: float = 0

    @property
    def count(self) -> int:
        """Of the imputations, or one."""
        return len(draw.fits) if (draw := self.sample.get("draw")) else 1

    @property
    def is_within_site(self) -> bool:
        """Whether each site has a level of its own."""
        return self.model.is_within_site

    def on(self, **sample: Any) -> Self:
        return replace(self, sample={**self.sample, **sample})

    def for_new_rows(self, found: Estimate) -> Self:
        """On the rows without imputation, and with any random intercepts held as they were found."""
        sample = {name: own for name, own in self.sample.items() if name != "draw"}
        shifts = {site: own for site, (own, _) in found.intercepts.items()}
        return replace(self, sample=sample, shifts=shifts, spread=0)

    def query(self, kind: type[InTotal], fits: np.ndarray, length: int, **own: Any) -> InTotal:
        common = {"free_parameters": self.model.free_parameters, "shape": (len(fits), length)}
        return kind(fits=fits, **common, **self.sample, **own)

    def total(self, kind: type[InTotal], fits: np.ndarray, length: int, **own: Any) -> np.ndarray:
        queries = dict.fromkeys(self.sites, self.query(kind, fits, length, **own))
        for site, shift in self.shifts.items():
            queries[site] = self.query(kind, fits + shift * np.eye(1, fits.shape[1]), length, **own)
        return self.federation.total(queries)

    def likelihood(self, fits: np.ndarray) -> Likelihood:
        size = self.model.parameters
        return Likelihood.unpacked(self.total(FinalSums, fits, Likelihood.length(size)), size)

    def estimates(self, start: np.ndarray) -> list[Estimate]:
        """One for each imputation. `start` is used if it is better than the fit without inputs."""
        model, null = self.model, self.model.null
        at_null = Fitter.likelihood(self, null[None])
        free, bases = identify(model, at_null.hessian[0], self.references.columns, self.penalty)
        is_free = np.tile(free, model.equations)
        start = np.where(is_free, start, null)
        if not (at_start := Fitter.likelihood(self, start[None])).loss[0] < at_null.loss[0]:
            start, at_start = null, at_null
        penalties, found = model.penalties(self.penalty), []
        fits, sums, have_converged = minimise(
            lambda own: Fitter.likelihood(self, own),
            np.tile(start, (self.count, 1)),
            is_free,
            self.steps,
            penalties,
            null,
            at_start if self.count == 1 else None,
        )
        for place, fit in enumerate(fits):
            _, gradient, hessian = sums.penalised(place, penalties, fit - null)
            own = Estimate(
                fit=fit,
                free=free,
                bases=bases,
                null=at_null.hessian[0],
                hessian=sums.hessian[place],
                gradient=gradient,
                covariance=inverse_of(hessian, is_free),
                rows=round(sums.rows[place]),
                penalty=self.penalty,
                has_converged=bool(have_converged[place]),
            )
            found.append(by_the_model(own, model, float(sums.pearson[place])))
        return self.completed(found)

    def completed(self, found: list[Estimate]) -> list[Estimate]:
        """With the standard errors that were asked for, or that the counts' dispersion calls for."""
        errors, model = self.errors, self.model
        if errors == "model" and not is_misdispersed(found[0], model):
            return found
        errors, fits = "row" if errors == "model" else errors, np.array([own.fit for own in found])
        sums = self.total(PersonSums, fits, PersonScores.length(*model.shape), unit=errors)
        scores = (PersonScores.unpacked(own, *model.shape) for own in sums)
        return [
            by_sandwich(one, model, own, errors) for one, own in zip(found, scores, strict=True)
        ]
