"""Scoring the split models: parties embed whole sets of rows, and the label holder tells only the scores.

Predicting with a finished vertical model. The ids and the predictions stay with the label holder.
"""

from collections.abc import Callable
from functools import reduce
from pathlib import Path

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import csv_bytes, write_atomically
from fedmerit.core.randomness import stream
from fedmerit.data.encoding import encode
from fedmerit.data.persons import read_ids
from fedmerit.data.reading.table import Table
from fedmerit.data.scoring.tasks import TASKS, Metric
from fedmerit.fairness import counting
from fedmerit.federation.site.sampling import group_errors
from fedmerit.vertical import split_network, split_trees
from fedmerit.vertical.messages import Predicting
from fedmerit.vertical.party.alignment import Arrays, Mailbox, rows_of, unpack_ids
from fedmerit.vertical.party.party import PartyContext
from fedmerit.vertical.split_trees import party_part


def send_embeddings(context: PartyContext) -> None:
    """For the vertical measures, also the embeddings of the last round and of the median row."""
    party, arrays, state = context.party, context.request.arrays, context.state
    part = context.request.rows
    embeddings = {"now": context.embed(slice(None), part)}
    if "verfedsv" in arrays:
        embeddings["before"] = party.inputs[part] @ state["previous"][0]
        state["previous"] = state["first"][:1]
        context.save()
    if "group-shapley" in arrays:
        embeddings["typical"] = _typical_row(context) @ state["first"][0]
    context.mailbox.write("embeddings to score", [party.roles.label_holder], embeddings)


def score(context: PartyContext) -> Arrays:
    arrays, utility = context.request.arrays, context.request.utility or "loss"
    now = _embeddings(context, "validation")
    constant = np.array([not np.ptp(own[0], axis=0).any() for own in now.values()], float)
    clear = scores_of(context, _outputs(context, now), constant)
    first = np.array([own[0] for own in now.values()])
    if "verfedsv" in arrays:
        mixed = _mixed_outputs(
            context, arrays["verfedsv"], first, _references(context, "before", first.shape[1:])
        )
        clear["verfedsv"] = _scores(context, utility, mixed)
    if "group-shapley" in arrays:
        typical = _references(context, "typical", first.shape[2:])[:, None]
        mixed = _mixed_outputs(context, arrays["group-shapley"], first, typical)
        clear["group-shapley"] = np.abs(np.tensordot(arrays["weights"], mixed, 1)).mean(axis=(1, 2))
    return clear


def scores_of(context: PartyContext, outputs: np.ndarray, constant: np.ndarray) -> Arrays:
    """From each coalition's held-out outputs. `constant` marks the parties that tell no one apart."""
    party, task = context.party, TASKS[context.party.schema.target.task]
    targets, utility = party.rows["validation"].targets, context.request.utility or "loss"
    return {
        **{f"metric {m}": task.score(m, outputs[:1], targets) for m in party.metrics},
        "retraining": _scores(context, utility, np.concatenate([party.baseline_outputs, outputs])),
        "constant": constant,
        "correlations": _correlations(outputs, context.request.coalitions),
    }


def _network_outputs(context: PartyContext, part: str) -> np.ndarray:
    return _outputs(context, _embeddings(context, part))


def count(
    context: PartyContext, outputs_of: Callable[[PartyContext, str], np.ndarray] = _network_outputs
) -> Arrays:
    if (request := context.request.count) is None:
        raise context.mailbox.malformed(context.party.name)
    outputs = outputs_of(context, request.rows)
    # The request's "models" are places among the coalitions.
    rows, schema = context.party.rows[request.rows], context.party.schema
    if request.half is not None:
        rows, outputs = (
            rows.take(np.arange(request.half, len(rows), 2)),
            outputs[:, request.half :: 2],
        )
    return {"sums": counting.count(request, rows, schema, lambda places: outputs[places])}


def _embeddings(context: PartyContext, part: str) -> Arrays:
    shape = len(context.party.rows[part]), context.state["first"].shape[2]
    return {
        party: context.mailbox.array(
            "embeddings to score", party, "now", (len(context.coalitions_of(party)), *shape)
        )
        for party in context.party.roles.parties
    }


