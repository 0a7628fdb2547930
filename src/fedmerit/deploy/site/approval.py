"""What a site's officer sees and decides. All of it works on the kit's folder, from any process.

Names, purposes and reasons are other people's text: show them as text.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.deploy.site.consent import SPENT, Entry, encodable, epsilon_spent
from fedmerit.deploy.site.plan_wording import Section, plain_words
from fedmerit.deploy.site.policy import POLICY, Policy, read_policy
from fedmerit.deploy.site.studies import Received, StudyFolder, study_folders
from fedmerit.federation.settings import LONGEST_NAME, LONGEST_PURPOSE

PathLike = str | os.PathLike[str]
SENT = "sent.jsonl"
_ID = re.compile("[0-9a-f]{6,}")


@dataclass
class StudyLog:
    """`study` is the plan's id, or None for replies outside any plan.

    Attributes:
        replies: How many answers it gave, by the kind of request. Refusals are apart.
        refusals: How often it gave each message in place of an answer.
        unreadable: Lines of the log that are damaged. They count under no study.
    """

    study: str | None
    name: str = ""
    first: str = ""
    last: str = ""
    bytes: int = 0
    replies: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    unreadable: int = 0


class SitePlan(Frozen):
    """
    Attributes:
        id: Names it to `approve` and `decline`, and in the log.
        name, analyst, purpose: The analyst's own words.
        words: The plan in plain words, as this site will enforce it.
        decided, by, reason: Of the decision that stands, if any.
    """

    id: str
    digest: str
    name: str
    analyst: str
    purpose: str
    arrived: str
    state: Literal["waiting", "approved", "declined", "finished"]
    words: tuple[Section, ...]
    decided: str | None = None
    by: str = ""
    reason: str = ""
    is_automatic: bool = False


class Budget(Frozen):
    """The epsilon `spent` over all `studies`, of the policy's `limit`. Without one, none is counted."""

    limit: float | None
    delta: float
    spent: float
    studies: int


def plans(kit: PathLike) -> list[SitePlan]:
    """Every plan that this site was sent, the latest first."""
    policy = _policy(kit)
    found = [_shown(study, policy) for study in study_folders(Path(kit))]
    return sorted(found, key=lambda one: (one.arrived, one.id), reverse=True)


def plan(kit: PathLike, study: str) -> SitePlan:
    """The plan with this id."""
    policy, start = _policy(kit), study.strip().lower()
    studies = study_folders(Path(kit)) if _ID.fullmatch(start) else []
    found = [one for one in studies if one.digest.startswith(start)]
    if len(found) != 1:
        raise InputError(
            f"This site has {'more than one plan' if found else 'no plan'} with the id "
            f"{quoted(study)}. Copy the whole id from `fedmerit plans`."
        )
    return _shown(found[0], policy)


def approve(kit: PathLike, study: str, *, by: str = "") -> SitePlan:
    """Let the study with this id run. `by` names the officer, in the site's own records only."""
    return _decide(kit, study, True, by, "")


def decline(kit: PathLike, study: str, *, reason: str = "", by: str = "") -> SitePlan:
    """Refuse the study, or withdraw from it from the next request on. The analyst gets the `reason`."""
    return _decide(kit, study, False, by, reason)


def log_summary(kit: PathLike) -> list[StudyLog]:
    """What has left this site, by study, in the order of their first replies."""
    names = {one.id: one.name for one in plans(kit)}
    studies: dict[str | None, StudyLog] = {}
    for line in _whole_lines(Path(kit) / SENT):
        try:
            entry = json.loads(line)
            study, time, size = entry.get("study"), entry["time"], int(entry["bytes"])
            kind = entry.get("statistic", entry["request"] or "malformed")
            reply = dict(entry["reply"])
            own = studies.setdefault(study, StudyLog(study, names.get(study, "")))
        except (ValueError, KeyError, TypeError, AttributeError):
            studies.setdefault(None, StudyLog(None)).unreadable += 1
            continue
        own.first, own.last, own.bytes = own.first or time, time, own.bytes + size
        if "bad_input" in reply:
            own.refusals["Declined." if reply.get("withdrawn") else reply["message"]] += 1
        else:
            own.replies[kind] += 1
    return list(studies.values())


def privacy_budget(kit: PathLike) -> Budget:
    """How much of the policy's epsilon is spent."""
    policy, lines = _policy(kit), _whole_lines(Path(kit) / SPENT)
    try:
        entries = [Entry.model_validate_json(line) for line in lines if line.strip()]
    except ValidationError:
        raise RunError(f"The site's {SPENT} is damaged. Restore it from a copy.") from None
    if (spent := epsilon_spent(entries, policy.delta) if entries else 0.0) == math.inf:
        raise InputError(f"The site has spent more than the `delta` in its {POLICY}. Restore that.")
    studies = len({entry.study for entry in entries})
    return Budget(limit=policy.epsilon, delta=policy.delta, spent=spent, studies=studies)


def received(kit: PathLike) -> list[Received]:
    """The statements, models and digests that this site got, the latest first."""
    _policy(kit)
    found = [one for study in study_folders(Path(kit)) for one in study.receipts()]
    return sorted(found, key=lambda one: (one.time, one.folder), reverse=True)


def _whole_lines(path: Path) -> Iterator[bytes]:
    """The site's own process may be writing the last one."""
    if path.exists():
        with path.open("rb") as lines:
            yield from (line for line in lines if line.endswith(b"\n"))


def _policy(kit: PathLike) -> Policy:
    if not (path := Path(kit) / POLICY).is_file():
        raise InputError(
            f"{quoted(str(kit), 300)} is not a site's kit: it has no {POLICY}. Name the site's folder "
            "from `fedmerit provision`."
        )
    return read_policy(path)


def _decide(kit: PathLike, study: str, approves: bool, by: str, reason: str) -> SitePlan:
    found = plan(kit, study)
    if found.state == "finished":
        raise InputError(f"Study {found.id} is finished, so there is nothing left to decide.")
    if len(by) > LONGEST_NAME or len(reason) > LONGEST_PURPOSE:
        raise InputError(
            f"A name takes up to {LONGEST_NAME} characters, and a reason {LONGEST_PURPOSE}. Shorten it."
        )
    StudyFolder(Path(kit), found.digest).decide(approves, encodable(by), encodable(reason))
    return plan(kit, found.digest)


def _shown(study: StudyFolder, policy: Policy) -> SitePlan:
    proposal, verdict = study.proposal(), study.verdict()
    assert proposal is not None
    state = proposal.state(verdict, policy.asks)
    receipts = StudyFolder(study.kit, proposal.plan.amends or study.digest).receipts()
    is_finished = any(study.digest in (receipt.study, receipt.plan) for receipt in receipts)
    decision = {}
    if verdict and (state != "waiting" or is_finished):
        decision = verdict.model_dump(include={"by", "reason", "is_automatic"})
        decision["decided"] = verdict.time
    return SitePlan(
        id=proposal.plan.id,
        digest=study.digest,
        arrived=proposal.arrived,
        state="finished" if is_finished else state,
        words=plain_words(proposal, policy),
        **proposal.plan.model_dump(include={"name", "analyst", "purpose"}),
        **decision,
    )
