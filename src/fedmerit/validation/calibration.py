"""Asking the holders of held-out rows how well the delivered model is calibrated.

Scores and calibration on rows that are all in one place, so that nothing is binned or withheld.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit, ndtri

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Target
from fedmerit.data.scoring.risk_sets import PartialLikelihood, RiskSets
from fedmerit.data.scoring.tasks import TASKS, best_guess, judged_by, log_probabilities
from fedmerit.data.treatment import Treatment
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.query import Statistic
from fedmerit.models.survival import POOLED_BASELINE
from fedmerit.models.training.records import Plan
from fedmerit.validation import statistics
from fedmerit.validation.queries import CalibrationBins, CalibrationSums, SiteValidation
from fedmerit.validation.records import Calibration, Figures
from fedmerit.validation.statistics import (
    BIN_WIDTH,
    ESTIMATE,
    ROWS,
    WIDTH,
    bin_sums,
    checked_time,
    line_sums,
    outcome_count,
)

_IN_LABEL_UNITS = ("mean_predicted", "mean_observed", "intercept", "intercept_se")


def holders(federation: Federation, plan: Plan) -> list[str]:
    """Those who have held-out rows. A secure sum is over all sites."""
    found = plan.sites if federation.totals and not federation.has_validator else plan.chance
    return [holder for holder in found if holder not in federation.lost]


def obstacle(federation: Federation, refusing: Collection[str]) -> str:
    """Why calibration cannot be measured, if so. The `refusing` sites give no scores."""
    if federation.has_validator:
        return ""
    if federation.budget:
        return "it needs exact sums, which --epsilon forbids. A --validation file would allow it"
    return "the policy of a site does not allow `score` requests" * bool(refusing)


def calibrate(
    federation: Federation,
    target: Target,
    models: Mapping[str, np.ndarray],
    tensors: dict[str, np.ndarray],
) -> Calibration:
    """`models` gives each holder the model that is delivered to it, and `tensors` are those saved."""
    treatment, time = Treatment.from_tensors(tensors), target.time and checked_time(target.time)
    common: dict[str, Any] = {"treatment": treatment} if treatment.tensors else {}
    if target.time is not None:
        # A mitigation changes a Cox model's decisions, and not its risks.
        hazard = float(tensors[POOLED_BASELINE][target.time.grid.index(time)])
        common = {"baseline": hazard if hazard > 0 else None}
    while True:
        lost = set(federation.lost)
        record = _measure(federation, target, models, common)
        # A secure sum goes on without a site by itself, and the sums must all be of the same rows.
        if federation.lost == lost:
            return record.model_copy(update={"time": time})


def own_figures(sums: np.ndarray, target: Target) -> Figures:
    """From a site's answer to `SiteValidation`."""
    values = np.where(sums[1] > 0, sums[0], np.nan)
    return in_label_units(dict(zip(SiteValidation.FIELDS, values, strict=True)), target)


def _measure(
    federation: Federation,
    target: Target,
    models: Mapping[str, np.ndarray],
    common: Mapping[str, Any],
) -> Calibration:
    def queries(kind: Callable[..., Statistic], **fields: Any) -> dict[str, Statistic]:
        # Holders of one model share one request, which is then built once.
        distinct = {id(model): model for model in models.values()}
        built = {key: kind(model=m, **common, **fields) for key, m in distinct.items()}
        return {
            holder: built[id(models[holder])] for holder in models if holder not in federation.lost
        }

    def sums_at(lines: np.ndarray) -> np.ndarray:
        shape = (len(lines), 2, WIDTH)
        totals.append(federation.total(queries(CalibrationSums, lines=lines, shape=shape)))
        return totals[-1]

    totals: list[np.ndarray] = []
    lines = statistics.estimate(sums_at, outcome_count(target), bool(target.classes))
    overall, *classes = (
        in_label_units(dict(zip(ESTIMATE, line, strict=True)), target) for line in lines
    )
    edges = statistics.edges(target)
    bins, sites = (
        federation.total(queries(CalibrationBins, shape=(len(edges) + 1, BIN_WIDTH))),
        {},
    )
    if not (federation.totals or COORDINATOR in models):
        for site, sums in federation.sums(queries(SiteValidation)).items():
            if sums.any():
                own = own_figures(sums, target)
                sites[site] = {name: own[name] for name in ("rows", *ESTIMATE)}
    if not target.classes:
        edges, bins = target.mean + target.scale * edges, bins_in_label_units(bins, target)
    return Calibration(
        rows=round(totals[-1][0, 1, ROWS]),
        overall=overall,
        classes={found.name: own for found, own in zip(target.classes, classes, strict=False)},
        sites=sites,
        edges=edges.tolist(),
        bins=bins.tolist(),
    )


