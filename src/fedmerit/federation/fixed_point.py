"""Numbers as integers modulo 2**64, and secret random ones."""

import math
import secrets

import numpy as np

# With scores and inputs within these lengths, no sum of products over a batch can wrap around.
LONGEST_SCORES, LONGEST_INPUTS = 2.0**15, 2.0**14


def encode(values: np.ndarray, bits: int) -> np.ndarray:
    return np.rint(np.asarray(values, float) * 2.0**bits).astype(np.int64).view(np.uint64)


def decode(words: np.ndarray, bits: int) -> np.ndarray:
    return words.view(np.int64) / 2.0**bits


def random_words(*shape: int) -> np.ndarray:
    """From the system's secure generator, never from a study's seed."""
    return np.frombuffer(secrets.token_bytes(8 * math.prod(shape)), np.uint64).reshape(shape)


def additive_shares(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mask = random_words(*words.shape)
    return mask, words - mask


def bitwise_shares(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mask = random_words(*words.shape)
    return mask, words ^ mask
