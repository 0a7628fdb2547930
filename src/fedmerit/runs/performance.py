"""How evenly the sites are served, and what pooling their rows would give."""

import math
from collections.abc import Mapping
from statistics import pstdev
from typing import Any


def site_performance(results: Mapping[str, Any]) -> dict[str, Any]:
    """It needs only `sites`, `model` and `pooled`, so the report of any stored run can show it."""
    sites = results["sites"]
    scores = {
        site: found["utility"] for site, found in sites.items() if found["utility"] is not None
    }
    scores = {
        s: own for s, own in scores.items() if s not in results.get("left_out", {}).get("sites", ())
    }
    # On the coordinator's file, one shared model has one score.
    if results["validation"] != "sites" and "model_rewards" not in results:
        scores = {}
    worst, pooled = min(scores, key=scores.__getitem__, default=None), results.get("pooled")
    return {
        "worst_site": worst,
        "worst": min(scores.values(), default=None),
        "best": max(scores.values(), default=None),
        "spread": pstdev(scores.values()) if len(scores) > 1 else None,
        "gains": {
            site: None
            if None in (pair := (found["utility"], found["utility_alone"]))
            else pair[0] - pair[1]
            for site, found in sites.items()
        },
        "gap_to_pooled": pooled and pooled["utility"] - results["model"]["utility"],
    }


def pooled_results(utilities: Mapping[str, float], scorers: Mapping[str, float]) -> dict[str, Any]:
    return {
        "utility": math.fsum(weight * utilities[scorer] for scorer, weight in scorers.items()),
        "sites": {scorer: utility for scorer, utility in utilities.items() if scorer},
    }
