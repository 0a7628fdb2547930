"""Trying terms on a finished run, and recording them as its payment."""

import json
from collections.abc import Mapping
from typing import Any

from flask import flash, g, request
from werkzeug import Response

from fedmerit import api
from fedmerit.core.errors import InputError
from fedmerit.payouts.analysis import is_repeat
from fedmerit.payouts.revising import Revised
from fedmerit.payouts.terms import BY_SITE, NAMES
from fedmerit.runs.ledger.journal import sha256
from fedmerit.runs.ledger.sealed import SealedRun, open_sealed
from fedmerit.web.analyst import forms
from fedmerit.web.analyst.context import finished_pages, go, page, revised_by
from fedmerit.web.analyst.copies import since_of, standing_terms
from fedmerit.web.analyst.drafts import Draft, nested
from fedmerit.web.analyst.editing import Edit

pages = finished_pages("payment")


@pages.get("/payment")
def terms() -> str:
    """It shows what any terms that were typed would pay, and records nothing."""
    run, draft = open_sealed(g.study.run), g.study.draft()
    results, given, tried, problem = run.results(), _typed(run, draft), None, None
    if draft.terms or "shown" in request.args:
        try:
            tried = _pay(run, given, dry_run=True)
        except InputError as error:
            problem = str(error)
    changes = {}
    if tried and "payment" in results:
        last = Revised.of(results["payment"])
        changes = {
            site: due for site in tried["sites"] if (due := last.due(tried, site)) is not None
        }
    return page(
        "payment.html",
        results=results,
        terms=given,
        tried=tried,
        problem=problem,
        changes=changes,
        is_new=_is_new(run, tried, given),
        revised_by=revised_by(),
        previewed=_fingerprint(run, given),
    )


@pages.post("/payment")
def change() -> Response:
    run, form = open_sealed(g.study.run), request.form
    edit = Edit({name: own for name, own in forms.read_terms(form).items() if name != "revises"})
    with g.study.noting() as draft:
        draft.terms = {} if "discard" in form else draft.terms | edit.changes(_typed(run, draft))
    if "record" not in form:
        return edit.answer(lambda: go(".terms", shown=None if "discard" in form else 1))
    given = _typed(run, draft)
    if form.get("previewed") != _fingerprint(run, given):
        edit.notes.append(
            "Nothing was recorded: the terms, or the last payment, changed after those amounts were "
            "shown. Here is what they pay now."
        )
    elif not revised_by() and _is_new(run, _pay(run, given, dry_run=True), given):
        paid = _pay(run, given, dry_run=False)
        with g.study.noting() as draft:
            draft.terms, draft.title = {}, paid.get("title", "")
            draft.period = paid.get("period_name", "")
        flash("The payment is recorded, and the report and statements now show it.")
        return go("results.summary")
    return edit.answer(lambda: go(".terms", shown=1))


def _typed(run: SealedRun, draft: Draft) -> dict[str, Any]:
    return standing_terms(run, draft) | draft.terms


def _fingerprint(run: SealedRun, given: Mapping[str, Any]) -> str:
    return sha256(json.dumps([run.digest, nested(given)], sort_keys=True).encode())


def _is_new(run: SealedRun, tried: Mapping[str, Any] | None, given: Mapping[str, Any]) -> bool:
    return tried is not None and not is_repeat(
        tried, run.payment, given.get("payment_date") or None
    )


def _pay(run: SealedRun, values: Mapping[str, Any], dry_run: bool) -> dict[str, Any]:
    """The form has all the terms, so one that is empty is not taken from the last payment."""
    given = nested(values)
    if "pool" not in given:
        raise InputError("Give the --pool.")
    # The ledger has what it needs of the last payment's earlier run, which may be gone by now.
    is_kept = (since := given.pop("since", None)) == since_of(run)
    empty: dict[str, Any] = dict.fromkeys(("currency", *NAMES), "") | {"costs_first": False}
    empty |= {name: [] for name in ("split", *BY_SITE)}
    given["since"] = g.study.path / since if since and not is_kept else None
    return dict(
        api.pay(g.study.run, dry_run=dry_run, reset=not is_kept, **empty | given)["payment"]
    )
