"""A party's kit: the folder with its keys and settings, and at a site its policy and logs.

Warnings that a certificate is running out, early enough for a committee to act.
"""

import contextlib
import json
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import Field, TypeAdapter, ValidationError

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import require_extra
from fedmerit.deploy.kits.members import (
    MEMBERS,
    Member,
    Members,
    Role,
    owner,
    read_members,
    shared_key,
)

RELAY_CLASS = "fedmerit.deploy.flare.components.Relay"
DESK_CLASS = "fedmerit.deploy.flare.components.Desk"
# FLARE wants a user name in the form of an address. This domain is reserved, and never contacted.
ANALYST = "analyst@fedmerit.invalid"
CARD, KEYS, ROOT = "fedmerit.json", "keys", "startup/rootCA.pem"
OWN_SETTINGS = "local/site.json"


class Card(Frozen):
    """Whose kit this is. It never changes, and `id` tells it from that party's other kits."""

    role: Literal[Role, "authority"]
    name: str
    id: str = Field(default_factory=lambda: secrets.token_hex(16))


class Kit(Frozen):
    """What a kit amounts to. One made before there was a list of members stores this as its card.

    Attributes:
        sites: Each site's FLARE name. A site's own kit lists only itself.
        keys: For each site, the key that it shares with the analyst. FLARE lets any site message
            any other under a name of its choosing, so a site heeds only what this key sealed.
        peer_keys: In a site's kit, the key that it shares with each site and no one else.
    """

    role: Role
    address: str
    sites: dict[str, str]
    keys: dict[str, str] = Field(default_factory=dict)
    peer_keys: dict[str, str] = Field(default_factory=dict)


_CARDS: TypeAdapter[Card | Kit] = TypeAdapter(Card | Kit)


@dataclass(frozen=True)
class Credentials:
    """The PEM files with which a party signs and connects, in a kit of any release."""

    key: Path
    certificate: Path
    root: Path


def credentials(folder: Path, role: str) -> Credentials:
    name = "server" if role == "coordinator" else "client"
    return Credentials(
        folder / f"startup/{name}.key", folder / f"startup/{name}.crt", folder / ROOT
    )


def read_card(folder: Path, role: str | None = None) -> Card | Kit:
    require_extra("flare", "The flare engine")
    try:
        card = _CARDS.validate_json((folder / CARD).read_bytes())
    except (OSError, ValidationError):
        raise InputError(
            f"{named(folder)} is not a kit. Name the {role or 'party'}'s folder from "
            "`fedmerit provision` or `fedmerit request`."
        ) from None
    if role not in (None, card.role):
        raise InputError(f"{named(folder)} is the kit of the {card.role}. Name the {role} kit.")
    return card


def read_kit(folder: Path, role: Role) -> Kit:
    card = read_card(folder, role)
    if isinstance(card, Kit):
        return card
    members = installed_members(folder)
    own = own_entry(card, members, named(folder / MEMBERS))
    sites = {card.name: own} if role == "site" else members.sites
    private = X25519PrivateKey.from_private_bytes(
        read_file(folder / KEYS / f"{own.fingerprint}.exchange")
    )
    shared = {name: shared_key(private, own, site) for name, site in members.sites.items()}
    keys = shared if role == "analyst" else {}
    if role == "site" and (analyst := members.find("analyst")):
        keys = {card.name: shared_key(private, own, analyst)}
    return Kit(
        role=role,
        address=f"{members.host}:{members.port}",
        sites={name: site.subject for name, site in sites.items()},
        keys=keys,
        peer_keys=shared if role == "site" else {},
    )


def members_of(folder: Path) -> Members | None:
    """The kit's list of members. A kit from before there was one has none."""
    return None if isinstance(read_card(folder), Kit) else installed_members(folder)


def installed_members(folder: Path) -> Members:
    if not (folder / MEMBERS).exists():
        raise InputError(
            f"The kit {named(folder)} has no certificate yet. Once the authority has added its "
            f"request, run `fedmerit install` with the authority's {MEMBERS}."
        )
    return read_members(read_file(folder / MEMBERS), named(folder / MEMBERS))


def own_entry(card: Card, members: Members, where: str) -> Member:
    if (own := members.find(card.role, card.name)) is None:
        raise InputError(
            f"{where} does not list {owner(card.role, card.name)}. Ask the authority to add this "
            "kit's request, and to send the list again."
        )
    return own


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(read_file(path))
    except ValueError:
        raise InputError(f"{named(path)} is not a certificate. Restore it from a backup.") from None


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {named(path)}: {error.strerror}. Check the path and its permissions."
        ) from None


@contextlib.contextmanager
def edit_resources(folder: Path) -> Iterator[dict[str, Any]]:
    """Change a kit's resources.json, starting from FLARE's defaults the first time."""
    path = folder / "local" / "resources.json"
    resources = json.loads(
        (path if path.exists() else path.with_suffix(".json.default")).read_text()
    )
    yield resources
    path.write_text(json.dumps(resources, indent=1))


def named(path: Path) -> str:
    return quoted(str(path), 300)


_NOTICE = timedelta(days=60)


def expires(folder: Path, role: str) -> datetime:
    return read_certificate(credentials(folder, role).certificate).not_valid_after_utc


def own_warning(folder: Path, role: str, end: datetime | None = None) -> str | None:
    """Raises InputError once the certificate has expired. `end` is that of one already in use."""
    present = expires(folder, role)
    end, members = end or present, members_of(folder)
    if present > end:
        remedy = "A new one is installed: restart to use it."
    elif members is None or members.authority.not_valid_after_utc <= end:
        remedy = (
            "Its authority cannot renew it: provision again, and use `fedmerit site --replaces`."
        )
    else:
        remedy = "Ask the authority to run `fedmerit renew`, and `fedmerit install` its list."
    if end <= datetime.now(UTC):
        raise InputError(f"This kit's certificate expired on {end:%Y-%m-%d}. {remedy}")
    return f"This kit's certificate {phrase(end)}. {remedy}" if is_due(end) else None


def others_warnings(folder: Path, sites: Collection[str] | None = None) -> list[str]:
    members, role = members_of(folder), read_card(folder).role
    return [
        f"The certificate of {member.title} {phrase(member.expires)}. "
        "Ask the authority to run `fedmerit renew`."
        for member in (members.members if members else ())
        if is_due(member.expires)
        and member.role != role
        and (member.role != "site" or sites is None or member.name in sites)
    ]


def is_due(end: datetime) -> bool:
    return end - datetime.now(UTC) < _NOTICE


def phrase(end: datetime) -> str:
    left = end - datetime.now(UTC)
    if left <= timedelta(0):
        return f"expired on {end:%Y-%m-%d}"
    return f"expires on {end:%Y-%m-%d}, in {left.days} day{'s' * (left.days != 1)}"
