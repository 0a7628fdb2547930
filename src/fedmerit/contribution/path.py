"""Following the Aumann-Shapley path on the sites' masked totals."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedmerit.federation.server import Federation
from fedmerit.models.fold_sums import FoldSums, complement, marginal_value, value_weights
from fedmerit.protocol import COORDINATOR, Ring
from fedmerit.protocol.valuation import PathPoint
from fedmerit.queries import PathSums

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
