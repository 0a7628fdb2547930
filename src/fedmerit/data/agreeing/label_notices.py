"""Notices of classes that may not be what they seem."""

from collections.abc import Collection, Iterator, Mapping
from difflib import SequenceMatcher

from fedmerit.core.errors import Notice, listed, quoted, typed
from fedmerit.data.agreeing.features import only
from fedmerit.data.agreeing.outcome import is_event
from fedmerit.data.agreeing.summaries import Classes
from fedmerit.data.schema import LabelClass, Target
from fedmerit.data.stops import stopping
from fedmerit.data.words import FLAGS, UNKNOWN, UNKNOWN_CODES

_ENOUGH_ROWS, _MANY_GRADES, _FEWEST_GRADES = 20, 10, 5


def class_notices(
    target: Target, by_site: Mapping[str, Classes], are_exact: bool, task_is_open: bool, least: int
) -> Iterator[Notice]:
    """Only if the counts `are_exact` are they each site's own."""
    spellings = {key: text for own in by_site.values() for key, text in own.spellings.items()}
    if unknown := [spellings.get(key, key) for key in _stand_ins(target, spellings)]:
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


def _stand_ins(target: Target, named: Collection[str]) -> list[str]:
    keys = [key for group in target.classes for key in group.keys if key in named]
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


def unnamed_outcome_notices(
    target: Target, by_site: Mapping[str, Classes], competing: LabelClass | None = None
) -> Iterator[Notice]:
    """Where --positive leaves out what seems one site's own word for the outcome."""
    if len(target.classes) != 2 or len((rest := target.classes[0]).keys) < 2:
        return
    for key in (key for key in rest.keys if key not in (competing.keys if competing else ())):
        holders = {site: own.spellings[key] for site, own in by_site.items() if key in own.counts}
        is_alike = any(_is_respelt(key, own) for own in target.classes[1].keys)
        if len(holders) == 1 < len(by_site) and (is_alike or is_event(key)):
            detail = (
                f"Only {listed(holders)} has the class {listed(holders.values())}, which does not count as "
                f"{quoted(target.classes[1].name)}. If it means the same, add it to --positive."
            )
            yield stopping(
                Notice(kind="own-class", column=target.name, site=only(holders), detail=detail)
            )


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
        usual = {key for site in by_site.keys() - sites for key in by_site[site].counts}
        is_respelt = any(len(own := by_site[s].counts.keys()) > 1 and own - usual for s in sites)
        yield stopping(
            Notice(kind="no-events", column=target.name, site=only(sites), detail=detail),
            is_respelt,
        )
