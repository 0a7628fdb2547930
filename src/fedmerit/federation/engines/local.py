"""Simulation: every site is an object in this process, behind the same boundary as a real one.

It runs the same release, under a policy that allows any study.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import available_cores
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.settings import Dialect
from fedmerit.federation.engines import Engine
from fedmerit.federation.messages import POOLED
from fedmerit.federation.queries.numbers import NumberCensus
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.queries.summaries import NameClasses, NoisedSummary, Summarise
from fedmerit.federation.release import Policy, Release
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import Build, Reader, SiteData

_CROWD, _ROOM_FOR_TWO = 30, 8
_ON_TABLES = Describe, NameClasses, NumberCensus, Summarise, NoisedSummary, Prepare
_thread_pools = cache(ThreadpoolController)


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
    # By site, what turns an honest one into one with planted faults.
    planted: Mapping[str, Callable[[SiteData], Release]] = field(default_factory=dict)
    tables_on_disk: bool = False
    guarded: bool = True
    filters: Path | None = None
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))

    def site(self, name: str, read: Reader, workers: Executor) -> Release:
        data = SiteData(name, read, workers, self.build, self.secret)
        data.tables_on_disk, data.guarded, data.filters = (
            self.tables_on_disk,
            self.guarded,
            self.filters,
        )
        return self.planted[name](data) if name in self.planted else Release(data, Policy())


class LocalEngine(Engine):
    can_pool, at_once = True, 1

    def __init__(self, sites: Mapping[str, Release], callers: Executor) -> None:
        self._sites, self._callers = sites, callers
        self.sites = tuple(sorted(sites))
        self._tables_on_disk = any(site.data.tables_on_disk for site in sites.values())

    def exchange(
        self, requests: Mapping[str, Any], announce: Callable[[], None]
    ) -> dict[str, Frozen]:
        announce()
        if self._tables_on_disk and all(isinstance(one, _ON_TABLES) for one in requests.values()):
            return self._few_at_a_time(requests)
        # Tiny sites mostly contend for the interpreter, so one thread serves them faster than two.
        is_crowd, sizes = len(requests) > _CROWD, {}
        for name, request in requests.items():
            data = self._site(name).data
            if not ((is_crowd and data.is_tiny) or request.is_brief(data)):
                sizes[name] = len(data.prepared.rows("training")) if data.prepared else 0
        # The largest start first, so that none is left working alone at the end.
        apart = sorted(sizes, key=lambda name: -sizes[name])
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
            yield LocalEngine(sites, callers)
    finally:
        computers.shutdown(cancel_futures=True)
        callers.shutdown(cancel_futures=True)
