"""How evenly the model serves the sites, and how it compares with pooled training."""

import math
from collections.abc import Mapping
from statistics import pstdev
from typing import Any

from fedmerit.core.errors import quoted
from fedmerit.core.text import Data, number


def site_performance(results: Mapping[str, Any]) -> dict[str, Any]:
    """It needs only `sites`, `model` and `pooled`, so the report of any stored run can show it."""
    sites = results["sites"]
    scores = {
        site: found["utility"] for site, found in sites.items() if found["utility"] is not None
    }
    # On the coordinator's file, one shared model has one score.
    if results["validation"] != "sites" and "model_rewards" not in results:
        scores = {}
    worst, pooled = min(scores, key=scores.__getitem__, default=None), results.get("pooled")
    plain = results["mitigation"]["before"] if "mitigation" in results else results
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
        "gap_to_pooled": pooled and pooled["utility"] - plain["model"]["utility"],
    }


def pooled_results(utilities: Mapping[str, float], scorers: Mapping[str, float]) -> dict[str, Any]:
    return {
        "utility": math.fsum(weight * utilities[scorer] for scorer, weight in scorers.items()),
        "sites": {scorer: utility for scorer, utility in utilities.items() if scorer},
    }


def evenness_sentence(results: Data) -> str:
    found = site_performance(results)
    if found["spread"] is None:
        return ""
    return (
        f"The worst-served site is {quoted(found['worst_site'])}, at {number(found['worst'])}; the best has "
        f"{number(found['best'])}, and the standard deviation across sites is {number(found['spread'])}."
    )


def pooled_sentence(results: Data) -> str:
    if (lead := site_performance(results)["gap_to_pooled"]) is None:
        return ""
    # The difference of the two figures as they are printed.
    lead = round(results["pooled"]["utility"], 3) - round(results["pooled"]["utility"] - lead, 3)
    side = (
        "the same"
        if not round(lead, 3)
        else f"{number(abs(lead))} {'more' if lead > 0 else 'less'}"
    )
    side += " (both without the mitigation)" * ("mitigation" in results)
    return f"One model trained on the pooled rows would score {number(results['pooled']['utility'])}: {side}."
