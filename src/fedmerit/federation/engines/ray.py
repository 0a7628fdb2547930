"""Simulation on a Ray cluster. Workers read their own files, or else get the table from the driver.

A worker holds nothing that it cannot build again, so Ray may restart it anywhere and repeat its task.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from site import getuserbase
from typing import Any

from fedmerit.core.errors import DivergedError, FedmeritError, InputError, RunError, quoted
from fedmerit.core.files import file_hash
from fedmerit.core.frozen import Frozen
from fedmerit.core.progress import Work, working
from fedmerit.core.runtime import available_cores
from fedmerit.federation.engines import ANSWERED, Engine, Status
from fedmerit.federation.engines.local import Simulation, SourceReader
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.query import Query
from fedmerit.federation.release import Release
from fedmerit.federation.settings import EngineSettings
from fedmerit.federation.site.site_data import Reader

_RETRIES = 5
_PULSE_SECONDS, _NOTICE_SECONDS, _JOIN_SECONDS = 1, 20, 60
_QUIET = {"logging_level": "error", "log_to_driver": False}
_RESUME = "Finished rounds are saved: continue with --resume."
# A site's name, how many set-up requests it has had, the request, and what to build the site from.
Job = tuple[str, int, Query, tuple[Any, list[Query]] | None]


@dataclass(frozen=True)
class OneFile:
    """It has the rows of all sites. `split` reads such a source, and gives each site's part."""

    source: Any
    split: Callable[[Any], Mapping[str, Reader]]


Sources = Mapping[str, Reader] | OneFile


@dataclass(frozen=True)
class _File:
    """A file that the worker reads itself, if it finds the very same one at that path."""

    path: Path
    sha256: str
    split: Callable[[Any], Mapping[str, Reader]] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, source: Any) -> "_File | None":
        sha256 = file_hash(source)
        return cls(Path(source).absolute(), sha256) if sha256 else None


def _sets_up(request: Query) -> bool:
    return request.prepares or isinstance(request, Describe)


def _as_data(error: FedmeritError) -> tuple[type[FedmeritError], str]:
    kind = next(k for k in (InputError, DivergedError, RunError) if isinstance(error, k))
    return kind, str(error)


class Worker:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._thread = simulation, ThreadPoolExecutor(1)
        self._sites: dict[str, tuple[int, Release]] = {}
        self._parts: Mapping[str, Reader] | None = None

    def pulse(self) -> None:
        """Called on a thread of its own, so that a long task differs from a worker that is gone."""

    def answer(self, jobs: list[Job]) -> list[Any]:
        """For each: a reply, an error's type and text, None if it lacks the site, or False the file."""
        replies = list(map(self._answer, jobs))
        if any(source for *_, source in jobs):
            self._parts = None  # It has its own sites now, and drops the others' rows.
        return replies

    def sites_in(self, file: _File) -> Any:
        """Their names, an error as in `answer`, or False if it lacks the file."""
        try:
            return list(self._readers(file, "")) or False
        except FedmeritError as error:
            return _as_data(error)

    def _readers(self, file: _File, name: str) -> Mapping[str, Reader]:
        """Those of the sites in the file. None at all, unless it is the driver's."""
        if file.split is None:
            return {name: SourceReader(file.path, name)} if _File.of(file.path) == file else {}
        if self._parts is None:
            self._parts = file.split(file.path) if _File.of(file.path) == file else {}
        return self._parts

    def _answer(self, job: Job) -> Any:
        import ray

        name, stage, request, source = job
        try:
            if source is not None:
                origin, earlier = source
                if isinstance(origin, _File):
                    read = self._readers(origin, name).get(name)
                else:
                    read = SourceReader(ray.get(origin), name)
                if read is None:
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
            return _as_data(error)
        self._sites[name] = stage + _sets_up(request), site
        return reply