def _references(context: PartyContext, name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.array(
        [
            context.mailbox.array("embeddings to score", party, name, shape)
            for party in context.party.roles.parties
        ]
    )


def _outputs(context: PartyContext, embeddings: Arrays) -> np.ndarray:
    summed: np.ndarray = np.zeros(
        (len(context.request.coalitions), *embeddings[context.party.name].shape[1:]),
        context.party.precision,
    )
    for party, own in embeddings.items():
        summed[context.coalitions_of(party)] += own
    return context.require_finite(
        split_network.top_outputs(context.party.setup.model, context.state, summed), 1e6
    )


def _mixed_outputs(
    context: PartyContext, masks: np.ndarray, members: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """The whole federation's outputs, with one embedding for a mask's members and another for the rest."""
    top = {name: array[:1] for name, array in context.state.items()}
    sums = (np.where(mask[:, None, None], members, others).sum(axis=0) for mask in masks)
    return np.concatenate(
        [split_network.top_outputs(context.party.setup.model, top, one[None]) for one in sums]
    )


def _scores(context: PartyContext, utility: Metric, outputs: np.ndarray) -> np.ndarray:
    """For each model, its score and then each group's part in that score's error."""
    party, task = context.party, context.party.schema.target.task
    targets = party.rows["validation"].targets
    columns = [TASKS[task].score(utility, outputs, targets)]
    if party.groups:
        groups = stream(party.setup.model.seed, "groups").permutation(len(targets)) % party.groups
        columns.append(group_errors(utility, task, outputs, targets, groups))
    return np.column_stack(columns).astype(float)


def _correlations(outputs: np.ndarray, coalitions: np.ndarray) -> np.ndarray:
    """The correlation of each two parties' models alone; zero if either is constant or was not trained."""
    alone = np.zeros((coalitions.shape[1], outputs[0].size))
    for own, mask in zip(outputs, coalitions, strict=True):
        if mask.sum() == 1 and np.ptp(own, axis=0).any():
            centred = (own - own.mean(axis=0, dtype=float)).ravel()
            alone[mask.argmax()] = centred / np.linalg.norm(centred)
    return alone @ alone.T


def _typical_row(context: PartyContext) -> np.ndarray:
    """Each number's median, and each column's commonest category."""
    inputs, schema = context.party.inputs["training"], context.party.schema
    numbers = inputs[:, : schema.numeric_inputs]
    typical = [np.median(numbers if isinstance(numbers, np.ndarray) else numbers.toarray(), axis=0)]
    for codes, feature in zip(
        context.party.rows["training"].codes.T, schema.categories, strict=True
    ):
        typical.append(np.arange(feature.codes) == np.bincount(codes).argmax())
    return np.concatenate(typical)


PREDICTIONS = "predictions"


def predict(
    name: str, table: Table, request: Predicting, mailbox: Mailbox, folder: Path | None
) -> Arrays:
    holder, schema = request.roles.label_holder, request.agreed
    common = unpack_ids(mailbox.read("common", holder))
    table = rows_of(table, read_ids(table, request.id, request.as_numbers), common)
    if request.operation == "send_part":
        for feature in schema.features:
            table.require(feature.name, "the model")
        rows = encode(table, schema, labelled=False)
        part = party_part(request.model, schema, rows, request.weights["own"])
        mailbox.write("parts", [holder], {"values": part})
        return {}
    if name != holder or folder is None:
        raise RunError(
            f"Site {quoted(name)} is no real site with the label, and keeps no predictions."
        )
    shape = mailbox.read("parts")["values"].shape
    parts = (mailbox.array("parts", party, "values", shape) for party in request.roles.parties)
    outputs = split_trees.combined(request.model, request.weights, reduce(np.add, parts))
    columns, ids = (
        TASKS[schema.target.task].predictions(outputs, schema.target),
        table.require(request.id, "--id"),
    )
    lines = zip(
        ids.cells.gather(ids.codes), *(own.tolist() for own in columns.values()), strict=True
    )
    (folder / PREDICTIONS).mkdir(exist_ok=True)
    number = 1 + max(
        (int(p.stem) for p in (folder / PREDICTIONS).glob("*.csv") if p.stem.isdigit()), default=0
    )
    write_atomically(folder / PREDICTIONS / f"{number}.csv", csv_bytes(("id", *columns), lines))
    return {"file": np.array([number], float)}
