"""Applying a vertical run's model to the parties' new files, once they are in one place.

Applying a vertical model at real sites, each to its own file of new people.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import ContentError, InputError, listed, quoted
from fedmerit.data.encoding import encode
from fedmerit.data.persons import id_style, read_ids
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.spelling import name_key
from fedmerit.models.stored import VerticalSchema
from fedmerit.models.survival import predictions
from fedmerit.runs.commands.predict import reading_dialect, table_warnings, with_ids
from fedmerit.runs.connect import Scope, connect
from fedmerit.runs.inputs import gather, name_sites
from fedmerit.runs.ledger.model_files import ModelFiles
from fedmerit.vertical import columns, setup, split_trees
from fedmerit.vertical.party.evaluation import PREDICTIONS
from fedmerit.vertical.queries import Predict
from fedmerit.vertical.setup import require_one_style
from fedmerit.vertical.split_trees import party_part


def predict_vertical(
    files: ModelFiles, sources: Any, options: Mapping[str, Any], id_column: str | None = None
) -> tuple[pl.DataFrame, list[str]]:
    """A row for each of the first file's. It is empty if another file lacks that person."""
    named = name_sites(sources)
    tables = whole = read_parties(files, named, options, every_row=True)
    try:
        outputs, known, doubts = vertical_outputs(files, tables)
    except ContentError:
        # Last rows that look like totals and cannot be read are no people.
        tables = read_parties(files, named, options)
        outputs, known, doubts = vertical_outputs(files, tables)
    stored_schema = files.stored
    assert isinstance(stored_schema, VerticalSchema)
    first, table = next(iter(whole.items()))
    found = predictions(outputs, stored_schema.target).select(
        pl.when(pl.Series(known)).then(pl.all())
    )
    found = pl.concat([found, found.clear(len(table) - len(found))])
    column = table.require(_id_column(stored_schema, first, table), "--id")
    found = with_ids(found, table, id_column, named[first])
    if "id" not in found.columns:
        found = found.with_columns(id=column.cells.gather(column.codes))
    return found, doubts


def read_parties(
    files: ModelFiles, named: Mapping[str, Any], options: Mapping[str, Any], every_row: bool = False
) -> dict[str, Table]:
    stored_schema = files.stored
    assert isinstance(stored_schema, VerticalSchema)
    return {
        name: read_table(
            source,
            reading_dialect(files.usage, options, name),
            expected=[stored_schema.id_column(name)],
            every_row=every_row,
        )
        for name, source in named.items()
    }


def vertical_outputs(
    files: ModelFiles, tables: Mapping[str, Table]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The outputs for the first table's rows, which of them every table has, and warnings."""
    stored_schema = files.stored
    assert isinstance(stored_schema, VerticalSchema)
    tensors, spec = files.tensors, stored_schema.model
    first = next(iter(tables))
    id_columns = {name: _id_column(stored_schema, name, table) for name, table in tables.items()}
    ids = {
        name: read_ids(t, id_columns[name], stored_schema.as_numbers, name != first)
        for name, t in tables.items()
    }
    if files.usage.id_match is None:
        require_one_style(stored_schema.id, {name: id_style(own) for name, own in ids.items()})
    parts, known, doubts = [], np.ones(len(ids[first]), bool), list(files.doubts)
    for party, name in _files_of_parties(stored_schema, tables).items():
        schema = stored_schema.parties[party].model_copy(update={"groupings": ()})
        rows, places = (
            encode(tables[name], schema, labelled=False),
            {key: i for i, key in enumerate(ids[name])},
        )
        order = (
            np.arange(len(rows))
            if name == first
            else np.array([places.get(key, -1) for key in ids[first]])
        )
        weights = tensors[f"party.{list(stored_schema.parties).index(party)}"]
        parts.append(party_part(spec, schema, rows, weights)[order])
        known &= order >= 0
        doubts += [
            f"{tables[name].where}: {doubt}" for doubt in table_warnings(tables[name], schema, rows)
        ]
    if not known.any():
        raise InputError(
            f"No id in column {quoted(stored_schema.id)} is in every file. Check how the ids are written."
        )
    if not known.all():
        doubts.append(f"{(~known).sum():,} people are not in every file, and get no prediction.")
    return split_trees.combined(spec, tensors, reduce(np.add, parts)), known, doubts


def _id_column(stored_schema: VerticalSchema, name: str, table: Table) -> str:
    """A file need not be named after its party, so any party's name for the column will do."""
    names = (stored_schema.id_column(name), stored_schema.id, *stored_schema.other_ids.values())
    return next((own for own in names if name_key(own) in table.columns), names[0])


def _files_of_parties(stored_schema: VerticalSchema, tables: Mapping[str, Table]) -> dict[str, str]:
    """A file belongs to the party of its name, or else to the one whose columns only it has."""
    keys = {
        party: {f.key for f in s.features}
        for party, s in stored_schema.parties.items()
        if s.features
    }
    files = {party: party for party in keys if party in tables}
    while unsettled := [party for party in keys if party not in files]:
        # One joined file can serve several parties, unless they use the same name for a column.
        fitting = {
            party: [
                name
                for name, table in tables.items()
                if keys[party] <= table.columns.keys()
                and not any(
                    keys[party] & keys[other] for other, taken in files.items() if taken == name
                )
            ]
            for party in unsettled
        }
        party = min(fitting, key=lambda party: (len(fitting[party]) != 1, -len(keys[party])))
        if len(fitting[party]) != 1:
            raise InputError(
                f"{'Several files have' if fitting[party] else 'No file is left that has'} the columns of "
                f"{quoted(party)}. Give a file for each of {listed(keys)}, named after its party."
            )
        files[party] = fitting[party][0]
    for party, name in files.items():
        for feature in stored_schema.parties[party].features:
            tables[name].require(feature.name, f"the model of {quoted(party)}")
    return files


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
