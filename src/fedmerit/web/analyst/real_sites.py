"""A study of the app's on real sites: its members, their answers, and what a check of them found."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.deploy.analyst.asking import Invitation, approvals
from fedmerit.deploy.analyst.planning import plan_of
from fedmerit.deploy.analyst.signatures import read_signatures
from fedmerit.deploy.site.plan_wording import Section, plain_words
from fedmerit.deploy.site.policy import Policy
from fedmerit.deploy.site.studies import Proposal, now
from fedmerit.runs.commands.check import check_study
from fedmerit.runs.commands.train import scope_of
from fedmerit.runs.inputs import Inputs, gather
from fedmerit.runs.ledger.sealed import SealedRun
from fedmerit.web.analyst import jobs
from fedmerit.web.analyst.drafts import Draft
from fedmerit.web.analyst.fields import BEFORE_THE_QUESTION

# An officer may need days, and the app's process waits at no cost to anyone.
PATIENCE_SECONDS = 14 * 24 * 3600
_OF_THE_STUDY = ("engine", "kit", "sites", "analyst", "purpose", "approval_timeout")
_OF_A_CHECK = (*_OF_THE_STUDY, *BEFORE_THE_QUESTION)


def members(kit: Path) -> list[str]:
    """As of the kit's last contact with the coordinator."""
    from fedmerit.deploy.kits.kit import Kit

    return sorted(Kit(kit, "analyst").contacts().sites)


def check(folder: Path, draft: Draft, status: Callable[[str], None]) -> None:
    """Keeps how each file was read even if the sites then disagree."""

    def keep(found: dict[str, Any]) -> None:
        stored = {"time": now(), "asked": draft.document(_OF_A_CHECK), **found}
        write_atomically(folder / jobs.CHECK, json_bytes(stored))

    named = {"title": f"{draft.name[:90]}: a check of the files", "out": folder / jobs.RUN}
    inputs = gather(None, draft.keywords(_OF_A_CHECK) | named, trains=False)
    (folder / jobs.CHECK).unlink(missing_ok=True)
    keep(check_study(inputs, lambda files: keep({"sites": files}), status))


def checked(folder: Path, draft: Draft) -> dict[str, Any] | None:
    if not (folder / jobs.CHECK).exists():
        return None
    found = json.loads((folder / jobs.CHECK).read_bytes())
    return found | {"is_current": found["asked"] == draft.document(_OF_A_CHECK)}


def plan_words(inputs: Inputs, sites: list[str]) -> list[Section]:
    """As the first site would read it, apart from what its own file and policy add."""
    plan = plan_of(inputs, scope_of(inputs), sites)
    open_to_all = Policy(requests=plan.requests, models=plan.models)
    return list(plain_words(Proposal(plan=plan, site=sites[0], arrived=""), open_to_all))


def invitation(folder: Path, draft: Draft) -> Invitation | None:
    return next(iter(approvals(draft.kit, folder / jobs.RUN)), None) if draft.kit else None


def signed(run: SealedRun) -> dict[str, bool]:
    """For each real site, whether it has signed the run as it stands."""
    signers = read_signatures(run.folder).signers(run.digest)
    return {site: site in signers for site in run.plan.sites if run.manifest.approval}
