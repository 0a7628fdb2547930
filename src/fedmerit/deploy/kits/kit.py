"""A party's kit: the folder with its keys and settings, and the signed list of members that it holds.

The list holds no secret. Any two members derive the key that they share from it, so a site can join
or leave without a change to anyone else's keys.
"""

import base64
import hashlib
import json
import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa, x25519
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import require_extra
from fedmerit.deploy import migrations

PathLike = str | os.PathLike[str]
Role = Literal["coordinator", "analyst", "site"]
IDENTITY, KEYS, MEMBERS = "fedmerit.json", "keys", "members.json"
OWN_SETTINGS = "local/site.json"
RELAY_CLASS = "fedmerit.deploy.flare.components.Relay"
EXECUTOR_CLASS = "fedmerit.deploy.flare.components.SiteExecutor"
# FLARE wants a user name in the form of an address. This domain is reserved, and never contacted.
ANALYST = "analyst@fedmerit.invalid"
_PADDING = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)
# Early enough for a committee to act.
_NOTICE = timedelta(days=60)


class Member(Frozen):
    """
    Attributes:
        name: A site's name, or else the role.
        subject: Its name in FLARE and in its certificate.
        exchange_key: Its public X25519 key.
    """

    role: Role
    name: str
    subject: str
    certificate: str
    exchange_key: str

    @property
    def public_key(self) -> Any:
        return x509.load_pem_x509_certificate(self.certificate.encode()).public_key()

    @property
    def expires(self) -> datetime:
        return x509.load_pem_x509_certificate(self.certificate.encode()).not_valid_after_utc

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.public_key)

    @property
    def title(self) -> str:
        return _title(self.role, self.name)


class Members(Frozen):
    """
    Attributes:
        root: The authority's certificate.
        retired: The fingerprints of keys that were removed or replaced.
    """

    issued: datetime
    host: str
    port: int
    root: str
    members: tuple[Member, ...] = ()
    retired: tuple[str, ...] = ()

    @property
    def sites(self) -> dict[str, Member]:
        return {member.name: member for member in self.members if member.role == "site"}

    @property
    def authority(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.root.encode())

    @property
    def fingerprint(self) -> str:
        """The authority's."""
        return fingerprint(self.authority.public_key())

    @cached_property
    def fingerprints(self) -> frozenset[str]:
        return frozenset(member.fingerprint for member in self.members)

    def find(self, role: str, name: str) -> Member | None:
        return next((one for one in self.members if (one.role, one.name) == (role, name)), None)

    def signed(self, key: rsa.RSAPrivateKey) -> bytes:
        document = self.model_dump(mode="json")
        signature = key.sign(_canonical(document), _PADDING, hashes.SHA256())
        return json_bytes({"list": document, "signature": base64.b64encode(signature).decode()})


class Contacts(Frozen):
    """Whom a party talks to.

    Attributes:
        sites: Each site's FLARE name. A site's own kit lists only itself.
        keys: For each site, the key that it shares with the analyst. FLARE lets any site message
            any other under a name of its choosing, so a site heeds only what this key sealed.
        peer_keys: In a site's kit, the key that it shares with each site and no one else.
    """

    address: str
    sites: dict[str, str]
    keys: dict[str, str] = Field(default_factory=dict)
    peer_keys: dict[str, str] = Field(default_factory=dict)


class Identity(Frozen):
    """Whose kit this is. It never changes.

    Attributes:
        id: Tells it from that party's other kits.
        contacts: In the place of a list of members.
    """

    role: Literal[Role, "authority"]
    name: str
    id: str = Field(default_factory=lambda: secrets.token_hex(16))
    contacts: Contacts | None = None


