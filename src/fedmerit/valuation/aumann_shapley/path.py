"""Where the Aumann-Shapley path ends: at the peak of the held-out utility.

Following the Aumann-Shapley path on the sites' masked totals.

Each site's value, which it computes itself from the totals, and the check that it told the truth.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.special import softmax

from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Ring, Routed, Sums
from fedmerit.valuation.aumann_shapley.basis import PathPoint
from fedmerit.valuation.aumann_shapley.queries import OwnValue, PadProducts, PathSums
from fedmerit.valuation.aumann_shapley.records import (
    MOST_UNEXPLAINED,
    FoldSums,
    complement,
    marginal_value,
    value_weights,
)


def weights_to_peak(heights: np.ndarray) -> tuple[np.ndarray, float]:
    """The trapezoid rule's weights up to the peak of an integral, and that place.

    `heights` is `[nodes, replicates]`, evenly spaced: on all rows, and then for a jackknife. Peaks
    that its error cannot tell apart share the weight. Each replicate judges them anew, so that
    intervals cover the choice. The first step is always covered, so that pure noise has errors too.

    >>> weights, end = weights_to_peak(np.array([[1.0, 2, -2, -1]]).T)
    >>> weights.ravel(), end
    (array([0.5  , 0.875, 0.125, 0.   ]), 1.5)
    """
    own, last = heights[:, 0], len(heights) - 1
    ends = [1.0] * bool(own[1] <= 0) + [float(last)] * bool(own[last] > 0)
    ends += [i + own[i] / (own[i] - own[i + 1]) for i in range(1, last) if own[i] > 0 >= own[i + 1]]
    covered = (np.array(ends)[:, None] - np.arange(last)).clip(0, 1)
    rules = np.pad(covered - covered**2 / 2, ((0, 0), (0, 1))) + np.pad(
        covered**2 / 2, ((0, 0), (1, 0))
    )
    gains = rules @ heights
    best = int(gains[:, 0].argmax())
    leads = gains - gains[best]
    errors = np.linalg.norm(leads - leads[:, :1], axis=1, keepdims=True)
    return rules.T @ softmax(leads / errors.clip(1e-12), axis=0), float(ends[best])


# A first rise, from the plain columns, can end before that from their interactions begins.
_FIRST_STOP, _FLAT = 0.3, 0.02
# One site's terms may be this many bits larger than the total's, in which gradients cancel.
_HEADROOM = 10
_MOST_HELD_BYTES = 2**28


@dataclass(frozen=True)
class Commitment:
    """The masked sums were sent before anyone knew how they would be valued, and so bind each site.

    Attributes:
        weights: The value is `unit` times these whole numbers, times a site's words.
        products: By site, its ring and that product on its masked words.
    """

    weights: np.ndarray
    unit: float
    products: dict[str, tuple[Ring, int]]


@dataclass(frozen=True)
class Node:
    """Derivatives by t at one point of the path. Last axes are on all rows, and then by replicate.

    Attributes:
        total: That of the utility.
        shifts: From the shared `point` to each fold's model.
        directions: What a unit of training gradient is worth to the judges.
        inverse: Of each fold's training Hessian.
    """

    point: PathPoint
    total: np.ndarray
    shifts: np.ndarray
    directions: np.ndarray
    inverse: np.ndarray
    commitment: Commitment | None


@dataclass(frozen=True)
class Path:
    """By site, the `weights` of its rows and how many then count."""

    federation: Federation
    weights: Mapping[str, float]
    rows: Mapping[str, float]
    nodes: list[Node] = field(default_factory=list)

    def follow(self, point: PathPoint, times: np.ndarray) -> None:
        """Until the utility has stopped rising."""
        identity, steepest = np.eye(point.model.shape[1]), 0.0
        for time, following in zip(times, [*times[1:], times[-1]], strict=True):
            node, total = self._node(point, time)
            self.nodes.append(node)
            steepest = max(steepest, time * node.total[0])
            if time > _FIRST_STOP and time * node.total[0] <= _FLAT * steepest:
                break
            slope = following * total.gradients.sum(axis=0) + point.model
            step = np.linalg.solve(
                following * total.hessians.sum(axis=0) + identity, slope[..., None]
            )
            point = point.model_copy(update={"model": point.model - step[..., 0]})

    def points(self, point: PathPoint) -> dict[str, PathPoint]:
        """For each site. Those of one weight share an object, which is then encoded once."""
        distinct = {w: point.model_copy(update={"weight": w}) for w in set(self.weights.values())}
        return {
            site: distinct[w]
            for site, w in self.weights.items()
            if site not in self.federation.lost
        }

    def _node(self, point: PathPoint, time: float) -> tuple[Node, FoldSums]:
        federation, shape = self.federation, (point.folds, *point.model.shape)
        query, masked = (
            PathSums(shape=(FoldSums.length(*shape),), point=point),
            dict[str, tuple[Ring, np.ndarray]](),
        )
        queries = {
            site: query.model_copy(update={"point": own})
            for site, own in self.points(point).items()
        }
        if federation.totals or 8 * query.shape[0] * len(queries) > _MOST_HELD_BYTES:
            packed = federation.total(queries)
        else:
            packed = federation.masked.total(queries, lambda site, *own: masked.update({site: own}))
        total = judge = FoldSums.unpacked(packed, *shape)
        judges = sum(self.rows.values())
        if federation.has_validator:
            judging = query.model_copy(
                update={"point": point.model_copy(update={"own_intercept": True})}
            )
            judge = FoldSums.unpacked(federation.sums({COORDINATOR: judging})[COORDINATOR], *shape)
            judges = judge.units
        inverse = np.linalg.inv(time * complement(total.hessians) + np.eye(shape[2]))
        shifts = -inverse @ (time * total.outside_fold() + point.model[..., None])
        directions = inverse @ judge.by_fold(shifts) / judges
        commitment = (
            _commitment(masked, packed, shifts[..., 0], directions[..., 0]) if masked else None
        )
        return Node(
            point,
            marginal_value(total, shifts, directions),
            shifts,
            directions,
            inverse,
            commitment,
        ), total


def _commitment(
    masked: Mapping[str, tuple[Ring, np.ndarray]],
    total: np.ndarray,
    shifts: np.ndarray,
    directions: np.ndarray,
) -> Commitment:
    exact, bits = value_weights(shifts, directions), PathSums.bits or 0
    step = max(float(np.abs(exact) @ (1 + np.abs(total))), 1e-300) / 2.0 ** (62 - _HEADROOM - bits)
    weights = np.rint(exact / step).astype(np.int64).view(np.uint64)
    products = {site: (ring, int(words @ weights)) for site, (ring, words) in masked.items()}
    return Commitment(weights, step / 2.0**bits, products)


# Rounding moves a value that is derived from masked sums by far less than this share of all values.
_MISREPORTED = 0.002


@dataclass(frozen=True)
class OwnValues:
    """
    Attributes:
        values: `[sites, 1 + GROUPS]`, on all rows and then by replicate.
        unexplained: How far they miss their total, as a share of their size.
        corrected: The sites whose own figure was replaced by that of their masked sums.
    """

    values: np.ndarray
    unexplained: float
    corrected: list[str] = field(default_factory=list)


def own_values(path: Path, steps: np.ndarray, is_small: np.ndarray) -> OwnValues:
    """`steps` weigh the nodes. Sites too small for a figure of their own share theirs by rows."""
    federation, nodes, sites = path.federation, path.nodes, list(path.weights)
    (used,) = np.nonzero(steps.any(axis=1))
    query = OwnValue(
        shape=steps.shape[1:],
        point=nodes[0].point,
        models=np.array([nodes[n].point.model for n in used]),
        shifts=np.array([nodes[n].shifts for n in used]),
        directions=np.array([nodes[n].directions * steps[n] for n in used]),
    )
    points, small = (
        path.points(query.point),
        {s for s, is_one in zip(sites, is_small, strict=True) if is_one},
    )
    distinct = {id(point): query.model_copy(update={"point": point}) for point in points.values()}
    queries = {site: distinct[id(point)] for site, point in points.items()}
    ask = federation.totals.summing.ask if federation.totals else federation.ask
    replies = ask({site: own for site, own in queries.items() if site not in small}, Sums)
    values = np.array([replies[s].sums if s in replies else np.zeros(query.shape) for s in sites])
    shares = np.array([path.rows[site] for site in sites]) * is_small
    if small:
        together = {
            s: own.model_copy(update={"of_small_sites": True}) for s, own in queries.items()
        }
        values += np.outer(shares / shares.sum(), federation.total(together))
    # A site that left may be in the totals without a value to check against them.
    whole = (
        values[:, 0].sum()
        if federation.lost & {*sites}
        else steps[:, 0] @ [n.total[0] for n in nodes]
    )
    size = max(
        np.abs(values[:, 0]).sum(), np.abs(steps[:, 0] * [n.total[0] for n in nodes]).sum(), 1e-9
    )
    if (missed := abs(values[:, 0].sum() - whole) / size) <= MOST_UNEXPLAINED:
        return OwnValues(values, missed)
    derived = [_derived(federation, nodes[n].commitment, sites) for n in used]
    if any(own is None for own in derived):
        return OwnValues(values, missed)
    true = steps[used, 0] @ np.array(derived)
    true = np.where(is_small, shares / max(1, shares.sum()) * true[is_small].sum(), true)
    is_wrong = np.abs(true - values[:, 0]) > min(
        _MISREPORTED * np.abs(true).sum(), missed * size / 2
    )
    # What the honest sites leave of the total is exact, and the derived values only nearly.
    rest = (whole - values[~is_wrong, 0].sum() - true[is_wrong].sum()) / max(1, is_wrong.sum())
    if not is_wrong.any() or abs(rest) > _MISREPORTED * np.abs(true).sum():
        return OwnValues(values, missed)
    values[is_wrong] += (true + rest - values[:, 0])[is_wrong, None]
    return OwnValues(
        values, 0, [site for site, wrong in zip(sites, is_wrong, strict=True) if wrong]
    )


def _derived(
    federation: Federation, commitment: Commitment | None, sites: list[str]
) -> np.ndarray | None:
    """Both holders of a pad say what it adds. None if they disagree, since either may be lying."""
    if commitment is None:
        return None
    asked = {
        site: PadProducts(ring=ring, weights=commitment.weights)
        for site, (ring, _) in commitment.products.items()
    }
    said = {
        s: {other: int(own[0]) for other, own in r.clear.items()}
        for s, r in federation.ask(asked, Routed).items()
    }
    if any(said[other][site] != pad for site in said for other, pad in said[site].items()):
        return None
    words = [
        commitment.products[site][1]
        - sum(pad if site < other else -pad for other, pad in said[site].items())
        for site in sites
    ]
    return np.array([word % 2**64 for word in words], np.uint64).view(np.int64) * commitment.unit
