"""The coordinator's part between parties: it carries envelopes that it cannot open."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.federation.server import Federation
from fedmerit.ledger.records import State
from fedmerit.protocol import Mail, Roles, Routed
from fedmerit.queries import Align, PartyOperation, Predict


class Router:
    """It keeps the latest envelope on each topic from each sender."""

    def __init__(self, federation: Federation, roles: Roles) -> None:
        self.federation, self.roles = federation, roles
        self._boxes: dict[str, Mail] = {party: defaultdict(dict) for party in roles.parties}

    def mail(self, party: str, *topics: str) -> Mail:
        return {topic: dict(self._boxes[party][topic]) for topic in topics}

    def call(
        self, requests: Mapping[str, tuple[Align | PartyOperation | Predict, Iterable[str]]]
    ) -> dict[str, "PartyReply"]:
        """Send each party its request with its mail on those topics, in one exchange."""
        addressed = {
            party: request.model_copy(update={"mail": self.mail(party, *topics)})
            for party, (request, topics) in requests.items()
        }
        for party in addressed.keys() - {self.roles.label_holder}:
            # A mitigation's prices are by group and label, which only the label holder may know of.
            if isinstance(addressed[party], PartyOperation):
                addressed[party] = addressed[party].model_copy(update={"treatment": None})
        replies = self.federation.ask(addressed, Routed)
        for sender, reply in replies.items():
            for topic, envelopes in reply.mail.items():
                if not envelopes.keys() <= self._boxes.keys():
                    raise PartyReply(sender, {}).malformed()
                for recipient, envelope in envelopes.items():
                    self._boxes[recipient][topic][sender] = envelope
        return {party: PartyReply(party, reply.clear) for party, reply in replies.items()}

    def broadcast(
        self, parties: Iterable[str], request: Align | PartyOperation, *topics: str
    ) -> dict[str, "PartyReply"]:
        return self.call(dict.fromkeys(parties, (request, topics)))

    @property
    def state(self) -> State:
        """Each party's weights, as it sealed them for itself."""
        return {f"party.{i}": self._boxes[p]["state"][p] for i, p in enumerate(self.roles.parties)}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        for index, party in enumerate(self.roles.parties):
            self._boxes[party]["state"] = {party: state[f"party.{index}"]}


class PartyReply:
    """What a party said to the coordinator itself."""

    def __init__(self, party: str, arrays: dict[str, np.ndarray]) -> None:
        self._party, self.arrays = party, arrays

    def numbers(self, name: str, *shape: int) -> np.ndarray:
        found = self.arrays.get(name)
        if found is None or found.shape != shape or not np.isfinite(found).all():
            raise self.malformed()
        return found

    def malformed(self) -> RunError:
        return RunError(
            f"Site {quoted(self._party)} sent a malformed reply. Check that it runs the same "
            "version of fedmerit, then --resume."
        )
