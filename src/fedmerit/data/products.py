"""The columns of a formula that are products of a row's other inputs: interactions, powers and splines."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedmerit.core.errors import RunError
from fedmerit.data.schema import RARE, CategoryFeature, Factor, Schema


def spline_parts(knots: Sequence[float], knot: int) -> list[tuple[float, float]]:
    """A restricted cubic spline's column (Harrell 2015) is the sum of weight * max(0, x - place)³.

    >>> spline_parts([0, 1, 2], 0)
    [(0, 0.25), (1, -0.5), (2, 0.25)]
    """
    own, before, last = knots[knot], knots[-2], knots[-1]
    weights = 1, (own - last) / (last - before), (before - own) / (last - before)
    return [
        (t, w / (last - knots[0]) ** 2) for t, w in zip((own, before, last), weights, strict=True)
    ]


def of_number(factor: Factor, values: np.ndarray) -> np.ndarray:
    if factor.knot is None:
        return values**factor.power
    parts = spline_parts(factor.knots, factor.knot)
    return np.sum([weight * np.maximum(values - place, 0) ** 3 for place, weight in parts], axis=0)


def codes_of(category: CategoryFeature, level: str) -> np.ndarray:
    """Which codes have the level. Those that a regression merges into the commonest one count as it."""
    names = np.array([*category.categories, "", RARE if category.has_rare else ""], object)
    if category.merges:
        is_merged = np.array([not category.has_missing, not category.has_rare])
        names[-2:][is_merged] = category.categories[category.commonest]
    return np.asarray(names == level)


def fill_products(
    schema: Schema, numbers: np.ndarray, codes: np.ndarray, places: Iterable[int] | None = None
) -> None:
    """Write those at these `places` into `numbers`. A missing number counts as its mean."""
    of_numbers = {own.key: place for place, own in enumerate(schema.numbers) if not own.factors}
    of_codes = {own.key: place for place, own in enumerate(schema.categories)}
    for place in range(len(schema.numbers)) if places is None else places:
        if not (product := schema.numbers[place]).factors:
            continue
        values = np.ones(len(numbers))
        for factor in product.factors:
            if factor.level is not None and (own := of_codes.get(factor.key)) is not None:
                values *= codes_of(schema.categories[own], factor.level)[codes[:, own]]
            elif (own := of_numbers.get(factor.key)) is not None:
                number = schema.numbers[own]
                values *= of_number(factor, numbers[:, own] * number.scale + number.mean)
            else:
                raise RunError("A term of the model names an input that the model lacks.")
        numbers[:, place] = (values - product.mean) / product.scale
