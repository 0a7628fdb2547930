"""The flags as items for a reader: one for each site's labels, and one for a crowd of like flags."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fedmerit.core.errors import listed, quoted
from fedmerit.valuation.measures import AUMANN_SHAPLEY

_MOST_ALIKE = 4
# Gravest first: the tag, and what is said of one site and of several.
_KINDS = {
    "harmful": ("harmful", "harms the model", "harm the model"),
    "free-rider": ("free rider", "is flagged as a free rider", "are flagged as free riders"),
    "removed": ("removed", "was removed", "were removed"),
    "copied-rows": ("copied rows", "has copied rows", "have copied rows"),
    "near-duplicate": ("near-duplicate", "may duplicate another site", "may duplicate others"),
    "absent": ("absent", "was absent", "were absent"),
    "decides-ranking": ("decides ranking", "decides the ranking", "each decide the ranking"),
    "differs": ("differs", "differs from the others", "differ from the others"),
}
_GRAVE = ("harmful", "free-rider")
_NOT_HARMFUL = "This alone does not show harm to the model."


@dataclass(frozen=True)
class Item:
    """Something that needs attention. `tone` is grave, plain or mild."""

    detail: str
    headline: str = ""
    tone: str = "plain"
    parts: tuple["Item", ...] = ()

    def __str__(self) -> str:
        return f"{self.headline} {self.detail}".strip()


def site_tags(results: Mapping[str, Any]) -> dict[str, list[tuple[str, str]]]:
    """For each flagged site, the text and tone of its tags."""
    tags: dict[str, list[tuple[str, str]]] = {}
    for kind, sites in _findings(results).items():
        for site in sites:
            tags.setdefault(site, []).append((_words(kind)[0], _tone(kind)))
    return tags


def flag_items(results: Mapping[str, Any]) -> Iterator[Item]:
    for kind, sites in _findings(results).items():
        _, of_one, of_several = _words(kind)
        items = tuple(
            Item(detail, f"{quoted(site)} {of_one}.", _tone(kind)) for site, detail in sites.items()
        )
        if len(items) <= _MOST_ALIKE:
            yield from _by_pair(sites, items) if kind == "near-duplicate" else items
            continue
        detail = f"They are {listed(sites, 8)}." + f" {_NOT_HARMFUL}" * (kind == "differs")
        yield Item(detail, f"{len(items):,} sites {of_several}.", _tone(kind), items)


def is_called_negative(results: Mapping[str, Any], site: str) -> bool:
    """Whether the site's own item says that it sets the model back."""
    kinds = {flag["kind"] for flag in results["flags"] if flag["site"] == site}
    return "harmful" in kinds or (
        bool(kinds & {"differs", "label-noise"}) and _is_clearly_negative(results, site)
    )


def _by_pair(details: Mapping[str, str], items: tuple[Item, ...]) -> Iterator[Item]:
    """Two sites with the same finding have it of each other."""
    for site, item in zip(details, items, strict=True):
        pair = [other for other, detail in details.items() if detail == item.detail]
        if len(pair) != 2:
            yield item
        elif site == pair[0]:
            yield Item(item.detail, f"{' and '.join(map(quoted, pair))} may duplicate each other.")


def _words(kind: str) -> tuple[str, str, str]:
    return _KINDS.get(kind, (kind, f"is flagged ({kind})", f"are flagged ({kind})"))


def _tone(kind: str) -> str:
    return "grave" if kind in _GRAVE else "mild" if kind == "differs" else "plain"


def _findings(results: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """By kind and site. Odd labels are further evidence against a harmful site, and else a difference."""
    found: dict[str, dict[str, list[str]]] = {kind: {} for kind in _KINDS}
    harmful = {flag["site"] for flag in results["flags"] if flag["kind"] == "harmful"}
    noisy = {flag["site"] for flag in results["flags"] if flag["kind"] == "label-noise"}
    for flag in results["flags"]:
        site, kind, detail = flag["site"], flag["kind"], flag["detail"]
        if kind == "differs":
            detail = _slope_sentence(results["valuation"]["sites"][site])
            if site not in noisy:
                detail += " Some may be wrong, or its people or practice may really differ."
        if kind in ("differs", "label-noise"):
            kind = "harmful" if site in harmful else "differs"
        found.setdefault(kind, {}).setdefault(site, []).append(detail)
    return {
        kind: {
            site: " ".join([*details, *[_verdict(results, site)] * (kind == "differs")])
            for site, details in sites.items()
        }
        for kind, sites in found.items()
    }


def _is_clearly_negative(results: Mapping[str, Any], site: str) -> bool:
    by_rows = results.get("contributions", {}).get(AUMANN_SHAPLEY)
    return bool(by_rows and by_rows[site]["high"] < 0)


def _verdict(results: Mapping[str, Any], site: str) -> str:
    if _is_clearly_negative(results, site):
        return (
            "Its rows are valued below zero, but there is too little evidence to call it harmful."
        )
    return _NOT_HARMFUL


def _slope_sentence(valued: Mapping[str, float]) -> str:
    return (
        "Its labels follow the predictions less closely than others' do (calibration slope "
        f"{valued['calibration_slope']:.2f}, against {valued['typical_slope']:.2f})."
    )
