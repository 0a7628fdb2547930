"""A model as one ONNX graph in float64, from raw columns to what `predict` writes.

Its first nodes do what `data/encoding.py` does. For text, RE2 patterns turn `data/harmonising.py` around:
each fits the cells that have one key.

Each column is an input of its name, with the shape `[rows, 1]`. Numbers are doubles without a unit, dates
are days since 1970, and NaN is missing. Categories, yes and no, and any site are strings, and an empty
one is missing. Normalise text to NFKC first, or such forms as ligatures count as unseen.

The outputs are `prediction`, `score` and, for classes, `probabilities` in the order of the metadata's
`classes`. One whose name a column has gets a last underscore. Where `predict` would refuse a row, the
score is NaN. The graph uses operator sets 20 and `ai.onnx.ml` 5. It cannot hold a term that tests a
category inside `I()`, or joins conditions: `--recode` the column instead.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import partial, reduce
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.version import __version__
from fedmerit.data.encoding import FARTHEST
from fedmerit.data.expressions.grammar import columns_of
from fedmerit.data.expressions.syntax import Source
from fedmerit.data.harmonising import category_key, loose_places, name_key
from fedmerit.data.schema import CategoryFeature, Input, NumberFeature
from fedmerit.data.words import FLAGS, MAYBE_MISSING, MISSING
from fedmerit.models.export.onnx_terms import derived, product
from fedmerit.models.export.portable import Forest, Layers, Node, Portable, level_names

DOUBLE, STRING = TensorProto.DOUBLE, TensorProto.STRING
# RegexFullMatch came with set 20, and TreeEnsemble with 5.
_OPERATOR_SETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 5}, 10
_BRANCH_LT, _BRANCH_MEMBER = 1, 6
_SPACE = r"[\s\p{Z}\x0b\x85]"
_EDGE = r"[\s\p{Z}\x0b\x85\x{200b}\x{feff}]*"
_SHORT_NUMBER = re.compile(r"(-?)(\d+)(?:\.(\d\d?))?", re.ASCII)
_PIECES = re.compile(r"(?<=[^\W\d_])( )(?=[^\W\d_])|(s{2,}|i\u0307|.)", re.DOTALL)
_WORDS = {"yes": "yes|y|true", "no": "no|n|false"}


class Graph:
    """Inputs are `[rows, 1]`. `unusable` collects the masks of rows that `predict` would refuse."""

    def __init__(self, taken: Collection[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.unusable: list[str] = []
        self._taken = set(taken)
        self._names = (name for n in count() if (name := f"t{n}") not in self._taken)

    def input(self, name: str, kind: int, meaning: str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", 1], meaning))
        return name

    def output(self, name: str, value: str, kind: int, width: int = 1) -> None:
        """A name that a column has gets an underscore."""
        while name in self._taken:
            name += "_"
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, kind, ["rows", width]))

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is no name becomes a constant."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [own if isinstance(own, str) else self._constant(own) for own in inputs]
        made = [next(self._names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, made, **attributes))
        return made

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return str(self.constants[-1].name)


def number_input(graph: Graph, portable: Portable, feature: NumberFeature) -> str:
    """In its own units, with NaN if missing."""
    if feature.in_words:
        cells = graph.input(feature.name, STRING, "Yes or no, as text. Empty if missing.")
        options = [_missing_pattern(portable, feature), *map(_flag_pattern, "01")]
        codes = _first_match(graph, cells, options, [0, 1, 2], 3)
        values = graph("Gather", np.array([[np.nan], [0], [1], [np.inf]]), codes)
    else:
        unit = "Days since 1970-01-01" if feature.is_date else f"A number {feature.unit}".strip()
        unit = (
            "A fraction, as 0.49 for 49%" if feature.unit == "%" and not feature.in_points else unit
        )
        values = graph.input(feature.name, DOUBLE, f"{unit}. NaN if missing.")
        for code in portable.missing_numbers(feature) if not feature.is_date else ():
            values = graph("Where", graph("Equal", values, code), np.nan, values)
    graph.unusable.append(graph("Equal", graph("Abs", values), np.inf))
    return values


def standardised(graph: Graph, features: Sequence[NumberFeature], values: Sequence[str]) -> str:
    """The standardised numbers, and then the indicators of missing ones."""
    raw = graph("Concat", *values, axis=1)
    means, scales = np.array([(feature.mean, feature.scale) for feature in features]).T
    missing, numbers = graph("IsNaN", raw), graph("Div", graph("Sub", raw, means), scales)
    limits = np.array([feature.limit or FARTHEST for feature in features])
    numbers = graph("Max", graph("Min", graph("Where", missing, 0.0, numbers), limits), -limits)
    if not (shown := [place for place, feature in enumerate(features) if feature.has_missing]):
        return numbers
    indicators = graph("Gather", graph("Cast", missing, to=DOUBLE), shown, axis=1)
    return graph("Concat", numbers, indicators, axis=1)


def category_input(graph: Graph, portable: Portable, feature: CategoryFeature) -> str:
    """`[rows]` codes. A category wins over a word for a missing value, as it does in training."""
    cells = graph.input(feature.name, STRING, "A category, as text. Empty if missing.")
    alone = {place: key for key, place in loose_places(feature.categories).items()}
    # Only its own spelling fits 042, where 42 is another category.
    options = [
        _category_pattern(alone[place], name) if place in alone else _whole([_literal(name)])
        for place, name in enumerate(level_names(feature))
    ]
    options.append(_missing_pattern(portable, feature))
    aliases, places = feature.aliased, range(len(options))
    options += [_category_pattern(alias, alias) for alias in aliases]
    return _first_match(graph, cells, options, [*places, *aliases.values()], len(places))


def site_input(graph: Graph, name: str, sites: Sequence[str]) -> str:
    """`[rows]` places among the sites, and one more for any other text."""
    cells, keys = graph.input(name, STRING, "The row's site."), list(map(category_key, sites))
    alone = [place for place, key in enumerate(keys) if keys.count(key) == 1]
    options = [_category_pattern(keys[place], sites[place]) for place in alone]
    loosely = _first_match(graph, cells, options, alone, len(sites))
    exactly = graph(
        "LabelEncoder",
        graph("Reshape", cells, [-1]),
        domain="ai.onnx.ml",
        keys_strings=list(sites),
        values_int64s=list(range(len(sites))),
        default_int64=len(sites),
    )
    places = graph("Min", exactly, loosely)
    graph.unusable.append(graph("Unsqueeze", graph("Equal", places, len(sites)), [1]))
    return places


def _first_match(
    graph: Graph, cells: str, options: Sequence[str], codes: Sequence[int], otherwise: int
) -> str:
    """The `[rows]` code of the first pattern that fits. Each distinct cell is matched once."""
    distinct, _, places = graph.several(3, "Unique", graph("Reshape", cells, [-1]), sorted=0)
    found = graph("Expand", otherwise, graph("Shape", distinct))
    for pattern, code in reversed(list(zip(options, codes, strict=True))):
        found = graph("Where", graph("RegexFullMatch", distinct, pattern=pattern), code, found)
    return graph("Gather", found, places)


def _inputs(graph: Graph, portable: Portable) -> tuple[list[str], list[str]]:
    """Each number in its own units, and each category's codes."""
    schema = portable.schema
    plain = (own for own in schema.numbers if not (own.factors or own.is_derived))
    found: dict[str, tuple[Input, str]] = {
        own.key: (own, number_input(graph, portable, own)) for own in plain
    }
    found |= {own.key: (own, category_input(graph, portable, own)) for own in schema.categories}

    def column(name: str) -> str:
        if (key := name_key(name)) not in found:
            own = NumberFeature(
                key=key, name=name, is_date=False, mean=0, scale=1, has_missing=False
            )
            found[key] = own, number_input(graph, portable, own)
        if isinstance(found[key][0], CategoryFeature):
            raise InputError(
                f"A term made from the category {quoted(name)} cannot be exported. Use `fedmerit predict`."
            )
        return found[key][1]

    for own in (own for own in schema.numbers if own.is_derived):
        source = Source("--formula", own.name)
        found[own.key] = own, (values := derived(graph, source, source.parse(), column))
        is_missing = graph("IsNaN", graph("Sum", *map(column, columns_of(own))))
        graph.unusable.append(
            graph("Not", graph("Or", is_missing, graph("Less", graph("Abs", values), np.inf)))
        )
    numbers = [
        product(graph, own.factors, found) if own.factors else found[own.key][1]
        for own in schema.numbers
    ]
    return numbers, [found[own.key][1] for own in schema.categories]


