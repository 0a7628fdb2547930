"""Agreeing the inputs: which columns to use, how to read each, and their pooled summaries."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.data.agreeing.summaries import (
    Categories,
    ColumnProfile,
    Levels,
    Moments,
    Profiles,
    holders,
)
from fedmerit.data.harmonising import category_key, code_key, looks_like_identifier, name_key
from fedmerit.data.schema import CategoryFeature, NumberFeature

Kind = Literal["number", "date", "category"]
_MANY_NUMBERS, _MANY_LEVELS = 10, 20
_LEAST_NAMED_SHARE = 0.1
_CONSTANT = "it has the same value in every row"


def column_names(profiles: Profiles) -> dict[str, str]:
    """Each column's commonest spelling, by key."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for profile in profiles.values():
        for key, column in profile.columns.items():
            spellings[key][column.name] += 1
    return {key: spellings[key].most_common(1)[0][0] for key in sorted(spellings)}


def column_labels(profiles: Profiles) -> dict[str, str]:
    """By name, what the files' own labels call the columns. One that several share would confuse them."""
    names, labels = column_names(profiles), dict[str, str]()
    for profile in profiles.values():
        labels = {
            names[key]: own.label for key, own in profile.columns.items() if own.label
        } | labels
    uses = Counter([*labels.values(), *names.values()])
    return {name: label for name, label in sorted(labels.items()) if uses[label] == 1}


def agree_kinds(
    profiles: Profiles,
    label: str | None,
    drop: Sequence[str],
    numeric: Sequence[str],
    categorical: Sequence[str],
    keep: Sequence[str] = (),
    references: Sequence[str] = (),
) -> tuple[dict[str, Kind], list[Notice]]:
    names = column_names(profiles)
    if len(names) > limits.COLUMNS:
        raise InputError(
            f"The sites have {len(names):,} different columns, and the limit is "
            f"{limits.COLUMNS:,}. Export only the columns that the study needs."
        )
    label_key = name_key(label or "")

    def keys(given: Sequence[str], option: str) -> set[str]:
        for name in given:
            require_column(name, option, names)
            if name_key(name) == label_key:
                raise InputError(
                    f"{option} names the label, {quoted(name)}. Remove it from {option}."
                )
        return set(map(name_key, given))

    dropped, kept = keys(drop, "--drop"), keys(keep, "--keep")
    if both := sorted(kept & dropped):
        raise InputError(f"--keep and --drop both name {quoted(names[both[0]])}. Remove one.")
    forced: dict[str, Kind] = dict.fromkeys(keys(numeric, "--numeric"), "number")
    forced |= dict.fromkeys(keys(categorical, "--categorical"), "category")
    forced |= dict.fromkeys(keys(references, "--reference"), "category")
    wanted = (kept or names.keys()) - dropped - {label_key}
    used = {key: holders(key, profiles) for key in sorted(wanted)}
    _require_common_columns({names[key]: used[key] for key in used if key not in forced})
    kinds: dict[str, Kind] = {}
    notices = []
    for key, held in used.items():
        name = names[key]
        for site, problem in ((site, own.problem) for site, own in held.items() if own.problem):
            where = f"Site {quoted(site)}, file {quoted(profiles[site].file, 200)}"
            raise InputError(f"{where}, column {quoted(name)}: {problem}")
        if key not in forced and (reason := _reason_to_leave_out(name, held, len(profiles))):
            notices.append(left_out(name, reason))
            continue
        kinds[key] = forced.get(key) or kind_of(held.values())
        if kinds[key] == "number":
            require_one_unit(name, held)
        if absent := [site for site in profiles if site not in held]:
            text = f"is absent at {listed(absent)}; it counts as missing there."
            notices.append(about(name, "absent-column", text, absent))
        if key not in forced and kinds[key] == "category":
            notices += _digit_notices(name, held.values())
    return kinds, notices


def require_column(name: str, option: str, names: Mapping[str, str]) -> None:
    if name_key(name) not in names:
        hint = suggestion(name, names.values())
        raise InputError(f"No site has the column {quoted(name)} given to {option}. {hint}")


