"""Rows that two sites hold in one study, from the sketches of their hashes."""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.valuation.aumann_shapley.basis import SKETCH_BUCKETS
from fedmerit.valuation.aumann_shapley.queries import HEAD, SketchHead
from fedmerit.valuation.aumann_shapley.records import Overlap

# In standard errors, beyond the largest overlap that chance gives among all pairs.
_SAFETY = 2.5


def find_overlaps(sketches: Mapping[str, np.ndarray]) -> list[Overlap]:
    """From each site's `RowSketch`. Rows that two sites hold count once, in equal parts for each."""
    found, holders = {}, dict[float, list[str]]()
    sites = [site for site, own in sketches.items() if own[HEAD + 1 :].any()]
    if len(sites) > 1:
        table = np.array([sketches[site] for site in sites])
        # In units, since a person may have several rows.
        sizes = np.minimum(table[:, 0], table[:, HEAD])
        directions = table[:, HEAD + 1 :]
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        least = (2 * math.sqrt(math.log(len(sites))) + _SAFETY) / math.sqrt(SKETCH_BUCKETS)
        for part in chunks(len(sites), 8 * len(sites)):
            cosines = directions[part] @ directions.T
            for row, other in np.argwhere(cosines > least).tolist():
                if (one := part.start + row) < other:
                    pair = sizes[[one, other]]
                    estimate = cosines[row, other] * pair.prod() ** 0.5
                    found[sites[one], sites[other]] = min(estimate, *pair)
    for site, own in sketches.items():
        if fingerprint := SketchHead(*own[:HEAD]).fingerprint:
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
