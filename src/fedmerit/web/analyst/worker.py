"""The process that runs one study of the app's, as `fedmerit run study.toml` would."""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from filelock import FileLock

from fedmerit.core.errors import FedmeritError
from fedmerit.web.analyst import jobs

_GRACE_SECONDS = 15


def main(folder: Path) -> None:
    with FileLock(folder / jobs.LOCK, timeout=5):
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Thread(target=_stop_when_asked, args=(folder,), daemon=True).start()
            # Imported only now, since the app waits until the lock is taken.
            from fedmerit.web.analyst.running import run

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
