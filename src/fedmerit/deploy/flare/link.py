"""The analyst's link to the FLARE server, and the relay job that runs on it."""

import logging
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Any

from nvflare.fuel.f3.communicator import load_comm_drivers
from nvflare.fuel.flare_api.api_spec import AuthenticationError, AuthorizationError
from nvflare.fuel.flare_api.flare_api import Session
from nvflare.fuel.utils.config_service import ConfigService

from fedmerit.core.errors import FedmeritError, InputError
from fedmerit.core.files import json_bytes, write_files
from fedmerit.deploy.engine import Answer, LinkError
from fedmerit.deploy.flare import driver, network
from fedmerit.deploy.flare.pieces import FINISH, FORWARD, SILENT_SECONDS, Message, Sender
from fedmerit.deploy.kits.kit import ANALYST, EXECUTOR_CLASS, RELAY_CLASS, Contacts, Kit

_CONNECT_SECONDS = 5


def current_contacts(kit: Kit, invited: Collection[str], say: Callable[[str], None]) -> Contacts:
    """Those of the analyst, with the members that the coordinator has now."""
    kit.own_warning()
    # The study itself waits for a coordinator that is down.
    with suppress(network.UnreachableError):
        network.refresh(kit)
    for warning in filter(None, (kit.own_warning(), *kit.others_warnings(invited))):
        say(f"Warning: {warning}")
    if not (contacts := kit.contacts()).sites:
        raise InputError(
            "The consortium has no sites yet, or its coordinator is down. Add them with "
            "`fedmerit add`, and `fedmerit install` the list at the coordinator."
        )
    return contacts


class FlareLink:
    def __init__(self, kit: Kit, contacts: Contacts, run: str) -> None:
        """`run` names the run, so that a job left by its killed predecessor can be ended."""
        self._kit, self._name = kit, f"fedmerit-{run}"
        self._names, self._keys = contacts.sites, contacts.keys
        self._session: Any = None
        self._job: str | None = None
        self._sender = Sender(self._command)

    def online(self) -> set[str]:
        with self._talking():
            if self._session is None:
                self._connect()
            connected = {client.name for client in self._session.get_connected_client_list()}
        return {site for site, name in self._names.items() if name in connected}

    def open(self, sites: Collection[str]) -> None:
        with self._talking(), tempfile.TemporaryDirectory() as scratch:
            for job in self._session.list_jobs(name_prefix=self._name):
                if not job["status"].startswith("FINISHED"):
                    with suppress(Exception):
                        self._session.abort_job(job["job_id"])
            folder = Path(scratch) / "job"
            write_job(folder, self._name, [self._names[site] for site in sites])
            self._job = self._session.submit_job(str(folder))

    def is_open(self) -> bool:
        with self._talking():
            status = self._session.get_job_meta(self._job)["status"]
        if status.startswith("FINISHED"):
            raise LinkError(f"the job ended ({status})")
        return status == "RUNNING"

    def forward(self, ticket: str, payloads: Mapping[str, bytes | None]) -> dict[str, Answer]:
        return self._sender.forward(ticket, payloads, self._keys)

    def _command(self, messages: dict[str, Message]) -> dict[str, Message]:
        command = {"sites": {self._names[site]: message for site, message in messages.items()}}
        with self._talking():
            found = self._session.do_app_command(self._job, FORWARD, command)
            return {site: found[self._names[site]] for site in messages}

    def close(self) -> None:
        session, job, self._session, self._job = self._session, self._job, None, None
        if session is None:
            return
        with redirect_stdout(StringIO()):
            if job is not None:
                try:
                    session.api.set_command_timeout(_CONNECT_SECONDS)
                    session.do_app_command(job, FINISH, {"finish": True})
                except Exception:
                    with suppress(Exception):
                        session.abort_job(job)
            with suppress(Exception):
                session.close()

    def _connect(self) -> None:
        # We report each failure ourselves, once; FLARE would log every retry.
        for name in ("nvflare", "CoreCell", "Cell"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        # A site may have come back with a new key.
        network.refresh(self._kit)
        contacts, folder = self._kit.contacts(), str(self._kit.folder.resolve())
        self._names, self._keys = self._names | contacts.sites, self._keys | contacts.keys
        # Told no folder, FLARE searches everything below the working one for its settings.
        ConfigService.initialize({}, [folder])
        load_comm_drivers()
        driver.use()
        session = Session(ANALYST, folder)
        try:
            session.try_connect(_CONNECT_SECONDS)
        except BaseException:
            with suppress(Exception):
                session.api.close()
            raise
        session.api.set_command_timeout(2 * SILENT_SECONDS)
        self._session = session

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            with redirect_stdout(StringIO()):
                yield
        except (AuthenticationError, AuthorizationError) as error:
            raise LinkError(f"the coordinator refused this kit: {error}") from error
        except FedmeritError as error:
            raise LinkError(str(error)) from error
        except Exception as error:
            raise LinkError(f"{type(error).__name__}: {str(error)[:200]}") from error


def write_job(folder: Path, name: str, sites: list[str]) -> None:
    """The whole job: three small JSON files that name our two classes."""
    meta = {"name": name, "deploy_map": {"app": ["server", *sites]}, "min_clients": 1}
    relay = {"id": "relay", "path": RELAY_CLASS, "args": {}}
    executor = {"tasks": ["fedmerit"], "executor": {"path": EXECUTOR_CLASS, "args": {}}}
    documents = {
        "meta.json": meta | {"resource_spec": {}},
        "app/config/config_fed_server.json": {"format_version": 2, "workflows": [relay]},
        "app/config/config_fed_client.json": {"format_version": 2, "executors": [executor]},
    }
    write_files(folder, {path: json_bytes(document) for path, document in documents.items()})
