"""The public functions. Each mirrors a command, and takes its options under the same names."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import polars as pl

from fedmerit.core.errors import InputError
from fedmerit.core.files import csv_bytes, require_new_folder, staged, write_atomically
from fedmerit.deploy.analyst import delivery
from fedmerit.deploy.analyst.asking import approvals as approvals
from fedmerit.deploy.analyst.delivery import Delivery
from fedmerit.deploy.analyst.signatures import check_receipt, check_signatures
from fedmerit.deploy.site.approval import approve as approve
from fedmerit.deploy.site.approval import decline as decline
from fedmerit.deploy.site.approval import log_summary as log_summary
from fedmerit.deploy.site.approval import plans as plans
from fedmerit.deploy.site.approval import privacy_budget as privacy_budget
from fedmerit.deploy.site.approval import received as received
from fedmerit.models.family import Factory
from fedmerit.runs.commands import compare as comparing
from fedmerit.runs.commands import pay as paying
from fedmerit.runs.commands.check import check_study
from fedmerit.runs.commands.estimators import Estimator, ModelSource
from fedmerit.runs.commands.export import holds_predictions, require_harmless
from fedmerit.runs.commands.pay import compare_payouts
from fedmerit.runs.commands.predict import predict_table
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.commands.verify import verify_run
from fedmerit.runs.connect import to_stderr
from fedmerit.runs.documents import (
    Account,
    Comparison,
    Description,
    Evaluation,
    FairnessAudit,
    PayoutComparison,
    Payouts,
    Results,
)
from fedmerit.runs.inputs import gather
from fedmerit.runs.ledger.journal import LEDGER, locked
from fedmerit.runs.ledger.sealed import REPORT, finish_staged, open_sealed
from fedmerit.runs.loop import ProgressListener
from fedmerit.vertical.predict import predict_at_sites

PathLike = str | os.PathLike[str]


def run(
    files: Any = None, *, out: PathLike | None = None, progress: bool = False, **options: Any
) -> Results:
    """Train one model across sites, and measure what each site adds.

    Args:
        files: A list of paths or data frames, a mapping from site names to them, one table to
            split by `site_column`, or the path of a TOML study. With a PyTorch `model`, a
            site's data may be a dataset or a pair of input and label arrays.
        out: The run folder to create. Without it, nothing is written.
        progress: Print the plan and a progress bar.
        **options: Any option of `fedmerit run`, such as `label` or `batch_size`.

    Raises:
        InputError: The files or options cannot be used.
        RunError: The run failed; with `out`, what was done is kept for `resume=True`.
    """
    inputs = gather(files, {**options, "out": out})
    if not progress:
        return run_study(inputs, ProgressListener())
    from fedmerit.runs.report.progress import show_progress

    with show_progress() as listener:
        return run_study(inputs, listener)


def check(files: Any = None, **options: Any) -> dict[str, Any]:
    """How each file is read and where sites disagree, without training. Takes what `run` takes."""
    return check_study(gather(files, options, trains=False))


def describe(files: Any = None, *, out: PathLike | None = None, **options: Any) -> Description:
    """The baseline table, by site and overall: counts, means, deviations, quartiles and missing values.

    Args:
        out: A new folder for the page and baseline.csv. Without it, nothing is written.
        **options: The data and reading options of `run`. Counts under `min_count` are withheld.
    """
    from fedmerit.runs.commands import describe as describing

    return describing.describe(files, options, None if out is None else Path(out))


def compare(files: Any = None, *, out: PathLike | None = None, **options: Any) -> Comparison:
    """Train one study in several ways, over seeds, and recommend one.

    Args:
        out: A new folder for the table and the page. Without it, nothing is written.
        **options: `algorithm` (several), `candidate` (texts such as "ditto lambda=1 rounds=50"),
            `seeds`, and the options of `run` that concern data and training.
    """
    return comparing.compare(files, {**options, "out": out}, lambda message: None)


def audit(files: Any = None, *, out: PathLike | None = None, **options: Any) -> FairnessAudit:
    """Compare groups on decisions that were made elsewhere, without pooling the rows.

    Args:
        out: A new folder for the results and the page. Without it, nothing is written.
        **options: `prediction` (its column), `sensitive` and, for error rates, `label`. Unless
            predictions are spelt as the label is, `predicted` (the positive values) or `threshold`.
    """
    from fedmerit.runs.commands import audit as auditing

    return auditing.audit(files, {**options, "out": out})


def load(folder: PathLike) -> Results:
    """The results of a finished run."""
    sealed = open_sealed(Path(folder))
    return Results(
        sealed.results(), sealed.folder, sealed.digest, ModelSource(sealed.folder.absolute())
    )


def predict(
    folder: PathLike | Results,
    file: Any = None,
    *,
    kit: PathLike | None = None,
    out: PathLike | None = None,
    site: str | None = None,
    model: str | Factory | None = None,
    horizon: float | None = None,
    id: str | None = None,
    force: bool = False,
    **reading: Any,
) -> pl.DataFrame:
    """`prediction` and `score` for each row of a path or data frame, in order.

    With more than two classes, `probability_CLASS` follows for each.

    Args:
        folder: A run's results, its folder, or a folder with its schema.json and model.safetensors.
        file: For a vertical run, a list or mapping with each party's table.
        kit: In place of `file`, the analyst's kit. Each real party of a vertical run then applies the
            model to its own file, and the result only says where the label holder keeps the predictions.
        out: Also write them to this CSV file.
        site: Whose model or baseline hazard to use, where each site has its own.
        model: The run's PyTorch factory, unless its module is in the working folder.
        horizon: For a Cox model, the time by which `score` is the risk. Default: that of the run.
        id: A column to copy into the output.
        force: Let `out` replace a file that is not earlier predictions.
        **reading: The reading options of `run`, such as `decimal` or `columns`.
    """
    fitted, place = _model_of(folder)
    if (kit is None) == (file is None) or (kit and out):
        raise InputError("Give the rows to predict and --out or, for real sites, --kit alone.")
    if kit is not None:
        return predict_at_sites(fitted.files, reading | {"kit": str(kit)})
    if out is not None:
        if Path(out).suffix.lower() in (".xlsx", ".xls", ".parquet"):
            raise InputError("Predictions are written as CSV. Give --out a name that ends in .csv.")
        require_harmless(Path(out), place, file, force, partial(holds_predictions, id_column=id))
    predictions, doubts = predict_table(
        fitted.files, file, reading, model or fitted.factory, site, horizon, id
    )
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    if out is not None:
        write_atomically(Path(out), csv_bytes(predictions.columns, predictions.iter_rows()))
    return predictions


def evaluate(
    folder: PathLike | Results,
    file: Any,
    *,
    out: PathLike | None = None,
    site: str | None = None,
    horizon: float | None = None,
    model: str | Factory | None = None,
    **reading: Any,
) -> Evaluation:
    """Judge a run's model on new labelled rows. The other arguments are those of `predict`.

    Args:
        out: A new folder for evaluation.json and a page. Without it, nothing is written.
    """
    from fedmerit.runs.commands.evaluate import evaluate_model, write_evaluation

    if out is not None:
        require_new_folder(Path(out))
    fitted, place = _model_of(folder)
    run = folder if isinstance(folder, Results) else None
    if run is None and place is not None and (place / LEDGER).exists():
        run = load(place)
    own = model or fitted.factory
    found = evaluate_model(fitted.files, run, place, file, reading, own, site, horizon)
    if out is not None:
        write_evaluation(found, Path(out))
    return Evaluation(found, None if out is None else Path(out))


def export(
    folder: PathLike | Results,
    out: PathLike,
    *,
    format: str | None = None,
    site: str | None = None,
    horizon: float | None = None,
    force: bool = False,
) -> Path:
    """Write a run's model for other programs, and return the file's path.

    Args:
        format: "onnx", "xgboost" for trees, or "csv" for a scorecard. Default: by the name of `out`.
        site: Whose model, intercept or baseline hazard to write, where each site has its own.
        horizon: For a Cox model, the time by which `score` is the risk. Default: that of the run.
        force: Let `out` replace an existing file.
    """
    from fedmerit.runs.commands.export import export_model, format_for

    (fitted, place), path = _model_of(folder), Path(out)
    content, doubts = export_model(fitted.files, format_for(path, format), site, horizon)
    require_harmless(path, place, (), force)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    write_atomically(path, content)
    return path


@overload
def pay(source: Any, *, compare: Literal[True], **options: Any) -> PayoutComparison: ...
@overload
def pay(source: Any, *, compare: Literal[False] = False, **options: Any) -> Payouts: ...
def pay(
    source: Any,
    *,
    out: PathLike | None = None,
    dry_run: bool = False,
    compare: bool = False,
    reset: bool = False,
    **options: Any,
) -> Payouts | PayoutComparison:
    """Turn contributions into payouts, without training.

    Args:
        source: A run folder, whose ledger gains the payment; or a file or data frame with the
            columns site and contribution and, if needed, period, cost, budget, quality and rows.
        out: For a table, a new folder for payouts.csv, the statements and a report.
        dry_run: Write nothing.
        compare: Write nothing, and set the payouts beside those of four plain rules.
        reset: Drop the last payment's `split`, `costs_first`, `floor` and `cap`.
        **options: The reward options of `run`, `set` and `measure`; for a table, the reading options.
    """
    if not compare:
        return paying.pay(source, None if out is None else Path(out), dry_run, reset, options)
    if out is not None:
        raise InputError("--compare writes nothing. Remove --out.")
    return compare_payouts(source, reset, options)


def account(
    runs: PathLike | Iterable[PathLike] | Mapping[str, PathLike],
    *,
    transfers: Any = None,
    out: PathLike | None = None,
    **options: Any,
) -> Account:
    """Keep the books over periods: each site's amounts, running total, share and what it is owed.

    Args:
        runs: A paid run's folder for each period. Each is verified. A period goes by its key in a mapping,
            or else by its `period_name`, its `title` or its folder.
        transfers: A file or data frame of the money already sent, with the columns site and amount.
        out: A new folder for the page and the CSV files. Without it, nothing is written.
        **options: The reading options, for `transfers`.
    """
    from fedmerit.runs.commands import account as accounting

    folders: list[Path] | dict[str, Path]
    if isinstance(runs, Mapping):
        folders = {str(name): Path(one) for name, one in runs.items()}
    else:
        folders = [Path(one) for one in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    return accounting.account(folders, transfers, None if out is None else Path(out), options)


def rebuild_report(folder: PathLike) -> Path:
    """Write `report.html` again from the stored results, and return its path.

    It also puts in place the files of a payment that was cut short.
    """
    from fedmerit.runs.report.page import render

    path, run = Path(folder) / REPORT, open_sealed(Path(folder))
    if any((run.folder / staged(name)).exists() for name in run.seal.files):
        with locked(run.folder):
            finish_staged(run := open_sealed(run.folder))
    write_atomically(path, render(run.results()))
    return path


def verify(
    folder: PathLike,
    *,
    digest: str | None = None,
    root: PathLike | None = None,
    receipt: PathLike | None = None,
) -> str:
    """Check a run's files against its ledger's hashes and recompute its payouts, without any data.

    Args:
        digest: The digest that a member kept, or the one on a statement. Without it or one of
            the next two, a folder forged as a whole passes.
        root: The consortium's rootCA.pem. The run's sites must then have signed it as it is.
        receipt: A site's receipt.json. It must then be the very run and payout that the site signed.

    Returns:
        The run's digest.

    Raises:
        RunError: Something was changed.
    """
    run = verify_run(Path(folder), digest)
    if receipt is not None:
        check_receipt(run, Path(receipt))
    check_signatures(run, None if root is None else Path(root))
    return run.digest


def deliver(folder: PathLike, **options: Any) -> Delivery:
    """Give real sites what they lack of a finished run, and collect their signatures.

    A run does this itself. It is for a site that was away then, and for a later `pay`.

    Args:
        **options: `kit`, `purpose`, `timeout` and `approval_timeout`, as for `run`.
    """
    return delivery.deliver(Path(folder), options, to_stderr)


def _model_of(run: PathLike | Results) -> tuple[Estimator, Path | None]:
    """With the run's folder, if it has one."""
    if isinstance(run, Results):
        return run.model, run.folder
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"Give a run's results or its folder first, not a {type(run).__name__}.")
    return ModelSource(Path(run))(), Path(run)
