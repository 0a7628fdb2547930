"""The books over the paid studies: each site's running total, and every payment."""

from typing import Any

import polars as pl
from flask import Blueprint, abort, render_template, request
from werkzeug import Response

from fedmerit.core.errors import FedmeritError, InputError, quoted
from fedmerit.payouts.claims import as_amount, to_cents
from fedmerit.runs.commands.account import account_files, books_of, verified
from fedmerit.web.analyst.context import go, workspace
from fedmerit.web.analyst.drafts import Draft, one_line
from fedmerit.web.analyst.editing import Edit
from fedmerit.web.analyst.studies import StudyFolder
from fedmerit.web.serving import archive

pages = Blueprint("accounts", __name__)


# The paid studies of one period, of which the last counts. The first one's key names its fields.
Period = list[tuple[StudyFolder, Draft]]


@pages.get("/accounts")
def books() -> str:
    paid, found, problem = workspace().paid(), None, None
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
        kept |= edit.changes(_values(workspace().paid()))
    return edit.answer(lambda: go(".books"))


@pages.get("/accounts.zip")
def download() -> Response:
    found = _account(paid := workspace().paid(), _values(paid)) or abort(404)
    return archive(account_files(found), "account.zip")


def _values(paid: list[Period]) -> dict[str, Any]:
    """By field: what the user set, over the defaults."""
    names, usual = [own[-1][1].period_name or own[-1][1].name for own in paid], dict[str, Any]()
    for place, (own, name) in enumerate(zip(paid, names, strict=True)):
        key, repeats = own[0][0].key, names[:place].count(name)
        usual |= {
            f"name/{key}": f"{name} ({repeats + 1})" if repeats else name,
            f"counts/{key}": True,
        }
    return usual | {key: own for key, own in workspace().books().items() if own != ""}


def _account(paid: list[Period], values: dict[str, Any]) -> dict[str, Any] | None:
    runs = {}
    for own in (own for own in paid if values[f"counts/{own[0][0].key}"]):
        if (name := values[f"name/{own[0][0].key}"]) in runs:
            raise InputError(f"Two periods are called {quoted(name)}. Give each a name of its own.")
        runs[name] = [verified(study.run) for study, _ in own]
    sent = {
        key.removeprefix("sent/"): own for key, own in values.items() if key.startswith("sent/")
    }
    amounts = [_amount(site, text) for site, text in sent.items()]
    transfers = pl.DataFrame({"site": list(sent), "amount": amounts}) if sent else None
    return books_of(runs, transfers, {}) if runs else None


def _amount(site: str, text: str) -> str:
    try:
        return as_amount(to_cents(text))
    except ValueError as error:
        raise InputError(f"Sent to {quoted(site)}: {error}") from None
