"""Which trees are a number or a condition. Nothing else is ever computed on a site's rows."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.data.expressions.syntax import COMPARISONS, Node, Source, name_written, names_in
from fedmerit.data.schema import Input, NumberFeature

FUNCTIONS = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
}
# These give their argument back, and only say what it is for.
PLAIN = ("I", "offset", "weight")
MISSING_TESTS = ("is.na", "missing")


def function_of(node: Node) -> str:
    """Formulas for Python write np.log."""
    return node.text.removeprefix("np.")


def is_condition(node: Node) -> bool:
    is_test = node.kind == "call" and node.text in MISSING_TESTS
    return is_test or node.is_operator("and", "or", "not", "in", *COMPARISONS)


def require_number(source: Source, node: Node) -> None:
    """A condition counts as 1 or 0."""
    if is_condition(node):
        return require_condition(source, node)
    if node.kind == "call":
        if function_of(node) not in (*FUNCTIONS, *PLAIN):
            hint = suggestion(node.text, [*FUNCTIONS, *MISSING_TESTS])
            source.refuse(node, f"is no function that sites compute. {hint}")
        if len(node.parts) != 1:
            source.refuse(node, "takes one argument.")
    elif node.kind == "text" and day_of(node) is None:
        source.refuse(
            node, "is text, which only ==, != and in can compare. A date is written 2020-12-31."
        )
    elif node.kind == "date" and day_of(node) is None:
        source.refuse(node, "is no date. Write the year, the month and the day.")
    elif node.kind in ("list", "argument") or node.is_operator(":", "~"):
        source.refuse(node, "cannot stand where a number is needed.")
    for part in node.parts:
        require_number(source, part)
    return None


def require_condition(source: Source, node: Node) -> None:
    if not is_condition(node):
        source.refuse(
            node, 'is no condition. Compare a column with a value, as in age >= 70 or sex == "F".'
        )
    if node.is_operator("and", "or", "not"):
        for part in node.parts:
            require_condition(source, part)
    elif node.kind == "call":
        if [part.kind for part in node.parts] != ["name"]:
            source.refuse(node, "takes one column.")
    elif is_condition(node.parts[0]):
        source.refuse(node, "follows another comparison. Join the two with 'and'.")
    elif matched := matching(node):
        column, values = matched
        if column.kind != "name":
            source.refuse(column, "must be a column, to be compared with these values.")
        for value in values:
            if literal(value) is None:
                source.refuse(value, "is no value. Put text in quotes.")
    else:
        for part in node.parts:
            require_number(source, part)


def matching(node: Node) -> tuple[Node, tuple[Node, ...]] | None:
    """The column and the values, if the comparison looks cells up among given values."""
    left, right = node.parts
    if node.text == "in":
        return left, right.parts if right.kind == "list" else (right,)
    if node.text in ("==", "!="):
        for column, value in ((left, right), (right, left)):
            if value.kind == "text" or (column.kind == "name" and literal(value) is not None):
                return column, (value,)
    return None


def text_values(node: Node) -> list[tuple[Node, Node]]:
    """Each quoted value that is no date, after the column in which it is looked up."""
    if node.is_operator("in", "==", "!=") and (found := matching(node)):
        return [(found[0], own) for own in found[1] if own.kind == "text" and day_of(own) is None]
    return [pair for part in node.parts for pair in text_values(part)]


def literal(node: Node) -> str | None:
    if node.is_operator("-") and [part.kind for part in node.parts] == ["number"]:
        return f"-{node.parts[0].text}"
    return node.text if node.kind in ("number", "text", "date") else None


def day_of(node: Node) -> float | None:
    """In days since 1970."""
    if (
        node.kind in ("text", "date")
        and len(node.text) == 10
        and node.text[4] == node.text[7] == "-"
    ):
        with suppress(ValueError):
            return float(np.datetime64(node.text, "D").astype(int))
    return None


def condition(option: str, text: str) -> tuple[Source, Node]:
    source = Source(option, text)
    require_condition(source, tree := source.parse())
    return source, tree


def later_than(entry: str) -> tuple[Source, Node]:
    """The condition of `--holdout-after COLUMN=VALUE`."""
    column, _, value = (part.strip() for part in entry.rpartition("="))
    if not column or not value or column[-1] in "<>=!":
        raise InputError(
            f"--holdout-after {quoted(entry)}: write COLUMN=VALUE, such as admitted=2022-12-31 or year=2022."
        )
    source, tree = condition("--holdout-after", f"{name_written(column)} > {value}")
    if tree.text != ">" or literal(tree.parts[1]) is None:
        source.refuse(tree.parts[1], "is neither a number nor a date such as 2022-12-31.")
    return source, tree


def columns_of(feature: Input) -> list[str]:
    """The table's columns that an input is read or derived from."""
    if isinstance(feature, NumberFeature) and feature.is_derived:
        return list(sources_of([feature.name]))
    return [feature.name]


def sources_of(expressions: Iterable[str]) -> tuple[str, ...]:
    trees = (Source("--formula", own).parse() for own in expressions)
    return tuple(dict.fromkeys(node.text for tree in trees for node in names_in(tree)))
