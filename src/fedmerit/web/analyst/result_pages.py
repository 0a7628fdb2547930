"""A finished run: what it found, its files, and other ways to share the money."""

import io
import zipfile
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any

from flask import abort, flash, g, request
from werkzeug import Response

from fedmerit import api
from fedmerit.core.errors import InputError, RunError
from fedmerit.core.options import by_site
from fedmerit.payouts.analysis import PAYOUTS, STATEMENTS, WORKBOOK, earlier_of
from fedmerit.runs.commands.pay import last_terms
from fedmerit.runs.ledger.sealed import REPORT, SealedRun, open_sealed
from fedmerit.runs.report import overview
from fedmerit.runs.report.page import render
from fedmerit.valuation.flag_wording import site_tags
from fedmerit.web.analyst import forms, jobs, real_sites
from fedmerit.web.analyst.context import go, page, study_pages
from fedmerit.web.analyst.studies import BY_SITE, EARLIER, ELSEWHERE
from fedmerit.web.serving import document

pages = study_pages("results")


@pages.before_request
def require_finished() -> Response | None:
    return None if g.study.state() == "finished" else go("run.current")


@pages.get("/results")
def summary() -> str:
    run = open_sealed(g.study.run)
    results = run.results()
    return page(
        "results.html",
        run=run,
        results=results,
        shares=overview.paid_shares(results),
        tags=site_tags(results),
        statements=_statements(run, results),
        signed=real_sites.signed(run),
        progress=jobs.progress(g.study.path),
    )


def _statements(run: SealedRun, results: Mapping[str, Any]) -> dict[str, str]:
    """Each site's file, whose name begins with the site's place in the payment."""
    named = (PurePosixPath(name) for name in run.seal.files if name.startswith(f"{STATEMENTS}/"))
    numbered = {int(path.stem.partition("-")[0]): str(path) for path in named}
    sites = results.get("payment", {}).get("sites", ())
    return {site: numbered[number] for number, site in enumerate(sites, start=1)}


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
    return document(run.read(name), PurePosixPath(name).name, download=True)


@pages.get("/statements.zip")
def statements() -> Response:
    run, packed = open_sealed(g.study.run), io.BytesIO()
    names = _statements(run, run.results()).values() or abort(404)
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in (*names, *sorted({PAYOUTS, WORKBOOK} & run.seal.files.keys())):
            archive.writestr(name, run.read(name))
    return document(packed.getvalue(), "statements.zip", download=True)


@pages.post("/verify")
def verify() -> Response:
    api.verify(g.study.run)
    flash(
        "Every file matches the run's ledger, and the amounts follow from the stored contributions. "
        "This cannot prove that the sites' data were honest."
    )
    return go(".summary")


@pages.get("/payment")
def payment() -> str:
    """With terms in the address, it shows what they would pay. It records nothing."""
    run = open_sealed(g.study.run)
    results, tried, problem = run.results(), None, None
    terms = _standing_terms(run, list(results["sites"]))
    if "rule" in request.args:
        terms = _terms(request.args)
        try:
            tried = _pay(run, terms, dry_run=True)["payment"]
        except InputError as error:
            problem = str(error)
    before = {site: Decimal(amount) for site, amount in results.get("payouts", {}).items()}
    # Amounts in two currencies have no difference.
    comparable = tried and before and results["payment"]["currency"] in (None, tried["currency"])
    return page(
        "payment.html",
        run=run,
        results=results,
        terms=terms,
        tried=tried,
        problem=problem,
        changes={s: Decimal(own["amount"]) - before[s] for s, own in tried["sites"].items()}
        if tried and comparable
        else {},
    )


@pages.post("/payment")
def pay() -> Response:
    run = open_sealed(g.study.run)
    if request.form.get("digest") != run.digest:
        flash("A payment was recorded after that page opened. These are its amounts.", "careful")
        return go(".summary")
    _pay(run, _terms(request.form), dry_run=False)
    flash("The payment is recorded, and the report and statements now show it.")
    return go(".summary")


def _terms(form: forms.Form) -> dict[str, Any]:
    return forms.read_terms(form) | {"pay_anyway": form.getlist("pay_anyway")}


def _pay(run: SealedRun, terms: Mapping[str, Any], dry_run: bool) -> api.Payouts:
    if not terms["pool"]:
        raise InputError("Give the --pool.")
    # The ledger has what it needs of the last payment's earlier run, which may be gone by now.
    is_kept = terms["since"] == _since(run)
    since = g.study.path / terms["since"] if terms["since"] and not is_kept else None
    given = {**terms, "currency": terms["currency"] or None, "since": since}
    return api.pay(g.study.run, dry_run=dry_run, reset=not is_kept, **given)


def _since(run: SealedRun) -> str | None:
    earlier = earlier_of(run.records)
    if earlier is None:
        return None
    # The command can name a folder that is none of the app's.
    return path if EARLIER.fullmatch(path := f"../{earlier.name}") else ELSEWHERE


def _standing_terms(run: SealedRun, sites: list[str]) -> dict[str, Any]:
    last = last_terms(run)
    terms: dict[str, Any] = last.model_dump() | {"pool": last.pool_amount, "since": _since(run)}
    for name in BY_SITE:
        given = dict(by_site(terms[name]))
        terms[name] = {s: amount for s in sites if (amount := given.get(s, given.get(None)))}
    return terms
