"""Applying a vertical model to new people: with the parties' files in one place, or at real sites."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import ContentError, InputError, listed, quoted
from fedmerit.data.encoding import encode
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.identities import id_style, read_ids
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.recoding import harmonised
from fedmerit.models.stored import VerticalSchema
from fedmerit.models.survival import predictions
from fedmerit.runs.commands.new_tables import table_warnings
from fedmerit.runs.commands.predict import reading_dialect, with_ids
from fedmerit.runs.connect import Scope, connect
from fedmerit.runs.inputs import gather, name_sites
from fedmerit.runs.ledger.sealed import ModelFiles
from fedmerit.vertical.queries import PREDICTIONS, Predict, combined, party_part
from fedmerit.vertical.setup import Parties, describe, require_one_style


def predict_vertical(
    files: ModelFiles, sources: Any, options: Mapping[str, Any], id_column: str | None = None
) -> tuple[pl.DataFrame, list[str]]:
    """A row for each of the first file's. It is empty if another file lacks that person."""
    named = name_sites(sources)
    whole = read_parties(files, named, options, every_row=True)
    try:
        outputs, known, doubts = vertical_outputs(files, whole)
    except ContentError:
        # Last rows that look like totals and cannot be read are no people.
        outputs, known, doubts = vertical_outputs(files, read_parties(files, named, options))
    stored, (first, table) = _stored(files), next(iter(whole.items()))
    found = predictions(outputs, stored.target).select(pl.when(pl.Series(known)).then(pl.all()))
    found = pl.concat([found, found.clear(len(table) - len(found))])
    column = table.require(_id_column(stored, first, table), "--id")
    found = with_ids(found, table, id_column, named[first])
    if "id" not in found.columns:
        found = found.with_columns(id=column.cells.gather(column.codes))
    return found, doubts


def read_parties(
    files: ModelFiles, named: Mapping[str, Any], options: Mapping[str, Any], every_row: bool = False
) -> dict[str, Table]:
    tables = {}
    for name, source in named.items():
        dialect, ids = reading_dialect(files.usage, options, name), _stored(files).id_column(name)
        table = read_table(source, dialect, expected=[ids], every_row=every_row)
        tables[name] = harmonised(table, dialect, is_strict=False)[0]
    return tables


def vertical_outputs(
    files: ModelFiles, tables: Mapping[str, Table]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The outputs for the first table's rows, which of them every table has, and warnings."""
    stored, first = _stored(files), next(iter(tables))
    ids = {
        name: read_ids(table, _id_column(stored, name, table), stored.as_numbers, name != first)
        for name, table in tables.items()
    }
    if files.usage.id_match is None:
        require_one_style(stored.id, {name: id_style(own) for name, own in ids.items()})
    parts, known, doubts = [], np.ones(len(ids[first]), bool), list(files.doubts)
    for party, name in _files_of_parties(stored, tables).items():
        table, order = tables[name], np.arange(len(known))
        schema = stored.parties[party].model_copy(update={"groupings": ()})
        if name != first:
            places = {key: place for place, key in enumerate(ids[name])}
            order = np.array([places.get(key, -1) for key in ids[first]])
        rows, index = encode(table, schema, labelled=False), list(stored.parties).index(party)
        parts.append(party_part(stored.model, schema, rows, files.tensors[f"party.{index}"])[order])
        known &= order >= 0
        doubts += [f"{table.where}: {doubt}" for doubt in table_warnings(table, schema, rows)]
    if not known.any():
        raise InputError(
            f"No id in column {quoted(stored.id)} is in every file. Check how the ids are written."
        )
    if not known.all():
        doubts.append(f"{(~known).sum():,} people are not in every file, and get no prediction.")
    return combined(stored.model, files.tensors, parts), known, doubts


def _stored(files: ModelFiles) -> VerticalSchema:
    if not isinstance(files.stored, VerticalSchema):
        raise InputError(
            "Only a vertical model needs several sites to predict. Give a file, and leave out --kit."
        )
    return files.stored


def _id_column(stored: VerticalSchema, name: str, table: Table) -> str:
    """A file need not be named after its party, so any party's name for the column will do."""
    names = (stored.id_column(name), stored.id, *stored.other_ids.values())
    return next((own for own in names if name_key(own) in table.columns), names[0])


def _files_of_parties(stored: VerticalSchema, tables: Mapping[str, Table]) -> dict[str, str]:
    """A file belongs to the party of its name, or else to the one whose columns only it has."""
    keys = {p: {f.key for f in own.features} for p, own in stored.parties.items() if own.features}
    files = {party: party for party in keys if party in tables}
    while unsettled := [party for party in keys if party not in files]:
        fitting = {}
        for party in unsettled:
            # One joined file can serve several parties, unless they use the same name for a column.
            taken = {name for other, name in files.items() if keys[party] & keys[other]}
            complete = (name for name, own in tables.items() if keys[party] <= own.columns.keys())
            fitting[party] = [name for name in complete if name not in taken]
        party = min(fitting, key=lambda party: (len(fitting[party]) != 1, -len(keys[party])))
        if len(fitting[party]) != 1:
            raise InputError(
                f"{'Several files have' if fitting[party] else 'No file is left that has'} the columns of "
                f"{quoted(party)}. Give a file for each of {listed(keys)}, named after its party."
            )
        files[party] = fitting[party][0]
    for party, name in files.items():
        for feature in stored.parties[party].features:
            tables[name].require(feature.name, f"the model of {quoted(party)}")
    return files


def predict_at_sites(files: ModelFiles, options: Mapping[str, Any]) -> pl.DataFrame:
    """One row: the label holder, how many people got a prediction, and the file in its kit."""
    stored = _stored(files)
    roles, holder = stored.roles, stored.roles.label_holder
    names = dict.fromkeys(f.name for own in stored.parties.values() for f in own.features)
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
    with connect(inputs, scope=Scope("predict", inputs=tuple(names))) as federation:
        if absent := set(roles.parties) - set(federation.sites):
            raise InputError(f"The model needs every party, and lacks {listed(sorted(absent))}.")
        matched = Parties(federation, inputs.study, describe(federation, inputs.study), holder)
        requests = {
            party: Predict(
                operation="send_part",
                roles=matched.roles,
                id=stored.id_column(party),
                as_numbers=stored.as_numbers,
                agreed=schema.model_copy(update={"groupings": ()}),
                model=stored.model,
                weights={"own": files.tensors[f"party.{index}"]},
            )
            for index, (party, schema) in enumerate(stored.parties.items())
        }
        matched.router.ask_each(requests, "common")
        top = {name: own for name, own in files.tensors.items() if not name.startswith("party.")}
        request = requests[holder].to("combine", weights=top)
        reply = matched.router.ask_holder(request, "common", "parts")
    file = f"{PREDICTIONS}/{reply.numbers('file', 1)[0]:.0f}.csv"
    return pl.DataFrame({"site": [holder], "people": [matched.people], "file": [file]})
