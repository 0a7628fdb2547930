"""All that a site reveals about its table: counts, moments and common categories."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Schema
from fedmerit.data.words import YES

# The counts of rows that a site does not use.
LEFT_OUT = ("unlabelled", "filtered", "withheld", "undecided", "untimed")

TimeFault = Literal["by-class", "zeros", "order"]


class ColumnProfile(Frozen):
    """How many of a column's cells can be read in each way. It holds no value.

    The last three are as in `Declared`.
    """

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
    label: str = ""
    is_category: bool = False
    problem: str = ""


class Profile(Frozen):
    """Counts up to `min_count` are upper bounds. The fields after it tell of the site's policy.

    Attributes:
        filtered: The rows that `--where` left out. Those `withheld` are among them, and do meet it. So are
            those `undecided`, which lack a cell that it needs.
        changed: The `Change.parts` that found something to change.
        matched: The places in `--where` of the text values that some cell has.
        coded: The entries of `--missing` that some cell has.
        time_faults: As `follow_up.time_faults` finds them.
        elsewhere: As in `Table`.
    """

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
    filtered: NonNegativeInt = 0
    withheld: NonNegativeInt = 0
    undecided: NonNegativeInt = 0
    changed: tuple[str, ...] = ()
    matched: tuple[NonNegativeInt, ...] = ()
    coded: tuple[str, ...] = ()
    time_faults: tuple[TimeFault, ...] = ()
    elsewhere: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    lacks_person: bool = False
    min_count: PositiveInt = 1
    shares_statistics: bool = True
    refuses: tuple[str, ...] = ()
    max_parameter_ratio: PositiveFloat | None = None


Profiles = Mapping[str, Profile]


class Moments(Frozen):
    """The mean and variance are None where too few values would stand behind them."""

    count: NonNegativeInt
    mean: float | None
    variance: NonNegativeFloat | None


class Levels(Frozen):
    """What a file declares of the levels that are named: their order, and the code behind a label."""

    places: dict[str, NonNegativeInt] = Field(default_factory=dict)
    codes: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of_all(cls, parts: Iterable["Levels"]) -> "Levels":
        """Without a code that stands for different levels in different files."""
        places, meanings = dict[str, int](), dict[str, set[str]]()
        for own in parts:
            places = own.places | places
            for key, code in own.codes.items():
                meanings.setdefault(code, set()).add(key)
        codes = {min(keys): code for code, keys in meanings.items() if len(keys) == 1}
        return cls(places=places, codes=codes)

    @property
    def meanings(self) -> dict[str, str]:
        """By code, its level. A code that is itself some level's label stays that.

        Where 0 is labelled yes, a bare 0 elsewhere could mean either.
        """
        if any(code == "0" and key in YES for key, code in self.codes.items()):
            return {}
        return {code: key for key, code in self.codes.items() if code not in self.codes}

    def among(self, keys: Collection[str]) -> "Levels":
        return Levels(**{name: {k: v for k, v in own.items() if k in keys} for name, own in self})

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """Those that are declared come first. The others keep their order."""
        return sorted(keys, key=lambda key: self.places.get(key, math.inf))


class Categories(Frozen):
    """Counts of the categories common enough to name; `rare` counts the other cells.

    Where those are rounded, `filled` is still below the site's rows just if some cell is missing.
    """

    counts: dict[str, NonNegativeInt]
    rare: NonNegativeInt
    merges_case: bool
    spellings: dict[str, str] = Field(default_factory=dict)
    filled: NonNegativeInt | None = None
    levels: Levels = Levels()

    @property
    def present(self) -> int:
        return self.rare + sum(self.counts.values()) if self.filled is None else self.filled


class Classes(Frozen):
    counts: dict[str, NonNegativeInt]
    spellings: dict[str, str]
    levels: Levels = Levels()


class Oddity(Frozen):
    """One value that may not mean what it is read as, with its `rows` and its first `line`.

    A site leaves out a `cell` that too few `people` share. A `far` one would flatten its column. In a
    column that `is_sparse`, most cells have one value and the others any, so none can be judged by its size.
    """

    kind: Literal["stand-in", "wild", "bound", "ticks", "digits", "real-value"]
    cell: str = Field(max_length=100)
    rows: PositiveInt
    line: NonNegativeInt
    far: bool = False
    is_sparse: bool = False
    people: PositiveInt | None = None


class Summary(Frozen):
    """The moments of the `trimmed` columns leave out a few people who would outweigh the rest."""

    moments: dict[str, Moments]
    categories: dict[str, Categories]
    classes: Classes | None
    oddities: dict[str, tuple[Oddity, ...]] = Field(default_factory=dict)
    trimmed: tuple[str, ...] = ()


class Statistics(Frozen):
    """What a site that opts in shows to the others, by column name.

    A count that is too small to show, or that leaves too few out, is absent.

    Attributes:
        gaps: Rows without a value.
        categories: Rows in each category.
        classes: Rows in each class of the label.
        label: The moments of a regression's label.
    """

    rows: int
    gaps: dict[str, int]
    moments: dict[str, Moments]
    categories: dict[str, dict[str, int]]
    classes: dict[str, int]
    label: Moments | None


def shared_statistics(
    profile: Profile, summary: Summary, of_label: Summary, schema: Schema, min_count: int
) -> Statistics:
    least = max(min_count, profile.min_count)

    def showable(counts: Mapping[str, int]) -> dict[str, int]:
        def is_safe(count: int) -> bool:
            # A site raises a smaller count to the least.
            return count == 0 or count > least or least == 1

        return {k: n for k, n in counts.items() if is_safe(n) and is_safe(profile.rows - n)}

    present = {key: found.count for key, found in summary.moments.items()}
    present |= {key: found.present for key, found in summary.categories.items()}
    labels = of_label.classes.counts if of_label.classes else {}
    classes = {c.name: sum(labels.get(key, 0) for key in c.keys) for c in schema.target.classes}
    named = summary.categories
    return Statistics(
        rows=profile.rows,
        gaps=showable({f.name: profile.rows - present.get(f.key, 0) for f in schema.features}),
        moments={
            # The exact count would give away a number of missing values too small to show.
            f.name: summary.moments[f.key].model_copy(update={"count": count // least * least})
            for f in schema.numbers
            if not f.is_date and (count := present.get(f.key, 0)) >= least
        },
        categories={f.name: named[f.key].counts for f in schema.features if f.key in named},
        classes=showable(classes),
        label=of_label.moments.get(schema.target.key),
    )


def at_most(counts: Mapping[str, int], profiles: Profiles) -> str:
    """The total of these sites' counts of rows, any of which may have been raised."""
    is_raised = any(count == profiles[site].min_count > 1 for site, count in counts.items())
    return f"{'up to ' if is_raised else ''}{sum(counts.values()):,}"


def holders(key: str, profiles: Profiles) -> dict[str, ColumnProfile]:
    """That column at each site that has it."""
    return {site: own.columns[key] for site, own in profiles.items() if key in own.columns}


def moments_of(key: str, summaries: Mapping[str, Summary]) -> dict[str, Moments]:
    return {site: own.moments[key] for site, own in summaries.items() if key in own.moments}


def categories_of(key: str, summaries: Mapping[str, Summary]) -> dict[str, Categories]:
    return {site: own.categories[key] for site, own in summaries.items() if key in own.categories}
