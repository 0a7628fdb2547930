"""A sum of trees as a flat vector: how many trees there are, the base outputs, then the trees."""

from collections.abc import Callable
from threading import Lock

import numpy as np

from fedmerit.data.encoding import Rows, missing_numbers
from fedmerit.data.schema import Schema
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.trees.layout import COLUMN, MISSING_LEFT, NO_SPLIT, RULE, WORD, standardised

_CELLS_A_STEP, _STEPS_A_LEVEL = 8_000, 3
_KEPT_BYTES = 2**28


class Trees(Model):
    """There is a tree for each output in each of up to `most` steps of boosting."""

    dtype = np.float64

    def __init__(self, spec: ModelSpec, schema: Schema) -> None:
        self.schema, self.most, self.outputs = schema, spec.trees, schema.target.outputs
        self.depth, self.leaves = spec.depth, 1 << spec.depth
        self.codes = max((category.codes for category in schema.categories), default=0)
        self.fields = RULE + max(1, -(-self.codes // WORD))
        self.width = (self.leaves - 1) * self.fields + 2 * self.leaves
        self.base = TASKS[schema.target.task].chance_outputs(schema.target).astype(float)
        self.size = 1 + self.outputs * (1 + self.most * self.width)
        self.scales = np.array([(n.mean, n.scale) for n in schema.numbers]).reshape(-1, 2)

    def initial(self) -> np.ndarray:
        return self.packed(self.blank(0))

    def blank(self, *shape: int) -> np.ndarray:
        """`[*shape, outputs, width]` trees that add nothing."""
        trees = np.zeros((*shape, self.outputs, self.width))
        self.splits(trees)[..., COLUMN] = NO_SPLIT
        return trees

    def splits(self, trees: np.ndarray) -> np.ndarray:
        """A view, `[..., nodes, fields]`."""
        shape = *trees.shape[:-1], self.leaves - 1, self.fields
        return trees[..., : -2 * self.leaves].reshape(shape)

    def packed(self, trees: np.ndarray) -> np.ndarray:
        """The vector of `[count, outputs, width]` trees."""
        vector, start = np.zeros(self.size), 1 + self.outputs
        vector[0], vector[1:start] = len(trees), self.base
        vector[start : start + trees.size] = trees.ravel()
        return vector

    def unpacked(self, vector: np.ndarray) -> np.ndarray:
        trees = vector[1 + self.outputs :].reshape(self.most, self.outputs, self.width)
        return trees[: int(vector[0])]

    def step_cost(self, rows: int) -> float:
        cells = rows * len(self.schema.features)
        return self.outputs * self.depth * (_STEPS_A_LEVEL + cells / _CELLS_A_STEP / 2)

    def predictor(self, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        return _Predictor(self, rows)

    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        trees = self.unpacked(vector)
        splits = self.splits(trees)
        columns, codes = splits[..., COLUMN].astype(np.int32), np.arange(self.codes)
        of_sets = columns >= len(self.schema.numbers)
        words = np.where(of_sets[..., None], splits[..., RULE:], 0).astype(np.int64)
        left = words[..., codes // WORD] >> codes % WORD & 1
        found = {
            "base": vector[1 : 1 + self.outputs],
            "column": columns,
            "threshold": np.where(of_sets, 0, splits[..., RULE]).astype(np.float32),
            "missing_left": splits[..., MISSING_LEFT] > 0,
            "left_codes": left > 0,
            "value": trees[..., -2 * self.leaves : -self.leaves],
            "rows": trees[..., -self.leaves :],
        }
        return {name: np.ascontiguousarray(tensor) for name, tensor in found.items()}

    def vector(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        trees, left = self.blank(len(tensors["column"])), tensors["left_codes"]
        splits = self.splits(trees)
        splits[..., COLUMN], splits[..., MISSING_LEFT] = tensors["column"], tensors["missing_left"]
        splits[..., RULE] = tensors["threshold"]
        for code in range(self.codes):
            splits[..., RULE + code // WORD] += left[..., code] * 2.0 ** (code % WORD)
        trees[..., -2 * self.leaves : -self.leaves] = tensors["value"]
        trees[..., -self.leaves :] = tensors["rows"]
        vector = self.packed(trees)
        vector[1 : 1 + self.outputs] = tensors["base"]
        return vector

    def numbers(self, rows: Rows) -> np.ndarray:
        """`[columns, rows]`: the standardised numbers, with NaN if missing."""
        numbers = rows.numbers[:, : len(self.schema.numbers)].T.copy()
        if rows.numbers.shape[1] > len(numbers):
            numbers[missing_numbers(rows, self.schema).T] = np.nan
        return numbers

    def on_standard_scale(self, trees: np.ndarray) -> np.ndarray:
        """A copy whose thresholds apply to `numbers`."""
        trees = trees.copy()
        splits = self.splits(trees)
        numeric = (splits[..., COLUMN] >= 0) & (splits[..., COLUMN] < len(self.schema.numbers))
        found = splits[numeric]
        mean, scale = self.scales[found[:, COLUMN].astype(int)].T
        splits[numeric, RULE] = standardised(found[:, RULE], mean, scale)
        return trees


class _Predictor:
    """A model that grows is scored in every round, so the sums over its earlier trees are kept."""

    def __init__(self, model: Trees, rows: Rows) -> None:
        self._model, self._lock = model, Lock()
        self._inputs = np.ascontiguousarray(np.vstack([model.numbers(rows), rows.codes.T]), float)
        self._kept: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, models: np.ndarray) -> np.ndarray:
        base = models[:, None, 1 : 1 + self._model.outputs]
        return base + np.stack([self._sums(self._model.unpacked(vector)).T for vector in models])

    def _sums(self, trees: np.ndarray) -> np.ndarray:
        from fedmerit.models.trees.kernels import add_trees

        model, key = self._model, trees[:1].tobytes()
        done, sums = self._kept.get(key, (trees[:0], np.zeros(0)))
        if not len(done) or not np.array_equal(done, trees[: len(done)]):
            done, sums = trees[:0], np.zeros((model.outputs, self._inputs.shape[1]))
        sums, new = sums.copy(), model.on_standard_scale(trees[len(done) :])
        add_trees(sums, self._inputs, new, model.depth, len(model.schema.numbers))
        with self._lock:
            if key in self._kept or len(self._kept) * (sums.nbytes + 8 * model.size) < _KEPT_BYTES:
                self._kept[key] = trees.copy(), sums
        return sums
