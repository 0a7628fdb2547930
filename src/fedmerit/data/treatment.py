"""What a mitigation does to rows before the model sees them, and to its outputs afterwards."""

from dataclasses import replace
from typing import Literal

import numpy as np

from fedmerit.core.frozen import Frozen
from fedmerit.data import encoding
from fedmerit.data.encoding import VALUE_BINS, Rows, input_count, is_complete, join_rows, value_bins
from fedmerit.data.schema import Schema, cell_count

Stage = Literal[
    "gap-filling",
    "scaling",
    "rare-categories",
    "sensitive-inputs",
    "encoding",
    "sampling",
    "feature-selection",
]
# The usual training has none of these, so their impact is measured by adding them.
ADDED_STAGES = ("sampling", "feature-selection")
PREFIX = "fair."
MOST_GROWTH = 50
_NEEDED_TO_PREDICT = ("repair", "repaired", "waves", "surrogate", "thresholds")


class Treatment(Frozen):
    """Plain arrays, so that a site applies it without knowing the method.

    Attributes:
        without: A preprocessing stage to leave out, or one of `ADDED_STAGES` to add.
        hidden: By column, 1 for those that the model may not read.
        repair, repaired: By cell, column and bin, the number to move toward; by cell, how far.
        growth: By cell and label, the synthetic rows to add for each real one.
        terms: By cell and label, (a, b, c) in the loss a softplus(z) - b z + c sigmoid(z).
        centres, kernel_weights, width: Gaussian kernels, whose weighted sum scales each row's loss.
        waves, surrogate: Random features, and `[K, features + 1]` weights that replace the model.
        thresholds: By cell, some logits at which to cut, each with its chance.
    """

    without: Stage | None = None
    hidden: np.ndarray | None = None
    repair: np.ndarray | None = None
    repaired: np.ndarray | None = None
    growth: np.ndarray | None = None
    terms: np.ndarray | None = None
    centres: np.ndarray | None = None
    kernel_weights: np.ndarray | None = None
    width: float = 1
    waves: np.ndarray | None = None
    surrogate: np.ndarray | None = None
    thresholds: np.ndarray | None = None

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        return {
            PREFIX + name: np.ascontiguousarray(array)
            for name, array in self
            if name in _NEEDED_TO_PREDICT and array is not None
        }

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> "Treatment":
        return cls.model_validate({name: tensors.get(PREFIX + name) for name in _NEEDED_TO_PREDICT})

    @property
    def needs_groups(self) -> bool:
        return self.repair is not None or self.thresholds is not None

    def fits(self, schema: Schema) -> bool:
        cells, inputs = cell_count(schema.groupings), input_count(schema)
        kernels = 0 if self.centres is None else self.centres.size // inputs
        waves = 0 if self.waves is None else self.waves.size // (inputs + 1)
        shapes = {
            "repair": (cells, len(schema.numbers), VALUE_BINS),
            "repaired": (cells,),
            "hidden": (len(schema.features),),
            "growth": (cells, 2),
            "terms": (cells, 2, 3),
            "centres": (inputs, kernels),
            "kernel_weights": (kernels,),
            "waves": (inputs + 1, waves),
            "surrogate": (-1, waves + 1),
            "thresholds": (cells, -1, 2),
        }
        for name, array in self:
            if isinstance(array, np.ndarray) and not _has_shape(array, shapes[name]):
                return False
        growth = np.zeros(1) if self.growth is None else self.growth
        is_bounded = 0 <= growth.min() <= growth.max() <= MOST_GROWTH
        return bool(schema.groupings) and self.width > 0 and is_bounded

    def inputs(self, rows: Rows, schema: Schema) -> Rows:
        if self.without is not None:
            rows = _without(self.without, rows, schema)
        if self.hidden is not None:
            rows = _hiding(self.hidden > 0, rows, schema)
        if self.repair is None or self.repaired is None:
            return rows
        numbers, count = rows.numbers.copy(), len(schema.numbers)
        values = numbers[:, :count]
        targets = self.repair[rows.cells[:, None], np.arange(count), value_bins(values)]
        known = ~encoding.missing_numbers(rows, schema)
        values += self.repaired[rows.cells, None] * known * (targets - values)
        return replace(rows, numbers=numbers)

    def training_rows(self, rows: Rows, schema: Schema, random: np.random.Generator) -> Rows:
        """The rows to train on, from those that `inputs` gave."""
        if self.without == "gap-filling":
            rows = rows.take(is_complete(rows, schema))
        if self.without == "sampling":
            rows = rows.take(_balanced(rows.targets, random))
        if self.growth is not None:
            rows = join_rows([rows, *_synthetic(rows, schema, self.growth, random)])
        if self.terms is None:
            return rows
        terms = self.terms[rows.cells, rows.targets.astype(int)]
        return replace(rows, terms=(terms * self.weights(rows, schema)[:, None]).astype(np.float32))

    def weights(self, rows: Rows, schema: Schema) -> np.ndarray:
        if self.centres is None or self.kernel_weights is None:
            return np.ones(len(rows))
        return encoding.kernels(rows, schema, self.centres, self.width) @ self.kernel_weights

    def outputs(self, outputs: np.ndarray, rows: Rows, schema: Schema) -> np.ndarray:
        """From the model's logits to the final ones, both `[K, rows, 1]`."""
        if self.waves is not None and self.surrogate is not None:
            features = encoding.waves(rows, schema, self.waves)
            chances = (self.surrogate @ features.T).clip(1e-6, 1 - 1e-6)
            outputs = np.log(chances / (1 - chances))[..., None]
        if self.thresholds is not None:
            cuts, chances = np.moveaxis(self.thresholds[rows.cells], -1, 0)
            passed = (encoding.lot(rows)[:, None] >= chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
            outputs = outputs - cuts[np.arange(len(rows)), passed][:, None]
        return outputs


def _has_shape(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    """And is finite. A size of -1 stands for any."""
    sizes = (want in (-1, size) for want, size in zip(shape, array.shape, strict=True))
    is_sound = array.dtype == np.float64 and np.isfinite(array).all()
    return bool(is_sound and array.ndim == len(shape) and all(sizes))


def _without(stage: Stage, rows: Rows, schema: Schema) -> Rows:
    if stage == "sensitive-inputs":
        sensitive = {grouping.key for grouping in schema.groupings}
        return _hiding(np.array([f.key in sensitive for f in schema.features]), rows, schema)
    numbers, codes = rows.numbers.copy(), rows.codes.copy()
    for index, number in enumerate(schema.numbers if stage == "scaling" else ()):
        # Raw units would not train at all, so a scaling by magnitude stands in.
        raw = numbers[:, index] * number.scale + number.mean
        numbers[:, index] = raw / (abs(number.mean) + 3 * number.scale)
    for own, category in zip(codes.T, schema.categories, strict=True):
        count = len(category.categories)
        if stage == "rare-categories":
            own[:] = own.clip(max=count)
        elif stage == "encoding":
            # What a model can make of ordinal codes: the earlier categories against the later.
            own[:] = np.where(own < count, (own >= count / 2) * (count - 1), own)
    return replace(rows, numbers=numbers, codes=codes)


def _hiding(hidden: np.ndarray, rows: Rows, schema: Schema) -> Rows:
    of_numbers, of_categories = np.split(hidden, [len(schema.numbers)])
    of_inputs = np.append(of_numbers, of_numbers[[number.has_missing for number in schema.numbers]])
    missing = np.array([len(own.categories) for own in schema.categories], rows.codes.dtype)
    codes = np.where(of_categories, missing, rows.codes)
    return replace(rows, numbers=rows.numbers * ~of_inputs, codes=codes)


def _balanced(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Random undersampling: as many rows of each class as the rarer one has."""
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    fewest = min(map(len, classes), default=0)
    return np.sort([row for own in classes for row in random.choice(own, fewest, replace=False)])


def _synthetic(
    rows: Rows, schema: Schema, growth: np.ndarray, random: np.random.Generator
) -> list[Rows]:
    """Each new row lies between two real ones of its cell and label, and never leaves the site."""
    made, count = [], len(schema.numbers)
    for cell, label in np.argwhere(growth):
        real = np.flatnonzero((rows.cells == cell) & (rows.targets == label))
        if not (wanted := round(growth[cell, label] * len(real))):
            continue
        one, other = (rows.take(random.choice(real, wanted)) for _ in range(2))
        # Staying nearer the first parent keeps its categories plausible.
        part = random.random((wanted, 1)) / 2
        known = ~(encoding.missing_numbers(one, schema) | encoding.missing_numbers(other, schema))
        one.numbers[:, :count] += known * part * (other.numbers - one.numbers)[:, :count]
        swapped = random.random(one.codes.shape) < part
        made.append(replace(one, codes=np.where(swapped, other.codes, one.codes)))
    return made
