"""What to tell the user of the odd cells that sites found: one notice for each column and kind."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from fedmerit.core.errors import listed, quoted, typed
from fedmerit.core.notices import Notice
from fedmerit.data.decoding import ENCODINGS
from fedmerit.data.schema import CategoryFeature, NumberFeature
from fedmerit.data.spelling import category_key
from fedmerit.data.summaries import Categories, Oddity, Profile, Summary

_ORDINARY_DEVIATIONS, _MOST_SHOWN = 4, 3
# With fewer values, a site that withholds a far cell is not taken at its word.
_FEWEST_TO_JUDGE = 100


def oddity_notices(
    features: Sequence[NumberFeature | CategoryFeature], summaries: Mapping[str, Summary]
) -> Iterator[Notice]:
    for feature in features:
        by_kind: dict[str, list[tuple[str, Oddity]]] = defaultdict(list)
        for site, summary in summaries.items():
            for own in summary.oddities.get(feature.key, ()):
                if not _is_ordinary(own, feature, summary):
                    by_kind[own.kind].append((site, own))
        for kind, found in by_kind.items():
            sites = {site for site, _ in found}
            detail = f"Column {quoted(feature.name)} {_sentence(kind, feature, found)}"
            yield Notice(
                kind=kind,
                column=feature.name,
                site=found[0][0] if len(sites) == 1 else None,
                detail=detail,
            )


def _is_ordinary(own: Oddity, feature: NumberFeature | CategoryFeature, summary: Summary) -> bool:
    """Among many small sites, a few will have a value that is far only from their own."""
    if (
        own.kind != "wild"
        or own.rows > 1
        or isinstance(feature, CategoryFeature)
        or feature.has_wild
    ):
        return False
    if not own.cell and (moments := summary.moments.get(feature.key)):
        return moments.count < _FEWEST_TO_JUDGE
    with suppress(ValueError):
        return abs(float(own.cell) - feature.mean) < _ORDINARY_DEVIATIONS * feature.scale
    return False


def _sentence(
    kind: str, feature: NumberFeature | CategoryFeature, found: list[tuple[str, Oddity]]
) -> str:
    cells = sorted({own.cell for _, own in found} - {""})
    places = [f"{quoted(site)}, line {own.line}" for site, own in found]
    more = f"; {len(places) - _MOST_SHOWN:,} more" * (len(places) > _MOST_SHOWN)
    held = f"holds {listed(cells, 4) or 'a value'} (at {'; '.join(places[:_MOST_SHOWN])}{more})"
    missing = " ".join(typed("--missing", feature.name, cell) for cell in cells[:4] or ["VALUE"])
    effect = "It is used as it is."
    if isinstance(feature, NumberFeature) and feature.limit:
        effect = f"Until then it is cut off at {feature.limit:g} standard deviations of the others."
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


def encoding_notices(
    name: str, by_site: Mapping[str, Categories], profiles: Mapping[str, Profile]
) -> Iterator[Notice]:
    """Where a site's categories would be the others' if its file were decoded in another way."""
    for site, own in by_site.items():
        used = profiles[site].reading.get("encoding") if site in profiles else None
        if used not in ENCODINGS:
            continue
        others = {key for other, found in by_site.items() if other != site for key in found.counts}
        lone = [
            text for key, text in own.spellings.items() if not text.isascii() and key not in others
        ]
        keys, theirs = set(map(category_key, lone)), _spellings(site, by_site) if lone else ()
        for encoding in ENCODINGS:
            if any(_as_read(text, encoding, str(used)) & keys for text in theirs):
                detail = (
                    f"Column {quoted(name)} has {listed(lone, 3)} at {quoted(site)}, which would match the "
                    f"other sites in another encoding. Give {typed('--encoding', site, encoding)}."
                )
                yield Notice(kind="encoding", column=name, site=site, detail=detail)
                break


def _spellings(site: str, by_site: Mapping[str, Categories]) -> set[str]:
    others = (found for other, found in by_site.items() if other != site)
    return {text for found in others for text in found.spellings.values() if not text.isascii()}


def _as_read(text: str, written: str, read: str) -> set[str]:
    forms = {text, text.lower(), text.upper()}
    return {category_key(form.encode(written, "replace").decode(read, "replace")) for form in forms}
