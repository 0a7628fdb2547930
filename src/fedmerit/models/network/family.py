"""The built-in networks, with and without hidden layers, and the user's own PyTorch module."""

from collections.abc import Mapping

import numpy as np

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.needs import Need, needing
from fedmerit.data.schema import Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.export.portable import Affine, Layers
from fedmerit.models.family import Factory, Setup
from fedmerit.models.network.model import Network
from fedmerit.models.sgd.family import SgdFamily
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Plan
from fedmerit.models.training.settings import default_decay


class NetworkFamily(SgdFamily):
    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        return Network(spec, schema)

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        plan, given = (
            super().plan(setup, plan),
            map(setup.options.option, ("learning_rate", "epsilon")),
        )
        if not setup.stored.model.hidden or any(given):
            return plan
        sizes = [rows.rows_train for rows in plan.sites.values()]
        return plan.model_copy(update={"decay": default_decay(sizes)})

    def portable(
        self, model: Network, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Layers:
        tensors = {name: own.astype(float) for name, own in model.tensors(vector).items()}
        return _of_network(tensors, stored.model, stored.table)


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


def _of_network(tensors: Mapping[str, np.ndarray], spec: ModelSpec, schema: Schema) -> Layers:
    count = sum(name.endswith(".bias") for name in tensors)
    (weight, bias), *later = (
        (tensors[f"layer.{index}.weight"], tensors[f"layer.{index}.bias"]) for index in range(count)
    )
    tables, start = [], schema.numeric_inputs
    for index in range(len(schema.categories)):
        table = tensors[f"embedding.{index}"]
        tables.append(table @ weight[start : start + table.shape[1]] if later else table)
        start += table.shape[1]
    return Layers(Affine(bias, weight[: schema.numeric_inputs], tables), later, spec.activation)
