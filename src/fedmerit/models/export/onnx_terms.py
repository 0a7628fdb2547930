"""A formula's derived columns and products as nodes of an ONNX graph. Every value is `[rows, 1]`."""

from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from fedmerit.data.encoding import FARTHEST
from fedmerit.data.expressions import grammar
from fedmerit.data.expressions.syntax import Node, Source
from fedmerit.data.products import codes_of, spline_parts
from fedmerit.data.schema import CategoryFeature, Factor, Input

# It adds a node, and gives the name of its output.
AddNode = Callable[..., str]
_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "^": "Pow"}
_COMPARISONS = {"==": "Equal", "!=": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater"}
_COMPARISONS[">="] = "GreaterOrEqual"
_BASES = {"log2": 2, "log10": 10}


def derived(graph: AddNode, source: Source, node: Node, column: Callable[[str], str]) -> str:
    """`column` gives the values of one of the table's, with NaN where they are missing."""
    if node.kind == "name":
        return column(node.text)
    if node.kind == "number" or (day := grammar.day_of(node)) is not None:
        return graph("Identity", float(node.text) if node.kind == "number" else day)
    is_known = node.is_operator(*_OPERATORS, *_COMPARISONS) or node.kind == "call"
    if not is_known:
        source.refuse(
            node,
            "cannot be exported. Use `fedmerit predict`, or give the column to --recode and run again.",
        )
    parts = [derived(graph, source, part, column) for part in node.parts]
    if node.kind == "call":
        return _function(graph, grammar.function_of(node), parts[0])
    if node.text in _COMPARISONS:
        found = graph(_COMPARISONS[node.text], *parts)
        found = graph(
            "Cast", graph("Not", found) if node.text == "!=" else found, to=TensorProto.DOUBLE
        )
        return graph("Where", graph("IsNaN", graph("Add", *parts)), np.nan, found)
    return (
        graph("Neg", *parts)
        if len(parts) == 1
        else reduce(partial(graph, _OPERATORS[node.text]), parts)
    )


def _function(graph: AddNode, name: str, values: str) -> str:
    if name in grammar.MISSING_TESTS:
        return graph("Cast", graph("IsNaN", values), to=TensorProto.DOUBLE)
    if name in _BASES:
        return graph("Div", graph("Log", values), np.log(_BASES[name]))
    if name == "log1p":
        return graph("Log", graph("Add", values, 1.0))
    return values if name in grammar.PLAIN else graph(name.capitalize(), values)


def product(
    graph: AddNode, factors: tuple[Factor, ...], inputs: Mapping[str, tuple[Input, str]]
) -> str:
    """`inputs` has, by key, each feature with its values or its `[rows]` codes."""
    return reduce(partial(graph, "Mul"), (_factor(graph, own, *inputs[own.key]) for own in factors))


def _factor(graph: AddNode, factor: Factor, feature: Input, values: str) -> str:
    if isinstance(feature, CategoryFeature):
        return graph("Gather", 1.0 * codes_of(feature, factor.level or "")[:, None], values)
    reach = (feature.limit or FARTHEST) * feature.scale
    values = graph("Where", graph("IsNaN", values), feature.mean, values)
    values = graph("Max", graph("Min", values, feature.mean + reach), feature.mean - reach)
    if factor.knot is None:
        return graph("Pow", values, float(factor.power))
    cubes = (
        graph(
            "Mul", graph("Pow", graph("Max", graph("Sub", values, float(place)), 0.0), 3.0), weight
        )
        for place, weight in spline_parts(factor.knots, factor.knot)
    )
    return graph("Sum", *cubes)