def onnx_bytes(portable: Portable) -> bytes:
    schema, body = portable.schema, portable.body
    graph = Graph(
        [portable.site_column, *(name for own in schema.features for name in columns_of(own))]
    )
    numbers, codes = _inputs(graph, portable)
    if isinstance(body, Forest):
        outputs = _forest(graph, body, numbers, codes)
    else:
        outputs = _layers(graph, portable, body, numbers, codes)
    _results(graph, portable, outputs)
    model = helper.make_model(
        helper.make_graph(graph.nodes, portable.name, graph.inputs, graph.outputs, graph.constants),
        opset_imports=[helper.make_opsetid(*pair) for pair in _OPERATOR_SETS.items()],
        ir_version=_IR_VERSION,
        producer_name="fedmerit",
        producer_version=__version__,
    )
    about = {"label": schema.target.name, "task": schema.target.task}
    if schema.target.classes:
        about["classes"] = json.dumps(portable.class_names, ensure_ascii=False)
    if len(schema.target.classes) == 2:
        about["threshold"] = repr(portable.threshold)
    if portable.horizon is not None:
        about["horizon"] = f"{portable.horizon:.15g}"
    helper.set_model_props(model, about)
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _layers(
    graph: Graph, portable: Portable, body: Layers, numbers: list[str], codes: list[str]
) -> str:
    first = body.first
    terms = [graph("Gather", *pair) for pair in zip(first.categories, codes, strict=True)]
    if numbers:
        inputs = standardised(graph, portable.schema.numbers, numbers)
        terms.append(graph("MatMul", inputs, first.numbers))
    if first.sites:
        places = site_input(graph, portable.site_column, list(first.sites))
        terms.append(graph("Gather", [*first.sites.values(), 0 * first.intercept], places))
    values = graph("Add", graph("Sum", *terms), first.intercept)
    for weight, bias in body.later:
        values = graph("Relu" if body.activation == "relu" else "Tanh", values)
        values = graph("Add", graph("MatMul", values, weight), bias)
    return values


