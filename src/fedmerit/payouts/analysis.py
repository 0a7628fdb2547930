"""Payouts as an analysis: terms that are checked before training, and payments in the ledger.

Each payment has a seal of its own, and the last one stands.
"""

import hashlib
import io
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from fractions import Fraction
from typing import Any, ClassVar, Literal

from python_calamine import CalamineWorkbook

from fedmerit.analysis import Analysis
from fedmerit.core.errors import InputError
from fedmerit.core.files import csv_bytes, json_bytes, visible
from fedmerit.core.options import Options, flag
from fedmerit.core.text import Data
from fedmerit.models.family import Setup
from fedmerit.models.training.records import Plan, Record, Round, first_of, of_kind
from fedmerit.payouts.claims import Claims, require_sites
from fedmerit.payouts.revising import Revised, revised_in
from fedmerit.payouts.run_claims import (
    period_rounds,
    require_measurable,
    require_planned,
    run_claims,
    stated_costs,
)
from fedmerit.payouts.settings import RewardSettings, terms_of
from fedmerit.payouts.settlement import settle
from fedmerit.payouts.sharing import Limits
from fedmerit.payouts.since import Holdings, NewValues, require_comparable, value_new_rows
from fedmerit.payouts.statements import statements
from fedmerit.payouts.terms import RULES, Terms
from fedmerit.payouts.wording import shown_parts

PAYOUTS, STATEMENTS = "payouts.csv", "statements"
# For Excel, which would garble the names in a CSV file and make 1.10 into 1.1.
WORKBOOK = "payouts.xlsx"
_CSV_FIELDS = ("low", "high", "contribution", "share", "cost", "status")
_TEXT, _RATIOS = ("site", "status", "currency"), ("contribution", "share")
_ABOUT_MONEY = ("since", "cost", "periods", "pay_anyway", *RULES, "currency", "payment_date")


class Payment(Record):
    """
    Attributes:
        settled: The `payouts` and `payment` keys of the results.
        new_rows: With `--since`.
        results_sha256: Of all other keys, so that the digest on a statement covers them too.
    """

    kind: Literal["payment"] = "payment"
    terms: Terms
    settled: dict[str, Any]
    results_sha256: str = ""
    new_rows: NewValues | None = None

    def covering(self, stored: Data) -> "Payment":
        unpaid = json_bytes(with_payment(stored, None))
        return self.model_copy(update={"results_sha256": hashlib.sha256(unpaid).hexdigest()})

    def covers_other_than(self, stored: Data) -> bool:
        return bool(self.results_sha256) and self != self.covering(stored)


def make_payment(
    results: Data, records: Sequence[Record], given: Terms, earlier: Holdings | None = None
) -> Payment:
    terms = with_measure(given, results)
    new_rows = value_new_rows(results, records, earlier, terms.measure) if earlier else None
    return payment_for(results, records, terms, new_rows)


def payment_for(
    results: Data, records: Sequence[Record], given: Terms, new_rows: NewValues | None
) -> Payment:
    terms = with_measure(given, results).model_copy(
        update={"since": new_rows and new_rows.earlier.name}
    )
    settled = settle(claims_of(results, records, terms, new_rows), terms)
    settled["payment"]["number"] = 1 + len(of_kind(records, Payment))
    if revised := revised_in(of_kind(records, Plan)[0]):
        settled["payment"]["number"] += revised.number
        settled["payment"]["notes"][:0] = revised.notes(settled["payment"])
    if new_rows:
        names = {"name": new_rows.earlier.called, "digest": new_rows.earlier.digest}
        settled["payment"]["since"] = names | {"sites": new_rows.sites}
        settled["payment"]["notes"][:0] = new_rows.notes
    return Payment(terms=terms, settled=settled, new_rows=new_rows)


def is_repeat(payment: Data, last: Payment | None, asked_date: str | None) -> bool:
    """Whether only its number is new, and a date that nobody asked for."""
    if last is None or asked_date not in (None, last.terms.payment_date):
        return False
    both = ({**own, "number": 0, "date": None} for own in (payment, last.settled["payment"]))
    return len({json.dumps(own, sort_keys=True) for own in both}) == 1


