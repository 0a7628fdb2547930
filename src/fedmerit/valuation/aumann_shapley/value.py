"""A numeric label's normal scores, from pooled ranks. On its own scale a few large values decide.

Rows that two sites both hold. They count once, in equal parts for each.

The Aumann-Shapley value (Aumann and Shapley 1974), with every row a vanishing player.

Give site i's loss L_i the weight t_i, and let θ(t) minimise Σ t_i L_i(θ) + |θ|²/2. With U minus the
held-out loss, g_i the site's gradient and H the total Hessian,

    φ_i = ∫ ∂U/∂t_i dt = -∫ ∇U(θ(t))ᵀ (tH + I)⁻¹ g_i dt,  along t_1 = ... = t_N = t.

Each fold judges a model of the others, which is one Newton step from the shared θ(t). So the sums
that train are the sums that judge, and no site reports a score. The path ends where U is greatest:
beyond that point rows only overfit. The coordinator sees only totals, and each site works out its φ_i.
"""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np
from scipy.special import ndtr, ndtri

from fedmerit.core.errors import InputError
from fedmerit.core.limits import chunks
from fedmerit.data.design import DesignMatrix
from fedmerit.data.schema import Schema
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Sums
from fedmerit.models.training.records import BasisSize
from fedmerit.valuation.aumann_shapley.basis import SKETCH_BUCKETS, PathPoint
from fedmerit.valuation.aumann_shapley.path import Node, Path, own_values, weights_to_peak
from fedmerit.valuation.aumann_shapley.planning import TOO_FEW, choose_folds, choose_inputs
from fedmerit.valuation.aumann_shapley.queries import (
    FoldGradients,
    FoldSlope,
    LabelCounts,
    RowSketch,
)
from fedmerit.valuation.aumann_shapley.records import (
    GROUPS,
    Overlap,
    RowValues,
    ValuedInputs,
    ValuedSite,
)

_LEVELS, _REFINEMENTS = ndtr(np.linspace(-2.3, 2.3, 15)), 5


def normal_scores(federation: Federation) -> tuple[np.ndarray, np.ndarray]:
    """Cuts of the standardised label, and a score of unit variance for each bin between them."""
    # The outermost cuts hold all but a billionth of any distribution (Chebyshev).
    asked, found = np.sinh(np.linspace(-11, 11, 23)), dict[float, float]()
    for _ in range(_REFINEMENTS):
        counts = federation.total(LabelCounts(shape=asked.shape, cuts=asked))
        found |= dict(zip(asked.tolist(), counts.tolist(), strict=True))
        cuts, below = np.array(sorted(found.items())).T
        # A site that leaves between two requests would otherwise make the counts fall.
        below = np.maximum.accumulate(below) / max(1, below.max())
        asked = np.interp(_LEVELS, below, cuts)
    edges = np.concatenate([[0], below, [1]])
    scores, shares = ndtri(((edges[:-1] + edges[1:]) / 2).clip(0.005, 0.995)), np.diff(edges)
    scores -= shares @ scores
    return cuts, scores / max(1e-9, (shares @ scores**2) ** 0.5)


# In standard errors, beyond the largest that chance gives among all pairs.
_SAFETY = 2.5


def find_overlaps(sketches: Mapping[str, np.ndarray]) -> list[Overlap]:
    """From each site's `RowSketch`."""
    found, holders = {}, dict[float, list[str]]()
    sites = [site for site, own in sketches.items() if own[4:].any()]
    if len(sites) > 1:
        table = np.array([sketches[site] for site in sites])
        # In units, since a person may have several rows.
        sizes = np.minimum(table[:, 0], table[:, 3])
        directions = table[:, 4:] / np.linalg.norm(table[:, 4:], axis=1, keepdims=True)
        least = (2 * math.sqrt(math.log(len(sites))) + _SAFETY) / math.sqrt(SKETCH_BUCKETS)
        for part in chunks(len(sites), 8 * len(sites)):
            cosines = directions[part] @ directions.T
            for row, other in np.argwhere(cosines > least).tolist():
                if (one := part.start + row) < other:
                    pair = sizes[[one, other]]
                    found[sites[one], sites[other]] = min(
                        cosines[row, other] * pair.prod() ** 0.5, *pair
                    )
    for site, own in sketches.items():
        if fingerprint := own[2]:
            holders.setdefault(fingerprint, []).append(site)
    for same in holders.values():
        found |= {(a, b): min(sketches[a][0], sketches[b][0]) for a, b in combinations(same, 2)}
    return [Overlap(sites=pair, rows=round(rows, 6)) for pair, rows in sorted(found.items())]


def row_weights(units: Mapping[str, int], overlaps: list[Overlap]) -> dict[str, float]:
    """
    >>> row_weights({"a": 100, "b": 400, "c": 50}, [Overlap(sites=("a", "b"), rows=100)])
    {'a': 0.5, 'b': 0.875, 'c': 1.0}
    """
    shared = dict.fromkeys(units, 0.0)
    for overlap in overlaps:
        for site in overlap.sites:
            shared[site] += overlap.rows / units[site]
    return {site: 1 - part / 2 if part <= 1 else 1 / (1 + part) for site, part in shared.items()}


# Nodes lie evenly in log(t + t0), this far apart. t0 is _START over the number of rows.
_SPACING, _START, _LAST_TIME = 0.9, 0.3, 30
_MOST_IN_MATRIX = 60


