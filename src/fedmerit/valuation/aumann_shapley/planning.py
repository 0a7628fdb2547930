"""Whether a study's rows can be valued, and on which folds and inputs.

No total may be a few people's, and the number of inputs follows from a count of the work.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed
from fedmerit.core.options import Need
from fedmerit.core.registry import offers
from fedmerit.data.design import DesignMatrix
from fedmerit.data.schema import Schema
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.census.queries import Census, Folds
from fedmerit.models.family import Setup
from fedmerit.models.training.records import BasisSize, SiteRows
from fedmerit.valuation.aumann_shapley.basis import BasisShape
from fedmerit.valuation.aumann_shapley.queries import OwnValue, PathSums, ValuedFolds
from fedmerit.valuation.measures import AUMANN_SHAPLEY, MEASURES

FOLDS: Folds = 5
_MOST_FEATURES, _ROWS_A_FEATURE = 128, 40
# For one point of the path: the products that make the Hessians, and the numbers sent or masked.
_PRODUCTS, _NUMBERS = 2e10, 2**24
# The table's own inputs are hashed together only beyond these wider limits.
_FEWEST_INPUTS, _MOST_INPUTS, _MOST_NUMBERS = 48, 512, 2**25
_UNREWARDED = (
    "The measure in its place treats a site as one player, whatever it holds. It rewards neither more "
    "rows nor better labels in proportion, and a site gains by entering as several. --split can pay "
    "for rows beside it."
)
TOO_FEW = (
    "needs enough people (--min-count) of each of two classes, or with the event, in each half of "
    "the rows"
)


def choose_folds(federation: Federation, schema: Schema) -> tuple[Folds, tuple[int, ...]] | None:
    """With the classes that are too rare for them, or None if too few people or cases are left."""
    classes, has_times = len(schema.target.classes), schema.target.time is not None
    choices: tuple[Folds, ...] = (1,) if federation.has_validator else (FOLDS, 2)
    if federation.rule.is_off:
        return choices[0], ()
    for folds in choices:
        summed = ValuedFolds(folds=folds, basis=BasisShape(linear=0))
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
    summed = ValuedFolds(folds=folds, within_site=not is_shared)
    withheld = Census(federation, summed, folds, design.width, classes).withheld(design, also)[0]
    linear = min(size.linear, int(np.count_nonzero(~withheld)) - 1)
    features, columns = size.features if linear else 0, np.flatnonzero(withheld).tolist()
    shape = BasisShape(linear=linear, features=features, withheld=columns)
    if features:
        summed, first = summed.model_copy(update={"basis": shape}), 1 + linear
        census = Census(federation, summed, folds, 1 + shape.width, classes)
        idle = census.few()[0]
        idle[:first] = False
        while (more := census.exceptions(idle))[first:].any():
            idle[first:] |= more[first:]
        shape = shape.model_copy(update={"idle": tuple(np.flatnonzero(idle[first:]).tolist())})
    return shape.model_copy(update={"has_constant": is_shared})


def _choose_size(setup: Setup, sites: Mapping[str, SiteRows], inputs: int) -> BasisSize:
    """`inputs` are those of a linear model. A masked number is drawn once for each pair of sites."""
    rows = sum(own.rows_train + own.rows_validation for own in sites.values())
    equations, count = setup.stored.table.target.outputs, len(sites)
    numbers = FOLDS * equations * count * (max(1, count / 4) if setup.federation.totals else 1) / 2
    fewest = max(4, _FEWEST_INPUTS // math.isqrt(equations))
    linear = min(inputs, _MOST_INPUTS, max(fewest, math.isqrt(int(_MOST_NUMBERS / numbers))))
    width = math.isqrt(int(min(_PRODUCTS / (rows * equations), _NUMBERS / numbers)))
    features = max(0, min(_MOST_FEATURES, rows // _ROWS_A_FEATURE, width - linear))
    is_linear = offers(setup.choices, Need.LINEAR_MODEL)
    return BasisSize(linear=linear, features=0 if is_linear else features)


def plan_basis(
    setup: Setup, sites: Mapping[str, SiteRows]
) -> tuple[BasisSize | None, list[Notice]]:
    """None where the measure is not wanted, or cannot be had."""
    asked = setup.options.option("measure")
    if asked and AUMANN_SHAPLEY not in asked:
        return None, []
    ratios = {site: setup.profiles[site].max_parameter_ratio for site in sites}
    allowed = {site: int(ratio * sites[site].rows_train) for site, ratio in ratios.items() if ratio}
    if obstacle := _obstacle(setup, sites, allowed):
        if asked:
            raise InputError(f"{AUMANN_SHAPLEY} {obstacle}. Choose another --measure.")
        detail = f"The usual measure, {AUMANN_SHAPLEY}, {obstacle}. {_UNREWARDED}"
        return None, [Notice(kind="other-measure", detail=detail)]
    if setup.federation.budget:
        return BasisSize(linear=0, features=0), []
    basis = _choose_size(setup, sites, DesignMatrix(setup.stored.table).width - 1)
    if not (strict := [s for s, most in allowed.items() if most < basis.linear + basis.features]):
        return basis, []
    smaller = BasisSize(linear=basis.linear, features=min(allowed.values()) - basis.linear)
    detail = (
        f"`max_parameter_ratio` in the policy of {listed(strict)} leaves room for {smaller.features} of "
        f"{basis.features} random features, so the values see less of what is not linear. They "
        "differ from those of a simulation, which has no such limit."
    )
    return smaller, [Notice(kind="smaller-basis", detail=detail)]


def _obstacle(setup: Setup, sites: Collection[str], allowed: Mapping[str, int]) -> str | None:
    """`allowed` holds the most parameters, where a site's policy limits them."""
    schema = setup.stored.table
    for need in (need for need in Need if need in MEASURES[AUMANN_SHAPLEY].needs):
        for choice in (choice for choice in setup.choices if need in choice.rules_out):
            return f"needs {need.value}, but {choice.name} {choice.rules_out[need]}"
    if not schema.features:
        return "values the rows of tables, and a dataset has no columns"
    is_noised = setup.federation.budget is not None
    for kind in (OwnValue.permission, *[PathSums.permission] * (not is_noised)):
        if refusing := [site for site in sites if kind in setup.profiles[site].refuses]:
            return f"needs {kind} requests, which the policy of {listed(refusing)} refuses"
    if is_noised:
        return None
    inputs = DesignMatrix(schema).width - 1
    if small := [site for site, most in allowed.items() if most < inputs]:
        return (
            f"fits {inputs:,} parameters, too many for the rows of {listed(small)} by "
            "`max_parameter_ratio` in their policy"
        )
    return None if choose_folds(setup.federation, schema) else TOO_FEW
