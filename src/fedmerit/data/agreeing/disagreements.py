"""Notices of files, columns and cells that may not mean the same thing at every site."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from statistics import median

from fedmerit.core.errors import Notice, listed, quoted, suggestion, typed
from fedmerit.core.options import by_site
from fedmerit.data.agreeing.features import about, column_names, matched_codes, only
from fedmerit.data.agreeing.summaries import (
    Categories,
    ColumnProfile,
    Moments,
    Oddity,
    Profile,
    Profiles,
    Summary,
    at_most,
    categories_of,
    holders,
    moments_of,
)
from fedmerit.data.agreeing.units import ENOUGH_ROWS, unit_notices
from fedmerit.data.harmonising import category_key, name_key, name_words
from fedmerit.data.reading.delimited import ENCODINGS
from fedmerit.data.schema import CategoryFeature, Input, NumberFeature
from fedmerit.data.settings import ReadingSettings
from fedmerit.data.stops import stopping
from fedmerit.data.words import LOCAL, UNKNOWN_CODES

_ORDINARY_DEVIATIONS, _MOST_SHOWN = 4, 3
# With fewer values, a site that does not name a far cell is not taken at its word.
_FEWEST_TO_JUDGE = 100
# So many rows with one odd value are no slip.
_SYSTEMATIC = 5
_FEW_LEVELS, _MANY_VALUES = 6, 10


def file_notices(profiles: Profiles, one_file: bool) -> Iterator[Notice]:
    for index, (site, profile) in enumerate(profiles.items()):
        for doubt in () if one_file and index else profile.doubts:
            detail = f"File {quoted(profile.file)}: {doubt}"
            yield Notice(kind="reading", site=None if one_file else site, detail=detail)
    if unlabelled := {site: p.unlabelled for site, p in profiles.items() if p.unlabelled}:
        count = at_most(unlabelled, profiles)
        detail = f"Rows without a label are left out: {count} at {listed(unlabelled)}."
        yield Notice(kind="unlabelled-rows", site=only(unlabelled), detail=detail)


def missing_notices(
    reading: ReadingSettings, profiles: Profiles, are_seen: bool, unseen: Iterable[str] = ()
) -> Iterator[Notice]:
    """A mistyped column or code in --missing would leave the real code in the data.

    Only if the cells `are_seen` do the sites say which entries they have. The `unseen` columns are read,
    but in no profile.
    """
    names, unmatched = {name_key(own): own for own in unseen} | column_names(profiles), []
    coded = {entry for own in profiles.values() for entry in own.coded}
    for entry, (column, text) in zip(reading.missing, by_site(reading.missing), strict=True):
        site, _, rest = (column or "").partition(":")
        column = rest if site in (*profiles, "validation") and rest else column
        if column and name_key(column) not in {*names, *(own.key for own in reading.changes)}:
            is_site = name_key(rest) in names and site not in profiles
            wrong, known = (site, profiles.keys()) if is_site else (column, names.values())
            detail = (
                f"--missing names no {'site' if is_site else 'column'} {quoted(wrong)}, so {quoted(text)} "
                f"still counts as a value. {suggestion(wrong, known)}"
            )
            # A site that is named may only be absent from this run.
            yield stopping(Notice(kind="unused-option", detail=detail), not is_site)
        elif are_seen and coded.isdisjoint((entry, entry.partition(":")[2])):
            unmatched.append(entry)
    if unmatched:
        detail = (
            f"In --missing, {listed(unmatched)} matches no cell at any site. Check the spelling."
        )
        yield Notice(kind="unused-option", detail=detail)


def column_notices(
    features: Sequence[Input], summaries: Mapping[str, Summary], profiles: Profiles, min_count: int
) -> Iterator[Notice]:
    """All that comparing each site's own, exact summaries can show."""
    yield from _twin_notices(summaries, profiles)
    for feature in features:
        if isinstance(feature, CategoryFeature):
            counts = categories_of(feature.key, summaries)
            yield from _encoding_notices(feature.name, counts, profiles)
            yield from _category_notices(feature, matched_codes(counts))
            continue
        held = holders(feature.key, profiles)
        yield from number_notices(feature, moments_of(feature.key, summaries), held)
        if feature.mean > 1e6 and all(c.whole and c.distinct == c.filled for c in held.values()):
            remedy = "If it is an identifier, leave it out with --drop."
            yield about(
                feature.name, "identifier", f"holds large whole numbers that never repeat. {remedy}"
            )
    if names := [f.name for f in features if isinstance(f, CategoryFeature) and f.has_rare]:
        detail = (
            f"Sites withheld categories with under {min_count} people in {listed(names)}. "
            "Those that no site names are pooled as one."
        )
        yield Notice(kind="rare-categories", detail=detail, caution=False)


