"""Paillier encryption, against python-paillier and plain arithmetic."""

import gmpy2
import numpy as np
import phe
import pytest

from fedmerit.vertical.crypto import paillier


@pytest.fixture(scope="module")
def holder():
    return paillier.KeyHolder()


def test_another_library_reads_our_ciphertexts_and_we_read_its(holder):
    p, q = map(int, holder.primes)
    public = phe.PaillierPublicKey(p * q)
    private, plain = phe.PaillierPrivateKey(public, p, q), [0, 1, -1, 3**1200, -(3**1200), 1]
    ours = paillier.arithmetic(holder.public_key.tobytes()).encrypt(np.array(plain, object))
    assert len(set(ours)) == len(plain)
    assert [private.raw_decrypt(int(one)) for one in ours] == [m % public.n for m in plain]
    theirs = np.array([public.raw_encrypt(m % public.n) for m in plain], object)
    read = paillier.integers(holder.decrypt(paillier.as_bytes(theirs)))
    assert list(read) == [m % public.n for m in plain]


def test_the_key_and_the_noise_are_those_of_damgard_jurik_and_nielsen(holder, monkeypatch):
    (p, q), (n, base) = holder.primes, paillier.integers(holder.public_key)
    assert (n, n.bit_length(), p % 4, q % 4, gmpy2.gcd(p - 1, q - 1)) == (p * q, 2048, 3, 3, 2)
    assert gmpy2.legendre(base, p) == gmpy2.legendre(base, q) == -1
    drawn = np.random.default_rng(0).bytes(128)
    monkeypatch.setattr(paillier.secrets, "token_bytes", lambda count: drawn[:count])
    (zero,) = paillier.arithmetic(holder.public_key.tobytes()).encrypt(np.array([0], object))
    assert zero == pow(base, int.from_bytes(drawn, "little"), n * n)
    with pytest.raises(ValueError, match="2048 bits"):
        paillier.arithmetic(paillier.as_bytes(np.array([n >> 1, base], object)).tobytes())


@pytest.mark.parametrize("rows", [1, 150])
def test_packed_products_are_exact_and_masked_from_the_key_holder(holder, rows):
    arithmetic, random = paillier.arithmetic(holder.public_key.tobytes()), np.random.default_rng(0)
    wide, negative = random.integers(-2000, 2000, rows), random.integers(-9, 0, rows) / 8
    inputs = np.column_stack([wide, np.zeros(rows), np.ones(rows), negative])
    scores = random.integers(-4000, 4000, (rows, 30)) * random.integers(2, size=(rows, 30)) / 4
    masks = paillier.secret_masks(4, 30)
    products = arithmetic.transposed_times(inputs, arithmetic.encrypt(paillier.pack(scores)), masks)
    seen = paillier.integers(holder.decrypt(paillier.as_bytes(products)))
    assert np.array_equal(paillier.unpack(seen - masks, 30), inputs.T @ scores)
    assert len({value >> 1920 for value in seen.ravel()}) == seen.size
