"""Putting a list of members into a kit: its own certificate and, the first time, FLARE's files."""

import io
import re
import shutil
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from filelock import FileLock

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import json_bytes, write_atomically, write_secret
from fedmerit.deploy.kits.kit import (
    EXECUTOR_CLASS,
    KEYS,
    MEMBERS,
    RELAY_CLASS,
    Kit,
    Member,
    Members,
    read_file,
    read_members,
)

PROJECT = "fedmerit"
_MOST_SITES = 10_000
_ALLOWED = ("submit_job", "manage_job", "view", "app_command")
_FORBIDDEN = ("operate", "clone_job", "download_job", "shell_commands", "byoc")
_LOG_STREAMING = ("site_log_streamer", "log_receiver")


def install(kit: Kit, content: bytes, where: str, authority: str | None = None) -> Member:
    """Returns the kit's own entry. The policy, logs and privacy account are not touched."""
    members = read_members(content, where)
    kit.require_list()
    if kit.role == "authority":
        raise InputError(f"{kit.where} is the authority's folder. Name another party's kit.")
    confirm(members.fingerprint, authority, where)
    with FileLock(kit.folder / ".installing"):
        if is_installed := (kit.folder / MEMBERS).exists():
            _require_successor(kit, members, where)
        own = kit.entry_in(members, where)
        if not (key := kit.folder / KEYS / f"{own.fingerprint}.key").exists():
            raise InputError(
                f"{where} has another key for {own.title} than this kit. "
                "Send the authority this kit's request, and ask for the list again."
            )
        if not is_installed:
            _write_flare_files(kit, own, members)
        write_secret(kit.startup, kit.key_file.name, read_file(key))
        write_atomically(kit.certificate_file, own.certificate.encode())
        write_atomically(kit.root_file, members.root.encode())
        # The list is written last, so an interrupted installation can be repeated.
        write_atomically(kit.folder / MEMBERS, content)
        for path in (kit.folder / KEYS).iterdir():
            if path.stem in members.retired:
                path.unlink()
    return own


def confirm(found: str, expected: str | None, where: str) -> None:
    if expected is not None and re.sub(r"[\s:-]", "", expected).lower() != found.replace("-", ""):
        raise InputError(
            f"The key of {where} has the fingerprint {found}, not {quoted(expected)}. Nothing was "
            "changed. Check both with the sender, by another way than the file came."
        )


def organisation(subject: str) -> str:
    return subject.replace("-", "_") if subject.startswith("site-") else "coordinator"


def _require_successor(kit: Kit, members: Members, where: str) -> None:
    if members.root.encode() != read_file(kit.root_file):
        raise InputError(
            f"{where} is signed by another authority than this kit's. Get the list from this "
            "kit's authority, or make a new kit for the other one."
        )
    try:
        present = kit.members()
    except InputError:
        return  # Installing is the remedy for a damaged list.
    if members.issued < present.issued:
        raise InputError(f"{where} is older than the list in this kit. Nothing was changed.")


def _write_flare_files(kit: Kit, own: Member, members: Members) -> None:
    from nvflare.lighter.entity import Project
    from nvflare.lighter.impl.static_file import StaticFileBuilder
    from nvflare.lighter.impl.workspace import WorkspaceBuilder
    from nvflare.lighter.provisioner import Provisioner

    project = Project(PROJECT, "A fedmerit federation")
    if server := members.find("coordinator", "coordinator"):
        ports = {"fed_learn_port": members.port, "admin_port": members.port}
        project.set_server(server.subject, "coordinator", ports | {"default_host": members.host})
    if own.role == "analyst":
        project.add_admin(own.subject, organisation(own.subject), {"role": "lead"})
    elif own.role == "site":
        project.add_client(own.subject, organisation(own.subject), {"allow_log_streaming": False})
    with tempfile.TemporaryDirectory() as workspace:
        provisioner = Provisioner(workspace, [WorkspaceBuilder(), StaticFileBuilder()])
        with redirect_stdout(io.StringIO()) as said:
            built = provisioner.provision(project).get_result_location()
        if not built:
            raise RunError(f"FLARE could not write the kit's files: {said.getvalue()[-500:]}")
        for part in filter(Path.is_dir, Path(built, own.subject).iterdir()):
            shutil.copytree(part, kit.folder / part.name, dirs_exist_ok=True)
    if own.role != "analyst":
        _restrict(kit)


def _restrict(kit: Kit) -> None:
    """Forbid shipped code, shell commands and log streaming, and allow our one class."""
    rights = dict.fromkeys(_ALLOWED, "any") | dict.fromkeys(_FORBIDDEN, "none")
    authorization = {"format_version": "1.0", "permissions": {"lead": rights}}
    write_atomically(kit.folder / "local" / "authorization.json", json_bytes(authorization))
    with kit.edit_resources() as resources:
        resources["class_allow_list"] = [EXECUTOR_CLASS if kit.role == "site" else RELAY_CLASS]
        parts = resources["components"]
        resources["components"] = [part for part in parts if part["id"] not in _LOG_STREAMING]
        for server in resources.get("servers", ()):
            server["max_num_clients"] = _MOST_SITES
