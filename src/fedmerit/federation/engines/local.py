"""Making a simulated site. It runs the same release as a real one, under a policy that allows any study.

Simulation: every site is an object in this process, behind the same boundary as a real one.
"""

import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from threadpoolctl import ThreadpoolController

from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import available_cores
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.settings import Dialect
from fedmerit.federation.messages import POOLED
from fedmerit.federation.queries.masking import Sum
from fedmerit.federation.queries.numbers import NumberCensus
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.queries.summaries import NameClasses, NoisedSummary, Summarise
from fedmerit.federation.release import Policy, Release
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import Build, Reader, SiteData


@dataclass(frozen=True)
class SourceReader:
    """Reads a path, data frame or dataset."""

    source: Any
    site: str | None

    def __call__(self, dialect: Dialect, label: str | None) -> Table:
        return read_table(self.source, dialect, self.site, [label] if label else [])


@dataclass(frozen=True)
class Simulation:
    """What all its sites share. See `SiteData` for the fields."""

    build: Build
    # By site, what makes it if it has planted faults. It takes the fields of `SiteData`.
    planted: Mapping[str, Callable[..., Release]] = field(default_factory=dict)
    tables_on_disk: bool = False
    guarded: bool = True
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))

    def site(self, name: str, read: Reader, workers: Executor) -> Release:
        given = name, read, workers, self.build, self.secret
        if name in self.planted:
            return self.planted[name](
                *given, tables_on_disk=self.tables_on_disk, guarded=self.guarded
            )
        return Release(
            SiteData(*given, tables_on_disk=self.tables_on_disk, guarded=self.guarded), Policy()
        )


_CROWD, _ROOM_FOR_TWO = 30, 8
_ON_TABLES = Describe, NameClasses, NumberCensus, Summarise, NoisedSummary, Prepare


class LocalEngine:
    can_pool, at_once = True, 1

    def __init__(
        self, sites: Mapping[str, Release], callers: Executor, tables_on_disk: bool
    ) -> None:
        self._sites, self._callers, self._tables_on_disk = sites, callers, tables_on_disk
        self.sites = tuple(sorted(sites))

    def drop(self, sites: Collection[str]) -> None:
        pass

    def exchange(
        self, requests: Mapping[str, Any], announce: Callable[[], None]
    ) -> dict[str, Frozen]:
        announce()
        if self._tables_on_disk and all(isinstance(one, _ON_TABLES) for one in requests.values()):
            return self._few_at_a_time(requests)
        # The stages of a secure sum are all work for the interpreter.
        in_turn = any(isinstance(one, Sum) and one.addend is None for one in requests.values())
        # Tiny sites mostly contend for the interpreter, so one thread serves them faster than two.
        is_crowd = len(requests) > _CROWD
        apart = [
            name
            for name, data in ((name, self._site(name).data) for name in requests)
            if not (
                in_turn or (is_crowd and _is_tiny(data.prepared)) or requests[name].is_brief(data)
            )
        ]
        # The largest start first, so that none is left working alone at the end.
        apart.sort(key=lambda name: -_size(self._site(name).data.prepared))
        started = {n: self._callers.submit(self._site(n).answer, requests[n]) for n in apart}
        own = {n: self._site(n).answer(one) for n, one in requests.items() if n not in started}
        return {name: own[name] if name in own else started[name].result() for name in requests}

    def _few_at_a_time(self, requests: Mapping[str, Any]) -> dict[str, Frozen]:
        """A table as text takes about as much memory as four sites' encoded rows."""
        if len(requests) < _ROOM_FOR_TWO:
            return {name: self._site(name).answer(one) for name, one in requests.items()}
        with ThreadPoolExecutor(2) as pair:
            replies = pair.map(Release.answer, map(self._site, requests), requests.values())
            return dict(zip(requests, replies, strict=True))

    def _site(self, name: str) -> Release:
        return self._pooled if name == POOLED else self._sites[name]

    @cached_property
    def _pooled(self) -> Release:
        """It is no site's reply, and shows what the sites' safeguards cost."""
        data = copy(self._sites[self.sites[0]].data)
        data.prepared = Learner.pooling([self._sites[name].data.learner for name in self.sites])
        data.guarded = False
        return Release(data, Policy())


def _is_tiny(learner: Learner | None) -> bool:
    return learner is None or learner.is_tiny


def _size(learner: Learner | None) -> int:
    return 0 if learner is None else len(learner.rows("training"))


_thread_pools = cache(ThreadpoolController)


@contextmanager
def local_engine(
    readers: Mapping[str, Reader], workers: int | None, simulation: Simulation
) -> Iterator[LocalEngine]:
    """If it is `tables_on_disk`, only one or two sites at a time have their tables in memory."""
    # Callers mostly wait. Sites share one pool of workers, so a large site cannot idle a core.
    workers = workers or available_cores()
    callers, computers = ThreadPoolExecutor(workers + 1), ThreadPoolExecutor(workers)
    sites = {name: simulation.site(name, read, computers) for name, read in readers.items()}
    try:
        # The workers already fill the cores, and BLAS's own threads would only spin beside them.
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield LocalEngine(sites, callers, simulation.tables_on_disk)
    finally:
        computers.shutdown(cancel_futures=True)
        callers.shutdown(cancel_futures=True)
