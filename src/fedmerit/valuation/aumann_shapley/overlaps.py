"""Rows that two sites hold in one study, from the sketches of their hashes."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from fedmerit.valuation.aumann_shapley.basis import SKETCH_BUCKETS
from fedmerit.valuation.aumann_shapley.queries import HEAD, SketchHead
from fedmerit.valuation.aumann_shapley.records import Overlap

# In standard errors, beyond the largest overlap that chance gives among all pairs.
_SAFETY = 2.5
_AT_ONCE, _ROUGHNESS = 256, 1e-4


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
        for one, other in _near_pairs(directions, least):
            if (cosine := directions[one] @ directions[other]) > least:
                pair = sizes[[one, other]]
                found[sites[one], sites[other]] = min(cosine * pair.prod() ** 0.5, *pair)
    for site, own in sketches.items():
        if fingerprint := SketchHead(*own[:HEAD]).fingerprint:
            holders.setdefault(fingerprint, []).append(site)
    for same in holders.values():
        found |= {(a, b): min(sketches[a][0], sketches[b][0]) for a, b in combinations(same, 2)}
    return [Overlap(sites=pair, rows=round(rows, 6)) for pair, rows in sorted(found.items())]


def _near_pairs(directions: np.ndarray, least: float) -> Iterator[tuple[int, int]]:
    """All whose cosine may exceed that. Every pair is looked at, so the look is a cheap one."""
    rough = directions.astype(np.float32)
    for start in range(0, len(rough), _AT_ONCE):
        cosines = rough[start : start + _AT_ONCE] @ rough[start:].T
        for place in np.flatnonzero(cosines > least - _ROUGHNESS).tolist():
            one, other = divmod(place, cosines.shape[1])
            if one < other:
                yield start + one, start + other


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
