"""Communication graphs: for each peer, the neighbours whose models it receives."""

import math
from collections.abc import Sequence

import numpy as np

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.randomness import stream

Graph = dict[str, tuple[str, ...]]
NAMED = ("star", "complete", "ring", "random", "custom")
_DRAWS = 1000


def require_known(topology: str) -> None:
    kind, colon, chance = topology.partition(":")
    try:
        if topology in NAMED or (kind == "random" and colon and 0 < float(chance) <= 1):
            return
    except ValueError:
        pass
    raise ValueError(
        f"{quoted(topology)} is not star, complete, ring, random, random:0.4 (the chance of a "
        "link) or an existing file of links."
    )


def build_graph(topology: str, neighbours: Sequence[str], sites: Sequence[str], seed: int) -> Graph:
    """
    >>> build_graph("ring", (), "abcd", 0)["a"]
    ('b', 'd')
    """
    kind, _, chance = topology.partition(":")
    count = len(sites)
    if kind == "complete":
        hears = np.ones((count, count), bool)
    elif kind == "ring":
        step = np.roll(np.eye(count, dtype=bool), 1, axis=1)
        hears = step | step.T
    elif kind == "random":
        hears = _connected_random(
            count, float(chance or min(0.6, 2 * math.log(count) / count)), seed
        )
    else:
        hears = np.zeros((count, count), bool)
        for entry in neighbours:
            hears[_link(entry, sites)] = True
    np.fill_diagonal(hears, False)
    return {
        site: tuple(sites[j] for j in np.flatnonzero(row).tolist())
        for site, row in zip(sites, hears, strict=True)
    }


def _connected_random(count: int, chance: float, seed: int) -> np.ndarray:
    from scipy.sparse.csgraph import connected_components

    random = stream(seed, "graph")
    for _ in range(_DRAWS):
        upper = np.triu(random.random((count, count)) < chance, 1)
        if connected_components(upper, directed=False)[0] == 1:
            return upper | upper.T
    raise InputError(
        f"--topology random:{chance:g} leaves these {count} sites unconnected. Raise the chance."
    )


def _link(entry: str, sites: Sequence[str]) -> tuple[int, int]:
    # A site's name may itself hold an equals sign.
    for place in (place for place, mark in enumerate(entry) if mark == "="):
        if entry[:place] in sites and entry[place + 1 :] in sites:
            return sites.index(entry[:place]), sites.index(entry[place + 1 :])
    unknown = next((name for name in entry.split("=") if name not in sites), entry)
    raise InputError(
        f"The link {quoted(entry)} does not join two sites. {suggestion(unknown, sites)}"
    )
