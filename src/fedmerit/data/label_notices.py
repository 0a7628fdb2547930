"""Where the label's classes may not be what they seem: stand-ins, grades, slips and lone sites."""

from collections.abc import Collection, Iterator, Mapping

from fedmerit.core.errors import listed, quoted, typed
from fedmerit.core.notices import Notice
from fedmerit.data.schema import Target
from fedmerit.data.spelling import FLAGS, MAYBE_MISSING
from fedmerit.data.summaries import Classes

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
