"""A numeric label's normal scores, from pooled ranks. On its own scale a few large values decide."""

import numpy as np
from scipy.special import ndtr, ndtri

from fedmerit.federation.server import Federation
from fedmerit.queries.valuation import LabelCounts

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
