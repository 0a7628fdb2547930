"""Starting or joining a Ray cluster, without reaching outside and without waiting for ever."""

import os
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.runtime import available_cores

_JOIN_SECONDS = 60
_QUIET = {"logging_level": "error", "log_to_driver": False}


def connected(stack: ExitStack, address: str | None, workers: int | None) -> Any:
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
    with _environment({home: folder, "PYTHONUSERBASE": site.getuserbase()}):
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
