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

    Someone censored at the time of an event is still at risk of it, and someone who enters then is not yet.

    Attributes:
        events: The places of the rows that had the event.
        ends: For each event, the place of the last row whose time is not before it.
        first: For each row, the first of the events that are not after its time.
    """

    def __init__(
        self, times: np.ndarray, events: np.ndarray, entries: np.ndarray | None = None
    ) -> None:
        self.order = np.lexsort((events, -times))
        self.times, self.events = times[self.order], np.flatnonzero(events[self.order])
        at_events = self.times[self.events]
        self.ends = (-self.times).searchsorted(-at_events, "right") - 1
        self.first = self.ends.searchsorted(np.arange(len(times)))
        _, self._starts, self._tie, counts = np.unique(self.ends, True, True, True)
        self.tied = counts[self._tie]
        self.fractions = (np.arange(len(self.events)) - self._starts[self._tie]) / self.tied
        # Someone who is there from the start is at risk even at time zero.
        self.entries = None if entries is None else np.where(entries > 0, entries, -1)[self.order]
        if self.entries is not None:
            self._late = np.argsort(-self.entries, stable=True)
            self._waiting = (-self.entries[self._late]).searchsorted(-at_events, "right")
            self._missed = at_events[::-1].searchsorted(self.entries, "right")

    @property
    def ranks(self) -> np.ndarray:
        """Each event's mid-rank in time, between 0 and 1."""
        return 1 - (self._starts[self._tie] + self.tied / 2) / max(1, len(self.events))

    @property
    def sizes(self) -> np.ndarray:
        """For each event, the rows at risk."""
        return self.ends + 1 - (0 if self.entries is None else self._waiting)

    def over_ties(self, values: np.ndarray) -> np.ndarray:
        """For each event, the sum over the events at its time."""
        return np.add.reduceat(values, self._starts)[self._tie]

    def at_risk(self, logs: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """For each event, the logarithm of a sum over the rows at risk, or the mean of `values` by it."""
        whole = _of_first(self.ends + 1, logs, values)
        if self.entries is None:
            return whole[-1]
        late = self._late
        return _less(
            whole, _of_first(self._waiting, logs[late], None if values is None else values[late])
        )

    def met(self, logs: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """For each row, the same over the events of which it is at risk."""
        logs, values = logs[::-1], None if values is None else values[::-1]
        whole = _of_first(len(logs) - self.first, logs, values)
        return (
            whole[-1]
            if self.entries is None
            else _less(whole, _of_first(self._missed, logs, values))
        )

    def breslow(self, predictor: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each weighted row's expected events, by Breslow's (1974) cumulative hazard."""
        logs = np.log(weights)
        return np.exp(predictor + self.met(logs[self.events] - self.at_risk(predictor + logs)))


class PartialLikelihood:
    """At one linear predictor. `log_totals` are those of the hazards that each event is compared with.

    With `weights`, each of several tied events `counts` as their mean weight.
    """

    def __init__(
        self, sets: RiskSets, predictor: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        self._sets, self._predictor = sets, predictor
        self._logs = predictor if weights is None else predictor + np.log(weights)
        self.weights = np.ones(len(sets.events)) if weights is None else weights[sets.events]
        self.counts = sets.over_ties(self.weights) / sets.tied
        whole = sets.at_risk(self._logs)
        self._shares = np.exp(self._logs[sets.events] - whole)
        self._remaining = (1 - sets.fractions * sets.over_ties(self._shares)).clip(1e-15)
        self.log_totals = whole + np.log(self._remaining)

    @property
    def losses(self) -> np.ndarray:
        """Minus the log-likelihood, by row. Tied events share theirs, so their order is immaterial."""
        sets, losses = self._sets, np.zeros(len(self._predictor))
        own = self.counts * self.log_totals - self.weights * self._predictor[sets.events]
        losses[sets.events] = sets.over_ties(own) / sets.tied
        return losses

    @cached_property
    def expected(self) -> np.ndarray:
        """Each row's expected events. They add up to the events observed."""
        return self._expected(self.counts)

    @property
    def log_exposures(self) -> np.ndarray:
        """Of the baseline's cumulative hazard over each row's time at risk."""
        return self._sets.met(np.log(self.counts) - self.log_totals)

    def means(self, inputs: np.ndarray) -> np.ndarray:
        """`[events, width]`: the inputs of those at risk, weighted by their hazards."""
        sets = self._sets
        tied = sets.over_ties(self._shares[:, None] * inputs[sets.events])
        whole = sets.at_risk(self._logs, inputs)
        return (whole - sets.fractions[:, None] * tied) / self._remaining[:, None]

    def gradient(self, inputs: np.ndarray) -> np.ndarray:
        return self.expected @ inputs - self.weights @ inputs[self._sets.events]

    def information(
        self, inputs: np.ndarray, means: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """The sum over events of the inputs' covariance among those at risk, times positive `weights`."""
        counts = self.counts if weights is None else self.counts * weights
        expected = self.expected if weights is None else self._expected(counts)
        # A matrix times its own transpose costs half as much.
        rows, events = inputs * np.sqrt(expected)[:, None], means * np.sqrt(counts)[:, None]
        return rows.T @ rows - events.T @ events

    def information_slopes(self, inputs: np.ndarray, inverse: np.ndarray) -> np.ndarray:
        """The gradient of tr(`inverse` · information): third central moments among those at risk."""
        sets, means, turned = self._sets, self.means(inputs), inputs @ inverse
        forms = (turned * inputs).sum(axis=1)
        # For each row, the means at the events that it met, times its chance of being each.
        met = sets.met(np.log(self.counts) - self.log_totals, means)
        met *= np.exp(self._logs + self.log_exposures)[:, None]
        missed = sets.over_ties((self.counts * sets.fractions / self._remaining)[:, None] * means)
        met[sets.events] -= self._shares[:, None] * missed
        by_row = self.expected * forms - 2 * (turned * met).sum(axis=1)
        by_event = 2 * (means @ inverse * means).sum(axis=1) - self.means(forms[:, None])[:, 0]
        return np.asarray(by_row @ inputs + (self.counts * by_event) @ means)

    def score_residuals(self, inputs: np.ndarray) -> np.ndarray:
        """`[rows, width]`: each row's part in the score (Lin and Wei 1989)."""
        sets, means = self._sets, self.means(inputs)
        met = sets.met(np.log(self.counts) - self.log_totals, means)
        exposure = np.exp(self._logs + self.log_exposures)
        residuals = exposure[:, None] * met - self.expected[:, None] * inputs
        missed = sets.over_ties((self.counts * sets.fractions / self._remaining)[:, None] * means)
        own = inputs[sets.events] - sets.over_ties(means) / sets.tied[:, None]
        residuals[sets.events] += self.weights[:, None] * own - self._shares[:, None] * missed
        return residuals

    def _expected(self, weights: np.ndarray) -> np.ndarray:
        sets = self._sets
        expected = np.exp(self._logs + sets.met(np.log(weights) - self.log_totals))
        missed = sets.over_ties(weights * sets.fractions / self._remaining)
        expected[sets.events] -= self._shares * missed
        return expected.clip(0)


def _of_first(counts: np.ndarray, logs: np.ndarray, values: np.ndarray | None) -> list[np.ndarray]:
    """The logarithm of the sum of so many weights, and then any values' mean by them."""
    found = [np.append(-np.inf, np.logaddexp.accumulate(logs))[counts]]
    if values is None:
        return found
    return [*found, np.vstack([np.zeros(values.shape[1]), _running_means(logs, values)])[counts]]


def _less(whole: list[np.ndarray], part: list[np.ndarray]) -> np.ndarray:
    """The last of `_of_first`, for what is left without a part."""
    with np.errstate(invalid="ignore"):
        shares = np.nan_to_num(np.exp(part[0] - whole[0])).clip(max=1 - 1e-15)
    if len(whole) == 1:
        return whole[0] + np.log1p(-shares)
    return (whole[1] - shares[:, None] * part[1]) / (1 - shares[:, None])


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
