"""How many rows were read, left out for each reason, and used: the study's flow diagram."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fedmerit.core.errors import listed, quoted
from fedmerit.core.text import Data
from fedmerit.models.training.records import Plan

_REASONS = {
    "unlabelled": "without a label",
    "filtered": "outside the filter",
    "untimed": "without a time at risk",
    "incomplete": "with a missing input",
}
# Those among the rows outside the filter.
_FILTERED = {
    "undecided": "that lack a value which it needs",
    "withheld": "that meet it and that sites withheld",
}


@dataclass(frozen=True)
class Step:
    """A box of the diagram. One that `is_loss` stands beside the line."""

    title: str
    count: str
    is_loss: bool = False


def flow_of(plan: Plan, lost: Mapping[str, str]) -> dict[str, Any]:
    """By site. `lost` says why a site's rows are not in the model. Counts of `at_most` may be too high."""
    sites, at_most = {}, set[str]()
    for site, rows in plan.sites.items():
        own = {reason: plan.excluded[site].get(reason, 0) for reason in (*_REASONS, *_FILTERED)}
        own["incomplete"] = plan.incomplete.get(site, 0) * plan.settings["complete_cases"]
        at_most |= {reason for reason, count in own.items() if count == plan.smallest_count > 1}
        own["used"] = rows.rows_train + (0 if plan.folds else rows.rows_validation)
        own["held_out"] = 0 if plan.folds else rows.rows_validation
        sites[site] = own | {"read": own["used"] + sum(own[reason] for reason in _REASONS)}
    absent = dict(zip(("sites", "rows"), plan.elsewhere, strict=True))
    return {
        "sites": sites,
        "absent": absent,
        "at_most": sorted(at_most),
        "not_in_model": dict(lost),
    }


def _count(results: Data, name: str, sites: Any = None) -> tuple[int, str]:
    flow = results["flow"]
    total = sum(flow["sites"][site][name] for site in (flow["sites"] if sites is None else sites))
    total += flow["absent"]["rows"] * (name == "read")
    is_bound = name in flow["at_most"] or (
        name == "read" and _REASONS.keys() & set(flow["at_most"])
    )
    return total, f"{'up to ' if is_bound else ''}{total:,}"


def _losses(results: Data) -> Iterator[tuple[str, str]]:
    if (absent := results["flow"]["absent"])["sites"]:
        sites = f"{absent['sites']:,} site{'s' * (absent['sites'] > 1)}"
        yield f"at {sites} with too few eligible rows to take part", f"{absent['rows']:,}"
    for reason, words in _REASONS.items():
        total, count = _count(results, reason)
        if reason == "filtered" and total:
            parts = ((*_count(results, name), own) for name, own in _FILTERED.items())
            among = " and ".join(f"{shown} {own}" for some, shown, own in parts if some)
            words += f" {quoted(results['settings']['where'], 300)}{among and f' (with {among})'}"
        if total:
            yield words, count


def steps(results: Data) -> list[Step]:
    if not (flow := results.get("flow")):
        return []
    count = len(flow["sites"]) + flow["absent"]["sites"]
    found = [Step(f"Read at {count:,} sites", _count(results, "read")[1])]
    found += [Step(f"Left out: {words}", rows, True) for words, rows in _losses(results)]
    found.append(Step("Used", _count(results, "used")[1]))
    for why in dict.fromkeys((lost := flow["not_in_model"]).values()):
        sites = [site for site in lost if lost[site] == why]
        found.append(
            Step(
                f"Not in the model: {listed(sites)}, {why}", _count(results, "used", sites)[1], True
            )
        )
    rest = flow["sites"].keys() - lost.keys()
    (used, _), (held_out, shown) = (_count(results, name, rest) for name in ("used", "held_out"))
    if held_out and "refit" not in results:
        found.append(Step(f"Held out{later_rows(results)} to score the model", shown, True))
        used -= held_out
    scored = f", of which {shown}{later_rows(results)} were first held out to score it"
    scored *= bool(held_out and "refit" in results)
    return [*found, Step(f"In the delivered model{scored}", f"{used:,}")]


def sentence(results: Data) -> str:
    if not results.get("flow"):
        return ""
    if not (each := [f"{count} {words}" for words, count in _losses(results)]):
        return f"All {_count(results, 'read')[1]} rows were eligible."
    return f"Of {_count(results, 'read')[1]} rows, those left out were {', '.join(each)}."


def later_rows(results: Data) -> str:
    """What sets the held-out rows apart, if that is not chance."""
    column, _, value = (results["settings"].get("holdout_after") or "").rpartition("=")
    return f" with {quoted(column.strip())} after {value.strip()}" if column else ""
