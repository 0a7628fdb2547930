"""From the text of a filter or a formula to a tree, whose every node knows its place in that text."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

from fedmerit.core.errors import InputError, quoted

Kind = Literal["name", "number", "date", "text", "operator", "call", "list", "argument", "end"]
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
LONGEST, _DEEPEST, _SHOWN = 20_000, 40, 40
_TOKEN = re.compile(
    r"""(?P<date>\d{4}-\d\d-\d\d)|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?!\w)
    |(?P<name>`[^`]+`|[\w.]+)|(?P<text>"[^"]*"|'[^']*'|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019)
    |(?P<operator>%in%|[<>=!]=|<>|&&|\|\||\*\*|[-+*/^:<>=!&|~,()\[\]\u2264\u2265\u2260])|(?P<end>\S)""",
    re.VERBOSE,
)
_SPELLINGS = {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "%in%": "in", "**": "^"}
_SPELLINGS |= {"<>": "!=", "\u2260": "!=", "\u2264": "<=", "\u2265": ">="}
_BINDING = {"~": 1, "or": 2, "and": 3, "+": 6, "-": 6, "*": 7, "/": 7, ":": 8, "^": 10}
_BINDING |= dict.fromkeys((*COMPARISONS, "=", "in", "not"), 5)
_PREFIXES = {"~": 1, "not": 4, "-": 9}
_CLOSING = {"(": ")", "[": "]"}


class Node(NamedTuple):
    """`text` is a name, a literal or an operator. It stands from `start` to `end`."""

    kind: Kind
    text: str
    start: int
    end: int
    parts: tuple["Node", ...] = ()
    depth: int = 0

    def is_operator(self, *texts: str) -> bool:
        return self.kind == "operator" and self.text in texts


@dataclass(frozen=True)
class Source:
    """What the user gave to an `option`."""

    option: str
    text: str

    def parse(self) -> Node:
        """
        >>> tree = Source("--where", "age >= 70 & sex in ('f', 'm')").parse()
        >>> tree.text, [part.text for part in tree.parts]
        ('and', ['>=', 'in'])
        """
        if len(self.text) > LONGEST:
            raise InputError(f"{self.option} has over {LONGEST:,} characters. Shorten it.")
        parser = _Parser(self)
        tree = parser.expression(0, 0)
        if (rest := parser.next).kind != "end":
            remedy = "Put an operator before it, or `backticks` around a name with spaces."
            self.refuse(
                rest, f"is not expected here. {'Remove it.' if rest.kind == 'operator' else remedy}"
            )
        return tree

    def fault(self, start: int, end: int, problem: str) -> str:
        """
        >>> print(Source("--formula", "age + sxe").fault(6, 9, "is no column."))
        --formula 'age + »sxe«': 'sxe' is no column.
        """
        before, word, after = self.text[:start], self.text[start:end], self.text[end:]
        before = before if len(before) <= _SHOWN else f"...{before[-_SHOWN:]}"
        after = after if len(after) <= _SHOWN else f"{after[:_SHOWN]}..."
        marked = quoted(f"{before}»{word[:_SHOWN]}«{after}", 4 * _SHOWN)
        return f"{self.option} {marked}: {quoted(word) if word else 'the end'} {problem}"

    def refuse(self, node: Node, problem: str) -> NoReturn:
        raise InputError(self.fault(node.start, node.end, problem))


class _Parser:
    """By precedence climbing, with R's order of operators."""

    def __init__(self, source: Source) -> None:
        self._source, size = source, len(source.text)
        tokens = [self._token(found) for found in _TOKEN.finditer(source.text)]
        self._left = [Node("end", "", size, size), *reversed(tokens)]

    @property
    def next(self) -> Node:
        return self._left[-1]

    def expression(self, binding: int, depth: int) -> Node:
        if depth > _DEEPEST:
            self._source.refuse(self.next, "is nested too deeply. Simplify it.")
        left = self._operand(depth + 1)
        while self.next.kind == "operator" and (own := _BINDING.get(self.next.text, 0)) > binding:
            operator = self._left.pop()
            if operator.text == "not":
                within = self._joined(self._expect("in"), left, self.expression(own, depth + 1))
                left = self._joined(operator, within)
                continue
            right = self.expression(own - (operator.text == "^"), depth + 1)
            goes_on = operator.text in ("+", "and", "or") and left.is_operator(operator.text)
            operator = operator._replace(text="==") if operator.text == "=" else operator
            left = self._joined(operator, *(left.parts if goes_on else [left]), right)
        return left

    def _operand(self, depth: int) -> Node:
        if self.next.kind == "end":
            self._source.refuse(self.next, "comes too soon. Finish it, or remove the last sign.")
        token = self._left.pop()
        if token.is_operator(*_PREFIXES):
            return self._joined(token, self.expression(_PREFIXES[token.text], depth))
        if token.is_operator(*_CLOSING):
            found = self._items(token, token._replace(kind="list"), depth)
            return found.parts[0] if token.text == "(" and len(found.parts) == 1 else found
        if token.kind == "operator":
            self._source.refuse(token, "needs a column or a value before it.")
        if token.kind == "name" and self.next.is_operator("("):
            is_list = token.text == "c"
            return self._items(
                self._left.pop(), token._replace(kind="list" if is_list else "call"), depth
            )
        return token

    def _items(self, opening: Node, whole: Node, depth: int) -> Node:
        """A call stands where its name does, so that an error marks only that."""
        parts, closing = list[Node](), _CLOSING[opening.text]
        while not self.next.is_operator(closing):
            if self.next.kind == "end":
                self._source.refuse(opening, f"is never closed. Add {closing}.")
            if parts:
                self._expect(",")
            is_named = self.next.kind == "name" and self._left[-2].is_operator("=")
            if is_named and whole.kind == "call":
                name, _ = self._left.pop(), self._left.pop()
                parts.append(name._replace(kind="argument", parts=(self.expression(0, depth),)))
            else:
                parts.append(self.expression(0, depth))
        self._left.pop()
        return self._joined(whole, *parts)

    def _expect(self, text: str) -> Node:
        if not self.next.is_operator(text):
            self._source.refuse(self.next, f"is not expected here. Put {quoted(text)} before it.")
        return self._left.pop()

    def _joined(self, node: Node, *parts: Node) -> Node:
        if (depth := 1 + max((part.depth for part in parts), default=0)) > _DEEPEST:
            self._source.refuse(node, "is nested too deeply. Simplify it.")
        return node._replace(parts=parts, depth=depth)

    def _token(self, found: re.Match[str]) -> Node:
        token = Node(found.lastgroup, found[0], *found.span())  # type: ignore[arg-type]
        if token.kind == "end":
            is_quote = token.text in "\"'`"
            remedy = "Put `backticks` around a column's name, and quotes around a value."
            self._source.refuse(
                token, "is never closed." if is_quote else f"means nothing here. {remedy}"
            )
        if token.kind == "text" or token.text.startswith("`"):
            return token._replace(text=token.text[1:-1])
        if token.text.lower() in ("and", "or", "not", "in"):
            return token._replace(kind="operator", text=token.text.lower())
        return token._replace(text=_SPELLINGS.get(token.text, token.text))


