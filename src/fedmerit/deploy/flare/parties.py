"""Starting the coordinator or a site, and stopping it together with its job processes."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import date
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.deploy import migrations
from fedmerit.deploy.flare import network
from fedmerit.deploy.kits import replacing
from fedmerit.deploy.kits.kit import OWN_SETTINGS, Kit, PathLike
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
# FLARE ends itself by signalling its process group, so it gets one of its own. The shell
# ends that group when our end of its pipe closes, even if this process is killed outright.
_SCRIPT = (
    'exec 3<&0; (read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec bash "$0" --once </dev/null'
)


def coordinator(kit: PathLike, *, say: Say = print) -> None:
    """Run the coordinator's server until it is interrupted. Call it in the main thread."""
    own = Kit(Path(kit).resolve(), "coordinator")
    contacts = own.contacts()
    own.own_warning()
    with only_user(own):
        # Jobs hold nothing of value, and FLARE would list a killed one as running for ever.
        storage = own.folder / "storage"
        shutil.rmtree(storage, ignore_errors=True)
        with own.edit_resources() as resources:
            snapshots = resources["snapshot_persistor"]["args"]["storage"]
            snapshots["args"]["root_dir"] = str(storage / "snapshots")
            manager = next(part for part in resources["components"] if part["id"] == "job_manager")
            manager["args"]["uri_root"] = str(storage / "jobs")
        say(f"Coordinating {len(contacts.sites)} sites at {contacts.address}. Stop with Ctrl-C.")
        _run_flare(own, say)


def serve_site(
    kit: Kit, file: Path, dialect: Dialect, say: Say, replaces: Kit | None, fresh: bool
) -> None:
    replacing.refuse_retired(kit)
    kit.own_warning()
    network.proxy()
    if replaces is not None:
        is_other = replaces.folder != kit.folder
        with only_user(kit), only_user(replaces) if is_other else nullcontext():
            if replacing.carry_over(replaces, kit):
                say("The earlier kit's policy, privacy account and logs are now in this one.")
    elif not fresh:
        replacing.refuse_reset(kit, file)
    rules = kit.folder / POLICY
    policy = read_policy(rules)
    for model in policy.models:
        load_factory(model)
    # A study may still supply the reading options, so only a missing file stops the site here.
    try:
        read_table(file, dialect, kit.name, policy.labels)
    except InputError as error:
        if not file.is_file():
            raise
        say(f"Warning: {error}")
    own = OwnSettings(
        name=kit.name, file=str(file.resolve()), working_folder=str(Path.cwd()), dialect=dialect
    )
    with only_user(kit):
        if not (kit.folder / OWN_SETTINGS).exists() and replaces is None:
            say("This kit is new. If it follows an earlier one, stop and add --replaces.")
        (kit.folder / OWN_SETTINGS).write_text(own.model_dump_json(indent=1))
        say(f"Site {quoted(kit.name)} is connecting to {kit.contacts().address}. Stop with Ctrl-C.")
        say(f"Its rules are in {rules}; all that it sends is logged in {SENT} beside them.")
        replacing.remember(kit, file, say)
        try:
            _run_flare(kit, say)
        finally:
            replacing.remember(kit, file, say)


def only_user(kit: Kit) -> AbstractContextManager[object]:
    try:
        return FileLock(kit.folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError(f"The kit {kit.where} is already running. Stop it first.") from None


def _run_flare(kit: Kit, say: Say) -> None:
    with kit.edit_resources() as resources:
        migrations.update_resources(resources)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for _ in range(_MOST_STARTS):
            _Flare(kit, say).run()
    except KeyboardInterrupt:
        say("Stopped.")
        return
    raise RunError(
        f"This machine is too busy for the {kit.role} to start. Try again when it has less to do."
    )


class _Flare:
    """One start of FLARE's process for a party."""

    def __init__(self, kit: Kit, say: Say) -> None:
        self._kit, self._say = kit, say
        self._wake, self._is_over = threading.Event(), False
        self._failure: InputError | None = None
        # FLARE's server keeps the certificate that it started with.
        self._in_use = kit.expires() if kit.role == "coordinator" else None
        # The kit's script calls python3, which must be this environment's.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        self._process = subprocess.Popen(
            ["bash", "-c", _SCRIPT, kit.startup / "sub_start.sh"],
            env=os.environ | {"PATH": path, "NVFLARE_COMM_DRIVER_PATH": str(_PLUGIN)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def run(self) -> None:
        """Returns only if FLARE was too slow to start."""
        path, last = self._kit.folder / "flare.log", None
        with self._process, path.open("a", buffering=1) as log:
            try:
                threading.Thread(target=self._keep_up, daemon=True).start()
                for line in self._process.stdout or ():
                    log.write(line)
                    if _NO_DRIVER in line:
                        break  # Without it, a coordinator would admit removed sites.
                    if _SLOW_START in line:
                        return
                    if any(sign in line for sign in _TROUBLE):
                        self._wake.set()
                    for sign, event in _EVENTS.items():
                        if sign in line and event != last:
                            self._say(last := event)
            finally:
                self._is_over = True
                self._wake.set()
                self._end()
        raise self._failure or RunError(
            f"The {self._kit.role} stopped. See {path}, then start it again."
        )

    def _end(self) -> None:
        # A job has a group of its own, and one that is still starting never notices its parent's end.
        jobs: list[psutil.Process] = []
        if self._process.returncode is None:
            with suppress(psutil.Error):
                jobs = psutil.Process(self._process.pid).children(True)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for job in jobs:
            with suppress(psutil.Error):
                job.kill()

    def _keep_up(self) -> None:
        """Fetches a site's list of members and certificate, and says once a day what needs attention."""
        said: set[tuple[date, str]] = set()
        while not self._is_over:
            try:
                found = {(date.today(), text) for text in self._warnings()}
            except InputError as error:
                if not self._is_over:
                    self._failure = error
                    self._end()
                return
            for _, text in sorted(found - said):
                self._say(f"Warning: {text}")
            said = found
            self._wake.wait(_UPKEEP_SECONDS)
            self._wake.clear()

    def _warnings(self) -> Iterator[str]:
        if self._kit.role == "coordinator":
            yield from self._kit.others_warnings()
        else:
            try:
                network.refresh(self._kit)
            except RunError as error:
                yield f"{error} This site keeps trying."
        if warning := self._kit.own_warning(self._in_use):
            yield warning
