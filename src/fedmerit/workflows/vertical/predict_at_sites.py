"""Applying a vertical model at real sites, each to its own file of new people."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError, listed
from fedmerit.holdings.party.prediction import PREDICTIONS
from fedmerit.ledger.model_files import ModelFiles
from fedmerit.ledger.vertical_schema import VerticalSchema
from fedmerit.queries import Predict
from fedmerit.workflows.connect import connect
from fedmerit.workflows.inputs import gather
from fedmerit.workflows.study_plan import Scope
from fedmerit.workflows.vertical import columns, setup


def predict_at_sites(files: ModelFiles, options: Mapping[str, Any]) -> pl.DataFrame:
    """One row: the label holder, how many people got a prediction, and the file in its kit."""
    stored = files.stored
    if not isinstance(stored, VerticalSchema):
        raise InputError(
            "Only a vertical model needs several sites to predict. Give a file, and leave out --kit."
        )
    roles, scope = stored.roles, Scope("predict", inputs=_input_names(stored))
    reading = files.usage.model_dump(include={"missing", "not_missing", "century", "id_match"})
    given = {name: value for name, value in reading.items() if value} | {
        "engine": "flare",
        "sites": roles.parties,
        "vertical": True,
        "protocol": roles.protocol,
        "model": stored.model.name,
        "label": stored.target.name,
        "id": [f"{party}={stored.id_column(party)}" for party in roles.parties],
    }
    inputs = gather(None, given | dict(options), trains=False)
    with connect(inputs, scope=scope) as federation:
        if absent := set(roles.parties) - set(federation.sites):
            raise InputError(f"The model needs every party, and lacks {listed(sorted(absent))}.")
        profiles = columns.describe(federation, inputs.study)
        matched = setup.match_ids(federation, inputs.study, profiles, roles.label_holder)
        top = {n: array for n, array in files.tensors.items() if not n.startswith("party.")}

        def request(party: str, operation: Any, weights: dict[str, np.ndarray]) -> Predict:
            return Predict(
                operation=operation,
                roles=matched.router.roles,
                id=stored.id_column(party),
                as_numbers=stored.as_numbers,
                agreed=stored.parties[party].model_copy(update={"groupings": ()}),
                model=stored.model,
                weights=weights,
            )

        matched.router.call(
            {
                party: (
                    request(party, "send_part", {"own": files.tensors[f"party.{i}"]}),
                    ["common"],
                )
                for i, party in enumerate(stored.parties)
            }
        )
        holder = roles.label_holder
        reply = matched.router.call(
            {holder: (request(holder, "combine", top), ["common", "parts"])}
        )
    file = f"{PREDICTIONS}/{reply[holder].numbers('file', 1)[0]:.0f}.csv"
    return pl.DataFrame({"site": [holder], "people": [matched.people], "file": [file]})


def _input_names(stored: VerticalSchema) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f.name for own in stored.parties.values() for f in own.features))
