"""How far long work has come, and how long is left.

The work only counts its steps. Whoever shows them looks from a thread of their own, so a step
that takes minutes does not silence the display, and a quick one costs nothing.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from fedmerit.core.text import say

Item = TypeVar("Item")
# In seconds. Work is mentioned once it has lasted so long.
_NOTABLE, _PAUSES = 2.0, (5.0, 60.0)
_UNDER_WAY = ContextVar[list["Work"] | None]("under way", default=None)


@dataclass(eq=False)
class Work:
    """If it `may_end_early`, the `total` is only a limit. Steps done before `began` give no pace."""

    title: str
    total: int
    may_end_early: bool = False
    done: int = 0
    began: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        self._first, self._latest = self.done, self.began

    def advance(self, steps: int = 1) -> None:
        self.done, self._latest = self.done + steps, monotonic()

    def sentence(self, now: float) -> str:
        said = f"{self.title}: {self.done:,} of {'at most ' * self.may_end_early}{self.total:,}"
        if not self._first < self.done < self.total:
            return f"{said}."
        pace = (self._latest - self.began) / (self.done - self._first)
        left = pace * (self.total - self.done) - min(now - self._latest, pace / 2)
        return f"{said}, {'up to ' * self.may_end_early}about {_duration(left)} left."


def _duration(seconds: float) -> str:
    """
    >>> [_duration(own) for own in (0.2, 42, 200, 20_000)]
    ['1 s', '42 s', '3 min', '5.6 h']
    """
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def working(work: Work) -> Iterator[Work]:
    under_way = [] if (watched := _UNDER_WAY.get()) is None else watched
    under_way.append(work)
    try:
        yield work
    finally:
        under_way.remove(work)


def counted(items: Collection[Item], title: str, may_end_early: bool = False) -> Iterator[Item]:
    with working(Work(title, len(items), may_end_early)) as work:
        for item in items:
            yield item
            work.advance()


@contextmanager
def watching(show: Callable[[list[str]], None], every: float = 1) -> Iterator[None]:
    """`show` gets a sentence for each piece of this thread's work, the outermost first."""
    under_way, ended = list[Work](), threading.Event()

    def watch() -> None:
        while not ended.wait(every):
            now = monotonic()
            show([own.sentence(now) for own in under_way[:] if now - own.began >= _NOTABLE])

    token, thread = _UNDER_WAY.set(under_way), threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        _UNDER_WAY.reset(token)


def to_stderr() -> Callable[[list[str]], None]:
    """Plain lines, which suit a log too. They come less often the longer the work lasts."""
    began = due = monotonic()

    def show(sentences: list[str]) -> None:
        nonlocal due
        if sentences and (now := monotonic()) >= due:
            say(" ".join(sentences), "dim", stderr=True)
            due = now + min(max((now - began) / 5, _PAUSES[0]), _PAUSES[1])

    return show
