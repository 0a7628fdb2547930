"""The trees' compiled loops, against the same steps written plainly."""

import math

import numpy as np
import polars as pl
import pytest
from helpers import table
from scipy.special import expit, softmax

import fedmerit
from fedmerit.federation.disclosure import run_ends
from fedmerit.models.trees import binned_rows, kernels
from fedmerit.models.trees.histograms import _unpack
from fedmerit.models.trees.layout import COLUMN, HEAD, MISSING_LEFT, RULE, WORD
from fedmerit.models.trees.protection import protect
from fedmerit.models.trees.replies import are_possible, fewest_rows


def rounded(values):
    return np.rint(values * 2**20) / 2**20


def nodes_of(block, tree, levels):
    own, nodes = block._table, np.zeros(len(block._table.targets), int)
    splits, rows = block._model.splits(tree), np.arange(len(nodes))
    for _ in range(levels):
        split = splits[nodes]
        column = split[:, COLUMN].astype(int).clip(0)
        code = own.by_column[column, rows].astype(int)
        value, is_set = own.lowest[own.starts[column] + code], column >= own.numbers
        word = np.where(is_set, split[rows, RULE + is_set * code // WORD], 0).astype(int)
        left = np.where(np.isnan(value), split[:, MISSING_LEFT] > 0, value < split[:, RULE])
        left = np.where(is_set, word >> code % WORD & 1, left) | (split[:, COLUMN] < 0)
        nodes = 2 * nodes + 2 - left
    return nodes


def summed_plainly(block, request, trees):
    """Of a request for one model, which has these finished trees."""
    own, model, fitted = block._table, block._model, len(block._table.by_row)
    margins = np.tile(model.base, (len(own.targets), 1))
    for step in trees:
        for output, tree in enumerate(step):
            margins[:, output] += tree[-3 * model.leaves + 1 :][nodes_of(block, tree, model.depth)]
    targets, weights = own.targets[:, None], own.weights if len(own.weights) else np.ones(fitted)
    if model.outputs > 1:
        chances = softmax(margins, axis=1)
        slopes = chances - (targets == np.arange(model.outputs)), 2 * chances * (1 - chances)
    elif own.has_classes:
        slopes = expit(margins) - targets, expit(margins) * expit(-margins)
    else:
        slopes = margins - targets, np.ones_like(margins)
    cells, tallies = np.zeros((len(request.wanted), len(own.lowest), 3)), []
    for found, (_, output, node) in zip(cells, request.wanted, strict=True):
        inside = nodes_of(block, request.growing[0, output], request.level)[:fitted] == node
        g, h = (rounded(slope[:fitted, output][inside]) for slope in slopes)
        for codes, start in zip(own.by_column[:, :fitted], own.starts, strict=False):
            np.add.at(found, start + codes[inside], np.column_stack([g, h, weights[inside]]))
        tallies += [
            rounded(g**2).sum(),
            rounded((g**2) ** 2).sum(),
            weights[inside] @ (1.0 * (g < 0)),
        ]
    return np.append(cells, tallies)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_histograms_are_plain_sums_in_whatever_order_they_are_asked(task, monkeypatch):
    """With people's weights, missing values, and a column of more bins than a byte can number."""
    asked, random, sums = [], np.random.default_rng(0), binned_rows._Block.sums
    monkeypatch.setattr(binned_rows._Block, "sums", lambda *own: asked.append(own) or sums(*own))
    extra = {f"x{n}": random.normal(size=3000).round(n) for n in range(3)}
    extra |= {f"k{n}": random.integers(60, size=3000).astype(str) + np.str_("k") for n in range(5)}
    extra |= {
        "fine": pl.Series(np.where(extra["x0"] > 0, np.nan, random.random(3000))).fill_nan(None)
    }
    frame = table(3000, 0, task).with_columns(**extra)
    options = {"set": ["trees=3", "depth=5", "bins=400", "category-cost=0"], "min_count": 1}
    if task != "multiclass":
        frame, options["person"] = frame.with_columns(id=random.integers(4000, size=3000)), "id"
    options |= {"label": "outcome", "model": "trees", "measure": "none", "skip_pooled": True}
    fedmerit.run({"a": frame[:2500], "b": frame[2500:]}, **options)
    block = max((own for own, _ in asked), key=lambda own: len(own._table.targets))
    requests = [request for own, request in asked if own is block]
    requests = [own for own in requests if own.models[0, 0] == requests[0].models[0, 0]]
    roots = [own for own in requests if not own.level]
    trees, counts = np.concatenate([own.trees[0] for own in roots]), [r.models[0, 2] for r in roots]
    assert len(trees) == 3 and len(block._table.wide) and block._table.by_row.shape[1] > 1
    for place in [*range(len(requests)), *random.permutation(len(requests))]:
        request = requests[place]
        finished = trees[: counts.index(request.models[0, 2])]
        whole = request.model_copy(update={"trees": finished[None], "is_whole": True})
        expected = summed_plainly(block, request, finished)
        np.testing.assert_allclose(sums(block, whole)[HEAD:], expected, rtol=0, atol=1e-9)


def test_a_full_block_keeps_its_count_and_its_hessians_apart():
    rows, cells = binned_rows.BLOCK_ROWS - 1, np.zeros(3)
    hessians = np.append(np.ones(rows - 1), 1 - 2.0**-20)
    _unpack(cells, np.array([0, sum(hessians + binned_rows.BLOCK_ROWS), 0, 0, 0, 0]), False)
    assert cells.tolist() == [0, rows - 2.0**-20, rows]


def test_the_exponential_is_that_of_the_library():
    values = np.append(np.random.default_rng(0).normal(0, 20, 2000), [0, -700, 700, 1e-300])
    found = [kernels.exponential(value) for value in values]
    np.testing.assert_allclose(found, [math.exp(value) for value in values], rtol=2.3e-16)


def test_runs_are_the_same_compiled():
    values = np.sort(np.random.default_rng(0).exponential(size=30_000).round(3))
    given = values, np.arange(len(values) + 1.0), 5.0
    np.testing.assert_array_equal(kernels.run_ends(*given), run_ends(*given))


@pytest.mark.parametrize(
    ("counts", "kept"),
    [
        ([9, 0, 5, 0, 5, 4], [0, 2, 4]),
        ([1, 1, 3, 2, 3, 0], [2, 4]),
        ([2, 0, 3, 1, 4, 1], [2, 4]),
        ([5, 0, 1, 0, 0, 9], [0, 5]),
        ([1, 1, 1, 1, 0, 9], [5]),
    ],
)
def test_small_bins_join_at_their_middle_row_and_missing_values_stand_alone(counts, kept):
    cells = np.column_stack([counts, counts, counts]).astype(float)
    sums, tallies = np.append([0, 4, 1, 30, 2], cells), np.array([10.0, 10, 0])
    protect(sums, tallies, 1, np.array([0, 6]), 1, False, 5.0, np.uint64(1))
    assert sums[:HEAD].tolist() == [0, 0, 0, 30, 2]
    assert np.flatnonzero(sums[HEAD:].reshape(-1, 3).any(axis=1)).tolist() == kept
    assert fewest_rows(sums[HEAD:]) >= 5


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -1e-9, 0, 0.5])
def test_a_reply_is_checked_in_every_place(value):
    for place in range(HEAD + 3 * 11):
        sums = np.full(HEAD + 3 * 11, 7.0)
        sums[place], rows = value, sums[HEAD + 2 :: 3]
        is_gradient = place >= HEAD and (place - HEAD) % 3 == 0
        assert are_possible(sums, 1) == (np.isfinite(value) and (value >= 0 or is_gradient))
        assert fewest_rows(sums[HEAD:]) == rows[rows > 0].min()
    assert fewest_rows(np.zeros(6)) == np.inf
