"""`fedmerit account`: the books over several paid runs, one a period."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from fedmerit.core.errors import FedmeritError, InputError, listed, quoted
from fedmerit.core.files import json_bytes, require_new_folder, write_files
from fedmerit.data.harmonising import name_key
from fedmerit.data.settings import READING_OPTIONS
from fedmerit.models.training.records import of_kind
from fedmerit.payouts.analysis import Payment
from fedmerit.payouts.books import Period, books_csv, keep_books, render_account, sites_of
from fedmerit.payouts.tables import read_transfers
from fedmerit.runs import migrations
from fedmerit.runs.commands.overlaps import overlaps
from fedmerit.runs.commands.verify import verify_run
from fedmerit.runs.documents import Account
from fedmerit.runs.ledger.earlier import period_of, period_title
from fedmerit.runs.ledger.journal import Seal
from fedmerit.runs.ledger.sealed import REPORT, SealedRun
from fedmerit.runs.study.build import make_study


def account(
    folders: Sequence[Path] | Mapping[str, Path],
    transfers: Any,
    out: Path | None,
    reading: Mapping[str, Any],
) -> Account:
    if not folders:
        raise InputError("Name the folder of each paid run, one for each period.")
    for name in sorted(reading.keys() - set(READING_OPTIONS)):
        raise InputError(
            f"account has no option {quoted(name)}. Choose from {listed(READING_OPTIONS, 30)}."
        )
    if out is not None:
        require_new_folder(out)
    if isinstance(folders, Mapping):
        periods = {name: [verified(folder)] for name, folder in folders.items()}
    else:
        periods = _named(folders)
    books = books_of(periods, transfers, reading)
    if out is not None:
        write_files(out, account_files(books))
    return Account(books, out)


def books_of(
    named: Mapping[str, Sequence[SealedRun]], transfers: Any, reading: Mapping[str, Any]
) -> dict[str, Any]:
    """Each period, in order, has the runs that revise one another. The last of them counts."""
    runs = {name: own[-1] for name, own in named.items()}
    periods = [_period(name, own) for name, own in named.items()]
    _require_each_once(runs)
    _require_one_currency(periods)
    sent = None
    if transfers is not None:
        dialect = make_study(reading).reading.dialect(None)
        sent = read_transfers(transfers, dialect, sites_of(periods), periods[0].payment["currency"])
    books = keep_books(periods, sent)
    books["notes"] = list(_notes(runs, books))
    return books


def account_files(books: Mapping[str, Any]) -> dict[str, bytes]:
    return {"account.json": json_bytes(books), REPORT: render_account(books), **books_csv(books)}


def by_period(runs: Iterable[SealedRun]) -> list[list[SealedRun]]:
    """A run that revises another follows it. A copy of a run stays apart, to be refused."""
    periods: list[list[SealedRun]] = []
    for run in runs:
        alike = (own for own in periods if period_of(own[0]) == period_of(run))
        same = next(
            (own for own in alike if all(run.digests[0] != one.digests[0] for one in own)), None
        )
        if same is None:
            periods.append([run])
        else:
            same.append(run)
            same.sort(key=lambda one: one.plan.revised["number"] if one.plan.revised else 0)
    return periods


def _named(folders: Sequence[Path]) -> dict[str, list[SealedRun]]:
    """By date, under their payments' names. A folder's stands in for none, and tells two alike apart."""
    paths = dict(zip(folders, _names(folders), strict=True))
    periods = by_period(map(verified, folders))
    periods.sort(key=lambda own: (own[0].payment and own[0].payment.terms.payment_date) or "")
    titles = [period_title(own[-1]) or paths[own[-1].folder] for own in periods]
    return {
        title if titles.count(title) == 1 else f"{title} ({paths[own[-1].folder]})": own
        for title, own in zip(titles, periods, strict=True)
    }


def _names(folders: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells them apart."""
    paths = [folder.resolve() for folder in folders]
    for path, count in Counter(paths).items():
        if count > 1:
            raise InputError(f"The run {quoted(str(path), 300)} is named twice. Name it once.")
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def verified(folder: Path) -> SealedRun:
    try:
        return verify_run(folder)
    except FedmeritError as error:
        raise type(error)(f"Cannot count {quoted(str(folder), 300)}. {error}") from None


def _period(name: str, runs: Sequence[SealedRun]) -> Period:
    if runs[-1].payment is None:
        raise InputError(
            f"The run {quoted(name)} has no payouts. Use `fedmerit pay` on it, or leave it out."
        )
    payments = {
        reference: migrations.results(own.settled)["payment"]
        for run in runs
        for reference, own in zip(
            run.hashes_of(Payment), of_kind(run.records, Payment), strict=True
        )
    }
    return Period(name, runs[-1].digest, payments)


def _require_each_once(runs: Mapping[str, SealedRun]) -> None:
    """A copy shares its original's ledger up to the first payment, whatever was paid since."""
    seen, periods = dict[str, str](), dict[str, str]()
    for name, run in runs.items():
        end = next(at for at, own in enumerate(run.records) if isinstance(own, Payment | Seal))
        if (other := periods.setdefault(period_of(run), name)) != name and (
            run.plan.revised or runs[other].plan.revised
        ):
            raise InputError(
                f"{quoted(other)} and {quoted(name)} are runs of one period. Keep the later one."
            )
        if (other := seen.setdefault(run.hashes[end - 1], name)) != name:
            raise InputError(
                f"{quoted(other)} and {quoted(name)} are one run: the same files, settings and "
                "training. It would be paid twice. Leave one out."
            )


def _require_one_currency(periods: Sequence[Period]) -> None:
    first, currency = periods[0], periods[0].payment["currency"]
    for period in periods:
        if (other := period.payment["currency"]) != currency:
            raise InputError(
                f"{quoted(first.name)} is in {currency or 'no stated currency'}, and "
                f"{quoted(period.name)} in {other or 'no stated currency'}. Keep an account for each "
                "currency, or pay again with the right --currency."
            )


def _notes(runs: Mapping[str, SealedRun], books: Mapping[str, Any]) -> Iterator[str]:
    studies: dict[tuple[Any, ...], list[str]] = {}
    for name, run in runs.items():
        files = tuple(sorted(found.sha256 for found in run.manifest.inputs.values()))
        # A private site gives no hash of its file.
        if all(files):
            studies.setdefault((run.manifest.settings.get("label"), *files), []).append(name)
        if earlier := sum(own["period"] == name for own in books["history"]) - 1:
            ones = "ones" if earlier > 1 else "one"
            yield f"In {quoted(name)} only the last payment counts; it replaced {earlier} earlier {ones}."
    same = [names for names in studies.values() if len(names) > 1]
    for names in same:
        yield f"{listed(names)} used the same files and label. Check that each is meant to be paid."
    order = [period["name"] for period in books["periods"]]
    yield from overlaps({name: runs[name] for name in order}, same)
    spellings: dict[str, list[str]] = {}
    for site in books["balances"]:
        spellings.setdefault(name_key(site), []).append(site)
    for one, other in (pair for names in spellings.values() for pair in combinations(names, 2)):
        yield f"{quoted(one)} and {quoted(other)} are counted as two sites."
    for site, found in books["balances"].items():
        if found["owed"].startswith("-"):
            yield f"{quoted(site)} was sent {found['owed'][1:]} more than it earned."
