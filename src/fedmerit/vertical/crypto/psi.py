"""Private set intersection by Diffie-Hellman, on libsodium's Ed25519 group.

Each side hashes its items to points and multiplies them by a secret key. Multiplications commute,
so equal items meet under both keys. The client learns which of its items the server has, and each
learns how many the other has.
"""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from fedmerit.core.runtime import require_extra

POINT_BYTES = 32


def require_library() -> Any:
    require_extra("vertical", "Matching ids")
    from nacl import bindings

    return bindings


def create_request(items: Sequence[str]) -> tuple[bytes, bytes]:
    """The client's encrypted items, and the fresh key that it keeps."""
    key = _new_key()
    return b"".join(_times(key, _hashed(items))), key


def respond(request: bytes, items: Sequence[str]) -> tuple[bytes, bytes]:
    """The server's own items under a fresh key, and the client's under both keys."""
    key = _new_key()
    # Sorted, so that a match does not show where the item stands among the server's.
    return b"".join(sorted(_times(key, _hashed(items)))), b"".join(_times(key, _points(request)))


def intersection(key: bytes, setup: bytes, response: bytes) -> set[int]:
    """The indices, among the client's items, of those that the server has too."""
    inverse, theirs = require_library().crypto_core_ed25519_scalar_invert(key), set(_points(setup))
    own = _times(inverse, _points(response))
    return {index for index, point in enumerate(own) if point in theirs}


def _new_key() -> bytes:
    return require_library().crypto_core_ed25519_scalar_reduce(secrets.token_bytes(64))


def _hashed(items: Sequence[str]) -> list[bytes]:
    """One Elligator map reaches only part of the group; the sum of two is as good as uniform."""
    sodium = require_library()
    to_point, add = sodium.crypto_core_ed25519_from_uniform, sodium.crypto_core_ed25519_add
    digests = (hashlib.sha512(b"fedmerit psi\0" + item.encode()).digest() for item in items)
    return [add(to_point(digest[:32]), to_point(digest[32:])) for digest in digests]


def _times(key: bytes, points: Iterable[bytes]) -> list[bytes]:
    """libsodium refuses a point outside the group of prime order, which could leak the key."""
    multiply = require_library().crypto_scalarmult_ed25519_noclamp
    try:
        return [multiply(key, point) for point in points]
    except (RuntimeError, TypeError):
        raise ValueError("not a point of the group") from None


def _points(message: bytes) -> list[bytes]:
    return [message[at : at + POINT_BYTES] for at in range(0, len(message), POINT_BYTES)]
