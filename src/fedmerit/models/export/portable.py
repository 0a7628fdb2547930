"""A model as plain arrays, in the few forms that every export starts from, and as a scorecard of points."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from fedmerit.core.files import csv_bytes
from fedmerit.data.harmonising import name_key
from fedmerit.data.products import spline_parts
from fedmerit.data.reading.interpreting import stated_missing
from fedmerit.data.reading.values import missing_codes
from fedmerit.data.schema import CategoryFeature, Factor, NumberFeature, Schema
from fedmerit.data.settings import Dialect

_Line = tuple[str, str, str, np.ndarray | None]


@dataclass(frozen=True)
class Affine:
    """A sum of terms, each with a value for every unit.

    Attributes:
        numbers: `[inputs, units]`, on the standardised numbers and then the indicators of missing ones.
        categories: For each column, `[codes, units]`.
        sites: By site, what its rows add.
    """

    intercept: np.ndarray
    numbers: np.ndarray
    categories: list[np.ndarray]
    sites: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Layers:
    """A first layer and, after an activation each, the `later` weights and biases.

    With a `largest_log`, the output is the logarithm of the label's mean, and is cut off there.
    """

    first: Affine
    later: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    activation: str = "relu"
    largest_log: float | None = None


@dataclass(frozen=True)
class Node:
    """A leaf has no children. A number goes left below `threshold`, a code if `left_codes` says so."""

    rows: float
    value: float = 0.0
    children: tuple["Node", ...] = ()
    column: int = 0
    threshold: float = 0.0
    missing_left: bool = False
    left_codes: np.ndarray | None = None

    def walk(self) -> list["Node"]:
        """Level by level."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children)
        return nodes


@dataclass(frozen=True)
class Forest:
    """`steps` holds a tree for each output. The first step includes the base outputs."""

    steps: list[list[Node]]


@dataclass(frozen=True)
class Portable:
    """
    Attributes:
        missing: The run's `--missing`.
        site_column: Names each row's site, if the first layer has `sites`.
        hazards: For times to an event, the baseline's cumulative hazard by time.
        horizon: The time among them by which the risk is given.
    """

    name: str
    schema: Schema
    body: Layers | Forest
    missing: tuple[str, ...] = ()
    site_column: str = ""
    hazards: Mapping[float, float] = field(default_factory=dict)
    horizon: float | None = None

    def without_unused(self) -> "Portable":
        """Weights, and a column that only names the subgroups, play no part in a prediction."""
        schema, body = self.schema, self.body
        used = {own.key for own in schema.inputs}
        numbers = [bool(own.factors) or own.key in used for own in schema.numbers]
        categories = [own.key in used for own in schema.categories]
        if isinstance(body, Forest) or all((*numbers, *categories)):
            return self
        rows = [*numbers, *[True] * (schema.numeric_inputs - len(numbers))]
        own = {
            "numbers": body.first.numbers[rows],
            "categories": list(compress(body.first.categories, categories)),
        }
        kept = {
            "numbers": tuple(compress(schema.numbers, numbers)),
            "categories": tuple(compress(schema.categories, categories)),
        }
        schema = schema.model_copy(update=kept)
        return replace(self, schema=schema, body=replace(body, first=replace(body.first, **own)))  # type: ignore[arg-type]

    @property
    def class_names(self) -> list[str]:
        return [group.name for group in self.schema.target.classes]

    @property
    def largest_log(self) -> float | None:
        return self.body.largest_log if isinstance(self.body, Layers) else None

    @property
    def threshold(self) -> float:
        """Above this score, the second of two classes is predicted."""
        target = self.schema.target
        return target.time.threshold if target.time else target.threshold or 0.5

    def missing_words(self, feature: NumberFeature | CategoryFeature) -> frozenset[str]:
        """Those that the run named, in lower case."""
        # Each COLUMN=TEXT is also kept whole, in case it is a cell's text.
        keys = {own.key for own in (*self.schema.features, self.schema.target)}
        words = stated_missing(feature.name, Dialect(missing=self.missing))
        return frozenset(w for w in words if "=" not in w or name_key(w.split("=")[0]) not in keys)

    def missing_numbers(self, feature: NumberFeature | CategoryFeature) -> list[float]:
        codes = missing_codes(self.missing_words(feature))
        return sorted({code for code in codes if np.isfinite(code)})


