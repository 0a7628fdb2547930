"""schema.json and model.safetensors: all that prediction needs.

The schema has the agreed columns, classes and shape, and the tensors' header how the files were read.

- A network has `embedding.N`, `layer.N.weight` (inputs by outputs) and `layer.N.bias`, or a PyTorch
  `state_dict`. Sites' own models are under `peer.N.`, in the order of their names, and a mitigation's
  tables under `fair.`. A vertical model has `party.N`, `weight.N` and `bias.N`.
- A regression has `coefficients` and any `fold.N.coefficients`. They are on standardised inputs, so quote
  those of `coefficients.csv` instead.
- A Cox model's risk is 1 - exp(-H exp(x · `coefficients`)), with H from `baseline.pooled` or a row of
  `baseline.sites`. Their columns follow the schema's `grid`, and the rows its `strata`. NaN marks a time
  that was not reported.
- Trees are complete and binary: node i has the children 2i + 1 and 2i + 2. The output is `base` plus each
  tree's leaf: a logit, or the standardised label. By tree, output and node, `column` is an index into the
  schema's `numbers` and then its `categories`, or -1 to send every row left. A number goes left if, as a
  float32, it is below `threshold`, and a missing value if `missing_left`. `left_codes` covers the
  categories in order, then a missing value, then any other. By leaf, there are `value` and `rows`.
"""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from pydantic import Field

from fedmerit.core.frozen import Frozen
from fedmerit.data.encoding import input_count
from fedmerit.data.schema import Grouping, Schema, Target
from fedmerit.data.treatment import PREFIX
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.training.records import Plan

SCHEMA, MODEL = "schema.json", "model.safetensors"
# Added to the first parameter, for each of the run's sites in their order. A typical site adds nothing.
SITE_INTERCEPTS = "intercepts.sites"
Protocol = Literal["split", "vfb2", "paillier", "secureml", "secureboost"]


class StoredSchema(Frozen):
    table: Schema
    model: ModelSpec


def peer_prefix(plan: Plan, peer: str) -> str:
    return peer_prefix_among(plan.sites, peer)


def peer_prefix_among(sites: Iterable[str], peer: str) -> str:
    """Peers go by their place among the sorted sites, so that no user's text names a tensor."""
    return f"peer.{list(sites).index(peer)}."


def own_tensors(
    plan: Plan, model: Model, vectors: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return {
        peer_prefix(plan, site) + name: tensor
        for site, vector in vectors.items()
        for name, tensor in model.tensors(vector).items()
    }


def model_vector(model: Model, tensors: Mapping[str, np.ndarray], prefix: str = "") -> np.ndarray:
    names = model.tensors(model.initial())
    # Anything else under the prefix is passed on too, so that a changed model is noticed.
    found = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    own = [name for name in found if name in names or not name.startswith(("peer.", PREFIX))]
    return model.vector({name: found[name] for name in own})


class Roles(Frozen):
    """The parties of a vertical study. `lead` is the label holder, as schema.json names it."""

    parties: tuple[str, ...] = Field(min_length=2)
    lead: str
    protocol: Protocol

    @property
    def label_holder(self) -> str:
        """The active party, which also holds the top layers."""
        return self.lead

    @property
    def passive(self) -> tuple[str, ...]:
        return tuple(party for party in self.parties if party != self.lead)

    @property
    def servers(self) -> tuple[str, str]:
        return self.lead, self.passive[0]

    @property
    def masked(self) -> bool:
        """A sum of one party's scores would hide nothing."""
        return self.protocol == "vfb2" and len(self.passive) > 1


class VerticalSchema(Frozen):
    """`groupings` pairs each sensitive column with the party that has it.

    `id` is the label holder's id column, and `other_ids` that of each party which calls it otherwise.
    """

    roles: Roles
    id: str
    other_ids: dict[str, str] = Field(default_factory=dict)
    as_numbers: bool
    parties: dict[str, Schema]
    groupings: tuple[tuple[str, Grouping], ...]
    model: ModelSpec

    def id_column(self, party: str) -> str:
        return self.other_ids.get(party, self.id)

    @property
    def target(self) -> Target:
        return self.parties[self.roles.label_holder].target

    @property
    def inputs(self) -> dict[str, int]:
        return {party: input_count(schema) for party, schema in self.parties.items()}
