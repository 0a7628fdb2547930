"""Paillier encryption on GMP's integers, with the faster noise of Damgård, Jurik and Nielsen 2010.

A ciphertext is (1 + m n) h^a modulo n², for a public n-th power h and a fresh a half as long as n.
It carries a number for each of several coalitions, in slots, so valuing a few parties costs no more
than training. Arrays are `[rows, ciphertexts]`, and travel with a last axis of bytes.

SecureBoost instead sums pairs of whole numbers. A pair shares one plaintext, and several sums share one
ciphertext on their way back, since decrypting is the dearest step.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

with suppress(ImportError):  # An extra, which the analyst and each party require before any use.
    import gmpy2

KEY_BITS, SCORE_BITS, INPUT_BITS = 2048, 24, 16
_SLOT_BITS, _SLOTS = 80, 24
# A mask is 80 bits longer than anything that it hides, and still below the modulus.
_MASK_BITS = _SLOT_BITS * _SLOTS + 80
_WIDTH, _NOISE_BYTES = KEY_BITS // 4, KEY_BITS // 16
_PAIR_BITS, _PAIRS = 56, 18
# It keeps a plaintext of packed pairs positive, and below the modulus.
_OFFSET = 1 << (2 * _PAIR_BITS * _PAIRS + 8)


class KeyHolder:
    """The key lives for one process, since no ciphertext outlives its step."""

    def __init__(self, primes: np.ndarray | None = None) -> None:
        p, q = (_prime(), _prime()) if primes is None else map(gmpy2.mpz, integers(primes))
        while gmpy2.gcd(p - 1, q - 1) != 2:
            q = _prime()
        self.primes, n = (p, q), p * q
        base = gmpy2.powmod(-(secrets.randbelow(int(n)) ** 2), n, n * n)
        self.public_key = as_bytes(np.array([n, base], object))

    def decrypt(self, content: np.ndarray) -> np.ndarray:
        return as_bytes(np.frompyfunc(self._decrypted, 1, 1)(integers(content)))

    def decrypt_pairs(self, content: np.ndarray, count: int) -> np.ndarray:
        """`[2, count]`."""
        slots = list(_slots(integers(self.decrypt(content)), _PAIR_BITS, 2 * _PAIRS))
        return np.array(slots, float).T.reshape(-1, 2)[:count].T

    def _decrypted(self, ciphertext: int) -> Any:
        """Modulo each prime, and then joined by the Chinese remainder theorem (Paillier 1999)."""
        p, q = self.primes
        by_p, by_q = (
            gmpy2.powmod_sec(ciphertext, a - 1, a * a) // a * gmpy2.invert(-b, a) % a
            for a, b in ((p, q), (q, p))
        )
        return by_p + (by_q - by_p) * gmpy2.invert(p, q) % q * p


class Arithmetic:
    """What anyone can do with the public key."""

    def __init__(self, public_key: bytes) -> None:
        self._n, base = map(gmpy2.mpz, integers(np.frombuffer(public_key, np.uint8).reshape(2, -1)))
        if self._n.bit_length() != KEY_BITS:
            raise ValueError(f"the key is not of {KEY_BITS} bits")
        self._square = self._n * self._n
        # With h to the power of each byte at each place, noise takes one product a byte.
        self._powers = []
        for _ in range(_NOISE_BYTES):
            row = [gmpy2.mpz(1)]
            for _ in range(256):
                row.append(row[-1] * base % self._square)
            base = row.pop()
            self._powers.append(row)

    def encrypt(self, plain: np.ndarray) -> np.ndarray:
        return np.frompyfunc(self._encrypted, 1, 1)(plain)

    def _encrypted(self, plain: int) -> Any:
        product = 1 + plain % self._n * self._n
        for row, byte in zip(self._powers, secrets.token_bytes(_NOISE_BYTES), strict=True):
            product = product * row[byte] % self._square
        return product

    def add(self, one: Any, other: Any) -> Any:
        return one * other % self._square

    def encrypt_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """From `[2, rows]`."""
        first, second = pairs.astype(np.int64).astype(object)
        return as_bytes(self.encrypt(first + (second << _PAIR_BITS)))

    def sums_by_place(self, encrypted: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
        """Each row is added to every one of its `places`."""
        sums = np.full(size, gmpy2.mpz(1), object)
        for row, own in zip(map(gmpy2.mpz, integers(encrypted)), places, strict=True):
            sums[own] = self.add(sums[own], np.array([row], object))
        return sums

    def packed_pairs(self, sums: np.ndarray) -> np.ndarray:
        """Each gets a fresh encryption, or the key's holder could tell which rows it is a product of."""
        found = []
        for start in range(0, len(sums), _PAIRS):
            total = gmpy2.mpz(1)
            for own in sums[start : start + _PAIRS][::-1]:
                total = self.add(gmpy2.powmod(total, 1 << 2 * _PAIR_BITS, self._square), own)
            found.append(self.add(total, self._encrypted(_OFFSET)))
        return as_bytes(np.array(found, object))

    def transposed_times(
        self, inputs: np.ndarray, encrypted: np.ndarray, masks: np.ndarray
    ) -> np.ndarray:
        """For each column of inputs, its product with the encrypted rows, masked afresh."""
        whole = np.rint(inputs * 2.0**INPUT_BITS).astype(np.int64)
        parts = [list(map(gmpy2.mpz, part)) for part in encrypted.T]
        products = [[self._dot(column, part) for part in parts] for column in whole.T]
        return self.add(np.array(products, object), self.encrypt(masks))

    def _dot(self, weights: np.ndarray, rows: list[Any]) -> Any:
        plus, minus = (self._weighted_sum(side.clip(0), rows) for side in (weights, -weights))
        return plus * gmpy2.invert(minus, self._square) % self._square

    def _weighted_sum(self, weights: np.ndarray, rows: list[Any]) -> Any:
        """Rows are summed in buckets by each digit of their weight: adding is far cheaper than scaling."""
        square, total, one = self._square, gmpy2.mpz(1), gmpy2.mpz(1)
        bits = max(1, len(rows).bit_length() - 4)
        for place in reversed(range(0, int(weights.max()).bit_length(), bits)):
            buckets = [one] * (1 << bits)
            for row, digit in zip(rows, ((weights >> place) % (1 << bits)).tolist(), strict=True):
                if digit:
                    buckets[digit] = buckets[digit] * row % square
            total, running = gmpy2.powmod(total, 1 << bits, square), one
            for bucket in buckets[:0:-1]:
                running = running * bucket % square
                total = total * running % square
        return total


