"""Turning what earlier releases stored into today's form. No other code knows a release.

Commits 87ea3ab and ba4158c wrote format 1. Hashes and signatures cover the stored bytes, so a
finished run is migrated each time that it is read, and never rewritten.

A finished run of format 1 verifies, reports, predicts and pays, with its stored figures. `verify` warns
that it did not recompute a payment by `rate`, and calls a report that another release rebuilt changed,
until `fedmerit report` rebuilds it. After a mitigation, its sites have `utility_mitigated`.

`--resume` trains an unfinished one again by today's methods, and moves its files to `set-aside/`. One
that had spent privacy budget or lost a site goes on from its checkpoint instead.
"""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmerit.core.errors import Notice, listed
from fedmerit.core.files import visible, write_files
from fedmerit.core.registry import setting_name
from fedmerit.core.text import Data
from fedmerit.models.training.records import Record

if TYPE_CHECKING:
    from fedmerit.payouts.analysis import Payment

# The folder that holds what an unfinished run had stored, once it has started again.
SET_ASIDE = "set-aside"
_MANIFEST = "study.json"
_RETIRED_SETTINGS = ("rate-scale", "score")
_TENSORS = {"gap_left": "missing_left"}
_EXACT_COUNTS = (
    "This run began under an earlier release, whose sites also gave exact counts and their files' "
    "hashes, and where one row could change how the others were read. So epsilon is no guarantee "
    "for the run as a whole."
)
# For a model file without a header.
NO_USAGE = (
    "This model's files do not say which --missing and --columns its run had, and study.json is "
    "absent. Copy that file too, or give those options again."
)


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """study.json."""
    if retired := _retired_settings(stored):
        stored["settings"]["set"] = [one for one in stored["settings"]["set"] if one not in retired]
    return stored


def _retired_settings(stored: Data) -> list[str]:
    given = stored["settings"].get("set", ()) if stored["format"] == 1 else ()
    return [one for one in given if setting_name(one) in _RETIRED_SETTINGS]


def entry(stored: dict[str, Any]) -> dict[str, Any]:
    """A ledger's entry. A payment stays as it is, since its seal covers a copy in results.json."""
    if stored["kind"] in ("round", "further-round") and "summary" not in stored:
        fit, forest = stored.pop("fit", None), stored.pop("forest", None)
        stored["summary"] = fit or forest
    if stored["kind"] == "plan":
        stored.pop("revision", None)
        for noises in stored.get("noises", {}).values():
            noises.pop("counts_noised", None)
    return stored


