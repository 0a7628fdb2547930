"""VFB2's SVRG and SAGA forms (Zhang, Gu et al. 2021).

In a linear model a row's gradient is its inputs times one derivative. The label holder stores each
row's last derivative and sends the change, and each party keeps the mean gradient of the stored ones.

A party's operations in split training (Hu et al. 2019) and VFB2 (Zhang, Gu et al. 2021).

Under VFB2, masked scores go straight to the label holder, while the masks are summed at another party. With
those two trees, no one sees both parts of any party's score.

A party's operations under secret sharing. The label holder and the first other party are the two servers.

Scores are quartered before the activation, which makes it the tangent of the sigmoid at zero.
"""

import numpy as np

from fedmerit.federation.crypto import fixed_point
from fedmerit.vertical import split_network
from fedmerit.vertical.crypto import secret_sharing
from fedmerit.vertical.crypto.secret_sharing import BITS
from fedmerit.vertical.party.alignment import Arrays
from fedmerit.vertical.party.party import PartyContext
from fedmerit.vertical.split_network import Weights


def changes(context: PartyContext, rows: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
    """The label holder's part. `derivatives` are `[coalitions, rows, outputs]`, of a batch's mean loss."""
    coalitions, _, outputs = derivatives.shape
    shape = coalitions, len(context.party.rows["training"]), outputs
    stored = context.state.setdefault("stored derivatives", np.zeros(shape))
    found = derivatives - stored[:, rows] / len(rows)
    if context.request.variance_reduction != "svrg":
        stored[:, rows] = derivatives * len(rows)
    return found


def apply(context: PartyContext, rows: np.ndarray, gradients: Weights) -> None:
    """One step on a batch's gradients or, with variance reduction, on their changes."""
    form, state = context.request.variance_reduction, context.state
    if form is None:
        context.apply_gradients(gradients)
        return
    means = {name: state.get(f"mean.{name}", 0 * own) for name, own in gradients.items()}
    if form != "snapshot":
        context.apply_gradients({name: own + means[name] for name, own in gradients.items()})
    if form != "svrg":
        share = len(rows) / len(context.party.rows["training"])
        state.update({f"mean.{n}": means[n] + share * own for n, own in gradients.items()})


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
            apply(context, rows, {"first": first})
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
            by_embedding = changes(context, rows, by_embedding)
            gradients = {"bias.0": by_embedding.sum(axis=1)}
        own = split_network.first_layer_gradient(
            party.inputs["training"][rows], by_embedding[context.coalitions_of()]
        )
        apply(context, rows, gradients | {"first": own})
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
