"""A design matrix whose leading columns are indicators, and the sums that Newton's method needs.

Most indicators of a row are zero, so its outer product is far cheaper than the width suggests. The
loops are compiled, since for a small site NumPy's calls would cost more than the arithmetic.
"""

from typing import NamedTuple

import numpy as np

from fedmerit.core.runtime import vectorised

_FEW_ROWS, _MANY_FITS = 64, 16
_at = np.uint64


class SparseInputs(NamedTuple):
    """The rows of such a matrix.

    Attributes:
        ones: `[rows, count]`, each row's indicators that are 1, ascending. Larger places are skipped.
        numbers: The columns after the indicators, in float64.
    """

    indicators: int
    ones: np.ndarray
    numbers: np.ndarray

    def times(self, fits: np.ndarray) -> np.ndarray:
        """`[rows, K]`, for `[K, width]` fits."""
        fits = np.array(fits, float, order="C")
        if len(fits) < _MANY_FITS:
            return _times(*self, fits)
        found = self.numbers @ fits[:, self.indicators :].T
        return np.add(found, _times(*self[:2], np.empty((len(found), 0)), fits), out=found)

    def add_sums(self, sums: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> None:
        """Each row, times its `[rows, K]` weights, to its group's part of `[groups, K, width]`."""
        _add_sums(*self, sums, np.ascontiguousarray(weights), groups)

    def add_products(
        self,
        sums: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray,
        size: int,
        corner: tuple[int, int] = (0, 0),
    ) -> None:
        """Each row's outer product, times its weight, to its group's row of `sums`.

        That holds the upper triangle of a symmetric matrix of this `size`, of which the product is
        the block at `corner`. Groups ascend, and weights on the diagonal are not negative.
        """
        weights, are_few = np.ascontiguousarray(weights), len(groups) <= _FEW_ROWS
        _add_products(*self, sums, weights, groups, size, *corner, are_few)
        if are_few:
            return
        ends, (top, left) = groups.searchsorted(np.arange(len(sums) + 1)), corner
        for group in np.flatnonzero(np.diff(ends)):
            rows = slice(ends[group], ends[group + 1])
            numbers, own = self.numbers[rows], weights[rows, None]
            # A matrix times its own transpose costs half as much.
            scaled = numbers * (np.sqrt(own) if top == left else own)
            block = scaled.T @ (scaled if top == left else numbers)
            _add_block(sums[group], block, size, top + self.indicators, left + self.indicators)


@vectorised
def looked_up(
    fixed: np.ndarray, codes: np.ndarray, places: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """For each row the `fixed` indicators, and then `places[starts + codes]`."""
    ones = np.empty((len(codes), len(fixed) + len(starts)), np.uint32)
    for row in range(len(codes)):
        for column in range(len(fixed)):
            ones[row, column] = fixed[column]
        for column in range(len(starts)):
            ones[row, len(fixed) + column] = places[_at(starts[column] + codes[row, column])]
    return ones


@vectorised
def _times(indicators: int, ones: np.ndarray, numbers: np.ndarray, fits: np.ndarray) -> np.ndarray:
    found = np.empty((len(ones), len(fits)))
    for row in range(len(ones)):
        for fit in range(len(fits)):
            total = 0.0
            for column in range(ones.shape[1]):
                if ones[row, column] < indicators:
                    total += fits[fit, ones[row, column]]
            for column in range(_at(numbers.shape[1])):
                total += numbers[row, column] * fits[fit, _at(indicators) + column]
            found[row, fit] = total
    return found


@vectorised
def _add_sums(
    indicators: int,
    ones: np.ndarray,
    numbers: np.ndarray,
    sums: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
) -> None:
    for row in range(len(ones)):
        for fit in range(weights.shape[1]):
            group, weight = _at(groups[row]), weights[row, fit]
            for column in range(ones.shape[1]):
                if ones[row, column] < indicators:
                    sums[group, fit, ones[row, column]] += weight
            for column in range(_at(numbers.shape[1])):
                sums[group, fit, _at(indicators) + column] += weight * numbers[row, column]


@vectorised
def _place(size: int, row: int, column: int) -> int:
    return row * (2 * size - row - 1) // 2 + column


@vectorised
def _add_products(
    indicators: int,
    ones: np.ndarray,
    numbers: np.ndarray,
    sums: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    size: int,
    top: int,
    left: int,
    with_numbers: bool,
) -> None:
    """Those of two numbers are left out unless `with_numbers`."""
    count, is_diagonal = numbers.shape[1], top == left
    for row in range(len(ones)):
        group, weight = _at(groups[row]), weights[row]
        for one in range(ones.shape[1]):
            if ones[row, one] >= indicators:
                continue
            start = _at(_place(size, top + ones[row, one], left))
            for other in range(_at(one if is_diagonal else 0), _at(ones.shape[1])):
                if ones[row, other] < indicators:
                    sums[group, start + ones[row, other]] += weight
            for other in range(_at(count)):
                sums[group, start + _at(indicators) + other] += weight * numbers[row, other]
        for one in range(count if with_numbers or not is_diagonal else 0):
            start = _at(_place(size, top + indicators + one, left))
            factor = weight * numbers[row, one]
            for other in range(0 if is_diagonal else ones.shape[1]):
                if ones[row, other] < indicators:
                    sums[group, start + ones[row, other]] += factor
            for other in range(_at(one if is_diagonal else 0), _at(count if with_numbers else 0)):
                sums[group, start + _at(indicators) + other] += factor * numbers[row, other]


@vectorised
def _add_block(sums: np.ndarray, block: np.ndarray, size: int, top: int, left: int) -> None:
    for one in range(len(block)):
        start = _at(_place(size, top + one, left))
        for other in range(_at(one if top == left else 0), _at(len(block))):
            sums[start + other] += block[one, other]
