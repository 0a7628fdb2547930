"""Simulation: every site is an object in this process, behind the same boundary as a real one.

It runs the same release, under a policy that allows any study.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from fedmerit.core.frozen import Frozen
from fedmerit.core.progress import Work, working
from fedmerit.core.runtime import available_cores
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.settings import Dialect
from fedmerit.federation.engines import ANSWERED, Engine
from fedmerit.federation.messages import POOLED, Ring, Sums
from fedmerit.federation.queries.numbers import NumberCensus
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.queries.summaries import NameClasses, NoisedSummary, Summarise
from fedmerit.federation.release import Policy, Release
from fedmerit.federation.site.crowd import Crowd
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import Build, Reader, SiteData

_CROWD, _ROOM_FOR_TWO = 30, 8
# The names of one site, or of a crowd that gets one request.
Group = list[str]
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

    def __init__(
        self, sites: Mapping[str, Release], helpers: Executor, threads: int, are_honest: bool = True
    ) -> None:
        """Only sites that `are_honest`, without a planted fault, answer as crowds."""
        self._sites, self._helpers, self._threads = sites, helpers, threads
        self.sites, self._are_honest = tuple(sorted(sites)), are_honest
        self._tables_on_disk = any(site.data.tables_on_disk for site in sites.values())

    def exchange(
        self, requests: Mapping[str, Any], announce: Callable[[], None]
    ) -> dict[str, Frozen]:
        announce()
        replies: dict[str, Frozen] = {}

        def answer(names: Group) -> None:
            sites, request = [self._site(name) for name in names], requests[names[0]]
            own = Release.answer_all(sites, request) if names[1:] else [sites[0].answer(request)]
            replies.update(zip(names, own, strict=True))

        self._work_through(requests, answer)
        return {name: replies[name] for name in requests}

    def total(self, queries: Mapping[str, Any]) -> np.ndarray | None:
        """The masks of a whole ring cancel. Where no single reply is seen, none need be drawn."""
        if len(queries) <= _CROWD or not self._are_honest:
            return None
        lead, lock, totals = next(iter(queries)), Lock(), dict[int, np.ndarray]()
        key = secrets.token_hex(16)
        ring = Ring(session=key, nonce=key, sites=len(queries), neighbours={}, lead=lead)
        distinct = {id(own): own for own in queries.values()}
        ringed = {place: own.model_copy(update={"ring": ring}) for place, own in distinct.items()}
        queries = {name: ringed[id(own)] for name, own in queries.items()}

        def add(names: Group) -> None:
            for words in Release.parts_of_total([*map(self._site, names)], queries[names[0]]):
                with lock:
                    totals[len(words)] = totals.get(len(words), np.uint64(0)) + words

        self._work_through(queries, add)
        words, *misshapen = totals.values()
        words = queries[lead].blinded(words, self._site(lead).data)
        # Asked one by one, a site whose reply is malformed is named.
        return None if misshapen or not queries[lead].accepts(Sums(sums=words)) else words

    def _work_through(self, requests: Mapping[str, Any], work: Callable[[Group], None]) -> None:
        if self._tables_on_disk and all(isinstance(one, _ON_TABLES) for one in requests.values()):
            # A table as text takes about as much memory as four sites' encoded rows.
            threads = 1 if len(requests) < _ROOM_FOR_TWO else min(2, self._threads)
            own, shared = list[Group](), [[name] for name in requests]
        else:
            (own, shared), threads = self._groups(requests), self._threads
        waiting, errors = iter(shared), dict[int, Exception]()
        places = {name: place for place, name in enumerate(requests)}

        def work_on(groups: Iterable[Group]) -> None:
            for names in groups:
                # The error that is shown is the first site's, whichever thread is faster.
                if not errors or places[names[0]] < min(list(errors)):
                    try:
                        work(names)
                        progress.advance(len(names))
                    except Exception as error:
                        errors[places[names[0]]] = error

        count = min(threads - 1, len(shared) - (not own))
        with working(Work(ANSWERED, len(requests))) as progress:
            helpers = [self._helpers.submit(work_on, waiting) for _ in range(count)]
            try:
                work_on(chain(own, waiting))
            finally:
                shared.clear()  # After an interruption, the helpers start on no further site.
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        if errors:
            raise errors[min(errors)]

    def _groups(self, requests: Mapping[str, Any]) -> tuple[list[Group], list[Group]]:
        """Those that the calling thread answers, and those that any thread may."""
        # Tiny sites mostly contend for the interpreter, so one thread serves them faster than two.
        is_crowd, own, sizes = len(requests) > _CROWD, list[Group](), {}
        crowds = defaultdict[object, Group](list)
        for name, request in requests.items():
            data = self._site(name).data
            if is_crowd and self._are_honest and data.prepared and (kind := data.prepared.kind):
                crowds[id(request), kind].append(name)
            elif (is_crowd and data.is_tiny) or request.is_brief(data):
                own.append([name])
            else:
                sizes[name] = len(data.prepared.rows("training")) if data.prepared else 0
        # The largest start first, so that none is left working alone at the end.
        shared = [[name] for name in sorted(sizes, key=lambda name: -sizes[name])]
        for names in crowds.values():
            most = Crowd.most_sites(self._site(names[0]).data.learner.schema)
            parts = (names[start : start + most] for start in range(0, len(names), most))
            (shared if requests[names[0]].is_dense else own).extend(parts)
        return own, shared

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
            yield LocalEngine(sites, helpers, workers, not simulation.planted)
    finally:
        computers.shutdown(cancel_futures=True)
        helpers.shutdown(cancel_futures=True)