def _forest(graph: Graph, forest: Forest, numbers: list[str], codes: list[str]) -> str:
    # The trees compare a number as a float32.
    columns = [graph("Cast", own, to=TensorProto.FLOAT) for own in numbers]
    columns += [graph("Unsqueeze", own, [1]) for own in codes]
    inputs = graph("Concat", *(graph("Cast", own, to=DOUBLE) for own in columns), axis=1)
    splits: list[Node] = []
    leaves: list[tuple[int, float]] = []
    places, roots = {}, []
    for output, tree in (pair for step in forest.steps for pair in enumerate(step)):
        roots.append(len(splits))
        # Every tree must begin with a split.
        root = tree if tree.children else Node(0, children=(tree, Node(0, tree.value)))
        for node in root.walk():
            places[id(node)] = len(splits if node.children else leaves)
            if node.children:
                splits.append(node)
            else:
                leaves.append((output, node.value))
    # A set lists the codes that go right, so there the true branch is the right one.
    sides = [node.children[:: 1 if node.left_codes is None else -1] for node in splits]
    sets = [[*np.flatnonzero(~n.left_codes), np.nan] for n in splits if n.left_codes is not None]
    modes = [_BRANCH_LT if node.left_codes is None else _BRANCH_MEMBER for node in splits]
    tracks_true = [int(node.missing_left and node.left_codes is None) for node in splits]
    return graph(
        "TreeEnsemble",
        inputs,
        domain="ai.onnx.ml",
        n_targets=len(forest.steps[0]),
        tree_roots=roots,
        nodes_featureids=[node.column for node in splits],
        nodes_modes=numpy_helper.from_array(np.array(modes, np.uint8)),
        nodes_splits=numpy_helper.from_array(np.array([node.threshold for node in splits])),
        nodes_missing_value_tracks_true=tracks_true,
        nodes_truenodeids=[places[id(true)] for true, _ in sides],
        nodes_trueleafs=[int(not true.children) for true, _ in sides],
        nodes_falsenodeids=[places[id(false)] for _, false in sides],
        nodes_falseleafs=[int(not false.children) for _, false in sides],
        leaf_targetids=[output for output, _ in leaves],
        leaf_weights=numpy_helper.from_array(np.array([value for _, value in leaves])),
        membership_values=numpy_helper.from_array(np.concatenate(sets)) if sets else None,
    )


