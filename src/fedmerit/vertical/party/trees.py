"""The gradients and their sums on the way between parties: plain, or encrypted under `secureboost`.

A party's operations in growing one tree for each coalition and output (Cheng et al. 2021).

Such a pair is a lane. In each level the parties offer the sums of the gradients for their own splits,
the label holder chooses, and the owners tell everyone which rows go right. Under `secureboost` the
other parties add up gradients that they cannot read.
"""

import numpy as np

from fedmerit.data.scoring.tasks import TASKS
from fedmerit.vertical import split_trees
from fedmerit.vertical.messages import Growth
from fedmerit.vertical.party import evaluation
from fedmerit.vertical.party.alignment import Arrays
from fedmerit.vertical.party.party import PartyContext
from fedmerit.vertical.split_trees import Candidates


def send_gradients(context: PartyContext, gradients: np.ndarray, growing: np.ndarray) -> None:
    """`[lanes, 2, rows]`. A party gets those of its own lanes that still grow."""
    party, own, common = context.party, {"values": gradients}, {}
    wanted = {
        name: np.flatnonzero(growing & context.lanes_of(name)).tolist()
        for name in party.roles.parties
    }
    plain = sent = dict(enumerate(gradients))
    if party.roles.protocol == "secureboost":
        from fedmerit.vertical.crypto import paillier
        from fedmerit.vertical.crypto.paillier import encrypt_pairs

        key = party.paillier_key
        own["primes"], common["key"] = (
            paillier.as_bytes(np.array(key.primes, object)),
            key.public_key,
        )
        arithmetic = paillier.arithmetic(key.public_key.tobytes())
        lanes = {lane for name in party.roles.passive for lane in wanted[name]}
        sent = {lane: encrypt_pairs(arithmetic, gradients[lane]) for lane in lanes}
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
            from fedmerit.vertical.crypto import paillier
            from fedmerit.vertical.crypto.paillier import (
                decrypt_pairs,
            )

            # From the envelope, since this process may have been restarted within the tree.
            key = paillier.KeyHolder(context.mailbox.read("own gradients")["primes"])
            values = decrypt_pairs(key, values, int(allowed.sum()))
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
    from fedmerit.vertical.crypto import paillier
    from fedmerit.vertical.crypto.paillier import packed, sums_by_place

    arithmetic = paillier.arithmetic(message["key"].tobytes())
    places = nodes[:, None] * allowed.shape[1] + candidates.bins[rows]
    sums = sums_by_place(arithmetic, values, places, allowed.size)
    sums = sums.reshape(allowed.shape)
    for run in candidates.runs:
        for place in reversed(range(run.start, run.stop - 1)):
            sums[:, place] = arithmetic.add(sums[:, place], sums[:, place + 1])
    return packed(arithmetic, list(sums[allowed]))


_LEAST_GAIN = 1e-6


def initialize(context: PartyContext) -> None:
    party, coalitions = context.party, len(context.request.coalitions)
    outputs, leaves = party.schema.target.outputs, 2**party.setup.model.depth
    state = {"splits": np.zeros((0, outputs, leaves - 1, 2))}
    if party.is_label_holder:
        margins = np.tile(party.first_output.astype(float), (coalitions, party.people, 1))
        state |= {
            "leaves": np.zeros((0, outputs, leaves)),
            "margins": margins,
            "best margins": margins,
            "best losses": np.full(coalitions, np.inf),
            "best trees": np.zeros(coalitions, int),
            "growing": np.ones(coalitions, bool),
            "idle": np.zeros(len(party.roles.parties)),
        }
    context.mailbox.write("state", [party.name], state)


def start_tree(context: PartyContext) -> Arrays:
    party, state = context.party, context.mailbox.read("state")
    fitted, target = party.fitted_rows(_growth(context).stop_share), party.schema.target
    if state["growing"].any():
        margins, labels = state["margins"][:, fitted], party.training_labels[fitted]
        found = split_trees.gradients(target.task, margins, labels).reshape(-1, 2, len(fitted))
        send_gradients(context, found, np.repeat(state["growing"], target.outputs))
    return {"growing": state["growing"].astype(float)}


def offer_splits(context: PartyContext) -> None:
    growth = _growth(context)
    send_offers(context, growth, _nodes(context, growth.level))


def choose_splits(context: PartyContext) -> None:
    growth, parties = _growth(context), context.party.roles.parties
    totals = _totals(context, growth.level)
    best = np.full((len(totals), 2**growth.level), _LEAST_GAIN)
    owners, choices, idle = np.full(best.shape, -1), np.zeros(best.shape, int), []
    for place, party in enumerate(parties):
        offers = read_offers(context, party, growth)
        idle.append(not any(allowed.any() for _, allowed in offers.values()))
        for lane, (sums, allowed) in offers.items():
            if allowed.any():
                gains = split_trees.gains(sums, totals[lane], growth.penalty) * allowed
                wins = gains.max(axis=1) > best[lane]
                best[lane, wins], owners[lane, wins] = gains.max(axis=1)[wins], place
                choices[lane, wins] = gains.argmax(axis=1)[wins]
    for place, party in enumerate(parties):
        own = {"splits": np.where(owners == place, choices, -1)}
        context.mailbox.write(f"choices {growth.level}", [party], own)
    if not growth.level:
        context.mailbox.write("idle", [context.party.name], {"parties": np.array(idle, float)})


