"""Fairness findings in plain words and as a chart, for the report and the terminal."""

import numpy as np
from markupsafe import Markup

from fedmerit.core.charts import GUIDE, Chart, pen
from fedmerit.core.errors import listed, quoted
from fedmerit.core.pages import fill
from fedmerit.core.text import Data, number, percent
from fedmerit.fairness.findings import unjudged
from fedmerit.fairness.gaps import SMALL, verdict
from fedmerit.models.survival import moment_in

TITLES = {
    "statistical_parity": "Statistical parity gap",
    "disparate_impact": "Disparate impact ratio",
    "equal_opportunity": "Equal opportunity gap",
    "equalized_odds": "Equalized odds gap",
    "predictive_parity": "Predictive parity gap",
}
GUIDANCE = {
    "statistical_parity": (
        "Groups get the favourable decision equally often. Also called demographic parity.",
        "The labels themselves may be biased, or equal shares are the goal.",
    ),
    "disparate_impact": (
        "The lowest group's rate of favourable decisions over the highest's. 1 is even.",
        "A rule such as four fifths applies.",
    ),
    "equal_opportunity": (
        "Among people whose true outcome is favourable, groups get that decision equally often.",
        "You trust the labels, and a wrong refusal is the main harm.",
    ),
    "equalized_odds": (
        "Both kinds of error are equally likely in every group.",
        "You trust the labels, and both errors do harm.",
    ),
    "predictive_parity": (
        "A favourable decision is right equally often in every group.",
        "Others act on the decision, and it must mean the same for everyone.",
    ),
}
RATES = {
    "selection_rate": "Decided favourably",
    "true_positive_rate": "Rightly so (true-positive rate)",
    "false_positive_rate": "Wrongly so (false-positive rate)",
    "precision": "Right, when favourable (precision)",
}
STAGES = {
    "gap-filling": ("Filling missing values", "training on complete rows only"),
    "scaling": ("Standardising numbers", "dividing by their magnitude"),
    "rare-categories": ("Pooling rare categories", "treating them as missing"),
    "sensitive-inputs": ("Reading the sensitive columns", "hiding them"),
    "encoding": ("One-hot encoding", "ordinal codes, cut in the middle"),
    "sampling": ("Undersampling the larger class, if added", "all rows, as in this run"),
    "feature-selection": (
        "Keeping the stronger half of the columns, if added",
        "all, as in this run",
    ),
}
ERRORS = {
    "mean_prediction": "Mean prediction",
    "mean_error": "Mean error (predicted less true)",
    "mean_absolute_error": "Mean absolute error",
}
_VERDICTS = {
    "met": "is met on held-out rows",
    "not met": "is not met on held-out rows",
    "inconclusive": "is neither clearly met nor clearly missed",
}


def criteria(results: Data) -> dict[str, str]:
    return dict(list(TITLES.items())[: None if results["audit"]["labelled"] else 2])


def ends(found: Data, criterion: str) -> str:
    interval = found["intervals"][criterion]
    return " to ".join(map(number, interval)) if interval else ""


def is_small(group: Data, rate: str) -> bool:
    return 0 < group["counts"][rate][1] < SMALL


def favourable_sentence(results: Data) -> str:
    audit, inputs = results["audit"], results["audit"]["inputs"]
    sentence = (
        f"The favourable outcome is {quoted(audit['favourable'])}; --favourable changes that."
    )
    if "outcomes" in audit:
        sentence = (
            f"Each gap is the widest over {len(audit['outcomes'])} outcomes. The groups' rates are for "
            f"{quoted(audit['favourable'])}, where decisions differ most; --favourable picks one."
        )
    if inputs is None:
        return sentence
    if survival := results.get("survival"):
        sentence += (
            f" The outcome is the event by {moment_in(results, survival['horizon'])}, which is "
            f"predicted where the risk by the pooled baseline is over {percent(survival['threshold'])}"
            f"{', before mitigation' if 'mitigation' in results else ''}. Rows censored before then have "
            f"no known outcome, and are left out: {survival['rows_unaudited']:,}."
        )
    if results.get("mitigation", {}).get("needs_groups"):
        return f"{sentence} The mitigation treats each group in its own way, so decisions depend on it."
    if inputs:
        return f"{sentence} The model reads {listed(inputs)}; give that to --drop to keep it out."
    return f"{sentence} The model reads no sensitive column, though other columns can stand in for one."


