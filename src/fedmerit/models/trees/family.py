"""Gradient-boosted trees (Friedman 2001), grown from summed histograms (Chen and Guestrin 2016)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from fedmerit.core.errors import Notice, quoted
from fedmerit.core.options import Need, Options, needing
from fedmerit.core.registry import setting
from fedmerit.core.text import Data, say
from fedmerit.data.schema import CategoryFeature, Schema
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.export.portable import Forest, Node
from fedmerit.models.family import Factory, Setup
from fedmerit.models.stored import StoredSchema
from fedmerit.models.summed import SummedFamily
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.models.trees.boosting import BoostingRounds, Grown
from fedmerit.models.trees.layout import HISTOGRAM
from fedmerit.models.trees.model import Trees

# The coarsest step between floats is in standard deviations.
_LARGEST, _COARSEST = 1e36, 0.05
_MOST_NAMED = 5
# By why boosting stopped.
_CAUTIONS = {
    "limit": (
        "tree-limit",
        "Boosting reached its limit of {grown:,} trees before it had stopped improving. "
        "Raise --set trees or shrinkage for a better model.",
    ),
    "few-rows": (
        "few-stopping-rows",
        "{rows_stopping} rows are too few to tell when boosting should stop, so the model "
        "has {trees:,} trees, untested. With so few rows, prefer --model glm.",
    ),
}


class TreeFamily(SummedFamily):
    permission, clips, usual_steps = HISTOGRAM, "none", 150
    queries = ("fedmerit.models.trees.queries",)
    missing_inputs = "learnt"
    method = "grow boosted trees from summed histograms"
    luck = "early stopping"
    sections: ClassVar = {20: "fedmerit/models/trees/trees.html"}

    def spec(self, spec: ModelSpec, options: Options, sites: Sequence[str]) -> ModelSpec:
        return spec.model_copy(update={n: options.method_settings[n] for n in ("trees", "depth")})

    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        return Trees(spec, schema)

    def prepare(self, setup: Setup) -> None:
        for number in setup.stored.table.numbers:
            reach, scale = abs(number.mean) + number.scale, number.scale
            if reach > _LARGEST or reach * 2**-23 > scale * _COARSEST or scale < 1 / _LARGEST:
                detail = (
                    "Trees compare numbers as 32-bit floats, which cannot tell the values of "
                    f"{quoted(number.name)} well apart. Subtract about {number.mean:.10g} from it, and "
                    f"divide by {scale:.2g}."
                )
                setup.notices += [Notice(kind="coarse-numbers", column=number.name, detail=detail)]

    def trainer(self, context: TrainingContext, model: Trees) -> Trainer:
        return BoostingRounds(context, model)

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        """The judged model chose the number of trees, so the cautions are about it."""
        found = Grown.model_validate(delivered)
        total = math.fsum(found.gains)
        columns = zip(results["columns"], found.gains, found.splits, strict=True)
        results["trees"] = found.model_dump(exclude={"gains", "splits"})
        results["importance"] = {
            column: {"share": gain / total if total else 0.0, "splits": splits}
            for column, gain, splits in sorted(columns, key=lambda own: -own[1])
        }
        if judged["stopped"] in _CAUTIONS:
            kind, detail = _CAUTIONS[judged["stopped"]]
            notice = Notice(kind=kind, detail=detail.format(**judged))
            results["warnings"].insert(0, notice.model_dump())

    def show(self, results: Data) -> None:
        used = [(name, own) for name, own in results["importance"].items() if own["splits"]]
        named = ", ".join(f"{name} {own['share']:.0%}" for name, own in used[:_MOST_NAMED])
        say(f"{size(results)}. " + (f"Most important: {named}." if used else "No column is used."))

    def portable(
        self, model: Trees, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Forest:
        return _of_trees(model.tensors(vector), stored.table)


# fmt: off
TREES = TreeFamily(
    "Gradient-boosted trees",
    "Trees grown from the sites' summed histograms.",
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


def size(results: Data) -> str:
    found, each = results["trees"], " for each class" if results["task"] == "multiclass" else ""
    trees = "1 tree" if found["trees"] == 1 else f"{found['trees']:,} trees"
    return f"{trees}{each}, up to {found['depth']} splits deep"


def stopping(results: Data) -> str:
    found = results["trees"]
    if "refit" in results:
        return "Their number is that of the model that was judged."
    if found["stopped"] == "fixed":
        return "Their number was fixed beforehand."
    if found["stopped"] == "few-rows":
        return "Too few rows were left to choose their number."
    return (
        f"Of the {found['grown']:,} grown, that number gave the lowest loss on {found['rows_stopping']:,} "
        "other training rows. The rows that judge the model had no say in it."
    )


def _of_trees(tensors: Mapping[str, np.ndarray], schema: Schema) -> Forest:
    inner = tensors["column"].shape[-1]

    def node(step: int, output: int, place: int) -> Node:
        at = step, output, place
        if place >= inner:
            at, base = (step, output, place - inner), 0 if step else tensors["base"][output]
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
        threshold, missing_left = tensors["threshold"][at], tensors["missing_left"][at]
        if not feature.has_missing:
            # A missing value that training never saw stands for the mean.
            missing_left = np.float32(feature.mean) < threshold
        return Node(rows, mean, (left, right), column, float(threshold), bool(missing_left))

    outputs = range(schema.target.outputs)
    steps = [[node(step, o, 0) for o in outputs] for step in range(len(tensors["column"]))]
    return Forest(steps or [[Node(1.0, float(base)) for base in tensors["base"]]])
