"""The books over the paid studies: each site's running total, and every payment."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from flask import Blueprint, abort, render_template, request
from werkzeug import Response

from fedmerit.core.errors import FedmeritError, InputError, quoted
from fedmerit.payouts.analysis import PAYOUTS
from fedmerit.payouts.claims import as_amount, to_cents
from fedmerit.runs.commands.account import account, account_files
from fedmerit.runs.ledger.sealed import open_sealed
from fedmerit.web.analyst.context import go, workspace
from fedmerit.web.analyst.drafts import Draft, one_line
from fedmerit.web.analyst.editing import Edit
from fedmerit.web.analyst.studies import StudyFolder
from fedmerit.web.serving import archive

pages = Blueprint("accounts", __name__)


@dataclass(frozen=True)
class Paid:
    """`revised_by` names a later copy that pays for the same period."""

    study: StudyFolder
    draft: Draft
    revised_by: str


@pages.get("/accounts")
def books() -> str:
    paid, found, problem = _paid(), None, None
    values = _values(paid)
    try:
        found = _account(paid, values)
    except FedmeritError as error:
        problem = str(error)
    sites = {
        key.partition("/")[2] for key, own in values.items() if key.startswith("sent/") and own
    }
    sites |= set(found["balances"]) if found else set()
    return render_template(
        "analyst/accounts.html",
        paid=paid,
        values=values,
        books=found,
        problem=problem,
        sites=sorted(sites),
    )


@pages.post("/accounts")
def change() -> Response:
    given: dict[str, Any] = {}
    for key, texts in request.form.lists():
        if key.startswith(("name/", "sent/", "counts/")):
            given[key] = any(texts) if key.startswith("counts/") else one_line(texts[0])
    edit = Edit(given)
    with workspace().bookkeeping() as kept:
        kept |= edit.changes(_values(_paid()))
    return edit.answer(lambda: go(".books"))


@pages.get("/accounts.zip")
def download() -> Response:
    found = _account(paid := _paid(), _values(paid)) or abort(404)
    return archive(account_files(found), "account.zip")


def _paid() -> list[Paid]:
    """The oldest first."""
    studies = [
        (study, draft)
        for study, draft in reversed(workspace().studies())
        if draft and study.state() == "finished" and (study.run / PAYOUTS).exists()
    ]
    revising = {draft.copy_of: (study, draft) for study, draft in studies}
    return [
        Paid(study, draft, _reviser(study, draft, revising.get(study.key)))
        for study, draft in studies
    ]


def _reviser(study: StudyFolder, draft: Draft, copy: tuple[StudyFolder, Draft] | None) -> str:
    """A copy pays for the same period unless it has another name for that, other files or other rows."""
    if copy is None or copy[1].period_name != draft.period_name:
        return ""
    files = [{own.stored for own in one.uploads} for one in (draft, copy[1])]
    payments = (open_sealed(one.run).payment for one in (study, copy[0]))
    is_same_rows = len({own and own.terms.since for own in payments}) == 1
    return (
        copy[1].name
        if is_same_rows and (draft.kit or files[0] & files[1] or copy[1].corrects)
        else ""
    )


def _values(paid: list[Paid]) -> dict[str, Any]:
    """By field: what the user set, over the defaults."""
    names, usual = [own.draft.period_name or own.draft.name for own in paid], dict[str, Any]()
    for place, (own, name) in enumerate(zip(paid, names, strict=True)):
        repeats = names[:place].count(name)
        usual[f"name/{own.study.key}"] = f"{name} ({repeats + 1})" if repeats else name
        usual[f"counts/{own.study.key}"] = not own.revised_by
    return usual | {key: own for key, own in workspace().books().items() if own != ""}


def _account(paid: list[Paid], values: dict[str, Any]) -> dict[str, Any] | None:
    runs = {}
    for study in (own.study for own in paid if values[f"counts/{own.study.key}"]):
        if (name := values[f"name/{study.key}"]) in runs:
            raise InputError(f"Two periods are called {quoted(name)}. Give each a name of its own.")
        runs[name] = study.run
    sent = {
        key.removeprefix("sent/"): own for key, own in values.items() if key.startswith("sent/")
    }
    amounts = [_amount(site, text) for site, text in sent.items()]
    transfers = pl.DataFrame({"site": list(sent), "amount": amounts}) if sent else None
    return dict(account(runs, transfers, None, {})) if runs else None


def _amount(site: str, text: str) -> str:
    try:
        return as_amount(to_cents(text))
    except ValueError as error:
        raise InputError(f"Sent to {quoted(site)}: {error}") from None
