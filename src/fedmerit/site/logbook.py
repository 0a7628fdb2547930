"""A site's log of replies, summed up by study."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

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
