"""A party's operations under Paillier encryption (Yang et al. 2019).

The logistic loss is replaced by its Taylor polynomial, whose slope is (z + 2 - 4 y) / 4.
"""

from fedmerit.vertical.crypto import paillier
from fedmerit.vertical.party.alignment import Arrays
from fedmerit.vertical.party.party import PartyContext


def update_and_encrypt(context: PartyContext) -> None:
    """Unmask and apply one step's gradient, and then encrypt the scores of the next."""
    party, arrays = context.party, context.request.arrays
    for rows in context.batches(context.request.backward):
        masks = paillier.integers(context.mailbox.read("masks")["values"])
        products = paillier.integers(arrays["masked"]) - masks
        gradient = paillier.unpack(products, len(context.request.coalitions)) / len(rows)
        context.apply_linear_gradient(
            gradient * (1 / 4 if party.schema.target.task == "binary" else 2)
        )
    for rows in context.batches(context.request.forward):
        scores = context.linear_scores(rows)
        if party.is_label_holder:
            labels = context.linear_labels(rows)
            scores = scores - (4 * labels - 2 if party.schema.target.task == "binary" else labels)
        encrypted = _arithmetic(context).encrypt(paillier.pack(scores))
        context.mailbox.write(
            "scores", [party.roles.label_holder], {"values": paillier.as_bytes(encrypted)}
        )


def sum_residuals(context: PartyContext) -> None:
    """The label holder's own part is a fresh encryption, so no party can take its own back out."""
    roles = context.party.roles
    total, *rest = (
        paillier.integers(context.mailbox.read("scores", p)["values"]) for p in roles.parties
    )
    for part in rest:
        total = _arithmetic(context).add(total, part)
    context.mailbox.write("residuals", roles.parties, {"values": paillier.as_bytes(total)})


def encrypted_gradient(context: PartyContext) -> Arrays:
    (rows,) = context.batches(context.request.backward)
    inputs = context.linear_inputs(rows)
    residuals = paillier.integers(
        context.mailbox.read("residuals", context.party.roles.label_holder)["values"]
    )
    masks = paillier.secret_masks(inputs.shape[1], len(context.request.coalitions))
    context.mailbox.write("masks", [context.party.name], {"values": paillier.as_bytes(masks)})
    products = _arithmetic(context).transposed_times(inputs, residuals, masks)
    return {"masked": paillier.as_bytes(products)}


def _arithmetic(context: PartyContext) -> paillier.Arithmetic:
    return paillier.arithmetic(context.request.arrays["key"].tobytes())
