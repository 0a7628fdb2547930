"""Real Ray clusters, in a network namespace with loopback alone."""

import os
import signal
import sys
import tempfile
from dataclasses import replace

import polars as pl
import psutil
import pytest
from deployment import wait_until
from helpers import COMMAND, run_network, sites, write

import fedmerit
from fedmerit.data.settings import Dialect
from fedmerit.federation.engines.local import Simulation, SourceReader
from fedmerit.federation.engines.ray import Worker, _File
from fedmerit.federation.queries.reading import Describe
from fedmerit.models.registry import build_model

OPTIONS = {
    "label": "outcome",
    "rounds": 40,
    "repeats": 2,
    "algorithm": "scaffold",
    "measure": "shapley,shapley-round",
}
FLAGS = [part for name, value in OPTIONS.items() for part in (f"--{name}", value)]
ADDRESS = "127.0.0.1:6391"
CLUSTER = """
import time
from ray.cluster_utils import Cluster
cluster = Cluster()
cluster.add_node(num_cpus=2, gcs_server_port=6391, include_dashboard=False)
cluster.add_node(num_cpus=1)
print("ready")
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def own_ray_folder(monkeypatch):
    """A cluster leaves its address there, for any later Ray program to find. Socket paths must be short."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield


@pytest.fixture
def cluster(sandbox, tmp_path):
    """A head of two cores and a second node of one."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    log, environment = tmp_path / "cluster.log", os.environ | quiet
    holder = sandbox.start([sys.executable, "-u", "-c", CLUSTER], log, env=environment)
    wait_until(lambda: "ready" in log.read_text() or holder.poll() is not None, log.read_text, 60)
    assert holder.poll() is None, log.read_text()
    yield psutil.Process(holder.pid)
    for process in psutil.Process(holder.pid).children(recursive=True):
        kill(process)


def kill(process):
    try:
        process.send_signal(signal.SIGKILL)
    except psutil.NoSuchProcess:
        return


def test_two_nodes_give_the_local_result_though_a_worker_is_killed_and_the_local_glm(
    sandbox, cluster, tmp_path
):
    files, log, ledger = (
        write(tmp_path, sites((200, 150))),
        tmp_path / "run.log",
        tmp_path / "run" / "ledger.jsonl",
    )
    run = sandbox.start(
        [
            *COMMAND,
            "run",
            *files,
            *FLAGS,
            "--engine",
            "ray",
            "--address",
            ADDRESS,
            "--out",
            ledger.parent,
        ],
        log,
    )
    wait_until(
        lambda: (
            run.poll() is not None or (ledger.exists() and ledger.read_bytes().count(b"\n") > 3)
        ),
        log.read_text,
    )
    run.send_signal(signal.SIGSTOP)
    nodes = [process for process in cluster.children() if process.name() == "raylet"]
    workers = [
        [p for p in node.children() if "ray::Worker" in " ".join(p.cmdline())] for node in nodes
    ]
    assert len(nodes) == 2
    assert all(workers) and sum(map(len, workers)) == 3 and ledger.read_bytes().count(b"\n") < 40
    kill(workers[1][0])
    run.send_signal(signal.SIGCONT)
    assert run.wait(200) == 0, log.read_text()
    found, local = fedmerit.load(ledger.parent), run_network(files, **OPTIONS, skip_pooled=True)
    assert all(found[key] == local[key] for key in ("contributions", "model", "sites", "history"))

    # Starting a cluster costs more than a run, so the glm and the trees use this one.
    flags = ["--label", "outcome", "--model", "glm", "--engine", "ray", "--address", ADDRESS]
    flags += ["--refit", "--leave-site-out"]
    run = sandbox.start([*COMMAND, "run", *files, *flags, "--out", tmp_path / "glm"], log)
    assert run.wait(200) == 0, log.read_text()
    found, local = (
        fedmerit.load(tmp_path / "glm"),
        fedmerit.run(files, label="outcome", model="glm", refit=True, leave_site_out=True),
    )
    assert all(term["se"] > 0 for term in local["coefficients"].values())
    assert all(found[key] == local[key] for key in ("coefficients", "contributions", "model"))
    assert all(found[key] == local[key] for key in ("calibration", "external", "refit"))

    flags = ["--label", "outcome", "--time", "age", "--engine", "ray", "--address", ADDRESS]
    run = sandbox.start([*COMMAND, "run", *files, *flags, "--out", tmp_path / "cox"], log)
    assert run.wait(200) == 0, log.read_text()
    found, local = fedmerit.load(tmp_path / "cox"), fedmerit.run(files, label="outcome", time="age")
    assert all(found[key] == local[key] for key in ("coefficients", "contributions", "survival"))

    flags = ["--label", "outcome", "--model", "trees", "--engine", "ray", "--address", ADDRESS]
    run = sandbox.start([*COMMAND, "run", *files, *flags, "--out", tmp_path / "trees"], log)
    assert run.wait(200) == 0, log.read_text()
    found = fedmerit.load(tmp_path / "trees")
    local = fedmerit.run(files, label="outcome", model="trees")
    assert all(found[key] == local[key] for key in ("importance", "contributions", "model"))


def test_a_local_cluster_names_bad_input_and_so_does_a_wrong_address(sandbox, tmp_path):
    files = write(tmp_path, sites((50, 50)))
    for name, flags, message in (
        ("local", ["--label", "result", "--workers", 1], "there is no column 'result'"),
        ("nowhere", ["--label", "outcome", "--address", "127.0.0.1:9"], "No Ray cluster answers"),
    ):
        log = tmp_path / f"{name}.log"
        run = sandbox.start(
            [*COMMAND, "run", *files, *flags, "--engine", "ray", "--out", tmp_path / name], log
        )
        assert (
            run.wait(200) == 2 and message in log.read_text() and "Traceback" not in log.read_text()
        )


FAULTS = """
import os, signal, site, socket, time
from pathlib import Path
import pytest
from fedmerit import InputError, RunError
from fedmerit.federation.engines import ray as ray_module
from fedmerit.federation.engines.ray import ray_engine
from fedmerit.federation.settings import EngineSettings

