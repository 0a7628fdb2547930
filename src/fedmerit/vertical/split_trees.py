"""Boosted trees whose splits belong to different parties (Cheng et al. 2021).

A tree is complete: node k of a level has the children 2k and 2k + 1, and where nobody splits, all rows
go left. A party's splits are `[trees, outputs, nodes, 2]`: an input of its own, or -1, and a threshold.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse, special

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema, TaskName
from fedmerit.federation.model import ModelSpec

# Gradients are whole numbers of this unit, so that encrypted sums equal plain ones exactly.
UNIT, _LARGEST = 2.0**-20, 1000
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Candidates:
    """A party's possible splits. Each has a bin, and every row lies in one bin of each column.

    Attributes:
        bins: `[rows, columns]`, numbered through all the columns.
        splits: `[bins, 2]`, the input and the threshold above which a row goes right.
        runs: Each numeric column's bins. A split there sends its own bin and all later ones right.
    """

    bins: np.ndarray
    splits: np.ndarray
    runs: list[slice]

    @classmethod
    def of(cls, rows: Rows, schema: Schema, most: int) -> "Candidates":
        bins, splits, runs = [], list[tuple[float, float]](), []
        for place, values in enumerate(rows.numbers.astype(float).T):
            cuts = _cuts(values, most)
            bins.append(len(splits) + cuts.searchsorted(values))
            runs.append(slice(len(splits), len(splits) + 1 + len(cuts)))
            splits += [(place, cut) for cut in (-np.inf, *cuts)]
        first = schema.numeric_inputs
        for codes, feature in zip(rows.codes.T, schema.categories, strict=True):
            bins.append(len(splits) + codes.astype(int))
            splits += [(first + code, 0.5) for code in range(feature.codes)]
            first += feature.codes
        return cls(np.array(bins, int).reshape(-1, len(rows)).T, np.reshape(splits, (-1, 2)), runs)

    def right_sums(
        self, rows: np.ndarray, nodes: np.ndarray, count: int, *weights: Any
    ) -> np.ndarray:
        """`[weights, nodes, splits]`: over those rows of each node that a split sends right."""
        size, width = len(self.splits), self.bins.shape[1]
        places = (nodes[:, None] * size + self.bins[rows]).ravel()
        sums = [np.bincount(places, np.repeat(own, width), count * size) for own in weights]
        found = np.reshape(sums, (len(weights), count, size))
        for run in self.runs:
            found[..., run] = found[..., run][..., ::-1].cumsum(axis=-1)[..., ::-1]
        return found


def _cuts(values: np.ndarray, most: int) -> np.ndarray:
    """Halfway between neighbouring values, so that rounding moves no row across."""
    distinct = np.unique(values)
    places = np.arange(len(distinct) - 1)
    if len(distinct) > most:
        quantiles = np.quantile(values, np.arange(1, most) / most, method="lower")
        places = np.intersect1d(places, distinct.searchsorted(quantiles))
    return (distinct[places] + distinct[places + 1]) / 2


def gradients(task: TaskName, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`[..., outputs, 2, rows]`: the loss's first and second derivatives, from `[..., rows, outputs]`."""
    if task == "regression":
        first, second = outputs - targets[:, None], np.ones_like(outputs)
    else:
        is_binary, classes = task == "binary", np.arange(outputs.shape[-1])
        chances = special.expit(outputs) if is_binary else special.softmax(outputs, axis=-1)
        first = chances - (targets[:, None] == classes + is_binary)
        second = chances * (1 - chances) * (2 - is_binary)
    both = np.stack([first.clip(-_LARGEST, _LARGEST), second], axis=-1)
    return np.rint(np.moveaxis(both, -3, -1) / UNIT)


def gains(right: np.ndarray, whole: np.ndarray, penalty: float) -> np.ndarray:
    """`[nodes, splits]`, from sums of both derivatives on the first axis (Chen and Guestrin 2016)."""

    def score(sums: np.ndarray) -> np.ndarray:
        return (sums[0] * UNIT) ** 2 / (sums[1] * UNIT + penalty + UNIT)

    return score(right) + score(whole[..., None] - right) - score(whole)[:, None]


def dense(inputs: Any) -> np.ndarray:
    return inputs.toarray() if sparse.issparse(inputs) else inputs


def party_part(inputs: Any, splits: np.ndarray) -> np.ndarray:
    """Of a finished model: for each row and node, a bit for whether this party's split sends it right."""
    columns, thresholds = splits.reshape(-1, 2).T
    own, parts = np.flatnonzero(columns >= 0), []
    for start in range(0, inputs.shape[0], _ROWS_AT_ONCE):
        values = inputs[start : start + _ROWS_AT_ONCE][:, columns[own].astype(int)]
        bits = np.zeros((values.shape[0], len(columns)), bool)
        bits[:, own] = dense(values) > thresholds[own]
        parts.append(np.packbits(bits, axis=1))
    return np.concatenate(parts)


def combined(spec: ModelSpec, tensors: Mapping[str, np.ndarray], bits: np.ndarray) -> np.ndarray:
    """`[rows, outputs]`, from the sum of the parties' parts. Leaves are `[trees, outputs, leaves]`."""
    leaves, bias, parts = tensors["leaves"], tensors["bias.0"], []
    trees, classes, count = leaves.shape
    each = np.arange(trees * classes)
    for start in range(0, len(bits), _ROWS_AT_ONCE):
        right = np.unpackbits(bits[start : start + _ROWS_AT_ONCE], axis=1)
        nodes = np.zeros((len(right), len(each)), int)
        for level in range(spec.depth):
            places = each * (count - 1) + 2**level - 1 + nodes
            nodes = 2 * nodes + np.take_along_axis(right, places, axis=1)
        values = leaves.reshape(-1, count)[each, nodes]
        parts.append(bias + values.reshape(len(right), trees, classes).sum(axis=1))
    return np.concatenate(parts)
