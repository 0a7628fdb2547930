"""The coordinator's part in multiple imputation: drawing each cycle's parameters from summed statistics."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedmerit.core.progress import counted
from fedmerit.core.randomness import stream
from fedmerit.core.special import solve_triangular
from fedmerit.data.design import DesignMatrix
from fedmerit.models.census.queries import Census
from fedmerit.models.likelihood import Likelihood, triangle_places
from fedmerit.models.regression.descent import minimise
from fedmerit.models.regression.estimate import Estimate
from fedmerit.models.regression.final.baseline import PlainInputs
from fedmerit.models.regression.final.chains import Draw, input_blocks
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.final.queries import InputProducts
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.solver import LEAST_PENALTY

MOST_PARAMETERS = 500
_COUNTS, _CYCLES = (5, 20), (5, 50)
# The share of the start that may be left after the last cycle.
_FORGOTTEN, _MOST_KEPT = 0.003, 0.95
# Weak priors, which keep a draw finite where a level separates or inputs determine each other.
_LEVEL_PENALTY, _RIDGE, _JITTER = 0.1, 1e-4, 1e-9
_LONGEST_STEP = 3


def is_small(model: Regression) -> bool:
    """Each cycle sends a Hessian for every imputation."""
    return model.parameters - model.equations * len(model.design.sites) <= MOST_PARAMETERS


def imputable(fitter: Fitter, missing: Mapping[str, int]) -> tuple[str, ...]:
    """The inputs that more people lack than the model has columns.

    Sums over several imputations differ by just those people's rows, and fewer could be solved for.
    """
    model, federation, plain = (
        fitter.model,
        fitter.federation,
        DesignMatrix(fitter.model.design.schema),
    )
    used, merged = {own.key for own in plain.schema.inputs}, set(fitter.sample["merged"])
    blocks, shift = (
        {b.key: b for b in model.design.blocks if b.kind == "number"},
        len(model.design.sites),
    )
    keys = [
        key
        for key, column in plain.missing_columns.items()
        if missing[key]
        and key in used
        and not merged & {column + shift, *([blocks[key].start] if key in blocks else ())}
    ]
    if not keys or federation.rule.is_off:
        return tuple(keys)
    summed = PlainInputs(every_row=fitter.sample["every_row"])
    least, classes = max(federation.rule.least, plain.free_columns + 1), len(model.target.classes)
    few = Census(federation.among(fitter.sites), summed, 1, plain.width, classes, least).few()[0]
    return tuple(key for key in keys if not few[plain.missing_columns[key]])


def usual_count(share: float) -> int:
    """About as many imputations as the percentage of values missing (White et al. 2011)."""
    return int(np.clip(math.ceil(100 * share), *_COUNTS))


def imputed(
    fitter: Fitter,
    first: list[Estimate],
    columns: tuple[str, ...],
    count: int,
    share: float,
    seed: int,
) -> Fitter:
    """The fitter on the completed rows, after as many cycles as the chains need to forget their start.

    Args:
        first: The fit with indicators, for each kind of event.
        share: Of the rows, in the column that lacks most.
    """
    model, plain = fitter.model, DesignMatrix(fitter.model.design.schema)
    fitter, random = replace(fitter, spread=first[0].spread), stream(seed, "imputation")
    is_used = ~np.isin(
        np.arange(model.design.width), [model.design.missing_columns[key] for key in columns]
    )
    frees = [np.tile(own.free & is_used, model.equations) for own in first]
    modes = [np.tile(own.fit * free, (count, 1)) for own, free in zip(first, frees, strict=True)]
    centre = _input_sums(fitter, plain, np.zeros(plain.width), 1)[0][0]
    for cycle in counted(range(_CYCLES[1]), "Cycles of imputation", may_end_early=True):
        causes = [fitter.on(is_competing=bool(cause)) for cause in range(len(first))]
        (means, products, rows), *sums = fitter.federation.together(
            partial(_input_sums, fitter, plain, centre, count),
            *(partial(own.likelihood, at) for own, at in zip(causes, modes, strict=True)),
        )
        inputs = [
            _drawn_inputs(plain, columns, *own, rows, random)
            for own in zip(means, products, strict=True)
        ]
        drawn = [_drawn_fits(fitter, *own, random) for own in zip(sums, modes, frees, strict=True)]
        draw = Draw(
            cycle=cycle,
            columns=columns,
            fits=np.stack([own.fits for own in drawn], axis=1).reshape(
                count, -1, model.design.width
            ),
            variances=drawn[0].variances,
            spread=fitter.spread,
            means=np.array([own[0] for own in inputs]),
            precisions=np.array([own[1] for own in inputs]),
            within_site=fitter.is_within_site,
            chain=len(fitter.sites),
        )
        fitter, modes = fitter.on(draw=draw), [own.modes for own in drawn]
        # Each cycle keeps about that part of the last one's error which the missing values hold.
        kept = min(_MOST_KEPT, max(share**0.5, *(own.lost for own in drawn)))
        if cycle + 1 >= _CYCLES[0] and kept ** (cycle + 1) < _FORGOTTEN:
            break
    return fitter


class _Drawn(NamedTuple):
    """`lost` is the largest share of the fit's variance, in any direction, between the imputations."""

    modes: np.ndarray
    fits: np.ndarray
    variances: np.ndarray
    lost: float


