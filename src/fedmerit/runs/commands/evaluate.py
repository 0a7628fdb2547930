"""Judging a stored model on new labelled rows, beside the figures of its run.

`evaluation.json` has:

- `metrics`: by metric, its `value`, `low`, `high` and `chance`. They are `auroc`, `loss`, `accuracy` and
  `brier`; or `r2`, `loss`, `mae` and `rmse`; or `concordance`. `model` has the values alone. Intervals
  come from each row's or person's influence, which for the AUROC is DeLong's method.
- `calibration`, `thresholds` and `warnings`; and `sites`, if the file has the site column.
- `run`: the run's own figures. A run averages its sites' scores, whereas `metrics` pools the rows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.files import json_bytes, write_files
from fedmerit.core.registry import load
from fedmerit.data.agreeing.summarising import labelled_rows
from fedmerit.data.encoding import Rows, encode_labels
from fedmerit.data.follow_up import timed_rows, with_times
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.identities import with_persons
from fedmerit.data.reading.table import Table
from fedmerit.data.schema import Target
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.data.settings import time_columns
from fedmerit.data.treatment import Treatment
from fedmerit.models.family import Factory
from fedmerit.models.stored import StoredSchema
from fedmerit.models.survival import require_survival
from fedmerit.runs.commands.predict import Predictor, one_table, require_reading_options
from fedmerit.runs.inputs import name_sites
from fedmerit.runs.ledger.manifest import MANIFEST, read_manifest
from fedmerit.runs.ledger.sealed import REPORT, ModelFiles
from fedmerit.runs.registry import VERTICAL_PREDICTION
from fedmerit.validation import statistics
from fedmerit.validation.new_rows import hazard_slope, risk_calibration, scores
from fedmerit.validation.results import (
    RATES,
    calibration_faults,
    calibration_figures,
    threshold_lines,
)

EVALUATION = "evaluation.json"
# The usual least number of cases, and of others, for an external validation.
_ENOUGH = 100
_MOST_SITES = 200


@dataclass(frozen=True)
class _Judged:
    """The labelled rows with the model's outputs. `risks` are a survival model's, by the `horizon`."""

    table: Table
    rows: Rows
    outputs: np.ndarray
    left_out: int
    doubts: list[str]
    site_column: str | None = None
    risks: np.ndarray | None = None
    horizon: float | None = None


def evaluate_model(
    files: ModelFiles,
    run: Mapping[str, Any] | None,
    folder: Path | None,
    source: Any,
    options: Mapping[str, Any],
    own_model: str | Factory | None,
    site: str | None,
    horizon: float | None,
) -> dict[str, Any]:
    """`run` is the run's results, where they are at hand."""
    require_reading_options("evaluate", options)
    require_survival(target := files.target, horizon)
    if horizon is None and run is not None and site is None:
        horizon = run.get("calibration", {}).get("time")
    if isinstance(files.stored, StoredSchema):
        judged = _horizontal(Predictor(files, own_model, site, horizon), one_table(source), options)
    else:
        judged = _vertical(files, source, options)
    rows, (names, sites) = judged.rows, _sites(judged)
    metrics = scores(judged.outputs, rows, target)
    main = TASKS[target.task].metrics[0]
    found: dict[str, Any] = {
        "task": target.task,
        "label": target.name,
        "classes": [group.name for group in target.classes],
        "file": judged.table.file,
        "sha256": judged.table.sha256,
        "rows": len(rows),
        "rows_left_out": judged.left_out,
        "people": rows.people,
        "model": {"name": files.stored.model.name}
        | {n: own["value"] for n, own in metrics.items()},
        "metrics": metrics,
    }
    if target.task == "binary":
        found["model"]["threshold"] = target.threshold or 0.5
    found |= _calibration(judged, target, sites)
    if 1 < len(names) <= _MOST_SITES:
        found["sites"] = {
            name: _of_site(judged, np.flatnonzero(sites == place), target, main)
            for place, name in enumerate(names)
        }
    if run is not None:
        found["run"] = _of_run(run, target)
    return found | {"warnings": [*_cautions(found, judged, files, folder, main), *judged.doubts]}


def write_evaluation(found: Mapping[str, Any], out: Path) -> None:
    from fedmerit.runs.report.evaluation import render_evaluation

    write_files(out, {EVALUATION: json_bytes(found), REPORT: render_evaluation(found)})


def _horizontal(predictor: Predictor, source: Any, options: Mapping[str, Any]) -> _Judged:
    whole, target = predictor.read(source, options), predictor.schema.target
    table = _labelled(whole, target, predictor.files)
    applied = predictor.apply(table, labelled=True)
    left_out, column = len(whole) - len(table), predictor.site_column
    judged = _Judged(table, applied.rows, applied.outputs, left_out, applied.doubts, column)
    if target.time is None:
        return judged
    # A mitigation moves a survival model's decisions, not its risks.
    judged, horizon = replace(judged, outputs=applied.own), predictor.horizon
    if target.time.entry:
        return replace(
            judged, doubts=[*judged.doubts, "Risks are not checked where rows enter late."]
        )
    if (horizon := target.time.horizon if horizon is None else horizon) is None:
        hint = "Give --horizon to compare the predicted risk by a time with the observed one."
        return replace(judged, doubts=[*judged.doubts, hint])
    predictions, doubts = predictor.predictions(applied)
    return replace(judged, risks=predictions["score"].to_numpy(), horizon=horizon, doubts=doubts)


