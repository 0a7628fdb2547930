"""A payment in a run's ledger, and its files. Each has a seal of its own, and the last one stands."""

import io
from collections.abc import Sequence
from datetime import datetime
from fractions import Fraction
from typing import Any, Literal

from python_calamine import CalamineWorkbook

from fedmerit.core.files import csv_bytes, visible
from fedmerit.core.text import Data
from fedmerit.models.training.records import Record, Round, of_kind
from fedmerit.payouts.claims import Claims
from fedmerit.payouts.run_claims import run_claims
from fedmerit.payouts.settlement import settle
from fedmerit.payouts.statements import statements
from fedmerit.payouts.terms import Terms
from fedmerit.payouts.wording import shown_parts

PAYOUTS, STATEMENTS = "payouts.csv", "statements"
# For Excel, which would garble the names in a CSV file and make 1.10 into 1.1.
WORKBOOK = "payouts.xlsx"
_CSV_FIELDS = ("low", "high", "contribution", "share", "cost", "status")
_TEXT, _RATIOS = ("site", "status", "currency"), ("contribution", "share")


class Payment(Record):
    """`settled` holds the `payouts` and `payment` keys of the results."""

    kind: Literal["payment"] = "payment"
    terms: Terms
    settled: dict[str, Any]


def make_payment(results: Data, records: Sequence[Record], given: Terms) -> Payment:
    terms = with_measure(given, results)
    settled = settle(claims_of(results, records, terms), terms)
    settled["payment"]["number"] = 1 + len(of_kind(records, Payment))
    return Payment(terms=terms, settled=settled)


def with_measure(terms: Terms, results: Data) -> Terms:
    return terms.model_copy(update={"measure": terms.measure or results.get("measure", "shapley")})


def claims_of(results: Data, records: Sequence[Record], terms: Terms) -> Claims:
    count = results["settings"]["rounds"]
    rounds = [record for record in of_kind(records, Round) if 0 < record.number <= count]
    attended: list[set[str]] = [set() for _ in range(count)]
    for record in rounds:
        attended[record.number - 1].update(record.attended)
    # A model that converged early stands, with its sites, for the rounds that it did not need.
    last = max((record.number for record in rounds), default=count)
    attended[last:] = [attended[last - 1]] * (count - last)
    # A round for which a site was not drawn does not count against it.
    stayed = {
        site: Fraction(sum(site in r.attended or site not in r.lost for r in rounds), len(rounds))
        for site in sorted({site for record in rounds for site in record.lost})
    }
    return run_claims(results, attended, stayed, terms)


def with_payment(results: Data, payment: Payment | None) -> dict[str, Any]:
    unpaid = {key: value for key, value in results.items() if key not in ("payouts", "payment")}
    return unpaid | (payment.settled if payment else {})


def payment_files(results: Data, digest: str) -> dict[str, bytes]:
    """The seal covers the statements, so they carry the digest of the payment's own entry."""
    pages = {f"{STATEMENTS}/{name}": page for name, page in statements(results, digest).items()}
    return {PAYOUTS: payouts_csv(results), WORKBOOK: _workbook(results), **pages}


def added_columns(payment: Data) -> dict[str, list[str]]:
    """What follows the usual columns of payouts.csv, where the terms have parts or a currency."""
    sites = list(payment.get("sites", {}).values())
    columns = (
        {f"part_{part}": [own["parts"][part] for own in sites] for part in shown_parts(payment)}
        if sites
        else {}
    )
    if currency := payment.get("currency"):
        columns["currency"] = [currency] * len(sites)
    return columns


def _rows(results: Data) -> list[tuple[Any, ...]]:
    """Below their header."""
    added = added_columns(results["payment"])
    rows = zip(results["payment"]["sites"].items(), *added.values(), strict=True)
    return [
        ("site", "payout", *_CSV_FIELDS, *added),
        *(
            (site, own["amount"], *(own[field] for field in _CSV_FIELDS), *more)
            for (site, own), *more in rows
        ),
    ]


def payouts_csv(results: Data) -> bytes:
    header, *rows = _rows(results)
    return csv_bytes(header, rows)


def _workbook(results: Data) -> bytes:
    from xlsxwriter import Workbook

    cells, content = _cells(results), io.BytesIO()
    with Workbook(content, {"in_memory": True}) as book:
        # The time of writing would make each run's bytes differ.
        book.set_properties({"created": datetime(2000, 1, 1)})
        sheet, money = book.add_worksheet("Payouts"), book.add_format({"num_format": "#,##0.00"})
        for place, column in enumerate(zip(*cells, strict=True)):
            is_money = column[0] not in (*_TEXT, *_RATIOS)
            sheet.set_column(place, place, 16 if place else 28, money if is_money else None)
            for row, cell in enumerate(column):
                write = sheet.write_string if isinstance(cell, str) else sheet.write_number
                write(row, place, cell)
        sheet.freeze_panes(1, 1)
    return content.getvalue()


def shows(workbook: bytes, results: Data) -> bool:
    """By its cells, since its bytes depend on the version of the library."""
    book = CalamineWorkbook.from_filelike(io.BytesIO(workbook))
    return len(book.sheet_names) == 1 and book.get_sheet_by_index(0).to_python() == _cells(results)


def _cells(results: Data) -> list[list[Any]]:
    header, *rows = _rows(results)

    def typed(name: str, cell: Any) -> str | float:
        if cell in (None, "") or name in _TEXT:
            return visible(cell or "")
        return float(f"{float(cell):.15g}")

    return [list(header), *(list(map(typed, header, row)) for row in rows)]