def _drawn_fits(
    fitter: Fitter,
    found: Likelihood,
    modes: np.ndarray,
    free: np.ndarray,
    random: np.random.Generator,
) -> _Drawn:
    """For each imputation, one Newton step from its last mode, and a draw from the normal about that."""
    model = fitter.model
    penalties = model.penalties(fitter.penalty, LEAST_PENALTY).reshape(model.shape)
    penalties[:, 1 : model.design.number_columns.start] += _LEVEL_PENALTY
    modes, noise, variances = modes.copy(), np.zeros_like(modes), np.ones(len(modes))
    for place, mode in enumerate(modes):
        _, gradient, hessian = found.penalised(place, penalties.ravel(), mode - model.null)
        own, rows = hessian[np.ix_(free, free)], found.rows[place]
        root = np.linalg.cholesky(own + _JITTER * np.diag(own.diagonal()))
        whitened = solve_triangular(root, gradient[free], lower=True)
        if model.is_linear:
            left = max(found.pearson[place] - whitened @ whitened, 1e-12 * rows)
            variances[place] = left / random.chisquare(max(1, rows - free.sum()))
        # About the root mean square change of the predictor.
        reach = np.sqrt(whitened @ whitened / max(hessian[0, 0], 1))
        mode[free] -= solve_triangular(root.T, whitened) / max(1, reach / _LONGEST_STEP)
        noise[place, free] = solve_triangular(root.T, random.normal(size=free.sum()))
    apart = (modes - modes.mean(axis=0))[:, free] @ root
    ratio = float(np.linalg.norm(apart, 2) ** 2 / (len(modes) - 1) / variances.mean())
    lost = ratio / (1 + ratio)
    return _Drawn(modes, modes + noise * np.sqrt(variances)[:, None], variances, lost)


def _input_sums(
    fitter: Fitter, plain: DesignMatrix, centre: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """For each imputation the inputs' means and their products about the means, and the number of rows."""
    fits, length = (
        np.zeros((fitter.count, fitter.model.parameters)),
        plain.width * (plain.width + 3) // 2,
    )
    sums = fitter.total(
        InputProducts, fits, length, centre=centre, within_site=fitter.is_within_site
    )
    sums, rows = np.resize(sums, (count, length)), float(sums[0, 0])
    means, products = (
        sums[:, : plain.width] / rows,
        sums[:, plain.width :].take(triangle_places(plain.width), axis=1),
    )
    if not fitter.is_within_site:
        products -= rows * (means - centre)[:, :, None] * (means - centre)[:, None]
    return means, products, rows


def _drawn_inputs(
    plain: DesignMatrix,
    columns: tuple[str, ...],
    means: np.ndarray,
    products: np.ndarray,
    rows: float,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The `means` and `precisions` of a `Draw`, from their normal and Wishart posterior."""
    is_used = products.diagonal() > 1e-9
    is_used[[0, *(plain.missing_columns[key] for key in columns)]] = False
    is_used[plain.number_columns] &= [not number.factors for number in plain.schema.numbers]
    kept, size = np.ix_(is_used, is_used), is_used.sum()
    root = np.linalg.cholesky(products[kept] + _RIDGE * np.diag(products.diagonal()[is_used]))
    # Bartlett's decomposition.
    lower = np.tril(random.normal(size=(size, size)), -1)
    lower += np.diag(np.sqrt(random.chisquare(max(rows - 1, size + 1) - np.arange(size))))
    factor, precision = np.linalg.solve(root.T, lower), np.zeros_like(products)
    precision[kept] = factor @ factor.T
    covariance, drawn = np.zeros_like(products), means.copy()
    covariance[kept] = (inverse := np.linalg.inv(factor)).T @ inverse
    drawn[is_used] += inverse.T @ random.normal(size=size) / rows**0.5
    found = []
    for block in input_blocks(plain, columns):
        own, levels = precision[block.columns], np.array(block.columns)[is_used[block.columns]]
        if block.kind == "category":
            own[np.ix_(levels - block.start, levels)] -= np.linalg.inv(
                covariance[np.ix_(levels, levels)]
            )
            shares = np.maximum(drawn[block.columns], means[block.columns] / 2)
            shares[plain.missing_columns[block.key] - block.start] = 0
            drawn[block.columns] = shares / shares.sum()
        else:
            # A column that is constant within each site stays so.
            own[0, block.start] = own[0, block.start] or 1 / _RIDGE
        found.append(own)
    return drawn, np.vstack(found)


def with_indicators(fitter: Fitter, found: Estimate, columns: tuple[str, ...]) -> np.ndarray:
    """The fit for new rows: its coefficients stay, and a missing value gets the effect that fits best."""
    model, free = fitter.model, np.zeros(fitter.model.shape, bool)
    free[:, [model.design.missing_columns[key] for key in columns]] = True
    plain = fitter.for_new_rows(found)
    penalties = np.full(model.parameters, LEAST_PENALTY)
    return minimise(plain.likelihood, found.fit[None], free.ravel(), plain.steps, penalties).points[
        0
    ]
