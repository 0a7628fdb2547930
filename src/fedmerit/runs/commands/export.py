"""Files for other programs: a run's exported model, written over nothing that someone needs.

A line of a scorecard has a `kind`, a `column`, a `value` and its `points`, or `points_CLASS` for each of
several classes. Add the `intercept`, and for each column the line that counts:

- `missing`, if the cell is empty or is that `value`.
- `level`, `yes` or `no`, if the cell is that, and otherwise `other`.
- `per unit` or `per day since 1970`, times the cell.
- `per unit of`, times the product that `value` computes. There, an empty cell takes the number in the
  line `in products, missing counts as`.

The line `score` gives the formula from that total to the score, and `predict above` the threshold. For
survival, the lines `baseline hazard` give the cumulative hazard by time.

In a spreadsheet, write a person's cell in column E beside each line of its column, and fill these down
from F2 and G2. The total is `SUMPRODUCT(D2:D999,G2:G999)`. They take no products, and one column of
points.

    =IF(OR(A2="level",A2="missing"),1*(E2&""=C2&""),IF(OR(A2="yes",A2="no"),1*(LEFT(E2)=LEFT(A2)),0))
    =IF(OR(A2="intercept",F2=1),1,IF(SUMPRODUCT((B$2:B$999=B2)*F$2:F$999)>0,0,
        IF(A2="other",1,IF(LEFT(A2,3)="per",E2,0))))
"""

import csv
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.core.runtime import require_extra
from fedmerit.data.changes import CHANGES
from fedmerit.data.harmonising import looks_like_identifier, name_key
from fedmerit.data.treatment import Treatment
from fedmerit.models.export.portable import Forest, Layers, Portable, scorecard_bytes
from fedmerit.models.export.xgboost_model import feature_names, xgboost_bytes
from fedmerit.models.registry import family_named
from fedmerit.models.stored import MODEL, SCHEMA, StoredSchema
from fedmerit.models.survival import PROBABILITY, baseline_hazard, stored_hazards
from fedmerit.runs.commands.predict import Predictor, reading_dialect
from fedmerit.runs.ledger.journal import LEDGER
from fedmerit.runs.ledger.manifest import MANIFEST
from fedmerit.runs.ledger.sealed import ModelFiles, open_sealed

SUFFIXES = {"onnx": ".onnx", "xgboost": ".json", "csv": ".csv"}
INSTEAD = "Use `fedmerit predict`, which needs only schema.json and model.safetensors."
_LONGEST_HEADER = 2**16


def format_for(out: Path, asked: str | None) -> str:
    implied = {suffix: name for name, suffix in SUFFIXES.items()}.get(out.suffix.lower())
    if (chosen := asked or implied) is None:
        raise InputError(f"Give --format: {listed(SUFFIXES)}.")
    if chosen not in SUFFIXES:
        raise InputError(
            f"--format {quoted(str(chosen))} is not known. {suggestion(str(chosen), SUFFIXES)}"
        )
    # XGBoost and spreadsheets choose their parser by the name.
    if implied not in (None, chosen) or out.suffix.lower() in (".ubj", ".xlsx", ".xls"):
        raise InputError(
            f"For --format {chosen}, give --out a name that ends in {SUFFIXES[chosen]}."
        )
    return chosen


def export_model(
    files: ModelFiles, form: str, site: str | None, horizon: float | None
) -> tuple[bytes, list[str]]:
    """The file's content, and warnings."""
    _require_exportable(files, site)
    predictor = Predictor(files, site=site, horizon=horizon)
    spec, schema, family = predictor.spec, predictor.schema, family_named(predictor.spec.name)
    body = family.portable(predictor.model, predictor.vector_at(site), predictor.stored, site)
    site_column = ""
    if isinstance(body, Layers) and body.first.sites:
        site_column = predictor.site_column or ""
        if not site_column:
            sites = listed(spec.sites)
            raise InputError(f"This model has an intercept for each site. Give --site: {sites}.")
    missing = reading_dialect(files.usage, {}, site).missing
    portable = Portable(spec.name, schema, body, missing, site_column).without_unused()
    plain = ["xgboost"] if isinstance(body, Forest) else [] if body.later else ["csv"]
    suitable = ["onnx", *plain]
    if form not in suitable:
        holds = "trees" if form == "xgboost" else "a sum of terms, as of a regression"
        raise InputError(
            f"--format {form} holds {holds}, and this model is {spec.name}. Choose {' or '.join(suitable)}."
        )
    doubts = [*files.doubts, *_doubts(portable, files, form), *predictor.model_doubts()]
    if follow_up := schema.target.time:
        horizon = follow_up.horizon if horizon is None else horizon
        hazards = stored_hazards(follow_up, files.tensors, site)
        # A scorecard can leave the choice of the time to its reader.
        if horizon is not None or form != "csv" or not hazards:
            hazard, more = baseline_hazard(follow_up, files.tensors, site, horizon)
            hazards[horizon or 0], doubts = hazard, doubts + more
        portable = replace(portable, hazards=dict(sorted(hazards.items())), horizon=horizon)
    if form != "onnx":
        return (xgboost_bytes if form == "xgboost" else scorecard_bytes)(portable), doubts
    require_extra("onnx", "--format onnx")
    from fedmerit.models.export.onnx_model import onnx_bytes

    return onnx_bytes(portable), doubts


