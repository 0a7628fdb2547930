"""An engine for sites on other machines: bounded waits, and recovery by opening a new link.

Sites keep nothing between rounds. So after any break it is enough to repeat the plan and each
site's `Describe` and `Prepare` or `Join`, check that it answers as before, and send the open request again.
"""

import time
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Literal, Protocol

from fedmerit.core.errors import InputError, RunError, SitesLostError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.summaries import Profile
from fedmerit.deploy import messages
from fedmerit.deploy.messages import MalformedError
from fedmerit.deploy.plan import Propose, StudyPlan
from fedmerit.federation.messages import Failure, Request
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.vertical.queries import Join

_PAUSE_SECONDS = 0.5
_JOB_START_SECONDS = 90
_SILENCES_BEFORE_REOPENING = 2


class LinkError(Exception):
    """The coordinator's server, or the job on it, cannot be reached."""


# A reply's bytes, or: still working, knows nothing of the request, did not answer.
Answer = bytes | Literal["busy", "idle", "silent"]


class Link(Protocol):
    def online(self) -> set[str]:
        """The sites that the server believes to be connected. It may be wrong about a dead one."""

    def open(self, sites: Collection[str]) -> None: ...

    def is_open(self) -> bool: ...

    def forward(self, ticket: str, payloads: Mapping[str, bytes | None]) -> dict[str, Answer]:
        """Deliver payloads; None only asks after the request with this ticket."""

    def close(self) -> None: ...


class WithdrawnError(SitesLostError):
    """A site that has taken its approval back is lost like one that has gone silent."""

    def __init__(self, site: str, reason: str) -> None:
        self.sites, saying = [site], f", saying {quoted(reason, 300)}" if reason else ""
        RunError.__init__(
            self,
            f"Site {quoted(site)} has withdrawn its approval{saying}. Finished rounds are saved: "
            "--resume once it approves again, or with --absent continue to go on without it.",
        )


class _SilenceError(Exception):
    def __init__(self, sites: Collection[str]) -> None:
        self.sites = sites


