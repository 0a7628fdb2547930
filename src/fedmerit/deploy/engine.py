"""An engine for sites on other machines: bounded waits, and recovery by opening a new link.

Sites keep nothing between rounds. So after any break it is enough to repeat the plan and each
site's `Describe` and `Prepare` or `Join`, check that it answers as before, and send the open requests again.
"""

import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, Protocol

from fedmerit.core.errors import FedmeritError, InputError, RunError, SitesLostError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.progress import counted
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.deploy import messages
from fedmerit.deploy.plan import Propose, StudyPlan, saying
from fedmerit.federation.coordinator.lock_step import Outcome, Requests, replies_of
from fedmerit.federation.engines import ANSWERED, Engine
from fedmerit.federation.messages import Failure, Request
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.vertical.queries import Join

_PAUSE_SECONDS = 0.5
_JOB_START_SECONDS = 90
_SILENCES_BEFORE_REOPENING = 2
_REPEATED = (Propose, Describe, Prepare, Join)
# A reply's bytes, or: still working, knows nothing of the request, did not answer.
Answer = bytes | Literal["busy", "idle", "silent"]


class LinkError(Exception):
    """The coordinator's server, or the job on it, cannot be reached."""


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
        self.sites = [site]
        RunError.__init__(
            self,
            f"Site {quoted(site)} has withdrawn its approval{saying(reason)}. Finished rounds are saved: "
            "--resume once it approves again, or with --absent continue to go on without it.",
        )


class _SilenceError(Exception):
    def __init__(self, sites: Collection[str]) -> None:
        self.sites = sites


