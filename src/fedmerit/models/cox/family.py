"""Cox regression (Cox 1972), stratified by site."""

from typing import Any, ClassVar, cast

from fedmerit.core.needs import Need, needing
from fedmerit.core.text import Data, say
from fedmerit.data.schema import Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.cox.model import Cox
from fedmerit.models.cox.report import add_survival, summary
from fedmerit.models.cox.rounds import CoxRounds, require_horizon
from fedmerit.models.family import Factory, Setup
from fedmerit.models.regression.family import BY_NEWTON, PENALTY, RegressionFamily, references
from fedmerit.models.regression.inference import Fit
from fedmerit.models.training.trainer import Trainer, TrainingContext


class CoxFamily(RegressionFamily):
    traits = (*RegressionFamily.traits, "cox")
    queries = (*RegressionFamily.queries, "fedmerit.models.cox.rounds")
    sections: ClassVar = RegressionFamily.sections | {21: "fedmerit/models/cox/survival.html"}

    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        return Cox(spec, schema)

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        require_horizon(setup.federation, cast(Cox, setup.model))

    def trainer(self, context: TrainingContext, model: Cox) -> Trainer:
        return CoxRounds(context, model, references(model, context.options))

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        super().add_results(results, delivered, judged, rounds)
        if (fit := Fit.model_validate(delivered)).survival:
            add_survival(results, fit, fit.survival)

    def show(self, results: Data) -> None:
        super().show(results)
        if "survival" in results:
            say(summary(results))


COX = CoxFamily(
    "Cox regression",
    "Hazard ratios for the time to an event, stratified by site, with Efron's rule for ties.",
    "Cox 1972; Efron 1977",
    {"penalty": PENALTY},
    options=("reference", "time", "horizon"),
    defaults={"rounds": 50},
    needs=needing(Need.HORIZONTAL, Need.SERVER, Need.EXACT_STATISTICS, Need.TIMES),
    rules_out=BY_NEWTON | {Need.CLASS_CHANCES: "gives relative hazards"},
)
