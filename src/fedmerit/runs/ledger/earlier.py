"""Opening the earlier runs that `--since` and `--revises` name."""

from pathlib import Path

from fedmerit.core.errors import FedmeritError, InputError, quoted
from fedmerit.payouts.revising import Revised
from fedmerit.payouts.settings import run_name
from fedmerit.payouts.since import Holdings, holdings
from fedmerit.runs.ledger.sealed import SealedRun, open_sealed


def _opened(option: str, folder: str) -> SealedRun:
    try:
        return open_sealed(Path(folder))
    except FedmeritError as error:
        raise InputError(f"{option} needs a finished run. {error}") from None


def revised_payment(folder: str | None) -> Revised | None:
    if folder is None:
        return None
    if (run := _opened("--revises", folder)).payment is None:
        raise InputError("--revises names a run that paid nothing. Name another, or remove it.")
    return Revised.of(run.results()["payment"], period_of(run))


def period_of(run: SealedRun) -> str:
    """The same for all the runs that revise one another."""
    return run.plan.revised["period"] if run.plan.revised else run.digests[0]


def earlier_run(folder: str | None) -> Holdings | None:
    if folder is None:
        return None
    run = _opened("--since", folder)
    if run.plan.vertical:
        raise InputError(
            f"--since {quoted(folder, 300)} is a vertical study, whose parties hold no rows of their own. "
            "Name another run."
        )
    return holdings(
        run.records, name=run_name(folder), title=period_title(run), digest=run.digests[0]
    )


def period_title(run: SealedRun) -> str:
    """By the names that the user gave, if any."""
    given = dict(run.payment.terms) if run.payment else run.manifest.settings
    return given.get("period_name") or given.get("title") or ""
