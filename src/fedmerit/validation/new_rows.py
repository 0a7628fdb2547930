"""Scores and calibration on rows that are all in one place, so that no bin is merged or withheld."""

from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Target
from fedmerit.data.scoring.tasks import TASKS, best_guess, judged_by, log_probabilities
from fedmerit.validation.records import Figures
from fedmerit.validation.statistics import (
    ESTIMATE,
    SHARES,
    Z,
    estimate,
    in_label_units,
    pairs,
    wilson,
)

_GROUPS, _ROWS_A_GROUP = 10, 50


def scores(outputs: np.ndarray, rows: Rows, target: Target) -> dict[str, Figures]:
    """By metric: the `value`, the `low` and `high` ends of its 95% interval, and that of `chance`."""
    guess = np.tile(best_guess(target, rows.targets), (len(rows), 1))
    chance, found = _metrics(guess, rows, target), {}
    for name, (value, parts) in _metrics(outputs, rows, target).items():
        if rows.persons is not None:
            parts = np.bincount(np.unique(rows.persons, return_inverse=True)[1], parts)
        # The influences of the AUROC already carry DeLong's correction.
        is_corrected = name == "auroc" and rows.persons is None
        correction = 1 if is_corrected else len(parts) / max(1, len(parts) - 1)
        low, high = _interval(name, value, float(np.sqrt(parts @ parts * correction)))
        if name == "accuracy" and rows.persons is None:
            low, high = wilson(value * len(rows), len(rows))
        found[name] = {"value": value, "low": low, "high": high, "chance": chance[name][0]}
    return found


def hazard_slope(outputs: np.ndarray, rows: Rows, target: Target, sites: np.ndarray) -> Figures:
    (fit,), _ = estimate(pairs(outputs, rows, target, sites=sites).sums, 1, True)
    # This sandwich has no correction for few people.
    fit[-1] *= np.sqrt(1 - 1 / rows.people) if rows.people else 1
    return in_label_units(ESTIMATE[-2:], fit[-2:], target)


def risk_calibration(risks: np.ndarray, rows: Rows, horizon: float) -> dict[str, Any]:
    """Predicted risks beside Kaplan and Meier's, overall and in groups of equal size."""

    def point(own: np.ndarray) -> Figures:
        assert rows.times is not None
        observed = _kaplan_meier(rows.times[own], rows.targets[own] > 0, horizon)
        return {"rows": len(own), "predicted": float(risks[own].mean()), **observed}

    order = np.argsort(risks, stable=True)
    count = min(_GROUPS, len(order) // _ROWS_A_GROUP)
    # Rows of one risk stay together.
    edges = np.unique(np.quantile(risks, np.arange(1, max(1, count)) / max(1, count)))
    groups = np.split(order, risks[order].searchsorted(edges, "right"))
    whole, curve = point(order), [point(own) for own in groups if len(own)]
    return {
        "time": horizon,
        "mean_predicted": whole["predicted"],
        "mean_observed": whole["observed"],
        "observed_low": whole["low"],
        "observed_high": whole["high"],
        "curve": [own for own in curve if own["low"] is not None and len(curve) > 1],
    }


def _kaplan_meier(times: np.ndarray, events: np.ndarray, horizon: float) -> Figures:
    """The risk by the horizon, with Greenwood's interval on the scale of log(-log)."""
    moments, failed = np.unique(times[events & (times <= horizon)], return_counts=True)
    at_risk = len(times) - np.sort(times).searchsorted(moments)
    survival = float(np.prod(1 - failed / at_risk))
    if survival > 0 and times.max() < horizon:
        return dict.fromkeys(("observed", "low", "high"))
    if not 0 < survival < 1:
        low, high = wilson(len(times) * (1 - survival), len(times))
        return {"observed": 1 - survival, "low": low, "high": high}
    error = np.sqrt((failed / at_risk / (at_risk - failed)).sum()) / -np.log(survival)
    low, high = (1 - survival ** np.exp([-Z * error, Z * error])).tolist()
    return {"observed": 1 - survival, "low": low, "high": high}


def _metrics(
    outputs: np.ndarray, rows: Rows, target: Target
) -> dict[str, tuple[float, np.ndarray]]:
    """Each one's value, and each row's part in its sampling error."""
    task, labels = TASKS[target.task], rows.outcomes
    found: dict[str, tuple[float, np.ndarray]] = {}

    def add_mean(name: str, values: np.ndarray) -> None:
        found[name] = float(values.mean()), (values - values.mean()) / len(values)

    # A run leaves out the R squared of a site whose labels vary little. One file has no such need.
    varies = not target.classes and np.ptp(labels) > 0
    for name in task.metrics if varies else task.defined_metrics(labels):
        # A partial likelihood grows with the rows, so that of another file says nothing.
        if name != "loss" or target.time is None:
            judged = judged_by(name, outputs[None], target)
            value, parts = task.score(name, judged, labels), task.influences(name, judged, labels)
            found[name] = float(value[0]), parts[0]
    if not target.classes:
        errors = target.scale * (outputs[:, 0].astype(float) - labels)
        add_mean("mae", np.abs(errors))
        add_mean("rmse", errors**2)
        root = float(np.sqrt(found["rmse"][0]))
        found["rmse"] = root, found["rmse"][1] / (2 * root or 1)
    elif target.time is None:
        hits = labels[:, None] == np.arange(len(target.classes))
        squares = np.square(np.exp(log_probabilities(outputs)) - hits).sum(axis=1)
        add_mean("brier", squares / 2 if target.task == "binary" else squares)
    return found


def _interval(name: str, value: float, error: float) -> tuple[float | None, float | None]:
    """On a scale on which it cannot leave the metric's range. None where the rows show no variation."""
    distance = 1 - value if name == "r2" else value
    if not error > 0 or distance <= 0 or (name in SHARES and value >= 1):
        return None, None
    reach = np.array([-Z, Z]) * error / distance
    ends = expit(logit(value) + reach / (1 - value)) if name in SHARES else distance * np.exp(reach)
    low, high = ends.tolist()
    return (1 - high, 1 - low) if name == "r2" else (low, high)
