"""The folds and inputs on which rows can be valued without a total that is a few people's."""

import numpy as np

from fedmerit.data.schema import Schema
from fedmerit.federation.census import Census
from fedmerit.federation.server import Federation
from fedmerit.ledger.valuation_records import BasisSize
from fedmerit.models.basis import BasisShape
from fedmerit.models.design import DesignMatrix
from fedmerit.protocol.valuation import Folds
from fedmerit.queries.census import Summed

FOLDS: Folds = 5


def choose_folds(federation: Federation, schema: Schema) -> tuple[Folds, tuple[int, ...]] | None:
    """With the classes that are too rare for them, or None if too few people or cases are left."""
    classes, has_times = len(schema.target.classes), schema.target.time is not None
    choices: tuple[Folds, ...] = (1,) if federation.has_validator else (FOLDS, 2)
    if federation.rule.is_off:
        return choices[0], ()
    for folds in choices:
        summed = Summed(rows="valued", folds=folds, basis=BasisShape(linear=0))
        few, rare = Census(federation, summed, folds, 1, classes).few()
        if has_times:
            rare[0] = False  # A Cox model's sums single out events, and not the rest.
        if not few[0] and (not rare.any() or classes - rare.sum() >= 2):
            return folds, tuple(np.flatnonzero(rare).tolist())
    return None


def choose_inputs(
    federation: Federation,
    schema: Schema,
    size: BasisSize,
    folds: Folds,
    is_shared: bool,
    also: np.ndarray | None,
) -> BasisShape:
    """Up to that `size`. If the intercept `is_shared`, the basis ends in a constant."""
    design, classes = DesignMatrix(schema), len(schema.target.classes)
    if federation.rule.is_off:
        return BasisShape(linear=size.linear, features=size.features, has_constant=is_shared)
    summed = Summed(rows="valued", folds=folds, within_site=not is_shared)
    withheld = Census(federation, summed, folds, design.width, classes).withheld(design, also)[0]
    linear = min(size.linear, int(np.count_nonzero(~withheld)) - 1)
    shape = BasisShape(
        linear=linear,
        features=size.features * bool(linear),
        withheld=np.flatnonzero(withheld).tolist(),
    )
    if shape.features:
        census = Census(
            federation, summed.model_copy(update={"basis": shape}), folds, 1 + shape.width, classes
        )
        idle = census.few()[0]
        idle[: 1 + linear] = False
        while (more := census.exceptions(idle))[1 + linear :].any():
            idle[1 + linear :] |= more[1 + linear :]
        shape = shape.model_copy(
            update={"idle": tuple(np.flatnonzero(idle[1 + linear :]).tolist())}
        )
    return shape.model_copy(update={"has_constant": is_shared})