def value_rows(
    federation: Federation, schema: Schema, size: BasisSize, also_withheld: np.ndarray | None = None
) -> RowValues:
    """`also_withheld` are columns of the design that other totals of the study would otherwise show."""
    sites, target = (
        [site for site in federation.sites if site not in federation.lost],
        schema.target,
    )
    request = RowSketch(shape=(3 if federation.totals else 4 + SKETCH_BUCKETS,))
    sketches = {s: r.sums for s, r in federation.ask(dict.fromkeys(sites, request), Sums).items()}
    units, overlaps = {site: int(sketches[site][0]) for site in sites}, find_overlaps(sketches)
    weights = row_weights(units, overlaps)
    if (chosen := choose_folds(federation, schema)) is None:
        raise InputError(f"aumann-shapley {TOO_FEW}. Start again with another --measure.")
    # Validation rows have no site. With intercepts by site, nobody could teach their subgroups' rates.
    is_shared, (folds, rare_classes) = federation.has_validator and target.time is None, chosen
    basis = choose_inputs(federation, schema, size, folds, is_shared, also_withheld)
    cuts, scores = (np.zeros(0), np.zeros(1)) if target.classes else normal_scores(federation)
    point = PathPoint(
        model=np.zeros((target.outputs, basis.width)),
        basis=basis,
        own_intercept=not is_shared,
        folds=folds,
        cuts=cuts,
        scores=scores,
        rare_classes=rare_classes,
    )
    path = Path(federation, weights, {site: units[site] * weights[site] for site in sites})
    start = _START / sum(path.rows.values())
    places = start * np.exp(np.arange(0, math.log(_LAST_TIME / start), _SPACING))
    path.follow(point, places - start)
    places = places[: len(path.nodes)]
    parts, end = weights_to_peak(np.array([node.total for node in path.nodes]) * places[:, None])
    steps = parts * places[:, None] * _SPACING
    found = own_values(path, steps, federation.rule.is_few(list(units.values())))
    values = found.values
    errors = (values[:, 1:] - values[:, :1]) * math.sqrt(GROUPS / (GROUPS - 1))
    slopes = {} if federation.totals else _slopes(path, path.nodes[round(end)])
    has_matrix = (
        not (federation.totals or federation.has_validator) and len(sites) <= _MOST_IN_MATRIX
    )
    by_judge = _by_judge(path, steps[:, 0], values[:, 0]) if has_matrix else {}
    return RowValues(
        number=0,
        lost=tuple(sorted(federation.lost)),
        sites={
            site: ValuedSite(
                units=units[site],
                copies=int(sketches[site][1]),
                weight=round(weights[site], 9),
                value=_rounded(values[i, 0]),
                errors=tuple(_rounded(error, 5) for error in errors[i]),
                slope=slopes.get(site),
                by_judge={judge: _rounded(own[i]) for judge, own in by_judge.items()},
            )
            for i, site in enumerate(sites)
        },
        overlaps=tuple(overlaps),
        folds=point.folds,
        penalty=_rounded(1 / (start * math.exp(end * _SPACING)), 3),
        unexplained=round(found.unexplained, 6),
        corrected=tuple(found.corrected),
        inputs=ValuedInputs(
            linear=basis.linear,
            features=basis.features - len(basis.idle),
            merged=DesignMatrix(schema).left_out(basis.withheld),
            rare_classes=tuple(target.classes[place].name for place in rare_classes),
        ),
    )


def _slopes(path: Path, node: Node) -> dict[str, tuple[float, float]]:
    request = FoldSlope(shape=(2,), point=node.point, models=node.point.model + node.shifts[..., 0])
    found = path.federation.sums(dict.fromkeys(path.weights, request))
    return {s: (_rounded(own[0], 4), _rounded(own[1], 4)) for s, own in found.items() if own[1] > 0}


def _by_judge(path: Path, steps: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """Every site's value as each judge's rows see it. Weighted by those rows, they add up to `values`."""
    nodes, steps = (
        [node for node, step in zip(path.nodes, steps, strict=True) if step],
        steps[steps != 0],
    )
    shifts = np.array([node.shifts[..., 0] for node in nodes])
    if not shifts.size:
        return {}
    query = FoldGradients(
        shape=(len(nodes), 2, *shifts.shape[1:]),
        point=nodes[0].point,
        models=np.array([node.point.model for node in nodes]),
        shifts=shifts,
    )
    asked = {
        site: query.model_copy(update={"point": own})
        for site, own in path.points(query.point).items()
    }
    own, rows = (
        np.array(list(path.federation.sums(asked).values())),
        np.array(list(path.rows.values())),
    )
    judged = [
        node.inverse @ np.moveaxis(own[:, n, 1], 0, -1) * steps[n] for n, node in enumerate(nodes)
    ]
    matrix = own[:, :, 0].reshape(len(own), -1) @ np.reshape(judged, (-1, len(own))) / rows
    if not (judges := np.count_nonzero(own.reshape(len(own), -1), axis=1) > 0).any():
        return {}
    matrix += (values - matrix[:, judges] @ rows[judges] / rows[judges].sum())[:, None]
    return {site: matrix[:, place] for place, site in enumerate(path.rows) if judges[place]}


def _rounded(number: float, digits: int = 9) -> float:
    """Without the last bits, which depend on how a machine's libraries order their sums."""
    return float(f"{number:.{digits}g}") + 0.0
