"""Predicting with a finished vertical model. The ids and the predictions stay with the label holder."""

from functools import reduce
from pathlib import Path

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import csv_bytes, write_atomically
from fedmerit.data.encoding import encode
from fedmerit.data.identifiers import read_ids
from fedmerit.data.table import Table
from fedmerit.holdings.party.alignment import rows_of, unpack_ids
from fedmerit.holdings.party.mailbox import Arrays, Mailbox
from fedmerit.models import split_prediction
from fedmerit.models.tasks import TASKS
from fedmerit.protocol.vertical import Predicting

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
        part = split_prediction.party_part(request.model, schema, rows, request.weights["own"])
        mailbox.write("parts", [holder], {"values": part})
        return {}
    if name != holder or folder is None:
        raise RunError(
            f"Site {quoted(name)} is no real site with the label, and keeps no predictions."
        )
    shape = mailbox.read("parts")["values"].shape
    parts = (mailbox.array("parts", party, "values", shape) for party in request.roles.parties)
    outputs = split_prediction.combined(request.model, request.weights, reduce(np.add, parts))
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
