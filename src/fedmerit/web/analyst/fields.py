"""The app's fields: one for each declared option, with the page that has it. The study judges the values."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from pydantic.fields import FieldInfo
from werkzeug.datastructures import MultiDict

from fedmerit.core.options import declared
from fedmerit.data.settings import SITE_BY_SITE
from fedmerit.runs.study.settings import OPTIONS
from fedmerit.runs.study.titles import labels, title

Form = MultiDict[str, str]
Kind = Literal["text", "number", "lines", "column", "choice", "switch"]
# The app decides where a study runs, and has no pages for parties, peers or other ways to reward.
_ABSENT_TOPICS = ("Running", "Vertical", "What-if")
_ABSENT = ("kit", "topology", "neighbours", "second_phase", "reward", "periods", "budgets")
_OF_FILES = ("Reading", "Harmonising", "Real sites")
COLUMN_USES = ("numeric", "categorical", "drop")


@dataclass(frozen=True)
class Field:
    """`lines` holds one value a line, and `column` one of the study's columns. Empty is the default."""

    title: str
    hint: str
    kind: Kind
    choices: dict[str, str]
    topic: str = ""


def _kind(name: str, option: FieldInfo) -> Kind:
    types = {option.annotation, *get_args(option.annotation)}
    if bool in types:
        return "switch"
    if labels(name) or declared(option).metavar == "RUN":
        return "choice"
    if isinstance(option.default, tuple):
        return "text" if name in SITE_BY_SITE else "lines"
    if declared(option).metavar == "COLUMN":
        return "column"
    return "number" if types & {int, float} else "text"


def _field(name: str, option: FieldInfo) -> Field:
    own, kind, choices = declared(option), _kind(name, option), dict(labels(name))
    hint = str(option.description) if own.hint is None else own.hint
    # Its description then says more than the declared value does.
    is_plain = "Default:" not in str(option.description)
    if kind == "choice":
        usual = choices.pop(option.default, "Automatic") if is_plain else "Automatic"
        choices = {"": usual} | choices
    elif kind == "lines":
        hint += " One on each line."
    elif kind == "number" and option.default is not None and own.hint is None and is_plain:
        hint += f" If empty, {option.default:g}."
    return Field(title(name), hint, kind, choices, own.topic)


FIELDS = {
    name: _field(name, option)
    for name, option in OPTIONS.items()
    if declared(option).topic not in _ABSENT_TOPICS and name not in _ABSENT
}


def of_topics(*topics: str, but: Iterable[str] = ()) -> list[str]:
    return [name for name, own in FIELDS.items() if own.topic in topics and name not in but]


OF_A_SITE = of_topics("Harmonising", "Reading")
ON_FILES = [*of_topics(*_OF_FILES), "site_column", *COLUMN_USES]
BEFORE_THE_QUESTION = (*OF_A_SITE, *COLUMN_USES, "site_column", "person", "accept")
# The first step asks for these, and the second shows them again.
THE_QUESTION = ("label", "positive", "time")
# Arguments of `predict`, which no study has.
SCORING = {
    "site": Field(
        title("site"), "For a file from one of the sites: its names, codes and own model then apply.",
        "choice", {}),
    "id": Field(title("id"), "A column to copy beside each prediction.", "column", {}),
    "horizon": replace(FIELDS["horizon"], hint="The time by which the risk is wanted."),
}  # fmt: skip


def read(form: Form, names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    """Those that the form has. Several controls may share a name, and their lines then add up."""
    keys = {prefix + name: (FIELDS | SCORING)[name].kind for name in names if prefix + name in form}
    return {key: _value("\n".join(form.getlist(key)), kind) for key, kind in keys.items()}


def _value(text: str, kind: Kind) -> Any:
    """
    >>> _value(" 7 ", "number"), _value("0.25", "number"), _value("many", "number")
    (7, 0.25, 'many')
    """
    text = text.strip()
    if kind == "switch":
        return bool(text)
    if kind == "lines":
        return lines(text)
    if kind == "column":
        return ",".join(lines(text))
    if kind == "number" and re.fullmatch(r"\d{1,15}(\.\d+)?", text, re.ASCII):
        return float(text) if "." in text else int(text)
    return text


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]
