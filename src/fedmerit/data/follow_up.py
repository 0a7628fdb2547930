"""A time to an event: reading the `--time` column, and agreeing the event and the grid of times."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.data import labels
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import LabelClass, Target
from fedmerit.data.spelling import FLAGS, category_key
from fedmerit.data.summaries import Classes, ColumnProfile, Profile, at_most

_ROUND_NUMBERS, _MOST_STEPS, _EARLY_POINTS = (1, 2, 3, 5), 16, 5
_CENSORED = LabelClass(name="(censored)", keys=(), rows=0)
_LENGTH = (
    "--time takes the length of follow-up as a number, such as the days from entry to the event or "
    "to the last contact"
)


def read_times(table: Table, name: str) -> np.ndarray:
    """NaN for a gap."""
    column = table.require(name, "--time")
    filled = ~column.blank[column.codes]
    if (dated := np.isfinite(column.days)[column.codes]).sum() > filled.sum() / 2:
        table.refuse(column, dated, f"is a date, and {_LENGTH}. Add such a column.")
    times = table.values(column, remedy=f". {_LENGTH}")
    if (negative := times < 0).any():
        problem = (
            f"is a negative time ({negative.sum():,} such cells). Correct it or, if it stands for "
            "an unknown time, name it with --missing."
        )
        table.refuse(column, negative, problem)
    return times


def timed_rows(table: Table, name: str) -> Table:
    if not (known := np.isfinite(read_times(table, name))).any():
        raise InputError(
            f"{table.where}, column {quoted(name)}: no labelled row has a time. Fill the column in, "
            "or leave this site out."
        )
    return table.take(np.flatnonzero(known))


def untimed_notices(name: str, profiles: Mapping[str, Profile]) -> Iterator[Notice]:
    if counts := {s or "the validation file": p.untimed for s, p in profiles.items() if p.untimed}:
        detail = (
            f"Rows without a time in {quoted(name)} are left out: "
            f"{at_most({s: p.untimed for s, p in profiles.items()}, profiles)}, at "
            f"{listed(counts, 6)}. Someone who had no event still needs one: that of the last contact."
        )
        yield Notice(kind="untimed-rows", column=name, detail=detail)


def require_event_column(name: str, columns: Sequence[ColumnProfile]) -> None:
    if labels.is_regression(columns):
        raise InputError(
            f"The label {quoted(name)} holds many different numbers, but with --time it must say "
            "whether the event happened, as 1 and 0 do. Check that --label and --time are not swapped."
        )


def agree_event(
    key: str, name: str, numeric: bool, by_site: Mapping[str, Classes], positive: Sequence[str]
) -> Target:
    """Its second class is the event. Only 1 and yes are taken for it without being named."""
    shown = {v: own.spellings.get(v, v) for own in by_site.values() for v in sorted(own.counts)}
    flags = {value: FLAGS.get(value, value) for value in shown}
    if not positive and not set(flags.values()) <= {"0", "1"}:
        raise InputError(
            f"With --time, the label {quoted(name)} must say whether the event happened, and it has "
            f"{listed(shown.values(), 8)}. Name the event with --positive: every other value then "
            "counts as censored."
        )
    if len(shown) > 1:
        target = labels.agree_classes(key, name, numeric, by_site, "binary", positive)
        return target.model_copy(update={"task": "survival"})
    ((value, spelling),) = shown.items()
    if flags[value] not in {FLAGS.get(k, k) for k in map(category_key, positive or ["1"])}:
        raise InputError(
            f"No row has the event: the label {quoted(name)} is {quoted(spelling)} everywhere. Check "
            "--label and --positive."
        )
    rows = sum(own.counts[value] for own in by_site.values())
    classes = _CENSORED, LabelClass(name=spelling, keys=(value,), rows=rows)
    return Target(key=key, name=name, task="survival", numeric=numeric, classes=classes)


def eventless_notices(
    target: Target, by_site: Mapping[str, Classes], least: int
) -> Iterator[Notice]:
    event = target.classes[1]
    if sites := [site for site, own in by_site.items() if own.counts.keys().isdisjoint(event.keys)]:
        detail = (
            f"{f'Under {least} people have' if least > 1 else 'No row has'} the event "
            f"({quoted(event.name)} in {quoted(target.name)}) at {listed(sites)}. Rows are compared "
            "only within their site, so one without events adds nothing to the hazard ratios, has no "
            "concordance and earns no merit. If the event is written otherwise there, add that "
            "spelling to --positive."
        )
        site = sites[0] if len(sites) == 1 else None
        yield Notice(kind="no-events", column=target.name, site=site, detail=detail)


def time_grid(mean: float, deviation: float, horizon: float | None) -> tuple[float, ...]:
    """Round times from the pooled moments alone: even steps, and a few early ones, where curves are steep.

    >>> time_grid(150, 70, 14.0)[:9]
    (2.0, 3.0, 5.0, 10.0, 14.0, 20.0, 30.0, 60.0, 90.0)
    """
    reach = mean + 3 * deviation
    power = math.floor(math.log10(reach))
    rounds = [float(f"{n}e{p}") for p in range(power - 4, power + 1) for n in _ROUND_NUMBERS]
    place = next(i for i, step in enumerate(rounds) if reach <= _MOST_STEPS * step)
    steps = range(1, math.ceil(reach / rounds[place]) + 1)
    even = (float(f"{count * rounds[place]:.6g}") for count in steps)
    return tuple(sorted({*rounds[place - _EARLY_POINTS : place], *even, *filter(None, [horizon])}))
