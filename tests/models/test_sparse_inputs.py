"""The compiled sums, against NumPy's products of the whole matrix."""

import numpy as np
import pytest

from fedmerit.data.sparse_inputs import SparseInputs
from fedmerit.valuation.aumann_shapley.basis import GROUPS, FoldSums, marginal_value, value_weights


@pytest.mark.parametrize("corner", [(0, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize(("rows", "numbers"), [(9, 5), (300, 5), (300, 0)])
def test_sums_equal_those_of_the_whole_matrix(rows, numbers, corner):
    random, unseen = np.random.default_rng(0), 7 + numbers
    choices = [0], [1, 2, unseen], [3, 4, 5, 6]
    ones = np.column_stack([random.choice(own, rows) for own in choices]).astype(np.uint32)
    inputs = SparseInputs(7, ones, random.normal(size=(rows, numbers)))
    matrix = np.hstack([(ones[..., None] == np.arange(7)).sum(axis=1), inputs.numbers])
    width, groups = matrix.shape[1], np.sort(random.choice([0, 2], rows))
    fits, weights = random.normal(size=(2, width)), random.random((rows, 2))
    assert inputs.times(fits) == pytest.approx(matrix @ fits.T)

    sums, products = np.zeros((3, 2, width)), np.zeros((3, width * (2 * width + 1)))
    own = weights[:, 0] - (corner[0] != corner[1]) / 2
    inputs.add_sums(sums, weights, groups)
    inputs.add_products(products, own, groups, 2 * width, (corner[0] * width, corner[1] * width))
    for group in range(3):
        part, whole = matrix * (groups == group)[:, None], np.zeros((2, width, 2, width))
        whole[corner[0], :, corner[1]] = part.T * own @ part
        assert sums[group] == pytest.approx(weights.T @ part)
        assert products[group] == pytest.approx(
            whole.reshape(2 * width, -1)[np.triu_indices(2 * width)]
        )


@pytest.mark.parametrize("shape", [(5, 1, 4), (5, 3, 2), (1, 2, 3)])
def test_a_value_is_linear_in_the_packed_sums(shape):
    random = np.random.default_rng(0)
    packed = random.normal(size=FoldSums.length(*shape))
    shifts, directions = random.normal(size=(2, *shape, 1 + GROUPS))
    expected = marginal_value(FoldSums.unpacked(packed, *shape), shifts, directions)
    assert packed @ value_weights(shifts[..., 0], directions[..., 0]) == pytest.approx(expected[0])
