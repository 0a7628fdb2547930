"""Command-line flags made from the study's fields, so flags, TOML and Python cannot drift."""

import inspect
from collections.abc import Mapping
from typing import Any

import typer
from pydantic.fields import FieldInfo

from fedmerit.core.options import CommaSeparated, declared, flag
from fedmerit.runs.study.settings import OPTIONS


def add_flags(command: Any) -> None:
    """Give a command marked by `study_flags` a flag for each of those study fields."""
    topics, but = command.study_options
    signature = inspect.signature(command)
    added = [
        _parameter(name, field)
        for name, field in OPTIONS.items()
        if (topics is None or declared(field).topic in topics or name in topics)
        and name not in but
        and name not in signature.parameters
    ]
    command.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were used, with repeated comma-separated ones joined."""
    used = {name: value for name, value in options.items() if value not in (None, [], ())}
    return {
        name: ",".join(value) if CommaSeparated in OPTIONS[name].metadata else value
        for name, value in used.items()
    }


def explanation(field: FieldInfo) -> str:
    default = (
        ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    )
    unset = default is None or default is False or default == ""
    unset = unset or "Default:" in str(field.description)
    return f"{field.description}{'' if unset else f' Default: {default}.'}"


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    annotation: Any = str | None
    if field.annotation is bool:
        annotation = bool | None
    elif isinstance(field.default, tuple):
        annotation = list[str] | None
    option = typer.Option(
        None,
        flag(name),
        help=explanation(field),
        metavar=declared(field).metavar or None,
        rich_help_panel=declared(field).topic,
        show_default=False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation
    )
