"""Following the path on the sites' masked totals, up to the peak of the held-out utility.

Each site then computes its own value from the totals, and is checked for telling the truth.

Folds are not refitted. Each fold's model is one Newton step from the shared one, and its held-out loss is
expanded to second order there. So one set of sums both trains and judges. Refits would need five times
the derivatives, and a separate report of each site's loss, which it could shade at no cost. The
approximation is worst where one row can move the fit.

Intervals come from 20 replicates, four a fold, which give that fold's rows random weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import softmax

from fedmerit.core.progress import counted
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Ring, Routed, Sums
from fedmerit.valuation.aumann_shapley.basis import (
    FoldSums,
    PathPoint,
    complement,
    marginal_value,
    value_weights,
)
from fedmerit.valuation.aumann_shapley.queries import (
    AtPoint,
    OwnValue,
    PadProducts,
    PathSums,
)
from fedmerit.valuation.aumann_shapley.records import MOST_UNEXPLAINED

Asked = TypeVar("Asked", bound=AtPoint)
# A first rise, from the plain columns, can end before that from their interactions begins.
_FIRST_STOP, _FLAT = 0.3, 0.02
# One site's terms may be this many bits larger than the total's, in which gradients cancel.
_HEADROOM = 10
_MOST_HELD_BYTES = 2**28
# Rounding moves a value that is derived from masked sums by far less than this share of all values.
_MISREPORTED = 0.002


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
    ends = [1.0] if own[1] <= 0 else []
    ends += [float(last)] if own[last] > 0 else []
    ends += [i + own[i] / (own[i] - own[i + 1]) for i in range(1, last) if own[i] > 0 >= own[i + 1]]
    covered = (np.array(ends)[:, None] - np.arange(last)).clip(0, 1)
    later = covered**2 / 2
    rules = np.pad(covered - later, ((0, 0), (0, 1))) + np.pad(later, ((0, 0), (1, 0)))
    gains = rules @ heights
    best = int(gains[:, 0].argmax())
    leads = gains - gains[best]
    errors = np.linalg.norm(leads - leads[:, :1], axis=1, keepdims=True)
    return rules.T @ softmax(leads / errors.clip(1e-12), axis=0), float(ends[best])


class Commitment(NamedTuple):
    """The masked sums were sent before anyone knew how they would be valued, and so bind each site.

    Attributes:
        weights: The value is `unit` times these whole numbers, times a site's words.
        rings, products: By site, its ring and that product on its masked words.
    """

    weights: np.ndarray
    unit: float
    rings: dict[str, Ring]
    products: dict[str, int]


class Node(NamedTuple):
    """Derivatives by t at one point of the path. Last axes are on all rows, and then by replicate.

    Attributes:
        total: That of the utility.
        shifts: From the shared `point` to each fold's model.
        directions: What a unit of training gradient is worth to the judges.
        inverse: Of each fold's training Hessian.
        gradients: All sites', by fold.
        hessian, judging: All sites', and that of the judges' mean loss.
    """

    point: PathPoint
    total: np.ndarray
    shifts: np.ndarray
    directions: np.ndarray
    inverse: np.ndarray
    commitment: Commitment | None
    time: float
    gradients: np.ndarray
    hessian: np.ndarray
    judging: np.ndarray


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
        steps = list(zip(times, [*times[1:], times[-1]], strict=True))
        for time, following in counted(steps, "Steps of the valuation", may_end_early=True):
            self.nodes.append(node := self._node(point, time))
            steepest = max(steepest, time * node.total[0])
            if time > _FIRST_STOP and time * node.total[0] <= _FLAT * steepest:
                break
            slope = following * node.gradients.sum(axis=0) + point.model
            hessian = following * node.hessian + identity
            step = np.linalg.solve(hessian, slope[..., None])[..., 0]
            point = point.model_copy(update={"model": point.model - step})

    def to_sites(self, query: Asked) -> dict[str, Asked]:
        """With each site's weight. Those of one weight share an object, which is then encoded once."""
        points = {w: query.point.model_copy(update={"weight": w}) for w in {*self.weights.values()}}
        queries = {w: query.model_copy(update={"point": point}) for w, point in points.items()}
        return {s: queries[w] for s, w in self.weights.items() if s not in self.federation.lost}

    def openly(self, queries: Mapping[str, AtPoint]) -> dict[str, np.ndarray]:
        """A few figures of each site's own, which it gives under secure aggregation too."""
        totals = self.federation.totals
        ask = totals.summing.ask if totals else self.federation.ask
        return {site: reply.sums for site, reply in ask(queries, Sums).items()}

    def _node(self, point: PathPoint, time: float) -> Node:
        federation, shape = self.federation, (point.folds, *point.model.shape)
        query = PathSums(shape=(FoldSums.length(*shape),), point=point)
        queries, masked = self.to_sites(query), dict[str, tuple[Ring, np.ndarray]]()
        if federation.totals or 8 * query.shape[0] * len(queries) > _MOST_HELD_BYTES:
            packed = federation.total(queries)
        else:
            packed = federation.masked.total(queries, lambda site, *own: masked.update({site: own}))
        total = judge = FoldSums.unpacked(packed, *shape)
        judges = sum(self.rows.values())
        if federation.has_validator:
            judging = point.model_copy(update={"own_intercept": True})
            own = PathSums(shape=query.shape, point=judging)
            judge = FoldSums.unpacked(federation.sums({COORDINATOR: own})[COORDINATOR], *shape)
            judges = judge.units
        inverse = np.linalg.inv(time * complement(total.hessians) + np.eye(shape[2]))
        shifts = -inverse @ (time * total.outside_fold() + point.model[..., None])
        directions = inverse @ judge.by_fold(shifts) / judges
        bound = None
        if masked:
            bound = _commitment(masked, packed, value_weights(shifts[..., 0], directions[..., 0]))
        value = marginal_value(total, shifts, directions)
        sums = total.gradients, total.hessians.sum(axis=0), judge.hessians.sum(axis=0) / judges
        return Node(point, value, shifts, directions, inverse, bound, time, *sums)


