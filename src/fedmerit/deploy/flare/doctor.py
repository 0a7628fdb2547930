"""Checking a kit, its way to the coordinator and a site's file. No rows leave, and nothing is changed."""

import os
import shutil
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedmerit.core.errors import FedmeritError, InputError, listed
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.data.spelling import name_key
from fedmerit.deploy.flare import network
from fedmerit.deploy.flare.parties import is_running
from fedmerit.deploy.kits import renewal
from fedmerit.deploy.kits.kit import (
    OWN_SETTINGS,
    Kit,
    credentials,
    members_of,
    named,
    others_warnings,
    own_warning,
    phrase,
    read_card,
    read_certificate,
    read_file,
    read_kit,
)
from fedmerit.deploy.kits.members import Role, fingerprint, owner, read_members
from fedmerit.deploy.site.gateway import OwnSettings
from fedmerit.deploy.site.policy import POLICY, read_policy
from fedmerit.models.registry import load_factory

State = Literal["ok", "warning", "failed"]
Finding = tuple[State, str]


@dataclass(frozen=True)
class Check:
    topic: str
    state: State
    detail: str


def examine(folder: Path, file: Path | None, dialect: Dialect) -> list[Check]:
    role = read_card(folder).role
    if file is not None and role != "site":
        raise InputError(
            f"{named(folder)} is the kit of the {role}, which has no file. Leave it out."
        )
    if role == "authority":
        return _checks("members", partial(_members, folder))
    found = _checks("kit", partial(_kit, folder, role))
    if found[0].state != "failed":
        found += _checks("certificate", partial(_certificate, folder, role))
    if all(check.state != "failed" for check in found):
        if role != "site":
            found += _checks("members", partial(_members, folder))
        test = _port if role == "coordinator" else partial(_connection, role=role)
        found += _checks("connection", partial(test, folder))
    if role == "site":
        found += _checks("policy", partial(_policy, folder))
        if found[-1].state != "failed":
            found += _checks("file", partial(_file, folder, file, dialect))
    return found


def _checks(topic: str, findings: Callable[[], Iterator[Finding]]) -> list[Check]:
    found = []
    try:
        for state, detail in findings():
            found.append(Check(topic, state, detail))
    except FedmeritError as error:
        found.append(Check(topic, "failed", str(error)))
    return found


def _kit(folder: Path, role: Role) -> Iterator[Finding]:
    kit = read_kit(folder, role)
    renewal.refuse_retired(folder)
    settings = {"site": "client", "analyst": "admin", "coordinator": "server"}[role]
    read_file(folder / "startup" / f"fed_{settings}.json")
    if role != "analyst":
        read_file(folder / "startup" / "sub_start.sh")
        if not shutil.which("bash"):
            raise InputError("FLARE is started by bash, which is not on the PATH. Install it.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{named(folder)} cannot be written to. Give it to the user who runs it.")
    yield "ok", f"The kit of {owner(role, next(iter(kit.sites), ''))}, for {kit.address}."
    if folder.stat().st_mode & 0o077:
        yield "warning", f"Other users can open it. Run: chmod 700 {named(folder)}"


def _certificate(folder: Path, role: Role) -> Iterator[Finding]:
    files = credentials(folder, role)
    own, root = read_certificate(files.certificate), read_certificate(files.root)
    try:
        own.verify_directly_issued_by(root)
        key = load_pem_private_key(read_file(files.key), None)
        is_whole = fingerprint(key.public_key()) == fingerprint(own.public_key())
    except (ValueError, TypeError, InvalidSignature):
        is_whole = False
    if not is_whole:
        raise InputError(
            f"The key and certificates in {named(files.key.parent)} do not belong together. Run "
            "`fedmerit install` again, or restore them from a backup."
        )
    if (start := own.not_valid_before_utc) > datetime.now(UTC):
        raise InputError(f"It is valid from {start:%Y-%m-%d %H:%M} UTC. Set this machine's clock.")
    if warning := own_warning(folder, role):
        yield "warning", warning
    else:
        yield (
            "ok",
            f"Key {fingerprint(own.public_key())}, certified by {fingerprint(root.public_key())}. "
            f"It {phrase(own.not_valid_after_utc)}.",
        )


def _members(folder: Path) -> Iterator[Finding]:
    if (members := members_of(folder)) is None:
        yield "warning", "This kit has no authority, so no site can be added, removed or renewed."
        return
    count = len(members.sites)
    yield "ok", f"{count} site{'s' * (count != 1)}, as of {members.issued:%Y-%m-%d %H:%M} UTC."
    for warning in others_warnings(folder):
        yield "warning", warning


def _connection(folder: Path, role: Role) -> Iterator[Finding]:
    content, own, via = network.ask(folder, role), members_of(folder), network.proxy()
    way = f", through the proxy {via.hostname}:{via.port}" if via else ""
    yield "ok", f"The coordinator answers and admits this kit{way}."
    if content and own and read_members(content, "The coordinator's list").issued < own.issued:
        yield (
            "warning",
            "Its list of members is older than this kit's. Ask it to install the newest.",
        )


def _port(folder: Path) -> Iterator[Finding]:
    port = int(read_kit(folder, "coordinator").address.rpartition(":")[2])
    if is_running(folder):
        yield "ok", f"It is running. A site's `fedmerit doctor` tests the way to port {port}."
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Stop what uses it; "
            "a port under 1024 needs CAP_NET_BIND_SERVICE."
        ) from None
    yield "ok", f"It is not running, and port {port} is free."


def _policy(folder: Path) -> Iterator[Finding]:
    policy = read_policy(folder / POLICY)
    for model in policy.models:
        load_factory(model)
    yield (
        "ok",
        f"Its smallest count is {policy.min_count}, and its models are {listed(policy.models)}.",
    )


def _file(folder: Path, file: Path | None, dialect: Dialect) -> Iterator[Finding]:
    if file is None:
        if not (folder / OWN_SETTINGS).exists():
            yield "warning", "Not checked. Name the site's file after the kit."
            return
        own = OwnSettings.model_validate_json(read_file(folder / OWN_SETTINGS))
        file = Path(own.file)
        dialect = own.dialect.model_copy(update=dialect.model_dump(exclude_defaults=True))
    card, policy = read_card(folder), read_policy(folder / POLICY)
    name = next(iter(card.sites)) if isinstance(card, Kit) else card.name
    table = read_table(file, dialect, name, policy.labels)
    if lacking := [column for column in policy.hide if name_key(column) not in table.columns]:
        raise InputError(
            f"{table.where} lacks {listed(lacking)}, which the policy hides. Correct `hide`."
        )
    yield "ok", f"{named(file)} has {len(table):,} rows and {len(table.columns):,} columns."
    if lacking := [column for column in policy.labels if name_key(column) not in table.columns]:
        yield "warning", f"It lacks {listed(lacking)}, which the policy names in `labels`."
