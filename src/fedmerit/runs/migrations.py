"""Turning what earlier releases stored into today's form. No other code knows a release."""

import json
from typing import Any


def entry(stored: dict[str, Any]) -> dict[str, Any]:
    """A ledger's entry, of any format."""
    if stored["kind"] in ("round", "further-round") and "summary" not in stored:
        fit, forest = stored.pop("fit", None), stored.pop("forest", None)
        stored["summary"] = fit or forest
    if stored["kind"] == "plan":
        stored.pop("revision", None)
        for noises in stored.get("noises", {}).values():
            noises.pop("counts_noised", None)
    return stored


def schema(content: bytes) -> dict[str, Any]:
    """schema.json, of any format."""

    def renamed(fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(fields.get("has_gaps"), bool) and "key" in fields:
            fields["has_missing"] = fields.pop("has_gaps")
        return fields

    return json.loads(content, object_hook=renamed)
