"""Random streams named by their purpose, so no result depends on the order of work."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = [
    (np.uint64(shift), np.uint64(factor))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
]
_TURN = threading.RLock()


def stream(seed: int, *labels: str | int) -> np.random.Generator:
    """The generator for one purpose, such as `stream(seed, "batches", site, round)`."""
    digest = hashlib.sha256(json.dumps([seed, *labels]).encode()).digest()
    # The words into which NumPy would cut the digest's integer, which takes it longer than the rest.
    words = np.frombuffer(digest[::-1], "<u4").astype(np.uint32)
    return np.random.Generator(np.random.PCG64(words if words[-1] else int.from_bytes(digest)))


def mixed(hashes: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """Each 64-bit hash with a value folded in, by SplitMix64 (Steele et al. 2014)."""
    hashes = hashes + np.asarray(values).astype(np.uint64) + _INCREMENT
    for shift, factor in _ROUNDS:
        hashes ^= hashes >> shift
        hashes *= factor
    return hashes


def keyed_uniform(key: bytes, purpose: str, count: int) -> np.ndarray:
    """Draws from [0, 1) that repeat for the same key and purpose, and that no one else can foresee."""
    stream = hashlib.shake_256(key + purpose.encode(errors="backslashreplace")).digest(8 * count)
    return (np.frombuffer(stream, "<u8") >> np.uint64(11)) / 2.0**53


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Repeatable use of PyTorch's one global generator, from which dropout and augmentation draw.

    Threads take turns, and the user's own stream is left as it was.
    """
    import torch

    with _TURN, torch.random.fork_rng():
        torch.manual_seed(seed)
        yield
