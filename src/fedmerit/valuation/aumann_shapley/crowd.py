"""`ValuedRows` for every site of a crowd at once. Arrays are `[sites, rows, ...]`, padded with zeros."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fedmerit.data.schema import Schema
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.site.crowd import Stacked
from fedmerit.valuation.aumann_shapley.basis import (
    GROUPS,
    BasisShape,
    FoldSums,
    PathPoint,
    basis_of,
    complement,
)
from fedmerit.valuation.aumann_shapley.valued_rows import (
    PSEUDO_ROW,
    ValuedRows,
    factors_of,
    folds_of,
    labels_of,
    shared_chances,
    widening,
)


class ValuedCrowd:
    def __init__(self, each: Sequence[ValuedRows], schema: Schema, rule: Rule) -> None:
        self.stacked, self.schema, self.rule = Stacked.of([own.rows for own in each]), schema, rule
        self.units = np.array([own.units for own in each])
        self.weights = self.stacked.padded(np.concatenate([own.weights for own in each]))
        self._hashes = np.concatenate([own.hashes for own in each])
        self._inputs: dict[BasisShape, np.ndarray] = {}
        self._shares: dict[int, np.ndarray] = {}

    def by_fold(self, count: int) -> Stacked:
        sets = count * self.stacked.sets + folds_of(self._hashes, count)
        return Stacked(self.stacked.rows, np.bincount(sets, minlength=count * len(self.units)))

    def folds(self, count: int) -> np.ndarray:
        return self.stacked.padded(folds_of(self._hashes, count))

    def inputs(self, point: PathPoint) -> np.ndarray:
        if point.basis not in self._inputs:
            found = basis_of(self.schema, point.basis).of(self.stacked.rows)
            self._inputs = {point.basis: self.stacked.padded(found)}
        return self._inputs[point.basis]

    def outputs(self, point: PathPoint, models: np.ndarray) -> np.ndarray:
        """For `[K, width]` models."""
        return _times(self.inputs(point), models.T)

    def labels(self, point: PathPoint) -> np.ndarray:
        return self.stacked.padded(labels_of(self.stacked.rows, self.schema.target, point))

    def derivatives(
        self, outputs: np.ndarray, point: PathPoint, own_intercept: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        from fedmerit.valuation.aumann_shapley import loops

        labels, weights = self.labels(point), self.weights[..., None] * point.weight
        if not self.schema.target.classes:
            errors = outputs - labels
            return weights * (errors - own_intercept * self._row_shares[:, None] @ errors), weights
        if own_intercept:
            least = PSEUDO_ROW / self.units[:, None]
            rates = (self._row_shares[:, None] @ labels)[:, 0].clip(least, 1 - least)
            given = np.ascontiguousarray(outputs), self._row_shares, rates, self.stacked.sizes
            chances = loops.each_calibrated(*given)
        else:
            chances = shared_chances(outputs, self.schema.target)
        return weights * (chances - labels), weights * chances * (1 - chances)

    def total(self, point: PathPoint) -> np.ndarray:
        """Of the sites' packed `FoldSums`."""
        folds, width = point.folds, point.basis.width
        shares, upper = self._sum_shares(folds), np.triu_indices(width)
        members = self.folds(folds).ravel() == np.c_[:folds]
        sums, hessians = [], []
        for inputs, residuals, curvatures in self._equations(point):
            sums.append(_flat(shares * residuals[..., None]).T @ _flat(inputs))
            scaled = _flat(inputs * np.sqrt(curvatures)[..., None])
            hessians.append([(own.T @ own)[upper] for own in (scaled[rows] for rows in members)])
        return FoldSums.packed(self.units.sum(), np.stack(sums, 1), np.stack(hessians, 1))

    def gradients(self, point: PathPoint) -> np.ndarray:
        """`[sites, folds + GROUPS, equations, width]`: by fold, and then the deviations."""
        shares, each = self._sum_shares(point.folds), self._equations(point)
        return np.stack([(shares * own[..., None]).mT @ inputs for inputs, own, _ in each], 2)

    def marginal_values(
        self, point: PathPoint, shifts: np.ndarray, directions: np.ndarray
    ) -> np.ndarray:
        """`[sites, 1 + GROUPS]`, from the rows, since a site's Hessians would be far larger."""
        folds, shares, found = point.folds, self._sum_shares(point.folds), 0
        outside = np.moveaxis(complement(self.folds(folds) == np.c_[:folds][..., None]), 0, -1)
        # What each replicate's value gains from each gradient, and then from each deviation.
        groups, worth = np.arange(GROUPS), np.zeros((folds + GROUPS, *directions.shape[1:]))
        worth[:folds] = complement(directions)
        worth[folds + groups, ..., 1 + groups] = -worth[groups % folds, ..., 1 + groups]
        for place, (inputs, residuals, curvatures) in enumerate(self._equations(point)):
            sums = (shares * residuals[..., None]).mT @ inputs
            found += sums.reshape(len(sums), -1) @ _flat(worth[:, place])
            moves = _times(inputs, np.hstack([*shifts[:, place]]))
            moves *= _times(inputs, np.hstack([*directions[:, place]]))
            weights = (curvatures[..., None] * outside).reshape(len(sums), 1, -1)
            found += (weights @ moves.reshape(len(sums), -1, 1 + GROUPS))[:, 0]
        return np.asarray(found)

    def leverages(self, point: PathPoint, probes: np.ndarray) -> np.ndarray:
        curvatures, found = self.derivatives(self.outputs(point, point.model), point)[1], 0
        for own, weights in zip(probes.swapaxes(0, 1), np.moveaxis(curvatures, 2, 0), strict=True):
            outputs = self.outputs(point, own)
            outputs = _centred(outputs, weights) if point.own_intercept else outputs
            found += weights * np.einsum("srp,srp->sr", outputs, outputs)
        return np.asarray(found)

    def capped(self, values: np.ndarray) -> np.ndarray:
        """At each site's largest but so many as the rule wants. The values are not negative."""
        place = -min(self.rule.least, values.shape[1])
        return np.minimum(values, np.partition(values, place, axis=1)[:, place, None])

    def _equations(self, point: PathPoint) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each: the inputs, less their mean if the intercept is fitted, and both derivatives."""
        inputs, outputs = self.inputs(point), self.outputs(point, point.model)
        residuals, curvatures = self.derivatives(outputs, point, point.own_intercept)
        is_capped = self.stacked.sizes[:, None, None] >= 4 * self.rule.least
        curvatures = np.where(is_capped, self.capped(curvatures), curvatures)
        for own, weights in zip(
            *(np.moveaxis(a, 2, 0) for a in (residuals, curvatures)), strict=True
        ):
            yield _centred(inputs, weights) if point.own_intercept else inputs, own, weights

    @cached_property
    def _row_shares(self) -> np.ndarray:
        return self.weights / self.weights.sum(axis=1, keepdims=True)

    def _sum_shares(self, folds: int) -> np.ndarray:
        """`[sites, rows, folds + GROUPS]`: each row's factor in each gradient, then in each deviation."""
        if folds not in self._shares:
            members = self.folds(folds)[..., None] == np.arange(folds)
            factors = self.stacked.padded(factors_of(self._hashes, GROUPS // folds))
            shares = (factors[..., None] * members[:, :, None]).reshape(*self.weights.shape, -1)
            deviations = shares[..., folds:]
            deviations -= self.weights[:, None] @ deviations / self.units[:, None, None]
            deviations *= np.array(list(map(widening, self.units.tolist())))[:, None, None]
            self._shares[folds] = shares
        return self._shares[folds]


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(values.shape[0] * values.shape[1], values.shape[2])


def _times(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """In one product, and not one for each site."""
    return (_flat(values) @ matrix).reshape(*values.shape[:2], matrix.shape[1])


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return values - weights[:, None] @ values / weights.sum(axis=1).clip(1e-300)[:, None, None]
