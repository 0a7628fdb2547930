"""Payments in a run folder. Each is appended to the ledger with a new seal, and the last one stands.

payouts.xlsx, for Excel, which would garble the names in a CSV file and make 1.10 into 1.1.
"""

import io
from collections.abc import Mapping, Sequence
from datetime import datetime
from fractions import Fraction
from typing import Any, Literal

from python_calamine import CalamineWorkbook

from fedmerit.core.files import csv_bytes, visible
from fedmerit.models.training.records import Record, Round
from fedmerit.payouts.claims import Claims
from fedmerit.payouts.run_claims import run_claims
from fedmerit.payouts.settlement import settle
from fedmerit.payouts.terms import PaymentTerms, Terms


class Payment(Record):
    """`settled` holds the `payouts` and `payment` keys of the results."""

    kind: Literal["payment"] = "payment"
    terms: PaymentTerms
    settled: dict[str, Any]


PAYOUTS, STATEMENTS = "payouts.csv", "statements"
_CSV_FIELDS = ("low", "high", "contribution", "share", "cost", "status")


def make_payment(
    results: Mapping[str, Any], records: Sequence[Record], given: PaymentTerms
) -> Payment:
    terms = Terms(**dict(given) | {"measure": given.measure or results.get("measure", "shapley")})
    settled = settle(claims_of(results, records, terms), terms)
    settled["payment"]["number"] = 1 + sum(isinstance(record, Payment) for record in records)
    return Payment(terms=terms, settled=settled)


def claims_of(results: Mapping[str, Any], records: Sequence[Record], terms: Terms) -> Claims:
    count = results["settings"]["rounds"]
    rounds = [r for r in records if isinstance(r, Round) and 0 < r.number <= count]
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


def with_payment(results: Mapping[str, Any], payment: Payment | None) -> dict[str, Any]:
    unpaid = {key: value for key, value in results.items() if key not in ("payouts", "payment")}
    return unpaid | (payment.settled if payment else {})


def added_columns(payment: Mapping[str, Any]) -> dict[str, list[str]]:
    """What follows the usual columns of payouts.csv, where the terms have parts or a currency."""
    sites = list(payment.get("sites", {}).values())
    parts = list(sites[0].get("parts", ())) if sites else []
    columns = {
        f"part_{part}": [found["parts"][part] for found in sites]
        for part in parts
        if parts != ["merit"]
    }
    currency = payment.get("currency")
    return columns | ({"currency": [currency] * len(sites)} if currency else {})


def payout_rows(results: Mapping[str, Any]) -> list[tuple[Any, ...]]:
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


def payouts_csv(results: Mapping[str, Any]) -> bytes:
    header, *rows = payout_rows(results)
    return csv_bytes(header, rows)


WORKBOOK = "payouts.xlsx"
_TEXT, _RATIOS = ("site", "status", "currency"), ("contribution", "share")


def payouts_xlsx(results: Mapping[str, Any]) -> bytes:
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
                (sheet.write_string if isinstance(cell, str) else sheet.write_number)(
                    row, place, cell
                )
        sheet.freeze_panes(1, 1)
    return content.getvalue()


def shows(workbook: bytes, results: Mapping[str, Any]) -> bool:
    """By its cells, since its bytes depend on the version of the library."""
    book = CalamineWorkbook.from_filelike(io.BytesIO(workbook))
    return len(book.sheet_names) == 1 and book.get_sheet_by_index(0).to_python() == _cells(results)


def _cells(results: Mapping[str, Any]) -> list[list[Any]]:
    header, *rows = payout_rows(results)

    def typed(name: str, cell: Any) -> str | float:
        if cell in (None, "") or name in _TEXT:
            return visible(cell or "")
        return float(f"{float(cell):.15g}")

    return [
        list(header),
        *([typed(*pair) for pair in zip(header, row, strict=True)] for row in rows),
    ]