def schema(content: bytes) -> dict[str, Any]:
    """schema.json."""

    def renamed(fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(fields.get("has_gaps"), bool) and "key" in fields:
            fields["has_missing"] = fields.pop("has_gaps")
        if isinstance(fields.get("mean"), float) and "key" in fields:
            # A cell such as 49% was read as 49.
            fields.setdefault("in_points", True)
        return fields

    return json.loads(content, object_hook=renamed)


def tensors(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those of model.safetensors. Checksums and signatures are of the stored names."""
    return {_TENSORS.get(name, name): tensor for name, tensor in stored.items()}


def results(stored: Data) -> dict[str, Any]:
    """results.json, or the part of it that a payment stores."""
    found, protection = dict(stored), stored.get("protection", {})
    if "payment" in stored and _is_first_payment(stored["payment"]):
        found["payment"] = _payment(stored["payment"])
    if "valuation" in stored:
        # Values were paid as they were measured, with no typical row to hold them against.
        found["valuation"] = {"standard": None, "noised": False} | stored["valuation"]
    if protection.get("epsilon") and "neighbours" not in protection:
        not_covered = dict.fromkeys((_EXACT_COUNTS, *protection["not_covered"]))
        found["protection"] = protection | {"not_covered": list(not_covered)}
    return found


def for_pages(stored: Data) -> dict[str, Any]:
    """A run keeps its figures, but a page written today says only what is true of its model."""
    found = dict(stored)
    if (
        stored.get("missing", {}).get("handling") == "filled"
        and stored["settings"]["model"] == "trees"
    ):
        found["missing"] = stored["missing"] | {"handling": "learnt"}
    if "mitigation" in stored and "sites" not in stored["mitigation"]["before"]:
        # Sites' scores, and the errors of their gains, were those before the mitigation.
        found["sites"] = {
            site: own | {"utility": own["utility_mitigated"], "gain_margin": None}
            for site, own in stored["sites"].items()
        }
    return found


def _is_first_payment(stored: Data) -> bool:
    """Whether 87ea3ab made it. That had no split, limits, currency or date."""
    return "date" not in stored


def _payment(stored: Data) -> dict[str, Any]:
    has_parts = stored["reward"] == "proportional" and any(
        own["status"] in ("paid", "overridden") for own in stored["sites"].values()
    )
    unknown: dict[str, Any] = dict.fromkeys(("row_share", "floor", "cap", "limit"))
    unknown |= {"contributed": [], "share_range": [], "presence": 1.0}
    return {
        **stored,
        "currency": None,
        "date": None,
        "split": {"base": 0.0, "rows": 0.0, "merit": 100.0},
        "costs_first": False,
        "merit_by_rows": False,
        "sites": {
            site: unknown | own | {"parts": {"merit": own["amount"]} if has_parts else {}}
            for site, own in stored["sites"].items()
        },
    }


def rule_has_changed(run_format: int, payment: "Payment") -> bool:
    """Then today's code cannot recompute it. 87ea3ab priced `rate` without the sites' qualities."""
    is_first = run_format == 1 and _is_first_payment(payment.settled["payment"])
    return is_first and payment.terms.reward == "rate"


def cells(table: bytes) -> list[list[str]]:
    """Those of a CSV file, or none if it is damaged. 87ea3ab left control characters in them."""
    rows = csv.reader(io.StringIO(table.decode(errors="replace"), newline=""))
    try:
        return [list(map(visible, row)) for row in rows]
    except csv.Error:
        return []


def exact_hashes(stored: Data) -> dict[str, str]:
    """The hashes that private sites gave 87ea3ab, by the run's study.json. Now they give none."""
    is_private = stored["format"] == 1 and stored["settings"].get("epsilon")
    inputs = stored["inputs"] if is_private else {}
    return {site: own["sha256"] for site, own in inputs.items() if site and own["rows"]}


def _earlier_manifest(folder: Path) -> Data | None:
    path = folder / _MANIFEST
    stored = json.loads(path.read_bytes()) if path.exists() else None
    return stored if stored and stored["format"] == 1 else None


def starts_again(folder: Path, records: Iterable[Record]) -> bool:
    """Whether a run is trained anew, so that no model is made half by one method and half by another.

    Noise that was released must not be drawn again, and a site that left cannot be asked again, so
    such a run goes on from its checkpoint. --label-epsilon flips the same labels in every run.
    """
    return _earlier_manifest(folder) is not None and not any(
        record.kind in ("seal", "release")
        or getattr(record, "noises", None)
        or getattr(record, "lost", None)
        for record in records
    )


def set_aside(folder: Path) -> None:
    """Make room for a run that starts again. Its study.json stays until the new one replaces it."""
    if _earlier_manifest(folder) is None:
        return
    write_files(folder / SET_ASIDE, {_MANIFEST: (folder / _MANIFEST).read_bytes()})
    # The checkpoint goes last, since it marks the run as unfinished.
    for path in sorted(folder.glob("[!.]*"), key=lambda path: path.stem == "checkpoint"):
        if path.name not in (SET_ASIDE, _MANIFEST):
            path.replace(folder / SET_ASIDE / path.name)


def is_half_set_aside(folder: Path) -> bool:
    return bool(_earlier_manifest(folder) and _earlier_manifest(folder / SET_ASIDE))


def notice(folder: Path, is_restarted: bool) -> Notice | None:
    """How today's methods finish the unfinished run whose study.json is in the folder."""
    if (stored := _earlier_manifest(folder)) is None:
        return None
    if is_restarted:
        how = f"is trained again from the start. What it had stored is kept in {SET_ASIDE}/."
    else:
        how = "goes on from its checkpoint, since its noise or its lost sites rule out a new start."
    detail = (
        f"This run began under an earlier release, and is finished by today's methods. It {how}"
    )
    if retired := _retired_settings(stored):
        detail += f" --set {listed(retired)} no longer exists, and is dropped."
    return Notice(kind="migrated", detail=detail)


def finished(fresh: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Today's results of the run in the folder, with what is owed to the release that began it."""
    if said := notice(folder, False) or notice(folder / SET_ASIDE, True):
        fresh["warnings"].insert(0, said.model_dump())
    if (stored := _earlier_manifest(folder)) and exact_hashes(stored):
        fresh["protection"].pop("neighbours", None)
    return results(fresh)


FORMAT = 2
