"""Asking the holders of held-out rows how well the delivered model is calibrated."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from fedmerit.data.schema import Target
from fedmerit.federation.server import Federation
from fedmerit.ledger.records import Plan
from fedmerit.ledger.validation_records import Calibration, Figures
from fedmerit.models import calibration
from fedmerit.models.cox import POOLED_BASELINE
from fedmerit.models.survival_calibration import checked_time
from fedmerit.models.treatment import Treatment
from fedmerit.protocol import COORDINATOR
from fedmerit.queries import SiteValidation, Statistic
from fedmerit.queries.calibration import CalibrationBins, CalibrationSums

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
        shape = (len(lines), 2, calibration.WIDTH)
        totals.append(federation.total(queries(CalibrationSums, lines=lines, shape=shape)))
        return totals[-1]

    totals: list[np.ndarray] = []
    lines = calibration.estimate(sums_at, calibration.outcome_count(target), bool(target.classes))
    overall, *classes = (
        in_label_units(dict(zip(calibration.ESTIMATE, line, strict=True)), target) for line in lines
    )
    edges = calibration.edges(target)
    bins, sites = (
        federation.total(queries(CalibrationBins, shape=(len(edges) + 1, calibration.BIN_WIDTH))),
        {},
    )
    if not (federation.totals or COORDINATOR in models):
        for site, sums in federation.sums(queries(SiteValidation)).items():
            if sums.any():
                own = own_figures(sums, target)
                sites[site] = {name: own[name] for name in ("rows", *calibration.ESTIMATE)}
    if not target.classes:
        edges, bins = target.mean + target.scale * edges, bins_in_label_units(bins, target)
    return Calibration(
        rows=round(totals[-1][0, 1, calibration.ROWS]),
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
