"""How one party seals bytes for another: authenticated encryption under a key from provisioning."""

import secrets
from collections.abc import Mapping
from typing import Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

_NONCE_BYTES = 12


class Channel(Protocol):
    def seal(self, to: str, purpose: str, content: bytes) -> bytes: ...

    def open(self, sender: str, purpose: str, envelope: bytes) -> bytes | None: ...


class OpenChannel:
    """Simulated sites share one process, so sealing would hide nothing."""

    def seal(self, to: str, purpose: str, content: bytes) -> bytes:
        return content

    def open(self, sender: str, purpose: str, envelope: bytes) -> bytes | None:
        return envelope


def seal(key: str, purpose: str, content: bytes) -> bytes:
    """`purpose` is bound to the content, so an envelope cannot be replayed for another."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + ChaCha20Poly1305(bytes.fromhex(key)).encrypt(nonce, content, purpose.encode())


def unseal(key: str, purpose: str, envelope: bytes) -> bytes | None:
    """The content, or None if it was not sealed with this key for this purpose."""
    nonce, rest = envelope[:_NONCE_BYTES], envelope[_NONCE_BYTES:]
    try:
        return ChaCha20Poly1305(bytes.fromhex(key)).decrypt(nonce, rest, purpose.encode())
    except (InvalidTag, ValueError):
        return None


class SealedChannel:
    """A real site's post. `keys` holds the key that it shares with each peer, and its own."""

    def __init__(self, name: str, keys: Mapping[str, str]) -> None:
        self._name, self._keys = name, keys

    def seal(self, to: str, purpose: str, content: bytes) -> bytes:
        return seal(self._keys[to], f"{purpose} from {self._name}", content)

    def open(self, sender: str, purpose: str, envelope: bytes) -> bytes | None:
        return unseal(self._keys[sender], f"{purpose} from {sender}", envelope)
