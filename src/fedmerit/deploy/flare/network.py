"""Reaching the coordinator, directly or through a proxy, and fetching its list of members."""

import base64
import http.client
import json
import os
import ssl
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from fedmerit.core.errors import InputError, RunError
from fedmerit.deploy.kits import kit
from fedmerit.deploy.kits.installing import install
from fedmerit.deploy.kits.kit import members_of, read_file, read_kit
from fedmerit.deploy.kits.members import MEMBERS, Role, read_members

# Not HTTPS_PROXY, which is often set for installing packages where the coordinator is nearer.
PROXY = "FEDMERIT_PROXY"
MEMBERS_QUERY, ISSUED_HEADER = "members", "Fedmerit-Issued"
_SECONDS = 8


class UnreachableError(RunError):
    """The coordinator did not answer, or not as this kit's."""


def proxy() -> SplitResult | None:
    if not (text := os.environ.get(PROXY)):
        return None
    with suppress(ValueError):
        found = urlsplit(text)
        if found.scheme == "http" and found.hostname and found.port:
            return found
    # The value is not quoted, since it may hold a password.
    raise InputError(
        f"{PROXY} must have the form http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with any "
        "special character in the password percent-encoded."
    )


def proxy_headers(via: SplitResult) -> dict[str, str]:
    if via.username is None:
        return {}
    login = f"{unquote(via.username)}:{unquote(via.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def refresh(folder: Path, role: Role) -> bool:
    """Check the way to the coordinator, and install its list if that is newer. Returns if it was.

    Raises:
        InputError: This kit's key was removed or replaced.
    """
    members, content = members_of(folder), ask(folder, role)
    if members is None or content is None:
        return False
    where = "The coordinator's list of members"
    if is_newer := read_members(content, where).issued > members.issued:
        install(folder, content, where)
    return is_newer


def ask(folder: Path, role: Role) -> bytes | None:
    """The coordinator's list, unless it is the kit's own or there is none."""
    address, members = read_kit(folder, role).address, members_of(folder)
    headers = {ISSUED_HEADER: members.issued.isoformat()} if members else {}
    via = proxy()
    way = f"{address} through the proxy {via.hostname}:{via.port}" if via else address
    try:
        with closing(_connection(folder, role, address, via)) as connection:
            connection.connect()
            presented: Any = connection.sock.getpeercert()
            subject = dict(part[0] for part in presented["subject"])
            if subject.get("commonName") != _server_subject(folder, role):
                raise ssl.SSLCertVerificationError(1, "it is another member's")
            connection.request("GET", f"/f3?{MEMBERS_QUERY}", headers=headers)
            response = connection.getresponse()
            status, content = response.status, response.read()
    except ssl.SSLCertVerificationError as error:
        raise UnreachableError(
            f"The certificate at {way} does not match this kit "
            f"({getattr(error, 'verify_message', error.args[-1])}). Both kits must be unexpired and "
            "come from one provisioning, and no proxy may inspect the connection."
        ) from None
    except (OSError, http.client.HTTPException) as error:
        remedy = f"Check {PROXY} with its owner" if via else f"Behind a proxy, set {PROXY}"
        raise UnreachableError(
            f"Cannot reach the coordinator at {way}: {ascii(str(error))[1:-1][:200]}. "
            f"Check that it runs, and that its port is open. {remedy}."
        ) from None
    if status == HTTPStatus.GONE:
        raise InputError(
            "The coordinator refuses this kit: the site was removed, or its key replaced. If you "
            f"asked for a new key, run `fedmerit install` with the authority's {MEMBERS}."
        )
    if status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
        raise UnreachableError(
            f"The coordinator does not admit this kit (HTTP {status}). It needs the authority's "
            f"newest {MEMBERS}, by `fedmerit install`, and the same version of fedmerit."
        )
    return content or None


def _connection(
    folder: Path, role: Role, address: str, via: SplitResult | None
) -> http.client.HTTPSConnection:
    files, context = kit.credentials(folder, role), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # As in FLARE, the server is known by its subject, which need not be its host.
    context.check_hostname = False
    try:
        context.load_verify_locations(files.root)
        context.load_cert_chain(files.certificate, files.key)
    except OSError:
        raise InputError(
            f"The key or certificates in {kit.named(files.key.parent)} are damaged. Run "
            "`fedmerit install` again, or restore them from a backup."
        ) from None
    if via is None:
        return http.client.HTTPSConnection(address, timeout=_SECONDS, context=context)
    connection = http.client.HTTPSConnection(
        str(via.hostname), via.port, timeout=_SECONDS, context=context
    )
    connection.set_tunnel(address, headers={"Host": address, **proxy_headers(via)})
    return connection


def _server_subject(folder: Path, role: Role) -> str:
    name = "fed_client.json" if role == "site" else "fed_admin.json"
    settings = json.loads(read_file(folder / "startup" / name))
    if role == "site":
        return settings["servers"][0]["identity"]
    return settings["admin"]["server_identity"]
