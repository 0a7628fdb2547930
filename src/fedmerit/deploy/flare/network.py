"""Reaching the coordinator, directly or through a proxy, and fetching its list of members."""

import base64
import json
import os
import ssl
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from fedmerit.core.errors import InputError, RunError
from fedmerit.deploy.kits.installing import install
from fedmerit.deploy.kits.kit import MEMBERS, Kit, named, read_file, read_members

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


def refresh(kit: Kit) -> None:
    """Check the way to the coordinator, and install its list if that is newer.

    Raises:
        InputError: This kit's key was removed or replaced.
    """
    content, where = ask(kit), "The coordinator's list of members"
    if content and read_members(content, where).issued > kit.members().issued:
        install(kit, content, where)


def ask(kit: Kit) -> bytes | None:
    """The coordinator's list, unless it is the kit's own or the kit takes none."""
    address, via = kit.contacts().address, proxy()
    headers = {ISSUED_HEADER: kit.members().issued.isoformat()} if kit.has_list else {}
    way = f"{address} through the proxy {via.hostname}:{via.port}" if via else address
    try:
        with closing(_connection(kit, address, via)) as connection:
            connection.connect()
            presented: Any = connection.sock.getpeercert()
            subject = dict(part[0] for part in presented["subject"])
            if subject.get("commonName") != _server_subject(kit):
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
    except (OSError, HTTPException) as error:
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
    return content if content and kit.has_list else None


def _connection(kit: Kit, address: str, via: SplitResult | None) -> HTTPSConnection:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # As in FLARE, the server is known by its subject, which need not be its host.
    context.check_hostname = False
    try:
        context.load_verify_locations(kit.root_file)
        context.load_cert_chain(kit.certificate_file, kit.key_file)
    except OSError:
        raise InputError(
            f"The key or certificates in {named(kit.startup)} are damaged. Run "
            "`fedmerit install` again, or restore them from a backup."
        ) from None
    if via is None:
        return HTTPSConnection(address, timeout=_SECONDS, context=context)
    connection = HTTPSConnection(str(via.hostname), via.port, timeout=_SECONDS, context=context)
    connection.set_tunnel(address, headers={"Host": address, **proxy_headers(via)})
    return connection


def _server_subject(kit: Kit) -> str:
    settings = json.loads(read_file(kit.settings_file))
    if kit.role == "site":
        return settings["servers"][0]["identity"]
    return settings["admin"]["server_identity"]
