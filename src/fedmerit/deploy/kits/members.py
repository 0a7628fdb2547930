"""The list of members: everyone's public keys, signed by the consortium's authority.

It holds no secret. Any two members derive the key that they share from it, so a site can join or
leave without a change to anyone else's keys.
"""

import base64
import hashlib
import json
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa, x25519
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.files import json_bytes
from fedmerit.core.frozen import Frozen

MEMBERS = "members.json"
Role = Literal["coordinator", "analyst", "site"]
_PADDING = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)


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
    def fingerprint(self) -> str:
        return fingerprint(self._parsed.public_key())

    @property
    def title(self) -> str:
        return owner(self.role, self.name)

    @property
    def expires(self) -> datetime:
        return self._parsed.not_valid_after_utc

    @property
    def _parsed(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate.encode())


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
    def fingerprint(self) -> str:
        """The authority's."""
        return fingerprint(self.authority.public_key())

    @cached_property
    def fingerprints(self) -> frozenset[str]:
        return frozenset(member.fingerprint for member in self.members)

    @property
    def authority(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.root.encode())

    def find(self, role: str, name: str = "") -> Member | None:
        if role == "site":
            return self.sites.get(name)
        return next((member for member in self.members if member.role == role), None)

    def signed(self, key: rsa.RSAPrivateKey) -> bytes:
        document = self.model_dump(mode="json")
        signature = key.sign(_canonical(document), _PADDING, hashes.SHA256())
        return json_bytes({"list": document, "signature": base64.b64encode(signature).decode()})


@lru_cache(maxsize=4)
def read_members(content: bytes, where: str) -> Members:
    """The list, if the authority that it names has signed it. Whose that is, the caller checks."""
    try:
        document = json.loads(content)
        members, signature = Members.model_validate(document["list"]), document["signature"]
        key: Any = members.authority.public_key()
        key.verify(
            base64.b64decode(signature), _canonical(document["list"]), _PADDING, hashes.SHA256()
        )
    except (ValueError, TypeError, KeyError, InvalidSignature):
        raise InputError(
            f"{where} is not a list of members, or was changed after it was signed. "
            f"Get {MEMBERS} from the authority again."
        ) from None
    return members


def fingerprint(key: Any) -> str:
    """128 bits of a public key's hash, short enough to compare by telephone."""
    encoded = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(encoded).digest()[:16].hex("-", 2)


def owner(role: str, name: str) -> str:
    return f"site {quoted(name)}" if role == "site" else f"the {role}"


def shared_key(private: x25519.X25519PrivateKey, own: Member, other: Member) -> str:
    public = x25519.X25519PublicKey.from_public_bytes(bytes.fromhex(other.exchange_key))
    pair = sorted([one.role, one.name, one.exchange_key] for one in (own, other))
    derivation = HKDF(hashes.SHA256(), 32, None, json.dumps(["fedmerit pair", pair]).encode())
    return derivation.derive(private.exchange(public)).hex()


def _canonical(document: Any) -> bytes:
    return b"fedmerit members\0" + json.dumps(document, sort_keys=True).encode()
