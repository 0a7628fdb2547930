"""`Learner.score` for every site of a crowd at once."""

from collections.abc import Sequence

import numpy as np

from fedmerit.data.scoring.tasks import TASKS, Classification, Metric, Task, judged_by
from fedmerit.federation.messages import Scores
from fedmerit.federation.site.crowd import Crowd, Stacked

# The metrics that are a mean over rows, and so have the same kind of errors.
_MEANS = "loss", "accuracy"
_MOST_NUMBERS = 2**23


def scores_of_all(
    crowd: Crowd, models: np.ndarray, metrics: Sequence[Metric], errors_of: Metric | None
) -> list[Scores] | None:
    """None unless all the sites define all that is asked, and it takes little memory."""
    first, stacked = crowd.first, crowd.rows("validation")
    target, task = first.schema.target, TASKS[first.schema.target.task]
    kinds = {(own.metrics, own.groups if errors_of else 0) for own in crowd.learners}
    are_defined = metrics and all({*metrics} <= {*defined} for defined, _ in kinds)
    has_errors = (
        errors_of in _MEANS
        and errors_of in metrics
        and {n for _, n in kinds} == {first.groups} - {0}
    )
    each = max(target.outputs, stacked.sizes.max() if "auroc" in metrics else 1)
    is_small = len(models) * stacked.present.size * each <= _MOST_NUMBERS
    if not (are_defined and is_small and (has_errors or not errors_of)):
        return None
    outputs, targets = crowd.predict(stacked, models), stacked.rows.targets
    # A model that overflowed has no score; a rank statistic would hide that.
    is_broken = stacked.sums(~np.isfinite(outputs).all(axis=2).T) > 0
    with np.errstate(all="ignore"):
        judged = {metric: judged_by(metric, outputs, target) for metric in metrics}
        found = [np.where(is_broken, np.nan, _scores(task, m, judged[m], stacked)) for m in metrics]
        errors: Sequence[np.ndarray | None] = [None] * len(crowd.sites)
        if errors_of:
            guesses = np.tile(task.chance_outputs(target), (1, len(targets), 1))
            by_row = [task.by_row(errors_of, own, targets) for own in (judged[errors_of], guesses)]
            errors = list(_errors(np.concatenate(by_row).T, stacked, crowd))
    by_site = zip(zip(*found, strict=True), errors, strict=True)
    return [Scores(metrics=dict(zip(metrics, own, strict=True)), errors=e) for own, e in by_site]


def _scores(task: Task, metric: Metric, outputs: np.ndarray, stacked: Stacked) -> np.ndarray:
    """`[sites, K]`."""
    targets, sizes = stacked.rows.targets, stacked.sizes[:, None]
    if metric == "auroc":
        assert isinstance(task, Classification)
        areas = [_areas(*ranking, stacked) for ranking in task.rankings(outputs, targets)]
        return np.asarray(np.nanmean(areas, axis=0))
    means = stacked.sums(task.by_row(metric, outputs, targets).T) / sizes
    if metric != "r2":
        return np.asarray(means)
    spread = targets - (stacked.sums(targets.astype(float)) / stacked.sizes)[stacked.sets]
    return np.asarray(1 - means / (stacked.sums(np.square(spread))[:, None] / sizes))


def _areas(scores: np.ndarray, positive: np.ndarray, stacked: Stacked) -> np.ndarray:
    """NaN at a site without that class."""
    padded = stacked.padded(scores.T).mT
    pairs = stacked.padded(positive)[:, None, :, None] & stacked.padded(~positive)[:, None, None]
    own, other = padded[..., None], padded[..., None, :]
    halves = ((own > other) & pairs).sum(axis=(2, 3)) + ((own >= other) & pairs).sum(axis=(2, 3))
    return np.asarray(halves / 2 / pairs.sum(axis=(2, 3)))


def _errors(by_row: np.ndarray, stacked: Stacked, crowd: Crowd) -> np.ndarray:
    """`[sites, K, groups]`, as `group_errors` gives them."""
    count, sizes = crowd.first.groups, stacked.sizes[:, None]
    influences = (by_row - (stacked.sums(by_row) / sizes)[stacked.sets]) / sizes[stacked.sets]
    groups = np.concatenate([own.grouping for own in crowd.learners])
    members = stacked.padded(groups[:, None] == np.arange(count))
    return np.asarray(stacked.padded(influences).mT @ members * np.sqrt(count / (count - 1)))
