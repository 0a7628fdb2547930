"""The right side of an R formula, as terms (Wilkinson and Rogers 1973)."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise, product

from fedmerit.core.errors import quoted, suggestion
from fedmerit.data.expressions import grammar
from fedmerit.data.expressions.syntax import Node, Source, names_in, written
from fedmerit.data.harmonising import name_key

MOST_TERMS, _MOST_KNOTS, _USUAL_DF = 1000, 12, 4
_CATEGORIES, _SPLINES = ("C", "factor", "as.factor", "relevel"), ("cr", "ns", "rcs")
_NO_INTERCEPT = "would change the intercept, which every glm has and no cox. Remove it."
_INSTEAD = {
    "bs": "Use cr(), a natural cubic spline.",
    "s": "Use cr(), a natural cubic spline.",
    "poly": "Write x + I(x^2), or cr(x) for a spline.",
    "scale": "Write I((x - 50) / 10), with numbers of your choice.",
    "center": "Write I(x - 50), with a number of your choice.",
    "strata": "A cox is stratified by site, and --by fits each subgroup apart.",
    "cluster": "Give --cluster site or --person.",
}


@dataclass(frozen=True)
class Spline:
    """The knots that are None come from the quantiles."""

    knots: tuple[float | None, ...]


@dataclass(frozen=True)
class Variable:
    """`column` is one of the table's or, if it `is_derived`, an expression. `label` is its name in print."""

    key: str
    label: str = field(compare=False)
    column: str = field(compare=False)
    node: Node = field(compare=False)
    is_derived: bool = field(default=False, compare=False)
    power: int = 1
    spline: Spline | None = None

    @property
    def is_plain(self) -> bool:
        return self.power == 1 and self.spline is None


Term = tuple[Variable, ...]


@dataclass
class Formula:
    """
    Attributes:
        has_rest: Whether a dot adds every other column.
        removed: The main effects that a minus takes out of those.
        label: What stands before the ~, if anything.
        names: Every place where it names a column.
        categories: The columns to read as categories, each with any reference level.
    """

    source: Source
    terms: list[Term] = field(default_factory=list)
    offsets: list[Variable] = field(default_factory=list)
    has_rest: bool = False
    removed: list[Variable] = field(default_factory=list)
    label: Node | None = None
    names: list[Node] = field(default_factory=list)
    categories: dict[str, str | None] = field(default_factory=dict)

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys((*(own for term in self.terms for own in term), *self.offsets)))


@lru_cache(16)
def parse_formula(text: str) -> Formula:
    """
    >>> found = parse_formula("(a + b + C(c, ref='x'))^2 - a:b + offset(log(t))")
    >>> [":".join(own.label for own in term) for term in found.terms], found.categories
    (['a', 'b', 'c', 'a:c', 'b:c'], {'c': 'x'})
    """
    formula = Formula(source := Source("--formula", text))
    if (tree := source.parse()).is_operator("~"):
        *left, tree = tree.parts
        formula.label = left[0] if left else None
    formula.terms = sorted(_Reader(formula).terms(tree, is_top=True), key=len)
    if not formula.terms and not formula.has_rest:
        source.refuse(tree, "leaves the model without a term. Name a column.")
    seen: dict[str, Variable] = {}
    for own in formula.variables:
        if (other := seen.setdefault(own.key, own)).column != own.column and own.is_derived:
            source.refuse(
                own.node, f"is too like {quoted(other.column)} to tell apart. Write it another way."
            )
    return formula