def about(column: str, kind: str, text: str, sites: Collection[str] = ()) -> Notice:
    """A notice in which `text` follows the column's name."""
    return Notice(
        kind=kind, column=column, site=only(sites), detail=f"Column {quoted(column)} {text}"
    )


def only(sites: Collection[str]) -> str | None:
    return next(iter(sites)) if len(sites) == 1 else None


def left_out(name: str, reason: str) -> Notice:
    return about(name, "left-out", f"is left out: {reason}.")


def holds_measurements(columns: Collection[ColumnProfile]) -> bool:
    """Whether some site has so many different numbers that a word among them is a mistake."""
    return any(c.distinct_numbers > _MANY_NUMBERS and c.numbers >= c.filled / 2 for c in columns)


def require_one_unit(name: str, held: Mapping[str, ColumnProfile]) -> None:
    units = {column.unit: site for site, column in held.items() if column.unit}
    if len(units) > 1:
        found = " and ".join(f"{quoted(unit)} at {quoted(site)}" for unit, site in units.items())
        raise InputError(
            f"Column {quoted(name)} has different units: {found}. Convert it with --scale, or give it to "
            "--drop."
        )


def _require_common_columns(sites: Mapping[str, Collection[str]]) -> None:
    """Refuse to value sites on the few columns that they happen to share."""
    lone = {name: only(own) for name, own in sites.items() if len(own) == 1}
    if len(set(lone.values())) > 1 and len(lone) > 2 * (len(sites) - len(lone)):
        raise InputError(
            f"Of {len(sites):,} columns, {len(lone):,} are at one site only: "
            f"{listed(lone, 6)}. If the sites hold different columns about the same "
            "people, give --vertical and --id. Otherwise match their names with --rename, or give them "
            "to --drop."
        )


def _reason_to_leave_out(name: str, held: Mapping[str, ColumnProfile], sites: int) -> str | None:
    columns = list(held.values())
    filled = sum(column.filled for column in columns)
    if len(held) == 1 < sites:
        return (
            f"only {listed(held)} has it. If other sites call it something else, give --rename; "
            "--numeric or --categorical keeps it"
        )
    if not filled:
        return "it has no values in the rows that are used"
    named_as_id = looks_like_identifier(name) and all(column.whole for column in columns)
    share = 0.5 if name_key(name).endswith("id") else 0.9
    varied = sum(column.distinct for column in columns) > filled * share
    if (named_as_id and varied) or all(column.counts_rows for column in columns):
        return "it looks like an identifier (--numeric keeps it)"
    return None


def kind_of(columns: Collection[ColumnProfile]) -> Kind:
    if any(column.dates > column.filled / 2 for column in columns):
        return "date"
    # SPSS calls any column nominal by default, and only a large site shows that it is a quantity.
    is_quantity = any(c.distinct_numbers > _MANY_LEVELS and not c.is_category for c in columns)
    if any(c.are_codes or (c.is_category and not is_quantity) for c in columns):
        return "category"
    if all(column.numbers == column.filled for column in columns) or holds_measurements(columns):
        return "number"
    return "category"


def _digit_notices(name: str, columns: Collection[ColumnProfile]) -> Iterator[Notice]:
    if any(column.is_category for column in columns):
        return
    if any(column.are_codes for column in columns):
        remedy = "If it is a quantity, give it to --numeric."
        yield about(name, "codes", f"is read as codes, for its letters or leading zeros. {remedy}")
    elif any(c.filled > c.numbers > c.filled / 2 for c in columns):
        text = (
            "mixes numbers and words, so it is read as categories. "
            "If the words are mistakes or stand-ins, correct them or name them with --missing."
        )
        yield about(name, "mixed-column", text)


def pool_moments(parts: Iterable[Moments]) -> tuple[float, float] | None:
    """The mean and standard deviation of all rows behind the moments that were given."""
    known = [(p.count, p.mean, p.variance or 0.0) for p in parts if p.mean is not None and p.count]
    if not known:
        return None
    total, origin = sum(count for count, _, _ in known), known[0][1]
    mean = origin + sum(count * (centre - origin) for count, centre, _ in known) / total
    spread = sum(count * (variance + (centre - mean) ** 2) for count, centre, variance in known)
    return mean, math.sqrt(spread / total)