def reading_sentence(audit: Data) -> str:
    """How a column of scores or other words was turned into decisions."""
    if audit["threshold"] is None and not audit["predicted"]:
        return ""
    values = listed(audit["predicted"]) or f"A score of {audit['threshold']:g} or more"
    return f"{values} in {quoted(audit['prediction'])} is read as predicting {quoted(audit['positive'])}."


def headline(results: Data) -> str:
    if done := results.get("mitigation"):
        if done["met"] is None:
            return unjudged(done)
        before, after = (number(done[side]["gap"]) for side in ("before", "after"))
        by_group = (
            " Each group is treated in its own way, so a prediction needs the person's group."
        )
        by_group = by_group if done["needs_groups"] else ""
        return f"The gap went from {before} to {after}. {_verdict_sentence(done)}{by_group}"
    column, found = max(
        results["fairness"].items(),
        key=lambda item: item[1]["intervals"]["statistical_parity"] or [-1],
    )
    rates = {n: own["selection_rate"] for n, own in found["groups"].items() if own["compared"]}
    if len(rates) < 2:
        rows = "cells large enough to report" if "rounded" in results["audit"] else "rows here"
        return f"Fewer than two groups of {quoted(column)} have {rows}, so no gap is defined."
    low, *_, high = (
        f"{percent(rates[name])} of {quoted(name)}"
        + (" (a small group)" if found["groups"][name]["small"] else "")
        for name in sorted(rates, key=rates.__getitem__)
    )
    opening = "By rounded counts, the" if "rounded" in results["audit"] else "The"
    return f"{opening} decision is {quoted(results['audit']['favourable'])} for {high}, and {low}."


def mitigation_sentence(mitigation: Data) -> str:
    before, after = mitigation["before"], mitigation["after"]
    return (
        f"The gap in {mitigation['criterion'].replace('-', ' ')} went from {number(before['gap'])} to "
        f"{number(after['gap'])}, and accuracy from {percent(before['accuracy'])} to "
        f"{percent(after['accuracy'])}. {_verdict_sentence(mitigation)}{shortfall(mitigation)}"
    )


def is_clearly_met(mitigation: Data) -> bool:
    return verdict(mitigation["after"]["interval"], mitigation["tolerance"]) == "met"


def shortfall(mitigation: Data) -> str:
    if mitigation.get("halved") is False and not mitigation["met"]:
        return f" Here {mitigation['method']} did not halve the gap."
    return ""


def _verdict_sentence(mitigation: Data) -> str:
    interval, tolerance = mitigation["after"]["interval"], mitigation["tolerance"]
    if mitigation["met"] is None:
        return f"The tolerance of {tolerance:g} cannot be judged on the held-out rows."
    return (
        f"The tolerance of {tolerance:g} {_VERDICTS[verdict(interval, tolerance)]}: the gap's 95% "
        f"confidence interval is {' to '.join(map(number, interval))}."
    )


def render_audit(found: Data) -> bytes:
    return fill("fedmerit/fairness/audit.html", results=found)


def trade_off_chart(mitigation: Data) -> Markup:
    chart = Chart("trade-off", "Gap", "Accuracy")
    gaps, accuracies = np.reshape(mitigation["tried"], (-1, 2)).T
    chart.points(gaps, accuracies, GUIDE, "dot")
    chart.upright(mitigation["tolerance"], GUIDE)
    for index, side in enumerate(("after", "before")):
        if (found := mitigation[side])["gap"] is not None:
            chart.line(found["interval"], [found["accuracy"]] * 2, pen(index))
            chart.points([found["gap"]], [found["accuracy"]], pen(index), "circle", side)
    return chart.svg()
