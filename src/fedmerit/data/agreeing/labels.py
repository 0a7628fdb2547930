"""Agreeing the label: its task, its classes or its event, and where they may not be what they seem."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import combinations

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion, typed
from fedmerit.data.agreeing.features import holds_measurements, only
from fedmerit.data.agreeing.outcome import event_of, outcome_of
from fedmerit.data.agreeing.stops import stopping
from fedmerit.data.agreeing.summaries import Classes, ColumnProfile, Levels
from fedmerit.data.harmonising import category_key, code_key
from fedmerit.data.schema import LabelClass, Target, TaskName
from fedmerit.data.words import DIGITS_AS_WORDS, FLAGS, UNKNOWN, UNKNOWN_CODES

MOST_NUMERIC_CLASSES = 20
_ROUND_NUMBERS, _MOST_STEPS, _EARLY_POINTS = (1, 2, 3, 5), 16, 5
_CENSORED = LabelClass(name="(censored)", keys=(), rows=0)
_ENOUGH_ROWS, _MANY_GRADES, _FEWEST_GRADES = 20, 10, 5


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

    `title` is what a file's own label calls it.
    """

    key: str
    name: str
    numeric: bool
    by_site: Mapping[str, Classes]
    rows: Mapping[str, int]
    title: str = ""

    @property
    def levels(self) -> Levels:
        return Levels.of_all(own.levels for own in self.by_site.values())

    def as_classes(self, task: TaskName | None, positive: Sequence[str]) -> Target:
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
        if positive:
            chosen = {self._find(value, shown) for value in positive}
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
        if task == "binary" and not positive:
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
        target = self.as_event(positive or [event_of(self.name, self.title, rest)])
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

    def as_event(self, positive: Sequence[str]) -> Target:
        """Its second class is the event."""
        sites = self.by_site.values()
        shown = {key: own.spellings.get(key, key) for own in sites for key in sorted(own.counts)}
        positive = positive or [event_of(self.name, self.title, shown)]
        if len(shown) > 1:
            return self._target("survival", *self.as_classes("binary", positive).classes)
        ((key, spelling),) = shown.items()
        if FLAGS.get(key, key) not in {FLAGS.get(own, own) for own in map(category_key, positive)}:
            raise InputError(
                f"No row has the event: the label {quoted(self.name)} is {quoted(spelling)} "
                "everywhere. Check --label and --positive."
            )
        return self._target("survival", _CENSORED, self._class([*shown], shown))

    def _target(self, task: TaskName, *classes: LabelClass) -> Target:
        return Target(
            key=self.key, name=self.name, task=task, numeric=self.numeric, classes=classes
        )

    def _class(self, keys: list[str], shown: Mapping[str, str]) -> LabelClass:
        rows = sum(self.rows.get(key, 0) for key in keys)
        return LabelClass(name="|".join(shown[key] for key in keys), keys=tuple(keys), rows=rows)

    def _find(self, value: str, shown: Mapping[str, str], option: str = "--positive") -> str:
        if not self.numeric and code_key(value) in shown:
            return code_key(value)
        key = category_key(value)
        key = (FLAGS if self.numeric else DIGITS_AS_WORDS).get(key, key)
        for known, spelling in shown.items():
            if key in (known, category_key(spelling)):
                return known
        if labelled := [
            own for own, code in self.levels.codes.items() if code == category_key(value)
        ]:
            return labelled[0]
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


def class_notices(
    target: Target, by_site: Mapping[str, Classes], are_exact: bool, task_is_open: bool, least: int
) -> Iterator[Notice]:
    """Only if the counts `are_exact` are they each site's own."""
    spellings = {key: text for own in by_site.values() for key, text in own.spellings.items()}
    if unknown := [spellings.get(key, key) for key in _stand_ins(target)]:
        options = " ".join(typed("--missing", target.name, text) for text in unknown)
        detail = (
            f"The label {quoted(target.name)} holds {listed(unknown)}, which counts as an outcome like any "
            f"other. If it stands for 'unknown', leave those rows out with {options}."
        )
        yield stopping(Notice(kind="stand-in", column=target.name, detail=detail))
    odd = []
    if are_exact:
        held = {
            site: [group.name for group in target.classes if set(group.keys) & set(own.counts)]
            for site, own in by_site.items()
        }
        yield from _site_notices(target, by_site, held, task_is_open, least)
        odd = list(_odd_classes(target, held, unknown, least))
    grades = len(target.classes) - len(unknown)
    seems_graded = grades > _MANY_GRADES or (grades >= _FEWEST_GRADES and len(odd) > 1)
    if target.numeric and task_is_open and seems_graded:
        detail = (
            f"The label {quoted(target.name)} is read as {len(target.classes)} classes without an order. "
            "If it is a grade or a count, give --task regression; if not, --task multiclass."
        )
        odd = [Notice(kind="graded-label", column=target.name, detail=detail)]
    yield from odd


