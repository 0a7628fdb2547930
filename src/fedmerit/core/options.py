"""How an option is declared: its value and its loose forms, what it needs, and what it rules out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import BeforeValidator, Field, ValidationError
from pydantic.fields import FieldInfo

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.frozen import Frozen

Topic = TypeVar("Topic", bound=Frozen)


class Need(Enum):
    """Each value completes "--option needs ...". A refusal names the first that is ruled out."""

    # The kind of study.
    HORIZONTAL = "sites with rows of their own"
    VERTICAL = "parties with columns of their own"
    SHARED_MODEL = "one shared model"
    SERVER = "a server that trains one shared model"
    TIMES = "each row's time to the event"

    # How it trains.
    LOCAL_SGD = "local training by SGD"
    LINEAR_MODEL = "a linear model"
    TREES = "boosted trees"
    CLASS_CHANCES = "a model that gives the chance of each class"
    FEDAVG = "plain FedAvg"
    UNSCALED_UPDATES = "each site's update at its own length"
    EVERY_SITE = "every site in every round"

    # What can be seen.
    SITE_UPDATES = "each site's own update"
    AVERAGED_UPDATES = "a model that is a fixed average of the sites' updates"
    COALITION_MODELS = "a model for each coalition of sites"
    SITE_STATISTICS = "each site's own statistics"
    EXACT_STATISTICS = "exact counts, losses or sums of the training rows"
    CLEAR_OUTPUTS = "the parties' outputs in the clear"
    SECURE_SUMS = "the reports that sites make under secure aggregation"

    # How it is scored.
    HELD_OUT_ROWS = "held-out rows"
    SITE_SCORES = "to be scored on the sites' own rows"
    EXACT_SCORES = "held-out scores without noise"
    SINGLE_SITES = "to value sites one by one"
    PREVIOUS_MODEL = "to start each round from the previous model"
    FURTHER_MODELS = "to train further models"
    UNUSED_ROWS = "rows that the model was not fitted on"
    NEW_SITES = "a model that applies to a new site"
    REPAIRED_MODEL = "to deliver the very model that it repaired"
    OWN_THRESHOLDS = "to set where the model decides"

    # Known only once the files are read and the model is built.
    THREE_SITES = "at least three sites"
    TABLES = "tables"
    CLASSES = "classes to predict"
    ONE_OUTPUT = "a number or two classes to predict"
    TWO_CLASSES = "two classes to predict"
    SMALL_MODEL = "a small model"
    GRADIENT_STEPS = "updates that are gradient steps"


def needing(*needs: Need) -> frozenset[Need]:
    return frozenset(needs)


@dataclass(frozen=True)
class Declaration:
    """All that is known of an option beside its type, default and description.

    Attributes:
        needs, rules_out: As for a method. They apply when it is not at its default.
        with_value: Whether a refusal names its value too.
        only_with: The option that it belongs to.
        is_stored: False if it changes how a run is carried out, and never what it asks.
        labels: What a page calls each of its values: a text, or a method with a title.
        hint: What a form says beside it, where the description is for those who type it.
    """

    topic: str
    metavar: str
    needs: tuple[Need, ...] = ()
    rules_out: Mapping[Need, str] = field(default_factory=dict)
    with_value: bool = False
    only_with: str = ""
    is_stored: bool = True
    labels: Mapping[str, Any] = field(default_factory=dict)
    hint: str | None = None


def option(default: Any, topic: str, metavar: str, description: str, **more: Any) -> Any:
    """A study field, and so a flag, a TOML key, a keyword, a field of the app and a line of the reference.

    `more` holds the fields of its `Declaration`, pydantic's limits, and the `title` that pages call it by.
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
