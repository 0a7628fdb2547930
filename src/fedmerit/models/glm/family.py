"""Generalised linear models (Nelder and Wedderburn 1972): exact, or from noised sums."""

from collections.abc import Sequence
from typing import Literal

from fedmerit.core.needs import Need, needing
from fedmerit.core.options import Options
from fedmerit.core.registry import setting
from fedmerit.data.schema import Schema, TaskName
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.family import Factory
from fedmerit.models.glm.noised_rounds import NoisedNewtonRounds
from fedmerit.models.regression.family import BY_NEWTON, PENALTY, RegressionFamily, references
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.rounds import NewtonRounds
from fedmerit.models.training.trainer import Trainer, TrainingContext

_TASKS: dict[str, TaskName] = {
    "binomial": "binary",
    "multinomial": "multiclass",
    "gaussian": "regression",
    "poisson": "regression",
}


class GlmFamily(RegressionFamily):
    queries = (*RegressionFamily.queries, "fedmerit.models.glm.bounded_sums")

    def spec(self, spec: ModelSpec, options: Options, sites: Sequence[str]) -> ModelSpec:
        own = {
            "family": "poisson" if options.method_settings.get("family") == "poisson" else None,
            "sites": tuple(sites) if options.option("site_effects") == "fixed" else (),
        }
        return spec.model_copy(update=own)

    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        return Regression(spec, schema)

    def trainer(self, context: TrainingContext, model: Regression) -> Trainer:
        rounds = NoisedNewtonRounds if context.federation.budget else NewtonRounds
        return rounds(context, model, references(model, context.options))


GLM = GlmFamily(
    "Generalised linear model",
    "The exact pooled logistic, linear, multinomial or Poisson regression, with standard errors.",
    "Nelder and Wedderburn 1972",
    {
        "family": setting(
            None,
            "binomial, multinomial, gaussian or poisson. Default: that of the task.",
            Literal[tuple(_TASKS)],
        ),
        "penalty": PENALTY,
    },
    options=("reference", "site_effects"),
    tasks={"family": _TASKS},
    defaults={"rounds": 50},
    needs=needing(Need.HORIZONTAL, Need.SERVER),
    rules_out=BY_NEWTON,
)
