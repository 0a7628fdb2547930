"""Requests and replies cut into pieces that the link can carry in a few seconds.

FLARE waits a fixed time for each command, resends what is not acknowledged within five seconds, and
carries at most 4 GiB at once. So one command moves one sealed piece for each site, and the pieces
grow or shrink with the measured speed. Only `--timeout` then limits a transfer.
"""

import base64
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedmerit.federation.crypto import seal, unseal

if TYPE_CHECKING:
    from fedmerit.deploy.engine import Answer

FORWARD, FINISH = "fedmerit_forward", "fedmerit_finish"
# A site answers within this time, if only to say that it is busy.
BUSY_SECONDS = 3
# One that takes this long over a piece is silent.
SILENT_SECONDS = BUSY_SECONDS + 8

Message = dict[str, Any]
# Bytes in one command, over all sites; and the least for one site.
_FIRST_BYTES, MOST_BYTES, _LEAST_BYTES = 2**17, 2**25, 2**11
_AIM_SECONDS, _MOST_GROWTH = 2.0, 8.0


@dataclass
class _Pace:
    size: float = _FIRST_BYTES

    def adapt(self, moved: int, seconds: float) -> None:
        if seconds > 2 * _AIM_SECONDS:
            self.size = max(_LEAST_BYTES, min(self.size, moved) * _AIM_SECONDS / seconds)
        elif seconds < _AIM_SECONDS:
            growth = _AIM_SECONDS / max(seconds, _AIM_SECONDS / _MOST_GROWTH)
            self.size = min(MOST_BYTES, max(self.size, moved * growth))


@dataclass
class _Transfer:
    request: bytes = b""
    sent: int = 0
    reply: bytearray = field(default_factory=bytearray)


class Sender:
    """The analyst's end. `command` carries a message to each site, and returns their answers."""

    def __init__(
        self,
        command: Callable[[dict[str, Message]], Mapping[str, Message]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._command, self._clock = command, clock
        self._ticket, self._shared = "", _Pace()
        self._transfers: dict[str, _Transfer] = {}
        self._own: dict[str, _Pace] = {}

    def forward(
        self, ticket: str, payloads: Mapping[str, bytes | None], keys: Mapping[str, str]
    ) -> dict[str, "Answer"]:
        """Move one piece for each site. A site in the middle of a transfer is busy."""
        if ticket != self._ticket:
            self._ticket, self._transfers = ticket, {}
        sizes = {}
        for site, payload in payloads.items():
            self._transfers.setdefault(site, _Transfer(payload or b""))
            own = self._own.setdefault(site, _Pace())
            sizes[site] = int(max(_LEAST_BYTES, min(own.size, self._shared.size / len(payloads))))
        open_ = {site: self._transfers[site] for site in payloads}
        # Waiting for one site's work would hold up another's transfer.
        is_moving = any(t.reply or t.sent + sizes[s] < len(t.request) for s, t in open_.items())
        messages = {
            site: self._message(transfer, sizes[site], keys[site])
            | {"wait": 0 if is_moving else BUSY_SECONDS}
            for site, transfer in open_.items()
        }
        started = self._clock()
        try:
            answers = self._command(messages)
        except Exception:
            self._shared.adapt(sum(sizes.values()), self._clock() - started)
            raise
        self._learn(messages, answers, self._clock() - started)
        return {site: self._take(open_[site], answers[site], keys[site]) for site in payloads}

    def _message(self, transfer: _Transfer, size: int, key: str) -> Message:
        message: Message = {"ticket": self._ticket, "from": len(transfer.reply), "size": size}
        if transfer.sent < len(transfer.request):
            message |= _cut(key, f"request {self._ticket}", transfer.request, transfer.sent, size)
        return message

    def _take(self, transfer: _Transfer, answer: Message, key: str) -> "Answer":
        if "has" not in answer:
            return "silent"
        has, earlier = answer["has"], transfer.sent
        transfer.sent = has
        if "piece" not in answer:
            transfer.reply.clear()
            return "busy" if has > earlier or has == len(transfer.request) > 0 else "idle"
        piece = _open(key, f"reply {self._ticket}", answer)
        # What does not open is passed on empty, and so rejected as malformed.
        if piece is None or answer["at"] != len(transfer.reply):
            return b""
        transfer.reply += piece
        if len(transfer.reply) < answer["of"]:
            return "busy"
        whole, transfer.reply = bytes(transfer.reply), bytearray()
        return whole

    def _learn(
        self, messages: Mapping[str, Message], answers: Mapping[str, Message], seconds: float
    ) -> None:
        """The relay says how long each site took, and the site how much of that it was working."""
        to_relay = seconds - max(answer["seconds"] for answer in answers.values())
        moved, took = {}, {}
        for site, answer in answers.items():
            pieces = len(messages[site].get("piece", "")) + len(answer.get("piece", ""))
            moved[site] = pieces * 3 // 4 if "has" in answer else messages[site]["size"]
            took[site] = to_relay + answer["seconds"] - answer.get("waited", 0)
            if moved[site]:
                self._own[site].adapt(moved[site], took[site])
        if any(moved.values()):
            self._shared.adapt(sum(moved.values()), max(took.values()))


class Receiver:
    """A site's end. It works on one request at a time, and keeps its reply until the next."""

    def __init__(self, key: str, answer: Callable[[bytes], bytes]) -> None:
        self._key, self._answer = key, answer
        self._worker, self._turn = ThreadPoolExecutor(1), threading.Lock()
        self._ticket, self._request, self._has = "", bytearray(), 0
        self._work: Future[bytes] | None = None

    def receive(self, message: Message) -> Message:
        ticket = message["ticket"]
        piece = _open(self._key, f"request {ticket}", message) if "piece" in message else None
        with self._turn:
            if piece is not None and ticket != self._ticket and message["at"] == 0:
                self._ticket, self._request, self._has, self._work = ticket, bytearray(), 0, None
            if ticket != self._ticket:
                return {"has": 0}
            if piece is not None and self._work is None and message["at"] <= self._has:
                self._request[message["at"] : message["at"] + len(piece)] = piece
                self._has = len(self._request)
                if self._has == message["of"]:
                    self._work = self._worker.submit(self._answer, bytes(self._request))
                    self._request = bytearray()
            work, has = self._work, self._has
        if work is None:
            return {"has": has}
        started = time.monotonic()
        is_done = wait([work], min(message["wait"], BUSY_SECONDS)).done
        found = {"has": has, "waited": time.monotonic() - started}
        if not is_done:
            return found
        size = min(message["size"], MOST_BYTES)
        return found | _cut(self._key, f"reply {ticket}", work.result(), message["from"], size)


def checked(answer: object) -> Message:
    """A site's answer, or silence if it has another form: one site must not fail the command."""
    kinds = {"has": int, "waited": float, "at": int, "of": int, "piece": str}
    if isinstance(answer, dict) and all(type(v) is kinds.get(k) for k, v in answer.items()):
        return answer
    return {}


def _cut(key: str, purpose: str, content: bytes, at: int, size: int) -> Message:
    envelope = seal(key, f"{purpose} {at}/{len(content)}", content[at : at + size])
    return {"at": at, "of": len(content), "piece": base64.b64encode(envelope).decode()}


def _open(key: str, purpose: str, message: Message) -> bytes | None:
    """A piece's place is sealed with it, so pieces cannot be dropped or reordered unnoticed."""
    try:
        place, envelope = f"{message['at']:d}/{message['of']:d}", base64.b64decode(message["piece"])
    except (KeyError, TypeError, ValueError):
        return None
    return unseal(key, f"{purpose} {place}", envelope)
