"""The `calibration`, `thresholds`, `external`, `heterogeneity` and `refit` keys of the results.

- `calibration`: `mean_predicted`, `mean_observed`, `intercept`, `slope`, `intercept_se`, `slope_se`, a
  `curve` of up to ten groups, and the same by site in `sites`. With several classes these are of the
  predicted class's probability, and `classes` has each against the rest. For survival the means are risks
  by `time`.
- `thresholds`: a line for each risk, with `true_positives`, `false_positives`, `false_negatives`,
  `true_negatives`, `sensitivity`, `specificity`, `ppv`, `npv`, `net_benefit` and `net_benefit_all`
  (Vickers and Elkin 2006). At most `rows_uncertain` rows are on the wrong side, since sites merge small
  bins. A line is left out where that is over a tenth of either side or class.
- `external`: by site left out, `rows`, `utility`, `calibration_slope`, `calibration_intercept`,
  `mean_predicted` and `mean_observed`. The utility and the slope each have `_se`, `_low` and `_high`.
- `heterogeneity`: `tau_squared`, `i_squared`, `q` and `p` (DerSimonian and Laird 1986); `mean`, `low` and
  `high` (Hartung and Knapp, but never narrower than the usual t interval); and for a new site,
  `prediction_low` and `prediction_high` (Higgins et al. 2009). AUROC and accuracy are pooled as logits,
  which `scale` says. A site whose score is undefined or perfect is not pooled.
- `refit`: the `rows` of the delivered model, and the `rows_judged_fit`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import chdtrc, expit, logit, stdtrit

from fedmerit.core.errors import Notice, listed
from fedmerit.models.registry import family_of
from fedmerit.models.training.records import Plan, Record, left_out_of, of_kind
from fedmerit.validation.records import Calibration, External, Figures, FurtherRound
from fedmerit.validation.statistics import SHARES, Z, wilson

# Each rate of the threshold table: the rows that are right, and those that are wrong.
RATES = {
    "sensitivity": ("true_positives", "false_negatives"),
    "specificity": ("true_negatives", "false_positives"),
    "ppv": ("true_positives", "false_positives"),
    "npv": ("true_negatives", "false_negatives"),
}
_GROUPS, _ROWS_A_GROUP = 10, 30
# A line of the threshold table is left out if merged bins could move this much of one of its margins.
_MOST_MOVED = 0.1
# Miscalibration is clear if the whole 95% interval lies beyond these. The shift is in log odds, or in
# standard deviations of a numeric label.
_SLOPES, _SHIFT = (0.9, 1.1), 0.1
_MOSTLY_BETWEEN_SITES, _SIGNIFICANT = 0.75, 0.05


def last_refit(records: Sequence[Record]) -> FurtherRound | None:
    rounds = of_kind(records, FurtherRound)
    return next((own for own in rounds if own.stage == "refit" and own.is_last), None)


def predicted(task: str | None) -> str:
    """The word for what a model of that task gives."""
    words = {"binary": "risk", "survival": "risk", "multiclass": "confidence"}
    return words.get(task or "", "prediction")


def add_validation(results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
    notices: list[Notice] = []
    if plan.model:
        results["model"]["name"] = plan.model
        if "mitigation" in results:
            results["mitigation"]["before"]["model"]["name"] = plan.model
    if plan.settings.get("threshold") is not None:
        results["model"]["threshold"] = plan.settings["threshold"]
    for record in records:
        if isinstance(record, Calibration):
            notices += _add_calibration(results, plan, record)
        elif isinstance(record, External):
            notices += _add_external(results, plan, record)
    # A family's own last fit may have had no further rows to take in.
    were_held_out = not plan.folds and any(own.rows_validation for own in plan.sites.values())
    has_more = were_held_out and not plan.settings.get("fair")
    if has_more and (refit := last_refit(records)):
        sites = {s: own for s, own in plan.sites.items() if s not in left_out_of(records)}
        notices += _add_refit(results, plan.model_copy(update={"sites": sites}), refit)
    results["warnings"] += [notice.model_dump() for notice in notices]


def _add_calibration(results: dict[str, Any], plan: Plan, record: Calibration) -> Iterator[Notice]:
    if record.absent:
        detail = f"Calibration was not measured: {record.absent}."
        yield Notice(kind="no-calibration", detail=detail, caution=False)
        return
    results["calibration"] = found = calibration_figures(record, plan.task)
    found["rows"], found["sites"] = record.rows, {s: _counted(f) for s, f in record.sites.items()}
    if record.time:
        found["time"] = record.time
    if plan.task == "binary":
        # Sites too small for any bin are in none.
        whole = sum(own[0] for own in record.bins) >= (1 - _MOST_MOVED) * record.rows
        results["thresholds"] = list(threshold_lines(record)) if whole else []
    # A numeric label's edges are a quarter of its deviation apart.
    unit = 1.0 if plan.classes else 4 * (record.edges[1] - record.edges[0])
    if not (faults := calibration_faults(found, plan.task, unit)):
        return
    remedy = "Train for more --rounds, or try --model glm."
    if "mitigation" in results:
        remedy = "A mitigation moves scores on purpose."
    elif results["validation"] == "coordinator":
        remedy = "The validation file may differ from the sites' rows."
    elif found["slope"] is not None and found["slope"] < _SLOPES[0]:
        remedy = "It may be overfitted: use fewer columns, or a simpler or penalised model."
    elif not family_of(results).by_sgd:
        remedy = "Check whether the model's form suits the data."
    detail = (
        f"The model is miscalibrated: {', and '.join(faults)}. Do not take its scores at face value. "
        f"{remedy}"
    )
    yield Notice(kind="miscalibrated", detail=detail)


def _counted(figures: Figures) -> dict[str, Any]:
    return {**figures, "rows": round(figures["rows"] or 0)}


def calibration_figures(record: Calibration, task: str | None) -> dict[str, Any]:
    """The curve joins neighbouring bins into up to ten groups of about equal size."""
    bins = np.array(record.bins)
    bins = bins[bins[:, 0] > 0]
    total, rows = bins[:, 0].sum(), bins[:, 0]
    places = (rows.cumsum() - rows / 2) * min(_GROUPS, max(2, total // _ROWS_A_GROUP)) // total
    # A numeric label's edges lie evenly about its mean.
    centre = float(np.mean(record.edges)) if task == "regression" else 0.0
    curve = [_point(bins[places == place].sum(axis=0), task, centre) for place in np.unique(places)]
    classes = {"classes": record.classes} if record.classes else {}
    return {**record.overall, "curve": curve, **classes}


def _point(group: np.ndarray, task: str | None, centre: float) -> dict[str, float]:
    rows, predictions, observed, squares, _ = group.tolist()
    mean = observed / rows
    if task in ("binary", "multiclass"):
        low, high = wilson(observed, rows)
    else:
        reach = Z * math.sqrt(max(0, squares / rows - (mean - centre) ** 2) / max(1, rows - 1))
        low, high = mean - reach, mean + reach
        low = max(0, low) if task == "survival" else low
    found = {"predicted": predictions / rows, "observed": mean, "low": low, "high": high}
    return {"rows": round(rows), **found}


def threshold_lines(record: Calibration) -> Iterator[dict[str, Any]]:
    """Net benefit is that of Vickers and Elkin 2006."""
    counts = np.round(record.bins).astype(int)
    rows, cases = int(counts[:, 0].sum()), int(counts[:, 2].sum())
    for place, threshold in enumerate(record.edges):
        flagged, caught = (int(counts[place + 1 :, column].sum()) for column in (0, 2))
        moved, odds = int(counts[place, 4]), threshold / (1 - threshold)
        if moved > _MOST_MOVED * min(flagged, rows - flagged, cases, rows - cases):
            continue
        line: dict[str, Any] = {
            "threshold": threshold,
            "true_positives": caught,
            "false_positives": flagged - caught,
            "false_negatives": cases - caught,
            "true_negatives": rows - flagged - cases + caught,
        }
        for name, (right, wrong) in RATES.items():
            whole = line[right] + line[wrong]
            line[name] = line[right] / whole if whole else None
        yield line | {
            "net_benefit": (caught - odds * (flagged - caught)) / rows,
            "net_benefit_all": (cases - odds * (rows - cases)) / rows,
            "rows_uncertain": moved,
        }


def calibration_faults(found: Mapping[str, Any], task: str | None, unit: float) -> list[str]:
    """Those that are clear, in words."""
    faults, slope, intercept = [], found["slope"], found.get("intercept")
    if intercept is not None and abs(intercept) - Z * (found["intercept_se"] or 0) > _SHIFT * unit:
        faults.append(
            f"its mean {predicted(task)} is {found['mean_predicted']:.4g} where "
            f"{found['mean_observed']:.4g} is observed"
        )
    if slope is not None:
        reach = Z * (found["slope_se"] or math.inf)
        if slope + reach < _SLOPES[0] or slope - reach > _SLOPES[1]:
            faults.append(
                f"its predictions are too {'extreme' if slope < 1 else 'timid'} "
                f"(calibration slope {slope:.2f}, where 1 is right)"
            )
    return faults


def _add_external(results: dict[str, Any], plan: Plan, record: External) -> Iterator[Notice]:
    sites, on_logits = dict[str, dict[str, Any]](), plan.utility in SHARES
    for site, own in record.sites.items():
        sites[site] = found = {
            f"calibration_{name}" if name.startswith(("slope", "intercept")) else name: value
            for name, value in _counted(own).items()
        }
        found["utility"] = own["utility"] and plan.sign * own["utility"]
    results["external"], results["heterogeneity"] = sites, {}
    for name, bounded in (("utility", on_logits), ("calibration_slope", False)):
        back, usable = expit if bounded else float, []
        for found in sites.values():
            value, error = found[name], found[f"{name}_se"]
            found[f"{name}_low"] = found[f"{name}_high"] = None
            if value is None or not error or (bounded and not 0 < value < 1):
                continue
            if bounded:
                value, error = logit(value), error / (value * (1 - value))
            usable.append((value, error))
            found[f"{name}_low"] = float(back(value - Z * error))
            found[f"{name}_high"] = float(back(value + Z * error))
        if len(usable) > 1:
            estimates, errors = np.transpose(usable)
            scale = {"scale": "logit" if bounded else "identity"}
            results["heterogeneity"][name] = {**pool(estimates, errors, back), **scale}
    if missing := [site for site in plan.sites if sites.get(site, {}).get("utility") is None]:
        detail = (
            f"There is no external score for {listed(missing, 6)}: the site left, or its rows are too few "
            "or too alike in their label."
        )
        yield Notice(kind="no-external-score", detail=detail, caution=False)
    spread = results["heterogeneity"].get("utility", {})
    if spread.get("prediction_low") is not None and (
        spread["i_squared"] > _MOSTLY_BETWEEN_SITES and spread["p"] < _SIGNIFICANT
    ):
        detail = (
            f"The model travels unevenly: at a new site like these, its score could be anywhere from "
            f"{spread['prediction_low']:.3f} to {spread['prediction_high']:.3f}. Validate it there first."
        )
        yield Notice(kind="heterogeneous", detail=detail)


def pool(
    estimates: np.ndarray, errors: np.ndarray, back: Callable[[float], float] = float
) -> Figures:
    """Random-effects meta-analysis of two or more estimates (DerSimonian and Laird 1986).

        Q = sum w (y - mean_w y)^2,  w = 1 / se^2
        tau^2 = (Q - (k - 1)) / (sum w - sum w^2 / sum w),   I^2 = (Q - (k - 1)) / Q

    The prediction interval is that of Higgins, Thompson and Spiegelhalter 2009. `back` returns the mean and
    the intervals to the original scale.
    """
    count, weights = len(estimates), errors**-2.0
    q = weights @ (estimates - np.average(estimates, weights=weights)) ** 2
    excess = max(0.0, q - (count - 1))
    tau_squared = excess / (weights.sum() - weights @ weights / weights.sum())
    weights = 1 / (errors**2 + tau_squared)
    mean, variance = np.average(estimates, weights=weights), 1 / weights.sum()
    # Hartung and Knapp's interval, never narrower than their t with the usual error (Knapp and
    # Hartung 2003): with few sites the normal one is far too narrow.
    inflation = max(1.0, weights @ (estimates - mean) ** 2 / (count - 1))
    reach = stdtrit(count - 1, 0.975) * np.sqrt(inflation * variance)
    spread = stdtrit(count - 2, 0.975) * np.sqrt(tau_squared + variance) if count > 2 else None
    return {
        "sites": count,
        "mean": float(back(mean)),
        "low": float(back(mean - reach)),
        "high": float(back(mean + reach)),
        "tau_squared": float(tau_squared),
        "i_squared": float(excess / q) if excess else 0.0,
        "q": float(q),
        "p": float(chdtrc(count - 1, q)),
        "prediction_low": None if spread is None else float(back(mean - spread)),
        "prediction_high": None if spread is None else float(back(mean + spread)),
    }


def _add_refit(results: dict[str, Any], plan: Plan, last: FurtherRound) -> Iterator[Notice]:
    stayed = [rows for site, rows in plan.sites.items() if site not in last.lost]
    results["refit"] = found = {
        "rows": sum(rows.rows_train + rows.rows_validation for rows in stayed),
        "rows_judged_fit": sum(rows.rows_train for rows in plan.sites.values()),
        "rounds": last.number,
        "lost": list(last.lost),
    }
    detail = (
        f"The delivered model was refitted on all {found['rows']:,} rows. Every score belongs to the "
        f"earlier fit, on {found['rows_judged_fit']:,} of them."
    )
    if last.lost:
        detail += f" The refit ended without {listed(last.lost)}."
    yield Notice(kind="refit", detail=detail, caution=bool(last.lost))
