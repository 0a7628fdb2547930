"""Declaring a command's options. Those of the study are added only to the command that runs.

So neither `fedmerit --help` nor a command's short help loads anything heavy.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import typer

Command = TypeVar("Command", bound=Callable[..., None])


def valued(metavar: str, description: str, default: Any = None, name: str | None = None) -> Any:
    """Give the `name` where Typer would take it from a `metavar` of the same spelling."""
    return typer.Option(default, *filter(None, [name]), metavar=metavar, help=description)


def switch(name: str, description: str) -> Any:
    return typer.Option(False, name, help=description)


def study_flags(
    topics: Collection[str] | None = None, but: Collection[str] = (), common: str = ""
) -> Callable[[Command], Command]:
    """The command's `**options` are the study fields of these topics or names.

    Its short help shows only the `common` flags.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        vars(command).update(
            study_options=(topics, but),
            common_options=common.split(),
            __signature__=signature.replace(parameters=own),
        )
        return command

    return decorate


def complete(app: typer.Typer, names: Collection[str]) -> None:
    """Give the named commands their flags."""
    for command in (found.callback for found in app.registered_commands):
        if command is not None and command.__name__ in names and hasattr(command, "study_options"):
            from fedmerit.cli.flags import add_flags

            add_flags(command)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    from fedmerit.cli import flags

    return flags.given(options)