class RayEngine(Engine):
    can_pool = False

    def __init__(
        self, sources: Sources, workers: list[Any], timeout: float, status: Status
    ) -> None:
        import ray

        self._ray, self._sources, self._workers = ray, sources, workers
        self._timeout, self._status = timeout, status
        self._whole: _File | None = None
        self.sites, self.at_once = tuple(sorted(self._names())), len(workers)
        self._callers: dict[int, int] = {}
        self._homes = {site: place % len(workers) for place, site in enumerate(self.sites)}
        self._tables: dict[str, Any] = {}
        self._first: dict[str, Describe] = {}
        self._setup: dict[str, list[Query]] = defaultdict(list)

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
            for index, part in enumerate(request.in_parts(ways), start=caller):
                worker = self._homes[site] + index % ways * len(self.sites)
                parts.append((worker % len(self._workers), site, part))
        replies = self._send(parts, False)
        while unknown := [p for p, reply in enumerate(replies) if reply is None or reply is False]:
            for site in {parts[place][1] for place in unknown if replies[place] is False}:
                self._tables[site] = self._placed(site)
            again = self._send([parts[place] for place in unknown], True)
            for place, reply in zip(unknown, again, strict=True):
                replies[place] = reply
        by_site = defaultdict(list)
        for (_, site, _), reply in zip(parts, replies, strict=True):
            if isinstance(reply, tuple):
                raise reply[0](reply[1])
            by_site[site].append(reply)
        for site, request in requests.items():
            if _sets_up(request):
                self._setup[site].append(request)
        return {s: requests[s].joined(own) if own[1:] else own[0] for s, own in by_site.items()}

    def _names(self) -> Iterable[str]:
        """If they are in one file, a worker finds them."""
        if isinstance(self._sources, OneFile) and (file := _File.of(self._sources.source)):
            file, worker = replace(file, split=self._sources.split), self._workers[0]
            with self._failing():
                names = self._result(worker.sites_in.remote(file), worker)
            if isinstance(names, tuple):
                raise names[0](names[1])
            if names:
                self._whole = file
                return list(names)
        return self._readers

    @cached_property
    def _readers(self) -> Mapping[str, Reader]:
        given = self._sources
        return given.split(given.source) if isinstance(given, OneFile) else given

    def _file(self, site: str) -> _File | None:
        return self._whole or _File.of(getattr(self._readers[site], "source", None))

    def _placed(self, site: str) -> Any:
        first = self._first[site]
        return self._ray.put(self._readers[site](first.dialect, first.label))

    def _send(self, parts: list[tuple[int, str, Query]], with_sources: bool) -> list[Any]:
        jobs: dict[int, list[Job]] = defaultdict(list)
        for worker, site, request in parts:
            source = (self._tables[site], self._setup[site]) if with_sources else None
            jobs[worker].append((site, len(self._setup[site]), request, source))
        with self._failing(), working(Work(ANSWERED, len({site for _, site, _ in parts}))) as work:
            tasks = {w: self._workers[w].answer.remote(own) for w, own in jobs.items()}
            answers, last = {}, {site: w for w, own in jobs.items() for site, *_ in own}
            for worker, task in tasks.items():
                answers[worker] = iter(self._result(task, self._workers[worker]))
                work.advance(sum(own == worker for own in last.values()))
        return [next(answers[worker]) for worker, _, _ in parts]

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise RunError(
                f"A Ray worker failed for good ({str(error).strip().splitlines()[-1]}). Check "
                f"that every node has this fedmerit and enough memory. {_RESUME}"
            ) from None

    def _result(self, task: Any, worker: Any) -> Any:
        """Ray would wait for ever for a worker that is frozen, or that it has no room to start."""
        ray, pulse, heard, told = self._ray, None, time.monotonic(), False
        while True:
            with suppress(ray.exceptions.GetTimeoutError):
                return ray.get(task, timeout=_PULSE_SECONDS)
            if pulse is None:
                pulse = worker.pulse.options(concurrency_group="pulse").remote()
                heard = time.monotonic()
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
    sources: Sources, settings: EngineSettings, simulation: Simulation, status: Status
) -> Iterator[RayEngine]:
    with ExitStack() as stack:
        ray = _connected(stack, settings.address, settings.workers)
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
        yield RayEngine(sources, actors, settings.timeout, status)


def _connected(stack: ExitStack, address: str | None, workers: int | None) -> Any:
    """Left to itself, Ray reports usage, asks a public resolver and probes cloud metadata addresses."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    if address is None or address.startswith(("127.", "localhost")):
        quiet["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with _environment(quiet):
        import ray

        if ray.is_initialized():
            return ray
        if address is None:
            _start(ray, stack.enter_context(tempfile.TemporaryDirectory()), workers)
        else:
            _require_answer(address)
            try:
                ray.init(address, **_QUIET)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise InputError(
                    f"--address {quoted(address)}: {error} Run this on a node of the cluster."
                ) from None
    stack.callback(ray.shutdown)
    return ray


def _start(ray: Any, folder: str, workers: int | None) -> None:
    """Only a file in the home folder stops the probes, so Ray's own services get a private one.

    They still find packages installed with `pip install --user`, and workers get the user's home back.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    home = "USERPROFILE" if os.name == "nt" else "HOME"
    restored = {"env_vars": {home: str(Path.home())}}
    with _environment({home: folder, "PYTHONUSERBASE": getuserbase()}):
        cores = workers or available_cores()
        ray.init("local", num_cpus=cores, include_dashboard=False, runtime_env=restored, **_QUIET)


def _require_answer(address: str) -> None:
    """Ray would retry for many minutes and cannot be interrupted, so another process tries first."""
    host, _, port = address.rpartition("/")[2].rpartition(":")
    trial = [sys.executable, "-c", "import ray, sys; ray.init(sys.argv[1])", address]
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        subprocess.run(trial, capture_output=True, timeout=_JOIN_SECONDS)
    except (OSError, ValueError, OverflowError, subprocess.TimeoutExpired):
        raise InputError(
            f"No Ray cluster answers at --address {quoted(address)}. Give its HOST:PORT."
        ) from None


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
