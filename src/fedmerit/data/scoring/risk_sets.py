"""The partial likelihood of one stratum (Cox 1972), with Efron's (1977) rule for tied events.

The k-th of d tied events is compared with everyone at risk, less k/d of each of those d. Sums of
hazards are kept as logarithms, since a coefficient that runs to infinity would overflow them.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

# How far a logarithm may rise before running sums are rescaled.
_SPAN = 300


class RiskSets:
    """Who is at risk at each event. Every array of rows here is in `order`: the latest time first.

    Someone censored at the time of an event is still at risk of it.

    Attributes:
        events: The places of the rows that had the event.
        ends: For each event, the place of the last row at risk.
        first: For each row, the first of the events for which it is at risk.
    """

    def __init__(self, times: np.ndarray, events: np.ndarray) -> None:
        self.order = np.lexsort((events, -times))
        self.times, self.events = times[self.order], np.flatnonzero(events[self.order])
        self.ends = (-self.times).searchsorted(-self.times[self.events], "right") - 1
        self.first = self.ends.searchsorted(np.arange(len(times)))
        _, self._starts, self._tie, counts = np.unique(self.ends, True, True, True)
        self.tied = counts[self._tie]
        self.fractions = (np.arange(len(self.events)) - self._starts[self._tie]) / self.tied

    @property
    def ranks(self) -> np.ndarray:
        """Each event's mid-rank in time, between 0 and 1."""
        return 1 - (self._starts[self._tie] + self.tied / 2) / max(1, len(self.events))

    def over_ties(self, values: np.ndarray) -> np.ndarray:
        """For each event, the sum over the events at its time."""
        return np.add.reduceat(values, self._starts)[self._tie]

    def log_sums_until(self, logs: np.ndarray) -> np.ndarray:
        """For each row, the logarithm of a sum over the events up to its time."""
        return np.append(np.logaddexp.accumulate(logs[::-1])[::-1], -np.inf)[self.first]

    def breslow(self, predictor: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each weighted row's expected events, by Breslow's (1974) cumulative hazard."""
        logs = np.log(weights)
        totals = np.logaddexp.accumulate(predictor + logs)[self.ends]
        return np.exp(predictor + self.log_sums_until(logs[self.events] - totals))


class PartialLikelihood:
    """At one linear predictor. `log_totals` are those of the hazards that each event is compared with."""

    def __init__(self, sets: RiskSets, predictor: np.ndarray) -> None:
        self._sets, self._predictor = sets, predictor
        whole = np.logaddexp.accumulate(predictor)[sets.ends]
        self._shares = np.exp(predictor[sets.events] - whole)
        self._remaining = 1 - sets.fractions * sets.over_ties(self._shares)
        self.log_totals = whole + np.log(self._remaining)

    @property
    def losses(self) -> np.ndarray:
        """Minus the log-likelihood, by row. Tied events share theirs, so their order is immaterial."""
        sets, losses = self._sets, np.zeros(len(self._predictor))
        own = self.log_totals - self._predictor[sets.events]
        losses[sets.events] = sets.over_ties(own) / sets.tied
        return losses

    @cached_property
    def expected(self) -> np.ndarray:
        """Each row's expected events. They add up to the events observed."""
        return self._expected(np.ones(len(self.log_totals)))

    def means(self, inputs: np.ndarray) -> np.ndarray:
        """`[events, width]`: the inputs of those at risk, weighted by their hazards."""
        sets = self._sets
        tied = sets.over_ties(self._shares[:, None] * inputs[sets.events])
        whole = _running_means(self._predictor, inputs)[sets.ends]
        return (whole - sets.fractions[:, None] * tied) / self._remaining[:, None]

    def gradient(self, inputs: np.ndarray) -> np.ndarray:
        return self.expected @ inputs - inputs[self._sets.events].sum(axis=0)

    def information(
        self, inputs: np.ndarray, means: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """The sum over events of the inputs' covariance among those at risk, times positive `weights`."""
        expected = self.expected if weights is None else self._expected(weights)
        # A matrix times its own transpose costs half as much.
        rows = inputs * np.sqrt(expected)[:, None]
        events = means if weights is None else means * np.sqrt(weights)[:, None]
        return rows.T @ rows - events.T @ events

    def score_residuals(self, inputs: np.ndarray) -> np.ndarray:
        """`[rows, width]`: each row's part in the score (Lin and Wei 1989)."""
        sets, means = self._sets, self.means(inputs)
        met = np.vstack([_running_means(-self.log_totals[::-1], means[::-1])[::-1], 0 * inputs[:1]])
        exposure = np.exp(self._predictor + sets.log_sums_until(-self.log_totals))
        residuals = exposure[:, None] * met[sets.first] - self.expected[:, None] * inputs
        missed = sets.over_ties((sets.fractions / self._remaining)[:, None] * means)
        residuals[sets.events] += (
            inputs[sets.events]
            - sets.over_ties(means) / sets.tied[:, None]
            - self._shares[:, None] * missed
        )
        return residuals

    def _expected(self, weights: np.ndarray) -> np.ndarray:
        sets = self._sets
        expected = np.exp(self._predictor + sets.log_sums_until(np.log(weights) - self.log_totals))
        missed = sets.over_ties(weights * sets.fractions / self._remaining)
        expected[sets.events] -= self._shares * missed
        return expected


def _running_means(logs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each row, the mean of the values so far, with weights given by their logarithms."""
    means, totals = np.empty_like(values), np.logaddexp.accumulate(logs)
    for start, stop in _spans(totals):
        sums = np.cumsum(
            np.exp(logs[start:stop, None] - totals[start]) * values[start:stop], axis=0
        )
        if start:
            sums += np.exp(totals[start - 1] - totals[start]) * means[start - 1]
        means[start:stop] = sums * np.exp(totals[start] - totals[start:stop, None])
    return means


def _spans(rising: np.ndarray) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(rising):
        stop = int(rising.searchsorted(rising[start] + _SPAN, "right"))
        yield start, stop
        start = stop
