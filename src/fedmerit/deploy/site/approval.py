"""A site's log of replies, summed up by study.

What a site's officer sees and decides. All of it works on the kit's folder, from any process.

Names, purposes and reasons are other people's text: show them as text.
"""

import json
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.deploy.site.consent import SPENT, Entry
from fedmerit.deploy.site.plan_store import PlanStore, state_of
from fedmerit.deploy.site.plan_wording import Section, plain_words
from fedmerit.deploy.site.policy import POLICY, Policy, read_policy
from fedmerit.deploy.site.receipts import Received, receipts_of
from fedmerit.federation.accounting import epsilon_of_studies
from fedmerit.federation.settings import LONGEST_NAME, LONGEST_PURPOSE

SENT = "sent.jsonl"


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


def summarise_log(path: Path) -> list[StudyLog]:
    """In the order of their first replies."""
    studies: dict[str | None, StudyLog] = {}
    if not path.exists():
        return []
    with path.open("rb") as lines:
        # A last line without its end is still being written.
        for line in (line for line in lines if line.endswith(b"\n")):
            try:
                entry = json.loads(line)
                study, time, size = entry.get("study"), entry["time"], int(entry["bytes"])
                kind, reply = entry["request"] or "malformed", dict(entry["reply"])
                kind = entry.get("statistic", kind)
                own = studies.setdefault(study, StudyLog(study))
            except (ValueError, KeyError, TypeError, AttributeError):
                studies.setdefault(None, StudyLog(None)).unreadable += 1
                continue
            own.first, own.last, own.bytes = own.first or time, time, own.bytes + size
            if "bad_input" in reply:
                own.refusals["Declined." if reply.get("withdrawn") else reply["message"]] += 1
            else:
                own.replies[kind] += 1
    return list(studies.values())


Kit = str | os.PathLike[str]
_OF_A_VERDICT = {"by", "reason", "is_automatic"}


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


def plans(kit: Kit) -> list[SitePlan]:
    """Every plan that this site was sent, the latest first."""
    policy, store = _policy(kit), PlanStore(Path(kit))
    found = [_shown(store, digest, policy) for digest in store.digests()]
    return sorted(found, key=lambda one: (one.arrived, one.id), reverse=True)


def plan(kit: Kit, study: str) -> SitePlan:
    """The plan with this id."""
    policy, store = _policy(kit), PlanStore(Path(kit))
    return _shown(store, store.find(study), policy)


def approve(kit: Kit, study: str, *, by: str = "") -> SitePlan:
    """Let the study with this id run. `by` names the officer, in the site's own records only."""
    return _decide(kit, study, True, by, "")


def decline(kit: Kit, study: str, *, reason: str = "", by: str = "") -> SitePlan:
    """Refuse the study, or withdraw from it from the next request on. The analyst gets the `reason`."""
    return _decide(kit, study, False, by, reason)


def log_summary(kit: Kit) -> list[StudyLog]:
    """What has left this site, by study."""
    names = {one.id: one.name for one in plans(kit)}
    studies = summarise_log(Path(kit) / SENT)
    for own in studies:
        own.name = names.get(own.study or "", "")
    return studies


def privacy_budget(kit: Kit) -> Budget:
    """How much of the policy's epsilon is spent."""
    policy, path, studies = _policy(kit), Path(kit) / SPENT, defaultdict(list)
    # The site's own process may be writing the last line.
    for line in (path.read_bytes() if path.exists() else b"").split(b"\n")[:-1]:
        try:
            for entry in [Entry.model_validate_json(line)] if line.strip() else []:
                studies[entry.study].append(entry.event)
        except ValidationError:
            raise RunError(f"The site's {SPENT} is damaged. Restore it from a copy.") from None
    left = policy.delta - sum(event.delta for events in studies.values() for event in events)
    if studies and left <= 0:
        raise InputError(f"The site has spent more than the `delta` in its {POLICY}. Restore that.")
    spent = epsilon_of_studies(studies.values(), left) if studies else 0.0
    return Budget(limit=policy.epsilon, delta=policy.delta, spent=spent, studies=len(studies))


def received(kit: Kit) -> list[Received]:
    """The statements, models and digests that this site got, the latest first."""
    _policy(kit)
    store = PlanStore(Path(kit))
    found = [one for digest in store.digests() for one in receipts_of(store, digest)]
    return sorted(found, key=lambda one: (one.time, one.folder), reverse=True)


def _policy(kit: Kit) -> Policy:
    if not (path := Path(kit) / POLICY).is_file():
        raise InputError(
            f"{quoted(str(kit), 300)} is not a site's kit: it has no {POLICY}. Name the site's folder "
            "from `fedmerit provision`."
        )
    return read_policy(path)


def _decide(kit: Kit, study: str, approves: bool, by: str, reason: str) -> SitePlan:
    found = plan(kit, study)
    if found.state == "finished":
        raise InputError(f"Study {found.id} is finished, so there is nothing left to decide.")
    if len(by) > LONGEST_NAME or len(reason) > LONGEST_PURPOSE:
        raise InputError(
            f"A name takes up to {LONGEST_NAME} characters, and a reason {LONGEST_PURPOSE}. Shorten it."
        )
    by, reason = (text.encode(errors="replace").decode() for text in (by, reason))
    PlanStore(Path(kit)).decide(found.digest, approves, by, reason)
    return plan(kit, found.digest)


def _shown(store: PlanStore, digest: str, policy: Policy) -> SitePlan:
    proposal, verdict = store.proposal(digest), store.verdict(digest)
    assert proposal is not None
    own, state = proposal.plan, state_of(proposal, verdict, policy.approval == "ask")
    receipts = receipts_of(store, own.amends or digest)
    is_finished = any(digest in (receipt.study, receipt.plan) for receipt in receipts)
    decision = {}
    if verdict and (state != "waiting" or is_finished):
        decision = {"decided": verdict.time, **verdict.model_dump(include=_OF_A_VERDICT)}
    return SitePlan(
        id=own.id,
        digest=digest,
        name=own.name,
        analyst=own.analyst,
        purpose=own.purpose,
        arrived=proposal.arrived,
        state="finished" if is_finished else state,
        words=plain_words(proposal, policy),
        **decision,
    )
