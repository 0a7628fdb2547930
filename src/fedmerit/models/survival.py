"""The risk of the event by a horizon, from a survival model's outputs and its stored baseline hazards."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.text import Data
from fedmerit.data.schema import FollowUp, Target
from fedmerit.data.scoring.tasks import TASKS, log_probabilities

# In model.safetensors: cumulative hazards on the grid where the output is zero, NaN where not reported.
POOLED_BASELINE, SITE_BASELINES = "baseline.pooled", "baseline.sites"
PROBABILITY = "probability_"
_UNCERTAIN = np.finfo(float).tiny, np.nextafter(1, 0)


def require_survival(target: Target, horizon: float | None) -> None:
    if horizon is not None and target.time is None:
        raise InputError("--horizon applies to a run with --time only. Remove it.")


def checked_time(follow_up: FollowUp) -> float:
    """That of calibration: the horizon, or else the middle of the grid. No request can move it."""
    return follow_up.horizon or follow_up.grid[(len(follow_up.grid) - 1) // 2]


def stored_hazards(
    follow_up: FollowUp, tensors: Mapping[str, np.ndarray], site: str | None
) -> dict[float, float]:
    """The baseline's cumulative hazard, at the times of the grid at which it is known."""
    stored = tensors[POOLED_BASELINE]
    if site is not None:
        stored = tensors[SITE_BASELINES][follow_up.strata.index(site)]
    pairs = zip(follow_up.grid, stored.tolist(), strict=True)
    return {time: hazard for time, hazard in pairs if np.isfinite(hazard)}


def baseline_hazard(
    follow_up: FollowUp, tensors: Mapping[str, np.ndarray], site: str | None, horizon: float | None
) -> tuple[float, list[str]]:
    """The cumulative hazard of a row whose output is zero, and warnings."""
    whose = f"The baseline hazard of {quoted(site)}" if site else "The pooled baseline hazard"
    if not (stored := stored_hazards(follow_up, tensors, site)):
        raise InputError(
            f"{whose} is not stored: too few events stand behind it. Run again with a lower --min-count."
            if site is None
            else f"{whose} is not stored: the site left, had too few events, or was hidden by "
            "--secure-aggregation. Leave out --site to use the pooled one."
        )
    times, hazards = np.array([(0, 0), *stored.items()]).T
    unit = "days" if follow_up.start else f"the units of {quoted(follow_up.name)}"
    span = f"a time above 0 and up to {times[-1]:g}, in {unit}"
    if horizon is None:
        raise InputError(f"This model predicts the risk by a given time. Give --horizon: {span}.")
    if isinstance(horizon, bool) or not isinstance(horizon, int | float | np.number):
        raise InputError(f"--horizon takes one number: {span}.")
    if not 0 < horizon <= times[-1]:
        pooled = ", or leave out --site" if site is not None and horizon > 0 else ""
        raise InputError(f"{whose} is not known at {horizon:g}. Give --horizon {span}{pooled}.")
    doubts, hazard = [], float(np.interp(horizon, times, hazards))
    if times[after := times.searchsorted(horizon)] != horizon:
        doubts.append(f"{whose} is interpolated between {times[after - 1]:g} and {times[after]:g}.")
        if horizon not in follow_up.grid:
            doubts[-1] += f" A run with --horizon {horizon:g} asks the sites for it."
    if not hazard:
        doubts.append(f"{whose} has no event by {horizon:g}, so every risk is zero.")
    return hazard, doubts


def predictions(outputs: np.ndarray, target: Target) -> pl.DataFrame:
    """Of two classes, `score` already gives both probabilities."""
    columns = TASKS[target.task].predictions(outputs, target)
    if target.task == "multiclass":
        names = (PROBABILITY + group.name for group in target.classes)
        columns |= dict(zip(names, np.exp(log_probabilities(outputs)).T, strict=True))
    if target.classes and outputs.dtype == np.float64:
        # A finite output is never certain, though its probability can round to that.
        is_finite = np.isfinite(outputs).all(axis=1)
        for name in columns.keys() - {"prediction"}:
            columns[name] = np.where(is_finite, columns[name].clip(*_UNCERTAIN), columns[name])
    return pl.DataFrame(columns)


def moment(column: str, start: str | None, time: float) -> str:
    """With a `start`, the column holds dates, and times are days."""
    return f"{'day' if start else quoted(column)} {time:g}"


def moment_in(results: Data, time: float) -> str:
    return moment(results["survival"]["time"], results["settings"].get("start"), time)