def written(node: Node, binding: int = 0) -> str:
    """In one standard spelling, which parses to the same tree.

    >>> written(Source("", "log( (a+`b c`)**2 )>-1").parse())
    'log((a + `b c`)^2) > -1'
    """
    if node.kind == "name":
        return name_written(node.text)
    if node.kind == "text":
        return f"'{node.text}'" if '"' in node.text else f'"{node.text}"'
    if node.kind in ("call", "list"):
        return f"{node.text if node.kind == 'call' else 'c'}({', '.join(map(written, node.parts))})"
    if node.kind != "operator":
        return node.text
    if len(node.parts) == 1:
        own = _PREFIXES[node.text]
        text = f"{node.text}{' ' if node.text == 'not' else ''}{written(node.parts[0], own)}"
    else:
        own, is_power = _BINDING[node.text], node.text == "^"
        parts = [
            written(part, own - (not place and not is_power))
            for place, part in enumerate(node.parts)
        ]
        text = (node.text if is_power else f" {node.text} ").join(parts)
    return f"({text})" if own <= binding else text


def name_written(name: str) -> str:
    is_plain = re.fullmatch(r"[^\W\d][\w.]*", name) and name.lower() not in (
        "and",
        "or",
        "not",
        "in",
    )
    return name if is_plain else f"`{name}`"


def names_in(node: Node) -> list[Node]:
    return [node] if node.kind == "name" else [own for part in node.parts for own in names_in(part)]
