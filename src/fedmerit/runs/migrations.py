"""Turning what earlier releases stored into today's form. No other code knows a release."""

from typing import Any


def entry(stored: dict[str, Any]) -> dict[str, Any]:
    """A ledger's entry, of any format."""
    if stored["kind"] in ("round", "further-round") and "summary" not in stored:
        fit, forest = stored.pop("fit", None), stored.pop("forest", None)
        stored["summary"] = fit or forest
    return stored
