"""The one way in which every site turns its table into model inputs."""

import math
from collections.abc import Iterable
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from fedmerit.core.frozen import Frozen

MISSING, RARE = "(missing)", "(rare)"
TaskName = Literal["binary", "multiclass", "regression", "survival"]
WILD_LIMIT = 6.0


# A "part" is in the model only within products, and an offset or a weight has no coefficient.
Role = Literal["term", "part", "offset", "weight"]


def is_in_points(mean: float, unit: str) -> bool:
    """For plain numbers that are too large to be fractions. Beside them, 6.5% is surely 6.5."""
    return not unit and abs(mean) > 2


class Factor(Frozen):
    """One input within a product, in its own units.

    It is a category's `level`, a number to a `power`, or the part of a spline that starts at one `knot`.
    """

    key: str
    level: str | None = None
    power: int = Field(default=1, ge=1, le=5)
    knots: tuple[float, ...] = ()
    knot: NonNegativeInt | None = None


class NumberFeature(Frozen):
    """A missing value takes the mean and, if any site has one, sets an input of its own.

    It is standardised. `in_words` says that some site writes it as yes and no. If it `has_wild` cells,
    the mean and scale are those of the others. With a `limit`, it is cut off at that many deviations.
    If it `is_derived`, its name is an expression of the table's columns. With `factors` it is their
    product, and belongs to the formula's term `group`. If it is `in_points`, a cell such as 49% is 49
    and not 0.49.
    """

    key: str
    name: str
    is_date: bool
    mean: float
    scale: PositiveFloat
    has_missing: bool
    unit: str = ""
    in_words: bool = False
    in_points: bool = False
    has_wild: bool = False
    limit: PositiveFloat | None = None
    role: Role = "term"
    is_derived: bool = False
    factors: tuple[Factor, ...] = ()
    group: str = ""

    def in_unit(self, unit: str) -> "NumberFeature":
        return self.model_copy(update={"unit": unit, "in_points": is_in_points(self.mean, unit)})


class CategoryFeature(Frozen):
    """Coded in the order of `categories`, followed by one code for missing values and one for all else.

    If it `merges`, a regression counts a code that has no column as the `commonest` category. `aliases`
    pairs the value that some file stores for a labelled category with that category.
    """

    key: str
    name: str
    categories: tuple[str, ...]
    has_missing: bool
    has_rare: bool
    spellings: tuple[str, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()
    commonest: NonNegativeInt = 0
    merges: bool = False
    role: Role = "term"

    @property
    def codes(self) -> int:
        return len(self.categories) + 2

    @property
    def aliased(self) -> dict[str, int]:
        """By alias, the category's code."""
        places = {key: place for place, key in enumerate(self.categories)}
        return {alias: places[key] for alias, key in self.aliases if key in places}

    @property
    def codes_seen(self) -> int:
        return len(self.categories) + self.has_missing + self.has_rare


Input = NumberFeature | CategoryFeature


class LabelClass(Frozen):
    name: str
    keys: tuple[str, ...]
    rows: int


class FollowUp(Frozen):
    """The column of times to the event or to censoring.

    Attributes:
        grid: The times at which curves are reported. The horizon is among them.
        strata: The sites, each with a baseline hazard of its own.
        threshold: The risk by the horizon above which the event is predicted.
        start, entry: The columns of those options.
        competing: The label's classes that rule the event out.
        is_whole: Whether every time is a whole number.
    """

    key: str
    name: str
    grid: tuple[PositiveFloat, ...]
    strata: tuple[str, ...]
    horizon: PositiveFloat | None = None
    threshold: float = 0.5
    start: str | None = None
    entry: str | None = None
    competing: LabelClass | None = None
    is_whole: bool = False


class Target(Frozen):
    """The label. The second of two classes is the positive one or, with a `time`, the event.

    A binary task predicts it above a probability of `threshold`, or else of one half. A number with a
    `limit` is cut off at that many deviations. `in_points` is as for a `NumberFeature`.
    """

    key: str
    name: str
    task: TaskName
    numeric: bool
    classes: tuple[LabelClass, ...] = ()
    mean: float = 0.0
    scale: PositiveFloat = 1.0
    time: FollowUp | None = None
    threshold: float | None = Field(default=None, gt=0, lt=1)
    limit: PositiveFloat | None = None
    in_points: bool = False

    @property
    def cut(self) -> float:
        """The threshold as a logit."""
        return 0.0 if self.threshold is None else math.log(self.threshold / (1 - self.threshold))

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "multiclass" else 1


class Grouping(Frozen):
    """A sensitive column, by its categories or by bands between `cuts`. Gaps compare `chosen`, if any."""

    key: str
    name: str
    values: tuple[str, ...]
    cuts: tuple[float, ...] = ()
    chosen: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.values, "(rare)", "(missing)")

    @property
    def compared(self) -> tuple[bool, ...]:
        return (*(v in (self.chosen or self.values) for v in self.values), not self.chosen, False)


def cell_count(groupings: Iterable[Grouping]) -> int:
    return math.prod(len(grouping.names) for grouping in groupings)


class Schema(Frozen):
    """`example_shape` is set for the user's own datasets, which have no columns."""

    numbers: tuple[NumberFeature, ...]
    categories: tuple[CategoryFeature, ...]
    target: Target
    example_shape: tuple[int, ...] | None = None
    example_is_integer: bool = False
    groupings: tuple[Grouping, ...] = ()

    @property
    def features(self) -> tuple[Input, ...]:
        return (*self.numbers, *self.categories)

    @property
    def inputs(self) -> tuple[Input, ...]:
        """What a prediction reads or derives from a table."""
        within = {factor.key for number in self.numbers for factor in number.factors}
        plain: list[Input] = [*(own for own in self.numbers if not own.factors), *self.categories]
        within |= {number.key for number in self.numbers if number.has_missing}
        return tuple(own for own in plain if own.role in ("term", "offset") or own.key in within)

    @property
    def numeric_inputs(self) -> int:
        return sum(1 + feature.has_missing for feature in self.numbers)