def _twin_notices(summaries: Mapping[str, Summary], profiles: Profiles) -> Iterator[Notice]:
    """Equal summaries reveal a copy even in another format or row order."""
    first_with: dict[str, str] = {}
    for site, summary in summaries.items():
        varying = (own for own in summary.moments.values() if own.variance)
        moments = [f"{own.count} {own.mean:.9g} {own.variance:.9g}" for own in varying]
        counts = [found.counts for found in summary.categories.values() if len(found.counts) > 1]
        twin = first_with.setdefault(repr((moments, counts)), site)
        if twin != site and len(moments) + len(counts) > 1:
            detail = (
                f"{listed([twin, site])} seem to hold the same rows, which the model would count twice. "
                "Leave one out."
            )
            is_sure = {twin, site} <= profiles.keys() and _are_twins(
                summary, profiles[twin], profiles[site]
            )
            yield stopping(Notice(kind="identical-files", site=site, detail=detail), is_sure)


def _are_twins(summary: Summary, one: Profile, other: Profile) -> bool:
    """Balanced designs have equal counts of arms and doses, and tiny sites equal rounded moments."""
    counts = [
        (one.columns[key].distinct, other.columns[key].distinct)
        for key in summary.moments
        if key in one.columns.keys() & other.columns.keys()
    ]
    is_measured = any(own > _MANY_VALUES for own, _ in counts)
    return one.rows >= ENOUGH_ROWS and is_measured and all(own == theirs for own, theirs in counts)


def number_notices(
    feature: NumberFeature, by_site: Mapping[str, Moments], held: Mapping[str, ColumnProfile]
) -> Iterator[Notice]:
    name = feature.name
    if empty := [site for site, moments in by_site.items() if not moments.count]:
        yield about(name, "empty-column", f"has no values at {listed(empty)}.", empty)
    known = {
        site: (moments.mean, math.sqrt(moments.variance or 0))
        for site, moments in by_site.items()
        if moments.mean is not None and moments.count >= ENOUGH_ROWS
    }
    varying = {site: found for site, found in known.items() if found[1] > 0}
    if varying and (constant := [site for site in known if site not in varying]):
        value = "" if feature.is_date or len(constant) > 1 else f" ({known[constant[0]][0]:g})"
        text = (
            f"is constant{value} at {listed(constant)}, but varies elsewhere. If that value stands "
            "for 'not measured', empty those cells, or give --missing COLUMN=VALUE."
        )
        # A measurement of zero, where most sites have no one near zero, was not taken.
        is_measured = any(own.distinct > _MANY_VALUES for own in held.values())
        values = {known[site][0] for site in constant} & {0, -1, *UNKNOWN_CODES}
        distances = ([abs(code - mean) / sd for mean, sd in varying.values()] for code in values)
        is_stand_in = any(median(own) > 2 for own in distances)
        yield stopping(about(name, "constant-column", text, constant), is_measured and is_stand_in)
    if feature.is_date:
        return
    yield from unit_notices(name, by_site, held)
    # Only a column of two neighbouring whole numbers has the variance p(1 - p).
    lower = {
        math.floor(mean): site
        for site, (mean, deviation) in varying.items()
        if math.isclose(deviation**2, mean % 1 * (1 - mean % 1), rel_tol=1e-9)
    }
    if len(lower) > 1:
        codes = " and ".join(f"{low}/{low + 1} at {quoted(site)}" for low, site in lower.items())
        notice = about(name, "coding", f"is coded {codes}. If these mean the same, give --recode.")
        yield stopping(notice, all(own.distinct <= 2 for own in held.values()))


def _category_notices(
    feature: CategoryFeature, by_site: Mapping[str, Categories]
) -> Iterator[Notice]:
    name = feature.name
    named = {site: found.counts for site, found in by_site.items() if found.counts}
    if empty := [site for site, found in by_site.items() if not found.counts and not found.rare]:
        yield about(name, "empty-column", f"has no values at {listed(empty)}.", empty)
    if merging := [site for site, found in by_site.items() if found.merges_case]:
        text = (
            f"has common values at {listed(merging)} that differ only in case. "
            "They are read as one; if they differ in meaning, recode them."
        )
        yield about(name, "merged-case", text, merging)
    namers = Counter(category for counts in named.values() for category in counts)
    for site, counts in named.items() if len(named) > 1 else ():
        own = {category: rows for category, rows in counts.items() if namers[category] == 1}
        if sum(own.values()) >= max(ENOUGH_ROWS, sum(counts.values()) / 10):
            text = (
                f"has categories that are common only at {quoted(site)}: {listed(own, 6)}. "
                "They are kept; if others spell them differently, give --recode."
            )
            is_respelt = own == counts and _seems_respelt(feature, len(own), named)
            yield stopping(about(name, "own-categories", text, [site]), is_respelt)
    uniform = (site for site in named if len(named[site]) == 1 and not by_site[site].rare)
    constant = [site for site in uniform if sum(named[site].values()) >= ENOUGH_ROWS]
    if constant and len(feature.categories) > 1:
        text = f"is constant at {listed(constant)}, but not over all sites."
        yield about(name, "constant-column", text, constant)


def _seems_respelt(feature: CategoryFeature, levels: int, named: Mapping[str, Sized]) -> bool:
    """Whether a site's few levels, none of which another site has, are theirs in other words."""
    is_few = 1 < levels <= _FEW_LEVELS and len(feature.categories) <= 3 * levels
    if not is_few or LOCAL & {*name_words(feature.name)}:
        return False
    return sum(len(own) == levels for own in named.values()) > 1


