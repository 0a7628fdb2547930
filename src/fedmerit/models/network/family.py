"""The built-in networks, with and without hidden layers, and the user's own PyTorch module."""

from typing import TYPE_CHECKING

import numpy as np

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.options import Need, needing
from fedmerit.data.schema import Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.export.portable import Layers
from fedmerit.models.family import Factory, Setup
from fedmerit.models.sgd.family import SgdFamily
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Plan
from fedmerit.models.training.settings import default_decay

if TYPE_CHECKING:
    from fedmerit.models.network.model import Network


class NetworkFamily(SgdFamily):
    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        # Imported on use, since it loads the compiled loops.
        from fedmerit.models.network.model import Network

        return Network(spec, schema)

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        plan, option = super().plan(setup, plan), setup.options.option
        if not setup.stored.model.hidden or option("learning_rate") or option("epsilon"):
            return plan
        sizes = [rows.rows_train for rows in plan.sites.values()]
        return plan.model_copy(update={"decay": default_decay(sizes)})

    def portable(
        self, model: "Network", vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Layers:
        return model.folded(vector.astype(float))


class OwnFamily(SgdFamily):
    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        if factory is None:
            raise InputError(
                f"The model {quoted(spec.name)} is not available here. Give it as --model."
            )
        from fedmerit.models.network.pytorch import TorchModel

        return TorchModel(spec, schema, factory)


# fmt: off
MLP = NetworkFamily(
    "Multilayer perceptron", "A small neural network, with an embedding for each categorical column.",
    "Berdoz et al. 2021", options=("hidden", "activation", "dropout", "init"),
    needs=needing(Need.HELD_OUT_ROWS),
    rules_out={Need.LINEAR_MODEL: "has hidden layers", Need.TREES: "has none"})
LINEAR = NetworkFamily(
    "Linear model", "The same network without hidden layers, trained by SGD.", "McMahan et al. 2017",
    options=("init",), needs=needing(Need.HELD_OUT_ROWS), rules_out={Need.TREES: "has none"})
OWN = OwnFamily(
    "Your own model", "A PyTorch module, trained by SGD.", "",
    needs=needing(Need.HORIZONTAL, Need.HELD_OUT_ROWS), rules_out={Need.LINEAR_MODEL: "is your own"})
# fmt: on
