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

    def __init__(self, sites: Mapping[str, Release], helpers: Executor, threads: int) -> None:
        self._sites, self._helpers, self._threads = sites, helpers, threads
        self.sites = tuple(sorted(sites))
        self._tables_on_disk = any(site.data.tables_on_disk for site in sites.values())

    def exchange(
        self, requests: Mapping[str, Any], announce: Callable[[], None]
    ) -> dict[str, Frozen]:
        announce()
        if self._tables_on_disk and all(isinstance(one, _ON_TABLES) for one in requests.values()):
            # A table as text takes about as much memory as four sites' encoded rows.
            threads = 1 if len(requests) < _ROOM_FOR_TWO else min(2, self._threads)
            return self._answered(requests, list(requests), threads)
        # Tiny sites mostly contend for the interpreter, so one thread serves them faster than two.
        is_crowd, sizes = len(requests) > _CROWD, {}
        for name, request in requests.items():
            data = self._site(name).data
            if not ((is_crowd and data.is_tiny) or request.is_brief(data)):
                sizes[name] = len(data.prepared.rows("training")) if data.prepared else 0
        # The largest start first, so that none is left working alone at the end.
        return self._answered(requests, sorted(sizes, key=lambda name: -sizes[name]), self._threads)

    def _answered(
        self, requests: Mapping[str, Any], shared: list[str], threads: int
    ) -> dict[str, Frozen]:
        """This thread answers the other requests, and then helps with the `shared` ones."""
        waiting, replies, errors = iter(shared), {}, dict[int, Exception]()
        places = {name: place for place, name in enumerate(requests)}

        def work() -> None:
            for name in waiting:
                # The error that is shown is the first site's, whichever thread is faster.
                if all(places[name] < place for place in list(errors)):
                    try:
                        replies[name] = self._site(name).answer(requests[name])
                    except Exception as error:
                        errors[places[name]] = error

        own = requests.keys() - shared
        count = min(threads - 1, len(shared) - (not own))
        helpers = [self._helpers.submit(work) for _ in range(count)]
        try:
            replies |= {n: self._site(n).answer(one) for n, one in requests.items() if n in own}
            work()
        finally:
            shared.clear()  # After an interruption, the helpers start on no further site.
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        if errors:
            raise errors[min(errors)]
        return {name: replies[name] for name in requests}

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
    # Sites share one pool for the parts of their work, so a large site cannot idle a core.
    workers = workers or available_cores()
    helpers, computers = ThreadPoolExecutor(workers), ThreadPoolExecutor(workers)
    sites = {name: simulation.site(name, read, computers) for name, read in readers.items()}
    try:
        # The workers already fill the cores, and BLAS's own threads would only spin beside them.
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield LocalEngine(sites, helpers, workers)
    finally:
        computers.shutdown(cancel_futures=True)
        helpers.shutdown(cancel_futures=True)