def _commitment(
    masked: Mapping[str, tuple[Ring, np.ndarray]], total: np.ndarray, exact: np.ndarray
) -> Commitment:
    bits = PathSums.bits or 0
    step = max(float(np.abs(exact) @ (1 + np.abs(total))), 1e-300) / 2.0 ** (62 - _HEADROOM - bits)
    weights = np.rint(exact / step).astype(np.int64).view(np.uint64)
    rings = {site: ring for site, (ring, _) in masked.items()}
    products = {site: int(words @ weights) for site, (_, words) in masked.items()}
    return Commitment(weights, step / 2.0**bits, rings, products)


def own_values(
    path: Path, steps: np.ndarray, is_small: np.ndarray
) -> tuple[np.ndarray, float, list[str]]:
    """`steps` weigh the nodes. Sites too small for a figure of their own share theirs by rows.

    Returns:
        `[sites, 1 + GROUPS]`, on all rows and then by replicate; how far these miss their total, as a
        share of their size; and the sites whose own figure was replaced by that of their masked sums.
    """
    federation, nodes, sites = path.federation, path.nodes, list(path.weights)
    (used,) = np.nonzero(steps.any(axis=1))
    query = OwnValue(
        shape=steps.shape[1:],
        point=nodes[0].point,
        models=np.array([nodes[n].point.model for n in used]),
        shifts=np.array([nodes[n].shifts for n in used]),
        directions=np.array([nodes[n].directions * steps[n] for n in used]),
    )
    small = set(compress(sites, is_small))
    replies = path.openly({s: own for s, own in path.to_sites(query).items() if s not in small})
    values = np.array([replies.get(site, np.zeros(query.shape)) for site in sites])
    shares = np.array([path.rows[site] for site in sites]) * is_small
    if small:
        together = path.to_sites(query.model_copy(update={"of_small_sites": True}))
        values += np.outer(shares / shares.sum(), federation.total(together))
    claimed, totals = values[:, 0].copy(), np.array([node.total[0] for node in nodes])
    # A site that left may be in the totals without a value to check against them.
    whole = claimed.sum() if federation.lost & {*sites} else steps[:, 0] @ totals
    size = max(np.abs(claimed).sum(), np.abs(steps[:, 0] * totals).sum(), 1e-9)
    if (missed := abs(claimed.sum() - whole) / size) <= MOST_UNEXPLAINED:
        return values, missed, []
    derived = [_derived(federation, nodes[n].commitment, sites) for n in used]
    if any(own is None for own in derived):
        return values, missed, []
    true = steps[used, 0] @ np.array(derived)
    true = np.where(is_small, shares / max(1, shares.sum()) * true[is_small].sum(), true)
    rounding = _MISREPORTED * np.abs(true).sum()
    is_wrong = np.abs(true - claimed) > min(rounding, missed * size / 2)
    # What the honest sites leave of the total is exact, and the derived values only nearly.
    rest = (whole - claimed[~is_wrong].sum() - true[is_wrong].sum()) / max(1, is_wrong.sum())
    if not is_wrong.any() or abs(rest) > rounding:
        return values, missed, []
    values[is_wrong] += (true + rest - claimed)[is_wrong, None]
    return values, 0, list(compress(sites, is_wrong))


def _derived(
    federation: Federation, bound: Commitment | None, sites: list[str]
) -> np.ndarray | None:
    """Both holders of a pad say what it adds. None if they disagree, since either may be lying."""
    if bound is None:
        return None
    asked = {s: PadProducts(ring=ring, weights=bound.weights) for s, ring in bound.rings.items()}
    replies = federation.ask(asked, Routed)
    said = {s: {other: int(own[0]) for other, own in r.clear.items()} for s, r in replies.items()}
    if any(said[other][site] != pad for site in said for other, pad in said[site].items()):
        return None
    pads = {s: sum(pad if s < other else -pad for other, pad in said[s].items()) for s in sites}
    words = [(bound.products[site] - pads[site]) % 2**64 for site in sites]
    return np.array(words, np.uint64).view(np.int64) * bound.unit
