"""SecureML's two servers (Mohassel and Zhang 2017), and the dealer of their triples.

Whatever a server says is masked by a fresh random word that only the dealer knows, and the dealer
hears none of it. The activation clip(z + 1/2, 0, 1) needs the signs of two numbers. The article
uses a garbled circuit for that; here it is a carry chain on shared bits, with AND triples.
"""

from collections.abc import Generator, Mapping

import numpy as np

from fedmerit.federation import fixed_point
from fedmerit.federation.fixed_point import additive_shares, bitwise_shares, random_words

BITS = 16
_SPANS = (1, 2, 4, 8, 16, 32)
_ONE, _TOP = np.uint64(1), np.uint64(63)
Material = Mapping[str, np.ndarray]
# Yields its own share of something to open, and is sent the other server's.
Conversation = Generator[np.ndarray, np.ndarray, np.ndarray]


def openings(with_activation: bool) -> int:
    return 1 + with_activation * (2 + len(_SPANS))


def deal(
    rows: int, columns: int, models: int, with_activation: bool
) -> list[dict[str, np.ndarray]]:
    """Each server's randomness for one step."""
    left, right = random_words(rows, columns), random_words(rows, models)
    added, bitwise = {"left": left, "right": right, "product": left.T @ right}, {}
    if with_activation:
        mask, flip = random_words(2, rows, models), random_words(2, rows, models) & _ONE
        one, two = (random_words(len(_SPANS), count, *mask.shape) for count in (1, 2))
        added |= {"mask": mask, "flip": flip, "flipped mask": flip * mask}
        bitwise = {"mask bits": mask, "flip bit": flip, "one": one, "two": two, "both": one & two}
    return shared(added, bitwise)


def shared(added: Material, bitwise: Material) -> list[dict[str, np.ndarray]]:
    """Each server's shares: some to be added up, and some to be joined bit by bit."""
    shares = {name: additive_shares(words) for name, words in added.items()}
    shares |= {name: bitwise_shares(words) for name, words in bitwise.items()}
    return [{name: pair[server] for name, pair in shares.items()} for server in (0, 1)]


def gradients(
    is_first: bool, inputs: np.ndarray, scores: np.ndarray, labels: np.ndarray, dealt: Material
) -> Conversation:
    """A share of inputs' (activation(scores) - labels), with twice the fractional bits."""
    if "mask" in dealt:
        half = fixed_point.encode(np.array([0.5, -0.5]), BITS)[:, None, None]
        above, beyond = yield from _rectified(is_first, scores + half * is_first, dealt)
        scores = above - beyond
    own = np.hstack([inputs - dealt["left"], scores - labels - dealt["right"]])
    left, right = np.hsplit(own + (yield own), [inputs.shape[1]])
    return left.T @ (dealt["right"] + right * is_first) + dealt["left"].T @ right + dealt["product"]


def _rectified(is_first: bool, values: np.ndarray, dealt: Material) -> Conversation:
    """A share of max(values, 0)."""
    own = values + dealt["mask"]
    masked = own + (yield own)
    borrow = yield from _borrow(is_first, masked, dealt)
    positive = (borrow ^ dealt["mask bits"] ^ ~masked * is_first) >> _TOP
    own = positive ^ dealt["flip bit"]
    flipped = own ^ (yield own)
    times_flip = dealt["flip"] * masked - dealt["flipped mask"]
    return np.where(flipped & _ONE, values - times_flip, times_flip)


def _borrow(is_first: bool, masked: np.ndarray, dealt: Material) -> Conversation:
    """In the top bit, a share of whether the lower 63 bits of `masked` are less than the mask's."""
    less = (~masked & dealt["mask bits"]) << _ONE
    equal = (dealt["mask bits"] ^ ~masked * is_first) << _ONE
    for span, one, two, both in zip(_SPANS, dealt["one"], dealt["two"], dealt["both"], strict=True):
        own = np.concatenate([equal ^ one, (np.stack([less, equal]) << np.uint64(span)) ^ two])
        first, second = np.split(own ^ (yield own), [1])
        carried, equal = both ^ (first & two) ^ (second & one) ^ (first & second) * is_first
        less = less ^ carried
    return less
