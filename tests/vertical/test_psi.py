"""Private set intersection, against Python's sets."""

import numpy as np
import pytest

from fedmerit.vertical.crypto import psi


@pytest.mark.parametrize("server_size", [0, 1, 40, 100])
def test_it_finds_exactly_the_shared_items(server_size):
    random, names = np.random.default_rng(server_size), [f"é-{n}" for n in range(100)]
    client, server = (random.permutation(names)[:size].tolist() for size in (50, server_size))
    request, key = psi.create_request(client)
    found = psi.intersection(key, *psi.respond(request, server))
    assert {client[index] for index in found} == set(client) & set(server)


def test_no_message_holds_an_item_and_keys_are_fresh():
    items = [f"person-{n}" for n in range(20)]
    request, _ = psi.create_request(items)
    assert not any(b"person-" in message for message in (request, *psi.respond(request, items)))
    assert psi.create_request(items)[0] != request
    assert psi.respond(request, items)[0] != psi.respond(request, items)[0]


def test_the_servers_order_is_hidden_and_a_point_outside_the_group_is_refused():
    items = [f"person-{n}" for n in range(20)]
    setup, _ = psi.respond(psi.create_request(items)[0], items)
    points = [setup[at : at + 32] for at in range(0, len(setup), 32)]
    assert len(set(points)) == 20 and points == sorted(points)
    order_four, cut_short = bytes(32), points[0][:31]
    for request in (order_four, cut_short):
        with pytest.raises(ValueError, match="not a point"):
            psi.respond(request, items)
