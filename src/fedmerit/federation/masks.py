"""The keys, masks and shares of secure sums (Bonawitz et al. 2017), for sites and coordinator."""

import hashlib
import secrets
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SECRET_BYTES, SHARE_BYTES = 32, 33
FEWEST_SITES, MOST_SITES = 3, 200
_PRIME = 2**256 + 297


def threshold(sites: int) -> int:
    """The fewest sites in a sum, and the shares that open a mask, in a study of that many sites.

    With c of them, the coordinator learns the total of at least `threshold - c` others. That must be
    two for the largest minority.

    >>> [threshold(sites) for sites in (3, 4, 5, 6, 7, 12)]
    [3, 3, 4, 4, 5, 7]
    """
    return max(FEWEST_SITES, (sites - 1) // 2 + 2)


def new_secret() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)


class Identity:
    def __init__(self, secret: bytes) -> None:
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(public))
        return HKDF(hashes.SHA256(), SECRET_BYTES, None, b"fedmerit secure sum").derive(shared)


def expand(key: bytes, count: int) -> np.ndarray:
    """A key is used for one mask only, so the nonce can be fixed."""
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    return np.frombuffer(stream.update(bytes(8 * count)), "<u8")


def add_pad(words: np.ndarray, pad: np.ndarray, site: str, other: str) -> None:
    """In place. Of each pair of sites, one adds their common pad and the other subtracts it."""
    (np.add if site < other else np.subtract)(words, pad, out=words)


def pair_masks(site: str, own: Identity, others: Mapping[str, bytes], count: int) -> np.ndarray:
    total = np.zeros(count, np.uint64)
    for other, public in others.items():
        add_pad(total, expand(own.agree(public), count), site, other)
    return total


def split_secret(secret: bytes, holders: int, needed: int) -> list[bytes]:
    """Shamir's shares, for the holders 1, 2, ..."""
    coefficients = [*(secrets.randbelow(_PRIME) for _ in range(needed - 1)), int.from_bytes(secret)]
    shares = []
    for place in range(1, holders + 1):
        value = 0
        for coefficient in coefficients:
            value = value * place + coefficient
        shares.append((value % _PRIME).to_bytes(SHARE_BYTES))
    return shares


def join_secret(shares: Mapping[int, bytes]) -> bytes:
    weights = zip(_lagrange(tuple(shares)), shares.values(), strict=True)
    value = sum(weight * int.from_bytes(share) for weight, share in weights) % _PRIME
    return value.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(16)
def _lagrange(places: tuple[int, ...]) -> list[int]:
    weights = []
    for place in places:
        above = below = 1
        for other in set(places) - {place}:
            above, below = above * other, below * (other - place)
        weights.append(above * pow(below, -1, _PRIME) % _PRIME)
    return weights


def derived(key: bytes, purpose: str) -> bytes:
    label = purpose.encode(errors="backslashreplace")
    return hashlib.blake2b(label, key=key, digest_size=SECRET_BYTES).digest()
