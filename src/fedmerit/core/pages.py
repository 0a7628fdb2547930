"""Filling the HTML templates, with every value escaped.

A template lies beside its code and is named by its path, such as "fedmerit/payouts/payment.html".
It reaches that code through `load("package.module")`.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from fedmerit.core.registry import load
from fedmerit.core.text import money, number, percent


def fill(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(**values).encode(errors="backslashreplace")


def template_text(name: str) -> str:
    package, _, path = name.partition("/")
    return files(package).joinpath(path).read_text("utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(template_text),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, percent=percent, money=money)
    # Only a study knows every option.
    environment.filters["worded"] = load("fedmerit.runs.study.titles:worded")
    environment.globals.update(load=load)
    return environment
