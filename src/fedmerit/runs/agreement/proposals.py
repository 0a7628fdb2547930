"""What `check` proposes for columns that differ in name, codes or unit. It applies none of it."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise

from fedmerit.core.errors import Notice, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.features import Kind, column_names
from fedmerit.data.agreeing.summaries import Profiles, Summary, holders
from fedmerit.data.agreeing.units import in_other_units
from fedmerit.data.harmonising import looks_like_identifier, name_key, name_words
from fedmerit.data.words import FLAGS, SYNONYMS
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.runs.agreement.columns import own_summaries

_FEW_CODES, _MOST_SITES, _MOST_UNMATCHED = 8, 100, 200
# How alike two names must be: if the values are alike too, and if nothing is known of those.
_LIKE_NAMES, _NEAR_NAMES = 0.45, 0.8
# The shares of two codes are in a clear order if they lie this far apart.
_CLEAR_SHARES, _LIKE_SHARES = 0.06, 0.15
_LIKE_SPREADS, _NEAR_FACTOR = 1.35, 1.12
# Each with what it converts, and the words of a column's name that speak for it.
_FACTORS = {
    **{10.0**power: ("a decimal prefix", "") for power in (1, 2, 3, 6)},
    18.016: ("glucose in mmol/L to mg/dL", "glu|glc|sugar"),
    38.67: ("cholesterol in mmol/L to mg/dL", "chol|dl"),
    88.42: ("creatinine in mg/dL to µmol/L", "crea"),
    7.50062: ("kPa to mmHg", "kpa|hg|bp|press|stolic|o2"),
    2.20462: ("kilograms to pounds", "kg|lb|weight|wt"),
    2.54: ("inches to centimetres", "inch|cm|height"),
    7: ("weeks to days", "week|day"),
    12: ("years to months", "age|year|month"),
    24: ("days to hours", "hour|day"),
    30.4375: ("months to days", "month|day"),
    60: ("hours to minutes", "hour|min"),
    365.25: ("years to days", "age|year|day"),
}


class Proposal(Frozen):
    option: str
    entry: str
    reason: str

    def notice(self) -> Notice:
        detail = f"Perhaps --{self.option} {shlex.quote(self.entry)}: {self.reason}."
        return Notice(kind="proposal", detail=detail, site=self.entry.partition(":")[0])


@dataclass(frozen=True)
class _Values:
    """One site's column: its levels' shares, the commonest first, or else its mean and deviation."""

    site: str
    name: str
    shares: dict[str, float]
    spellings: Mapping[str, str]
    spread: tuple[float, float] | None


def proposals(federation: Federation, profiles: Profiles, may_summarise: bool) -> list[Proposal]:
    """Each site is held against the one whose names most others share. Without summaries, by names alone."""
    profiles = {site: own for site, own in profiles.items() if site}
    if not 1 < len(profiles) <= _MOST_SITES:
        return []
    names, found = column_names(profiles), list[Proposal]()
    counts = {key: len(holders(key, profiles)) for key in names}
    model = max(
        profiles,
        key=lambda site: (sum(counts[key] for key in profiles[site].columns), profiles[site].rows),
    )
    values = _values(federation, profiles, may_summarise)
    for site in (site for site in profiles if site != model):
        own, usual = values[site], values[model]
        for key, other in _matches(own, usual).items():
            one, two = own[key], usual[other]
            if key != other:
                reason = (
                    f"{quoted(site)} lacks {quoted(two.name)}, and has this column in its place"
                )
                found.append(
                    Proposal(option="rename", entry=f"{site}:{one.name}={two.name}", reason=reason)
                )
            found += (*_recoding(one, two), *_scaling(one, two))
    return found


def _values(
    federation: Federation, profiles: Profiles, may_summarise: bool
) -> dict[str, dict[str, _Values]]:
    kinds: dict[str, Kind] = {}
    for key, name in column_names(profiles).items():
        columns = holders(key, profiles).values()
        if any(own.problem for own in columns):
            continue
        if max(own.distinct for own in columns) <= _FEW_CODES:
            kinds[key] = "category"
        elif not looks_like_identifier(name) and all(
            own.numbers == own.filled > 0 for own in columns
        ):
            kinds[key] = "number"
    nothing = Summary(moments={}, categories={}, classes=None)
    summaries = (
        own_summaries(federation, Summarise(kinds=kinds, trims=True))
        if may_summarise and kinds
        else {}
    )

    def of(site: str, key: str) -> _Values:
        summary = summaries.get(site, nothing)
        levels, moments, shares, spread = (
            summary.categories.get(key),
            summary.moments.get(key),
            {},
            None,
        )
        if levels and levels.counts:
            ordered = sorted(levels.counts.items(), key=lambda pair: -pair[1])
            shares = {level: count / sum(levels.counts.values()) for level, count in ordered}
        if moments and moments.mean and moments.variance:
            spread = moments.mean, math.sqrt(moments.variance)
        return _Values(
            site,
            profiles[site].columns[key].name,
            shares,
            levels.spellings if levels else {},
            spread,
        )

    return {site: {key: of(site, key) for key in own.columns} for site, own in profiles.items()}


def _matches(own: Mapping[str, _Values], usual: Mapping[str, _Values]) -> dict[str, str]:
    """For each of a site's columns, the usual one that it is or seems to be. The likeliest pair first."""
    found = {key: key for key in own if key in usual}
    left, right = (
        [key for key in side if key not in found][:_MOST_UNMATCHED] for side in (own, usual)
    )
    pairs = [(key, other, _resemblance(own[key], usual[other])) for key in left for other in right]
    scored = [
        (_likeness(own[key].name, usual[other].name), v, key, other) for key, other, v in pairs
    ]
    for names, values, key, other in sorted(scored, key=lambda one: -one[0] - one[1]):
        is_likely = values >= 1 or (
            values >= 0 and names >= (_LIKE_NAMES if values else _NEAR_NAMES)
        )
        if is_likely and key not in found and other not in found.values():
            found[key] = other
    # Where one column is left on each side, they need only be of one kind.
    rest = [(k, o, v) for k, o, v in pairs if k not in found and o not in found.values()]
    if len(rest) == 1 and rest[0][2] > 0:
        found[rest[0][0]] = rest[0][1]
    return {key: found[key] for key in own if key in found}