def in_label_units(values: Mapping[str, float], target: Target) -> Figures:
    found = dict(values)
    for name in () if target.classes else _IN_LABEL_UNITS:
        found[name] = target.scale * found[name] + target.mean * name.startswith("mean")
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def bins_in_label_units(bins: np.ndarray, target: Target) -> np.ndarray:
    """The squares are left about the label's mean, since raw ones would lose their digits."""
    rows, predicted, observed, squares, moved = bins.T
    sums = (rows * target.mean + target.scale * own for own in (predicted, observed))
    return np.column_stack([rows, *sums, squares * target.scale**2, moved])


_Z = float(ndtri(0.975))
_SHARES = ("auroc", "accuracy", "concordance")
_GROUPS, _ROWS_A_GROUP, _MOST_STEPS = 10, 50, 30


def scores(outputs: np.ndarray, rows: Rows, target: Target) -> dict[str, Figures]:
    """By metric: the `value`, the `low` and `high` ends of its 95% interval, and that of `chance`."""
    guess = np.tile(best_guess(target, rows.targets), (len(rows), 1))
    chance, found = _metrics(guess, rows, target), {}
    for name, (value, parts) in _metrics(outputs, rows, target).items():
        if rows.persons is not None:
            parts = np.bincount(np.unique(rows.persons, return_inverse=True)[1], parts)
        # The influences of the AUROC already carry DeLong's correction.
        correction = (
            1 if name == "auroc" and rows.persons is None else len(parts) / max(1, len(parts) - 1)
        )
        low, high = _interval(name, value, float(np.sqrt(parts @ parts * correction)))
        if name == "accuracy" and rows.persons is None:
            low, high = wilson(value * len(rows), len(rows))
        found[name] = {"value": value, "low": low, "high": high, "chance": chance[name][0]}
    return found


def wilson(hits: float, rows: float) -> tuple[float, float]:
    middle, scale = hits + _Z**2 / 2, rows + _Z**2
    reach = _Z * float(np.sqrt(max(0, hits * (rows - hits)) / rows + _Z**2 / 4))
    return max(0.0, (middle - reach) / scale), min(1.0, (middle + reach) / scale)


def calibrate_new_rows(outputs: np.ndarray, rows: Rows, target: Target) -> Calibration:
    pairs = statistics.pairs(outputs, rows.targets, target, rows.persons)
    lines = statistics.estimate(partial(line_sums, pairs), len(pairs.outcomes), pairs.logistic)
    overall, *classes = (
        in_label_units(dict(zip(ESTIMATE, line, strict=True)), target) for line in lines
    )
    edges, bins = statistics.edges(target), bin_sums(pairs, target, 1)
    if not target.classes:
        edges, bins = target.mean + target.scale * edges, bins_in_label_units(bins, target)
    return Calibration(
        rows=len(rows),
        overall=overall,
        classes={found.name: own for found, own in zip(target.classes, classes, strict=False)},
        edges=edges.tolist(),
        bins=bins.tolist(),
    )


def hazard_slope(outputs: np.ndarray, rows: Rows, strata: np.ndarray) -> Figures:
    """The coefficient of the model's output in a Cox regression."""
    assert rows.times is not None
    parts = []
    for own in (np.flatnonzero(strata == stratum) for stratum in np.unique(strata)):
        if (events := rows.targets[own] > 0).any():
            sets = RiskSets(rows.times[own], events)
            inputs = outputs[own][sets.order]
            parts.append((sets, inputs - inputs[0], own[sets.order]))
    slope = 0.0
    for _ in range(_MOST_STEPS):
        fits = [(PartialLikelihood(sets, slope * z[:, 0]), z, own) for sets, z, own in parts]
        information = sum(fit.information(z, fit.means(z))[0, 0] for fit, z, _ in fits)
        if information < 1e-8:
            break
        step = sum(fit.gradient(z)[0] for fit, z, _ in fits) / information
        slope -= float(np.clip(step, -0.5, 0.5))
        if abs(step) < 1e-9:
            variance = 1 / information
            if rows.persons is not None:
                residuals, persons = (
                    np.zeros(len(rows)),
                    np.unique(rows.persons, return_inverse=True)[1],
                )
                for fit, z, own in fits:
                    residuals[own] = fit.score_residuals(z)[:, 0]
                variance = np.square(np.bincount(persons, residuals)).sum() / information**2
            return {"slope": slope, "slope_se": float(np.sqrt(variance))}
    return {"slope": None, "slope_se": None}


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
    low, high = (1 - survival ** np.exp([-_Z * error, _Z * error])).tolist()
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
    gap = 1 - value if name == "r2" else value
    if not error > 0 or gap <= 0:
        return None, None
    back: Callable[[Any], Any] = np.exp
    middle, reach = np.log(gap), _Z * error / gap
    if name in _SHARES:
        if value >= 1:
            return None, None
        back, middle, reach = expit, logit(value), reach / (1 - value)
    low, high = float(back(middle - reach)), float(back(middle + reach))
    return (1 - high, 1 - low) if name == "r2" else (low, high)
