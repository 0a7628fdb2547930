"""A site's sums for the Aumann-Shapley value, compiled. For a small site NumPy's calls would cost more."""

import math

import numpy as np

from fedmerit.core.runtime import compiled

_at = np.uint64


@compiled
def centred(
    gradients: np.ndarray, hessians: np.ndarray, is_fitted: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Without their constant first input.

    If its intercept `is_fitted`, that comes to centring the others on their mean, weighted by curvature.
    The upper triangles come by equation and fold, and leave by fold and equation.
    """
    (equations, folds, length), width = hessians.shape, gradients.shape[2]
    first = np.empty((len(gradients), equations, width - 1))
    second = np.empty((folds, equations, length - width))
    for equation in range(equations):
        means, halves = np.zeros(width), np.empty(width)
        for fold in range(folds if is_fitted else 0):
            for one in range(width):
                means[one] += hessians[equation, fold, one]
        total = max(means[0], 1e-300)
        for one in range(width):
            means[one] /= total
        for group in range(len(gradients)):
            own = gradients[group, equation]
            for one in range(1, width):
                first[group, equation, one - 1] = own[one] - own[0] * means[one]
        for fold in range(folds):
            triangle, found, start = hessians[equation, fold], second[fold, equation], 0
            for one in range(width):
                halves[one] = triangle[one] - triangle[0] * means[one] / 2
            for one in range(1, width):
                half, mean = halves[one], means[one]
                for other in range(_at(one), _at(width)):
                    place = _at(start) + other - _at(one)
                    cross = half * means[other] + halves[other] * mean
                    found[place] = triangle[_at(width) + place] - cross
                start += width - one
    return first, second


@compiled
def calibrated(logits: np.ndarray, shares: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The chances, with the intercepts that bring their means to `rates`."""
    chances = np.empty(logits.shape)
    for equation in range(len(rates)):
        wanted = intercept = math.log(rates[equation] / (1 - rates[equation]))
        for row in range(len(shares)):
            intercept -= shares[row] * logits[row, equation]
        for _ in range(50):
            mean = spread = 0.0
            for row in range(len(shares)):
                chance = 1 / (1 + math.exp(-logits[row, equation] - intercept))
                chances[row, equation] = chance
                mean += shares[row] * chance
                spread += shares[row] * chance * (1 - chance)
            mean = min(max(mean, 1e-15), 1 - 1e-15)
            miss = wanted - math.log(mean / (1 - mean))
            if abs(miss) < 1e-9:
                break
            intercept += miss / max(spread / (mean * (1 - mean)), 0.2)
    return chances


@compiled
def each_calibrated(
    logits: np.ndarray, shares: np.ndarray, rates: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """The same for `[sites, rows, equations]`, of which each site has its first so many rows."""
    chances = np.zeros(logits.shape)
    for site, size in enumerate(sizes):
        own = calibrated(logits[site, :size], shares[site, :size], rates[site])
        for row in range(size):
            for equation in range(own.shape[1]):
                chances[site, row, equation] = own[row, equation]
    return chances