def _encoding_notices(
    name: str, by_site: Mapping[str, Categories], profiles: Profiles
) -> Iterator[Notice]:
    """Where a site's categories would be the others' if its file were decoded in another way."""
    for site, own in by_site.items():
        used = profiles[site].reading.get("encoding", "") if site in profiles else ""
        if used not in ENCODINGS:
            continue
        others = [found for other, found in by_site.items() if other != site]
        named = {key for found in others for key in found.counts}
        accented = {key: text for key, text in own.spellings.items() if not text.isascii()}
        lone = [text for key, text in accented.items() if key not in named]
        theirs = {text for one in others for text in one.spellings.values() if not text.isascii()}
        forms = {form for text in theirs for form in (text, text.lower(), text.upper())}
        for encoding in ENCODINGS if lone else ():
            misread = (form.encode(encoding, "replace").decode(used, "replace") for form in forms)
            if set(map(category_key, lone)).intersection(map(category_key, misread)):
                text = (
                    f"has {listed(lone, 3)} at {quoted(site)}, which would match the other sites in "
                    f"another encoding. Give {typed('--encoding', site, encoding)}."
                )
                yield stopping(about(name, "encoding", text, [site]))
                break


def oddity_notices(
    features: Iterable[Input], summaries: Mapping[str, Summary], distorted: Collection[str]
) -> Iterator[Notice]:
    """One for each column and kind of odd cell. In the `distorted` columns, many outweigh the rest."""
    for feature in features:
        by_kind: dict[str, list[tuple[str, Oddity]]] = defaultdict(list)
        for site, summary in summaries.items():
            for own in summary.oddities.get(feature.key, ()):
                if not _is_ordinary(own, feature, summary):
                    by_kind[own.kind].append((site, own))
        for kind, found in by_kind.items():
            notice = about(
                feature.name,
                kind,
                _sentence(kind, feature, found, feature.key in distorted),
                dict(found),
            )
            is_grave = _is_grave(kind, feature, [own for _, own in found], feature.key in distorted)
            yield stopping(notice) if is_grave else notice


def _is_grave(kind: str, feature: Input, found: Sequence[Oddity], distorts: bool) -> bool:
    """A slip or two are cut off, and cost little. A code in many rows bends the fit."""
    judged = [own for own in found if not own.is_sparse]
    if kind == "stand-in" and len(judged) == len(found):
        return distorts or sum(own.rows for own in judged) >= _SYSTEMATIC
    if kind == "wild" and isinstance(feature, NumberFeature) and feature.has_wild:
        return any(own.far and own.rows >= _SYSTEMATIC for own in judged)
    return kind == "ticks"


def _is_ordinary(own: Oddity, feature: Input, summary: Summary) -> bool:
    """Among many small sites, a few will have a value that is far only from their own."""
    is_lone = own.kind == "wild" and own.rows == 1
    if not is_lone or isinstance(feature, CategoryFeature) or feature.has_wild:
        return False
    if not own.cell and (moments := summary.moments.get(feature.key)):
        return moments.count < _FEWEST_TO_JUDGE
    with suppress(ValueError):
        return abs(float(own.cell) - feature.mean) < _ORDINARY_DEVIATIONS * feature.scale
    return False


def _sentence(kind: str, feature: Input, found: list[tuple[str, Oddity]], distorts: bool) -> str:
    cells = sorted({own.cell for _, own in found} - {""})
    places = [f"{quoted(site)}, line {own.line}" for site, own in found]
    more = f"; {len(places) - _MOST_SHOWN:,} more" if len(places) > _MOST_SHOWN else ""
    held = f"holds {listed(cells, 4) or 'a value'} (at {'; '.join(places[:_MOST_SHOWN])}{more})"
    missing = " ".join(typed("--missing", feature.name, cell) for cell in cells[:4] or ["VALUE"])
    effect = "Otherwise it is used as it is."
    if isinstance(feature, NumberFeature) and feature.limit:
        effect = f"Until then it is cut off at {feature.limit:g} standard deviations of the others"
        effect += ", except in a regression." if distorts else "."
    if any(cell[0] == "0" and cell[1:].isdigit() for cell in cells):
        effect += " If the column holds codes, give it to --categorical instead."
    return {
        "stand-in": f"{held}, apart from the rest. If that stands for 'unknown', give {missing}. {effect}",
        "wild": f"{held}, far from the rest. Correct or recode the cell, or give {missing}. {effect}",
        "bound": f"{held}. Such a cell is read as its bound; --missing makes it a missing value.",
        "ticks": f"{held}, read as decimals. If those are lists of ticks, give the column to --categorical; "
        "if they are numbers, give --decimal comma.",
        "digits": "is read as a quantity, but its name or its leading zeros suggest codes. "
        "If it holds codes, give it to --categorical.",
        "real-value": f"{held}, read as missing among codes like it. If it is one of them, give "
        f"{missing.replace('--missing', '--not-missing')}.",
    }[kind]
