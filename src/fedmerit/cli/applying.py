"""The commands that work on finished runs: applying a model elsewhere, and keeping the books."""

from pathlib import Path
from typing import Annotated, Any

import typer

import fedmerit
from fedmerit.cli.deferred import given, study_flags, valued
from fedmerit.core.text import say, show_table, shown_warnings

Folder = Annotated[
    Path,
    typer.Argument(
        metavar="DIR", help="A run's folder, or one with its schema.json and model.safetensors."
    ),
]
Site = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Whose model, intercept or baseline hazard to use, where each site has its own.",
    ),
]
Horizon = Annotated[
    float | None,
    typer.Option(
        metavar="TIME", help="For cox, the time by which to give the risk. Default: the run's."
    ),
]
OwnModel = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FACTORY", help="The run's PyTorch model, if it is not in this folder."
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Let --out replace an existing file.")]


@study_flags(["Reading", "Harmonising"], common="--missing")
def predict(
    folder: Folder,
    file: Annotated[
        list[Path] | None, typer.Argument(help="The rows to predict; a file a party, if vertical.")
    ] = None,
    out: Path | None = valued("CSV", "Where to write the predictions."),
    kit: Path | None = valued(
        "DIR", "The analyst's kit, to predict at a vertical run's real sites."
    ),
    id: str | None = valued("COLUMN", "A column to copy into the output.", name="--id"),
    site: Site = None,
    horizon: Horizon = None,
    model: OwnModel = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Apply a run's model to a new file."""
    options = given(options) | {"site": site, "horizon": horizon, "model": model}
    if kit is None and out is None:
        raise fedmerit.InputError("Name the file for the predictions with --out.")
    with shown_warnings():
        predictions = fedmerit.predict(
            folder, file or None, kit=kit, out=out, id=id, force=force, **options
        )
    if kit is not None:
        holder, people, path = predictions.row(0)
        say(f"Site {holder} has {people:,} predictions in its kit, as {path}")
        return
    say(f"Wrote {predictions['score'].count():,} predictions to {out}")


@study_flags(["Reading", "Harmonising"], common="--missing")
def evaluate(
    folder: Folder,
    file: Annotated[
        list[Path], typer.Argument(help="New rows with their labels; a file a party, if vertical.")
    ],
    out: Path | None = valued("DIR", "A new folder for the figures and a page."),
    site: Site = None,
    horizon: Horizon = None,
    model: OwnModel = None,
    **options: Any,
) -> None:
    """Judge a run's model on new labelled rows, beside the run's own figures."""
    from fedmerit.runs.report import evaluation

    options = given(options) | {"site": site, "horizon": horizon, "model": model}
    found = fedmerit.evaluate(folder, file, out=out, **options)
    say(evaluation.headline(found))
    for section in evaluation.sections(found):
        say()
        say(section.title, "bold")
        lines = (
            [name, *(f"{value} ({ends})" if ends else value for value, ends in cells)]
            for name, cells in section.lines
        )
        show_table(section.header, lines)
        if section.note:
            say(section.note)
    for warning in found["warnings"]:
        say(f"Careful: {warning}", "yellow")
    if found.folder:
        say(f"Report: {(found.folder / 'report.html').resolve()}")


def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the model.")],
    format: str | None = valued(
        "NAME",
        "onnx; xgboost, for trees; or csv, a scorecard of glm, cox or linear. "
        "Default: by the name of --out.",
        name="--format",
    ),
    site: Site = None,
    horizon: Horizon = None,
    force: Force = False,
) -> None:
    """Write a run's model for onnxruntime, XGBoost or a spreadsheet."""
    with shown_warnings():
        fedmerit.export(folder, out, format=format, site=site, horizon=horizon, force=force)
    say(f"Wrote the model to {out}")


def register(app: typer.Typer) -> None:
    for command in (predict, evaluate, export):
        app.command()(command)


@study_flags(["Reading"])
def account(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="A paid run's folder for each period.")
    ],
    transfers: Path | None = valued("FILE", "A table of the money already sent: site and amount."),
    out: Path | None = valued("DIR", "A new folder for the page and CSV files."),
    **options: Any,
) -> None:
    """Add up the payouts of several runs, and show what each site is still owed."""
    from fedmerit.core.text import money
    from fedmerit.payouts.books import change, headline

    with shown_warnings():
        books = fedmerit.account(runs, transfers=transfers, out=out, **given(options))
    # A site may be in a revised payment alone.
    latest: dict[str, Any] = {
        site: {"period": "", "share": None, "share_change": None} for site in books["balances"]
    }
    latest |= {entry["site"]: entry for entry in books["entries"]}
    rows = [
        [
            site,
            latest[site]["period"],
            *(money(own[key]) for key in ("earned", "transferred", "owed")),
            "" if latest[site]["share"] is None else f"{latest[site]['share']:.1%}",
            change(latest[site]["share_change"]),
        ]
        for site, own in books["balances"].items()
    ]
    header = ["Site", "Last period", "Earned", "Sent", "Still owed", "Last share", "Change"]
    show_table(header, rows, text_columns=2)
    say(headline(books))
    for note in books["notes"]:
        say(f"Note: {note}", "yellow")
    if out is None:
        say("Give --out for a page and CSV files with every period.")
    else:
        say(f"Report: {(out / 'report.html').resolve()}")
