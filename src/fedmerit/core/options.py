"""How an option is declared, and the loose forms in which its value may be written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import BeforeValidator, Field, ValidationError
from pydantic.fields import FieldInfo

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.needs import Need

Topic = TypeVar("Topic", bound=Frozen)


@dataclass(frozen=True)
class Declaration:
    """All that is known of an option beside its type, default and description.

    Attributes:
        needs, rules_out: As for a method. They apply when it is not at its default.
        with_value: Whether a refusal names its value too.
        only_with: The option that it belongs to.
        is_stored: False if it changes how a run is carried out, and never what it asks.
    """

    topic: str
    metavar: str
    needs: tuple[Need, ...] = ()
    rules_out: Mapping[Need, str] = field(default_factory=dict)
    with_value: bool = False
    only_with: str = ""
    is_stored: bool = True


def option(default: Any, topic: str, metavar: str, description: str, **more: Any) -> Any:
    """A study field, and so a flag, a TOML key, a keyword and a line of the reference.

    `more` holds the fields of its `Declaration`, and pydantic's limits.
    """
    own = {one.name: more.pop(one.name) for one in fields(Declaration) if one.name in more}
    found = Field(default, description=description, **more)
    found.metadata.append(Declaration(topic, metavar, **own))
    return found


def declared(found: FieldInfo) -> Declaration:
    return next(own for own in found.metadata if isinstance(own, Declaration))


def _several(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{site}={item}" for site, items in value.items() for item in _several(items)]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(item) for item in value]
    return [str(value)]


def _comma_separated(value: Any) -> list[str]:
    return (
        [part.strip() for part in value.split(",")] if isinstance(value, str) else _several(value)
    )


CommaSeparated = BeforeValidator(_comma_separated)
Names = Annotated[tuple[str, ...], CommaSeparated]
Several = Annotated[tuple[str, ...], BeforeValidator(_several)]


def by_site(entries: Iterable[str]) -> list[tuple[str | None, str]]:
    """
    >>> by_site(["comma", "=1+1=point"])
    [(None, 'comma'), ('=1+1', 'point')]
    """
    parts = (entry.rpartition("=") for entry in entries)
    return [(site, value) if site else (None, mark + value) for site, mark, value in parts]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def validated(settings: type[Topic], given: Mapping[str, Any]) -> Topic:
    """One topic's settings, or an error that names the flag."""
    try:
        return settings.model_validate(given)
    except ValidationError as error:
        raise InputError(f"{flag(str(error.errors()[0]['loc'][0]))}: {problem_in(error)}") from None


def problem_in(error: ValidationError) -> str:
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    is_own = first["type"] == "value_error"
    return problem if is_own else f"{problem}, not {quoted(str(first['input']))}."


class Options(Protocol):
    """A study, as the layers below it may read it."""

    def option(self, name: str) -> Any:
        """By the name that users know."""

    def topic(self, kind: type[Topic]) -> Topic: ...

    @property
    def method_settings(self) -> Mapping[str, Any]:
        """What `--set` and the defaults give the chosen methods."""
