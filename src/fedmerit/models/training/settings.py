"""How a study trains: the algorithm, the graph among peers, the amount of training and who attends."""

import math
from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
from pydantic import field_validator

from fedmerit.core import limits
from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, Need, Several, option
from fedmerit.core.randomness import stream
from fedmerit.core.registry import require_registered
from fedmerit.models.training.algorithms import ALGORITHMS, AlgorithmEntry

Graph = dict[str, tuple[str, ...]]
NAMED = ("star", "complete", "ring", "random", "custom")
_DRAWS = 1000
CLIP = 1.0
FIRST_RATE, _LAST_RATE = 0.1, 0.005
_WANTED_STEPS, MOST_EPOCHS = 10, 5
VERTICAL_STEPS = 8
_PRIOR_PRECISION, _MOST_DECAY = 100, 0.01
_UNPENALISED_FROM, _SHORT_FROM, _FEWEST_FULL_ROUNDS = 0.55, 0.8, 8
_SHORT_RATE, _SHORT_REACH, _LOOSE_CLIP = 0.04, 0.4, 5.0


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


def default_epochs(sizes: Collection[int], batch_size: int) -> int:
    """Enough passes for the site of a typical row to take several steps in a round."""
    typical = sum(size * size for size in sizes) / sum(sizes)
    return min(MOST_EPOCHS, math.ceil(_WANTED_STEPS / math.ceil(typical / batch_size)))


def default_decay(sizes: Collection[int]) -> float:
    """Without it small coalitions overfit, and their values drift with the number of rounds."""
    return min(_MOST_DECAY, _PRIOR_PRECISION / sum(sizes))


def learning_rate(constant: float | None, number: int, rounds: int) -> float:
    """The user's constant step, or a cosine decay that lets the final scores settle."""
    if constant is not None:
        return constant
    remaining = (1 + math.cos(math.pi * (number - 1) / rounds)) / 2
    return _LAST_RATE + (FIRST_RATE - _LAST_RATE) * remaining


def settling(number: int, rounds: int) -> dict[str, float]:
    """How FedNova's last rounds differ, so that the model comes out calibrated.

    The L2 penalty shrinks every prediction toward the base rate, so it is lifted. Clipping and unequal
    local runs each bias the mean prediction, so in the end all sites go equally far, all but unclipped.
    """
    progress = (number - 1) / rounds
    changes = {"decay": 0.0} if progress >= _UNPENALISED_FROM else {}
    if progress >= _SHORT_FROM and number > _FEWEST_FULL_ROUNDS:
        changes |= {"learning_rate": _SHORT_RATE, "reach": _SHORT_REACH, "clip": _LOOSE_CLIP}
    return changes


def attending(sites: int, participation: float) -> int:
    return max(1, math.ceil(round(sites * participation, 9)))


def draw_sites(sites: Sequence[str], participation: float, seed: int, number: int) -> list[str]:
    order = stream(seed, "participants", number).permutation(len(sites))
    return [sites[place] for place in sorted(order[: attending(len(sites), participation)])]


class TrainingSettings(Frozen):
    # fmt: off
    algorithm: str = option("fedavg", "Training", "NAME",
        "An algorithm that `fedmerit methods` lists. Default: fednova; fedavg with --learning-rate, "
        "--epsilon, equal weights, peers, a model as the reward or a model of your own.",
        labels=ALGORITHMS, hint="For a neural network. By default, FedNova where it fits.")
    set: Names = option(
        (), "Training", "NAME=VALUE", "A setting of the chosen algorithm or scheme, such as mu=0.1.",
        title="Model settings", hint="Of the chosen model or method, such as penalty=1.")
    topology: str = option(
        "star", "Training", "GRAPH",
        "star trains one shared model. For a model a peer: complete, ring, random, random:CHANCE, "
        "or a file with a link on each line.",
        needs=(Need.HORIZONTAL, Need.LOCAL_SGD, Need.FEDAVG, Need.EVERY_SITE, Need.SITE_SCORES),
        rules_out=dict.fromkeys(
             (Need.SHARED_MODEL, Need.SERVER, Need.COALITION_MODELS),
            "has no server, and gives each peer a model of its own"),
        with_value=True)
    neighbours: Several = option(
        (), "Training", "SITE=OTHER", "A link of your own graph: SITE receives OTHER's model.")
    second_phase: int = option(
        0, "Training", "ROUNDS", "Then train each peer afresh, with the collaborators it chose.",
        ge=0, le=10**6)
    weighting: Literal["size", "equal"] = option(
        "size", "Training", "NAME", "Average the sites' models by size, or with equal weights.",
        needs=(Need.HORIZONTAL, Need.LOCAL_SGD), with_value=True)
    rounds: int = option(30, "Training", "N", "Rounds of training.", ge=1, le=10**6,
        hint="Of training. By default, the model's usual number.")
    epochs: int | None = option(
        None, "Training", "N",
        "Passes over a site's rows in a round. Default: 1, or up to 5 for small sites.",
        ge=1, le=limits.EPOCHS, needs=(Need.LOCAL_SGD,))
    batch_size: int = option(
        32, "Training", "N", "Rows in a step. Private and vertical studies take 256 to 2,048.", ge=1,
        needs=(Need.LOCAL_SGD,))
    learning_rate: float | None = option(
        None, "Training", "RATE",
        "A constant step for plain SGD. Default: a decaying step with clipped gradients.", gt=0,
        needs=(Need.LOCAL_SGD,))
    participation: float = option(
        1.0, "Training", "SHARE", "The share of sites drawn to train in each round.", gt=0, le=1,
        needs=(Need.HORIZONTAL, Need.LOCAL_SGD), rules_out={Need.EVERY_SITE: "draws only some of them"})
    seed: int = option(0, "Training", "N", "Seeds every random choice.")
    repeats: int = option(
        1, "Training", "N", "Train this many times, so that intervals cover the training seed too.",
        ge=1, le=1000, needs=(Need.SERVER, Need.LOCAL_SGD))
    skip_pooled: bool = option(
        False, "Training", "", "In simulation, do not also train on the pooled rows for comparison.",
        title="Skip the pooled model")
    # fmt: on

    @field_validator("algorithm")
    @classmethod
    def _known_algorithm(cls, name: str) -> str:
        return require_registered(name, ALGORITHMS)

    @field_validator("topology")
    @classmethod
    def _known_topology(cls, text: str) -> str:
        require_known(text)
        return text

    def seed_of(self, repeat: int) -> int:
        return int(stream(self.seed, "repeat", repeat).integers(2**62)) if repeat else self.seed

    @property
    def algorithm_entry(self) -> AlgorithmEntry:
        return ALGORITHMS[self.algorithm]

    @property
    def among_peers(self) -> bool:
        return self.topology != "star"
