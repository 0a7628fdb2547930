"""The gradients and their sums on the way between parties: plain, or encrypted under `secureboost`."""

import numpy as np

from fedmerit.holdings.party.mailbox import Arrays
from fedmerit.holdings.party.party import PartyContext
from fedmerit.models.split_trees import Candidates
from fedmerit.protocol.vertical import Growth


def send_gradients(context: PartyContext, gradients: np.ndarray, growing: np.ndarray) -> None:
    """`[lanes, 2, rows]`. A party gets those of its own lanes that still grow."""
    party, own, common = context.party, {"values": gradients}, {}
    wanted = {
        name: np.flatnonzero(growing & context.lanes_of(name)).tolist()
        for name in party.roles.parties
    }
    plain = sent = dict(enumerate(gradients))
    if party.roles.protocol == "secureboost":
        from fedmerit.crypto import encrypted_sums, paillier

        key = party.paillier_key
        own["primes"], common["key"] = (
            paillier.as_bytes(np.array(key.primes, object)),
            key.public_key,
        )
        arithmetic = paillier.arithmetic(key.public_key.tobytes())
        lanes = {lane for name in party.roles.passive for lane in wanted[name]}
        sent = {lane: encrypted_sums.encrypt_pairs(arithmetic, gradients[lane]) for lane in lanes}
    context.mailbox.write("own gradients", [party.name], own)
    for name, places in wanted.items():
        values = plain if name == party.name else sent
        message = common | {f"lane {lane}": values[lane] for lane in places}
        context.mailbox.write("gradients", [name], message | {"lanes": np.array(places, int)})


def send_offers(context: PartyContext, growth: Growth, nodes: np.ndarray) -> None:
    """A split that would leave a side too small is not offered."""
    party, count = context.party, 2**growth.level
    candidates, fitted = party.candidates(growth.bins), party.fitted_rows(growth.stop_share)
    message, least = context.mailbox.read("gradients", party.roles.label_holder), growth.min_leaf
    offers = {"lanes": message["lanes"]}
    for lane in message["lanes"]:
        own, values = nodes[lane, fitted], message[f"lane {lane}"]
        (right,) = candidates.right_sums(fitted, own, count, np.ones(len(own)))
        smaller = np.minimum(right, np.bincount(own, minlength=count)[:, None] - right)
        allowed = smaller >= max(least, party.smallest_side)
        if _is_encrypted(context, party.name):
            sums = _encrypted_sums(message, values, candidates, fitted, own, allowed)
        else:
            sums = candidates.right_sums(fitted, own, count, *values)[:, allowed]
        offers |= {f"allowed {lane}": allowed, f"sums {lane}": sums}
    context.mailbox.write("offers", [party.roles.label_holder], offers)


def read_offers(
    context: PartyContext, party: str, growth: Growth
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """By lane: `[2, nodes, splits]` sums, and which of those splits are offered."""
    message, found = context.mailbox.read("offers", party), {}
    for lane in message["lanes"].tolist():
        allowed, values = message[f"allowed {lane}"], message[f"sums {lane}"]
        if _is_encrypted(context, party):
            from fedmerit.crypto import encrypted_sums, paillier

            # From the envelope, since this process may have been restarted within the tree.
            key = paillier.KeyHolder(context.mailbox.read("own gradients")["primes"])
            values = encrypted_sums.decrypt_pairs(key, values, int(allowed.sum()))
        if len(allowed) != 2**growth.level or values.shape != (2, allowed.sum()):
            raise context.mailbox.malformed(party)
        sums = np.zeros((2, *allowed.shape))
        sums[:, allowed] = values
        found[lane] = sums, allowed
    return found


def _is_encrypted(context: PartyContext, party: str) -> bool:
    roles = context.party.roles
    return roles.protocol == "secureboost" and party != roles.label_holder


def _encrypted_sums(
    message: Arrays,
    values: np.ndarray,
    candidates: Candidates,
    rows: np.ndarray,
    nodes: np.ndarray,
    allowed: np.ndarray,
) -> np.ndarray:
    from fedmerit.crypto import encrypted_sums, paillier

    arithmetic = paillier.arithmetic(message["key"].tobytes())
    places = nodes[:, None] * allowed.shape[1] + candidates.bins[rows]
    sums = encrypted_sums.sums_by_place(arithmetic, values, places, allowed.size)
    sums = sums.reshape(allowed.shape)
    for run in candidates.runs:
        for place in reversed(range(run.start, run.stop - 1)):
            sums[:, place] = arithmetic.add(sums[:, place], sums[:, place + 1])
    return encrypted_sums.packed(arithmetic, list(sums[allowed]))