def earlier_of(records: Sequence[Record]) -> Holdings | None:
    """That of the last payment or, if there was none, the one that the run was started with."""
    if payment := first_of(reversed(records), Payment):
        return payment.new_rows.earlier if payment.new_rows else None
    stored = of_kind(records, Plan)[0].earlier
    return Holdings.model_validate(stored) if stored else None


def with_measure(terms: Terms, results: Data) -> Terms:
    return terms.model_copy(update={"measure": terms.measure or results.get("measure", "shapley")})


def claims_of(
    results: Data, records: Sequence[Record], terms: Terms, new_rows: NewValues | None = None
) -> Claims:
    if new_rows:
        results = new_rows.seen_in(results)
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


def payment_files(
    results: Data, reference: str, revised: Revised | None = None
) -> dict[str, bytes]:
    """The seal covers the statements, so their `reference` is the hash of the payment's own entry."""
    found = statements(results, reference, revised)
    pages = {f"{STATEMENTS}/{name}": page for name, page in found.items()}
    return {PAYOUTS: payouts_csv(results), WORKBOOK: _workbook(results), **pages}


def statement_files(names: Iterable[str], sites: Iterable[str]) -> dict[str, str]:
    """Each site's among a run's files. A name begins with the site's place in the payment."""
    found = (re.match(rf"{STATEMENTS}/(\d+).*", name) for name in names)
    numbered = {int(own[1]): own[0] for own in found if own}
    return {site: numbered[number] for number, site in enumerate(sites, start=1)}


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
    if len(book.sheet_names) != 1:
        return False
    return book.get_sheet_by_index(0, load_merged_cells=False).to_python() == _cells(results)


def _cells(results: Data) -> list[list[Any]]:
    header, *rows = _rows(results)

    def typed(name: str, cell: Any) -> str | float:
        if cell in (None, "") or name in _TEXT:
            return visible(cell or "")
        return float(f"{float(cell):.15g}")

    return [list(header), *(list(map(typed, header, row)) for row in rows)]


def require_payable(terms: Terms, options: Options, sites: Sequence[str]) -> None:
    if "none" in options.option("measure"):
        raise InputError("Payouts follow a measure. Remove --measure none.")
    terms.require_pool()
    require_measurable(terms, bool(options.option("sensitive")))
    costs = stated_costs(terms, sites)
    if not costs and (terms.costs_first or terms.reward in ("flexible", "rate")):
        needing_costs = "--costs-first" if terms.costs_first else terms.reward
        raise InputError(f"{needing_costs} needs the sites' costs. Give --cost.")
    costs_first = costs if terms.costs_first else {}
    Limits.of(terms, sites).require_feasible(sites, terms.pool_cents or 0, costs_first)
    require_sites("--pay-anyway", terms.pay_anyway, sites)
    period_rounds(terms, options.option("rounds"))


class PayoutAnalysis(Analysis):
    records = (Payment,)
    sections: ClassVar = {10: "fedmerit/payouts/section.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        options = setup.options
        if not options.topic(RewardSettings).pays:
            for name in filter(options.option, _ABOUT_MONEY):
                raise InputError(f"{flag(name)} is about money. Give --pool too, or remove it.")
            return plan
        terms = terms_of(options)
        require_payable(terms, options, list(plan.sites))
        if not plan.measures:
            reason = "".join(f" {n.detail}" for n in plan.notices if n not in setup.notices)
            raise InputError(
                f"Payouts follow a measure, and this study has none.{reason} Use --measure volume."
            )
        if plan.earlier:
            earlier = Holdings.model_validate(plan.earlier)
            require_comparable(earlier, plan.label, list(plan.sites), plan.measures[0])
        is_open = not (setup.federation.totals or setup.federation.budget)
        require_planned(terms, plan.measures, is_open)
        return plan


PAYING = PayoutAnalysis()
