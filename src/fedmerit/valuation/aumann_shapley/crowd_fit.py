"""The figures of `own_fit` for every site of a crowd at once. Each function gives `[figures, sites]`."""

import numpy as np

from fedmerit.valuation.aumann_shapley.basis import PathPoint
from fedmerit.valuation.aumann_shapley.crowd import ValuedCrowd


def slopes(rows: ValuedCrowd, point: PathPoint, models: np.ndarray, steepest: float) -> np.ndarray:
    """The slope and the bend, each with its error."""
    from scipy.optimize.elementwise import find_root

    outputs = rows.outputs(point, models.reshape(-1, models.shape[2]))
    outputs = outputs.reshape(*rows.weights.shape, *models.shape[:2])
    outputs = np.take_along_axis(outputs, rows.folds(len(models))[..., None, None], 2)[:, :, 0]
    residuals, curvatures = rows.derivatives(outputs, point)
    outputs, sites = _centred(outputs, curvatures), np.arange(len(outputs))
    information, slope = _sum(curvatures * outputs**2), np.zeros(len(sites))

    def gradient(at: np.ndarray, asked: np.ndarray) -> np.ndarray:
        slope[asked] = at
        return _sum(rows.derivatives(slope[:, None, None] * outputs, point)[0] * outputs)[asked]

    is_found = information >= 1e-9
    for end in (-steepest, steepest):
        is_found &= end * gradient(np.array(end), sites) > 0
    if not is_found.any():
        return np.zeros((4, len(sites)))
    ends, close = (-steepest, steepest), {"xatol": 1e-8}
    slope[is_found] = find_root(gradient, ends, args=(sites[is_found],), tolerances=close).x
    variance = np.maximum(information, np.square((residuals * outputs).sum(axis=2)).sum(axis=1))
    with np.errstate(all="ignore"):
        bend = (
            _bends(rows, point, outputs, slope)
            if rows.schema.target.classes
            else _spreads(rows, point)
        )
        return np.where(is_found, [slope, variance**0.5 / information, *bend], 0)


def _spreads(rows: ValuedCrowd, point: PathPoint) -> np.ndarray:
    weights = rows.weights[..., None]
    spread = _sum(weights * _centred(rows.labels(point), weights) ** 2) / _sum(weights)
    return np.array([np.log(spread.clip(1e-9)), (2 / rows.units) ** 0.5])


def _bends(
    rows: ValuedCrowd, point: PathPoint, outputs: np.ndarray, slope: np.ndarray
) -> np.ndarray:
    residuals, curvatures = rows.derivatives(slope[:, None, None] * outputs, point)
    outputs, sizes = _centred(outputs, curvatures), rows.stacked.sizes
    ordered = np.sort(np.where(rows.stacked.present[..., None], np.abs(outputs), np.inf), axis=1)
    middle = np.take_along_axis(ordered, np.c_[(sizes - 1) // 2, sizes // 2][..., None], 1)
    outer = _centred(outputs * (np.abs(outputs) > middle.mean(axis=1, keepdims=True)), curvatures)
    along = _sum(curvatures * outer * outputs) / _sum(curvatures * outputs**2)
    outer -= outputs * along[:, None, None]
    precision = slope**2 * _sum(curvatures * outer**2)
    found = -slope * _sum(residuals * outer) / precision, precision**-0.5
    return np.where(precision < 1e-9, 0, found)


def agreements(
    rows: ValuedCrowd, point: PathPoint, start: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """The agreement, its error and the strength."""
    sums = rows.gradients(point.model_copy(update={"model": np.zeros_like(point.model)}))
    others = start - sums[:, : point.folds]
    whole = others.sum(axis=1)
    among = (_sum(whole**2) - _sum(np.square(others).sum(axis=1))) / (1 - 1 / point.folds)
    along = np.einsum("sgew,sew->sg", sums, whole)
    with np.errstate(all="ignore"):
        unit = among * shares / (1 - shares)
        error = np.linalg.norm(along[:, point.folds :], axis=1) / (1 - shares) ** 0.5
        found = along[:, : point.folds].sum(axis=1) / unit, error / unit, among / (1 - shares) ** 2
    return np.where((shares <= 1 - 1e-9) & (unit > 0), found, 0)


def _sum(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.sum(axis=(1, 2)))


def _centred(outputs: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    totals = curvatures.sum(axis=1, keepdims=True).clip(1e-300)
    return np.asarray(outputs - (curvatures * outputs).sum(axis=1, keepdims=True) / totals)
