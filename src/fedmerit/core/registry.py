"""How methods are declared, registered and combined. Help, validation and the docs derive from this."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fedmerit.core.errors import InputError, either, quoted, suggestion
from fedmerit.core.options import Need, problem_in

# A setting whose default depends on the data is absent unless the user gave it.
Settings = Mapping[str, Any]


def setting(default: Any, meaning: str, kind: Any = float, **limits: Any) -> FieldInfo:
    """A value for `--set`. A number is at least zero, unless pydantic's `limits` say otherwise."""
    if kind in (int, float):
        limits.setdefault("le", 1e12)
        if "gt" not in limits:
            limits.setdefault("ge", 0)
    if kind is float:
        limits["allow_inf_nan"] = False
    field = Field(default, description=meaning, **limits)
    return FieldInfo.from_annotated_attribute(kind, field)


@dataclass(frozen=True)
class Method:
    """Two methods go together unless one needs what the other rules out.

    Attributes:
        rules_out: For each need, the words that follow the method's name and say why.
        defaults: Of other options, where this method wants different ones.
    """

    title: str
    meaning: str
    source: str
    settings: Mapping[str, FieldInfo] = field(default_factory=dict)
    _: KW_ONLY
    needs: frozenset[Need] = frozenset()
    rules_out: Mapping[Need, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)


Entry = TypeVar("Entry")


class UnknownNameError(InputError, KeyError):
    __str__ = InputError.__str__


class Registry(Mapping[str, Entry]):
    """Our own entries, and then those that other packages give as entry points of the `group`.

    An entry may be written as "module:name", and is then imported on first use.
    """

    def __init__(self, group: str, built_in: Mapping[str, Entry | str]) -> None:
        self.group, self.built_in = f"fedmerit.{group}", built_in

    @cached_property
    def _added(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=self.group)}

    def __getitem__(self, name: str) -> Entry:
        if name in self.built_in:
            return load(self.built_in[name])
        if name not in self._added:
            raise UnknownNameError(
                f"No installed package adds {quoted(str(name))} to {self.group}. Install the one that does."
            )
        try:
            found = self._added[name].load()
            if isinstance(found, type):
                raise TypeError("it is a class, where an instance is needed")
            return found
        except Exception as error:
            raise InputError(
                f"{self._added[name].value} cannot be loaded: {type(error).__name__}: {error}. "
                "Repair or uninstall its package."
            ) from error

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._added

    def __iter__(self) -> Iterator[str]:
        return iter({**self.built_in, **self._added})

    def __len__(self) -> int:
        return len({**self.built_in, **self._added})


def load(code: Any) -> Any:
    """What "module:name" names. Anything else stands for itself."""
    return resolve_name(code) if isinstance(code, str) else code


def setting_name(entry: str) -> str:
    return entry.partition("=")[0].strip().replace("_", "-")


def read_settings(entries: Iterable[str], chosen: Mapping[str, Method]) -> Settings:
    """The defaults of the chosen methods, overridden by `name=value` entries."""
    known = {name: found for method in chosen.values() for name, found in method.settings.items()}
    given: dict[str, float | str] = {}
    for entry in entries:
        _, mark, text = entry.partition("=")
        name = setting_name(entry)
        if not mark:
            raise ValueError(f"--set takes NAME=VALUE, such as mu=0.1, not {quoted(entry)}.")
        if name not in known:
            remedy = (
                suggestion(name, known) if known else "Remove it, or choose the method that has it."
            )
            # A method without settings may be a default, which the user never named.
            owners = " or ".join(own for own, method in chosen.items() if method.settings)
            owners = owners or "this study's methods"
            raise ValueError(f"--set: {quoted(name)} is no setting of {owners}. {remedy}")
        if name in given:
            raise ValueError(f"--set gives {name} twice. Keep one.")
        kind: Any = Annotated[known[name].annotation, known[name]]
        try:
            given[name] = TypeAdapter(kind).validate_python(text.strip().lower())
        except ValidationError as error:
            raise ValueError(f"--set {name}: {problem_in(error)}") from None
    return {
        name: found.default for name, found in known.items() if found.default is not None
    } | given


def require_registered(name: str, registry: Mapping[str, Method]) -> str:
    if name not in registry:
        raise ValueError(f"{quoted(name)} is not known. {suggestion(name, registry)}")
    return name


@dataclass(frozen=True)
class Choice:
    """
    Attributes:
        name: As a message calls it, such as "--algorithm afl".
        rules_out: For each need, the words that follow the name and say why.
        undo: How to go without it, where no alternative fits.
        alternatives: The other methods that `option` could name.
    """

    name: str
    needs: frozenset[Need] = frozenset()
    rules_out: Mapping[Need, str] = field(default_factory=dict)
    undo: str = ""
    option: str = ""
    alternatives: Mapping[str, Method] = field(default_factory=dict)


_MOST_ALTERNATIVES = 8


def require_compatible(choices: Sequence[Choice]) -> None:
    """Refuse the first conflict, naming both choices, the reason and what would fit."""
    for need in Need:
        for needer in (choice for choice in choices if need in choice.needs):
            for other in (c for c in choices if need in c.rules_out and c is not needer):
                remedies = filter(None, (_remedy(side, choices) for side in (needer, other)))
                remedy = ", or ".join(remedies)
                raise InputError(
                    f"{needer.name} needs {need.value}, but {other.name} {other.rules_out[need]}. "
                    f"{remedy[:1].upper()}{remedy[1:]}."
                )


def offers(choices: Sequence[Choice], need: Need) -> bool:
    return all(need not in choice.rules_out for choice in choices)


def fits(method: Method, choices: Sequence[Choice]) -> bool:
    """Whether the method could join these choices."""
    return all(
        method.needs.isdisjoint(choice.rules_out) and choice.needs.isdisjoint(method.rules_out)
        for choice in choices
    )


def _remedy(choice: Choice, choices: Sequence[Choice]) -> str:
    rest = [other for other in choices if other is not choice]
    names = [name for name, method in choice.alternatives.items() if fits(method, rest)]
    if not names:
        return choice.undo
    more = " (among others)" * (len(names) > _MOST_ALTERNATIVES)
    return f"use {choice.option} {either(names[:_MOST_ALTERNATIVES])}{more}"
