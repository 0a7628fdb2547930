from types import SimpleNamespace

import numpy as np
import pytest

from fedmerit.valuation.aumann_shapley.findings import typical_slopes


@pytest.mark.parametrize("count", [2, 3, 4, 11, 200])
def test_a_typical_slope_is_the_weighted_median_of_the_others(count):
    for seed in range(20):
        random = np.random.default_rng(seed)
        slopes, errors = random.normal(size=count), random.lognormal(0, 2, count)
        sites = {str(i): SimpleNamespace(slope=(slopes[i], errors[i])) for i in range(count)}
        found = typical_slopes(SimpleNamespace(sites=sites))
        for i in range(count):
            others, weights = np.delete(slopes, i), np.delete(errors, i) ** -2
            median = float(np.quantile(others, 0.5, weights=weights, method="inverted_cdf"))
            assert found[str(i)] == pytest.approx((median, np.sqrt(np.pi / 2 / weights.sum())))
