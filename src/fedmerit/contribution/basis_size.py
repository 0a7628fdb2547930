"""Choosing how many inputs rows are valued on, from a count of the work."""

import math

from fedmerit.contribution.safe_basis import FOLDS
from fedmerit.ledger.valuation_records import BasisSize

_MOST_FEATURES, _ROWS_A_FEATURE = 128, 40
# For one point of the path: the products that make the Hessians, and the numbers sent or masked.
_PRODUCTS, _NUMBERS = 2e10, 2**24
# The table's own inputs are hashed together only beyond these wider limits.
_FEWEST_INPUTS, _MOST_INPUTS, _MOST_NUMBERS = 48, 512, 2**25


def choose_basis(
    inputs: int, rows: int, sites: int, equations: int, is_linear: bool, masked: bool
) -> BasisSize:
    """`inputs` are those of a linear model. A masked number is drawn once for each pair of sites."""
    numbers = FOLDS * equations * sites * (max(1, sites / 4) if masked else 1) / 2
    fewest = max(4, _FEWEST_INPUTS // math.isqrt(equations))
    linear = min(inputs, _MOST_INPUTS, max(fewest, math.isqrt(int(_MOST_NUMBERS / numbers))))
    width = math.isqrt(int(min(_PRODUCTS / (rows * equations), _NUMBERS / numbers)))
    features = 0 if is_linear else min(_MOST_FEATURES, rows // _ROWS_A_FEATURE, width - linear)
    return BasisSize(linear=linear, features=max(0, features))
