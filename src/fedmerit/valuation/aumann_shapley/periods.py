"""Finding an earlier run's rows again, from a sketch of each site's rows that shows none of them.

Each distinct row adds one or minus one to a bucket, by its hash (Charikar et al. 2002). The squared
difference of two sketches estimates the rows that only one file has, to a share of those rows alone.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtr

from fedmerit.data.copies.exact import content_hashes
from fedmerit.data.copies.kin import written_inputs
from fedmerit.data.schema import Schema
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import are_counts, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.training.records import Plan
from fedmerit.valuation.aumann_shapley.queries import OfValuedRows

_ROWS_A_BUCKET, _FEWEST_BUCKETS, _MOST_BUCKETS = 10, 8, 1024
_LEVEL, _MOST_REPEATS = 0.001, 1.25


@registered
class CellSketch(OfValuedRows):
    """The number of distinct rows, and their sketch. Zeros if chance would give the same rows again.

    Only the inputs count, so a label that is corrected later makes no row new.
    """

    name = "cell-sketch"
    only_in = ("exact", "horizontal", "open")
    leaves = "So that a later study can tell how many rows are new, a sketch of the rows' hashes."
    behind = "Each of its numbers is over enough people on average."

    def sums(self, site: SiteData) -> np.ndarray:
        def sketch() -> np.ndarray:
            table, buckets = site.table(), self.shape[0] - 1
            rows = written_inputs(table, site.learner.schema)
            hashes = np.unique(content_hashes(rows))
            people = len(hashes) if table.persons is None else len(np.unique(table.persons))
            if (
                _MOST_REPEATS * len(hashes) < len(rows)
                or min(people, len(hashes)) < buckets * site.rule.least
            ):
                return np.zeros(self.shape)
            signs = 1 - 2.0 * (hashes >> np.uint64(63))
            places = (hashes % np.uint64(buckets)).astype(int)
            return np.append(len(hashes), np.bincount(places, signs, buckets))

        return site.learner.remembered((self.name, self.shape), sketch)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return [reply.sums[0] // (len(reply.sums) - 1)]

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(np.abs(sums))


def sketch_cells(federation: Federation, plan: Plan) -> dict[str, tuple[int, ...]]:
    """Of the sites that have enough rows for one."""
    queries = {}
    for site, own in plan.sites.items():
        rows = own.rows_train
        most = min(_MOST_BUCKETS, rows // max(_ROWS_A_BUCKET, 2 * federation.rule.least))
        if most >= _FEWEST_BUCKETS:
            queries[site] = CellSketch(shape=(1 + 2 ** (most.bit_length() - 1),))
    return {s: tuple(map(int, own)) for s, own in federation.sums(queries).items() if own[0]}


def sketched_columns(schema: Schema) -> int:
    """Sketches can be compared only if this is the same."""
    return zlib.crc32(
        repr([[own.key for own in kind] for kind in (schema.numbers, schema.categories)]).encode()
    )


def rows_in_both(one: Sequence[int], other: Sequence[int], expects_all: bool) -> float:
    """Exactly all of the smaller file, or none, unless the sketches clearly say otherwise.

    >>> rows_in_both((3, 1, -1, 0, 1), (3, 1, 0), False), rows_in_both((40, 8, 0), (39, -5, 2), True)
    (3, 0)
    """
    buckets, most = min(len(one), len(other)) - 1, min(one[0], other[0])
    first, second = (np.reshape(own[1:], (-1, buckets)).sum(axis=0) for own in (one, other))
    apart = int(np.square(first - second).sum())
    for both in (most, 0) if expects_all else (0, most):
        alone = one[0] + other[0] - 2 * both
        if apart == alone or (
            alone and _LEVEL < chdtr(buckets, buckets * apart / alone) < 1 - _LEVEL
        ):
            return both
    return float(np.clip((one[0] + other[0] - apart) / 2, 0, most))
