"""Agreeing the label: its task, and its classes or its event."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import combinations

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.data.agreeing.features import holds_measurements
from fedmerit.data.agreeing.outcome import event_of, outcome_of
from fedmerit.data.agreeing.summaries import Classes, ColumnProfile, Levels
from fedmerit.data.harmonising import category_key, code_key
from fedmerit.data.schema import LabelClass, Target, TaskName
from fedmerit.data.words import DIGITS_AS_WORDS, FLAGS

MOST_NUMERIC_CLASSES = 20
_ROUND_NUMBERS, _MOST_STEPS, _EARLY_POINTS = (1, 2, 3, 5), 16, 5
_CENSORED = LabelClass(name="(censored)", keys=(), rows=0)


def is_numeric(columns: Collection[ColumnProfile]) -> bool:
    if any(column.are_codes for column in columns):
        return False
    return all(c.numbers == c.filled > 0 for c in columns) or holds_measurements(columns)


def is_regression(columns: Collection[ColumnProfile]) -> bool:
    """Whether one site's numbers already settle it; otherwise the pooled classes decide."""
    is_measured = is_numeric(columns) and not any(column.is_category for column in columns)
    return is_measured and any(
        column.distinct > MOST_NUMERIC_CLASSES
        or (not column.whole and column.distinct > 2)
        or column.distinct > max(10, column.filled / 2)
        for column in columns
    )


