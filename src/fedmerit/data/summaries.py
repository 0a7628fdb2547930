"""All that a site reveals about its table: counts, moments and common categories."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedmerit.core.frozen import Frozen


class ColumnProfile(Frozen):
    """How many of a column's cells can be read in each way. It holds no value."""

    name: str
    filled: NonNegativeInt
    distinct: NonNegativeInt
    numbers: NonNegativeInt
    distinct_numbers: NonNegativeInt
    dates: NonNegativeInt
    whole: bool
    counts_rows: bool
    unit: str
    repeats_like_id: bool = False
    in_words: bool = False
    are_codes: bool = False


class Profile(Frozen):
    """Counts up to `min_count` are upper bounds. The fields after it tell of the site's policy."""

    file: str
    sha256: str
    reading: dict[str, str]
    doubts: tuple[str, ...]
    rows: NonNegativeInt
    unlabelled: NonNegativeInt
    columns: dict[str, ColumnProfile]
    example_shape: tuple[int, ...] | None = None
    example_is_integer: bool = False
    people: PositiveInt | None = None
    untimed: NonNegativeInt = 0
    min_count: PositiveInt = 1
    shares_statistics: bool = True
    refuses: tuple[str, ...] = ()
    max_parameter_ratio: PositiveFloat | None = None


class Moments(Frozen):
    """The mean and variance are withheld where too few values would stand behind them."""

    count: NonNegativeInt
    mean: float | None
    variance: NonNegativeFloat | None


class Categories(Frozen):
    """Counts of the categories common enough to name; `rare` counts the other cells.

    Where those are rounded, `filled` is still below the site's rows just if the column has gaps.
    """

    counts: dict[str, NonNegativeInt]
    rare: NonNegativeInt
    merges_case: bool
    spellings: dict[str, str] = Field(default_factory=dict)
    filled: NonNegativeInt | None = None

    @property
    def present(self) -> int:
        return self.rare + sum(self.counts.values()) if self.filled is None else self.filled


class Classes(Frozen):
    counts: dict[str, NonNegativeInt]
    spellings: dict[str, str]


class Oddity(Frozen):
    """One value that may not mean what it is read as, with its `rows` and its first `line`.

    A site withholds a `cell` that too few `people` share. A `far` one would flatten its column.
    """

    kind: Literal["stand-in", "wild", "bound", "ticks", "digits", "real-value"]
    cell: str = Field(max_length=100)
    rows: PositiveInt
    line: NonNegativeInt
    far: bool = False
    people: PositiveInt | None = None


class Summary(Frozen):
    """The moments of the `trimmed` columns leave out a few people who would outweigh the rest."""

    moments: dict[str, Moments]
    categories: dict[str, Categories]
    classes: Classes | None
    oddities: dict[str, tuple[Oddity, ...]] = Field(default_factory=dict)
    trimmed: tuple[str, ...] = ()


def at_most(counts: Mapping[str, int], profiles: Mapping[str, Profile]) -> str:
    """The total of these sites' counts of rows, any of which may have been raised."""
    is_raised = any(count == profiles[site].min_count > 1 for site, count in counts.items())
    return f"{'up to ' * is_raised}{sum(counts.values()):,}"
