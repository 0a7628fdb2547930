"""A run, or other work with real sites, as a process of its own, which outlives the tab and the app.

The two share only files. The process holds a lock, which the system frees however it ends, so
there is no process id to go stale.
"""

import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from fedmerit.core.files import write_atomically

STUDY, RUN, LOG, CHECK = "study.toml", "run", "run.log", "check.json"
LOCK, STOP, _PROGRESS = ".running", ".stop", "progress.json"
# Two of the app's threads, each trying the lock, would take each other for a run.
_PROBING = threading.Lock()


Job = Literal["run", "check", "deliver"]


class Progress(BaseModel):
    """`stage` is empty until rounds begin. `messages` end with the latest. `pace` says what is left."""

    job: Job = "run"
    stage: str = ""
    done: int = 0
    rounds: int = 0
    messages: list[str] = Field(default_factory=list)
    pace: list[str] = Field(default_factory=list)
    error: str | None = None


def start(folder: Path, job: Job = "run") -> None:
    (folder / STOP).unlink(missing_ok=True)
    earlier = progress(folder) or Progress()
    record(
        folder, earlier.model_copy(update={"job": job, "messages": [], "pace": [], "error": None})
    )
    with (folder / LOG).open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedmerit.web.analyst.worker", folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    assert process.stdout is not None
    with process.stdout:
        process.stdout.read()  # It closes its end once it holds the lock.
    threading.Thread(target=process.wait, daemon=True).start()


def is_running(folder: Path) -> bool:
    try:
        with _PROBING, FileLock(folder / LOCK, timeout=0):
            return False
    except Timeout:
        return True


def stop(folder: Path) -> None:
    (folder / STOP).touch()


def is_stopping(folder: Path) -> bool:
    return (folder / STOP).exists()


def progress(folder: Path) -> Progress | None:
    try:
        return Progress.model_validate_json((folder / _PROGRESS).read_bytes())
    except FileNotFoundError:
        return None


def record(folder: Path, latest: Progress) -> None:
    write_atomically(folder / _PROGRESS, latest.model_dump_json().encode(errors="replace"))


def forget(folder: Path) -> None:
    (folder / _PROGRESS).unlink(missing_ok=True)
