"""Agreeing, from the sites' profiles, which columns to use and how to read each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.data.spelling import looks_like_identifier, name_key
from fedmerit.data.summaries import ColumnProfile, Profile

Kind = Literal["number", "date", "category"]
_MANY_NUMBERS = 10


def column_names(profiles: Mapping[str, Profile]) -> dict[str, str]:
    """Each column's commonest spelling, by key."""
    spellings: dict[str, Counter[str]] = {}
    for profile in profiles.values():
        for key, column in profile.columns.items():
            spellings.setdefault(key, Counter())[column.name] += 1
    return {key: spellings[key].most_common(1)[0][0] for key in sorted(spellings)}


def agree_kinds(
    profiles: Mapping[str, Profile],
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
    dropped = _keys(drop, "--drop", names, label)
    kept = _keys(keep, "--keep", names, label)
    if both := sorted(kept & dropped):
        raise InputError(f"--keep and --drop both name {quoted(names[both[0]])}. Remove one.")
    dropped |= names.keys() - kept if keep else set()
    forced: dict[str, Kind] = dict.fromkeys(_keys(numeric, "--numeric", names, label), "number")
    forced |= dict.fromkeys(_keys(categorical, "--categorical", names, label), "category")
    forced |= dict.fromkeys(_keys(references, "--reference", names, label), "category")
    _require_common_columns(profiles, names, {*dropped, *forced, name_key(label or "")})
    kinds: dict[str, Kind] = {}
    notices = []
    for key, name in names.items():
        if key in dropped or (label is not None and key == name_key(label)):
            continue
        held = {site: p.columns[key] for site, p in profiles.items() if key in p.columns}
        reason = None if key in forced else _reason_to_leave_out(name, held, len(profiles))
        if reason:
            notices.append(left_out(name, reason))
            continue
        kinds[key] = forced.get(key) or _kind(list(held.values()))
        if kinds[key] == "number":
            require_one_unit(name, held)
        if absent := [site for site in profiles if site not in held]:
            detail = (
                f"Column {quoted(name)} is absent at {listed(absent)}; it counts as missing there."
            )
            site = absent[0] if len(absent) == 1 else None
            notices.append(Notice(kind="absent-column", column=name, site=site, detail=detail))
        if (
            key not in forced
            and kinds[key] == "category"
            and any(c.are_codes for c in held.values())
        ):
            detail = (
                f"Column {quoted(name)} is read as codes, for its letters or leading zeros. If it is a "
                "quantity, give it to --numeric."
            )
            notices.append(Notice(kind="codes", column=name, detail=detail))
        elif key not in forced and kinds[key] == "category" and _mostly_digits(held):
            detail = (
                f"Column {quoted(name)} mixes numbers and words, so it is read as categories. "
                "If the words are mistakes or stand-ins, correct them or name them with --missing."
            )
            notices.append(Notice(kind="mixed-column", column=name, detail=detail))
    return kinds, notices


def left_out(name: str, reason: str) -> Notice:
    return Notice(
        kind="left-out", column=name, detail=f"Column {quoted(name)} is left out: {reason}."
    )


def holds_measurements(columns: Sequence[ColumnProfile]) -> bool:
    """Whether some site has so many different numbers that a word among them is a mistake."""
    return any(c.distinct_numbers > _MANY_NUMBERS and c.numbers >= c.filled / 2 for c in columns)


def require_one_unit(name: str, held: Mapping[str, ColumnProfile]) -> None:
    units = {column.unit: site for site, column in held.items() if column.unit}
    if len(units) > 1:
        found = " and ".join(f"{quoted(unit)} at {quoted(site)}" for unit, site in units.items())
        raise InputError(
            f"Column {quoted(name)} has different units: {found}. Convert it to one, or --drop it."
        )


def _require_common_columns(
    profiles: Mapping[str, Profile], names: Mapping[str, str], settled: set[str]
) -> None:
    """Refuse to value sites on the few columns that they happen to share."""
    holders = {
        key: [site for site, profile in profiles.items() if key in profile.columns]
        for key in names
        if key not in settled
    }
    lone = {key: sites[0] for key, sites in holders.items() if len(sites) == 1}
    if len(set(lone.values())) > 1 and len(lone) > 2 * (len(holders) - len(lone)):
        raise InputError(
            f"Of {len(holders):,} columns, {len(lone):,} are at one site only: "
            f"{listed((names[key] for key in lone), 6)}. If the sites hold different columns about the same "
            "people, give --vertical and --id. Otherwise give them the same names, or --drop them."
        )


def _keys(
    given: Sequence[str], option: str, names: Mapping[str, str], label: str | None
) -> set[str]:
    for name in given:
        if name_key(name) not in names:
            raise InputError(
                f"No site has the column {quoted(name)} given to {option}. "
                + suggestion(name, names.values())
            )
        if label is not None and name_key(name) == name_key(label):
            raise InputError(f"{option} names the label, {quoted(name)}. Remove it from {option}.")
    return set(map(name_key, given))


def _reason_to_leave_out(name: str, held: Mapping[str, ColumnProfile], sites: int) -> str | None:
    columns = list(held.values())
    filled = sum(column.filled for column in columns)
    if len(held) == 1 < sites:
        return (
            f"only {listed(held)} has it. If other sites call it something else, rename it; "
            "--numeric or --categorical keeps it"
        )
    if not any(column.filled for column in columns):
        return "it has no values in the rows that are used"
    named_as_id = looks_like_identifier(name) and all(column.whole for column in columns)
    varied = sum(column.distinct for column in columns) > filled * (
        0.5 if name_key(name).endswith("id") else 0.9
    )
    if (named_as_id and varied) or all(column.counts_rows for column in columns):
        return "it looks like an identifier (--numeric keeps it)"
    return None


def _kind(columns: Sequence[ColumnProfile]) -> Kind:
    if any(column.dates > column.filled / 2 for column in columns):
        return "date"
    if any(column.are_codes for column in columns):
        return "category"
    if all(column.numbers == column.filled for column in columns) or holds_measurements(columns):
        return "number"
    return "category"


def _mostly_digits(held: Mapping[str, ColumnProfile]) -> bool:
    return any(c.filled > c.numbers > c.filled / 2 for c in held.values())
