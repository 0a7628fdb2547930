"""Products with a few inputs or one output, on which BLAS spends longer packing than multiplying.

Matrices are flat, by rows, with slack at their end. Nothing beyond a result is changed.
"""

import numpy as np

from fedmerit.core.runtime import vectorised
from fedmerit.models.network.embedding_loops import (
    WIDTH,
    inner,
    load,
    plus,
    plus_scaled,
    spliced,
    store,
    zeros,
)

FEW = 16
_at = np.uint64


@vectorised
def product(
    left: np.ndarray,
    steps: tuple[int, int],
    right: np.ndarray,
    shape: tuple[int, int, int],
    out: np.ndarray,
) -> None:
    """`[rows, terms]`, read from `left` in those `steps`, times `[terms, columns]`."""
    (row_step, term_step), (rows, terms, columns) = steps, shape
    for first in range(0, columns, WIDTH):
        for row in range(rows):
            total, place = zeros(), row * columns + first
            for term in range(terms):
                factor = left[_at(row * row_step + term * term_step)]
                total = plus_scaled(total, factor, load(right, term * columns + first))
            if columns - first < WIDTH:
                total = spliced(total, columns - first, load(out, place))
            store(out, place, total)


@vectorised
def times_vector(
    matrix: np.ndarray, vector: np.ndarray, rows: int, columns: int, out: np.ndarray
) -> None:
    for row in range(rows):
        out[row] = 0
    for first in range(0, columns, WIDTH):
        own = spliced(load(vector, first), columns - first, zeros())
        for row in range(rows):
            part = spliced(load(matrix, row * columns + first), columns - first, zeros())
            out[row] += inner(own, part)


@vectorised
def add_rows(flat: np.ndarray, rows: int, columns: int, sums: np.ndarray) -> None:
    for start in range(0, columns, WIDTH):
        total = zeros()
        for row in range(rows):
            total = plus(total, load(flat, row * columns + start))
        store(sums, start, spliced(total, columns - start, load(sums, start)))
