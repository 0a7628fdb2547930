"""Agreeing the task and its classes.

Where the label's classes may not be what they seem: stand-ins, grades, slips and lone sites.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import combinations

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion, typed
from fedmerit.data.codes import code_key
from fedmerit.data.kinds import holds_measurements
from fedmerit.data.schema import LabelClass, Target, TaskName
from fedmerit.data.spelling import DIGITS_AS_WORDS, FLAGS, MAYBE_MISSING, category_key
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


_ENOUGH_ROWS, _MANY_GRADES, _FEWEST_GRADES = 20, 10, 5
# fmt: off
_UNKNOWN = MAYBE_MISSING - {"none", "nil", "-"} | {
    "unk", "unkn", "ukn", "not known", "nk", "n/k", "dk", "don't know", "dont know", "do not know",
    "unsure", "not sure", "refused", "declined to answer", "prefer not to say", "no answer",
    "no response", "no data", "not recorded", "not reported", "not stated", "not specified",
    "not assessed", "not done", "not applicable", "unspecified", "undetermined", "indeterminate",
    "unavailable", "pending", "tbd", "lost to follow up", "ltfu", "??", "unbekannt", "k.a",
    "keine angabe", "inconnu", "desconocido", "desconhecido", "sconosciuto", "onbekend",
}
_CODES = {7, 8, 9, 77, 88, 97, 98, 99, 777, 888, 997, 998, 999, 9998, 9999}
_CODES |= {-7, -8, -9, -77, -88, -98, -99, -999, -9999}
# fmt: on


def class_notices(
    target: Target,
    by_site: Mapping[str, Classes],
    are_exact: bool,
    task_is_open: bool,
    least: int = 1,
) -> Iterator[Notice]:
    """Only if the counts `are_exact` are they each site's own."""
    spellings = {key: text for own in by_site.values() for key, text in own.spellings.items()}
    unknown = [spellings.get(key, key) for key in _stand_ins(target)]
    if unknown:
        options = " ".join(typed("--missing", target.name, text) for text in unknown)
        detail = (
            f"The label {quoted(target.name)} holds {listed(unknown)}, which counts as an outcome like any "
            f"other. If it stands for 'unknown', leave those rows out with {options}."
        )
        yield Notice(kind="stand-in", column=target.name, detail=detail)
    odd = list(_odd_classes(target, by_site, unknown, least)) if are_exact else []
    yield from _site_notices(target, by_site, least) if are_exact else ()
    grades = len(target.classes) - len(unknown)
    if (
        target.numeric
        and task_is_open
        and (grades > _MANY_GRADES or (grades >= _FEWEST_GRADES and len(odd) > 1))
    ):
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
        is_third_answer = (
            len(keys) == 3 and len(rest) == 1 and (len(rest[0]) < 4 or rest[0].isdigit())
        )
        return (
            rest
            if is_third_answer
            else [key for key in keys if key in _UNKNOWN or key in map(str, _CODES)]
        )
    values = {key: float(key) for key in keys}
    codes = _CODES | ({-1} if {0, 1} <= set(values.values()) and len(keys) == 3 else set())
    plain = [value for value in values.values() if value not in codes]
    # 7, 8 and 9 may go on from grades below them.
    reach = max(plain, default=float("inf"))
    while reach + 1 in values.values():
        reach += 1
    return [
        key
        for key, value in values.items()
        if value in codes and (value < 0 <= min(plain, default=-1) or value > reach + 1)
    ]


def _held(target: Target, by_site: Mapping[str, Classes]) -> dict[str, list[str]]:
    return {
        site: [group.name for group in target.classes if set(group.keys) & set(found.counts)]
        for site, found in by_site.items()
    }


def _site_notices(target: Target, by_site: Mapping[str, Classes], least: int) -> Iterator[Notice]:
    held = _held(target, by_site)
    if lone := [site for site, names in held.items() if len(names) == 1]:
        detail = (
            f"The label has one class only at {listed(lone)}"
            f"{f', or under {least} people of any other' * (least > 1)}. Such a site trains and is valued. "
            "With one class among its held-out rows it has no AUROC of its own and no say in that score"
            f"{', and with a few of another its AUROC is mostly chance' * (least > 1)}."
        )
        yield Notice(
            kind="one-class",
            column=target.name,
            site=lone[0] if len(lone) == 1 else None,
            detail=detail,
        )
    if len(target.classes) > 3 and target.numeric:
        lowest, *higher = (group.name for group in target.classes)
        if coarse := [
            site
            for site, names in held.items()
            if names == [lowest, higher[0]] and min(by_site[site].counts.values()) >= _ENOUGH_ROWS
        ]:
            detail = (
                f"The label has {len(target.classes)} classes, but only {lowest} and {higher[0]} at "
                f"{listed(coarse)}. If that means no and yes there, join the grades with --positive "
                f"{','.join(higher)}."
            )
            yield Notice(
                kind="coarse-label",
                column=target.name,
                site=coarse[0] if len(coarse) == 1 else None,
                detail=detail,
            )


def _odd_classes(
    target: Target, by_site: Mapping[str, Classes], unknown: Collection[str], least: int
) -> Iterator[Notice]:
    held = _held(target, by_site)
    for group in target.classes if len(target.classes) > 2 else ():
        if group.name in unknown:
            continue
        holders = [site for site, names in held.items() if group.name in names]
        # Beside a class that is too small, the next smallest has only the sites' rounded counts.
        is_rough = any(other.rows < least for other in target.classes)
        rows = (
            f"under {least} people"
            if group.rows < least
            else f"{'about ' * is_rough}{group.rows:,} rows"
        )
        if len(holders) == 1 < len(held):
            detail = (
                f"The label's class {quoted(group.name)} is named only by {listed(holders)} "
                f"({rows}). If it is a misspelling, correct it"
                f"{': it makes a class of its own' * (group.rows >= least)}."
            )
            yield Notice(kind="own-class", column=target.name, site=holders[0], detail=detail)
        elif group.rows < max(
            10, sum(other.rows for other in target.classes) / (20 * len(target.classes))
        ):
            detail = (
                f"The label's class {quoted(group.name)} has only {rows}. "
                "If it stands for 'unknown', name it with --missing."
            )
            yield Notice(kind="rare-class", column=target.name, detail=detail)
