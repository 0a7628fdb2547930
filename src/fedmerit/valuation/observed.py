"""Measures that compare the sites' updates with one another. They never change the average.

What each round's updates say about how they were made: the evidence for free-rider flags.

The measures that are read from a round directly, with no game. Each is one function.

A function takes a view of the round, and returns each site's number.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.core.registry import load
from fedmerit.federation.averaging import LocalModels
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import SelfReported
from fedmerit.models.training.records import Plan, Signals, State
from fedmerit.valuation import derivatives
from fedmerit.valuation.measures import MEASURES

_FEDCM_STEP = 1.2


def cosines(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Row by row; zero where a vector is empty."""
    vectors, others = vectors.astype(float), others.astype(float)
    lengths = np.linalg.norm(vectors, axis=-1) * np.linalg.norm(others, axis=-1)
    return ((vectors * others).sum(axis=-1) / np.where(lengths > 0, lengths, np.inf)).clip(-1, 1)


def to_average(deltas: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return cosines(deltas, np.einsum("n,np->p", shares, deltas))


def fedcm(deltas: np.ndarray, layers: list[int]) -> np.ndarray:
    """Each site's part of the attention-weighted step (Liu et al. 2020), averaged over the layers.

    The article divides entry by entry, which turns on the signs of the weights. This projects instead.
    """
    shares = []
    for layer in np.split(deltas.astype(float), np.cumsum(layers)[:-1], axis=1):
        distances = np.linalg.norm(layer, axis=1)
        parts = np.exp(distances - distances.max())[:, None] * layer
        if (step := parts.sum(axis=0)).any():
            shares.append(parts @ step / (step @ step))
    return np.mean(shares or [np.zeros(len(deltas))], axis=0)


def sketch(vectors: np.ndarray, width: int, random: np.random.Generator) -> np.ndarray:
    """A count sketch: at most `width` numbers a row, which keep lengths and angles roughly."""
    width = min(width, vectors.shape[1])
    signed = vectors * random.choice(np.array([-1, 1], np.float32), vectors.shape[1])
    padded = np.pad(signed, ((0, 0), (0, -vectors.shape[1] % width)))
    return padded.reshape(len(vectors), -1, width).sum(axis=1, dtype=float)


WIDTH = 512


def read_signals(
    updates: LocalModels, sites: Sequence[str], earlier: np.ndarray | None
) -> tuple[dict[str, Signals], np.ndarray]:
    """`earlier` holds a sketch of each site's last update, and then of the last average."""
    now = sketch(updates.deltas, WIDTH, stream(0, "signals"))
    earlier = np.zeros((len(sites) + 1, now.shape[1])) if earlier is None else earlier
    places = {site: place for place, site in enumerate(sites)}
    rows, average = [places[site] for site in updates.local], updates.shares @ now
    lengths = np.linalg.norm(now, axis=1).clip(1e-30)
    gaps = [np.linalg.norm(now - before, axis=1) for before in (earlier[rows], earlier[-1])]
    columns = (
        cosines(now, average - updates.shares[:, None] * now),
        cosines(now, earlier[rows]),
        np.minimum(*gaps) / lengths,
    )
    signals = {
        site: Signals(with_others=_brief(a), with_own_last=_brief(b), novelty=_brief(min(c, 1)))
        for site, a, b, c in zip(updates.local, *columns, strict=True)
    }
    latest = earlier.copy()
    latest[rows], latest[-1] = now, average
    return signals, latest


def _brief(value: float) -> float:
    return float(f"{value:.3g}")


Values = dict[str, float]


@dataclass(frozen=True)
class RoundView:
    """What any round shows. `trained` names the sites that sent an update."""

    plan: Plan
    trained: tuple[str, ...]

    def by_site(self, values: np.ndarray) -> Values:
        return dict(zip(self.trained, values.tolist(), strict=True))


@dataclass(frozen=True)
class OpenRound(RoundView):
    """A round in which the server sees each site's replies.

    Attributes:
        model: The shared model after the round.
        losses: Each site's training loss, by its own account.
        layers: The size of each of the model's layers.
        state: What a measure puts here is checkpointed, and comes back in the next round.
        utilities: Scores the average of each `[K, sites]` selection of the updates.
    """

    federation: Federation
    updates: LocalModels
    model: np.ndarray
    losses: Mapping[str, float]
    layers: list[int]
    state: State
    utilities: Callable[[np.ndarray], np.ndarray]
    seed: int


@dataclass(frozen=True)
class MaskedRound(RoundView):
    """A round under secure aggregation, with what each site reports of itself."""

    reports: Mapping[str, SelfReported]


def observe_all(names: Iterable[str], view: RoundView, is_last: bool) -> dict[str, Values]:
    observed = {name: _observe(name, view, is_last) for name in names}
    return {name: values for name, values in observed.items() if values is not None}


def _observe(name: str, view: RoundView, is_last: bool) -> Values | None:
    """Run the code that the measure's entry names, if this round is one for it."""
    measure = MEASURES[name]
    if measure.taken == "before-training":
        return None
    if measure.taken == "at-end" and not is_last:
        return {}
    if measure.taken == "each-round" and not view.trained:
        return None
    return load(measure.code)(view)


def volume(view: RoundView) -> Values:
    return {site: float(rows.rows_train) for site, rows in view.plan.sites.items()}


def variety(view: RoundView) -> Values:
    return _times_volume(view, view.plan.variety)


def rounds(view: RoundView) -> Values:
    return _times_volume(view, dict.fromkeys(view.trained, 1.0))


def _times_volume(view: RoundView, values: Values) -> Values:
    return {site: value * view.plan.sites[site].rows_train for site, value in values.items()}


def gradient_path(view: OpenRound) -> Values:
    return view.by_site(derivatives.gradient_path(view.federation, view.plan, view.updates))


def path_own(view: MaskedRound) -> Values:
    return {site: report.along for site, report in view.reports.items()}


def loo_own(view: MaskedRound) -> Values:
    return _reported(view, "loo-own")


def fair_private(view: MaskedRound) -> Values:
    return _reported(view, "fair-private")


def everybody_else(view: MaskedRound) -> Values:
    reported, others = _reported(view, "everybody-else"), max(1, len(view.trained) - 1)
    return {
        site: float(np.mean([said for other, said in reported.items() if other != site] or [0]))
        / others
        for site in view.trained
    }


def _reported(view: MaskedRound, name: str) -> Values:
    return {site: report.values[name] for site, report in view.reports.items()}
