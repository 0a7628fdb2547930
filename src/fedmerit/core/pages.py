"""Filling the HTML templates. Everything is escaped unless it is a figure of our own.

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
    environment.filters.update(number=number, percent=percent, money=money, setting=_setting)
    environment.globals.update(load=load)
    return environment


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "yes" if value is True else str(value)
