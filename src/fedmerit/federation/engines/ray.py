"""Cutting a request for a stack of models into parts, and joining their replies.

No model's result depends on the others in its stack, so this changes no bit.

Simulation on a Ray cluster. Workers read their own files, or else get the table from the driver.

A worker holds nothing that it cannot build again, so Ray may restart it anywhere and repeat its task.
"""

import hashlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import DivergedError, FedmeritError, InputError, RunError
from fedmerit.core.frozen import Frozen
from fedmerit.federation.engines.local import Simulation, SourceReader
from fedmerit.federation.engines.ray_cluster import connected
from fedmerit.federation.messages import Scores, Sums, Trained
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.query import Query
from fedmerit.federation.release import Release
from fedmerit.federation.settings import EngineSettings
from fedmerit.federation.site.site_data import Reader


def split(request: Query, ways: int) -> list[Query]:
    if len(parts := request.in_parts(ways)) > 1:
        return parts
    # Noised scores are accounted by the request.
    if (
        ways == 1
        or not isinstance(request, Train | Score)
        or (isinstance(request, Score) and request.noise)
    ):
        return [request]
    parts = list[Query]()
    for part in _slices(len(request.models), ways):
        modifiers = getattr(request, "modifiers", None)
        changes = {"models": request.models[part]} | (
            {"modifiers": modifiers.part(part)} if modifiers else {}
        )
        parts.append(request.model_copy(update=changes))
    return parts


