"""What is read from a round directly, with no game: measures, and the evidence for free-rider flags.

Such a measure is one function. It takes a view of the round, and returns each site's number.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.core.registry import load
from fedmerit.federation.averaging import LocalModels, path_gradient, path_nodes
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.queries.learning import Differentiate, Gradients
from fedmerit.federation.queries.masking import SelfReported
from fedmerit.models.training.records import Plan, Signals, State
from fedmerit.valuation.measures import MEASURES

Values = dict[str, float]
SKETCH_WIDTH = 512


@dataclass(frozen=True)
class RoundView:
    """What any round shows, of any family. `trained` names the sites that took part in it."""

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

    def gradients(self, request: Differentiate, weights: Mapping[str, float]) -> np.ndarray:
        """The weighted sum of those that these sites compute on their own rows."""
        replies = self.federation.ask(dict.fromkeys(weights, request), Gradients)
        parts = (np.float64(weights[site]) * reply.gradients for site, reply in replies.items())
        return sum(parts, np.zeros(request.models.shape))


@dataclass(frozen=True)
class MaskedRound(RoundView):
    """A round under secure aggregation, with what each site reports of itself."""

    reports: Mapping[str, SelfReported]


def observe_all(names: Iterable[str], view: RoundView, is_last: bool) -> dict[str, Values]:
    """Run each measure's code, if this round is one for it."""
    observed: dict[str, Values] = {}
    for name in names:
        measure = MEASURES[name]
        if measure.taken == "at-end" and not is_last:
            observed[name] = {}
        elif measure.code and (view.trained or measure.taken != "each-round"):
            observed[name] = load(measure.code)(view)
    return observed


def volume(view: RoundView) -> Values:
    return {site: float(rows.rows_train) for site, rows in view.plan.sites.items()}


def variety(view: RoundView) -> Values:
    return {site: own * view.plan.sites[site].rows_train for site, own in view.plan.variety.items()}


def rounds(view: RoundView) -> Values:
    return {site: float(view.plan.sites[site].rows_train) for site in view.trained}


def gradient_path(view: OpenRound) -> Values:
    """Additive Shapley values, by integrating the utility's gradient along the round's step.

    It is exact for a quadratic utility, and costs the same for any number of sites.
    """
    plan, steps, slopes = view.plan, view.updates.shares[:, None] * view.updates.deltas, {}
    for scorer, weight in plan.scorers.items():
        # R squared is one less the loss over the label's variance, which the chance level reveals.
        chance = plan.chance[scorer]
        unit = chance["loss"] / (1 - chance["r2"]) if plan.utility == "r2" else 1
        slopes[scorer] = -weight / unit
    models = path_nodes(view.updates.start, steps.sum(axis=0))
    gradients = view.gradients(Differentiate(models=models, rows="validation"), slopes)
    return view.by_site(np.einsum("np,p->n", steps, path_gradient(gradients)))


def path_own(view: MaskedRound) -> Values:
    return {site: report.along for site, report in view.reports.items()}


def loo_own(view: MaskedRound) -> Values:
    return {site: report.values["loo-own"] for site, report in view.reports.items()}


def fair_private(view: MaskedRound) -> Values:
    return {site: report.values["fair-private"] for site, report in view.reports.items()}


def everybody_else(view: MaskedRound) -> Values:
    said = {site: report.values["everybody-else"] for site, report in view.reports.items()}
    means = [np.mean([said[s] for s in said if s != site] or [0]) for site in view.trained]
    return view.by_site(np.array(means) / max(1, len(view.trained) - 1))


def cosines(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Row by row; zero where a vector is empty."""
    vectors, others = vectors.astype(float), others.astype(float)
    lengths = np.linalg.norm(vectors, axis=-1) * np.linalg.norm(others, axis=-1)
    return ((vectors * others).sum(axis=-1) / np.where(lengths > 0, lengths, np.inf)).clip(-1, 1)


def folded(vectors: np.ndarray, most: int) -> np.ndarray:
    """At most that many columns, each the sum of every so many of the given ones."""
    width = min(most, vectors.shape[1])
    padded = np.pad(vectors, ((0, 0), (0, -vectors.shape[1] % width)))
    return padded.reshape(len(vectors), -1, width).sum(axis=1, dtype=float)


def sketch(vectors: np.ndarray, width: int, random: np.random.Generator) -> np.ndarray:
    """A count sketch: at most `width` numbers a row, which keep lengths and angles roughly."""
    return folded(vectors * random.choice(np.array([-1, 1], np.float32), vectors.shape[1]), width)


def read_signals(
    updates: LocalModels, sites: Sequence[str], earlier: np.ndarray | None
) -> tuple[dict[str, Signals], np.ndarray]:
    """`earlier` holds a sketch of each site's last update, and then of the last average."""
    now = sketch(updates.deltas, SKETCH_WIDTH, stream(0, "signals"))
    last = np.zeros((len(sites) + 1, now.shape[1])) if earlier is None else earlier.copy()
    places = {site: place for place, site in enumerate(sites)}
    rows, average = [places[site] for site in updates.local], updates.shares @ now
    distances = [np.linalg.norm(now - before, axis=1) for before in (last[rows], last[-1])]
    columns = {
        "with_others": cosines(now, average - updates.shares[:, None] * now),
        "with_own_last": cosines(now, last[rows]),
        "novelty": (np.minimum(*distances) / np.linalg.norm(now, axis=1).clip(1e-30)).clip(max=1),
    }
    signals = {
        site: Signals(**{name: float(f"{column[row]:.3g}") for name, column in columns.items()})
        for row, site in enumerate(updates.local)
    }
    last[rows], last[-1] = now, average
    return signals, last