class _Reader:
    def __init__(self, formula: Formula) -> None:
        self._formula, self._refuse = formula, formula.source.refuse

    def terms(self, node: Node, is_top: bool = False) -> list[Term]:
        """Only a term that `is_top`, and so is simply added, may be a dot or an offset."""
        if node.is_operator("+"):
            return self._distinct(
                node, [t for part in node.parts for t in self.terms(part, is_top)]
            )
        if node.is_operator("-") and len(node.parts) == 2:
            kept, gone = self.terms(node.parts[0], is_top), self.terms(node.parts[1])
            self._formula.removed += [term[0] for term in gone if len(term) == 1]
            return [term for term in kept if set(term) not in map(set, gone)]
        if node.is_operator("*", ":"):
            left, right = map(self.terms, node.parts)
            crossed = self._crossed(node, left, right)
            return crossed if node.text == ":" else self._distinct(node, [*left, *right, *crossed])
        if node.is_operator("^"):
            found = base = self.terms(node.parts[0])
            if len(base) == 1:
                self._refuse(node, f"crosses terms. For a power, write I({written(node)}).")
            for _ in range(self._whole(node.parts[1], 1, 5) - 1):
                found = self._distinct(node, [*found, *self._crossed(node, found, base)])
            return found
        if node.kind == "number" and node.text == "1" and is_top:
            return []
        is_offset = node.kind == "call" and node.text == "offset"
        if not (is_offset or (node.kind, node.text) == ("name", ".")):
            return [(self._variable(node),)]
        if not is_top:
            self._refuse(node, "can only be added, with +.")
        if is_offset:
            self._formula.offsets.append(self._derived(node))
        self._formula.has_rest |= not is_offset
        return []

    def _crossed(self, node: Node, left: list[Term], right: list[Term]) -> list[Term]:
        if len(left) * len(right) > 10 * MOST_TERMS:
            self._refuse(node, f"makes over {MOST_TERMS:,} terms. Use fewer.")
        return self._distinct(node, [tuple(dict.fromkeys(a + b)) for a, b in product(left, right)])

    def _distinct(self, node: Node, terms: list[Term]) -> list[Term]:
        found: dict[frozenset[Variable], Term] = {}
        for term in terms:
            found.setdefault(frozenset(term), term)
        if len(found) > MOST_TERMS:
            self._refuse(node, f"makes over {MOST_TERMS:,} terms. Use fewer.")
        return list(found.values())

    def _variable(self, node: Node) -> Variable:
        if node.kind == "name":
            self._formula.names.append(node)
            return Variable(name_key(node.text), node.text, node.text, node)
        if node.kind == "number" or (node.is_operator("-") and node.parts[0].kind == "number"):
            self._refuse(node, _NO_INTERCEPT)
        if node.is_operator("or"):
            self._refuse(
                node, "asks for a random effect. For that of the sites, give --site-effects random."
            )
        if node.kind != "call":
            remedy = (
                "Write a column's name without quotes"
                if node.kind == "text"
                else "Put arithmetic in I()"
            )
            self._refuse(
                node,
                f"makes no term. {remedy}, and `backticks` around a name with signs or spaces.",
            )
        if node.text in _CATEGORIES:
            return self._category(node)
        if node.text in _SPLINES:
            return self._spline(node)
        if grammar.function_of(node) not in (*grammar.FUNCTIONS, *grammar.MISSING_TESTS, "I"):
            hint = _INSTEAD.get(node.text) or suggestion(
                node.text, [*grammar.FUNCTIONS, "I", "C", "cr", "offset"]
            )
            self._refuse(node, f"is no function of a formula. {hint}")
        inner = node.parts[0] if node.text == "I" and len(node.parts) == 1 else node
        base, power = inner.parts if inner.is_operator("^") else (node, node)
        if base.kind == "name" and power.kind == "number" and power.text in ("2", "3", "4", "5"):
            self._formula.names.append(base)
            return Variable(
                name_key(base.text), written(node), base.text, base, power=int(power.text)
            )
        return self._derived(node)

    def _derived(self, node: Node) -> Variable:
        grammar.require_number(self._formula.source, node)
        if not (names := names_in(node)):
            self._refuse(node, "uses no column.")
        self._formula.names += names
        return Variable(name_key(text := written(node)), text, text, node, is_derived=True)

    def _category(self, node: Node) -> Variable:
        given = self._arguments(node, ("x", "ref"), {"reference": "ref"})
        column, level = given["x"], given.get("ref")
        if column.kind == "call" and column.text in _CATEGORIES:
            column = self._category(column).node
        if column.kind != "name":
            self._refuse(column, "is no column.")
        if level and level.kind == "call" and level.text == "Treatment":
            level = self._arguments(level, ("reference",), {})["reference"]
        if level and grammar.literal(level) is None:
            self._refuse(level, "is no level. Put it in quotes.")
        known = self._formula.categories
        known[column.text] = grammar.literal(level) if level else known.get(column.text)
        return self._variable(column)

    def _spline(self, node: Node) -> Variable:
        names = (
            ("x", "parms")
            if node.text == "rcs"
            else ("x", "df", "knots", "lower_bound", "upper_bound")
        )
        given = self._arguments(node, (*names, *["Boundary.knots"] * (node.text != "rcs")), {})
        if not (inner := self._variable(given["x"])).is_plain:
            self._refuse(given["x"], "cannot have a spline of its own.")
        bounds: list[float | None] = [None, None]
        if own := given.get("Boundary.knots"):
            bounds = [*self._numbers(own)]
        for place, name in enumerate(("lower_bound", "upper_bound")):
            bounds[-place] = self._numbers(given[name])[0] if name in given else bounds[-place]
        parms = given.get("parms")
        if parms and parms.kind == "list":
            knots: list[float | None] = [*self._numbers(parms)]
        elif "knots" in given:
            knots = [bounds[0], *self._numbers(given["knots"]), bounds[-1]]
        else:
            df = self._whole(given["df"], 2, _MOST_KNOTS - 1) if "df" in given else _USUAL_DF
            count = self._whole(parms, 3, _MOST_KNOTS) if parms else df + 1
            knots = [bounds[0], *[None] * (count - 2), bounds[-1]]
        known = [knot for knot in knots if knot is not None]
        if not 3 <= len(knots) <= _MOST_KNOTS or any(a >= b for a, b in pairwise(known)):
            self._refuse(
                node, f"needs 3 to {_MOST_KNOTS} knots in rising order, counting its two bounds."
            )
        spline, label = Spline(tuple(knots)), f"{node.text}({inner.label})"
        return Variable(inner.key, label, inner.column, inner.node, inner.is_derived, spline=spline)

    def _arguments(
        self, node: Node, names: tuple[str, ...], others: dict[str, str]
    ) -> dict[str, Node]:
        given = {}
        for place, part in enumerate(node.parts):
            name = others.get(part.text, part.text) if part.kind == "argument" else ""
            if name not in names and (name or place >= len(names)):
                self._refuse(
                    part, f"is no argument of {node.text}(). {suggestion(name, names[1:] or names)}"
                )
            given[name or names[place]] = part.parts[0] if name else part
        if names[0] not in given:
            self._refuse(node, "needs an argument.")
        return given

    def _numbers(self, node: Node) -> list[float]:
        parts = node.parts if node.kind == "list" and node.parts else (node,)
        for part in (p for p in parts if p.kind in ("text", "date") or grammar.literal(p) is None):
            self._refuse(part, "is no number.")
        return [float(grammar.literal(part) or "") for part in parts]

    def _whole(self, node: Node, least: int, most: int) -> int:
        if node.kind != "number" or float(node.text) not in range(least, most + 1):
            self._refuse(node, f"must be a whole number from {least} to {most}.")
        return int(float(node.text))
