"""From a site's table to the rows that a study uses."""

from dataclasses import replace

import numpy as np

from fedmerit.core.errors import InputError, listed
from fedmerit.data.encoding import Rows, encode
from fedmerit.data.table import Table
from fedmerit.models import features
from fedmerit.models.interface import Model
from fedmerit.protocol.setup import Preparation


def usable_rows(site: str, table: Table, request: Preparation, model: Model) -> tuple[Rows, int]:
    """The encoded rows, and how many of the table's have a missing input."""
    schema = request.agreed
    rows = replace(encode(table, schema, dtype=model.dtype), site=site)
    if problem := model.label_problem(rows.targets):
        table.refuse(table.require(schema.target.name, "--label"), *problem)
    missing = features.missing_inputs(rows, schema)
    complete = missing.sum(axis=1) == 0
    if request.complete_cases and not complete.any():
        counts = missing.sum(axis=0)
        worst = [schema.features[i].name for i in np.argsort(-counts, stable=True) if counts[i]]
        raise InputError(
            f"{table.where}: no row is complete, so --complete-cases leaves nothing. The columns most "
            f"often missing are {listed(worst, 3)}. Give them to --drop, or remove --complete-cases."
        )
    return rows.take(complete) if request.complete_cases else rows, int((~complete).sum())
