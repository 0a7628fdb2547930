"""Timing a command in a process of its own, and earlier releases to compare with."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

FEDMERIT = [sys.executable, "-m", "fedmerit"]
LAST_RELEASE = "ba4158c"


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    output: str

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measured(line, source=None, **variables):
    """It runs in an empty folder. `source` is put first on its path."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        paths = os.pathsep.join(filter(None, (source, os.environ.get("PYTHONPATH"))))
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, line)), cwd=folder, stdout=output, stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths} | variables,
        )  # fmt: skip
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0, line
        output.seek(0)
        return Measured(seconds, usage.ru_maxrss * 1024 / 1e9, output.read())


@contextmanager
def installed(commit):
    """`pip install .` of that commit, in a new environment: its command, and the seconds taken."""
    with tempfile.TemporaryDirectory() as folder:
        packed = subprocess.check_output(
            ["git", "archive", commit], cwd=Path(__file__).parent.parent
        )
        subprocess.run(["tar", "-x", "-C", folder], input=packed, check=True)
        subprocess.run([sys.executable, "-m", "venv", f"{folder}/env"], check=True)
        install = measured([f"{folder}/env/bin/pip", "install", folder], PYTHONPATH="")
        yield f"{folder}/env/bin/fedmerit", install.seconds