def level_names(feature: CategoryFeature) -> tuple[str, ...]:
    return feature.spellings or feature.categories


def scorecard_bytes(portable: Portable) -> bytes:
    assert isinstance(portable.body, Layers) and not portable.body.later
    several = portable.schema.target.task == "multiclass"
    points = [f"points_{name}" for name in portable.class_names] if several else ["points"]
    lines = (
        (*text, *([""] * len(points) if own is None else (own + 0.0).tolist()))
        for *text, own in (*_terms(portable, portable.body.first), *_closing(portable))
    )
    return csv_bytes(("kind", "column", "value", *points), lines)


def _terms(portable: Portable, first: Affine) -> Iterator[_Line]:
    schema, target = portable.schema, portable.schema.target
    in_units = not target.classes and portable.largest_log is None
    origin, unit = (target.mean, target.scale) if in_units else (0, 1)
    count = len(schema.numbers)
    means, scales = np.array([(n.mean, n.scale) for n in schema.numbers]).reshape(-1, 2).T
    slopes, indicators = unit * first.numbers[:count] / scales[:, None], iter(first.numbers[count:])
    within = {factor.key for number in schema.numbers for factor in number.factors}
    yield "intercept", "", "", origin + unit * first.intercept - means @ slopes
    for site, own in first.sites.items():
        yield "level", portable.site_column, site, unit * own
    for number, slope in zip(schema.numbers, slopes, strict=True):
        if number.factors:
            yield (
                "per unit of",
                number.name,
                "*".join(_factor_text(own, schema) for own in number.factors),
                slope,
            )
            continue
        if number.key in within:
            yield "in products, missing counts as", number.name, repr(number.mean), None
        if number.in_words:
            yield from (("yes", number.name, "", slope), ("no", number.name, "", 0 * slope))
        else:
            yield "per day since 1970" if number.is_date else "per unit", number.name, "", slope
        if number.limit:
            for rule, sign in (("count as at least", -1), ("count as at most", 1)):
                limit = number.mean + sign * number.limit * number.scale
                yield rule, number.name, repr(limit), None
        missing = number.mean * slope + (unit * next(indicators) if number.has_missing else 0)
        for word in ("", *sorted(portable.missing_words(number))):
            yield "missing", number.name, word, missing
    for category, table in zip(schema.categories, first.categories, strict=True):
        for name, own in zip(level_names(category), unit * table, strict=False):
            yield "level", category.name, name, own
        for alias, code in category.aliased.items():
            yield "level", category.name, alias, unit * table[code]
        for word in ("", *sorted(portable.missing_words(category))):
            yield "missing", category.name, word, unit * table[-2]
        yield "other", category.name, "", unit * table[-1]


def _factor_text(factor: Factor, schema: Schema) -> str:
    """As a spreadsheet would write it, with the column's name in brackets."""
    feature = next(own for own in schema.features if own.key == factor.key)
    if isinstance(feature, CategoryFeature):
        names = dict(zip(feature.categories, level_names(feature), strict=True))
        return f'([{feature.name}]="{names.get(factor.level or "", factor.level)}")'
    if factor.knot is None:
        return f"[{feature.name}]{f'^{factor.power}' * (factor.power > 1)}"
    parts = spline_parts(factor.knots, factor.knot)
    return f"({'+'.join(f'({weight!r})*MAX(0,[{feature.name}]-({place!r}))^3' for place, weight in parts)})"


def _closing(portable: Portable) -> Iterator[_Line]:
    """How the total becomes the score, written as a spreadsheet would."""
    target, formula = portable.schema.target, "total"
    for time, hazard in portable.hazards.items():
        yield "baseline hazard", "", f"{time:.15g}", np.array([hazard])
    if portable.hazards:
        hazard_text = repr(portable.hazards[portable.horizon]) if portable.horizon else "baseline"
        formula = f"1-EXP(-{hazard_text}*EXP(total))"
    elif target.task == "multiclass":
        formula = "EXP(total)/SUMPRODUCT(EXP(totals))"
    elif target.classes:
        formula = "1/(1+EXP(-total))"
    elif portable.largest_log is not None:
        formula = "EXP(total)"
    yield "score", target.name, formula, None
    if len(target.classes) == 2:
        yield "predict above", target.name, target.classes[1].name, np.array([portable.threshold])