class Kit:
    """Its methods read the folder anew, since a list may be installed while the party runs."""

    def __init__(self, folder: PathLike, role: str | None = None) -> None:
        require_extra("flare", "The flare engine")
        self.folder, self.where = Path(folder), named(Path(folder))
        try:
            stored = json.loads((self.folder / IDENTITY).read_bytes())
            own = Identity.model_validate(migrations.identity(stored))
        except (OSError, ValueError, RecursionError):
            raise InputError(
                f"{self.where} is not a kit. Name the {role or 'party'}'s folder from "
                "`fedmerit provision` or `fedmerit request`."
            ) from None
        if role not in (None, own.role):
            raise InputError(f"{self.where} is the kit of the {own.role}. Name the {role} kit.")
        self.role, self.name, self.title = own.role, own.name, _title(own.role, own.name)
        self._contacts, self.has_list = own.contacts, own.contacts is None
        self.startup = self.folder / "startup"
        kind = {"coordinator": "server", "analyst": "admin"}.get(own.role, "client")
        self.settings_file = self.startup / f"fed_{kind}.json"
        self.key_file = self.startup / ("server.key" if kind == "server" else "client.key")
        self.certificate_file = self.key_file.with_suffix(".crt")
        self.root_file = self.startup / "rootCA.pem"

    def require_list(self) -> None:
        if not self.has_list:
            raise migrations.no_list(self.where)

    def members(self) -> Members:
        self.require_list()
        if not (path := self.folder / MEMBERS).exists():
            raise InputError(
                f"The kit {self.where} has no certificate yet. Once the authority has added its "
                f"request, run `fedmerit install` with the authority's {MEMBERS}."
            )
        return read_members(read_file(path), named(path))

    def entry_in(self, members: Members, where: str) -> Member:
        if (own := members.find(self.role, self.name)) is None:
            raise InputError(
                f"{where} does not list {self.title}. Ask the authority to add this kit's request, "
                "and to send the list again."
            )
        return own

    def contacts(self) -> Contacts:
        if self._contacts is not None:
            return self._contacts
        members = self.members()
        own = self.entry_in(members, named(self.folder / MEMBERS))
        private = read_file(self.folder / KEYS / f"{own.fingerprint}.exchange")
        shared = {name: _shared_key(private, own, site) for name, site in members.sites.items()}
        address = f"{members.host}:{members.port}"
        if self.role != "site":
            sites = {name: site.subject for name, site in members.sites.items()}
            keys = shared if self.role == "analyst" else {}
            return Contacts(address=address, sites=sites, keys=keys)
        analyst = members.find("analyst", "analyst")
        keys = {self.name: _shared_key(private, own, analyst)} if analyst else {}
        return Contacts(address=address, sites={own.name: own.subject}, keys=keys, peer_keys=shared)

    def expires(self) -> datetime:
        return read_certificate(self.certificate_file).not_valid_after_utc

    def own_warning(self, in_use: datetime | None = None) -> str | None:
        """Raises InputError once the certificate has expired. `in_use` is the end of a loaded one."""
        members, installed = self.members() if self.has_list else None, self.expires()
        end = in_use or installed
        if installed > end:
            remedy = "A new one is installed: restart to use it."
        elif members is None or members.authority.not_valid_after_utc <= end:
            remedy = "Its authority cannot renew it: provision again, and use `fedmerit site --replaces`."
        else:
            remedy = "Ask the authority to run `fedmerit renew`, and `fedmerit install` its list."
        warning = f"This kit's certificate {expiry(end)}. {remedy}"
        if end <= datetime.now(UTC):
            raise InputError(warning)
        return warning if end - datetime.now(UTC) < _NOTICE else None

    def others_warnings(self, sites: Collection[str] = ()) -> list[str]:
        """Of the members in other roles; among the sites, only of these if any are named."""
        return [
            f"The certificate of {member.title} {expiry(member.expires)}. "
            "Ask the authority to run `fedmerit renew`."
            for member in (self.members().members if self.has_list else ())
            if member.expires - datetime.now(UTC) < _NOTICE
            and member.role != self.role
            and (member.role != "site" or not sites or member.name in sites)
        ]

    @contextmanager
    def edit_resources(self) -> Iterator[dict[str, Any]]:
        """Change FLARE's resources.json, starting from its defaults the first time."""
        path = self.folder / "local" / "resources.json"
        source = path if path.exists() else path.with_suffix(".json.default")
        try:
            resources = json.loads(read_file(source))
        except ValueError:
            raise InputError(f"{named(source)} is damaged. Restore it from a backup.") from None
        yield resources
        write_atomically(path, json_bytes(resources))


@lru_cache(maxsize=4)
def read_members(content: bytes, where: str) -> Members:
    """The list, if the authority that it names has signed it. Whose that is, the caller checks."""
    try:
        document = json.loads(content)
        members = Members.model_validate(document["list"])
        key: Any = members.authority.public_key()
        signature = base64.b64decode(document["signature"])
        key.verify(signature, _canonical(document["list"]), _PADDING, hashes.SHA256())
    except (ValueError, TypeError, KeyError, InvalidSignature):
        raise InputError(
            f"{where} is not a list of members, or was changed after it was signed. "
            f"Get {MEMBERS} from the authority again."
        ) from None
    return members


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


def fingerprint(key: Any) -> str:
    """128 bits of a public key's hash, short enough to compare by telephone."""
    form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(key.public_bytes(*form)).digest()[:16].hex("-", 2)


def named(path: Path) -> str:
    return quoted(str(path), 300)


def expiry(end: datetime) -> str:
    left = end - datetime.now(UTC)
    if left <= timedelta(0):
        return f"expired on {end:%Y-%m-%d}"
    return f"expires on {end:%Y-%m-%d}, in {left.days} {'day' if left.days == 1 else 'days'}"


def _title(role: str, name: str) -> str:
    return f"site {quoted(name)}" if role == "site" else f"the {role}"


def _shared_key(private: bytes, own: Member, other: Member) -> str:
    public = x25519.X25519PublicKey.from_public_bytes(bytes.fromhex(other.exchange_key))
    secret = x25519.X25519PrivateKey.from_private_bytes(private).exchange(public)
    pair = sorted([one.role, one.name, one.exchange_key] for one in (own, other))
    derivation = HKDF(hashes.SHA256(), 32, None, json.dumps(["fedmerit pair", pair]).encode())
    return derivation.derive(secret).hex()


def _canonical(document: Any) -> bytes:
    return b"fedmerit members\0" + json.dumps(document, sort_keys=True).encode()
