"""A site's part in multiple imputation: chained equations that are compatible with the study's own model.

Each missing value is drawn in proportion to its chance given the row's other inputs, times the likelihood
of the row's outcome (Bartlett et al. 2015). So interactions, splines, offsets and times to an event need
no approximation. The draws never leave the site, and the analyst cannot foresee them.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import stream
from fedmerit.data.design import Block, DesignMatrix, level_codes
from fedmerit.data.encoding import Rows
from fedmerit.data.products import fill_products
from fedmerit.models.regression.model import Regression

# Each draw chooses among this many proposals, which are so much wider than the expected range.
_PROPOSALS, _WIDER = 4, 1.3
_MOST_STEPS, _DIFFERENCE = 8, 1e-2
# For a chain that has no earlier values to start from.
_FIRST_SWEEPS = 3
# With fewer values of a column, a site's rows are taken to lie about the pooled mean.
_ENOUGH_FOR_A_MEAN = 10


class Draw(Frozen):
    """The parameters of one cycle, drawn once for each imputation.

    Attributes:
        columns: The keys of the inputs to impute.
        fits: `[imputations, equations, width]`. `variances` are a linear model's, and else one.
        spread: As in `Estimate`.
        means: `[imputations, width]`, of the plain design's columns.
        precisions: For each column of those inputs, its row of the inverse covariance. Within a category,
            that is less the inverse of the category's own covariance.
        within_site: Whether each site's inputs have their own means.
    """

    cycle: NonNegativeInt
    columns: tuple[str, ...]
    fits: np.ndarray
    variances: np.ndarray
    spread: NonNegativeFloat = 0
    means: np.ndarray
    precisions: np.ndarray
    within_site: bool
    chain: PositiveInt


def input_blocks(plain: DesignMatrix, keys: tuple[str, ...]) -> list[Block]:
    return [b for b in plain.blocks if b.kind in ("category", "number") and b.key in keys]


class Chains:
    """The incomplete rows, once for each imputation. A site that lost them starts again from any cycle."""

    def __init__(self, model: Regression, rows: Rows, draw: Draw, secret: bytes) -> None:
        self._model, self._rows, self._schema = model, rows, model.design.schema
        self._plain, self._count = DesignMatrix(self._schema), len(draw.fits)
        self._blocks, self.cycle = input_blocks(self._plain, draw.columns), -1
        self._seed = int.from_bytes(hashlib.sha256(secret + b"impute").digest()[:8])
        self._first = self._plain.width - rows.numbers.shape[1]
        self._places = {own.key: place for place, own in enumerate(self._schema.numbers)}
        self._places |= {own.key: place for place, own in enumerate(self._schema.categories)}
        gaps = np.array([self._gaps(block) for block in self._blocks])
        self._incomplete = np.flatnonzero(gaps.any(axis=0))
        self._missing, self._known = gaps[:, self._incomplete], len(rows) - gaps.sum(axis=1)
        self._stack = rows.take(np.tile(self._incomplete, self._count))
        for block, missing in zip(self._blocks, np.tile(self._missing, self._count), strict=True):
            if block.kind == "number":
                self._stack.numbers[:, self._plain.missing_columns[block.key] - self._first] = 0
            else:
                place = self._places[block.key]
                self._stack.codes[missing, place] = self._schema.categories[place].commonest
        fill_products(self._schema, self._stack.numbers, self._stack.codes)

    def complete_rows(self) -> Rows:
        return self._rows.take(np.delete(np.arange(len(self._rows)), self._incomplete))

    def imputed_rows(self, imputation: int) -> Rows:
        size = len(self._incomplete)
        return self._stack.take(slice(imputation * size, (imputation + 1) * size))

    def completed(self, imputation: int) -> Rows:
        if not len(self._incomplete):
            return self._rows
        own = self.imputed_rows(imputation)
        numbers, codes = self._rows.numbers.copy(), self._rows.codes.copy()
        numbers[self._incomplete], codes[self._incomplete] = own.numbers, own.codes
        return replace(self._rows, numbers=numbers, codes=codes)

    def advance(self, draw: Draw) -> None:
        random, size = stream(self._seed, draw.chain, draw.cycle), len(self._incomplete)
        for _ in range((1 if self.cycle >= 0 else _FIRST_SWEEPS) if size else 0):
            means, shifts = self._of_the_site(draw)
            starts = np.cumsum([0, *(len(block.levels) for block in self._blocks)])
            for block, start, missing in zip(self._blocks, starts, self._missing, strict=False):
                if missing.any():
                    rows = (
                        size * np.arange(self._count)[:, None] + np.flatnonzero(missing)
                    ).ravel()
                    precision = draw.precisions[:, start : start + len(block.levels)]
                    self._impute(block, rows, draw, precision, means, shifts[rows], random)
        self.cycle = draw.cycle

    def _gaps(self, block: Block) -> np.ndarray:
        if block.kind == "number":
            return self._rows.numbers[:, self._plain.missing_columns[block.key] - self._first] > 0
        place = self._places[block.key]
        return np.asarray(
            self._rows.codes[:, place] == len(self._schema.categories[place].categories)
        )

    def _of_the_site(self, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """The inputs' means, and what the site's intercept or baseline adds to each incomplete row."""
        means, shifts = (
            draw.means.copy(),
            np.zeros((self._count, len(self._incomplete), draw.fits.shape[1])),
        )
        for place in range(self._count if draw.within_site else 0):
            rows = self.completed(place)
            shifts[place] = self._model.row_shifts(rows, draw.fits[place], draw.spread)[
                self._incomplete
            ]
            if len(rows) >= _ENOUGH_FOR_A_MEAN:
                # One further row at the pooled means keeps every level possible.
                means[place] = (column_sums(self._plain, rows) + means[place]) / (len(rows) + 1)
        for block, known in zip(self._blocks, self._known, strict=True):
            if known < _ENOUGH_FOR_A_MEAN:
                means[:, block.columns] = draw.means[:, block.columns]
        return means, shifts.reshape(-1, shifts.shape[2])

    def _impute(
        self,
        block: Block,
        rows: np.ndarray,
        draw: Draw,
        precision: np.ndarray,
        means: np.ndarray,
        shifts: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        part, place, each = (
            self._stack.take(rows),
            self._places[block.key],
            len(rows) // self._count,
        )
        cells = (part.numbers if block.kind == "number" else part.codes)[:, place]
        predictor_at = self._predictor(block, part, cells, draw.fits, shifts)
        others, own, centre = (
            precision.copy(),
            precision[:, :, block.columns],
            means[:, block.columns],
        )
        others[:, :, block.columns] = 0
        pulls = _times(self._plain, part, others) - (others @ means[..., None])[..., 0].repeat(
            each, axis=0
        )
        variances = draw.variances.repeat(each)
        if block.kind == "number":
            deviation = own[:, 0, 0].repeat(each) ** -0.5
            mean = centre[:, 0].repeat(each) - pulls[:, 0] * deviation**2
            current = (cells - mean) / deviation
            high, low = (predictor_at(mean + side * deviation) for side in (1, -1))
            nearer, narrower = self._likeliest((high + low) / 2, (high - low) / 2, part, variances)
            steps = np.vstack(
                [current, nearer + narrower * random.normal(size=(_PROPOSALS, len(rows)))]
            )
            options, logs = (
                mean + deviation * steps,
                (((steps - nearer) / narrower) ** 2 - steps**2) / 2,
            )
        else:
            # Linear discriminants: the other inputs are normal about each level's own means.
            apart = np.eye(centre.shape[1]) - centre[:, None]
            constants = (
                np.log(centre.clip(1e-300)) - np.einsum("mlj,mjk,mlk->ml", apart, own, apart) / 2
            )
            constants[:, self._plain.missing_columns[block.key] - block.start] = -np.inf
            logits = constants.repeat(each, axis=0) - pulls
            bounds = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
            drawn = random.random((_PROPOSALS, len(rows), 1)) * bounds[:, -1:]
            codes = np.array(level_codes(self._schema.categories[place]))
            options = np.vstack([cells, codes[(bounds <= drawn).sum(axis=2)]])
            logs = np.zeros(options.shape)
        with np.errstate(all="ignore"):
            logs -= [self._model.row_losses(predictor_at(one), part) / variances for one in options]
        # The start is no draw, and must not be kept.
        logs[0] -= np.inf if self.cycle < 0 else 0
        predictor_at(
            options[_multiple_try(np.nan_to_num(logs, nan=-np.inf), random), np.arange(len(rows))]
        )
        self._stack.numbers[rows], self._stack.codes[rows] = part.numbers, part.codes

    def _likeliest(
        self, middle: np.ndarray, slopes: np.ndarray, part: Rows, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where to propose a standard normal t, and how widely, if the predictor is `middle + t * slopes`.

        A precise outcome leaves a narrow range, which proposals from the other inputs alone would miss.
        """
        best = np.zeros(len(part))
        for _ in range(_MOST_STEPS):
            below, at, above = (
                self._model.row_losses(middle + (best + side)[:, None] * slopes, part) / variances
                for side in (-_DIFFERENCE, 0, _DIFFERENCE)
            )
            sharpness = 1 + ((above + below - 2 * at) / _DIFFERENCE**2).clip(0)
            step = ((above - below) / (2 * _DIFFERENCE) + best) / sharpness
            best -= step.clip(-2, 2)
            if (np.square(step) * sharpness < 1).all():
                break
        return best, _WIDER / np.sqrt(sharpness)

    def _predictor(
        self, block: Block, part: Rows, cells: np.ndarray, fits: np.ndarray, shifts: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """It writes values into the `cells` of the rows, and recomputes only what those change."""
        design, numbers, place = self._model.design, self._schema.numbers, self._places[block.key]
        products = [i for i, own in enumerate(numbers) if block.key in (f.key for f in own.factors)]
        changing = np.array([*products, *[place] * (block.kind == "number")], int)
        slopes = fits[:, :, design.number_columns.start + changing]
        by_level, whose = (
            np.pad(fits, ((0, 0), (0, 0), (0, 1))),
            np.arange(len(fits)).repeat(len(part) // len(fits)),
        )

        def effect() -> np.ndarray:
            values = part.numbers[:, changing].reshape(len(fits), len(part) // len(fits), -1)
            found = (values @ slopes.mT).reshape(len(part), -1) + self._model.offsets(part)
            if block.kind == "category":
                found += by_level[whose, :, design.code_columns[place][cells]]
            return found

        rest = _times(design, part, fits) + self._model.offsets(part) + shifts - effect()

        def at(values: np.ndarray) -> np.ndarray:
            cells[:] = values
            fill_products(self._schema, part.numbers, part.codes, products)
            return rest + effect()

        return at


def _multiple_try(logs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Metropolis's rule for several proposals, by their log weights. The first is the last value."""
    chosen = 1 + (logs[1:] + random.gumbel(size=logs[1:].shape)).argmax(axis=0)
    weights = np.exp(logs - logs.max(axis=0))
    others = weights.sum(axis=0) - weights[chosen, np.arange(len(chosen))]
    return np.where(random.random(len(chosen)) * others < weights[1:].sum(axis=0), chosen, 0)


def _times(design: DesignMatrix, stack: Rows, matrices: np.ndarray) -> np.ndarray:
    """Each imputation's rows times its own `[K, width]` matrix."""
    inputs, size = design.as_sparse(stack), len(stack) // len(matrices)
    parts = (slice(start, start + size) for start in range(0, len(stack), size))
    each = (inputs._replace(ones=inputs.ones[own], numbers=inputs.numbers[own]) for own in parts)
    return np.concatenate([own.times(matrix) for own, matrix in zip(each, matrices, strict=True)])


def column_sums(design: DesignMatrix, rows: Rows) -> np.ndarray:
    sums = np.zeros((1, 1, design.width))
    design.as_sparse(rows).add_sums(sums, np.ones((len(rows), 1)), np.zeros(len(rows), int))
    return sums[0, 0]
