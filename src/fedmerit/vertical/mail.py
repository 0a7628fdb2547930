"""Named arrays in sealed envelopes. Parties write and read them, and the coordinator only carries them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import safetensors.numpy
from pydantic import Field
from safetensors import SafetensorError

from fedmerit.core.errors import RunError, quoted
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.crypto import Channel
from fedmerit.federation.messages import Mail, Routed
from fedmerit.federation.query import Query
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.stored import Roles
from fedmerit.models.training.records import State

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Mailbox:
    """A party's envelopes in one operation."""

    name: str
    channel: Channel
    received: Mail
    sent: Mail = field(default_factory=dict)

    def read(self, topic: str, sender: str | None = None) -> Arrays:
        """By default, what this party wrote to itself."""
        sender = sender or self.name
        envelope = self.received.get(topic, {}).get(sender)
        content = None if envelope is None else self.channel.open(sender, topic, envelope.tobytes())
        try:
            return safetensors.numpy.load(content or b"")
        except SafetensorError:
            raise self.malformed(sender) from None

    def array(self, topic: str, sender: str, *shape: int, name: str = "values") -> np.ndarray:
        found = self.read(topic, sender).get(name)
        if found is None or found.shape != shape or not np.isfinite(found).all():
            raise self.malformed(sender)
        return found

    def write(self, topic: str, *recipients: str, **arrays: np.ndarray) -> None:
        content = safetensors.numpy.save({n: np.ascontiguousarray(a) for n, a in arrays.items()})
        for party in recipients:
            sealed = self.channel.seal(party, topic, content)
            self.sent.setdefault(topic, {})[party] = np.frombuffer(sealed, np.uint8)

    def malformed(self, sender: str | None = None) -> RunError:
        return RunError(
            f"Site {quoted(self.name)} got a malformed message from site {quoted(sender or self.name)}. "
            "Check that both run the same fedmerit, with the kits that the run started with."
        )


class WithMail(Query):
    mail: Mail = Field(default_factory=dict)

    def mailbox(self, site: SiteData) -> Mailbox:
        return Mailbox(site.name, site.post, self.mail)

    def to(self, operation: str, **fields: Any) -> Self:
        """The same request, for another operation."""
        return self.model_copy(update={"operation": operation, **fields})


@dataclass(frozen=True)
class PartyReply:
    """What a party said to the coordinator itself."""

    party: str
    arrays: Arrays

    def numbers(self, name: str, *shape: int) -> np.ndarray:
        found = self.arrays.get(name)
        if found is None or found.shape != shape or not np.isfinite(found).all():
            raise self.malformed()
        return found

    def malformed(self) -> RunError:
        return RunError(
            f"Site {quoted(self.party)} sent a malformed reply. Check that it runs the same "
            "version of fedmerit, then --resume."
        )


class Router:
    """The coordinator's part. It keeps the latest envelope on each topic from each sender."""

    def __init__(self, federation: Federation, roles: Roles) -> None:
        self.federation, self.roles = federation, roles
        self._boxes: dict[str, Mail] = {party: defaultdict(dict) for party in roles.parties}

    def addressed(self, party: str, request: WithMail, *topics: str) -> WithMail:
        """The request with the party's mail on those topics."""
        own: dict[str, Any] = {"mail": {topic: dict(self._boxes[party][topic]) for topic in topics}}
        # A mitigation's prices are by group and label, which only the label holder may know of.
        if party != self.roles.label_holder and hasattr(request, "treatment"):
            own["treatment"] = None
        return request.model_copy(update=own)

    def exchange(self, addressed: Mapping[str, WithMail]) -> dict[str, PartyReply]:
        replies = self.federation.ask(addressed, Routed)
        for sender, reply in replies.items():
            for topic, envelopes in reply.mail.items():
                if not envelopes.keys() <= self._boxes.keys():
                    raise PartyReply(sender, {}).malformed()
                for recipient, envelope in envelopes.items():
                    self._boxes[recipient][topic][sender] = envelope
        return {party: PartyReply(party, reply.clear) for party, reply in replies.items()}

    def ask_each(self, requests: Mapping[str, WithMail], *topics: str) -> dict[str, PartyReply]:
        return self.exchange({p: self.addressed(p, own, *topics) for p, own in requests.items()})

    def ask(self, parties: Iterable[str], request: WithMail, *topics: str) -> dict[str, PartyReply]:
        return self.ask_each(dict.fromkeys(parties, request), *topics)

    def ask_all(self, request: WithMail, *topics: str) -> dict[str, PartyReply]:
        return self.ask(self.roles.parties, request, *topics)

    def ask_holder(self, request: WithMail, *topics: str) -> PartyReply:
        return self.ask([self.roles.label_holder], request, *topics)[self.roles.label_holder]

    def envelope(self, topic: str, sender: str, recipient: str) -> np.ndarray:
        return self._boxes[recipient][topic][sender]

    @property
    def state(self) -> State:
        """Each party's weights, as it sealed them for itself."""
        return {f"party.{i}": self.envelope("state", p, p) for i, p in enumerate(self._boxes)}

    @state.setter
    def state(self, state: State) -> None:
        for index, (party, box) in enumerate(self._boxes.items()):
            box["state"] = {party: state[f"party.{index}"]}
