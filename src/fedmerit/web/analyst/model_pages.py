"""Using a finished run's model: its files, and its predictions for a new file."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import polars as pl
from flask import abort, g, request
from werkzeug import Response

from fedmerit.core.errors import InputError
from fedmerit.core.files import csv_bytes
from fedmerit.data.reading.table import read_table
from fedmerit.models.stored import MODEL, SCHEMA
from fedmerit.runs.commands.export import INSTEAD, SUFFIXES, export_model
from fedmerit.runs.commands.predict import predict_table, reading_dialect
from fedmerit.runs.harmful.results import FOLDER
from fedmerit.runs.ledger.sealed import ModelFiles, open_model, open_sealed
from fedmerit.web.analyst import fields
from fedmerit.web.analyst.context import finished_pages, go, page
from fedmerit.web.analyst.drafts import Draft, nested
from fedmerit.web.analyst.editing import Edit
from fedmerit.web.analyst.fields import OF_A_SITE, SCORING
from fedmerit.web.analyst.inspection import or_problem
from fedmerit.web.analyst.studies import NamedPath
from fedmerit.web.serving import archive, document

pages = finished_pages("model")
_FORMATS = {
    "csv": "A scorecard for a spreadsheet",
    "xgboost": "For XGBoost",
    "onnx": "ONNX, for most other programs",
}


@dataclass(frozen=True)
class Scored:
    columns: list[str] = field(default_factory=list)
    predictions: pl.DataFrame | None = None
    doubts: list[str] = field(default_factory=list)
    problem: str | None = None


@pages.get("/model")
def use() -> str:
    draft, run = g.study.draft(), open_sealed(g.study.run)
    model, exports, refusals = open_model(g.study.run), {}, []
    for form, title in _FORMATS.items():
        try:
            exports[form] = title, _exported(model, draft, form)[1]
        except InputError as error:
            refusals.append(str(error).removesuffix(INSTEAD))
    # Every model that can be exported at all has the last format.
    refusal = "" if exports else refusals[-1]
    return page(
        "model.html",
        sites={"": "None of them"} | {site: site for site in run.plan.sites},
        here=(*SCORING, *OF_A_SITE),
        results=run.results(),
        exports=exports,
        refusal=refusal,
        scored=_scored(draft),
    )


@pages.post("/model")
def score() -> Response:
    edit = Edit(fields.read(request.form, (*SCORING, *OF_A_SITE)))
    with g.study.noting() as draft:
        draft.scoring = nested(draft.scoring | edit.changes(draft.scoring))
        if given := request.files.get("files"):
            draft.scored = g.study.store(given.stream, given.filename or "", "")
        elif "remove" in request.form:
            draft.scored = None
    return edit.answer(lambda: go(".use", _anchor="scored"))


@pages.get("/predictions.csv")
def predictions() -> Response:
    scored = _scored(g.study.draft())
    if scored is None or scored.predictions is None:
        abort(404)
    content = csv_bytes(scored.predictions.columns, scored.predictions.iter_rows())
    return document(content, "predictions.csv", download=True)


@pages.get("/model.zip")
def files() -> Response:
    run, folder = open_sealed(g.study.run), f"{FOLDER}/" if "all" in request.args else ""
    if folder + MODEL not in run.seal.files:
        abort(404)
    found = {name: run.read(folder + name) for name in (MODEL, SCHEMA)}
    return archive(found, f"{folder.rstrip('/') or 'model'}.zip")


@pages.get("/export/<form>")
def export(form: str) -> Response:
    if form not in _FORMATS:
        abort(404)
    content, _ = _exported(open_model(g.study.run), g.study.draft(), form)
    return document(content, f"model{SUFFIXES[form]}", download=True)


def _exported(model: ModelFiles, draft: Draft, form: str) -> tuple[bytes, list[str]]:
    site, horizon = map(draft.scoring.get, ("site", "horizon"))
    return export_model(model, form, site, horizon)


def _scored(draft: Draft) -> Scored | None:
    if draft.scored is None:
        return None
    return _predicted(g.study.run, g.study.source(draft.scored), json.dumps(draft.scoring))


# Neither a run's model nor a stored file ever changes.
@lru_cache(maxsize=2)
def _predicted(run: Path, source: NamedPath, settings: str) -> Scored:
    model, reading = open_model(run), json.loads(settings)
    site, id_column, horizon = (reading.pop(name, None) for name in SCORING)

    def names() -> list[str]:
        table = read_table(source, reading_dialect(model.usage, reading, site))
        return [column.name for column in table.columns.values()]

    columns = or_problem(names, lambda _: [])
    return or_problem(
        lambda: Scored(
            columns, *predict_table(model, source, reading, None, site, horizon, id_column)
        ),
        lambda problem: Scored(columns, problem=problem),
    )
