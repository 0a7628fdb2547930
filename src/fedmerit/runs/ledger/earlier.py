"""Opening the earlier run that `--since` names."""

from pathlib import Path

from fedmerit.core.errors import FedmeritError, InputError, quoted
from fedmerit.payouts.settings import run_name
from fedmerit.payouts.since import Holdings, holdings
from fedmerit.runs.ledger.sealed import SealedRun, open_sealed


def earlier_run(folder: str | None) -> Holdings | None:
    if folder is None:
        return None
    try:
        run = open_sealed(Path(folder))
    except FedmeritError as error:
        raise InputError(f"--since needs a finished run. {error}") from None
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