def _require_exportable(files: ModelFiles, site: str | None) -> None:
    if not isinstance(files.stored, StoredSchema):
        raise InputError(
            "A vertical model cannot be exported: it joins several parties' tables by their ids. "
            + INSTEAD
        )
    if ":" in (name := files.stored.model.name):
        raise InputError(
            f"{quoted(name)} is your own PyTorch module, so only its code can export it. "
            "model.safetensors holds its state_dict, for torch.onnx.export."
        )
    treatment = Treatment.from_tensors(files.tensors)
    for part, step in (
        (treatment.thresholds, "draws each row's threshold by its group and a hash of its inputs"),
        (treatment.repair, "changes each row's numbers by its group before the model sees them"),
        (treatment.surrogate, "replaces the model's scores by those of random features"),
    ):
        if part is not None:
            raise InputError(
                f"This run's mitigation {step}. No export format holds that step, and without it the "
                f"model would not be the one that was audited. {INSTEAD}"
            )
    if site is None and files.has_own_models:
        names = f": {listed(files.usage.sites)}" if files.usage.sites else ""
        raise InputError(f"Each site of this run has its own model. Give --site{names}.")


def _doubts(portable: Portable, files: ModelFiles, form: str) -> Iterator[str]:
    schema = portable.schema
    if dates := [number.name for number in schema.numbers if number.is_date]:
        yield f"Give the exported model {listed(dates)} as days since 1970-01-01."
    if any(getattr(files.usage, name) for name in CHANGES):
        yield "It takes the columns as they are after the run's --rename, --recode and --scale."
    if files.usage.complete_cases:
        yield "The model was fitted on complete rows only, and its export accepts missing values."
    if form != "xgboost":
        return
    if coded := [own.name for own in schema.features if portable.missing_words(own)]:
        yield f"XGBoost does not know the run's --missing. Turn those values into NaN in {listed(coded)}."
    pairs = zip(schema.features, feature_names(portable), strict=True)
    if renamed := [name for feature, name in pairs if name != feature.name]:
        yield f"XGBoost refuses [, ] and < in a name, so it calls those columns {listed(renamed)}."
    if schema.categories:
        yield (
            f"XGBoost takes {listed(own.name for own in schema.categories)} as codes, which the file's "
            'attribute "fedmerit" lists. Give those: in a data frame, XGBoost can silently misread a '
            "category that is unseen or spelt otherwise."
        )


def require_harmless(
    out: Path,
    folder: Path | None,
    sources: Any,
    force: bool,
    is_replaceable: Callable[[Path], bool] = lambda path: False,
) -> None:
    """`force` allows replacing any file but the `sources` and those of the run in `folder`."""
    where = f"--out {quoted(str(out), 300)}"
    taken = [*_run_files(folder), *_paths(sources)]
    if (out.exists() and not out.is_file()) or any(_is_same(out, path) for path in taken):
        raise InputError(f"{where} is a folder, the input, or a file of the run. Name a new file.")
    if not out.parent.is_dir():
        raise InputError(f"The folder of {where} does not exist. Create it.")
    if out.exists() and not (force or out.stat().st_size == 0 or is_replaceable(out)):
        raise InputError(f"{where} already exists. Name a new file, or add --force to replace it.")


def holds_predictions(path: Path, id_column: str | None) -> bool:
    """Whether its header has what `predict` writes, and nothing that someone added."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            header = next(csv.reader([file.readline(_LONGEST_HEADER)]))
    except (OSError, ValueError, csv.Error):
        return False
    first = header[0] if header else ""
    if name_key(first) == name_key(id_column or "") or looks_like_identifier(first):
        header = header[1:]
    return header[:2] == ["prediction", "score"] and all(
        name == "id" or name.startswith(PROBABILITY) for name in header[2:]
    )


def _run_files(folder: Path | None) -> Iterator[Path]:
    if folder is not None:
        sealed = open_sealed(folder).seal.files if (folder / LEDGER).exists() else ()
        yield from (folder / name for name in (*sealed, LEDGER, MANIFEST, SCHEMA, MODEL))


def _paths(sources: Any) -> list[Path]:
    if isinstance(sources, Mapping):
        sources = list(sources.values())
    each = sources if isinstance(sources, list | tuple) else [sources]
    return [Path(one) for one in each if isinstance(one, str | os.PathLike)]


def _is_same(one: Path, other: Path) -> bool:
    """Also by a link, or by another case of its name."""
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()