def common_spellings(parts: Iterable[Categories]) -> dict[str, str]:
    """How most rows write each category."""
    votes: Counter[tuple[str, str]] = Counter()
    for part in parts:
        votes.update({pair: part.counts.get(pair[0], 0) for pair in part.spellings.items()})
    return dict(sorted(votes, key=lambda pair: (votes[pair], pair)))


def number_feature(
    key: str, name: str, is_date: bool, moments: Moments, rows: int
) -> NumberFeature | str:
    """Or the reason to leave the column out."""
    if (pooled := pool_moments([moments])) is None:
        return "too few people (--min-count) have a value in it"
    mean, scale = pooled
    has_missing = moments.count < rows
    if scale == 0 and not has_missing:
        return _CONSTANT
    return NumberFeature(
        key=key, name=name, is_date=is_date, mean=mean, scale=scale or 1.0, has_missing=has_missing
    )


def category_feature(
    key: str, name: str, by_site: Mapping[str, Categories], rows: int
) -> CategoryFeature | str:
    """Or the reason to leave the column out."""
    parts = matched_codes(by_site).values()
    levels = Levels.of_all(part.levels for part in parts)
    named = levels.in_order(sorted({category for part in parts for category in part.counts}))
    rare = sum(part.rare for part in parts)
    counts = [sum(part.counts.get(c, 0) for part in parts) for c in named[: limits.CATEGORIES]]
    if not named or rare > (1 - _LEAST_NAMED_SHARE) * (rare + sum(counts)):
        return "its values rarely repeat, as in identifiers or free text"
    if len(named) > limits.CATEGORIES:
        raise InputError(
            f"Column {quoted(name)} has {len(named):,} categories over all sites, and the limit "
            f"is {limits.CATEGORIES:,}. Leave it out with --drop, or raise --min-count."
        )
    spellings = common_spellings(parts)
    feature = CategoryFeature(
        key=key,
        name=name,
        categories=tuple(named),
        spellings=tuple(spellings.get(c, c) for c in named),
        aliases=tuple(sorted(levels.meanings.items())),
        commonest=counts.index(max(counts)),
        has_missing=sum(part.present for part in parts) < rows,
        has_rare=rare > 0,
    )
    return feature if feature.codes_seen > 1 else _CONSTANT


def matched_codes(by_site: Mapping[str, Categories]) -> dict[str, Categories]:
    """One site's 042 is another's 42, unless some site has both."""
    by_site = _by_their_labels(by_site)
    keys = {key for own in by_site.values() for key in own.counts}
    if all(key == category_key(key) for key in keys if key[:1].isdigit()):
        return dict(by_site)
    longest = {category_key(key): key for key in sorted(sorted(keys, reverse=True), key=len)}
    uses = Counter((site, category_key(key)) for site, own in by_site.items() for key in own.counts)
    contested = {loose for (_, loose), count in uses.items() if count > 1}

    def common(key: str, own: Categories) -> str:
        loose = category_key(key)
        return code_key(own.spellings.get(key, key)) if loose in contested else longest[loose]

    def matched(own: Categories) -> Categories:
        counts = {common(key, own): count for key, count in own.counts.items()}
        spellings = {common(key, own): text for key, text in own.spellings.items()}
        return own.model_copy(update={"counts": counts, "spellings": spellings})

    return {site: matched(own) for site, own in by_site.items()}


def _by_their_labels(by_site: Mapping[str, Categories]) -> Mapping[str, Categories]:
    """One site's bare 2 is what the other sites' files label 2."""
    if not (labels := Levels.of_all(own.levels for own in by_site.values()).meanings):
        return by_site

    bare = {key for own in by_site.values() if own.levels.places for key in own.counts}

    def labelled(own: Categories) -> Categories:
        # A site with a code that no labelled file has follows another codebook.
        if not own.levels.places and own.counts.keys() - labels.keys() - {*labels.values()} - bare:
            return own
        counts = Counter[str]()
        for key, count in own.counts.items():
            counts[labels.get(key, key)] += count
        spellings = {key: text for key, text in own.spellings.items() if key not in labels}
        return own.model_copy(update={"counts": dict(counts), "spellings": spellings})

    return {site: labelled(own) for site, own in by_site.items()}
