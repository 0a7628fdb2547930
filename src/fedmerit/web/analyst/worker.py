"""Running a study of the app's, and writing down how far it is.

The process that runs one study of the app's, as `fedmerit run study.toml` would.
"""

import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from fedmerit.core.errors import FedmeritError, RunError
from fedmerit.deploy.analyst.delivery import deliver
from fedmerit.models.training.records import RoundRecord
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.ledger.manifest import MANIFEST
from fedmerit.runs.loop import ProgressListener
from fedmerit.web.analyst import jobs, real_sites
from fedmerit.web.analyst.studies import StudyFolder

_MOST_MESSAGES = 6


def run(folder: Path) -> None:
    out, draft, recorder = folder / jobs.RUN, StudyFolder(folder).draft(), _Recorder(folder)
    job = (jobs.progress(folder) or jobs.Progress()).job
    if job == "check":
        real_sites.check(folder, draft, recorder.status)
    elif job == "deliver":
        given = {name: draft.options.get(name) for name in ("kit", "purpose", "approval_timeout")}
        if unsigned := deliver(out, given, recorder.status).unsigned:
            raise RunError(" ".join(dict.fromkeys(unsigned.values())))
    else:
        inputs = gather(folder / jobs.STUDY, {"out": out, "resume": (out / MANIFEST).exists()})
        run_study(replace(inputs, files=draft.sources(folder), title=draft.name), recorder)


class _Recorder(ProgressListener):
    def __init__(self, folder: Path) -> None:
        self._folder, self._latest = folder, jobs.progress(folder) or jobs.Progress()

    def status(self, message: str) -> None:
        earlier = [said for said in self._latest.messages if said != message]
        self._update(messages=[*earlier, message][-_MOST_MESSAGES:])

    def started(self, title: str, done: int, rounds: int) -> None:
        self._update(stage=title, done=done, rounds=rounds, messages=[])

    def round_done(self, record: RoundRecord) -> None:
        self._update(done=record.number)

    def finished(self) -> None:
        # An algorithm that has converged stops short of its limit.
        self._update(rounds=self._latest.done)

    def _update(self, **changes: object) -> None:
        self._latest = self._latest.model_copy(update=changes)
        jobs.record(self._folder, self._latest)


_GRACE_SECONDS = 15


def main(folder: Path) -> None:
    with FileLock(folder / jobs.LOCK, timeout=5):
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Thread(target=_stop_when_asked, args=(folder,), daemon=True).start()
            # Imported only now, since the app waits until the lock is taken.
            pass

            run(folder)
        except KeyboardInterrupt:
            pass
        except FedmeritError as error:
            _fail(folder, str(error))
        except MemoryError:
            _fail(folder, "The computer ran out of memory. Close other programs, and resume.")
        except Exception:
            traceback.print_exc()
            _fail(folder, f"The fault is fedmerit's. The details are in {folder / jobs.LOG}.")
        # A thread that is still training must not outlast the lock.
        sys.stdout.flush()
        os._exit(0)


def _fail(folder: Path, error: str) -> None:
    # An interrupted import or library call can surface as any error.
    if not jobs.is_stopping(folder):
        latest = jobs.progress(folder) or jobs.Progress()
        jobs.record(folder, latest.model_copy(update={"error": error}))


def _stop_when_asked(folder: Path) -> None:
    while not jobs.is_stopping(folder):
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)
    # Compiled code hears no interrupt. The journal survives an end at any moment.
    time.sleep(_GRACE_SECONDS)
    os._exit(130)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