class RemoteEngine(Engine):
    can_pool, at_once = False, 1

    def __init__(
        self, link: Link, sites: Collection[str], timeout: float, status: Callable[[str], None]
    ) -> None:
        self.sites = tuple(sorted(sites))
        self._link, self._timeout, self._status = link, timeout, status
        self.present, self._is_open, self._said = set(sites), False, ""
        self._setup: dict[type[Request], dict[str, Request]] = {kind: {} for kind in _REPEATED}
        self._hashes: dict[str, str] = {}
        # Whether it has given up on the coordinator's server.
        self.is_cut_off = False

    def work_under(self, plan: StudyPlan) -> None:
        """Name this plan to the sites whenever a link opens."""
        self._setup[Propose] = dict.fromkeys(self.sites, Propose(plan=plan))

    def leave_out(self, sites: Collection[str]) -> None:
        """As if they had never been invited."""
        self.sites = tuple(site for site in self.sites if site not in sites)
        self.drop(sites)

    def drop(self, sites: Collection[str]) -> None:
        self.present -= set(sites)

    def exchange(self, requests: Requests, announce: Callable[[], None]) -> dict[str, Frozen]:
        replies = replies_of(*self.exchange_all([requests], announce))
        for site, request in requests.items():
            if type(request) in self._setup:
                self._setup[type(request)][site] = request
        return replies

    def exchange_all(
        self, batch: Sequence[Requests], announce: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        deadline = None
        while True:
            try:
                if not self._is_open:
                    deadline = deadline or time.monotonic() + self._timeout
                    self._reopen(deadline)
                announce()
                outcomes = self._deliver(batch)
                break
            except (LinkError, _SilenceError) as trouble:
                deadline = deadline or time.monotonic() + self._timeout
                self._wait_or_give_up(trouble, deadline)
        self._say("")
        return outcomes

    def _wait_or_give_up(self, trouble: Exception, deadline: float) -> None:
        self._is_open = False
        self._link.close()
        silent = trouble.sites if isinstance(trouble, _SilenceError) else ()
        if time.monotonic() < deadline:
            self._pause_for(silent)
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
        while absent := self.present - self._link.online():
            if time.monotonic() > deadline:
                raise _SilenceError(absent)
            self._pause_for(absent)
        self._link.open(sorted(self.present))
        self._await_job()
        for earlier in self._setup.values():
            again = {site: own for site, own in earlier.items() if site in self.present}
            replies_of(*self._deliver([again]))
        self._is_open = True

    def _await_job(self) -> None:
        waiting, started, cause = set(self.present), time.monotonic(), ""
        deadline = started + _JOB_START_SECONDS
        while waiting:
            if time.monotonic() > deadline:
                if waiting != self.present:
                    raise _SilenceError(waiting)
                raise LinkError(f"the job did not start{cause}")
            time.sleep(_PAUSE_SECONDS)
            if not self._link.is_open():
                continue
            try:
                answers = self._link.forward("greeting", dict.fromkeys(waiting))
            except LinkError as error:
                cause = f": {error}"  # The relay itself may still be starting.
                continue
            ready = {site for site, answer in answers.items() if answer != "silent"}
            if ready and waiting == self.present:
                # Once one site is up, the others get as long again, and a little more.
                deadline = 2 * time.monotonic() - started + 10
            waiting -= ready

    def _deliver(self, batch: Sequence[Requests]) -> list[Outcome]:
        places, encoded = dict[str, list[int]](), dict[int, bytes]()
        for place, requests in enumerate(batch):
            for site, request in requests.items():
                places.setdefault(site, []).append(place)
                # Sites often get one and the same request.
                if id(request) not in encoded:
                    encoded[id(request)] = messages.encode(request)
        payloads = {
            site: messages.bundled([encoded[id(batch[place][site])] for place in own])
            for site, own in places.items()
        }
        # Each request has as long as it would alone.
        patience = self._timeout * max(map(len, places.values()), default=1)
        replies, refusals = dict[tuple[int, str], Frozen](), dict[int, Outcome]()
        answers = self._answers(payloads, patience)
        for _ in counted(payloads, ANSWERED):
            site, content = next(answers)
            # A site that cannot open the bundle at all says so once.
            if len(parts := messages.unbundled(content)) != len(places[site]):
                parts = [content] * len(places[site])
            for place, part in zip(places[site], parts, strict=True):
                try:
                    replies[place, site] = self._read(site, batch[place][site], part)
                except SitesLostError:
                    raise
                except FedmeritError as error:
                    refusals.setdefault(place, error)
            if len(refusals) == len(batch):
                break
        return [
            refusals.get(place) or {site: replies[place, site] for site in requests}
            for place, requests in enumerate(batch)
        ]

    def _answers(
        self, payloads: Mapping[str, bytes], patience: float
    ) -> Iterator[tuple[str, bytes]]:
        """Each site's, as it arrives."""
        ticket, deadline = uuid.uuid4().hex, time.monotonic() + patience
        pending, silences = dict[str, bytes | None](payloads), dict.fromkeys(payloads, 0)
        while pending:
            for site, answer in self._link.forward(ticket, pending).items():
                silences[site] = silences[site] + 1 if answer in ("silent", "idle") else 0
                if isinstance(answer, bytes):
                    yield site, answer
                    del pending[site]
                else:
                    pending[site] = None if answer == "busy" else payloads[site]
            if silent := [site for site in pending if silences[site] >= _SILENCES_BEFORE_REOPENING]:
                raise _SilenceError(silent)
            if pending and time.monotonic() > deadline:
                raise SitesLostError(pending, f"was still working after {patience:g} s")

    def _read(self, site: str, request: Request, content: bytes) -> Frozen:
        who = f"Site {quoted(site)}"
        try:
            reply = messages.decode(content, request.reply, Failure)
        except messages.MalformedError:
            raise RunError(
                f"{who} sent a malformed reply to a {type(request).__name__} request. "
                "Check that it runs the same version of fedmerit, then --resume."
            ) from None
        match reply:
            case Failure(withdrawn=True):
                raise WithdrawnError(site, reply.message)
            case Failure(message=text):
                kind = InputError if reply.bad_input else RunError
                raise kind(text if text.startswith(who) else f"{who}: {text}")
            case Profile() if self._hashes.setdefault(site, reply.sha256) != reply.sha256:
                raise InputError(
                    f"{who} came back with a changed file. Ask it to restore the file and "
                    "--resume, or start again with a new --out."
                )
        return reply

    def _pause_for(self, sites: Collection[str]) -> None:
        who = f"site {listed(sorted(sites))}" if sites else "the coordinator's server"
        self._say(f"No answer from {who}. Waiting up to {self._timeout:g} s for it.")
        time.sleep(_PAUSE_SECONDS)

    def _say(self, message: str) -> None:
        if message != self._said:
            self._status(message or "Connected. Continuing.")
        self._said = message