def _slices(count: int, ways: int) -> list[slice]:
    size = -(-count // ways)
    return [slice(start, start + size) for start in range(0, count, size)]


def join(replies: Sequence[Any]) -> Any:
    first, *rest = replies
    if not rest:
        return first
    if isinstance(first, Sums):
        return Sums(sums=np.concatenate([reply.sums for reply in replies]))
    if isinstance(first, Trained):
        names = (name for name, array in first if array is not None)
        return Trained(
            **{name: np.concatenate([getattr(reply, name) for reply in replies]) for name in names}
        )
    # Each part ends with the errors of guessing.
    errors = (
        None
        if first.errors is None
        else np.concatenate([*(r.errors[:-1] for r in replies), first.errors[-1:]])
    )
    return Scores(
        metrics={m: np.concatenate([r.metrics[m] for r in replies]) for m in first.metrics},
        errors=errors,
    )


_RETRIES = 5
_PULSE_SECONDS, _NOTICE_SECONDS = 1, 20
_RESUME = "Finished rounds are saved: continue with --resume."
# A site's name, how many set-up requests it has had, the request, and what to build the site from.
Job = tuple[str, int, Query, tuple[Any, list[Query]] | None]


@dataclass(frozen=True)
class _File:
    """A file that the worker reads itself, if it finds the very same one at that path."""

    path: Path
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "_File | None":
        try:
            with path.open("rb") as content:
                return cls(path, hashlib.file_digest(content, "sha256").hexdigest())
        except OSError:
            return None


class Worker:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._thread = simulation, ThreadPoolExecutor(1)
        self._sites: dict[str, tuple[int, Release]] = {}

    def pulse(self) -> None:
        """Called on a thread of its own, so that a long task differs from a worker that is gone."""

    def answer(self, jobs: list[Job]) -> list[Any]:
        """For each: a reply, an error's type and text, None if it lacks the site, or False the file."""
        return [self._answer(*job) for job in jobs]

    def _answer(
        self, name: str, stage: int, request: Query, source: tuple[Any, list[Query]] | None
    ) -> Any:
        import ray

        try:
            if source is not None:
                origin, earlier = source
                if not isinstance(origin, _File):
                    read = SourceReader(ray.get(origin), name)
                elif _File.of(origin.path) == origin:
                    read = SourceReader(origin.path, name)
                else:
                    return False
                site = self._simulation.site(name, read, self._thread)
                for step in earlier:
                    site.answer(step)
                self._sites[name] = stage, site
            if self._sites.get(name, (None,))[0] != stage:
                return None
            site = self._sites[name][1]
            reply = site.answer(request)
        except FedmeritError as error:
            kind = next(k for k in (InputError, DivergedError, RunError) if isinstance(error, k))
            return kind, str(error)
        self._sites[name] = stage + (request.prepares or isinstance(request, Describe)), site
        return reply


class RayEngine:
    can_pool = False

    def __init__(
        self,
        ray: Any,
        readers: Mapping[str, Reader],
        workers: list[Any],
        timeout: float,
        status: Callable[[str], None],
    ) -> None:
        self._ray, self._readers, self._workers = ray, readers, workers
        self._timeout, self._status = timeout, status
        self.sites, self.at_once = tuple(sorted(readers)), len(workers)
        self._callers: dict[int, int] = {}
        self._homes = {site: place % len(workers) for place, site in enumerate(self.sites)}
        self._tables: dict[str, Any] = {}
        self._first: dict[str, Describe] = {}
        self._setup: dict[str, list[Query]] = defaultdict(list)

    def drop(self, sites: Collection[str]) -> None:
        pass

    def exchange(
        self, requests: Mapping[str, Any], announce: Callable[[], None]
    ) -> dict[str, Frozen]:
        announce()
        # With more workers than sites, a site's coalitions, folds and repeats are spread too.
        caller = self._callers.setdefault(threading.get_ident(), len(self._callers))
        ways, parts = -(-len(self._workers) // len(self.sites)), []
        for site, request in requests.items():
            if isinstance(request, Describe) and site not in self._tables:
                self._first[site], self._tables[site] = request, self._file(site)
                self._tables[site] = self._tables[site] or self._placed(site)
            for index, part in enumerate(split(request, ways), start=caller):
                worker = self._homes[site] + index % ways * len(self.sites)
                parts.append((worker % len(self._workers), site, part))
        replies = self._send(parts, False)
        while unknown := [p for p, reply in enumerate(replies) if reply is None or reply is False]:
            for site in {parts[place][1] for place in unknown if replies[place] is False}:
                self._tables[site] = self._placed(site)
            for place, reply in zip(
                unknown, self._send([parts[p] for p in unknown], True), strict=True
            ):
                replies[place] = reply
        by_site = defaultdict(list)
        for (_, site, _), reply in zip(parts, replies, strict=True):
            if isinstance(reply, tuple):
                raise reply[0](reply[1])
            by_site[site].append(reply)
        for site, request in requests.items():
            if request.prepares or isinstance(request, Describe):
                self._setup[site].append(request)
        return {site: join(by_site[site]) for site in requests}

    def _file(self, site: str) -> _File | None:
        source = getattr(self._readers[site], "source", None)
        return _File.of(Path(source).absolute()) if isinstance(source, str | Path) else None

    def _placed(self, site: str) -> Any:
        return self._ray.put(
            self._readers[site](self._first[site].dialect, self._first[site].label)
        )

    def _send(self, parts: list[tuple[int, str, Query]], with_sources: bool) -> list[Any]:
        jobs: dict[int, list[Job]] = defaultdict(list)
        for worker, site, request in parts:
            source = (self._tables[site], self._setup[site]) if with_sources else None
            jobs[worker].append((site, len(self._setup[site]), request, source))
        try:
            tasks = {
                worker: self._workers[worker].answer.remote(own) for worker, own in jobs.items()
            }
            done = [self._result(task, self._workers[worker]) for worker, task in tasks.items()]
        except self._ray.exceptions.RayError as error:
            raise RunError(
                f"A Ray worker failed for good ({str(error).strip().splitlines()[-1]}). Check "
                f"that every node has this fedmerit and enough memory. {_RESUME}"
            ) from None
        answers = dict(zip(jobs, map(iter, done), strict=True))
        return [next(answers[worker]) for worker, _, _ in parts]

    def _result(self, task: Any, worker: Any) -> Any:
        """Ray would wait for ever for a worker that is frozen, or that it has no room to start."""
        ray, pulse, heard, told = self._ray, None, time.monotonic(), False
        while True:
            with suppress(ray.exceptions.GetTimeoutError):
                return ray.get(task, timeout=_PULSE_SECONDS)
            if pulse is None:
                pulse, heard = (
                    worker.pulse.options(concurrency_group="pulse").remote(),
                    time.monotonic(),
                )
            elif ray.wait([pulse], timeout=0)[0]:
                ray.get(pulse)
                pulse = None
            elif (silence := time.monotonic() - heard) > self._timeout:
                raise RunError(
                    f"A Ray worker gave no sign of life for {self._timeout:g} s. Check with `ray status` "
                    f"that the cluster is up and has free CPUs, or raise --timeout. {_RESUME}"
                )
            elif silence > _NOTICE_SECONDS and not told:
                self._status(
                    f"Waiting up to {self._timeout:g} s for Ray to start or reach a worker."
                )
                told = True


@contextmanager
def ray_engine(
    readers: Mapping[str, Reader],
    settings: EngineSettings,
    simulation: Simulation,
    status: Callable[[str], None],
) -> Iterator[RayEngine]:
    with ExitStack() as stack:
        ray = connected(stack, settings.address, settings.workers)
        cores = int(ray.cluster_resources().get("CPU", 0))
        if not cores:
            raise InputError("The Ray cluster has no node with a CPU. Add one.")
        if settings.address:
            # A worker on a core that another job holds would never start.
            cores = max(1, int(ray.available_resources().get("CPU", 0)))
        # Half a core each leaves room for the workers of a node that is lost.
        remote = ray.remote(
            num_cpus=0.5,
            max_restarts=-1,
            max_task_retries=_RETRIES,
            scheduling_strategy="SPREAD",
            concurrency_groups={"pulse": 1},
        )
        kind = remote(Worker)
        actors = [kind.remote(simulation) for _ in range(min(settings.workers or cores, cores))]
        stack.callback(lambda: [ray.kill(actor) for actor in actors])
        yield RayEngine(ray, readers, actors, settings.timeout, status)