def _results(graph: Graph, portable: Portable, outputs: str) -> None:
    """A row that `predict` would refuse gets NaN, and no class."""
    target, names = portable.schema.target, portable.class_names
    refused = reduce(partial(graph, "Or"), graph.unusable) if graph.unusable else np.array(False)
    if not names:
        if portable.largest_log is not None:
            values = graph("Exp", graph("Min", outputs, portable.largest_log))
        else:
            values = graph("Add", graph("Mul", outputs, target.scale), target.mean)
        values = graph("Where", refused, np.nan, values)
        graph.output("prediction", values, DOUBLE)
        graph.output("score", values, DOUBLE)
        return
    if target.task == "multiclass":
        chances = graph("Softmax", outputs, axis=1)
        score, decided = graph("ReduceMax", chances, [1]), graph("ArgMax", outputs, axis=1)
    else:
        if portable.horizon is None:
            score = graph("Div", 1.0, graph("Add", 1.0, graph("Exp", graph("Neg", outputs))))
        else:
            ratio = graph("Exp", graph("Min", outputs, 700.0))
            survival = graph("Exp", graph("Mul", ratio, -portable.hazards[portable.horizon]))
            score = graph("Sub", 1.0, survival)
        chances = graph("Concat", graph("Sub", 1.0, score), score, axis=1)
        decided = graph("Cast", graph("Greater", score, portable.threshold), to=TensorProto.INT64)
    decided = graph("Where", refused, len(names), decided)
    graph.output("prediction", graph("Gather", np.array([*names, ""], object), decided), STRING)
    graph.output("score", graph("Where", refused, np.nan, score), DOUBLE)
    graph.output("probabilities", graph("Where", refused, np.nan, chances), DOUBLE, len(names))


def _category_pattern(key: str, spelling: str) -> str:
    """Any case and spacing, `_` or `-` between words, a last full stop, and 07 or 7,0 for 7."""
    if number := _SHORT_NUMBER.fullmatch(key):
        body = _number(*number.groups())
    else:
        body = _WORDS.get(key) or _text(key)
    stop = r"\." if key.endswith(".") else r"\.?"
    return _whole([f"(?:{body}){stop}", _literal(spelling)])


def _missing_pattern(portable: Portable, feature: NumberFeature | CategoryFeature) -> str:
    """The usual words for a missing value, and those that the run named."""
    codes = (_SHORT_NUMBER.fullmatch(f"{own:.15g}") for own in portable.missing_numbers(feature))
    texts = map(_literal, sorted({*MISSING, *MAYBE_MISSING, *portable.missing_words(feature)}))
    return _whole([*texts, *(_number(*code.groups()) for code in codes if code)])


def _flag_pattern(value: str) -> str:
    """The words for "1" or "0"."""
    return _whole(rf"{_literal(word)}\.?" for word, meant in FLAGS.items() if meant == value)


def _whole(options: Iterable[str]) -> str:
    return f"(?i){_EDGE}(?:{'|'.join(options)}){_EDGE}"


def _number(sign: str, whole: str, fraction: str | None) -> str:
    after = f"[.,]{fraction}{'0?' * (len(fraction) == 1)}" if fraction else "(?:[.,]00?)?"
    return f"{sign}0*{whole}{after}"


def _literal(text: str) -> str:
    return "".join(f"{_SPACE}+" if letter == " " else _escaped(letter) for letter in text)


def _escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _text(key: str) -> str:
    def piece(found: re.Match[str]) -> str:
        if found[1]:
            return f"(?:{_SPACE}+|{_SPACE}*[_-]{_SPACE}*)"
        # RE2 folds one letter to one, and Python folds these to two.
        text, forms = found[2], [_literal(found[2])]
        if text.startswith("ss"):
            forms += [text[:i] + _escaped("ß") + text[i + 2 :] for i in range(len(text) - 1)]
        elif text == "i\u0307":
            forms.append(_escaped("\u0130"))
        elif (apart := unicodedata.normalize("NFD", text)) != text:
            forms.append(_escaped(apart))
        return forms[0] if len(forms) == 1 else f"(?:{'|'.join(forms)})"

    return _PIECES.sub(piece, key)