def _likeness(one: str, other: str) -> float:
    words = [{*name_words(name), name_key(name)} for name in (one, other)]
    if any(words[0] & alike and words[1] & alike for alike in SYNONYMS):
        return 1
    shared = _NEAR_NAMES * any(len(word) > 2 for word in words[0] & words[1])
    return max(shared, SequenceMatcher(None, name_key(one), name_key(other)).ratio())


def _resemblance(one: _Values, other: _Values) -> float:
    """1 for the same values, a half for those a recoding or a factor could make so, and -1 for others."""
    if one.spread and other.spread:
        (mean, deviation), (usual, spread) = one.spread, other.spread
        if abs(mean - usual) < spread / 2 < usual / 4 and _within(
            deviation / spread, _LIKE_SPREADS
        ):
            return 1
        return 0.5 if _within(deviation / mean * usual / spread, _LIKE_SPREADS) else 0
    if one.shares and other.shares:
        if one.shares.keys() == other.shares.keys():
            # Any two columns of yes and no have the same values.
            return 1 if len(one.shares) > 2 and not all(map(str.isdigit, one.shares)) else 0.5
        pairs = zip(one.shares.values(), other.shares.values(), strict=False)
        return 0.5 * (
            len(one.shares) == len(other.shares)
            and all(abs(a - b) < _LIKE_SHARES for a, b in pairs)
        )
    return -1 if (one.shares or one.spread) and (other.shares or other.spread) else 0


def _within(ratio: float, most: float) -> bool:
    return 1 / most < ratio < most


def _recoding(one: _Values, other: _Values) -> Iterator[Proposal]:
    """By the first letters if those agree, and else by how common each value is."""
    is_other = one.shares.keys() != other.shares.keys() and len(one.shares) == len(other.shares) > 1
    flags = [{FLAGS.get(level, "") for level in own.shares} for own in (one, other)]
    if not is_other or flags[0] == flags[1] == {"0", "1"}:
        return
    initials = [{level[:1]: level for level in own.shares} for own in (one, other)]
    if initials[0].keys() == initials[1].keys() and len(initials[0]) == len(one.shares):
        pairs, how = (
            [(level, initials[1][first]) for first, level in initials[0].items()],
            "their first letters",
        )
    elif _are_alike_in_order(one, other):
        pairs, how = list(zip(sorted(one.shares), sorted(other.shares), strict=True)), "their order"
    elif all(level.isdigit() for level in one.shares.keys() & other.shares.keys()):
        pairs, how = list(zip(one.shares, other.shares, strict=True)), "how common they are"
        gaps = (a - b for own in (one, other) for a, b in pairwise(own.shares.values()))
        how += ", which hardly differs, so they may well be swapped" * (min(gaps) < _CLEAR_SHARES)
    else:
        return
    codes = ",".join(
        f"{one.spellings.get(old, old)}={other.spellings.get(new, new)}"
        for old, new in sorted(pairs)
    )
    reason = (
        f"the values are paired with those of {quoted(other.site)} by {how}. Check the codebook"
    )
    yield Proposal(option="recode", entry=f"{one.site}:{other.name}:{codes}", reason=reason)


def _are_alike_in_order(one: _Values, other: _Values) -> bool:
    """Whether both are numbered, as 1, 2, 3 or I, II, III are, and about as common in that order."""
    pairs = zip(sorted(one.shares.items()), sorted(other.shares.items()), strict=True)
    numbered = all(re.fullmatch(r"\d|[iv]+", level) for level in (*one.shares, *other.shares))
    return numbered and all(abs(a - b) < _LIKE_SHARES for (_, a), (_, b) in pairs)


def _scaling(one: _Values, other: _Values) -> Iterator[Proposal]:
    if not (one.spread and other.spread and in_other_units(one.spread, other.spread)):
        return
    if (ratio := other.spread[0] / one.spread[0]) <= 0:
        return
    times = max(ratio, 1 / ratio)
    names = f"{one.name} {other.name}".lower()
    near = [own for own in _FACTORS if _within(times / own, _NEAR_FACTOR)]
    named = [own for own in near if _FACTORS[own][1] and re.search(_FACTORS[own][1], names)]
    if near := sorted(named or near, key=lambda own: abs(math.log(times / own))):
        known = " or ".join(f"{own:g} ({_FACTORS[own][0]})" for own in near)
        reason = (
            f"its mean is {one.spread[0]:.4g}, and {other.spread[0]:.4g} at {quoted(other.site)}. "
            f"That is near {known}"
        )
        yield Proposal(
            option="scale",
            entry=f"{one.site}:{other.name}={'1/' * (ratio < 1)}{near[0]:g}",
            reason=reason,
        )
