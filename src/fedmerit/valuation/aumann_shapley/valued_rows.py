"""A site's part in the Aumann-Shapley value: sums over its rows, with copies dropped."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit, logit, stdtrit

from fedmerit.core.randomness import mixed, stream
from fedmerit.data.copies.exact import content_hashes, find_originals
from fedmerit.data.encoding import Rows, join_rows
from fedmerit.data.schema import Schema, Target
from fedmerit.data.scoring.risk_sets import RiskSets
from fedmerit.federation.disclosure import Rule, merged, people_in_each
from fedmerit.valuation.aumann_shapley.basis import (
    GROUPS,
    SKETCH_BUCKETS,
    Basis,
    FoldSums,
    PathPoint,
    basis_of,
)

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs

_FOLDS, _CELLS_AT_ONCE, _FEWEST_HASHED = 5, 2**18, 20
_MOST_KEPT_CELLS, _MOST_VIEWED = 2**23, 20_000
# The share of a row that a class gets where a site has none of it, to keep its intercept finite.
PSEUDO_ROW = 0.1


class ValuedRows:
    """Each row's fold follows from its content, so a row held by two sites never judges itself."""

    def __init__(self, rows: Rows, schema: Schema, name: str, seed: int, rule: Rule) -> None:
        if rows.kin is not None:
            # Among identical rows the first ones count, and these must be of different kin.
            firsts = np.unique(mixed(content_hashes(rows), rows.kin), return_index=True)[1]
            rows = rows.take(np.argsort(~np.isin(np.arange(len(rows)), firsts), stable=True))
        originals, self._schema, self._rule = find_originals(rows), schema, rule
        common = _common_key(seed)
        own = int(stream(seed, name, "valuation").integers(2**62))
        # Hashes of a few rows would help to guess them, and could agree by chance.
        enough, hashes = max(_FEWEST_HASHED, rule.least), originals.hashes
        self.fingerprint = int(hashes.sum()) % 2**48 if len(hashes) >= enough else 0
        distinctive = hashes[originals.distinctive]
        self._distinctive = distinctive if len(distinctive) >= enough else distinctive[:0]
        # Honest repeats at several sites are independent, and must not fall into one fold together.
        units = mixed(hashes, np.where(originals.distinctive, common, own))
        if (together := rows.persons if rows.kin is None else rows.kin) is not None:
            units = mixed(together[originals.places], common)
        units, which, counts = np.unique(units, return_inverse=True, return_counts=True)
        self.units, self.copies = len(units), len(rows) - len(which)
        order = np.argsort(units[which] % np.uint64(_FOLDS), stable=True)
        self.rows = replace(rows, groups=None, folds=None).take(originals.places[order])
        self.hashes, self.weights = units[which][order], 1 / counts[which][order]
        self._last_basis: Basis | None = None
        self._kept: list[tuple[slice, SparseInputs]] = []
        self._sums: dict[bytes, np.ndarray] = {}

    def folds(self, count: int) -> np.ndarray:
        """Each row's, ascending."""
        return folds_of(self.hashes, count)

    def by_fold(self, count: int) -> list[Rows]:
        ends = self.folds(count).searchsorted(np.arange(count + 1))
        return [self.rows.take(slice(*ends[fold : fold + 2])) for fold in range(count)]

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        """`[rows, K]` values, summed over each person or set of near-copies."""
        which = np.unique(self.hashes, return_inverse=True)[1]
        return np.column_stack([np.bincount(which, own) for own in values.T])

    def sketch(self) -> np.ndarray:
        signs = 1 - 2.0 * (self._distinctive >> np.uint64(63))
        buckets = (self._distinctive % np.uint64(SKETCH_BUCKETS)).astype(int)
        return np.append(len(signs), np.bincount(buckets, signs, SKETCH_BUCKETS))

    def label_counts(self, cuts: np.ndarray) -> np.ndarray:
        counts = np.array([self.weights @ (self.rows.targets <= cut) for cut in cuts])
        return (counts / self._rule.least).round() * self._rule.least

    def sums(self, point: PathPoint) -> np.ndarray:
        """Packed `FoldSums`. Its own value needs them again, so it keeps them unless its rows are smaller."""
        key = repr(point.model_dump(exclude={"model"})).encode() + point.model.tobytes()
        if (sums := self._sums.get(key)) is None:
            sums = self._fold_sums(point)
            if len(sums) <= len(self.rows) * point.basis.width:
                self._sums[key] = sums
        return sums

    def _fold_sums(self, point: PathPoint) -> np.ndarray:
        # Imported on use, since most of a site's processes never need the compiler.
        from fedmerit.valuation.aumann_shapley import loops

        (equations, width), folds, basis = point.model.shape, point.folds, self._basis(point)
        places, draws = self.folds(folds), GROUPS // folds
        outputs = self.outputs(point, point.model)
        residuals, curvatures = self.derivatives(outputs, point, point.own_intercept)
        # One person whom the model weighs far above the rest would show in every row of a Hessian.
        if len(curvatures) >= 4 * (least := self._rule.least):
            curvatures = np.minimum(curvatures, np.partition(curvatures, -least, axis=0)[-least])
        # The first input is a constant, so its sums are those of the derivatives themselves.
        sums = np.zeros((folds, (1 + draws) * equations, 1 + width))
        drawn = np.zeros((folds, draws))
        hessians = np.zeros((equations, folds, (1 + width) * (2 + width) // 2))
        for part, inputs in self._inputs(basis):
            factors = factors_of(self.hashes[part], draws)
            weights = factors[..., None] * residuals[part, None]
            inputs.add_sums(sums, weights.reshape(len(factors), -1), places[part])
            drawn += (places[part] == np.c_[:folds]) * self.weights[part] @ factors[:, 1:]
            for own, weights in zip(hessians, curvatures[part].T, strict=True):
                inputs.add_products(own, weights, places[part], 1 + width)
        sums = sums.reshape(-1, equations, 1 + width)
        sums, hessians = loops.centred(sums, hessians, point.own_intercept)
        gradients, *_ = sums = sums.reshape(folds, 1 + draws, equations, width).swapaxes(0, 1)
        deviations = sums[1:] - drawn.T[..., None, None] * gradients.sum(axis=0) / self.units
        return FoldSums.packed(self.units, gradients, widening(self.units) * deviations, hessians)

    def thinned(self) -> "ValuedRows":
        """A part of a large site's rows, which weighs as all of them."""
        if (step := -(-len(self.rows) // _MOST_VIEWED)) == 1:
            return self
        view, part = copy(self), slice(0, None, step)
        view.rows, view.hashes = self.rows.take(part), self.hashes[part]
        view.weights, view._last_basis, view._sums = self.weights[part] * step, None, {}
        return view

    def own_view(self, folds: int) -> "ValuedRows | None":
        """The rows behind gradients that are seen to be this site's own, unless a fold is too small.

        Each fold is merged by itself. Every row also has a secret weight: the analyst has the exact
        total, and the sites' own parts would otherwise leave just the merged people over.
        """
        view = copy(self.thinned())
        parts = [merged(part, self._schema, self._rule) for part in view.by_fold(folds)]
        if not all(map(len, parts)):
            return None
        secret = 1 if self._rule.is_off else 2 * _uniform(view.hashes, GROUPS)
        view.rows, view.weights = join_rows(parts), view.weights * secret
        view._last_basis, view._sums = None, {}
        return view

    def fold_gradients(
        self, point: PathPoint, models: np.ndarray, shifts: np.ndarray
    ) -> np.ndarray:
        """`[nodes, 2, folds, equations, width]`: at each fold's model, outside that fold and inside it."""
        (nodes, folds, equations, width), places = shifts.shape, self.folds(point.folds)
        inputs = self._basis(point).as_sparse(self.rows)
        found = np.zeros((nodes, 2, folds, equations, width))
        self._without_few(inputs.numbers, places, point)
        for own, model, shift in zip(found, models, shifts, strict=True):
            stack = np.pad(np.concatenate([model[None], shift]), ((0, 0), (0, 0), (1, 0)))
            outputs = inputs.times(stack.reshape(-1, 1 + width)).reshape(-1, 1 + folds, equations)
            residuals, curvatures = self.derivatives(outputs[:, 0].copy(), point)
            shares = (curvatures / curvatures.sum(axis=0).clip(1e-300))[:, None]
            moves = outputs[:, 1:] - (shares * outputs[:, 1:]).sum(axis=0)
            weights = np.hstack([shares, residuals[:, None] + curvatures[:, None] * moves])
            sums = np.zeros((folds, (1 + folds) * equations, 1 + width))
            inputs.add_sums(sums, weights.reshape(len(places), -1), places)
            sums = sums.reshape(folds, 1 + folds, equations, 1 + width)
            centred = sums[:, 1:, :, 1:] - sums[:, 1:, :, :1] * sums[:, 0, :, 1:].sum(axis=0)
            inside = centred[np.arange(folds), np.arange(folds)]
            own[:] = centred.sum(axis=0) - inside, inside
        return found

    def _without_few(self, numbers: np.ndarray, places: np.ndarray, point: PathPoint) -> None:
        """Within each fold, silence the random features that a few people have, or lack."""
        features, persons = point.basis.features - len(point.basis.idle), self.rows.persons
        for fold in range(point.folds if features else 0):
            rows = slice(*places.searchsorted([fold, fold + 1]))
            own, block = None if persons is None else persons[rows], numbers[rows, -features:]
            sides = np.array([people_in_each(block > 0, own), people_in_each(block == 0, own)])
            block[:, self._rule.is_few(sides).any(axis=0)] = 0

    def _basis(self, point: PathPoint) -> Basis:
        """Looking one up hashes the whole schema."""
        if (last := self._last_basis) is None or last.shape != point.basis:
            last = self._last_basis = basis_of(self._schema, point.basis)
            self._kept = []
        return last

    def outputs(self, point: PathPoint, models: np.ndarray) -> np.ndarray:
        """`[rows, K]`, for `[K, width]` models."""
        fits, parts = np.pad(models, ((0, 0), (1, 0))), self._inputs(self._basis(point))
        return np.concatenate([inputs.times(fits) for _, inputs in parts])

    def input_sums(self, point: PathPoint) -> np.ndarray:
        """After the units."""
        sums = np.zeros((1, 1, 1 + point.basis.width))
        for part, inputs in self._inputs(self._basis(point)):
            inputs.add_sums(sums, self.weights[part, None], np.zeros(len(inputs.ones), int))
        return sums[0, 0] * point.weight

    def _inputs(self, basis: Basis) -> Iterator[tuple[slice, "SparseInputs"]]:
        """Every point of the path needs the same ones, so a site of modest size keeps them."""
        if len(self.rows) * basis.shape.width > _MOST_KEPT_CELLS:
            return self._fresh_inputs(basis)
        self._kept = self._kept or list(self._fresh_inputs(basis))
        return iter(self._kept)

    def _fresh_inputs(self, basis: Basis) -> Iterator[tuple[slice, "SparseInputs"]]:
        step = max(256, _CELLS_AT_ONCE // max(basis.shape.width, basis.design.width))
        for part in (slice(start, start + step) for start in range(0, len(self.rows), step)):
            yield part, basis.as_sparse(self.rows.take(part))

    def labels(self, point: PathPoint) -> np.ndarray:
        return labels_of(self.rows, self._schema.target, point)

    def derivatives(
        self, outputs: np.ndarray, point: PathPoint, own_intercept: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's weighted loss, differentiated once and twice by its outputs."""
        from fedmerit.valuation.aumann_shapley import loops

        labels, weights = self.labels(point), self.weights * point.weight
        if self.rows.times is not None:
            expected = _expected_events(outputs, self.rows, labels, weights)
            return weights[:, None] * (expected - labels), weights[:, None] * expected
        shares = weights / weights.sum()
        if not self._schema.target.classes:
            errors = outputs - labels
            return weights[:, None] * (errors - own_intercept * shares @ errors), weights[:, None]
        if own_intercept:
            least = PSEUDO_ROW / self.units
            rates = np.minimum(np.maximum(shares @ labels, least), 1 - least)
            chances = loops.calibrated(np.ascontiguousarray(outputs), shares, rates)
        else:
            chances = shared_chances(outputs, self._schema.target)
        return weights[:, None] * (chances - labels), weights[:, None] * chances * (1 - chances)


@cache
def _common_key(seed: int) -> int:
    return int(stream(seed, "valuation").integers(2**62))


def folds_of(hashes: np.ndarray, count: int) -> np.ndarray:
    return (hashes % np.uint64(_FOLDS)).astype(int) * count // _FOLDS


def labels_of(rows: Rows, target: Target, point: PathPoint) -> np.ndarray:
    """`[rows, equations]`."""
    targets = rows.targets.astype(float)[:, None]
    if not target.classes:
        return point.scores[point.cuts.searchsorted(targets)]
    if point.rare_classes:
        sizes = [0 if i in point.rare_classes else c.rows for i, c in enumerate(target.classes)]
        targets[np.isin(targets, point.rare_classes)] = np.argmax(sizes)
    return targets if target.outputs == 1 else (targets == np.arange(target.outputs)) * 1.0


def shared_chances(outputs: np.ndarray, target: Target) -> np.ndarray:
    """With the intercepts of all sites' rows together."""
    rows = np.array([group.rows for group in target.classes])
    return expit(outputs + logit(rows / rows.sum())[-outputs.shape[-1] :])


def _uniform(hashes: np.ndarray, draw: int | np.ndarray) -> np.ndarray:
    return (mixed(hashes, draw) >> np.uint64(11)) / 2.0**53


def factors_of(hashes: np.ndarray, draws: int) -> np.ndarray:
    """For each row a one, and then weights about zero whose squares are expected to add up to one.

    Unlike groups of rows, each such replicate covers everyone in its fold.
    """
    factors = np.ones((len(hashes), 1 + draws))
    factors[:, 1:] = (_uniform(hashes[:, None], np.arange(draws)) - 0.5) * (12 / draws) ** 0.5
    return factors


@cache
def widening(units: int) -> float:
    if units < 2:
        return 0.0
    unbiased = (units / (units - 1) * (GROUPS - 1) / GROUPS) ** 0.5
    # Few rows know their own noise poorly, and intervals assume the freedom of all replicates.
    return float(unbiased * stdtrit(min(units, GROUPS) - 1, 0.975) / stdtrit(GROUPS - 1, 0.975))


def _expected_events(
    outputs: np.ndarray, rows: Rows, events: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The Poisson form of a Cox model (Whitehead 1980). The site's baseline hazard is its intercept."""
    assert rows.times is not None
    sets, expected = RiskSets(rows.times, events[:, 0] > 0, rows.entries), np.empty_like(outputs)
    expected[sets.order, 0] = sets.breslow(outputs[sets.order, 0], weights[sets.order])
    return expected
