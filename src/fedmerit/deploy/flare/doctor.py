"""Checking a kit, its way to the coordinator and a site's file. No rows leave, and nothing is changed."""

import os
import shutil
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedmerit.core.errors import FedmeritError, InputError, listed
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.deploy.flare import network
from fedmerit.deploy.flare.parties import only_user
from fedmerit.deploy.kits.kit import (
    OWN_SETTINGS,
    Kit,
    expiry,
    fingerprint,
    named,
    read_certificate,
    read_file,
    read_members,
)
from fedmerit.deploy.kits.replacing import refuse_retired
from fedmerit.deploy.site.gateway import OwnSettings
from fedmerit.deploy.site.policy import POLICY, read_policy
from fedmerit.models.registry import load_factory

State = Literal["ok", "warning", "failed"]
Findings = Iterator[tuple[State, str]]


@dataclass(frozen=True)
class Check:
    topic: str
    state: State
    detail: str


def examine(kit: Kit, file: Path | None, dialect: Dialect) -> list[Check]:
    if file is not None and kit.role != "site":
        raise InputError(f"{kit.where} is the kit of {kit.title}, which has no file. Leave it out.")
    found: list[Check] = []

    def passes(topic: str, findings: Findings) -> bool:
        try:
            for state, detail in findings:
                found.append(Check(topic, state, detail))
        except FedmeritError as error:
            found.append(Check(topic, "failed", str(error)))
        return found[-1].state != "failed"

    if kit.role == "authority":
        passes("members", _members(kit))
    elif passes("kit", _kit(kit)) and passes("certificate", _certificate(kit)):
        if kit.role != "site":
            passes("members", _members(kit))
        passes("connection", _port(kit) if kit.role == "coordinator" else _connection(kit))
    if kit.role == "site" and passes("policy", _policy(kit)):
        passes("file", _file(kit, file, dialect))
    return found


def _kit(kit: Kit) -> Findings:
    address = kit.contacts().address
    refuse_retired(kit)
    read_file(kit.settings_file)
    if kit.role != "analyst":
        read_file(kit.startup / "sub_start.sh")
        if not shutil.which("bash"):
            raise InputError("FLARE is started by bash, which is not on the PATH. Install it.")
    if not os.access(kit.folder, os.W_OK):
        raise InputError(f"{kit.where} cannot be written to. Give it to the user who runs it.")
    yield "ok", f"The kit of {kit.title}, for {address}."
    if kit.folder.stat().st_mode & 0o077:
        yield "warning", f"Other users can open it. Run: chmod 700 {kit.where}"


def _certificate(kit: Kit) -> Findings:
    own, root = read_certificate(kit.certificate_file), read_certificate(kit.root_file)
    key, authority = fingerprint(own.public_key()), fingerprint(root.public_key())
    try:
        own.verify_directly_issued_by(root)
        private = load_pem_private_key(read_file(kit.key_file), None)
        is_whole = fingerprint(private.public_key()) == key
    except (ValueError, TypeError, InvalidSignature):
        is_whole = False
    if not is_whole:
        raise InputError(
            f"The key and certificates in {named(kit.startup)} do not belong together. Run "
            "`fedmerit install` again, or restore them from a backup."
        )
    if (start := own.not_valid_before_utc) > datetime.now(UTC):
        raise InputError(f"It is valid from {start:%Y-%m-%d %H:%M} UTC. Set this machine's clock.")
    if warning := kit.own_warning():
        yield "warning", warning
    else:
        yield "ok", f"Key {key}, certified by {authority}. It {expiry(own.not_valid_after_utc)}."


def _members(kit: Kit) -> Findings:
    if not kit.has_list:
        yield "warning", "This kit has no authority, so no site can be added, removed or renewed."
        return
    members = kit.members()
    sites = "1 site" if len(members.sites) == 1 else f"{len(members.sites)} sites"
    yield "ok", f"{sites}, as of {members.issued:%Y-%m-%d %H:%M} UTC."
    for warning in kit.others_warnings():
        yield "warning", warning


def _connection(kit: Kit) -> Findings:
    content, via = network.ask(kit), network.proxy()
    way = f", through the proxy {via.hostname}:{via.port}" if via else ""
    yield "ok", f"The coordinator answers and admits this kit{way}."
    if content and read_members(content, "The coordinator's list").issued < kit.members().issued:
        remedy = "Ask it to install the newest."
        yield "warning", f"Its list of members is older than this kit's. {remedy}"


def _port(kit: Kit) -> Findings:
    port = int(kit.contacts().address.rpartition(":")[2])
    try:
        with only_user(kit):
            pass
    except InputError:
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


def _policy(kit: Kit) -> Findings:
    policy = read_policy(kit.folder / POLICY)
    for model in policy.models:
        load_factory(model)
    models = listed(policy.models)
    yield "ok", f"Its smallest count is {policy.min_count}, and its models are {models}."


def _file(kit: Kit, file: Path | None, dialect: Dialect) -> Findings:
    if file is None:
        if not (kit.folder / OWN_SETTINGS).exists():
            yield "warning", "Not checked. Name the site's file after the kit."
            return
        own = OwnSettings.model_validate_json(read_file(kit.folder / OWN_SETTINGS))
        file = Path(own.file)
        dialect = own.dialect.model_copy(update=dialect.model_dump(exclude_defaults=True))
    policy = read_policy(kit.folder / POLICY)
    table = read_table(file, dialect, kit.name, policy.labels)
    if lacking := [column for column in policy.hide if name_key(column) not in table.columns]:
        raise InputError(
            f"{table.where} lacks {listed(lacking)}, which the policy hides. Correct `hide`."
        )
    yield "ok", f"{named(file)} has {len(table):,} rows and {len(table.columns):,} columns."
    if lacking := [column for column in policy.labels if name_key(column) not in table.columns]:
        yield "warning", f"It lacks {listed(lacking)}, which the policy names in `labels`."
