"""The commands. Each parses, calls the library and prints."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import fedmerit
from fedmerit.cli import applying, approval, deployment
from fedmerit.cli.applying import account
from fedmerit.cli.deferred import given, study_flags, switch, valued
from fedmerit.cli.deployment import ui
from fedmerit.cli.help import Command
from fedmerit.core.errors import InputError
from fedmerit.core.text import say, shown_warnings
from fedmerit.runs.commands import NOT_COMPARED, TOPICS

app = typer.Typer(
    help="Train one model across sites that keep their rows, and measure what each site adds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Files = Annotated[list[Path] | None, typer.Argument(help="A table for each site, or a TOML study.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a run.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder to create.")]
Validation = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Score on this file of the coordinator's; sites then train on all their rows.",
        rich_help_panel="Data",
    ),
]

_DATA = "--label --site-column --person --keep --drop --where --missing"


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"fedmerit {fedmerit.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Out = None,
    files: Path | None = valued(
        "DIR", "Only write the sites' files to this new folder, to try them."
    ),
) -> None:
    """Run the bundled example: Adult census data at four sites, one with wrong labels."""
    from fedmerit import demo
    from fedmerit.core.files import require_new_folder, write_files

    if files is not None:
        require_new_folder(files)
        tables = demo.site_tables().items()
        write_files(files, {f"{site}.csv": table.write_csv().encode() for site, table in tables})
        say(
            f"Wrote the Adult census data (Becker and Kohavi 1996, CC BY 4.0), as four sites, to {files}"
        )
        return
    say(demo.INTRODUCTION)
    _run(demo.site_tables(), {**demo.OPTIONS, "out": out or demo.unused_folder()})


app.command()(ui)


@app.command()
@study_flags(
    common=f"{_DATA} --positive --time --accept --model --formula --reference --pool --currency --split "
    "--sensitive --fair --secure-aggregation --epsilon --engine --resume"
)
def run(
    files: Files = None, out: Out = None, validation: Validation = None, **options: Any
) -> None:
    """Train one model across the sites, and measure each site's contribution."""
    _run(files or None, {**given(options), "out": out, "validation": validation})


@app.command()
@study_flags(
    ["Data", "Reading", "Harmonising", "Running", "Real sites", "Vertical", "sensitive", "formula"],
    common=f"{_DATA} --positive --time --rename --engine --kit",
)
def check(
    files: Files = None,
    validation: Validation = None,
    copies: Path | None = valued("FILE", "A new CSV file for the lines that repeat others."),
    **options: Any,
) -> None:
    """Show how each file is read and where sites disagree, without training."""
    from fedmerit.cli import checking
    from fedmerit.runs.commands.check import check_study
    from fedmerit.runs.inputs import gather

    inputs = gather(files, {**given(options), "validation": validation}, trains=False)
    checking.show_check(found := check_study(inputs, on_read=checking.show_files))
    if copies is not None:
        checking.write_copies(found, copies)


@app.command()
@study_flags(
    [
        "Data",
        "Reading",
        "Harmonising",
        "engine",
        "keep_replies",
        "Real sites",
        "secure_aggregation",
    ],
    but=["positive", "task", "holdout", "holdout_after", "competing", "complete_cases", "absent"],
    common=f"{_DATA} --engine --kit",
)
def describe(
    files: Files = None,
    out: Path | None = valued("DIR", "A new folder for the page and baseline.csv."),
    **options: Any,
) -> None:
    """Give the baseline table by site: counts, means, quartiles and missing values, without small cells."""
    from fedmerit.cli.summaries import show_description

    show_description(fedmerit.describe(files or None, out=out, **given(options)))


@app.command()
@study_flags(TOPICS, but=NOT_COMPARED, common=f"{_DATA} --positive --model --resume")
def compare(
    files: Files = None,
    out: Path | None = valued("DIR", "A new folder for the table and the page."),
    algorithm: list[str] | None = valued("A,B", "Algorithms to compare. Default: the main ten."),
    candidate: list[str] | None = valued(
        "TEXT", 'An algorithm with changes, such as "ditto lambda=1 rounds=50".'
    ),
    seeds: int | None = valued("N", "Seeds for each candidate. Default: 5."),
    **options: Any,
) -> None:
    """Train in several ways, and recommend one. The first stands unless another clearly beats it."""
    from fedmerit.cli import summaries
    from fedmerit.runs.commands.compare import compare

    own = {
        "out": out,
        "algorithm": ",".join(algorithm or ()) or None,
        "candidate": candidate or None,
        "seeds": seeds,
    }
    try:
        found = compare(
            files or None, given(options) | own, lambda message: say(message, stderr=True)
        )
    except KeyboardInterrupt:
        say(
            "Stopped. With --out, finished trials are saved: repeat the command with --resume.",
            stderr=True,
        )
        raise typer.Exit(130) from None
    summaries.show_comparison(found)
    if found.folder:
        say(f"Report: {(found.folder / 'report.html').resolve()}")


@app.command()
@study_flags(
    [
        "label",
        "site_column",
        "positive",
        "drop",
        "min_count",
        "where",
        "Reading",
        "Harmonising",
        "Fairness",
        "engine",
        "keep_replies",
        "Real sites",
    ],
    but=["fair", "mitigation", "stage_impact", "absent"],
    common="--label --positive --site-column --where --sensitive --engine --kit",
)
def audit(
    files: Files = None,
    prediction: str | None = valued("COLUMN", "The column of decisions or scores."),
    predicted: list[str] | None = valued(
        "A,B", "Its values that predict the positive class. Default: the label's."
    ),
    threshold: float | None = valued(
        "SCORE", "A score at or above this predicts the positive class."
    ),
    out: Path | None = valued("DIR", "A new folder for the results and the page."),
    **options: Any,
) -> None:
    """Compare groups on existing predictions held at several sites."""
    from fedmerit.cli import summaries

    own = {
        "prediction": prediction,
        "predicted": ",".join(predicted or ()) or None,
        "threshold": threshold,
    }
    found = fedmerit.audit(files or None, out=out, **own, **given(options))
    summaries.show_audit(found)


