"""The report's pictures of a regression: each spline's curve, and forest plots of sites and subgroups."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedmerit.core.charts import GUIDE, Chart, pen
from fedmerit.core.errors import quoted
from fedmerit.core.text import Data
from fedmerit.models.regression.coefficients import (
    coefficient_table,
    is_of_a_spline,
    p_value,
    term_title,
)

_LARGEST_EXPONENT = 20


def spline_charts(results: Data) -> Iterator[dict[str, Any]]:
    ratio = results["fit"]["ratio"]
    for number, curve in enumerate(results.get("splines", {}).values()):
        values = np.array([curve[name] for name in ("estimate", "low", "high")], float)
        line, low, high = (
            np.exp(values.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)) if ratio else values
        )
        axis = "Days since 1970" if curve["is_date"] else "Its value"
        chart = Chart(f"spline-{number}", axis, (ratio or "difference").capitalize())
        chart.across(1 if ratio else 0, GUIDE)
        chart.band(curve["values"], low, high, pen(0))
        chart.line(curve["values"], line, pen(0))
        outcome = f", for {quoted(curve['outcome'])}" if curve["outcome"] else ""
        among = " What it interacts with is at its reference level, or zero." * curve["interacts"]
        knots = ", ".join(f"{knot:g}" for knot in curve["knots"])
        yield {
            "title": f"{curve['column']} against {curve['reference']:g}{outcome}, with its 95% band. "
            f"Knots: {knots}.{among}",
            "svg": chart.svg(),
        }


def _forest(
    results: Data, lines: Mapping[str, Data], terms: Mapping[str, Data], problems: Data
) -> dict[str, Any]:
    fit = {"ratio": results["fit"]["ratio"], "references": {}, "terms": terms}
    return coefficient_table({"fit": fit, "coefficients": lines}, problems)


def site_forest(results: Data, problems: Data) -> dict[str, Any]:
    """Each site's intercept against the typical site's, the highest first."""
    sites = sorted(results["random_effects"]["sites"].items(), key=lambda own: -own[1]["estimate"])
    lines = {site: {**own, "se": 0, "p": None} for site, own in sites}
    return _forest(
        results,
        lines,
        {site: {"column": "", "level": "", "status": "estimated"} for site in lines},
        problems,
    )


def subgroup_forest(results: Data, problems: Data) -> dict[str, Any]:
    """A term's lines stand together, and the first has the p of its test of interaction."""
    found, lines, terms, heads = results["subgroups"], dict[str, Data](), {}, []
    for name, term in results["fit"]["terms"].items():
        is_first = True
        for level, own in found["levels"].items():
            if term["group"] and name in own["coefficients"] and not is_of_a_spline(name):
                lines[key := str(len(lines))], terms[key] = (
                    own["coefficients"][name],
                    own["fit"]["terms"][name],
                )
                test, reference = (
                    found["tests"].get(term["group"]),
                    own["fit"]["references"].get(term["column"]),
                )
                p = p_value(test["p"]) if test and is_first else ""
                is_other = reference != results["fit"]["references"].get(term["column"])
                heads.append(
                    (
                        term_title(name, term, results.get("labels", {})) if is_first else "",
                        f"{level}, against {reference}" if is_other else level,
                        p,
                    )
                )
                is_first = False
    return _forest(results, lines, terms, problems) | {"heads": heads}