arithmetic = lru_cache(2)(Arithmetic)


def pack(values: np.ndarray) -> np.ndarray:
    """From `[rows, coalitions]` numbers to Python integers."""
    whole = np.rint(values * 2.0**SCORE_BITS).astype(np.int64).astype(object)
    parts = (whole[:, start : start + _SLOTS] for start in range(0, whole.shape[1], _SLOTS))
    return np.column_stack(
        [sum(slot << (_SLOT_BITS * place) for place, slot in enumerate(part.T)) for part in parts]
    )


def unpack(plain: np.ndarray, coalitions: int) -> np.ndarray:
    """The inverse of `pack`, for its products with inputs."""
    slots = [slot for packed in plain.T for slot in _slots(packed, _SLOT_BITS, _SLOTS)]
    return np.column_stack(slots[:coalitions]).astype(float) / 2.0 ** (SCORE_BITS + INPUT_BITS)


def secret_masks(rows: int, coalitions: int) -> np.ndarray:
    """Their top bit is set, so that a negative product stays positive under its mask."""
    width, top = -(-coalitions // _SLOTS), 1 << _MASK_BITS
    masks = [top | secrets.randbits(_MASK_BITS) for _ in range(rows * width)]
    return np.array(masks, object).reshape(rows, width)


def shape_as_bytes(rows: int, coalitions: int) -> tuple[int, int, int]:
    return rows, -(-coalitions // _SLOTS), _WIDTH


def as_bytes(values: np.ndarray) -> np.ndarray:
    content = b"".join(int(value).to_bytes(_WIDTH) for value in values.ravel())
    return np.frombuffer(content, np.uint8).reshape(*values.shape, _WIDTH)


def integers(content: np.ndarray) -> np.ndarray:
    """The inverse of `as_bytes`."""
    rows = content.reshape(-1, _WIDTH)
    values = np.array([int.from_bytes(row.tobytes()) for row in rows], object)
    return values.reshape(content.shape[:-1])


def _slots(packed: np.ndarray, bits: int, count: int) -> Iterator[np.ndarray]:
    """The signed numbers in each of these integers, the lowest first."""
    half = 1 << (bits - 1)
    for _ in range(count):
        yield (slot := (packed + half) % (2 * half) - half)
        packed = (packed - slot) >> bits


def _prime() -> Any:
    """3 modulo 4, as the noise requires. The two top bits give a product its full length."""
    bits = KEY_BITS // 2
    while not gmpy2.is_prime(candidate := secrets.randbits(bits) | 3 << bits - 2 | 3):
        pass
    return gmpy2.mpz(candidate)