def _vertical(files: ModelFiles, sources: Any, options: Mapping[str, Any]) -> _Judged:
    vertical, target = load(VERTICAL_PREDICTION), files.target
    tables = vertical.read_parties(files, name_sites(sources), options)
    holder = next((n for n, own in tables.items() if target.key in own.columns), next(iter(tables)))
    whole = tables.pop(holder)
    table = _labelled(whole, target, files)
    outputs, known, doubts = vertical.vertical_outputs(files, {holder: table, **tables})
    table = table.take(np.flatnonzero(known))
    no_inputs = np.zeros((len(table), 0))
    rows = Rows(no_inputs, no_inputs, encode_labels(table, target).astype(float))
    return _Judged(table, rows, outputs[known], len(whole) - len(table), doubts)


def _labelled(table: Table, target: Target, files: ModelFiles) -> Table:
    outcome = [target.name]
    if (time := target.time) is not None:
        outcome += [time.name] if time.key in table.columns else time_columns(time.name)
    if absent := [name for name in outcome if name_key(name) not in table.columns]:
        raise InputError(
            f"{table.where}: a model is judged against known outcomes, and there is no column "
            f"{listed(absent)}. Add it, or use `fedmerit predict`."
        )
    table = labelled_rows(table, target.name)
    if time is not None:
        table = timed_rows(
            with_times(table, time.name, time.start, time.entry), time.name, time.entry
        )
    person = files.usage.person
    return with_persons(table, person) if person and name_key(person) in table.columns else table


def _sites(judged: _Judged) -> tuple[list[str], np.ndarray]:
    """The sites that the file names, and each row's place among them."""
    column = judged.table.columns.get(name_key(judged.site_column or ""))
    if column is None:
        return [], np.zeros(len(judged.rows), int)
    keys = np.array(column.keys)[column.codes]
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return column.cells.gather(column.codes[first]).to_list(), places


def _calibration(judged: _Judged, target: Target, sites: np.ndarray) -> dict[str, Any]:
    rows = judged.rows
    if target.time is not None:
        found: dict[str, Any] = hazard_slope(judged.outputs, rows, target, sites)
        if judged.risks is not None and judged.horizon is not None:
            found |= risk_calibration(judged.risks, rows, judged.horizon)
        return {"calibration": found}
    pairs = statistics.pairs(judged.outputs, rows, target)
    record = statistics.calibration(pairs.sums, statistics.bin_sums(pairs, target, 1), target)
    found = {"calibration": calibration_figures(record, target.task)}
    if target.task == "binary":
        found["thresholds"] = [_with_intervals(line, rows) for line in threshold_lines(record)]
    return found


def _with_intervals(line: dict[str, Any], rows: Rows) -> dict[str, Any]:
    """Wilson's assume that rows are independent, so a person's several rows get none."""
    line.pop("rows_uncertain")
    for name, (right, wrong) in RATES.items():
        whole = line[right] + line[wrong] if rows.people in (None, len(rows)) else 0
        ends = statistics.wilson(line[right], whole) if whole else (None, None)
        line[f"{name}_low"], line[f"{name}_high"] = ends
    return line


def _of_site(judged: _Judged, places: np.ndarray, target: Target, main: str) -> dict[str, Any]:
    metrics = scores(judged.outputs[places], judged.rows.take(places), target)
    ends = {end: metrics.get(main, {}).get(end) for end in ("value", "low", "high")}
    return {"rows": len(places), "metric": main, **ends}


def _of_run(run: Mapping[str, Any], target: Target) -> dict[str, Any]:
    figures = run.get("calibration", {}).items()
    return {
        "model": {n: run["model"][n] for n in TASKS[target.task].metrics if n in run["model"]},
        "calibration": {name: own for name, own in figures if not isinstance(own, dict | list)},
        "validation": run["validation"],
        "refit": "refit" in run,
    }


def _cautions(
    found: Mapping[str, Any], judged: _Judged, files: ModelFiles, folder: Path | None, main: str
) -> Iterator[str]:
    target, own, rows = files.target, found["metrics"].get(main), judged.rows
    inputs = read_manifest(folder).inputs if folder and (folder / MANIFEST).is_file() else {}
    if any(site and file.sha256 == judged.table.sha256 for site, file in inputs.items()):
        yield "The model was trained on this very file. The scores are too good, and no external validation."
    if own is None:
        yield f"The outcomes vary too little to give the {main}."
    elif own["low"] is not None and own["low"] <= own["chance"]:
        yield f"On these rows the model is not clearly better than guessing, by its {main}."
    if target.classes:
        counts = np.bincount(rows.targets.astype(int), minlength=len(target.classes))
        place = 1 if target.time else int(np.argmin(counts))
        count, what = counts[place], f"rows have {quoted(target.classes[place].name)}"
    else:
        count, what = len(rows), "rows are judged"
    if count < _ENOUGH:
        yield f"Only {count:,} {what}. With under {_ENOUGH}, the figures and their intervals are rough."
    fit, unit = found["calibration"], 1.0 if target.classes else target.scale
    faults = calibration_faults(fit, target.task, unit)
    if "time" in fit and fit["mean_observed"] is None:
        yield f"No row is followed up to {fit['time']:g}, so the risk by then is not observed."
    elif "time" in fit and not (
        0.9 * fit["observed_low"] <= fit["mean_predicted"] <= 1.1 * fit["observed_high"]
    ):
        faults.append(
            f"its mean risk is {fit['mean_predicted']:.4g} where {fit['mean_observed']:.4g} is observed"
        )
    if faults:
        yield f"On these rows the model is miscalibrated: {', and '.join(faults)}."
    if target.task == "binary" and Treatment.from_tensors(files.tensors).thresholds is not None:
        yield "The mitigation shifts each group's scores on purpose, and holds at a score of 0.5 only."
    if judged.left_out:
        yield f"{judged.left_out:,} rows are left out, for lack of an outcome or of a prediction."
    if files.usage.person and rows.persons is None:
        yield f"The file lacks {quoted(files.usage.person)}, so each of its rows counts as a person."
