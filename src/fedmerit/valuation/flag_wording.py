"""The flags as items for a reader: one for each site's labels, and one for a crowd of like flags."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fedmerit.core.errors import listed, quoted
from fedmerit.core.text import Data
from fedmerit.valuation.aumann_shapley.findings import is_clearly_negative, slope_sentence

_MOST_ALIKE = 4
# Gravest first: the tag, and what is said of one site and of several.
_KINDS = {
    "harmful": ("harmful", "harms the model", "harm the model"),
    "suspect": ("may harm", "may harm the model", "may harm the model"),
    "free-rider": ("free rider", "is flagged as a free rider", "are flagged as free riders"),
    "removed": ("removed", "was removed", "were removed"),
    "fits-too-well": ("fits too well", "fits the model too well", "fit the model too well"),
    "row-count": ("row count", "may have invented rows", "may have invented rows"),
    "copied-rows": ("copied rows", "has copied rows", "have copied rows"),
    "near-duplicate": ("near-duplicate", "may duplicate another site", "may duplicate others"),
    "absent": ("absent", "was absent", "were absent"),
    "decides-ranking": ("decides ranking", "decides the ranking", "each decide the ranking"),
    "differs": ("differs", "differs from the others", "differ from the others"),
}
_AGAIN = "run again with a corrected file, or without it"
_REMEDIES = {
    "harmful": f"Ask it to check its labels and columns, then {_AGAIN}.",
    "suspect": f"Ask it to check its labels and columns. If they are wrong, {_AGAIN}.",
    "free-rider": "Ask it why. If it cannot say, run again without it.",
    "fits-too-well": f"Ask it how its rows and labels were made. If they were selected or leak, {_AGAIN}.",
    "row-count": f"Ask it to confirm that its rows are real. If not, {_AGAIN}.",
    "copied-rows": "Ask it for a file without the copies, and run again.",
    "near-duplicate": "Find out whose rows they are, and run again with one copy.",
    "differs": f"Ask it how its labels were recorded. If they are wrong, {_AGAIN}.",
}
_GRAVE, _OF_LABELS = ("harmful", "free-rider"), ("differs", "label-noise")
_NOT_HARMFUL = "This alone does not show harm to the model."
_NEGATIVE = "Its rows are valued below zero, but this run has not shown that it harms the model."
_UNCONFIRMED = "Yet a model without it was not clearly better for the others, so it stays in."


@dataclass(frozen=True)
class Item:
    """Something that needs attention. `tone` is grave, plain or mild. A `remedy` is for its `sites`."""

    detail: str
    headline: str = ""
    tone: str = "plain"
    parts: tuple["Item", ...] = ()
    sites: tuple[str, ...] = ()
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.headline} {self.detail} {self.remedy}".strip()


def site_tags(results: Data) -> dict[str, list[tuple[str, str]]]:
    """For each flagged site, the text and tone of its tags."""
    tags: dict[str, list[tuple[str, str]]] = {}
    for kind, sites in _findings(results).items():
        for site in sites:
            tags.setdefault(site, []).append((_words(kind)[0], _tone(kind)))
    return tags


def flag_items(results: Data) -> Iterator[Item]:
    for kind, sites in _findings(results).items():
        _, of_one, of_several = _words(kind)
        items = tuple(
            Item(
                detail,
                f"{quoted(site)} {of_one}.",
                _tone(kind),
                (),
                (site,),
                _REMEDIES.get(kind, ""),
            )
            for site, detail in sites.items()
        )
        if len(items) <= _MOST_ALIKE:
            yield from _by_pair(sites, items) if kind == "near-duplicate" else items
            continue
        detail = f"They are {listed(sites, 8)}." + (f" {_NOT_HARMFUL}" if kind == "differs" else "")
        yield Item(detail, f"{len(items):,} sites {of_several}.", _tone(kind), items, tuple(sites))


def is_called_negative(results: Data, site: str) -> bool:
    """Whether the site's own item says that it sets the model back."""
    kinds = {flag["kind"] for flag in results["flags"] if flag["site"] == site}
    differs = not kinds.isdisjoint(_OF_LABELS)
    return "harmful" in kinds or (differs and is_clearly_negative(results, site))


def is_unconfirmed(results: Data, site: str) -> bool:
    """Whether a model without it was tried, and was not clearly better for the others."""
    notes = (
        own for own in results["warnings"] if own["kind"] == "harmful-kept" and not own["caution"]
    )
    return any(quoted(site) in own["detail"] for own in notes)


def _by_pair(details: Mapping[str, str], items: tuple[Item, ...]) -> Iterator[Item]:
    """Two sites with the same finding have it of each other."""
    for site, item in zip(details, items, strict=True):
        pair = [other for other, detail in details.items() if detail == item.detail]
        if len(pair) != 2:
            yield item
        elif site == pair[0]:
            headline = f"{' and '.join(map(quoted, pair))} may duplicate each other."
            yield replace(item, headline=headline, sites=tuple(pair))


def _words(kind: str) -> tuple[str, str, str]:
    return _KINDS.get(kind, (kind, f"is flagged ({kind})", f"are flagged ({kind})"))


def _tone(kind: str) -> str:
    return "grave" if kind in _GRAVE else "mild" if kind == "differs" else "plain"


def _findings(results: Data) -> dict[str, dict[str, str]]:
    """By kind and site. Odd labels are further evidence against a harmful site, and else a difference."""
    found: dict[str, dict[str, str]] = {kind: {} for kind in _KINDS}
    flagged = {(flag["site"], flag["kind"]) for flag in results["flags"]}
    for flag in results["flags"]:
        site, kind, detail = flag["site"], flag["kind"], flag["detail"]
        if kind == "differs":
            detail = slope_sentence(results, site)
            if (site, "label-noise") not in flagged:
                detail += " Some may be wrong, or its people or practice may really differ."
        if kind in _OF_LABELS:
            kind = "harmful" if (site, "harmful") in flagged else "differs"
        if kind == "harmful" and is_unconfirmed(results, site):
            kind = "suspect"
        sites = found.setdefault(kind, {})
        sites[site] = f"{sites[site]} {detail}" if site in sites else detail
    for site in found["suspect"]:
        found["suspect"][site] += f" {_UNCONFIRMED}"
    for site in found["differs"]:
        verdict = _NEGATIVE if is_clearly_negative(results, site) else _NOT_HARMFUL
        found["differs"][site] += f" {verdict}"
    return found
