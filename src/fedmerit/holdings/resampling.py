"""How much a score would vary over other samples of a site's validation rows.

Each row's influence on the score is summed within a few random groups: a jackknife over groups
that needs no second pass. Only those sums leave the site.
"""

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import TaskName
from fedmerit.models.tasks import TASKS
from fedmerit.protocol import Metric

_MOST_GROUPS, _SMALLEST_GROUP = 24, 5


def count_groups(task: TaskName, targets: np.ndarray, min_count: int) -> int:
    groups = min(_MOST_GROUPS, len(targets) // max(_SMALLEST_GROUP, min_count))
    # The groups set the degrees of freedom, and a few cases among many rows give only a few.
    if task == "survival":
        groups = min(groups, int(np.count_nonzero(targets)))
    elif TASKS[task].has_classes and len(counts := np.unique(targets, return_counts=True)[1]) > 1:
        groups = min(groups, int(counts.sum() - counts.max()))
    return groups if groups > 1 else 0


def deal_groups(
    task: TaskName, rows: Rows, min_count: int, random: np.random.Generator
) -> tuple[int, np.ndarray]:
    """How many groups there are, and each row's. A person's rows are not independent, and share one."""
    groups, units, which = (
        count_groups(task, rows.targets, min_count),
        len(rows),
        np.arange(len(rows)),
    )
    if rows.persons is not None and len(rows):
        _, first, which = np.unique(rows.persons, return_index=True, return_inverse=True)
        groups = min(groups, len(first) // max(_SMALLEST_GROUP, min_count))
        labels, counts = np.unique(rows.targets, return_counts=True)
        if TASKS[task].has_classes and len(labels) > 1:
            plentiful = 0 if task == "survival" else labels[counts.argmax()]
            groups = min(groups, len(np.unique(which[rows.targets != plentiful])))
        groups, units = groups * (groups > 1), len(first)
    return groups, (random.permutation(units) % max(1, groups))[which]


def group_errors(
    metric: Metric, task: TaskName, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """`[K, groups]`. The squares along a row add up to the variance of that model's score."""
    count, influences = groups.max() + 1, TASKS[task].influences(metric, outputs, targets)
    places = count * np.arange(len(outputs))[:, None] + groups
    sums = np.bincount(places.ravel(), influences.ravel()).reshape(len(outputs), count)
    return sums * np.sqrt(count / (count - 1))
