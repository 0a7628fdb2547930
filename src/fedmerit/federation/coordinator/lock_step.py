"""Independent pieces of work in lock step, so that their queries share each exchange with real sites.

Each piece is ordinary code that asks and waits. It has a thread, but only one thread runs at a time and
always in the same order, so the pieces need no locks and their queries leave in a fixed order.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar, copy_context
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol, runtime_checkable

from fedmerit.core.frozen import Frozen
from fedmerit.federation.messages import Request

# One query for each of some sites, and their replies or else the first refusal among them.
Requests = Mapping[str, Request]
Outcome = dict[str, Frozen] | BaseException


@runtime_checkable
class DistantEngine(Protocol):
    """One whose exchanges take long, whatever they hold."""

    def exchange_all(self, batch: Sequence[Requests]) -> list[Outcome]:
        """In one exchange. Each site answers its queries one by one, in this order.

        Raises:
            SitesLostError: Some sites did not answer in time.
        """


class _Piece:
    """`asked` is what it waits for, or None once its `result` is there."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.result = Future[Any]()
        self._questions = SimpleQueue[Sequence[Requests] | None]()
        self._answers = SimpleQueue[list[Outcome] | BaseException]()
        Thread(target=copy_context().run, args=(self._run, work), daemon=True).start()
        self.asked = self._questions.get()

    def ask(self, batch: Sequence[Requests]) -> list[Outcome]:
        self._questions.put(batch)
        if isinstance(answer := self._answers.get(), BaseException):
            raise answer
        return answer

    def resume(self, answer: list[Outcome] | BaseException) -> None:
        self._answers.put(answer)
        self.asked = self._questions.get()

    @property
    def has_failed(self) -> bool:
        return self.asked is None and self.result.exception() is not None

    def _run(self, work: Callable[[], Any]) -> None:
        _running.set(self)
        try:
            self.result.set_result(work())
        except BaseException as error:
            self.result.set_exception(error)
        self._questions.put(None)


_running = ContextVar[_Piece | None]("running piece", default=None)


def replies_of(outcome: Outcome) -> dict[str, Frozen]:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def is_in_lock_step() -> bool:
    return _running.get() is not None


def exchanged(engine: DistantEngine, batch: Sequence[Requests]) -> list[Outcome]:
    """Within a piece, it waits until all the others ask too. An empty batch sits one exchange out."""
    piece = _running.get()
    return piece.ask(batch) if piece else engine.exchange_all(batch)


def in_lock_step(engine: DistantEngine, works: Sequence[Callable[[], Any]]) -> list[Any]:
    """As if one after another: the first to fail in that order raises, and ends those after it."""
    pieces: list[_Piece] = []
    for work in works:
        if not (pieces and pieces[-1].has_failed):
            pieces.append(_Piece(work))
    while waiting := [(piece, piece.asked) for piece in pieces if piece.asked is not None]:
        try:
            outcomes = iter(exchanged(engine, [one for _, asked in waiting for one in asked]))
        except BaseException as error:
            # Each piece meets it as it would alone, and may go on without a lost site.
            for piece, _ in waiting:
                piece.resume(error)
        else:
            for piece, asked in waiting:
                piece.resume(list(islice(outcomes, len(asked))))
        failed = next((place for place, own in enumerate(pieces) if own.has_failed), len(pieces))
        for piece in pieces[failed:]:
            while piece.asked is not None:
                piece.resume(CancelledError())
    return [piece.result.result() for piece in pieces]
