"""A site's random choices among its rows: which to hold out, their folds, batches and groups.

The groups tell how much a score would vary over other samples. Each row's influence on the score is
summed within its group: a jackknife that needs no second pass. Only those sums leave the site.
"""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedmerit.core.files import write_atomically
from fedmerit.core.randomness import mixed
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import TaskName
from fedmerit.data.scoring.tasks import TASKS, Metric
from fedmerit.federation.disclosure import owners_of, people_in

_MOST_GROUPS, _SMALLEST_GROUP = 24, 5


def own_key(folder: Path) -> bytes:
    """A real site's lasting secret, for noise that must not average out when a request is repeated."""
    if not (path := folder / "noise.key").exists():
        write_atomically(path, secrets.token_bytes(32))
    return path.read_bytes()


def secret_of(rows: Rows) -> bytes:
    """A key that only whoever has all these rows can know, the same in a simulation as at a real site."""
    digest = hashlib.sha256(b"fedmerit disclosure")
    for array in (rows.numbers, rows.codes, rows.targets):
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def hold_out(
    targets: np.ndarray, by_class: bool, share: float, random: np.random.Generator
) -> np.ndarray:
    """Which rows are for validation: `share` of them, spread evenly over the label's values."""
    count = len(targets) if share == 1 else min(round(share * len(targets)), len(targets) - 1)
    shuffled = random.permutation(len(targets))
    ordered = shuffled[np.argsort(targets[shuffled], stable=True)]
    # Even steps through the sorted labels give each class its share, to within one row.
    offset = 0.5 if by_class else random.random()
    chosen = np.zeros(len(targets), bool)
    chosen[ordered[((np.arange(count) + offset) * len(targets) / max(count, 1)).astype(int)]] = True
    return chosen


def deal_folds(targets: np.ndarray, folds: int, random: np.random.Generator) -> np.ndarray:
    """Each row's fold. Dealing in the order of the labels gives every fold its share of each."""
    shuffled = random.permutation(len(targets))
    ordered = shuffled[np.argsort(targets[shuffled], stable=True)]
    hands = random.permuted(np.tile(np.arange(folds), (-(-len(targets) // folds), 1)), axis=1)
    dealt = np.empty(len(targets), int)
    dealt[ordered] = hands.ravel()[: len(targets)]
    return dealt


def hold_out_people(
    rows: Rows, by_class: bool, share: float, common: np.random.Generator
) -> np.ndarray:
    """Which rows are for validation: all those of `share` of the people."""
    places = _places(rows, by_class, common, 0.5)
    # Someone must be left to train on.
    return places < (share if share == 1 else min(share, places.max()))


def deal_people(
    rows: Rows, by_class: bool, folds: int, common: np.random.Generator, own: np.random.Generator
) -> np.ndarray:
    """Each row's fold, which is that of its person."""
    return (_places(rows, by_class, common, own.random()) * folds).astype(int)


def _places(rows: Rows, by_class: bool, common: np.random.Generator, offset: float) -> np.ndarray:
    """For each row, its person's place from 0 to 1. The people of each class are evenly spaced.

    All sites order people alike, so someone whom two sites hold has nearly the same place at both.
    """
    assert rows.persons is not None
    people, which = np.unique(mixed(rows.persons, int(common.integers(2**62))), return_inverse=True)
    strata = np.zeros(len(people), int)
    if by_class:
        # A person goes by the rarest class among their rows.
        _, classes, counts = np.unique(rows.targets, return_inverse=True, return_counts=True)
        np.maximum.at(strata, which, np.argsort(np.argsort(-counts, stable=True))[classes])
    places = np.empty(len(people))
    for stratum in np.unique(strata):
        count = np.count_nonzero(strata == stratum)
        places[strata == stratum] = (np.arange(count) + offset) / count
    return places[which]


def batches(rows: int, batch_size: int, epochs: int, random: np.random.Generator) -> np.ndarray:
    """Row indices for each step. Each epoch uses every row once; -1 pads its last batch."""
    # A huge batch size means "all rows"; a power of two lets similar sites share a compilation.
    batch_size = min(batch_size, max(64, 1 << (rows - 1).bit_length()))
    padding = np.full(-rows % batch_size, -1)
    orders = [part for _ in range(epochs) for part in (random.permutation(rows), padding)]
    return np.concatenate(orders).reshape(-1, batch_size)


def count_groups(
    task: TaskName, targets: np.ndarray, min_count: int, persons: np.ndarray | None = None
) -> int:
    everyone = people_in(np.ones(len(targets), bool), persons)
    groups = min(_MOST_GROUPS, everyone // max(_SMALLEST_GROUP, min_count))
    # The groups set the degrees of freedom, and a few cases among many rows give only a few.
    if task == "survival":
        groups = min(groups, people_in(targets != 0, persons))
    elif TASKS[task].has_classes and len((found := np.unique_counts(targets)).values) > 1:
        groups = min(groups, people_in(targets != found.values[found.counts.argmax()], persons))
    return groups if groups > 1 else 0


def deal_groups(
    task: TaskName, rows: Rows, min_count: int, random: Callable[[], np.random.Generator]
) -> tuple[int, np.ndarray]:
    """How many groups there are, and each row's. A person's rows share one, and so do copies."""
    rows = rows if rows.kin is None else replace(rows, persons=rows.kin)
    groups = count_groups(task, rows.targets, min_count, rows.persons)
    if not groups:
        return 0, np.zeros(len(rows), int)
    dealt = random().permutation(rows.people or len(rows)) % groups
    return groups, dealt if rows.persons is None else dealt[owners_of(rows.persons)]


def group_errors(
    metric: Metric, task: TaskName, outputs: np.ndarray, targets: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """`[K, groups]`. The squares along a row add up to the variance of that model's score."""
    count, influences = groups.max() + 1, TASKS[task].influences(metric, outputs, targets)
    places = count * np.arange(len(outputs))[:, None] + groups
    sums = np.bincount(places.ravel(), influences.ravel()).reshape(len(outputs), count)
    return sums * np.sqrt(count / (count - 1))
