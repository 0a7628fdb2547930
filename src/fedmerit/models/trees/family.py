"""Gradient-boosted trees (Friedman 2001), grown from summed histograms (Chen and Guestrin 2016)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from fedmerit.core.needs import Need, needing
from fedmerit.core.options import Options
from fedmerit.core.registry import setting
from fedmerit.core.text import Data, say
from fedmerit.data.schema import CategoryFeature, Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.export.portable import Forest, Node
from fedmerit.models.family import Factory, Family, Setup
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Plan
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.models.trees import report
from fedmerit.models.trees.model import Trees
from fedmerit.models.trees.queries import precision_notices

_USUAL_TREES = 150


class TreeFamily(Family):
    permission, clips = "histogram", "none"
    queries = ("fedmerit.models.trees.queries",)
    method = "grow boosted trees from summed histograms"
    sections: ClassVar = {20: "fedmerit/models/trees/trees.html"}

    def spec(self, spec: ModelSpec, options: Options, sites: Sequence[str]) -> ModelSpec:
        return spec.model_copy(update={n: options.method_settings[n] for n in ("trees", "depth")})

    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        return Trees(spec, schema)

    def prepare(self, setup: Setup) -> None:
        setup.notices += precision_notices(setup.stored.table)

    def cost(self, setup: Setup, plan: Plan) -> float:
        return _USUAL_TREES * sum(
            setup.model.step_cost(own.rows_train) for own in plan.sites.values()
        )

    def trainer(self, context: TrainingContext, model: Trees) -> Trainer:
        # Imported on use, since it loads the compiler.
        from fedmerit.models.trees.rounds import BoostingRounds

        return BoostingRounds(context, model, context.federation.rule.least)

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        forests = map(report.Forest.model_validate, (delivered, judged))
        report.add_trees(results, next(forests), next(forests), results["columns"])

    def show(self, results: Data) -> None:
        if "trees" in results:
            say(report.summary(results))

    def portable(
        self, model: Trees, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Forest:
        return _of_trees(model.tensors(vector), stored.table)


# fmt: off
TREES = TreeFamily(
    "Gradient-boosted trees",
    "Trees grown from the sites' summed histograms, as if the rows were pooled.",
    "Friedman 2001; Chen and Guestrin 2016",
    {"trees": setting(500, "The most trees, for each class.", int, ge=1, le=10**5),
     "depth": setting(4, "A tree's levels of splits. Each takes one exchange.", int, ge=1, le=12),
     "shrinkage": setting(0.15, "Scales each tree.", gt=0, le=1),
     "penalty": setting(5, "A ridge penalty on the leaves' values."),
     "category-cost": setting(1, "Scales what is deducted from a set of categories for chance."),
     "min-leaf": setting(10, "The fewest rows in a leaf, if that is above --min-count.", int, ge=1),
     "bins": setting(128, "The most bins for a numeric column; 32 in a vertical study.", int, ge=2, le=4096),
     "stop-share": setting(
         0.1, "The share of the training rows that tells when to stop. 0 grows every tree.", le=0.5),
     "patience": setting(20, "Stop after this many trees without a better loss.", int, ge=1)},
    defaults={"rounds": 50},
    needs=needing(Need.SERVER, Need.EXACT_STATISTICS, Need.HELD_OUT_ROWS),
    rules_out=dict.fromkeys(
        (Need.LOCAL_SGD, Need.LINEAR_MODEL, Need.SITE_UPDATES, Need.AVERAGED_UPDATES),
        "is grown from summed histograms"))
# fmt: on


def _of_trees(tensors: Mapping[str, np.ndarray], schema: Schema) -> Forest:
    inner = tensors["column"].shape[-1]

    def node(step: int, output: int, place: int) -> Node:
        at = step, output, place
        if place >= inner:
            at, base = (step, output, place - inner), tensors["base"][output] * (step == 0)
            return Node(float(tensors["rows"][at]), float(tensors["value"][at] + base))
        left, column = node(step, output, 2 * place + 1), int(tensors["column"][at])
        if column < 0:
            return left
        right, feature = node(step, output, 2 * place + 2), schema.features[column]
        rows = left.rows + right.rows
        mean = (left.rows * left.value + right.rows * right.value) / (rows or 1)
        if isinstance(feature, CategoryFeature):
            codes = tensors["left_codes"][at][: feature.codes]
            # Other programs list the codes of one side. Whatever they do not know goes to the other.
            children, codes = ((left, right), codes) if codes[-1] else ((right, left), ~codes)
            if codes.all():
                return children[0]
            return Node(rows, mean, children, column, 0.0, bool(codes[-2]), codes)
        threshold = tensors["threshold"][at]
        # A gap that training never saw stands for the mean.
        missing_left = (
            tensors["missing_left"][at]
            if feature.has_missing
            else np.float32(feature.mean) < threshold
        )
        return Node(rows, mean, (left, right), column, float(threshold), bool(missing_left))

    outputs = range(schema.target.outputs)
    steps = [[node(step, o, 0) for o in outputs] for step in range(len(tensors["column"]))]
    return Forest(steps or [[Node(1.0, float(base)) for base in tensors["base"]]])
