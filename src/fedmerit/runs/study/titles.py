"""What pages call the options and their values, and a message in those words."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from markupsafe import Markup, escape

from fedmerit.core.errors import QUOTATION, flags_in
from fedmerit.core.options import declared, flag
from fedmerit.runs.study.settings import OPTIONS

# The commands' own arguments, which are no options of a study.
_ARGUMENTS = {
    "validation": "Validation file",
    "out": "Run folder",
    "transfers": "Transfers",
    **{name: name.capitalize() for name in ("site", "format", "prediction", "predicted", "copies")},
}
# An entry, a number or a placeholder. Any other word after a flag is prose, unless the option lists it.
_ENTRY = re.compile(rf" (?=\S*=|'[^']*=|\d|[A-Z]{{3}})({QUOTATION}|\S*[^\s.,;:)]=?)")
Mark = Callable[[str, str], Markup]


def title(name: str) -> str:
    if name in _ARGUMENTS:
        return _ARGUMENTS[name]
    # A stored run may have an option that is gone.
    return (OPTIONS[name].title if name in OPTIONS else "") or name.replace("_", " ").capitalize()


@cache
def labels(name: str) -> dict[str, str]:
    """By value, for an option that has a list of them."""
    if name not in OPTIONS:
        return {}
    own = declared(OPTIONS[name]).labels
    found = {value: one if isinstance(one, str) else one.title for value, one in own.items()}
    return found or {value: value for value in _literals(OPTIONS[name].annotation)}


def _literals(annotation: Any) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        yield from (value for part in get_args(annotation) for value in _literals(part))


def shown(name: str, value: Any) -> str:
    """
    >>> shown("site_effects", "random"), shown("drop", ["a", "b"]), shown("refit", True)
    ('A random intercept', 'a, b', 'Yes')
    """
    if isinstance(value, list | tuple):
        return ", ".join(shown(name, one) for one in value)
    return "Yes" if value is True else labels(name).get(str(value), str(value))


def _with_flag(name: str, words: str) -> Markup:
    return Markup('<span title="{}">{}</span>').format(flag(name), words)


def worded(message: object, mark: Mark = _with_flag) -> Markup:
    """As HTML, with a title in the place of each flag. `mark` takes the option's name and those words.

    >>> worded("Give --missing age=-9, or use --model glm or trees for '--drop'.").striptags()
    "Give “Missing values: age=-9”, or use “Model: Regression or Boosted trees” for '--drop'."
    """
    text, parts, done = str(message), [], 0
    for name, start, end in flags_in(text):
        if start >= done and (name in OPTIONS or name in _ARGUMENTS):
            value, after = _value(name, text, end)
            parts += [text[done:start], mark(name, f"“{title(name)}{value and f': {value}'}”")]
            # Its title has the word already.
            done = after + len(" file") * (name == "validation" and text.startswith(" file", after))
    return Markup().join(map(escape, [*parts, text[done:]]))


def _value(name: str, text: str, start: int) -> tuple[str, int]:
    """That which follows a flag, if any, and where the message goes on."""
    if known := labels(name):
        one = rf"(?:{'|'.join(map(re.escape, filter(None, known)))})(?![\w-])"
        if found := re.compile(rf" ({one}(?:(?:, {one})* or {one})?)").match(text, start):
            return re.sub(one, lambda own: known[own[0]], found[1]), found.end()
    if found := _ENTRY.match(text, start):
        return found[1].removeprefix("'").removesuffix("'"), found.end()
    return "", start
