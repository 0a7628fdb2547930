"""`fedmerit verify`: checking a finished run against its ledger."""

import math
import warnings
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, RunError, listed
from fedmerit.core.files import is_same_table, json_bytes, staged
from fedmerit.payouts.payments import (
    PAYOUTS,
    STATEMENTS,
    WORKBOOK,
    Payment,
    make_payment,
    payouts_csv,
    shows,
    with_payment,
)
from fedmerit.runs.base import result_tables
from fedmerit.runs.ledger import records
from fedmerit.runs.ledger.journal import LEDGER
from fedmerit.runs.ledger.records import Seal
from fedmerit.runs.ledger.sealed import REPORT, RESULTS, SealedRun, open_sealed
from fedmerit.runs.results import compute_results

_PAID_FILES = (REPORT, RESULTS, PAYOUTS, WORKBOOK, STATEMENTS)


# Another machine's linear algebra may round the last digits differently.
_TOLERANCE = 1e-9


_PAYMENT_FIELDS = (
    "pool",
    "paid",
    "unspent",
    "currency",
    "date",
    "split",
    "costs_first",
    "merit_by_rows",
)
_SITE_FIELDS = ("amount", "status", "by_period", "parts", "floor", "cap", "limit")


_RECOMPUTED = (
    "model",
    "sites",
    "measure",
    "contributions",
    "peers",
    "collaborators",
    "history",
    "coefficients",
    "fit",
    "survival",
    "trees",
    "importance",
    "missing",
    "calibration",
    "thresholds",
    "external",
    "heterogeneity",
    "refit",
    "owners",
    "valuation",
)


_RECOMPUTED_IF_STORED = (
    "pooled",
    "performance",
    "model_rewards",
    "fairness",
    "mitigation",
    "privacy",
)


def verify_run(folder: Path, digest: str | None = None) -> SealedRun:
    """The run, once its files, its payments and what a member kept all agree."""
    sealed = open_sealed(folder)
    check_against_ledger(sealed)
    _check_what_people_read(sealed)
    try:
        sealed.read(REPORT)
    except RunError:
        from fedmerit.runs.report.page import render

        # A later release may have rebuilt the report from the same results.
        path = sealed.folder / REPORT
        if not path.is_file() or path.read_bytes() != render(sealed.results()):
            raise
    kept = sealed.digest if digest is None else digest.strip().lower()
    if kept in sealed.payment_digests:
        # The seal that follows a payment vouches for the same entries.
        kept = sealed.hashes[sealed.hashes.index(kept) + 1]
    if kept in sealed.digests[:-1]:
        later = len(sealed.digests) - 1 - sealed.digests.index(kept)
        warnings.warn(
            f"Your digest covers the contributions, but not the current payouts: `fedmerit pay` has been "
            f"used {'once' if later == 1 else f'{later} times'} since. Read payouts.csv, and "
            "keep the new digest.",
            stacklevel=2,
        )
    elif kept != sealed.digest and any(
        whole.startswith(kept) for whole in (sealed.digest, *sealed.payment_digests)
    ):
        raise InputError(f"--digest is cut short. Give all {len(sealed.digest)} characters.")
    elif kept != sealed.digest:
        raise RunError(
            f"The folder is consistent, but its digest is {sealed.digest}, not the one given. "
            "It is another run, or was rewritten."
        )
    return sealed


def _check_what_people_read(run: SealedRun) -> None:
    """A payment that was cut short has its files under hidden names, and the old ones in their place."""
    for name, digest in run.seal.files.items():
        path = run.folder / name
        if (run.folder / staged(name)).exists() and not (
            path.is_file() and records.sha256(path.read_bytes()) == digest
        ):
            raise RunError(
                f"{name} is not that of the last payment, which was cut short. Do not pay by it. "
                "`fedmerit report` puts that payment's files in place."
            )
    found = (*(run.folder / STATEMENTS).rglob("[!.]*"), run.folder / WORKBOOK)
    names = {path.relative_to(run.folder).as_posix() for path in found if path.is_file()}
    if added := sorted(names - run.seal.files.keys()):
        raise RunError(
            f"The run did not write {listed(added)}. Do not pay by it, and move it elsewhere."
        )


