"""The statistics that two of the model rewards need."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from fedmerit.holdings.site_data import SiteData
from fedmerit.models import generator
from fedmerit.models.linear import product_sums
from fedmerit.protocol import Sums
from fedmerit.queries.base import NOBODY, Statistic, registered
from fedmerit.queries.learning import behind_own_rows


@registered
class Tabulate(Statistic):
    name = permission = "tabulate"
    leaves = "Training rows by class and bin of each input."
    behind = "Each count has the noise of differential privacy."
    epsilon: float = Field(ge=0.01, le=100)
    delta: float = Field(ge=1e-12, le=0.01)
    columns: PositiveInt

    def sums(self, site: SiteData) -> np.ndarray:
        learner = site.learner
        # The noise is scaled to this number, so the site cannot take it on trust.
        if self.columns != len(learner.schema.features):
            raise learner.mismatch()
        return generator.histograms(learner.rows("training"), learner.schema)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return NOBODY

    @property
    def sensitivity(self) -> float:
        return float(self.columns**0.5)

    @property
    def noise_multiplier(self) -> float:
        return generator.noise_multiplier(self.epsilon, self.delta)


@registered
class Multiply(Statistic):
    """A logistic model is first expanded around `model`."""

    name = permission = "multiply"
    leaves = "Sums of products of every two inputs and the label."
    behind = "They are over the same merged rows as a trained model."
    model: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        site.learner.require_stack(self.model[None])
        return product_sums(site.learner.own_rows("training"), site.learner.schema, self.model)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def is_plausible(self, sums: np.ndarray) -> bool:
        return bool(np.linalg.eigvalsh(sums)[0] >= -1e-9 * np.abs(sums).max())
