"""Boosted trees in XGBoost's JSON format, on numbers in their own units and on category codes.

`json.loads(booster.attr("fedmerit"))` has the `classes`, the `threshold`, and for each of `features` its
`kind`, `missing_values`, `categories` (coded from 0) and the code of any `other`. NaN is missing, yes and
no are 1 and 0, and a date is in days since 1970. `[`, `]` and `<` in a name become `_`.

Give categories as codes. XGBoost also matches a frame's categories by name, but can silently misread a
name that is not listed, or is outside ASCII. Gain and cover are weighted by rows, not Hessians.
"""

import json
import re
from itertools import accumulate, chain
from typing import Any

import numpy as np

from fedmerit.data.schema import MISSING, RARE, NumberFeature
from fedmerit.models.export.portable import Forest, Node, Portable, level_names

_VERSION, _NO_PARENT = [3, 1, 0], 2**31 - 1
_GUIDE = (
    "Give the columns in the order of feature_names, with NaN if missing. A number is in its own units, "
    "a date in days since 1970-01-01, and yes and no are 1 and 0. A category is its place in "
    "`categories`, from 0; any other value is `other`. Turn the values in `missing_values` into NaN first."
)


def xgboost_bytes(portable: Portable) -> bytes:
    forest, target, features = portable.body, portable.schema.target, portable.schema.features
    assert isinstance(forest, Forest)
    trees, outputs = [tree for step in forest.steps for tree in step], target.outputs
    classes, names = str(outputs if outputs > 1 else 0), feature_names(portable)
    objective: dict[str, Any] = {
        "name": "binary:logistic" if target.classes else "reg:squarederror",
        "reg_loss_param": {"scale_pos_weight": "1"},
    }
    if outputs > 1:
        objective = {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": classes}}
    # The first trees hold the base outputs, so this must add nothing to a logit.
    base, scale = (0.5, 1.0) if target.classes else (target.mean, target.scale)
    learner = {
        "attributes": {"fedmerit": json.dumps(_description(portable, names))},
        "feature_names": names,
        "feature_types": ["float" if isinstance(own, NumberFeature) else "c" for own in features],
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "cats": _category_names(portable),
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
                "iteration_indptr": list(range(0, len(trees) + 1, outputs)),
                "tree_info": list(range(outputs)) * len(forest.steps),
                "trees": [_tree(tree, n, len(features), scale) for n, tree in enumerate(trees)],
            },
        },
        "learner_model_param": {
            "base_score": f"{base:.9E}",
            "boost_from_average": "0",
            "num_class": classes,
            "num_feature": str(len(features)),
            "num_target": "1",
        },
        "objective": objective,
    }
    # XGBoost's parser does not read \u escapes.
    document = {"learner": learner, "version": _VERSION}
    return json.dumps(document, ensure_ascii=False, allow_nan=False).encode()


def feature_names(portable: Portable) -> list[str]:
    """XGBoost refuses [, ] and < in a name."""
    names: list[str] = []
    for feature in portable.schema.features:
        name = re.sub(r"[\[\]<\x00-\x1f]", "_", feature.name)
        while name in names:
            name += "_"
        names.append(name)
    return names


def _category_names(portable: Portable) -> dict[str, Any]:
    """With these, XGBoost codes a data frame's categories by name, not by the frame's order."""
    lists: list[list[list[int]]] = [[] for _ in portable.schema.numbers]
    for category in portable.schema.categories:
        names = *level_names(category), MISSING, RARE
        # It holds text as signed bytes.
        lists.append([np.frombuffer(name.encode(), np.int8).tolist() for name in names])
    if not any(lists):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    ends = [[0, *accumulate(map(len, own))] if own else [] for own in lists]
    pairs = zip(ends, lists, strict=True)
    return {
        "enc": [{"offsets": offsets, "values": [*chain(*own)]} for offsets, own in pairs],
        "feature_segments": [0, *accumulate(map(len, lists))],
        "sorted_idx": [i for own in lists for i in sorted(range(len(own)), key=own.__getitem__)],
    }


def _description(portable: Portable, names: list[str]) -> dict[str, Any]:
    columns: dict[str, dict[str, Any]] = {}
    for name, feature in zip(names, portable.schema.features, strict=True):
        missing = sorted(portable.missing_words(feature))
        own = columns[name] = dict[str, Any](column=feature.name, missing_values=missing)
        if isinstance(feature, NumberFeature):
            own["kind"] = "date" if feature.is_date else "yes-no" if feature.in_words else "number"
        else:
            own.update(kind="category", categories=level_names(feature), other=feature.codes - 1)
    found = {"guide": _GUIDE, "label": portable.schema.target.name, "classes": portable.class_names}
    decides = {"threshold": portable.threshold} if len(portable.class_names) == 2 else {}
    return {**found, **decides, "features": columns}


def _tree(root: Node, number: int, features: int, scale: float) -> dict[str, Any]:
    nodes = root.walk()
    places = {id(node): place for place, node in enumerate(nodes)}
    parents = {id(child): places[id(node)] for node in nodes for child in node.children}
    # XGBoost lists the codes that go right.
    sets = {
        place: np.flatnonzero(~node.left_codes).tolist()
        for place, node in enumerate(nodes)
        if node.left_codes is not None
    }
    conditions = [node.threshold if node.children else scale * node.value for node in nodes]
    sizes = [len(codes) for codes in sets.values()]
    return {
        "id": number,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(features),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
        "parents": [parents.get(id(node), _NO_PARENT) for node in nodes],
        "left_children": [places[id(node.children[0])] if node.children else -1 for node in nodes],
        "right_children": [places[id(node.children[1])] if node.children else -1 for node in nodes],
        "split_indices": [node.column for node in nodes],
        "split_type": [int(place in sets) for place in range(len(nodes))],
        "split_conditions": list(map(_single, conditions)),
        "default_left": [int(node.missing_left) for node in nodes],
        "base_weights": [_single(scale * node.value) for node in nodes],
        "loss_changes": [_single(scale**2 * _gain(node)) for node in nodes],
        "sum_hessian": [node.rows for node in nodes],
        "categories": [code for codes in sets.values() for code in codes],
        "categories_nodes": list(sets),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
    }


def _gain(node: Node) -> float:
    """The model keeps each leaf's rows, not its Hessian, so gain and cover are weighted by rows."""
    return float(sum(child.rows * (child.value - node.value) ** 2 for child in node.children))


def _single(value: float) -> float:
    """With the few digits that give back the same float32."""
    return float(str(np.float32(value)))
