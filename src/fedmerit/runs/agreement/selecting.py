"""What the sites say of the options that change and choose rows: what matched, and what was left out."""

from collections.abc import Iterator

from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion, typed
from fedmerit.data.agreeing.features import column_names, require_column
from fedmerit.data.agreeing.summaries import Profiles, at_most
from fedmerit.data.expressions.grammar import condition, text_values
from fedmerit.data.harmonising import name_key, name_words
from fedmerit.data.schema import Target
from fedmerit.data.settings import time_columns
from fedmerit.data.stops import stopping
from fedmerit.data.words import TIME_UNITS
from fedmerit.runs.study.settings import Study

_MANY_UNDECIDED = 0.05


def untimed_notices(study: Study, profiles: Profiles, target: Target | None) -> Iterator[Notice]:
    name, columns = study.data.time, (study.data.time, study.data.start, study.data.entry)
    if not (counts := {site: own.untimed for site, own in profiles.items() if own.untimed}):
        return
    # Sites that are too small to say so still show it together, if no one is left without the event.
    is_grave = any("by-class" in own.time_faults for own in profiles.values())
    is_grave |= bool(target and not target.classes[0].keys)
    why = (
        "Whether a row has a time depends on its outcome, so every hazard ratio would be biased. If "
        "another column has the time of the last contact, name it second in --time: the first that is "
        "filled is taken."
        if is_grave
        else "Someone who had no event still needs one: that of the last contact."
    )
    detail = (
        f"Rows without a time in {' or '.join(quoted(own) for own in columns if own)} are left out: "
        f"{at_most(counts, profiles)}, at "
        f"{listed((site or 'the validation file' for site in counts), 6)}. {why}"
    )
    yield stopping(Notice(kind="untimed-rows", column=name, detail=detail), is_grave)


def time_column_notices(study: Study, profiles: Profiles) -> Iterator[Notice]:
    """Where the first filled of several columns is not the row's time."""
    if len(names := time_columns(study.data.time)) < 2:
        return
    faults = {
        "zeros": f"has 0 where a later one has a time. If 0 means none, give "
        f"{typed('--missing', names[0], '0')}.",
        "order": "is filled for every class, and takes the place of a later one that has the event's own "
        "time. Name that one first.",
    }
    for fault, text in faults.items():
        if sites := [site for site, own in profiles.items() if site and fault in own.time_faults]:
            detail = f"At {listed(sites, 6)}, an earlier column of --time {text}"
            yield stopping(Notice(kind="times", detail=detail))
    scaled = {own.key for own in study.reading.changes if own.option == "scale"}
    units = {word.removesuffix("s") for name in names for word in name_words(name)} & TIME_UNITS
    if len(units) > 1 and scaled.isdisjoint(map(name_key, names)):
        detail = "By their names, the columns of --time are in different units. Convert one with --scale."
        yield stopping(Notice(kind="times", detail=detail))


def filter_notices(profiles: Profiles) -> Iterator[Notice]:
    counts = {site: own.undecided for site, own in profiles.items() if own.undecided}
    if sum(counts.values()) > _MANY_UNDECIDED * sum(own.rows for own in profiles.values()):
        detail = (
            f"Rows that lack a value which --where needs are left out: {at_most(counts, profiles)}, at "
            f"{listed(counts, 6)}. That can bias the fit. To keep them, add: or missing(COLUMN)."
        )
        yield Notice(kind="undecided-rows", detail=detail)
    if counts := {site: own.withheld for site, own in profiles.items() if own.withheld}:
        detail = (
            f"Rows that meet --where are withheld: {at_most(counts, profiles)}, at {listed(counts, 6)}. "
            "Otherwise too few people (--min-count) would set this filter apart from the whole file, or "
            "from filters that the site has answered before."
        )
        yield Notice(kind="withheld-rows", detail=detail)


def require_named_columns(study: Study, profiles: Profiles) -> None:
    """Some site must have each column and value that the options name."""
    names, used = (
        column_names(profiles),
        {entry for own in profiles.values() for entry in own.changed},
    )
    renamed = {
        own.key for own in study.reading.changes if own.option == "rename" and own.entry in used
    }
    # A codebook may have codes that these rows do not, but some code must match.
    served = {(c.option, c.site, c.key) for c in study.reading.changes if used & set(c.parts)}
    for change in study.reading.changes:
        if (change.option, change.site, change.key) in served or change.site not in ("", *profiles):
            continue
        if change.option == "recode" and change.key in {*names, *renamed}:
            word, where = (
                change.codes[0][0],
                f"at {quoted(change.site)}" if change.site else "at any site",
            )
            problem = f"is no value of {quoted(change.column)} {where}. `fedmerit check` lists its values."
            raise InputError(change.fault(word, problem, change.entry.index("=") - len(word) - 1))
        raise InputError(
            change.fault(
                change.column,
                f"is no column at any site. {suggestion(change.column, names.values())}",
            )
        )
    derived = set(map(name_key, study.model.derived))
    known = [name for key, name in names.items() if key not in derived]
    if formula := study.model.terms:
        for node in (node for node in formula.names if name_key(node.text) not in names):
            is_site = name_key(node.text) in ("site", "centre", "center")
            hint = "Give --site-effects in its place." if is_site else suggestion(node.text, known)
            formula.source.refuse(node, f"is no column at any site. {hint}")
    if study.model.by:
        require_column(study.model.by, "--by", names)
    if (person := study.data.person) and all(
        own.lacks_person for site, own in profiles.items() if site
    ):
        require_column(person, "--person", names)


def unmatched_notices(study: Study, profiles: Profiles) -> Iterator[Notice]:
    """A value that no cell has may be mistyped, or only absent from these files."""
    used = {entry for own in profiles.values() for entry in own.changed}
    changes = (own for own in study.reading.changes if own.site in ("", *profiles))
    if unused := [part for own in changes for part in own.parts if part not in used]:
        detail = f"In --recode, {listed(unused)} changed no cell. Check the spelling."
        yield Notice(kind="unused-option", detail=detail)
    # Neither a private site nor one that takes no part says what it has.
    is_told = study.privacy.epsilon is None and not any(
        own.elsewhere[0] for own in profiles.values()
    )
    if study.data.where and is_told:
        matched = {place for own in profiles.values() for place in own.matched}
        for column, value in text_values(condition("--where", study.data.where)[1]):
            if value.start not in matched:
                detail = (
                    f"In --where, {quoted(value.text)} is no value of {quoted(column.text)} at any site. "
                    "Check the spelling."
                )
                yield Notice(kind="unused-option", column=column.text, detail=detail)
