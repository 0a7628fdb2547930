"""A finished run: what it found, and its files."""

from flask import abort, flash, g, request
from werkzeug import Response

from fedmerit import api
from fedmerit.core.errors import RunError
from fedmerit.payouts.analysis import PAYOUTS, STATEMENTS, WORKBOOK, Payment, statement_files
from fedmerit.runs import migrations
from fedmerit.runs.ledger.sealed import REPORT, SealedRun, open_sealed
from fedmerit.runs.report import overview
from fedmerit.runs.report.decision import decide
from fedmerit.runs.report.page import render
from fedmerit.valuation.flag_wording import site_tags
from fedmerit.web.analyst import jobs, real_sites
from fedmerit.web.analyst.context import finished_pages, go, page, revised_by
from fedmerit.web.serving import archive, document

pages = finished_pages("results")


@pages.get("/results")
def summary() -> str:
    run = open_sealed(g.study.run)
    results = migrations.for_pages(run.results())
    return page(
        "results.html",
        run=run,
        results=results,
        shares=overview.paid_shares(results),
        tags=site_tags(results),
        statements=_statements(run),
        references=run.hashes_of(Payment),
        revised_by=revised_by(),
        decision=decide(results),
        signed=real_sites.signed(run),
        progress=jobs.progress(g.study.path),
    )


def _statements(run: SealedRun) -> dict[str, str]:
    sites = run.payment.settled["payment"]["sites"] if run.payment else ()
    return statement_files(run.seal.files, sites)


@pages.get("/report")
def report() -> Response:
    run = open_sealed(g.study.run)
    try:
        content = run.read(REPORT)
    except RunError:
        content = render(run.results())
    return document(content, REPORT, download="download" in request.args)


@pages.get("/download/<path:name>")
def download(name: str) -> Response:
    """Only a file that the seal lists, and only as it was sealed."""
    run = open_sealed(g.study.run)
    if name not in run.seal.files:
        abort(404)
    # Tables in different folders have the same name.
    own = name.removeprefix(f"{STATEMENTS}/").replace("/", "-")
    return document(run.read(name), own, download=True)


@pages.get("/statements.zip")
def statements() -> Response:
    run = open_sealed(g.study.run)
    names = _statements(run).values() or abort(404)
    tables = sorted({PAYOUTS, WORKBOOK} & run.seal.files.keys())
    return archive({name: run.read(name) for name in (*names, *tables)}, "statements.zip")


@pages.post("/verify")
def verify() -> Response:
    api.verify(g.study.run)
    flash(
        "Every file matches the run's ledger, and the amounts follow from the stored contributions. "
        "This cannot prove that the sites' data were honest."
    )
    return go(".summary")
