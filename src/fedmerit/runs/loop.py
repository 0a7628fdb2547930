"""The one round loop. It alone handles attendance, checkpoints, the ledger and progress."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from threading import Event
from typing import TypeVar, cast

from fedmerit.core.errors import RunError, SitesLostError, listed
from fedmerit.core.progress import Work, working
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.training.records import Plan, Record, RoundRecord, State
from fedmerit.models.training.settings import draw_sites
from fedmerit.models.training.trainer import Algorithm, Entry
from fedmerit.runs.ledger.journal import Journal

Outcome = TypeVar("Outcome")


class ProgressListener:
    """Is told how a run is going. This one ignores it."""

    shows_time_left = False

    def planned(self, plan: Plan) -> None: ...

    def status(self, message: str) -> None: ...

    def started(self, title: str, done: int, rounds: int) -> None: ...

    def round_done(self, record: RoundRecord) -> None: ...

    def finished(self) -> None: ...


@dataclass(frozen=True)
class RoundLoop:
    """If it `goes_on`, a site that stops answering is left out for good."""

    federation: Federation
    plan: Plan
    journal: Journal
    progress: ProgressListener
    goes_on: bool

    @property
    def records(self) -> Sequence[Record]:
        return self.journal.records

    @property
    def state(self) -> State:
        return self.journal.state

    def commit(self, record: Record, state: State | None = None) -> None:
        self.journal.commit(record, state)

    def status(self, message: str) -> None:
        self.progress.status(message)

    def run(
        self, algorithm: Algorithm[Entry], title: str, participation: float = 1, seed: int = 0
    ) -> list[Entry]:
        """Take the steps that the ledger lacks, and return all of the algorithm's records."""
        journal = self.journal
        past = [cast(Entry, record) for record in journal.records if algorithm.owns(record)]
        if algorithm.is_done(journal.state, past):
            return past
        done = past[-1].number if past else 0
        self.progress.started(title, done, algorithm.rounds)
        work = Work(title, algorithm.rounds, may_end_early=True, done=done)
        with nullcontext() if self.progress.shows_time_left else working(work):
            while not algorithm.is_done(journal.state, past):
                number = past[-1].number + 1 if past else 1
                drawn = draw_sites(list(self.plan.sites), participation, seed, number)
                state, record = self.attempt(partial(self._step, algorithm, past, drawn))
                record = record.model_copy(update={"lost": tuple(sorted(self.federation.lost))})
                journal.commit(record, state)
                past.append(record)
                self.progress.round_done(record)
                work.advance(record.number - work.done)
        self.progress.finished()
        return past

    def attempt(self, work: Callable[[], Outcome]) -> Outcome:
        """If the user chose so, do the whole work again without the sites that were lost in it."""
        while True:
            try:
                return work()
            except SitesLostError as error:
                lost = self.federation.lost | set(error.sites)
                if not self.goes_on:
                    raise
                if self.plan.scorers.keys() <= lost or self.plan.sites.keys() <= lost:
                    raise RunError(
                        f"Without {listed(sorted(lost))} no site is left to train and score. "
                        "Bring them back, then --resume."
                    ) from None
                self.progress.status(f"Going on without site {listed(error.sites)}.")
                self.federation.go_on_without(error.sites)

    def _step(
        self, algorithm: Algorithm[Entry], past: Sequence[Entry], drawn: Sequence[str]
    ) -> tuple[State, Entry]:
        if (spent := algorithm.spending(past, self.journal.records)) is not None:
            self.journal.commit(spent)
        present = [site for site in drawn if site not in self.federation.lost]
        return algorithm.step(self.journal.state, past, present)


class _Unseen(ProgressListener):
    """Shows nothing, and ends its repeat once the run has stopped."""

    def __init__(self) -> None:
        self.stopped = Event()

    def round_done(self, record: RoundRecord) -> None:
        if self.stopped.is_set():
            raise CancelledError


def run_side_by_side(loop: RoundLoop, repeats: Sequence[Callable[[RoundLoop], object]]) -> None:
    """Train repeats at the same time, with the ledger that one after another would give.

    The first is saved round by round. The rest must not have begun, and are saved when they end.
    """
    first, *rest = repeats
    unseen = _Unseen()
    apart = [replace(loop, journal=Journal(), progress=unseen) for _ in rest]
    with ThreadPoolExecutor(len(repeats)) as threads:
        started = [threads.submit(repeat, own) for repeat, own in zip(rest, apart, strict=True)]
        try:
            first(loop)
            for future, own in zip(started, apart, strict=True):
                future.result()
                loop.journal.commit_all(own.journal.records, own.journal.state)
        finally:
            unseen.stopped.set()
