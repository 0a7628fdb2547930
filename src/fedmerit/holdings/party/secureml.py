"""A party's operations under secret sharing. The label holder and the first other party are the two servers.

Scores are quartered before the activation, which makes it the tangent of the sigmoid at zero.
"""

import numpy as np

from fedmerit.crypto import fixed_point, secret_sharing
from fedmerit.crypto.secret_sharing import BITS
from fedmerit.holdings.party.mailbox import Arrays
from fedmerit.holdings.party.party import PartyContext


def update_and_share(context: PartyContext) -> None:
    """Reconstruct and apply one step's gradient, and then share the rows of the next."""
    party, is_binary = context.party, context.party.schema.target.task == "binary"
    for rows in context.batches(context.request.backward):
        shape = (
            party.inputs["training"].shape[1] + party.is_label_holder,
            len(context.request.coalitions),
        )
        one, other = (
            context.mailbox.array("gradients", s, "values", shape) for s in party.roles.servers
        )
        context.apply_linear_gradient(
            fixed_point.decode(one + other, 2 * BITS) / len(rows) * (2 - is_binary)
        )
    for rows in context.batches(context.request.forward):
        parts = {
            "inputs": context.linear_inputs(rows),
            "scores": context.linear_scores(rows) / (4 if is_binary else 1),
        }
        if party.is_label_holder:
            parts["labels"] = context.linear_labels(rows)
            context.require_finite(
                np.linalg.norm(parts["labels"], axis=0), fixed_point.LONGEST_SCORES
            )
        shares = {
            n: fixed_point.additive_shares(fixed_point.encode(v, BITS)) for n, v in parts.items()
        }
        for index, server in enumerate(party.roles.servers):
            context.mailbox.write(
                "shares", [server], {name: pair[index] for name, pair in shares.items()}
            )


def server_step(context: PartyContext) -> Arrays | None:
    """Send the other server the next opening. A request with triples starts a new step."""
    party, roles, mailbox = context.party, context.party.roles, context.mailbox
    (other,) = set(roles.servers) - {party.name}
    if context.request.arrays:
        shares = {owner: mailbox.read("shares", owner) for owner in roles.parties}
        computation = secret_sharing.gradients(
            party.is_label_holder,
            np.hstack([own["inputs"] for own in shares.values()]),
            np.sum([own["scores"] for own in shares.values()], axis=0),
            shares[roles.label_holder]["labels"],
            context.request.arrays,
        )
        widths, opening = [own["inputs"].shape[1] for own in shares.values()], next(computation)
    elif party.pending_step is None:
        return {"restarted": np.ones(1)}
    else:
        (computation, widths, opening), party.pending_step = party.pending_step, None
        try:
            opening = computation.send(mailbox.array("opening", other, "values", opening.shape))
        except StopIteration as end:
            for owner, part in zip(
                roles.parties, np.split(end.value, np.cumsum(widths)[:-1]), strict=True
            ):
                kept = context.request.coalitions[:, roles.parties.index(owner)] | (
                    owner == roles.label_holder
                )
                mailbox.write("gradients", [owner], {"values": part * kept})
            return None
    party.pending_step = computation, widths, opening
    mailbox.write("opening", [other], {"values": opening})
    return None
