"""The secret-sharing servers and the Paillier arithmetic, against plain numbers."""

import numpy as np
import pytest

from fedmerit.federation import fixed_point
from fedmerit.vertical.crypto import secret_sharing
from fedmerit.vertical.crypto.secret_sharing import BITS


def converse(inputs, scores, labels, with_activation):
    shares = [
        fixed_point.additive_shares(fixed_point.encode(v, BITS)) for v in (inputs, scores, labels)
    ]
    dealt = secret_sharing.deal(*inputs.shape, scores.shape[1], with_activation)
    talks = [
        secret_sharing.gradients(not s, *(pair[s] for pair in shares), dealt[s]) for s in (0, 1)
    ]
    said, heard = [next(talk) for talk in talks], []
    for _ in range(secret_sharing.openings(with_activation)):
        heard.append(said[1])
        answers = []
        for talk, message in zip(talks, said[::-1], strict=True):
            try:
                answers.append(talk.send(message))
            except StopIteration as end:
                answers.append(end.value)
        said = answers
    return fixed_point.decode(said[0] + said[1], 2 * BITS), heard


def test_the_secure_activation_is_exact_at_and_around_its_corners():
    step, random = 2.0**-BITS, np.random.default_rng(0)
    corners = np.add.outer([-0.5, 0, 0.5], [-step, 0, step]).ravel()
    scores = np.concatenate([corners, [-3e4, 3e4], (random.normal(size=200) / step).round() * step])
    found, _ = converse(np.eye(len(scores)), scores[:, None], np.zeros((len(scores), 1)), True)
    assert np.array_equal(found[:, 0], np.clip(scores + 0.5, 0, 1))


def test_shared_products_take_negative_zero_and_large_values():
    inputs, scores = (
        np.array([[-1e4, 0], [0.5, 3], [0, -2.25]]),
        np.array([[3e4, 1], [-2, 0], [0.25, -7]]),
    )
    labels = np.array([[1.0], [0], [-4]])
    assert np.array_equal(converse(inputs, scores, labels, False)[0], inputs.T @ (scores - labels))


def test_what_a_server_hears_looks_random_even_for_zeros():
    _, heard = converse(np.zeros((2000, 2)), np.zeros((2000, 1)), np.zeros((2000, 1)), True)
    for message in heard:
        assert np.unpackbits(message.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)
