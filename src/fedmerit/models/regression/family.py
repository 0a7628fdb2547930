"""What the families that are fitted exactly, by Newton's method on summed statistics, have in common."""

from typing import Any, ClassVar, cast

import numpy as np

from fedmerit.core.errors import listed
from fedmerit.core.needs import Need
from fedmerit.core.options import Options
from fedmerit.core.registry import setting
from fedmerit.core.text import Data
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.export.portable import Affine, Layers
from fedmerit.models.family import Family, Setup
from fedmerit.models.regression.coefficients import (
    COEFFICIENTS,
    add_coefficients,
    coefficients_csv,
    show_coefficients,
)
from fedmerit.models.regression.identification import References, asked_references
from fedmerit.models.regression.inference import Fit
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.narrowing import narrowed
from fedmerit.models.regression.rounds import NO_OWN_SUMS, census_of, own_withheld
from fedmerit.models.settings import ModelSettings
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Plan

PENALTY = setting(0, "A ridge penalty on the standardised coefficients; 1 is mild.")
BY_NEWTON = {Need.TREES: "has none"} | dict.fromkeys(
    (Need.LOCAL_SGD, Need.SITE_UPDATES, Need.AVERAGED_UPDATES),
    "is fitted by Newton's method on summed statistics",
)
_USUAL_STEPS = 10


class RegressionFamily(Family):
    permission, clips = "differentiate", "extreme"
    traits: ClassVar[tuple[str, ...]] = ("regression",)
    queries: ClassVar[tuple[str, ...]] = ("fedmerit.models.regression.queries",)
    method = "be fitted by Newton's method, until convergence"
    sections: ClassVar = {20: "fedmerit/models/regression/coefficients.html"}

    def prepare(self, setup: Setup) -> None:
        # A mistyped reference is named as such, before merging can take its level away.
        references(setup.model, setup.options)
        setup.stored, setup.prepared, notices = narrowed(setup, self.build)
        setup.model = self.build(setup.stored.model, setup.stored.table, None)
        setup.notices += notices
        references(setup.model, setup.options)

    def cost(self, setup: Setup, plan: Plan) -> float:
        return _USUAL_STEPS * sum(
            setup.model.step_cost(own.rows_train) for own in plan.sites.values()
        )

    def coalition_limits(self, setup: Setup) -> tuple[str, str]:
        model = cast(Regression, setup.model)
        if not (withheld := own_withheld(setup.federation, model)):
            return NO_OWN_SUMS if withheld is None else "", ""
        return "", (
            f"the regression is fitted without {listed(model.design.left_out(withheld), 6)}: at some site, "
            "fewer than --min-count people would stand behind its own sums. Such a level counts as its "
            "column's commonest. The delivered model has them all."
        )

    def unsafe_columns(self, federation: Federation, model: Regression) -> np.ndarray | None:
        if federation.rule.is_off:
            return None
        # A total over all rows, less the fit's over the training rows, is the held-out people's.
        few = census_of(federation, model, "both").few(model.design.number_columns)[0]
        return np.delete(few, range(1, 1 + len(model.design.sites)))

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        add_coefficients(results, Fit.model_validate(delivered), rounds)

    def files(self, results: Data) -> dict[str, bytes]:
        return {COEFFICIENTS: coefficients_csv(results)}

    def show(self, results: Data) -> None:
        show_coefficients(results)

    def portable(
        self, model: Regression, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Layers:
        return Layers(_affine(model, model.tensors(vector)["coefficients"], site))


def references(model: Any, options: Options) -> References:
    asked = options.topic(ModelSettings).references
    return asked_references(model.design, asked, options.option("site_column"))


def _affine(model: Regression, coefficients: np.ndarray, site: str | None) -> Affine:
    design, weights = model.design, coefficients.T
    if design.schema.target.task == "multiclass":
        weights = model.family.outputs(weights)
    # Codes that no training row had lie past the end, and add nothing.
    padded = np.vstack([weights, np.zeros(weights.shape[1])])
    sites = dict(zip(design.sites, weights[1:], strict=False))
    return Affine(
        intercept=weights[0] + sites.get(site or "", 0),
        numbers=weights[design.width - design.schema.numeric_inputs :],
        categories=[padded[columns] for columns in design.code_columns],
        sites=sites if site is None else {},
    )