def apply_splits(context: PartyContext) -> None:
    party, level = context.party, _growth(context).level
    splits, nodes = _own_splits(context, level), _nodes(context, level)
    right = np.zeros(nodes.shape, bool)
    for lane, node in np.argwhere(splits[..., 0] >= 0):
        column, threshold = splits[lane, node]
        right[lane] |= (nodes[lane] == node) & (party.input_column(int(column)) > threshold)
    for other in party.roles.parties:
        shown = right * context.lanes_of(other, with_label_holder=True)[:, None]
        context.mailbox.write(f"sides {level}", [other], {"right": np.packbits(shown, axis=1)})


def finish_tree(context: PartyContext) -> None:
    """Only the whole federation's trees are stored. The others' outputs are enough to score them."""
    party, state = context.party, context.mailbox.read("state")
    depth, outputs = party.setup.model.depth, party.schema.target.outputs
    splits = np.concatenate([_own_splits(context, level) for level in range(depth)], axis=1)
    state["splits"] = np.concatenate([state["splits"], splits[None, :outputs]])
    if party.is_label_holder:
        state |= _boosted(context, state)
    context.mailbox.write("state", [party.name], state)


def score(context: PartyContext) -> Arrays:
    constant = context.mailbox.read("state")["idle"]
    return evaluation.scores_of(context, _outputs(context, "validation"), constant)


def count(context: PartyContext) -> Arrays:
    return evaluation.count(context, _outputs)


def export_weights(context: PartyContext) -> Arrays:
    party, state = context.party, context.mailbox.read("state")
    if not party.is_label_holder:
        return {"splits": state["splits"]}
    leaves = state["leaves"][: state["best trees"][0]]
    return {"splits": state["splits"], "leaves": leaves, "bias.0": party.first_output.astype(float)}


def _boosted(context: PartyContext, state: Arrays) -> Arrays:
    party, growth, margins = context.party, _growth(context), state["margins"]
    depth, outputs = party.setup.model.depth, margins.shape[2]
    first, second = np.moveaxis(_totals(context, depth), 1, 0) * split_trees.UNIT
    leaves = -growth.shrinkage * first / (second + growth.penalty + split_trees.UNIT)
    steps = np.take_along_axis(leaves, _nodes(context, depth), axis=1)
    steps = steps.reshape(len(margins), outputs, -1).swapaxes(1, 2)
    margins, grown = margins + steps * state["growing"][:, None, None], len(state["leaves"]) + 1
    unseen = np.setdiff1d(
        np.arange(len(party.training_labels)), party.fitted_rows(growth.stop_share)
    )
    losses = np.full(len(margins), -float(grown))
    if len(unseen):
        task = TASKS[party.schema.target.task]
        losses = task.score("loss", margins[:, unseen], party.training_labels[unseen])
    better = state["growing"] & (losses < state["best losses"])
    best = np.where(better, grown, state["best trees"])
    return {
        "leaves": np.concatenate([state["leaves"], leaves[None, :outputs]]),
        "margins": margins,
        "best margins": np.where(better[:, None, None], margins, state["best margins"]),
        "best losses": np.where(better, losses, state["best losses"]),
        "best trees": best,
        "growing": state["growing"] & (grown - best < growth.patience),
        "idle": context.mailbox.read("idle")["parties"] if grown == 1 else state["idle"],
    }


def _outputs(context: PartyContext, part: str) -> np.ndarray:
    margins = context.mailbox.read("state")["best margins"][: len(context.request.coalitions)]
    training, validation = np.split(margins, [len(context.party.rows["training"])], axis=1)
    return training if part == "training" else validation


def _growth(context: PartyContext) -> Growth:
    growth = context.request.growth
    if growth is None or growth.level >= context.party.setup.model.depth:
        raise context.mailbox.malformed(context.party.name)
    return growth


def _nodes(context: PartyContext, level: int) -> np.ndarray:
    """`[lanes, people]`: each one's node in that level. The training rows come first."""
    people, lanes = context.party.people, len(context.lanes_of(context.party.name))
    nodes = np.zeros((lanes, people), int)
    for earlier in range(level):
        bits = [
            context.mailbox.array(f"sides {earlier}", party, "right", (lanes, -(-people // 8)))
            for party in context.party.roles.parties
        ]
        nodes = 2 * nodes + np.unpackbits(np.bitwise_or.reduce(bits), axis=1, count=people)
    return nodes


def _totals(context: PartyContext, level: int) -> np.ndarray:
    """`[lanes, 2, nodes]`: the sums of both derivatives."""
    fitted = context.party.fitted_rows(_growth(context).stop_share)
    gradients, nodes = context.mailbox.read("own gradients")["values"], _nodes(context, level)
    return np.array(
        [
            [np.bincount(own[fitted], weights, 2**level) for weights in pair]
            for own, pair in zip(nodes, gradients, strict=True)
        ]
    )


def _own_splits(context: PartyContext, level: int) -> np.ndarray:
    party, shape = context.party, (len(context.lanes_of(context.party.name)), 2**level)
    chosen = context.mailbox.array(f"choices {level}", party.roles.label_holder, "splits", shape)
    splits = party.candidates(_growth(context).bins).splits
    return np.vstack([splits, [-1, 0]])[chosen]
