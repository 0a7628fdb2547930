"""The yes-or-no outcomes that groups are compared on.

Several classes give one for each class against the rest, and a number one for each of a few thresholds
(Agarwal et al. 2019). A gap is then the widest over them.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.data.agreeing.outcome import is_harm
from fedmerit.data.harmonising import category_key
from fedmerit.data.schema import Target
from fedmerit.data.words import FLAGS

# In standard deviations from the label's mean.
_THRESHOLDS = np.linspace(-1, 1, 5)
_MOST_CLASSES = 50


@dataclass(frozen=True)
class Outcome:
    """`value` is that of `Count.outcome`; `favourable` is a place in `classes`."""

    classes: tuple[str, str]
    favourable: int = 1
    value: float | None = None

    @property
    def name(self) -> str:
        return self.classes[self.favourable]


def outcomes_compared(target: Target, asked: str | None) -> list[Outcome]:
    if target.task == "regression":
        return _thresholds(target, asked)
    names = [found.name for found in target.classes]
    if target.task != "multiclass":
        return [Outcome((names[0], names[1]), favourable_class(target, asked))]
    if asked is None and len(names) > _MOST_CLASSES:
        raise InputError(
            f"--sensitive compares up to {_MOST_CLASSES} classes, and {quoted(target.name)} has "
            f"{len(names):,}. Name one with --favourable."
        )
    places = range(len(names)) if asked is None else [favourable_class(target, asked)]
    return [Outcome((f"not {names[place]}", names[place]), 1, place) for place in places]


def favourable_class(target: Target, asked: str | None) -> int:
    """Its place among the classes. The default is the positive one, or to be spared an event or a harm."""
    if asked is None:
        other, outcome = (own.name for own in target.classes)
        return int(target.time is None and not is_harm(outcome, other))
    key = category_key(asked)
    for index, found in enumerate(target.classes):
        spellings = {*found.keys, *map(category_key, [found.name, *found.name.split("|")])}
        if FLAGS.get(key, key) in {FLAGS.get(known, known) for known in spellings}:
            return index
    raise InputError(
        f"--favourable: the label has no class {quoted(asked)}. "
        + suggestion(asked, (found.name for found in target.classes))
    )


def _thresholds(target: Target, asked: str | None) -> list[Outcome]:
    if asked is None:
        digits = 1 - math.floor(math.log10(target.scale))
        return [
            _cut(target, round(target.mean + target.scale * z, digits), ">") for z in _THRESHOLDS
        ]
    side, text = asked.strip()[:1], asked.strip()[1:]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if side not in ("<", ">") or not math.isfinite(number):
        raise InputError(
            f"{quoted(target.name)} is a number, so --favourable takes a threshold such as '>50' or "
            f"'<50', not {quoted(asked)}."
        )
    return [_cut(target, number, side)]


def _cut(target: Target, number: float, side: str) -> Outcome:
    # Labels are stored in single precision, and one that equals the threshold is on neither side.
    value = (number - target.mean) / target.scale
    value += (1 if side == ">" else -1) * 1e-6 * max(1, abs(value))
    if side == ">":
        return Outcome((f"{number:.10g} or less", f"over {number:.10g}"), 1, value)
    return Outcome((f"under {number:.10g}", f"{number:.10g} or more"), 0, value)
