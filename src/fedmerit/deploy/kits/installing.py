"""Putting a list of members into a kit: its own certificate and, the first time, FLARE's files."""

import contextlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import write_files, write_secret
from fedmerit.deploy.kits import kit
from fedmerit.deploy.kits.kit import (
    DESK_CLASS,
    KEYS,
    RELAY_CLASS,
    ROOT,
    Kit,
    edit_resources,
    installed_members,
    named,
    own_entry,
    read_card,
    read_file,
)
from fedmerit.deploy.kits.members import MEMBERS, Member, Members, read_members

PROJECT = "fedmerit"
_MOST_SITES = 10_000
_PERMISSIONS = {
    "format_version": "1.0",
    "permissions": {
        "lead": {
            "submit_job": "any",
            "manage_job": "any",
            "view": "any",
            "app_command": "any",
            "operate": "none",
            "clone_job": "none",
            "download_job": "none",
            "shell_commands": "none",
            "byoc": "none",
        }
    },
}


def install(folder: Path, content: bytes, where: str, authority: str | None = None) -> Member:
    """Returns the kit's own entry. The policy, logs and privacy account are not touched."""
    card, members = read_card(folder), read_members(content, where)
    if isinstance(card, Kit):
        raise InputError(
            f"The kit {named(folder)} predates lists of members. Make a new kit, and at a site name "
            "this one with `fedmerit site --replaces`."
        )
    if card.role == "authority":
        raise InputError(f"{named(folder)} is the authority's folder. Name another party's kit.")
    confirm(members.fingerprint, authority, where)
    with FileLock(folder / ".installing"):
        # The list is written last, so an interrupted installation can be repeated.
        if is_installed := (folder / MEMBERS).exists():
            _require_successor(folder, members, where)
        own = own_entry(card, members, where)
        key = folder / KEYS / f"{own.fingerprint}.key"
        if not key.exists():
            raise InputError(
                f"{where} has another key for {own.title} than this kit. "
                "Send the authority this kit's request, and ask for the list again."
            )
        if not is_installed:
            write_flare_files(members, [(own, folder)])
        certify(folder, own, members, content)
    return own


def confirm(found: str, expected: str | None, where: str) -> None:
    if expected is not None and re.sub(r"[\s:-]", "", expected).lower() != found.replace("-", ""):
        raise InputError(
            f"The key of {where} has the fingerprint {found}, not {quoted(expected)}. Nothing was "
            "changed. Check both with the sender, by another way than the file came."
        )


def certify(folder: Path, own: Member, members: Members, content: bytes) -> None:
    files, key = kit.credentials(Path(), own.role), folder / KEYS / f"{own.fingerprint}.key"
    write_secret(folder, str(files.key), read_file(key))
    certificates = {str(files.certificate): own.certificate.encode(), ROOT: members.root.encode()}
    write_files(folder, certificates | {MEMBERS: content})
    for path in (folder / KEYS).iterdir():
        if path.stem in members.retired:
            path.unlink()


def _require_successor(folder: Path, members: Members, where: str) -> None:
    if members.root.encode() != read_file(folder / ROOT):
        raise InputError(
            f"{where} is signed by another authority than this kit's. Get the list from this "
            "kit's authority, or make a new kit for the other one."
        )
    try:
        present = installed_members(folder)
    except InputError:
        return  # Installing is the remedy for a damaged list.
    if members.issued < present.issued:
        raise InputError(f"{where} is older than the list in this kit. Nothing was changed.")


def write_flare_files(members: Members, parties: Sequence[tuple[Member, Path]]) -> None:
    from nvflare.lighter.entity import Project
    from nvflare.lighter.impl.static_file import StaticFileBuilder
    from nvflare.lighter.impl.workspace import WorkspaceBuilder
    from nvflare.lighter.provisioner import Provisioner

    project = Project(PROJECT, "A fedmerit federation")
    ports = {"fed_learn_port": members.port, "admin_port": members.port}
    for member in members.members:
        if member.role == "coordinator":
            project.set_server(
                member.subject, "coordinator", ports | {"default_host": members.host}
            )
    for member, _ in parties:
        if member.role == "analyst":
            project.add_admin(member.subject, organisation(member.subject), {"role": "lead"})
        elif member.role == "site":
            settings = {"allow_log_streaming": False}
            project.add_client(member.subject, organisation(member.subject), settings)
    with tempfile.TemporaryDirectory() as workspace:
        provisioner = Provisioner(workspace, [WorkspaceBuilder(), StaticFileBuilder()])
        with contextlib.redirect_stdout(io.StringIO()) as said:
            built = provisioner.provision(project).get_result_location()
        if not built:
            raise RunError(f"FLARE could not write the kit's files: {said.getvalue()[-500:]}")
        for member, folder in parties:
            for part in Path(built, member.subject).iterdir():
                if part.is_dir():
                    shutil.copytree(part, folder / part.name, dirs_exist_ok=True)
            if member.role != "analyst":
                _restrict(folder, member)


def organisation(subject: str) -> str:
    return subject.replace("-", "_") if subject.startswith("site-") else "coordinator"


def _restrict(folder: Path, own: Member) -> None:
    """Forbid shipped code, shell commands and log streaming, and allow our one class."""
    (folder / "local" / "authorization.json").write_text(json.dumps(_PERMISSIONS, indent=1))
    with edit_resources(folder) as resources:
        resources["class_allow_list"] = [DESK_CLASS if own.role == "site" else RELAY_CLASS]
        unwanted = ("site_log_streamer", "log_receiver")
        resources["components"] = [
            part for part in resources["components"] if part["id"] not in unwanted
        ]
        for server in resources.get("servers", ()):
            server["max_num_clients"] = _MOST_SITES