applying.register(app)


@app.command()
@study_flags(
    ["Rewards", "Reading", "set", "measure"],
    but=["revises"],
    common="--pool --currency --split --cost --costs-first --floor --cap --since",
)
def pay(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="DIR|FILE",
            help="A run, or a table of site, contribution and optionally period, "
            "cost, budget, quality, rows.",
        ),
    ],
    out: Path | None = valued("DIR", "For a table: a new folder for the payouts and statements."),
    dry_run: bool = switch("--dry-run", "Show the payouts, and write nothing."),
    compare: bool = switch(
        "--compare",
        "Show equal, by-rows, Shapley and Aumann-Shapley payouts beside these, and write nothing.",
    ),
    reset: bool = switch(
        "--reset", "Drop the last payment's --split, --costs-first, --floor, --cap and --since."
    ),
    **options: Any,
) -> None:
    """Turn contributions into payouts, without training. In a run, the latest payment stands."""
    from fedmerit.cli import summaries
    from fedmerit.payouts.wording import cautions
    from fedmerit.runs.report import wording

    options = given(options) | {"out": out, "reset": reset}
    with shown_warnings():
        if compare:
            summaries.show_payout_comparison(fedmerit.pay(source, compare=True, **options))
            return
        paid = fedmerit.pay(source, dry_run=dry_run, **options)
    summaries.show_payment(paid["payment"], dry_run)
    summaries.show_cautions(
        list(
            wording.cautions({**fedmerit.load(source), **paid})
            if source.is_dir()
            else cautions(paid["payment"])
        )
    )
    if paid.digest:
        say(f"Digest: {paid.digest}")
    if paid.folder:
        say(f"Payouts and statements: {paid.folder.resolve()}")
    else:
        say(
            "Nothing was written."
            + " Give --out for payouts.csv and the statements." * (not dry_run)
        )


app.command()(account)


@app.command()
def report(folder: Folder) -> None:
    """Rebuild a run's report from its results."""
    say(f"Report: {fedmerit.rebuild_report(folder).resolve()}")


@app.command()
def verify(
    folder: Folder,
    digest: str | None = valued("HEX", "The digest that you kept from the run."),
    root: Path | None = valued("FILE", "Your kit's startup/rootCA.pem, to prove who signed."),
    receipt: Path | None = valued("FILE", "Your site's receipt.json for this run."),
) -> None:
    """Check that nothing in a run was edited, and recompute its payouts."""
    with shown_warnings():
        found = fedmerit.verify(folder, digest=digest, root=root, receipt=receipt)
    say(
        "Verified: every file matches the ledger, and any payouts follow from the stored "
        "contributions.",
        "green",
    )
    say("This cannot prove that the sites' data or reported scores were honest.")
    approval.show_signers(folder, is_proved=root is not None)
    if digest is None and root is None and receipt is None:
        say(
            "Nor can it detect a folder rewritten as a whole: compare the digest with one kept earlier."
        )
    say(f"Digest: {found}")


@app.command()
def reproduce(
    parts: Annotated[
        list[str] | None,
        typer.Argument(help="table-2, two-users, adult, stroke or synthetic. Default: all."),
    ] = None,
    out: Path = valued(
        "DIR", "The folder for figures and findings.", Path("fedmerit-reproduction")
    ),
    setting: list[str] | None = valued(
        "NAME", "Adult's step: authors (default) or learning. Repeatable."
    ),
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to run on Adult.")] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Rounds in every experiment.")] = 100,
    stroke: Path | None = valued(
        "FILE", "twelve_countries.csv. Default: under $FEDMERIT_DATA/stroke."
    ),
) -> None:
    """Run the experiments of Berdoz, Jaggi and Hartley 2021, offline."""
    from fedmerit.reproduce import reproduce

    data = Path(os.environ.get("FEDMERIT_DATA", "../shared/data"))
    stroke = stroke or data / "stroke" / "twelve_countries.csv"
    page = reproduce(parts or (), out, setting or ["authors"], seeds, rounds, stroke, say)
    for line in page.read_text(encoding="utf-8").splitlines():
        say(line)
    say(f"Figures and findings: {out.resolve()}")


@app.command()
def methods() -> None:
    """List the recommended methods for each job, and then all methods with their settings."""
    from fedmerit.cli.methods import show_methods

    show_methods()


deployment.register(app)
approval.register(app)
for _command in app.registered_commands:
    _command.cls = Command


def _run(files: Any, options: Mapping[str, Any]) -> None:
    from fedmerit.cli import summaries
    from fedmerit.runs.commands.train import run_study
    from fedmerit.runs.inputs import gather
    from fedmerit.runs.ledger.sealed import REPORT
    from fedmerit.runs.report.progress import show_progress

    inputs = gather(files, options)
    if inputs.out is None:
        raise InputError("Name the run folder with --out.")
    try:
        with show_progress() as progress:
            results = run_study(inputs, progress)
    except KeyboardInterrupt:
        say("Stopped. Finished rounds are saved: repeat the command with --resume.", stderr=True)
        raise typer.Exit(130) from None
    summaries.show_results(results)
    say(f"Digest: {results.digest}")
    if "payment" in results:
        say(f"Payouts and statements: {inputs.out.resolve()}")
    say(f"Report: {(inputs.out / REPORT).resolve()}")
