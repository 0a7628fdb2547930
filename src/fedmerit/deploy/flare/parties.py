"""Starting the coordinator or a site, and stopping it together with its job processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.deploy.flare import network
from fedmerit.deploy.kits import renewal
from fedmerit.deploy.kits.kit import (
    OWN_SETTINGS,
    Kit,
    edit_resources,
    expires,
    others_warnings,
    own_warning,
    read_kit,
)
from fedmerit.deploy.kits.members import Role
from fedmerit.deploy.site.approval import SENT
from fedmerit.deploy.site.gateway import OwnSettings
from fedmerit.deploy.site.policy import POLICY, read_policy
from fedmerit.models.registry import load_factory

Say = Callable[[str], None]
_EVENTS = {
    "Server started": "Ready for sites and studies.",
    "Successfully registered client": "Connected to the coordinator. Ready for studies.",
}
# After these lines of FLARE's, the coordinator is asked what is wrong.
_TROUBLE = (" is closed PID", " failed with exception ")
_NO_DRIVER = "Error loading fedmerit_driver"
# FLARE allows itself a fixed 15 s to start, which a busy machine can miss.
_SLOW_START, _MOST_STARTS = "Client cell could not be created", 5
_UPKEEP_SECONDS = 3600
_PLUGIN = Path(__file__).with_name("plugin")


def serve_coordinator(folder: Path, say: Say) -> None:
    folder = folder.resolve()
    kit = read_kit(folder, "coordinator")
    own_warning(folder, "coordinator")
    with _only_user(folder):
        # Jobs hold nothing of value, and FLARE would list a killed one as running for ever.
        storage = folder / "storage"
        shutil.rmtree(storage, ignore_errors=True)
        with edit_resources(folder) as resources:
            resources["snapshot_persistor"]["args"]["storage"]["args"]["root_dir"] = str(
                storage / "snapshots"
            )
            manager = next(part for part in resources["components"] if part["id"] == "job_manager")
            manager["args"]["uri_root"] = str(storage / "jobs")
        say(f"Coordinating {len(kit.sites)} sites at {kit.address}. Stop with Ctrl-C.")
        _run_flare(folder, kit, say)


def serve_site(
    folder: Path,
    file: Path,
    dialect: Dialect,
    say: Say,
    replaces: Path | None = None,
    fresh: bool = False,
) -> None:
    folder = folder.resolve()
    kit = read_kit(folder, "site")
    (name,) = kit.sites
    renewal.refuse_retired(folder)
    own_warning(folder, "site")
    network.proxy()
    if replaces is not None:
        _take_over(replaces.resolve(), folder, say)
    elif not fresh:
        renewal.refuse_reset(folder, file)
    policy = read_policy(folder / POLICY)
    for model in policy.models:
        load_factory(model)
    # A study may still supply the reading options, so only a missing file stops the site here.
    try:
        read_table(file, dialect, name, policy.labels)
    except InputError as error:
        if not file.is_file():
            raise
        say(f"Warning: {error}")
    own = OwnSettings(
        name=name, file=str(file.resolve()), working_folder=str(Path.cwd()), dialect=dialect
    )
    with _only_user(folder):
        if not (folder / OWN_SETTINGS).exists() and replaces is None:
            say("This kit is new. If it follows an earlier one, stop and add --replaces.")
        (folder / OWN_SETTINGS).write_text(own.model_dump_json(indent=1))
        say(f"Site {quoted(name)} is connecting to {kit.address}. Stop with Ctrl-C.")
        say(
            f"Its rules are in {folder / POLICY}; all that it sends is logged in {SENT} beside them."
        )
        renewal.remember(folder, file, say)
        try:
            _run_flare(folder, kit, say)
        finally:
            renewal.remember(folder, file, say)


def _take_over(old: Path, new: Path, say: Say) -> None:
    read_kit(old, "site")
    with _only_user(new), _only_user(old) if old != new else contextlib.nullcontext():
        if renewal.carry_over(old, new):
            say("The earlier kit's policy, privacy account and logs are now in this one.")


def is_running(folder: Path) -> bool:
    try:
        with _only_user(folder):
            return False
    except InputError:
        return True


def _only_user(folder: Path) -> contextlib.AbstractContextManager[object]:
    try:
        return FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(
            f"The kit {quoted(str(folder), 300)} is already running. Stop it first."
        ) from None


class _SlowStartError(Exception):
    pass


def _run_flare(folder: Path, kit: Kit, say: Say) -> None:
    for _ in range(_MOST_STARTS):
        with contextlib.suppress(_SlowStartError):
            return _run_once(folder, kit, say)
    raise RunError(
        f"This machine is too busy for the {kit.role} to start. Try again when it has less to do."
    )


def _run_once(folder: Path, kit: Kit, say: Say) -> None:
    # The kit's script calls python3, which must be this environment's.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    # FLARE ends itself by signalling its process group, so it gets one of its own. The shell
    # ends that group when our end of its pipe closes, even if this process is killed outright.
    script = '(read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec bash "$0" --once </dev/null'
    process = subprocess.Popen(
        ["bash", "-c", f"exec 3<&0; {script}", folder / "startup" / "sub_start.sh"],
        env=os.environ | {"PATH": path, "NVFLARE_COMM_DRIVER_PATH": str(_PLUGIN)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    upkeep = _Upkeep(folder, kit.role, say, partial(_end, process))
    try:
        with process, (folder / "flare.log").open("a", buffering=1) as log:
            try:
                upkeep.start()
                _follow(process, log.write, say, upkeep.wake)
            finally:
                upkeep.stop()
                _end(process)
    except KeyboardInterrupt:
        say("Stopped.")
        return
    raise upkeep.failure or RunError(
        f"The {kit.role} stopped. See {folder / 'flare.log'}, then start it again."
    )


def _end(process: "subprocess.Popen[str]") -> None:
    # A job has a group of its own, and one that is still starting never notices its parent's end.
    jobs: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        jobs = psutil.Process(process.pid).children(True) if process.returncode is None else []
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for job in jobs:
        with contextlib.suppress(psutil.Error):
            job.kill()


def _follow(
    process: "subprocess.Popen[str]", log: Callable[[str], int], say: Say, wake: threading.Event
) -> None:
    last = None
    for line in process.stdout or ():
        log(line)
        if _NO_DRIVER in line:
            return  # Without it, a coordinator would admit removed sites.
        if _SLOW_START in line:
            raise _SlowStartError
        if any(sign in line for sign in _TROUBLE):
            wake.set()
        event = next((said for sign, said in _EVENTS.items() if sign in line), last)
        if event is not None and event != last:
            say(last := event)


class _Upkeep(threading.Thread):
    """Fetches a site's list of members and certificate, and says once a day what needs attention."""

    def __init__(self, folder: Path, role: Role, say: Say, end: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self._folder, self._role, self._say, self._end = folder, role, say, end
        self.wake, self._is_over = threading.Event(), False
        self.failure: InputError | None = None
        # FLARE's server keeps the certificate that it started with.
        self._in_use = expires(folder, role) if role == "coordinator" else None

    def run(self) -> None:
        said: set[tuple[date, str]] = set()
        while not self._is_over:
            try:
                found = {(date.today(), text) for text in self._warnings()}
            except InputError as error:
                if not self._is_over:
                    self.failure = error
                    self._end()
                return
            for _, text in sorted(found - said):
                self._say(f"Warning: {text}")
            said = found
            self.wake.wait(_UPKEEP_SECONDS)
            self.wake.clear()

    def stop(self) -> None:
        self._is_over = True
        self.wake.set()

    def _warnings(self) -> Iterator[str]:
        if self._role == "coordinator":
            yield from others_warnings(self._folder)
        else:
            try:
                network.refresh(self._folder, self._role)
            except RunError as error:
                yield f"{error} This site keeps trying."
        if warning := own_warning(self._folder, self._role, self._in_use):
            yield warning
