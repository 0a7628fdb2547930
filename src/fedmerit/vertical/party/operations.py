"""Which operations a party runs under each protocol."""

from collections.abc import Callable

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.runtime import require_extra
from fedmerit.federation.messages import Routed
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.vertical import split_network
from fedmerit.vertical.messages import Operation
from fedmerit.vertical.party import evaluation, split, trees
from fedmerit.vertical.party.alignment import Arrays, Mailbox
from fedmerit.vertical.party.party import Party, PartyContext
from fedmerit.vertical.party.split import server_step, update_and_share

Operations = dict[str, Callable[[PartyContext], Arrays | None]]


def run_operation(party: Party, request: Operation, mailbox: Mailbox) -> Routed:
    operation, masks = _operations(party).get(request.operation), request.coalitions
    fits = (
        masks.dtype == bool
        and masks.shape[1:] == (len(party.roles.parties),)
        and bool(masks[:1].all())
    )
    # Embeddings of training rows are just what the encrypted protocols keep from the label holder.
    fits &= request.rows == "validation" or party.roles.protocol not in ENCRYPTED
    if (
        operation is None
        or not fits
        or not (request.treatment is None or request.treatment.fits(party.schema))
    ):
        raise RunError(
            f"Site {quoted(party.name)} was asked for an operation that {party.roles.protocol} "
            "does not have. Check that both sides run the same fedmerit."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        return mailbox.reply(operation(PartyContext(party, request, mailbox)))


def _operations(party: Party) -> Operations:
    """A party that joined an encrypted study cannot be asked for a plain gradient."""
    if party.setup.model.name == "trees" or party.roles.protocol == "secureboost":
        return _tree_operations(party)
    operations: Operations = {
        "initialize": _initialize,
        "send embeddings": evaluation.send_embeddings,
        "export weights": _export_weights,
    }
    if party.is_label_holder:
        operations |= {"score": evaluation.score, "count": evaluation.count}
    if party.roles.protocol == "paillier":
        require_extra("paillier", "--protocol paillier")
        from fedmerit.vertical.party import paillier

        return operations | {
            "update and encrypt": paillier.update_and_encrypt,
            "sum residuals": paillier.sum_residuals,
            "encrypted gradient": paillier.encrypted_gradient,
        }
    if party.roles.protocol == "secureml":
        return operations | {
            "update and share": update_and_share,
            "server step": server_step,
        }
    return operations | (
        {"active step": split.active_step}
        if party.is_label_holder
        else {"passive step": split.passive_step, "sum masks": split.sum_masks}
    )


def _tree_operations(party: Party) -> Operations:
    if party.setup.model.name != "trees" or party.roles.protocol not in ("split", "secureboost"):
        return {}
    if party.roles.protocol == "secureboost":
        require_extra("paillier", "--protocol secureboost")
    operations: Operations = {
        "initialize": trees.initialize,
        "offer splits": trees.offer_splits,
        "apply splits": trees.apply_splits,
        "finish tree": trees.finish_tree,
        "export weights": trees.export_weights,
    }
    if party.is_label_holder:
        operations |= {"start tree": trees.start_tree, "choose splits": trees.choose_splits}
        operations |= {"score": trees.score, "count": trees.count}
    return operations


def _initialize(context: PartyContext) -> None:
    party = context.party
    spec = party.setup.model.model_copy(update={"seed": context.request.seed})
    first = split_network.first_layer(spec, party.schema, party.name, party.setup.all_inputs)
    copies = {"first": (first, len(context.coalitions_of())), "previous": (first, 1)}
    if party.is_label_holder:
        top = split_network.top_layers(spec, party.first_output)
        copies |= {name: (array, len(context.request.coalitions)) for name, array in top.items()}
    state: Arrays = {
        n: np.repeat(array[None], count, 0).astype(party.precision)
        for n, (array, count) in copies.items()
    }
    context.mailbox.write("state", [party.name], state | {"steps": np.zeros(1, int)})


def _export_weights(context: PartyContext) -> Arrays:
    kept = ("first", "bias", "weight")
    return {
        name: array[0].astype(float)
        for name, array in context.state.items()
        if name.startswith(kept)
    }
