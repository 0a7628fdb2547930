"""Mutual credibility and the trade in update entries (Lyu et al. 2020a).

Sites rate each other on rows from differentially private generators: noisy histograms of each column,
by class. A row adds one to a single bin of each column, so the Gaussian mechanism applies with a
sensitivity of the root of their number. Sampling from the noisy counts spends nothing more.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from fedmerit.contrib.model_rewards.analysis import Figures, Release, RewardStep, Scheme
from fedmerit.contrib.model_rewards.reputation import largest, normalised
from fedmerit.core.randomness import stream
from fedmerit.core.runtime import require_extra
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.data.scoring.tasks import log_probabilities
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import NOBODY, Statistic, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.training.records import Record, State, of_kind
from fedmerit.valuation.observed import cosines

# In standard deviations. They are fixed, so that they reveal nothing.
_EDGES = np.linspace(-3, 3, 13)
_MEMORY = 0.2
# In the first rounds a model mostly learns its site's base rate, and honest sites can disagree.
_GRACE = 5
_FEWEST_ROWS, _MOST_ROWS = 50, 2000


def table_shape(schema: Schema) -> tuple[int, int]:
    return max(1, len(schema.target.classes)), sum(_widths(schema))


def histograms(rows: Rows, schema: Schema) -> np.ndarray:
    features, widths = len(schema.numbers), _widths(schema)
    bins = np.digitize(rows.numbers[:, :features], _EDGES[1:-1])
    marked = np.flatnonzero([feature.has_missing for feature in schema.numbers])
    bins[:, marked] = np.where(rows.numbers[:, features:] > 0, len(_EDGES) - 1, bins[:, marked])
    cells = np.hstack([bins, rows.codes]) + np.cumsum([0, *widths])[:-1].astype(int)
    classes = rows.targets.astype(int) if schema.target.classes else np.zeros(len(rows), int)
    counts = np.zeros(table_shape(schema))
    np.add.at(counts, (classes[:, None], cells), 1)
    return counts


def sample_rows(counts: np.ndarray, schema: Schema, size: int, random: np.random.Generator) -> Rows:
    """Unlabelled rows, whose columns are independent within each class."""
    features, widths = len(schema.numbers), _widths(schema)
    totals = counts.sum(axis=1).clip(1e-9)
    sizes, columns = random.multinomial(size, totals / totals.sum()), []
    for table in np.split(counts.clip(1e-9), np.cumsum(widths)[:-1], axis=1):
        chances = zip(table / table.sum(axis=1, keepdims=True), sizes, strict=True)
        columns.append(np.concatenate([random.choice(len(own), n, p=own) for own, n in chances]))
    bins, codes = np.hsplit(np.column_stack(columns), [features])
    is_missing = bins == len(_EDGES) - 1
    values = (_EDGES[bins] + random.random(bins.shape) * (_EDGES[1] - _EDGES[0])) * ~is_missing
    marks = is_missing[:, [feature.has_missing for feature in schema.numbers]]
    numbers = np.hstack([values, marks], dtype=np.float32)
    return Rows(numbers, codes.astype(np.int32), np.zeros(size, np.float32))


def noise_multiplier(epsilon: float, delta: float) -> float:
    require_extra("privacy", "A differentially private generator")
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(epsilon, delta))


def _widths(schema: Schema) -> list[int]:
    numbers = [len(_EDGES) - 1 + feature.has_missing for feature in schema.numbers]
    return numbers + [feature.codes for feature in schema.categories]


@registered
class Tabulate(Statistic):
    name = permission = "tabulate"
    leaves = "Training rows by class and bin of each input."
    behind = "Each count has the noise of differential privacy."
    epsilon: float = Field(ge=0.01, le=100)
    delta: float = Field(ge=1e-12, le=0.01)
    columns: PositiveInt

    def sums(self, site: SiteData) -> np.ndarray:
        learner = site.learner
        # The noise is scaled to this number, so the site cannot take it on trust.
        if self.columns != len(learner.schema.features):
            raise learner.mismatch()
        return histograms(learner.rows("training"), learner.schema)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return NOBODY

    @property
    def sensitivity(self) -> float:
        return float(self.columns**0.5)

    @property
    def noise_multiplier(self) -> float:
        return noise_multiplier(self.epsilon, self.delta)


class Credibility(Scheme):
    """Step 1 releases the generators, and each later step is a round. "credibility" is `[rater, site]`."""

    @property
    def rounds(self) -> int:
        return 1 + self.training.rounds

    def spending(self, past: Sequence[RewardStep], records: Sequence[Record]) -> Release | None:
        """Several Gaussian releases compose exactly into one with less noise."""
        if past:
            return None
        delta, count = self.settings["delta"], 1 + len(of_kind(records, Release))
        multiplier = noise_multiplier(self.settings["epsilon"], delta) / math.sqrt(count)
        from dp_accounting import get_epsilon_gaussian

        return Release(epsilon=float(get_epsilon_gaussian(multiplier, delta)), delta=delta)

    def advance(self, state: State, number: int) -> tuple[State, Figures]:
        if number == 1:
            return self._open(), {}
        active, deltas = self.active(state), self.short_updates(state, number - 1)
        local = (state["models"] + deltas).astype(np.float32)
        fresh = np.array([self._ratings(i, state, local, active) for i in range(len(local))])
        blend = fresh if number == 2 else _MEMORY * state["credibility"] + (1 - _MEMORY) * fresh
        others = active & active[:, None] & ~np.eye(len(local), dtype=bool)
        credibility = np.array(list(map(normalised, blend, others)))
        distrusted = others & (3 * (active.sum() - 1) * credibility < 1)
        leaving = active & (3 * distrusted.sum(axis=0) >= 2 * max(1, active.sum() - 1))
        leaving &= number > 1 + _GRACE
        active &= ~leaving
        among_active = credibility * active * active[:, None]
        steps, points = trade(deltas, among_active, state["points"], self._offered)
        changed = {"models": state["models"] + steps, "credibility": credibility, "points": points}
        changed["removed"] = state["removed"] + (number - 1) * leaving
        reputation = normalised(credibility.sum(axis=0), active)
        return changed, {"reputation": reputation, "points": points}

    @property
    def _offered(self) -> int:
        return max(1, round(self.settings["upload"] * self.model.size))

    def _open(self) -> State:
        budget = {name: self.settings[name] for name in ("epsilon", "delta")}
        shape, count = table_shape(self.schema), len(self.sites)
        query = Tabulate(**budget, shape=shape, columns=len(self.schema.features))
        return {
            "counts": self.sums(query, self.sites),
            "credibility": np.zeros((count, count)),
            "points": np.full(count, self._offered * (count - 1)),
        }

    def _ratings(
        self, rater: int, state: State, local: np.ndarray, active: np.ndarray
    ) -> np.ndarray:
        """How well each site's logits correlate with the median site's, on the rater's samples."""
        if not active[rater]:
            return np.zeros(len(local))
        size = min(max(int(self.settings["upload"] * self.sizes[rater]), _FEWEST_ROWS), _MOST_ROWS)
        random = stream(self.training.seed, "samples", rater)
        samples = sample_rows(state["counts"][rater], self.schema, size, random)
        logs = log_probabilities(self.model.predictor(samples)(local))
        # The article counts votes. Where one class is common, a constant model wins most of them.
        logits = logs - logs.mean(axis=2, keepdims=True)
        logits = (logits - logits.mean(axis=1, keepdims=True)).reshape(len(local), -1).round(6)
        agreement = cosines(logits, np.median(logits[active], axis=0)[None])
        return normalised(agreement, active & (np.arange(len(local)) != rater))


def trade(
    deltas: np.ndarray, credibility: np.ndarray, points: np.ndarray, offered: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each site's step and its new points. An entry costs a point.

    The article adds the bought entries up. They are averaged here, so that the step does not grow
    with the number of sites.
    """
    wanted = np.minimum((credibility * points[:, None] + 1e-9).astype(int), offered)
    steps, bought = deltas.copy(), np.zeros_like(wanted)
    for buyer, counts in enumerate(wanted):
        parts = np.array(list(map(largest, deltas, counts)))
        bought[buyer] = (parts != 0).sum(axis=1)
        steps[buyer] = (deltas[buyer] + parts.sum(axis=0)) / (1 + (parts != 0).sum(axis=0))
    return steps, points - bought.sum(axis=1) + bought.sum(axis=0)
