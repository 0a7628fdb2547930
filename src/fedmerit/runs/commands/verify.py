"""`fedmerit verify`: a finished run's chain of hashes, its files and its money."""

import warnings
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, RunError, listed
from fedmerit.core.files import json_bytes, staged
from fedmerit.core.text import Data
from fedmerit.models.training.records import Plan, of_kind
from fedmerit.payouts.analysis import (
    PAYOUTS,
    STATEMENTS,
    WORKBOOK,
    Payment,
    payment_for,
    payouts_csv,
    shows,
    with_payment,
)
from fedmerit.payouts.claims import to_cents
from fedmerit.payouts.terms import NAMES
from fedmerit.runs import migrations
from fedmerit.runs.ledger.journal import LEDGER, Seal, sha256
from fedmerit.runs.ledger.sealed import REPORT, RESULTS, SealedRun, open_sealed

_PAID_FILES = (REPORT, RESULTS, PAYOUTS, WORKBOOK, STATEMENTS)
# The exact figures of a payment. Its ranges and its wording may differ between machines and versions.
_OF_TERMS = ("currency", "date", "split", "costs_first", "merit_by_rows")
_OF_MONEY = ("pool", "paid", "unspent")
_OF_SITE = ("amount", "contribution", "status", "by_period", "parts", "floor", "cap", "limit")


def verify_run(folder: Path, digest: str | None = None) -> SealedRun:
    """The run, once its files, its payments and what a member kept all agree."""
    run = open_sealed(folder)
    check_against_ledger(run)
    _check_what_people_read(run)
    if digest is not None:
        _check_digest(run, digest.strip().lower())
    for number, payment in enumerate(of_kind(run.records, Payment), start=1):
        if migrations.rule_has_changed(run.manifest.format, payment):
            warnings.warn(
                f"Payment {number} was not recomputed, since {payment.terms.reward} has changed since "
                "it was made. Its amounts add up, and are those that the ledger holds.",
                stacklevel=2,
            )
    return run


def _check_digest(run: SealedRun, kept: str) -> None:
    on_statements = run.hashes_of(Payment)
    if kept in on_statements:
        # The seal that follows a payment vouches for the same entries.
        kept = run.hashes[run.hashes.index(kept) + 1]
    if kept not in run.digests:
        if any(whole.startswith(kept) for whole in (run.digest, *on_statements)):
            raise InputError(f"--digest is cut short. Give all {len(run.digest)} characters.")
        raise RunError(
            f"The folder is consistent, but its digest is {run.digest}, not the one given. "
            "It is another run, or was rewritten."
        )
    if later := run.digests[::-1].index(kept):
        warnings.warn(
            f"Your digest covers the contributions, but not the current payouts: `fedmerit pay` has been "
            f"used {'once' if later == 1 else f'{later} times'} since. Read payouts.csv, and "
            "keep the new digest.",
            stacklevel=3,
        )


def _check_what_people_read(run: SealedRun) -> None:
    """A payment that was cut short has its files under hidden names, and the old ones in their place."""
    for name, digest in run.seal.files.items():
        path, is_staged = run.folder / name, (run.folder / staged(name)).exists()
        if is_staged and not (path.is_file() and sha256(path.read_bytes()) == digest):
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
    try:
        run.read(REPORT)
    except RunError:
        from fedmerit.runs.report.page import render

        # `fedmerit report` may have rebuilt it from the same results.
        path = run.folder / REPORT
        if not path.is_file() or path.read_bytes() != render(run.results()):
            raise


def check_against_ledger(run: SealedRun) -> None:
    """Check every sealed file but the report, and recompute each payment from the stored results."""
    for name in run.seal.files.keys() - {REPORT}:
        run.read(name)
    if not isinstance(run.records[0], Plan):
        raise RunError(f"{LEDGER} does not hold a whole run. Do not rely on this folder.")
    results = run.results()
    if not all(_follows(run, payment, results) for payment in of_kind(run.records, Payment)):
        raise RunError(
            "The payouts do not follow from the contributions and the terms. Do not pay them."
        )
    _check_later_seals(run)
    if run.payment:
        is_shown = migrations.cells(run.read(PAYOUTS)) == migrations.cells(payouts_csv(results))
    else:
        is_shown = not (run.folder / PAYOUTS).exists()
    if not is_shown:
        raise RunError(f"{PAYOUTS} does not follow from the ledger. Do not pay it.")
    if WORKBOOK in run.seal.files and not (run.payment and shows(run.read(WORKBOOK), results)):
        raise RunError(f"{WORKBOOK} does not follow from the ledger. Do not pay it.")


def _check_later_seals(run: SealedRun) -> None:
    """None changed anything but the payment."""
    payment, first, stored = None, of_kind(run.records, Seal)[0], run.stored_results()
    later = run.records[run.records.index(first) :]
    if not all(isinstance(record, Payment | Seal) for record in later):
        raise RunError(
            f"{LEDGER} gained more than payments after the run. Do not rely on this folder."
        )
    fixed = {name: own for name, own in first.files.items() if not name.startswith(_PAID_FILES)}
    for record in run.records:
        if isinstance(record, Payment):
            payment = record
        elif isinstance(record, Seal):
            fixed[RESULTS] = sha256(json_bytes(with_payment(stored, payment)))
            is_other = payment and payment.covers_other_than(stored)
            if is_other or not fixed.items() <= record.files.items():
                raise RunError(
                    f"{RESULTS} or another file changed along with a payment. Do not rely on it."
                )


def _follows(run: SealedRun, payment: Payment, results: Data) -> bool:
    try:
        stored = migrations.results(payment.settled)
        if migrations.rule_has_changed(run.manifest.format, payment):
            return _adds_up(stored, payment.terms.pool_cents)
        return _figures(stored) == _figures(
            payment_for(results, run.records, payment.terms, payment.new_rows).settled
        )
    except InputError:  # Such as that the package of its rule is not installed.
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError):
        return False


def _figures(settled: Data) -> list[Any]:
    payment = settled["payment"]
    sites = {site: [own[name] for name in _OF_SITE] for site, own in payment["sites"].items()}
    return [
        settled["payouts"],
        sites,
        *(payment[name] for name in (*_OF_MONEY, *_OF_TERMS)),
        *map(payment.get, NAMES),
    ]


def _adds_up(settled: Data, agreed_pool: int | None) -> bool:
    pool, paid, unspent = (to_cents(settled["payment"][name]) for name in _OF_MONEY)
    amounts = {site: own["amount"] for site, own in settled["payment"]["sites"].items()}
    is_whole = sum(map(to_cents, amounts.values())) == paid and paid + unspent == pool
    return is_whole and pool == agreed_pool and amounts == settled["payouts"]