def check_against_ledger(run: SealedRun) -> None:
    """Check every sealed file but the report, and recompute the results from the scores."""
    for name in run.seal.files.keys() - {REPORT}:
        run.read(name)
    stored = run.results()
    try:
        recomputed = compute_results(run.records)
    except (StopIteration, LookupError, ValueError, ArithmeticError):
        raise RunError(f"{LEDGER} does not hold a whole run. Do not rely on this folder.") from None
    for key in (*_RECOMPUTED, *(key for key in _RECOMPUTED_IF_STORED if key in stored)):
        if place := _first_difference(stored.get(key), recomputed.get(key), key):
            raise RunError(
                f"{RESULTS} does not follow from the ledger, at {place}. Do not rely on it."
            )
    for name, content in result_tables(stored).items():
        if not is_same_table(run.read(name), content):
            raise RunError(f"{name} does not follow from the ledger. Do not rely on it.")
    _check_payments(run, stored)


def _check_payments(run: SealedRun, stored: dict[str, Any]) -> None:
    """Every payment follows from its terms, and no later seal changed anything but the payment."""
    payment, first = None, next(record for record in run.records if isinstance(record, Seal))
    if not all(
        isinstance(record, Payment | Seal) for record in run.records[run.records.index(first) :]
    ):
        raise RunError(
            f"{LEDGER} gained more than payments after the run. Do not rely on this folder."
        )
    for record in run.records:
        if isinstance(record, Payment):
            payment = record
            if not _agrees(payment, make_payment(stored, run.records, payment.terms)):
                raise RunError(
                    "The payouts do not follow from the contributions and the terms. Do not pay them."
                )
        elif isinstance(record, Seal):
            fixed = {n: found for n, found in first.files.items() if not n.startswith(_PAID_FILES)}
            fixed[RESULTS] = records.sha256(json_bytes(with_payment(stored, payment)))
            if not fixed.items() <= record.files.items():
                raise RunError(
                    f"{RESULTS} or another file changed along with a payment. Do not rely on it."
                )
    path = run.folder / PAYOUTS
    if not is_same_table(run.read(PAYOUTS), payouts_csv(stored)) if payment else path.exists():
        raise RunError(f"{PAYOUTS} does not follow from the ledger. Do not pay it.")
    if WORKBOOK in run.seal.files and not (payment and shows(run.read(WORKBOOK), stored)):
        raise RunError(f"{WORKBOOK} does not follow from the ledger. Do not pay it.")


def _agrees(stored: Payment, recomputed: Payment) -> bool:
    """In every exact figure that the payment holds. An earlier release stored fewer."""
    old, new = stored.settled["payment"], recomputed.settled["payment"]
    return (
        stored.settled["payouts"] == recomputed.settled["payouts"]
        and old["sites"].keys() == new["sites"].keys()
        and all(old[name] == new[name] for name in _PAYMENT_FIELDS if name in old)
        and all(
            found[name] == new["sites"][site][name]
            for site, found in old["sites"].items()
            for name in _SITE_FIELDS
            if name in found
        )
    )


def _first_difference(stored: Any, recomputed: Any, place: str) -> str | None:
    if isinstance(stored, list) and isinstance(recomputed, list):
        stored, recomputed = dict(enumerate(stored)), dict(enumerate(recomputed))
    if isinstance(stored, dict) and isinstance(recomputed, dict):
        if stored.keys() != recomputed.keys():
            return place
        places = (_first_difference(stored[k], recomputed[k], f"{place}/{k}") for k in stored)
        return next(filter(None, places), None)
    if isinstance(stored, float) and isinstance(recomputed, float):
        return (
            None
            if math.isclose(stored, recomputed, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
            else place
        )
    return None if stored == recomputed else place
