"""What further rows would add: twice as many at each site, and one more of each kind.

With B = (H + λ)⁻¹ H̄ (H + λ)⁻¹, where H̄ is the Hessian of the judges' mean loss, a row with inputs x and
curvature v lowers the expected loss by v xᵀBx / 2. Sites get random draws of covariance B, never H
itself, which less their own would be the other sites'.
"""

from collections.abc import Iterator

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import MISSING, RARE, Schema
from fedmerit.federation.disclosure import people_in
from fedmerit.federation.query import registered
from fedmerit.federation.site.crowd import Crowd
from fedmerit.federation.site.site_data import SiteData
from fedmerit.valuation.aumann_shapley.basis import PathPoint
from fedmerit.valuation.aumann_shapley.path import Node, Path
from fedmerit.valuation.aumann_shapley.queries import AtPoint
from fedmerit.valuation.aumann_shapley.records import Kind
from fedmerit.valuation.aumann_shapley.valued_rows import ValuedRows

_PROBES, _MOST_KINDS = 64, 5
# A kind is named if it has this share of the rows, and this many, and is worth this much.
_LEAST_SHARE, _FEWEST_ROWS, _NOTABLE = 0.01, 30, 1.2


def draw_probes(node: Node, dispersion: float, key: int) -> np.ndarray:
    """`[probes, equations, width]`. No one site may know the `key`, or it could undo the draws."""
    values, vectors = np.linalg.eigh(node.judging)
    root = vectors * np.sqrt(values.clip(0))[:, None] @ vectors.mT
    draws = stream(key, "probes").normal(size=(*root.shape[:2], _PROBES))
    spread = np.linalg.solve(node.time * node.hessian + np.eye(root.shape[1]), root @ draws)
    return np.moveaxis(spread, 2, 0) * node.time * (dispersion / 2 / _PROBES) ** 0.5


def leverages(rows: ValuedRows, point: PathPoint, probes: np.ndarray) -> np.ndarray:
    """By how much one more like each row would lower the loss, times the row's weight."""
    curvatures, found = rows.derivatives(rows.outputs(point, point.model), point)[1], 0
    for own, weights in zip(probes.swapaxes(0, 1), curvatures.T, strict=True):
        outputs = rows.outputs(point, own)
        outputs -= point.own_intercept * weights @ outputs / max(weights.sum(), 1e-300)
        found += weights * np.square(outputs).sum(axis=1)
    return np.asarray(found)


def _kinds(schema: Schema) -> Iterator[Kind]:
    for category in schema.categories:
        for level in (*(category.spellings or category.categories), MISSING, RARE):
            yield Kind(column=category.name, level=level)
    for own in schema.numbers:
        yield Kind(column=own.name, is_date=own.is_date, below=float(f"{own.mean - own.scale:.6g}"))
        yield Kind(column=own.name, is_date=own.is_date, above=float(f"{own.mean + own.scale:.6g}"))


def _members(rows: Rows, schema: Schema) -> Iterator[np.ndarray]:
    for codes, category in zip(rows.codes.T, schema.categories, strict=True):
        yield from (codes == code for code in range(category.codes))
    for numbers in rows.numbers.T[: len(schema.numbers)]:
        yield from (numbers < -1, numbers > 1)


@registered
class KindWorth(AtPoint):
    """`[1 + kinds, 2]`: for all rows and for each kind, their weight and their summed `leverages`."""

    name = "kind-worth"
    is_total = True
    leaves = "For each level, and for high and low numbers, what one more such row would be worth."
    behind = "A site adds nothing where too few of its people are of that kind, or are not."
    probes: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        found, rule, sample = np.zeros(self.shape), site.learner.guard, self.rows(site).thinned()
        rows, least = sample.rows, site.learner.guard.least
        if not self.own_figures(site) or len(rows) < 2 * least:
            return found
        worth, weights = (
            leverages(sample, self.point, self.probes),
            sample.weights * self.point.weight,
        )
        # No one person may stand out in a sum.
        worth = np.minimum(worth, np.partition(worth, -least)[-least])
        found[0] = weights.sum(), worth.sum()
        for own, members in zip(found[1:], _members(rows, site.learner.schema), strict=True):
            if not rule.is_few(
                [people_in(side, rows.persons) for side in (members, ~members)]
            ).any():
                own[:] = weights @ members, worth @ members
        return found

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        rows, rule = self.crowd_rows(crowd), crowd.first.guard
        if rule != rows.rule:
            return None
        stacked, worth = rows.stacked, rows.capped(rows.leverages(self.point, self.probes))
        kinds = np.ones(len(stacked.rows), bool), *_members(stacked.rows, rows.schema)
        members, sizes = stacked.padded(np.column_stack(kinds)), stacked.sizes[:, None]
        counts = members.sum(axis=1)
        adds = ~(rule.is_few(counts) | rule.is_few(sizes - counts)) & (sizes >= 2 * rule.least)
        adds &= ~rule.is_few(rows.units)[:, None]
        sums = members.mT @ np.stack([rows.weights * self.point.weight, worth], axis=-1)
        return np.asarray((sums * adds[..., None]).sum(axis=0))


def best_kinds(path: Path, node: Node, probes: np.ndarray, schema: Schema) -> tuple[Kind, ...]:
    """The best of each column, if it is notable."""
    kinds, best = list(_kinds(schema)), dict[str, Kind]()
    query = KindWorth(shape=(1 + len(kinds), 2), point=node.point, probes=probes)
    (rows, whole), *sums = path.federation.total(path.to_sites(query)).tolist()
    for kind, (count, total) in zip(kinds, sums, strict=True):
        if whole > 0 and count >= max(_FEWEST_ROWS, _LEAST_SHARE * rows):
            figures = {
                "share": round(count / rows, 3),
                "worth": round(total / count * rows / whole, 2),
            }
            if figures["worth"] > (best[kind.column].worth if kind.column in best else _NOTABLE):
                best[kind.column] = kind.model_copy(update=figures)
    return tuple(sorted(best.values(), key=lambda kind: -kind.worth)[:_MOST_KINDS])