def _stand_ins(target: Target) -> list[str]:
    keys = [key for group in target.classes for key in group.keys]
    if len(keys) < 3:
        return []
    if not target.numeric:
        rest = [key for key in keys if key not in FLAGS]
        if len(keys) == 3 and len(rest) == 1 and (len(rest[0]) < 4 or rest[0].isdigit()):
            return rest
        return [key for key in keys if key in UNKNOWN or key in map(str, UNKNOWN_CODES)]
    values = {key: float(key) for key in keys}
    codes = UNKNOWN_CODES | ({-1} if {0, 1} <= set(values.values()) and len(keys) == 3 else set())
    plain = [value for value in values.values() if value not in codes]
    # 7, 8 and 9 may go on from grades below them.
    reach = max(plain, default=float("inf"))
    while reach + 1 in values.values():
        reach += 1
    are_positive = min(plain, default=-1) >= 0
    coded = {key: value for key, value in values.items() if value in codes}
    return [key for key, code in coded.items() if (code < 0 and are_positive) or code > reach + 1]


def _site_notices(
    target: Target,
    by_site: Mapping[str, Classes],
    held: Mapping[str, list[str]],
    task_is_open: bool,
    least: int,
) -> Iterator[Notice]:
    if lone := [site for site, names in held.items() if len(names) == 1]:
        few = f", or under {least} people of any other" if least > 1 else ""
        chance = ", and with a few of another its AUROC is mostly chance" if few else ""
        detail = (
            f"The label has one class only at {listed(lone)}{few}. Such a site trains and is valued. With "
            f"one class among its held-out rows it has no AUROC of its own and no say in that score{chance}."
        )
        yield Notice(kind="one-class", column=target.name, site=only(lone), detail=detail)
    lowest, *higher = (group.name for group in target.classes)
    two = (site for site, names in held.items() if names == [lowest, higher[0]])
    coarse = [site for site in two if min(by_site[site].counts.values()) >= _ENOUGH_ROWS]
    if coarse and target.numeric and len(target.classes) > 3:
        detail = (
            f"The label has {len(target.classes)} classes, but only {lowest} and {higher[0]} at "
            f"{listed(coarse)}. If that means no and yes there, join the grades with --positive "
            f"{','.join(higher)}."
        )
        notice = Notice(kind="coarse-label", column=target.name, site=only(coarse), detail=detail)
        yield stopping(notice, task_is_open)


def _odd_classes(
    target: Target, held: Mapping[str, list[str]], unknown: Collection[str], least: int
) -> Iterator[Notice]:
    sizes = [group.rows for group in target.classes]
    # Beside a class that is too small, the next smallest has only the sites' rounded counts.
    about = "about " if min(sizes) < least else ""
    for group in (own for own in target.classes if len(sizes) > 2 and own.name not in unknown):
        holders = [site for site, names in held.items() if group.name in names]
        start, is_small = f"The label's class {quoted(group.name)}", group.rows < least
        rows = f"under {least} people" if is_small else f"{about}{group.rows:,} rows"
        if len(holders) == 1 < len(held):
            remedy = "If it is a misspelling, give --recode."
            detail = f"{start} is named only by {listed(holders)} ({rows}). {remedy}"
            others = (own for own in target.classes if own is not group)
            is_respelt = any(_is_respelt(group.keys[0], own.keys[0]) for own in others)
            yield stopping(
                Notice(kind="own-class", column=target.name, site=holders[0], detail=detail),
                is_respelt,
            )
        elif group.rows < max(10, sum(sizes) / (20 * len(sizes))):
            detail = f"{start} has only {rows}. If it stands for 'unknown', name it with --missing."
            yield Notice(kind="rare-class", column=target.name, detail=detail)


def _is_respelt(one: str, other: str) -> bool:
    """
    >>> [_is_respelt(*own) for own in (("survivd", "survived"), ("dead", "died"), ("type a", "type b"))]
    [True, True, False]
    """
    are_words = all(key.isalpha() and len(key) > 2 for key in (one, other))
    return are_words and SequenceMatcher(None, one, other).ratio() >= 0.75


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
        usual = {key for site, own in by_site.items() if site not in sites for key in own.counts}
        is_respelt = any(len(own := by_site[s].counts.keys()) > 1 and own - usual for s in sites)
        yield stopping(
            Notice(kind="no-events", column=target.name, site=only(sites), detail=detail),
            is_respelt,
        )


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
