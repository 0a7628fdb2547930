"""A party's operations in split training (Hu et al. 2019) and VFB2 (Zhang, Gu et al. 2021).

Under VFB2, masked scores go straight to the label holder, while the masks are summed at another party. With
those two trees, no one sees both parts of any party's score.
"""

import numpy as np

from fedmerit.crypto import fixed_point
from fedmerit.holdings.party import variance_reduction
from fedmerit.holdings.party.party import PartyContext
from fedmerit.models import split_network

_BITS = 30


def passive_step(context: PartyContext) -> None:
    """Apply the label holder's gradients for one span of steps, and then embed another."""
    party, request, roles = context.party, context.request, context.party.roles
    if batches := list(context.batches(request.backward)):
        shape = (
            len(context.coalitions_of()),
            sum(map(len, batches)),
            context.state["first"].shape[2],
        )
        by_embedding = context.mailbox.array("gradients", roles.label_holder, "values", shape)
        for rows, own in zip(batches, _by_batch(by_embedding, batches), strict=True):
            first = split_network.first_layer_gradient(party.inputs["training"][rows], own)
            variance_reduction.apply(context, rows, {"first": first})
        context.save()
    if batches := list(context.batches(request.forward)):
        embeddings = context.embed(np.concatenate(batches))
        if roles.masked:
            masks = fixed_point.random_words(*embeddings.shape)
            embeddings = (
                fixed_point.encode(
                    context.require_finite(embeddings, 2**31 / len(roles.parties)), _BITS
                )
                + masks
            )
            context.mailbox.write("masks", roles.passive[:1], {"values": masks})
        context.mailbox.write("embeddings", [roles.label_holder], {"values": embeddings})


def sum_masks(context: PartyContext) -> None:
    rows = sum(map(len, context.batches(context.request.forward)))
    total = _sum_of_others(context, "masks", rows, context.party.schema.target.outputs)
    context.mailbox.write("mask sum", [context.party.roles.label_holder], {"values": total})


def active_step(context: PartyContext) -> None:
    """Take a span of steps on the others' embeddings, and send back each row's gradient."""
    party, state, spec = context.party, context.state, context.party.setup.model
    batches, training, sent = (
        list(context.batches(context.request.backward)),
        party.rows["training"],
        [],
    )
    others = _sum_of_others(context, "embeddings", sum(map(len, batches)), state["first"].shape[2])
    if party.roles.masked:
        masks = context.mailbox.array("mask sum", party.roles.passive[0], "values", others.shape)
        others = fixed_point.decode(others - masks, _BITS)
    table = context.request.treatment.terms if context.request.treatment else None
    for rows, theirs in zip(batches, _by_batch(others, batches), strict=True):
        summed = theirs + context.pad_coalitions(context.embed(rows))
        targets = training.targets[rows]
        terms = None if table is None else table[training.cells[rows], targets.astype(int)]
        outputs, gradients, by_embedding = split_network.top_gradients(
            spec, party.schema.target.task, state, summed, targets, terms
        )
        context.require_finite(outputs, 1e6)
        if context.request.variance_reduction:
            by_embedding = variance_reduction.changes(context, rows, by_embedding)
            gradients = {"bias.0": by_embedding.sum(axis=1)}
        own = split_network.first_layer_gradient(
            party.inputs["training"][rows], by_embedding[context.coalitions_of()]
        )
        variance_reduction.apply(context, rows, gradients | {"first": own})
        sent.append(by_embedding)
    by_embedding = np.concatenate(sent, axis=1)
    for other in party.roles.passive:
        context.mailbox.write(
            "gradients", [other], {"values": by_embedding[context.coalitions_of(other)]}
        )
    context.save()


def _sum_of_others(context: PartyContext, topic: str, rows: int, width: int) -> np.ndarray:
    precision = np.uint64 if context.party.roles.masked else context.party.precision
    total: np.ndarray = np.zeros((len(context.request.coalitions), rows, width), precision)
    for other in context.party.roles.passive:
        places = context.coalitions_of(other)
        total[places] += context.mailbox.array(topic, other, "values", (len(places), rows, width))
    return total


def _by_batch(values: np.ndarray, batches: list[np.ndarray]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(rows) for rows in batches])[:-1], axis=1)