def engine(**settings):
    return ray_engine({"a": None}, EngineSettings(workers=1, **settings), None, print)

def surroundings(_):
    return Path.home(), site.getuserbase()

def busy(_):
    Path("busy").touch()
    time.sleep(600)

with socket.create_server(("127.0.0.1", 0)) as no_ray, pytest.raises(InputError, match="No Ray cluster"):
    ray_module._JOIN_SECONDS = 2
    engine(address=f"127.0.0.1:{no_ray.getsockname()[1]}").__enter__()

with engine(timeout=0.1) as first:
    import ray

    (worker,) = first._workers
    assert ray.get(worker.__ray_call__.remote(surroundings)) == surroundings(None)
    pid = ray.get(worker.__ray_call__.remote(lambda _: os.getpid()))
    task = worker.__ray_call__.remote(busy)
    while not Path("busy").exists():
        time.sleep(0.05)
    ray.get(worker.pulse.options(concurrency_group="pulse").remote())
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(RunError, match="no sign of life.*--resume"):
        first._result(task, worker)

    other_job = ray.util.placement_group([{"CPU": 0.5}])
    ray.get(other_job.ready())
    with engine(timeout=0.1) as second, pytest.raises(RunError, match="free CPUs"):
        second._send([(0, "a", None)], False)
    os.kill(pid, signal.SIGKILL)
"""


def test_workers_have_the_users_home_and_no_fault_of_the_cluster_hangs_the_run(sandbox, tmp_path):
    """A port that is not Ray's, a worker that freezes in a task, and a cluster with no CPU free."""
    log = tmp_path / "faults.log"
    run = sandbox.start([sys.executable, "-c", FAULTS], log, cwd=tmp_path)
    assert run.wait(300) == 0, log.read_text()


def test_a_worker_reads_its_own_file_only_if_it_is_the_drivers(tmp_path):
    (path,) = write(tmp_path, {"a": sites()["a"]})
    worker, request = (
        Worker(Simulation(build_model)),
        Describe(label="outcome", dialect=Dialect(), min_count=5),
    )
    job = "a", 0, request, (_File.of(path), [])
    assert worker.answer([job])[0].rows == 200
    write(tmp_path, {"a": sites()["b"]})
    assert worker.answer([job]) == [False]
    path.unlink()
    assert worker.answer([job]) == [False]


DRIVER = """
import sys
import fedmerit
from fedmerit.data.reading import table

def refuse(*_):
    raise AssertionError("The driver read a file.")

table._read_bytes, (whole, *parts) = refuse, sys.argv[1:]
given = {"label": "outcome", "model": "linear", "rounds": 1, "engine": "ray", "address": "%s"}
fedmerit.run([whole], site_column="site", **given, workers=2, out="split")
fedmerit.run(parts, **given, measure="none", epsilon=8, workers=1, out="private")
try:
    fedmerit.run([whole], site_column="town", **given, workers=1)
except fedmerit.InputError as error:
    print(error)
"""


def test_the_driver_reads_no_file_even_with_a_site_column(sandbox, cluster, tmp_path):
    tables, log = sites((120, 100, 80)), tmp_path / "run.log"
    whole = pl.concat(own.with_columns(site=pl.lit(name)) for name, own in tables.items())
    files = write(tmp_path, {"all": whole} | tables)
    run = sandbox.start([sys.executable, "-c", DRIVER % ADDRESS, *files], log, cwd=tmp_path)
    assert run.wait(300) == 0 and "no column 'town'" in log.read_text(), log.read_text()
    options = {"label": "outcome", "model": "linear", "rounds": 1, "skip_pooled": True}
    local, found = (
        fedmerit.run(files[:1], site_column="site", **options),
        fedmerit.load(tmp_path / "split"),
    )
    assert all(found[key] == local[key] for key in ("model", "sites", "contributions"))


def test_a_worker_splits_one_file_once_and_keeps_only_its_own_sites(tmp_path):
    (path,), splits = write(tmp_path, {"all": sites()["a"]}), []

    def split(source):
        splits.append(source)
        return {name: SourceReader(source, name) for name in "abc"}

    file, worker = replace(_File.of(path), split=split), Worker(Simulation(build_model))
    request = Describe(label="outcome", dialect=Dialect(), min_count=5)
    assert worker.sites_in(file) == [*"abc"]
    replies = worker.answer([(name, 0, request, (file, [])) for name in "ac"])
    assert [own.rows for own in replies] == [200, 200] and splits == [path]
    path.unlink()
    assert worker.answer([("b", 0, request, (file, []))]) == [False]
    assert worker.sites_in(file) is False