class RemoteEngine:
    can_pool, at_once = False, 1

    def __init__(
        self, link: Link, sites: Collection[str], timeout: float, status: Callable[[str], None]
    ) -> None:
        self.sites = tuple(sorted(sites))
        self._link, self._timeout, self._status = link, timeout, status
        self._present, self._is_open, self._said = set(sites), False, ""
        self._setup: dict[type[Request], dict[str, Request]] = {
            kind: {} for kind in (Propose, Describe, Prepare, Join)
        }
        self._hashes: dict[str, str] = {}
        # Whether it has given up on the coordinator's server.
        self.is_cut_off = False

    @property
    def present(self) -> frozenset[str]:
        return frozenset(self._present)

    def work_under(self, plan: StudyPlan) -> None:
        """Name this plan to the sites whenever a link opens."""
        self._setup[Propose] = dict.fromkeys(self.sites, Propose(plan=plan))

    def leave_out(self, sites: Collection[str]) -> None:
        """As if they had never been invited."""
        self.sites = tuple(site for site in self.sites if site not in sites)
        self.drop(sites)

    def drop(self, sites: Collection[str]) -> None:
        self._present -= set(sites)

    def exchange(
        self, requests: Mapping[str, Request], announce: Callable[[], None]
    ) -> dict[str, Frozen]:
        deadline = None
        while True:
            try:
                if not self._is_open:
                    deadline = deadline or time.monotonic() + self._timeout
                    self._reopen(deadline)
                announce()
                replies = self._deliver(requests)
                break
            except (LinkError, _SilenceError) as trouble:
                deadline = deadline or time.monotonic() + self._timeout
                self._wait_or_give_up(trouble, deadline)
        if self._said:
            self._say("")
        for site, request in requests.items():
            if type(request) in self._setup:
                self._setup[type(request)][site] = request
        return replies

    def _wait_or_give_up(self, trouble: Exception, deadline: float) -> None:
        self._is_open = False
        self._link.close()
        silent = trouble.sites if isinstance(trouble, _SilenceError) else ()
        if time.monotonic() < deadline:
            who = f"site {listed(sorted(silent))}" if silent else "the coordinator's server"
            self._say(f"No answer from {who}. Waiting up to {self._timeout:g} s for it.")
            time.sleep(_PAUSE_SECONDS)
        elif silent:
            raise SitesLostError(silent, f"did not answer within {self._timeout:g} s")
        else:
            self.is_cut_off = True
            raise RunError(
                f"The coordinator's server did not answer within {self._timeout:g} s ({trouble}). "
                "Check that it runs, and that its kit and yours come from one provisioning. "
                "Finished rounds are saved: continue with --resume."
            )

    def _reopen(self, deadline: float) -> None:
        while absent := self._present - self._link.online():
            if time.monotonic() > deadline:
                raise _SilenceError(absent)
            self._say(
                f"No answer from site {listed(sorted(absent))}. Waiting up to {self._timeout:g} s for it."
            )
            time.sleep(_PAUSE_SECONDS)
        self._link.open(sorted(self._present))
        self._await_desks()
        for earlier in self._setup.values():
            self._deliver(
                {site: request for site, request in earlier.items() if site in self._present}
            )
        self._is_open = True

    def _await_desks(self) -> None:
        waiting, started, latest = set(self._present), time.monotonic(), None
        cause = ""
        while waiting:
            now = time.monotonic()
            # Once one site is up, the others get as long again, and a little more.
            if now > (
                started + _JOB_START_SECONDS if latest is None else 2 * latest - started + 10
            ):
                raise (
                    _SilenceError(waiting) if latest else LinkError(f"the job did not start{cause}")
                )
            time.sleep(_PAUSE_SECONDS)
            if self._link.is_open():
                try:
                    answers = self._link.forward("greeting", dict.fromkeys(waiting))
                except LinkError as error:
                    cause = f": {error}"  # The relay itself may still be starting.
                    continue
                if ready := {site for site, answer in answers.items() if answer != "silent"}:
                    waiting, latest = waiting - ready, latest or time.monotonic()

    def _deliver(self, requests: Mapping[str, Request]) -> dict[str, Frozen]:
        ticket, deadline = uuid.uuid4().hex, time.monotonic() + self._timeout
        encoded = {
            key: messages.encode(request)
            for key, request in {id(r): r for r in requests.values()}.items()
        }
        pending: dict[str, bytes | None] = {site: encoded[id(r)] for site, r in requests.items()}
        replies, silences = {}, dict.fromkeys(requests, 0)
        while pending:
            for site, answer in self._link.forward(ticket, pending).items():
                silences[site] = silences[site] + 1 if answer in ("silent", "idle") else 0
                if isinstance(answer, bytes):
                    replies[site] = self._read(site, requests[site], answer)
                    del pending[site]
                else:
                    pending[site] = None if answer == "busy" else encoded[id(requests[site])]
            if silent := [site for site in pending if silences[site] >= _SILENCES_BEFORE_REOPENING]:
                raise _SilenceError(silent)
            if pending and time.monotonic() > deadline:
                raise SitesLostError(pending, f"was still working after {self._timeout:g} s")
        return {site: replies[site] for site in requests}

    def _read(self, site: str, request: Request, content: bytes) -> Frozen:
        try:
            reply = messages.decode(content, request.reply, Failure)
        except MalformedError:
            raise RunError(
                f"Site {quoted(site)} sent a malformed reply to a {type(request).__name__} request. "
                "Check that it runs the same version of fedmerit, then --resume."
            ) from None
        if isinstance(reply, Failure) and reply.withdrawn:
            raise WithdrawnError(site, reply.message)
        if isinstance(reply, Failure):
            prefix = f"Site {quoted(site)}"
            message = (
                reply.message if reply.message.startswith(prefix) else f"{prefix}: {reply.message}"
            )
            raise (InputError if reply.bad_input else RunError)(message)
        if (
            isinstance(reply, Profile)
            and self._hashes.setdefault(site, reply.sha256) != reply.sha256
        ):
            raise InputError(
                f"Site {quoted(site)} came back with a changed file. Ask it to restore the file and "
                "--resume, or start again with a new --out."
            )
        return reply

    def _say(self, message: str) -> None:
        if message != self._said:
            self._status(message or "Connected. Continuing.")
        self._said = message
