"""A round's step by federated averaging (McMahan et al. 2017): w <- w + sum_i p_i (w_i - w)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

# How far a round's combined step may go past the sites' local optima. At 2 it would oscillate.
_OVERSHOOT = 1.5
_NODES = 4


@dataclass(frozen=True)
class Normalisation:
    """FedNova (J. Wang et al. 2020): average the updates, each over its reach; then times the mean reach.

    Attributes:
        reaches: Each site's local steps times their rate.
        damped: Cut the step where the reaches are long enough to arrive at a local optimum.
    """

    reaches: Mapping[str, float]
    damped: bool

    def weights(self, sizes: Mapping[str, float]) -> dict[str, float]:
        return {site: size / self.reaches[site] for site, size in sizes.items()}

    def scales(self, sizes: Mapping[str, float], masks: np.ndarray) -> np.ndarray:
        """The factor on the weighted mean update, for each of `[K, sites]` coalitions."""
        reaches = np.array([self.reaches[site] for site in sizes])
        shares = masks * np.array(list(sizes.values()))
        shares = shares / shares.sum(axis=1, keepdims=True).clip(1e-300)
        total = (shares / reaches).sum(axis=1)
        scales = (shares * reaches).sum(axis=1) * total
        if not self.damped:
            return scales
        arrived = (shares / reaches * reaches.clip(0, 1)).sum(axis=1).clip(1e-300)
        return np.minimum(scales, _OVERSHOOT * total / arrived)


def coefficients(
    sizes: Mapping[str, float], normalisation: Normalisation | None
) -> dict[str, float]:
    """The factor on each site's update in a round that all of these attend."""
    weights, scale = sizes, 1.0
    if normalisation is not None:
        weights = normalisation.weights(sizes)
        scale = float(normalisation.scales(sizes, np.ones((1, len(sizes)), bool))[0])
    total = sum(weights.values())
    return {site: scale * weight / total for site, weight in weights.items()}


def aggregate(
    starts: np.ndarray,
    replies: Iterable[tuple[np.ndarray, float, np.ndarray]],
    total_weight: float | None = None,
    scales: np.ndarray | None = None,
) -> np.ndarray:
    """Average the members' models for each of `[K, P]` starting models.

    Args:
        replies: For each site, which of the K it trained, its weight, and its trained models.
        total_weight: Divide by this in place of the weight of each model's own members.
        scales: A factor on each model's step.
    """
    steps, totals = np.zeros(starts.shape), np.zeros(len(starts))
    for member, weight, trained in replies:
        steps[member] += weight * np.subtract(trained, starts[member], dtype=np.float64)
        totals[member] += weight
    steps /= total_weight or np.where(totals > 0, totals, 1)[:, None]
    return (starts + (steps if scales is None else scales[:, None] * steps)).astype(np.float32)


@dataclass(frozen=True)
class LocalModels:
    """The model that a round started from, and each attending site's local version of it.

    Attributes:
        owners: The player that a site belongs to, where that is not the site itself.
    """

    number: int
    start: np.ndarray
    local: Mapping[str, np.ndarray]
    weights: Mapping[str, float]
    owners: Mapping[str, str] = field(default_factory=dict)
    normalisation: Normalisation | None = None

    @cached_property
    def unchanged(self) -> tuple[str, ...]:
        return tuple(site for site, own in self.local.items() if np.array_equal(own, self.start))

    @cached_property
    def shares(self) -> np.ndarray:
        """The factor on each update in the round's step."""
        return np.array(list(coefficients(self._sizes, self.normalisation).values()))

    @cached_property
    def _sizes(self) -> dict[str, float]:
        return {site: self.weights[site] for site in self.local}

    @cached_property
    def deltas(self) -> np.ndarray:
        return np.stack(list(self.local.values())) - self.start

    def players(self, game: str) -> list[str]:
        # An empty update adds exactly nothing to the additive game; sampling would blur that.
        sites = (site for site in self.local if game != "additive" or site not in self.unchanged)
        return sorted({self.owners.get(site, site) for site in sites})

    def average(self) -> np.ndarray:
        players = self.players("round")
        return self.models("round", np.ones((1, len(players)), bool), players)[0]

    def models(self, game: str, masks: np.ndarray, players: Sequence[str]) -> np.ndarray:
        """Each coalition's model.

        The round game averages within the coalition. The additive game keeps the whole round's
        weights, so that leaving a site out removes its update and changes nothing else.
        """
        columns = dict(zip(players, masks.T, strict=True))
        weights, scales = self._sizes, None
        if self.normalisation is not None:
            weights, everyone = self.normalisation.weights(self._sizes), np.ones(len(masks), bool)
            members = [
                everyone if game == "additive" else columns[self.owners.get(site, site)]
                for site in self.local
            ]
            scales = self.normalisation.scales(self._sizes, np.transpose(members))
        replies = [
            (columns[player], weights[site], model[None])
            for site, model in self.local.items()
            if (player := self.owners.get(site, site)) in columns
        ]
        total = sum(weights.values()) if game == "additive" else None
        return aggregate(np.tile(self.start, (len(masks), 1)), replies, total, scales)


def path_nodes(start: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Where Gauss-Legendre quadrature takes the gradients along a step."""
    nodes, _ = np.polynomial.legendre.leggauss(_NODES)
    return (start + np.outer((nodes + 1) / 2, step)).astype(np.float32)


def path_gradient(gradients: np.ndarray) -> np.ndarray:
    """The mean along the step, from the gradients at `path_nodes`."""
    _, widths = np.polynomial.legendre.leggauss(len(gradients))
    return np.einsum("k,kp->p", widths / 2, gradients.astype(float))
