"""Agreeing the task and its classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import combinations

from fedmerit.core import limits
from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.data.codes import code_key
from fedmerit.data.kinds import holds_measurements
from fedmerit.data.schema import LabelClass, Target, TaskName
from fedmerit.data.spelling import DIGITS_AS_WORDS, FLAGS, category_key
from fedmerit.data.summaries import Classes, ColumnProfile

MOST_NUMERIC_CLASSES = 20


def is_numeric(columns: Sequence[ColumnProfile]) -> bool:
    if any(column.are_codes for column in columns):
        return False
    return all(c.numbers == c.filled > 0 for c in columns) or holds_measurements(columns)


def is_regression(columns: Sequence[ColumnProfile]) -> bool:
    """Whether one site's numbers already settle it; otherwise the pooled classes decide."""
    return is_numeric(columns) and any(
        column.distinct > MOST_NUMERIC_CLASSES
        or (not column.whole and column.distinct > 2)
        or column.distinct > max(10, column.filled / 2)
        for column in columns
    )


def agree_classes(
    key: str,
    name: str,
    numeric: bool,
    by_site: Mapping[str, Classes],
    task: TaskName | None,
    positive: Sequence[str],
) -> Target:
    counts: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    # The fullest site names the classes, so that their spellings belong together.
    for site in sorted(by_site.values(), key=lambda s: (len(s.counts), sum(s.counts.values()))):
        counts.update(site.counts)
        spellings |= {value: site.spellings.get(value, value) for value in site.counts}
    values = sorted(counts, key=float) if numeric else sorted(counts)
    shown = {value: spellings[value] for value in values}
    if len(values) < 2:
        raise InputError(
            f"The label {quoted(name)} has one class at every site, {listed(shown.values())}, so "
            "there is nothing to learn. Check --label and any --missing, or add rows of another class."
        )
    if positive:
        chosen = {_find_class(value, shown, numeric, name) for value in positive}
        groups = [[v for v in values if v not in chosen], [v for v in values if v in chosen]]
        if not groups[0]:
            raise InputError(f"--positive names every class of {quoted(name)}. Leave one out.")
        if task != "binary":
            _require_named_everywhere(name, by_site, chosen)
    else:
        groups = [[value] for value in values]
        if task != "multiclass":
            _require_shared_classes(name, by_site)
    if len(groups) > limits.CLASSES or (task == "binary" and len(groups) > 2):
        raise InputError(
            f"The label {quoted(name)} has {len(groups)} classes ({listed(shown.values())}); a "
            f"binary task takes 2 and a multi-class one {limits.CLASSES}. "
            "Name the positive ones with --positive."
        )
    return Target(
        key=key,
        name=name,
        task="binary" if len(groups) == 2 and task != "multiclass" else "multiclass",
        numeric=numeric,
        classes=tuple(
            LabelClass(
                name="|".join(shown[value] for value in group),
                keys=tuple(group),
                rows=sum(counts[value] for value in group),
            )
            for group in groups
        ),
    )


def with_rows(target: Target, rows: Mapping[str, int]) -> Target:
    """With the rows of each class taken from those of its keys."""
    classes = (
        own.model_copy(update={"rows": sum(rows.get(key, 0) for key in own.keys)})
        for own in target.classes
    )
    return target.model_copy(update={"classes": tuple(classes)})


def _find_class(value: str, shown: Mapping[str, str], numeric: bool, label: str) -> str:
    if not numeric and code_key(value) in shown:
        return code_key(value)
    key = category_key(value)
    key = (FLAGS if numeric else DIGITS_AS_WORDS).get(key, key)
    for known, spelling in shown.items():
        if key in (known, category_key(spelling)):
            return known
    raise InputError(
        f"No site has the class {quoted(value)} given to --positive in column {quoted(label)}. "
        + suggestion(value, shown.values())
    )


def _require_named_everywhere(name: str, by_site: Mapping[str, Classes], chosen: set[str]) -> None:
    """Refuse to count all of a site's rows as negative because its own spelling was forgotten."""
    known = {v for found in by_site.values() if chosen & found.counts.keys() for v in found.counts}
    for site, found in by_site.items():
        if len(found.counts) == 2 and found.counts.keys() - known:
            raise InputError(
                f"Site {quoted(site)} writes the label {quoted(name)} as "
                f"{listed(found.spellings.values())}, and --positive names neither. Add its positive "
                "spelling, or give --task binary if it has no positive row."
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


def _require_shared_classes(name: str, by_site: Mapping[str, Classes]) -> None:
    """Refuse what is most likely one pair of classes written in two ways."""
    if any(len(site.counts) > 2 for site in by_site.values()):
        return
    pairs = {frozenset(s.counts): site for site, s in by_site.items() if len(s.counts) == 2}
    for (one, first), (other, second) in combinations(pairs.items(), 2):
        if not _may_be_one_pair(one, other):
            continue
        raise InputError(
            f"The label {quoted(name)} is written differently: site {quoted(first)} has "
            f"{listed(by_site[first].spellings.values())} and site {quoted(second)} has "
            f"{listed(by_site[second].spellings.values())}. Recode one file, name every positive "
            "spelling with --positive, or give --task multiclass if the classes really differ."
        )
