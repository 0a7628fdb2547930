"""Each site's value, which it computes itself from the totals, and the check that it told the truth."""

from dataclasses import dataclass, field

import numpy as np

from fedmerit.contribution.path import Commitment, Path
from fedmerit.federation.server import Federation
from fedmerit.ledger.valuation_records import MOST_UNEXPLAINED
from fedmerit.protocol import Routed, Sums
from fedmerit.queries.valuation import OwnValue, PadProducts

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
