"""Spending each site's epsilon: every request that reads its rows gets noise, and is written down first."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

from fedmerit.core.errors import RunError
from fedmerit.federation.accounting import Event, Noises, epsilon_of, least_noise, summary_delta
from fedmerit.federation.messages import Noise
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.federation.queries.masking import SelfReport, Sum
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.queries.summaries import NoisedSummary
from fedmerit.federation.query import NoisedStatistic, NoisedStep, Query
from fedmerit.federation.settings import PrivacySettings

# As `NoisedStatistic.part`.
_OF_SUMMARY = 0.06
# Takes the releases about to be made, and each site's epsilon with them.
Recorder = Callable[[dict[str, list[Event]], dict[str, float]], None]


class PrivacyBudget:
    """Sits between the coordinator and the sites, so that no way of training can go uncounted."""

    def __init__(self, privacy: PrivacySettings, rounds: int) -> None:
        self.privacy, self._rounds, self._epsilon = privacy, rounds, privacy.epsilon or 0.0
        self.events: dict[str, list[Event]] = defaultdict(list)
        self._noises: Mapping[str, Noises] = {}
        self.labelled_rows: Mapping[str, int] = {}
        self._rows: Mapping[str, tuple[int, int]] = {}
        self._record: Recorder | None = None
        self._is_final = False

    def open(
        self,
        noises: Mapping[str, Noises],
        rows: Mapping[str, tuple[int, int]],
        recorded: Mapping[str, list[Event]],
        record: Recorder,
    ) -> None:
        """Start on the training. The summaries came before the ledger did, and enter it now.

        Args:
            rows: The plan's counts of each site's training and validation rows.
        """
        self._noises, self._rows, self._record = noises, rows, record
        self.events = defaultdict(list, recorded)
        if not recorded:
            self._write({site: list(own.summaries) for site, own in noises.items()})

    def count(self, requests: Mapping[str, Query]) -> None:
        """Before they are sent, since a reply that is lost may still have been seen."""
        if events := {site: [own] for site, request in requests.items() if (own := request.event)}:
            self._write(events)

    def _write(self, events: dict[str, list[Event]]) -> None:
        for site, own in events.items():
            self.events[site] += own
        if self._record is not None:
            spent = {site: epsilon_of(self.events[site], self.privacy.delta) for site in events}
            self._record(events, spent)

    def protect(self, requests: Mapping[str, Query]) -> dict[str, Query]:
        return {site: self._noised(site, request) for site, request in requests.items()}

    def multiplier(self, request: NoisedStatistic | type[NoisedStatistic] | NoisedSummary) -> float:
        whole = Event(rows="all", noise=1, count=1)
        least = least_noise((), whole, self._epsilon, self.privacy.delta)
        return least / math.sqrt(
            _OF_SUMMARY if isinstance(request, NoisedSummary) else request.part
        )

    def _noised(self, site: str, request: Query) -> Query:
        privacy, noises = self.privacy, self._noises.get(site)
        match request:
            case Describe():
                dialect = request.dialect.model_copy(update={"by_cell": True})
                return request.model_copy(update={"dialect": dialect})
            case Prepare() | SelfReport(measures=()) | Sum(addend=None):
                return request
            case Sum(addend=addend) if addend and (addend.train or addend.statistic):
                parts = {n: self._noised(site, p) for n, p in addend.parts.items()}
                return request.model_copy(update={"addend": addend.model_copy(update=parts)})
            case NoisedStatistic() if request.part:
                noise = Noise(multiplier=self.multiplier(request))
            case NoisedSummary():
                delta, rows = summary_delta(privacy.delta), self.labelled_rows[site]
                noise = Noise(multiplier=self.multiplier(request), delta=delta, rows=rows)
            case Train() if noises:
                self._is_final, rows = request.step.round == self._rounds, self._rows[site][0]
                noise = Noise(multiplier=noises.training, clip=privacy.row_clip, rows=rows)
            case NoisedStep() if noises:
                self._is_final = request.round == self._rounds
                noise = Noise(multiplier=noises.training)
            case Score() if noises:
                # Only the shared model is asked for its loss beside another score.
                kind = "final model" if len(request.metrics) > 1 else "final games"
                multiplier = noises.scores[kind if self._is_final else "earlier"]
                noise = Noise(multiplier=multiplier, rows=self._rows[site][1])
            case _:
                raise RunError(
                    f"A {type(request).__name__} request has no private form. Remove --epsilon."
                )
        return request.model_copy(update={"noise": noise})

    def start_repeat(self) -> None:
        self._is_final = False