@dataclass(frozen=True)
class Label:
    """A label column, with the classes that each site names and the `rows` of each over all sites.

    `title` is what a file's own label calls it, and `aliases` has the class of each bare code.
    """

    key: str
    name: str
    numeric: bool
    by_site: Mapping[str, Classes]
    rows: Mapping[str, int]
    title: str = ""
    aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def levels(self) -> Levels:
        return Levels.of_all(own.levels for own in self.by_site.values())

    def with_bare_codes_labelled(self) -> "Label":
        """One site's bare 2 is what the other sites' files label 2."""
        codes, sites = self.levels.codes, self.by_site
        bare = {
            site for site, own in sites.items() if all(map(str.isdecimal, own.spellings.values()))
        }
        if any(key in FLAGS for key in codes):
            # Yes and no match a bare 1 and 0, which may then be these files' codes for something else.
            differ = any(FLAGS.get(key, code) != code for key, code in codes.items())
            alike = sorted(s for s in bare if {*sites[s].spellings.values()} <= {*codes.values()})
            if differ and alike:
                meant = ",".join(
                    f"{code}={DIGITS_AS_WORDS[FLAGS[key]]}"
                    for key, code in codes.items()
                    if key in FLAGS
                )
                raise InputError(
                    f"The label {quoted(self.name)} has bare codes at {listed(alike)}, and other files label "
                    f"them {quoted(meant)}. Say what they mean there with --recode."
                )
            return self
        aliases = {
            DIGITS_AS_WORDS.get(code, code): key for code, key in self.levels.meanings.items()
        }
        aliases = {alias: key for alias, key in aliases.items() if not self.numeric}
        known = {*aliases, *(key for site in sites.keys() - bare for key in sites[site].counts)}
        if not aliases or any(sites[site].counts.keys() - known for site in bare):
            return self

        def merged(counts: Mapping[str, int]) -> dict[str, int]:
            found = Counter[str]()
            for key, count in counts.items():
                found[aliases.get(key, key)] += count
            return dict(found)

        words = {key: text for own in sites.values() for key, text in own.spellings.items()}
        by_site = {}
        for site, own in sites.items():
            counts = merged(own.counts)
            by_site[site] = Classes(
                counts=counts, spellings={key: words[key] for key in counts}, levels=own.levels
            )
        return replace(self, by_site=by_site, rows=merged(self.rows), aliases=aliases)

    def as_classes(
        self, task: TaskName | None, positive: Sequence[str], event: str | None = None
    ) -> Target:
        """`event` is the key of the outcome, if that is known without `positive`."""
        # The fullest site names the classes, so that their spellings belong together.
        sites = sorted(self.by_site.values(), key=lambda s: (len(s.counts), sum(s.counts.values())))
        spellings = {key: own.spellings.get(key, key) for own in sites for key in own.counts}
        ordered = self.levels.in_order(sorted(spellings, key=float if self.numeric else str))
        shown = {key: spellings[key] for key in ordered}
        name, found = quoted(self.name), listed(shown.values())
        if len(shown) < 2:
            raise InputError(
                f"The label {name} has one class at every site, {found}, so there is nothing to "
                "learn. Check --label and any --missing, or add rows of another class."
            )
        groups = [[value] for value in shown]
        if positive or event:
            chosen = {self._find(value, shown) for value in positive} or {event or ""}
            groups = [[v for v in shown if v not in chosen], [v for v in shown if v in chosen]]
            if not groups[0]:
                raise InputError(f"--positive names every class of {name}. Leave one out.")
            if task != "binary":
                self._require_named_everywhere(chosen)
        elif task != "multiclass":
            self._require_shared_classes()
        if len(groups) > limits.CLASSES or (task == "binary" and len(groups) > 2):
            raise InputError(
                f"The label {name} has {len(groups)} classes ({found}); a binary task takes 2 and a "
                f"multi-class one {limits.CLASSES}. Name the positive ones with --positive."
            )
        task = "binary" if len(groups) == 2 and task != "multiclass" else "multiclass"
        if task == "binary" and not (positive or event):
            outcome = outcome_of(self.name, shown, self.levels.codes)
            groups.sort(key=lambda group: outcome in group)
        return self._target(task, *(self._class(group, shown) for group in groups))

    def as_events(
        self, positive: Sequence[str], competing: Sequence[str], least: int
    ) -> tuple[Target, LabelClass | None]:
        """With the events that compete, which count as censored in the target."""
        if not competing:
            return self.as_event(positive), None
        shown = {
            key: own.spellings.get(key, key)
            for own in self.by_site.values()
            for key in sorted(own.counts)
        }
        other = self._class([self._find(value, shown, "--competing") for value in competing], shown)
        rest = {key: text for key, text in shown.items() if key not in other.keys}
        target = self.as_event(positive, rest)
        if set(other.keys) & set(target.classes[1].keys):
            raise InputError(
                f"--competing names the event itself, {quoted(target.classes[1].name)}. Remove it."
            )
        if other.rows < least:
            raise InputError(
                f"Too few people (--min-count) had {quoted(other.name)}, so it has no figures of its own. "
                "Remove --competing: those rows then count as censored."
            )
        return target, other

    def as_event(self, positive: Sequence[str], among: Mapping[str, str] | None = None) -> Target:
        """Its second class is the event: the `positive` ones, or what shows itself `among` these."""
        sites = self.by_site.values()
        shown = {key: own.spellings.get(key, key) for own in sites for key in sorted(own.counts)}
        event = None if positive else event_of(self.name, self.title, among or shown)
        named = {FLAGS.get(own, own) for own in map(category_key, positive or [event or ""])}
        if len(shown) > 1 and (positive or event in shown):
            return self._target("survival", *self.as_classes("binary", positive, event).classes)
        key = next(iter(shown))
        if FLAGS.get(key, key) not in named:
            raise InputError(
                f"No row has the event: the label {quoted(self.name)} is {listed(shown.values())} "
                "in every row that has a time. Check --label and --positive. If the event's time is in "
                "another column, name that first in --time."
            )
        return self._target("survival", _CENSORED, self._class([*shown], shown))

    def _target(self, task: TaskName, *classes: LabelClass) -> Target:
        return Target(
            key=self.key, name=self.name, task=task, numeric=self.numeric, classes=classes
        )

    def _class(self, keys: list[str], shown: Mapping[str, str]) -> LabelClass:
        rows = sum(self.rows.get(key, 0) for key in keys)
        bare = (alias for alias, key in self.aliases.items() if key in keys)
        return LabelClass(name="|".join(shown[key] for key in keys), keys=(*keys, *bare), rows=rows)

    def _find(self, value: str, shown: Mapping[str, str], option: str = "--positive") -> str:
        if labelled := [
            own for own, code in self.levels.codes.items() if code == category_key(value)
        ]:
            return labelled[0]
        if not self.numeric and code_key(value) in shown:
            return code_key(value)
        key = category_key(value)
        key = (FLAGS if self.numeric else DIGITS_AS_WORDS).get(key, key)
        for known, spelling in shown.items():
            if key in (known, category_key(spelling)):
                return known
        raise InputError(
            f"No site has the class {quoted(value)} given to {option} in column "
            f"{quoted(self.name)}. {suggestion(value, shown.values())}"
        )

    def _require_named_everywhere(self, chosen: set[str]) -> None:
        """Refuse to count all of a site's rows as negative because its own spelling was forgotten."""
        named = (own.counts.keys() for own in self.by_site.values())
        known = {value for values in named if chosen & values for value in values}
        for site, own in self.by_site.items():
            if len(own.counts) == 2 and own.counts.keys() - known:
                raise InputError(
                    f"Site {quoted(site)} writes the label {quoted(self.name)} as "
                    f"{listed(own.spellings.values())}, and --positive names neither. Add its positive "
                    "spelling, or give --task binary if it has no positive row."
                )

    def _require_shared_classes(self) -> None:
        """Refuse what is most likely one pair of classes written in two ways."""
        if any(len(own.counts) > 2 for own in self.by_site.values()):
            return
        pairs = {
            frozenset(own.counts): f"site {quoted(site)} has {listed(own.spellings.values())}"
            for site, own in self.by_site.items()
            if len(own.counts) == 2
        }
        for one, other in combinations(pairs, 2):
            if _may_be_one_pair(one, other):
                raise InputError(
                    f"The label {quoted(self.name)} is written differently: {pairs[one]} and "
                    f"{pairs[other]}. Recode one file, name every positive spelling with --positive, or "
                    "give --task multiclass if the classes really differ."
                )


def _may_be_one_pair(one: frozenset[str], other: frozenset[str]) -> bool:
    """Words that share a class and differ clearly in the other are three classes.

    >>> [_may_be_one_pair(frozenset(["alive", "dead"]), frozenset(["alive", x])) for x in ("died", "moved")]
    [True, False]
    """
    if len(one ^ other) != 2 or any(key in FLAGS or not key[0].isalpha() for key in one | other):
        return True
    first, second = sorted(one ^ other, key=len)
    return second.startswith(first) or SequenceMatcher(None, first, second).ratio() > 0.6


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
